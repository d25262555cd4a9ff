"""Validates the setpoints. A rejected goal is held at its last accepted value."""

from typing import NamedTuple

import numpy as np

from ..control.array_backend import Flags, Floats, has_all_flags, make_row
from ..control.signals import SignalCalculator
from .guard_settings import count_cycles
from .manifest import Manifest
from .status_codes import Cause, FaultSet, Reaction

MIN_STALL_CYCLES = 3  # A PLC may update a profile less often than the loop reads it.
_MAX_COUNT = np.float32(2**24)


class SetpointMemory(NamedTuple):
    in_use: Floats  # [batch, channels]; NaN before the first accepted value.
    received: Floats  # [batch, channels]
    unchanged_cycles: Floats  # [batch, channels], of `received`. Counted only if a goal has a profile.
    rejected_cycles: Floats  # [batch, 1]: consecutive cycles with any goal rejected.


class SetpointMonitor:
    def __init__(self, manifest: Manifest) -> None:
        self._signals = SignalCalculator(manifest)
        low, high = np.reshape([manifest.get_setpoint_span(name) for name in manifest.setpoints], (-1, 2)).T
        self._low, self._high = make_row(low), make_row(high)
        self._goal_count = len(manifest.goals)
        goals = np.array([name.partition(".")[0] for name in manifest.setpoints])
        self._same_goal = goals[:, None] == goals
        self._is_position = np.arange(len(goals)) < self._goal_count
        self._has_profiles = len(goals) > self._goal_count
        self._max_error = make_row([manifest.following_error.get(name, np.inf) for name in manifest.goals])
        self._tolerance = make_row([manifest.goals[name].tolerance for name in goals])
        self._derivative_order = make_row(
            [name.count(".speed") + 2 * name.count(".acc") for name in manifest.setpoints]
        )
        self._goal_index = np.array([goals.tolist().index(goal) for goal in goals], int)
        self._period_s = manifest.period
        self._hold_cycles = count_cycles(manifest.guard_settings.ride_time, manifest.period)

    def create_memory(self, plant_count: int) -> SetpointMemory:
        zeros = np.zeros((plant_count, self._low.size), np.float32)
        return SetpointMemory(zeros + np.nan, zeros + np.nan, zeros, zeros[:, :1])

    def check_setpoints(
        self, memory: SetpointMemory, received: Floats, measured: Floats, faults: FaultSet
    ) -> SetpointMemory:
        received, unchanged_cycles = received.copy(), memory.unchanged_cycles
        accepted = valid = (received >= self._low) & (received <= self._high)
        if self._has_profiles:
            unchanged_cycles = np.minimum(unchanged_cycles + 1, _MAX_COUNT) * (received == memory.received)
            valid = valid & ~self._find_stalled(received, unchanged_cycles)
            far = self._find_far(np.where(valid, received, memory.in_use), measured) & valid
            faults.add_fault(Reaction.INHIBIT, Cause.FAR_SETPOINT, far)
            accepted = valid & ~far
        if has_all_flags(accepted):
            return SetpointMemory(received, received, unchanged_cycles, memory.rejected_cycles * 0)

        faults.add_fault(Reaction.INHIBIT, Cause.BAD_SETPOINT, ~valid)
        faults.add_fault(Reaction.HOLD_THEN_TRIP, Cause.BAD_SETPOINT, ~valid & np.isnan(memory.in_use))
        any_rejected = ~accepted.all(axis=1, keepdims=True)
        rejected_cycles = np.minimum(memory.rejected_cycles + 1, _MAX_COUNT) * any_rejected
        # A brief fault may be a partly written set of setpoints, so at first all goals are held together.
        held = (~accepted @ self._same_goal) | (any_rejected & (rejected_cycles <= self._hold_cycles))
        # A held profile's speed and acceleration are zeroed, or they would continue to feed forward.
        last = np.where(valid & np.isnan(memory.in_use), received, memory.in_use * self._is_position)
        in_use = np.where(held, last, received)
        if self._has_profiles:
            faults.add_fault(Reaction.FALLBACK, Cause.FAR_SETPOINT, self._find_far(in_use, measured))
        return SetpointMemory(in_use, received, unchanged_cycles, rejected_cycles)

    def _find_far(self, setpoint: Floats, measured: Floats) -> Flags:
        """[batch, channels]: positions beyond `following_error`. A step would saturate the controllers."""
        values = self._signals.compute_goal_values(self._signals.compute_signals(measured, setpoint))
        far: Flags = (abs(self._signals.compute_errors(values, setpoint)) > self._max_error)[
            :, self._goal_index
        ]
        return far & self._is_position

    def _find_stalled(self, setpoint: Floats, unchanged_cycles: Floats) -> Flags:
        """Speed and acceleration channels whose position is constant but should have moved by a tolerance."""
        cycles = np.minimum(unchanged_cycles, unchanged_cycles[:, self._goal_index])
        # distance = speed t, or acceleration t^2 / 2
        distance = abs(setpoint) * (cycles * self._period_s) ** self._derivative_order
        limit = self._tolerance * self._derivative_order
        stalled: Flags = (cycles >= MIN_STALL_CYCLES) & (distance > limit) & ~self._is_position
        return stalled
