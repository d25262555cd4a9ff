"""How the supervisor runs the policy and the fallback, and what it does with their memories."""

import math

import numpy as np
import pytest

from bumpless.deploy.hot_swap import build_successor_memory
from bumpless.deploy.safety.status_codes import LoopState, OperatorRequest
from bumpless.deploy.safety.supervisor import PolicyTimeoutError, Sample, Supervisor
from bumpless.sims.closed_loop.supervised_rollout import SupervisedBatch
from support import deploy_fixtures as fixtures
from support.decision_harness import DERIVED_SIGNAL, NAN, DecisionHarness
from support.deploy_fixtures import IntegratorPolicy


def test_a_valid_command_passes_unchanged():
    harness = DecisionHarness()
    before = harness.command
    assert (harness.step(), harness.wrote, harness.request, harness.alarm) == ("A", True, True, "")
    assert harness.command == pytest.approx([before[0] + 0.04, before[1] + 0.2])
    assert harness.decision.applied[0].tolist() == before


def test_shadow_reports_the_policy_s_command_without_writing():
    harness = DecisionHarness(engaged=False)
    assert (harness.run_cycles(2), harness.wrote, harness.request, harness.cause) == ("ss", False, False, "")
    assert harness.command == pytest.approx([5.04, 40.2])
    harness.policy.command_override = lambda command: command * NAN
    assert (harness.step(operator_request=OperatorRequest.ENGAGE), harness.command) == ("s", [5, 40])
    harness.policy.command_override = None
    harness.step()
    assert harness.policy.input_history[-1][3] == 0


def test_a_hold_freezes_both_memories_and_a_velocity_goes_safe():
    harness = DecisionHarness()
    before, memory = harness.command, harness.memory
    assert (harness.step(NAN), harness.command) == ("h", before)
    assert harness.memory.policy == memory.policy
    assert (harness.memory.fallback[:, 1:] == memory.fallback[:, 1:]).all()
    actuators = fixtures.create_manifest().model_dump()["actuators"]
    actuators["pump"]["kind"] = "velocity"
    harness = DecisionHarness(actuators=actuators)
    assert (harness.step(NAN), harness.command) == ("h", [1, before[1]])


def test_in_shadow_a_bad_reading_freezes_the_policy_s_memory():
    harness = DecisionHarness(engaged=False)
    (
        harness.step()
        + harness.step(ambient=NAN)
        + harness.step(counter=harness.counter)
        + harness.step(has_reply=False)
    )
    assert harness.memory.policy == 1


def make_raising_override(error):
    def raise_error(_):
        raise error

    return raise_error


def test_a_policy_failure_overrides_a_limit_cause_and_sets_the_lockout():
    harness = DecisionHarness()
    harness.policy.command_override = make_raising_override(RuntimeError())
    assert (harness.step(17), harness.cause) == ("f", "the policy failed or gave no finite command")
    harness.policy.command_override = None
    assert harness.run_cycles(25) == "f" * 25


def test_a_policy_whose_memory_is_not_finite_has_failed():
    harness = DecisionHarness()
    harness.memory.policy[:] = np.inf
    assert harness.step() == "f"


def test_a_policy_timeout_holds_and_preserves_its_memory():
    harness = DecisionHarness()
    memory = harness.memory.policy.copy()
    harness.policy.command_override = make_raising_override(PolicyTimeoutError())
    assert (harness.run_cycles(2), harness.cause, harness.memory.policy) == (
        "hh",
        "the policy was late",
        memory,
    )
    assert (harness.step(has_reply=False), harness.memory.policy) == ("h", memory)
    assert harness.run_cycles(2) == "ff"


def test_a_fallback_that_raises_trips_and_its_memory_is_reset():
    harness = DecisionHarness()
    harness.supervisor._fallback.compute_observation = lambda *_: 1 / 0
    assert (harness.step(), harness.cause) == ("t", "the fallback failed or gave no finite command")
    assert not harness.memory.fallback.any()


def test_the_fallback_starts_from_the_applied_value_and_reaches_its_own():
    harness = DecisionHarness()
    before = harness.command
    assert (harness.step(17), harness.command) == ("f", before)
    harness.step(17)
    assert harness.command[1] == pytest.approx(before[1] + (45 - before[1]) / 4)
    assert harness.decision.requested[0, 1] == harness.command[1]


@pytest.mark.parametrize("output", [0, 2])
def test_one_non_finite_value_in_the_command_or_the_memory_fails_the_policy(output):
    class NonFinitePolicy(IntegratorPolicy):
        memory_size = 2

        def __call__(self, *inputs):
            outputs = super().__call__(*inputs)
            outputs[output][0, 1] = math.inf
            return outputs

    batch = SupervisedBatch(fixtures.create_manifest(), NonFinitePolicy(), 1)
    batch.step(np.float32([[10, 40, 20]]), np.float32([[12, 50]]), np.float32([[5, 40]]))
    assert batch.state.item() == LoopState.FALLBACK


