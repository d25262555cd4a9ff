"""Run directories, and the commands end to end."""

import errno
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bumpless import api
from bumpless.cli.main import main
from bumpless.deploy.policy_file import PolicyFile
from bumpless.deploy.runtime.engagement import list_engagement_refusals
from bumpless.plant.equipment import load_equipment
from bumpless.plant.errors import InputError
from bumpless.plant.progress import ignore_progress
from bumpless.plant.scenario.loader import apply_changes, list_example_paths, load_scenario
from bumpless.policies.run_directory import RunDirectory
from bumpless.policies.training.trainer import Trainer
from bumpless.sims.stage_resolver import resolve_stages
from support.plant_fixtures import LAG, load_scenario_text

QUICK = (
    LAG
    + "baseline: {type: pid, retune: false, loops: {u: {gain: 0.05, integral_time: 20}}}\n"
    + "training: {effort: 0.2}\n"
)
# A shell's background jobs inherit an ignored SIGINT, so the default handler is installed explicitly.
PROGRAM = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)"
COMMAND = [sys.executable, "-c", f"{PROGRAM}; from bumpless.cli.main import main; sys.exit(main())"]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    statuses = []
    report = api.run(load_scenario_text(directory, QUICK), directory / "run", progress=statuses.append)
    return directory, report, statuses


def load_weights(run):
    return RunDirectory(run).load_trained_policy()[2].state_dict()


def test_run_is_accepted_and_produces_files_curves_and_progress(finished_run):
    directory, report, statuses = finished_run
    assert report["accepted"] is True
    assert report["cost"]["policy"] < 0.7 * report["cost"]["baseline"]
    assert [(stage["name"], stage["simulator"]) for stage in report["stages"]] == [
        ("rough", "equations"),
        ("fine", "equations"),
    ]
    assert report["rehearsal"]["states"]["active"] >= 38
    assert json.loads((directory / "run/report.json").read_text())["cost"] == report["cost"]
    assert (directory / "run/report.html").exists()
    assert PolicyFile.load(directory / "run/policy.onnx").list_problems() == []
    curves = EventAccumulator(str(directory / "run/tensorboard")).Reload()
    assert {"cost/policy", "terms/y", "train/value_loss"} <= set(curves.Tags()["scalars"])
    assert [status.done for status in statuses] == sorted(status.done for status in statuses)
    assert statuses[-1].seconds_left < statuses[0].seconds_left


def test_each_stage_outputs_its_best_policy(finished_run):
    _, report, _ = finished_run
    for phase in (*report["stages"], report["polish"]):
        assert phase["cost"] <= phase["cost_before"]
        assert phase["cost"] in [cost for _, cost in phase["curve"]]
    assert report["polish"]["cost_before"] == pytest.approx(report["stages"][-1]["cost"], rel=0.05)


def test_training_is_deterministic_per_seed(finished_run, tmp_path):
    first = load_weights(finished_run[0] / "run")
    for seed, same in ((0, True), (1, False)):
        api.train(load_scenario_text(tmp_path, QUICK), tmp_path / str(seed), seed=seed)
        assert (
            all(torch.equal(value, first[name]) for name, value in load_weights(tmp_path / str(seed)).items())
            == same
        )


def test_replacing_a_run_requires_overwrite_and_preserves_other_files(finished_run, tmp_path):
    run = shutil.copytree(finished_run[0] / "run", tmp_path / "run")
    (run / "notes.txt").write_text("mine")
    scenario = load_scenario_text(
        tmp_path, QUICK, {"training.polish": False, "stages": [{"name": "only", "budget": 0}]}
    )
    with pytest.raises(InputError, match="already holds a run"):
        api.train(scenario, run)
    with pytest.raises(InputError, match="other `stages` settings"):
        api.train(scenario, run, resume=True)
    with pytest.raises(InputError, match=r"has its own scenario\.yaml"):
        api.train(scenario, tmp_path, overwrite=True)
    with RunDirectory(run).acquire_lock(), pytest.raises(InputError, match="in use"):
        api.export(run)
    assert (run / "policy.onnx").exists()
    api.train(scenario, run, overwrite=True)
    assert not (run / "policy.onnx").exists()
    assert (run / "notes.txt").read_text() == "mine"


def read_outputs(run):
    return {path.name: path.read_bytes() for path in run.iterdir() if path.is_file()}


def test_resuming_an_interrupted_overwrite_trains_the_requested_run(finished_run, tmp_path):
    run, source = tmp_path / "run", finished_run[0] / "scenario.yaml"
    minimal = {"training.polish": False, "stages": [{"name": "only", "budget": 0}]}
    api.train(source, run, changes=minimal | {"parameters.tau": 6})

    def raise_interrupt(_):
        raise KeyboardInterrupt

    unreachable = minimal | {"goals.y.setpoint": [4, 24]}  # Its warning comes before anything is replaced.
    with pytest.raises(KeyboardInterrupt):
        api.train(source, run, overwrite=True, changes=unreachable, notify=raise_interrupt)
    assert RunDirectory(run).load_scenario().parameters["tau"].value == 6
    api.train(source, run, resume=True, changes=unreachable)
    assert RunDirectory(run).load_scenario().parameters["tau"].value == 5
    assert (RunDirectory(run).changes, RunDirectory(run).pending_changes) == (unreachable, None)

    # An overwrite that is refused as bad input leaves no request behind.
    with pytest.raises(InputError, match="NaN"):
        api.train(source, run, overwrite=True, changes={"plant.rates.x": "log(-x)"}, notify=print)
    assert RunDirectory(run).pending_changes is None


