"""Adaptation to equipment that differs from the trained scenario, with a twin as the ground truth."""

import json

import numpy as np
import pytest

from bumpless.api import adapt, deploy, evaluate, run
from bumpless.deploy.control.control_laws import ExpressionLawSpec
from bumpless.deploy.hot_swap import list_incompatibilities
from bumpless.deploy.policy_file import PolicyFile
from bumpless.plant.errors import InputError
from bumpless.plant.log_loader import read_logs
from bumpless.plant.progress import ignore_progress
from bumpless.plant.scenario.loader import apply_changes, load_scenario
from bumpless.policies.run_directory import RunDirectory
from bumpless.policies.training import adaptation
from bumpless.policies.training.training_plan import build_training_plan
from bumpless.sims.refitting.refit_pipeline import refit_scenario
from bumpless.sims.stage_resolver import build_design_stage, resolve_stages
from support.fitting_fixtures import (
    AXIS,
    generate_steps,
    run_command,
    simulate_closed_loop,
    write_controlled_logs,
    write_file,
    write_log,
)

# Nothing in it is marked for fitting.
ROOMS = """
period: 2 s
episode: 200 s
parameters:
  gain1: {value: 0.5, vary: 10%}
  gain2: {value: 0.3, vary: 10%}
  load: [2, 8]
  lag: 30
plant:
  states: {a: {start: [38, 42]}, b: {start: [33, 37]}}
  rates:
    a: (25 - load + gain1 * heater1 + 0.2 * (b - a) - a) / lag
    b: (20 + gain2 * heater2 + 0.2 * (a - b) - b) / 15
actuators:
  heater1: {unit: "%", range: [0, 100], start: 40, safe: 0, move_cost: 10 s, delay: [0 s, 2 s]}
  heater2: {unit: "%", range: [0, 100], start: 45, safe: 0, move_cost: 10 s}
sensors:
  front: {reads: a, unit: degC, range: [0, 100], noise: 0.02}
  back: {reads: b, unit: degC, range: [0, 100], noise: 0.02}
goals:
  front: {setpoint: [36, 44], changes_every: 80 s, tolerance: 0.3}
  back: {setpoint: [32, 38], changes_every: 80 s, tolerance: 0.3}
baseline: pid
training: {effort: 0.03}
"""
OUT_OF_RANGE = {"parameters": {"gain1": 0.9, "gain2": 0.3, "load": 5}, "actuators.heater1.delay": "8 s"}


@pytest.fixture(scope="module")
def rooms(tmp_path_factory):
    return write_file(tmp_path_factory.mktemp("rooms") / "scenario.yaml", ROOMS)


def refit_rooms(rooms, directory, true_changes, distort_signals=None, log_count=1):
    """Refit to logs of a slow PI loop. `distort_signals` maps true columns to recorded ones."""
    twin, integral = load_scenario(rooms, {"episode": "600 s", **true_changes}), np.full((log_count, 2), 42.0)

    def compute_commands(plant_batch):
        error = plant_batch.setpoint - plant_batch.measured
        integral[:] = np.clip(integral + 0.08 * error, 0, 100)
        return np.clip(integral + 1.5 * error, 0, 100), None

    scenario = load_scenario(rooms)
    logs = read_logs(scenario, write_controlled_logs(directory, twin, compute_commands, log_count))
    for log in logs if distort_signals else ():
        log.signals.update(distort_signals(log.signals))
    return refit_scenario(scenario, logs)


def test_gain_and_delay_outside_the_trained_ranges_are_estimated_and_reported(rooms, tmp_path):
    outcome = refit_rooms(rooms, tmp_path, OUT_OF_RANGE)
    assert (outcome.is_explained, outcome.wiring_faults, outcome.warnings) == (True, [], [])
    assert [(entry["sensor"], entry["gain"], entry["delay"]) for entry in outcome.differences] == [
        ("front", pytest.approx(1.8, rel=0.03), pytest.approx(7, abs=0.5)),
        ("back", pytest.approx(1, rel=0.03), pytest.approx(0, abs=0.5)),
    ]
    assert "front answers heater1 with 1.8" in outcome.differences[0]["text"]
    outside = [name for name, entry in outcome.parameters.items() if entry["outside"]]
    assert outside == ["gain1", "actuators.heater1.delay"]
    scenario = outcome.scenario
    assert scenario.parameters["gain1"].vary == pytest.approx((0.81, 0.99), rel=0.02)
    assert scenario.actuators["heater1"].delay == pytest.approx((7, 9), abs=0.5)
    # One load in the recording does not rule out the others.
    assert scenario.parameters["load"].vary == (2, 8)


