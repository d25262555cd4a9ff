import numpy as np
import pytest
from scipy.optimize import differential_evolution

from bumpless.deploy.control.controller import Controller
from bumpless.plant.scenario.training_options import PidLoop
from bumpless.policies.baselines.linear_plant import linearize_plant
from bumpless.policies.baselines.lqr import LqrDesign
from bumpless.policies.baselines.pid import PidDesign
from bumpless.policies.baselines.tuning import tune_baselines
from bumpless.policies.training.training_plan import TrainingPlan
from bumpless.sims.closed_loop.rl_environment import RlEnvironmentSpec
from bumpless.sims.closed_loop.rollout import LimitedController, run_episodes
from bumpless.sims.stage_resolver import resolve_stages
from support.plant_fixtures import LAG, create_plant_batch, load_scenario_text

DELAYED = {"actuators.u.delay": [1, 2], "training.effort": 0.15}


def tune_on_last_stage(scenario):
    return tune_baselines(scenario, resolve_stages(scenario)[-1], seed=0)


def measure_mean_cost(scenario, signal_spec, law):
    return run_episodes(
        create_plant_batch(scenario, 200, seed=99),
        LimitedController(Controller(signal_spec, law), signal_spec),
    ).cost.mean()


def test_the_default_baseline_is_at_least_as_good_as_the_best_pi(tmp_path):
    scenario = load_scenario_text(tmp_path, LAG, DELAYED)
    plant, plant_batch = (
        linearize_plant(scenario, resolve_stages(scenario)[-1], {}),
        create_plant_batch(scenario, 200),
    )

    def compute_pi_cost(gains):
        law = PidDesign(plant, {"u": PidLoop(gain=gains[0], integral_time=gains[1])}).build_law({})
        plant_batch.reseed(99)
        return run_episodes(
            plant_batch, LimitedController(Controller(plant.signal_spec, law), plant.signal_spec)
        ).cost.mean()

    best = differential_evolution(
        compute_pi_cost, [(0.05, 3), (1, 30)], popsize=5, maxiter=10, polish=False, rng=0
    ).fun
    baselines = tune_on_last_stage(scenario)
    assert measure_mean_cost(scenario, baselines.signal_spec, baselines.reference_law) < best


@pytest.mark.parametrize("kind", ["pid", "lqr"])
def test_a_measured_disturbance_is_fed_forward(tmp_path, kind):
    changes = DELAYED | {"baseline.type": kind, "plant.rates.x": "(gain * u - x + delay(load, 3)) / tau"}
    changes |= {"disturbances.load": {"range": [-2, 2], "changes_every": 15}, "episode": 100}
    changes |= {"goals.y": {"setpoint": 5, "changes_every": None}, "plant.states.x.start": 5}
    costs = []
    for sensor in ({}, {"sensors.felt": {"reads": "load", "range": [-5, 5]}}):
        scenario = load_scenario_text(tmp_path, LAG, changes | sensor)
        baselines = tune_on_last_stage(scenario)
        costs.append(measure_mean_cost(scenario, baselines.signal_spec, baselines.reference_law))
    assert costs[1] < 0.6 * costs[0]


@pytest.mark.parametrize("kind", ["pid", "lqr"])
def test_an_unstable_plant_with_a_reversed_sign_is_stabilized(tmp_path, kind):
    changes = {"plant.rates.x": "(x - gain * u) / tau", "baseline.type": kind, "training.effort": 0.1}
    scenario = load_scenario_text(
        tmp_path, LAG, changes | {"goals.y": {"setpoint": 8, "changes_every": None}}
    )
    baselines = tune_on_last_stage(scenario)
    control = LimitedController(
        Controller(baselines.signal_spec, baselines.reference_law), baselines.signal_spec
    )
    assert (
        np.abs(run_episodes(create_plant_batch(scenario, 50), control, record=True).traces["error"][-1]).max()
        < 0.1
    )


def test_declared_gains_are_the_reference_and_fallback_and_the_base_law_is_retuned(tmp_path):
    loops = {"u": {"goal": "y", "gain": 0.05, "integral_time": "10 s"}}
    scenario = load_scenario_text(tmp_path, LAG, DELAYED | {"baseline": {"type": "pid", "loops": loops}})
    signal_spec, reference_law, base_law, fallback = tune_on_last_stage(scenario)
    assert (reference_law.gains["u"]["gain"], reference_law.gains["u"]["integral_time"]) == (0.05, 10)
    assert fallback == reference_law
    assert measure_mean_cost(scenario, signal_spec, base_law) < 0.6 * measure_mean_cost(
        scenario, signal_spec, reference_law
    )


