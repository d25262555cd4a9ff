"""The guard's timing, in seconds, and its derivation from the plant's time scale."""

import math
from collections.abc import Mapping

import numpy as np

from ...plant.parsing.base_model import SectionModel
from ...plant.parsing.field_types import compute_width
from ..control.signal_spec import SignalSpec
from .response_monitor import ResponseModel

# Lower bounds, in periods: below these, one noisy or lost sample could change the state.
_MIN_RIDE_PERIODS, _MIN_RECOVERY_PERIODS = 3, 10
_DEFAULT_TIME_SCALE_PERIODS = 20
_RIDE_FRACTION = 0.15  # Of the time scale.
_LOCKOUT_WINDOW_RECOVERIES = 50
_DEFAULT_WATCHDOG_PERIODS = 5


class StepResponse(SectionModel):
    """The nominal plant's sensors, one row per period, after one actuator steps by `size` from rest."""

    size: float
    rest: float = 0.0  # The command that holds the plant at its operating point.
    change: list[list[float]]
    # Per sensor: the lowest and highest multiple of `change` among the scenario's plants and setpoints.
    gain_ranges: list[tuple[float, float]] = []


class GuardSettings(SectionModel):
    """Times are in seconds."""

    ride_time: float  # Longest hold of the command over consecutive bad cycles.
    recovery_time: float  # Fault-free time in fallback before the policy returns.
    lockout_window: float  # A third fallback within it locks the policy out.
    noisy_sensors: list[str] = []  # These sensors count as frozen when their noise disappears.
    response_model: ResponseModel | None = None


def count_cycles(duration_s: float, period_s: float) -> int:
    """Whole periods in `duration_s`, at least 1."""
    return max(1, math.floor(duration_s / period_s + 1e-6))


def count_watchdog_cycles(watchdog_s: float | None, period_s: float) -> int:
    """Periods after which a PLC that receives no echo has shed."""
    return math.ceil(watchdog_s / period_s - 1e-6) if watchdog_s else _DEFAULT_WATCHDOG_PERIODS


def derive_guard_settings(
    signal_spec: SignalSpec, step_responses: Mapping[str, StepResponse], max_hold_s: float = math.inf
) -> GuardSettings:
    """`max_hold_s` is the longest hold of the command that was safe in simulation."""
    period_s, time_scale = signal_spec.period, estimate_time_scale(signal_spec, step_responses)
    ride_s = min(max(_MIN_RIDE_PERIODS, _RIDE_FRACTION * time_scale) * period_s, max_hold_s)
    recovery_s = max(_MIN_RECOVERY_PERIODS, time_scale) * period_s
    return GuardSettings(
        ride_time=count_cycles(ride_s, period_s) * period_s,
        recovery_time=recovery_s,
        lockout_window=_LOCKOUT_WINDOW_RECOVERIES * recovery_s,
    )


def estimate_time_scale(signal_spec: SignalSpec, step_responses: Mapping[str, StepResponse]) -> int:
    """Periods until the slowest actuator's main response reaches 63% of its peak.

    An integrating or unstable response has no such time; it counts until a full-range step would have
    crossed the sensor's span.
    """
    spans = np.array([compute_width(sensor.range) for sensor in signal_spec.sensors.values()])
    period_counts = []
    for name, response in step_responses.items():
        if np.any(response.change):
            full_step = compute_width(signal_spec.actuators[name].range) / abs(response.size)
            relative_change = (np.abs(response.change) / spans).max(axis=1) * full_step
            target = min(0.63 * relative_change.max(), 1)
            period_counts.append(1 + int(np.argmax(relative_change >= target)))
    return max(period_counts, default=_DEFAULT_TIME_SCALE_PERIODS)
