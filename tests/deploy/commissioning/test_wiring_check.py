"""Wiring faults injected into the client's equipment file, against a twin that uses the correct file."""

import json
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

from bumpless.api import check_wiring, deploy, replay
from bumpless.cli.main import main
from bumpless.deploy.commissioning.pulse_plan import list_idle_loaded_efforts
from bumpless.plant.errors import InputError
from support import deploy_fixtures as fixtures
from support.commissioning_fixtures import RESPONSES, STEP_RESPONSE, install_virtual_plant, save_policy
from support.loop_harness import serve_twin
from support.ports import allocate_port

ACTUATORS = fixtures.MODBUS["actuators"]
# Two similar loops, so that the static checks detect neither a swap nor a wrong unit.
SYMMETRIC_PLANT = {"plant.states.warmth.start": 12, "actuators.heater.start": 12}
SYMMETRIC_TAGS = {
    "sensors.temperature": None,
    "sensors": {"temperature": {"input_register": 14, "type": "float32"}},
}


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return save_policy(tmp_path_factory.mktemp("wiring") / "policy.onnx")


def run_check(policy, changes=None, **options):
    return check_wiring(
        policy, fixtures.create_equipment_file(changes), **{"go_ahead": lambda _: True, **options}
    )


def test_correct_wiring_passes_with_pulses_inside_every_limit(monkeypatch, policy):
    plant, plans = install_virtual_plant(monkeypatch, fixtures.create_equipment_file()), []
    result = run_check(policy, go_ahead=lambda plan: not plans.append(plan))
    assert (result["ok"], result["mistakes"]) == (True, [])
    ratios = {(gain["actuator"], gain["sensor"]): gain["ratio"] for gain in result["answers"]}
    assert ratios == pytest.approx({("pump", "level"): 1, ("heater", "temperature"): 1}, abs=0.1)
    assert result["untested"] == ["ambient"]
    assert "pump by up to 0.5 V either way" in plans[0]
    commands = np.array(plant.log.list_commands())
    assert abs(commands - [5, 40]).max(axis=0) == pytest.approx([0.5, 5], abs=0.01)
    assert np.all(abs(np.diff(commands, axis=0)) <= np.array([2, 25]) * fixtures.PERIOD + 1e-4)
    assert commands[-1] == pytest.approx([5, 40], abs=0.01)
    assert plant.log.list_writes()[-1]["handshake.request"] == 0
    assert replay(result["recording"])["ok"]


def test_nothing_is_written_without_confirmation(monkeypatch, policy):
    plant = install_virtual_plant(monkeypatch, fixtures.create_equipment_file())
    result = check_wiring(policy, fixtures.create_equipment_file())
    assert (result["ok"], result["nudged"], plant.log.list_writes()) == (False, False, [])
    # An inconclusive check does not block engaging.
    assert deploy(policy, fixtures.create_equipment_file(), engage=True, duration=1)["engaged"]


@pytest.mark.parametrize(
    ("at_terminal", "typed", "is_pulsed"), [(True, "yes", True), (True, "", False), (False, "yes", False)]
)
def test_confirmation_requires_yes_from_a_terminal(
    monkeypatch, policy, tmp_path, capfd, at_terminal, typed, is_pulsed
):
    file = fixtures.write_equipment_file(tmp_path)
    plant = install_virtual_plant(monkeypatch, file)
    monkeypatch.setattr(
        "sys.stdin", SimpleNamespace(isatty=lambda: at_terminal, readline=lambda: typed + "\n")
    )
    code = main(["wiring", str(policy), "--equipment", str(file.path)])
    assert (code, bool(plant.log.list_writes())) == (1 - is_pulsed, is_pulsed)
    assert ("agrees with the model" if is_pulsed else "--nudge") in capfd.readouterr().out


