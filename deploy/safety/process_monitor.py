"""Monitors the process: sensors, setpoints, limits, the trained envelope and actuator chatter."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ...plant.parsing.field_types import Span, compute_midpoint, compute_width
from ..control.array_backend import NUMPY, Flags, Floats, has_any_flag, make_row, select_where
from ..control.signals import SignalCalculator
from .manifest import Manifest
from .saturation import get_guarded_limit
from .sensor_monitor import SensorMemory, SensorMonitor
from .setpoint_monitor import SetpointMemory, SetpointMonitor
from .status_codes import Cause, FaultSet, Reaction

ENVELOPE_CYCLES = 3
# Travel per period is averaged exponentially over this many periods, then compared with `Manifest.chatter`.
CHATTER_PERIODS = 50
RECOVERY_MARGIN = 0.05  # Fraction of `operate`, at each end, in which the policy does not resume.


class ProcessMemory(NamedTuple):
    sensors: SensorMemory
    setpoints: SetpointMemory
    values: Floats  # [batch, signals]; NaN where the reading was bad.
    rate: Floats  # Filtered change per period.
    envelope_violation_cycles: Floats  # [batch, signals]: consecutive cycles outside the envelope.
    applied: Floats
    travel: Floats  # [batch, actuators]: averaged movement per period.

    @property
    def setpoint(self) -> Floats:
        """The setpoints in use."""
        return self.setpoints.in_use


class ColumnBounds:
    """A span for each column, or None for no bound. NaN is never outside."""

    def __init__(self, spans: Iterable[Span | None]) -> None:
        ends = NUMPY.make_constant([span or (-np.inf, np.inf) for span in spans]).reshape(-1, 2)
        self.low, self.high = make_row(ends[:, 0]), make_row(ends[:, 1])

    def is_outside(self, values: Floats) -> Flags:
        outside: Flags = (values < self.low) | (values > self.high)
        return outside


class ProcessMonitor:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._signals = signals = SignalCalculator(manifest)
        self._sensor_monitor = SensorMonitor(manifest)
        limits = [get_guarded_limit(manifest, name) for name in signals.names]
        outer = [limit.outer_range for limit in limits]
        self._trip, self._outer = ColumnBounds(limit.trip for limit in limits), ColumnBounds(outer)
        self._operate = ColumnBounds(limit.operate for limit in limits)
        lows, highs = np.fmax(self._trip.low, self._operate.low), np.fmin(self._trip.high, self._operate.high)
        self._inner = ColumnBounds(zip(lows[0], highs[0], strict=True))
        self._recovery_bounds = ColumnBounds(
            limit.operate and _expand_span(limit.operate, -RECOVERY_MARGIN) for limit in limits
        )
        self._envelope = ColumnBounds(manifest.envelope.get(name) for name in signals.names)
        self._setpoint_monitor = SetpointMonitor(manifest)
        self._has_angles = any(signal.turn for signal in manifest.signals.values())
        self._limit_centre = make_row(
            [compute_midpoint(span) if np.isfinite(span).all() else 0.0 for span in outer]
        )
        ranges = [sensor.range for sensor in manifest.sensors.values()] + [(0, 0)] * len(manifest.derived)
        self._range_centre = make_row([compute_midpoint(span) for span in ranges])
        lookahead_periods = (
            np.array([manifest.stopping_time.get(name, 0) for name in signals.names]) / manifest.period
        )
        self._lookahead_periods = make_row(lookahead_periods)
        # A longer lookahead amplifies the rate's noise and tolerates more lag, so it gets a slower filter.
        self._rate_gain = make_row(1 / np.maximum(lookahead_periods / 4, 2))
        self._zero, self._chatter_periods = NUMPY.make_constant(0), NUMPY.make_constant(CHATTER_PERIODS)
        self._max_travel = make_row(
            [
                manifest.chatter.get(name, np.inf) * compute_width(actuator.range)
                for name, actuator in manifest.actuators.items()
            ]
        )

    def create_memory(self, plant_count: int) -> ProcessMemory:
        signals = np.zeros((plant_count, len(self._signals.names)), np.float32)
        commands = np.zeros((plant_count, len(self._manifest.actuators)), np.float32)
        setpoint = self._setpoint_monitor.create_memory(plant_count)
        sensors = self._sensor_monitor.create_memory(plant_count)
        return ProcessMemory(
            sensors, setpoint, signals + np.nan, signals, signals, commands + np.nan, commands
        )

    def check_process(
        self,
        memory: ProcessMemory,
        measured: Floats,
        setpoint: Floats,
        applied: Floats,
        is_active: Flags,
        in_control: Flags,
        driven: Flags,
        faults: FaultSet,
    ) -> ProcessMemory:
        """Return the next memory. Its `sensors.last_good` and `setpoint` are the controllers' inputs.

        `is_active` marks the plants in ACTIVE. See `SensorMonitor.check_sensors` for the other masks.
        """
        sensors, bad_mask = self._sensor_monitor.check_sensors(
            memory.sensors, measured, applied, in_control, driven, faults
        )
        setpoints = self._setpoint_monitor.check_setpoints(
            memory.setpoints, setpoint, sensors.last_good, faults
        )
        setpoint = setpoints.in_use
        values = self._signals.compute_signals(sensors.last_good, setpoint)
        if self._manifest.derived:
            faults.add_fault(Reaction.HOLD_THEN_TRIP, Cause.BAD_SENSOR, ~np.isfinite(values))
        if bad_mask is not None:
            values = self._signals.compute_signals(np.where(bad_mask, np.nan, measured), setpoint)
        wrapped = self._wrap_around_centre(self._limit_centre, values)
        if has_any_flag(self._inner.is_outside(wrapped)):
            faults.add_fault(Reaction.TRIP, Cause.OUTSIDE_TRIP, self._trip.is_outside(wrapped))
            faults.add_fault(Reaction.FALLBACK, Cause.OUTSIDE_OPERATE, self._operate.is_outside(wrapped))
        rate, violation_cycles, travel = memory.rate, memory.envelope_violation_cycles, memory.travel
        if self._manifest.stopping_time:
            change = self._signals.wrap_angles(values - memory.values)
            rate = select_where(np.isfinite(change), rate + self._rate_gain * (change - rate), rate)
            faults.add_fault(
                Reaction.FALLBACK,
                Cause.HEADING_OUT,
                self._outer.is_outside(wrapped + rate * self._lookahead_periods),
            )
        if self._manifest.envelope:
            violation_cycles = self._check_envelope(violation_cycles, values, faults)
        if self._manifest.chatter:
            move = np.fmax(abs(applied - memory.applied), self._zero)
            travel = travel + (move - travel) / self._chatter_periods
            travel = select_where(is_active[:, None], travel, self._zero)
            faults.add_fault(Reaction.FALLBACK, Cause.CHATTER, travel > self._max_travel)
        return ProcessMemory(sensors, setpoints, values, rate, violation_cycles, applied.copy(), travel)

    def is_settled(self, memory: ProcessMemory) -> Flags:
        """[batch]: all signals are inside the envelope, and inside `operate` by RECOVERY_MARGIN."""
        is_near_limit = self._recovery_bounds.is_outside(
            self._wrap_around_centre(self._limit_centre, memory.values)
        )
        settled: Flags = ~np.any(is_near_limit | (memory.envelope_violation_cycles > 0), axis=1)
        return settled

    def _check_envelope(self, violation_cycles: Floats, values: Floats, faults: FaultSet) -> Floats:
        outside = self._envelope.is_outside(self._wrap_around_centre(self._range_centre, values))
        if not has_any_flag(outside):
            return np.zeros(violation_cycles.shape, np.float32)
        violation_cycles = (violation_cycles + 1) * outside
        faults.add_fault(Reaction.FALLBACK, Cause.OUTSIDE_ENVELOPE, violation_cycles >= ENVELOPE_CYCLES)
        return violation_cycles

    def _wrap_around_centre(self, centre: Floats, values: Floats) -> Floats:
        """Wrap the angles in `values` to within half a turn of `centre`."""
        return centre + self._signals.wrap_angles(values - centre) if self._has_angles else values


def _expand_span(span: Span, fraction: float) -> Span:
    return span[0] - fraction * compute_width(span), span[1] + fraction * compute_width(span)
