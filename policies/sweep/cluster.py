"""Starts Ray locally or joins a cluster, with no network connections outside that cluster."""

import os
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray._private.node import Node

from ...plant.errors import InputError

_CONNECT_TIMEOUT_S = 5
_STORE_BYTES = 200_000_000  # Only scenarios and finished runs pass through it.
_ENVIRONMENT = {
    # Despite its name it applies on Linux too. Ray binds to loopback, and no longer determines its address by
    # opening a socket towards a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
# Explicit counts of 0 disable autodetection, which for a TPU queries the cloud's metadata server.
NO_ACCELERATORS = {"num_gpus": 0, "resources": {"TPU": 0}}


@contextmanager
def configure_loopback_ray() -> Iterator[None]:
    """Restrict the nodes that are started in this context to loopback.

    Even with the dashboard and usage statistics off, Ray starts the dashboard's process, which queries three
    cloud metadata addresses. No setting disables that, so `start_api_server` is patched out.
    """
    with (
        patch.dict(os.environ, _ENVIRONMENT),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),  # Would upload the cwd.
        patch.object(Node, "start_api_server", lambda *_, **__: None),
    ):
        yield


@contextmanager
def connect_cluster(address: str | None, worker_count: int | None) -> Iterator[None]:
    """Without `address`, start a local Ray instance, which stops when the context exits."""
    if ray.is_initialized():
        raise InputError("Ray is already running in this process; call ray.shutdown(), and give its address")
    local = {"num_cpus": worker_count, "include_dashboard": False, "object_store_memory": _STORE_BYTES}
    with configure_loopback_ray(), warnings.catch_warnings():
        # JAX warns of any fork, but each of Ray's is followed at once by `exec`.
        warnings.filterwarnings("ignore", "os.fork", RuntimeWarning)
        try:
            try:
                options = {} if address else local | NO_ACCELERATORS
                ray.init(address or "local", logging_level="ERROR", log_to_driver=False, **options)  # type: ignore[arg-type]
            except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
                raise InputError(f"cannot {'join' if address else 'start'} Ray: {error}") from None
            yield
        finally:
            ray.shutdown()


def require_reachable_cluster(address: str) -> None:
    """Fail early, because `ray.init` retries an unreachable `address` for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port or parts.path:
            raise ValueError("expected HOST:PORT, as `ray start --head` prints it")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT_S).close()
    except (ValueError, OSError) as error:
        raise InputError(f"no Ray cluster at {address}: {error}") from None


def count_cores() -> int:
    """The count changes as nodes join and leave."""
    return int(ray.cluster_resources().get("CPU", 0))
