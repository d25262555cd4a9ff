"""Transfer functions and state-space matrices, expanded into `plant.states` and `plant.rates`."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import zip_longest
from typing import NamedTuple

from ..errors import KeyPath, KeyValidationError, require_known_name
from ..expressions import CONSTANTS, Call, Expression, Term, count_terms, walk_terms
from ..parsing.field_types import compute_midpoint
from .dynamics import Plant, StateSpace, StateVariable
from .polynomial_factors import (
    LAPLACE,
    ParameterBounds,
    Polynomial,
    has_common_unstable_root,
    reduce_to_common_denominator,
)

MAX_ORDER = 12
# Total over all generated equations, whose size can grow exponentially as polynomials are multiplied.
MAX_TERMS = 300_000
MAX_DEPTH = 200


class _TransferPath(NamedTuple):
    """`numerator / denominator * exp(-delay * s)` acting on `signal`."""

    signal: Term = 1.0
    numerator: Polynomial = [1.0]
    denominator: Polynomial = [1.0]
    delay: Term = 0.0
    ratio: Term = 1.0  # `numerator / denominator` as it was written, with no rounding.


def expand_linear_models(plant: Plant, external_names: Collection[str], bounds: ParameterBounds) -> Plant:
    """`external_names` are the parameters, disturbances and actuators."""
    if not plant.transfer and not plant.state_space:
        return plant
    builder = _EquationBuilder(plant, external_names, bounds)
    if plant.state_space:
        with _locate_errors("state_space"):
            builder.add_state_space(plant.state_space)
    for name, formula in plant.transfer.items():
        with _locate_errors("transfer", name):
            builder.add_transfer(name, formula)
    with _locate_errors("transfer"):
        return builder.build_plant()


@contextmanager
def _locate_errors(*keys: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise KeyValidationError(("plant", *keys, *getattr(error, "path", ())), str(error)) from None


class _EquationBuilder:
    def __init__(self, plant: Plant, external_names: Collection[str], bounds: ParameterBounds) -> None:
        self._plant, self._external_names, self._bounds = plant, external_names, bounds
        self._states, self._define, self._rates = dict(plant.states), dict(plant.define), dict(plant.rates)
        self._equilibrium_values: dict[str, Term] = {}
        self._remaining_term_count: float = MAX_TERMS
        space = [*plant.state_space.states, *plant.state_space.outputs] if plant.state_space else []
        self._known_names = dict.fromkeys(
            [*external_names, *plant.states, *plant.define, *plant.loops, *plant.transfer, *space]
        )

    def add_state_space(self, space: StateSpace) -> None:
        for key in ("A", "B", "C", "D"):
            for entry in (entry for row in getattr(space, key) for entry in row):
                self._require_names((key,), entry.names)
        for entry in space.inputs:
            self._require_names(("inputs",), entry.names)
        columns: list[Term] = [*space.states, *(signal.term for signal in space.inputs)]
        for names, left, right, target in (
            (space.states, space.A, space.B, self._rates),
            (space.outputs, space.C, space.D, self._define),
        ):
            for name, first, second in zip_longest(names, left, right, fillvalue=()):
                products = [
                    _build_product(a.term, b) for a, b in zip((*first, *second), columns, strict=False)
                ]
                self._add_equation(target, str(name), _build_sum(products))
        self._states |= {name: self._states.get(name, StateVariable()) for name in space.states}

    def add_transfer(self, name: str, formula: Expression) -> None:
        if LAPLACE in self._known_names:
            raise ValueError("s is the Laplace variable here, so nothing else may have that name")
        self._require_names((), formula.names - {LAPLACE})
        paths = dict(enumerate(map(self._cancel_unstable_factors, _split_paths(formula.term)), 1))
        shared = [
            index for index, path in paths.items() if self._has_shared_unstable_pole(path, paths.values())
        ]
        parts = [
            self._build_controllable_form(f"{name}.x{i}", path)
            for i, path in paths.items()
            if i not in shared
        ]
        if shared:
            parts.append(
                self._build_observable_form(f"{name}.x{shared[0]}", [paths[index] for index in shared])
            )
        self._add_equation(self._define, name, _build_sum(parts))

    def build_plant(self) -> Plant:
        for name in self._equilibrium_values:
            start = self._make_expression(self._resolve_initial_value(name, (), 0))
            self._states[name] = StateVariable().model_copy(update={"start": start})
        return self._plant.model_copy(
            update={"states": self._states, "define": self._define, "rates": self._rates}
        )

    def _cancel_unstable_factors(self, path: _TransferPath) -> _TransferPath:
        if len(path.numerator) > len(path.denominator):
            raise ValueError(
                "a numerator's order in s is above its denominator's; add the lag that limits it"
            )
        # The coefficients share subterms and can be exponentially large, so their size is checked first.
        coefficients = Call("+", (*path.numerator, *path.denominator))
        if count_terms(coefficients, self._remaining_term_count, MAX_DEPTH) > self._remaining_term_count:
            self._count_toward_limit(math.inf)
        if path.numerator == [0.0]:
            return _TransferPath(0.0)
        if not has_common_unstable_root(path.numerator, path.denominator, self._bounds, include_origin=True):
            return path
        (numerator,), denominator = reduce_to_common_denominator([path.ratio])
        return path._replace(numerator=numerator, denominator=denominator)

    def _has_shared_unstable_pole(self, path: _TransferPath, paths: Collection[_TransferPath]) -> bool:
        return any(
            has_common_unstable_root(path.denominator, other.denominator, self._bounds, include_origin=False)
            for other in paths
            if other is not path
        )

    def _build_observable_form(self, prefix: str, paths: list[_TransferPath]) -> Term:
        """Observable canonical form over the common denominator a, with numerators b and inputs u:

        a[n] y = x[n - 1] + sum(b[n] u), and x[k]' = x[k - 1] - a[k] y + sum(b[k] u).
        """
        numerators, denominator = reduce_to_common_denominator([path.ratio for path in paths])
        order, output = len(denominator) - 1, f"{prefix}_y"
        _require_order(order)
        inputs = {f"{prefix}_u{index}": path for index, path in enumerate(paths)}
        for name, path in inputs.items():
            self._add_equation(self._define, name, _build_delayed_signal(path))

        def sum_weighted_inputs(power: int, signals: Sequence[Term]) -> Term:
            pairs = zip(numerators, signals, strict=True)
            return _build_sum([_build_product(b[power], signal) for b, signal in pairs if power < len(b)])

        states: list[Term] = [0.0, *(f"{prefix}_{power}" for power in range(order))]
        self._add_equation(
            self._define,
            output,
            _build_quotient(
                _build_sum([states[-1], sum_weighted_inputs(order, list(inputs))]), denominator[-1]
            ),
        )
        # An integrating path starts at zero. At rest x[k - 1] = a[k] y - sum(b[k] u).
        equilibrium_inputs = [path.signal if path.denominator[0] != 0 else 0.0 for path in paths]
        gains = [_build_quotient(path.numerator[0], path.denominator[0] or 1.0) for path in paths]
        equilibrium_output = _build_sum(
            [_build_product(gain, signal) for gain, signal in zip(gains, equilibrium_inputs, strict=True)]
        )
        for power, state in enumerate(map(str, states[1:])):
            forcing = _build_sum([states[power], sum_weighted_inputs(power, list(inputs))])
            self._rates[state] = self._make_expression(
                Call("-", (forcing, _build_product(denominator[power], output)))
            )
            output_term = _build_product(denominator[power + 1], equilibrium_output)
            self._equilibrium_values[state] = Call(
                "-", (output_term, sum_weighted_inputs(power + 1, equilibrium_inputs))
            )
        return output

    def _build_controllable_form(self, prefix: str, path: _TransferPath) -> Term:
        """Controllable canonical form: the states are signal / denominator and its derivatives."""
        order, signal = len(path.denominator) - 1, _build_delayed_signal(path)
        states = [f"{prefix}_{power}" for power in range(order)]
        feedback = _build_sum([_build_product(a, x) for a, x in zip(path.denominator, states, strict=False)])
        derivatives: list[Term] = [*states, Call("/", (Call("-", (signal, feedback)), path.denominator[-1]))]
        for power, state in enumerate(states):
            self._rates[state] = self._make_expression(derivatives[power + 1])
            is_lowest = path.denominator[power] != 0 and not any(a != 0 for a in path.denominator[:power])
            self._equilibrium_values[state] = (
                Call("/", (path.signal, path.denominator[power])) if is_lowest else 0.0
            )
        return _build_sum([_build_product(b, x) for b, x in zip(path.numerator, derivatives, strict=False)])

    def _resolve_initial_value(self, term: Term, visiting: tuple[str, ...], depth: int) -> Term:
        """Express `term` at time 0 in external names only. A cyclic reference counts as 0."""
        self._count_toward_limit(1 if depth <= MAX_DEPTH else math.inf)
        if isinstance(term, Call):
            arguments = tuple(
                self._resolve_initial_value(argument, visiting, depth + 1) for argument in term.arguments
            )
            return arguments[0] if term.function == "delay" else Call(term.function, arguments)
        if not isinstance(term, str) or term in self._external_names or term in CONSTANTS:
            return term
        if term in visiting:
            return 0.0
        if loop := self._plant.loops.get(term):
            return compute_midpoint(loop.range) if loop.start is None else loop.start
        source = self._equilibrium_values.get(
            term, self._define.get(term, self._plant.start_values.get(term, 0.0))
        )
        inner = source.term if isinstance(source, Expression) else source
        return (
            compute_midpoint(inner)
            if isinstance(inner, tuple)
            else self._resolve_initial_value(inner, (*visiting, term), depth + 1)
        )

    def _add_equation(self, target: dict[str, Expression], name: str, term: Term) -> None:
        if name in self._rates or name in self._define or name in self._external_names:
            raise ValueError(f"{name} is already the name of something else")
        target[name] = self._make_expression(term)

    def _make_expression(self, term: Term) -> Expression:
        self._count_toward_limit(count_terms(term, self._remaining_term_count, MAX_DEPTH))
        return Expression(repr(term), term)

    def _count_toward_limit(self, term_count: float) -> None:
        self._remaining_term_count -= term_count
        if self._remaining_term_count < 0:
            raise ValueError(
                f"written out as equations, it is past the limit of {MAX_TERMS:,} terms or {MAX_DEPTH} levels"
            )

    def _require_names(self, path: KeyPath, names: frozenset[str]) -> None:
        for name in sorted(names - CONSTANTS.keys()):
            require_known_name(path, "name", name, self._known_names)


def _build_delayed_signal(path: _TransferPath) -> Term:
    return Call("delay", (path.signal, path.delay)) if path.delay != 0 else path.signal


def _split_paths(term: Term) -> Iterator[_TransferPath]:
    """Yield one path for each summand of `term`."""
    if not _has_laplace_variable(term):
        yield _TransferPath(term)
    elif isinstance(term, Call) and term.function in ("+", "-"):
        yield from _split_paths(term.arguments[0])
        yield from _split_paths(
            term.arguments[1] if term.function == "+" else Call("negate", term.arguments[1:])
        )
    else:
        yield _parse_product(term)


def _parse_product(term: Term) -> _TransferPath:
    """Factors without s form the path's `signal`, so the input may be on either side of the product."""
    if not _has_laplace_variable(term):
        return _TransferPath(term)
    match term:
        case Call("negate", (inner,)):
            return _parse_product(Call("*", (-1.0, inner)))
        case Call("exp", (inner,)):
            power = _parse_rational(inner)
            if len(power.numerator) != 2 or power.numerator[0] != 0 or len(power.denominator) > 1:
                raise ValueError("write a dead time as exp(-TIME * s)")
            delay = _build_product(-1.0, _build_quotient(power.numerator[1], power.denominator[0]))
            if isinstance(delay, float) and delay < 0:
                raise ValueError("a dead time is exp(-TIME * s); without the minus it would see the future")
            return _TransferPath(delay=delay)
        case Call("*" | "/" as function, (first, second)):
            left, right = _parse_product(first), _parse_product(second)
            if function == "/" and right.delay != 0:
                raise ValueError("cannot divide by a dead time")
            if function == "/":
                right = _TransferPath(
                    _build_quotient(1.0, right.signal), right.denominator, right.numerator, ratio=right.ratio
                )
            return _TransferPath(
                _build_product(left.signal, right.signal),
                _compute_polynomial_product(left.numerator, right.numerator),
                _compute_polynomial_product(left.denominator, right.denominator),
                _build_sum([left.delay, right.delay]),
                Call(function, (left.ratio, right.ratio)),
            )
    return _parse_rational(term)._replace(ratio=term)


