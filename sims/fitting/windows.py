"""Splits logs into gap-free segments, and those into windows that are simulated in one batch."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ...plant.errors import InputError
from ...plant.log_loader import MIN_ROWS, Log, get_sensor_key
from ...plant.scenario.root_model import Scenario
from ...plant.tables import outages
from ...plant.tables.row_order import HOUR_S
from ..simulator import Doubles
from .measured_disturbances import derive_disturbance, find_disturbance_sensors


@dataclass(frozen=True)
class LogSegment:
    log_index: int
    is_run_start: bool  # If true, the scenario's `start` values apply.
    time: Doubles
    inputs: Doubles  # [rows, actuators + disturbances]; NaN for an unlogged disturbance.
    readings: Doubles  # [rows, sensors]; NaN where missing.

    @property
    def duration_s(self) -> float:
        return float(self.time[-1] - self.time[0])


class LogWindow:
    """Rows of a segment that are simulated from one initial state."""

    def __init__(self, segment: LogSegment, rows: slice) -> None:
        self.segment, self.rows = segment, rows
        self.time, self.readings = segment.time[rows], segment.readings[rows]
        self.duration_s = float(self.time[-1] - self.time[0])
        self.is_run_start = segment.is_run_start and rows.start == 0
        self.key = segment.log_index, float(self.time[0])


def split_log_segments(scenario: Scenario, logs: list[Log]) -> list[LogSegment]:
    return [segment for index, log in enumerate(logs) for segment in _split_log(scenario, index, log)]


def _split_log(scenario: Scenario, log_index: int, log: Log) -> list[LogSegment]:
    missing, no_rows = np.full(len(log.time), np.nan), np.zeros(len(log.time), bool)
    signals, invalid = dict(log.signals), dict(log.invalid)
    keys = {name: get_sensor_key(scenario, name) for name in scenario.sensors}
    readings = np.column_stack([signals.get(key, missing) for key in keys.values()])
    for name, sensor in find_disturbance_sensors(scenario).items():
        readings[:, list(keys).index(sensor)] = np.nan  # It is an input of the fit, not an output.
        if name not in signals:
            signals[name] = derive_disturbance(scenario, sensor, name, log)
            invalid[name] = invalid.get(keys[sensor], no_rows)
    input_names = (*scenario.actuators, *scenario.disturbances)
    inputs = np.column_stack([signals.get(name, missing) for name in input_names])
    has_data, in_outage = np.isfinite(np.hstack([inputs, readings])).any(axis=1), no_rows.copy()
    median_step_s = float(np.median(np.diff(log.time)))
    max_held_s = (outages.MAX_HELD_STEPS + 0.5) * max(median_step_s, scenario.period)
    for name, values in zip(input_names, inputs.T, strict=True):
        if (is_valid := np.isfinite(values)).any() and not is_valid.all():
            in_outage |= outages.find_outages(log.time, values, invalid.get(name, no_rows), max_held_s)
            in_outage |= outages.find_missed_samples(log.time, values)
            source_rows = np.where(is_valid, np.arange(len(values)), is_valid.argmax())
            values[:] = values[np.maximum.accumulate(source_rows)]  # Forward fill.
    is_usable = has_data & ~in_outage
    time, inputs, readings = log.time[is_usable], inputs[is_usable], readings[is_usable]
    is_gap = np.diff(np.cumsum(in_outage)[is_usable]) > 0
    if len(steps_s := np.diff(time)):
        is_gap |= steps_s > outages.GAP_STEPS * max(np.quantile(steps_s, 0.9), scenario.period)
        is_gap |= outages.find_untimed_moves(steps_s, inputs, max_held_s)
        # The start of daylight saving time adds an hour to the timestamps, but not to the process.
        is_gap |= np.isclose(steps_s - median_step_s, HOUR_S, atol=0.01 * median_step_s)
    segments = []
    for start, stop in pairwise([0, *(np.flatnonzero(is_gap) + 1).tolist(), len(time)]):
        if np.isfinite(readings[rows := slice(start, stop)]).any(axis=1).sum() >= MIN_ROWS:
            is_run_start = not log.is_mid_run and time[start] == log.time[0]
            segments.append(LogSegment(log_index, is_run_start, time[rows], inputs[rows], readings[rows]))
    if not segments:
        raise InputError(f"{log.name}: has no {MIN_ROWS} consecutive readings with known inputs")
    return segments


def split_windows(segments: list[LogSegment], horizon_s: float) -> list[LogWindow]:
    """Return windows of at most `horizon_s`, of about equal length within each segment."""
    # The batch runs for as long as its longest window, so limit that relative to the mean.
    horizon_s = min(horizon_s, 8 * float(np.mean([segment.duration_s for segment in segments])))
    windows = []
    for segment in segments:
        time, duration_s = segment.time, segment.duration_s
        window_count = max(1, min(math.ceil(duration_s / horizon_s - 1e-9), len(time) // MIN_ROWS))
        starts = np.searchsorted(time, time[0] + duration_s * np.arange(window_count) / window_count)
        bounds = pairwise([*starts.tolist(), len(time)])
        windows += [LogWindow(segment, slice(start, stop)) for start, stop in bounds if stop > start + 1]
    return windows


def sample_windows(windows: list[LogWindow], total_s: float) -> list[LogWindow]:
    """Return evenly spaced windows of each log, with a combined duration of about `total_s`."""
    stride = math.ceil(sum(window.duration_s for window in windows) / total_s)
    log_indices = sorted({window.segment.log_index for window in windows})
    return [window for index in log_indices for window in select_log_windows(windows, index)[::stride]]


def select_log_windows(windows: list[LogWindow], log_index: int) -> list[LogWindow]:
    return [window for window in windows if window.segment.log_index == log_index]


def truncate_window(window: LogWindow, fraction: float) -> LogWindow:
    start, row_count = window.rows.start, max(2 * MIN_ROWS, round(fraction * len(window.time)))
    return LogWindow(window.segment, slice(start, min(start + row_count, window.rows.stop)))
