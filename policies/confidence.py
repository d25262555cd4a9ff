"""One-sided confidence bounds over episodes. Each is too low in at most `SIGNIFICANCE` of all samples.

`segments` gives each sample's segment of a series: the episode-long interval in which its episode starts.
It is None where episodes are independent.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
from scipy import special

from ..sims.simulator import Doubles, Ids

CONFIDENCE = 0.95
SIGNIFICANCE = (1 - CONFIDENCE) / 2  # Each bound is one end of a two-sided interval.
# Sample skewness underestimates that of a long-tailed distribution, so it is scaled by this factor.
_SKEWNESS_FACTOR = 2.0
# The bound of a mean is exact only for normal values, so it uses this fraction of its significance.
_APPROXIMATION_MARGIN = 0.8
_MIN_BATCH_COUNT = 4
# Neighbouring segments' episodes overlap. At a correlation r <= 1/2, var(mean) <= (1 + 2 r) s^2 / n.
_OVERLAP_FACTOR = 2.0


def compute_segments(start_seconds: Doubles, episode_seconds: float) -> Ids:
    return np.asarray((start_seconds - start_seconds.min()) // episode_seconds, np.intp)


def compute_mean_bound(
    values: Doubles, segments: Ids | None = None, significance: float = SIGNIFICANCE
) -> float:
    """The upper bound of the mean of `values`, one per episode."""
    significance *= _APPROXIMATION_MARGIN
    critical_value = special.stdtrit(len(values) - 1, 1 - significance)
    # Hall's transformation g(t) = t + a t^2 / 3 + a^2 t^3 / 27 + a / 6 of the t statistic removes its skew.
    if (a := _SKEWNESS_FACTOR * _compute_mean_skewness(values)) > 1e-6:
        critical_value = max(critical_value, 3 / a * (1 - np.cbrt(1 - a * (critical_value + a / 6))))
    bound = values.mean() + critical_value * values.std(ddof=1) / np.sqrt(len(values))
    for means in () if segments is None else _list_batch_means(values, segments):
        # The skewness of a few batches is too noisy for the cubic, so use only its first-order term.
        critical_value = special.stdtrit(len(means) - 1, 1 - significance)
        critical_value += max(_compute_mean_skewness(means), 0) * (2 * critical_value**2 + 1) / 6
        standard_error = np.sqrt(_OVERLAP_FACTOR * means.var(ddof=1) / len(means))
        bound = max(bound, means.mean() + critical_value * standard_error)
    return float(bound)


def compute_rate_bound(events: Doubles, segments: Ids | None = None) -> float:
    """The upper bound of the probability of an event, given 0 or 1 per episode (Clopper and Pearson)."""
    event_count = int(events.sum())
    if not (non_event_count := len(events) - event_count):
        return 1.0
    bound = float(special.betaincinv(event_count + 1, non_event_count, 1 - SIGNIFICANCE))
    return bound if segments is None else min(max(bound, compute_mean_bound(events, segments)), 1.0)


def compute_quantile_bound(
    values: Doubles, episodes: Ids, quantile: float, segments: Ids | None = None
) -> float:
    """The upper bound of a quantile of `values`; infinite if they are too few. `segments` is by episode.

    `episodes` gives each value's episode. Those of one episode share a plant, so they count as one sample.
    """
    counts = np.bincount(episodes)
    sample_count = int(counts.sum() ** 2 // max((counts**2).sum(), 1))  # Kish's effective sample size.
    rank = compute_bounding_rank(sample_count, quantile)
    if rank > sample_count:
        return np.inf
    bound = float(np.sort(values)[-(-rank * len(values) // sample_count) - 1])
    if segments is None:
        return bound
    # The segments are too few for a distribution-free bound. Assume normal means, with the tolerance
    # factor k = t'(1 - significance; n - 1, z sqrt(n)) / sqrt(n) in place of the quantile's z.
    z, margins = special.ndtri(quantile), []
    for means in _list_batch_means(values, segments[episodes]):
        if len(means) < 2:
            return np.inf
        root_count = np.sqrt(len(means) / _OVERLAP_FACTOR)
        factor = special.nctdtrit(len(means) - 1, z * root_count, 1 - SIGNIFICANCE) / root_count
        margins.append((factor - z) * np.sqrt(_OVERLAP_FACTOR) * means.std(ddof=1))
    return bound + float(max(margins))


@cache
def compute_bounding_rank(sample_count: int, quantile: float) -> int:
    """The least rank r with P(Binomial(sample_count, quantile) >= r) <= `SIGNIFICANCE`."""
    cumulative = special.bdtr(np.arange(sample_count + 1), sample_count, quantile)
    return int(np.searchsorted(cumulative, 1 - SIGNIFICANCE)) + 1


def _list_batch_means(values: Doubles, segments: Ids) -> Iterator[Doubles]:
    """Segment means, then means of batches of doubling length, to cover long correlation times."""
    indices = np.unique(segments, return_inverse=True)[1]
    means = np.asarray(np.bincount(indices, values) / np.bincount(indices))
    yield means
    batch_count = len(means)
    while batch_count > _MIN_BATCH_COUNT:
        batch_count = max(batch_count // 2, _MIN_BATCH_COUNT)
        yield np.array([batch.mean() for batch in np.array_split(means, batch_count)])


def _compute_mean_skewness(values: Doubles) -> float:
    """The skewness of the mean of `values`, which is their skewness divided by sqrt(n)."""
    deviations = values - values.mean()
    return float(np.sum(deviations**3) / (np.sum(deviations**2) ** 1.5 or 1.0))
