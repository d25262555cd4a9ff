"""The results of `run`, `evaluate` and `adapt`. docs/acceptance.md and docs/adapting.md define each key."""

from typing import NotRequired, TypedDict, final

from ..deploy.runtime.summary_types import LoopSummary
from ..plant.refit_types import RefitSummary
from ..plant.report_types import Report, RunningPolicySummary


class RehearsalSummary(LoopSummary):
    refused: list[str]  # Why the loop refused to engage; empty if it engaged.


class RefitRecord(RefitSummary):
    format: int
    recordings: list[str]
    notes: list[str]


class AdaptationRecord(RefitRecord):
    """The content of `adaptation.json`."""

    start: str  # How retraining was initialized.
    log_digests: NotRequired[list[tuple[int, str]]]  # Row count and SHA-256 of each recording.


class AdaptationSummary(AdaptationRecord):
    running: RunningPolicySummary


@final
class RejectedAdaptation(TypedDict):
    """The result of `adapt` when the refit fails. Nothing was written, so it has no `file`."""

    accepted: bool  # Always false.
    reasons: list[str]
    adaptation: RefitRecord


class RunReport(Report):
    """The content of `report.json`."""

    adaptation: AdaptationSummary | None
    rehearsal: NotRequired[RehearsalSummary]  # Absent after `evaluate`.
