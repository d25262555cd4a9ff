"""Equilibria and derivatives, whatever the units of the states."""

import numpy as np
import pytest

from bumpless.sims.closed_loop.equilibrium import solve_steady_state
from bumpless.sims.closed_loop.finite_differences import DerivativeError, JacobianEstimator
from bumpless.sims.closed_loop.randomization import build_nominal_episode
from support.plant_fixtures import LAG, create_plant_batch, load_scenario_text

VESSEL = """
period: 1 s
episode: 100 s
parameters: {per_bar: 1, per_metre: 1, leak: 0}
plant:
  states: {level: {start: per_metre}, pressure: {start: 2 * per_bar}}
  rates:
    level: 0.001 * (u * per_metre - leak * level ** 2 / per_metre)
    pressure: (3 * u * per_bar - pressure) / 5
actuators: {u: {range: [0, 2], start: 1, safe: 0}}
sensors: {y: {reads: level / per_metre, range: [0, 4]}}
"""


def create_estimator(scenario):
    plant_batch = create_plant_batch(scenario)
    return JacobianEstimator(scenario, plant_batch.physics, plant_batch.stage, 1), build_nominal_episode(
        scenario, plant_batch.physics
    )


@pytest.mark.parametrize(("per_bar", "per_metre"), [(1, 1), (1e5, 1), (1e8, 1e-3), (1e-6, 1e3), (1, 1e-9)])
def test_units_change_neither_the_equilibrium_nor_whether_one_exists(tmp_path, per_bar, per_metre):
    units = {"parameters.per_bar": per_bar, "parameters.per_metre": per_metre}
    assert not solve_steady_state(*create_estimator(load_scenario_text(tmp_path, VESSEL, units)))[1].any()
    state, is_converged = solve_steady_state(
        *create_estimator(load_scenario_text(tmp_path, VESSEL, units | {"parameters.leak": 0.25}))
    )
    assert is_converged.all()
    np.testing.assert_allclose(state[0], [2 * per_metre, 3 * per_bar], rtol=1e-6)


def test_a_derivative_is_one_sided_at_the_edge_of_the_domain_and_an_error_outside(tmp_path):
    estimator, episode = create_estimator(
        load_scenario_text(tmp_path, LAG, {"plant.rates.x": "-x / tau + (10 - u) ** 1.5 + u"})
    )
    stencil = estimator.evaluate_stencil(episode.parameters, np.array([[5.0, 10.0]]))
    np.testing.assert_allclose(
        stencil.compute_jacobian(stencil.next_state)[0, 0], [np.exp(-0.2), -5 * np.expm1(-0.2)], rtol=0.01
    )
    stencil = estimator.evaluate_stencil(episode.parameters, np.array([[5.0, 11.0]]))
    with pytest.raises(DerivativeError, match="has no finite value at x = 5, u = 11"):
        stencil.compute_jacobian(stencil.next_state)
