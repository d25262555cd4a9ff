"""Feeds a recording's inputs to the supervisor, and compares its decisions with the recorded ones."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...plant.errors import InputError
from ..control.array_backend import Array, Floats
from ..control.controller import ControllerStep
from ..execution_providers import CPU
from ..hot_swap import WARM_START_CYCLES, build_successor_memory, list_incompatibilities
from ..policy_file import PolicyFile
from ..recording.checkpoints import restore_memory
from ..recording.cycle_table import list_group_indexes
from ..recording.reader import Recording
from ..safety.early_cycle import prepare_early_memory
from ..safety.link_monitor import LinkStatus
from ..safety.manifest import Manifest
from ..safety.supervisor import Decision, PolicyTimeoutError, Sample, Supervisor, SupervisorMemory
from ..worker_threads import POLICY_LATE, POLICY_ON_TIME
from .excitation import ExcitationPlan
from .pulse_plan import PulseGenerator, PulsePlan

_DECISION_FIELD_BY_COLUMN = {
    "state": "state",
    "cause": "cause",
    "alarm": "alarm",
    "wrote": "write",
    "request": "request",
}
_DECISION_GROUPS = ("applied", "requested", "command")
_GROUPS = ("measured", "setpoint", "readback", "feedback", "permitted", "written", *_DECISION_GROUPS)


class ReplayedCycle(NamedTuple):
    row: list[float]
    is_decided: bool  # False from a gap in the rows until the next checkpoint.
    mismatches: dict[str, tuple[float, float]]  # (recorded, replayed) by column.
    candidate_command: Floats | None  # [actuators]; None without a candidate policy.
    # Cause codes that the current rules detect, or that maintain the current state.
    fault_codes: Sequence[int] = ()


class _RecordedOutcomePolicy:
    """Wraps a policy to reproduce the timeouts and errors in the recording's `policy_outcome` column."""

    def __init__(self, policy: ControllerStep) -> None:
        self._policy, self.memory_size = policy, policy.memory_size
        self.outcome: float = POLICY_ON_TIME

    def __call__(
        self, measured: Array, setpoint: Array, applied: Array, authority: Array, memory: Array
    ) -> tuple[Array, Array, Array]:
        if self.outcome != POLICY_ON_TIME:
            raise PolicyTimeoutError if self.outcome == POLICY_LATE else RuntimeError("as recorded")
        return self._policy(measured, setpoint, applied, authority, memory)


