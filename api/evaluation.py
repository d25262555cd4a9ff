"""`evaluate`: the acceptance test and report of an exported controller."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ..plant.atomic_write import replace_files_atomically
from ..plant.errors import InputError
from ..plant.progress import JobStatus, ProgressCallback, make_progress_estimator

if TYPE_CHECKING:
    from ..deploy.policy_file import PolicyFile
    from ..deploy.safety.manifest import Manifest
    from ..plant.equipment import EquipmentFile
    from ..plant.report_types import AcceptanceReport, FaultInjectionReport, Report
    from ..plant.scenario.root_model import Scenario
    from ..policies.evaluation.trials import SupervisedTrial
    from ..policies.rl.torch_actors import Actor
    from ..policies.run_directory import RunDirectory
    from ..policies.training.training_plan import TrainingPlan
    from .report_types import AdaptationSummary, RehearsalSummary, RunReport

EVALUATION_SECONDS = 6.0  # A first guess for the progress display.


def evaluate(
    run: str | Path,
    *,
    baseline_only: bool = False,
    equipment: str | Path | EquipmentFile | None = None,
    progress: Callable[[JobStatus], None] | None = None,
) -> RunReport:
    """Evaluate a run's policy.onnx, store the verdict in it, and write the report.

    Args:
        run: The run directory.
        baseline_only: Evaluate baseline.onnx, and write baseline-report.json and baseline-report.html.
        equipment: An equipment file whose `limits` apply to the evaluation and the verdict.
        progress: Called with each progress update.

    Returns:
        The content of report.json.
    """
    from ..plant.equipment import load_equipment
    from ..policies.run_directory import RunDirectory

    run_directory, equipment_file = RunDirectory(run), load_equipment(equipment) if equipment else None
    scenario = run_directory.load_scenario()
    with run_directory.acquire_lock():
        report_progress = make_progress_estimator({"evaluate": EVALUATION_SECONDS}, progress)
        return evaluate_run(run_directory, scenario, report_progress, baseline_only, equipment=equipment_file)


def evaluate_run(
    run_directory: RunDirectory,
    scenario: Scenario,
    progress: ProgressCallback,
    baseline_only: bool = False,
    rehearse: Callable[[Path], RehearsalSummary] | None = None,
    equipment: EquipmentFile | None = None,
) -> RunReport:
    from ..deploy.policy_file import PolicyFile
    from ..deploy.safety.site_limits import apply_site_limits
    from ..policies.device_setup import limit_to_one_thread
    from ..policies.evaluation.acceptance import compare_with_running_policy, evaluate_policy
    from ..policies.evaluation.studies import run_studies
    from ..policies.report.html_page import render_page
    from ..policies.report.report_data import build_report
    from ..policies.run_directory import encode_json
    from ..policies.training.history import TrainingHistory
    from ..sims.stage_resolver import build_design_stage, resolve_stages

    def build_site_manifest(policy: PolicyFile) -> Manifest:
        return apply_site_limits(policy.manifest, equipment) if equipment else policy.manifest

    plan, record, actor = run_directory.load_trained_policy()
    plan = plan.build_baseline_only_plan(scenario) if baseline_only else plan
    outputs, stages = run_directory.get_output_paths(baseline_only), resolve_stages(scenario)
    file = _load_exported_policy(outputs.controller, baseline_only)
    manifest = build_site_manifest(file)
    with limit_to_one_thread():
        exported_plan, actor = _rebuild_exported_controller(file, plan, actor)
        judgement = evaluate_policy(scenario, stages[-1], file, plan.incumbent, progress, manifest)
        adaptation: AdaptationSummary | None = None
        if run_directory.previous_policy_path.exists() and not baseline_only:
            previous = PolicyFile.load(run_directory.previous_policy_path)
            judgement, running = compare_with_running_policy(
                scenario, stages[-1], judgement, previous, build_site_manifest(previous)
            )
            adaptation = cast("AdaptationSummary", run_directory.load_adaptation() | {"running": running})
        history = TrainingHistory() if baseline_only else record
        acceptance = build_report(scenario, stages[-1], manifest, plan, history, judgement)
        study_stage = build_design_stage(scenario, stages)
        studies = run_studies(
            scenario, study_stage, file, manifest, exported_plan, actor, judgement, progress
        )

    content = _embed_verdict(file, manifest, acceptance, studies["drill"], judgement.policy)
    sha256, site_limits = hashlib.sha256(content).hexdigest(), equipment.limits if equipment else {}
    results: Report = {
        **acceptance,
        "adaptation": adaptation,
        "equipment": equipment.path.name if equipment else None,
        "site_limits": {
            name: keys.model_dump(mode="json", exclude_none=True) for name, keys in site_limits.items()
        },
        **studies,
        "file": {"name": outputs.controller.name, "sha256": sha256, "page": outputs.page.name},
    }
    report = cast("RunReport", results)
    if rehearse:
        report["rehearsal"] = rehearse(outputs.controller)  # The verdict does not affect the commands.
    page = render_page(scenario, stages[-1], manifest, report, judgement).encode()
    contents = {outputs.controller: content, outputs.report: encode_json(report), outputs.page: page}
    replace_files_atomically(contents, outdated_paths=(outputs.page, outputs.report))
    return report


def _embed_verdict(
    file: PolicyFile,
    judged: Manifest,
    report: AcceptanceReport,
    drill: FaultInjectionReport | None,
    trial: SupervisedTrial,
) -> bytes:
    from ..deploy.policy_file import attach_manifest
    from ..deploy.runtime.engagement import record_site_limits
    from ..deploy.safety.verdict import Verdict

    verdict = Verdict(
        accepted=report["accepted"],
        reasons=report["reasons"],
        cost=report["cost"],
        episodes=report["episodes"],
        digest="",
        extremes=trial.get_extremes(judged.signals),
        contained=drill["held"] if drill else None,
    )
    verdict = record_site_limits(verdict, file.manifest, judged)
    return attach_manifest(file.data, file.manifest.model_copy(update={"verdict": verdict}))


def _rebuild_exported_controller(
    file: PolicyFile, plan: TrainingPlan, actor: Actor
) -> tuple[TrainingPlan, Actor]:
    """Return `plan` and `actor` at the file's authority. Raise if `file` is not an export of them."""
    from ..deploy.control.controller import Controller
    from ..deploy.hot_swap import list_incompatibilities
    from ..policies.export.authority import limit_authority
    from ..policies.training.validation import build_trained_controller

    manifest = file.manifest
    if not list_incompatibilities(manifest, plan.task.interface):
        if manifest.algorithm == "baseline":
            controller = Controller(plan.task.interface, plan.task.baseline)
        else:
            plan, actor = limit_authority(plan, actor, list(manifest.authority.values()))
            controller = build_trained_controller(plan.task, actor)
        if file.is_reproduced_by(controller):
            return plan, actor
    raise InputError(f"{file.origin} is not the controller that this run now holds; export it again")


def _load_exported_policy(path: Path, baseline_only: bool) -> PolicyFile:
    from ..deploy.policy_file import PolicyFile

    command = "`bumpless export --baseline-only`" if baseline_only else "`bumpless export`"
    if not path.exists():
        raise InputError(f"{path.parent} has no {path.name} yet; write it with {command}")
    file = PolicyFile.load(path)
    if errors := file.list_integrity_errors():
        raise InputError(f"{path}: {errors[0]}; export it again")
    if (file.manifest.algorithm == "baseline") != baseline_only:
        expected_kind = "baseline" if baseline_only else "a trained policy"
        raise InputError(
            f"{path}: manifest algorithm is {file.manifest.algorithm}, expected {expected_kind}; "
            f"export it again with {command}"
        )
    return file
