"""Converts a log's time column to seconds: elapsed time in some unit, dates, or times of day.

pandas parses the dates. This module rejects those whose order of day, month and year is ambiguous."""

import re
import warnings
from statistics import mode
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from ..errors import InputError
from ..parsing.field_types import parse_seconds
from ..units import get_conversion
from .reader import Table, normalize_label, split_unit

TIME_NAMES = ("elapseds", "timestamp", "datetime", "time", "times", "elapsed", "seconds", "t", "date")
_TIME_OF_DAY = r"(?:(\d+):)?(\d+):(\d\d(?:[.,]\d+)?)\s*([AaPp][Mm])?"
_DAY_SECONDS = 86400
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DATE = rf"\d+([-/.]) ?(?:\d\d?|{_MONTH})\1 ?\d+"
# A numeric date that does not begin with a four-digit year, so that the order of its parts is unknown.
_AMBIGUOUS_DATE = re.compile(r"(?<![\d:./-])(\d\d?)([-/.] ?| )(\d\d?)\2(\d{4}|\d\d)(?![\d:])")
_DATE_ORDERS = {"dmy": r"\4-\3-\1", "mdy": r"\4-\1-\3", "ymd": r"\1-\3-\4"}
_UNAMBIGUOUS_DATE = rf"\d{{4}}[-/.]\d\d?[-/.]\d|^\d{{8}}\D|{_MONTH}"


def find_time_column(table: Table, signal_columns: set[int]) -> int | None:
    candidates = [column for column in range(len(table.labels)) if column not in signal_columns]
    named_columns = [
        column
        for name in TIME_NAMES
        for column in candidates
        if normalize_label(table.labels[column]) == name
    ]
    timestamp_columns = [column for column in candidates if _has_timestamps(table, column)]
    for column in named_columns:
        if column in timestamp_columns or _is_elapsed_time(table, column, timestamp_columns):
            duplicates = [other for other in candidates if table.labels[other] == table.labels[column]]
            if not all(table.get_cells(other).equals(table.get_cells(column)) for other in duplicates):
                raise table.make_error(
                    f"columns {' and '.join(str(index + 1) for index in duplicates)} hold different times; "
                    "export all signals against one time column"
                )
            return column
    if timestamp_columns:
        return timestamp_columns[0]
    # Counting rows in place of a time column that has another name would give a wrong model.
    for column in candidates:
        if not table.is_text(column) and _is_mostly_monotonic(table.read_numbers(column)):
            raise table.make_error(
                f"{table.describe_column(column)} looks like time; name it with `{table.section}.time`, "
                f"or say `{table.section}.time: none` if the rows are one period apart"
            )
    return None


def _is_elapsed_time(table: Table, column: int, timestamp_columns: list[int]) -> bool:
    """Whether a column with a name for time holds it. `T` may be a temperature, and `Seconds` a timer."""
    name, unit = split_unit(table.labels[column])[0], table.units[column]
    if normalize_label(name) != "t" and not timestamp_columns:
        return True
    try:
        _get_seconds_per_unit(table, column, unit or "s")
        steps = np.diff(pd.Series(table.read_numbers(column)).dropna())
    except InputError:
        return normalize_label(name) != "t"
    steps = steps[steps != 0]
    if not len(steps) or max((steps > 0).mean(), (steps < 0).mean()) < 0.9:
        return False
    if normalize_label(name) != "t" or unit:
        return True
    # Dates take precedence over a bare `t` unless they repeat, as a date does beside seconds of the day.
    if any(table.get_cells(other).nunique() > 0.45 * len(steps) for other in timestamp_columns):
        return False
    return name == "t" or bool(np.isclose(steps, np.median(steps), rtol=0.1).mean() > 0.8)


def _is_mostly_monotonic(values: NDArray[np.float64]) -> bool:
    steps = np.diff(values)
    return bool(max((steps > 0).sum(), (steps < 0).sum()) > 0.9 * len(steps))