class RecordingReplay:
    """An iterable of replayed cycles.

    A `candidate` policy runs in open loop: each cycle it gets the recorded supervisor state and applied
    command, and keeps only its own controller memory.
    """

    def __init__(self, recording: Recording, candidate: PolicyFile | None = None) -> None:
        self._recording = recording
        self._column_indices = {name: index for index, name in enumerate(recording.columns)}
        self._group_indices = {name: list_group_indexes(recording.columns, name) for name in _GROUPS}
        self._candidate = None
        if candidate and "excitation" in recording.metadata:
            raise InputError(f"{recording.directory}: is a plant test, which has no setpoints for a policy")
        if candidate:
            manifest = recording.apply_recorded_limits(candidate.manifest)
            recorded = recording.load_policy(0).manifest
            comparable = candidate.manifest.model_copy(update={"limits": recorded.limits})
            if errors := candidate.list_integrity_errors() + list_incompatibilities(recorded, comparable):
                raise InputError(f"{candidate.origin}: cannot run on this recording: {'; '.join(errors)}")
            self._candidate = Supervisor(manifest, candidate, recording.wiring)

    def __iter__(self) -> Iterator[ReplayedCycle]:
        recording, indices = self._recording, self._column_indices
        checkpoints, policy_number = recording.read_checkpoints(), 0
        supervisor, policy = self._build_supervisor(policy_number)
        memory: SupervisorMemory | None = supervisor.create_memory(1, recording.first_state)
        recent = deque([supervisor.create_memory(1, recording.first_state)], WARM_START_CYCLES)
        candidate_memory = self._candidate.create_memory(1) if self._candidate else None
        written = np.full((1, len(self._group_indices["written"])), np.nan, np.float32)
        for row in recording.read_rows():
            cycle = int(row[indices["cycle"]])
            if memory and memory.cycle != cycle:
                memory = None
            if row[indices["policy"]] != policy_number:
                policy_number = int(row[indices["policy"]])
                supervisor, policy = self._build_supervisor(policy_number)
                has_full_history = memory and recent[0].cycle == max(cycle + 1 - WARM_START_CYCLES, 0)
                memory = build_successor_memory(recent, supervisor) if has_full_history else None
            values = np.array([row], np.float32)
            if memory:
                if "early" in indices and row[indices["early"]]:
                    memory = prepare_early_memory(memory)
                sample, command = self._build_sample(row, values, written), None
                if self._candidate and candidate_memory:
                    shared = memory._replace(
                        policy=candidate_memory.policy, fallback=candidate_memory.fallback
                    )
                    candidate_decision, candidate_memory = self._candidate.decide_cycle(shared, sample)
                    command = candidate_decision.command[0]
                policy.outcome = row[indices["policy_outcome"]]
                decision, memory = supervisor.decide_cycle(memory, sample)
                recent.append(memory)
                fault_codes = [code for code in (decision.cause.item(), *decision.list_fault_codes()) if code]
                yield ReplayedCycle(
                    row, True, self._find_mismatches(row, values, decision), command, fault_codes
                )
            else:
                yield ReplayedCycle(row, False, {}, None)
                if cycle in checkpoints:
                    memory = restore_memory(checkpoints[cycle], supervisor.create_memory(1))
                    recent = deque([memory], WARM_START_CYCLES)
                    candidate_memory = self._candidate.create_memory(1) if self._candidate else None
            written = values[:, self._group_indices["written"]]

    def _build_supervisor(self, policy_number: int) -> tuple[Supervisor, _RecordedOutcomePolicy]:
        recording = self._recording
        step: ControllerStep
        if excitation := recording.metadata.get("excitation"):
            plan = ExcitationPlan.model_validate(excitation)
            manifest = Manifest.model_validate(recording.metadata["manifest"])
            step = PulseGenerator(recording.apply_recorded_limits(manifest), plan.levels, plan.hold)
        else:
            # Devices round differently, so bit-exact replay needs the device that made the recording.
            file = recording.load_policy(policy_number, str(recording.metadata.get("device", CPU)))
            manifest, step = file.manifest, file
            if pulses := recording.metadata.get("nudges"):
                levels = PulsePlan.model_validate(pulses).levels
                step = PulseGenerator(recording.apply_recorded_limits(manifest), levels)
        policy = _RecordedOutcomePolicy(step)
        return Supervisor(recording.apply_recorded_limits(manifest), policy, recording.wiring), policy

    def _build_sample(self, row: list[float], values: Floats, written: Floats) -> Sample:
        measured, setpoint, readback, feedback, permitted = (
            values[:, self._group_indices[name]] for name in _GROUPS[:5]
        )
        replied, granted, counter, refused, skipped, order = np.array(
            [
                [row[self._column_indices[name]]]
                for name in ("replied", "granted", "counter", "refused", "skipped", "order")
            ],
            np.int64,
        )
        link = LinkStatus(
            replied == 1, counter, granted == 1, feedback, permitted == 1, written, refused, skipped
        )
        return Sample(
            measured, setpoint, readback, values[:, [self._column_indices["authority"]]], order, link
        )

    def _find_mismatches(
        self, row: list[float], values: Floats, decision: Decision
    ) -> dict[str, tuple[float, float]]:
        pairs = {
            column: (row[self._column_indices[column]], getattr(decision, key).item())
            for column, key in _DECISION_FIELD_BY_COLUMN.items()
        }
        recorded_row = values.tolist()[0]
        for name in _DECISION_GROUPS:
            replayed_values = getattr(decision, name).astype(np.float32).tolist()[0]
            for index, value in zip(self._group_indices[name], replayed_values, strict=True):
                pairs[self._recording.columns[index]] = recorded_row[index], value
        # NaN is the only value that differs from itself.
        return {
            column: (recorded, replayed)
            for column, (recorded, replayed) in pairs.items()
            if recorded != replayed and (recorded == recorded or replayed == replayed)
        }
