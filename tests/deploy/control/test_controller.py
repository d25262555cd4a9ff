import numpy as np
import pytest
from scipy import signal

from bumpless.deploy.control.controller import Controller, ResidualPolicySpec
from bumpless.deploy.control.features import FeatureSpec
from bumpless.deploy.control.limiter import Limiter
from bumpless.plant.scenario.loader import apply_changes
from bumpless.plant.scenario.training_options import PidLoop
from bumpless.policies.baselines.linear_plant import linearize_plant
from bumpless.policies.baselines.lqr import LqrDesign
from bumpless.policies.baselines.pid import PidDesign
from bumpless.sims.closed_loop.rollout import LimitedController, run_episodes
from bumpless.sims.stage_resolver import resolve_stages
from support.plant_fixtures import LAG, create_plant_batch, load_scenario_text

ONE = np.ones((1, 1), np.float32)


def linearize_last_stage(scenario):
    return linearize_plant(scenario, resolve_stages(scenario)[-1], {})


@pytest.fixture
def plant(tmp_path):
    return linearize_last_stage(load_scenario_text(tmp_path, LAG))


def build_pid_law(plant, **settings):
    return PidDesign(plant, {"u": PidLoop(**settings)}).build_law({})


def run_controller(controller, readings, applied=2.5, authority=1.0, limit=lambda command, applied: command):
    """Commands and baselines against scripted readings, at a setpoint of 8."""
    memory, applied, rows = np.zeros((1, controller.memory_size), np.float32), applied * ONE, []
    for reading in readings:
        command, baseline, memory = controller(reading * ONE, 8 * ONE, applied, authority * ONE, memory)
        applied = limit(command, applied)
        rows.append((command.item(), baseline.item()))
    return np.array(rows).T


def build_residual_controller(plant, law, authority, action):
    trim = ResidualPolicySpec(authority=[authority], features=FeatureSpec.derive_from_settling_time(10))
    return Controller(plant.signal_spec, law, trim, lambda features: action * ONE)


def test_the_linear_model_is_the_exact_discretization(tmp_path):
    plant = linearize_last_stage(load_scenario_text(tmp_path, LAG, {"actuators.u.delay": 2}))
    assert plant.command_origin == pytest.approx([4])
    time = np.arange(1, 11)
    expected = 2 * (1 - np.exp(-np.maximum(time - 2, 0) / 5))
    assert plant.step_responses[:10, plant.measured, 0].ravel() == pytest.approx(expected, abs=1e-4)


def test_a_users_pid_is_the_isa_formula(plant):
    readings = 8 + 0.3 * np.sin(np.arange(40) / 3)
    law = build_pid_law(plant, gain=1.5, integral_time=4, derivative_time=2)
    kept = np.exp(-1 / 0.2)
    slope = signal.lfilter([1 - kept], [1, -kept], np.diff(readings, prepend=readings[0]))
    expected = 2.5 + 1.5 * (8 - readings + np.cumsum(8 - readings) / 4 - 2 * slope)
    assert run_controller(Controller(plant.signal_spec, law), readings)[0] == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("kind", ["pid", "lqr"])
def test_the_first_command_is_the_applied_one(plant, kind):
    law = build_pid_law(plant, gain=2, integral_time=4) if kind == "pid" else LqrDesign(plant).build_law({})
    commands, _ = run_controller(build_residual_controller(plant, law, 0.3, 1), [1.0] * 6, applied=7.25)
    assert commands[0] == 7.25
    assert commands[-1] != 7.25


def test_saturation_does_not_wind_the_integral_up(plant):
    commands, _ = run_controller(
        Controller(plant.signal_spec, build_pid_law(plant, gain=1, integral_time=4)), [0] * 1000 + [9.5] * 3
    )
    assert commands[999] == 10
    assert commands[1000] < 10


@pytest.mark.parametrize("action", [-1, 1])
def test_a_saturated_trim_stays_within_its_authority_and_is_not_soaked_up(plant, action):
    controller = build_residual_controller(plant, build_pid_law(plant, gain=1, integral_time=4), 0.2, action)
    commands, baselines = run_controller(controller, [8] * 1000, applied=5, limit=Limiter(plant.signal_spec))
    assert np.abs(commands - baselines).max() == pytest.approx(2)
    assert baselines == pytest.approx(5)


@pytest.mark.parametrize("trained", [0.2, 1])
def test_the_authority_input_scales_the_trim_and_cannot_widen_it(plant, trained):
    controller = build_residual_controller(plant, build_pid_law(plant, gain=1, integral_time=4), trained, 1)
    last = [run_controller(controller, [8] * 10, applied=5, authority=each)[0, -1] for each in (0, 0.5, 1, 7)]
    assert last == pytest.approx([5, 6, 7, 7] if trained < 1 else [5, 7.5, 10, 10])


def test_the_lqr_leaves_no_offset_on_plants_that_differ_from_its_model(plant):
    scenario = apply_changes(plant.scenario, {"goals.y.changes_every": None, "episode": 300})
    law = LqrDesign(plant).build_law({"bias noise": -4})
    traces = run_episodes(
        create_plant_batch(scenario, 20),
        LimitedController(Controller(plant.signal_spec, law), plant.signal_spec),
        True,
    ).traces
    assert np.abs(traces["error"][-1]).max() < 0.01
