"""The faults that a wiring check reports."""

from typing import Literal, NamedTuple

# `unproven` means inconclusive, and does not block engaging. `suspect` is a possible fault, and blocks it.
WiringFaultKind = Literal[
    "swapped", "reversed", "units", "word order", "no response", "unreadable", "suspect", "unproven"
]


class WiringFault(NamedTuple):
    kind: WiringFaultKind
    signals: list[str]
    text: str
    roles: tuple[str, ...] = ("sensor", "command", "readback")  # Which tags of `signals` may be at fault.
