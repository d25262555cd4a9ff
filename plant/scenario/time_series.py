"""Loads the series that disturbances and setpoints follow, and splits it by time into partitions."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..array_types import FloatArray, Mask
from ..errors import InputError, KeyPath, KeyValidationError, format_unknown_name
from ..expressions import CONSTANTS
from ..parsing.field_types import Span, compute_width, format_seconds
from ..tables.outages import GAP_STEPS, MAX_HELD_STEPS, find_outages, find_sentinels
from .dynamics import Disturbance
from .goals import Goal
from .root_model import Scenario
from .schedule_options import SeriesOptions
from .series_data import SeriesColumn, SeriesData, SeriesPartition
from .signals import RANGE_MARGIN_FRACTION

# Counted without overlap, so that a verdict depends on more than one time interval.
MIN_EPISODES_PER_PARTITION = 4
_MAX_INVALID_FRACTION = 0.5


class _ColumnRequest(NamedTuple):
    path: KeyPath  # The section, and the name in it.
    label: str
    unit: str
    span: Span | None
    interpolate: bool


def load_series(scenario: Scenario) -> tuple[Scenario, SeriesData | None]:
    """Read the series, and give each signal that follows it the range that it covers there."""
    requests = _list_column_requests(scenario)
    series, path = scenario.series, scenario.series_path
    if not series or not path:
        if requests:
            raise KeyValidationError(
                (*requests[0].path, "column"), "needs `series`: the file that has the column"
            )
        return scenario, None
    if not requests:
        raise KeyValidationError(("series",), "nothing follows it; give a disturbance or a goal a `column`")
    try:
        status = path.stat()
    except OSError as error:
        raise KeyValidationError(("series", "file"), f"{path}: {error.strerror}") from None
    file_version = path.resolve(), status.st_mtime_ns, status.st_size
    columns = _read_columns(path, file_version, requests, series.time, series.time_format, scenario.period)
    sections: dict[str, dict[str, SeriesColumn]] = {"disturbances": {}, "goals": {}}
    update = {"disturbances": dict(scenario.disturbances), "goals": dict(scenario.goals)}
    for request, column in zip(requests, columns, strict=True):
        section, name = map(str, request.path)
        sections[section][name] = column
        if section == "disturbances" and not request.span:
            _require_readable(scenario, name, column, path)
        span = request.span or (float(column.values.min()), float(column.values.max()))
        key = "setpoint" if section == "goals" else "range"
        update[section][name] = update[section][name].model_copy(update={key: span})  # type: ignore[index]
    partitions = _split_partitions(columns, series, scenario.episode or scenario.period)
    return scenario.model_copy(update=update), SeriesData(
        sections["disturbances"], sections["goals"], *partitions
    )


def hold_out_selection(scenario: Scenario) -> Scenario:
    """A copy whose held-out episodes come from the series' selection part. `apply_changes` undoes it."""
    if not scenario.series_data:
        return scenario
    assert scenario.series_data.selection
    copy = scenario.model_copy()
    copy._series_data = replace(scenario.series_data, held_out=scenario.series_data.selection)
    return copy


def _list_column_requests(scenario: Scenario) -> tuple[_ColumnRequest, ...]:
    def get_declared_span(signal: Disturbance | Goal) -> Span | None:
        if isinstance(signal, Goal):
            return signal.setpoint
        return signal.range if "range" in signal.model_fields_set else None

    signal_units = {name: signal.unit for name, signal in (scenario.sensors | scenario.derived).items()}
    units = {("goals", name): unit for name, unit in signal_units.items()}
    return tuple(
        _ColumnRequest(
            (section, name),
            signal.column,
            units.get((section, name), signal.unit),
            get_declared_span(signal),
            signal.interpolate,
        )
        for section in ("disturbances", "goals")
        for name, signal in getattr(scenario, section).items()
        if signal.column
    )


@lru_cache(maxsize=4)  # A scenario is validated again for every stage and change.
def _read_columns(
    path: Path,
    file_version: object,
    requests: tuple[_ColumnRequest, ...],
    time_label: str,
    date_format: str | None,
    period_s: float,
) -> list[SeriesColumn]:
    """`file_version` is only part of the cache key, so that a modified file is read again."""
    from ..tables.columns import SignalColumns  # It imports pandas, which most scenarios never need.

    source = SignalColumns(path, [request.label for request in requests], time_label, "series")
    table = source.table

    def make_missing_error(key_path: KeyPath, label: str) -> KeyValidationError:
        if not table.has_header:
            return KeyValidationError(
                key_path, f"{path} has no header, so give the column's number, counted from 1"
            )
        return KeyValidationError(
            key_path, f"in {path}: {format_unknown_name('column', label, filter(None, table.labels))}"
        )

    for request in requests:
        if request.label not in source:
            raise make_missing_error((*request.path, "column"), request.label)
    time = source.read_time(period_s, date_format)
    if time is None and time_label:
        raise make_missing_error(("series", "time"), time_label)
    if time is None:
        raise table.make_error(
            "has no time column; name it as `series.time`, or `none` for rows one period apart"
        )
    columns = []
    for request in requests:
        try:
            values = source.read_values(request.label, request.unit)
        except ValueError as error:
            hint = "`COLUMN [UNIT]` overrides a header's"
            raise KeyValidationError((*request.path, "column"), f"{error}; {hint}") from None
        rows = np.flatnonzero(np.isfinite(time + values))
        if len(rows) < 2:
            raise table.make_error(f"fewer than two rows have both a time and a number for '{request.label}'")
        is_invalid = source.find_invalid_rows(request.label) & np.isfinite(time)
        if is_invalid.sum() > _MAX_INVALID_FRACTION * (row_count := is_invalid.sum() + len(rows)):
            raise table.make_error(
                f"'{request.label}' is bad in {is_invalid.sum():,} of its {row_count:,} rows, "
                f"expected at most "
                f"{_MAX_INVALID_FRACTION:.0%}; export a time in which it was measured",
                table.lines[is_invalid.argmax()],
            )
        if request.span:
            _require_within_span(request, values[rows], table.lines[rows], path)
        elif (is_sentinel := find_sentinels(values)).any():
            raise table.make_error(
                f"{values[is_sentinel.argmax()]:g} in '{request.label}' is far from the other values, like a "
                "code for a missing one; empty the cell, or if it is real give a range that holds it",
                table.lines[is_sentinel.argmax()],
            )
        value_times, first_indices = np.unique(time[rows], return_index=True)
        rows, ends_outage = (
            rows[first_indices],
            _find_outage_ends(time, values, is_invalid, value_times, period_s),
        )
        value_times = value_times - np.nanmin(time)
        columns.append(
            SeriesColumn(
                value_times, values[rows], request.interpolate, request.label, table.lines[rows], ends_outage
            )
        )
    return columns


