"""Parses and executes operator commands from the terminal, the page and `bumpless control`."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from ...plant.equipment import EquipmentFile
from ...plant.errors import InputError, format_unknown_name
from ...plant.parsing.field_types import parse_fraction
from ..drivers.tag_binding import Point
from ..drivers.tag_resolution import check_resolution
from ..execution_providers import CPU
from ..hot_swap import describe_swap_faults, list_incompatibilities
from ..policy_file import PolicyFile, resolve_policy_path
from ..recording.event_log import EventLog
from ..recording.metadata import CommandDetails, CommandOutcome
from ..runtime.engagement import list_engagement_refusals
from ..runtime.scan_loop import ScanLoop
from ..safety.site_limits import apply_site_limits
from ..safety.status_codes import LoopState, OperatorRequest
from ..safety.supervisor import Supervisor
from .status import format_percent
from .status_types import LoopSnapshot

COMMANDS = ("status", "engage", "disengage", "reset", "authority", "swap")
MAX_POLICY_BYTES = 8_000_000


class CommandResult(NamedTuple):
    outcome: CommandOutcome
    message: str
    cycle: int  # The first cycle that the command can affect.


class Confirmation(NamedTuple):
    """The values that the page's dialog showed when the operator confirmed `engage`."""

    policy_sha256: str
    authority: float


class CommandRefusedError(Exception):
    """The command is well formed, but the current state or policy does not allow it."""


