"""`deploy` and `run_rehearsal` as a user calls them, and what they refuse."""

import json
import re
import subprocess
import sys
from itertools import chain, repeat
from types import SimpleNamespace

import onnx
import pandas as pd
import pytest

from bumpless.api import deploy
from bumpless.api.deployment import run_rehearsal
from bumpless.cli.main import main
from bumpless.deploy.policy_file import PolicyFile, attach_manifest
from bumpless.deploy.runtime import preflight
from bumpless.plant.errors import InputError
from support import deploy_fixtures as fixtures
from support.loop_harness import collect_result, serve_twin
from support.ports import allocate_port

REJECTED = {"accepted": False, "reasons": ["it costs more"], "cost": {}, "episodes": 1000, "digest": ""}


@pytest.fixture
def simulated_equipment(tmp_path):
    return fixtures.write_yaml(tmp_path / "simulated.yaml", {"driver": "simulated"})


def test_a_run_directory_controls_its_simulated_plant_for_one_episode(policy_path, simulated_equipment):
    result = deploy(policy_path.parent, simulated_equipment, engage=True)
    assert result["ok"]
    assert result["states"] == {
        "shadow": 1,
        "arming": 2,
        "active": 98,
        "hold": 0,
        "fallback": 0,
        "tripped": 0,
    }
    last = pd.read_csv(f"{result['recording']}/cycles-000001.csv").iloc[-1]
    assert last["measured.level"] == pytest.approx(last["setpoint.level"], abs=0.05)


def test_a_constant_setpoint_replaces_the_schedule(policy_path, simulated_equipment):
    fixtures.write_yaml(simulated_equipment, {"driver": "simulated", "setpoints": {"level": 11.25}})
    result = deploy(policy_path, simulated_equipment, engage=True, duration=30)
    last = pd.read_csv(f"{result['recording']}/cycles-000001.csv").iloc[-1]
    assert last["measured.level"] == pytest.approx(11.25, abs=0.02)


def test_the_command_is_read_only_without_engage(policy_path, simulated_equipment, capfd):
    assert (
        main(["deploy", str(policy_path), "--equipment", str(simulated_equipment), "--duration", "2 s"]) == 0
    )
    assert "10 cycles: 10 shadow.\nNothing was written." in capfd.readouterr().out


def test_rehearsal_engages_a_rejected_policy_and_writes_no_state(tmp_path, state_dir):
    (tmp_path / "policy.onnx").write_bytes(fixtures.create_policy_bytes(verdict=REJECTED))
    flooding = fixtures.create_scenario({"plant.rates.h": "2.9"})
    result = json.loads(json.dumps(run_rehearsal(tmp_path, flooding, duration=5)))
    assert (result["tripped"], result["cause"]) == (True, "level is outside its trip limits")
    assert result["cycles"] == sum(result["states"].values()) == 25
    assert result["states"]["fallback"] == 5  # From 16 to 19 at 2.9 a second.
    assert not state_dir.exists()


def test_a_simulated_plant_must_be_the_policy_s_own(policy_path):
    with pytest.raises(InputError, match=r"level \[mm\].*the policy's are level \[cm\]"):
        run_rehearsal(policy_path, fixtures.create_scenario({"sensors.level.unit": "mm"}), duration=1)


def replace_graph(data):
    model = onnx.load_model_from_string(data)
    other = onnx.load_model_from_string(fixtures.create_graph(0.0200001))
    model.graph.CopyFrom(other.graph)
    return model.SerializeToString()


def create_policy_with_wrong_fallback():
    law = {"type": "expression", "commands": {"pump": "0", "heater": "45"}}
    other = fixtures.create_manifest(fallback=law).fallback
    return attach_manifest(
        fixtures.create_graph(),
        fixtures.add_reference_vectors(fixtures.create_manifest()).model_copy(update={"fallback": other}),
    )


INVALID_POLICIES = {
    "has not been evaluated": lambda: fixtures.create_policy_bytes(verdict=None),
    "was not accepted: it costs more": lambda: fixtures.create_policy_bytes(verdict=REJECTED),
    "was altered": lambda: fixtures.create_policy_bytes(verdict=REJECTED).replace(
        b'"accepted": false', b'"accepted": true '
    ),
    "was altered after": lambda: fixtures.create_policy_bytes().replace(
        b'"trip": [1.0, 19.0]', b'"trip": [1.0, 19.9]'
    ),
    "altered after it was evaluated": lambda: replace_graph(fixtures.create_policy_bytes()),
    "the policy fails its test vectors: pump": lambda: attach_manifest(
        fixtures.create_graph(0.5), fixtures.add_reference_vectors(fixtures.create_manifest())
    ),
    "the fallback fails its test vectors: pump": create_policy_with_wrong_fallback,
    "has no test vectors": lambda: attach_manifest(fixtures.create_graph(), fixtures.create_manifest()),
}


