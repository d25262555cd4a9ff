"""Records each cycle: its row, the running totals, messages, and the trip latch."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..control.array_backend import Floats
from ..recording.file_format import format_cells, list_columns
from ..recording.recorder import Recorder
from ..safety.status_codes import LOOP_STATES, LoopState
from ..safety.supervisor import Decision, Sample, Supervisor
from .alarms import QUIET_CYCLES, AlarmTable, describe_cleared_alarm
from .summary_types import CycleLogStatus, CycleTotals, LoopSummary
from .trip_latch import Installation

RECENT_ROW_COUNT = 200
LOCKED_OUT_MESSAGE = "The policy is locked out until an operator engages it."
SAFE_UNCONFIRMED_MESSAGE = (
    "the safe values did not read back before the run ended; check the outputs at the equipment"
)


class CycleRecord(NamedTuple):
    number: int
    elapsed_s: float
    sample: Sample
    decision: Decision
    written: Sequence[float]  # As encoded; NaN unless written and acknowledged.
    policy_number: int  # 0 at the start; afterwards the number of the swap that installed it.
    policy_outcome: int
    durations_s: tuple[float, float, float, float]  # Wake-up delay, read, decision, write.
    error_detail: str  # The driver's or the policy's error message, if any.
    setpoint_in_use: Floats
    is_early: bool  # Less than a period has passed since the previous cycle.


class CycleLog:
    def __init__(
        self,
        supervisor: Supervisor,
        notify: Callable[[str], None],
        installation: Installation | None = None,
        state: LoopState = LoopState.SHADOW,
    ) -> None:
        self._supervisor, self.notify, self._installation = supervisor, notify, installation
        self.columns = list_columns(supervisor.names, list(supervisor.manifest.sensors))
        # Receives the messages that are stored but not announced: the edges of a fault that chatters.
        self.record_event: Callable[[str], None] = notify
        self.recorder: Recorder | None = None
        self.listeners: list[Callable[[list[float]], None]] = []  # Called with each row; must not block.
        self.state, self.has_engaged = state, False
        self.trip_cause = (
            installation.read_trip_cause() if installation and state == LoopState.TRIPPED else None
        )
        self.trip_code = 0  # The code of `trip_cause`; 0 if there is none or it was read from the latch.
        self.state_counts = [0] * len(LoopState)
        self.limited_count = self.skipped_count = self._dropped_count = self._trip_count = 0
        self.longest_cycle_s, self._is_locked_out = 0.0, False
        self._is_safe_unconfirmed = False
        self._alarms, self._last_loss_cycle = AlarmTable(), -QUIET_CYCLES
        self.recent_rows: deque[list[float]] = deque(maxlen=RECENT_ROW_COUNT)

    def record_cycle(self, cycle: CycleRecord) -> None:
        decision, row = cycle.decision, _build_row(cycle)
        state, alarm = LOOP_STATES[decision.state.item()], decision.alarm.item()
        self.recent_rows.append(row)
        self.state_counts[state] += 1
        self.skipped_count += cycle.sample.link.skipped_slots.item() if cycle.sample.link else 0
        self.longest_cycle_s = max(self.longest_cycle_s, sum(cycle.durations_s[1:]))
        if state in (LoopState.ACTIVE, LoopState.FALLBACK):
            self.has_engaged = True
            self.limited_count += decision.command.tolist() != decision.requested.tolist()
        fault_codes = decision.list_fault_codes() if alarm else []
        if fault_codes or self._alarms.active_codes:
            self._log_alarm_edges(cycle, fault_codes)
        if state != self.state:
            self._record_transition(cycle, state)
        if self.recorder:
            self.recorder(row, fault_codes)
            if self.recorder.dropped_count > self._dropped_count:
                if cycle.number - self._last_loss_cycle >= QUIET_CYCLES:
                    self.notify(
                        f"{cycle.elapsed_s:9.2f} s  alarm: the recording is losing cycles; control continues"
                    )
                self._dropped_count, self._last_loss_cycle = self.recorder.dropped_count, cycle.number
        for listener in self.listeners:
            listener(row)

    def record_lockout(self, elapsed_s: float, is_locked_out: bool) -> None:
        if is_locked_out and not self._is_locked_out:
            self.notify(f"{elapsed_s:9.2f} s  {LOCKED_OUT_MESSAGE}")
        self._is_locked_out = is_locked_out

    def record_unconfirmed_safe_action(self) -> None:
        self._is_safe_unconfirmed = True
        self.notify(f"alarm: {SAFE_UNCONFIRMED_MESSAGE}")

    def record_trip(self, code: int, cause: str, should_latch: bool = True) -> None:
        """Ignored while an earlier trip awaits a reset."""
        if self.trip_cause is not None:
            return
        self.state, self.trip_cause, self._trip_count = LoopState.TRIPPED, cause, self._trip_count + 1
        self.trip_code = code
        if should_latch and self._installation:
            rows, names = list(self.recent_rows), self._supervisor.names
            self._installation.latch_trip(
                cause, lambda: {"columns": self.columns, "cycles": [format_cells(row, names) for row in rows]}
            )

    def build_summary(self) -> LoopSummary:
        return {
            **self._build_totals(),
            "state": self.state.name.lower(),
            "engaged": self.has_engaged,
            "tripped": self.trip_cause is not None,
            "cause": self.trip_cause,
            "alarms": {
                self._supervisor.describe_code(code): alarm.cycle_count
                for code, alarm in self._alarms.alarms.items()
            },
            "safe_unconfirmed": self._is_safe_unconfirmed,
            "longest_cycle_s": self.longest_cycle_s,
            "recording": str(self.recorder.directory) if self.recorder else None,
        }

    def build_status(self) -> CycleLogStatus:
        """The caller holds the loop's lock."""
        describe = self._supervisor.describe_code
        return {
            **self._build_totals(),
            "trip": self.trip_cause,
            "trips": self._trip_count,
            "locked_out": self._is_locked_out,
            "alarms": [
                {
                    "code": code,
                    "text": describe(code),
                    "active": code in self._alarms.active_codes,
                    "cycles": alarm.cycle_count,
                    "since": alarm.raised_time,
                    "last": alarm.last_time,
                }
                for code, alarm in self._alarms.alarms.items()
            ],
        }

    def _build_totals(self) -> CycleTotals:
        return {
            "cycles": sum(self.state_counts),
            "states": {state.name.lower(): self.state_counts[state] for state in LoopState},
            "limited_cycles": self.limited_count,
            "skipped_cycles": self.skipped_count,
            "unrecorded_cycles": self.recorder.dropped_count if self.recorder else 0,
        }

    def _describe_with_detail(self, cycle: CycleRecord, code: int) -> str:
        return self._supervisor.describe_code(code) + (
            f" ({cycle.error_detail})" if cycle.error_detail and code else ""
        )

    def _record_transition(self, cycle: CycleRecord, state: LoopState) -> None:
        code = cycle.decision.cause.item()
        cause = self._describe_with_detail(cycle, code)
        if state == LoopState.TRIPPED:
            self.record_trip(code, cause)
        elif self.state == LoopState.TRIPPED:
            if self._installation:  # First, or a concurrent engage could find a latch but no trip.
                self._installation.reset_trip()
            self.trip_cause, self.trip_code, cause = None, 0, "the trip is reset"
        self.state = state
        self.notify(f"{cycle.elapsed_s:9.2f} s  {state.name.lower()}" + (f": {cause}" if cause else ""))

    def _log_alarm_edges(self, cycle: CycleRecord, fault_codes: list[int]) -> None:
        has_reply = not cycle.sample.link or cycle.sample.link.has_reply.item()
        for code, is_active, is_chatter in self._alarms.update_alarms(cycle.number, fault_codes, has_reply):
            if not is_active:
                message = f"cleared: {describe_cleared_alarm(code, self._supervisor.names)}"
            elif code == cycle.decision.alarm.item():
                message = f"alarm: {self._describe_with_detail(cycle, code)}"
            else:
                message = f"alarm: {self._supervisor.describe_code(code)}"
            (self.record_event if is_chatter else self.notify)(f"{cycle.elapsed_s:9.2f} s  {message}")


def _build_row(cycle: CycleRecord) -> list[float]:
    """In the order of `file_format.list_columns`."""
    sample, decision, link = cycle.sample, cycle.decision, cycle.sample.link
    assert link
    scalars = (
        decision.state,
        decision.cause,
        decision.alarm,
        sample.operator_request,
        decision.write,
        decision.request,
    )
    link_scalars = (
        sample.authority,
        link.has_reply,
        link.counter,
        link.is_granted,
        link.refused_index,
        link.skipped_slots,
    )
    row = [
        cycle.number,
        time.time(),
        cycle.elapsed_s,
        *[scalar.item() for scalar in (*scalars, *link_scalars)],
    ]
    row += [cycle.policy_number, cycle.policy_outcome, *cycle.durations_s, cycle.is_early]
    inputs = (sample.measured, sample.setpoint, cycle.setpoint_in_use, sample.readback, link.feedback)
    for values in (*inputs, decision.applied, decision.requested, decision.command):
        row += values.tolist()[0]
    return [*row, *cycle.written, *link.permitted.tolist()[0]]
