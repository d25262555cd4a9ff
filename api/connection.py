"""Shared setup of the commands that run the guarded loop: connecting, write permission and recording."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, Unpack

from ..deploy.commissioning.result_types import ShadowSummary
from ..deploy.commissioning.shadow_summary import summarize_shadow
from ..deploy.commissioning.wiring_record import WiringRecord
from ..deploy.control.controller import ControllerStep
from ..deploy.control.signal_spec import SignalSpec
from ..deploy.drivers.driver import create_transport
from ..deploy.drivers.signal_chain import check_installed_limits
from ..deploy.drivers.tag_binding import resolve_constant_setpoints
from ..deploy.drivers.tag_equipment import TagEquipment
from ..deploy.policy_file import PolicyFile
from ..deploy.recording.event_log import EventLog
from ..deploy.recording.metadata import Quota, RunDetails, RunMetadata
from ..deploy.recording.reader import Recording
from ..deploy.recording.recorder import Recorder
from ..deploy.recording.retention import get_quota_bytes
from ..deploy.runtime.clock import Clock, RealClock
from ..deploy.runtime.engagement import list_engagement_refusals
from ..deploy.runtime.grant import LIVE_GRANT_MESSAGE, has_live_grant
from ..deploy.runtime.identity import compute_digest
from ..deploy.runtime.scan_loop import ScanLoop
from ..deploy.runtime.trip_latch import Installation, resolve_state_directory
from ..deploy.safety.equipment_protocol import Equipment, UnreachableError
from ..deploy.safety.manifest import Manifest
from ..deploy.safety.site_limits import apply_site_limits
from ..deploy.safety.status_codes import Cause, OperatorRequest
from ..deploy.worker_threads import MessageForwarder
from ..plant.equipment import EquipmentFile
from ..plant.errors import InputError
from ..plant.scenario.loader import list_example_paths, load_scenario
from ..plant.scenario.root_model import Scenario
from .result_types import RefusedStart

_NO_HANDSHAKE = (
    "is required to engage. If the equipment has no watchdog, and so would keep the last command "
    "should this process die, say so with `handshake: none`"
)
RESTARTED_VARIABLE = "BUMPLESS_RESTARTED"  # Set by the systemd unit on every restart.
RETRY_INTERVAL_S = 1.0


class StartupDecision(NamedTuple):
    """The reasons to refuse the start, and which of the startup requests still apply."""

    refusals: list[str]
    engage: bool
    reset: bool


class EquipmentConnection(ExitStack):
    """Owns the equipment, its locks and the recording, and closes them on exit."""

    _has_recording_quota = True

    def __init__(
        self,
        policy: PolicyFile | Manifest,
        file: EquipmentFile,
        state_dir: str | Path | None,
        notify: Callable[[str], None],
    ) -> None:
        """A plant test has no policy file, so `policy` may be a manifest with the signals and limits."""
        super().__init__()
        self._policy = policy if isinstance(policy, PolicyFile) else None
        self.file, self._state_directory = file, resolve_state_directory(state_dir)
        self.manifest = apply_site_limits(policy.manifest if isinstance(policy, PolicyFile) else policy, file)
        check_installed_limits(file, self.manifest)
        self._quota_bytes = get_quota_bytes(self._state_directory)
        self.announce = self.enter_context(closing(MessageForwarder(notify)))
        self.installation = self.enter_context(
            closing(Installation(file, self._state_directory, self.announce))
        )
        self.wiring_record = WiringRecord(self.installation, self.manifest)

    def start_connection(
        self, policy: PolicyFile, speed: float, engage: bool, reset: bool, wait_s: float = 0.0
    ) -> StartupDecision:
        """Connect, retrying for up to `wait_s` seconds of plant time while the equipment is unreachable.

        `engage` and `reset` are dropped after an outage or a service restart, because the operator no longer
        expects them to act.
        """
        if os.environ.get(RESTARTED_VARIABLE):
            engage, reset = self._drop_requests(engage or reset, "the service has restarted")
        if refusals := self.list_refusals(policy, engage, reset):
            return StartupDecision(refusals, False, False)
        deadline, last_error = time.monotonic() + wait_s / speed, None
        while True:
            try:
                self.open_equipment(speed)
                break
            except UnreachableError as error:
                if (remaining_s := deadline - time.monotonic()) <= 0:
                    raise
                if str(error) != last_error:
                    self.announce(f"alarm: waiting for the equipment: {error}")
                last_error = str(error)
                engage, reset = self._drop_requests(
                    engage or reset, "the equipment did not answer at the start"
                )
                self.installation.close()  # Releases the locks.
                time.sleep(min(RETRY_INTERVAL_S, remaining_s))
        # Check again: OPC UA namespaces, and so their latches and locks, resolve only after connecting.
        refusals = self.list_refusals(policy, engage, reset) or (
            self._list_grant_refusals() if engage else []
        )
        return StartupDecision(refusals, engage, reset)

    def _drop_requests(self, has_requests: bool, reason: str) -> tuple[bool, bool]:
        if has_requests:
            self.announce(f"warning: --engage and --reset are ignored, as {reason}")
        return False, False

    def _list_grant_refusals(self) -> list[str]:
        """Refuse if another client holds the PLC's grant. Waits for a dead client's grant to expire."""
        handshake, period_s = self.file.watchdog, self.manifest.period
        is_live = handshake and has_live_grant(
            self.tag_equipment, self.clock, period_s, handshake.timeout, self.announce
        )
        return [LIVE_GRANT_MESSAGE] if is_live else []

    def acquire_outputs(self, engage: bool, reset: bool) -> list[str]:
        """Lock the outputs for this process, and return the reasons why it may not write to them."""
        if engage and self.file.driver != "simulated" and self.file.handshake is None:
            raise self.file.make_error(("handshake",), _NO_HANDSHAKE)
        try:
            if not self.installation.acquire_outputs():
                return [f"another `bumpless deploy` is in charge of these outputs{self._get_alias_hint()}"]
        except OSError as error:
            directory = self.installation.outputs_directory
            return [f"the outputs could be neither locked nor latched in {directory}: {error.strerror}"]
        if engage and not reset and (cause := self.installation.read_trip_cause()):
            return [f"an earlier trip has not been reset ({cause}); correct its cause, then add --reset"]
        return []

    def _get_alias_hint(self) -> str:
        key = "device_id" if self.file.host else "options" if self.file.options else None
        return f" (a separate device that differs only in `{key}` needs its own --state-dir)" if key else ""

    def list_refusals(self, policy: PolicyFile | None, engage: bool, reset: bool) -> list[str]:
        """Return the reasons to refuse the requests. An unaccepted policy may still run in shadow."""
        reasons = []
        if policy:
            reasons = (
                list_engagement_refusals(policy, self.file) if engage else policy.list_integrity_errors()
            )
        if engage and (fault_messages := self.wiring_record.list_fault_messages()):
            reasons.append(
                f"the wiring failed its check ({'; '.join(fault_messages)}): correct the tags that it names, "
                "or run `bumpless wiring` again. To override it, delete "
                + " and ".join(map(str, self.wiring_record.list_blocking_paths()))
            )
        return reasons or (self.acquire_outputs(engage, reset) if engage or reset else [])

    def build_refusal_result(self, reasons: list[str]) -> RefusedStart:
        trip_cause = self.installation.read_trip_cause()
        return {
            "ok": False,
            "refused": reasons,
            "warnings": [],
            "cycles": 0,
            "engaged": False,
            "tripped": trip_cause is not None,
            "cause": trip_cause,
        }

    def list_request_refusals(self, order: OperatorRequest, policy: PolicyFile) -> list[str]:
        """Apply the startup conditions to a request that arrives while the loop runs."""
        # The supervisor handles this loop's own trip; only another process's latch is checked here.
        return self.list_refusals(
            policy,
            order == OperatorRequest.ENGAGE,
            order == OperatorRequest.RESET or bool(self.loop.cycle_log.trip_cause),
        )

    def open_equipment(self, speed: float, scenario: Scenario | None = None) -> None:
        """Connect. `scenario` is the simulated driver's plant if the equipment file names none."""
        file, manifest = self.file, self.manifest
        self.equipment: Equipment
        self.clock: Clock
        if file.driver == "simulated":
            from ..sims.twin.simulated_driver import SimulatedEquipment

            if file.scenario or not scenario:
                scenario = _load_simulated_scenario(
                    file, Path(self._policy.origin) if self._policy else file.path
                )
            simulated = SimulatedEquipment(
                scenario, manifest, file.seed, resolve_constant_setpoints(file, manifest)
            )
            self.equipment, self.clock = simulated, simulated.clock
            self.episode_s: float | None = scenario.episode_step_count * scenario.period
        else:
            self.equipment = TagEquipment(file, manifest, create_transport(file, self._state_directory))
            self.clock, self.episode_s = RealClock(speed), None
        with ExitStack() as attempt:
            self._wiring = attempt.enter_context(closing(self.equipment)).connect()
            self.enter_context(attempt.pop_all())
        if isinstance(self.equipment, TagEquipment):
            by_name = getattr(self.equipment.transport, "canonical_nodes", {})
            points = [point for point in self.equipment.points if point.name in by_name]
            self.installation.resolve_identity({point.tag.address: by_name[point.name] for point in points})
        _check_speed(file, self.equipment, speed)

    @property
    def tag_equipment(self) -> TagEquipment:
        assert isinstance(self.equipment, TagEquipment)
        return self.equipment

    def make_loop(
        self, step: ControllerStep, record: str | Path | None, **extra_metadata: Unpack[RunDetails]
    ) -> ScanLoop:
        """Create a recorded loop that runs `step`. `extra_metadata` is added to recording.json."""
        equipment = self._create_loop_equipment()
        manifest, clock, fault_messages = self.manifest, self.clock, self.wiring_record.list_fault_messages()
        self.loop = loop = ScanLoop(
            manifest, step, equipment, self._wiring, clock, self.announce, self.installation
        )
        cycle_log = loop.cycle_log
        wiring_status = "failed its check" if fault_messages else "checked"
        if fault_messages is None:
            wiring_status = "not checked"
        self.metadata: RunMetadata = {
            "policy_sha256": self._policy.sha256 if self._policy else None,
            "interface": manifest.model_dump(mode="json", include=set(SignalSpec.model_fields)),
            "wiring": asdict(self._wiring),
            "wiring_check": wiring_status,
            "speed": clock.speed,
            "first_state": cycle_log.state.name.lower(),
            "columns": cycle_log.columns,
            "names": loop.supervisor.names,
            **extra_metadata,
        }
        parent = Path(record) if record else self.installation.directory / "recordings"
        # The quota does not apply to a directory that the user chose.
        owner = compute_digest(str(self.installation.identity.list_written_addresses()))
        quota: Quota | None = (
            None if record or not self._has_recording_quota else {"owner": owner, "bytes": self._quota_bytes}
        )
        cycle_log.recorder = self.recorder = Recorder(parent, self.metadata, clock.is_virtual, quota)
        self.callback(self._close_recorder)
        cycle_log.notify = self.event_log = self.enter_context(
            closing(EventLog(self.recorder.directory, self.announce))
        )
        cycle_log.record_event = self.event_log.record_event
        if self._policy:
            self.event_log.save_policy(0, self._policy.data)
        cycle_log.listeners.append(lambda _: self.event_log.save_checkpoint(loop.memory))
        self.announce(f"{cycle_log.state.name.lower()}: connected; recording in {self.recorder.directory}")
        if error := self.recorder.error:
            self.event_log(f"alarm: running unrecorded until {parent} can be written: {error.strerror}")
        return loop

    def _create_loop_equipment(self) -> Equipment:
        return self.equipment

    def summarize_shadow(self) -> ShadowSummary | None:
        """Call after closing. Returns None if no shadow cycle was recorded."""
        if not any(self.recorder.directory.glob("cycles-*.csv")):
            return None
        return summarize_shadow(Recording(self.recorder.directory), self.loop.supervisor.manifest)

    def _close_recorder(self) -> None:
        self.recorder.close()
        if self.loop.cycle_log.trip_code == Cause.ERROR:
            self.recorder.mark_latest_parts_protected()


def _load_simulated_scenario(file: EquipmentFile, policy_path: Path) -> Scenario:
    if file.scenario:
        path = file.resolve_path(file.scenario)
        return load_scenario(
            list_example_paths()[file.scenario]
            if file.scenario in list_example_paths() and not path.is_file()
            else path
        )
    for path in (policy_path.with_name("scenario.yaml"), file.resolve_path("scenario.yaml")):
        if path.is_file():
            return load_scenario(path)
    raise file.make_error(
        ("scenario",), "is required, as there is no scenario.yaml beside the policy or this file"
    )


def _check_speed(file: EquipmentFile, equipment: Equipment, speed: float) -> None:
    """Allow `speed` != 1 only on a twin: on a real plant it would change the control law and rate limits."""
    if speed != 1:
        actual_speed = equipment.transport.read_twin_speed() if isinstance(equipment, TagEquipment) else None
        if actual_speed != speed:
            peer = f"the twin runs at {actual_speed:g}" if actual_speed else "the equipment is not a twin"
            raise InputError(f"{file.path}: a speed of {speed:g} needs a twin at that speed, but {peer}")
