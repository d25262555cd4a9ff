"""`deploy`: runs a policy in the guarded loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from ..plant.errors import InputError
from .process_lifecycle import handle_stop_signals, require_positive

if TYPE_CHECKING:
    from ..deploy.policy_file import PolicyFile
    from ..plant.equipment import EquipmentFile
    from ..plant.scenario.root_model import Scenario
    from .connection import EquipmentConnection
    from .report_types import RehearsalSummary
    from .result_types import DeployResult, RefusedStart


def deploy(
    policy: str | Path,
    equipment: str | Path | EquipmentFile,
    *,
    engage: bool = False,
    duration: float | None = None,
    reset: bool = False,
    authority: float = 1.0,
    device: str = "cpu",
    page: bool = False,
    page_port: int = 0,
    commands: Iterable[str] = (),
    show_token: bool = False,
    speed: float = 1.0,
    record: str | Path | None = None,
    state_dir: str | Path | None = None,
    notify: Callable[[str], None] = lambda _: None,
) -> DeployResult | RefusedStart:
    """Run a policy on equipment. Nothing is written to the equipment until the loop engages.

    Args:
        policy: A policy file or a run directory.
        equipment: An equipment file, or a loaded `EquipmentFile`.
        engage: Request control at the start.
        duration: Plant time to run, in seconds; by default until a signal, or one episode on the simulated
            driver.
        reset: Clear a latched trip.
        authority: The network's authority, from 0 (the baseline alone) to 1 (as accepted).
        device: The inference device: `cpu`, `cuda`, `tensorrt` or `openvino`.
        page: Serve the live page on loopback. The loop then waits for unreachable equipment, and starts in
            shadow after such a wait.
        page_port: The page's port, or 0 for a free one. A nonzero port implies `page`.
        commands: Operator commands, executed as they arrive.
        show_token: Include the command token in the page address that is passed to `notify`.
        speed: Plant seconds per real second. A value other than 1 needs a twin at the same speed.
        record: The parent directory of the recording; by default one in `state_dir`.
        state_dir: The directory for latches, certificates and logs; by default `BUMPLESS_STATE_DIR` or the
            user's state directory.
        notify: Called with warnings, alarms, state changes and the page's address.

    Returns:
        The run's summary, or a `RefusedStart` if the loop never started.
    """
    from ..deploy.execution_providers import list_runtime_warnings
    from ..deploy.hmi.commands import parse_authority
    from ..deploy.runtime.engagement import list_engagement_refusals
    from ..deploy.runtime.preflight import TimingCheck, check_timing
    from ..plant.equipment import load_equipment
    from .connection import EquipmentConnection

    require_positive(duration=duration, speed=speed)
    authority, page = parse_authority(authority), page or page_port != 0
    if not 0 <= page_port <= 65535:
        raise InputError(f"the page's port must be from 1 to 65535, not {page_port}")
    policy_file, file = load_policy(policy, device), load_equipment(equipment)
    if page and file.driver == "simulated":
        raise file.make_error(
            ("driver",), "runs on a virtual clock, too fast to watch; for the page, use a twin"
        )
    with EquipmentConnection(policy_file, file, state_dir, notify) as connection:
        wait_s = (duration or math.inf) if page else 0
        refusals, engage, reset = connection.start_connection(policy_file, speed, engage, reset, wait_s)
        if refusals:
            return connection.build_refusal_result(refusals)
        timing = TimingCheck([], [])
        if not connection.clock.is_virtual:
            timing = check_timing(connection.manifest, policy_file, connection.equipment, speed)
        if engage and timing.refusals:
            return connection.build_refusal_result(timing.refusals)
        warnings = list_runtime_warnings() + ([] if engage else list_engagement_refusals(policy_file, file))
        warnings += timing.refusals + timing.warnings
        for warning in warnings:
            connection.announce(f"warning: {warning}")
        loop = connection.make_loop(policy_file, record, device=policy_file.device.name)
        loop.requested_authority = authority
        if reset:
            loop.request_reset()
        if engage:
            loop.request_engage()
        with handle_stop_signals(loop.request_stop), closing(connection):
            if not connection.clock.is_virtual:
                _start_operator_interfaces(
                    connection,
                    policy_file,
                    page_port if page else None,
                    commands,
                    show_token,
                    bool(timing.refusals),
                )
            loop.run(duration or connection.episode_s)
    summary = loop.cycle_log.build_summary()
    shadow = None if summary["engaged"] else connection.summarize_shadow()
    return {
        "ok": not (summary["tripped"] or loop.refusals),
        "refused": loop.refusals,
        "warnings": warnings,
        **summary,
        "shadow": shadow,
    }


def _start_operator_interfaces(
    connection: EquipmentConnection,
    policy: PolicyFile,
    port: int | None,
    commands: Iterable[str],
    show_token: bool,
    was_too_slow: bool,
) -> None:
    """Start the terminal's command reader and, unless `port` is None, the live page."""
    from ..deploy.hmi.commands import CommandDispatcher
    from ..deploy.hmi.terminal import start_terminal_thread
    from ..deploy.hmi.web_publisher import PagePublisher
    from ..deploy.runtime.preflight import check_timing
    from ..deploy.safety.status_codes import OperatorRequest

    def list_refusals(order: OperatorRequest, requested: PolicyFile) -> list[str]:
        if (
            was_too_slow and order == OperatorRequest.ENGAGE
        ):  # The startup timing may have been a transient load.
            with connection.loop.lock:
                if not connection.loop.memory.mode.is_claiming.item():
                    timing = check_timing(
                        connection.manifest, requested, connection.equipment, connection.clock.speed
                    )
                    if timing.refusals:
                        return timing.refusals
        return connection.list_request_refusals(order, requested)

    dispatcher = CommandDispatcher(
        connection.loop,
        policy,
        connection.file,
        connection.event_log,
        list_refusals,
        connection.tag_equipment.points,
    )
    connection.callback(dispatcher.close)
    if connection.wiring_record.list_fault_messages() != []:
        connection.announce("note: these tags have not passed `bumpless wiring`")
    if port is not None:
        page = PagePublisher(
            dispatcher,
            connection.metadata,
            connection.recorder.directory.name,
            port,
            connection.installation.page_stem,
            connection.event_log,
        )
        connection.loop.cycle_log.listeners.append(connection.enter_context(closing(page)))
        read_only_hint = (
            f"{page.address.url} to watch; `bumpless control link` gives the link that can command"
        )
        connection.announce(f"page: {page.address.link if show_token else read_only_hint}")
    start_terminal_thread(commands, dispatcher, connection.loop, connection.metadata, connection.announce)


def run_rehearsal(
    policy_path: str | Path, scenario: str | Path | Scenario, *, duration: float
) -> RehearsalSummary:
    """Engage a policy, accepted or not, in the real loop on the simulated plant. Writes no files."""
    from ..deploy.runtime.scan_loop import ScanLoop
    from ..plant.scenario.loader import load_scenario
    from ..sims.twin.simulated_driver import SimulatedEquipment

    require_positive(duration=duration)
    policy = load_policy(policy_path)
    equipment = SimulatedEquipment(load_scenario(scenario), policy.manifest)
    loop = ScanLoop(policy.manifest, policy, equipment, equipment.connect(), equipment.clock)
    loop.request_engage()
    loop.run(duration)
    return {"refused": loop.refusals, **loop.cycle_log.build_summary()}


def load_policy(source: str | Path, device: str = "cpu") -> PolicyFile:
    from ..deploy.policy_file import PolicyFile

    return PolicyFile.load(source, device)
