"""The loop's states, operator requests, fault causes and their reactions."""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..control.array_backend import Flags, has_any_flag

Integers = NDArray[np.integer[Any]]


class LoopState(IntEnum):
    SHADOW = 0
    ARMING = 1
    ACTIVE = 2
    HOLD = 3
    FALLBACK = 4
    TRIPPED = 5


LOOP_STATES = tuple(LoopState)  # Indexing by value is faster than calling `LoopState`.


class OperatorRequest(IntEnum):
    NONE = 0
    ENGAGE = 1  # In fallback, it clears the policy's lockout.
    DISENGAGE = 2
    RESET = 3


class Reaction(IntEnum):
    """The response that a fault requires, in descending severity."""

    TRIP = 0
    RELEASE_CONTROL = 1
    FALLBACK = 2
    HOLD_THEN_TRIP = 3  # Neither controller has usable inputs.
    HOLD_THEN_FALLBACK = 4  # The fallback has usable inputs.
    INHIBIT = 5  # An alarm that also blocks engaging.
    ALARM = 6


class Cause(IntEnum):
    """A fault's code is the cause's value plus an index into `Supervisor.names[name_group]`.

    Recordings store the member names and the formatted templates, so neither may change.
    """

    name_group: str
    template: str
    bit: int

    def __new__(cls, number: int, name_group: str, template: str) -> "Cause":
        member = int.__new__(cls, number << 16)
        member._value_, member.name_group, member.template = number << 16, name_group, template
        member.bit = 1 << number
        return member

    NONE = 0, "", ""
    BAD_SENSOR = 1, "signals", "{} is bad or outside its range"
    SPIKE = 2, "signals", "{} jumped further than is believable"
    FROZEN = 3, "signals", "{} is frozen"
    BAD_SETPOINT = 4, "setpoints", "the setpoint of {} is bad or outside what was trained"
    OUTSIDE_TRIP = 5, "signals", "{} is outside its trip limits"
    OUTSIDE_OPERATE = 6, "signals", "{} is outside its operate limits"
    HEADING_OUT = 7, "signals", "{} is heading out faster than the baseline can stop it"
    OUTSIDE_ENVELOPE = 8, "signals", "{} is outside what the policy saw in training"
    CHATTER = 9, "actuators", "{} is chattering"
    POLICY_FAILED = 10, "", "the policy failed or gave no finite command"
    POLICY_LATE = 11, "", "the policy was late"
    FALLBACK_FAILED = 12, "", "the fallback failed or gave no finite command"
    NO_REPLY = 13, "", "the equipment did not reply"
    WRITE_LOST = 14, "", "a write was not acknowledged"
    REFUSED = 15, "tags", "the equipment refused {}"
    COUNTER_STOPPED = 16, "", "the PLC's counter has stopped"
    BAD_READBACK = 17, "actuators", "the readback of {} is bad or outside its range"
    READBACK_DISAGREES = 18, "actuators", "the readback of {} disagrees with the command"
    FEEDBACK_DISAGREES = 19, "actuators", "the feedback of {} disagrees with the command"
    PERMISSIVE_LOST = 20, "permissives", "the permissive {} is lost"
    TAKEOVER = 21, "", "the PLC took control back"
    GRANT_LOST = 22, "", "the PLC restarted, or its watchdog shed control"
    OVERRUN = 23, "", "the cycle overran its period"
    NOT_GRANTED = 24, "", "the PLC did not grant control"
    DISENGAGED = 25, "", "disengaged"
    LATCHED = 26, "", "an earlier trip has not been reset"
    ERROR = 27, "", "an error in the loop"
    FAR_SETPOINT = 28, "setpoints", "the setpoint of {} must be ramped from where the plant is"
    UNRESPONSIVE = 29, "signals", "{} does not respond to the commands"


_REACTION_COUNT = len(Reaction)
_CAUSE_BY_VALUE = {cause.value: cause for cause in Cause}


def split_code(code: int) -> tuple[Cause, int]:
    """Return the cause and its column."""
    column = code & 0xFFFF
    return _CAUSE_BY_VALUE[code - column], column


def list_fault_codes(fault_bits: Integers) -> list[int]:
    """The codes in one plant's row of `FaultSet.fault_bits`."""
    return [
        cause + column
        for column, bits in enumerate(fault_bits.tolist())
        if bits
        for cause in Cause
        if bits & cause.bit
    ]


def describe_code(code: int, names: dict[str, list[str]]) -> str:
    cause, column = split_code(code)
    return cause.template.format(names[cause.name_group][column]) if cause.name_group else cause.template


class FaultSet:
    """One cycle's faults. `codes`, [reactions, plants], holds the first code added for each, or 0."""

    def __init__(self, plant_count: int, column_count: int) -> None:
        self.codes: Integers = np.zeros((_REACTION_COUNT, plant_count), np.int64)
        # [plants, columns]: the `Cause.bit` of every fault, in the column of its signal or tag.
        self.fault_bits: Integers = np.zeros((plant_count, column_count), np.int32)
        self.is_empty = True

    def add_fault(self, reaction: Reaction, cause: Cause, fault_mask: Flags) -> bool:
        """`fault_mask` is [batch] or [batch, columns]. Returns whether any is set."""
        if not has_any_flag(fault_mask):
            return False
        fault_mask = fault_mask.reshape(len(fault_mask), -1)
        self.fault_bits[:, : fault_mask.shape[1]] |= fault_mask * cause.bit
        codes = self.codes[reaction]
        np.copyto(codes, cause + fault_mask.argmax(axis=1), where=fault_mask.any(axis=1) & (codes == 0))
        self.is_empty = False
        return True

    def get_highest_severity_code(self) -> Integers:
        codes: Integers = self.codes[(self.codes != 0).argmax(axis=0), np.arange(self.codes.shape[1])]
        return codes
