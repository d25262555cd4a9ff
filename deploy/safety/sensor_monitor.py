"""Validates the readings. An invalid reading is replaced by the sensor's last valid one."""

from typing import NamedTuple

import numpy as np

from ...plant.parsing.field_types import compute_midpoint, compute_width
from ...plant.scenario.signals import RANGE_MARGIN_FRACTION
from ..control.array_backend import NUMPY, AngleWrapper, Flags, Floats, has_all_flags, make_row
from ..control.control_laws import ExpressionLawSpec, LinearInputRows
from ..control.hysteresis_law import HysteresisLawSpec
from ..control.signals import SignalCalculator
from .manifest import Manifest
from .noise_monitor import NoiseMemory, NoiseMonitor
from .response_monitor import ResponseMemory, ResponseMonitor
from .sensor_defaults import derive_sensor_settings
from .status_codes import Cause, FaultSet, Reaction

# A healthy quantized reading can be constant, so its repeats count only after a command has moved by this
# fraction of its range.
EXCITATION_FRACTION = 0.05


class SensorMemory(NamedTuple):
    """Arrays are [batch, sensors] unless marked."""

    last_good: Floats  # The last valid reading.
    age: Floats  # Periods since then; infinite before the first.
    repeat_cycles: Floats  # Periods for which the reading has not changed.
    commands: Floats  # [batch, sensors, actuators]: `applied` at the reading's last change.
    noise: NoiseMemory | None
    response: ResponseMemory | None


