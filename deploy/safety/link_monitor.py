"""Monitors the link to the equipment: replies, handshake, permissives, overruns, readback and feedback."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..control.array_backend import NUMPY, Flags, Floats, has_all_flags, has_any_flag, make_row, select_where
from ..control.limiter import Limiter
from .manifest import Manifest
from .status_codes import Cause, FaultSet, Integers, Reaction

COUNTER_MODULUS = 65536
READBACK_TOLERANCE = 0.002  # Fraction of the range, added to the tag's resolution.
# Each fault adds 1 to a score that decays by this factor per cycle, so intermittent faults accumulate.
SCORE_DECAY = 0.9
FAULT_TRIP_SCORE = 1.5  # Two faults within seven cycles.
OVERRUN_TRIP_SCORE = 2.3  # Three overruns within about six cycles.
_ZERO = np.array(0)  # NumPy would convert a Python number again in every comparison.


@dataclass(frozen=True)
class WiringSpec:
    """One installation's settings. Numeric tuples have one entry per actuator. Recordings store it."""

    handshake: bool
    resolution: tuple[float, ...]  # One step of the command's tag; 0 for a float.
    feedback_tolerance: tuple[float | None, ...]
    feedback_within: tuple[float, ...]  # Seconds.
    permissives: dict[str, bool]  # Whether losing each one trips.
    tags: tuple[str, ...]  # Tag names, indexed by `LinkStatus.refused_index`.
    watchdog_s: float | None = None  # The handshake's timeout.


class LinkStatus(NamedTuple):
    """The outcome of this cycle's read and the previous cycle's write. Arrays are [batch] unless marked."""

    has_reply: Flags  # If false, all values of this read are invalid.
    counter: Integers
    is_granted: Flags
    feedback: Floats  # [batch, actuators]
    permitted: Flags  # [batch, permissives]
    written: Floats  # [batch, actuators]: the last cycle's command as encoded; NaN unless acknowledged.
    refused_index: Integers  # The tag that the equipment refused, or -1.
    skipped_slots: Integers  # Slots missed since the last cycle.


class LinkMemory(NamedTuple):
    applied: Floats
    counter: Integers
    had_reply: Flags  # The last cycle had a reply.
    is_counter_stopped: Flags
    refusal_score: Floats
    mismatch_score: Floats
    overrun_score: Floats
    feedback_mismatch_cycles: Floats  # [batch, actuators]: periods for which the feedback has disagreed.


