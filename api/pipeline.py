"""`run`: the whole pipeline, from a scenario to an evaluated policy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..plant.progress import JobStatus, ProgressCallback, make_progress_estimator
from .deployment import run_rehearsal
from .evaluation import EVALUATION_SECONDS, evaluate_run
from .training import TrainingJob, export_run

if TYPE_CHECKING:
    from ..plant.scenario.root_model import Scenario
    from ..policies.run_directory import RunDirectory
    from .report_types import RehearsalSummary, RunReport


def run(
    scenario: str | Path | Scenario,
    out: str | Path,
    *,
    algorithm: str | None = None,
    seed: int | None = None,
    device: str = "cpu",
    resume: bool = False,
    overwrite: bool = False,
    changes: Mapping[str, Any] | None = None,
    progress: Callable[[JobStatus], None] | None = None,
    notify: Callable[[str], None] | None = None,
) -> RunReport:
    """Train, export and evaluate a policy, then rehearse it in the guarded loop.

    Args:
        scenario: A scenario file, a run directory, an example's name or a loaded `Scenario`.
        out: The run directory to write.
        algorithm: Overrides `training.algorithm`.
        seed: Overrides `training.seed`.
        device: Where the networks learn: `cpu` or `cuda`.
        resume: Continue the run in `out` from its last checkpoint.
        overwrite: Replace the run in `out`.
        changes: Values that override the scenario's, by `key.path`.
        progress: Called with each progress update.
        notify: Called with notes, and with the warnings of `check`.

    Returns:
        The content of report.json.
    """
    job = TrainingJob(scenario, out, algorithm, seed, device, resume, overwrite, changes)
    report_progress = make_progress_estimator(
        job.expected_seconds | estimate_finishing_seconds(job.scenario), progress
    )
    with job.run_directory.acquire_lock():
        job.train(report_progress, notify)
        return finish_run(job.run_directory, job.scenario, report_progress)


def estimate_finishing_seconds(scenario: Scenario) -> dict[str, float]:
    return {"export": 6.0, "evaluate": EVALUATION_SECONDS, "rehearse": 1.0}


def finish_run(
    run_directory: RunDirectory, scenario: Scenario, report_progress: ProgressCallback
) -> RunReport:
    """Export, evaluate and rehearse a trained run."""

    def run_policy_rehearsal(policy: Path) -> RehearsalSummary:
        report_progress("rehearse", 0, "")
        return run_rehearsal(policy, scenario, duration=scenario.episode_step_count * scenario.period)

    report_progress("export", 0, "")
    export_run(run_directory, scenario)
    return evaluate_run(run_directory, scenario, report_progress, rehearse=run_policy_rehearsal)
