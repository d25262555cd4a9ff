import time

import numpy as np
import pytest
from scipy.signal import lsim

from bumpless.api import check
from bumpless.plant.errors import InputError
from bumpless.plant.scenario.loader import load_scenario
from support.fitting_fixtures import compute_linear_response, generate_steps, simulate_commands, write_file

SIGNALS = """
period: 1 s
episode: 100 s
parameters: {gain: 2, tau: 8}
actuators: {u: {range: [0, 10], start: 3, safe: 0}}
sensors: {y: {reads: y, range: [-1000, 1000]}}
"""
INPUTS = generate_steps(60, 12, low=3, high=10)


def load_plant_scenario(tmp_path, plant):
    return load_scenario(write_file(tmp_path / "s.yaml", f"{SIGNALS}plant: {plant}\n"))


def test_transfer_functions_start_at_equilibrium_and_match_scipy(tmp_path):
    formula = (
        "20 + gain * exp(-2.5 * s) / (tau * s + 1) * u - u * (1 - 3 * s) / (2 * s + 1) ^ 2"
        " + (u - 3) * 0.1 * (1 + 1 / (5 * s)) / (s^2 + 0.4 * s + 1)"
    )
    actual = simulate_commands(load_plant_scenario(tmp_path, f"{{transfer: {{y: {formula}}}}}"), INPUTS)[1][
        :-1, 0, 0
    ]
    input_changes = INPUTS - 3
    expected = (
        20
        + 2 * 3
        - 3
        + compute_linear_response([2], [8, 1], input_changes, 1, 2.5)
        - compute_linear_response([-3, 1], [4, 4, 1], input_changes, 1)
    )
    expected += compute_linear_response([0.5, 0.1], [5, 2, 5, 0], input_changes, 1)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_state_space_response_matches_scipy(tmp_path):
    plant = """
  start: {a: 1}
  state_space: {states: [a, b], inputs: [u], outputs: [y],
                A: [[0, 1], [-1 / tau, -0.5]], B: [[0], [gain]], C: [[1, 0.5]]}"""
    actual = simulate_commands(load_plant_scenario(tmp_path, plant), INPUTS)[1][:-1, 0, 0]
    system = [[0, 1], [-1 / 8, -0.5]], [[0], [2]], [[1, 0.5]], [[0]]
    np.testing.assert_allclose(
        actual, lsim(system, INPUTS, np.arange(60), [1, 0], interp=False)[1], atol=1e-4
    )


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        ("{transfer: {y: (s + 1) * u}}", "plant.transfer.y: a numerator's order"),
        ("{transfer: {y: exp(2 * s) * u}}", "see the future"),
        ("{transfer: {y: sin(s) * u}}", "only in polynomials"),
        ("{transfer: {y: u / (taw * s + 1)}}", "did you mean 'tau'"),
        ("{transfer: {y: u / ((s + 1) ^ 12) ^ 12}}", "above the limit"),
        ("{transfer: {y: u / (s + 1) ^ 13}}", "above the limit of 12"),
        ("{state_space: {states: [y], inputs: [u], A: [[taw]], B: [[1]]}}", "state_space.A: unknown name"),
        ("{state_space: {states: [y], inputs: [u], A: [[1, 2]], B: [[1]]}}", "A: must be 1 by 1"),
    ],
)
def test_a_model_that_cannot_be_realized_is_refused(tmp_path, plant, message):
    with pytest.raises(InputError, match=message):
        load_plant_scenario(tmp_path, plant)


def build_definition_chain(link_count, link):
    links = ", ".join(f"d{i + 1}: {link.format(f'd{i}')}" for i in range(link_count))
    return f"{{transfer: {{y: d{link_count} / (s + 1)}}, define: {{d0: u, {links}}}}}"


EXPANDING = {
    "powers of powers": "{transfer: {y: u / " + "(" * 8 + "(s - s + tau)" + " ^ 12)" * 8 + "}}",
    "many polynomials": "{transfer: {y: u / (" + " + ".join(["(tau * s + gain) ^ 12"] * 100) + ")}}",
    "doubling input": build_definition_chain(40, "{0} + {0}"),
    "long chain": build_definition_chain(2000, "{0}"),
}


@pytest.mark.parametrize("plant", EXPANDING.values(), ids=EXPANDING)
def test_a_model_that_expands_without_bound_is_refused_quickly(tmp_path, plant):
    start_time = time.process_time()
    with pytest.raises(InputError, match=r"plant\.transfer.*limit of 300,000 terms"):
        load_plant_scenario(tmp_path, plant)
    assert time.process_time() - start_time < 3


@pytest.mark.parametrize(
    ("formula", "numerator", "denominator"),
    [
        ("u * (3 / (s - 1)) / (1 + 3 / (s - 1))", [3], [1, 2]),
        ("gain / (tau * s - 1) / (1 + (gain / tau) / (s - 1 / tau)) * u", [2], [8, 1]),
        ("(s ^ 2 - 0.49) / ((s - 0.7) * (s + 0.3) * (s + 1.1)) * u", [1, 0.7], [1, 1.4, 0.33]),
        ("(1 / (s * (s + 1))) / (1 + 1 / (s * (s + 1))) * u", [1], [1, 1, 1]),
    ],
)
def test_a_cancelled_unstable_factor_adds_no_state(tmp_path, formula, numerator, denominator):
    loaded = load_plant_scenario(tmp_path, f"{{transfer: {{y: {formula}}}}}")
    assert len(loaded.plant.states) == len(denominator) - 1
    expected = 3 * numerator[-1] / denominator[-1] + compute_linear_response(
        numerator, denominator, INPUTS - 3, 1
    )
    np.testing.assert_allclose(simulate_commands(loaded, INPUTS)[1][:-1, 0, 0], expected, atol=1e-4)


def test_terms_that_share_an_unstable_pole_share_its_state(tmp_path):
    formula = "u / (tau * s - 1) + gain * (s + 2) * exp(-2 * s) / ((tau * s - 1) * (s + 1)) * u"
    loaded = load_plant_scenario(tmp_path, f"{{transfer: {{y: {formula}}}}}")
    assert len(loaded.plant.states) == 2
    input_changes = INPUTS[:30] - 3
    expected = (
        -15
        + compute_linear_response([1], [8, -1], input_changes, 1)
        + compute_linear_response([2, 4], [8, 7, -1], input_changes, 1, 2)
    )
    np.testing.assert_allclose(simulate_commands(loaded, INPUTS[:30])[1][:-1, 0, 0], expected, rtol=1e-5)


def test_check_warns_of_an_unobservable_unstable_pole(tmp_path):
    def list_warnings(outputs):
        plant = f"""
  state_space: {{states: [a, b], inputs: [u], outputs: [y],
                A: [[0.1, 0], [0, -0.2]], B: [[1], [1]], C: [{outputs}]}}"""
        return [
            warning
            for warning in check(load_plant_scenario(tmp_path, plant))["warnings"]
            if "pole" in warning
        ]

    assert not list_warnings([0.01, 1])
    assert list_warnings([0, 1])[0].startswith("no sensor observes the unstable pole at 0.1 per second")
