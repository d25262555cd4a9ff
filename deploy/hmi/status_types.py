"""The JSON that the page serves. Values are in engineering units, and None is a bad or absent value."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

from ..recording.metadata import CommandOutcome
from ..runtime.summary_types import CycleLogStatus


class LoopSnapshot(CycleLogStatus):
    """The part of the loop's state that the recorded rows do not contain."""

    pending: list[str]  # Accepted requests that have not yet taken effect.
    lapsed: int  # Count of refused requests.
    refusals: list[str]  # The latest only.
    authority_asked: float
    policy: str
    policy_asked: str  # Differs from `policy` while a swap is pending.
    policy_asked_sha256: str
    messages: list[tuple[float, str]]  # Unix time and text.


class SignalStatus(TypedDict):
    name: str
    unit: str
    value: float | None
    setpoint: float | None
    operate: Sequence[float] | None  # [low, high]
    trip: Sequence[float] | None
    to_operate: float | None  # Distance to the nearer end of the limit; negative outside it.
    to_trip: float | None


class SetpointStatus(TypedDict):
    name: str
    unit: str
    read: float | None
    in_use: float | None  # Differs from `read` while the guard rejects or ramps the setpoint.
    range: Sequence[float]


class ActuatorStatus(TypedDict):
    name: str
    unit: str
    range: Sequence[float]
    applied: float | None
    requested: float | None


class TimingStatus(TypedDict):
    """Real seconds, over the recent cycles."""

    period_s: float
    median_s: float
    longest_s: float
    latest_wake_s: float
    speed: float


class LoopStatus(LoopSnapshot):
    state: str
    meaning: str  # A description of `state`.
    why: str  # The cause of the latest transition.
    waiting: list[str]  # One sentence per pending request.
    in_control: bool
    wiring: str
    elapsed_s: float
    cycle_time: float  # Unix time of the latest cycle.
    authority: float
    signals: list[SignalStatus]
    setpoints: list[SetpointStatus]
    actuators: list[ActuatorStatus]
    timing: TimingStatus


class ProxyStatus(LoopStatus):
    run: str  # The name of the recording's directory.
    stale: bool  # The loop has stopped sending rows.


class ServedStatus(ProxyStatus):
    """The response to `GET /status`."""

    rejected_requests: int


class CommandReply(TypedDict):
    """The response to `POST /command`. It has only a `message` if the loop did not reply."""

    message: str
    outcome: NotRequired[CommandOutcome]
    cycle: NotRequired[int]  # The first cycle that the command can affect.
    number: NotRequired[int]  # Matches the reply to its command on the pipe.