def test_a_full_disk_replaces_no_output_and_an_export_removes_the_old_reports(
    finished_run, tmp_path, monkeypatch
):
    run = shutil.copytree(finished_run[0] / "run", tmp_path / "run")
    with (run / "scenario.yaml").open("a") as file:
        file.write("accept: {success_rate: 99%}\n")
    before, synced = read_outputs(run), []

    def raise_on_third_call(descriptor):
        synced.append(descriptor)
        if len(synced) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_on_third_call)
        with pytest.raises(OSError, match=r"No space left on device; none of .*report\.html was replaced"):
            api.evaluate(run)
    assert read_outputs(run) == before
    api.export(run)
    assert not list(run.glob("report.*"))


def test_unfinished_run_warns_and_stale_export_is_rejected(finished_run, tmp_path, capfd):
    run = shutil.copytree(finished_run[0] / "run", tmp_path / "run")
    directory = RunDirectory(run)
    record, tensors = directory.load_checkpoint()
    record.finished, record.polish, record.stages = False, None, record.stages[:1]
    directory.save_checkpoint(record, tensors | {"best.last.bias": tensors["best.last.bias"] + 0.05})
    with pytest.raises(InputError, match="not the controller that this run now holds"):
        api.evaluate(run)
    assert main(["export", str(run)]) == 0
    assert "training never finished" in capfd.readouterr().err
    main(["evaluate", str(run)])
    assert "Training never finished" in capfd.readouterr().out
    assert "Training never finished" in (run / "report.html").read_text()


def test_site_limits_are_applied_in_the_verdict_that_covers_them(finished_run, tmp_path):
    run, site = shutil.copytree(finished_run[0] / "run", tmp_path / "run"), tmp_path / "site.yaml"

    def list_refusals():
        return list_engagement_refusals(PolicyFile.load(run), load_equipment(site))

    site.write_text("driver: simulated\nlimits: {u: {range: [0, 9]}}\n")
    assert "u.range is [0, 9], judged at [0, 10]" in list_refusals()[0]
    assert main(["evaluate", str(run), "--equipment", str(site)]) == 0
    assert list_refusals() == []
    assert "u.range: [0.0, 9.0]" in (run / "report.html").read_text()
    # At most 2.5 holds y near 5, and the setpoints go from 4 to 12.
    site.write_text("driver: simulated\nlimits: {u: {range: [0, 2.5]}}\n")
    assert not api.evaluate(run, equipment=site)["accepted"]
    assert "y is not held" in list_refusals()[0]


def test_untrusted_run_is_resumed_exported_and_deployed_without_unpickling(
    finished_run, tmp_path, monkeypatch
):
    run = shutil.copytree(finished_run[0] / "run", tmp_path / "run")
    directory = RunDirectory(run)
    record, tensors = directory.load_checkpoint()
    record.finished, record.polish, record.stages[-1].ended, record.stages[-1].steps = False, None, "", 0
    directory.save_checkpoint(record, tensors)
    for path in run.rglob("*"):
        assert path.is_dir() or not path.read_bytes().startswith(
            (b"PK", pickle.PROTO + b"\x04", pickle.PROTO + b"\x05")
        )
    monkeypatch.setattr(torch, "load", None)
    monkeypatch.setattr(np, "load", None)
    assert api.run(run / "scenario.yaml", run, resume=True)["accepted"]
    (tmp_path / "simulated.yaml").write_text("driver: simulated\n")
    assert not api.deploy(run, tmp_path / "simulated.yaml", engage=True, duration=10)["tripped"]
    (run / "checkpoint.safetensors").write_bytes(pickle.dumps({"a": 1}))
    with pytest.raises(InputError, match="damaged"):
        api.export(run)


