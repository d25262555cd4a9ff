"""`deploy --excite`: a plant test in the guarded loop, before any policy exists."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from .process_lifecycle import require_positive

if TYPE_CHECKING:
    from ..plant.equipment import EquipmentFile
    from ..plant.scenario.root_model import Scenario
    from .result_types import ExcitationResult, RefusedExcitation


def excite(
    scenario: str | Path | Scenario,
    equipment: str | Path | EquipmentFile,
    kind: str = "steps",
    *,
    engage: bool = False,
    size: float = 0.1,
    duration: float | None = None,
    hold: float | None = None,
    reset: bool = False,
    speed: float = 1.0,
    record: str | Path | None = None,
    state_dir: str | Path | None = None,
    notify: Callable[[str], None] = lambda _: None,
) -> ExcitationResult | RefusedExcitation:
    """Excite the plant within the scenario's limits, and record its response for `fit`.

    Args:
        scenario: A scenario file, a run directory, an example's name or a loaded `Scenario`. It needs no
            `plant` or goals.
        equipment: An equipment file, or a loaded `EquipmentFile`.
        kind: `steps` or `prbs`.
        engage: Write the excitation. Otherwise, only show the plan and record.
        size: The largest offset from each output's initial value, as a fraction of its range.
        duration: Plant time in seconds; by default one episode per actuator.
        hold: The minimum time at one level, in seconds.
        reset: Clear a latched trip.
        speed: Plant seconds per real second. A value other than 1 needs a twin at the same speed.
        record: The parent directory of the recording; by default one in `state_dir`.
        state_dir: The directory for latches, certificates and logs; by default `BUMPLESS_STATE_DIR` or the
            user's state directory.
        notify: Called with the plan, alarms and state changes.

    Returns:
        The run's summary, or a `RefusedExcitation` if the loop never started.
    """
    from ..deploy.commissioning.excitation import (
        build_test_configuration,
        describe_excitation,
        plan_excitation,
    )
    from ..deploy.commissioning.excitation_monitor import ExcitationMonitor
    from ..deploy.commissioning.pulse_plan import PulseGenerator
    from ..deploy.commissioning.static_checks import check_static_readings
    from ..plant.equipment import load_equipment
    from ..plant.scenario.placeholder import has_no_plant, load_signals
    from .plant_test import PlantTestConnection

    require_positive(duration=duration, hold=hold, speed=speed)
    declared = load_signals(scenario)
    manifest, file = build_test_configuration(declared, load_equipment(equipment))
    if duration is None and declared.episode is None:
        raise declared.make_error(("episode",), "is not set, so give the test's length with --duration")
    duration = duration or (declared.episode or 0) * len(declared.actuators)
    if file.driver == "simulated" and not file.scenario and has_no_plant(declared):
        raise declared.make_error(("plant",), "is required by `driver: simulated`")
    with PlantTestConnection(manifest, file, state_dir, notify) as connection:
        plan = plan_excitation(connection.manifest, kind, size, duration, hold)
        has_handshake = file.driver == "simulated" or bool(file.watchdog)
        description = describe_excitation(connection.manifest, plan, has_handshake)
        refused = connection.list_refusals(None, engage, reset)
        if not refused:
            connection.open_equipment(speed, declared)
            refused = connection.list_refusals(None, engage, reset) or (
                connection.list_test_refusals(reset) if engage else []
            )
        if not refused and engage and file.driver != "simulated":
            faults = check_static_readings(connection.manifest, connection.tag_equipment, connection.clock)
            refused = [fault.text for fault in faults]
        if refused:
            return {**connection.build_refusal_result(refused), "plan": description, "cut_short": None}
        connection.announce(description)
        loop = connection.make_loop(
            PulseGenerator(connection.manifest, plan.levels, plan.hold),
            record,
            excitation=plan.model_dump(),
            manifest=manifest.model_dump(mode="json"),
        )
        monitor = ExcitationMonitor(loop, plan.period_count) if engage else None
        if reset:
            loop.request_reset()
        if engage:
            loop.request_engage()
        connection.run_test(None if engage else duration)
    summary = loop.cycle_log.build_summary()
    cut_short = monitor.describe_interruption() if monitor else None
    ok = not (summary["tripped"] or loop.refusals or cut_short)
    return {
        "ok": ok,
        "refused": loop.refusals,
        "warnings": [],
        **summary,
        "plan": description,
        "cut_short": cut_short,
    }
