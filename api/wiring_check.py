"""`check_wiring`: verifies the wiring against the model before a policy gets control."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ..plant.errors import InputError
from .deployment import load_policy
from .process_lifecycle import require_positive

if TYPE_CHECKING:
    from ..deploy.commissioning.wiring_faults import WiringFault
    from ..plant.equipment import EquipmentFile
    from .plant_test import PlantTestConnection
    from .result_types import WiringResult

MAX_SIZE_FRACTION = 0.25


def check_wiring(
    policy: str | Path,
    equipment: str | Path | EquipmentFile,
    *,
    go_ahead: Callable[[str], bool] = lambda _: False,
    size: float = 0.05,
    reset: bool = False,
    speed: float = 1.0,
    record: str | Path | None = None,
    state_dir: str | Path | None = None,
    notify: Callable[[str], None] = lambda _: None,
) -> WiringResult:
    """Check the readings, then pulse each actuator and compare the responses with the model.

    Args:
        policy: A policy file or a run directory. It supplies the limits and the model, and never has control.
        equipment: An equipment file, or a loaded `EquipmentFile`.
        go_ahead: Called with a description of the pulses. Nothing is written unless it returns true.
        size: The largest pulse, as a fraction of each actuator's range.
        reset: Clear a latched trip.
        speed: Plant seconds per real second. A value other than 1 needs a twin at the same speed.
        record: The parent directory of the recording; by default one in `state_dir`.
        state_dir: The directory for latches, certificates and logs; by default `BUMPLESS_STATE_DIR` or the
            user's state directory.
        notify: Called with progress messages, alarms and state changes.
    """
    from ..deploy.commissioning.static_checks import check_static_readings
    from ..plant.equipment import load_equipment
    from .plant_test import PlantTestConnection

    require_positive(speed=speed)
    if not 0 < size <= MAX_SIZE_FRACTION:
        raise InputError(
            f"the size of a nudge must be above 0% and at most {MAX_SIZE_FRACTION:.0%}, not {size:.0%}"
        )
    policy_file, file = load_policy(policy), load_equipment(equipment)
    if file.driver == "simulated":
        raise file.make_error(
            ("driver",), "a simulated plant has no wiring; rehearse the check against a twin"
        )
    with PlantTestConnection(policy_file, file, state_dir, notify) as connection:
        result: WiringResult = {
            "ok": False,
            "refused": [],
            "mistakes": [],
            "answers": [],
            "untested": list(connection.manifest.sensors),
            "nudged": False,
            "recording": None,
        }
        if refused := policy_file.list_integrity_errors() or connection.acquire_outputs(True, reset):
            return {**result, "refused": refused}
        connection.open_equipment(speed)
        if refused := connection.list_test_refusals(reset):
            return {**result, "refused": refused}
        connection.announce("reading the tags; nothing is written")
        faults = check_static_readings(connection.manifest, connection.tag_equipment, connection.clock)
        faults = faults or _run_pulse_test(connection, go_ahead, size, reset, record, result)
        try:
            connection.wiring_record.save_result(faults)
        except OSError as error:
            connection.announce(
                f"alarm: the result could not be saved in {connection.installation.directory}: "
                f"{error.strerror}"
            )
    result["mistakes"] = [
        {"kind": fault.kind, "signals": fault.signals, "text": fault.text} for fault in faults
    ]
    return {**result, "ok": not faults}


def _run_pulse_test(
    connection: PlantTestConnection,
    go_ahead: Callable[[str], bool],
    size: float,
    reset: bool,
    record: str | Path | None,
    result: WiringResult,
) -> list[WiringFault]:
    """Return the faults, and update `answers`, `untested`, `nudged` and `recording` in `result`."""
    from ..deploy.commissioning.pulse_plan import (
        PulseGenerator,
        describe_pulse_plan,
        list_idle_loaded_efforts,
        list_unstable_actuators,
        plan_pulses,
    )
    from ..deploy.commissioning.pulse_sequence import PulseMonitor
    from ..deploy.commissioning.static_checks import READ_TIMEOUT_S
    from ..deploy.commissioning.wiring_faults import WiringFault
    from ..deploy.recording.cycle_table import round_for_json
    from ..deploy.safety.equipment_protocol import NoReplyError, RefusedError

    if names := list_unstable_actuators(connection.manifest):
        text = (
            f"the readings are plausible, but {', '.join(names)} cannot be nudged: the model runs away with "
            "no controller. Check the signs by hand"
        )
        return [WiringFault("unproven", names, text)]
    try:
        readback = connection.equipment.read(READ_TIMEOUT_S).readback
    except (NoReplyError, RefusedError) as error:
        return [WiringFault("unproven", [], f"the tags could not be read: {error}")]
    if names := list_idle_loaded_efforts(connection.manifest, readback):
        text = (
            f"the readings are plausible, but {', '.join(names)} is off, and its load would drop once the "
            "brake releases. Have the PLC's own controller hold it first"
        )
        return [WiringFault("unproven", names, text)]
    pulses = plan_pulses(connection.manifest, size)
    if not go_ahead(describe_pulse_plan(connection.manifest, pulses, connection.file.watchdog is not None)):
        text = "the readings are plausible, but there was no go-ahead: type yes, or add --nudge"
        return [WiringFault("unproven", [], text)]
    loop = connection.make_loop(
        PulseGenerator(connection.manifest, pulses.levels), record, nudges=pulses.model_dump()
    )
    monitor = PulseMonitor(loop, pulses)
    connection.event_log("the operator gave the go-ahead; the nudges take the policy's place")
    if reset:
        loop.request_reset()
    loop.request_engage()
    connection.run_test()
    faults, estimates = monitor.diagnose_wiring(connection.tag_equipment.points)
    result |= {"nudged": loop.cycle_log.has_engaged, "recording": str(connection.recorder.directory)}
    proven = {estimate.sensor for estimate in estimates if not estimate.fault}
    result["untested"] = [name for name in connection.manifest.sensors if name not in proven]
    result["answers"] = [
        {
            "actuator": estimate.actuator,
            "sensor": estimate.sensor,
            "ratio": round_for_json(estimate.ratio),
            "error": round_for_json(estimate.standard_error),
        }
        for estimate in estimates
    ]
    return faults
