import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from sb3_contrib import RecurrentPPO

from bumpless import api
from bumpless.deploy.control.controller import Controller
from bumpless.plant.scenario.algorithm_registry import ALGORITHMS, AlgorithmEntry, list_algorithms
from bumpless.policies.rl.algorithms import build_learner
from bumpless.policies.rl.learner import VALUE_SCALE, LearnerSettings
from bumpless.policies.rl.off_policy import OffPolicyLearner
from bumpless.policies.rl.on_policy import OnPolicyLearner
from bumpless.policies.training.analytic_gradient import AnalyticGradientTrainer
from bumpless.policies.training.training_plan import build_training_plan
from bumpless.policies.training.validation import Validator
from bumpless.sims.closed_loop import rl_environment
from bumpless.sims.closed_loop.plant_batch import PlantBatch
from bumpless.sims.closed_loop.rl_environment import RlEnvironment
from bumpless.sims.stage_resolver import resolve_stages
from support.plant_fixtures import LAG, create_plant_batch, load_scenario_text

DETUNED_PID = {
    "baseline": {"type": "pid", "retune": False, "loops": {"u": {"gain": 0.05, "integral_time": 20}}}
}
AGGRESSIVE_PID = {"baseline.loops.u": {"gain": 0.5, "integral_time": 1}}

ITERATIONS = {"ppo": 20, "trpo": 14, "a2c": 60, "recurrent_ppo": 16, "ddpg": 45, "td3": 55, "sac": 45}


def prepare_training(tmp_path, changes=None):
    torch.manual_seed(0)
    scenario = load_scenario_text(tmp_path, LAG, DETUNED_PID | (changes or {}))
    stage = resolve_stages(scenario)[-1]
    return scenario, stage, build_training_plan(scenario, stage)


def prepare_learner(algorithm, scenario, plan, plant_count):
    environment, actor = (
        RlEnvironment(plan.task, create_plant_batch(scenario, plant_count)),
        plan.create_actor(),
    )
    return (
        environment,
        actor,
        build_learner(
            algorithm, environment, actor, LearnerSettings(plan.horizon_periods, plan.exploration, 0, "cpu")
        ),
    )


@pytest.mark.parametrize(("algorithm", "iterations"), ITERATIONS.items())
def test_each_algorithm_outperforms_a_detuned_pid(tmp_path, algorithm, iterations):
    scenario, stage, plan = prepare_training(tmp_path, {"training.algorithm": algorithm})
    environment, actor, learner = prepare_learner(algorithm, scenario, plan, 128)
    validator = Validator(scenario, stage, plan.task, Controller(plan.task.interface, plan.incumbent))
    assert validator(actor).cost == pytest.approx(validator.baseline.cost)
    for iteration in range(iterations):
        learner.run_iteration(environment, 1 - iteration / iterations)
    assert validator(actor).cost < 0.7 * validator.baseline.cost


def test_the_polish_outperforms_a_detuned_pid(tmp_path):
    scenario, stage, plan = prepare_training(tmp_path, {"actuators.u.delay": [0, 1]})
    actor = plan.create_actor()
    polish = AnalyticGradientTrainer(scenario, stage, plan, actor, seed=0)
    for update in range(30):
        polish.step(1 - update / 30)
    validator = Validator(scenario, stage, plan.task, Controller(plan.task.interface, plan.incumbent))
    assert validator(actor).cost < 0.5 * validator.baseline.cost


@pytest.mark.parametrize(("upper_trip_limit", "boundary_fraction"), [(9.5, 1 / 3), (20, 0)])
def test_the_polish_samples_range_boundaries_only_if_the_baseline_can_trip(
    tmp_path, upper_trip_limit, boundary_fraction
):
    scenario, stage, plan = prepare_training(
        tmp_path, {"limits.y.trip": [0, upper_trip_limit], "goals.y.setpoint": [4, 9]} | AGGRESSIVE_PID
    )
    gains = AnalyticGradientTrainer(
        scenario, stage, plan, plan.create_actor(), seed=0
    )._plant_batch.parameters[:, 0]
    assert np.isclose(abs(gains - 2), 0.4, rtol=0, atol=1e-9).mean() == pytest.approx(
        boundary_fraction, abs=0.1
    )
    assert abs(gains - 2).max() <= 0.4 + 1e-9


