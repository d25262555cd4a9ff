"""One cycle of the scan loop: read, decide, write, record."""

import math
import time
from collections import deque

from ..hot_swap import WARM_START_CYCLES, build_successor_memory
from ..safety.early_cycle import prepare_early_memory
from ..safety.equipment_protocol import NoReplyError
from ..safety.status_codes import LOOP_STATES, LoopState, OperatorRequest
from ..safety.supervisor import Decision, Sample
from ..worker_threads import POLICY_RAISED
from .clock import Clock
from .cycle_log import CycleLog, CycleRecord
from .cycle_timing import PLC_SCAN_FRACTION, CycleTiming
from .equipment_io import EquipmentIo
from .operator_requests import GRANTED_ELSEWHERE_MESSAGE, RequestContext, RequestQueue, replace_request
from .policy_slot import PolicySlot

MAX_AUTHORITY_STEP = 0.1  # Per cycle while in control, so that the policy's correction ramps in and out.


class CycleExecutor:
    """Holds the state that one cycle passes to the next. Callers hold the loop's lock."""

    def __init__(
        self,
        policies: PolicySlot,
        io: EquipmentIo,
        requests: RequestQueue,
        cycle_log: CycleLog,
        clock: Clock,
        timing: CycleTiming,
    ) -> None:
        self._policies, self._io, self._requests, self._cycle_log = policies, io, requests, cycle_log
        self._clock, self._timing = clock, timing
        self.memory = policies.running.supervisor.create_memory(1, cycle_log.state)
        self._recent_memories = deque([self.memory], WARM_START_CYCLES)
        self._authority = 1.0  # Follows the requested authority.
        self.last_sample: Sample | None = None
        self.last_cycle_time = self._last_write_time = -math.inf  # Plant seconds.

    @property
    def is_claiming(self) -> bool:
        """Whether the loop requests or holds control of the outputs."""
        return bool(self.memory.mode.is_claiming.item())

    def run_dry_decision(self) -> None:
        """Decide once and discard the result, so that the first cycle does not pay for first calls."""
        sample = self._io.build_sample(None, OperatorRequest.NONE, self._authority)
        self._policies.running.supervisor.decide_cycle(self.memory, sample)

    def apply_settings(self, requested_authority: float) -> None:
        """Apply a pending swap and one step of the authority ramp. Call it before each cycle."""
        if self._policies.apply_swap():
            self.memory = build_successor_memory(self._recent_memories, self._policies.running.supervisor)
        if requested_authority != self._authority:
            step = MAX_AUTHORITY_STEP if self.memory.mode.in_control.item() else 1
            self._authority = min(max(requested_authority, self._authority - step), self._authority + step)

    def run_cycle(
        self, elapsed_s: float, wake_delay_s: float, skipped_count: int, is_early: bool, is_stopping: bool
    ) -> None:
        start_time, previous = time.perf_counter(), self.memory
        supervisor, policy, policy_number = self._policies.running
        request = OperatorRequest.DISENGAGE if is_stopping else self._requests.select_request(previous.mode)
        sample, error_detail = self._io.read_sample(request, self._authority, skipped_count)
        if request == OperatorRequest.ENGAGE and self._is_granted_elsewhere(sample):
            self._requests.refuse_request(request, GRANTED_ELSEWHERE_MESSAGE)
            request = OperatorRequest.NONE
            sample = replace_request(sample, request)
        read_end_time, self.last_cycle_time = time.perf_counter(), self._clock.get_time()

        decision, self.memory = supervisor.decide_cycle(
            prepare_early_memory(previous) if is_early else previous, sample
        )
        self._recent_memories.append(self.memory)
        decision_end_time, state = time.perf_counter(), LOOP_STATES[decision.state.item()]

        self._write_decision(state, decision, sample)
        read_s, decide_s = read_end_time - start_time, decision_end_time - read_end_time
        write_s = time.perf_counter() - decision_end_time

        self.last_sample = sample
        error_detail = policy.error if policy.outcome == POLICY_RAISED else error_detail
        record = CycleRecord(
            previous.cycle,
            elapsed_s,
            sample,
            decision,
            self._io.written,
            policy_number,
            policy.outcome,
            (wake_delay_s, read_s, decide_s, write_s),
            error_detail,
            self.memory.process.setpoint,
            is_early,
        )
        self._cycle_log.record_cycle(record)
        is_locked_out = state == LoopState.FALLBACK and self.memory.mode.is_locked_out.item()
        self._cycle_log.record_lockout(elapsed_s, is_locked_out)
        if request != OperatorRequest.NONE:
            context = self._build_request_context(sample, error_detail)
            self._requests.record_outcome(previous.mode, decision, context)
        if self._io.write_error and state == LoopState.SHADOW and previous.mode.in_control.item():
            self._check_failed_release()

    def read_request_context(self) -> RequestContext:
        """Read the equipment between two cycles, to decide a request on current values."""
        return self._build_request_context(*self._io.read_sample(OperatorRequest.NONE, self._authority))

    def _write_decision(self, state: LoopState, decision: Decision, sample: Sample) -> None:
        assert sample.link
        self._io.write_decision(state, decision, sample.link)
        if decision.write.item():
            self._last_write_time = self.last_cycle_time
        if self._io.write_error and self._io.has_handshake and not self.is_claiming:
            if self._timing.allows_early_cycles:  # A long period implies a long watchdog timeout.
                self._io.retry_release(state, decision)
            if self._io.write_error:
                self._cycle_log.notify(
                    f"alarm: the release was not acknowledged ({self._io.write_error}); "
                    "the PLC may keep the last command until its watchdog sheds control"
                )

    def _check_failed_release(self) -> None:
        """With no watchdog to shed control, raise, so that the loop's error path repeats the safe action."""
        if not self._io.has_handshake:
            self._io.gate.open_after_failed_release()
            raise NoReplyError(
                f"the safe values were not acknowledged on disengaging: {self._io.write_error}"
            )

    def _build_request_context(self, sample: Sample, error_detail: str) -> RequestContext:
        """The context has the supervisor and memory that the next cycle will use."""
        supervisor = self._policies.requested.supervisor
        memory = (
            build_successor_memory(self._recent_memories, supervisor)
            if self._policies.pending
            else self.memory
        )
        is_early = not self._has_plc_scanned_since(self.last_cycle_time)
        is_granted_elsewhere = self._is_granted_elsewhere(sample)
        return RequestContext(supervisor, memory, sample, error_detail, is_early, is_granted_elsewhere)

    def _has_plc_scanned_since(self, time_s: float) -> bool:
        return self._clock.get_time() - time_s >= PLC_SCAN_FRACTION * self._timing.period_s

    def _is_granted_elsewhere(self, sample: Sample) -> bool:
        """Arming begins by lowering `request`, which would take control from the process that holds it."""
        is_granted = self._io.has_handshake and sample.link and sample.link.is_granted.item()
        is_own_grant = self.is_claiming or not self._has_plc_scanned_since(self._last_write_time)
        return bool(is_granted and not is_own_grant)
