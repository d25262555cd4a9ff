"""Stops the loop when a planned excitation is complete, or at the first fault."""

from ..runtime.scan_loop import ScanLoop
from ..safety.status_codes import Cause, LoopState, split_code


class ExcitationMonitor:
    """The fallback never keeps control, because it would rely on unverified wiring or an unfitted model."""

    def __init__(self, loop: ScanLoop, period_count: int) -> None:
        self._loop, self.remaining_periods = loop, period_count
        self._state_index, self._cause_index = map(loop.cycle_log.columns.index, ("state", "cause"))
        self.cause_code = 0  # Cause code of the last observed cycle.
        self._has_started = self._has_ended = False
        loop.cycle_log.listeners.append(self._observe_row)

    def describe_interruption(self) -> str | None:
        """Return why the excitation stopped early, or None if it completed."""
        loop = self._loop
        if not self.remaining_periods and not loop.cycle_log.trip_cause:
            return None
        return (
            loop.cycle_log.trip_cause
            or loop.supervisor.describe_code(self.cause_code)
            or "; ".join(loop.refusals)
            or "stopped"
        )

    def store_row(self, row: list[float]) -> None:
        """Hook for subclasses, called with each cycle's row from the first in control to the last."""

    def _observe_row(self, row: list[float]) -> None:
        state = row[self._state_index]
        if self._has_ended:
            return
        self._has_started |= state in (LoopState.ACTIVE, LoopState.TRIPPED)
        if self._has_started:
            self.store_row(row)
            self.cause_code = int(row[self._cause_index])
            self.remaining_periods -= state == LoopState.ACTIVE
            is_transient_hold = state == LoopState.HOLD and not is_readback_fault(self.cause_code)
            self._has_ended = not self.remaining_periods or not (
                state == LoopState.ACTIVE or is_transient_hold
            )
        if self._has_ended or self._loop.refusals:
            self._loop.request_stop()


def is_readback_fault(code: int) -> bool:
    return split_code(code)[0] in (Cause.READBACK_DISAGREES, Cause.BAD_READBACK)
