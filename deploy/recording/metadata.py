"""The JSON that a recording holds beside its rows: recording.json and the lines of events.jsonl."""

from typing import Any, Literal, NotRequired, TypedDict

CommandOutcome = Literal["taken", "refused", "invalid"]


class RunDetails(TypedDict, total=False):
    """What one command adds for replay. Each dictionary is a dumped model."""

    device: str  # `deploy`: where the policy ran.
    excitation: dict[str, Any]  # `excite`: its plan.
    manifest: dict[str, Any]  # `excite`, which has no policy file.
    nudges: dict[str, Any]  # `wiring`: its pulse plan.


class RunMetadata(RunDetails):
    """What is constant during a run."""

    policy_sha256: str | None
    interface: dict[str, Any]  # The dumped signal specification, with the site's limits applied.
    wiring: dict[str, Any]  # The fields of `link_monitor.WiringSpec`.
    wiring_check: str
    speed: float  # Plant seconds per real second.
    first_state: str
    columns: list[str]
    names: dict[str, list[str]]  # Per subject of a fault, such as `signals`: its names in column order.


class Quota(TypedDict):
    """A disk budget that all recordings with the same `owner` share."""

    owner: str
    bytes: int
    directory: NotRequired[str]  # The recorder adds its directory's name, which exempts a copy.


class RecordingMetadata(RunMetadata):
    """The content of recording.json."""

    format: int
    part_bytes: int  # A CSV part is closed once it reaches this size.
    parts: int  # Maximum part count, if there is no `quota`.
    quota: NotRequired[Quota]


class ConfirmedRequest(TypedDict):
    policy_sha256: str
    authority: float


class CommandDetails(TypedDict, total=False):
    """The fields of an event that records an operator's command."""

    source: str
    command: str
    outcome: CommandOutcome
    cycle: int
    confirmed: ConfirmedRequest  # What the page's dialog showed for `engage`.


class Event(CommandDetails):
    """One line of events.jsonl."""

    time: float  # Unix time.
    message: str
