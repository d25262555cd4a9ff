"""A sweep's files: its state in sweep.json, and one run directory per candidate and seed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, FiniteFloat, ValidationError

from ...plant.atomic_write import LOCK_FILE_NAME, write_atomically
from ...plant.errors import InputError
from ...plant.sweep_types import Settings
from .reference import ReferenceBaseline
from .search_space import SearchSpace

FileContents = Mapping[str, bytes]  # By relative path, for transfer to nodes without a shared file system.
_Model = TypeVar("_Model", bound=BaseModel)


class SweepState(BaseModel):
    format: Literal[1, 2] = 2
    space: SearchSpace
    reference: ReferenceBaseline | None = None  # None in format 1, where each run used its own baseline.
    candidates: list[Settings] = [{}]  # Candidate 0 is the unmodified scenario.


class RunScore(BaseModel):
    """One run's result on the common episodes."""

    format: Literal[1] = 1
    cost: FiniteFloat
    baseline_cost: FiniteFloat
    accepted: bool
    reasons: list[str]
    seconds: float
    node: str


class SweepDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.scenario_directory, self.best_directory = self.path / "scenario", self.path / "best"

    def load_state(self) -> SweepState | None:
        return _load_model(self.path / "sweep.json", SweepState)

    def save_state(self, state: SweepState) -> None:
        write_atomically(self.path / "sweep.json", state.model_dump_json(indent=1).encode())

    def get_run_directory(self, candidate: int, seed: int) -> Path:
        return self.path / "runs" / f"{candidate}-seed{seed}"

    def load_score(self, candidate: int, seed: int) -> RunScore | None:
        return _load_model(self.get_run_directory(candidate, seed) / "score.json", RunScore)

    def list_scored_runs(self) -> list[tuple[int, int]]:
        """Return (candidate, seed) pairs."""
        paths = sorted(self.path.glob("runs/*-seed*/score.json"))
        names = (path.parent.name.split("-seed") for path in paths)
        return [(int(candidate), int(seed)) for candidate, seed in names]

    def save_run(self, candidate: int, seed: int, files: FileContents, score: RunScore) -> None:
        """score.json is written last, and marks the run as complete."""
        files = {**files, "score.json": score.model_dump_json(indent=1).encode()}
        unpack_files(files, self.get_run_directory(candidate, seed))


def pack_directory(directory: Path) -> dict[str, bytes]:
    paths = (path for path in sorted(directory.rglob("*")) if path.is_file() and path.name != LOCK_FILE_NAME)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def unpack_files(files: FileContents, directory: Path) -> None:
    for name, content in files.items():
        write_atomically(directory / name, content)


def _load_model(path: Path, model: type[_Model]) -> _Model | None:
    try:
        return model.model_validate_json(path.read_bytes()) if path.exists() else None
    except ValidationError as error:
        raise InputError(f"{path} is damaged or from a later version: {error.errors()[0]['msg']}") from None
