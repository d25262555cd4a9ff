"""Checks that a signal's rows are one series in time order, and not two series or two passes of a clock."""

from collections.abc import Collection

import numpy as np

from ..array_types import FloatArray, Mask
from ..parsing.field_types import format_seconds
from .reader import Table

HOUR_S = 3600
_MIN_SERIES_ROWS = 4
_MIN_SWITCH_FRACTION = 0.1
_MIN_STEP_RATIO = 3
_MIN_SHUFFLED_FRACTION = 0.25


def require_one_series(
    table: Table, label: str, time: FloatArray, values: FloatArray, excluded_columns: Collection[int]
) -> None:
    """Raise if another column splits the rows into series that overlap in time and differ in value."""
    columns = [column for column in range(len(table.labels)) if column not in excluded_columns]
    if not columns:
        return
    rows = np.flatnonzero(np.isfinite(time + values))
    rows = rows[np.argsort(time[rows], kind="stable")]
    steps, is_conflict = np.abs(np.diff(values[rows])), _find_conflicts(time[rows], values[None, rows])
    # A numeric column is most often another signal, so it is a candidate only where times conflict.
    numeric_columns = [column for column in columns if not table.is_text(column) and is_conflict.any()]
    for column in [*filter(table.is_text, columns), *numeric_columns]:
        indices, names = table.get_cells(column).iloc[rows].factorize(use_na_sentinel=False)
        if not 1 < len(names) <= len(rows) / _MIN_SERIES_ROWS:
            continue
        is_switch, by_series = np.diff(indices) != 0, np.argsort(indices, kind="stable")
        inner_step = np.abs(np.diff(values[rows][by_series]))[np.diff(indices[by_series]) == 0].mean()
        explains_conflicts = is_conflict.sum() >= _MIN_SERIES_ROWS and is_switch[is_conflict].all()
        alternates = is_switch.mean() > _MIN_SWITCH_FRACTION and np.median(steps[is_switch]) > (
            _MIN_STEP_RATIO * inner_step or np.inf
        )
        if explains_conflicts or alternates:
            raise table.make_error(
                f"'{label}' has {len(names)} series, which {table.describe_column(column)} tells apart "
                f"('{names[0]}', '{names[1]}'); keep the rows of one, or give each its own name"
            )


def require_time_order(table: Table, time: FloatArray, signals: FloatArray, has_row_per_tag: bool) -> None:
    """Descending time is accepted. A backward jump is not, because it may be two concatenated logs."""
    rows = np.flatnonzero(np.isfinite(time) & np.isfinite(signals).any(axis=0))
    steps = np.diff(time[rows])
    if has_row_per_tag and min((steps > 0).sum(), (steps < 0).sum()) > _MIN_SHUFFLED_FRACTION * len(steps):
        rows = rows[np.argsort(time[rows], kind="stable")]  # A database query need not sort its rows.
        steps = np.diff(time[rows])
    if not steps.any():
        return
    median_step, is_repeat = np.median(steps[steps != 0]), steps == 0
    is_conflict = _find_conflicts(time[rows], signals[:, rows])
    is_jump = steps * np.sign(median_step) < -3 * abs(median_step)
    # A series only replays its rows, but a fit to slow rows would lose the repeated hour's dynamics.
    if table.section == "log" and (steps * median_step <= 0).any():
        is_jump |= np.isclose(abs(steps - median_step), HOUR_S) & ((steps * median_step < 0) | is_conflict)
    if is_jump.any():
        raise table.make_error(
            f"time jumps back by {format_seconds(abs(steps[is_jump.argmax()]) or HOUR_S)}; sort the rows, "
            "or split the file here into two logs, or at a clock change export the times in UTC",
            table.lines[rows[is_jump.argmax() + 1]],
        )
    if is_repeat.mean() > 0.45 and is_conflict.any():
        raise table.make_error(
            f"most rows repeat a time, which only shows steps of {format_seconds(abs(median_step))}; export "
            f"it in full, or say `{table.section}.time: none` if the rows are one period apart",
            table.lines[rows[1 + is_repeat.argmax()]],
        )
    if table.section == "log" and (index := _find_repeated_hour(time[rows], is_conflict)) is not None:
        raise table.make_error(
            "an hour of rows has two values for each time, as at a clock change; export the times in UTC",
            table.lines[rows[index]],
        )


def _find_conflicts(time: FloatArray, signals: FloatArray) -> Mask:
    """Per step: two values at one time, unless the first repeats the row before, as at the edge of a step."""
    is_conflict: Mask = np.diff(time) == 0
    rows = np.flatnonzero(is_conflict)
    previous_rows = np.maximum(rows - 1, 0)
    is_edge = (signals[:, rows] == signals[:, previous_rows]) & (time[rows] != time[previous_rows])
    is_conflict[rows] = ((np.abs(signals[:, rows + 1] - signals[:, rows]) > 0) & ~is_edge).any(axis=0)
    return is_conflict


def _find_repeated_hour(time: FloatArray, is_conflict: Mask) -> int | None:
    """In rows that were sorted by local time: the index from which every time occurs twice for an hour."""
    indices = np.flatnonzero(np.diff(time) == 0)
    for run in np.split(indices, np.flatnonzero(np.diff(indices) > 2) + 1) if is_conflict.any() else ():
        if len(run) > 1 and abs(time[run[-1]] - time[run[0]]) >= HOUR_S / 2 and is_conflict[run].any():
            return int(run[0])
    return None