def test_an_invalid_policy_is_refused_with_no_write(served_twin, tmp_path, capfd):
    for cause, make in INVALID_POLICIES.items():
        (tmp_path / "policy.onnx").write_bytes(make())
        assert main(["deploy", str(tmp_path), "--equipment", str(served_twin.file.path), "--engage"]) == 1
        assert cause in capfd.readouterr().out
    assert not served_twin.log.list_writes()


def test_only_an_intact_policy_may_run_in_shadow(policy_path, simulated_equipment, tmp_path):
    fixtures.write_yaml(tmp_path / "scenario.yaml", fixtures.SCENARIO)
    (tmp_path / "policy.onnx").write_bytes(fixtures.create_policy_bytes(verdict=REJECTED))
    result = deploy(tmp_path, simulated_equipment, duration=1)
    assert (result["ok"], result["warnings"]) == (True, ["the policy was not accepted: it costs more"])
    (tmp_path / "policy.onnx").write_bytes(replace_graph(fixtures.create_policy_bytes()))
    assert deploy(tmp_path, simulated_equipment, duration=1)["cycles"] == 0


def test_attaching_again_replaces_the_manifest():
    resealed = attach_manifest(
        fixtures.create_policy_bytes(verdict=REJECTED),
        fixtures.add_reference_vectors(fixtures.create_manifest()),
    )
    assert resealed == fixtures.create_policy_bytes()
    assert PolicyFile.from_bytes(resealed).list_problems() == []


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: b"name: a scenario\n", "not an ONNX file"),
        (lambda: b"", "no `bumpless` metadata"),
        (lambda: fixtures.create_policy_bytes()[:-50], "not an ONNX file"),
        (fixtures.create_graph, "no `bumpless` metadata"),
        (lambda: re.sub(rb'"format": \d', b'"format": 9', fixtures.create_policy_bytes()), "has format 9"),
        (lambda: fixtures.create_policy_bytes().replace(b'"period"', b'"perios"'), "metadata is damaged"),
        (lambda: fixtures.create_policy_bytes().replace(b'{"period"', b'["period"'), "metadata is damaged"),
        (lambda: fixtures.create_policy_bytes().replace(b"MatMul", b"MatMuk"), "ONNX Runtime cannot load"),
        (
            lambda: attach_manifest(
                fixtures.create_graph(), fixtures.create_manifest({"sensors.ambient": None})
            ),
            "do not match its metadata",
        ),
    ],
)
def test_a_bad_policy_file_is_bad_input(data, message):
    with pytest.raises(InputError, match=message):
        PolicyFile.from_bytes(data())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sensors.level": None, "sensors.levl": {"input_register": 0}}, "did you mean 'level'"),
        ({"sensors.level.unit": "kg"}, "cannot convert kg to cm"),
        ({"actuators.heater.scaled": [0, 10]}, "100 is 276480 in the tag"),
        ({"handshake": None}, "say so with `handshake: none`"),
    ],
)
def test_wiring_that_does_not_match_is_refused_with_no_write(
    served_twin, policy_path, tmp_path, changes, message
):
    file = fixtures.write_yaml(
        tmp_path / "wrong.yaml", fixtures.MODBUS, {"port": served_twin.file.port, **changes}
    )
    with pytest.raises(InputError, match=message):
        deploy(policy_path, file, engage=True, duration=1)
    assert not served_twin.log.list_writes()


@pytest.mark.parametrize(("read", "warned"), [(0.0019, False), (0.0021, True)])
def test_a_round_trip_of_a_fiftieth_of_the_period_is_negligible(read, warned):
    assert (
        bool(preflight.list_delay_warnings(fixtures.create_manifest({"actuators.pump.delay": 0}), read))
        == warned
    )


def test_a_slow_round_trip_is_warned_of_before_engaging(served_twin, tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "NEGLIGIBLE_DELAY_FRACTION", 0)
    (tmp_path / "policy.onnx").write_bytes(fixtures.create_policy_bytes({"actuators.pump.delay": 0}))
    messages = []
    deploy(tmp_path, served_twin.file, engage=True, duration=1, notify=messages.append)
    assert "longer than the delay trained for (pump 0 s" in messages[0]
    assert "have not passed `bumpless wiring`" in messages[2]
    assert any("arming" in message for message in messages[3:])


def test_a_period_that_the_loop_cannot_keep_is_refused_with_no_write(served_twin, tmp_path):
    (tmp_path / "policy.onnx").write_bytes(
        fixtures.create_policy_bytes({"period": 0.0001, "episode": 1, "actuators.heater.max_rate": None})
    )
    result = deploy(tmp_path, served_twin.file, engage=True, duration=1)
    assert (result["ok"], result["cycles"]) == (False, 0)
    assert "cannot keep a period of 0.1 ms: its shortest period is 1 ms; a read takes" in result["refused"][0]
    messages = []
    result = deploy(tmp_path, served_twin.file, commands=["engage"], duration=1, notify=messages.append)
    assert any("'engage' is refused: the loop cannot keep" in message for message in messages)
    assert (result["engaged"], served_twin.log.list_writes()) == (False, [])


