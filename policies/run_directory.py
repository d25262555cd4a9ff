"""A training run on disk. It is self-contained and has no executable format, such as pickle."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import mujoco
import safetensors
import safetensors.torch
import yaml
from pydantic import BaseModel, TypeAdapter, ValidationError
from torch import Tensor

from ..plant.atomic_write import LOCK_FILE_NAME, lock_directory, write_atomically
from ..plant.errors import InputError
from ..plant.parsing.yaml_reader import read_yaml
from ..plant.scenario.loader import load_scenario
from ..plant.scenario.root_model import Scenario
from ..sims.multibody.model_file import is_urdf
from .provenance import EDITABLE_KEYS, compute_digests, list_format_1_edits
from .rl.torch_actors import Actor
from .training.history import TrainingHistory
from .training.training_plan import TrainingPlan

# `run.json` is last: it marks the directory as a run, so it is replaced and never deleted.
_RUN_ENTRIES = (
    *("plan.json", "checkpoint.safetensors", "tensorboard"),  # Training.
    *("policy.onnx", "report.json", "report.html"),  # Export.
    *("baseline.onnx", "baseline-report.json", "baseline-report.html"),  # Export of the baseline.
    *("previous.onnx", "adaptation.json", "adaptation.png"),  # Adaptation.
    *("model", "series.csv", "scenario.yaml"),  # Inputs.
    "run.json",
)


class _RunMetadata(BaseModel):
    format: Literal[1, 2] = 1
    changes: dict[str, Any] = {}  # The command line's overrides of scenario keys.
    digests: dict[str, str] = {}  # Since format 2: see `compute_digests`.


class OutputPaths(NamedTuple):
    """A controller's ONNX file and its JSON and HTML reports."""

    controller: Path
    report: Path
    page: Path


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.policy_path = self.path / "policy.onnx"
        self.previous_policy_path = self.path / "previous.onnx"  # The policy that was adapted.
        self._checkpoint_path = self.path / "checkpoint.safetensors"
        self._pending_path = self.path / "pending-run.json"

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").exists()

    @property
    def changes(self) -> dict[str, Any]:
        if not self.exists:
            raise InputError(f"{self.path} is not a run: it has no run.json")
        return self._read_metadata("run.json").changes

    @property
    def pending_changes(self) -> dict[str, Any] | None:
        """The changes of an `--overwrite` that was interrupted before it replaced this run, or None."""
        return self._read_metadata(self._pending_path.name).changes if self._pending_path.exists() else None

    @property
    def resume_command(self) -> str:
        return f"`bumpless {'adapt' if self.previous_policy_path.exists() else 'run'} ... --resume`"

    def get_output_paths(self, baseline_only: bool) -> OutputPaths:
        controller = self.path / "baseline.onnx" if baseline_only else self.policy_path
        stem = "baseline-report" if baseline_only else "report"
        return OutputPaths(controller, self.path / f"{stem}.json", self.path / f"{stem}.html")

    @contextmanager
    def mark_replacement(self, changes: Mapping[str, Any]) -> Iterator[None]:
        """Store `changes` as `pending_changes` until the work that precedes `write_inputs` completes."""
        if self.exists:
            metadata = _RunMetadata(changes=dict(changes))
            write_atomically(self._pending_path, metadata.model_dump_json().encode())
        try:
            yield
        except InputError:
            self.cancel_replacement()
            raise
        self.cancel_replacement()

    def cancel_replacement(self) -> None:
        self._pending_path.unlink(missing_ok=True)

    def check_overwrite(self, overwrite: bool) -> None:
        if self.exists and not overwrite:
            advice = "continue it with --resume, or replace it with --overwrite"
            raise InputError(f"{self.path} already holds a run; {advice}")
        if not self.exists and (conflicts := [name for name in _RUN_ENTRIES if (self.path / name).exists()]):
            advice = "choose another directory"
            raise InputError(f"{self.path} is not a run, but has its own {conflicts[0]}; {advice}")

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        existed = self.path.exists()
        try:
            with lock_directory(self.path):
                yield
        finally:
            # Remove the directory if the lock created it and no run was written.
            if not existed and not self.exists:
                with suppress(OSError):
                    (self.path / LOCK_FILE_NAME).unlink(missing_ok=True)
                    self.path.rmdir()

    def write_inputs(self, scenario: Scenario, changes: Mapping[str, Any]) -> None:
        """Store the scenario, model and series. Deletes an earlier run's files and no others."""
        model_files, input_files = read_model_files(scenario), _read_input_files(scenario)
        overrides: dict[str, Any] = {"name": scenario.name, "format": 1}
        if model_files:
            overrides[f"plant.{scenario.plant.file_key}"] = f"model/{next(iter(model_files))}"
        if scenario.series:
            overrides["series"] = scenario.series.model_dump(exclude_defaults=True) | {"file": "series.csv"}
        data = scenario.document.apply_changes(overrides).data
        for name in _RUN_ENTRIES[:-1]:
            if (self.path / name).is_dir():
                shutil.rmtree(self.path / name)
            (self.path / name).unlink(missing_ok=True)
        scenario_yaml = yaml.safe_dump(data, sort_keys=False, allow_unicode=True, default_flow_style=None)
        digests = compute_digests(read_yaml(scenario_yaml, "scenario.yaml")[0], input_files)
        metadata = _RunMetadata(format=2, changes=dict(changes), digests=digests)
        write_atomically(self.path / "run.json", metadata.model_dump_json().encode())
        for name, content in (input_files | {"scenario.yaml": scenario_yaml.encode()}).items():
            write_atomically(self.path / name, content)

    def load_scenario(self) -> Scenario:
        """Raises `InputError` if the scenario, model or series was edited after training began."""
        _ = self.changes  # Raises if this is not a run.
        scenario, metadata = load_scenario(self.path / "scenario.yaml"), self._read_metadata("run.json")
        if metadata.format > 1:
            input_files = _read_input_files(scenario)
            current_digests = compute_digests(scenario.document.data, input_files)
            for name in current_digests | metadata.digests:
                if current_digests.get(name) != metadata.digests.get(name):
                    if name in input_files:
                        raise InputError(f"{self.path / name} {self._describe_edit()}")
                    raise scenario.make_error((name,), self._describe_edit())
        elif self.load_plan():
            plan_json = (self.path / "plan.json").read_bytes()
            for key_path in list_format_1_edits(scenario, plan_json, self.load_checkpoint()[0]):
                raise scenario.make_error(key_path, self._describe_edit())
        return scenario

    def load_plan(self) -> TrainingPlan | None:
        with self._convert_read_errors("plan.json") as path:
            return TrainingPlan.model_validate_json(path.read_bytes()) if path.exists() else None

    def save_plan(self, plan: TrainingPlan) -> None:
        write_atomically(self.path / "plan.json", plan.model_dump_json().encode())

    def load_checkpoint(self) -> tuple[TrainingHistory, dict[str, Tensor]]:
        if not self._checkpoint_path.exists():
            return TrainingHistory(), {}
        with (
            self._convert_read_errors(self._checkpoint_path.name) as path,
            safetensors.safe_open(path, "pt") as file,
        ):
            history = TrainingHistory.model_validate_json(file.metadata()["record"])
            return history, safetensors.torch.load(path.read_bytes())

    def save_checkpoint(self, history: TrainingHistory, tensors: dict[str, Tensor]) -> None:
        tensors = {name: value.detach().cpu().clone().contiguous() for name, value in tensors.items()}
        content = safetensors.torch.save(tensors, {"record": history.model_dump_json()})
        write_atomically(self._checkpoint_path, content)

    def load_trained_policy(self) -> tuple[TrainingPlan, TrainingHistory, Actor]:
        """The actor has the weights of the best checkpoint so far."""
        plan, (history, tensors) = self.load_plan(), self.load_checkpoint()
        if not plan or not tensors:
            raise InputError(f"{self.path} has no trained policy yet; continue with {self.resume_command}")
        actor = plan.create_actor()
        with self._convert_read_errors(self._checkpoint_path.name):
            actor.load_state_dict(select_prefixed_tensors(tensors, "best."))
        return plan, history, actor

    def load_adaptation(self) -> dict[str, Any]:
        with self._convert_read_errors("adaptation.json") as path:
            return TypeAdapter(dict[str, Any]).validate_json(path.read_bytes())

    def write_json(self, name: str, data: Any) -> None:
        write_atomically(self.path / name, encode_json(data))

    def _read_metadata(self, name: str) -> _RunMetadata:
        with self._convert_read_errors(name) as path:
            return _RunMetadata.model_validate_json(path.read_bytes())

    def _describe_edit(self) -> str:
        return (
            "differs from what this run was trained on. Undo the edit, or train on it with "
            f"`bumpless run {self.path / 'scenario.yaml'} --out NEW_RUN`. "
            f"Only these keys may be edited in a run: {', '.join(EDITABLE_KEYS)}"
        )

    @contextmanager
    def _convert_read_errors(self, name: str) -> Iterator[Path]:
        try:
            yield self.path / name
        except (ValidationError, safetensors.SafetensorError, KeyError, TypeError, RuntimeError) as error:
            cause = " ".join(str(error).split()[:30])
            raise InputError(f"{self.path / name} is damaged or from a later version: {cause}") from None


def encode_json(data: Any) -> bytes:
    return json.dumps(data, indent=2, allow_nan=False).encode()


def _read_input_files(scenario: Scenario) -> dict[str, bytes]:
    """The model's files and the series, by their paths in a run."""
    files = {f"model/{name}": content for name, content in read_model_files(scenario).items()}
    return files | {"series.csv": read_series_file(scenario)} if scenario.series else files


def select_prefixed_tensors(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def read_series_file(scenario: Scenario) -> bytes:
    return scenario.series_path.read_bytes() if scenario.series_path else b""


def read_model_files(scenario: Scenario) -> dict[str, bytes]:
    """The model file, then its dependencies, by their paths relative to their common directory."""
    if not scenario.model_path:
        return {}
    model_path = os.path.abspath(scenario.model_path)
    is_single_file = is_urdf(scenario) or scenario.plant.code
    included = [] if is_single_file else map(os.path.abspath, mujoco.mju_getXMLDependencies(model_path))
    paths = [Path(path) for path in dict.fromkeys([model_path, *sorted(included)]) if os.path.isfile(path)]
    root = os.path.commonpath([path.parent for path in paths])
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
