"""The structure of `report.json`. docs/acceptance.md defines each key. Times are in seconds."""

from enum import StrEnum
from typing import Any, Literal, NotRequired

from typing_extensions import ReadOnly, TypedDict

from .parsing.field_types import Span

ControllerRole = Literal["policy", "baseline"]
CONTROLLER_ROLES: tuple[ControllerRole, ...] = ("policy", "baseline")


class GoalSummary(TypedDict):
    unit: str
    mean_error: float
    integrated_error: float
    overshoot: float | None  # None if there was no large step, as is `settling_time`.
    settling_time: float | None
    steady_offset: float
    max_error: float
    time_in_band: float


class ControllerSummary(TypedDict):
    cost: float
    cost_interval: Span
    worst_episodes_cost: float
    cost_terms: dict[str, float]
    goals: dict[str, GoalSummary]
    travel: dict[str, float]
    offset_rate: float
    holds_goals: bool
    success_rate: float
    outside_operate: int
    outside_trip: int
    extremes: dict[str, Span]
    trips: int
    time_in_fallback: float
    causes: dict[str, int]  # Episode counts by display label, of trips and fallbacks together.
    fallback_causes: dict[str, int]  # Episode counts by the cause of the first fallback.


class RequirementSummary(TypedDict):
    subject: str
    measure: str
    value: float
    bound: float | None  # None if the samples are too few.
    limit: float
    unit: str
    at_least: bool
    measured: bool
    met: bool
    baseline: float
    baseline_met: bool


class LawSummary(TypedDict):
    type: str
    gains: NotRequired[dict[str, Any]]  # The nesting depends on `type`.
    commands: NotRequired[dict[str, str]]
    given: NotRequired[bool]  # Whether the scenario declares the gains.


class PhaseSummary(TypedDict):
    name: str
    simulator: str
    note: str
    steps: int
    seconds: float
    baseline_cost: float
    cost_before: float
    cost: float
    curve: list[list[float]]  # [step count, cost] pairs.
    ended: str


# `from` is a keyword, so this needs the functional syntax.
TransferSummary = TypedDict(
    "TransferSummary", {"from": str, "to": str, "at_home": float, "on_arrival": float, "retrained": float}
)


class Contributions(TypedDict):
    algorithm: float
    polish: float | None


class StageSummary(TypedDict):
    stage: str
    simulator: str
    step: float


class AcceptanceReport(TypedDict):
    """The keys that follow from the held-out episodes and the training history."""

    format: int
    name: str
    algorithm: str
    seed: int
    accepted: bool
    reasons: list[str]
    episodes: int
    judged_on: StageSummary
    cost: dict[str, float]  # Keyed by "policy", "baseline" and optionally "retuned", as is `controllers`.
    cost_difference_interval: Span
    episodes_won: float
    requirements: list[RequirementSummary]
    controllers: dict[str, ControllerSummary]
    baseline: LawSummary
    retuned: LawSummary | None
    authority: dict[str, float]
    trained_authority: dict[str, float]
    training_finished: bool
    fallback_recovers: bool
    stages: list[PhaseSummary]
    polish: PhaseSummary | None
    transfer: list[TransferSummary]
    contributions: Contributions | None


class FailureMode(StrEnum):
    """How a controller fails under a perturbation. The values are stored in `report.json`."""

    TRIPS = "trips"
    HUNTS = "hunts"
    COST_DOUBLES = "costs double"


class SweepCurve(TypedDict):
    """One controller's results. Each list has one entry per value of the sweep."""

    cost: list[float]
    travel: list[float]
    past_trip: list[float]
    fault: list[FailureMode | None]


class MarginCurve(SweepCurve):
    stands: float  # The last value before the first failure.
    fails_at: float | None
    because: FailureMode | None


class MarginSweep(TypedDict):
    values: list[float]
    policy: MarginCurve
    baseline: MarginCurve


class ParameterCurve(SweepCurve):
    worst_in_range: float
    worst_past_range: float


class ParameterSweep(TypedDict):
    unit: str
    range: list[float]
    values: list[float]
    policy: ParameterCurve
    baseline: ParameterCurve


class RobustnessReport(TypedDict):
    episodes: int
    step: float
    cost: dict[ControllerRole, float]
    cost_limit: dict[ControllerRole, float]
    gain: MarginSweep
    delay: MarginSweep
    parameters: dict[str, ParameterSweep]  # In descending order of the policy's worst cost.


class FaultSummary(TypedDict):
    reached_trip_limit: int
    fell_back: int
    tripped: int
    extremes: dict[str, Span]


class Remedy(TypedDict, total=False):
    """A scenario change. It has either `authority` or `operate`."""

    authority: dict[str, float]
    operate: dict[str, Span]
    reached_trip_limit: int


class Proposals(TypedDict):
    """The smallest change of each kind that contained every fault, or None."""

    authority: dict[str, float] | None
    operate: dict[str, Span] | None


class FaultInjectionReport(TypedDict):
    episodes: int
    held: bool
    faults: dict[str, FaultSummary]
    causes: dict[str, int]  # Episode counts by display label, of trips and fallbacks together.
    trip_causes: dict[str, int]  # Episode counts by the cause of the trip.
    remedies: list[Remedy]
    proposals: Proposals


class StudyReports(TypedDict):
    robustness: RobustnessReport
    drill: FaultInjectionReport | None


class RunningPolicySummary(TypedDict):
    """The deployed policy that an adapted policy must beat, on the refitted plant."""

    sha256: str
    cost: float
    cost_difference_interval: Span
    trips: int
    holds_goals: bool
    time_in_fallback: float


class AdaptationOutcome(TypedDict):
    """The keys of `adaptation` that the verdict's text depends on."""

    warnings: list[str]
    running: RunningPolicySummary


class FileSummary(TypedDict):
    name: str
    sha256: str
    page: str


SiteLimits = dict[str, dict[str, float | list[float]]]  # By signal, then by key of the equipment file.


class Report(AcceptanceReport, StudyReports):
    """`api.report_types.RunReport` adds the keys whose types belong to higher layers."""

    adaptation: ReadOnly[AdaptationOutcome | None]
    equipment: str | None
    site_limits: SiteLimits
    file: FileSummary
