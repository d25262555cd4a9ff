"""The minimum and maximum of every signal, per plant."""

from collections.abc import Iterable
from typing import Literal

import numpy as np

from ...deploy.control.array_backend import Array, Flags
from ...deploy.control.signal_spec import SignalSpec
from ...deploy.control.signals import SignalCalculator
from ...plant.parsing.field_types import Span, compute_midpoint
from ...sims.simulator import Ids


class Excursions:
    """Angles are wrapped around the midpoint of their limits, as in the guard."""

    def __init__(self, signal_spec: SignalSpec, plant_count: int) -> None:
        self._signals, self._limits = SignalCalculator(signal_spec), signal_spec.limits
        self._columns = {name: self._signals.names.index(name) for name in signal_spec.signals}
        self._midpoints = np.zeros(len(self._signals.names), np.float32)
        for name, limit in signal_spec.limits.items():
            self._midpoints[self._columns[name]] = compute_midpoint(limit.outer_range)
        self._minimum, self._maximum = np.full((2, plant_count, len(self._midpoints)), np.nan, np.float32)

    def add_period(self, measured: Array, setpoint: Array, ignored: Flags) -> None:
        """Include one period's finite readings, except those of the `ignored` plants."""
        deviations = self._signals.compute_signals(measured, setpoint) - self._midpoints
        values = self._midpoints + self._signals.wrap_angles(deviations)
        is_valid = np.isfinite(values) & ~ignored[:, None]
        np.fmin(self._minimum, values, out=self._minimum, where=is_valid)
        np.fmax(self._maximum, values, out=self._maximum, where=is_valid)

    def count_outside(self, limit_kind: Literal["operate", "trip"], plants: Flags) -> int:
        """The number of `plants` that had a signal outside its limits of `limit_kind`."""
        is_outside = np.zeros(len(self._minimum), dtype=bool)
        for name, limit in self._limits.items():
            if span := getattr(limit, limit_kind):
                column = self._columns[name]
                is_outside |= (self._minimum[:, column] < span[0]) | (self._maximum[:, column] > span[1])
        return int((is_outside & plants).sum())

    def get_spans(self, names: Iterable[str], plants: Flags | Ids) -> dict[str, Span]:
        """(minimum, maximum) over `plants` of the signals in `names` that had a finite value."""
        minimum = np.fmin.reduce(self._minimum[plants], initial=np.nan)
        maximum = np.fmax.reduce(self._maximum[plants], initial=np.nan)
        return {
            name: (float(minimum[column]), float(maximum[column]))
            for name in names
            if np.isfinite(minimum[column := self._columns[name]])
        }
