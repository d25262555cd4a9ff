"""Servers that renumber their namespaces, and gateways that answer for a device they cannot reach."""

import asyncio
import socketserver
import struct
import threading
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest
from asyncua import Server, ua

from bumpless.deploy.drivers.driver import create_transport
from bumpless.deploy.drivers.tag_equipment import TagEquipment
from bumpless.deploy.safety.equipment_protocol import NoReplyError, RefusedError, UnreachableError
from bumpless.plant.errors import InputError
from support import deploy_fixtures as fixtures
from support.loop_harness import serve_twin, wait_until
from support.ports import allocate_port

TIMEOUT_S = 5.0
INPUTS = ("Level", "Temperature", "Ambient")


@pytest.fixture
def connect(tmp_path):
    with ExitStack() as stack:

        def connect_equipment(file):
            equipment = TagEquipment(file, fixtures.create_manifest(), create_transport(file, tmp_path))
            stack.enter_context(closing(equipment)).connect()
            return equipment

        yield connect_equipment


def read_or_none(equipment):
    with suppress(NoReplyError):
        return equipment.read(TIMEOUT_S)
    return None


class TwoNamespaceServer:
    """An OPC UA server with the same tags at ns=2 and ns=3. Each tag reads its namespace index at first."""

    def __init__(self):
        self.url, self.loop = f"opc.tcp://127.0.0.1:{allocate_port()}", asyncio.new_event_loop()

    def run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(60)

    async def start_server(self):
        self.server = server = Server()
        await server.init()
        server.set_endpoint(self.url)
        server.set_security_policy([ua.SecurityPolicyType.NoSecurity])
        for uri in ("urn:east", "urn:west"):
            index = await server.register_namespace(uri)
            for name in (*INPUTS, "Pump", "Heater"):
                node = await server.nodes.objects.add_variable(ua.NodeId(name, index), name, float(index))
                await node.set_writable()
        await server.start()

    async def simulate_restart(self, *uris):
        """As a client sees a restart: the connection closes, and the namespaces are in this order."""
        array = self.server.get_node(ua.ObjectIds.Server_NamespaceArray)
        await array.write_value([*(await array.read_value())[:2], *uris])
        for transport in list(self.server.iserver.asyncio_transports):
            transport.close()

    def read_pumps(self):
        return [
            self.run_coroutine(self.server.get_node(ua.NodeId("Pump", index)).read_value())
            for index in (2, 3)
        ]

    def make_file(self, prefix):
        tags = fixtures.create_named_tags(prefix) | {"handshake": "none"}
        tags["actuators"] = {"pump": prefix + "Pump", "heater": prefix + "Heater"}
        return fixtures.create_equipment_file(
            base={"driver": "opcua", "url": self.url, "security": "none", **tags}
        )


@pytest.fixture(scope="module")
def running_server():
    server = TwoNamespaceServer()
    thread = threading.Thread(target=server.loop.run_forever)
    thread.start()
    try:
        server.run_coroutine(server.start_server())
        yield server
        server.run_coroutine(server.server.stop())
    finally:
        server.loop.call_soon_threadsafe(server.loop.stop)
        thread.join()
        server.loop.close()


@pytest.fixture
def server(running_server):
    running_server.run_coroutine(running_server.simulate_restart("urn:east", "urn:west"))
    return running_server


@pytest.mark.parametrize(("prefix", "command"), [("ns=2;s=", 6.0), ("nsu=urn:east;s=", 8.0)])
def test_nodes_follow_their_uri_across_a_reconnection(server, connect, prefix, command):
    equipment = connect(server.make_file(prefix))
    equipment.write([command, 0], None, None, TIMEOUT_S)
    assert equipment.transport.canonical_nodes["command.pump"] == "nsu=urn:east;s=Pump"
    assert equipment.read(TIMEOUT_S).measured == [2, 2, 2]
    server.run_coroutine(server.simulate_restart("urn:west", "urn:east"))
    assert wait_until(lambda: read_or_none(equipment)).measured == [3, 3, 3]
    equipment.write([command + 1, 0], None, None, TIMEOUT_S)
    assert server.read_pumps() == [command, command + 1]


def test_nothing_is_written_while_the_uri_is_absent(server, connect):
    equipment, before = connect(server.make_file("ns=2;s=")), server.read_pumps()
    server.run_coroutine(server.simulate_restart("urn:west", "urn:north"))

    def is_write_refused_for_namespace():
        with pytest.raises(NoReplyError) as caught:
            equipment.write([1, 0], None, None, TIMEOUT_S)
        return "unknown namespace 'urn:east'" in str(caught.value)

    wait_until(is_write_refused_for_namespace)
    assert server.read_pumps() == before


