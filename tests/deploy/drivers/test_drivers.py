"""One contract test over every driver and peer, followed by protocol-specific tests."""

import math
import os
import time
from contextlib import ExitStack, closing, suppress

import pytest

from bumpless.deploy.drivers.driver import create_transport
from bumpless.deploy.drivers.modbus_line import SerialLine
from bumpless.deploy.drivers.opcua_certificates import ensure_certificate
from bumpless.deploy.drivers.tag_equipment import TagEquipment
from bumpless.deploy.runtime.clock import RealClock
from bumpless.deploy.runtime.scan_loop import ScanLoop
from bumpless.deploy.safety.equipment_protocol import NoReplyError, RefusedError
from bumpless.deploy.safety.status_codes import LoopState
from bumpless.plant.errors import InputError
from bumpless.sims.twin.simulated_driver import SimulatedEquipment
from support import deploy_fixtures as fixtures
from support import peer_processes as peers
from support.loop_harness import SLOW_SPEED, serve_twin, wait_until
from support.ports import allocate_port

TIMEOUT_S = 5.0
RTU = {"host": None, "port": None, "baudrate": 115200, "parity": "none"}
OPCUA = {
    "driver": "opcua",
    "server_certificate": "server.der",
    "username": "operator",
    **fixtures.create_named_tags("ns=1;s="),
}
PYTHON = {
    "driver": "python",
    "factory": f"{peers.PEERS_DIRECTORY / 'python_plc.py'}:Plc",
    **fixtures.create_named_tags(),
}


@pytest.fixture(autouse=True)
def password(monkeypatch):
    monkeypatch.setenv("BUMPLESS_PASSWORD", "test only")


@pytest.fixture
def stack():
    with ExitStack() as entered:
        yield entered


