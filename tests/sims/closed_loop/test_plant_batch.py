import math

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from bumpless.plant.errors import InputError
from bumpless.plant.scenario.loader import apply_changes, load_scenario
from bumpless.sims.closed_loop.plant_batch import PlantBatch
from bumpless.sims.stage_resolver import resolve_stages
from support.plant_fixtures import LAG, create_plant_batch, load_scenario_text, simulate_constant_command


def test_the_four_tanks_agree_with_scipy():
    constant_disturbance = {"disturbances.draw": {"range": 0.5, "changes_every": None}}
    plant_batch = create_plant_batch(
        load_scenario(
            "quadruple_tank", constant_disturbance | {f"actuators.pump{i}.delay": 0 for i in (1, 2)}
        )
    )
    parameters, start = (
        dict(zip(plant_batch.physics.nominal, plant_batch.parameters[0], strict=True)),
        plant_batch.state.simulator.state[0].copy(),
    )

    def compute_rates(_, h):
        q = [parameters[f"outlet{i + 1}"] * math.sqrt(2 * 981 * h[i]) for i in range(4)]
        left, right = 4 * parameters["gain1"], 2 * parameters["gain2"]
        return [
            (q[2] - q[0] + parameters["split1"] * left - 0.5) / 28,
            (q[3] - q[1] + parameters["split2"] * right) / 32,
            ((1 - parameters["split2"]) * right - q[2]) / 28,
            ((1 - parameters["split1"]) * left - q[3]) / 32,
        ]

    simulate_constant_command(plant_batch, [4, 2], 40)
    assert plant_batch.state.simulator.state[0] == pytest.approx(
        solve_ivp(compute_rates, (0, 200), start, rtol=1e-10, atol=1e-12).y[:, -1], 1e-6
    )


def test_a_state_stops_at_its_limit(tmp_path):
    scenario = load_scenario_text(tmp_path, LAG, {"plant.states.x.min": 0, "plant.rates.x": "-sqrt(x)"})
    plant_batch = create_plant_batch(scenario, 4)
    assert simulate_constant_command(plant_batch, 0, 10)[-1] == pytest.approx(0)
    assert not plant_batch.diverged.any()


def test_stiff_equations_get_a_step_that_resolves_them(tmp_path):
    scenario = load_scenario_text(tmp_path, LAG, {"parameters.tau": 0.01, "parameters.gain.vary": None})
    for stage in resolve_stages(scenario):
        assert simulate_constant_command(PlantBatch(scenario, stage, 1, 0), 3, 2)[-1] == pytest.approx(
            6, rel=1e-3
        )


def test_equations_that_give_nan_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"plant\.rates: .*NaN"):
        resolve_stages(load_scenario_text(tmp_path, LAG, {"plant.rates.x": "sqrt(-x)"}))


def test_randomization_never_compounds():
    plant_batch = create_plant_batch(
        load_scenario("gantry_crane", {"parameters.load.mass.vary": [66, 66], "plant.start": None}), 2
    )
    first = simulate_constant_command(plant_batch, 100, 5)
    for _ in range(100):
        plant_batch.reset()
    plant_batch.reseed(0)
    assert (plant_batch.parameters[:, 0] == 66).all()
    assert (simulate_constant_command(plant_batch, 100, 5) == first).all()


@pytest.mark.parametrize(("name", "stage"), [("quadruple_tank", 1), ("gantry_crane", 0), ("gantry_crane", 1)])
def test_each_randomized_parameter_fills_its_range_and_changes_the_motion(name, stage):
    scenario = load_scenario(name)
    plant_batch = PlantBatch(scenario, resolve_stages(scenario)[stage], 64, 0)
    command = plant_batch.applied + 0.2 * np.ptp(
        [actuator.range for actuator in scenario.actuators.values()], axis=1
    )
    sampled_parameters, reference_response = (
        plant_batch.parameters.copy(),
        simulate_constant_command(plant_batch, command, 20),
    )
    for column, (parameter, (low, high)) in enumerate(plant_batch.physics.bounds.items()):
        if low < high:
            assert low <= sampled_parameters[:, column].min() < sampled_parameters[:, column].max() <= high
            assert np.ptp(sampled_parameters[:, column]) > 0.8 * (high - low)
            fixed = apply_changes(scenario, {"parameters": {parameter: {"vary": [low, low]}}})
            assert (
                np.abs(
                    simulate_constant_command(PlantBatch(fixed, plant_batch.stage, 64, 0), command, 20)
                    - reference_response
                ).max()
                > 1e-3
            )


def test_copies_run_identical_episodes_under_different_commands():
    plant_batch = create_plant_batch(load_scenario("quadruple_tank"), 12, copy_count=3)
    for _ in range(120):
        plant_batch.step(np.repeat([[3.0, 3], [3, 3], [2, 4]], 4, axis=0))
        assert (plant_batch.measured[:4] == plant_batch.measured[4:8]).all()
        assert (plant_batch.setpoint[:4] == plant_batch.setpoint[8:]).all()
    assert len(np.unique(plant_batch.measured[:4, 0])) == 4


def test_setpoints_change_at_random_times_with_the_mean_interval(tmp_path):
    plant_batch = create_plant_batch(load_scenario_text(tmp_path, LAG), 200)
    setpoints = simulate_constant_command(plant_batch, 2, 400, "setpoint")[:, :, 0]
    changes = np.diff(setpoints, axis=0) != 0
    assert changes[100:].mean() == pytest.approx(1 / 20, rel=0.03)
    assert len(np.unique(changes.argmax(axis=0))) > 15
    assert (setpoints.min(), setpoints.max()) == pytest.approx((4, 12), abs=0.05)