INJECTED_FAULTS = {
    "swapped sensors": (
        {"sensors.level.input_register": 14, "sensors.temperature.input_register": 0},
        "swapped",
        {"level", "temperature"},
    ),
    "reversed sensor": ({"sensors.level": {"raw": [0, 20], "scaled": [20, 0]}}, "reversed", {"level"}),
    "reversed actuator": ({"actuators.pump": {"raw": [0, 10], "scaled": [10, 0]}}, "reversed", {"pump"}),
    "unit detected statically": ({"sensors.level.unit": "mm"}, "units", {"level"}),
    "unit detected by pulses": (
        {"sensors.temperature.raw": [0, 1000], "sensors.temperature.scaled": [0, 100]},
        "units",
        {"temperature"},
    ),
    "actuator's scale": ({"actuators.heater.scaled": [0, 500]}, "units", {"heater"}),
    "sensor's word order": ({"sensors.level.order": "CDAB"}, "word order", {"level"}),
    "steady sensor's word order": ({"sensors.ambient.order": "ABCD"}, "word order", {"ambient"}),
    "actuator's word order": ({"actuators.pump.order": "CDAB"}, "word order", {"pump"}),
    "command's word order": (
        {"actuators.pump.order": "CDAB", "actuators.pump.readback.order": "ABCD"},
        "word order",
        {"pump"},
    ),
    "another tag": ({"sensors.temperature.input_register": 40}, "no response", {"temperature"}),
}


@pytest.mark.parametrize("fault_name", INJECTED_FAULTS)
def test_wiring_fault_is_reported_and_blocks_engaging(monkeypatch, policy, fault_name):
    changes, kind, signals = INJECTED_FAULTS[fault_name]
    plant = install_virtual_plant(
        monkeypatch, fixtures.create_equipment_file(SYMMETRIC_TAGS), fixtures.create_scenario(SYMMETRIC_PLANT)
    )
    first = run_check(policy, SYMMETRIC_TAGS | changes)["mistakes"][0]
    assert first["kind"] == kind, first
    assert signals <= set(first["signals"])
    assert all(name in first["text"] for name in signals)
    written = len(plant.log.list_writes())
    result = deploy(
        policy, fixtures.create_equipment_file(SYMMETRIC_TAGS | changes), engage=True, reset=True, duration=1
    )
    assert first["text"] in result["refused"][0]
    assert len(plant.log.list_writes()) == written


def test_swapped_commands_are_detected_from_their_readbacks(monkeypatch, policy):
    same_type_tags = {
        "actuators.heater": None,
        "actuators": {"heater": {**ACTUATORS["pump"], "holding_register": 6}},
    }
    same_type_tags["actuators"]["heater"]["readback"] = {"input_register": 16}
    install_virtual_plant(
        monkeypatch,
        fixtures.create_equipment_file(same_type_tags),
        fixtures.create_scenario({"actuators.heater.start": 7}),
    )
    swapped = {"actuators.pump.holding_register": 6, "actuators.heater.holding_register": 0}
    (fault,) = run_check(policy, same_type_tags | swapped)["mistakes"]
    assert (fault["kind"], set(fault["signals"])) == ("swapped", {"pump", "heater"})


def test_integer_word_order_fault_is_not_reported_as_units(monkeypatch, policy):
    tags = {"sensors.level.type": "int32", "sensors.level.unit": "um"}
    install_virtual_plant(monkeypatch, fixtures.create_equipment_file(tags))
    (fault,) = run_check(policy, tags | {"sensors.level.order": "CDAB"})["mistakes"]
    assert (fault["kind"], "order: ABCD" in fault["text"]) == ("word order", True)


def test_correcting_the_file_unblocks_engaging(monkeypatch, policy):
    install_virtual_plant(monkeypatch, fixtures.create_equipment_file())
    assert "order: ABCD" in run_check(policy, {"sensors.level.order": "CDAB"})["mistakes"][0]["text"]
    assert deploy(policy, fixtures.create_equipment_file(), engage=True, duration=1)["engaged"]


def test_operate_limit_releases_control_before_the_fallback_acts(monkeypatch, policy):
    plant = install_virtual_plant(monkeypatch, fixtures.create_equipment_file())
    plant.twin.inject_fault("force level 17 at 3.5 s")
    result = run_check(policy)
    assert "cut short: level is outside its operate limits" in result["mistakes"][-1]["text"]
    assert result["mistakes"][-1]["signals"] == ["level"]
    assert plant.log.list_writes()[-1]["handshake.request"] == 0
    pump, heater = np.array(plant.log.list_commands(3.3)).T
    assert (sorted(set(pump), reverse=True), len(set(heater))) == (pytest.approx([5.5, 5.1, 5]), 1)
    assert len(plant.log.list_writes(3.5)) <= 4  # Two of them restore the pump.
    assert (
        "failed its check"
        in deploy(policy, fixtures.create_equipment_file(), engage=True, duration=1)["refused"][0]
    )


