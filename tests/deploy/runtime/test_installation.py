"""Latches, locks and wiring records follow the equipment, however its file is spelled."""

import hashlib
import json
import socket

import pytest

from bumpless.deploy.commissioning.wiring_faults import WiringFault
from bumpless.deploy.commissioning.wiring_record import WiringRecord
from bumpless.deploy.runtime.trip_latch import Installation
from support import deploy_fixtures as fixtures

PYTHON = {
    "driver": "python",
    "factory": "rig.py:Rig",
    "options": {"timeout": 1},
    **fixtures.create_named_tags(),
}
OPCUA = {
    "driver": "opcua",
    "url": "opc.tcp://127.0.0.1:4840",
    "security": "none",
    **fixtures.create_named_tags("ns=2;s="),
}
SERIAL = {key: value for key, value in fixtures.MODBUS.items() if key not in ("host", "port")} | {
    "serial": "bus"
}
MOVED_COMMANDS = {"actuators.pump.holding_register": 30, "actuators.heater.holding_register": 32}
MOVED_OUTPUTS = MOVED_COMMANDS | {
    "handshake.echo.holding_register": 33,
    "handshake.request.holding_register": 34,
}

SAME_EQUIPMENT = {
    "host name": (fixtures.MODBUS, {"host": "LocalHost"}),
    "IPv6 loopback": (fixtures.MODBUS, {"host": "::1"}),
    "device id": (fixtures.MODBUS, {"device_id": 255}),
    "low word of a float": (fixtures.MODBUS, MOVED_OUTPUTS | {"actuators.heater.holding_register": 1}),
    "handshake only": (fixtures.MODBUS, MOVED_COMMANDS),
    "options": (PYTHON, {"options.timeout": 2}),
    "factory path": (PYTHON, {"factory": "./lab/rig.py:Rig"}),
    "factory module": (PYTHON, {"factory": "lab.rig:Rig"}),
    "url": (OPCUA, {"url": "opc.tcp://localhost:4840/server"}),
    "serial path": (SERIAL, {"serial": "./bus"}),
}
OTHER_EQUIPMENT = {
    "port": (fixtures.MODBUS, {"port": 5021}),
    "address": (fixtures.MODBUS, {"host": "127.0.0.2"}),
    "registers": (fixtures.MODBUS, MOVED_OUTPUTS),
    "class": (PYTHON, {"factory": "rig.py:OtherRig"}),
    "serial device id": (SERIAL, {"device_id": 2}),
}


def latch_trip(installation):
    assert installation.acquire_outputs()
    installation.latch_trip("the cause", dict)
    installation.close()


def compute_digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:12]


@pytest.mark.parametrize("case", SAME_EQUIPMENT | OTHER_EQUIPMENT)
def test_lock_and_latch_are_shared_only_by_the_same_equipment(state_dir, case):
    (base, changes), is_same = (SAME_EQUIPMENT | OTHER_EQUIPMENT)[case], case in SAME_EQUIPMENT
    first, second = (
        Installation(fixtures.create_equipment_file(edit, base), state_dir, print) for edit in (None, changes)
    )
    assert first.acquire_outputs()
    assert second.acquire_outputs() != is_same
    second.close()
    latch_trip(first)
    assert (second.read_trip_cause() or "").startswith("the cause") == is_same
    second.reset_trip()
    assert second.read_trip_cause() is None
    # A reset clears only the addresses that its own file writes.
    assert (first.read_trip_cause() is None) == (is_same and "word" not in case and "handshake" not in case)


def test_latch_survives_a_name_that_no_longer_resolves(state_dir, monkeypatch):
    latch_trip(Installation(fixtures.create_equipment_file({"host": "localhost"}), state_dir, print))

    def raise_lookup_error(*_, **__):
        raise socket.gaierror

    with monkeypatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", raise_lookup_error)
        patch.setattr(socket, "gethostbyname", raise_lookup_error)
        assert Installation(
            fixtures.create_equipment_file({"host": "localhost"}), state_dir, print
        ).read_trip_cause()
    Installation(fixtures.create_equipment_file(), state_dir, print).reset_trip()
    assert (
        Installation(
            fixtures.create_equipment_file({"host": "localhost"}), state_dir, print
        ).read_trip_cause()
        is None
    )


def test_opcua_latch_follows_the_namespace_uri(state_dir):
    def create_installation(index, uri):
        installation = Installation(
            fixtures.create_equipment_file(None, OPCUA | fixtures.create_named_tags(f"ns={index};s=")),
            state_dir,
            print,
        )
        names = ("Pump", "Heater", "Echo", "Request")
        installation.resolve_identity({f"ns={index};s={name}": f"nsu={uri};s={name}" for name in names})
        return installation

    latch_trip(create_installation(2, "urn:line1"))
    assert create_installation(3, "urn:line1").read_trip_cause()
    assert create_installation(2, "urn:line2").read_trip_cause() is None


