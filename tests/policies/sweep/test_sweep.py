"""`sweep`, with Ray on loopback: a cluster of two nodes, and the local default."""

import ipaddress
import json
import math
import os
import shutil
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

import pytest
import ray
from ray.cluster_utils import Cluster

from bumpless import api
from bumpless.api.sweep_runs import train_and_score
from bumpless.cli.main import main
from bumpless.deploy.policy_file import PolicyFile
from bumpless.policies.sweep.cluster import NO_ACCELERATORS, configure_loopback_ray, connect_cluster
from bumpless.policies.sweep.comparison import rank_candidates
from bumpless.policies.sweep.scheduling import SweepScheduler
from bumpless.policies.sweep.search_space import CandidateSampler, SearchSpace
from bumpless.policies.sweep.sweep_directory import RunScore, SweepDirectory, SweepState
from support.plant_fixtures import LAG, load_scenario_text

SHORT_SCENARIO = (
    LAG
    + "baseline: {type: pid, retune: false, loops: {u: {gain: 0.05, integral_time: 20}}}\n"
    + "training: {effort: 0.02, polish: false, authority: 1%}\n"
)
OPTIONS = ["scenario.yaml", "--out", "sweep", "--seeds", "2", "--try", "training.authority=1%,30%", "--json"]


@pytest.fixture(autouse=True)
def isolated_ray_environment(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "for-this-test-only")
    # Ray's sockets go here, and their paths must be short.
    directory = Path(f"/tmp/ray-test-{os.getpid()}")
    monkeypatch.setenv("RAY_TMPDIR", str(directory))
    yield
    shutil.rmtree(directory, ignore_errors=True)


def make_score(cost, accepted=True):
    return RunScore(cost=cost, baseline_cost=9, accepted=accepted, reasons=[], seconds=0, node="")


def load_scores(directory):
    return {path.parent.name: json.loads(path.read_text()) for path in directory.glob("runs/*/score.json")}


def make_node_killing_job(node, raylet, marker_directory):
    """Kill `node` at the start of its second run. The other node blocks in its first run until then."""

    def run_job(*arguments, **options):
        if ray.get_runtime_context().get_node_id() != node:
            result, deadline = train_and_score(*arguments, **options), time.monotonic() + 600
            while not (marker_directory / "lost").exists():
                assert time.monotonic() < deadline, "the second node never got two runs"
                time.sleep(0.05)
            return result
        if (marker_directory / "used").exists():
            (marker_directory / "lost").touch()
            for process in (raylet, os.getpid()):
                os.kill(process, signal.SIGKILL)
        (marker_directory / "used").touch()
        return train_and_score(*arguments, **options)

    return run_job


def test_runs_are_distributed_over_two_nodes_and_retried_after_a_node_failure(tmp_path, monkeypatch, capfd):
    load_scenario_text(tmp_path, SHORT_SCENARIO)
    # A dead node fails each health check immediately; a busy one has a timeout of 10 s per check.
    system_config = {"health_check_period_ms": 500}
    with configure_loopback_ray():
        head = {"include_dashboard": False, "_system_config": system_config, **NO_ACCELERATORS}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            assert cluster.address.startswith("127.0.0.1:")
            nodes = {cluster.head_node.node_id, (second := cluster.add_node(**NO_ACCELERATORS)).node_id}
            # The paths are relative, and the nodes started elsewhere: they cannot read these files.
            monkeypatch.chdir(tmp_path)
            run_job = make_node_killing_job(
                second.node_id, second.all_processes["raylet"][0].process.pid, tmp_path
            )
            monkeypatch.setattr("bumpless.api.parameter_sweep.train_and_score", run_job)
            settings = {"training.authority": ["1%", "30%"]}
            result = api.sweep("scenario.yaml", "sweep", settings=settings, seeds=2, address=cluster.address)
        finally:
            cluster.shutdown()
    scores = load_scores(tmp_path / "sweep")
    assert ((tmp_path / "lost").exists(), result["failures"], len(scores)) == (True, [], 4)
    assert {score["node"] for score in scores.values()} == nodes
    # 1% is the scenario as written, so it is not run twice. All runs used the same episodes.
    best, unmodified = result["candidates"]
    assert (best["settings"], unmodified["settings"]) == ({"training.authority": "30%"}, {})
    assert len({score["baseline_cost"] for score in scores.values()}) == 1
    assert best["interval"][0] < best["cost"] < best["interval"][1]
    winner = result["winner"]
    assert winner["against_as_written"]["confirmed"]
    assert winner["cost"]["baseline"] != scores["0-seed0"]["baseline_cost"]
    assert PolicyFile.load(winner["run"]).manifest.verdict.cost == winner["cost"]
    suffixes = {path.suffix for path in Path("sweep").rglob("*.*") if "tfevents" not in path.name}
    assert suffixes <= {"", ".json", ".yaml", ".onnx", ".safetensors", ".html"}

    # Resuming a complete sweep needs no cluster.
    assert main(["sweep", *OPTIONS]) == 2
    assert main(["sweep", *OPTIONS, "--resume", "--set", "training.effort=1"]) == 2
    assert "another scenario" in capfd.readouterr().err
    assert main(["sweep", *OPTIONS, "--resume"]) == (0 if result["ok"] else 1)
    assert json.loads(capfd.readouterr().out) == json.loads(json.dumps(result))


def list_listening_addresses():
    """Return the listening addresses and command-line arguments of this process tree."""
    import psutil  # A dependency of Ray.

    addresses, arguments = [], []
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        # An exiting process is briefly owned by root.
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            arguments += process.cmdline()[:3]
            addresses += [entry.laddr.ip for entry in process.net_connections() if entry.status == "LISTEN"]
    return [ipaddress.ip_address(address.removeprefix("::ffff:")) for address in addresses], arguments