def test_the_cost_is_the_documented_sum(tmp_path):
    changes = {"goals.y": {"weight": 3, "setpoint": 9, "changes_every": None}, "costs.energy": "0.5 * u"}
    changes |= {"actuators.u": {"move_cost": 4, "delay": 0.5}, "sensors.y.noise": 1}
    plant_batch = create_plant_batch(load_scenario_text(tmp_path, LAG, changes))
    cost = plant_batch.step(np.array([[4.5]]))
    assert cost == pytest.approx(3 * abs(9 - plant_batch.truth[0]) / 0.1 + 4 * 2 / 10 + 0.5 * 3.5)


def test_bands_truths_and_angles_give_the_right_errors(tmp_path):
    changes = {
        "plant.rates.x": "0",
        "plant.states.x.start": 350,
        "derived.double": "2 * y",
        "sensors.y.range": [0, 999],
    }
    changes["sensors.angle"] = {"reads": "x", "unit": "deg", "range": [-180, 180], "wraps": True}
    changes["goals"] = {
        "y": None,
        "angle": {"setpoint": 10, "tolerance": 1},
        "double": {"band": [600, 690], "tolerance": 1},
        "hidden": {"truth": "x / 7", "band": [0, 60], "tolerance": 1},
    }
    plant_batch = create_plant_batch(load_scenario_text(tmp_path, LAG, changes))
    assert plant_batch.step(plant_batch.applied) == pytest.approx(30)
    assert plant_batch.errors[0] == pytest.approx([20, -10, 0])
    assert plant_batch.measured[0] == pytest.approx([350, -10])


def test_a_profile_respects_its_limits_and_reaches_its_target(tmp_path):
    profile = {"between": [4, 12], "max_speed": 0.5, "max_acceleration": 0.1}
    plant_batch = create_plant_batch(
        load_scenario_text(tmp_path, LAG, {"goals.y": {"setpoint": profile, "changes_every": None}}), 50
    )
    position, speed, acceleration = np.moveaxis(
        simulate_constant_command(plant_batch, 0, 30, "setpoint"), -1, 0
    )
    assert (np.abs(speed).max(), np.abs(acceleration).max()) == pytest.approx((0.5, 0.1))
    assert np.diff(position, axis=0) == pytest.approx(speed[:-1] + acceleration[:-1] / 2, abs=1e-5)
    assert position[-1] == pytest.approx(plant_batch.schedules._targets.values[:, 0])


def test_a_steady_start_is_the_equilibrium_of_the_drawn_parameters(tmp_path):
    changes = {"plant.start": "steady", "plant.rates.x": "gain * delay(u, 2) - sqrt(x)"}
    plant_batch = create_plant_batch(load_scenario_text(tmp_path, LAG, changes), 200)
    assert plant_batch.truth[:, 0] == pytest.approx((2.5 * plant_batch.parameters[:, 0]) ** 2)


def test_a_loop_in_the_plc_is_part_of_the_plant(tmp_path):
    loop = {"measures": "x", "setpoint": "u", "gain": 0.5, "integral_time": 5, "range": [-50, 50], "start": 0}
    changes = {"plant.loops.valve": loop, "plant.rates.x": "(2 * valve - x) / 5", "plant.states.x.start": 0}
    # The integral time cancels the plant's lag, which leaves one of 5 s.
    assert simulate_constant_command(create_plant_batch(load_scenario_text(tmp_path, LAG, changes)), 1, 5)[
        -1
    ] == pytest.approx(1 - math.exp(-1))
    stuck = changes | {"plant.loops.valve.stiction": 40, "actuators.u.start": 0}
    assert (
        simulate_constant_command(create_plant_batch(load_scenario_text(tmp_path, LAG, stuck)), 1, 5)[-1] == 0
    )


def test_a_stage_can_override_the_plant(tmp_path):
    overrides = {"plant.states.z": 0, "plant.rates": {"z": "1", "x": "z"}}
    changes = {"plant.states.x.start": 0, "stages": [{"name": "a"}, {"name": "b", "overrides": overrides}]}
    assert simulate_constant_command(create_plant_batch(load_scenario_text(tmp_path, LAG, changes)), 0, 4)[
        -1
    ] == pytest.approx(8)


def test_a_balanced_start_sets_the_actuator_that_an_integrator_needs(tmp_path):
    changes = {"plant.rates.x": "gain * u - draw", "disturbances.draw": {"range": [2, 10]}}
    with pytest.raises(InputError, match=r"for \d+% of the draws.*`start: balanced`"):
        create_plant_batch(load_scenario_text(tmp_path, LAG, changes | {"plant.start": "steady"}))
    plant_batch = create_plant_batch(
        load_scenario_text(tmp_path, LAG, changes | {"plant.start": "Balanced"}), 200, copy_count=2
    )
    start = plant_batch.truth.copy()
    assert plant_batch.applied[:, 0] == pytest.approx(
        plant_batch.inputs[:, 1] / plant_batch.parameters[:, 0], rel=1e-5
    )
    assert (start.min(), start.max()) == pytest.approx((4, 12), abs=0.5)
    assert start[:100].tolist() == start[100:].tolist()
    plant_batch.step(plant_batch.applied)
    assert plant_batch.truth == pytest.approx(start, abs=1e-5)
