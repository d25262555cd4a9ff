"""Starting beside a live loop, before the PLC, after a crash, and on a full disk."""

import configparser
import errno
import math
from importlib.resources import files
from pathlib import Path

import pytest

from bumpless.api import check_wiring, connection, deploy, excite
from bumpless.api.connection import RESTARTED_VARIABLE, EquipmentConnection
from bumpless.deploy.policy_file import PolicyFile
from bumpless.deploy.safety.equipment_protocol import UnreachableError
from support import deploy_fixtures as fixtures
from support.commissioning_fixtures import RegisterTransport, install_virtual_plant, save_policy


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return save_policy(tmp_path_factory.mktemp("startup") / "policy.onnx")


def simulate_foreign_grant(monkeypatch, heartbeat_times):
    plant = install_virtual_plant(monkeypatch, fixtures.create_equipment_file(), settle_s=fixtures.SCAN)

    def write_echo():
        plant.twin.write_tags({"handshake.request": 1, "handshake.echo": plant.twin.plc.counter})

    write_echo()
    plant.twin.run_until(2 * fixtures.SCAN)
    assert plant.twin.plc.granted
    plant.at = dict.fromkeys(heartbeat_times, write_echo)
    return plant


COMMANDS = {
    "deploy": lambda policy: deploy(policy, fixtures.create_equipment_file(), engage=True, duration=2),
    "wiring": lambda policy: check_wiring(policy, fixtures.create_equipment_file(), go_ahead=lambda _: True),
    "excite": lambda _: excite(
        fixtures.create_scenario(), fixtures.create_equipment_file(), engage=True, duration=6
    ),
}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("interval", "shows_echo"),
    [(fixtures.PERIOD, True), (3 * fixtures.PERIOD, True), (fixtures.PERIOD, False)],
)
def test_live_loop_is_not_displaced(monkeypatch, policy, command, interval, shows_echo):
    plant = simulate_foreign_grant(monkeypatch, [interval * count for count in range(1, 50)])
    if not shows_echo:
        monkeypatch.setattr(RegisterTransport, "read_output", lambda *_: None)
    assert "the echo is advancing" in COMMANDS[command](policy)["refused"][0]
    assert (plant.log.list_commands(), plant.log.find_shed_time()) == ([], None)


@pytest.mark.parametrize("command", COMMANDS)
def test_grant_of_a_dead_process_is_recovered(monkeypatch, policy, command):
    plant = simulate_foreign_grant(monkeypatch, [])
    assert COMMANDS[command](policy)["ok"]
    assert plant.log.find_grant_time(plant.log.find_shed_time()) < fixtures.WATCHDOG + 3


def start_connection(policy, messages, **options):
    policy_file = PolicyFile.load(policy)
    with EquipmentConnection(policy_file, fixtures.create_equipment_file(), None, messages.append) as link:
        return link.start_connection(policy_file, 1, True, True, **options)


@pytest.mark.parametrize("wait_s", [0, math.inf])
def test_start_waits_for_the_plc_and_then_stays_in_shadow(monkeypatch, policy, wait_s):
    install_virtual_plant(monkeypatch, fixtures.create_equipment_file())
    attempts, messages, connect = [], [], RegisterTransport.connect

    def connect_on_third_attempt(self, points):
        attempts.append(self)
        if len(attempts) < 3:
            raise UnreachableError("no reply")
        return connect(self, points)

    monkeypatch.setattr(RegisterTransport, "connect", connect_on_third_attempt)
    monkeypatch.setattr(connection, "RETRY_INTERVAL_S", 0)
    if wait_s:
        assert start_connection(policy, messages, wait_s=wait_s) == ([], False, False)
        assert messages.count("alarm: waiting for the equipment: no reply") == 1
    else:
        with pytest.raises(UnreachableError):
            start_connection(policy, messages)
    assert start_connection(policy, []) == ([], True, True) if wait_s else len(attempts) == 1


def test_service_restarts_in_shadow(monkeypatch, policy):
    unit = configparser.ConfigParser(strict=False, interpolation=None)
    unit.read_string((files("bumpless.deploy") / "bumpless@.service").read_text())
    service = unit["Service"]
    assert (service["Restart"], service["TimeoutStopSec"]) == ("always", "infinity")
    assert (
        f"{RESTARTED_VARIABLE}=1 > {service['EnvironmentFile'].removeprefix('-')}" in service["ExecStopPost"]
    )
    install_virtual_plant(monkeypatch, fixtures.create_equipment_file())
    monkeypatch.setenv(RESTARTED_VARIABLE, "1")
    assert start_connection(policy, []) == ([], False, False)


def test_unwritable_recording_directory_only_raises_an_alarm(monkeypatch, policy, state_dir):
    plant, messages = install_virtual_plant(monkeypatch, fixtures.create_equipment_file()), []
    recordings = Path(deploy(policy, fixtures.create_equipment_file(), duration=0.2)["recording"]).parent
    recordings.rename(state_dir / "moved")
    recordings.touch()
    for engage in (False, True):
        result = deploy(
            policy, fixtures.create_equipment_file(), engage=engage, duration=2, notify=messages.append
        )
        assert (result["ok"], result["engaged"], result["shadow"]) == (True, engage, None)
        assert result["unrecorded_cycles"] == result["cycles"]
    assert any(message.startswith("alarm: running unrecorded") for message in messages)
    assert plant.log.find_grant_time()


def test_engaging_is_refused_where_a_trip_could_not_be_latched(monkeypatch, policy):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    plant = install_virtual_plant(monkeypatch, fixtures.create_equipment_file())
    monkeypatch.setattr(Path, "mkdir", raise_disk_full)
    assert (
        "No space left"
        in deploy(policy, fixtures.create_equipment_file(), engage=True, duration=1)["refused"][0]
    )
    assert plant.log.list_writes() == []
