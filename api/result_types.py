"""The types of the API's results. Each is a dictionary, and equals the command's `--json` output.

Those of `run`, `evaluate` and `adapt` are in `report_types`. An `ok` of false gives exit code 1.
"""

from typing import NotRequired, TypedDict, final

from ..deploy.commissioning.result_types import ReplaySummary, ShadowSummary
from ..deploy.commissioning.wiring_faults import WiringFaultKind
from ..deploy.hmi.status_types import ServedStatus
from ..deploy.latency_types import BatchLatency, SingleStepLatency
from ..deploy.runtime.summary_types import LoopSummary
from ..plant.check_types import CheckResult as CheckResult
from ..plant.fit_types import FitSummary
from ..plant.report_types import PhaseSummary
from ..plant.sweep_types import CandidateSummary, Settings


class FitResult(FitSummary):
    scenario: str | None  # The written files; None without `out`.
    plot: str | None


class TrainingPhase(PhaseSummary):
    score: float
    scores: list[float]  # The best score so far, at each point of `curve`.


class TrainResult(TypedDict):
    run: str
    stages: list[TrainingPhase]
    polish: TrainingPhase | None


class SweepFailure(TypedDict):
    candidate: int
    settings: Settings
    seed: int
    error: str


class WinnerComparison(TypedDict):
    """The winner against the best run of the unmodified scenario, on the winner's held-out episodes."""

    cost: float  # Of the unmodified scenario's run.
    difference_interval: tuple[float, float]
    confirmed: bool  # Whether the winner's cost is significantly lower.


class SweepWinner(TypedDict):
    run: str
    candidate: int
    settings: Settings
    seed: int
    accepted: bool
    reasons: list[str]
    cost: dict[str, float]
    episodes: int
    against_as_written: WinnerComparison | None


class SweepResult(TypedDict):
    format: int
    ok: bool
    seeds: list[int]
    candidates: list[CandidateSummary]  # Best first.
    failures: list[SweepFailure]
    winner: SweepWinner | None  # None if no run finished.


class DeviceResult(TypedDict):
    """A device that fails the test vectors is not timed, and has only `failures`."""

    failures: list[str]
    single: NotRequired[SingleStepLatency]
    in_time: NotRequired[bool]
    batches: NotRequired[list[BatchLatency]]


class BenchResult(TypedDict):
    ok: bool
    use: str | None  # The device to deploy on; None if none gives correct commands within `deadline_s`.
    use_for_batches: str | None
    period_s: float
    paced_at_s: float  # The interval between timed steps.
    deadline_s: float
    devices: dict[str, DeviceResult]
    unusable: dict[str, str]  # The reason, by device.
    warnings: list[str]


class _LoopOutcome(TypedDict):
    ok: bool  # False after a trip, a refusal or an interrupted excitation.
    refused: list[str]  # Why the start, or a request to engage or reset, was refused.
    warnings: list[str]


class _Refusal(_LoopOutcome):
    cycles: int  # Always 0.
    engaged: bool
    tripped: bool  # Whether an earlier trip is latched.
    cause: str | None


class _Excitation(TypedDict):
    plan: str
    cut_short: str | None  # Why the excitation stopped early.


@final
class RefusedStart(_Refusal):
    """The loop never started, so the result has no `states`."""


@final
class DeployResult(_LoopOutcome, LoopSummary):
    shadow: ShadowSummary | None  # None if the loop engaged, or recorded no shadow cycle.


@final
class RefusedExcitation(_Refusal, _Excitation):
    """The loop never started, so the result has no `states`."""


@final
class ExcitationResult(_LoopOutcome, LoopSummary, _Excitation):
    pass


class WiringFaultResult(TypedDict):
    kind: WiringFaultKind
    signals: list[str]
    text: str


class GainResult(TypedDict):
    actuator: str
    sensor: str
    ratio: float | None  # Measured / predicted response.
    error: float | None  # Standard error of `ratio`.


class WiringResult(TypedDict):
    ok: bool  # Whether every actuator, and every sensor that a goal depends on, responded as modelled.
    refused: list[str]
    mistakes: list[WiringFaultResult]
    answers: list[GainResult]
    untested: list[str]  # Sensors with no confirmed response.
    nudged: bool  # Whether the check took control.
    recording: str | None


class ReplayResult(ReplaySummary):
    ok: bool  # Whether every decision was reproduced bit for bit.
    page: str


class ControlResult(TypedDict):
    ok: bool
    message: str
    status: ServedStatus | None  # None if the loop has stopped responding.


class TwinResult(TypedDict):
    seconds: float  # Simulated plant time.
    writes: int
    slipped_s: float  # Plant time dropped because the simulation could not keep up.
    log: str


class PlcResult(TypedDict):
    program: str  # Structured Text.
    tags: str  # CSV.
    files: list[str]
