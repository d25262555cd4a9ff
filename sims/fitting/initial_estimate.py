"""A rough gain, lag and dead time from each input to one sensor, by linear regression over a grid."""

from itertools import product
from typing import NamedTuple

import numpy as np

from ..simulator import Doubles
from .windows import LogSegment

_MIN_POINT_COUNT, _MAX_SEGMENT_COUNT, _COORDINATE_PASS_COUNT = 600, 4, 3


class FirstOrderEstimate(NamedTuple):
    paths: list[tuple[float, float, float, float]]  # Per input: (gain, lag_s, delay_s, input amplitude).
    offset: float
    drift: float
    output_range: float


def estimate_first_order(
    segments: list[LogSegment], sensor_column: int, references: dict[int, float], is_integrating: bool
) -> FirstOrderEstimate:
    """`references` maps an input's column to its operating point."""
    from scipy.signal import lfilter  # Deferred, because it is slow to import and most fits do not need it.

    segments = [segment for segment in segments if np.isfinite(segment.readings[:, sensor_column]).any()]
    segments = sorted(segments, key=lambda segment: -segment.duration_s)[:_MAX_SEGMENT_COUNT]
    duration_s = segments[0].duration_s
    row_interval_s = min(float(np.median(np.diff(segment.time))) for segment in segments)
    step_s = min(duration_s / _MIN_POINT_COUNT, max(4 * row_interval_s, duration_s / (8 * _MIN_POINT_COUNT)))
    inputs, readings, elapsed_s = [], [], []
    for segment in segments:
        grid = np.arange(segment.time[0], segment.time[-1], step_s)
        is_valid = np.isfinite(segment.readings[:, sensor_column])
        readings.append(np.interp(grid, segment.time[is_valid], segment.readings[is_valid, sensor_column]))
        held_inputs = segment.inputs[np.searchsorted(segment.time, grid, "right") - 1]
        inputs.append(np.nan_to_num(held_inputs[:, list(references)] - list(references.values())))
        elapsed_s.append(grid - grid[0])
    target = np.concatenate(readings)
    offset_columns = np.repeat(np.eye(len(segments)), list(map(len, readings)), axis=0)
    trend_columns = np.column_stack([offset_columns, np.concatenate(elapsed_s) * is_integrating])

    def compute_response(column: int, lag: float, delay: int, starts_at_reference: bool) -> Doubles:
        """`lag` and `delay` are in steps. Before the log, the input is at its reference or first value."""
        pole, responses = np.exp(-1 / lag), []
        for values in (segment_inputs[:, column] for segment_inputs in inputs):
            initial = 0 if starts_at_reference or not np.ptp(values) else values[0]
            delayed = np.append(np.zeros(delay), values - initial)[: len(values)]
            lagged = initial + lfilter([0, 1 - pole], [1, -pole], delayed)
            responses.append(lagged.cumsum() * step_s if is_integrating else lagged)
        return np.concatenate(responses)

    def fit_gains(dynamics: list[tuple[float, int, bool]]) -> tuple[float, Doubles]:
        responses = (compute_response(column, *option) for column, option in enumerate(dynamics))
        regressors = np.column_stack([*responses, trend_columns])
        weights = np.linalg.lstsq(regressors, target)[0]
        return float(np.square(regressors @ weights - target).sum()), weights

    step_count = duration_s / step_s
    delays = (np.unique(np.geomspace(1, step_count / 4, 8).astype(int)) - 1).tolist()
    options = list(product(np.geomspace(1, 2 * step_count, 18).tolist(), delays, (True, False)))
    best = min(([option] * len(references) for option in options), key=lambda trial: fit_gains(trial)[0])
    for _, index in product(range(_COORDINATE_PASS_COUNT * (len(best) > 1)), range(len(best))):
        trials = ([*best[:index], option, *best[index + 1 :]] for option in options)
        best = min(trials, key=lambda trial: fit_gains(trial)[0])
    weights, amplitudes = fit_gains(best)[1].tolist(), np.abs(np.concatenate(inputs)).max(axis=0).tolist()
    paths = [
        (gain, lag * step_s, delay * step_s, amplitude)
        for gain, (lag, delay, _), amplitude in zip(weights, best, amplitudes, strict=False)
    ]
    return FirstOrderEstimate(paths, weights[len(best)], weights[-1], float(np.ptp(target)))
