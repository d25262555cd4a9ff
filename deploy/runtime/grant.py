"""Detects, without writing, whether another process holds the PLC's grant."""

from collections.abc import Callable
from contextlib import suppress

from ...plant.parsing.field_types import format_seconds
from ..drivers.tag_equipment import CONNECT_TIMEOUT_S, TagEquipment
from ..safety.equipment_protocol import NoReplyError, RefusedError
from .clock import Clock

LIVE_GRANT_MESSAGE = (
    "another process is in control of this equipment: `granted` is set and the echo is advancing"
)
_MAX_POLL_INTERVAL_S = 0.5


def has_live_grant(
    equipment: TagEquipment, clock: Clock, period_s: float, timeout_s: float, notify: Callable[[str], None]
) -> bool:
    """Watch the echo for up to the handshake's `timeout_s`, for which a live loop may miss cycles.

    The PLC revokes a dead process's grant within that time. If it keeps the grant and the echo cannot be
    read, the echo must be advancing.
    """
    deadline, is_granted = clock.get_time() + timeout_s + period_s, False
    echoes: set[int] = set()
    while clock.get_time() < deadline:
        with suppress(NoReplyError, RefusedError):
            if not equipment.read(CONNECT_TIMEOUT_S).granted:
                return False
            if len(echoes) > 1:
                return True
            if not is_granted:
                notify(f"`granted` is set: watching the echo for up to {format_seconds(timeout_s)}")
            is_granted = True
            if (echo := equipment.read_echo(CONNECT_TIMEOUT_S)) is not None:
                echoes.add(echo)
        if not is_granted:
            return False  # The loop refuses to engage with no reply, and gives the reason.
        clock.wait_until(clock.get_time() + min(period_s / 2, _MAX_POLL_INTERVAL_S * clock.speed))
    return len(echoes) != 1
