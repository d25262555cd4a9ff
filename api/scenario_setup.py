"""`new`, `schema` and `check`: create and validate a scenario."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..plant.errors import InputError, format_unknown_name

if TYPE_CHECKING:
    from ..plant.scenario.root_model import Scenario
    from .result_types import CheckResult


class NewProject(NamedTuple):
    paths: list[Path]  # The scenario's is first.
    warnings: list[str]  # The values that a draft had to assume.


def list_examples() -> dict[str, str]:
    """Return each shipped example's one-line description, by name."""
    from ..plant.scenario.loader import list_example_paths

    return {
        name: path.read_text("utf-8").splitlines()[0].lstrip("# ")
        for name, path in list_example_paths().items()
    }


def new(folder: str | Path, example: str | None = None, *, model: str | Path | None = None) -> list[Path]:
    """Write a scenario, equipment files and their schemas. Existing files are never overwritten.

    Args:
        folder: The output directory.
        example: The name of an example to copy. Give either this or `model`.
        model: A URDF, MJCF or FMU file to draft a scenario for. It is referenced, not copied.

    Returns:
        The written paths, the scenario's first.
    """
    return write_project(Path(folder), example, model).paths


def write_project(output_directory: Path, example: str | None, model: str | Path | None) -> NewProject:
    from ..plant.atomic_write import write_atomically

    if bool(example) == bool(model):
        raise InputError(
            f"start from either an example or a model; the examples are {', '.join(list_examples())}"
        )
    warnings: list[str] = []
    if model:
        from ..sims.scenario_template import draft_scenario

        relative_path = Path(os.path.relpath(Path(model).resolve(), output_directory.resolve()))
        scenario, equipment, warnings = draft_scenario(Path(model), relative_path.as_posix())
        contents = {"scenario.yaml": scenario.encode(), "equipment.yaml": equipment.encode()}
    else:
        contents = _read_example_files(str(example))
    contents["simulated.yaml"] = (
        b"# Runs a policy against its own fine simulator, on a virtual clock.\ndriver: simulated\n"
    )
    for file in ("scenario", "equipment"):
        hint = f"# yaml-language-server: $schema={file}.schema.json\n"
        contents[f"{file}.yaml"] = hint.encode() + contents[f"{file}.yaml"]
        contents[f"{file}.schema.json"] = json.dumps(schema(file), indent=1).encode()
    paths = {output_directory / name: content for name, content in contents.items()}
    if existing := [path for path in paths if path.exists()]:
        raise InputError(f"{existing[0]} already exists; choose another directory")
    for path, content in paths.items():
        write_atomically(path, content)
    return NewProject(list(paths), warnings)


def schema(file: str) -> dict[str, Any]:
    """Return a file format's JSON Schema, which editors use for completion.

    Args:
        file: `scenario` or `equipment`.
    """
    from ..plant.json_schema import build_json_schema

    return build_json_schema(file)


def _read_example_files(example: str) -> dict[str, bytes]:
    from ..plant.scenario.loader import list_example_paths, load_scenario

    if example not in list_example_paths():
        raise InputError(format_unknown_name("example", example, list_example_paths()))
    source = list_example_paths()[example]
    contents = {
        "scenario.yaml": source.read_bytes(),
        "equipment.yaml": source.with_suffix(".modbus.yaml").read_bytes(),
    }
    scenario = load_scenario(source)
    return contents | {
        path.name: path.read_bytes() for path in (scenario.model_path, scenario.series_path) if path
    }


def check(scenario: str | Path | Scenario, *, changes: Mapping[str, Any] | None = None) -> CheckResult:
    """Validate a scenario, simulate it briefly, and return its stages, step responses and warnings.

    Args:
        scenario: A scenario file, a run directory, an example's name or a loaded `Scenario`.
        changes: Values that override the scenario's, by `key.path`.
    """
    from ..plant.scenario.loader import load_scenario

    loaded = load_scenario(scenario, changes)
    from ..sims.scenario_diagnostics import diagnose_scenario

    return diagnose_scenario(loaded)
