"""The design of a `ResponseModel`: its channels and its time constants."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...plant.parsing.field_types import compute_width
from ..control.array_backend import Flags, Floats
from ..control.signal_spec import SignalSpec
from .guard_settings import StepResponse, estimate_time_scale
from .response_monitor import UNBOUNDED, EvidenceChannel, ResponseModel

PREDICTION_RESIDUAL, COMMAND_RESIDUAL, RATE_RESIDUAL = 0, 1, 2
RATE_FEATURE_INDEX = 3
MIN_RESPONSE_PERIODS = 8
_FEATURE_COUNT = 7
_MAX_HAZARDOUS_MOVE, _MIN_CONSTANT_MOVE = 0.2, 0.07  # Of an actuator's range.
_NEVER = 2**24
_BAND_FRACTION = 2e-4  # Of the span.
_HORIZON_TIME_SCALES = 8
_MIN_RESPONSE = 1e-4  # Of the sensor's span, for a step across the actuator's range.


class ChannelDesign(NamedTuple):
    residual_index: int
    decay: float
    band_factor: float  # Of the sensor's noise band.
    warm_up_cycles: int
    # The threshold is at least the evidence of a step of this fraction of an actuator's range that moves
    # nothing: undeclared friction, deadband and slow loads look the same.
    min_step_fraction: float
    confirmation_cycles: int = 3
    latch_cycles: int = 3
    arming_cycles: int = 0


class ResponseDesign(NamedTuple):
    horizon: int  # Periods over which a fault builds up.
    feature_decay: Floats
    channels: list[ChannelDesign]
    steps: Floats  # See `stack_step_responses`.
    responsive: Flags  # [sensors]: some command moves it.


def create_design(signal_spec: SignalSpec, step_responses: Mapping[str, StepResponse]) -> ResponseDesign:
    time_scale = max(estimate_time_scale(signal_spec, step_responses), 4)
    horizon = _HORIZON_TIME_SCALES * time_scale
    fast_decay, slow_decay = np.exp(-4 / time_scale), np.exp(-2 / horizon)
    arming = 4 * time_scale
    channels = [
        # An exactly constant reading, however slow the windup.
        ChannelDesign(PREDICTION_RESIDUAL, 1.0, 0.0, 0, 0.05),
        # A hard move, or a reading that stopped in mid-move.
        ChannelDesign(PREDICTION_RESIDUAL, fast_decay, 1.0, 0, 0.04),
        # The warm-ups skip the turning point of a healthy response, and then its settling.
        ChannelDesign(PREDICTION_RESIDUAL, slow_decay, 1.0, 4, 0.04, arming_cycles=arming),
        ChannelDesign(PREDICTION_RESIDUAL, slow_decay, 1.0, 2 * time_scale, 0.06, arming_cycles=arming),
        # A drifting or detached sensor.
        ChannelDesign(
            PREDICTION_RESIDUAL,
            slow_decay,
            UNBOUNDED,
            time_scale,
            0.4,
            latch_cycles=_NEVER,
            arming_cycles=arming,
        ),
        # A rate sensor reveals a constant creep, which a prediction from increments cannot.
        ChannelDesign(RATE_RESIDUAL, 1.0, 1.0, 0, 0.0, arming_cycles=time_scale // 2),
        # For a plant so nonlinear that the prediction's own error would hide the fault.
        ChannelDesign(COMMAND_RESIDUAL, slow_decay, 1.0, 2, 0.05, max(8, time_scale // 2), latch_cycles=1),
        # The engage transient does not affect this residual, so it needs no arming. It must be last.
        ChannelDesign(COMMAND_RESIDUAL, slow_decay, 1.0, 3, 0.1),
    ]
    spans = np.array([compute_width(sensor.range) for sensor in signal_spec.sensors.values()])
    steps = stack_step_responses(signal_spec, step_responses)
    responsive = abs(steps).max(axis=(0, 1), initial=0) > _MIN_RESPONSE * spans
    # Slower features would retain an old move, through the gain error, long after the plant has settled.
    feature_decay = np.append(0, np.exp(-1 / np.geomspace(1, 2 * time_scale, _FEATURE_COUNT - 1)))
    return ResponseDesign(horizon, feature_decay, channels, steps, responsive)


def stack_step_responses(signal_spec: SignalSpec, step_responses: Mapping[str, StepResponse]) -> Floats:
    """[periods, actuators, sensors], for a step across each actuator's range."""
    period_count = min((len(response.change) for response in step_responses.values()), default=0)
    steps = np.zeros((period_count, len(signal_spec.actuators), len(signal_spec.sensors)))
    for index, (name, actuator) in enumerate(signal_spec.actuators.items()):
        if period_count and (response := step_responses.get(name)):
            steps[:, index] = (
                np.array(response.change[:period_count]) * compute_width(actuator.range) / response.size
            )
    return steps


def compute_command_weights(signal_spec: SignalSpec, design: ResponseDesign) -> Floats:
    """[features, inputs, sensors]: the residual is the commands' move, as a fraction of their range.

    Each actuator is weighted by its part in the onset of the sensor's response.
    """
    sensor_count = len(signal_spec.sensors)
    ranges = [[compute_width(actuator.range)] for actuator in signal_spec.actuators.values()]
    weights = np.zeros((len(design.feature_decay), sensor_count + len(ranges), sensor_count))
    for index in np.flatnonzero(design.responsive):
        peaks = abs(design.steps[..., index]).max(axis=1)
        onset = design.steps[np.argmax(peaks >= 0.1 * peaks.max()), :, index]
        weights[0, sensor_count:, index] = onset / abs(onset).max()
    weights[0, sensor_count:] /= ranges
    return weights


