"""Unit conversion. Only the spellings in `unit_spellings` are parsed; Pint does the arithmetic.

Pint is slow to load, so it loads only when two units differ.
"""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from functools import cache
from itertools import product
from typing import Any

from .unit_spellings import (
    AMBIGUOUS_SPELLINGS,
    EXTRA_DIMENSIONS,
    LOGARITHMIC_UNITS,
    PRESSURE_REFERENCES,
    generate_spellings,
)

MAX_UNIT_LENGTH = 60
MAX_SYMBOL_COUNT = 6

# Applied in order, after Unicode normalization, which turns º into o and µ into the Greek letter.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        ("\u03bc", "u"),
        ("\u2212", "-"),
        (r"(?i:deg(?:rees?)?\.? ?|° ?|\bo)([CFKRcf])\b", lambda match: f"deg{match[1].upper()}"),
        (r"(?i)(bar|psi|Pa) ?\(([ga])\)", r"\1\2"),
        (r"(?i)\b(US|UK|imp)\.? ?(gal|gpm)\b", r"\1\2"),
        (r"(?i)\b(mm|cm|m|in) (Hg|H2O|WC|WG)\b", r"\1\2"),
        (r"Nm\^3", "Nm3"),
        # In a pressure or a torque, industry writes the mass for its weight.
        (r"(?i)^(kg|lb)s?(?=/(cm|in)\^?2$)", r"\1f"),
        (r"(?i)^(?:(lb|oz)s?[-.* ]?(ft|in)|(ft|in)[-.* ]?(lb|oz)s?)$", r"\1\4f*\2\3"),
        (r" per ", "/"),
        (r"\s*(\*\*|\^)\s*", "^"),
        (r"\s*([*/])\s*", r"\1"),
    )
]
_TOKEN = re.compile(
    r"(?P<symbol>(?i:[NS]m3|[a-z]+H2O)|M[mM]3|[^\s\d*/^().·⋅-]+|1(?!\d)|\))(?:\^?(?P<exponent>-?\d))?|[*/(\s.·⋅-]"
)
_UPPER_CASE_SYMBOLS = ("H", "M", "S")  # In an upper-case export these are also the hour, meter and second.
_TEMPERATURES = {"kelvin", "degR", "degC", "degF"}


@cache
def _load_registry() -> Any:
    import pint

    registry: Any = pint.UnitRegistry()
    for name in EXTRA_DIMENSIONS:
        registry.define(f"{name} = [{name}]")
    return registry


