"""Plans the command pulses of the wiring check ("nudges" in the manual) and generates their commands."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ...plant.parsing.base_model import SectionModel
from ...plant.parsing.field_types import compute_width, format_seconds
from ..control.array_backend import Array
from ..control.dwell_time import count_dwell_periods
from ..control.signal_spec import SignalSpec
from ..recording.cycle_table import Float64Array
from ..safety.manifest import Manifest

# The pattern's first and second integrals end at zero, so even a free mass returns to rest at its start.
PULSE_PATTERN = (0, 1, -1, -1, 1, 0)
HISTORY_LEGS = 2  # Length of step response, in legs, that the diagnosis needs beyond the pattern.
DEFAULT_SIZE_FRACTION = 0.05  # Pulse amplitude / actuator range.
# Maximum predicted response at the default size, as a fraction of a sensor's limits or else its range.
MAX_RESPONSE_FRACTION = 0.08
MIN_LEG_PERIODS, MAX_LEG_PERIODS = 3, 25
MAX_GROWTH = 2.0  # Maximum growth factor of an unstable plant's deviation over the whole plan.
IDLE_EFFORT_FRACTION = 0.005  # An effort below this fraction of its range counts as zero.
MIN_RESPONSE_FRACTION = 1e-4  # A response below this fraction of the sensor's range counts as none.


class CommandPulse(SectionModel):
    size: float
    leg: int  # Periods per entry of PULSE_PATTERN.

    @property
    def offsets(self) -> Float64Array:
        return self.size * np.repeat(np.array(PULSE_PATTERN, np.float64), self.leg)


class PulsePlan(SectionModel):
    """Pulses one actuator at a time while the others hold. Stored in recording.json under `nudges`."""

    actuators: dict[str, CommandPulse]

    @property
    def period_count(self) -> int:
        return sum(len(pulse.offsets) for pulse in self.actuators.values())

    @property
    def levels(self) -> Float64Array:
        """[periods, actuators]: offsets from the initial commands."""
        columns = zip(self.actuators.values(), np.eye(len(self.actuators)), strict=True)
        return np.vstack([np.outer(pulse.offsets, column) for pulse, column in columns])


def compute_unit_response(manifest: Manifest, actuator: str, period_count: int) -> Float64Array:
    """Return [periods, sensors]: the model's unit step response, padded with its final value.

    Row 0 is the first reading after the step.
    """
    response = manifest.step_responses[actuator]
    change = np.array(response.change)[:period_count] / response.size
    return np.pad(change, ((0, period_count - len(change)), (0, 0)), "edge")


def predict_response(manifest: Manifest, actuator: str, offsets: Float64Array) -> Float64Array:
    """Return [periods, sensors]: the model's response, where `offsets[k]` is applied before reading k."""
    increments, period_count = np.diff(offsets, prepend=0), len(offsets)
    response = compute_unit_response(manifest, actuator, period_count)
    return np.column_stack([np.convolve(increments, column)[:period_count] for column in response.T])


def list_unstable_actuators(manifest: Manifest) -> list[str]:
    """List the actuators that cannot be pulsed because the model diverges in open loop."""
    min_length = MIN_LEG_PERIODS * (len(PULSE_PATTERN) + HISTORY_LEGS)
    responses = manifest.step_responses
    truncated = [
        name
        for name in manifest.actuators
        if name not in responses or len(responses[name].change) < min_length
    ]
    if truncated or manifest.growth <= MAX_GROWTH ** (1 / plan_pulses(manifest).period_count):
        return truncated
    return list(manifest.actuators)


def list_idle_loaded_efforts(manifest: Manifest, readback: Sequence[float]) -> list[str]:
    """List effort actuators that are idle although the model needs a holding effort.

    A brake or an end stop then carries the load, which would drop on engaging.
    """
    return [
        name
        for (name, actuator), effort in zip(manifest.actuators.items(), readback, strict=True)
        if actuator.kind == "effort"
        and abs(effort)
        < IDLE_EFFORT_FRACTION * compute_width(actuator.range)
        < abs(manifest.step_responses[name].rest)
    ]


def map_goal_sensors_to_actuators(manifest: Manifest) -> dict[str, str]:
    """Map each sensor that a goal depends on to the actuator that moves it most, if any does."""
    required = {name for goal, goal_spec in manifest.goals.items() for name in goal_spec.estimate or (goal,)}
    for name, derived in reversed(manifest.derived.items()):
        required |= derived.value.names if name in required else set()
    peak_changes = np.array(
        [np.abs(manifest.step_responses[name].change).max(axis=0) for name in manifest.actuators]
    )
    return {
        name: list(manifest.actuators)[column.argmax()]
        for (name, sensor), column in zip(manifest.sensors.items(), peak_changes.T, strict=True)
        if name in required and column.max() > MIN_RESPONSE_FRACTION * compute_width(sensor.range)
    }


