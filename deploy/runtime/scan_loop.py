"""The scan loop: schedules cycles and accepts operator requests. Every exit path releases control."""

import gc
import math
import threading
import traceback
from collections.abc import Callable

from ..control.controller import ControllerStep
from ..safety.equipment_protocol import Equipment
from ..safety.link_monitor import WiringSpec
from ..safety.manifest import Manifest
from ..safety.status_codes import Cause, LoopState, OperatorRequest
from ..safety.supervisor import Sample, Supervisor, SupervisorMemory
from .clock import Clock
from .cycle_log import CycleLog
from .cycle_timing import MAX_START_DELAY_FRACTION, compute_cycle_timing
from .equipment_io import EquipmentIo
from .operator_requests import RequestQueue, is_request_satisfied
from .policy_slot import PolicySlot, SupervisedPolicy, build_supervised_policy
from .safe_shutdown import SafeShutdown
from .scan_cycle import CycleExecutor
from .trip_latch import Installation


class ScanLoop:
    """Any thread may call the `request_*` methods, and a signal handler may call `request_stop`.

    `lock` is held during a cycle, and while a request is decided between two cycles.
    """

    def __init__(
        self,
        manifest: Manifest,
        policy: ControllerStep,
        equipment: Equipment,
        wiring: WiringSpec,
        clock: Clock,
        notify: Callable[[str], None] = lambda _: None,
        installation: Installation | None = None,
    ) -> None:
        self._wiring, self._clock = wiring, clock
        self._timing = timing = compute_cycle_timing(manifest.period, clock)
        self._io = EquipmentIo(manifest, equipment, wiring, timing.read_timeout_s, timing.write_timeout_s)
        self.lock = threading.RLock()
        self.policies = PolicySlot(build_supervised_policy(manifest, policy, wiring, 0))
        state = LoopState.TRIPPED if installation and installation.read_trip_cause() else LoopState.SHADOW
        self.cycle_log = CycleLog(self.supervisor, notify, installation, state)
        self._requests = RequestQueue(self.cycle_log)
        self.refusals, self.refusal_codes = self._requests.refusals, self._requests.refusal_codes
        self._executor = CycleExecutor(self.policies, self._io, self._requests, self.cycle_log, clock, timing)
        self._shutdown = SafeShutdown(self._io, self.cycle_log, clock, timing)
        self.requested_authority = 1.0
        self._start_time, self._end_time, self._stop_deadline = 0.0, math.inf, math.inf  # Plant seconds.
        self._is_stopping = self._is_closed = self._has_run_early = False

    @property
    def supervisor(self) -> Supervisor:
        return self.policies.running.supervisor

    @property
    def memory(self) -> SupervisorMemory:
        return self._executor.memory

    @property
    def last_sample(self) -> Sample | None:
        return self._executor.last_sample

    @property
    def pending_requests(self) -> list[str]:
        """The names of the accepted requests that have not yet taken effect."""
        with self.lock:
            names = [request.name.lower() for request in self._requests.pending]
            return ["swap", *names] if self.policies.pending else names

    def request_engage(self) -> str | None:
        """Return the reason for a refusal, or None. Before the first cycle, that cycle decides."""
        return self._submit_request(OperatorRequest.ENGAGE)

    def request_reset(self) -> str | None:
        """Return the reason for a refusal, or None. Before the first cycle, that cycle decides."""
        return self._submit_request(OperatorRequest.RESET)

    def request_disengage(self) -> None:
        """Cancel the pending requests, and release control without waiting for the next slot."""
        with self.lock:
            self._requests.pending = [OperatorRequest.DISENGAGE] if self._executor.is_claiming else []

    def request_stop(self) -> None:
        """Release control as `request_disengage` does, and end the run."""
        self._is_stopping = True

    def set_authority(self, authority: float) -> None:
        with self.lock:
            if authority > self.requested_authority:
                reason = "the authority was raised after the request"
                self._requests.refuse_request(OperatorRequest.ENGAGE, reason)
            self.requested_authority = authority

    def request_swap(self, manifest: Manifest, policy: ControllerStep, number: int) -> None:
        """`policy` replaces any pending swap, and takes over on the next cycle.

        The caller has checked `manifest` with `hot_swap.list_incompatibilities`.
        """
        self._set_pending_policy(build_supervised_policy(manifest, policy, self._wiring, number))

    def cancel_swap(self) -> bool:
        """Return whether a swap was pending."""
        with self.lock:
            if was_pending := self.policies.pending is not None:
                self._set_pending_policy(None)
            return was_pending

    def run(self, duration_s: float | None = None) -> None:
        """Run for `duration_s` plant seconds, or until `request_stop`. An exception trips the loop."""
        try:
            self._prepare_first_cycle()
            self._run_cycles(math.inf if duration_s is None else duration_s - 1e-9 * self._timing.period_s)
        except BaseException as error:
            self._is_stopping |= not isinstance(error, Exception)
            self._trip_on_error(error)
            if not isinstance(error, Exception):
                raise
        finally:
            self._close_requests()
            self.cancel_swap()
            self.policies.running.policy.close()
            if not self._clock.is_virtual:
                gc.unfreeze()

    def _prepare_first_cycle(self) -> None:
        self._executor.run_dry_decision()
        if not self._clock.is_virtual:
            self.policies.running.policy.timeout_s = self._timing.policy_timeout_s
            gc.collect()
            gc.freeze()  # A collection that traversed the imported modules would overrun a cycle.

    def _run_cycles(self, duration_s: float) -> None:
        """Slot n starts n periods after the start, so delays do not accumulate."""
        clock, period_s = self._clock, self._timing.period_s
        start_time, slot, skipped_count = clock.get_time(), 0, 0
        self._start_time, self._end_time = start_time, start_time + duration_s
        while not self._is_finished():
            with self.lock:
                wake_delay_s = (clock.get_time() - start_time - slot * period_s) / clock.speed
                self._run_cycle(slot * period_s, wake_delay_s, skipped_count, self._has_run_early)
            slot, skipped_count, self._has_run_early = slot + 1, 0, False
            self._wait_for_slot(start_time + slot * period_s)
            delay_periods = (clock.get_time() - start_time) / period_s - slot
            if delay_periods > MAX_START_DELAY_FRACTION:
                skipped_count = math.ceil(delay_periods - MAX_START_DELAY_FRACTION)
                slot += skipped_count
                self._wait_for_slot(start_time + slot * period_s)
        if self._executor.is_claiming:  # Tripped, and the stop timed out.
            self._close_requests()
            self._shutdown.release_control(self.supervisor, is_confirmed=False)

    def _run_cycle(self, elapsed_s: float, wake_delay_s: float, skipped_count: int, is_early: bool) -> None:
        self._executor.apply_settings(self.requested_authority)
        self._executor.run_cycle(elapsed_s, wake_delay_s, skipped_count, is_early, self._is_stopping)

    def _wait_for_slot(self, slot_time: float) -> None:
        """At a long period, meanwhile release control on request and refuse pending requests on a fault."""
        clock = self._clock
        if not self._timing.allows_early_cycles:
            clock.wait_until(slot_time, self._is_finished)
            return
        while True:
            wake_time = min(slot_time, clock.get_time() + self._timing.recheck_interval_s)
            clock.wait_until(wake_time, lambda: self._is_finished() or self._is_release_due())
            if clock.get_time() >= slot_time or self._is_finished():
                return
            with self.lock:
                if self._is_release_due():
                    self._run_cycle(clock.get_time() - self._start_time, 0.0, 0, is_early=True)
                    self._has_run_early = True
                elif self._requests.pending:
                    context = self._executor.read_request_context()
                    # These reads are frequent, so one lost reply does not refuse a request.
                    if context.sample.link and context.sample.link.has_reply.item():
                        self._requests.validate_pending_requests(context)

    def _is_run_ending(self) -> bool:
        return self._is_stopping or self._clock.get_time() >= self._end_time

    def _is_finished(self) -> bool:
        """True once the run is ending and control is released. It also starts the stop timeout."""
        if not self._is_run_ending():
            return False
        now, self._is_stopping = self._clock.get_time(), True
        self._stop_deadline = min(self._stop_deadline, now + self._timing.stop_timeout_s)
        # Only a trip can keep claiming the outputs after a cycle that was asked to release them.
        has_timed_out = now >= self._stop_deadline and self.cycle_log.state == LoopState.TRIPPED
        return has_timed_out or not self._executor.is_claiming

    def _is_release_due(self) -> bool:
        is_requested = self._is_stopping or OperatorRequest.DISENGAGE in self._requests.pending
        earliest_time = self._executor.last_cycle_time + self._timing.min_cycle_gap_s
        return is_requested and self._clock.get_time() >= earliest_time

    def _submit_request(self, request: OperatorRequest) -> str | None:
        with self.lock:
            pending = self._requests.pending
            if self._is_stopping or self._is_closed:
                return "the run is ending"
            if request in pending:
                return None
            if self.last_sample is None:
                pending.append(request)
            elif pending or not is_request_satisfied(request, self.memory.mode):
                return self._requests.submit_request(request, self._executor.read_request_context())
            return None

    def _close_requests(self) -> None:
        with self.lock:
            self._is_closed = True
            for request in (OperatorRequest.RESET, OperatorRequest.ENGAGE):
                self._requests.refuse_request(request, "the run ended first")

    def _set_pending_policy(self, successor: SupervisedPolicy | None) -> None:
        with self.lock:
            self._requests.refuse_request(OperatorRequest.ENGAGE, "the policy was swapped after the request")
            self.policies.set_pending(successor)

    def _trip_on_error(self, error: BaseException) -> None:
        cause = f"{Cause.ERROR.template}: {type(error).__name__}: {error}"
        is_in_control = self._io.gate.is_open
        try:
            self.cycle_log.record_trip(Cause.ERROR, cause, should_latch=is_in_control)
            self._close_requests()
            self.cycle_log.notify("".join(traceback.format_exception(error)) + f"tripped: {cause}")
        finally:
            if is_in_control:
                self._shutdown.apply_safe_action(self.supervisor, self._is_run_ending)