def test_a_constant_parameter_is_refitted_if_the_uncertain_ones_cannot_explain_the_logs(rooms, tmp_path):
    outcome = refit_rooms(rooms, tmp_path, {"parameters.lag": 12})
    assert outcome.is_explained
    assert outcome.parameters["lag"]["value"] == pytest.approx(12, rel=0.05)


def test_the_new_range_covers_per_log_values(rooms, tmp_path):
    outcome = refit_rooms(rooms, tmp_path, {"parameters.gain1": {"value": 1, "vary": "30%"}}, log_count=4)
    low, high = outcome.scenario.parameters["gain1"].vary
    assert (outcome.is_explained, 0.65 < low < 0.9, 1.1 < high < 1.4) == (True, True, True)


@pytest.mark.parametrize(
    ("distort_signals", "kind", "signals"),
    [
        (lambda s: {"heater1": s["heater2"], "heater2": s["heater1"]}, "swapped", ["heater1", "heater2"]),
        (lambda s: {"front": s["back"], "back": s["front"]}, "swapped", ["front", "back"]),
        (lambda s: {"heater2": 100 - s["heater2"]}, "reversed", ["heater2"]),
        (lambda s: {"front": 100 - s["front"]}, "reversed", ["front"]),
    ],
)
def test_a_wiring_fault_is_reported_and_the_refit_is_rejected(
    rooms, tmp_path, distort_signals, kind, signals
):
    outcome = refit_rooms(rooms, tmp_path, OUT_OF_RANGE, distort_signals)
    assert outcome.scenario is None
    assert (outcome.wiring_faults[0].kind, outcome.wiring_faults[0].signals) == (kind, signals)


def test_unexplained_error_produces_a_warning_and_wider_ranges(rooms, tmp_path):
    def add_oscillation(signals):
        return {"back": signals["back"] + 0.8 * np.sin(np.arange(300) / 9)}

    outcome = refit_rooms(rooms, tmp_path, {}, add_oscillation)
    assert not outcome.is_explained
    assert "no parameter values explain the recordings: the best miss back" in outcome.warnings[0]
    low, high = outcome.scenario.parameters["gain2"].vary
    assert low <= 0.27 < 0.33 <= high
    assert high - low > 0.08
    assert outcome.scenario.actuators["heater2"].bias[1] > 1
    assert outcome.scores["band_holds"]


@pytest.mark.parametrize(
    ("parameters", "vary"), [({"table.mass": {"vary": "10%"}}, (8.1, 9.9)), ({}, (7.2, 10.8))]
)
def test_a_body_mass_is_refitted_whether_or_not_it_is_a_declared_parameter(tmp_path, parameters, vary):
    write_file(tmp_path / "axis.xml", AXIS)
    text = """
period: 20 ms
episode: 2 s
plant: {model: axis.xml}
actuators: {effort: {drives: x.effort, unit: N, range: [-500, 500], safe: 0}}
sensors: {position: {reads: x.position, unit: m, range: [-1, 1], noise: 1e-4}}
goals: {position: {setpoint: [-0.2, 0.2], tolerance: 0.01}}
"""
    scenario = load_scenario(write_file(tmp_path / "s.yaml", text), {"parameters": parameters})
    columns = simulate_closed_loop(lambda x, v, u: u / 9, lambda e, v: 600 * e - 80 * v, 0.02, 150)
    outcome = refit_scenario(scenario, read_logs(scenario, [write_log(tmp_path / "a.csv", columns)]))
    assert (outcome.is_explained, outcome.warnings) == (True, [])
    assert [name for name, entry in outcome.parameters.items() if entry["outside"]] == ["table.mass"]
    assert outcome.scenario.parameters["table.mass"].vary == pytest.approx(vary, rel=0.01)
    assert outcome.differences[0]["gain"] == pytest.approx(5 / 9, rel=0.01)


