"""Common factors of polynomials in s whose coefficients are expressions.

An unstable factor that is realized twice, or in both numerator and denominator, is a state that no controller
can stabilize. It is found numerically, and removed exactly by SymPy, which loads only then.
"""

import operator
import zlib
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyroots, polyval

from ..expressions import CONSTANTS, Call, Expression, Term
from ..parsing.field_types import Span

LAPLACE = "s"
MAX_MONOMIALS, _MAX_DEGREE, _MAX_BITS = 1000, 100, 10_000
_OPERATORS: dict[str, Any] = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}

Polynomial = list[Term]  # Coefficients, from the constant upwards.
ParameterBounds = Mapping[str, Span]


def has_common_unstable_root(
    first: Polynomial, second: Polynomial, bounds: ParameterBounds, include_origin: bool
) -> bool:
    """Test at both ends of `bounds`. Names without bounds take an arbitrary value of either sign."""
    if len(first) < 2 or len(second) < 2:
        return False
    with np.errstate(all="ignore"):
        for end in (0, 1):
            pair = [
                np.array([_evaluate_coefficient(term, bounds, end) for term in side])
                for side in (first, second)
            ]
            if not np.isfinite(np.concatenate(pair)).all():
                continue
            # A multiple root is found inaccurately, so each side's roots are tried in the other.
            for source, target in (pair, pair[::-1]):
                roots = polyroots(source)
                roots = roots[(roots.real >= -1e-6 * np.abs(roots)) & (include_origin | (roots != 0))]
                if (np.abs(polyval(roots, target)) <= 1e-7 * polyval(np.abs(roots), np.abs(target))).any():
                    return True
    return False


def _evaluate_coefficient(term: Term, bounds: ParameterBounds, end: int) -> float:
    expression = Expression("", term)
    if expression.has_delay:
        return np.nan
    values = {
        name: np.float64(
            bounds[name][end] if name in bounds else (-1) ** end * (1 + zlib.crc32(name.encode()) / 2**32)
        )
        for name in expression.names - CONSTANTS.keys()
    }
    return float(expression.evaluate(values, np))


def reduce_to_common_denominator(ratios: Sequence[Term]) -> tuple[list[Polynomial], Polynomial]:
    """The numerators of rational functions of s, in lowest terms, over their least common denominator."""
    from sympy import QQ
    from sympy.polys.fields import field

    atoms = list(dict.fromkeys([LAPLACE, *(atom for ratio in ratios for atom in _list_atoms(ratio))]))
    rationals, *generators = field([f"x{index}" for index in range(len(atoms))], QQ)
    symbols = dict(zip(atoms, generators, strict=True))

    def convert_term(term: Term) -> Any:
        if isinstance(term, float):
            return rationals(QQ(*Fraction(repr(term)).as_integer_ratio()))  # The decimal as it was written.
        if term in symbols or not isinstance(term, Call):
            return symbols[term]
        left = convert_term(term.arguments[0])
        if term.function == "negate":
            return -left
        if term.function == "**":
            return reduce(lambda a, b: _require_bounded(a * b), [left] * _get_exponent(term))
        return _require_bounded(_OPERATORS[term.function](left, convert_term(term.arguments[1])))

    try:
        fractions = [convert_term(ratio) for ratio in ratios]
    except ZeroDivisionError:
        raise ValueError("divides by zero") from None
    denominator = reduce(lambda a, b: a.lcm(b), [fraction.denom for fraction in fractions])
    leading_coefficient = abs(denominator.LC)  # SymPy scales decimal coefficients up to whole numbers.
    numerators = [fraction.numer * denominator.exquo(fraction.denom) for fraction in fractions]
    return [_convert_polynomial(n / leading_coefficient, atoms) for n in numerators], _convert_polynomial(
        denominator / leading_coefficient, atoms
    )


def _get_exponent(term: Call) -> int:
    """The exponent of a small whole power, else 0."""
    power = term.arguments[-1]
    return int(power) if term.function == "**" and isinstance(power, float) and power in range(13) else 0


def _list_atoms(term: Term) -> list[Term]:
    """The names, and the calls that are not rational arithmetic."""
    if isinstance(term, Call) and (term.function in (*_OPERATORS, "negate") or _get_exponent(term)):
        return [atom for argument in term.arguments for atom in _list_atoms(argument)]
    return [] if isinstance(term, float) else [term]


def _require_bounded(fraction: Any) -> Any:
    polynomials = fraction.numer, fraction.denom
    bit_count = max(int(value.numerator).bit_length() for side in polynomials for value in side.values())
    degree = max(degree for side in polynomials for degree in side.degrees())
    if sum(map(len, polynomials)) > MAX_MONOMIALS or degree > _MAX_DEGREE or bit_count > _MAX_BITS:
        raise ValueError(
            f"cancelling its unstable poles is past the limit of {MAX_MONOMIALS:,} terms; "
            "write it in lowest terms"
        )
    return fraction


def _convert_polynomial(polynomial: Any, atoms: list[Term]) -> Polynomial:
    summands: dict[int, list[Term]] = {}
    for (order, *powers), coefficient in polynomial.terms():
        factors = [atom for atom, power in zip(atoms[1:], powers, strict=True) for _ in range(power)]
        summands.setdefault(order, []).append(_fold_terms("*", [float(coefficient), *factors]))
    return [_fold_terms("+", summands.get(order, [0.0])) for order in range(max(summands, default=0) + 1)]


def _fold_terms(function: str, terms: list[Term]) -> Term:
    """Combine `terms` as a balanced tree, which keeps long sums within the depth limit."""
    half = len(terms) // 2
    return (
        Call(function, (_fold_terms(function, terms[:half]), _fold_terms(function, terms[half:])))
        if half
        else terms[0]
    )