@pytest.mark.parametrize(
    ("times", "parts"),
    [
        ((0.39, 0.19, 0.21), []),
        ((0.41, 0.01, 0.02), ["a read"]),
        ((0.01, 0.21, 0.22), ["the policy"]),
        ((0.39, 0.19, 0.23), ["a cycle"]),
    ],
)
def test_each_part_of_a_cycle_must_fit_its_fraction_of_the_period(times, parts):
    overruns = preflight.list_overruns(preflight.CycleTimes(*times), 1.0)
    assert [text.split(" takes")[0] for text in overruns] == parts


@pytest.mark.parametrize(
    ("slow_read_count", "speed", "refused"), [(10, 1, False), (1000, 1, True), (1000, 0.5, False)]
)
def test_only_reads_that_stay_too_slow_refuse_the_period(monkeypatch, slow_read_count, speed, refused):
    durations, elapsed = chain([0.1] * slow_read_count, repeat(0.001)), []
    fake_time = SimpleNamespace(
        perf_counter=lambda: sum(elapsed), monotonic=lambda: sum(elapsed), sleep=elapsed.append
    )
    monkeypatch.setattr(preflight, "time", fake_time)
    equipment = SimpleNamespace(read=lambda timeout: elapsed.append(next(durations)))
    assert (
        bool(
            preflight.check_timing(
                fixtures.create_manifest(), fixtures.IntegratorPolicy(), equipment, speed
            ).refusals
        )
        == refused
    )


def test_speed_needs_a_twin_at_that_speed(served_twin, policy_path):
    with pytest.raises(InputError, match="the twin runs at 1"):
        deploy(policy_path, served_twin.file, engage=True, speed=50)
    assert not served_twin.log.list_writes()


def test_a_slow_plant_runs_faster_than_real_time_from_two_terminals(tmp_path):
    slow = {"period": 5, "episode": 500}
    fixtures.write_yaml(tmp_path / "scenario.yaml", fixtures.SCENARIO, slow)
    (tmp_path / "policy.onnx").write_bytes(fixtures.create_policy_bytes(slow))
    file = fixtures.write_yaml(
        tmp_path / "plc.yaml", fixtures.MODBUS, {"port": allocate_port(), "handshake.timeout": 25}
    )
    common = [tmp_path, "--equipment", file, "--speed", "25", "--json"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    twin = subprocess.Popen([fixtures.BUMPLESS, "twin", *common], text=True, **pipes)
    try:
        assert "serving bench" in twin.stderr.readline()
        twin.stdin.write("setpoint level 12.75\n")
        twin.stdin.flush()
        result = deploy(tmp_path, file, engage=True, duration=50, speed=25)
    finally:
        code, served = collect_result(twin)
    assert (code, result["ok"], result["engaged"]) == (0, True, True)
    assert (
        pd.read_csv(f"{result['recording']}/cycles-000001.csv")["setpoint.level"].dropna().iloc[-1] == 12.75
    )
    times = pd.read_json(served["log"], lines=True).query("event == 'write'")["time"]
    assert times.diff().median() == 5


def test_the_twin_refuses_a_file_that_points_at_real_equipment(tmp_path, policy_path, capfd):
    file = fixtures.write_yaml(tmp_path / "real.yaml", fixtures.MODBUS, {"host": "plc.invalid"})
    assert main(["twin", str(policy_path.parent), "--equipment", str(file)]) == 2
    assert "real.yaml:2: host: `deploy` with this file would reach plc.invalid" in capfd.readouterr().err


def test_unreachable_equipment_is_bad_input(tmp_path, policy_path):
    with pytest.raises(InputError, match=r"equipment.yaml:2: host: no reply .* Connection refused"):
        deploy(policy_path, fixtures.write_equipment_file(tmp_path, {"port": allocate_port()}))


def test_deploying_loads_no_training_stack(policy_path, tmp_path):
    training_modules = [
        "torch",
        "mujoco",
        "pybullet",
        "jax",
        "scipy",
        "gymnasium",
        "bumpless.sims",
        "bumpless.policies",
    ]
    script = f"import sys; sys.modules.update(dict.fromkeys({training_modules}))\n"
    script += "from bumpless.cli.main import main; sys.exit(main(sys.argv[1:]))"
    with serve_twin(fixtures.write_equipment_file(tmp_path, {"port": allocate_port()}), tmp_path) as served:
        options = ["deploy", policy_path, "--equipment", served.file.path, "--duration", "0.6"]
        process = subprocess.run([sys.executable, "-c", script, *options], capture_output=True, text=True)
        assert (process.returncode, served.log.list_writes()) == (0, []), process.stderr
