"""The state machine: one cycle's faults and operator request determine the next state.

It has no branch on array values, so each plant of a batch follows its own transitions. A `*_code` is a
[batch] array of cause codes, with 0 for none.
"""

from typing import NamedTuple

import numpy as np

from ..control.array_backend import Flags
from .guard_settings import count_cycles, count_watchdog_cycles
from .manifest import Manifest
from .status_codes import Cause, FaultSet, Integers, LoopState, OperatorRequest, Reaction

# Each held cycle adds this to `Mode.hold_load` and every cycle subtracts 1, so 1 in 10 is sustainable.
HOLD_WEIGHT = 10
MAX_AGE = 2**30  # Ages saturate, so that they fit a 32-bit integer.


class CycleLimits(NamedTuple):
    """`GuardSettings` and the PLC's watchdog, in cycles."""

    hold: int  # The longest sequence of held cycles.
    outage: int  # Replaces `hold` while writes are not acknowledged.
    hold_load: int  # The limit on `Mode.hold_load`.
    outage_weight: int  # Replaces HOLD_WEIGHT likewise. At least 2, so that outages accumulate.
    arming: int  # Timeout for the PLC's grant.
    safe_write: int  # Timeout for the safe action's readback.
    recovery: int
    lockout_window: int


def compute_cycle_limits(manifest: Manifest, watchdog_s: float | None) -> CycleLimits:
    settings, period_s = manifest.guard_settings, manifest.period
    hold, watchdog = count_cycles(settings.ride_time, period_s), count_watchdog_cycles(watchdog_s, period_s)
    # While writes fail, a trip has no effect: the PLC holds the last command until its watchdog sheds.
    outage = watchdog if watchdog_s else hold
    return CycleLimits(
        hold=hold,
        outage=outage,
        hold_load=HOLD_WEIGHT * 3 * hold,
        outage_weight=max(2, HOLD_WEIGHT * hold // max(hold, outage)),
        arming=2 * max(watchdog, 2),
        safe_write=watchdog,
        recovery=count_cycles(settings.recovery_time, period_s),
        lockout_window=min(count_cycles(settings.lockout_window, period_s), MAX_AGE),
    )


class Mode(NamedTuple):
    """The state machine's memory. Arrays are [batch] unless marked."""

    state: Integers
    cause: Integers  # Code of the fault or request that led to `state`, or 0.
    age: Integers  # Cycles since `state` was entered.
    is_claiming: Flags  # The loop requests or holds the PLC's grant.
    is_requesting: Flags  # The request flag as last written.
    fallback_cause: Integers  # Nonzero while the fallback is selected, also during a hold.
    is_locked_out: Flags  # The policy may not return without an operator.
    recovery_cycles: Integers  # Consecutive fault-free, settled cycles without a lockout.
    hold_streak: Integers  # Consecutive bad cycles in control.
    hold_load: Integers  # Leaky count of held cycles; see HOLD_WEIGHT.
    fallback_ages: Integers  # [batch, 2]: cycles since the last two fallbacks, oldest first.

    @classmethod
    def create_initial(cls, plant_count: int, state: LoopState, cause: Cause) -> "Mode":
        zero, engaged = np.zeros(plant_count, np.int64), np.full(plant_count, state == LoopState.ACTIVE)
        ages = np.full((plant_count, 2), MAX_AGE)
        return cls(
            zero + state, zero + cause, zero, engaged, engaged, zero, zero != 0, zero, zero, zero, ages
        )

    @property
    def in_control(self) -> Flags:
        return (self.state >= LoopState.ACTIVE.value) & (self.state <= LoopState.FALLBACK.value)


class Conditions(NamedTuple):
    """The state machine's inputs other than the faults. Arrays are [batch]."""

    has_handshake: bool
    operator_request: Integers
    is_granted: Flags  # The PLC replied with its grant set, or there is no handshake.
    is_denied: Flags  # The PLC replied with its grant cleared. Without a reply, both are false.
    is_settled: Flags  # See `ProcessMonitor.is_settled`.
    is_safe: Flags  # The safe action reads back.
    is_reachable: Flags  # The last write was acknowledged.


def advance_mode(
    manifest: Manifest,
    limits: CycleLimits,
    mode: Mode,
    elapsed_cycles: int,
    faults: FaultSet,
    conditions: Conditions,
) -> tuple[Mode, Flags]:
    """Return the next mode and a mask of the plants that write. `mode` was computed `elapsed_cycles` ago."""
    trip_code, release_code, fallback_code, hold_trip_code, hold_fallback_code, inhibit_code, _ = faults.codes
    state, in_control = mode.state, mode.in_control
    age, fallback_ages = (
        np.minimum(ages + elapsed_cycles, MAX_AGE) for ages in (mode.age, mode.fallback_ages)
    )
    hold_load = np.maximum(mode.hold_load - elapsed_cycles, 0)
    is_arming, is_tripped = state == LoopState.ARMING, state == LoopState.TRIPPED
    is_fault_free = ~faults.codes[: Reaction.INHIBIT].any(axis=0)
    may_engage = is_fault_free & (inhibit_code == 0)

    # Transitions among ACTIVE, HOLD and FALLBACK.
    hold_code = _select_code(
        hold_trip_code, np.where((mode.fallback_cause != 0) | (fallback_code != 0), 0, hold_fallback_code)
    )
    needs_hold = in_control & (hold_code != 0)
    max_streak = np.where(conditions.is_reachable, limits.hold, limits.outage)
    weight = np.where(conditions.is_reachable, HOLD_WEIGHT, limits.outage_weight)
    # An outage that begins within the `hold_load` limit is held until the watchdog's timeout.
    over_budget = (hold_load > limits.hold_load) & (conditions.is_reachable | (mode.hold_streak == 0))
    is_exhausted = (mode.hold_streak >= max_streak) | over_budget
    fallback_code = np.where(
        in_control & (mode.fallback_cause == 0), _select_code(fallback_code, hold_code * is_exhausted), 0
    )
    is_repeated = fallback_ages[:, 0] < limits.lockout_window
    needs_operator = is_repeated | (manifest.resume == "operator")
    is_engage_accepted = (conditions.operator_request == OperatorRequest.ENGAGE) & may_engage
    is_locked_out = (mode.is_locked_out & ~is_engage_accepted) | ((fallback_code != 0) & needs_operator)
    is_locked_out |= faults.codes[Reaction.FALLBACK] == Cause.POLICY_FAILED
    recovery_cycles = np.minimum(mode.recovery_cycles + 1, limits.recovery) * (
        is_fault_free & conditions.is_settled & ~is_locked_out
    )
    fallback_cause = np.where(
        recovery_cycles >= limits.recovery, 0, _select_code(mode.fallback_cause, fallback_code)
    )
    is_holding = needs_hold & ~is_exhausted
    control_state = np.where(
        is_holding, LoopState.HOLD, np.where(fallback_cause != 0, LoopState.FALLBACK, LoopState.ACTIVE)
    )

    # Transitions into and out of control.
    trip_code = _select_code(trip_code, hold_trip_code * is_exhausted)
    trip_code = _select_code(trip_code, fallback_code * (not manifest.fallback_recovers)) * in_control
    release_code = _select_code(
        release_code, Cause.DISENGAGED * (conditions.operator_request == OperatorRequest.DISENGAGE)
    )
    abort_code = np.where(
        may_engage, Cause.NOT_GRANTED * (age >= limits.arming), faults.get_highest_severity_code()
    )
    release_code = np.where(is_arming, _select_code(release_code, abort_code), release_code * in_control)
    is_engaging = (state == LoopState.SHADOW) & is_engage_accepted
    is_trip_cleared = (faults.codes[Reaction.TRIP] == 0) & (hold_trip_code == 0)
    # Without a watchdog, the safe action is written until it reads back or an operator resets.
    timed_out = age >= limits.safe_write
    is_reset = (
        is_tripped
        & (~mode.is_claiming | (timed_out & (not conditions.has_handshake)))
        & (conditions.operator_request == OperatorRequest.RESET)
        & is_trip_cleared
    )
    transitions = [  # (condition, next state, cause), in descending priority.
        (trip_code != 0, LoopState.TRIPPED, trip_code),
        (release_code != 0, LoopState.SHADOW, release_code),
        (in_control, control_state, np.where(is_holding, hold_code, fallback_cause)),
        (is_arming & mode.is_requesting & conditions.is_granted, LoopState.ACTIVE, 0),
        (is_engaging, LoopState.ARMING, 0),
        (is_reset, LoopState.SHADOW, 0),
    ]
    next_state, cause = state, mode.cause
    for applies, target, transition_cause in reversed(transitions):
        next_state, cause = np.where(applies, target, next_state), np.where(applies, transition_cause, cause)

    # A trip without the grant stops writing, because the PLC may have restarted or been replaced.
    is_write_blocked = (next_state == LoopState.TRIPPED) & conditions.is_denied
    is_safe_write_done = is_tripped & (conditions.is_safe | (timed_out & conditions.has_handshake))
    is_claiming = (
        (mode.is_claiming | is_engaging)
        & (next_state != LoopState.SHADOW)
        & ~is_write_blocked
        & ~is_safe_write_done
    )
    # Arming first lowers the request, and raises it once a stale grant of a dead process has cleared.
    is_requesting = is_claiming & (
        mode.is_requesting | (is_arming & conditions.is_denied) | (not conditions.has_handshake)
    )
    next_mode = Mode(
        state=next_state,
        cause=cause,
        age=np.where(next_state != state, 0, age),
        is_claiming=is_claiming,
        is_requesting=is_requesting,
        fallback_cause=fallback_cause * in_control,
        is_locked_out=is_locked_out,
        recovery_cycles=recovery_cycles,
        hold_streak=(mode.hold_streak + 1) * needs_hold,
        hold_load=(hold_load + weight * needs_hold) * in_control,
        fallback_ages=np.where((fallback_code != 0)[:, None], fallback_ages[:, ::-1] * [1, 0], fallback_ages),
    )
    return next_mode, (mode.is_claiming | is_claiming) & ~is_write_blocked & ~is_reset


def _select_code(preferred: Integers, otherwise: Integers) -> Integers:
    return np.where(preferred != 0, preferred, otherwise)