def _parse_rational(term: Term) -> _TransferPath:
    if not _has_laplace_variable(term):
        return _TransferPath(numerator=[term])
    match term:
        case str():
            return _TransferPath(numerator=[0.0, 1.0])
        case Call("negate", (inner,)):
            return _parse_rational(Call("*", (-1.0, inner)))
        case Call("**", (base, float(power))) if power.is_integer() and power >= 1:
            _require_order(power)
            _, a, b, *_ = _parse_rational(base)
            return _TransferPath(
                1.0,
                reduce(_compute_polynomial_product, [a] * int(power)),
                reduce(_compute_polynomial_product, [b] * int(power)),
            )
        case Call("+" | "-" | "*" | "/" as function, (first, second)):
            (_, a, b, *_), (_, c, d, *_) = _parse_rational(first), _parse_rational(second)
            if function in "*/":
                c, d = (c, d) if function == "*" else (d, c)
                return _TransferPath(
                    1.0, _compute_polynomial_product(a, c), _compute_polynomial_product(b, d)
                )
            c = c if function == "+" else _compute_polynomial_product([-1.0], c)
            pairs = zip_longest(
                _compute_polynomial_product(a, d), _compute_polynomial_product(c, b), fillvalue=0.0
            )
            return _TransferPath(
                1.0,
                _strip_leading_zeros([_build_sum(list(pair)) for pair in pairs]),
                _compute_polynomial_product(b, d),
            )
    raise ValueError("s may stand only in polynomials, and in a factor exp(-TIME * s) of a whole term")