def test_a_local_sweep_listens_on_loopback_retries_a_killed_worker_and_resumes(tmp_path):
    scenario, directory = load_scenario_text(tmp_path, SHORT_SCENARIO), SweepDirectory(tmp_path / "sweep")
    calls = tmp_path / "calls"

    def run_job(files, settings, seed):
        effort = settings.get("training.effort", 1)
        with calls.open("a") as file:
            print(effort, seed, file=file)
        if len(calls.read_text().splitlines()) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        if effort == 3:
            raise ValueError("it diverged\nSee the manual.")
        fields = {
            "cost": effort,
            "baseline_cost": 9,
            "accepted": True,
            "reasons": [],
            "seconds": 0,
            "node": "",
        }
        return {"note.txt": b"kept"}, RunScore(**fields)

    def make_scheduler(seeds):
        return SweepScheduler(directory, directory.load_state(), scenario, seeds, 20, lambda _: None)

    directory.save_state(SweepState(space=SearchSpace.parse_settings({"training.effort": [2, 3]}, scenario)))
    with connect_cluster(None, 1):
        addresses, programs = list_listening_addresses()
        assert addresses
        assert all(address.is_loopback for address in addresses)
        assert not any(argument.endswith("dashboard.py") for argument in programs)
        (first := make_scheduler([0])).run_jobs(run_job, None)
        (second := make_scheduler([0, 1])).run_jobs(run_job, None)
    assert not ray.is_initialized()
    assert first.failures == {(2, 0): "ValueError: it diverged"}
    assert calls.read_text().splitlines() == ["1 0", "2 0", "2 0", "3 0", "1 1", "2 1", "3 0", "3 1"]
    assert sorted(second.scores) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert (directory.get_run_directory(1, 0) / "note.txt").read_text() == "kept"


def test_a_candidate_equal_to_the_default_is_not_run_twice(tmp_path):
    scenario, directory = load_scenario_text(tmp_path, SHORT_SCENARIO), SweepDirectory(tmp_path / "sweep")
    state = SweepState(space=SearchSpace.parse_settings({"training.algorithm": ["ppo", "trpo"]}, scenario))
    directory.save_run(0, 0, {}, make_score(1))
    assert SweepScheduler(directory, state, scenario, [0], 20, lambda _: None).has_work()
    assert state.candidates == [{}, {"training.algorithm": "trpo"}]


def test_the_search_converges_to_the_best_setting(tmp_path):
    domains = {"training.effort": (0.01, 100), "training.algorithm": ["ppo", "trpo", "ddpg"]}
    sampler, scores = (
        CandidateSampler(
            SearchSpace.parse_settings(domains, load_scenario_text(tmp_path, SHORT_SCENARIO)), 40, 0
        ),
        [],
    )
    for _ in range(40):
        settings = next(sampler.iter_candidates(scores))
        distance = abs(math.log10(settings["training.effort"] / 0.1))
        scores.append((settings, distance + (settings["training.algorithm"] != "trpo")))
    late_costs = sorted(cost for _, cost in scores[20:])
    assert late_costs[0] < 0.1
    assert late_costs[10] < 0.9  # Picking at random gives about 1.9.


def test_intervals_and_p_values_match_the_t_distribution():
    costs = [(10, 11, 12), (9, 9, 9), (10.5, 10, 12.5), (1, 1, 1)]
    scores = {
        (n, seed): make_score(cost, n != 3) for n, row in enumerate(costs) for seed, cost in enumerate(row)
    }
    rows = rank_candidates([{}, {"a": 1}, {"a": 2}, {"a": 3}], range(3), scores)
    assert [row["candidate"] for row in rows] == [1, 0, 2, 3]  # The lowest cost was never accepted.
    assert rows[1]["interval"] == pytest.approx((11 - 4.303 / 3**0.5, 11 + 4.303 / 3**0.5), abs=1e-3)
    # With two degrees of freedom, p = 1 - t / sqrt(2 + t^2). Holm doubles the second smallest of three.
    t = 2 * 3**0.5
    assert rows[0]["p_value"] == pytest.approx(2 * (1 - t / math.sqrt(2 + t**2)))
    assert [row["significant"] for row in rows] == [False, False, False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--try", "goals.y.tolerance=1,2"], "leave the costs comparable"),
        (["--try", "training.seed=1,2"], "except training.seed"),
        (["--try", "training.efort=1,2"], "did you mean 'effort'"),
        (["--try", "training.effort=2..1"], "the lower first"),
        (["--try", "training.effort="], "a list of values"),
        (["--try", "training.effort"], "--try takes"),
        (["--algorithms", "ppo", "pop"], "unknown algorithm 'pop'"),
        (["--set", "stages=[{name: a}]", "--try", "stages.0.instruments=ideal,real"], "the last stage"),
        (["--seeds", "0"], "seeds must be from 1"),
        (["--address", "127.0.0.1"], "expected HOST:PORT"),
        (["--address", "127.0.0.1:{port}"], "no Ray cluster at"),
        (["--out", "."], "has its own"),
    ],
)
def test_bad_input_is_refused_before_any_run(tmp_path, monkeypatch, capfd, options, message):
    load_scenario_text(tmp_path, SHORT_SCENARIO)
    monkeypatch.chdir(tmp_path)
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        options = [option.replace("{port}", str(closed_socket.getsockname()[1])) for option in options]
        assert main(["sweep", "scenario.yaml", "--out", "sweep", *options]) == 2
    assert message in capfd.readouterr().err
    assert not Path("sweep").exists()
