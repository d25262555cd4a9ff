"""One contract over every kind of simulator, on a 1 kg mass that slides."""

import numpy as np
import pytest

from bumpless.sims.simulator import Timing
from bumpless.sims.simulator_factory import compile_physics, get_backend
from support.plant_fixtures import CART, build_mechanism_scenario, load_scenario_text

SLIDING_MASS = """\
period: 10 ms
parameters: {mass: 1}
plant:
  states: {position: 0, speed: 0}
  rates: {position: speed, speed: force / mass}
actuators: {force: {range: [-9, 9], safe: 0}}
sensors: {x: {reads: position, range: [-9, 9]}, v: {reads: speed, range: [-9, 9]}}
"""


@pytest.fixture(params=["equations", "mujoco", "pybullet"])
def create_simulator(request, tmp_path):
    backend_name = request.param
    if backend_name == "pybullet":
        pytest.importorskip("pybullet")
    if backend_name == "equations":
        scenario = load_scenario_text(tmp_path, SLIDING_MASS)
    else:
        changes = {"parameters": {"cart.mass": {"value": 1}}}
        scenario = build_mechanism_scenario(
            tmp_path, CART, ["rail.effort"], ["rail.position", "rail.velocity"], changes=changes
        )

    def create_simulator(masses, speeds=0.0, substeps=10):
        plant_count = len(masses)
        timing = Timing(0.01 / substeps, substeps, 1)
        simulator = get_backend(backend_name).create_simulator(compile_physics(scenario), plant_count, timing)
        state = np.column_stack([np.zeros(plant_count), np.broadcast_to(speeds, plant_count)])
        simulator.reset(
            np.arange(plant_count), np.array(masses, dtype=float)[:, None], state, np.zeros((plant_count, 1))
        )
        return simulator

    return create_simulator


def apply_force(simulator, force, period_count):
    for _ in range(period_count):
        simulator.step(np.full((len(simulator.diverged), 1, 1), float(force)))
    return simulator.read()


@pytest.mark.parametrize("substeps", [1, 10])
def test_one_newton_for_one_second(create_simulator, substeps):
    position, speed = apply_force(create_simulator([1, 2], substeps=substeps), 1, 100).T
    assert speed == pytest.approx([1, 0.5], rel=1e-9)
    assert position == pytest.approx([0.5, 0.25], rel=0.011)


def test_a_coasting_mass_keeps_its_speed(create_simulator):
    assert apply_force(create_simulator([1, 1], speeds=[1, 150]), 0, 200)[:, 1] == pytest.approx(
        [1, 150], rel=1e-9
    )


def test_inputs_act_per_substep_and_can_be_traced(create_simulator):
    simulator = create_simulator([1])
    inputs = np.zeros((1, 10, 1))
    inputs[0, 6:] = 1
    assert simulator.step(inputs)[0, 0, 1] == pytest.approx(0.004)
    trace = simulator.step(inputs, trace=True)
    assert trace[0, :, 1] == pytest.approx(0.004 + 0.001 * np.cumsum(inputs))
    assert simulator.read() == pytest.approx(trace[:, -1])


def test_resetting_one_plant_leaves_the_others(create_simulator):
    simulator = create_simulator([1, 1, 1])
    apply_force(simulator, 1, 10)
    simulator.reset(np.array([1]), np.array([[4.0]]), np.array([[2.0, -1.0]]), np.zeros((1, 1)))
    assert simulator.state[1] == pytest.approx([2, -1])
    assert apply_force(simulator, 1, 10)[:, 1] == pytest.approx([0.2, -0.975, 0.2])


def test_divergence_flags_only_the_affected_plant_until_reset(create_simulator):
    simulator = create_simulator([1, 1, 1, 1], speeds=[1, 1, 1e12, 1])
    readings = apply_force(simulator, 0, 5)
    assert simulator.diverged.tolist() == [False, False, True, False]
    assert np.isfinite(readings).all()
    assert readings[[0, 1, 3], 0] == pytest.approx(0.05)
    simulator.reset(np.array([2]), np.ones((1, 1)), np.zeros((1, 2)), np.zeros((1, 1)))
    assert apply_force(simulator, 1, 1)[2, 1] == pytest.approx(0.01)
    assert not simulator.diverged.any()


@pytest.mark.parametrize("force", [1e30, np.nan])
def test_divergence_during_a_step_is_never_a_silent_reset(create_simulator, force):
    simulator = create_simulator([1, 1])
    simulator.step(np.array([force, 1.0]).reshape(2, 1, 1))
    assert apply_force(simulator, 1, 1)[1, 1] == pytest.approx(0.02)
    assert simulator.diverged.tolist() == [True, False]


def test_two_simulators_do_not_disturb_each_other(create_simulator):
    first, second = create_simulator([1]), create_simulator([1], substeps=1)
    for _ in range(10):
        apply_force(first, 1, 1)
        apply_force(second, -3, 1)
    del second
    assert apply_force(first, 1, 10)[0, 1] == pytest.approx(0.2)
