"""Range, rate and level limits on commands: the same code in training and on the equipment."""

from itertools import zip_longest

import numpy as np

from .array_backend import NUMPY, Array, ArrayBackend
from .signal_spec import SignalSpec


class Limiter:
    def __init__(self, signal_spec: SignalSpec, backend: ArrayBackend = NUMPY) -> None:
        actuators = signal_spec.actuators.values()
        self._backend = backend
        self.low = backend.make_constant([actuator.range[0] for actuator in actuators])
        self.high = backend.make_constant([actuator.range[1] for actuator in actuators])
        self.max_move = backend.make_constant(
            [(actuator.max_rate or np.inf) * signal_spec.period for actuator in actuators]
        )
        # One row for each step up. An actuator with fewer steps repeats its highest level.
        levels = np.array(list(zip_longest(*(actuator.levels for actuator in actuators), fillvalue=-np.inf)))
        levels = np.maximum.accumulate(levels)
        self._level_steps = [
            (backend.make_constant(midpoint), backend.make_constant(upper))
            for midpoint, upper in zip((levels[:-1] + levels[1:]) / 2, levels[1:], strict=True)
        ]

    def __call__(self, requested: Array, applied: Array) -> Array:
        """The nearest command that is in range and within `max_move` of `applied`. NaN stays NaN."""
        reachable = self._backend.clip(requested, applied - self.max_move, applied + self.max_move)
        return self.round_to_valid(reachable)

    def round_to_valid(self, values: Array) -> Array:
        """The nearest value in range; with levels, the nearest of them. NaN stays NaN."""
        nearest = self._backend.clip(values, self.low, self.low if self._level_steps else self.high)
        for midpoint, upper in self._level_steps:
            nearest = self._backend.xp.where(values > midpoint, upper, nearest)
        return nearest
