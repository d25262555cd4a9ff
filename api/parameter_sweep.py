"""`sweep`: trains and ranks variants of a scenario."""

from __future__ import annotations

import json
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..plant.atomic_write import lock_directory, write_atomically
from ..plant.code_permission import is_code_allowed
from ..plant.errors import InputError
from .sweep_runs import confirm_winner, score_run, train_and_score

if TYPE_CHECKING:
    from ..plant.scenario.root_model import Scenario
    from ..policies.sweep.reference import ReferenceBaseline
    from ..policies.sweep.search_space import SearchSpace
    from ..policies.sweep.sweep_directory import SweepDirectory, SweepState
    from .result_types import SweepResult

FORMAT = 1
DEFAULT_TRIALS = 20
MAX_COUNTS = {"seeds": 100, "trials": 1000, "workers": 10_000}


def sweep(
    scenario: str | Path | Scenario,
    out: str | Path,
    *,
    algorithms: Sequence[str] = (),
    settings: Mapping[str, list[Any] | tuple[float, float]] | None = None,
    seeds: int = 3,
    trials: int = DEFAULT_TRIALS,
    workers: int | None = None,
    address: str | None = None,
    resume: bool = False,
    changes: Mapping[str, Any] | None = None,
    notify: Callable[[str], None] = lambda _: None,
) -> SweepResult:
    """Train a scenario and variants of it on several seeds, and rank them.

    Args:
        scenario: A scenario file, a run directory, an example's name or a loaded `Scenario`.
        out: The sweep directory. The winner is copied to `out/best` and evaluated on new episodes.
        algorithms: The values of `training.algorithm` to try.
        settings: By `key.path`, a list of values or a (low, high) tuple to sample.
        seeds: The number of runs per candidate.
        trials: The maximum number of variants.
        workers: The number of concurrent runs; by default one per core.
        address: A Ray cluster's address; by default the runs use this machine.
        resume: Continue the sweep in `out`, keeping its finished runs.
        changes: Values that override the scenario's, by `key.path`.
        notify: Called with progress messages.

    Returns:
        The content of results.json.
    """
    from ..plant.scenario.loader import load_scenario

    for name, count in {"seeds": seeds, "trials": trials, "workers": workers}.items():
        if count is not None and not 1 <= count <= MAX_COUNTS[name]:
            raise InputError(f"{name} must be from 1 to {MAX_COUNTS[name]}, not {count}")
    declared = load_scenario(scenario, changes)
    declared.require_goals()
    if not (find_spec("ray") and find_spec("optuna")):
        raise InputError("`sweep` needs Ray and Optuna: in a clone, run pip install '.[sweep]'")
    from ..policies.sweep import cluster
    from ..policies.sweep.comparison import rank_candidates
    from ..policies.sweep.reference import allocate_selection_split
    from ..policies.sweep.scheduling import SweepScheduler
    from ..policies.sweep.search_space import SearchSpace
    from ..policies.sweep.sweep_directory import SweepDirectory

    declared = allocate_selection_split(declared)
    algorithm_choices = {"training.algorithm": list(algorithms)} if algorithms else {}
    space, directory = (
        SearchSpace.parse_settings({**algorithm_choices, **(settings or {})}, declared),
        SweepDirectory(out),
    )
    files, seed_range = (
        _pack_scenario(declared),
        range(declared.training.seed, declared.training.seed + seeds),
    )
    if address:
        cluster.require_reachable_cluster(address)
    with lock_directory(directory.path):
        ledger = _open_ledger(directory, space, files, resume)
        reference = ledger.reference or _store_reference(directory, ledger, declared, notify)
        scheduler = SweepScheduler(directory, ledger, declared, seed_range, trials, notify)
        if scheduler.has_work():
            max_run_count = (min(space.size, trials) + bool(space.keys)) * seeds
            notify(f"up to {math.ceil(max_run_count)} runs, of which {len(scheduler.scores)} are done")
            with cluster.connect_cluster(address, workers):
                scheduler.run_jobs(
                    partial(train_and_score, reference=reference, may_run_code=is_code_allowed()), workers
                )
        ranked = rank_candidates(ledger.candidates, seed_range, scheduler.scores)
        if ranked:
            notify("judging the winner on fresh episodes")
        winner = confirm_winner(directory, ranked, reference) if ranked else None
        result: SweepResult = {
            "format": FORMAT,
            # The winner must be accepted on both the ranking and the confirmation episodes.
            "ok": bool(winner and winner["accepted"] and ranked[0]["accepted"]),
            "seeds": list(seed_range),
            "candidates": ranked,
            "failures": [
                {"candidate": number, "settings": ledger.candidates[number], "seed": seed, "error": error}
                for (number, seed), error in scheduler.failures.items()
            ],
            "winner": winner,
        }
        write_atomically(
            directory.path / "results.json", json.dumps(result, indent=2, allow_nan=False).encode()
        )
    return result


def _store_reference(
    directory: SweepDirectory, ledger: SweepState, scenario: Scenario, notify: Callable[[str], None]
) -> ReferenceBaseline:
    """Tune and store the shared baseline. Format-1 runs, each scored against its own, are rescored."""
    from ..policies.sweep.reference import tune_reference

    notify("preparing the baseline as written, which every run must beat")
    reference = tune_reference(scenario)
    for candidate, seed in directory.list_scored_runs():
        score, stored = (
            score_run(directory.get_run_directory(candidate, seed), reference),
            directory.load_score(candidate, seed),
        )
        origin = stored.model_dump(include={"seconds", "node"}) if stored else {}
        directory.save_run(candidate, seed, {}, score.model_copy(update=origin))
    ledger.format, ledger.reference = 2, reference
    directory.save_state(ledger)
    return reference


def _pack_scenario(scenario: Scenario) -> dict[str, bytes]:
    """Return the scenario and the files that it references. A plant error is raised here, not per run."""
    from ..policies.run_directory import RunDirectory
    from ..policies.sweep.sweep_directory import pack_directory
    from ..sims.stage_resolver import resolve_stages

    resolve_stages(scenario)
    with tempfile.TemporaryDirectory() as scratch:
        RunDirectory(scratch).write_inputs(scenario, {})
        return {
            name: content for name, content in pack_directory(Path(scratch)).items() if name != "run.json"
        }


def _open_ledger(
    directory: SweepDirectory, space: SearchSpace, files: dict[str, bytes], resume: bool
) -> SweepState:
    from ..policies.sweep.sweep_directory import SweepState, pack_directory, unpack_files

    ledger = directory.load_state()
    if ledger is None:
        if existing := [path.name for path in directory.path.iterdir() if path.name != ".lock"]:
            raise InputError(
                f"{directory.path} is not a sweep, but has its own {existing[0]}; choose another directory"
            )
        unpack_files(files, directory.scenario_directory)
        directory.save_state(ledger := SweepState(space=space))
    elif not resume:
        raise InputError(
            f"{directory.path} already holds a sweep; continue it with --resume, or choose another directory"
        )
    elif ledger.format == 1 and "series.csv" in files:
        raise InputError(
            f"cannot resume {directory.path}: its runs were ranked on the held-out part of the series, so "
            "that "
            "cannot confirm a winner; start a new sweep"
        )
    elif ledger.space != space or pack_directory(directory.scenario_directory) != files:
        difference = "another scenario" if ledger.space == space else "other settings to try"
        raise InputError(f"cannot resume {directory.path}: it was started with {difference}")
    return ledger