@pytest.mark.parametrize(("algorithm", "stop"), [("ppo", signal.SIGKILL), ("ddpg", signal.SIGINT)])
def test_a_stopped_run_resumes_in_a_new_process_with_more_environments(tmp_path, algorithm, stop):
    changes = {"training": {"algorithm": algorithm, "environments": 2, "polish": False}}
    text = QUICK + "stages: [{name: only, budget: 1e9, until: 0}]\n"
    scenario, directory = load_scenario_text(tmp_path, text, changes), RunDirectory(tmp_path / "run")
    settings = [f"--set=training.{key}={value}" for key, value in changes["training"].items()]
    arguments = ["train", str(tmp_path / "scenario.yaml"), "--out", str(directory.path), *settings]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as process:
        deadline = time.monotonic() + 120
        while not directory.load_checkpoint()[1] and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
        process.send_signal(stop)
        errors = process.communicate(timeout=60)[1]
    assert "Traceback" not in errors
    assert stop == signal.SIGKILL or (process.returncode == 130 and "--resume" in errors)
    record, tensors = directory.load_checkpoint()
    scenario = apply_changes(scenario, {"training.environments": 4})
    stages = resolve_stages(scenario)
    task, learner = Trainer(
        scenario, stages, directory.load_plan(), directory, "cpu", ignore_progress
    ).prepare_stage(stages[0])
    assert (task.plant_batch.plant_count, learner.model.num_timesteps) == (4, record.steps)
    assert record.steps > 0
    for name, value in learner.model.policy.state_dict().items():
        assert torch.equal(value, tensors[f"policy.{name}"])
    assert all(optimizer.state for optimizer in learner.list_optimizers())

    def stop_at_the_next_checkpoint(status):
        if directory.load_checkpoint()[0].steps > record.steps:
            raise KeyboardInterrupt

    plan = (directory.path / "plan.json").read_bytes()
    with pytest.raises(KeyboardInterrupt):
        api.train(
            scenario,
            directory.path,
            resume=True,
            changes={"training.environments": 4},
            progress=stop_at_the_next_checkpoint,
        )
    assert directory.load_checkpoint()[0].stages[0].curve[:-1] == record.stages[0].curve
    assert (directory.path / "plan.json").read_bytes() == plan


def test_a_mechanism_runs_through_both_engines_with_clean_json(tmp_path):
    arguments = ["run", "gantry_crane", "--out", "run", "--json", "--algorithm", "trpo"]
    settings = [
        "training.effort=0.01",
        "episode=1 s",
        "stages.0.budget=1",
        "stages.1.step=10 ms",
        "training.polish=false",
    ]
    process = subprocess.run(
        [*COMMAND, *arguments, *(f"--set={setting}" for setting in settings)],
        cwd=tmp_path,
        capture_output=True,
    )
    report = json.loads(process.stdout)
    assert process.returncode == (not report["accepted"])
    assert report["stages"][-1]["simulator"] == "mujoco"
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert load_scenario(tmp_path / "run").model_path == tmp_path / "run/model/gantry_crane.urdf"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--set", "goals.y.tolerence=1"], "did you mean 'tolerance'"),
        (["--set", "nonsense"], "KEY.PATH=VALUE"),
        (["--set", "goals=null"], "goals: is required"),
        (["--algorithm", "sarsa"], "unknown algorithm 'sarsa'"),
        (["--device", "cuda:99"], "cannot use the device 'cuda:99'"),
        (["--set", "plant.rates.x=log(-x)"], "NaN"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(tmp_path, capfd, options, expected):
    load_scenario_text(tmp_path, LAG)
    assert main(["run", str(tmp_path / "scenario.yaml"), "--out", str(tmp_path / "run"), *options]) == 2
    assert expected in capfd.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", list_example_paths())
def test_every_example_is_copied_by_new_and_passes_check(name, tmp_path):
    written = api.new(tmp_path, name)
    assert {"scenario.yaml", "equipment.yaml"} <= {path.name for path in written}
    warnings = api.check(tmp_path / "scenario.yaml")["warnings"]
    assert [warning for warning in warnings if "not installed" not in warning] == []
    with pytest.raises(InputError, match="already exists"):
        api.new(tmp_path, name)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"goals.y.setpoint": [4, 24]}, "holding y at 24 needs u at 12"),
        ({"parameters.gain.vary": "50%", "goals.y.setpoint": [14, 15]}, "of the draws of parameters"),
        ({"sensors.y.noise": 0.01}, "moving u costs nothing"),
        ({"plant.rates.x": "-x / tau"}, "a step of u moves no sensor"),
        ({"parameters.tau": 0.05}, "within one period"),
        ({"limits.y.operate": [4, 13], "plant.states.x.start": [2, 6]}, "y starts outside"),
        ({"parameters.tau": 0.01, "stages": [{"name": "coarse", "step": 1}]}, "diverge"),
        ({"parameters.tau": 0.5, "stages": [{"name": "a", "step": 1}]}, "a step of 1 s is too coarse"),
        (
            {"plant.rates.x": "x - 8 + u - 5"},
            "deviates 2.72 times further in every period; try a period of 200 ms",
        ),
        (
            {"plant.states.v": 0, "plant.rates": {"x": "v", "v": "4 * (2 * u - x)"}},
            "oscillates in under four periods",
        ),
    ],
)
def test_check_warns_about_scenario_problems(tmp_path, changes, expected):
    assert expected in " ".join(api.check(load_scenario_text(tmp_path, LAG, changes))["warnings"])


def test_training_begins_with_the_warnings_of_check(tmp_path):
    def raise_interrupt(warning):
        raise KeyboardInterrupt(warning)

    with pytest.raises(KeyboardInterrupt, match="warning: holding y at 24 needs u at 12"):
        api.run(
            load_scenario_text(tmp_path, LAG, {"goals.y.setpoint": [4, 24]}),
            tmp_path / "run",
            notify=raise_interrupt,
        )
    assert not (tmp_path / "run").exists()