@cache
def _index_spellings() -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Return the Pint expressions by spelling, and the spellings by their lower case."""
    expressions, by_lower_case = defaultdict(list), defaultdict(list)
    for spelling, expression in generate_spellings():
        expressions[spelling].append(expression)
        by_lower_case[spelling.lower()].append(spelling)
    return dict(expressions), dict(by_lower_case)


def _parse_unit(unit: str) -> Counter[str]:
    """Return the exponent of each symbol. `J/kg.K` is J/(kg K), and `m/s*kg` is (m/s) kg."""
    text = unicodedata.normalize("NFKC", unit).strip()
    if len(text) > MAX_UNIT_LENGTH:
        raise ValueError(f"a unit has at most {MAX_UNIT_LENGTH} characters")
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    tokens = list(_TOKEN.finditer(text))
    groups: list[Counter[str]] = [Counter()]
    signs = [1]
    for token in tokens:
        if token[0] == "(":
            groups.append(Counter())
            signs.append(1)
        elif token[0] in "*/":
            signs[-1] = -1 if token[0] == "/" else 1
        elif symbol := token["symbol"]:
            factors = Counter({symbol: 1})
            if symbol == ")" and len(groups) > 1:
                factors, _ = groups.pop(), signs.pop()
            exponent = signs[-1] * int(token["exponent"] or 1)
            groups[-1].update({name: power * exponent for name, power in factors.items()})
    if "".join(token[0] for token in tokens) != text or len(groups) > 1 or not groups[0]:
        raise ValueError(f"unknown unit '{unit}'")
    return groups[0]


def _lookup_symbol(symbol: str) -> dict[str, str]:
    """Return {Pint expression: spelling}. Letter case is ignored only if no spelling matches exactly."""
    expressions, by_lower_case = _index_spellings()
    if symbol in expressions and symbol not in _UPPER_CASE_SYMBOLS:
        return dict.fromkeys(expressions[symbol], symbol)
    spellings = by_lower_case.get(symbol.lower(), [])
    for ambiguous, alternatives in AMBIGUOUS_SPELLINGS.items():
        if symbol == ambiguous or (not spellings and symbol.lower() == ambiguous.lower()):
            raise ValueError(f"'{symbol}' is ambiguous; write {' or '.join(alternatives.split())}")
    if symbol.lower() in map(str.lower, LOGARITHMIC_UNITS):
        raise ValueError(f"'{symbol}' is logarithmic, and only linear conversions are made")
    if not spellings:
        raise ValueError(f"unknown unit '{symbol}'")
    return {expression: spelling for spelling in spellings for expression in expressions[spelling]}


def _convert_temperature(source: str, target: str) -> tuple[float, float]:
    quantity = _load_registry().Quantity
    zero, hundred = (float(quantity(value, source).to(target).magnitude) for value in (0.0, 100.0))
    return (hundred - zero) / 100, zero


def _find_conversion(
    source: Counter[str], target: Counter[str], ratio: dict[str, int], interpretation: dict[str, str]
) -> tuple[float, float] | None:
    """The conversion for one `interpretation` of the symbols, or None if the dimensions then differ."""
    if all(list(side.values()) == [1] for side in (source, target)):
        pair = [interpretation[next(iter(side))] for side in (source, target)]
        if _TEMPERATURES.issuperset(pair):
            return _convert_temperature(*pair)
        if {"degC", "degF"} & set(pair):  # A temperature is not a temperature difference.
            return None
    quantity = _load_registry().Quantity(1.0)
    for symbol, exponent in ratio.items():
        # Inside a compound unit such as degC/min, a degree is a difference.
        expression = re.sub(r"^deg[CF]$", r"delta_\g<0>", interpretation[symbol])
        quantity = quantity * _load_registry().Quantity(expression) ** exponent
    # Root units keep the radian, so rad/s is not taken for Hz.
    root = quantity.to_root_units()
    return None if dict(root.unit_items()) else (float(root.magnitude), 0.0)


def _convert_units(source: Counter[str], target: Counter[str]) -> tuple[float, float]:
    # A symbol that cancels need not be known, as EUR in EUR/MWh to EUR/kWh.
    ratio = {symbol: power for symbol in [*source, *target] if (power := source[symbol] - target[symbol])}
    if not ratio:
        return 1.0, 0.0
    if len(ratio) > MAX_SYMBOL_COUNT:
        raise ValueError(f"two units differ in at most {MAX_SYMBOL_COUNT} symbols")
    candidates = {symbol: _lookup_symbol(symbol) for symbol in ratio}
    conversions = {}
    for interpretation in product(*candidates.values()):
        if result := _find_conversion(source, target, ratio, dict(zip(ratio, interpretation, strict=True))):
            conversions[interpretation] = result
    if len({f"{scale:.9g}" for scale, _ in conversions.values()}) == 1:
        return next(iter(conversions.values()))
    for index, (symbol, spellings) in enumerate(candidates.items()):
        if (
            len(alternatives := sorted({spellings[interpretation[index]] for interpretation in conversions}))
            > 1
        ):
            raise ValueError(f"'{symbol}' is ambiguous; write {' or '.join(alternatives)}")
    expressions = " ".join(expression for candidate in candidates.values() for expression in candidate)
    if any(reference in expressions for reference in PRESSURE_REFERENCES.values()):
        raise ValueError("both must be gauge pressures (barg, psig) or both absolute (bara, psia)")
    if "delta_" in expressions:
        raise ValueError("a temperature difference converts only to K, delta_degC or delta_degF")
    raise ValueError("they measure different things")


@cache
def get_conversion(source: str, target: str) -> tuple[float, float]:
    """Return (scale, offset) so that `target = scale * source + offset`. A blank unit converts nothing.

    Raises ValueError if either is unknown or ambiguous, or they measure different things.
    """
    if not source or not target or source == target:
        return 1.0, 0.0
    try:
        return _convert_units(_parse_unit(source), _parse_unit(target))
    except ValueError as error:
        raise ValueError(f"cannot convert {source:.60} to {target:.60}: {error}") from None


def get_full_turn(unit: str) -> float:
    """One revolution in an angle's unit; radians if it has none."""
    return math.tau * get_conversion("rad", unit)[0]
