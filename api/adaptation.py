"""`adapt`: retrains a deployed policy on a plant refitted to its recordings."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..plant.atomic_write import write_atomically
from ..plant.errors import InputError
from ..plant.progress import JobStatus, make_progress_estimator
from .deployment import load_policy
from .fitting import Paths, list_paths, reject_duplicate_logs
from .pipeline import estimate_finishing_seconds, finish_run

if TYPE_CHECKING:
    from ..deploy.policy_file import PolicyFile
    from ..plant.log_loader import Log
    from ..plant.scenario.root_model import Scenario
    from ..policies.run_directory import RunDirectory
    from .report_types import AdaptationRecord, RefitRecord, RejectedAdaptation, RunReport

FORMAT = 2
_REFIT_SECONDS = (8.0, 60.0)  # For equations; for a mechanism.


def adapt(
    run: str | Path,
    recordings: Paths,
    out: str | Path,
    *,
    device: str = "cpu",
    resume: bool = False,
    overwrite: bool = False,
    changes: Mapping[str, Any] | None = None,
    progress: Callable[[JobStatus], None] | None = None,
) -> RunReport | RejectedAdaptation:
    """Refit a run's plant to recorded data, and retrain its policy.

    The new policy is accepted only if it also beats the run's policy on the refitted plant.

    Args:
        run: The run directory of the deployed policy. It is only read.
        recordings: One or more recordings, directories of recordings or CSV files.
        out: The run directory to write, outside `run`.
        device: Where the networks learn: `cpu` or `cuda`.
        resume: Continue an interrupted call from its last checkpoint.
        overwrite: Replace the run in `out`.
        changes: Values that override the scenario's, by `key.path`.
        progress: Called with each progress update.

    Returns:
        The content of report.json, whose `adaptation` describes how the equipment differs. If the wiring is
            wrong, or no plant near the scenario's fits, nothing is written and the result is a
            `RejectedAdaptation`.
    """
    from ..plant.log_loader import read_logs
    from ..plant.scenario.loader import load_scenario
    from ..policies.device_setup import limit_to_one_thread, require_device
    from ..policies.run_directory import RunDirectory
    from ..policies.training.adaptation import build_adaptation_plan
    from ..policies.training.budgets import estimate_training_seconds
    from ..policies.training.history import TrainingHistory
    from ..policies.training.trainer import Trainer
    from ..sims.fitting.plot import plot_comparisons
    from ..sims.refitting.refit_pipeline import refit_scenario
    from ..sims.stage_resolver import resolve_stages

    source, output = RunDirectory(run), RunDirectory(out)
    trained, (previous_plan, _, actor) = source.load_scenario(), source.load_trained_policy()
    if output.path.resolve().is_relative_to(source.path.resolve()):
        raise InputError(f"{out}: {run} must stay unchanged for rollback; choose a directory outside it")
    output.check_overwrite(overwrite or resume)
    require_device(device)
    changes, is_resuming = dict(changes or {}), False
    if resume and output.exists:
        pending_changes = output.pending_changes
        changes = (output.changes if pending_changes is None else pending_changes) | changes
        is_resuming = pending_changes is None and bool(output.load_checkpoint()[1])
    scenario, running = load_scenario(trained, changes), load_policy(source.policy_path)
    _require_same_controller(scenario, trained, running)
    if not (logs := read_logs(scenario, list_paths(recordings))):
        raise InputError("`recordings` is empty; adapting needs at least one recording")
    reject_duplicate_logs(logs, [])
    phase_seconds = estimate_training_seconds(scenario, resolve_stages(scenario)[-1:])
    phase_seconds |= estimate_finishing_seconds(scenario)
    refit_seconds = {} if is_resuming else {"refit": _REFIT_SECONDS[bool(scenario.plant.model)]}
    report_progress = make_progress_estimator(refit_seconds | phase_seconds, progress)
    with output.acquire_lock():
        if is_resuming:
            _require_same_request(output, running, logs, changes)
            scenario, plan = output.load_scenario(), output.load_trained_policy()[0]
        else:
            with output.mark_replacement(changes):
                refit_result = refit_scenario(scenario, logs, report_progress)
                # Store file names without directories, because the report may be shared.
                summary: RefitRecord = {
                    "format": FORMAT,
                    "recordings": [Path(log.name).name for log in logs],
                    **refit_result.build_summary(),
                    "notes": [f"{Path(log.name).name}: {note}" for log in logs for note in log.notes],
                }
                if not refit_result.scenario:
                    return {"accepted": False, "reasons": refit_result.reasons, "adaptation": summary}
                scenario = refit_result.scenario
                with limit_to_one_thread():
                    plan, start = build_adaptation_plan(
                        scenario, resolve_stages(scenario), previous_plan, report_progress
                    )
                output.write_inputs(scenario, changes)
            # The last row of a recording changes when the next is added.
            digests = [(len(log.time) - 1, _hash_rows(log, len(log.time) - 1)) for log in logs]
            record: AdaptationRecord = {**summary, "start": start, "log_digests": digests}
            write_atomically(output.previous_policy_path, running.data)
            output.write_json("adaptation.json", record)
            write_atomically(
                output.path / "adaptation.png", plot_comparisons(scenario, refit_result.comparisons, {})
            )
            output.save_plan(plan)
            # The checkpoint comes last, and marks the refit as complete.
            weights = actor.state_dict().items()
            output.save_checkpoint(
                TrainingHistory(),
                {f"{prefix}.{name}": tensor for prefix in ("actor", "best") for name, tensor in weights},
            )
        with limit_to_one_thread():
            # Train on the last stage only: an earlier one would unlearn the instrument effects.
            Trainer(scenario, resolve_stages(scenario)[-1:], plan, output, device, report_progress).train()
        return finish_run(output, scenario, report_progress)


def _hash_rows(log: Log, row_count: int) -> str:
    """Hash the first `row_count` rows only, because a live recording grows before a resume."""
    columns = (log.time, *(log.signals[name] for name in sorted(log.signals)))
    return hashlib.sha256(b"".join(column[:row_count].tobytes() for column in columns)).hexdigest()


def _require_same_request(
    output: RunDirectory, running: PolicyFile, logs: list[Log], changes: dict[str, Any]
) -> None:
    from pydantic_core import to_jsonable_python

    def build_error(cause: str) -> InputError:
        return InputError(f"cannot resume {output.path}: {cause}; replace it with --overwrite")

    if not output.previous_policy_path.exists():
        raise build_error("it was not written by `adapt`")
    if output.previous_policy_path.read_bytes() != running.data:
        raise build_error(f"it was started from another policy than {running.origin}")
    stored = output.load_adaptation()
    # Format 1 stored neither the digests nor the changes.
    if stored["format"] > 1 and to_jsonable_python(changes) != output.changes:
        raise build_error(f"it was started with the settings {output.changes}, not {changes}")
    if stored["recordings"] != [Path(log.name).name for log in logs] or any(
        _hash_rows(log, row_count) != digest
        for log, (row_count, digest) in zip(logs, stored.get("log_digests", ()), strict=False)
    ):
        raise build_error(f"it was started with other recordings ({', '.join(stored['recordings'])})")


def _require_same_controller(scenario: Scenario, trained: Scenario, running: PolicyFile) -> None:
    from ..deploy.control.signal_spec import SignalSpec
    from ..deploy.hot_swap import list_incompatibilities

    errors = running.list_integrity_errors() + list_incompatibilities(
        running.manifest, SignalSpec.from_scenario(scenario)
    )
    errors += [
        f"`training.{key}` differs"
        for key in ("algorithm", "authority")
        if getattr(scenario.training, key) != getattr(trained.training, key)
    ]
    if errors:
        raise InputError(
            f"cannot adapt {running.origin}: {errors[0]}; train a new policy with `bumpless run`"
        )
