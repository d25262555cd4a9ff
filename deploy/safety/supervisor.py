"""The guard's decision for one cycle: (memory, sample) -> (decision, next memory).

It is a pure function over [batch, n] arrays, with no clock or socket. Acceptance runs it on a batch of
simulated plants, and the scan loop on a batch of one.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..control.array_backend import NUMPY_SINGLE_PLANT, Flags, Floats, has_all_flags, has_any_flag
from ..control.controller import Controller, ControllerStep
from ..control.limiter import Limiter
from .dwell_monitor import DwellMemory, DwellMonitor
from .link_monitor import LinkMemory, LinkMonitor, LinkStatus, WiringSpec
from .manifest import Manifest
from .process_monitor import ProcessMemory, ProcessMonitor
from .safe_action import SafeAction
from .state_machine import MAX_AGE, Conditions, Mode, advance_mode, compute_cycle_limits
from .status_codes import Cause, FaultSet, Integers, LoopState, Reaction, describe_code, list_fault_codes

__all__ = ["Decision", "LoopState", "PolicyTimeoutError", "Sample", "Supervisor", "SupervisorMemory"]

# Arrays, because NumPy would convert a Python number again in every comparison.
_SHADOW, _ACTIVE, _NONE = np.array(LoopState.SHADOW), np.array(LoopState.ACTIVE), np.array(0)


class PolicyTimeoutError(Exception):
    """The policy's step missed its deadline."""


class Sample(NamedTuple):
    """float32 [batch, n] in engineering units; a reading of bad quality is NaN."""

    measured: Floats
    setpoint: Floats
    readback: Floats  # Used as the applied command if `link` is None.
    authority: Floats
    operator_request: Integers  # [batch]
    link: LinkStatus | None = None


class SupervisorMemory(NamedTuple):
    cycle: int
    mode: Mode
    mode_age: int  # Cycles since `mode` was computed: the fast path skips the state machine.
    process: ProcessMemory
    link: LinkMemory | None
    policy: Floats
    fallback: Floats
    dwell: DwellMemory | None


class Decision(NamedTuple):
    state: Integers
    cause: Integers  # Code of the fault or request that led to `state`, or 0.
    alarm: Integers  # Code of this cycle's most severe fault, or 0.
    write: Flags  # Whether to write `command` in this cycle.
    request: Flags  # The handshake's request flag, written with `command`.
    applied: Floats  # The command in effect at the start of the cycle.
    requested: Floats  # The selected controller's command before limits; in shadow, the policy's.
    command: Floats  # Finite, and within the limits.
    fault_bits: Integers  # `FaultSet.fault_bits`.

    def list_fault_codes(self, plant_index: int = 0) -> list[int]:
        """The codes of all faults in this cycle, for `Supervisor.describe_code`."""
        return list_fault_codes(self.fault_bits[plant_index])


