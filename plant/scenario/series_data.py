"""The values read from a scenario's `series`, and their split by time."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..array_types import FloatArray, Mask


class SeriesColumn(NamedTuple):
    time: FloatArray  # Seconds from the file's first row, increasing.
    values: FloatArray
    interpolate: bool
    label: str
    lines: NDArray[np.int64]  # Line numbers in the file.
    ends_outage: Mask  # Whether an outage longer than `MAX_HELD_STEPS` precedes the value.

    def sample_values(self, times_s: FloatArray) -> FloatArray:
        if self.interpolate:
            return np.interp(times_s, self.time, self.values)
        # The tolerance covers rounding in a sum of periods that should equal a row's time.
        return self.values[np.searchsorted(self.time, times_s + 1e-6, "right") - 1]


class SeriesPartition(NamedTuple):
    start_s: float
    end_s: float
    episode_starts_s: FloatArray  # Row times from which a whole episode fits in the partition with no gap.


@dataclass(frozen=True, eq=False)
class SeriesData:
    disturbances: dict[str, SeriesColumn]
    goals: dict[str, SeriesColumn]
    training: SeriesPartition
    held_out: SeriesPartition
    selection: SeriesPartition | None = None
