from dataclasses import replace

import numpy as np
import pytest

from bumpless.plant.errors import InputError
from bumpless.policies.evaluation.acceptance import build_held_out_batch
from bumpless.policies.run_directory import RunDirectory
from bumpless.sims.closed_loop.plant_batch import PlantBatch
from bumpless.sims.closed_loop.rollout import run_episodes
from bumpless.sims.stage_resolver import resolve_stages
from support.plant_fixtures import LAG, create_plant_batch, load_scenario_text, simulate_constant_command

SERIES_CHANGES = {
    "series": "record.csv",
    "plant.rates.x": "(gain * u + load - x) / tau",
    "disturbances.load": {"column": "Load", "unit": "kW"},
    "sensors.seen": {"reads": "load", "range": [0, 2000]},
}
# The load equals the time, so each value identifies its row.
ROWS = [(t, t, 5 + 3 * (t // 30 % 2)) for t in range(0, 1001, 2)]


def load_series_scenario(
    directory, changes=None, rows=ROWS, header="time,Load,Wanted", row_format="{},{},{}"
):
    (directory / "record.csv").write_text("\n".join([header, *(row_format.format(*row) for row in rows)]))
    return load_scenario_text(directory, LAG, SERIES_CHANGES | (changes or {}))


def simulate_loads(plant_batch, period_count=40):
    return simulate_constant_command(plant_batch, 0, period_count)[:, :, 1]


def test_training_excludes_the_last_quarter_and_acceptance_uses_only_it(tmp_path):
    scenario = load_series_scenario(tmp_path)
    assert scenario.disturbances["load"].range == (0, 1000)
    training = simulate_loads(create_plant_batch(scenario, 2000))
    held_out = simulate_loads(build_held_out_batch(scenario, resolve_stages(scenario)[-1]))
    assert (training.min(), training.max()) == (0, 748)
    assert (held_out.min(), held_out.max()) == (750, 998)
    # A row holds until the next, two periods later.
    assert (training - training[0] == np.arange(40)[:, None] // 2 * 2).all()


def test_a_simulation_longer_than_an_episode_stays_inside_its_partition(tmp_path):
    loads = simulate_loads(create_plant_batch(load_series_scenario(tmp_path), 4), 1600)
    assert (loads.min(), loads.max()) == (0, 750)


def test_interpolation_a_steady_start_and_copies(tmp_path):
    scenario = load_series_scenario(
        tmp_path, {"disturbances.load.interpolate": True, "plant.start": "steady"}
    )
    plant_batch = create_plant_batch(scenario, 8, copy_count=2)
    assert plant_batch.truth[:, 0] == pytest.approx(
        plant_batch.parameters[:, 0] * 2.5 + plant_batch.truth[:, 1], abs=1e-2
    )
    loads = simulate_loads(plant_batch)
    assert np.diff(loads, axis=0) == pytest.approx(1)
    assert (loads[:, :4] == loads[:, 4:]).all()


def test_a_setpoint_column_is_sampled_at_the_same_times_as_a_disturbance(tmp_path):
    scenario = load_series_scenario(
        tmp_path, {"goals.y": {"setpoint": None, "changes_every": None, "column": "Wanted"}}
    )
    assert scenario.setpoint_ranges == {"y": (5, 8)}
    traces = run_episodes(
        create_plant_batch(scenario, 50), lambda plant_batch: (plant_batch.applied, None), record=True
    ).traces
    setpoint = traces["setpoint"][..., 0]
    assert (setpoint == 5 + 3 * (traces["truth"][..., 1] // 30 % 2)).all()
    assert (traces["changed"][1:, :, 0] == (np.diff(setpoint, axis=0) != 0)).all()


def test_no_episode_overlaps_a_gap_in_the_series(tmp_path):
    rows = [(t, "Bad" if 300 < t < 400 else load, 5) for t, load, _ in ROWS]
    loads = simulate_loads(create_plant_batch(load_series_scenario(tmp_path, rows=rows), 2000))
    assert (loads[-1] - loads[0] == 38).all()
    assert loads[0][loads[0] < 400].max() == 260


def test_a_spreadsheets_export_gives_the_clean_files_result(tmp_path):
    clean = simulate_loads(create_plant_batch(load_series_scenario(tmp_path), 8))
    rows = [(t // 60, t % 60, 1000 * load) for t, load, _ in reversed(ROWS)]
    saved = load_series_scenario(
        tmp_path, None, rows, "\ufeffDate;load (W)", "13.01.2026 08:{:02}:{:02};{},0\r"
    )
    assert simulate_loads(create_plant_batch(saved, 8)) == pytest.approx(clean)


def test_serial_day_numbers_are_read_when_their_unit_is_declared(tmp_path):
    rows = [(45_000 + t / 8, t, 5) for t in range(100)]
    with pytest.raises(InputError, match=r"lasts only 12.375 s.*series.time: COLUMN \[day\]"):
        load_series_scenario(tmp_path, None, rows)
    column = load_series_scenario(tmp_path, {"series.time": "time [day]"}, rows).series_data.disturbances[
        "load"
    ]
    assert column.time == pytest.approx(np.arange(100) * 3 * 3600)


@pytest.mark.parametrize(("header", "scale"), [("KW", 1), ("kw", 1), ("MW", 1000), ("mW", 1e-6)])
def test_a_units_letter_case_is_ignored_only_where_it_names_no_other_unit(tmp_path, header, scale):
    scenario = load_series_scenario(tmp_path, header=f"time,Load [{header}],Wanted")
    assert scenario.disturbances["load"].range == pytest.approx((0, 1000 * scale))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"disturbances.load.column": "Laod"}, "disturbances.load.column: .* did you mean 'Load'"),
        ({"disturbances.load.range": [0, 900]}, r"record.csv:453: 902 is outside \[0, 900\]"),
        ({"disturbances.load.changes_every": 5}, "has its own times"),
        ({"disturbances.load.column": "Load [m]"}, "cannot convert m to kW"),
        ({"disturbances.load": {"column": None}}, "needs a `range` to draw from"),
        ({"disturbances.load": {"column": None, "range": [0, 1]}}, "nothing follows it"),
        ({"series": None}, "needs `series`"),
        ({"series": "absent.csv"}, "absent.csv: No such file"),
        ({"series": {"file": "record.csv", "held_out": "10%"}}, "held-out part, 100 s long, has no room"),
        ({"series": {"file": "record.csv", "time": "Clock"}}, "series.time: .* unknown column 'Clock'"),
        ({"goals.y.column": "Wanted", "goals.y.changes_every": None, "goals.y.setpoint": None}
         | {"limits.y.trip": [0, 7]}, "goals.y.column: reaches outside its limits"),
    ],
)  # fmt: skip
def test_an_invalid_series_setting_is_reported_with_its_cause(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        load_series_scenario(tmp_path, changes)


def test_a_run_directory_stores_a_copy_of_the_series(tmp_path):
    scenario = load_series_scenario(tmp_path, {"series": {"file": "record.csv", "held_out": "30%"}})
    directory = RunDirectory(tmp_path / "run")
    directory.write_inputs(scenario, {})
    (tmp_path / "record.csv").unlink()
    assert directory.load_scenario().series_data.held_out.start_s == 700
    assert (
        simulate_loads(create_plant_batch(directory.load_scenario(), 8))
        == simulate_loads(create_plant_batch(scenario, 8))
    ).all()


def test_store_depletion_cost_is_independent_of_the_period(tmp_path):
    for period in (1, 0.5):
        scenario = load_scenario_text(tmp_path, LAG, {"stores.heat": "3 * x", "period": period})
        plant_batch = PlantBatch(scenario, replace(resolve_stages(scenario)[-1], randomize=False), 4, 0)
        start = plant_batch.truth[:, 0]
        rollout = run_episodes(plant_batch, lambda plant_batch: (0 * plant_batch.applied, None))
        assert plant_batch.cost.term_names[-1] == "heat"
        assert rollout.terms[:, -1] == pytest.approx(3 * start * (1 - np.exp(-40 / 5)) / 40)
