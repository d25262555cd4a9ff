"""`control`: sends commands to a loop in another process, such as a service."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..deploy.hmi.http_client import PageAddress
    from ..deploy.hmi.status_types import ServedStatus
    from ..plant.equipment import EquipmentFile
    from .result_types import ControlResult

POLL_INTERVAL_S = 0.1
MAX_AWAITED_PERIOD_S = 10.0


def control(
    equipment: str | Path | EquipmentFile,
    command: str = "status",
    *,
    page_port: int | None = None,
    state_dir: str | Path | None = None,
) -> ControlResult:
    """Send a command to the `deploy --page` that runs on this equipment, and wait for its outcome.

    If the period exceeds 10 s, it returns once the command is queued, and the status lists it as `pending`.

    Args:
        equipment: An equipment file, or a loaded `EquipmentFile`.
        command: `status`, `link`, `engage`, `disengage`, `reset`, `authority 50%`, `swap POLICY` or `swap
            previous`.
        page_port: The port of the loop's page, if several loops use this equipment.
        state_dir: The state directory that the loop was started with.
    """
    from ..deploy.hmi.http_client import find_running_page
    from ..deploy.runtime.trip_latch import Installation, resolve_state_directory
    from ..plant.equipment import load_equipment
    from ..plant.errors import InputError

    installation = Installation(load_equipment(equipment), resolve_state_directory(state_dir), lambda _: None)
    address = find_running_page(installation.page_stem, page_port)
    verb, _, argument = command.strip().partition(" ")
    before = address.fetch_status()
    if before is None or (verb in ("status", "link") and not argument):
        return _build_result(before, address.link if verb == "link" else "")
    if verb == "swap" and argument not in ("", "previous"):
        argument = str(Path(argument).expanduser().absolute())  # The loop has another working directory.
    reply = address.send_command(f"{verb} {argument}")
    if reply.get("outcome") == "invalid":
        raise InputError(reply["message"])
    if reply.get("outcome") != "taken":
        return _build_result(address.fetch_status(), reply["message"], ok=False)
    if verb != "disengage" and before["timing"]["period_s"] > MAX_AWAITED_PERIOD_S:
        return _build_result(address.fetch_status(), reply["message"])
    after = _wait_for_outcome(address, verb, reply["cycle"])
    refusal = after and after["lapsed"] > before["lapsed"] and after["refusals"][-1]
    if refusal and verb in ("engage", "reset"):
        return _build_result(after, refusal, ok=False)
    return _build_result(after, reply["message"], ok=verb != "engage" or bool(after and after["in_control"]))


def _wait_for_outcome(address: PageAddress, verb: str, cycle: int) -> ServedStatus | None:
    """Return the status once the command has had its effect or been refused, from cycle `cycle` on."""
    while (status := address.fetch_status()) and not status["stale"]:
        if verb not in status["pending"] and (verb != "authority" or status["cycles"] > cycle):
            break
        time.sleep(POLL_INTERVAL_S)
    return status


def _build_result(status: ServedStatus | None, message: str, ok: bool = True) -> ControlResult:
    if status is None or status["stale"]:
        return {"ok": False, "message": "the loop has stopped answering", "status": None}
    return {"ok": ok, "message": message, "status": status}
