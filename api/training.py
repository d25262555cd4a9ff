"""`train` and `export`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..plant.atomic_write import replace_files_atomically
from ..plant.errors import InputError
from ..plant.progress import JobStatus, ProgressCallback, make_progress_estimator

if TYPE_CHECKING:
    from ..plant.scenario.root_model import Scenario
    from ..policies.run_directory import RunDirectory
    from ..sims.stage import SimulationStage
    from .result_types import TrainResult


def train(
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
) -> TrainResult:
    """Tune the baseline and train a policy.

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
    """
    job = TrainingJob(scenario, out, algorithm, seed, device, resume, overwrite, changes)
    with job.run_directory.acquire_lock():
        return job.train(make_progress_estimator(job.expected_seconds, progress), notify)


def export(
    run: str | Path, *, baseline_only: bool = False, notify: Callable[[str], None] | None = None
) -> Path:
    """Export a run's best policy to policy.onnx, and delete the reports on the file that it replaces.

    Args:
        run: The run directory.
        baseline_only: Export the tuned baseline alone, to baseline.onnx.
        notify: Called with a warning if training never finished.

    Returns:
        The exported file's path.
    """
    from ..policies.run_directory import RunDirectory

    run_directory = RunDirectory(run)
    scenario = run_directory.load_scenario()
    with run_directory.acquire_lock():
        if notify and not baseline_only and not run_directory.load_trained_policy()[1].finished:
            notify(f"warning: training never finished; complete it with {run_directory.resume_command}")
        return export_run(run_directory, scenario, baseline_only)


def export_run(run_directory: RunDirectory, scenario: Scenario, baseline_only: bool = False) -> Path:
    from ..policies.device_setup import limit_to_one_thread
    from ..policies.export.onnx_exporter import export_policy
    from ..sims.stage_resolver import build_design_stage, resolve_stages

    plan, _, actor = run_directory.load_trained_policy()
    plan = plan.build_baseline_only_plan(scenario) if baseline_only else plan
    with limit_to_one_thread():
        stage = build_design_stage(scenario, resolve_stages(scenario))
        content = export_policy(scenario, stage, plan, None if baseline_only else actor)
    outputs = run_directory.get_output_paths(baseline_only)
    replace_files_atomically({outputs.controller: content}, outdated_paths=(outputs.page, outputs.report))
    return outputs.controller


class TrainingJob:
    """The constructor validates the request and writes nothing."""

    def __init__(
        self,
        source: str | Path | Scenario,
        out: str | Path,
        algorithm: str | None,
        seed: int | None,
        device: str,
        resume: bool,
        overwrite: bool,
        changes: Mapping[str, Any] | None,
    ) -> None:
        from ..plant.scenario.loader import load_scenario

        options = {"training.algorithm": algorithm, "training.seed": seed}
        self._changes = {
            **(changes or {}),
            **{key: value for key, value in options.items() if value is not None},
        }
        # Validate the scenario before the training stack's slow imports.
        self.scenario = load_scenario(source, self._changes)
        self.scenario.require_goals()
        from ..policies.device_setup import require_device
        from ..policies.run_directory import RunDirectory
        from ..policies.training.budgets import estimate_training_seconds
        from ..sims.closed_loop.plant_batch import PlantBatch
        from ..sims.stage_resolver import resolve_stages

        self.run_directory, self._device = RunDirectory(out), device
        self._is_resuming = (
            resume and (self.run_directory.path / "scenario.yaml").exists() and self.run_directory.exists
        )
        self._inherited_changes: dict[str, Any] = {}
        if resume and self.run_directory.exists:
            self._merge_stored_changes(source)
        if self._is_resuming:
            self._require_same_scenario()
        else:
            self.run_directory.check_overwrite(overwrite or resume)
        require_device(device)
        self.stages: list[SimulationStage] = resolve_stages(self.scenario)
        for stage in self.stages:
            PlantBatch(self.scenario, stage, 1, seed=0)
        self.expected_seconds = estimate_training_seconds(self.scenario, self.stages)

    def train(self, progress: ProgressCallback, notify: Callable[[str], None] | None) -> TrainResult:
        from ..policies.device_setup import limit_to_one_thread
        from ..policies.training.trainer import Trainer
        from ..policies.training.training_plan import build_training_plan
        from ..sims.scenario_diagnostics import diagnose_scenario
        from ..sims.stage_resolver import build_design_stage

        scenario, run_directory = self.scenario, self.run_directory
        if notify and self._inherited_changes:
            settings = ", ".join(f"{key}={value}" for key, value in self._inherited_changes.items())
            notify(f"note: resuming with the settings that the run was started with: {settings}")
        with limit_to_one_thread():
            plan = run_directory.load_plan() if self._is_resuming else None
            if plan is None:
                with run_directory.mark_replacement(self._changes):
                    if notify:
                        for warning in diagnose_scenario(scenario)["warnings"]:
                            notify(f"warning: {warning}")
                    plan = build_training_plan(scenario, build_design_stage(scenario, self.stages), progress)
                    run_directory.write_inputs(scenario, self._changes)
                run_directory.save_plan(plan)
            run_directory.cancel_replacement()
            trainer = Trainer(scenario, self.stages, plan, run_directory, self._device, progress)
            trainer.train()
        history = trainer.history.model_dump(mode="json", include={"stages", "polish"})
        return {"run": str(run_directory.path), "stages": history["stages"], "polish": history["polish"]}

    def _merge_stored_changes(self, source: str | Path | Scenario) -> None:
        """A resume continues the last request: an interrupted `--overwrite`, or else the stored run."""
        from ..plant.scenario.loader import load_scenario

        stored, pending = self.run_directory.changes, self.run_directory.pending_changes
        if pending is not None and not (self._changes and self._changes == stored != pending):
            stored, self._is_resuming = pending, False
        self._inherited_changes = {key: value for key, value in stored.items() if key not in self._changes}
        self._changes = stored | self._changes
        self.scenario = load_scenario(source, self._changes)

    def _require_same_scenario(self) -> None:
        from ..policies.run_directory import read_model_files, read_series_file

        if self.run_directory.previous_policy_path.exists():
            raise InputError(
                f"{self.run_directory.path} was written by `adapt`; use {self.run_directory.resume_command}"
            )

        def extract_settings(scenario: Scenario) -> dict[str, Any]:
            training = scenario.training.model_copy(update={"environments": None})
            without_path = {scenario.plant.file_key or "model": None}
            plant = scenario.plant.model_copy(update=without_path), list(read_model_files(scenario).values())
            series = scenario.series and (
                scenario.series.model_dump(exclude={"file"}),
                read_series_file(scenario),
            )
            return {**dict(scenario), "name": "", "plant": plant, "training": training, "series": series}

        requested, stored = (
            extract_settings(self.scenario),
            extract_settings(self.run_directory.load_scenario()),
        )
        if differing := [key for key in requested if requested[key] != stored[key]]:
            raise InputError(
                f"cannot resume {self.run_directory.path}: it was started with other `{differing[0]}` "
                "settings"
            )