def test_pump_wear_is_estimated_and_an_unidentifiable_range_is_unchanged(tmp_path):
    scenario = load_scenario("pump_station", {"parameters.efficiency.vary": [0.7, 0.9]})
    twin, running = (
        apply_changes(scenario, {"parameters.shutoff_head": {"value": 54, "vary": None}}),
        np.zeros(2),
    )

    def compute_commands(plant_batch):
        level = plant_batch.measured[0, 0]
        running[:] = np.where(level < [3, 2.5], 1, np.where(level > [4.5, 3.5], 0, running))
        return running[None].copy(), None

    outcome = refit_scenario(
        scenario, read_logs(scenario, write_controlled_logs(tmp_path, twin, compute_commands, 1, seed=3))
    )
    assert (outcome.is_explained, outcome.warnings) == (True, [])
    assert [name for name, entry in outcome.parameters.items() if entry["outside"]] == ["shutoff_head"]
    assert outcome.parameters["shutoff_head"]["value"] == pytest.approx(54, rel=0.01)
    assert outcome.scenario.parameters["efficiency"].vary == (0.7, 0.9)
    assert outcome.scenario.sensors == scenario.sensors  # The clock's wrap at midnight is not noise.


def test_a_baseline_that_still_performs_is_reused_with_a_retuned_fallback(rooms, monkeypatch):
    scenario = load_scenario(rooms)
    stages = resolve_stages(scenario)
    before = build_training_plan(scenario, build_design_stage(scenario, stages))
    constant_law = ExpressionLawSpec(commands={"heater1": "40", "heater2": "45"})
    monkeypatch.setattr(
        adaptation, "build_training_plan", lambda *_: before.model_copy(update={"fallback": constant_law})
    )
    plan, description = adaptation.build_adaptation_plan(scenario, stages, before, ignore_progress)
    assert "was kept" in description
    assert plan.fallback is constant_law


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def first_run(rooms):
    run(rooms, rooms.parent / "first")
    return rooms.parent / "first"


def test_a_deployed_policy_is_adapted_and_must_beat_the_running_one(first_run, rooms, tmp_path, capfd):
    first, second = first_run, tmp_path / "second"
    write_file(tmp_path / "twin.yaml", json.dumps(load_scenario(rooms, OUT_OF_RANGE).document.data))
    equipment = write_file(tmp_path / "equipment.yaml", "{driver: simulated, scenario: twin.yaml}")
    # Ignore the verdict, because this short training may be rejected.
    running = PolicyFile.load(first)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PolicyFile, "list_problems", PolicyFile.list_integrity_errors)
        recording = deploy(first, equipment, engage=True, duration=600, state_dir=tmp_path)["recording"]
    before = read_files(first)

    code, report = run_command(
        capfd, "adapt", first, recording, "--out", second, "--set", "training.effort=0.1"
    )
    assert (code, report["accepted"]) == (0, True)
    assert report["cost"]["policy"] < 0.6 * report["adaptation"]["running"]["cost"]
    assert "against the running policy's" in report["reasons"][0]
    assert "1.8" in (second / "report.html").read_text().partition("How the equipment differs")[2]
    assert list_incompatibilities(running.manifest, PolicyFile.load(second).manifest) == []
    assert deploy(second, equipment, engage=True, state_dir=tmp_path)["states"]["fallback"] == 0
    assert read_files(first) == before

    # Compared with an identical running policy, the new one is rejected.
    (second / "previous.onnx").write_bytes((second / "policy.onnx").read_bytes())
    again = evaluate(second)
    assert (again["accepted"], len(again["reasons"])) == (False, 1)
    assert "running policy" in PolicyFile.load(second).list_problems()[0]

    for out, cause in ((first, "must stay unchanged"), (second, "--overwrite")):
        with pytest.raises(InputError, match=cause):
            adapt(first, recording, out)
    with pytest.raises(InputError, match="range"):
        adapt(first, recording, tmp_path / "third", changes={"actuators.heater1.range": [0, 200]})
    swapped = {"log.heater1": "applied.heater2", "log.heater2": "applied.heater1", "log.time": "elapsed_s"}
    swapped |= {f"log.{name}": f"measured.{name}" for name in ("front", "back")}
    header, row, *rows = next(tmp_path.rglob("cycles-*.csv")).read_text().splitlines()
    cells = dict(zip(header.split(","), row.split(","), strict=True)) | {"measured.back": "Bad"}
    table = write_file(tmp_path / "table.csv", "\n".join([header, ",".join(cells.values()), *rows]))
    result = adapt(first, table, tmp_path / "third", changes=swapped)
    assert (result["accepted"], "swapped" in result["reasons"][0]) == (False, True)
    assert any(note.startswith("table.csv: back is missing") for note in result["adaptation"]["notes"])
    assert not (tmp_path / "third").exists()