def build_single_epoch_learner(environment, actor, settings):
    return OnPolicyLearner(RecurrentPPO, environment, actor, settings, sample_count=1024, n_epochs=1)


def test_one_registry_entry_adds_an_algorithm(tmp_path, monkeypatch):
    entry = AlgorithmEntry(f"{__name__}:build_single_epoch_learner", 32, 2000, is_recurrent=True)
    monkeypatch.setitem(ALGORITHMS, "single_epoch", entry)
    changes = DETUNED_PID | {"training.polish": False, "stages": [{"name": "only", "budget": 2000}]}
    load_scenario_text(tmp_path, LAG)
    api.train(tmp_path / "scenario.yaml", tmp_path / "run", algorithm="single_epoch", changes=changes)
    tensors = load_file(tmp_path / "run" / "checkpoint.safetensors")
    assert any(name.endswith("cell.weight") for name in tensors)
    assert any(values.any() for name, values in tensors.items() if name.endswith("last.weight"))


@pytest.mark.parametrize("algorithm", ["ppo", "trpo", "ddpg"])
def test_a_time_limit_bootstraps_and_a_failure_on_the_same_step_does_not(tmp_path, monkeypatch, algorithm):
    scenario, _, plan = prepare_training(tmp_path, {"goals.y.changes_every": None})
    environment, _, learner = prepare_learner(algorithm, scenario, plan, 1024)
    plant_batch, collected, collect = environment.plant_batch, [], environment.collect_transitions
    # A time limit takes effect at the end of a chunk of periods, so each chunk is made one period.
    monkeypatch.setattr(rl_environment, "_MAX_CHUNK_PERIODS", 1)
    environment._ages[:] = scenario.episode_step_count - 1
    plant_batch.state.simulator.state[1] = 1000
    environment.collect_transitions = lambda *arguments: collected.append(collect(*arguments)) or collected[0]
    if algorithm == "ddpg":
        learner.collect_experience(environment, 1)
        buffer = learner.model.replay_buffer
        rewards = buffer.rewards[0]
        assert (buffer.dones[0, :2] * (1 - buffer.timeouts[0, :2])).tolist() == [0, 1]
        assert (buffer.next_observations[0] == collected[0].next_observation[0]).all()
    else:
        learner.collect_experience(environment)
        rewards = learner.model.rollout_buffer.returns[0]
        next_value = learner.model.policy.predict_values(
            torch.from_numpy(collected[0].next_observation[0, :1])
        ).item()
        expected = (
            VALUE_SCALE * collected[0].reward[0, 0] / plan.horizon_periods + learner.model.gamma * next_value
        )
        assert rewards[0] == pytest.approx(expected, abs=1e-5)
    (rows,) = collected
    observation_after_reset = environment.observation if algorithm == "ddpg" else rows.observation[1]
    assert (rows.timed_out[0, :2].tolist(), rows.failed[0, :2].tolist()) == ([True, False], [False, True])
    assert (rows.next_observation[0, 0] != observation_after_reset[0]).any()
    # A failure has the return of a permanent reward of -1.
    assert rewards[1] == pytest.approx(-VALUE_SCALE)
    assert rows.reward.min() >= -1


