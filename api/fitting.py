"""`fit`: estimates a scenario's parameters from logged data."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..plant.atomic_write import write_atomically
from ..plant.errors import InputError

if TYPE_CHECKING:
    from ..plant.log_loader import Log
    from ..plant.scenario.root_model import Scenario
    from ..sims.fitting.fit_pipeline import FitOutcome
    from .result_types import FitResult

Paths = str | Path | Sequence[str | Path]


def fit(
    scenario: str | Path | Scenario,
    logs: Paths,
    out: str | Path | None = None,
    *,
    validate: Paths = (),
    validation_columns: Mapping[str, str] | None = None,
    horizon: float | None = None,
    overwrite: bool = False,
    changes: Mapping[str, Any] | None = None,
) -> FitResult:
    """Fit the values that a scenario marks `fit`, or a low-order model if it has no `plant`.

    Args:
        scenario: A scenario file, a run directory, an example's name or a loaded `Scenario`.
        logs: One or more CSV files or recordings to fit to.
        out: The YAML file for the fitted scenario. A PNG plot is written beside it.
        validate: Logs that are scored but not fitted to.
        validation_columns: Column names by signal, which override the `log` section for `validate`.
        horizon: The longest open-loop simulation, in seconds; by default chosen from the data.
        overwrite: Replace `out` and its plot.
        changes: Values that override the scenario's, by `key.path`.
    """
    from ..plant.log_loader import read_logs
    from ..plant.scenario.placeholder import has_no_plant, load_signals

    loaded = load_signals(scenario, changes)
    paths, validation_paths = list_paths(logs), list_paths(validate)
    if not paths:
        raise InputError("a fit needs at least one log")
    if out:
        _check_output_path(Path(out), overwrite)
    from ..sims.fitting import low_order
    from ..sims.fitting.fit_pipeline import fit_logs

    is_black_box = has_no_plant(loaded)
    fitted_logs, validation_logs = (
        read_logs(loaded, paths),
        read_logs(loaded, validation_paths, validation_columns or {}),
    )
    reject_duplicate_logs(fitted_logs, [] if validation_columns else validation_logs)
    notes: list[str] = []
    if is_black_box:
        loaded, notes = low_order.identify_model(loaded, fitted_logs)
    result = fit_logs(loaded, fitted_logs, validation_logs, horizon, search=not is_black_box)
    result = replace(result, notes=[*notes, *result.notes])
    if not out:
        return {**result.build_summary(), "scenario": None, "plot": None}
    _write_fit(result, path := Path(out))
    return {**result.build_summary(), "scenario": str(path), "plot": str(path.with_suffix(".png"))}


def list_paths(paths: Paths) -> list[str | Path]:
    return [paths] if isinstance(paths, str | Path) else list(paths)


def _check_output_path(out: Path, overwrite: bool) -> None:
    if out.suffix.lower() not in (".yaml", ".yml") or out.is_dir():
        raise InputError(f"{out}: the fitted scenario needs a file name that ends in .yaml")
    for path in (out, out.with_suffix(".png")):
        if path.exists() and not overwrite:
            raise InputError(f"{path} already exists; choose another name, or replace it with --overwrite")


def reject_duplicate_logs(fitted_logs: list[Log], validation_logs: list[Log]) -> None:
    """A duplicate would overstate the agreement between logs, or validate on fitted data."""
    paths = [Path(log.name).resolve() for log in (*fitted_logs, *validation_logs)]
    if duplicates := [path for path in paths if paths.count(path) + paths.count(path.parent) > 1]:
        raise InputError(f"{duplicates[0]} is given twice; a log is either fitted to or validated on, once")


def _write_fit(result: FitOutcome, out: Path) -> None:
    from ..plant.parsing.yaml_editor import dump_yaml, edit_yaml
    from ..sims.fitting.plot import plot_comparisons

    scenario, document = result.scenario, result.scenario.document
    referenced_paths = {
        f"plant.{scenario.plant.file_key}": scenario.model_path,
        "series.file": scenario.series_path,
    }
    is_moved = document.path.resolve().parent != out.resolve().parent
    for key, path in referenced_paths.items():
        if path and is_moved:
            relative = Path(os.path.relpath(path.resolve(), out.resolve().parent)).as_posix()
            is_shorthand = key == "series.file" and isinstance(document.data["series"], str)
            document = document.apply_changes({"series" if is_shorthand else key: relative})
    original = document.path.read_text("utf-8-sig", errors="replace") if document.path.is_file() else "{}"
    text = edit_yaml(original, document.data)
    if text is None:
        result.notes.append(
            f"{out} lacks the comments of {document.path}, which could not be edited in place"
        )
    png = plot_comparisons(scenario, result.fitted, result.validated)
    write_atomically(out, (text or dump_yaml(document.data)).encode())
    write_atomically(out.with_suffix(".png"), png)
