"""The interface of a twin's protocol server. `plant.driver_registry` names each driver's class."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import NamedTuple, Protocol


class ServerOptions(NamedTuple):
    speed: float  # Plant seconds per real second.
    sync_twin: Callable[[], None]  # Advances the twin to the present. Call it before serving a request.
    serial_port: str | None
    state_directory: Path


class TwinServer(Protocol):
    """Constructed as `Server(twin, options)`."""

    def serve_tags(self) -> AbstractAsyncContextManager[None]: ...

    def close_connections(self) -> None: ...