def make_interrupting_callback(phase):
    def report_progress(status):
        if status.phase == phase:
            raise KeyboardInterrupt

    return report_progress


def test_an_interrupted_adapt_resumes_as_requested(first_run, rooms, tmp_path, capfd):
    def record_log(name, true_changes):
        commands = np.column_stack([generate_steps(300, 30, seed, 20, 60) for seed in (1, 2)])
        twin, rows = load_scenario(rooms, {"episode": "600 s", **true_changes}), iter(commands[:, None])
        return write_controlled_logs(tmp_path / name, twin, lambda _: (next(rows), None), 1)[0]

    log, other_log = (
        record_log("far", OUT_OF_RANGE),
        record_log("other", OUT_OF_RANGE | {"parameters.gain1": 0.7}),
    )
    output, changes = tmp_path / "adapted", {"training.effort": 0.02, "accept.episodes": 1001}
    stage_name = resolve_stages(load_scenario(rooms))[-1].name
    with pytest.raises(KeyboardInterrupt):
        adapt(first_run, log, output, changes=changes, progress=make_interrupting_callback(stage_name))
    assert not RunDirectory(output).load_checkpoint()[0].finished
    assert not (output / "policy.onnx").exists()
    with pytest.raises(InputError, match="other recordings"):
        adapt(first_run, other_log, output, resume=True)
    with pytest.raises(InputError, match="started with the settings"):
        adapt(first_run, log, output, resume=True, changes={"training.effort": 1})

    # Appended rows do not prevent resuming, and the refit is not repeated.
    log.write_text(log.read_text() + "600,40,40,50,35\n")
    report = adapt(first_run, log, output, resume=True, progress=make_interrupting_callback("refit"))
    assert (RunDirectory(output).load_checkpoint()[0].finished, report["episodes"]) == (True, 1001)
    assert report["adaptation"]["parameters"]["gain1"]["value"] == pytest.approx(0.9, rel=0.05)
    assert "running" in report["adaptation"]

    with pytest.raises(KeyboardInterrupt):
        adapt(
            first_run,
            other_log,
            output,
            overwrite=True,
            changes=changes,
            progress=make_interrupting_callback("refit"),
        )
    report = run_command(capfd, "adapt", first_run, other_log, "--out", output, "--resume")[1]
    assert report["adaptation"]["parameters"]["gain1"]["value"] == pytest.approx(0.7, rel=0.05)


LEVEL = """
period: 1 s
episode: 300 s
parameters: {gain: {value: 0.02, vary: 20%}}
disturbances: {draw: {range: [0.4, 1.2], changes_every: 30 s}}
plant: {states: {h: {start: [48, 52]}}, rates: {h: gain * valve - draw}}
actuators: {valve: {range: [0, 100], start: 40, safe: 0, delay: [0 s, 1 s]}}
sensors: {level: {reads: h, range: [0, 100], noise: 0.05}}
goals: {level: {setpoint: [40, 60], changes_every: 60 s, tolerance: 0.5}}
"""


def test_a_refit_with_an_unlogged_disturbance_is_inconclusive_without_setpoint_changes(tmp_path):
    def refit_level(gain, setpoints):
        path, integral = write_file(tmp_path / "level.yaml", LEVEL), np.full((1, 1), 40.0)
        true_changes = {"parameters.gain": {"value": gain, "vary": None}, "goals.level.setpoint": setpoints}

        def compute_commands(plant_batch):
            error = plant_batch.setpoint - plant_batch.measured
            integral[:] = np.clip(integral + 0.3 * error, 0, 100)
            return np.clip(integral + 5 * error, 0, 100), None

        logs = write_controlled_logs(
            tmp_path, load_scenario(path, true_changes | {"episode": "600 s"}), compute_commands, 1
        )
        return refit_scenario(load_scenario(path), read_logs(load_scenario(path), logs))

    unexcited = refit_level(0.02, [49.9, 50.1])
    assert (unexcited.scenario, "cannot tell" in unexcited.reasons[0]) == (None, True)
    assert refit_level(0.04, [40, 60]).parameters["gain"]["value"] == pytest.approx(0.04, rel=0.15)
