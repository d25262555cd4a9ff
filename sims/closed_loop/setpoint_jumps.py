"""Distinguishes a setpoint's jump from the continuous movement of a recorded series."""

import numpy as np

from ...plant.scenario.root_model import Scenario
from ..simulator import Doubles, Flags

# With these, equal changes at intervals of up to 10 periods are movement.
_DECAY, _JUMP_RATIO = 0.9, 2.0


class JumpDetector:
    """A sampled setpoint's change is always a jump. A series' change must also exceed its recent ones."""

    def __init__(self, scenario: Scenario) -> None:
        self._is_sampled = np.array([not goal.column for goal in scenario.goals.values()], dtype=bool)
        self._recent_movement: Doubles | float = 0.0

    def detect_jumps(self, setpoints: Doubles, changed: Flags) -> Flags:
        """[periods, plants], from the rows that `PlantBatch.run` returns."""
        jumped, changes = changed[1:].copy(), np.abs(np.diff(setpoints[..., : changed.shape[-1]], axis=0))
        for row, change in enumerate(() if self._is_sampled.all() else changes):
            jumped[row] &= self._is_sampled | (change > _JUMP_RATIO * _DECAY * self._recent_movement)
            self._recent_movement = _DECAY * self._recent_movement + change
        return np.asarray(jumped.any(axis=-1))
