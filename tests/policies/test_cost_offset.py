"""A constant added to the cost changes no decision."""

import numpy as np
import pytest

from bumpless.deploy.control.controller import Controller
from bumpless.policies.training.training_plan import build_training_plan
from bumpless.policies.training.validation import Validator
from bumpless.sims.closed_loop.rl_environment import RlEnvironment
from bumpless.sims.closed_loop.rollout import run_episodes
from bumpless.sims.stage_resolver import resolve_stages
from support.plant_fixtures import LAG, create_plant_batch, load_scenario_text

OFFSETS = (0, -40, 1000)


def load_with_income(tmp_path, offset, changes=None):
    income = {"costs.income": f"{offset} - 3 * x", "limits.y.trip": [-1, 14]}
    return load_scenario_text(tmp_path, LAG, income | (changes or {}))


def run_constant_command(scenario, command):
    plant_batch = create_plant_batch(scenario, 64)
    return run_episodes(plant_batch, lambda _: (np.full((64, 1), command, dtype=np.float32), None))


def test_a_law_that_trips_ranks_below_a_safe_law_for_every_offset(tmp_path):
    band = {"goals.y": {"setpoint": None, "changes_every": None, "band": [0, 13.9], "tolerance": 100}}
    margins = []
    for offset in (0, 39, 1000):  # At 39 the mean cost of the law that trips is near zero.
        scenario = load_with_income(tmp_path, offset, band)
        safe, tripping = (run_constant_command(scenario, command) for command in (5, 7))
        assert not safe.failed.any()
        assert 0.3 < tripping.failed.mean() < 0.7
        assert tripping.cost.mean() < safe.cost.mean()
        margins.append(tripping.compute_scores()[0] - safe.compute_scores()[0])
    assert margins[0] > 0
    np.testing.assert_allclose(margins, margins[0])


def test_the_cost_of_a_diverged_episode_includes_the_offset(tmp_path):
    changes = {"plant.rates.x": "(gain * u - x) / tau + sqrt(9 - x)", "stages": [{"name": "a", "step": 0.5}]}
    rollouts = [run_constant_command(load_with_income(tmp_path, offset, changes), 7) for offset in OFFSETS]
    assert rollouts[0].diverged.all()
    for offset, rollout in zip(OFFSETS, rollouts, strict=True):
        np.testing.assert_allclose(rollout.cost - offset, rollouts[0].cost)
        assert rollout.cost_scale == pytest.approx(rollouts[0].cost_scale)


def test_without_user_costs_the_scale_is_the_mean_cost(tmp_path):
    rollout = run_constant_command(load_scenario_text(tmp_path, LAG), 5)
    assert rollout.cost_scale == rollout.cost.mean()


def test_tuning_rewards_and_validation_do_not_depend_on_the_offset(tmp_path):
    results = []
    for offset in (0, -500):
        changes = {"training.effort": 0.004, "baseline": "pid", "accept.y.settling_time": "1 s"}
        scenario = load_with_income(tmp_path, offset, changes)
        stage = resolve_stages(scenario)[0]
        plan = build_training_plan(scenario, stage)
        task = RlEnvironment(plan.task, create_plant_batch(scenario, 8))
        rewards = task.collect_transitions(np.full((20, 8, 1), 0.2, dtype=np.float32)).reward
        score = Validator(
            scenario, stage, plan.task, Controller(plan.task.interface, plan.incumbent)
        ).baseline
        assert score.unmet
        sizes = [plan.task.usual_cost, score.score - offset, score.cost_floor - offset]
        results.append(np.concatenate([np.ravel(plan.incumbent.update), np.ravel(rewards), sizes]))
    np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-6)