def test_index_that_moved_between_runs_is_refused(server, connect):
    connect(server.make_file("ns=2;s="))
    connect(server.make_file("ns=2;s="))
    server.run_coroutine(server.simulate_restart("urn:west", "urn:east"))
    with pytest.raises(InputError, match="ns=2 is now urn:west, but was urn:east"):
        connect(server.make_file("ns=2;s="))
    assert connect(server.make_file("nsu=urn:east;s=")).read(TIMEOUT_S).measured == [3, 3, 3]


def test_twin_serves_nodes_by_uri(connect, tmp_path):
    base = {"driver": "opcua", "url": f"opc.tcp://127.0.0.1:{allocate_port()}", "security": "none"}
    file = fixtures.create_equipment_file(
        {"sensors.level": "ns=2;i=7"}, base | fixtures.create_named_tags("nsu=urn:plc;s=")
    )
    with serve_twin(file, tmp_path):
        equipment = connect(file)
        equipment.write([5, 40], 77, False, TIMEOUT_S)
        assert equipment.read(TIMEOUT_S).measured == pytest.approx([10, 40, 20], abs=0.05)
        assert equipment.read_echo(TIMEOUT_S) == 77


@pytest.mark.parametrize(
    ("statuses", "error"),
    [
        (["BadTimeout", "Good"], NoReplyError),
        (["BadNoCommunication", "BadNoCommunication"], NoReplyError),
        (["BadResourceUnavailable", "BadOutOfRange"], RefusedError),
    ],
)
def test_transient_opcua_write_status_is_a_lost_reply(server, connect, monkeypatch, statuses, error):
    async def reject_write(*_, **__):
        return [ua.StatusCode(getattr(ua.StatusCodes, name)) for name in statuses]

    equipment = connect(server.make_file("ns=2;s="))
    monkeypatch.setattr(server.server.iserver.attribute_service, "write", reject_write)
    with pytest.raises(error):
        equipment.write([1, 0], None, None, TIMEOUT_S)


def test_opcua_gateway_without_its_device_is_a_lost_reply(server, connect, monkeypatch):
    equipment, failure = (
        connect(server.make_file("ns=2;s=")),
        ua.StatusCode(ua.StatusCodes.BadNoCommunication),
    )
    monkeypatch.setattr(
        server.server.iserver.attribute_service,
        "read",
        lambda request, *_, **__: [ua.DataValue(StatusCode=failure) for _ in request.NodesToRead],
    )
    with pytest.raises(NoReplyError, match="BadNoCommunication"):
        equipment.read(TIMEOUT_S)


@contextmanager
def serve_gateway(exception_codes):
    """Yields a port. Each reply takes one of `exception_codes`; without any, reads give zeros."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            while request := self.request.recv(300):
                function, count = request[7], int.from_bytes(request[10:12])
                size = 2 * count if function > 2 else (count + 7) // 8
                reply = bytes([function, size]) + bytes(size)
                if exception_codes:
                    reply = bytes([function | 0x80, exception_codes.pop()])
                self.request.sendall(request[:4] + struct.pack(">HB", len(reply) + 1, request[6]) + reply)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as gateway:
        gateway.daemon_threads = True
        threading.Thread(target=gateway.serve_forever, args=(0.01,)).start()
        try:
            yield gateway.server_address[1]
        finally:
            gateway.shutdown()


@pytest.mark.parametrize(
    ("code", "error"),
    [
        (5, NoReplyError),
        (6, NoReplyError),
        (10, NoReplyError),
        (11, NoReplyError),
        (2, RefusedError),
        (4, RefusedError),
    ],
)
def test_transient_modbus_exception_is_a_lost_reply(connect, code, error):
    exception_codes = [11, 6]  # Connecting retries through these.
    with serve_gateway(exception_codes) as port:
        equipment = connect(fixtures.create_equipment_file({"port": port}))
        exception_codes += [code, code]
        with pytest.raises(error, match=f"Modbus exception {code}"):
            equipment.read(TIMEOUT_S)
        with pytest.raises(error, match=f"Modbus exception {code}"):
            equipment.write([5, 40], 0, True, TIMEOUT_S)
        assert (equipment.read(TIMEOUT_S).measured[0], equipment.read_echo(TIMEOUT_S)) == (0, 0)


def test_absent_device_is_unreachable(connect):
    port = allocate_port()
    opcua = {"driver": "opcua", "url": f"opc.tcp://127.0.0.1:{port}", "security": "none"}
    for file in (
        fixtures.create_equipment_file({"port": port}),
        fixtures.create_equipment_file(base=opcua | fixtures.create_named_tags("ns=2;s=")),
    ):
        with pytest.raises(UnreachableError, match=str(port)):
            connect(file)
