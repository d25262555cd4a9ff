"""Plants whose actuators have levels: their keys, their baseline, and the algorithms that support them."""

import itertools
from pkgutil import resolve_name

import numpy as np
import pytest
import torch

from bumpless import api
from bumpless.deploy.control.controller import Controller
from bumpless.deploy.policy_file import PolicyFile
from bumpless.plant.errors import InputError
from bumpless.plant.scenario.algorithm_registry import ALGORITHMS
from bumpless.policies.export.onnx_exporter import export_policy
from bumpless.policies.rl.algorithms import build_learner
from bumpless.policies.rl.learner import LearnerSettings
from bumpless.policies.run_directory import RunDirectory
from bumpless.policies.training.training_plan import build_training_plan
from bumpless.policies.training.validation import Validator, build_trained_controller
from bumpless.sims.closed_loop.expected_cost import ExpectedCost
from bumpless.sims.closed_loop.rl_environment import RlEnvironment
from bumpless.sims.closed_loop.rollout import LimitedController, run_episodes
from bumpless.sims.stage_resolver import resolve_stages
from bumpless.sims.step_response import measure_step_responses
from support.plant_fixtures import LAG, create_plant_batch, load_scenario_text

RELAY = {
    "actuators.u": {"range": None, "levels": [0, 4, 10], "start": [0, 4], "min_on": 2, "min_off": 3},
    "parameters.tau": 20,
    "training.effort": 0.2,
}


def declare_thresholds(on_at, off_at):
    switches = {"u": {"on_at": on_at, "off_at": off_at}}
    return {"baseline": {"type": "hysteresis", "retune": False, "switches": switches}}


def build_relay_plan(directory, changes=None):
    torch.manual_seed(0)
    scenario = load_scenario_text(directory, LAG, RELAY | (changes or {}))
    stage = resolve_stages(scenario)[-1]
    return scenario, stage, build_training_plan(scenario, stage)


def run_rollout(scenario, plan, controller=None):
    controller = controller or Controller(plan.task.interface, plan.incumbent)
    return run_episodes(
        create_plant_batch(scenario, 400, seed=9),
        LimitedController(controller, plan.task.interface),
        record=True,
    )


