"""The alarm table: one alarm per fault code, active while the fault is detected."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..safety.status_codes import Cause, describe_code, split_code

# A chattering fault is announced MAX_ANNOUNCEMENTS times, and again once absent for QUIET_CYCLES.
MAX_ANNOUNCEMENTS, QUIET_CYCLES = 5, 100
_READ_SUBJECTS = ("signals", "setpoints", "actuators", "permissives")


@dataclass
class Alarm:
    cycle_count: int = 0
    raised_time: float = 0.0  # Unix time of its latest rising edge.
    last_time: float = 0.0
    last_cycle: int = 0
    burst_count: int = 0  # Rising edges since it was last absent for `QUIET_CYCLES`.


class AlarmEdge(NamedTuple):
    code: int
    is_active: bool
    is_chatter: bool


class AlarmTable:
    def __init__(self) -> None:
        self.alarms: dict[int, Alarm] = {}  # By code.
        self.active_codes: list[int] = []

    def update_alarms(self, cycle: int, fault_codes: Sequence[int], has_reply: bool) -> list[AlarmEdge]:
        """Return this cycle's edges. With no reply, a fault of a reading is neither raised nor cleared."""
        previous_codes, now = self.active_codes, time.time()
        active_codes = list_observed_faults(fault_codes, has_reply)
        if not has_reply:
            active_codes += [code for code in previous_codes if _is_reading_fault(code)]
        for code in active_codes:
            alarm = self.alarms.setdefault(code, Alarm())
            if code not in previous_codes:
                is_burst = cycle - alarm.last_cycle < QUIET_CYCLES
                alarm.raised_time, alarm.burst_count = now, alarm.burst_count * is_burst + 1
            alarm.cycle_count, alarm.last_time, alarm.last_cycle = alarm.cycle_count + 1, now, cycle
        self.active_codes = active_codes
        return [
            AlarmEdge(code, code in active_codes, self.alarms[code].burst_count > MAX_ANNOUNCEMENTS)
            for code in (*previous_codes, *active_codes)
            if (code in previous_codes) != (code in active_codes)
        ]


def list_observed_faults(fault_codes: Sequence[int], has_reply: bool) -> list[int]:
    """Without a reply, omit the faults of readings: all are NaN, whatever the instruments' condition."""
    return [code for code in fault_codes if has_reply or not _is_reading_fault(code)]


def describe_cleared_alarm(code: int, names: dict[str, list[str]]) -> str:
    cause, column = split_code(code)
    if cause == Cause.PERMISSIVE_LOST:
        return f"the permissive {names[cause.name_group][column]} was lost and has returned"
    return f"{describe_code(code, names)} (no longer detected)"


def _is_reading_fault(code: int) -> bool:
    return split_code(code)[0].name_group in _READ_SUBJECTS
