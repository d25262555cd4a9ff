"""Upper bounds of transport delays, by interval arithmetic. A delay line need be no longer."""

import math
from collections.abc import Mapping
from types import SimpleNamespace

from mpmath import iv

from ...plant.expressions import Term, evaluate_term
from ...plant.parsing.field_types import Span

_INTERVAL_FUNCTIONS = SimpleNamespace(
    asarray=lambda value, dtype: iv.mpf(value),
    minimum=lambda left, right: iv.mpf([min(left.a, right.a), min(left.b, right.b)]),
    maximum=lambda left, right: iv.mpf([max(left.a, right.a), max(left.b, right.b)]),
    abs=abs,
    **{name: getattr(iv, name) for name in ("sqrt", "exp", "log", "sin", "cos")},
)


def compute_upper_bounds(definitions: Mapping[str, Term], spans: Mapping[str, Span]) -> dict[str, float]:
    """Of each definition, for names within `spans`. Infinite where an operation has no interval form."""
    scope = {name: iv.mpf(list(span)) for name, span in spans.items()}
    for name, term in definitions.items():
        try:
            scope[name] = iv.mpf(evaluate_term(term, scope, _INTERVAL_FUNCTIONS, None))
        except (ArithmeticError, AttributeError, NotImplementedError, TypeError, ValueError):
            scope[name] = iv.mpf([-math.inf, math.inf])
    return {name: float(scope[name].b) for name in definitions}