class CommandDispatcher:
    """Thread-safe. `list_refusals` returns the reasons why this process may not submit a request."""

    def __init__(
        self,
        loop: ScanLoop,
        policy: PolicyFile,
        file: EquipmentFile,
        event_log: EventLog,
        list_refusals: Callable[[OperatorRequest, PolicyFile], list[str]],
        points: Sequence[Point] = (),
    ) -> None:
        """`points` are the equipment's tags, whose resolution a swapped policy must suit."""
        self._points = points
        self._loop, self._file, self._event_log, self._list_refusals = loop, file, event_log, list_refusals
        self._policies, self._swap_count = {0: policy}, 0  # By the loop's policy number.
        # Serializes every command but `disengage`, so that none invalidates another's checks.
        self._command_lock, self._is_closed = threading.Lock(), False

    def dispatch_command(
        self, text: str, source: str, confirmation: Confirmation | None = None
    ) -> CommandResult:
        """Decide at once. A request that is `taken` is still refused if a fault occurs before its cycle."""
        text = text.strip()
        name, _, argument = text.partition(" ")
        outcome: CommandOutcome
        try:
            outcome, message = "taken", self._execute_command(name, argument.strip(), confirmation)
        except CommandRefusedError as error:
            outcome, message = "refused", str(error)
        except Exception as error:  # No input may end the thread that reads commands.
            outcome, message = "invalid", str(error)
        cycle = self._loop.memory.cycle
        log_message = message if outcome == "taken" else f"{text!r:.200} is {outcome}: {message}"
        details: CommandDetails = {"source": source, "command": text, "outcome": outcome, "cycle": cycle}
        if confirmation:
            details["confirmed"] = {
                "policy_sha256": confirmation.policy_sha256,
                "authority": confirmation.authority,
            }
        self._event_log(f"{source}: {log_message}", **details)
        return CommandResult(outcome, message, cycle)

    def close(self) -> None:
        """Refuse later requests, which would otherwise acquire the output locks after the run."""
        with self._command_lock:
            self._is_closed = True

    @property
    def loop_lock(self) -> AbstractContextManager[bool]:
        return self._loop.lock

    def build_snapshot(self) -> LoopSnapshot:
        loop = self._loop
        with loop.lock:
            requested = self._get_requested_policy()
            return {
                **loop.cycle_log.build_status(),
                "pending": loop.pending_requests,
                "lapsed": len(loop.refusals),
                "refusals": loop.refusals[-1:],
                "authority_asked": loop.requested_authority,
                "policy": _format_policy_label(self._policies[loop.policies.running.number]),
                "policy_asked": _format_policy_label(requested),
                "policy_asked_sha256": requested.sha256,
                "messages": list(self._event_log.recent_messages),
            }

    def _get_requested_policy(self) -> PolicyFile:
        with self._loop.lock:
            return self._policies[self._loop.policies.requested.number]

    def _execute_command(self, name: str, argument: str, confirmation: Confirmation | None) -> str:
        if name not in COMMANDS[1:]:
            raise InputError(format_unknown_name("command", name, COMMANDS))
        if name == "authority":
            authority = parse_authority(argument)
            with self._command_lock:
                self._loop.set_authority(authority)
            return f"the policy's authority goes to {format_percent(authority)}"
        if name == "swap":
            with self._command_lock, _reduce_switch_interval():
                return self._swap_policy(argument)
        if argument:
            raise InputError(f"`{name}` takes no argument, found {argument!r:.60}")
        if name == "disengage":  # It must not wait for `_command_lock`.
            self._loop.request_disengage()
            return "asked to disengage"
        with self._command_lock, _reduce_switch_interval():
            return self._submit_request(OperatorRequest[name.upper()], confirmation)

    def _submit_request(self, request: OperatorRequest, confirmation: Confirmation | None) -> str:
        loop, policy = self._loop, self._get_requested_policy()
        subject = f"{_format_policy_label(policy)} with {format_percent(loop.requested_authority)} authority"
        if self._is_closed:
            raise CommandRefusedError("the run has ended")
        if confirmation and confirmation != (policy.sha256, loop.requested_authority):
            raise CommandRefusedError(
                f"the confirmation was for policy {confirmation.policy_sha256[:8]} with "
                f"{format_percent(confirmation.authority)} authority, but it would now engage {subject}"
            )
        if request == OperatorRequest.RESET and loop.cycle_log.state != LoopState.TRIPPED:
            raise CommandRefusedError("there is no trip to reset")
        # Test `pending_requests` first: the loop clears the trip before it removes the pending reset.
        if (
            request == OperatorRequest.ENGAGE
            and "reset" not in loop.pending_requests
            and (trip := loop.cycle_log.trip_cause)
        ):
            raise CommandRefusedError(f"it has tripped ({trip}); correct the cause, then reset")
        if refusals := self._list_refusals(request, policy):
            raise CommandRefusedError("; ".join(refusals))
        if reason := loop.request_engage() if request == OperatorRequest.ENGAGE else loop.request_reset():
            raise CommandRefusedError(reason)
        return f"asked to engage {subject}" if request == OperatorRequest.ENGAGE else "asked to reset"

    def _swap_policy(self, source: str) -> str:
        """The last request wins: one for the running policy cancels a pending swap."""
        loop, requested = self._loop, self._get_requested_policy()
        if not source:
            raise InputError("`swap` needs a policy file, a run directory or `previous`")
        if (device := requested.device.name) != CPU:
            raise CommandRefusedError(
                f"it needs a restart, since compiling a policy for {device} would stall the loop"
            )
        policy = None if source == "previous" else _load_policy(Path(source).expanduser())
        with loop.lock:
            running = self._policies[loop.policies.running.number]
            if (policy or running).sha256 == running.sha256 and loop.cancel_swap():
                return (
                    f"the swap to {_format_policy_label(requested)} is cancelled, "
                    f"and {_format_policy_label(running)} stays"
                )
            numbers = {
                loop.policies.previous_number,
                loop.policies.running.number,
                loop.policies.requested.number,
            }
            self._policies = {number: self._policies[number] for number in numbers if number is not None}
            if policy is None:
                if loop.policies.previous_number is None:
                    raise CommandRefusedError("no other policy has run yet")
                policy = self._policies[loop.policies.previous_number]
        if policy.sha256 == running.sha256:
            raise CommandRefusedError("that policy is running already")
        if problems := list_engagement_refusals(policy, self._file):
            raise CommandRefusedError("; ".join(problems))
        manifest = apply_site_limits(policy.manifest, self._file)
        if mismatches := list_incompatibilities(loop.supervisor.manifest, manifest):
            raise CommandRefusedError(f"it needs a restart, since {'; '.join(mismatches)}")
        try:
            check_resolution(self._file, manifest, self._points)
        except InputError as error:
            raise CommandRefusedError(str(error)) from None
        reason = loop.last_sample and describe_swap_faults(Supervisor(manifest, policy), loop.last_sample)
        if reason and loop.memory.mode.is_claiming.item():
            raise CommandRefusedError(f"it could not take over now: {reason}")
        self._swap_count += 1
        self._policies[self._swap_count] = policy
        self._event_log.save_policy(self._swap_count, policy.data)
        loop.request_swap(manifest, policy, self._swap_count)
        return f"{_format_policy_label(policy)} takes over on the next cycle"


def parse_authority(text: str | float) -> float:
    """Accept a fraction from 0 to 1, or a percentage such as `50%`."""
    try:
        value = parse_fraction(text)
    except ValueError:
        value = -1
    if not 0 <= value <= 1:
        raise InputError(
            f"authority must be from 0% (the baseline alone) to 100% (as accepted), not '{text}'"
        )
    return value


def _load_policy(path: Path) -> PolicyFile:
    """Reject device files and large files, which would be read into the loop's process."""
    path = resolve_policy_path(path)
    if not path.is_file() or path.stat().st_size > MAX_POLICY_BYTES:
        raise InputError(f"{path}: not a policy file of at most {MAX_POLICY_BYTES / 1e6:g} MB")
    return PolicyFile.load(path)


def _format_policy_label(policy: PolicyFile) -> str:
    return f"{policy.manifest.name} {policy.sha256[:8]}"


@contextmanager
def _reduce_switch_interval() -> Iterator[None]:
    """Validating a policy holds the GIL. By default, the loop's thread would wait 5 ms for each switch."""
    previous_interval_s = sys.getswitchinterval()
    sys.setswitchinterval(5e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(previous_interval_s)
