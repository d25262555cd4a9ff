"""The totals that the cycle log reports. The keys are JSON fields of `deploy` and of the page's status."""

from typing import TypedDict


class CycleTotals(TypedDict):
    cycles: int
    states: dict[str, int]  # Cycle counts by state name.
    limited_cycles: int  # A range or rate limit changed the command.
    skipped_cycles: int  # Slots missed after an overrun.
    unrecorded_cycles: int


class LoopSummary(CycleTotals):
    """A finished run."""

    state: str
    engaged: bool  # The policy or the fallback was in control in at least one cycle.
    tripped: bool
    cause: str | None  # Of the trip.
    alarms: dict[str, int]  # Cycle counts by alarm text.
    safe_unconfirmed: bool  # The run ended before the safe action read back.
    longest_cycle_s: float
    recording: str | None  # Its directory.


class AlarmStatus(TypedDict):
    code: int
    text: str
    active: bool
    cycles: int
    since: float  # Unix time of the latest rising edge.
    last: float  # Unix time of the latest cycle with this alarm.


class CycleLogStatus(CycleTotals):
    """A run in progress."""

    trip: str | None  # The cause of the trip that awaits a reset.
    trips: int
    locked_out: bool  # The fallback stays in control until an operator engages the policy.
    alarms: list[AlarmStatus]