def plan_pulses(manifest: Manifest, size_fraction: float = DEFAULT_SIZE_FRACTION) -> PulsePlan:
    """Choose each actuator's amplitude and leg length so that the predicted response stays small."""
    spans = [
        compute_width(limit.inner_range if (limit := manifest.limits.get(name)) else sensor.range)
        for name, sensor in manifest.sensors.items()
    ]
    max_response = MAX_RESPONSE_FRACTION * size_fraction / DEFAULT_SIZE_FRACTION
    pulses, goal_actuators = {}, map_goal_sensors_to_actuators(manifest)
    for name, actuator in manifest.actuators.items():
        response_length = len(manifest.step_responses[name].change)
        # A switched actuator's amplitude is fixed, so only the leg length can limit its response.
        min_leg = max(2, compute_min_hold_periods(manifest)) if actuator.levels else MIN_LEG_PERIODS
        responses = abs(compute_unit_response(manifest, name, response_length) / spans)
        # A leg longer than the rise time of the fastest significant response adds little information.
        significant = responses[:, responses.max(axis=0) >= responses.max() / 10]
        rise_periods = int((significant >= 0.6 * significant.max(axis=0)).argmax(axis=0).min()) + 1
        # The exception is a goal's sensor that is much slower, such as a level beside its inflow.
        early_peaks = responses[: max(rise_periods, 2 * MIN_LEG_PERIODS)].max(axis=0)
        for sensor, early_peak in zip(manifest.sensors, early_peaks, strict=True):
            if goal_actuators.get(sensor) == name and early_peak < early_peaks.max() / 10:
                rise_periods = MAX_LEG_PERIODS
        max_leg = min(
            max(rise_periods, 2 * MIN_LEG_PERIODS),
            MAX_LEG_PERIODS,
            response_length // (len(PULSE_PATTERN) + HISTORY_LEGS),
        )
        amplitude = (
            actuator.levels[1] - actuator.levels[0]
            if actuator.levels
            else size_fraction * compute_width(actuator.range)
        )
        for leg in range(max(max_leg, min_leg), min_leg - 1, -1):
            pulse = CommandPulse(size=amplitude, leg=leg)
            excess = abs(predict_response(manifest, name, pulse.offsets) / spans).max() / max_response
            if excess <= 1:
                break
        pulses[name] = (
            pulse if actuator.levels else CommandPulse(size=pulse.size / max(excess, 1), leg=pulse.leg)
        )
    return PulsePlan(actuators=pulses)


def describe_pulse_plan(manifest: Manifest, pulses: PulsePlan, has_handshake: bool) -> str:
    """Return the text that the operator must confirm."""
    moves = [
        f"  {name} {describe_move(manifest, name, pulse.size)}, "
        f"over {format_seconds(len(pulse.offsets) * manifest.period)}"
        for name, pulse in pulses.actuators.items()
    ]
    introduction = (
        f"The check takes control for {format_seconds(pulses.period_count * manifest.period)}, in which "
        "nothing regulates the plant. It holds the outputs where they are, and moves one at a time:"
    )
    ending = f"It stops at the operate limits, or on Ctrl-C. {describe_release(has_handshake)}"
    return "\n".join([introduction, *moves, ending])


def describe_move(interface: SignalSpec, name: str, size: float) -> str:
    actuator = interface.actuators[name]
    return (
        "to its next level and back" if actuator.levels else f"by up to {size:.3g} {actuator.unit} either way"
    )


def compute_min_hold_periods(interface: SignalSpec) -> int:
    """Return the shortest hold that satisfies every actuator's `min_on` and `min_off`."""
    return max(
        count_dwell_periods(max(actuator.min_on, actuator.min_off), interface.period)
        for actuator in interface.actuators.values()
    )


def describe_release(has_handshake: bool) -> str:
    action = "the PLC does as `shed` says" if has_handshake else "each actuator is set to its `safe` value"
    return f"Afterwards {action}; an output that is held returns to its initial value first."


class PulseGenerator:
    """Replaces the policy during a test. Its memory is [step count, *initial commands]."""

    def __init__(self, interface: SignalSpec, levels: ArrayLike, hold_periods: int = 1) -> None:
        """`levels` is [levels, actuators]: offsets from the initial commands, each held for `hold_periods`.

        A switched actuator moves to its adjacent level while its offset is positive.
        """
        self._switch_levels = [
            actuator.levels for actuator in interface.actuators.values() if actuator.levels
        ]
        self._levels, self._hold_periods = np.array(levels, np.float32), hold_periods
        self.memory_size = 1 + self._levels.shape[1]

    def __call__(
        self, measured: Array, setpoint: Array, applied: Array, authority: Array, memory: Array
    ) -> tuple[Array, Array, Array]:
        step_count = memory[:, :1]
        initial = np.where(step_count == 0, applied, memory[:, 1:])
        offsets = self._levels[
            np.minimum(step_count[:, 0] // self._hold_periods, len(self._levels) - 1).astype(int)
        ]
        command = initial + offsets
        for column, levels in enumerate(self._switch_levels):
            level_index = abs(initial[:, column, None] - levels).argmin(axis=1)
            next_index = np.where(level_index + 1 < len(levels), level_index + 1, level_index - 1)
            command[:, column] = np.take(levels, np.where(offsets[:, column] > 0, next_index, level_index))
        return command, initial, np.hstack([step_count + 1, initial])
