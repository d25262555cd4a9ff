"""Enforces the minimum on and off times of actuators with levels, for the policy and the fallback."""

from typing import NamedTuple

import numpy as np

from ..control.array_backend import NUMPY, Flags, Floats
from ..control.dwell_time import DwellTimer
from ..control.limiter import Limiter
from ..control.signal_spec import SignalSpec


class DwellMemory(NamedTuple):
    timer: Floats
    previous_command: Floats


class DwellMonitor:
    """Tracks the applied level in every state, so that the PLC's own switching also restarts the timers."""

    def __init__(self, signal_spec: SignalSpec) -> None:
        self._timer, self._round_to_valid = DwellTimer(signal_spec), Limiter(signal_spec).round_to_valid
        self._actuator_count = len(signal_spec.actuators)

    def create_memory(self, plant_count: int) -> DwellMemory:
        previous_command = np.full((plant_count, self._actuator_count), np.nan, np.float32)
        return DwellMemory(np.zeros((plant_count, self._timer.memory_size), np.float32), previous_command)

    def limit_command(
        self,
        memory: DwellMemory,
        command: Floats,
        applied: Floats,
        is_level_known: Flags,
        was_in_control: Flags,
        is_safe_action: Flags | bool,
    ) -> tuple[Floats, DwellMemory]:
        """`is_level_known`, [batch]: `applied` is current. `is_safe_action` bypasses the minimum times."""
        level, was_in_control = self._round_to_valid(applied), was_in_control[:, None]
        # A switch that this loop did not command may have just occurred, so its age is 0 periods, not 1.
        switch_age = np.tile(was_in_control & (level == memory.previous_command), 2).astype(np.float32)
        window, timer_memory = self._timer.step(level, memory.timer, switch_age)
        # An unacknowledged write may still have been applied, so it is repeated, never reversed.
        is_pending = was_in_control & (abs(level - memory.previous_command) > 0)
        allowed = np.where(is_pending, memory.previous_command, NUMPY.clip(command, window.low, window.high))
        command = np.where(is_safe_action, command, allowed)
        return command, DwellMemory(timer_memory * is_level_known[:, None], command)