@pytest.fixture(scope="module")
def mistuned_relay(tmp_path_factory):
    return build_relay_plan(tmp_path_factory.mktemp("poor"), declare_thresholds([-2, -4], [3, 2]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actuators.v": {"range": [0, 1], "safe": 0}}, "actuators.v: is continuous, but u has `levels`"),
        ({"training.algorithm": "sac"}, "sac cannot train actuators with `levels`; use ppo"),
        ({"training.authority": "30%"}, "commands them directly"),
        ({"training.polish": True}, "follows gradients"),
        ({"baseline": "pid"}, "pid cannot run actuators with `levels`; use hysteresis"),
        ({"actuators.u.levels": [1, 1]}, "two or more different values"),
        ({"actuators.u.safe": 2}, r"safe: must be one of the levels \[0.0, 4.0, 10.0\]"),
        ({"actuators.u.max_rate": 2}, "max_rate: does not go with `levels`"),
        ({"actuators.u.min_on": 11}, "over a quarter of the `episode`"),
        ({"actuators.u.levels": list(range(300))}, "more than 256 combinations"),
        (declare_thresholds(-1, 1), "needs 2 value"),
        (declare_thresholds([-1, 2], [1, 1]), "must be above `on_at` for every step, or below"),
    ],
)
def test_options_incompatible_with_levels_are_rejected(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        load_scenario_text(tmp_path, LAG, RELAY | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"training.algorithm": "dqn"}, "dqn cannot train continuous actuators"),
        ({"baseline": "hysteresis"}, "hysteresis cannot run continuous actuators"),
        ({"actuators.u.min_on": 3}, "needs `levels`"),
    ],
)
def test_options_that_need_levels_are_rejected_without_them(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        load_scenario_text(tmp_path, LAG, changes)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_registered_algorithm_has_a_builder(name):
    assert callable(resolve_name(ALGORITHMS[name].builder_path))


def test_episodes_start_on_a_level_and_on_and_off_are_aliases_of_1_and_0(tmp_path):
    assert set(create_plant_batch(load_scenario_text(tmp_path, LAG, RELAY), 64).applied.ravel()) == {0, 4}
    text = LAG.replace("range: [0, 10], start: 2.5, safe: 0", "levels: [off, on], start: ON, safe: off")
    relay = load_scenario_text(tmp_path, text).actuators["u"]
    assert (relay.levels, relay.range, relay.start, relay.safe) == ((0, 1), (0, 1), (1, 1), 0)


def test_the_step_response_is_that_of_one_step_between_levels(tmp_path):
    scenario = load_scenario_text(tmp_path, LAG, RELAY)
    response = measure_step_responses(scenario, resolve_stages(scenario)[-1])["u"]
    assert np.ravel(response.change) == pytest.approx(2 * 4 * (1 - np.exp(-np.arange(1, 41) / 20)), abs=1e-3)


def test_declared_thresholds_are_readings_for_a_band(tmp_path):
    band = {"goals.y": {"setpoint": None, "changes_every": None, "band": [4, 12]}, "episode": 200}
    scenario, _, plan = build_relay_plan(
        tmp_path, band | declare_thresholds([5.5, 3], [6.5, 4]) | {"actuators.u.min_off": 0}
    )
    traces = run_rollout(scenario, plan).traces
    moved, reading = (traces["command"] - traces["applied"])[5:], traces["measured"][5:]
    assert 5.4 < reading[moved > 0].max() <= 5.5
    assert 6.5 <= reading[moved < 0].min() < 6.6


def test_tuning_finds_the_direction_and_no_threshold_on_a_grid_does_better(tmp_path):
    # The relay cools, and has no effect below its upper level.
    cooler = {"plant.rates.x": "(20 - 8 * gain * (u > 9) - x) / tau", "actuators.u.levels": [0, 10]}
    cooler |= {"actuators.u.start": 0, "actuators.u.move_cost": 10}
    scenario, _, plan = build_relay_plan(tmp_path, cooler)
    tuned, switch = run_rollout(scenario, plan).cost.mean(), plan.incumbent.switches["u"]
    assert switch.sign == -1
    for off, gap in itertools.product(np.linspace(-1.2, 0.4, 5), (0.1, 0.4, 0.8, 1.6)):
        other = switch.model_copy(update={"on": [off + gap], "off": [off]})
        law = plan.incumbent.model_copy(update={"switches": {"u": other}})
        assert tuned < 1.01 * run_rollout(scenario, plan, Controller(plan.task.interface, law)).cost.mean()


@pytest.mark.parametrize(("algorithm", "iterations"), [("ppo", 7), ("trpo", 6), ("dqn", 30), ("qrdqn", 30)])
def test_every_algorithm_costs_less_than_mistuned_thresholds(mistuned_relay, algorithm, iterations):
    scenario, stage, plan = mistuned_relay
    task, actor = RlEnvironment(plan.task, create_plant_batch(scenario, 128)), plan.create_actor()
    learner = build_learner(
        algorithm, task, actor, LearnerSettings(plan.horizon_periods, plan.exploration, 0, "cpu")
    )
    validate = Validator(scenario, stage, plan.task, Controller(plan.task.interface, plan.incumbent))
    assert validate(actor).cost == validate.baseline.cost
    for iteration in range(iterations):
        learner.run_iteration(task, 1 - iteration / iterations)
    assert validate(actor).cost < 0.75 * validate.baseline.cost


def test_the_file_alone_gives_only_levels_and_keeps_the_minimum_times(mistuned_relay):
    scenario, stage, plan = mistuned_relay
    actor = plan.create_actor()
    # The actor always selects the level furthest from the applied one, which is the second feature.
    actor.last.weight.data[:, 1 - actor.feature_count] = torch.tensor([1e3, 0, -1e3])
    file = PolicyFile.from_bytes(export_policy(scenario, stage, plan, actor))
    assert file.list_integrity_errors() == []
    plant_batch, memory, commands = (
        create_plant_batch(scenario, 64),
        np.zeros((64, file.memory_size), np.float32),
        [],
    )
    commands.append(plant_batch.applied)
    for _ in range(40):
        command, _, memory = file(
            plant_batch.measured, plant_batch.setpoint, plant_batch.applied, np.ones((64, 1), "f"), memory
        )
        plant_batch.step(command)
        commands.append(command)
    assert set(np.ravel(commands)) == {0, 4, 10}
    moves = np.diff(commands, axis=0)[..., 0]
    up, down = moves > 0, moves < 0
    assert (down[:2].any(), up[:3].any()) == (False, False)
    assert [(up[:-gap] & down[gap:]).any() for gap in (1, 2)] == [False, True]
    assert [(down[:-gap] & up[gap:]).any() for gap in (1, 2, 3)] == [False, False, True]


def test_a_nan_weight_gives_a_nan_command(mistuned_relay):
    scenario, _, plan = mistuned_relay
    actor, plant_batch = plan.create_actor(), create_plant_batch(scenario)
    actor.first.weight.data[0, 0] = np.nan
    controller = build_trained_controller(plan.task, actor)
    memory = np.ones((1, controller.memory_size), np.float32)
    assert np.isnan(
        controller(plant_batch.measured, plant_batch.setpoint, plant_batch.applied, np.ones((1, 1)), memory)[
            0
        ]
    )


def test_the_expected_cost_is_the_part_that_depends_on_the_disturbances(tmp_path):
    changes = {"disturbances.d": {"range": [1, 3], "changes_every": 5}, "costs.bill": "2 + d * d"}
    plant_batch = create_plant_batch(load_scenario_text(tmp_path, LAG, changes | {"goals.y.weight": 0}), 32)
    expected = ExpectedCost.fit_under_control(plant_batch, lambda plant_batch: (plant_batch.applied, None))
    disturbances = plant_batch.state.disturbances
    assert expected(plant_batch.scenario, disturbances) == pytest.approx(2 + disturbances[:, 0] ** 2)


def test_a_whole_run_on_a_series_is_self_contained(tmp_path):
    api.new(tmp_path / "mine", "pump_station")
    changes = {"training.effort": 0.01, "episode": "6 h"}
    report = api.run(tmp_path / "mine", tmp_path / "run", algorithm="qrdqn", changes=changes)
    assert (report["baseline"]["type"], report["polish"]) == ("hysteresis", None)
    assert (report["rehearsal"]["tripped"], report["rehearsal"]["limited_cycles"]) == (False, 0)
    assert "pump1 starts per episode" in (tmp_path / "run/report.html").read_text("utf-8")
    series = tmp_path / "mine/pump_station.csv"
    series.write_text(series.read_text().replace("0.161", "0.162"))
    with pytest.raises(InputError, match="other `series` settings"):
        api.train(tmp_path / "mine", tmp_path / "run", resume=True)
    assert RunDirectory(tmp_path / "run").load_scenario().disturbances["demand"].range == (39, 249)