def compute_rate_weights(signal_spec: SignalSpec, design: ResponseDesign, feature_index: int) -> Floats:
    """[features, inputs, sensors]; zero for a sensor whose rate no other sensor reads.

    residual = highpass(change of the reading - factor * mean rate), with the time constant of that feature.
    The evidence is then the lowpass of their disagreement, and a bias of the rate has no effect.
    """
    sensor_count = len(signal_spec.sensors)
    decay = design.feature_decay[feature_index]
    rows = [0, feature_index]
    weights = np.zeros((len(design.feature_decay), sensor_count + len(signal_spec.actuators), sensor_count))
    for index in np.flatnonzero(design.responsive & (len(design.steps) >= MIN_RESPONSE_PERIODS)).tolist():
        if rate := _find_rate_sensor(design.steps, index):
            rate_index, factor = rate
            weights[rows, index, index] = 1 / decay, 1 - 1 / decay
            weights[rows, rate_index, index] = factor / (2 * decay), -factor * (1 + 1 / decay) / 2
    return weights


def _find_rate_sensor(steps: Floats, index: int) -> tuple[int, float] | None:
    """Another sensor whose mean over a period, times the returned factor, is this one's change."""
    change = np.diff(steps[..., index], axis=0).ravel()
    means = ((steps[1:] + steps[:-1]) / 2).reshape(len(change), -1)
    factors = change @ means / ((means**2).sum(axis=0) + 1e-30)
    errors = np.linalg.norm(change[:, None] - factors * means, axis=0)
    errors[index] = np.inf
    best = int(errors.argmin())
    return (best, float(factors[best])) if errors[best] < 0.02 * np.linalg.norm(change) else None


def compute_hazardous_moves(signal_spec: SignalSpec, design: ResponseDesign, growth: float) -> Floats:
    """[sensors]: the move of the commands, as a fraction of their range, that carries a reading to a limit.

    It is UNBOUNDED where it is large enough for the other channels to detect first, and
    where the response does not settle.
    """
    peaks = abs(design.steps).max(axis=1)
    peak = peaks.max(axis=0, initial=1e-30)
    settles = (growth < 1) & (peaks[-len(peaks) // 4 :].min(axis=0, initial=np.inf) > 0.95 * peak)
    moves = _compute_headroom(signal_spec) / peak
    return np.where(settles & (moves < _MAX_HAZARDOUS_MOVE), moves, UNBOUNDED)


def create_constant_channel(
    signal_spec: SignalSpec, design: ResponseDesign, hazardous_moves: Floats, noisy_sensors: list[str]
) -> tuple[ChannelDesign, Floats]:
    """A channel and its thresholds for noisy sensors that freeze before their noise has been measured.

    Simulation cannot calibrate it, as a noisy reading is never constant there.
    """
    checked = np.isin(list(signal_spec.sensors), noisy_sensors) & (hazardous_moves < UNBOUNDED)
    peaks = abs(design.steps[..., checked]).max(axis=1)
    dead_time_cycles = int((peaks < 0.02 * peaks.max(axis=0, initial=0)).sum(axis=0).max(initial=0))
    cycles = 3 + dead_time_cycles
    thresholds = np.where(checked, np.maximum(hazardous_moves / 2, _MIN_CONSTANT_MOVE), UNBOUNDED)
    return ChannelDesign(COMMAND_RESIDUAL, 1.0, 0.0, 0, 0, cycles, cycles), thresholds


def _compute_headroom(signal_spec: SignalSpec) -> Floats:
    """Per sensor, the minimum distance from its setpoints, or else its limits' midpoint, to a limit."""
    distances = []
    for name, sensor in signal_spec.sensors.items():
        limit = signal_spec.limits.get(name)
        low, high = limit.outer_range if limit else sensor.range
        setpoints = (
            signal_spec.setpoints[name].range if name in signal_spec.goals else ((low + high) / 2,) * 2
        )
        # A setpoint may lie at the end of the span, as for a wrapped angle or a tank that is emptied.
        distances.append(max(min(setpoints[0] - low, high - setpoints[1]), (high - low) / 10))
    return np.array(distances)


def get_default_noise_band(signal_spec: SignalSpec, name: str) -> float:
    """The band of a sensor whose noise is not known."""
    goal = signal_spec.goals.get(name)
    return goal.tolerance if goal else _BAND_FRACTION * compute_width(signal_spec.sensors[name].range)


def assemble_model(
    design: ResponseDesign, weights: Floats, noise_band: Floats, thresholds: Floats
) -> ResponseModel:
    """`weights` is [residuals, features, inputs, sensors], and `thresholds` is [channels, sensors]."""
    thresholds = np.where(design.responsive, np.minimum(thresholds, UNBOUNDED), UNBOUNDED)
    channels = [
        EvidenceChannel(
            residual_index=channel.residual_index,
            decay=channel.decay,
            band=(
                channel.band_factor * (noise_band if channel.band_factor < UNBOUNDED else noise_band**0)
            ).tolist(),
            threshold=threshold.tolist(),
            arming_cycles=channel.arming_cycles,
            warm_up_cycles=channel.warm_up_cycles,
            confirmation_cycles=channel.confirmation_cycles,
            latch_cycles=channel.latch_cycles,
        )
        for channel, threshold in zip(design.channels, thresholds, strict=True)
    ]
    return ResponseModel(
        feature_decay=design.feature_decay.tolist(),
        weights=weights.reshape(len(weights), -1, len(noise_band)).tolist(),
        channels=channels,
    )