def test_divergent_plant_is_not_pulsed(monkeypatch, tmp_path):
    truncated = {name: step | {"change": step["change"][:10]} for name, step in RESPONSES.items()}
    plant = install_virtual_plant(monkeypatch, fixtures.create_equipment_file())
    result = run_check(save_policy(tmp_path / "policy.onnx", step_responses=truncated))
    assert (result["ok"], plant.log.list_writes()) == (False, [])
    assert "runs away" in result["mistakes"][0]["text"]


@pytest.mark.parametrize(("growth", "is_pulsed"), [(1.005, True), (1.02, False)])
def test_unstable_plant_is_pulsed_only_if_growth_is_bounded(monkeypatch, tmp_path, growth, is_pulsed):
    plant = install_virtual_plant(monkeypatch, fixtures.create_equipment_file())
    result = run_check(save_policy(tmp_path / "policy.onnx", growth=growth))
    assert (result["ok"], bool(plant.log.list_writes())) == (is_pulsed, is_pulsed)


@pytest.mark.parametrize(("noise", "kind"), [(0.002, "reversed"), (0.3, "unproven")])
def test_reversed_goal_sensor_with_a_weak_response_never_passes(monkeypatch, tmp_path, noise, kind):
    weak_coupling = {"plant.rates.h": "0.1 * pump + 9.5 - h", "sensors.level.noise": noise}
    weak_coupling |= {"sensors.ambient.reads": "4 * pump"}
    responses = RESPONSES | {
        "pump": {"size": 0.5, "change": [[0.05 * value, 0, 2] for value in STEP_RESPONSE]}
    }
    policy = save_policy(tmp_path / "policy.onnx", step_responses=responses)
    install_virtual_plant(
        monkeypatch, fixtures.create_equipment_file(), fixtures.create_scenario(weak_coupling)
    )
    (fault,) = run_check(policy, {"sensors.level": {"raw": [0, 20], "scaled": [20, 0]}})["mistakes"]
    assert (fault["kind"], fault["signals"]) == (kind, ["level"])


@pytest.mark.parametrize(
    ("effort", "holding_effort", "is_pulsed"), [(0, 2, False), (0, 0, True), (5, 2, True)]
)
def test_idle_effort_under_load_is_not_pulsed(effort, holding_effort, is_pulsed):
    manifest = fixtures.create_manifest(
        step_responses=RESPONSES | {"pump": RESPONSES["pump"] | {"rest": holding_effort}}
    )
    efforts = {name: spec.model_copy(update={"kind": "effort"}) for name, spec in manifest.actuators.items()}
    assert list_idle_loaded_efforts(manifest, [effort, 40]) == []
    assert list_idle_loaded_efforts(manifest.model_copy(update={"actuators": efforts}), [effort, 40]) == [
        "pump"
    ] * (not is_pulsed)


def test_bad_input_is_refused(policy):
    with pytest.raises(InputError, match="at most 25%"):
        run_check(policy, size=5)
    with pytest.raises(InputError, match="handshake: is required"):
        run_check(policy, {"handshake": None})


def test_cli_reports_a_wiring_fault_over_a_loopback_socket(policy, tmp_path):
    port = {"port": allocate_port()}
    wrong = fixtures.write_yaml(
        tmp_path / "wrong.yaml", fixtures.MODBUS, port | {"sensors.level.order": "CDAB"}
    )
    with serve_twin(fixtures.write_equipment_file(tmp_path, port), tmp_path) as served:
        command = [fixtures.BUMPLESS, "wiring", policy, "--equipment", wrong, "--nudge", "--json"]
        process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, served.log.list_writes()) == (1, []), process.stderr
    assert json.loads(process.stdout)["mistakes"][0]["kind"] == "word order"


def test_sensor_fault_that_the_guard_detects_first_blocks_engaging(monkeypatch, tmp_path):
    policy = save_policy(tmp_path / "policy.onnx", changes={"sensors.level.frozen": 1})
    plant = install_virtual_plant(monkeypatch, fixtures.create_equipment_file())
    plant.twin.inject_fault("freeze level at 2 s for 3 s")
    fault = run_check(policy)["mistakes"][-1]
    assert (fault["kind"], fault["signals"][0]) == ("suspect", "level")
    result = deploy(policy, fixtures.create_equipment_file(), engage=True, reset=True, duration=1)
    assert "level is frozen" in result["refused"][0]
