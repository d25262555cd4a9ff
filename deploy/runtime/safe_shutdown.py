"""Applies the safe action and releases control without the supervisor's decision, which may have failed."""

import math
from collections.abc import Callable

from ..safety.supervisor import Supervisor
from .clock import Clock
from .cycle_log import CycleLog
from .cycle_timing import CycleTiming
from .equipment_io import EquipmentIo


class SafeShutdown:
    def __init__(self, io: EquipmentIo, cycle_log: CycleLog, clock: Clock, timing: CycleTiming) -> None:
        self._io, self._cycle_log, self._clock, self._timing = io, cycle_log, clock, timing

    def apply_safe_action(self, supervisor: Supervisor, is_run_ending: Callable[[], bool]) -> None:
        """Write the safe action until it reads back, then release control, even on an exception."""
        is_confirmed = False
        try:
            is_confirmed = self._write_until_applied(supervisor, is_run_ending)
        finally:
            self.release_control(supervisor, is_confirmed)

    def release_control(self, supervisor: Supervisor, is_confirmed: bool) -> None:
        """`is_confirmed` is whether the safe action has read back."""
        self._io.write_safe_action(supervisor, request=False)
        if not is_confirmed:
            self._cycle_log.record_unconfirmed_safe_action()

    def _write_until_applied(self, supervisor: Supervisor, is_run_ending: Callable[[], bool]) -> bool:
        """Return whether it read back. With no watchdog, the timeout starts only when the run is ending."""
        clock, deadline = self._clock, math.inf
        while clock.get_time() < deadline:
            if self._io.has_handshake or is_run_ending():
                deadline = min(deadline, clock.get_time() + self._timing.stop_timeout_s)
            self._io.write_safe_action(supervisor, request=True)
            clock.wait_until(clock.get_time() + self._timing.min_cycle_gap_s)  # For the PLC to apply it.
            is_applied, is_shed = self._io.read_safe_action(supervisor)
            if is_applied or is_shed:
                return is_applied
        return False
