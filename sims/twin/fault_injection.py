"""Parses the twin's fault specifications: `KIND [SIGNAL] [VALUE] [at TIME] [for TIME | once]`."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ...plant.errors import InputError, format_unknown_name
from ...plant.parsing.field_types import parse_number, parse_seconds

# By kind: the role of its SIGNAL argument, and whether it takes a VALUE.
FAULT_KINDS = {
    "bad": ("sensor", False),
    "force": ("sensor", True),
    "freeze": ("sensor", False),
    "noisy_freeze": ("sensor", False),
    "drift": ("sensor", True),  # The value is a rate, in the sensor's unit per second.
    "setpoint": ("setpoint", True),
    "permissive": ("permissive", False),
    "stick": ("command", False),
    "overwrite": ("command", True),
    "ignore": ("command", False),
    "refuse": ("command", False),
    **dict.fromkeys(("takeover", "stop", "restart", "dead", "drop", "late", "clear"), ("", False)),
    **dict.fromkeys(("busy", "short", "drip", "wrong_id", "zero_id"), ("", False)),
}
MODBUS_KINDS = ("busy", "short", "drip", "wrong_id", "zero_id")
REPLY_KINDS = ("drop", "late", *MODBUS_KINDS)
_FAULT_PATTERN = re.compile(r"(.*?)(?: at (.+?))?(?: for (.+)|( once))?")


@dataclass
class InjectedFault:
    kind: str
    signal: str = ""
    value: float = math.nan
    start_s: float = 0.0  # Plant time.
    end_s: float = math.inf
    is_one_shot: bool = False  # Affects a single reply.


def parse_fault(
    text: str, now_s: float, signals: Mapping[str, Collection[str]], is_modbus: bool
) -> InjectedFault:
    """`signals` lists the signal names by role. `at` is measured from the twin's start; default `now_s`."""
    match = _FAULT_PATTERN.fullmatch(" ".join(text.split()))
    assert match
    kind, *arguments = match[1].split() or [""]
    try:
        if kind not in FAULT_KINDS:
            raise ValueError(format_unknown_name("fault", kind, FAULT_KINDS))
        if kind in MODBUS_KINDS and not is_modbus:
            raise ValueError("only Modbus has that fault")
        role, has_value = FAULT_KINDS[kind]
        if len(arguments) != bool(role) + has_value:
            usage = " ".join(filter(None, (kind, role.upper(), "VALUE" * has_value)))
            raise ValueError(f"expected `{usage} [at TIME] [for TIME]`")
        if role and arguments[0] not in signals[role]:
            raise ValueError(format_unknown_name(role, arguments[0], signals[role]))
        if match[4] and kind not in REPLY_KINDS:
            raise ValueError(f"`once` is for {', '.join(REPLY_KINDS)}; give a time with `for`")
        start_s = parse_seconds(match[2]) if match[2] else now_s
        end_s = start_s + parse_seconds(match[3]) if match[3] else math.inf
        value = parse_number(arguments[1]) if has_value and arguments[1].lower() != "nan" else math.nan
    except ValueError as error:
        raise InputError(f"fault '{text}': {error}") from None
    return InjectedFault(kind, arguments[0] if role else "", value, start_s, end_s, bool(match[4]))