def test_an_expression_is_used_as_written(tmp_path):
    scenario = load_scenario_text(
        tmp_path, LAG, {"baseline": {"type": "expression", "u": "y.setpoint / 2 + 0.5 * y.error"}}
    )
    baselines = tune_on_last_stage(scenario)
    control = LimitedController(
        Controller(baselines.signal_spec, baselines.reference_law), baselines.signal_spec
    )
    last = {
        name: trace[-1]
        for name, trace in run_episodes(create_plant_batch(scenario, 5), control, True).traces.items()
    }
    assert last["command"] == pytest.approx(last["setpoint"] - 0.5 * last["measured"], abs=1e-5)


def test_a_baseline_that_can_trip_stays_the_reference_and_gets_a_lower_risk_fallback(tmp_path):
    tight = {"parameters.gain.vary": "50%", "goals.y.setpoint": [4, 9], "limits.y.trip": [0, 9.3]}
    scenario = load_scenario_text(tmp_path, LAG, DELAYED | tight | {"training.effort": 0.4})
    signal_spec, reference_law, base_law, fallback = tune_on_last_stage(scenario)
    reference_rollout, fallback_rollout = (
        run_episodes(
            create_plant_batch(scenario, 4000, 99),
            LimitedController(Controller(signal_spec, law), signal_spec),
        )
        for law in (reference_law, fallback)
    )
    assert fallback_rollout.failed.sum() < reference_rollout.failed.sum() / 3
    assert reference_rollout.cost.mean() < fallback_rollout.cost.mean()
    assert base_law == reference_law
    task = RlEnvironmentSpec.model_construct(baseline=base_law)
    baseline_only = TrainingPlan.model_construct(
        task=task, incumbent=reference_law, fallback=fallback
    ).build_baseline_only_plan(scenario)
    assert baseline_only.task.baseline == baseline_only.incumbent == fallback


def test_a_baseline_that_cannot_trip_is_its_own_fallback(tmp_path):
    baselines = tune_on_last_stage(load_scenario_text(tmp_path, LAG, DELAYED))
    assert baselines.fallback_law == baselines.reference_law


@pytest.mark.parametrize("spring", [0, 2])
def test_an_lqr_is_unaffected_by_angle_wraparound(tmp_path, spring):
    changes = {
        "period": 0.05,
        "episode": 5,
        "plant.states": {"x": {"start": 0}, "v": 0},
        "plant.rates": {"x": "v", "v": f"20 * u - v - {spring} * sin(x * pi / 180)"},
        "actuators.u": {"range": [-10, 10], "start": 0},
        "sensors.y": {"unit": "deg", "range": [-180, 180], "wraps": True},
        "goals.y": {"setpoint": [-180, 180], "changes_every": None},
    }
    plant = linearize_plant(
        scenario := load_scenario_text(tmp_path, LAG, changes), resolve_stages(scenario)[-1], {}
    )
    law = LqrDesign(plant).build_law({"bias noise": -4})

    def simulate_commands(start):
        goal = {"setpoint": (start + 20 + 180) % 360 - 180, "changes_every": None}
        episode = {"plant.states.x": {"start": start}, "goals.y": goal}
        plant_batch = create_plant_batch(load_scenario_text(tmp_path, LAG, changes | episode))
        traces = run_episodes(
            plant_batch, LimitedController(Controller(plant.signal_spec, law), plant.signal_spec), True
        ).traces
        assert abs(traces["error"][-1]) < 0.1
        return traces["command"].ravel()

    with_wraparound, without_wraparound = simulate_commands(170), simulate_commands(150)
    np.testing.assert_allclose(with_wraparound, without_wraparound, atol=0.5 if spring else 1e-2)


def test_a_retuned_pid_feeds_forward_from_a_disturbance_read_through_a_definition(tmp_path):
    changes = {
        "disturbances.load": {"range": [-2, 2]},
        "plant.define": {"drawn": "2 * load", "net": "u - drawn"},
    }
    changes |= {"plant.rates.x": "(gain * u - x - drawn) / tau", "parameters.gain.vary": None}
    changes |= {f"sensors.{name}": {"reads": name, "range": [-15, 15]} for name in ("drawn", "net")}
    scenario = load_scenario_text(tmp_path, LAG, changes)
    design = PidDesign(linearize_plant(scenario, resolve_stages(scenario)[-1], {}), {})
    feedforward = design.build_law(design.get_initial_guesses()[0]).gains["u"]["feedforward"]
    assert feedforward["drawn"] == pytest.approx(1 / 2, rel=1e-3)
    assert "net" not in feedforward
