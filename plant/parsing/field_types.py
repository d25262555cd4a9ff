"""Pydantic field types and their parsers: numbers, times, percentages, spans and sampling ranges."""

import math
import re
from collections.abc import Callable, Collection
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from ..errors import format_unknown_name
from . import field_schemas

Span = tuple[float, float]  # (low, high)

_SECONDS_PER_UNIT = {
    "us": 1e-6,
    "µs": 1e-6,
    "ms": 1e-3,
    "": 1.0,
    "s": 1.0,
    "sec": 1.0,
    "min": 60.0,
    "h": 3600.0,
}
_SECONDS_PER_UNIT |= {
    "second": 1.0,
    "seconds": 1.0,
    "minute": 60.0,
    "minutes": 60.0,
    "hour": 3600.0,
    "hours": 3600.0,
}
_SECONDS_PER_UNIT |= {"hr": 3600.0, "d": 86400.0, "day": 86400.0, "days": 86400.0}
_HERTZ_PER_UNIT = {"": 1.0, "hz": 1.0, "rad/s": 1 / math.tau}
_SWITCH_WORDS = {"off": 0, "false": 0, "on": 1, "true": 1}
_QUANTITY = re.compile(r"\s*([-+]?(?:\.\d+|\d+(?:\.\d*)?)(?:[eE][-+]?\d+)?)\s*+([^\d\s,.]*)\s*")
_NAME = re.compile(r"[^\W\d]\w*(\.\w+)*")


def _make_quantity_parser(units: dict[str, float], expected: str) -> Callable[[Any], float]:
    def parse_quantity(value: Any) -> float:
        match = _QUANTITY.fullmatch(str(value))
        if not match or match[2].lower() not in units or not math.isfinite(float(match[1])):
            raise ValueError(f"expected {expected}, found {value!r:.60}")
        return float(match[1]) * units[match[2].lower()]

    return parse_quantity


parse_number = _make_quantity_parser({"": 1.0}, "a finite number")
parse_seconds = _make_quantity_parser(_SECONDS_PER_UNIT, "a time such as 50 ms, 2 s or 5 min")
parse_fraction = _make_quantity_parser({"": 1.0, "%": 0.01}, "a percentage such as 30%")


def _make_pair_parser(parse_value: Callable[[Any], float], *, allows_constant: bool) -> Callable[[Any], Span]:
    def parse_pair(value: Any) -> Span:
        if allows_constant and not isinstance(value, list | tuple):
            value = (value, value)
        if not isinstance(value, list | tuple) or len(value) != 2:
            raise ValueError(f"expected [low, high], found {value!r:.60}")
        low, high = map(parse_value, value)
        if low > high or (low == high and not allows_constant):
            raise ValueError(f"expected [low, high] with low below high, found [{low:g}, {high:g}]")
        return low, high

    return parse_pair


def _require_non_negative(span: Span) -> Span:
    if span[0] < 0:
        raise ValueError(f"cannot be negative, found {span[0]:g}")
    return span


def _require_unit_interval(value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"expected 0% to 100%, found {value:.0%}; a percentage needs its % sign")
    return value


def _require_valid_name(value: str) -> str:
    if not _NAME.fullmatch(value):
        raise ValueError(f"'{value}' cannot be a name: use letters, digits and _, starting with a letter")
    return value


def make_choice_validator(kind: str, *choices: str) -> BeforeValidator:
    return make_registry_validator(kind, choices)


def make_registry_validator(kind: str, choices: Collection[str]) -> BeforeValidator:
    """Accept one of `choices` in any letter case. `choices` is read at each validation, so it may grow."""

    def parse_choice(value: Any) -> str:
        if str(value).lower() not in choices:
            raise ValueError(format_unknown_name(kind, str(value), choices))
        return str(value).lower()

    return BeforeValidator(
        parse_choice, json_schema_input_type=Annotated[str, field_schemas.make_enum(*choices)]
    )


def convert_switch_words(value: Any) -> Any:
    """Convert `off` to 0 and `on` to 1, also inside a list. Other values are returned unchanged."""
    if isinstance(value, list | tuple):
        return [convert_switch_words(item) for item in value]
    return _SWITCH_WORDS.get(str(value).lower(), value)


def parse_number_or_word(value: Any, *words: str) -> float | str:
    if str(value).lower() in words:
        return str(value).lower()
    try:
        return parse_number(value)
    except ValueError:
        choices = " or ".join(f"`{word}`" for word in words)
        raise ValueError(f"expected a value, {choices}, found {value!r:.60}") from None


parse_span = _make_pair_parser(parse_number, allows_constant=False)
parse_uniform_range = _make_pair_parser(parse_number, allows_constant=True)

Name = Annotated[str, AfterValidator(_require_valid_name)]
Label = Annotated[str, BeforeValidator(str), field_schemas.TEXT]
Number = Annotated[float, BeforeValidator(parse_number), field_schemas.NUMBER]
Positive = Annotated[Number, Field(gt=0), field_schemas.NUMBER]
NonNegative = Annotated[Number, Field(ge=0), field_schemas.NUMBER]
Seconds = Annotated[float, BeforeValidator(parse_seconds), Field(ge=0), field_schemas.TIME]
Duration = Annotated[float, BeforeValidator(parse_seconds), Field(gt=0), field_schemas.TIME]
_parse_hertz = _make_quantity_parser(_HERTZ_PER_UNIT, "a frequency such as 20 Hz")
Hertz = Annotated[float, BeforeValidator(_parse_hertz), Field(gt=0), field_schemas.FREQUENCY]
Percentage = Annotated[
    float, BeforeValidator(parse_fraction), AfterValidator(_require_unit_interval), field_schemas.PERCENTAGE
]
OrderedSpan = Annotated[Span, BeforeValidator(parse_span), field_schemas.PAIR]

# Sampled uniformly once per episode. A single number is stored as (value, value).
UniformRange = Annotated[
    Span,
    BeforeValidator(parse_uniform_range),
    field_schemas.make_union(field_schemas.NUMBER, field_schemas.PAIR),
]
NonNegativeRange = Annotated[UniformRange, AfterValidator(_require_non_negative)]
SecondsRange = Annotated[
    Span,
    BeforeValidator(_make_pair_parser(parse_seconds, allows_constant=True)),
    AfterValidator(_require_non_negative),
    field_schemas.make_union(field_schemas.TIME, field_schemas.make_pair(field_schemas.TIME)),
]


def compute_midpoint(span: Span) -> float:
    return (span[0] + span[1]) / 2


def compute_width(span: Span) -> float:
    return span[1] - span[0]


def format_seconds(value: float) -> str:
    return f"{value * 1e3:.6g} ms" if 0 < value < 1 else f"{value:.6g} s"