def test_a_hold_preserves_the_fallback_s_memory():
    law = {"type": "expression", "commands": {"pump": "root", "heater": "45"}}
    harness = DecisionHarness(DERIVED_SIGNAL, fallback=law)
    before = harness.memory.fallback[:, 1:]
    assert harness.step(temperature=NAN) + harness.step(ambient=3) == "hh"
    assert (harness.memory.fallback[:, 1:] == before).all()


def test_a_policy_failure_on_unusable_inputs_masks_no_other_fallback_cause():
    harness = DecisionHarness(DERIVED_SIGNAL)
    harness.policy.command_override = make_raising_override(RuntimeError())
    assert harness.step(17, ambient=3) == "h"
    harness.policy.command_override = None
    assert harness.run_cycles(20) == "f" * 19 + "A"


def test_the_fast_path_changes_no_decision():
    """Outside a trip, a reset request has no effect except that it disables the fast path."""
    random = np.random.default_rng(0)
    fast_path, full_path = DecisionHarness(engaged=False), DecisionHarness(engaged=False)
    faults = [{"operator_request": OperatorRequest.ENGAGE}] * 3 + [
        {"operator_request": OperatorRequest.DISENGAGE},
        {"level": 17},
        {"ambient": NAN},
    ]
    for _ in range(600):
        arguments = random.choice(faults) if random.random() < 0.08 else {}
        assert fast_path.step(**arguments) == full_path.step(
            **{"operator_request": OperatorRequest.RESET} | arguments
        )
        for early, late in zip(fast_path.decision, full_path.decision, strict=True):
            assert early.tolist() == late.tolist()
    assert len({decision.state.item() for _, decision in fast_path.history}) == 5


def count_steps(measured, setpoint, applied, authority, memory):
    """A policy whose memory is the handover column and its step count."""
    assert authority.tolist() == [[1]]
    return applied + np.minimum(memory[:, :1], 0.1) + 0 * measured[:, :2], applied, memory + 1


count_steps.memory_size = 2


def run_cycle(supervisor, memory, level=10, operator_request=OperatorRequest.NONE):
    rows = (np.float32([row]) for row in ([level, 40, 20], [12, 50], [5, 40], [1]))
    return supervisor.decide_cycle(memory, Sample(*rows, np.array([operator_request])))


def test_engaging_preserves_the_policy_s_memory_from_shadow():
    supervisor = Supervisor(fixtures.create_manifest(), count_steps)
    memory = supervisor.create_memory(1)
    for operator_request in (OperatorRequest.NONE, OperatorRequest.NONE, OperatorRequest.ENGAGE):
        _, memory = run_cycle(supervisor, memory, operator_request=operator_request)
    assert (memory.mode.state, memory.policy.tolist()) == (LoopState.ARMING, [[0, 3]])


def test_a_successor_warm_starts_from_the_recent_valid_cycles():
    supervisor = Supervisor(fixtures.create_manifest(), count_steps)
    recent = [supervisor.create_memory(1, LoopState.ACTIVE)]
    for level in (10, 10.5, 11):
        recent.append(run_cycle(supervisor, recent[-1], level)[1])
    memory = build_successor_memory(recent, Supervisor(fixtures.create_manifest(), count_steps))
    assert (memory.cycle, memory.mode.state, memory.policy.tolist()) == (3, LoopState.ACTIVE, [[0, 3]])
    assert memory.fallback.tolist() == [[0, *recent[-1].fallback[0, 1:].tolist()]]


def test_entering_fallback_resets_the_policy_s_memory_once():
    supervisor = Supervisor(fixtures.create_manifest(), count_steps)
    memory, history = supervisor.create_memory(1, LoopState.ACTIVE), []
    for level in [10, 10, 17, *[10] * 21]:
        decision, memory = run_cycle(supervisor, memory, level)
        history.append((decision.state.item(), *memory.policy[0].tolist(), decision.command[0, 0] == 5))
    assert [row[:3] for row in history[1:4]] == [
        (LoopState.ACTIVE, 2, 2),
        (LoopState.FALLBACK, 0, 0),
        (LoopState.FALLBACK, 0, 1),
    ]
    assert history[-2:] == [(LoopState.ACTIVE, 1, 20, True), (LoopState.ACTIVE, 2, 21, False)]


def test_every_fault_of_a_cycle_is_listed_once():
    harness = DecisionHarness()
    harness.step(19.5, temperature=NAN, ambient=NAN, setpoint=(12, 99), skipped_slots=1)
    assert sorted(map(harness.supervisor.describe_code, harness.decision.list_fault_codes())) == [
        "ambient is bad or outside its range",
        "level is outside its operate limits",
        "level is outside its trip limits",
        "temperature is bad or outside its range",
        "the cycle overran its period",
        "the setpoint of temperature is bad or outside what was trained",
    ]
    harness.step()
    assert harness.decision.list_fault_codes() == []


def test_a_fault_of_the_last_of_many_tags_is_listed():
    harness = DecisionHarness(wiring={"tags": tuple("abcdef")})
    harness.step(refused_index=5)
    assert list(map(harness.supervisor.describe_code, harness.decision.list_fault_codes())) == [
        "the equipment refused f"
    ]
