"""A fit's open-loop simulation, against the closed loop and against closed-form responses."""

import math

import numpy as np
import pytest

from bumpless.plant.scenario.loader import load_scenario
from bumpless.sims.closed_loop.plant_batch import PlantBatch
from bumpless.sims.fitting.decision_variables import DecisionSpace
from bumpless.sims.fitting.open_loop_simulation import OpenLoopSimulation
from bumpless.sims.fitting.parameter_layout import DEFAULT_PRIOR_STD, ParameterLayout
from bumpless.sims.fitting.windows import LogSegment, split_windows
from bumpless.sims.stage_resolver import resolve_stages
from support.fitting_fixtures import OVEN, generate_steps, write_file


def load_oven(directory, changes):
    stages = [{"name": "only", "step": "0.25 s"}]
    return load_scenario(write_file(directory / "oven.yaml", OVEN), {"stages": stages, **changes})


def compute_errors(scenario, commands, readings, gains):
    """Return [gains, rows]: the simulated temperature minus `readings`, from an initial command of 0."""
    layout = ParameterLayout(scenario, resolve_stages(scenario)[-1], scenario.period, DEFAULT_PRIOR_STD)
    time = np.arange(len(commands)) * scenario.period
    windows = split_windows([LogSegment(0, True, time, commands[:, None], readings[:, None])], math.inf)
    space = DecisionSpace(layout, windows)
    value_rows = space.build_rows(np.tile(space.guess, (len(gains), 1)))
    value_rows[:, :, layout.state_slots] = 22
    value_rows[:, 0, layout.slot_names.index("gain")] = gains
    return OpenLoopSimulation(layout, windows).compute_errors(value_rows)[..., 0]


@pytest.mark.parametrize(
    ("instrument", "settings", "tolerance"),
    [
        ("actuators.heater", {"delay": 3.25, "lag": 5, "deadband": 4, "stiction": 15, "backlash": 6}, 1e-4),
        # The closed loop holds a sensor's input over each substep, which advances it by half a substep.
        ("sensors.temperature", {"delay": 3.25, "lag": 5, "bias": 2}, 0.25),
    ],
)
def test_instrument_dynamics_match_the_closed_loop(tmp_path, instrument, settings, tolerance):
    scenario = load_oven(tmp_path, {f"{instrument}.{key}": value for key, value in settings.items()})
    commands = generate_steps(400, 7)
    plant_batch, readings = PlantBatch(scenario, resolve_stages(scenario)[-1], 1, seed=0), []
    for command in commands:
        readings.append(plant_batch.measured[0, 0])
        plant_batch.step(np.array([[command]]))
    readings = np.array(readings, float)
    assert np.abs(compute_errors(scenario, commands, readings, [0.5])).max() < tolerance
    assert np.abs(compute_errors(load_oven(tmp_path, {}), commands, readings, [0.5])).max() > 2


@pytest.mark.parametrize(("trial_count", "row_count"), [(1, 10), (17, 1030), (70, 1100)])
def test_results_are_exact_across_chunk_boundaries(tmp_path, trial_count, row_count):
    scenario = load_oven(tmp_path, {"parameters.lag.value": 400})
    gains, commands = np.linspace(0.1, 2, trial_count), np.r_[0, np.full(row_count - 1, 50.0)]
    elapsed_s = np.maximum(np.arange(row_count) - 1, 0) * scenario.period
    expected = 22 - 50 * gains[:, None] * np.expm1(-elapsed_s / 400)
    assert compute_errors(scenario, commands, np.zeros(row_count), gains) == pytest.approx(expected)


def test_only_the_rows_after_a_divergence_are_nan(tmp_path):
    scenario = load_oven(tmp_path, {"plant.rates.heat": "gain * heat + 0 * heater"})
    errors = compute_errors(scenario, generate_steps(40, 7), np.zeros(40), [0.2, 1])
    assert np.isfinite(errors[0]).all()  # It diverges only in the padding after the last row.
    # 22 exp(2 row) exceeds 1e10 at row 10, which row 9 uses for interpolation.
    assert np.isfinite(errors[1]).tolist() == [True] * 9 + [False] * 31
