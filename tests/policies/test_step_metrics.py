import math
import tracemalloc

import numpy as np
import pytest

from bumpless.deploy.control.control_laws import ExpressionLawSpec
from bumpless.deploy.control.signal_spec import SignalSpec
from bumpless.deploy.safety.manifest import Manifest
from bumpless.policies.evaluation.acceptance import run_baseline_trial
from bumpless.policies.requirements import evaluate_requirements
from bumpless.policies.step_metrics import detect_large_steps, measure_responses
from bumpless.sims.closed_loop.rollout import Rollout
from support.plant_fixtures import LAG, create_plant_batch, load_scenario_text


def measure_errors(scenario, errors, changes=(0,)):
    errors = np.array(errors, dtype=float).T[..., None]
    changed = np.zeros_like(errors)
    changed[list(changes)] = 1
    traces = {
        "error": errors,
        "opening_error": errors,
        "changed": changed,
        "command": np.ones_like(errors),
        "applied": 0.5 * np.ones_like(errors),
    }
    zeros = np.zeros(errors.shape[1])
    return measure_responses(scenario, Rollout(zeros, zeros, zeros, zeros > 0, zeros > 0, traces))


def test_a_second_order_response_has_its_analytic_overshoot(tmp_path):
    damping, time = 0.3, np.arange(4000) / 100
    damped_frequency = math.sqrt(1 - damping**2)
    error = (
        -5
        * np.exp(-damping * time)
        * (np.cos(damped_frequency * time) + damping / damped_frequency * np.sin(damped_frequency * time))
    )
    goal = measure_errors(load_scenario_text(tmp_path, LAG, {"period": 0.01}), [error]).goals["y"]
    assert goal.overshoot == pytest.approx([math.exp(-math.pi * damping / damped_frequency)], rel=1e-3)
    assert goal.max_error == pytest.approx(5 * goal.overshoot)


def test_a_first_order_response_has_its_analytic_settling_time(tmp_path):
    error = 5 * np.exp(-np.arange(1, 4001) / 100)
    measured = measure_errors(load_scenario_text(tmp_path, LAG, {"period": 0.01}), [error])
    goal = measured.goals["y"]
    assert goal.settling_time == pytest.approx([math.log(5 / 0.1)], abs=0.011)
    assert goal.integrated_error == pytest.approx([5], rel=0.01)
    assert goal.time_in_band == pytest.approx([1 - math.log(50) / 40], abs=1e-3)
    assert measured.travel["u"] == pytest.approx([4000 * 0.5 / 10])


def test_a_large_step_needs_a_changed_target_and_an_error_above_ten_tolerances():
    changed, start_error = np.array([True, True, True, False]), np.array([5.1, -5.1, 5.0, 9.0])
    assert detect_large_steps(changed, start_error, 0.5).tolist() == [5.1, -5.1, 0, 0]


def test_offsets_and_success_are_judged_on_the_end_of_long_holds_only(tmp_path):
    settles, stays_off = [3] * 10 + [0] * 25 + [3] * 5, [3] * 10 + [0.2] * 25 + [3] * 5
    scenario = load_scenario_text(
        tmp_path, LAG, {"accept": {"success_rate": "60%", "y": {"settling_time": "12 s"}}}
    )
    measured = measure_errors(scenario, [settles, stays_off], changes=(0, 35))
    assert measured.offset_rate == 0.5
    assert measured.success.tolist() == [1, 0]
    assert measured.goals["y"].settling_time.tolist() == [11, 36]
    assert [
        str(requirement)
        for requirement in evaluate_requirements(scenario, measured)
        if requirement.expected_violation > 0
    ] == [
        "y settling time is 34.8 s, from too few steps to be certain (at most 12 s required)",
        "success rate is 50.0%, confidence bound 1.3% (at least 60.0% required)",  # 1 - sqrt(0.975)
    ]


def test_an_error_limit_on_a_signal_in_percent_is_not_scaled_like_a_fraction(tmp_path):
    scenario = load_scenario_text(tmp_path, LAG, {"sensors.y.unit": "%", "accept.y.max_error": 2})
    (requirement,) = evaluate_requirements(scenario, measure_errors(scenario, [[0] * 39 + [1.5]] * 100))
    assert str(requirement) == "y max error is 1.5 %, confidence bound 1.5 % (at most 2 % required)"


def test_the_offset_of_a_hold_of_thousands_of_periods_is_the_mean_of_its_last_fifth(tmp_path):
    scenario = load_scenario_text(tmp_path, LAG, {"episode": 5000, "goals.y.changes_every": None})
    goal = measure_errors(scenario, [np.linspace(10, 0, 5000) * (-1) ** np.arange(5000) + 0.05]).goals["y"]
    assert goal.offset == pytest.approx([0.05], abs=0.002)
    assert goal.final_error == pytest.approx([1], abs=0.01)


def test_a_trials_memory_does_not_grow_with_the_episode(tmp_path, monkeypatch):
    monkeypatch.setattr("bumpless.policies.step_metrics._MAX_SAMPLE_COUNT", 2000)

    def measure_trial(period_count):
        scenario, law = (
            load_scenario_text(tmp_path, LAG, {"episode": period_count}),
            ExpressionLawSpec(commands={"u": "y.setpoint / 2"}),
        )
        manifest_fields = {
            "name": "lag",
            "algorithm": "baseline",
            "authority": {},
            "baseline": law,
            "fallback": law,
        }
        manifest, plant_batch = (
            Manifest(**dict(SignalSpec.from_scenario(scenario)), **manifest_fields),
            create_plant_batch(scenario, 2000),
        )
        tracemalloc.start()
        trial = run_baseline_trial(plant_batch, manifest, law)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes, np.median(trial.responses.goals["y"].final_error)

    measure_trial(300)  # Compiles the plant, so that neither peak includes the compiler's memory.
    (short_peak, short_error), (long_peak, long_error) = measure_trial(600), measure_trial(1800)
    assert long_peak < 1.1 * short_peak
    assert long_error == pytest.approx(short_error, rel=0.1)
