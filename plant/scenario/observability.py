"""Whether a limit can be observed: in-range sensor readings must be able to reach both of its ends."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ..expressions import Expression
from ..parsing.field_types import Span, compute_midpoint, compute_width
from .goals import Limit

_SAMPLE_COUNT = 4096
# The sensors' spans bound a derived signal if widening them shifts its extreme by this fraction of its width.
_MIN_EXTREME_SHIFT_FRACTION = 0.1
_WIDENING_FACTOR = 100.0


def contains_span(outer: Span, inner: Span, turn: float = 0.0) -> bool:
    """With `turn`, the spans are angles, and are compared modulo one revolution."""
    tolerance = 1e-9 * (compute_width(inner) or abs(inner[0]))
    if turn and compute_width(outer) >= 0.99 * turn:
        return True
    shift = turn * round((compute_midpoint(outer) - compute_midpoint(inner)) / turn) if turn else 0.0
    return outer[0] <= inner[0] + shift + tolerance and inner[1] + shift - tolerance <= outer[1]


class ObservableSpans:
    """The values that each signal can show, given the span of each sensor and setpoint."""

    def __init__(
        self, input_spans: Mapping[str, Span], derived: Mapping[str, Expression], turns: Mapping[str, float]
    ) -> None:
        """`input_spans` is keyed by the names that expressions use. `derived` is in evaluation order."""
        self._input_spans, self._derived, self._turns = input_spans, derived, turns

    def find_unobservable_limit(self, name: str, limit: Limit) -> tuple[str, str] | None:
        """Return the key of a limit that the signal could never pass, and the reason."""
        key, bounds = "trip" if limit.trip else "operate", limit.outer_range
        turn = self._turns[name]
        if turn and compute_width(bounds) >= turn:
            return key, f"{format_span(bounds)} covers a whole turn of {turn:g}, so no angle is outside it"
        if name in self._derived:
            span = bounds if turn else self._estimate_derived_span(name, bounds)
        else:
            span = self._input_spans[name]
        if contains_span(span, bounds, turn):
            return None
        return (
            key,
            f"{name} spans {format_span(span)}, so it could never show its limits {format_span(bounds)}",
        )

    def _estimate_derived_span(self, name: str, bounds: Span) -> Span:
        """An end that the expression itself bounds, as a cosine does, hides nothing: `bounds` replaces it."""
        low, high = self._sample_extremes(name, 1.0)
        if contains_span((low, high), bounds):
            return low, high
        wide_low, wide_high = self._sample_extremes(name, _WIDENING_FACTOR)
        margin = _MIN_EXTREME_SHIFT_FRACTION * (high - low)
        return (
            low if wide_low < low - margin else min(low, bounds[0]),
            high if wide_high > high + margin else max(high, bounds[1]),
        )

    def _sample_extremes(self, name: str, widening: float) -> Span:
        generator, scope = np.random.default_rng(0), {}
        for source, span in self._input_spans.items():
            # Clipping puts half of the samples on the ends, where most extremes are.
            offsets: NDArray[np.float64] = np.clip(generator.uniform(-1, 1, _SAMPLE_COUNT), -0.5, 0.5)
            offsets[:2] = -0.5, 0.5
            scope[source] = compute_midpoint(span) + widening * compute_width(span) * offsets
        with np.errstate(all="ignore"):
            for derived_name, expression in self._derived.items():
                scope[derived_name] = expression.evaluate(scope, np) + np.zeros(_SAMPLE_COUNT)
        values = scope[name][~np.isnan(scope[name])]
        return (float(values.min()), float(values.max())) if values.size else (-np.inf, np.inf)


def format_span(span: Span) -> str:
    return f"[{span[0]:g}, {span[1]:g}]"