class SensorMonitor:
    def __init__(self, manifest: Manifest) -> None:
        sensors = manifest.sensors.values()
        self._low = make_row(
            [sensor.range[0] - RANGE_MARGIN_FRACTION * compute_width(sensor.range) for sensor in sensors]
        )
        self._high = make_row(
            [sensor.range[1] + RANGE_MARGIN_FRACTION * compute_width(sensor.range) for sensor in sensors]
        )
        self._midpoint = NUMPY.make_constant([compute_midpoint(sensor.range) for sensor in sensors])
        self._wrap = AngleWrapper([sensor.turn for sensor in sensors])
        self._max_change = NUMPY.make_constant([sensor.spike or np.inf for sensor in sensors])
        self._frozen_cycles = NUMPY.make_constant(
            [(sensor.frozen or np.inf) / manifest.period for sensor in sensors]
        )
        self._checks_spikes = any(sensor.spike for sensor in sensors)
        self._checks_frozen = any(sensor.frozen for sensor in sensors)
        self._is_unquantized = np.array([not sensor.quantized for sensor in sensors])
        self._excitation_move = NUMPY.make_constant(
            [EXCITATION_FRACTION * compute_width(actuator.range) for actuator in manifest.actuators.values()]
        )
        critical = find_critical_signals(manifest)
        self._is_critical = np.array([name in critical for name in manifest.sensors])
        settings = manifest.guard or derive_sensor_settings(manifest)
        noisy = [name in settings.noisy_sensors for name in manifest.sensors]
        self._noise = NoiseMonitor(manifest, noisy) if any(noisy) else None
        self._response = settings.response_model and ResponseMonitor(manifest, settings.response_model)
        # [i, j]: the residual of sensor j uses sensor i.
        self._regressors = np.eye(len(sensors), dtype=bool)
        if model := settings.response_model:
            weights = np.reshape(model.weights, (-1, len(sensors) + len(manifest.actuators), len(sensors)))
            self._regressors |= weights[:, : len(sensors)].any(axis=0)

    def create_memory(self, plant_count: int) -> SensorMemory:
        last_good = np.tile(self._midpoint, (plant_count, 1))
        commands = np.zeros((*last_good.shape, len(self._excitation_move)), np.float32)
        return SensorMemory(
            last_good,
            np.full_like(last_good, np.inf),
            np.zeros_like(last_good),
            commands,
            self._noise.create_memory(plant_count) if self._noise else None,
            self._response.create_memory(plant_count) if self._response else None,
        )

    def check_sensors(
        self,
        memory: SensorMemory,
        measured: Floats,
        applied: Floats,
        in_control: Flags,
        driven: Flags,
        faults: FaultSet,
    ) -> tuple[SensorMemory, Flags | None]:
        """Return the next memory and a mask of the invalid readings, or None if all are valid.

        `in_control`, [batch], marks the plants in control, and `driven` those driven for exactly one period.
        """
        last_good, age, repeat_cycles, commands, noise, response = memory
        in_range = (measured >= self._low) & (measured <= self._high)
        fault_masks = {} if has_all_flags(in_range) else {Cause.BAD_SENSOR: ~in_range}
        if self._checks_spikes:
            fault_masks[Cause.SPIKE] = abs(self._wrap(measured - last_good)) > self._max_change * (age + 1)
        if self._checks_frozen:
            changed = (measured != last_good) | np.isinf(age)
            is_excited = (abs(applied[:, None] - commands) > self._excitation_move).any(axis=2)
            repeat_cycles = np.where(changed, 0, repeat_cycles + (self._is_unquantized | is_excited))
            commands = np.where(changed[..., None], applied[:, None], commands)
            fault_masks[Cause.FROZEN] = repeat_cycles >= self._frozen_cycles
        if self._noise and noise:
            noise, frozen = self._noise.check_noise(noise, measured)
            fault_masks[Cause.FROZEN] = frozen | fault_masks[Cause.FROZEN] if self._checks_frozen else frozen
        bad_mask = None
        for cause, fault_mask in fault_masks.items():
            if faults.add_fault(Reaction.HOLD_THEN_FALLBACK, cause, fault_mask):
                faults.add_fault(Reaction.HOLD_THEN_TRIP, cause, fault_mask & self._is_critical)
                bad_mask = fault_mask if bad_mask is None else bad_mask | fault_mask
        valid, readings = driven[:, None], measured
        if bad_mask is None:
            last_good, age = measured.copy(), np.zeros(age.shape, np.float32)
        else:
            last_good, age = np.where(bad_mask, last_good, measured), np.where(bad_mask, age + 1, 0)
            valid = valid & ~(bad_mask @ self._regressors)
            # Before the first good sample, `last_good` and `applied` are placeholders with no increment.
            readings = np.where(unknown := np.isinf(age), np.nan, last_good)
            applied = np.where(unknown.all(axis=1, keepdims=True), np.nan, applied)
        if self._response and response:
            response, unresponsive = self._response.check_response(
                response, readings, applied, in_control, valid
            )
            # The commands have already wound up, so a hold would not be safe.
            if faults.add_fault(Reaction.FALLBACK, Cause.UNRESPONSIVE, unresponsive):
                faults.add_fault(Reaction.TRIP, Cause.UNRESPONSIVE, unresponsive & self._is_critical)
        return SensorMemory(last_good, age, repeat_cycles, commands, noise, response), bad_mask


def find_critical_signals(manifest: Manifest) -> set[str]:
    """The signals without which the fallback cannot run or a limit cannot be monitored."""
    law, names = manifest.fallback, np.array(list(manifest.signals))
    if isinstance(law, ExpressionLawSpec):
        critical = {name for command in law.commands.values() for name in command.names}
        used_goals = np.array([f"{name}.error" in critical for name in manifest.goals], bool)
    elif isinstance(law, HysteresisLawSpec):
        # A signal that only blends thresholds is not critical: any blend is safe, and its value is held.
        controlled_goals = [switch.goal for switch in law.switches.values()]
        critical, used_goals = set(), np.array([name in controlled_goals for name in manifest.goals])
    else:
        rows = LinearInputRows.build_layout(manifest, len(law.start[0]))
        used = np.array([any(row) for row in law.update])
        used_at_start = np.array(law.start)[: len(names)].any(axis=1)
        critical = set(names[used[rows.signal] | used[rows.change] | used_at_start].tolist())
        used_goals = used[rows.error] | used[rows.integrand]
    critical |= {
        *names[SignalCalculator(manifest).goal_weights[:, used_goals].any(axis=1)].tolist(),
        *manifest.limits,
    }
    for name, derived in reversed(manifest.derived.items()):
        if name in critical:
            critical |= derived.value.names
    return critical & set(manifest.signals)
