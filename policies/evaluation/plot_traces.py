"""Decimated traces of the judged episodes for the report's plots, in bounded memory."""

from math import ceil

import numpy as np

from ...deploy.control.array_backend import Array
from ...sims.closed_loop.plant_batch import PlantBatch
from ...sims.simulator import Doubles, Flags

_MAX_ROW_COUNT, _MIN_ROW_COUNT = 600, 200
_MAX_SAMPLE_COUNT = 2_000_000  # Rows times episodes.
_MIN_INTERVAL_COUNT = 4  # The traces cover this many of the longest `changes_every`, or the whole episode.


class PlotTraces:
    """Records every `_stride`-th period, up to `row_count` rows."""

    def __init__(self, plant_batch: PlantBatch) -> None:
        scenario, step_count = plant_batch.scenario, plant_batch.scenario.episode_step_count
        max_rows = int(np.clip(_MAX_SAMPLE_COUNT // plant_batch.plant_count, _MIN_ROW_COUNT, _MAX_ROW_COUNT))
        interval_steps = max(goal.changes_every or 0 for goal in scenario.goals.values()) / scenario.period
        stride = ceil(min(step_count, _MIN_INTERVAL_COUNT * interval_steps or step_count) / max_rows)
        self._stride, self._period_count = stride, 0
        self._changed = np.zeros((plant_batch.plant_count, len(scenario.goals)), dtype=bool)
        self.row_count, self.row_seconds = min(step_count // stride, max_rows), stride * scenario.period
        self.columns: dict[str, Array] = {}  # Each is [rows, episodes, columns].

    def add_period(self, plant_batch: PlantBatch, changed: Flags, setpoint: Doubles) -> None:
        """Call after a step. `changed` (the targets that changed) and `setpoint` are from before it."""
        row, remainder = divmod(self._period_count, self._stride)
        self._period_count += 1
        self._changed = self._changed | changed if remainder else changed
        if remainder < self._stride - 1 or row >= self.row_count:
            return
        values = {
            "changed": self._changed,
            "setpoint": setpoint,
            "command": plant_batch.applied,
            "error": plant_batch.errors,
            "truth": plant_batch.truth,
        } | ({"state": plant_batch.state.simulator.state} if plant_batch.scenario.plant.model else {})
        for name, value in values.items():
            if row == 0:
                self.columns[name] = np.empty((self.row_count, *np.shape(value)), np.float32)
            self.columns[name][row] = value
