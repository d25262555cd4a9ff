"""Arithmetic over named signals: a subset of Python's grammar, parsed to a tree and never executed."""

import ast
import keyword
import math
import operator
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

from pydantic_core import core_schema

from .errors import format_lookalike_hint, format_unknown_name
from .parsing import field_schemas

MAX_CHARACTERS = 4000
MAX_DEPTH = 150
MAX_TERMS = 5000
CONSTANTS = {"pi": math.pi}

# (minimum, maximum) argument count. The unary functions have the same name in every array namespace.
_ARGUMENT_COUNTS = dict.fromkeys(("abs", "sqrt", "exp", "log", "log10", "sign", "floor", "ceil"), (1, 1))
_ARGUMENT_COUNTS |= dict.fromkeys(
    ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"), (1, 1)
)
_ARGUMENT_COUNTS |= {"atan2": (2, 2), "min": (2, 99), "max": (2, 99), "clip": (3, 3), "where": (3, 3)}
_ARGUMENT_COUNTS |= {"delay": (2, 2)}
_OPERATOR_SYMBOLS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Pow: "**",
    ast.Mod: "%",
}
_OPERATOR_SYMBOLS |= {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
    "%": operator.mod,
    "negate": operator.neg,
}
COMPARISONS: dict[str, Callable[..., Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_ARRAY_FUNCTION_NAMES = {"min": "minimum", "max": "maximum"}

# A parameter may be named `lambda` or `in`, so Python keywords get this prefix before parsing.
_KEYWORD_PREFIX = "_keyword_"
_KEYWORDS = re.compile(rf"\b({'|'.join(set(keyword.kwlist) - {'if', 'else', 'and', 'or', 'not'})})\b")
# Python would read `5% + x` as the remainder of 5 divided by x.
_PERCENTAGE = re.compile(r"(?<![\w.])[\d.]+ ?%(?=\s*([-+*/),]|$))")


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple["Term", ...]

    @cached_property
    def evaluate(self) -> Callable[..., Any]:
        return _build_evaluator(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Call, (self.function, self.arguments)  # Without the closures, which cannot be pickled.


Term = float | str | Call  # A constant, a name or a function call.


@dataclass(frozen=True)
class Expression:
    text: str
    term: Term

    @classmethod
    def parse(cls, value: Any) -> "Expression":
        """Raises ValueError if `value` is outside the grammar or exceeds a size limit."""
        if isinstance(value, Expression):
            return value
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise ValueError(f"expected an expression, found {value!r:.60}")
        text = str(value)
        if len(text) > MAX_CHARACTERS:
            raise ValueError(
                f"longer than the limit of {MAX_CHARACTERS} characters; split it up with `define`"
            )
        if "#" in text:  # YAML has already joined the lines, so the comment's end is unknown.
            raise ValueError("a # inside an expression would hide the rest of it; put the comment above")
        if percentage := _PERCENTAGE.search(text):
            raise ValueError(f"% is the remainder in an expression, so write '{percentage[0]}' as a fraction")
        source = _KEYWORDS.sub(rf"{_KEYWORD_PREFIX}\1", " ".join(text.replace("^", "**").split()))
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(source, mode="eval")
        except (SyntaxError, RecursionError, MemoryError):
            raise ValueError(
                f"cannot read the expression '{text:.80}'{format_lookalike_hint(text)}"
            ) from None
        # Python's parser applies NFKC to names (the micro sign becomes mu); restore the declared spelling.
        declared_spellings = {unicodedata.normalize("NFKC", word): word for word in re.findall(r"\w+", text)}
        term = _AstTranslator(declared_spellings).translate_node(tree.body, 0)
        # Translation nests a variadic `min`, and duplicates `b` in `a < b < c`, so check the size again.
        if count_terms(term, MAX_TERMS, MAX_DEPTH) > MAX_TERMS:
            raise ValueError(
                f"past the limit of {MAX_DEPTH} levels or {MAX_TERMS} terms; split it up with `define`"
            )
        return cls(text, term)

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(term for term in walk_terms(self.term) if isinstance(term, str))

    @property
    def has_delay(self) -> bool:
        return any(isinstance(term, Call) and term.function == "delay" for term in walk_terms(self.term))

    def evaluate(self, scope: Mapping[str, Any], xp: Any, dtype: Any = None) -> Any:
        """Evaluate with the array namespace `xp`. `scope` maps names to arrays; constants get `dtype`."""
        return evaluate_term(self.term, scope, xp, dtype or xp.float64)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        as_text = core_schema.plain_serializer_function_ser_schema(lambda expression: expression.text)
        return core_schema.no_info_plain_validator_function(cls.parse, serialization=as_text)

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: Any) -> dict[str, Any]:
        return dict(field_schemas.EXPRESSION.json_schema or {})


def walk_terms(term: Term) -> Iterator[Term]:
    yield term
    if isinstance(term, Call):
        for argument in term.arguments:
            yield from walk_terms(argument)


def evaluate_term(
    term: Term, scope: Mapping[str, Any], xp: Any, dtype: Any, on_read: Callable[[Any], Any] | None = None
) -> Any:
    """`on_read` is applied to each value that is read from `scope`."""
    return (term.evaluate if isinstance(term, Call) else _build_evaluator(term))(scope, xp, dtype, on_read)


def _build_evaluator(term: Term) -> Callable[..., Any]:
    """Nested closures with the other arguments of `evaluate_term`: twice as fast as walking the tree."""
    if isinstance(term, str):

        def read_name(scope: Mapping[str, Any], xp: Any, dtype: Any, on_read: Any) -> Any:
            if term not in scope:
                return xp.asarray(CONSTANTS[term], dtype=dtype)
            return on_read(scope[term]) if on_read else scope[term]

        return read_name
    if not isinstance(term, Call):
        return lambda scope, xp, dtype, on_read: xp.asarray(term, dtype=dtype)
    name, parts, last = term.function, [_build_evaluator(part) for part in term.arguments], term.arguments[-1]
    if name == "**" and last in (2.0, 3.0, 4.0):  # Multiplying is faster than `pow`.
        return lambda *context: reduce(operator.mul, [parts[0](*context)] * round(last))
    if name in _ARITHMETIC and len(parts) == 2:
        (left, right), apply = parts, _ARITHMETIC[name]
        return lambda scope, xp, dtype, read: apply(
            left(scope, xp, dtype, read), right(scope, xp, dtype, read)
        )

    def apply_function(scope: Mapping[str, Any], xp: Any, dtype: Any, on_read: Any) -> Any:
        values = [part(scope, xp, dtype, on_read) for part in parts]
        if name in COMPARISONS:
            one, zero = (xp.asarray(value, dtype=dtype) for value in (1.0, 0.0))
            return xp.where(COMPARISONS[name](*values), one, zero)
        if name == "where":
            return xp.where(values[0] != 0, values[1], values[2])
        return (_ARITHMETIC.get(name) or getattr(xp, name))(*values)

    return apply_function


def count_terms(term: Term, max_terms: float, max_depth: int) -> float:
    """Return the node count of `term`, or infinity as soon as `max_terms` or `max_depth` is exceeded."""
    level, term_count = [term], 0
    for _ in range(max_depth + 1):
        term_count += len(level)
        if term_count > max_terms:
            break
        level = [argument for node in level if isinstance(node, Call) for argument in node.arguments]
        if not level:
            return term_count
    return math.inf


def _fold_left(function: str, terms: list[Term]) -> Term:
    return reduce(lambda left, right: Call(function, (left, right)), terms)


class _AstTranslator:
    def __init__(self, declared_spellings: dict[str, str]) -> None:
        self._declared_spellings = declared_spellings

    def translate_node(self, node: ast.expr, depth: int) -> Term:
        if depth > MAX_DEPTH:
            raise ValueError(f"nested deeper than the limit of {MAX_DEPTH}; split it up with `define`")

        def translate_children(*nodes: ast.expr) -> list[Term]:
            return [self.translate_node(child, depth + 1) for child in nodes]

        match node:
            case ast.Constant(value=int() | float() as value) if abs(value) < 1e308:
                return float(value)
            case ast.Name(id=name):
                name = name.removeprefix(_KEYWORD_PREFIX)
                return self._declared_spellings.get(name, name)
            case ast.Attribute(value=ast.Name() | ast.Attribute() as owner, attr=field):
                return ".".join(map(str, translate_children(owner, ast.Name(field))))
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return translate_children(operand)[0]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return Call("negate", tuple(translate_children(operand)))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return Call("==", (*translate_children(operand), 0.0))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATOR_SYMBOLS:
                return Call(_OPERATOR_SYMBOLS[type(op)], tuple(translate_children(left, right)))
            case ast.Compare(left=left, ops=ops, comparators=comparators) if all(
                type(op) in _OPERATOR_SYMBOLS for op in ops
            ):
                operands = translate_children(left, *comparators)
                comparisons = [
                    Call(_OPERATOR_SYMBOLS[type(op)], (operands[i], operands[i + 1]))
                    for i, op in enumerate(ops[:9])
                ]
                if len(comparisons) == len(ops):
                    return _fold_left("minimum", [*comparisons])
            case ast.BoolOp(op=op, values=values) if len(values) < 100:
                conditions: list[Term] = [Call("!=", (child, 0.0)) for child in translate_children(*values)]
                return _fold_left("minimum" if isinstance(op, ast.And) else "maximum", conditions)
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                return Call("where", tuple(translate_children(test, body, otherwise)))
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
                return self._translate_call(name, len(arguments), lambda: translate_children(*arguments))
        kind = type(node).__name__
        source = (
            ast.unparse(node).replace(_KEYWORD_PREFIX, "") if len(list(ast.walk(node))) < MAX_DEPTH else kind
        )
        raise ValueError(f"'{source:.60}' is not allowed in an expression")

    def _translate_call(
        self, name: str, argument_count: int, translate_arguments: Callable[[], list[Term]]
    ) -> Term:
        if name not in _ARGUMENT_COUNTS:
            raise ValueError(format_unknown_name("function", name, _ARGUMENT_COUNTS))
        min_count, max_count = _ARGUMENT_COUNTS[name]
        if not min_count <= argument_count <= max_count:
            raise ValueError(
                f"{name} takes {min_count}{' or more' if max_count > min_count else ''} "
                f"argument(s), not {argument_count}"
            )
        terms = translate_arguments()
        if name == "clip":
            return Call("minimum", (Call("maximum", (terms[0], terms[1])), terms[2]))
        return (
            _fold_left(_ARRAY_FUNCTION_NAMES[name], terms)
            if name in _ARRAY_FUNCTION_NAMES
            else Call(name, tuple(terms))
        )