class Supervisor:
    def __init__(self, manifest: Manifest, policy: ControllerStep, wiring: WiringSpec | None = None) -> None:
        self.manifest = manifest
        self.limiter = Limiter(manifest, NUMPY_SINGLE_PLANT)
        self._policy = policy
        self._fallback = Controller(manifest, manifest.fallback, backend=NUMPY_SINGLE_PLANT)
        self._process_monitor = ProcessMonitor(manifest)
        self._link_monitor = LinkMonitor(manifest, wiring) if wiring else None
        self._dwell_monitor = DwellMonitor(manifest) if manifest.switched else None
        self._has_handshake = bool(wiring and wiring.handshake)
        self.safe_action = SafeAction(manifest, self._has_handshake)
        self.names = {
            "signals": list(manifest.signals),
            "setpoints": list(manifest.setpoints),
            "actuators": list(manifest.actuators),
            "permissives": list(wiring.permissives if wiring else ()),
            "tags": list(wiring.tags if wiring else ()),
        }
        self._column_count = max(map(len, self.names.values()))
        self.cycle_limits = compute_cycle_limits(manifest, wiring.watchdog_s if wiring else None)

    def create_memory(self, plant_count: int, state: LoopState = LoopState.SHADOW) -> SupervisorMemory:
        return SupervisorMemory(
            0,
            Mode.create_initial(
                plant_count, state, Cause.LATCHED if state == LoopState.TRIPPED else Cause.NONE
            ),
            0,
            self._process_monitor.create_memory(plant_count),
            self._link_monitor.create_memory(plant_count) if self._link_monitor else None,
            np.zeros((plant_count, self._policy.memory_size), np.float32),
            np.zeros((plant_count, self._fallback.memory_size), np.float32),
            self._dwell_monitor.create_memory(plant_count) if self._dwell_monitor else None,
        )

    @np.errstate(all="ignore")
    def build_warm_start(self, history: Iterable[ProcessMemory]) -> SupervisorMemory:
        """Initial memory for one plant, after both controllers have run in standby over `history`."""
        initial = self.create_memory(1)
        memories, full_authority = [initial.policy, initial.fallback], np.ones((1, 1), np.float32)
        for process in history:
            inputs = (process.sensors.last_good, process.setpoint, process.applied, full_authority)
            for index, step in enumerate((self._policy, self._fallback)):
                _, next_memory, failed = _run_controller(step, inputs, memories[index])
                memories[index] = np.where(failed[:, None], memories[index], next_memory)
                Controller.restart_handover(memories[index])
        return initial._replace(policy=memories[0], fallback=memories[1])

    def convert_process_memory(self, memory: ProcessMemory) -> ProcessMemory:
        """Convert the previous policy's `memory` on a hot swap. Response evidence is model-specific."""
        initial = self._process_monitor.create_memory(len(memory.values)).sensors
        noise = initial.noise and (memory.sensors.noise or initial.noise)
        return memory._replace(sensors=memory.sensors._replace(noise=noise, response=initial.response))

    def is_safe_action_applied(self, readback: Floats, applied: Floats) -> Flags:
        tolerance = self._link_monitor.tolerance if self._link_monitor else 0
        matches: Flags = np.all(
            abs(readback - self.safe_action.compute_trip_command(applied)) <= tolerance, axis=1
        )
        return matches

    def describe_code(self, code: int) -> str:
        return describe_code(code, self.names)

    @np.errstate(all="ignore")
    def decide_cycle(self, memory: SupervisorMemory, sample: Sample) -> tuple[Decision, SupervisorMemory]:
        mode, link, applied = memory.mode, memory.link, sample.readback
        faults = FaultSet(len(applied), self._column_count)
        active = mode.state == _ACTIVE
        all_active = has_all_flags(active)
        in_control = driven = active if all_active else mode.in_control
        if self._link_monitor and link and sample.link:
            link = self._link_monitor.check_link(link, sample.link, sample.readback, in_control, faults)
            applied = link.applied
            driven = in_control & sample.link.is_granted & (sample.link.skipped_slots == _NONE)
        process = self._process_monitor.check_process(
            memory.process, sample.measured, sample.setpoint, applied, active, in_control, driven, faults
        )
        inputs = (process.sensors.last_good, process.setpoint, applied, sample.authority)
        has_usable_inputs = faults.codes[Reaction.HOLD_THEN_TRIP] == _NONE
        fallback_memory = memory.fallback.copy()
        Controller.restart_handover(fallback_memory)
        if not all_active:
            fallback_memory = np.where(mode.fallback_cause[:, None] != 0, memory.fallback, fallback_memory)
        fallback_command, next_fallback, fallback_failed = _run_controller(
            self._fallback, inputs, fallback_memory
        )
        if has_any_flag(fallback_failed):
            faults.add_fault(Reaction.TRIP, Cause.FALLBACK_FAILED, fallback_failed & has_usable_inputs)
        try:
            policy_command, next_policy, policy_failed = _run_controller(self._policy, inputs, memory.policy)
        except PolicyTimeoutError:
            policy_command, next_policy, policy_failed = applied, memory.policy, ~has_usable_inputs
            faults.add_fault(Reaction.HOLD_THEN_FALLBACK, Cause.POLICY_LATE, has_usable_inputs)
        if has_any_flag(policy_failed):
            # POLICY_FAILED overrides other fallback causes, because it locks the policy out.
            faults.codes[Reaction.FALLBACK, policy_failed & has_usable_inputs] = 0
            faults.add_fault(Reaction.FALLBACK, Cause.POLICY_FAILED, policy_failed & has_usable_inputs)

        # Fast path: with no fault and no operator request, ACTIVE and SHADOW have no transition.
        if (
            faults.is_empty
            and has_all_flags(sample.operator_request == _NONE)
            and (all_active or has_all_flags(mode.state == _SHADOW))
        ):
            command, dwell = self._enforce_dwell_times(
                memory, sample, applied, self.limiter(policy_command, applied), False
            )
            alarm = faults.codes[Reaction.ALARM]
            decision = Decision(
                mode.state,
                mode.cause,
                alarm,
                active,
                active,
                applied,
                policy_command,
                command,
                faults.fault_bits,
            )
            mode_age = min(memory.mode_age + 1, MAX_AGE)
            return decision, SupervisorMemory(
                memory.cycle + 1, mode, mode_age, process, link, next_policy, next_fallback, dwell
            )

        conditions = self._build_conditions(sample, process, applied)
        next_mode, write = advance_mode(
            self.manifest, self.cycle_limits, mode, memory.mode_age + 1, faults, conditions
        )
        requested, command, is_safe_action = self._select_command(
            next_mode.state, write, mode.in_control, applied, policy_command, fallback_command
        )
        command, dwell = self._enforce_dwell_times(memory, sample, applied, command, is_safe_action)
        is_memory_frozen = ~has_usable_inputs | (next_mode.state == LoopState.HOLD)
        next_policy = _select_next_memory(
            memory.policy,
            next_policy,
            is_memory_frozen | (faults.codes[Reaction.HOLD_THEN_FALLBACK] != 0),
            policy_failed & has_usable_inputs,
        )
        uses_fallback = next_mode.fallback_cause != 0
        next_policy[uses_fallback & (mode.fallback_cause == 0)] = 0
        # The policy resumes from `applied` with warm filters: a cold observer would bump a moving plant.
        Controller.restart_handover(next_policy, uses_fallback | (next_mode.state == LoopState.ARMING))
        next_fallback = _select_next_memory(
            fallback_memory, next_fallback, is_memory_frozen, fallback_failed & has_usable_inputs
        )
        alarm = faults.get_highest_severity_code()
        decision = Decision(
            next_mode.state,
            next_mode.cause,
            alarm,
            write,
            next_mode.is_requesting,
            applied,
            requested,
            command,
            faults.fault_bits,
        )
        return decision, SupervisorMemory(
            memory.cycle + 1, next_mode, 0, process, link, next_policy, next_fallback, dwell
        )

    def _build_conditions(self, sample: Sample, process: ProcessMemory, applied: Floats) -> Conditions:
        has_reply = is_granted = is_reachable = np.ones(len(applied), bool)
        if sample.link:
            has_reply, is_granted = sample.link.has_reply, sample.link.is_granted
            is_reachable = np.asarray(np.isfinite(sample.link.written).all(axis=1))
        is_safe = has_reply & self.is_safe_action_applied(sample.readback, applied)
        is_settled = self._process_monitor.is_settled(process)
        return Conditions(
            self._has_handshake,
            sample.operator_request,
            has_reply & is_granted,
            has_reply & ~is_granted,
            is_settled,
            is_safe,
            is_reachable,
        )

    def _select_command(
        self,
        state: Integers,
        write: Flags,
        was_in_control: Flags,
        applied: Floats,
        policy_command: Floats,
        fallback_command: Floats,
    ) -> tuple[Floats, Floats, Flags]:
        """Return the requested command, the limited command, and a mask of the safe actions in the latter."""
        state, write, was_in_control = state[:, None], write[:, None], was_in_control[:, None]
        is_releasing = write & (state == LoopState.SHADOW)
        requested = np.where(state == LoopState.FALLBACK, fallback_command, policy_command)
        keeps_applied = (
            is_releasing | (state == LoopState.ARMING) | (state == LoopState.HOLD) | ~np.isfinite(requested)
        )
        command = self.limiter(np.where(keeps_applied, applied, requested), applied)
        command = np.where(state == LoopState.HOLD, self.safe_action.compute_hold_command(command), command)
        uses_safe_values = (state == LoopState.TRIPPED) | (
            is_releasing & was_in_control & (not self._has_handshake)
        )
        stops_velocity = (state == LoopState.HOLD) & self.safe_action.is_velocity
        return (
            requested,
            np.where(uses_safe_values, self.safe_action.compute_trip_command(applied), command),
            uses_safe_values | stops_velocity,
        )

    def _enforce_dwell_times(
        self,
        memory: SupervisorMemory,
        sample: Sample,
        applied: Floats,
        command: Floats,
        is_safe_action: Flags | bool,
    ) -> tuple[Floats, DwellMemory | None]:
        """Return `command` limited by the minimum on and off times, and the dwell monitor's next memory."""
        if not self._dwell_monitor or not memory.dwell:
            return command, None
        was_in_control = memory.mode.in_control
        is_level_known = sample.readback == applied
        if sample.link:
            is_level_known = (is_level_known & sample.link.has_reply[:, None]) | (
                np.isfinite(sample.link.written) & was_in_control[:, None]
            )
        return self._dwell_monitor.limit_command(
            memory.dwell, command, applied, is_level_known.all(axis=1), was_in_control, is_safe_action
        )


def _run_controller(
    step: ControllerStep, inputs: tuple[Floats, Floats, Floats, Floats], memory: Floats
) -> tuple[Floats, Floats, Flags]:
    """Return the command, the next memory, and a [batch] mask of failures."""
    try:
        command, _, next_memory = step(*inputs, memory)
        is_command_finite, is_memory_finite = np.isfinite(command), np.isfinite(next_memory)
    except PolicyTimeoutError:
        raise
    except Exception:  # The cycle must produce a command whatever a controller raises.
        return np.full_like(inputs[2], np.nan), memory, np.ones(len(memory), bool)
    if has_all_flags(is_command_finite) and has_all_flags(is_memory_finite):
        return command, next_memory, np.zeros(len(memory), bool)
    return command, next_memory, ~(is_command_finite.all(axis=1) & is_memory_finite.all(axis=1))


def _select_next_memory(previous: Floats, updated: Floats, is_memory_frozen: Flags, failed: Flags) -> Floats:
    """A controller's next memory: zeros where `failed`, else `previous` where frozen, else `updated`."""
    return np.where(failed[:, None], 0, np.where(is_memory_frozen[:, None], previous, updated))