def _has_laplace_variable(term: Term) -> bool:
    return LAPLACE in walk_terms(term)


def _require_order(order: float) -> None:
    if order > MAX_ORDER:
        raise ValueError(f"its order is above the limit of {MAX_ORDER}; split it into several outputs")


def _compute_polynomial_product(left: Polynomial, right: Polynomial) -> Polynomial:
    order = len(left) + len(right) - 2
    _require_order(order)
    pairs = [(i + j, _build_product(a, b)) for i, a in enumerate(left) for j, b in enumerate(right)]
    return _strip_leading_zeros(
        [_build_sum([term for degree, term in pairs if degree == power]) for power in range(order + 1)]
    )


def _strip_leading_zeros(polynomial: Polynomial) -> Polynomial:
    return (
        _strip_leading_zeros(polynomial[:-1]) if len(polynomial) > 1 and polynomial[-1] == 0 else polynomial
    )


def _fold_negation(term: Term) -> Term:
    match term:
        case Call("negate", (float(value),)):
            return -value
    return term


def _build_product(left: Term, right: Term) -> Term:
    left, right = _fold_negation(left), _fold_negation(right)
    if isinstance(left, float) and isinstance(right, float):
        return left * right
    if left == 0 or right == 0:
        return 0.0
    return right if left == 1 else left if right == 1 else Call("*", (left, right))


def _build_quotient(left: Term, right: Term) -> Term:
    return _build_product(left, 1 / right) if isinstance(right, float) and right else Call("/", (left, right))


def _build_sum(terms: list[Term]) -> Term:
    constant = sum((term for term in terms if isinstance(term, float)), 0.0)
    symbolic: list[Term] = [term for term in terms if not isinstance(term, float)]
    return reduce(lambda a, b: Call("+", (a, b)), symbolic + [constant] * bool(constant or not symbolic))
