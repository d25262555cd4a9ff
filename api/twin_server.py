"""`twin`: serves a scenario's plant as a soft PLC."""

from __future__ import annotations

import json
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .deployment import load_policy
from .process_lifecycle import handle_stop_signals, require_positive

if TYPE_CHECKING:
    from ..plant.equipment import EquipmentFile
    from ..plant.scenario.root_model import Scenario
    from .result_types import TwinResult

MAX_LOG_BYTES = 64_000_000


def twin(
    scenario: str | Path | Scenario,
    equipment: str | Path | EquipmentFile,
    *,
    speed: float = 1.0,
    duration: float | None = None,
    seed: int = 0,
    faults: Sequence[str] = (),
    requests: Iterable[str] = (),
    local: str | Path | None = None,
    serial: str | None = None,
    log: str | Path | None = None,
    state_dir: str | Path | None = None,
    notify: Callable[[str], None] = lambda _: None,
) -> TwinResult:
    """Serve a scenario's last-stage simulator on loopback, with the tags of an equipment file.

    Args:
        scenario: A scenario file, a run directory, an example's name or a loaded `Scenario`.
        equipment: An equipment file, or a loaded `EquipmentFile`.
        speed: Plant seconds per real second.
        duration: Plant time to run, in seconds; by default until a signal.
        seed: The seed of the plant's parameters and noise.
        faults: Fault specifications, such as `bad level at 60 s for 20 s`.
        requests: More fault specifications, injected as they arrive.
        local: A policy whose fallback law acts as the PLC's own controller.
        serial: The twin's serial port, for Modbus RTU.
        log: The JSON Lines file to append to; by default twin.jsonl in `state_dir`.
        state_dir: The directory for latches, certificates and logs; by default `BUMPLESS_STATE_DIR` or the
            user's state directory.
        notify: Called with the address, warnings and changes of the grant.
    """
    from ..deploy.control.controller import Controller
    from ..deploy.runtime.trip_latch import Installation, resolve_state_directory
    from ..deploy.worker_threads import MessageForwarder
    from ..plant.equipment import load_equipment
    from ..plant.errors import InputError
    from ..plant.scenario.loader import load_scenario
    from ..sims.twin.service import TwinService, check_servable
    from ..sims.twin.simulated_driver import require_same_signals
    from ..sims.twin.twin import Twin

    require_positive(duration=duration, speed=speed)
    if seed < 0:
        raise InputError(f"the seed cannot be negative, got {seed}")
    plant, file, state_directory = (
        load_scenario(scenario),
        load_equipment(equipment),
        resolve_state_directory(state_dir),
    )
    check_servable(file, serial)
    controller = None
    if local:
        manifest = load_policy(local).manifest
        require_same_signals(plant, manifest)
        controller = Controller(manifest, manifest.fallback)
    log_path = Path(log) if log else Installation(file, state_directory, notify).directory / "twin.jsonl"
    log_path.parent.mkdir(parents=True, exist_ok=True)
    handler = RotatingFileHandler(log_path, maxBytes=MAX_LOG_BYTES, backupCount=3, delay=True)

    def log_event(entry: dict[str, Any]) -> None:
        handler.handle(logging.makeLogRecord({"msg": json.dumps(entry)}))

    with closing(handler), closing(MessageForwarder(notify)) as announce:
        model = Twin(plant, file, log_event, seed, controller)
        for fault in faults:
            model.inject_fault(fault)
        service = TwinService(model, speed, state_directory, serial, announce)

        def forward_fault_requests() -> None:
            with suppress(OSError):  # A background job cannot read the terminal.
                for request in filter(str.strip, requests):
                    service.inject_fault(request)

        def start_listening() -> None:
            endpoint = file.url or serial or f"{file.host}:{file.port}"
            speed_hint = f" Give `deploy` the same --speed {speed:g}." * (speed != 1)
            announce(f"serving {plant.name} at {endpoint}; logging to {log_path}.{speed_hint}")
            threading.Thread(target=forward_fault_requests, daemon=True).start()

        log_event(
            {"time": 0.0, "event": "start", "format": 1, "scenario": plant.name, "speed": speed, "seed": seed}
        )
        with handle_stop_signals(service.request_stop):
            service.run(duration, start_listening)
    return {
        "seconds": model.time_s,
        "writes": model.write_count,
        "slipped_s": service.slipped_s,
        "log": str(log_path),
    }
