"""Queues operator requests until the state machine executes or refuses them. None is retried."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..safety.early_cycle import prepare_early_memory
from ..safety.state_machine import Mode
from ..safety.status_codes import Cause, LoopState, OperatorRequest
from ..safety.supervisor import Decision, Sample, Supervisor, SupervisorMemory
from .alarms import list_observed_faults
from .cycle_log import CycleLog

GRANTED_ELSEWHERE_MESSAGE = (
    "another process holds the PLC's grant; if that process has died, the grant lapses within the "
    "handshake's timeout"
)
_RELEASE_IN_PROGRESS = "the safe action is still being applied"


class RequestContext(NamedTuple):
    """The inputs of a trial decision. The decision is a pure function, so `memory` does not change."""

    supervisor: Supervisor
    memory: SupervisorMemory
    sample: Sample
    error_detail: str  # The driver's or the policy's error message, if any.
    is_early: bool
    is_granted_elsewhere: bool


class Refusal(NamedTuple):
    request: OperatorRequest
    reason: str
    codes: Sequence[int] = ()  # Of the causes that `reason` describes.


class RequestQueue:
    """Callers hold the loop's lock. A request stays in `pending` until its outcome is in the cycle log."""

    def __init__(self, cycle_log: CycleLog) -> None:
        self._cycle_log = cycle_log
        self.pending: list[OperatorRequest] = []
        self.refusals: list[str] = []
        self.refusal_codes: list[int] = []  # The causes of all `refusals`.

    def submit_request(self, request: OperatorRequest, context: RequestContext) -> str | None:
        """Queue `request` if the state machine would execute it now. Otherwise return the reason."""
        self.validate_pending_requests(context)
        if refusal := self._find_refusal([*self.pending, request], context):
            self._record_refusal(refusal)
            return refusal.reason
        self.pending.append(request)
        return None

    def select_request(self, mode: Mode) -> OperatorRequest:
        """Return the request for the next cycle."""
        while self.pending and is_request_satisfied(self.pending[0], mode):
            del self.pending[0]
        return self.pending[0] if self.pending else OperatorRequest.NONE

    def record_outcome(self, previous_mode: Mode, decision: Decision, context: RequestContext) -> None:
        """Call it after a cycle that had a request, with that cycle's sample and resulting memory."""
        request, next_mode = OperatorRequest(context.sample.operator_request.item()), context.memory.mode
        if self.pending[:1] != [request] or next_mode.state.item() == LoopState.ARMING:
            return
        if refusal := self._explain_refusal(request, previous_mode, decision, next_mode, context):
            self.refuse_request(*refusal)
        else:
            del self.pending[0]
        self.validate_pending_requests(context)

    def validate_pending_requests(self, context: RequestContext) -> None:
        """Refuse each request that a fault now blocks, so that it cannot act when the fault clears."""
        while refusal := self._find_refusal(self.pending, context):
            self.refuse_request(*refusal)

    def refuse_request(self, request: OperatorRequest, reason: str, codes: Sequence[int] = ()) -> None:
        """It does nothing unless `request` is pending."""
        if request not in self.pending:
            return
        self._record_refusal(Refusal(request, reason, codes))
        self.pending.remove(request)
        if request == OperatorRequest.ENGAGE and self._cycle_log.state == LoopState.ARMING:
            self.pending = [OperatorRequest.DISENGAGE]
        self._cycle_log.notify(self.refusals[-1])

    def _record_refusal(self, refusal: Refusal) -> None:
        self.refusals.append(f"could not {refusal.request.name.lower()}: {refusal.reason}")
        self.refusal_codes += refusal.codes

    def _find_refusal(self, requests: Sequence[OperatorRequest], context: RequestContext) -> Refusal | None:
        """Decide `requests` in turn on the context's sample. Return the first refusal."""
        memory, is_early = context.memory, context.is_early
        for request in requests:
            if request == OperatorRequest.ENGAGE and context.is_granted_elsewhere:
                return Refusal(request, GRANTED_ELSEWHERE_MESSAGE)
            previous_mode, sample = memory.mode, replace_request(context.sample, request)
            decision, memory = context.supervisor.decide_cycle(
                prepare_early_memory(memory) if is_early else memory, sample
            )
            if refusal := self._explain_refusal(request, previous_mode, decision, memory.mode, context):
                return refusal
            is_early = True
        return None

    def _explain_refusal(
        self,
        request: OperatorRequest,
        previous_mode: Mode,
        decision: Decision,
        next_mode: Mode,
        context: RequestContext,
    ) -> Refusal | None:
        """Return None if `decision` executed `request`."""
        state, link = next_mode.state.item(), context.sample.link
        if (
            request == OperatorRequest.DISENGAGE
            or state == LoopState.ARMING
            or is_request_satisfied(request, next_mode)
        ):
            return None
        if request == OperatorRequest.ENGAGE and previous_mode.state.item() == LoopState.TRIPPED:
            return Refusal(
                request, f"{Cause.LATCHED.template}: {self._cycle_log.trip_cause}", [Cause.LATCHED]
            )
        faults = list_observed_faults(decision.list_fault_codes(), not link or link.has_reply.item())
        faults.sort(key=lambda code: code != decision.alarm.item())
        cause = decision.cause.item() if state != previous_mode.state.item() else 0
        codes = [code for code in dict.fromkeys([cause, *faults]) if code]
        reasons = [context.supervisor.describe_code(code) for code in codes]
        if request == OperatorRequest.RESET and next_mode.is_claiming.item():
            reasons.append(_RELEASE_IN_PROGRESS)
        detail = f" ({context.error_detail})" if context.error_detail else ""
        return Refusal(request, ("; ".join(reasons) or "the guard did not accept it") + detail, codes)


def replace_request(sample: Sample, request: OperatorRequest) -> Sample:
    return sample._replace(operator_request=np.array([int(request)]))


def is_request_satisfied(request: OperatorRequest, mode: Mode) -> bool:
    """Whether `mode` is already the target of `request`."""
    if request == OperatorRequest.ENGAGE:
        return bool(mode.in_control.item() and not mode.is_locked_out.item())
    if request == OperatorRequest.DISENGAGE:
        return not mode.is_claiming.item()
    return bool(mode.state.item() != LoopState.TRIPPED)
