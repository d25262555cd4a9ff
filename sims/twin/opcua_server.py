"""Serves the twin's tags over OPC UA, and checks types and timestamps as strictly as a PLC does."""

import asyncio
import hmac
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from asyncua import Server, ua
from asyncua.common.callback import CallbackType
from asyncua.crypto.permission_rules import User, UserRole
from asyncua.server.address_space import AttributeService
from asyncua.server.user_managers import UserManager
from cryptography import x509

from ...deploy.drivers.opcua import TWIN_NODE, VARIANT_TYPES
from ...deploy.drivers.opcua_certificates import SECURITY_POLICIES, ensure_certificate, get_application_uri
from ...deploy.drivers.opcua_nodes import (
    FIRST_MOVABLE_INDEX,
    TWIN_NAMESPACE_PREFIX,
    move_to_namespace,
    parse_node_id,
)
from ...deploy.drivers.opcua_session import get_password
from ...deploy.drivers.tag_binding import Point
from .server_protocol import ServerOptions
from .twin import Twin


class OpcUaServer:
    def __init__(self, twin: Twin, options: ServerOptions) -> None:
        self._twin, self._options = twin, options
        # Commands sort last, and the last point of a shared node supplies its value.
        points = sorted(twin.points.values(), key=lambda point: point.is_written)
        self._declared = [(point, *parse_node_id(twin.file, point)) for point in points]
        self._nodes: dict[ua.NodeId, list[Point]] = {}
        self._server = Server(
            user_manager=_PasswordUserManager(
                twin.file.username, get_password(twin.file) if twin.file.username else ""
            )
        )
        logging.getLogger("asyncua").setLevel(logging.CRITICAL)

    @asynccontextmanager
    async def serve_tags(self) -> AsyncIterator[None]:
        server = self._server
        await server.init()
        server.set_endpoint(self._twin.file.url or "")
        server.set_server_name("Bumpless twin")
        server.set_identity_tokens(
            [ua.UserNameIdentityToken if self._twin.file.username else ua.AnonymousIdentityToken]
        )
        await self._configure_security()
        last_index = max(node.NamespaceIndex for _, node, _ in self._declared)
        for index in range(FIRST_MOVABLE_INDEX, last_index + 1):
            await server.register_namespace(f"{TWIN_NAMESPACE_PREFIX}{index}")
        for point, node, uri in self._declared:
            index = node.NamespaceIndex if uri is None else await server.register_namespace(uri)
            self._nodes.setdefault(move_to_namespace(node, index), []).append(point)
        objects = server.nodes.objects
        await objects.add_variable(
            ua.NodeId.from_string(TWIN_NODE), "1:TwinSpeed", float(self._options.speed)
        )
        for node, (*_, point) in self._nodes.items():
            zero = ua.Variant(
                point.codec.encode_value(point.codec.offset), VARIANT_TYPES[point.codec.type_name]
            )
            variable = await objects.add_variable(
                node, ua.QualifiedName(point.name, node.NamespaceIndex), zero
            )
            await variable.set_writable(point.is_written or point.role == "setpoint")
        server.iserver.attribute_service = _TagAttributeService(
            server.iserver.aspace, self._twin, self._nodes
        )
        for event in (CallbackType.PreRead, CallbackType.PreWrite):
            server.subscribe_server_callback(event, self._prepare_request)
        async with server:
            yield

    def close_connections(self) -> None:
        for transport in list(self._server.iserver.asyncio_transports):
            transport.close()

    async def _prepare_request(self, event: Any, _: Any) -> None:
        if not event.is_external:
            return
        self._options.sync_twin()
        if fault := self._twin.pop_reply_fault():
            await asyncio.sleep(
                (0.6 if fault == "late" else 0.9) * self._twin.interface.period / self._options.speed
            )
        if self._twin.get_fault("dead"):
            self.close_connections()
            raise ua.UaStatusCodeError(ua.StatusCodes.BadCommunicationError)

    async def _configure_security(self) -> None:
        file, server = self._twin.file, self._server
        if file.security == "none":
            server.set_security_policy([ua.SecurityPolicyType.NoSecurity])
            return
        certificate, key = ensure_certificate(self._options.state_directory / "certificates", "twin")
        pinned_path, certificate_der = (
            file.resolve_path(file.server_certificate or ""),
            certificate.read_bytes(),
        )
        if not pinned_path.exists():
            pinned_path.write_bytes(certificate_der)
        elif pinned_path.read_bytes() != certificate_der:
            raise file.make_error(
                ("server_certificate",), "is another server's; name a new file, and the twin writes it"
            )
        await server.set_application_uri(get_application_uri(x509.load_der_x509_certificate(certificate_der)))
        await server.load_certificate(certificate)
        await server.load_private_key(key)
        policy = SECURITY_POLICIES[file.security_policy].__name__.removeprefix("SecurityPolicy")
        mode = "Sign" if file.security == "sign" else "SignAndEncrypt"
        server.set_security_policy([ua.SecurityPolicyType[f"{policy}_{mode}"]])


