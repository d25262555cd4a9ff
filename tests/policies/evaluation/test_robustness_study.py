"""Gain, delay and parameter studies against loops with analytic results."""

import numpy as np
import pytest

from bumpless.policies.evaluation.robustness import list_parameter_values, run_robustness_study
from bumpless.sims.closed_loop.perturbed_batch import Perturbation, PerturbedPlantBatch
from support import report_fixtures as fixtures


class Proportional:
    """A proportional law with no handover ramp, so that the difference equation holds from the first step."""

    memory_size = 0

    def __init__(self, gain):
        self.gain = gain

    def __call__(self, measured, setpoint, applied, authority, memory):
        command = self.gain * (setpoint - measured)
        return command, command, memory


def run_study(directory, gain, **changes):
    scenario, stage, manifest = fixtures.build_fixture(
        directory, fixtures.INTEGRATOR, {"push": "0"}, **changes
    )
    controllers = {"policy": Proportional(gain)}
    return run_robustness_study(scenario, stage, manifest, controllers, np.zeros(1))


def test_costs_follow_the_difference_equation(tmp_path):
    result = run_study(tmp_path, 0.2)
    gain, delay = result["gain"], result["delay"]
    assert gain["policy"]["cost"] == pytest.approx(
        [fixtures.compute_integrator_cost(0.2 * g) for g in gain["values"]], rel=1e-4
    )
    stable = [delay_s for delay_s in delay["values"] if delay_s <= 6]
    assert 0.25 in stable
    expected = [fixtures.compute_integrator_cost(0.2, delay_s) for delay_s in stable]
    assert delay["policy"]["cost"][: len(stable)] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("gain", [0.3, 0.45])
def test_margins_are_below_the_stability_margins_by_a_bounded_factor(tmp_path, gain):
    result = run_study(tmp_path, gain)
    gain_margin = 2 / gain
    # x[k+1] = x[k] - g x[k-d] is stable for g < 2 sin(pi / (4 d + 2)) (Levin and May).
    delay_margin = (np.pi / np.arcsin(gain / 2) - 2) / 4
    assert gain_margin / 2 < result["gain"]["policy"]["stands"] < gain_margin
    assert delay_margin / 4 < result["delay"]["policy"]["stands"] < delay_margin
    for sweep in result["gain"], result["delay"]:
        values, curve = sweep["values"], sweep["policy"]
        assert curve["fails_at"] == values[values.index(curve["stands"]) + 1]


def test_a_loop_that_tolerates_every_gain_reports_no_failure(tmp_path):
    curve = run_study(tmp_path, 0.01)["gain"]["policy"]
    assert (curve["stands"], curve["fails_at"], curve["because"]) == (8, None, None)


def test_hunting_is_a_failure_even_at_low_cost(tmp_path):
    """A narrow range keeps the limit cycle small relative to the approach."""
    result = run_study(tmp_path, 0.7, actuators={"push": {"range": [-0.013, 0.013], "safe": 0}})
    curve = result["gain"]["policy"]
    assert (curve["stands"], curve["fails_at"], curve["because"]) == (2.5, 3, "hunts")
    assert max(curve["cost"]) < 1.1 * curve["cost"][0]


def test_parameters_are_ranked_and_swept_beyond_their_range(tmp_path):
    result = run_study(
        tmp_path,
        0.2,
        parameters={"idle": [1, 2], "fixed": 3, "strength": {"value": 1, "vary": "20%", "unit": "m/s"}},
        plant={
            "states": {"position": {"start": 1}},
            "rates": {"position": "strength * push + 0 * idle * fixed"},
        },
    )
    assert list(result["parameters"]) == ["strength", "idle"]
    strength = result["parameters"]["strength"]
    assert strength["values"] == pytest.approx([0.6, 0.8, 1, 1.2, 1.4])
    assert strength["policy"]["worst_in_range"] == pytest.approx(
        fixtures.compute_integrator_cost(0.16), rel=1e-4
    )
    assert strength["policy"]["worst_past_range"] == pytest.approx(
        fixtures.compute_integrator_cost(0.12), rel=1e-4
    )
    assert np.ptp(result["parameters"]["idle"]["policy"]["cost"]) == 0


@pytest.mark.parametrize(
    ("span", "expected"),
    [
        ((20, 100), [10, 20, 60, 100, 140]),
        ((0, 2), [0, 1, 2, 3]),
        ((-100, -20), [-140, -100, -60, -20, -10]),
        ((-1, 1), [-2, -1, 0, 1, 2]),
    ],
)
def test_a_parameter_keeps_its_sign(span, expected):
    assert list_parameter_values(span) == expected


def test_a_steady_start_uses_the_perturbed_parameter(tmp_path):
    scenario, stage, _ = fixtures.build_fixture(tmp_path, fixtures.OVEN, {"power": "50"})
    perturbations = [Perturbation(parameter="strength", value=value) for value in (0.5, 1.5)]
    plant_batch = PerturbedPlantBatch(scenario, stage, perturbations, 4, 0, np.array([50.0]))
    assert plant_batch.truth.ravel() == pytest.approx([25] * 4 + [75] * 4, rel=1e-4)


def test_extra_gain_scales_about_the_mean_command_and_is_clipped(tmp_path):
    scenario, stage, _ = fixtures.build_fixture(tmp_path, fixtures.OVEN, {"power": "50"})
    plant_batch = PerturbedPlantBatch(
        scenario, stage, [Perturbation(gain=gain) for gain in (1, 2, 8)], 1, 0, np.array([50.0])
    )
    for _ in range(3):
        plant_batch.step(np.full((3, 1), 60, np.float32))
    assert plant_batch.inputs.ravel() == pytest.approx([60, 70, 100])
    assert plant_batch.applied.ravel().tolist() == [60] * 3


def test_the_instruments_of_a_loop_in_the_plc_are_parameters_too(tmp_path):
    valve = {"measures": "flow", "setpoint": "push", "gain": 0.5, "integral_time": "1 s", "range": [-9, 9]}
    plant = {
        "states": {"position": {"start": 1}, "flow": 0},
        "rates": {"position": "flow", "flow": "valve - flow"},
        "loops": {"valve": valve | {"unit": "%", "stiction": [0, 0.01], "lag": ["0.1 s", "0.3 s"]}},
    }
    parameters = run_study(tmp_path, 0.1, plant=plant, episode="40 s")["parameters"]
    assert {name: sweep["unit"] for name, sweep in parameters.items()} == {
        "valve.stiction": "%",
        "valve.lag": "s",
    }
