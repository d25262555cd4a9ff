"""Finds signals in a wide table (a column per signal) or a long table (a row per tag and time)."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..array_types import FloatArray, Mask
from ..units import get_conversion
from .quality import find_bad_rows, find_quality_columns
from .reader import Table, normalize_label, split_unit
from .row_order import require_one_series, require_time_order
from .timestamps import TIME_NAMES, find_time_column, read_seconds

_VALUE_NAMES = ("value", "val")
_UNIT_NAMES = ("unit", "units", "engunits", "engineeringunits", "uom")
_MAX_TAGS = 10_000


class _Signal(NamedTuple):
    values: FloatArray  # NaN in other tags' rows, in empty cells and in invalid ones.
    unit: str
    column: int
    rows: Mask  # The rows of its tag in a long table; all rows in a wide table.
    is_bad_quality: Mask


class SignalColumns:
    """The signals under `labels`. A label is a name or a 1-based column number, with an optional `[UNIT]`."""

    def __init__(self, path: Path, labels: Collection[str], time_label: str, section: str) -> None:
        """`time_label` is empty to detect the time column, or `none` for rows one period apart."""
        self.table = table = Table(path, [*labels, time_label, *TIME_NAMES, *_VALUE_NAMES], section)
        self._time_label = time_label
        self._column_indices = {
            label: column for label in labels if (column := self._find_column(label)) is not None
        }
        all_rows = np.ones(len(table.lines), bool)
        self._signals = {
            label: self._build_signal(column, table.read_numbers(column), all_rows, table.units[column])
            for label, column in self._column_indices.items()
        } or self._find_tagged_signals(labels)

    def __contains__(self, label: str) -> bool:
        return label in self._signals

    def read_values(self, label: str, target_unit: str) -> FloatArray:
        """Return one value per row, in `target_unit`. Raises ValueError if the unit cannot be converted."""
        values, unit, *_ = self._signals[label]
        unit = split_unit(label)[1] or unit
        try:
            scale, offset = get_conversion(unit, target_unit)
        except ValueError:
            # Letter case is ignored only as a last resort, because `MW` is not `mW`.
            if "".join(unit.lower().split()) != "".join(target_unit.lower().split()):
                raise
            return values
        return values * scale + offset

    def find_invalid_rows(self, label: str) -> Mask:
        """Rows that mark the value as unknown. An empty cell in a wide table does not."""
        signal = self._signals[label]
        is_logged = self.table.find_filled_cells(signal.column) if self._column_indices else signal.rows
        return (is_logged & np.isnan(signal.values)) | signal.is_bad_quality

    def count_bad_quality_rows(self, label: str) -> int:
        return int(self._signals[label].is_bad_quality.sum())

    def read_time(self, period_s: float, date_format: str | None) -> FloatArray | None:
        """Return each row's time in seconds, or None if the table has no time column."""
        table, time_label = self.table, self._time_label
        column = (
            self._find_column(time_label)
            if time_label
            else find_time_column(table, set(self._column_indices.values()))
        )
        if column is None and self._signals and not self._column_indices:
            raise table.make_error(
                f"has a row for each tag, so name its time column as `{table.section}.time`"
            )
        if column is None:
            return (
                np.arange(len(table.lines), dtype=float) * period_s if time_label.lower() == "none" else None
            )
        time = read_seconds(table, column, split_unit(time_label)[1] or table.units[column], date_format)
        signals = self._signals.values()
        excluded_columns = {column, *(signal.column for signal in signals)}
        for label, signal in self._signals.items():
            require_one_series(table, label, time, signal.values, excluded_columns)
        for group in [signals] if self._column_indices else [[signal] for signal in signals]:
            require_time_order(
                table, time, np.array([signal.values for signal in group]), not self._column_indices
            )
        return time

    def _find_column(self, label: str) -> int | None:
        name, labels = split_unit(label)[0], self.table.labels
        matches = find_matches(labels, label)
        if len(matches) > 1:
            numbers = " and ".join(str(index + 1) for index in matches)
            raise self.table.make_error(
                f"'{name}' could be column {numbers}; give its number in place of its name"
            )
        if matches:
            return matches[0]
        return int(name) - 1 if name.isdecimal() and 1 <= int(name) <= len(labels) else None

    def _iter_named_columns(self, names: Collection[str]) -> Iterator[int]:
        return (index for index, label in enumerate(self.table.labels) if normalize_label(label) in names)

    def _build_signal(self, column: int, values: FloatArray, rows: Mask, unit: str) -> _Signal:
        is_bad = np.zeros(len(rows), bool)
        for quality_column in find_quality_columns(
            self.table, column, [column, *self._column_indices.values()]
        ):
            is_bad |= find_bad_rows(self.table, quality_column, rows, not self._column_indices)
        return _Signal(np.where(rows & ~is_bad, values, np.nan), unit, column, rows, is_bad)

    def _find_tagged_signals(self, labels: Collection[str]) -> dict[str, _Signal]:
        table, value_column = self.table, next(self._iter_named_columns(_VALUE_NAMES), None)
        if value_column is None:
            return {}
        values = table.read_numbers(value_column)
        for column in filter(table.is_text, range(len(table.labels))):
            codes, names = table.get_cells(column).factorize()
            tags = [str(name).strip() for name in names[:_MAX_TAGS]]
            signals = {}
            for label in labels:
                matches = find_matches(tags, label)
                if len({tags[index].casefold() for index in matches}) > 1:
                    candidates = " or ".join(f"'{tags[index]}'" for index in matches)
                    raise table.make_error(f"'{label}' could be the tag {candidates}; give its name in full")
                if matches:
                    rows = np.isin(codes, matches)
                    unit = split_unit(tags[matches[0]])[1] or self._read_tag_unit(rows, label)
                    signals[label] = self._build_signal(value_column, values, rows, unit)
            if signals:
                return signals
        return {}

    def _read_tag_unit(self, rows: Mask, label: str) -> str:
        column = next(self._iter_named_columns(_UNIT_NAMES), None)
        units = [] if column is None else self.table.get_cells(column)[rows].dropna().astype(str).str.strip()
        if len(distinct_units := sorted(set(units))) > 1:
            raise self.table.make_error(
                f"the rows of '{label}' are in different units: {', '.join(distinct_units)}"
            )
        return str(distinct_units[0]) if distinct_units else ""


def find_matches(names: Sequence[str], label: str) -> list[int]:
    """Return the indices of `names` that match `label`: exactly, else without its unit, else normalized."""
    for exact in (label, split_unit(label)[0]):
        if matches := [index for index, name in enumerate(names) if name == exact]:
            return matches
    return [
        index for index, name in enumerate(names) if name and normalize_label(name) == normalize_label(label)
    ]