@pytest.fixture(scope="module")
def node_opcua(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("node"), allocate_port()
    with peers.run_node_opcua_server(directory, port):
        yield lambda changes={}: fixtures.write_equipment_file(
            directory, {"url": f"opc.tcp://127.0.0.1:{port}", **changes}, OPCUA
        )


def create_equipment(stack, file):
    transport = create_transport(file, file.path.parent / "state")
    return stack.enter_context(closing(TagEquipment(file, fixtures.create_manifest(), transport)))


def connect_equipment(stack, file):
    equipment = create_equipment(stack, file)
    equipment.connect()
    return equipment


def try_read(equipment):
    with suppress(NoReplyError):
        return equipment.read(TIMEOUT_S)
    return None


def start_twin(stack, directory, changes=None, base=fixtures.MODBUS, **options):
    port = allocate_port()
    endpoint = {"url": f"opc.tcp://127.0.0.1:{port}"} if base is OPCUA else {"port": port}
    return stack.enter_context(
        serve_twin(
            fixtures.write_equipment_file(directory, endpoint | (changes or {}), base), directory, **options
        )
    )


def start_rtu_twin(stack, directory, speed=1.0):
    client_port, server_port = stack.enter_context(peers.open_serial_pair(directory))
    return start_twin(stack, directory, {**RTU, "serial": client_port}, serial=server_port, speed=speed)


def start_libmodbus_tcp(stack, directory, changes=None):
    port = allocate_port()
    stack.enter_context(peers.run_libmodbus_server(directory, "tcp", port))
    return fixtures.write_equipment_file(directory, {"port": port, **(changes or {})})


def start_libmodbus_rtu(stack, directory):
    client_port, server_port = stack.enter_context(peers.open_serial_pair(directory))
    stack.enter_context(peers.run_libmodbus_server(directory, "rtu", server_port))
    return fixtures.write_equipment_file(directory, {**RTU, "serial": client_port})


PEER_FACTORIES = {
    "twin_tcp": lambda stack, directory: start_twin(stack, directory).file,
    "twin_rtu": lambda stack, directory: start_rtu_twin(stack, directory).file,
    "twin_opcua": lambda stack, directory: start_twin(stack, directory, base=OPCUA).file,
    "python": lambda _, directory: fixtures.write_equipment_file(directory, base=PYTHON),
    "libmodbus_tcp": start_libmodbus_tcp,
    "libmodbus_rtu": start_libmodbus_rtu,
}


@pytest.mark.parametrize("peer", [*PEER_FACTORIES, "node_opcua", "simulated"])
def test_contract(peer, stack, tmp_path, request):
    manifest, clock = fixtures.create_manifest(), RealClock()
    if peer == "simulated":
        equipment = SimulatedEquipment(fixtures.create_scenario(), manifest)
        clock = equipment.clock
    else:
        file = (
            PEER_FACTORIES[peer](stack, tmp_path)
            if peer in PEER_FACTORIES
            else request.getfixturevalue(peer)()
        )
        equipment = create_equipment(stack, file)
    wiring = equipment.connect()
    first = equipment.read(TIMEOUT_S)
    assert first.measured == pytest.approx([10, 40, 20], abs=0.05)
    assert first.readback == pytest.approx([5, 40], abs=0.002)
    assert 11 <= first.setpoint[0] <= 13
    assert (wiring.handshake, first.granted, all(first.permitted)) == (True, False, True)

    loop = ScanLoop(manifest, fixtures.IntegratorPolicy(), equipment, wiring, clock)
    loop.cycle_log.listeners.append(
        lambda _: loop.cycle_log.state_counts[LoopState.ACTIVE] == 5 and loop.request_stop()
    )
    loop.request_engage()
    loop.run(10)
    summary = loop.cycle_log.build_summary()
    assert (summary["engaged"], summary["cause"], loop.refusals) == (True, None, [])

    command = equipment.encode_command([7.123, 33.3333], [0, 0], [10, 33.3333])
    assert command == pytest.approx([7.123, 33.3333], abs=0.004)
    assert command[1] <= 33.3333
    for request_up in (False, True, False):
        equipment.write(command, equipment.read(TIMEOUT_S).counter, request_up, TIMEOUT_S)
        clock.wait_until(clock.get_time() + fixtures.PERIOD)
        reading = equipment.read(TIMEOUT_S)
        assert (reading.granted, reading.counter != first.counter) == (request_up, True)
        assert not request_up or reading.readback == pytest.approx(command)


def test_mbpoll_reads_the_twin_and_sets_its_setpoint(stack, tmp_path):
    served = start_twin(stack, tmp_path)
    port, equipment = served.file.port, connect_equipment(stack, served.file)
    assert peers.run_mbpoll(port, "-t", "3:float", "-B", "-r", "0") == [pytest.approx(10, abs=0.02)]
    assert peers.run_mbpoll(port, "-t", "3:float", "-r", "3") == [20]  # Low word first.
    assert peers.run_mbpoll(port, "-t", "3", "-r", "7", "-c", "2") == [11059, 8]
    assert peers.run_mbpoll(port, "-t", "1", "-r", "0") == [1]
    peers.run_mbpoll(port, "-t", "4:float", "-B", "-r", "20", write=["12.625"])
    equipment.write([6.5, 25], 77, False, TIMEOUT_S)
    served.wait_periods(1)
    assert equipment.read(TIMEOUT_S).setpoint == [12.625, 50]
    assert peers.run_mbpoll(port, "-t", "4", "-r", "0", "-c", "5") == [0x40D0, 0, 6912, 77, 0]


def test_a_refused_address_is_named_before_anything_is_written(stack, tmp_path):
    file = start_libmodbus_tcp(stack, tmp_path, {"actuators.pump.holding_register": 40001})
    with pytest.raises(InputError, match=r"actuators.pump: .* \(illegal address\); addresses count from 0"):
        connect_equipment(stack, file)


def test_request_coil_is_written_after_the_commands_and_before_the_echo(stack, tmp_path):
    served = start_twin(
        stack,
        tmp_path,
        {"handshake.request": None, "handshake.request.coil": 5, "handshake.echo.holding_register": 9},
    )
    connect_equipment(stack, served.file).write([6, 50], 3, True, TIMEOUT_S)
    order = [list(write) for write in served.log.list_writes()]
    assert order == [["command.pump", "command.heater"], ["handshake.request"], ["handshake.echo"]]


def test_command_register_is_the_readback_without_a_handshake(stack, tmp_path):
    served = start_twin(stack, tmp_path, {"handshake": "none", "actuators.pump.readback": None})
    equipment = connect_equipment(stack, served.file)
    assert equipment.read(TIMEOUT_S).readback[0] == 5
    equipment.write([6, 50], 0, True, TIMEOUT_S)
    assert equipment.read(TIMEOUT_S).readback[0] == 6


def test_a_signed_counter_wraps_as_an_unsigned_one(stack, tmp_path):
    served = start_twin(stack, tmp_path, {"handshake.counter.type": "int16", "handshake.echo.type": "int16"})
    served.twin.plc.counter = 40000
    served.wait_periods(1)
    equipment = connect_equipment(stack, served.file)
    count = equipment.read(TIMEOUT_S).counter
    equipment.write([5, 40], count, False, TIMEOUT_S)
    assert served.log.list_writes()[0]["handshake.echo"] + 65536 == count > 40000


def test_invalid_serial_reply_does_not_corrupt_the_next_read(stack, tmp_path):
    served = start_rtu_twin(stack, tmp_path, SLOW_SPEED)
    equipment = connect_equipment(stack, served.file)
    for fault in ("drop", "late", "short", "drip", "wrong_id"):
        served.inject_fault(f"{fault} once")
        with pytest.raises(NoReplyError):
            equipment.read(0.4 * fixtures.PERIOD / SLOW_SPEED)
        served.wait_periods(1)
        scans = served.twin.scan_count
        assert equipment.read(TIMEOUT_S).counter >= scans


def test_buffered_serial_reply_times_out_after_its_deadline(stack):
    server_port, client_port = (stack.enter_context(os.fdopen(end, "r+b", 0)) for end in os.openpty())
    line = stack.enter_context(
        closing(
            SerialLine(fixtures.create_equipment_file({**RTU, "serial": os.ttyname(client_port.fileno())}))
        )
    )
    line.send_frame(b"?", time.monotonic() + TIMEOUT_S)
    server_port.write(b"ab")
    assert line.receive_bytes(1, time.monotonic() + TIMEOUT_S) == b"a"
    with pytest.raises(TimeoutError):
        line.receive_bytes(1, time.monotonic())


def test_opcua_writes_declared_types_and_reads_uncertain_as_bad(stack, node_opcua):
    file = node_opcua({"actuators.pump.node": "ns=1;s=Precise", "sensors.ambient.node": "ns=1;s=Doubtful"})
    equipment = connect_equipment(stack, file)
    assert equipment.encode_command([0.1, 50], [0, 0], [10, 100]) == [0.1, 50]
    equipment.write([0.1, 50], 0, False, TIMEOUT_S)
    assert math.isnan(equipment.read(TIMEOUT_S).measured[2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actuators.pump.node": "ns=1;s=Doubtful"}, "actuators.pump: node ns=1;s=Doubtful is read-only"),
        ({"sensors.level.node": "ns=1;s=Levl"}, "is not a variable on the server .BadNodeIdUnknown"),
        ({"sensors.level.node": "ns=1;s=Words"}, "holds String"),
        ({"sensors.level.node": "Level"}, "is no node id"),
        ({"sensors.level.node": "ns=1;s=Pump"}, "is also written"),
        ({"sensors.level.type": "int16"}, "holds Float on the server, not int16"),
        ({"server_certificate": "other.der"}, "server_certificate: the server's certificate is not this one"),
        ({"server_certificate": "absent.der"}, "cannot be read"),
        ({"password_env": "NO_SUCH_VARIABLE"}, "in the environment variable NO_SUCH_VARIABLE"),
        ({"username": "stranger"}, "username: the server refuses this login"),
    ],
)
def test_opcua_misconfiguration_is_reported_on_connect(stack, node_opcua, changes, message):
    file = node_opcua(changes)
    ensure_certificate(file.path.parent, "other")
    with pytest.raises(InputError, match=message):
        connect_equipment(stack, file)


def test_opcua_reply_at_its_deadline_is_returned_or_raises_no_reply(stack, node_opcua):
    equipment, outcomes = connect_equipment(stack, node_opcua()), set()
    for timeout in [0.0002 * step for step in range(40)] * 2 + [TIMEOUT_S]:
        with suppress(NoReplyError):
            outcomes.add(equipment.read(timeout).measured[0])
        wait_until(lambda: try_read(equipment))
    assert outcomes == {10}


def test_opcua_faults_and_reconnection(stack, tmp_path):
    served = start_twin(stack, tmp_path, base=OPCUA, speed=SLOW_SPEED)
    equipment = connect_equipment(stack, served.file)
    assert (tmp_path / "state/certificates/client.key.pem").stat().st_mode & 0o077 == 0
    assert equipment.transport.read_twin_speed() == SLOW_SPEED
    served.inject_fault("bad level")
    served.inject_fault("refuse heater")
    assert math.isnan(equipment.read(TIMEOUT_S).measured[0])
    with pytest.raises(RefusedError, match=r"command\.heater: BadDeviceFailure"):
        equipment.write([5, 40], 0, False, TIMEOUT_S)
    for fault in ("late once", "dead"):
        served.inject_fault(fault)
        with pytest.raises(NoReplyError):
            equipment.read(0.25 * fixtures.PERIOD / SLOW_SPEED)
    with pytest.raises(NoReplyError):
        equipment.write([5, 40], 0, True, TIMEOUT_S)

    served.inject_fault("clear")
    assert wait_until(lambda: try_read(equipment)).measured[2] == 20
    assert len(served.log.list_writes()) == 1  # The failed write was not queued.

    pinned = ensure_certificate(tmp_path, "other")[0]
    file = fixtures.write_equipment_file(
        tmp_path, {"url": served.file.url, "server_certificate": str(pinned)}, OPCUA
    )
    with pytest.raises(InputError, match="the server's certificate is not this one"):
        connect_equipment(stack, file)


def test_python_driver_that_hangs_times_out_and_one_that_raises_is_refused(stack, tmp_path):
    equipment = connect_equipment(
        stack, fixtures.write_equipment_file(tmp_path, {"options.level": 11}, PYTHON)
    )
    with pytest.raises(RefusedError, match="the pump is locked out"):
        equipment.write([2, 40], 0, False, TIMEOUT_S)
    with pytest.raises(NoReplyError):
        equipment.write([1, 40], 0, False, 0.01)
    with pytest.raises(NoReplyError):
        equipment.read(TIMEOUT_S)
    equipment.transport._device.unblocked.set()
    assert wait_until(lambda: try_read(equipment)).measured[0] == 11


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"factory": "absent.py:Plc"}, "factory: FileNotFoundError"),
        ({"factory": "collections:OrderedDict"}, "no attribute 'read'"),
        ({"actuators.heater.node": "Pump"}, "is also written as another tag"),
        ({"options.colour": 1}, "unexpected keyword argument 'colour'"),
        ({"sensors.level": "Levl"}, r"sensors.level: read\(\) gives no 'Levl'"),
    ],
)
def test_python_driver_is_validated_on_connect(stack, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        connect_equipment(stack, fixtures.write_equipment_file(tmp_path, changes, PYTHON))
