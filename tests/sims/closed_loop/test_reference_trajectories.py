"""The closed loop reproduces trajectories that its earlier implementation, in numba and torch, recorded."""

import json
from pathlib import Path

import numpy as np
import pytest

from bumpless.deploy.control.signal_spec import SignalSpec
from bumpless.plant.scenario.loader import apply_changes, load_scenario
from bumpless.policies.training.training_plan import TrainingPlan
from bumpless.policies.training.validation import build_trained_controller
from bumpless.sims.closed_loop.perturbed_batch import Perturbation, PerturbedPlantBatch
from bumpless.sims.closed_loop.plant_batch import PlantBatch
from bumpless.sims.closed_loop.rollout import LimitedController, run_episodes
from bumpless.sims.stage_resolver import resolve_stages
from support import trajectory_cases as cases
from support.plant_fixtures import LAG, force_tier, load_scenario_text

with np.load(Path(__file__).with_name("reference_trajectories.npz")) as archive:
    REFERENCE = dict(archive)
CONTROLLERS = json.loads(REFERENCE["controllers"].item())
# NAME.STAGE_INDEX. The reactor's rough stage is omitted: it amplifies float32 rounding, which depends on the
# processor, by a factor of 10,000.
CASES = [key.removesuffix(".traces") for key in REFERENCE if key.endswith(".traces")]


def create_batch(directory, name, stage_index):
    cases.write_series(directory)
    is_small = name in cases.SMALL_PLANTS
    scenario = (
        load_scenario_text(directory, LAG, cases.SMALL_PLANTS[name]) if is_small else load_scenario(name)
    )
    scenario = apply_changes(scenario, cases.build_short_hold_changes(scenario))
    stage = resolve_stages(scenario)[stage_index]
    if name != "perturbed":
        return scenario, PlantBatch(scenario, stage, cases.EPISODE_COUNT, cases.SEED)
    perturbations = [Perturbation(*row) for row in cases.PERTURBATIONS]
    return scenario, PerturbedPlantBatch(
        scenario, stage, perturbations, cases.EPISODE_COUNT, cases.SEED, cases.PIVOT
    )


def build_controller(name, signal_spec):
    law, residual_policy = CONTROLLERS[name]["law"], CONTROLLERS[name]["residual_policy"]
    task = {"interface": signal_spec, "baseline": law, "trim": residual_policy}
    exploration = [0.1] * len(signal_spec.actuators)
    plan = TrainingPlan(task=task, incumbent=law, fallback=law, settling=20, exploration=exploration)
    actor = plan.create_actor()
    cases.set_fixed_weights(actor)
    return build_trained_controller(plan.task, actor)


def assert_reproduced(directory, case, is_stateful=False):
    name, stage_index = case.split(".")
    scenario, plant_batch = create_batch(directory, name, int(stage_index))
    signal_spec, rollouts = SignalSpec.from_scenario(scenario), []
    controller = build_controller(name, signal_spec)
    for _ in range(2):
        control = LimitedController(controller, signal_spec)
        control = control.__call__ if is_stateful else control
        rollouts.append(run_episodes(plant_batch, control, True, cases.PERIOD_COUNT))
        plant_batch.reset(None if name == "perturbed" else cases.RESET_MASK)
    for part, actual in zip(("traces", "scores"), cases.summarize_rollouts(rollouts), strict=True):
        expected = REFERENCE[f"{case}.{part}"]
        # The controller rounds to float32, so the tolerance is relative to each column's magnitude.
        scales = np.abs(expected).max(axis=(0, 1)) + 1e-3
        np.testing.assert_allclose(actual / scales, expected / scales, rtol=0, atol=1e-4, err_msg=part)


def test_every_small_plant_has_a_reference():
    assert {f"{name}.-1" for name in cases.SMALL_PLANTS} <= set(CASES)


@pytest.mark.parametrize("case", CASES)
def test_the_interpreted_loop_reproduces_the_reference(tmp_path, monkeypatch, case):
    force_tier(monkeypatch, is_compiled=False)
    assert_reproduced(tmp_path, case)


@pytest.mark.parametrize(
    "case",
    [
        "all_instruments.-1",
        "all_delays.-1",
        "perturbed.-1",
        "wrapped_angle.-1",
        "pump_station.1",
        "quadruple_tank.1",
    ],
)
def test_the_compiled_loop_reproduces_the_reference(tmp_path, monkeypatch, case):
    force_tier(monkeypatch, is_compiled=True)
    assert_reproduced(tmp_path, case)


def test_the_compiled_step_reproduces_the_reference_under_a_stateful_controller(tmp_path, monkeypatch):
    force_tier(monkeypatch, is_compiled=True)
    assert_reproduced(tmp_path, "all_instruments.-1", is_stateful=True)