def read_seconds(table: Table, column: int, unit: str, date_format: str | None) -> NDArray[np.float64]:
    """NaN where a row has no time."""
    if not date_format and not _has_timestamps(table, column):
        counts = table.read_numbers(column)
        return counts * _get_seconds_per_unit(table, column, unit or _infer_time_unit(table, column, counts))
    text = _get_time_cells(table, column)
    if text.empty:
        raise table.make_error(f"{table.describe_column(column)} holds no times")
    if re.fullmatch(_TIME_OF_DAY, text.iloc[0]):
        labelled = (index for index, label in enumerate(table.labels) if normalize_label(label) == "date")
        date_column = next(
            (index for index in labelled if index != column), _find_column_matching(table, _DATE)
        )
        if date_column is not None and (not date_format or "%d" in date_format):
            text = _join_date_and_time(table, date_column, column)
        elif not date_format:
            return _expand_to_all_rows(table, column, text, _parse_times_of_day(text))
    elif re.fullmatch(_DATE, text.iloc[0]) and (not date_format or "%M" in date_format):
        time_column = _find_column_matching(table, _TIME_OF_DAY)
        if time_column is not None and text.nunique() < 0.9 * len(_get_time_cells(table, time_column)):
            text = _join_date_and_time(table, column, time_column)
    values = (
        _compute_elapsed_seconds(_parse_datetimes(table, text, date_format))
        if date_format
        else _parse_dates(table, text)
    )
    return _expand_to_all_rows(table, column, text, values)


def _find_column_matching(table: Table, pattern: str) -> int | None:
    """Return the first text column whose first cell matches `pattern` in full."""
    for column in filter(table.is_text, range(len(table.labels))):
        if table.get_cells(column).dropna().head(1).astype(str).str.strip().str.fullmatch(pattern).any():
            return column
    return None


def _join_date_and_time(table: Table, date_column: int, time_column: int) -> Any:
    """A report may give the date on each day's first row only."""
    times = _get_time_cells(table, time_column)
    return (
        _get_time_cells(table, date_column).reindex(table.lines).ffill()[times.index].fillna("") + " " + times
    ).str.strip()


def _get_time_cells(table: Table, column: int) -> Any:
    """The cells that could be a time: a footer or a repeated header has no digit at all."""
    text = table.get_cells(column).dropna().convert_dtypes().astype(str).str.strip()
    return text[text.str.contains(r"\d")]


def _has_timestamps(table: Table, column: int) -> bool:
    head = table.get_cells(column).head(20).dropna().astype(str)
    return table.is_text(column) and bool(head.str.contains(r"\d:\d\d|\d[-/.]\w+[-/.]\d").any())


def _infer_time_unit(table: Table, column: int, counts: NDArray[np.float64]) -> str:
    """Return the suffix of a label such as `time_ms`, else seconds. Raises if `counts` suggest days or ms."""
    if suffix := re.search(r"[_ /](us|ms|s|sec|min|h)$", table.labels[column].lower()):
        return suffix[1]
    finite_counts = counts[np.isfinite(counts)]
    if len(finite_counts) > 1:
        is_day_serial = (
            30_000 < finite_counts.min() <= finite_counts.max() < 60_000
            and np.median(np.abs(np.diff(finite_counts))) < 0.05
        )
        if is_day_serial or finite_counts.min() > 1e11:
            label, likely_unit = table.labels[column] or column + 1, "day" if is_day_serial else "ms"
            raise table.make_error(
                f"{table.describe_column(column)} may not count seconds, "
                f"as it starts at {finite_counts[0]:.12g}; "
                f"give its unit, as in `{table.section}.time: {label} [{likely_unit}]`"
            )
    return "s"


def _get_seconds_per_unit(table: Table, column: int, unit: str) -> float:
    try:
        return parse_seconds(f"1 {unit}")
    except ValueError:
        try:
            return get_conversion(unit, "s")[0]
        except ValueError as error:
            raise table.make_error(f"{table.describe_column(column)}: {error}") from None


def _expand_to_all_rows(table: Table, column: int, text: Any, values: Any) -> NDArray[np.float64]:
    if values.isna().any():
        line = values.isna().idxmax()
        raise table.make_error(
            f"cannot read '{text[line]:.40}' in {table.describe_column(column)} as a time; "
            f"give its form as `{table.section}.time_format`, such as '%d.%m.%Y %H:%M:%S'",
            line,
        )
    return np.asarray(values.reindex(table.lines), dtype=float)


