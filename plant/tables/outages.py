"""Finds the rows where a logged signal is unknown: sentinel values, outages and missed samples."""

import re

import numpy as np

from ..array_types import FloatArray, Mask

MAX_HELD_STEPS = 3
GAP_STEPS = 10
# What loggers write for a missing value: -999, -9999.9, -999.25, -8888, and the ends of integer types.
_SENTINEL = re.compile(
    r"-99(\.9+)?|-?(9{3,}|8{4,}|7{4,})(\.(9+|25))?|-?(3276[78]|214748364[78])|65535|4294967295"
)
_OUTLIER_SPANS = 1000
_MIN_DISTINCT_VALUES = 8
_MIN_MOVE_FRACTION = 0.1  # Of an input's logged span.


def find_sentinels(values: FloatArray) -> Mask:
    """Mask extremes that match `_SENTINEL` and lie one span from the other values, or `_OUTLIER_SPANS`."""
    distinct = np.unique(values[np.isfinite(values)])
    extremes = np.union1d(distinct[:2], distinct[-2:])
    is_code = np.array([bool(_SENTINEL.fullmatch(f"{value:.12g}")) for value in extremes], bool)
    sentinels = []
    for value, has_code in zip(extremes, is_code, strict=True):
        others = distinct[~np.isin(distinct, [value, *extremes[is_code]])]
        if len(others) >= (1 if has_code else _MIN_DISTINCT_VALUES):
            distance = max(others[0] - value, value - others[-1])
            if distance > np.ptp(others) * (1 if has_code else _OUTLIER_SPANS):
                sentinels.append(value)
    return np.isin(values, sentinels) | (np.abs(values) >= 1e30)


def find_outages(time: FloatArray, values: FloatArray, is_invalid: Mask, max_held_s: float) -> Mask:
    """Rows from an `is_invalid` one to the next value, where that takes longer than `max_held_s`.

    An empty cell is invalid too, unless most are empty: then the signal was logged when it changed.
    """
    is_finite = np.isfinite(values)
    if is_finite.mean() > 0.5:
        is_invalid = ~is_finite
    # A run is a row with a value and the empty rows after it. Run 0 is those before the first value.
    run_indices, rows = np.cumsum(is_finite), np.flatnonzero(is_invalid & ~is_finite)
    run_ends = np.append(time[is_finite], time[-1])
    outage_starts = np.full(len(run_ends), np.inf)
    np.minimum.at(outage_starts, run_indices[rows], time[rows])
    outage_starts[0] = time[0]
    is_long = run_ends - outage_starts > max_held_s
    return np.asarray(~is_finite & is_long[run_indices] & (time >= outage_starts[run_indices]))


def find_missed_samples(time: FloatArray, values: FloatArray) -> Mask:
    """Rows in which a signal that is logged at regular intervals has missed `GAP_STEPS` of them."""
    is_finite = np.isfinite(values)
    steps = np.diff(time[is_finite])
    if not _is_evenly_sampled(steps):
        return np.zeros(len(time), bool)
    # A signal logged on change has no repeated values, and is constant while it has no samples.
    is_periodic = (np.diff(values[is_finite]) == 0).mean() > 0.1
    is_long = np.diff([time[0], *time[is_finite], time[-1]]) > GAP_STEPS * np.median(steps)
    return np.asarray(is_periodic & ~is_finite & is_long[np.cumsum(is_finite)])


def find_untimed_moves(steps: FloatArray, inputs: FloatArray, max_held_s: float) -> Mask:
    """Which `steps` of an evenly sampled log exceed `max_held_s` and hide when one of `inputs` moved.

    `inputs` is [rows, inputs], and `steps` and the result are [rows - 1].
    """
    if not _is_evenly_sampled(steps):
        return np.zeros(len(steps), bool)
    is_long = steps > max_held_s
    rows = np.flatnonzero(is_long)
    moves = np.abs(inputs[rows + 1] - inputs[rows])
    is_long[rows] = (moves > _MIN_MOVE_FRACTION * np.ptp(inputs, axis=0)).any(axis=1)
    return is_long


def _is_evenly_sampled(steps: FloatArray) -> bool:
    return len(steps) >= 2 * GAP_STEPS and bool(np.quantile(steps, 0.9) <= 1.5 * np.quantile(steps, 0.1))
