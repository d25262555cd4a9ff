"""Replacing the policy of a running loop: the compatibility checks, and the transfer of memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .control.signal_spec import SignalSpec
from .safety.process_monitor import ENVELOPE_CYCLES
from .safety.status_codes import Cause, OperatorRequest, split_code
from .safety.supervisor import Sample, Supervisor, SupervisorMemory

WARM_START_CYCLES = 20
# These fields may differ between the policies: the gate, the drivers and the PLC do not depend on them.
_TRAINING_ONLY_FIELDS = {
    "sensors": {"quantized", "noise", "resolution"},
    "actuators": {"max_delay", "noise", "resolution"},
}


def list_incompatibilities(running: SignalSpec, candidate: SignalSpec) -> list[str]:
    """One message for each difference in period, columns, ranges or limits. Empty if compatible."""
    messages = [] if running.period == candidate.period else [f"its period is {candidate.period:g} s"]
    for section in ("sensors", "derived", "setpoints", "actuators", "limits"):
        running_entries, candidate_entries = (
            _dump_section(signal_spec, section) for signal_spec in (running, candidate)
        )
        if running_entries.keys() != candidate_entries.keys() or (
            section != "limits" and list(running_entries) != list(candidate_entries)
        ):
            section_names = [", ".join(entries) or "none" for entries in (candidate_entries, running_entries)]
            messages.append(f"its {section} are {section_names[0]}, not {section_names[1]}")
            continue
        messages += [
            f"its {section}.{name}.{key} is {candidate_entries[name][key]}, not {value}"
            for name, settings in running_entries.items()
            for key, value in settings.items()
            if candidate_entries[name][key] != value
        ]
    return messages


def _dump_section(signal_spec: SignalSpec, section: str) -> dict[str, dict[str, Any]]:
    entries = getattr(signal_spec, section).items()
    return {
        name: entry.model_dump(mode="json", exclude=_TRAINING_ONLY_FIELDS.get(section))
        for name, entry in entries
    }


def build_successor_memory(
    recent_memories: Sequence[SupervisorMemory], successor: Supervisor
) -> SupervisorMemory:
    """Keep the state and the monitors' memory. Both controllers warm-start from `recent_memories`."""
    warm_start = successor.build_warm_start(memory.process for memory in recent_memories)
    process = successor.convert_process_memory(recent_memories[-1].process)
    return recent_memories[-1]._replace(
        process=process, policy=warm_start.policy, fallback=warm_start.fallback
    )


def describe_swap_faults(successor: Supervisor, sample: Sample) -> str:
    """The policy-specific faults that `successor` reports for `sample`, or "". This also warms its caches."""
    trial_sample = sample._replace(operator_request=np.array([OperatorRequest.NONE]), link=None)
    memory = successor.create_memory(1)
    for _ in range(ENVELOPE_CYCLES):
        decision, memory = successor.decide_cycle(memory, trial_sample)
    policy_causes = (Cause.OUTSIDE_ENVELOPE, Cause.FAR_SETPOINT, Cause.POLICY_FAILED, Cause.FALLBACK_FAILED)
    codes = [code for code in decision.list_fault_codes() if split_code(code)[0] in policy_causes]
    return "; ".join(map(successor.describe_code, codes))
