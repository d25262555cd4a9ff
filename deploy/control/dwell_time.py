"""Minimum on and off times. Both the controller's step and the guard enforce them."""

import math
from typing import NamedTuple

from .array_backend import NUMPY, Array, ArrayBackend
from .signal_spec import SignalSpec


class DwellWindow(NamedTuple):
    """The lowest and highest level that each actuator may have in the coming period."""

    low: Array
    high: Array
    elapsed_periods: Array  # [..., 2 x actuators]: since the last step up, then down; capped at the minimum.


class DwellTimer:
    """The initial memory, all zeros, treats every actuator as having just switched."""

    def __init__(self, signal_spec: SignalSpec, backend: ArrayBackend = NUMPY) -> None:
        actuators = signal_spec.actuators.values()
        self._backend = backend
        self._low = backend.make_constant([actuator.range[0] for actuator in actuators])
        self._high = backend.make_constant([actuator.range[1] for actuator in actuators])
        min_times_s = [actuator.min_on for actuator in actuators] + [
            actuator.min_off for actuator in actuators
        ]
        self._min_periods = backend.make_constant(
            [count_dwell_periods(time_s, signal_spec.period) for time_s in min_times_s]
        )
        self._one = backend.make_constant(1.0)
        self._actuator_count = len(actuators)
        self.memory_size = 3 * self._actuator_count

    def step(self, level: Array, memory: Array, switch_age: Array = None) -> tuple[DwellWindow, Array]:
        """`level` is applied. `switch_age` is the minimum age of a new level, in periods: 1 or 0."""
        backend, xp, actuator_count = self._backend, self._backend.xp, self._actuator_count
        previous_level, elapsed_periods = backend.split_columns(memory, (actuator_count, 2 * actuator_count))
        has_switched = backend.join_columns([level - previous_level, previous_level - level]) > 0
        elapsed_periods = xp.where(
            has_switched,
            xp.minimum(elapsed_periods, self._one if switch_age is None else switch_age),
            elapsed_periods,
        )
        on_margin, off_margin = backend.split_columns(
            elapsed_periods - self._min_periods, (actuator_count, actuator_count)
        )
        window = DwellWindow(
            xp.where(on_margin < 0, level, self._low),
            xp.where(off_margin < 0, level, self._high),
            elapsed_periods,
        )
        return window, backend.join_columns([level, xp.minimum(elapsed_periods + 1, self._min_periods)])


def count_dwell_periods(duration_s: float, period_s: float) -> int:
    return max(1, math.ceil(duration_s / period_s - 1e-9))
