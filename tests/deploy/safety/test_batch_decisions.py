"""Each plant of a batch gets the decisions that it would get in a batch of one."""

import numpy as np
import pytest

from bumpless.deploy.safety.link_monitor import LinkStatus
from bumpless.deploy.safety.status_codes import LoopState, OperatorRequest
from bumpless.deploy.safety.supervisor import Sample
from bumpless.sims.closed_loop.supervised_rollout import SupervisedBatch
from support import deploy_fixtures as fixtures
from support.decision_harness import DERIVED_SIGNAL, NAN, STATE_LETTERS, DecisionHarness
from support.deploy_fixtures import IntegratorPolicy


def test_process_faults_give_the_same_decisions_in_a_batch_and_singly():
    manifest = fixtures.create_manifest({"sensors.ambient.spike": 3}, stopping_time={"level": 1})
    random = np.random.default_rng(0)
    readings = np.float32([10, 40, 20]) + random.normal(0, 0.1, (80, 24, 3)).astype(np.float32)
    for column, value, probability in ((0, NAN, 0.05), (0, 16.5, 0.01), (0, 20, 0.003), (2, 40, 0.05)):
        readings[..., column][random.random((80, 24)) < probability] = value

    def run_batch(plants):
        count = plants.shape[1]
        batch, applied = SupervisedBatch(manifest, IntegratorPolicy(), count), np.float32([[5, 40]] * count)
        history = []
        for measured in plants:
            applied = batch.step(measured, np.float32([[12, 50]] * count), applied)
            history.append(np.column_stack([applied, batch.state]))
        return np.array(history), batch.count_labelled_causes()

    together, causes = run_batch(readings)
    alone = [run_batch(readings[:, [plant]]) for plant in range(24)]
    assert (together == np.concatenate([history for history, _ in alone], axis=1)).all()
    assert set(together[..., 2].flat) == {
        LoopState.ACTIVE,
        LoopState.HOLD,
        LoopState.FALLBACK,
        LoopState.TRIPPED,
    }
    assert (together[together[..., 2] == LoopState.TRIPPED][:, :2] == [1, 0]).all()
    trips = sum(count for cause, count in causes.items() if cause.startswith("tripped: "))
    assert trips == np.count_nonzero(together[-1, :, 2] == LoopState.TRIPPED)
    assert causes.total() - trips == np.count_nonzero((together[..., 2] == LoopState.FALLBACK).any(axis=0))


def test_a_batch_starts_without_a_lockout():
    batch, states = SupervisedBatch(fixtures.create_manifest(), IntegratorPolicy(), 1), ""
    for level in [17] + [10] * 20:
        batch.step(np.float32([[level, 40, 20]]), np.float32([[12, 50]]), np.float32([[5, 40]]))
        states += STATE_LETTERS[batch.state.item()]
    assert states == "f" * 20 + "A"


def test_link_faults_give_the_same_decisions_in_a_batch_and_singly():
    faults = [
        {"has_reply": False},
        {"is_granted": False},
        {"skipped_slots": 1},
        {"counter": 8},
        {"counter": 8},
        {"refused_index": 0},
    ]
    faults += [
        {"level": 17},
        {"level": NAN},
        {"temperature": 99},
        {"setpoint": (NAN, 46)},
        {"operator_request": OperatorRequest.ENGAGE},
    ]
    faults += [{"setpoint": (11, 47)}, {"operator_request": OperatorRequest.RESET}, {"ambient": 3}]

    class InputSensitivePolicy(IntegratorPolicy):
        def __call__(self, measured, *healthy_cycles):
            command, *others = super().__call__(measured, *healthy_cycles)
            return np.where(
                (measured[:, 1:2] == 99) | (measured[:, 2:] == 3), np.float32(NAN), command
            ), *others

    random = np.random.default_rng(0)
    harnesses = [DecisionHarness(DERIVED_SIGNAL) for _ in range(30)]
    for harness in harnesses:
        harness.supervisor._policy = InputSensitivePolicy()
        for _ in range(12):
            harness.step(**faults[random.integers(len(faults))] if random.random() < 0.5 else {})
    # One counter resumes in the cycle in which another stops.
    for harness, counters in (
        (DecisionHarness(DERIVED_SIGNAL), (8, 8, 12)),
        (DecisionHarness(DERIVED_SIGNAL), (4, 8, 8)),
    ):
        harnesses.append(harness)
        for counter in (*counters, *range(20, 29)):
            harness.step(counter=counter)
    assert_batch_matches_single_plants(harnesses)


@pytest.mark.parametrize(
    "fault",
    [
        {"is_granted": False, "written": [5.01, 40.1], "readback": [5, 40]},
        {"has_reply": False, "stale": True, "written": [NAN, 40]},
        {"operator_request": OperatorRequest.DISENGAGE},
        {"setpoint": (NAN, 50)},
        {"level": 17},
    ],
)
def test_a_healthy_plant_does_not_mask_a_fault_of_another(fault):
    healthy, other = DecisionHarness(), DecisionHarness()
    healthy.run_cycles(3)
    other.step(**fault), other.run_cycles(2)
    assert_batch_matches_single_plants([healthy, other])


def test_a_plant_in_shadow_does_not_mask_a_fallback_failure_of_another():
    law = {"type": "expression", "commands": {"pump": "sqrt(ambient - 10)", "heater": "45"}}
    idle, other = DecisionHarness(engaged=False, fallback=law), DecisionHarness(fallback=law)
    assert (idle.run_cycles(5), other.step(ambient=5)) == ("sssss", "t")
    assert_batch_matches_single_plants([idle, other])


def assert_batch_matches_single_plants(harnesses):
    supervisor = harnesses[0].supervisor
    memory = supervisor.create_memory(len(harnesses))
    for cycle in zip(*(harness.history for harness in harnesses), strict=True):
        samples, decisions = zip(*cycle, strict=True)
        *columns, links = zip(*samples, strict=True)
        link = LinkStatus(*map(np.concatenate, zip(*links, strict=True)))
        decision, memory = supervisor.decide_cycle(memory, Sample(*map(np.concatenate, columns), link))
        np.testing.assert_equal(list(decision), list(map(np.concatenate, zip(*decisions, strict=True))))