def _parse_times_of_day(text: Any) -> Any:
    hours, minutes, seconds, meridiem = (field for _, field in text.str.extract(f"^{_TIME_OF_DAY}$").items())
    # Two fields are hours and minutes, unless a fraction shows them to be minutes and seconds.
    is_hours_minutes = hours.isna().all() and not seconds.str.contains("[.,]").any()
    values = minutes.astype(float) * 60 + seconds.str.replace(",", ".").astype(float)
    values = values * 60 if is_hours_minutes else values + hours.astype(float).fillna(0) * 3600
    if meridiem.notna().any():
        values = values % (_DAY_SECONDS / 2) + (meridiem.str.lower() == "pm") * _DAY_SECONDS / 2
    rollover_s = 3600 if hours.isna().all() and not is_hours_minutes else _DAY_SECONDS
    return pd.Series(np.unwrap(values.to_numpy(), period=rollover_s), text.index)


def _parse_datetimes(table: Table, text: Any, date_format: str) -> Any:
    try:
        return pd.to_datetime(text, format=date_format, errors="coerce", utc=True)
    except ValueError as error:
        raise table.make_error(f"cannot read its dates as '{date_format}': {error}") from None


def _compute_elapsed_seconds(datetimes: Any) -> Any:
    return (datetimes - datetimes.min()).dt.total_seconds()


def _parse_dates(table: Table, text: Any) -> Any:
    """Where the order of day, month and year is unknown, all orders that parse must agree."""
    match = None if re.match(r"\d{4}", text.iloc[0]) else _AMBIGUOUS_DATE.search(text.iloc[0])
    if not match:
        return _parse_unambiguous_dates(table, text)[1]
    has_short_year = len(match[4]) == 2
    candidates = {}
    for order in _DATE_ORDERS if has_short_year else ("dmy", "mdy"):
        rewritten = text.str.replace(
            _AMBIGUOUS_DATE, "20" * has_short_year + _DATE_ORDERS[order], n=1, regex=True
        )
        date_format, values = _parse_unambiguous_dates(table, rewritten)
        codes = match[2].join(f"%{code}" for code in (order if has_short_year else order.replace("y", "Y")))
        candidates[date_format.replace("%Y-%m-%d", codes), order] = values
    complete_candidates = {key: values for key, values in candidates.items() if values.notna().all()}
    if not complete_candidates:
        return min(candidates.values(), key=lambda candidate: candidate.isna().sum())
    # Reading days as years lengthens a log, so year-first is a candidate only if it shortens the log.
    (date_format, _), values = next(iter(complete_candidates.items()))
    for (other_format, order), other in complete_candidates.items():
        if not other.equals(values) and (order != "ymd" or other.max() < values.max()):
            line = (other != values).idxmax()
            raise table.make_error(
                f"'{text[line]:.40}' may have the day or the {'year' if order == 'ymd' else 'month'} first; "
                f"set `{table.section}.time_format` to '{date_format}' or '{other_format}'",
                line,
            )
    return values


def _parse_unambiguous_dates(table: Table, text: Any) -> tuple[str, Any]:
    """Return the most common format, and the seconds. Spreadsheets omit midnight and zero fractions."""
    # Pandas would take a month above 12 for the day.
    valid_cells = text[~text.str.contains(r"\b\d{4}[-/.](?:1[3-9]|[2-9]\d)[-/.]")]
    with warnings.catch_warnings(action="ignore"):
        guesses = map(guess_datetime_format, valid_cells.iloc[:: len(valid_cells) // 20 + 1])
        date_format = mode([*filter(None, guesses)] or ["%Y-%m-%d %H:%M:%S"])
        datetimes = _parse_datetimes(table, valid_cells, date_format)
        unparsed = valid_cells[datetimes.isna()]
        if len(unparsed := unparsed[unparsed.str.contains(_UNAMBIGUOUS_DATE)]):
            datetimes = pd.concat([datetimes.dropna(), _parse_datetimes(table, unparsed, "mixed")])
    return date_format, _compute_elapsed_seconds(datetimes).reindex(text.index)