def test_a_recurrent_actor_is_trained_on_the_hidden_states_of_its_rollout(tmp_path):
    scenario, _, plan = prepare_training(tmp_path, {"training.algorithm": "recurrent_ppo"})
    environment, actor, learner = prepare_learner("recurrent_ppo", scenario, plan, 256)
    assert not environment.observation[
        :, environment.feature_count - actor.state_size : environment.feature_count
    ].any()
    learner.run_iteration(environment, 1)
    learner.collect_experience(environment)
    batch = next(learner.model.rollout_buffer.get(1000))
    values, log_probabilities, _ = learner.model.policy.evaluate_actions(
        batch.observations, batch.actions, batch.lstm_states, batch.episode_starts
    )
    is_valid = batch.mask > 0
    assert torch.allclose(log_probabilities[is_valid], batch.old_log_prob[is_valid], atol=1e-4)
    assert torch.allclose(values[is_valid, 0], batch.old_values[is_valid], atol=1e-5)
    # The action at step 10 depends on the observation at step 0.
    observations = batch.observations[None, :10].clone().requires_grad_()
    actor.forward_sequences(observations)[0, -1].backward()
    assert observations.grad[0, 0, 0] != 0
    assert not observations.grad[..., environment.feature_count :].any()


def test_the_collected_log_probabilities_match_sb3(tmp_path):
    scenario, _, plan = prepare_training(tmp_path)
    environment, _, learner = prepare_learner("ppo", scenario, plan, 1024)
    learner.run_iteration(environment, 1)
    learner.collect_experience(environment)
    batch = next(learner.model.rollout_buffer.get(100))
    values, log_probabilities, _ = learner.model.policy.evaluate_actions(batch.observations, batch.actions)
    assert torch.allclose(log_probabilities, batch.old_log_prob, atol=1e-4)
    assert torch.allclose(values[:, 0], batch.old_values, atol=1e-5)


@pytest.mark.parametrize("plant_count", [1, 32])
def test_ddpg_explores_per_environment_and_keeps_its_update_ratio(tmp_path, plant_count):
    scenario, _, plan = prepare_training(tmp_path)
    environment, _, learner = prepare_learner("ddpg", scenario, plan, plant_count)
    learner.run_iteration(environment, 1)
    buffer = learner.model.replay_buffer
    actions = buffer.actions[: buffer.pos]
    clipped = np.clip(np.random.default_rng(1).normal(0, 2 * plan.exploration[0], 100_000), -1, 1)
    assert actions.std() == pytest.approx(clipped.std(), rel=0.05)
    unclipped = actions[0][np.abs(actions[0]) < 1]
    assert len(np.unique(unclipped)) == len(unclipped) > 0.7 * plant_count
    assert learner.model._n_updates * OffPolicyLearner.SAMPLES_PER_UPDATE == learner.model.num_timesteps


@pytest.mark.parametrize(
    "algorithm", [name for name in list_algorithms(False) if not ALGORITHMS[name].is_recurrent]
)
def test_only_the_critic_receives_privileged_inputs_and_their_count_is_equal_across_stages(
    tmp_path, algorithm
):
    extra = {"plant.states.z": [0, 1], "plant.rates.z": "-z", "actuators.u.delay": [0, 1]}
    scenario, _, plan = prepare_training(
        tmp_path, {"stages": [{"name": "a"}, {"name": "b", "overrides": extra}]}
    )
    assert {"parameter gain", "state z", "delay of actuator u"} <= plan.task.privileged.keys()
    rough = RlEnvironment(plan.task, PlantBatch(scenario, resolve_stages(scenario)[0], 8, 0))
    environment, actor, learner = prepare_learner(algorithm, scenario, plan, 8)
    assert rough.observation.shape == environment.observation.shape
    torch.nn.init.normal_(actor.last.weight, std=0.1)
    changed = environment.observation.copy()
    changed[:, environment.feature_count :] += 1
    policy, observations = learner.model.policy, (environment.observation, changed)
    actions = [policy.predict(item, deterministic=True)[0] for item in observations]
    assert actions[0].any()
    assert (actions[0] == actions[1]).all()
    tensors = [torch.from_numpy(item) for item in observations]
    values = [
        policy.critic(item, torch.zeros(8, 1))[0]
        if hasattr(policy, "critic")
        else policy.predict_values(item)
        for item in tensors
    ]
    assert not torch.allclose(*values)