class _PasswordUserManager(UserManager):
    def __init__(self, username: str | None, secret: str) -> None:
        self._username, self._secret = username, secret

    def get_user(
        self, iserver: Any, username: str | None = None, password: str | None = None, certificate: Any = None
    ) -> User | None:
        is_authenticated = username == self._username and hmac.compare_digest(
            (password or "").encode(), self._secret.encode()
        )
        return User(role=UserRole.User) if is_authenticated else None


class _TagAttributeService(AttributeService):
    """Reads and writes values in the twin. The address space holds only the nodes' other attributes."""

    def __init__(self, aspace: Any, twin: Twin, nodes: dict[ua.NodeId, list[Point]]) -> None:
        super().__init__(aspace)
        self._twin, self._nodes = twin, nodes

    def read(self, params: ua.ReadParameters, *args: Any, **kwargs: Any) -> list[ua.DataValue]:
        results = super().read(params, *args, **kwargs)
        for index, item in enumerate(params.NodesToRead):
            if item.AttributeId == ua.AttributeIds.Value and item.NodeId in self._nodes:
                results[index] = self._read_value(self._nodes[item.NodeId])
        return results

    async def write(self, params: ua.WriteParameters, *args: Any, **kwargs: Any) -> list[ua.StatusCode]:
        items = params.NodesToWrite
        if not any(item.NodeId in self._nodes for item in items):
            return await super().write(params, *args, **kwargs)
        codes = list(map(self._validate_write, items))
        if not any(codes):
            values = {self._nodes[item.NodeId][-1].name: item.Value.Value.Value for item in items}
            refused = self._twin.write_tags(values)
            names = [self._nodes[item.NodeId][-1].name for item in items]
            codes = [ua.StatusCodes.BadDeviceFailure * (name in refused) for name in names]
        return [ua.StatusCode(ua.UInt32(code)) for code in codes]

    def _read_value(self, points: list[Point]) -> ua.DataValue:
        raw = self._twin.tags[points[-1].name]
        if raw is None:
            return ua.DataValue(StatusCode=ua.StatusCode(ua.UInt32(ua.StatusCodes.BadSensorFailure)))
        if points[-1].tag.bit is not None:
            raw = sum(self._twin.tags[point.name] or 0 for point in points)
        return ua.DataValue(ua.Variant(raw, VARIANT_TYPES[points[-1].codec.type_name]))

    def _validate_write(self, item: ua.WriteValue) -> int:
        points, value = self._nodes.get(item.NodeId), item.Value
        if not points or item.AttributeId != ua.AttributeIds.Value:
            return ua.StatusCodes.BadNotWritable
        if not points[-1].is_written and points[-1].role != "setpoint":
            return ua.StatusCodes.BadNotWritable
        if value.SourceTimestamp or value.ServerTimestamp:
            return ua.StatusCodes.BadWriteNotSupported
        if (
            not value.Value
            or value.Value.is_array
            or value.Value.VariantType != VARIANT_TYPES[points[-1].codec.type_name]
        ):
            return ua.StatusCodes.BadTypeMismatch
        return ua.StatusCodes.Good
