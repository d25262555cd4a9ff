"""An OPC UA session with the equipment file's security settings. A background thread reconnects it."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from asyncua import Client, ua
from asyncua.crypto import uacrypto

from ...plant.equipment import EquipmentFile
from ...plant.errors import InputError
from ..safety.equipment_protocol import NoReplyError, UnreachableError
from .opcua_certificates import SECURITY_POLICIES, ensure_certificate, get_application_uri
from .tag_equipment import CONNECT_TIMEOUT_S

Binding = TypeVar("Binding")
_LOGIN_REFUSALS = (ua.StatusCodes.BadUserAccessDenied, ua.StatusCodes.BadIdentityTokenRejected)
# The server, or a device behind it, is busy. The session is intact.
BUSY_STATUSES = frozenset(
    {
        ua.StatusCodes.BadTimeout,
        ua.StatusCodes.BadRequestTimeout,
        ua.StatusCodes.BadRequestInterrupted,
        ua.StatusCodes.BadResourceUnavailable,
        ua.StatusCodes.BadOutOfMemory,
        ua.StatusCodes.BadTooManyOperations,
        ua.StatusCodes.BadServerTooBusy,
        ua.StatusCodes.BadTcpServerTooBusy,
        ua.StatusCodes.BadWouldBlock,
        ua.StatusCodes.BadWaitingForResponse,
    }
)
# None of these implies an invalid request, so each counts as a lost reply.
TRANSIENT_STATUSES = BUSY_STATUSES | {
    ua.StatusCodes.BadCommunicationError,
    ua.StatusCodes.BadNoCommunication,
    ua.StatusCodes.BadNotConnected,
    ua.StatusCodes.BadServerNotConnected,
    ua.StatusCodes.BadConnectionClosed,
    ua.StatusCodes.BadDisconnect,
    ua.StatusCodes.BadServerHalted,
    ua.StatusCodes.BadShutdown,
    ua.StatusCodes.BadWaitingForInitialData,
}
MAX_CONSECUTIVE_FAILURES = 4
RECONNECT_INTERVAL_S = 0.5


def get_password(file: EquipmentFile) -> str:
    if file.password_env not in os.environ:
        raise file.make_error(
            ("username",), f"needs its password in the environment variable {file.password_env}"
        )
    return os.environ[file.password_env]


class OpcUaSession(Generic[Binding]):
    """`bind` inspects the server on every connection. Its result is used only with that connection."""

    def __init__(
        self, file: EquipmentFile, certificate_directory: Path, bind: Callable[[Client], Awaitable[Binding]]
    ) -> None:
        self._file, self._certificate_directory, self._bind = file, certificate_directory, bind
        self._disconnect_reason = "not connected"
        self._client: Client | None = None
        self._reconnect_task: asyncio.Task[None] | None = None
        self._failure_count = 0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="opcua", daemon=True)
        logging.getLogger("asyncua").setLevel(
            logging.CRITICAL
        )  # Failures are reported as exceptions instead.

    def open_session(self) -> Binding:
        """Raises InputError if connecting or binding fails."""

        async def connect_initially() -> Binding:
            try:
                await self._connect_and_bind()
            except (OSError, ua.UaError) as error:
                raise await self._diagnose_error(error) from None
            return self._binding

        self._thread.start()
        return asyncio.run_coroutine_threadsafe(connect_initially(), self._loop).result()

    def call_service(
        self, service: str, make_parameters: Callable[[Binding], Any], timeout_s: float
    ) -> list[Any]:
        request = self._send_request(service, make_parameters, time.monotonic() + timeout_s)
        try:
            return asyncio.run_coroutine_threadsafe(request, self._loop).result(timeout_s)
        except TimeoutError:
            raise NoReplyError("timed out") from None

    def close(self) -> None:
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._cancel_tasks(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
        self._loop.close()

    async def _send_request(
        self, service: str, make_parameters: Callable[[Binding], Any], deadline: float
    ) -> list[Any]:
        """A request never waits for a session, so none is sent after its cycle."""
        if (client := self._client) is None:
            raise NoReplyError(self._disconnect_reason)
        if (remaining_s := deadline - time.monotonic()) <= 0:
            raise NoReplyError("timed out")
        parameters = make_parameters(self._binding)
        # Not cancelled on timeout: if the reply arrives at that instant, asyncua leaks the CancelledError.
        response = asyncio.gather(getattr(client.uaclient, service)(parameters), return_exceptions=True)
        await asyncio.wait([response], timeout=remaining_s)
        result = response.result()[0] if response.done() else TimeoutError()
        if isinstance(result, list):
            self._failure_count = 0
            return result
        self._failure_count += 1
        is_busy = isinstance(result, TimeoutError) or getattr(result, "code", None) in BUSY_STATUSES
        is_session_lost = not is_busy or self._failure_count >= MAX_CONSECUTIVE_FAILURES
        if is_session_lost and self._client is client:
            self._client, self._failure_count = None, 0
            self._reconnect_task = asyncio.create_task(self._reconnect_client(client))
        raise NoReplyError(str(result) or "timed out")

    async def _reconnect_client(self, old_client: Client) -> None:
        await _disconnect_client(old_client)
        while self._client is None:
            try:
                await self._connect_and_bind()
                return
            except Exception as error:
                self._disconnect_reason = str(error) if isinstance(error, InputError) else "not connected"
            await asyncio.sleep(RECONNECT_INTERVAL_S)

    async def _connect_and_bind(self) -> None:
        client = await self._connect_client()
        try:
            self._binding = await self._bind(client)
        except BaseException:
            await _disconnect_client(client)
            raise
        self._client, self._disconnect_reason = client, "not connected"

    async def _cancel_tasks(self) -> None:
        if self._client:
            await _disconnect_client(self._client)
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    async def _connect_client(self) -> Client:
        file = self._file
        # Each cycle's read monitors the connection, so asyncua's watchdog is effectively disabled.
        client = Client(file.url or "", timeout=CONNECT_TIMEOUT_S, watchdog_intervall=3600)
        client.name = client.description = "Bumpless"
        if file.username:
            client.set_user(file.username)
            client.set_password(get_password(file))
        if file.security != "none":
            await self._configure_security(client)
        await client.connect()
        return client

    async def _configure_security(self, client: Client) -> None:
        file = self._file
        if file.certificate and file.private_key:
            certificate, key = file.resolve_path(file.certificate), file.resolve_path(file.private_key)
        else:
            certificate, key = ensure_certificate(self._certificate_directory, "client")
        mode = (
            ua.MessageSecurityMode.Sign if file.security == "sign" else ua.MessageSecurityMode.SignAndEncrypt
        )
        pinned = str(file.resolve_path(file.server_certificate or ""))
        try:
            client.application_uri = get_application_uri(await uacrypto.load_certificate(certificate))
            await client.set_security(
                SECURITY_POLICIES[file.security_policy], certificate, key, None, pinned, mode
            )
        except Exception as error:  # The exception type depends on how the file is malformed.
            raise file.make_error(
                ("server_certificate",), f"a certificate or key cannot be read: {error}"
            ) from None

    async def _diagnose_error(self, error: Exception) -> InputError:
        file, hint = self._file, ""
        if getattr(error, "code", None) in _LOGIN_REFUSALS:
            return file.make_error(("username",), f"the server refuses this login: {error}")
        if file.security != "none":
            # This query is unauthenticated. Its result affects only the error message.
            with suppress(OSError, ua.UaError):
                endpoints = await Client(file.url or "", CONNECT_TIMEOUT_S).connect_and_get_server_endpoints()
                pinned = await uacrypto.load_certificate(file.resolve_path(file.server_certificate or ""))
                pinned_der = uacrypto.der_from_x509(pinned)
                if not any(
                    (endpoint.ServerCertificate or b"").startswith(pinned_der) for endpoint in endpoints
                ):
                    return file.make_error(
                        ("server_certificate",), "the server's certificate is not this one"
                    )
                client_certificate = (
                    file.resolve_path(file.certificate)
                    if file.certificate
                    else self._certificate_directory / "client.der"
                )
                hint = f". The server must offer {file.security_policy} and trust {client_certificate}"
        problem = file.make_error(
            ("url",), f"cannot connect to {file.url}: {str(error) or 'timed out'}{hint}"
        )
        is_unreachable = isinstance(error, OSError) or getattr(error, "code", None) in TRANSIENT_STATUSES
        return UnreachableError(str(problem)) if is_unreachable else problem


async def _disconnect_client(client: Client) -> None:
    with suppress(Exception):
        await asyncio.wait_for(client.disconnect(), RECONNECT_INTERVAL_S)
    with suppress(Exception):
        client.disconnect_socket()
