"""The scenario's limits as a training signal: a linear penalty near `operate`, and failure at `trip`."""

from typing import NamedTuple

import numpy as np

from ...deploy.control.array_backend import NUMPY, Array, ArrayBackend
from ...deploy.control.signal_spec import SignalSpec
from ...deploy.control.signals import SignalCalculator
from ...plant.parsing.field_types import compute_midpoint, compute_width
from ...plant.scenario.signals import RANGE_MARGIN_FRACTION

# The penalty starts this fraction of the half-width inside `operate`, so that the guard does not intervene.
LIMIT_MARGIN = 0.1
# What reaching `operate` costs: in episodes' costs for a search, else in typical periods' costs.
SEARCH_EXCESS_WEIGHT, REWARD_EXCESS_WEIGHT, GRADIENT_EXCESS_WEIGHT = 0.5, 3.0, 12.0


class _LimitRow(NamedTuple):
    midpoint: Array = 0.0  # Of `operate`, like the next field.
    inverse_half_width: Array = 0.0
    threshold: Array = 1.0  # Where the penalty starts, in half-widths from `midpoint`.
    trip_midpoint: Array = 0.0
    trip_half_width: Array = np.inf


class LimitPenalty:
    def __init__(self, signal_spec: SignalSpec, backend: ArrayBackend = NUMPY) -> None:
        self._backend = backend
        self._signals = SignalCalculator(signal_spec, backend)
        rows = [_build_limit_row(signal_spec, name) for name in signal_spec.signals]
        self._limits = _LimitRow(*map(backend.make_constant, zip(*rows, strict=True)))
        self._ones, self._zero = backend.make_constant(np.ones(len(rows))), backend.make_constant(0.0)

    def evaluate_limits(self, sensors: Array, setpoint: Array) -> tuple[Array, Array]:
        """The depth into the margin, in half-widths summed over signals, and whether a trip occurs."""
        xp, wrap, limits, zero = self._backend.xp, self._signals.wrap_angles, self._limits, self._zero
        values = self._signals.compute_signals(sensors, setpoint)
        excess = xp.abs(wrap(values - limits.midpoint)) * limits.inverse_half_width - limits.threshold
        trip_excess = xp.abs(wrap(values - limits.trip_midpoint)) - limits.trip_half_width
        return xp.maximum(excess, zero) @ self._ones, xp.maximum(trip_excess, zero) @ self._ones != 0


def _build_limit_row(signal_spec: SignalSpec, name: str) -> _LimitRow:
    """Without a limit, a sensor's span serves as `operate`, and the span with its margin as `trip`."""
    limit, sensor, row = signal_spec.limits.get(name), signal_spec.sensors.get(name), _LimitRow()
    span = sensor.range if sensor and not sensor.turn else None
    if trip := (limit and limit.trip) or span:
        margin = 0 if limit and limit.trip else RANGE_MARGIN_FRACTION * compute_width(trip)
        row = _LimitRow(trip_midpoint=np.mean(trip), trip_half_width=compute_width(trip) / 2 + margin)
    if not (operate := limit.inner_range if limit else span):
        return row
    midpoint, half_width = compute_midpoint(operate), compute_width(operate) / 2
    lowest, highest = signal_spec.setpoints[name].range if name in signal_spec.goals else (midpoint, midpoint)
    clearance = min(lowest - operate[0], operate[1] - highest) / half_width
    # A sensor often reads one end of its span, so a span without a limit gets no margin.
    threshold = 1 - min(LIMIT_MARGIN, clearance / 2) if limit else 1.0
    return row._replace(midpoint=midpoint, inverse_half_width=1 / half_width, threshold=threshold)
