"""Every format at version 1 still opens, and does what tests/released/README.md says."""

import shutil

import numpy as np
import pytest
from scipy.signal import StateSpace, lsim

from bumpless import api
from bumpless.deploy.commissioning.replay_report import format_replay_summary
from bumpless.deploy.drivers.tag_binding import bind_tags
from bumpless.deploy.policy_file import PolicyFile
from bumpless.plant.equipment import load_equipment
from support.paths import RELEASED

RUNS = ["quadruple_tank", "gantry_crane", "pump_station"]


@pytest.fixture
def released(tmp_path, monkeypatch):
    monkeypatch.setenv("BUMPLESS_STATE_DIR", str(tmp_path / "state"))
    (tmp_path / "simulated.yaml").write_text("driver: simulated")
    return shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)


def edit_rows(recording, edit):
    path = recording / "cycles-000001.csv"
    header, *rows = (line.split(",") for line in path.read_text().splitlines())
    rows = edit([dict(zip(header, row, strict=True)) for row in rows])
    path.write_text("".join(",".join(cells) + "\n" for cells in [header, *(row.values() for row in rows)]))


@pytest.mark.parametrize("name", ["quadruple_tank", "gantry_crane"])
def test_scenario_files_pass_check(name):
    result = api.check(RELEASED / "files" / f"{name}.yaml")
    assert result["warnings"] == []


def test_a_scenario_file_trains(released):
    changes = {"training.effort": 0.02}
    report = api.run(released / "files/quadruple_tank.yaml", released / "run", changes=changes)
    assert report["cost"]["policy"] < 1.1 * report["cost"]["baseline"]
    assert report["rehearsal"]["states"]["active"] > 0


def test_a_scenario_file_is_fitted(released):
    time_s = np.arange(600.0)
    heater = 50.0 * (time_s >= 10)
    # (element, probe) above ambient, for loss 0.04, capacity 6 and sensor_lag 15.
    plant = StateSpace([[-0.04 / 6, 0], [1 / 15, -1 / 15]], [[0.032 / 6], [0]], [[0, 1]], 0)
    table = np.column_stack([time_s, heater, 22 + lsim(plant, heater, time_s, interp=False)[1]])
    np.savetxt(released / "log.csv", table, delimiter=",", header="Time,Q1,T1", comments="")
    result = api.fit(released / "files/heater_fit.yaml", released / "log.csv")
    assert result["parameters"]["loss"]["value"] == pytest.approx(0.04, rel=0.01)


def test_the_equipment_file_binds_to_the_policy():
    manifest = PolicyFile.load(RELEASED / "quadruple_tank").manifest
    points = bind_tags(load_equipment(RELEASED / "files/quadruple_tank.modbus.yaml"), manifest)
    assert {point.signal for point in points if point.role == "command"} == {"pump1", "pump2"}


@pytest.mark.parametrize("name", RUNS)
def test_a_policy_file_passes_its_vectors_and_runs_in_shadow_and_in_control(released, name):
    policy = PolicyFile.load(released / name)
    assert (policy.manifest.format, policy.list_problems()) == (1, [])
    shadow = api.deploy(released / name, released / "simulated.yaml", duration=20 * policy.manifest.period)
    assert (shadow["ok"], shadow["states"]["shadow"]) == (True, 20)
    engaged = api.deploy(released / name, released / "simulated.yaml", engage=True)
    assert (engaged["ok"], engaged["alarms"]) == (True, {})
    assert engaged["states"]["active"] > 180


@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_exported_and_evaluated_again(released, name):
    stored_cost = PolicyFile.load(released / name).manifest.verdict.cost
    api.export(released / name)
    report = api.evaluate(released / name)
    assert report["accepted"], report["reasons"]
    assert report["cost"]["policy"] == pytest.approx(stored_cost["policy"], rel=0.03)
    assert PolicyFile.load(released / name).manifest.guard.response_model


def test_the_recording_is_replayed_exactly(released):
    result = api.replay(released / "quadruple_tank_recording")
    assert (result["ok"], result["reproduced"]) == (True, 201)


def test_replay_resumes_from_a_stored_checkpoint(released):
    recording = released / "quadruple_tank_recording"
    edit_rows(recording, lambda rows: rows[:50] + rows[60:])
    shutil.copy(released / "quadruple_tank_checkpoints.jsonl", recording / "checkpoints.jsonl")
    result = api.replay(recording)
    assert (result["undecided"], result["different"], result["reproduced"]) == (40, 0, 151)


def test_replay_reports_a_corrected_rule_only_where_one_applies(released):
    recording = released / "quadruple_tank_recording"
    edit_rows(recording, lambda rows: [*rows[:150], rows[150] | {"command.pump1": "9"}, *rows[151:]])
    assert api.replay(recording)["first_difference"]["corrected_rule"] is None
    # Version 1 engaged while a setpoint was outside the trained range.
    edit_rows(recording, lambda rows: [rows[0], rows[1] | {"setpoint.level1": "10"}, *rows[2:]])
    result = api.replay(recording)
    assert result["first_difference"]["corrected_rule"].startswith("the setpoint of level1 is bad")
    assert "has been corrected since" in format_replay_summary(result)[2]


def test_the_recording_is_fitted(released):
    changes = {"parameters.gain1.fit": [2, 5]}
    result = api.fit(
        released / "files/quadruple_tank.yaml", released / "quadruple_tank_recording", changes=changes
    )
    assert result["parameters"]["gain1"]["value"] == pytest.approx(3.33, rel=0.3)


def test_a_run_is_adapted_from_the_recording(released):
    run, recording = released / "quadruple_tank", released / "quadruple_tank_recording"
    report = api.adapt(run, recording, released / "adapted", changes={"training.effort": 0.02})
    assert report["adaptation"]["recordings"] == [recording.name]
