"""A table of cycle rows, from the running loop or from a recording."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...plant.parsing.field_types import compute_midpoint
from ..control.array_backend import AngleWrapper
from ..control.signal_spec import SignalSpec
from ..control.signals import SignalCalculator

Float64Array = NDArray[np.float64]


class CycleTable:
    """`columns` come from `file_format.list_columns`. States and causes are numeric codes."""

    def __init__(self, columns: Sequence[str], rows: ArrayLike) -> None:
        self.columns = list(columns)
        self.rows: Float64Array = np.array(rows, np.float64).reshape(-1, len(columns))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, column: str) -> Float64Array:
        return self.rows[:, self.columns.index(column)]

    def get_group(self, name: str) -> Float64Array:
        """The columns `name.*`, as [cycles, columns]."""
        return self.rows[:, list_group_indexes(self.columns, name)]

    def select_rows(self, selection: Any) -> "CycleTable":
        return CycleTable(self.columns, self.rows[selection])

    @property
    def cycle_durations_s(self) -> Float64Array:
        """Real seconds from waking to the end of the write."""
        return self["read_s"] + self["decide_s"] + self["write_s"]

    @np.errstate(all="ignore")
    def compute_signals(self, signal_spec: SignalSpec) -> dict[str, Float64Array]:
        """Sensors and derived signals. An angle is wrapped into the revolution centred on its limits."""
        measured, setpoint = (self.get_group(name).astype(np.float32) for name in ("measured", "setpoint"))
        signals = {}
        for name, values in zip(
            signal_spec.signals,
            SignalCalculator(signal_spec).compute_signals(measured, setpoint).T,
            strict=True,
        ):
            if (turn := signal_spec.signals[name].turn) and (limit := signal_spec.limits.get(name)):
                centre = compute_midpoint(limit.outer_range)
                values = centre + AngleWrapper([turn])(values[:, None] - centre)[:, 0]
            signals[name] = values.astype(np.float64)
        return signals


def list_group_indexes(columns: Sequence[str], group: str) -> list[int]:
    return [index for index, column in enumerate(columns) if column.startswith(f"{group}.")]


def round_finite(value: Any) -> float:
    """Round to 7 significant digits, the precision of a float32."""
    return float(f"{value:.7g}")


def round_for_json(value: Any) -> float | None:
    """NaN and infinity, which JSON lacks, become None."""
    return round_finite(value) if np.isfinite(value) else None