@pytest.mark.parametrize(
    ("base", "changes", "endpoint", "address"),
    [
        (fixtures.MODBUS, {}, "127.0.0.1 5020 1", "holding_register 2"),
        (fixtures.MODBUS, {"device_id": 0, "host": "localhost"}, "127.0.0.1 5020 7", "holding_register 0"),
        (PYTHON, {"options.timeout": 2}, "rig.py:Rig [('timeout', 1)]", "node Pump"),
        (OPCUA, {"actuators.pump.node": "nsu=urn:line1;s=Pump"}, "127.0.0.1 4840", "node ns=2;s=Pump"),
    ],
)
def test_format_1_latch_holds_until_reset(state_dir, base, changes, endpoint, address):
    latch = (
        state_dir / f"{base['driver']}-{compute_digest(endpoint)}" / f"trip-{compute_digest(address)}.json"
    )
    latch.parent.mkdir(parents=True)
    latch.write_text(content := json.dumps({"format": 1, "cause": "level is high", "time": "noon"}))
    installation = Installation(fixtures.create_equipment_file(changes, base), state_dir, print)
    assert installation.read_trip_cause() == "level is high, at noon"
    installation.reset_trip()
    assert installation.read_trip_cause() is None
    assert latch.with_name(f"reset-{latch.name}").read_text() == content


REVERSED = {"actuators.heater.scaled": [100, 0]}
REVERSED_TEXT = "the sign of heater is reversed: temperature answers heater the wrong way"
FORMAT_1_RECORD = "modbus-755693452ddf/wiring-34304c16aa2f.json"  # As version 1 named it for that file.
UNRELATED_EDITS = [
    {"actuators.pump.shed": "local"},
    {"actuators.heater.shed": 0},
    {"actuators.heater.unit": "%", "actuators.heater.type": "INT", "actuators.heater.order": "CDAB"},
    {"actuators.heater.feedback": {"input_register": 30, "tolerance": 5, "within": 2}},
    {"sensors.temperature.input_register": 40},
    {"device_id": 255, "host": "localhost"},
]


def open_record(state_dir, changes):
    return WiringRecord(
        Installation(fixtures.create_equipment_file(changes), state_dir, print), fixtures.create_manifest()
    )


@pytest.mark.parametrize("edit", UNRELATED_EDITS)
def test_wiring_block_holds_until_the_faulty_tag_changes(state_dir, edit):
    open_record(state_dir, REVERSED).save_result([WiringFault("reversed", ["heater"], REVERSED_TEXT)])
    assert open_record(state_dir, REVERSED | edit).list_fault_messages() == [REVERSED_TEXT]
    assert open_record(state_dir, edit).list_fault_messages() is None
    assert open_record(state_dir, REVERSED | edit | {"port": 5021}).list_fault_messages() is None
    open_record(state_dir, REVERSED | edit).save_result([])
    assert open_record(state_dir, REVERSED | edit).list_fault_messages() == []
    assert not open_record(state_dir, REVERSED).list_fault_messages()


def test_later_failure_does_not_erase_an_earlier_wiring_fault(state_dir):
    record = open_record(state_dir, REVERSED)
    record.save_result([WiringFault("reversed", ["heater"], REVERSED_TEXT)])
    record.save_result([WiringFault("units", ["level"], "the setpoint is wrong", ("setpoint",))])
    assert open_record(state_dir, REVERSED | {"setpoints.level": 12}).list_fault_messages() == [REVERSED_TEXT]
    for path in record.list_blocking_paths():
        path.unlink()
    assert record.list_fault_messages() is None


@pytest.mark.parametrize("first_edit", [{}, *UNRELATED_EDITS[:2], UNRELATED_EDITS[-1]])
def test_format_1_wiring_record_is_migrated(state_dir, first_edit):
    path = state_dir / FORMAT_1_RECORD
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"format": 1, "time": "noon", "mistakes": [REVERSED_TEXT]}))
    assert open_record(state_dir, {}).list_fault_messages() is None
    for edit in (first_edit, *UNRELATED_EDITS):
        assert open_record(state_dir, REVERSED | edit).list_fault_messages() == [REVERSED_TEXT]
    assert open_record(state_dir, {}).list_fault_messages() is None
    assert json.loads(path.read_text())["time"] == "noon"


def test_empty_wiring_record_blocks(state_dir):
    record = open_record(state_dir, {})
    record.save_result([])
    next(state_dir.glob("*/wiring-*.json")).write_text("")
    assert record.list_fault_messages() == ["its record is damaged"]
