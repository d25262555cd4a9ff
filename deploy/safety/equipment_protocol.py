"""The loop's interface to equipment. Timeouts are in real seconds, and values in engineering units."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ...plant.errors import InputError
from .link_monitor import WiringSpec


class UnreachableError(InputError):
    """The equipment gave no reply when connecting. The file may be right, so a retry can succeed."""


class NoReplyError(Exception):
    """No valid reply arrived within the timeout. The request is not retried."""


class RefusedError(Exception):
    """The equipment rejected a request. `index` is an index into `WiringSpec.tags`."""

    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


class Reading(NamedTuple):
    """In the controller's column order. A value of bad quality is NaN."""

    measured: Sequence[float]
    setpoint: Sequence[float]
    readback: Sequence[float]
    feedback: Sequence[float]
    permitted: Sequence[bool]
    counter: int  # The PLC's heartbeat counter at the time of the reading.
    granted: bool


class Equipment(Protocol):
    def connect(self) -> WiringSpec:
        """Writes nothing. Raises UnreachableError, or InputError if the tags are not as declared."""

    def read(self, timeout_s: float) -> Reading: ...

    def encode_command(
        self, command: Sequence[float], low: Sequence[float], high: Sequence[float]
    ) -> list[float]:
        """Round `command` to values that the tags can represent, within [`low`, `high`] if any exist."""

    def write(
        self, command: Sequence[float], echo: int | None, request: bool | None, timeout_s: float
    ) -> None:
        """An `echo` or `request` of None is not written. `request=False` releases control."""

    def close(self) -> None: ...