class LinkMonitor:
    def __init__(self, manifest: Manifest, wiring: WiringSpec) -> None:
        self._wiring = wiring
        limiter = Limiter(manifest)
        self._round_to_level = limiter.round_to_valid if manifest.switched else None
        self.tolerance = NUMPY.make_constant(wiring.resolution) + READBACK_TOLERANCE * (
            limiter.high - limiter.low
        )
        if manifest.switched:  # A coil's resolution is its whole range.
            self.tolerance = NUMPY.make_constant(
                [actuator.level_tolerance for actuator in manifest.actuators.values()]
            )
        self.tolerance = make_row(self.tolerance)
        self._low, self._high = limiter.low - self.tolerance, limiter.high + self.tolerance
        self._score_decay = NUMPY.make_constant(SCORE_DECAY)
        self._has_feedback = np.array([tolerance is not None for tolerance in wiring.feedback_tolerance])
        self._feedback_tolerance = NUMPY.make_constant(
            [tolerance or 0 for tolerance in wiring.feedback_tolerance]
        )
        self._feedback_timeout_cycles = NUMPY.make_constant(
            np.array(wiring.feedback_within) / manifest.period
        )
        self._permissive_trips = np.array(list(wiring.permissives.values()), bool)

    def create_memory(self, plant_count: int) -> LinkMemory:
        commands = np.zeros((plant_count, self._low.size), np.float32)
        score = np.zeros(plant_count, np.float32)
        applied, all_false = commands + (self._low + self._high) / 2, np.zeros(plant_count, bool)
        return LinkMemory(
            applied, np.full(plant_count, -1), all_false, all_false, score, score, score, commands
        )

    def check_link(
        self, memory: LinkMemory, link: LinkStatus, readback: Floats, in_control: Flags, faults: FaultSet
    ) -> LinkMemory:
        """`in_control` marks the plants under this loop's control. The result holds the applied command."""
        has_reply = link.has_reply
        refusal_score = memory.refusal_score * self._score_decay
        if has_any_flag(is_refused := link.refused_index >= _ZERO):
            refused_mask = link.refused_index[:, None] == np.arange(len(self._wiring.tags))
            refusal_score = refusal_score + is_refused
            faults.add_fault(Reaction.HOLD_THEN_TRIP, Cause.REFUSED, refused_mask)
            faults.add_fault(
                Reaction.TRIP, Cause.REFUSED, refused_mask & (refusal_score > FAULT_TRIP_SCORE)[:, None]
            )
        no_reply = ~has_reply
        faults.add_fault(Reaction.HOLD_THEN_TRIP, Cause.NO_REPLY, no_reply)
        is_counter_stopped = memory.is_counter_stopped
        if self._wiring.handshake:
            is_counter_stopped = self._check_handshake(memory, link, in_control, faults)
        if self._wiring.permissives and not has_all_flags(link.permitted):
            is_lost = has_reply[:, None] & ~link.permitted
            faults.add_fault(Reaction.TRIP, Cause.PERMISSIVE_LOST, is_lost & self._permissive_trips)
            faults.add_fault(Reaction.RELEASE_CONTROL, Cause.PERMISSIVE_LOST, is_lost)
        overrun_score = memory.overrun_score * self._score_decay
        if faults.add_fault(Reaction.ALARM, Cause.OVERRUN, overran := link.skipped_slots > _ZERO):
            overrun_score = overrun_score + overran
            faults.add_fault(Reaction.TRIP, Cause.OVERRUN, overrun_score > OVERRUN_TRIP_SCORE)

        # Without the grant the PLC sets its own outputs, so the readback is not compared with the command.
        owns_outputs = (in_control & (link.is_granted | no_reply))[:, None]
        applied, readback_mismatch = self._resolve_applied(
            memory.applied, link, readback, owns_outputs, faults
        )
        mismatch_score = memory.mismatch_score * self._score_decay
        if readback_mismatch is not None and faults.add_fault(
            Reaction.HOLD_THEN_TRIP, Cause.READBACK_DISAGREES, readback_mismatch
        ):
            mismatch_score = mismatch_score + readback_mismatch.any(axis=1)
            faults.add_fault(
                Reaction.TRIP,
                Cause.READBACK_DISAGREES,
                readback_mismatch & (mismatch_score > FAULT_TRIP_SCORE)[:, None],
            )
        mismatch_cycles = memory.feedback_mismatch_cycles
        if has_any_flag(self._has_feedback):
            is_mismatched = (
                owns_outputs
                & self._has_feedback
                & ~(abs(link.feedback - applied) <= self._feedback_tolerance)
            )
            mismatch_cycles = np.where(
                has_reply[:, None], (mismatch_cycles + 1) * is_mismatched, mismatch_cycles
            )
            faults.add_fault(
                Reaction.TRIP,
                Cause.FEEDBACK_DISAGREES,
                is_mismatched & (mismatch_cycles >= self._feedback_timeout_cycles),
            )
        counter = select_where(has_reply, link.counter, memory.counter)
        return LinkMemory(
            applied,
            counter,
            has_reply,
            is_counter_stopped,
            refusal_score,
            mismatch_score,
            overrun_score,
            mismatch_cycles,
        )

    def _resolve_applied(
        self,
        previous_applied: Floats,
        link: LinkStatus,
        readback: Floats,
        owns_outputs: Flags,
        faults: FaultSet,
    ) -> tuple[Floats, Flags | None]:
        """Return the applied command, and a mask of mismatched readbacks or None if all match `written`."""
        is_readable = (readback >= self._low) & (readback <= self._high)
        if self._round_to_level:
            is_readable &= abs(readback - self._round_to_level(readback)) <= self.tolerance
        matches_written = is_readable & (abs(readback - link.written) <= self.tolerance)
        if has_all_flags(matches_written) and has_all_flags(owns_outputs):
            return link.written, None
        has_reply, is_acknowledged = link.has_reply[:, None], owns_outputs & np.isfinite(link.written)
        faults.add_fault(
            Reaction.HOLD_THEN_TRIP, Cause.WRITE_LOST, np.any(owns_outputs & ~is_acknowledged, axis=1)
        )
        is_readable &= has_reply
        faults.add_fault(Reaction.HOLD_THEN_TRIP, Cause.BAD_READBACK, ~is_readable)
        applied = np.where(is_acknowledged, link.written, np.where(is_readable, readback, previous_applied))
        # A slow PLC may lag by one command, so any readback between the last two commands is valid.
        readback_excess = np.maximum(
            np.minimum(applied, previous_applied) - readback, readback - np.maximum(applied, previous_applied)
        )
        return applied, is_acknowledged & has_reply & (readback_excess > self.tolerance)

    def _check_handshake(
        self, memory: LinkMemory, link: LinkStatus, in_control: Flags, faults: FaultSet
    ) -> Flags:
        """Return a mask of the plants whose PLC counter has not advanced."""
        is_counter_stopped: Flags = link.has_reply & (link.counter == memory.counter)
        if faults.add_fault(Reaction.HOLD_THEN_TRIP, Cause.COUNTER_STOPPED, is_counter_stopped):
            faults.add_fault(
                Reaction.TRIP, Cause.COUNTER_STOPPED, is_counter_stopped & memory.is_counter_stopped
            )
        is_lost = in_control & link.has_reply & ~link.is_granted
        if faults.add_fault(Reaction.RELEASE_CONTROL, Cause.TAKEOVER, is_lost):
            # After an interruption, the cause may be a restart or the watchdog, not an operator's takeover.
            has_counter_reversed = (link.counter - memory.counter) % COUNTER_MODULUS >= COUNTER_MODULUS // 2
            is_write_lost = np.isnan(link.written).any(axis=1) & (link.refused_index < 0)
            is_interrupted = (
                ~memory.had_reply | is_write_lost | has_counter_reversed | (link.skipped_slots > 0)
            )
            faults.add_fault(Reaction.TRIP, Cause.GRANT_LOST, is_lost & is_interrupted)
        return is_counter_stopped