def _find_outage_ends(
    time: FloatArray, values: FloatArray, is_invalid: Mask, value_times: FloatArray, period_s: float
) -> Mask:
    """For each of `value_times`, whether an outage lies between it and the one before."""
    rows = np.flatnonzero(np.isfinite(time))
    rows = rows[np.argsort(time[rows], kind="stable")]
    max_held_s = (MAX_HELD_STEPS + 0.5) * max(np.median(np.diff(np.unique(time[rows]))), period_s)
    outage_times = time[rows][find_outages(time[rows], values[rows], is_invalid[rows], max_held_s)]
    return np.isin(np.arange(len(value_times)), np.searchsorted(value_times, outage_times))


def _require_readable(scenario: Scenario, name: str, column: SeriesColumn, path: Path) -> None:
    """A value that the disturbance's own sensor cannot show is an error in the file or in the range."""
    for sensor_name, sensor in scenario.sensors.items():
        if sensor.reads.names - CONSTANTS.keys() == {name} and not (sensor.wraps or sensor.reads.has_delay):
            (low, high), margin = sensor.range, RANGE_MARGIN_FRACTION * compute_width(sensor.range)
            with np.errstate(all="ignore"):
                readings = sensor.reads.evaluate({name: column.values}, np)
            is_outside = ~((readings >= low - margin) & (readings <= high + margin))
            if 0 < is_outside.mean() <= _MAX_INVALID_FRACTION:  # `check` reports a larger fraction.
                raise InputError(
                    f"{path}:{column.lines[is_outside.argmax()]}: {column.values[is_outside.argmax()]:g} in "
                    f"'{column.label}' is outside what sensors.{sensor_name} reads, [{low:g}, {high:g}]; "
                    f"empty the cell, widen that range, or if it is real give disturbances.{name}.range"
                )


def _require_within_span(
    request: _ColumnRequest, values: FloatArray, lines: NDArray[np.int64], path: Path
) -> None:
    low, high = request.span or (-np.inf, np.inf)
    if (is_outside := (values < low) | (values > high)).any():
        row, dotted_key = is_outside.argmax(), ".".join(map(str, request.path))
        raise InputError(
            f"{path}:{lines[row]}: {values[row]:g} is outside [{low:g}, {high:g}], given for {dotted_key}"
        )


def _split_partitions(
    columns: list[SeriesColumn], series: SeriesOptions, episode_s: float
) -> tuple[SeriesPartition, SeriesPartition, SeriesPartition | None]:
    """Only the time that every column covers is used."""
    start_s, end_s = max(column.time[0] for column in columns), min(column.time[-1] for column in columns)
    start_times = np.unique(np.concatenate([column.time for column in columns]))
    gap_notes = ""
    for column in columns:
        steps = np.diff(column.time)
        is_gap = column.ends_outage[1:] | (steps > max(episode_s, GAP_STEPS * np.median(steps)))
        if is_gap.any():
            gap_notes += (
                f". '{column.label}' has {is_gap.sum()} gaps, one after line {column.lines[is_gap.argmax()]}"
            )
        gap_starts, gap_ends = np.append(column.time[:-1][is_gap], np.inf), column.time[1:][is_gap]
        start_times = start_times[
            start_times + episode_s <= gap_starts[np.searchsorted(gap_ends, start_times, "right")]
        ]
    if 0 < end_s - start_s < episode_s:
        raise KeyValidationError(
            ("series",),
            f"lasts only {format_seconds(end_s - start_s)}, less than one episode; "
            "if its time does not count "
            "seconds, give the unit as `series.time: COLUMN [day]`",
        )
    held_out_start = end_s - series.held_out * (end_s - start_s)
    training_end = held_out_start - (series.selection or 0) * (end_s - start_s)
    spans = [("training", start_s, training_end), ("held-out", held_out_start, end_s)]
    partitions = []
    for name, first, last in spans + [("selection", training_end, held_out_start)] * bool(series.selection):
        starts = start_times[(start_times >= first) & (start_times + episode_s <= last)]
        if len(np.unique((starts - first) // episode_s)) < MIN_EPISODES_PER_PARTITION:
            raise KeyValidationError(
                ("series",),
                f"its {name} part, {format_seconds(max(last - first, 0))} long, has no room, gaps aside, "
                f"for {MIN_EPISODES_PER_PARTITION} episodes of {format_seconds(episode_s)}; "
                "give a longer series, "
                f"a shorter `episode` or another `held_out`{' or `selection`' * bool(series.selection)}"
                + gap_notes,
            )
        partitions.append(SeriesPartition(float(first), float(last), starts))
    return partitions[0], partitions[1], partitions[2] if series.selection else None
