"""The polish's gradient of each weight tensor agrees with central differences of its loss."""

import copy

import numpy as np
import pytest

from bumpless.policies.training.analytic_gradient import AnalyticGradientTrainer
from bumpless.policies.training.training_plan import build_training_plan
from bumpless.sims.stage_resolver import resolve_stages
from support.plant_fixtures import LAG, PENDULUM, build_mechanism_scenario, load_scenario_text
from support.trajectory_cases import set_fixed_weights

PID = {
    "baseline": {"type": "pid", "retune": False, "loops": {"u": {"gain": 0.05, "integral_time": 20}}},
    "training.effort": 0.02,
    "stages": [{"name": "only", "step": 0.25}],
}
DELAYS_AND_LAGS = {
    "plant.rates.x": "(gain * delay(u, 1.5) - x * x / 8) / tau",
    "actuators.u": {"delay": [0.5, 1.5], "lag": [0.5, 1], "move_cost": 5},
    "sensors.y": {"delay": [0, 1], "lag": 1, "noise": 0.05},
}
# The first root is always of 0, where its slope is infinite. The last is always NaN, and never selected.
SINGULAR_TERMS = "sqrt(max(x - 100, 0)) + where(x > 0, sqrt(x), sqrt(-x))"
SINGULARITIES = {
    "plant.rates.x": f"(gain * u - x - ({SINGULAR_TERMS})) / tau",
    "sensors.y.reads": f"x + {SINGULAR_TERMS}",
}


def assert_gradients_agree(scenario, relative_tolerance):
    stage = resolve_stages(scenario)[-1]
    plan = build_training_plan(scenario, stage)
    actor = plan.create_actor()
    set_fixed_weights(actor)
    trainer, weights = (
        AnalyticGradientTrainer(scenario, stage, plan, actor, seed=0),
        actor.get_network().weights,
    )

    def run_first_window():
        trainer._plant_batch.reseed(0)
        return copy.copy(trainer).compute_gradients()

    gradients, generator = run_first_window()[0], np.random.default_rng(0)
    for name, _ in actor.named_parameters():
        gradient, original = gradients[name], weights[name].copy()
        assert np.isfinite(gradient).all()
        assert gradient.any()
        # The random part exposes an error that is orthogonal to the gradient.
        parts = gradient, generator.standard_normal(gradient.shape)
        step = 2e-3 * (parts[0] / np.linalg.norm(parts[0]) + 0.5 * parts[1] / np.linalg.norm(parts[1]))
        losses = []
        for sign in (1, -1):
            weights[name][:] = original + sign * step
            losses.append(run_first_window()[1])
        weights[name][:] = original
        assert (gradient * step).sum() == pytest.approx(
            (losses[0] - losses[1]) / 2, rel=relative_tolerance
        ), name


def test_the_gradient_through_delays_lags_and_a_recurrent_network(tmp_path):
    changes = PID | DELAYS_AND_LAGS | {"training.algorithm": "recurrent_ppo"}
    assert_gradients_agree(load_scenario_text(tmp_path, LAG, changes), 0.01)


def test_the_gradient_at_the_root_of_zero_and_beside_an_unselected_nan(tmp_path):
    assert_gradients_agree(load_scenario_text(tmp_path, LAG, PID | SINGULARITIES), 0.01)


def test_the_gradient_through_the_replay_of_mujoco(tmp_path):
    changes = {
        "baseline": {"type": "expression", "u0": "4 * y0.error - y1"},
        "goals.y0.setpoint": [0.3, 0.6],
        "actuators.u0": {"range": [-10, 10], "delay": 0.02},
        "episode": 0.8,
        "training.effort": 0.02,
    }
    reads = ["pivot.position", "pivot.velocity"]
    scenario = build_mechanism_scenario(
        tmp_path, PENDULUM, ["pivot.effort"], reads, step=0.005, period=0.02, changes=changes
    )
    assert_gradients_agree(scenario, 0.05)


def test_regressions_double_the_window_up_to_the_episode_and_then_lower_the_rate(tmp_path):
    scenario = load_scenario_text(tmp_path, LAG, PID | {"episode": 80, "period": 1})
    stage = resolve_stages(scenario)[-1]
    plan = build_training_plan(scenario, stage).model_copy(update={"settling": 12})
    trainer = AnalyticGradientTrainer(scenario, stage, plan, plan.create_actor(), seed=0)
    initial_rate, history = trainer.learning_rate, []
    for _ in range(3):
        trainer.handle_regression()
        history.append((trainer.window_periods, initial_rate / trainer.learning_rate))
    assert history == [(60, 1), (80, 1), (80, pytest.approx(5))]
