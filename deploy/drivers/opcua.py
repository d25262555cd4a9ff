"""OPC UA: one Read and one Write per cycle, each value in its node's own type."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from asyncua import Client, Node, ua

from ...plant.equipment import EquipmentFile
from ...plant.errors import InputError
from ..safety.equipment_protocol import NoReplyError, RefusedError
from .codec import RawValue
from .opcua_nodes import NodeResolver
from .opcua_session import TRANSIENT_STATUSES, OpcUaSession
from .tag_binding import Point
from .tag_equipment import CONNECT_TIMEOUT_S

VARIANT_TYPES = {
    "bool": ua.VariantType.Boolean,
    "int16": ua.VariantType.Int16,
    "uint16": ua.VariantType.UInt16,
    "int32": ua.VariantType.Int32,
    "uint32": ua.VariantType.UInt32,
    "float32": ua.VariantType.Float,
    "float64": ua.VariantType.Double,
}
# Further node types that inputs may have, and the type in `VARIANT_TYPES` that each is read as.
_READ_ONLY_TYPES = {ua.VariantType.SByte: "int16", ua.VariantType.Byte: "uint16"}
_READ_ONLY_TYPES |= {ua.VariantType.Int64: "float64", ua.VariantType.UInt64: "float64"}
TWIN_NODE = "ns=1;s=BumplessTwinSpeed"


class _Binding(NamedTuple):
    """Node ids and types by point name, valid for one connection."""

    nodes: dict[str, ua.NodeId]
    types: dict[str, str]
    input_request: ua.ReadParameters


class OpcUaTransport:
    def __init__(self, file: EquipmentFile, state_directory: Path) -> None:
        self._file, self._state_directory = file, state_directory
        self._session = OpcUaSession(file, state_directory / "certificates", self._bind_nodes)
        self._types: dict[str, str] = {}
        self.groups: list[str] = []

    def connect(self, points: list[Point]) -> dict[str, str]:
        self._points = points
        self._resolver = NodeResolver(self._file, points, self._state_directory / "namespaces")
        self._inputs = [point.name for point in points if not point.is_written]
        self.groups = [point.name for point in points]
        self._types = self._session.open_session().types
        self.canonical_nodes = {name: self._resolver.format_canonical_id(name) for name in self.groups}
        return self._types

    def read(self, timeout_s: float) -> dict[str, RawValue | None]:
        results = self._session.call_service("read", lambda binding: binding.input_request, timeout_s)
        if len(results) != len(self._inputs):
            raise NoReplyError("the reply does not match the request")
        # All nodes are transient if a gateway cannot reach its device. A single one is a bad reading.
        if all(result.StatusCode and result.StatusCode.value in TRANSIENT_STATUSES for result in results):
            raise NoReplyError(results[0].StatusCode.name)
        return dict(zip(self._inputs, map(_extract_value, results), strict=True))

    def read_output(self, name: str, timeout_s: float) -> RawValue | None:
        results = self._session.call_service(
            "read",
            lambda binding: _build_read_request([binding.nodes[name]], ua.AttributeIds.Value),
            timeout_s,
        )
        return _extract_value(results[0]) if results else None

    def write(self, values: Mapping[str, RawValue], timeout_s: float) -> None:
        def make_request(binding: _Binding) -> ua.WriteParameters:
            # The node's own type and no timestamp: PLCs refuse anything else.
            items = [
                ua.WriteValue(
                    NodeId=binding.nodes[name],
                    AttributeId=ua.AttributeIds.Value,
                    Value=ua.DataValue(ua.Variant(raw, VARIANT_TYPES[binding.types[name]]), StatusCode=None),
                )
                for name, raw in values.items()
            ]
            return ua.WriteParameters(NodesToWrite=items)

        statuses = self._session.call_service("write", make_request, timeout_s)
        if len(statuses) != len(values):
            raise NoReplyError("the reply does not match the request")
        failures = [
            (name, status) for name, status in zip(values, statuses, strict=True) if not status.is_good()
        ]
        for name, status in failures:
            if status.value not in TRANSIENT_STATUSES:
                raise RefusedError(self.groups.index(name), f"{name}: {status.name}")
        for name, status in failures:
            raise NoReplyError(f"{name}: {status.name}")

    def read_twin_speed(self) -> float | None:
        request = _build_read_request([ua.NodeId.from_string(TWIN_NODE)], ua.AttributeIds.Value)
        with suppress(NoReplyError):
            return _extract_value(self._session.call_service("read", lambda _: request, CONNECT_TIMEOUT_S)[0])
        return None

    def close(self) -> None:
        self._session.close()

    async def _bind_nodes(self, client: Client) -> _Binding:
        """Runs on every connection: a restarted server may have other namespace indexes or types."""
        file, points = self._file, self._points
        nodes = self._resolver.resolve_nodes(await client.get_namespace_array())
        written = [nodes[point.name] for point in points if point.is_written]
        for point in points:
            allowed_count = point.is_written or (point.role == "readback" and not file.watchdog)
            if written.count(nodes[point.name]) > allowed_count:
                raise file.make_error(point.path, f"{point.tag.location} is also written as another tag")
        values = await client.uaclient.read(_build_read_request(list(nodes.values()), ua.AttributeIds.Value))
        access = await client.uaclient.read(
            _build_read_request(list(nodes.values()), ua.AttributeIds.UserAccessLevel)
        )
        types = {}
        for point, value, level in zip(points, values, access, strict=True):
            type_name = types[point.name] = await self._read_node_type(
                client.get_node(nodes[point.name]), point, value, level
            )
            if (expected := self._types.get(point.name, type_name)) != type_name:
                raise file.make_error(
                    point.path, f"{point.tag.location} has changed from {expected} to {type_name}"
                )
        return _Binding(
            nodes, types, _build_read_request([nodes[name] for name in self._inputs], ua.AttributeIds.Value)
        )

    async def _read_node_type(
        self, node: Node, point: Point, value: ua.DataValue, access: ua.DataValue
    ) -> str:
        def build_error(message: str) -> InputError:
            return self._file.make_error(point.path, f"{point.tag.location} {message}")

        if access.StatusCode and access.StatusCode.value in TRANSIENT_STATUSES:
            raise ua.UaStatusCodeError(access.StatusCode.value)
        if (level := _extract_value(access)) is None:
            raise build_error(f"is not a variable on the server ({access.StatusCode.name})")  # type: ignore[union-attr]
        if not int(level) & (2 if point.is_written else 1):
            raise build_error("is read-only" if point.is_written else "may not be read")
        variant = await node.read_data_type_as_variant_type()
        names = {variant_type: name for name, variant_type in VARIANT_TYPES.items()} | (
            {} if point.is_written else _READ_ONLY_TYPES
        )
        if variant not in names or (value.Value and value.Value.is_array):
            raise build_error(
                f"holds {variant.name}; expected one value of {', '.join(allowed.name for allowed in names)}"
            )
        if (
            point.tag.type not in (None, names[variant])
            and point.tag.bit is None
            and point.role != "readback"
        ):
            raise build_error(f"holds {variant.name} on the server, not {point.tag.type}")
        return names[variant]


def _build_read_request(nodes: list[ua.NodeId], attribute: ua.AttributeIds) -> ua.ReadParameters:
    items = [ua.ReadValueId(NodeId=node, AttributeId=attribute) for node in nodes]
    return ua.ReadParameters(MaxAge=0, TimestampsToReturn=ua.TimestampsToReturn.Neither, NodesToRead=items)


def _extract_value(result: ua.DataValue) -> RawValue | None:
    """None unless the value is a number with the status Good; Uncertain counts as bad."""
    is_good = result.StatusCode is None or result.StatusCode.is_good()
    value = result.Value.Value if is_good and result.Value else None
    return value if isinstance(value, int | float) else None
