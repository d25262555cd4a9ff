"""The tasks of a sweep: one run on a worker, and the confirmation of the winner."""

from __future__ import annotations

import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ..plant.code_permission import allow_code
from .evaluation import evaluate
from .training import export, train

if TYPE_CHECKING:
    from ..plant.sweep_types import CandidateSummary, Settings
    from ..policies.sweep.reference import ReferenceBaseline
    from ..policies.sweep.sweep_directory import FileContents, RunScore, SweepDirectory
    from .result_types import SweepWinner, WinnerComparison


def train_and_score(
    scenario: FileContents,
    settings: Settings,
    seed: int,
    reference: ReferenceBaseline,
    may_run_code: bool,
) -> tuple[FileContents, RunScore]:
    """Files travel in the arguments and the result, so workers need no shared file system."""
    import ray

    from ..policies.sweep.sweep_directory import pack_directory, unpack_files

    start_time = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, allow_code(may_run_code):
        source, run_directory = Path(scratch, "scenario"), Path(scratch, "run")
        unpack_files(scenario, source)
        train(source, run_directory, seed=seed, changes=settings)
        export(run_directory)
        score = score_run(run_directory, reference)
        origin = {"seconds": time.monotonic() - start_time, "node": ray.get_runtime_context().get_node_id()}
        return pack_directory(run_directory), score.model_copy(update=origin)


def score_run(run_directory: Path, reference: ReferenceBaseline) -> RunScore:
    from ..deploy.policy_file import PolicyFile
    from ..policies.run_directory import RunDirectory
    from ..policies.sweep.reference import evaluate_against_reference
    from ..policies.sweep.sweep_directory import RunScore

    run = RunDirectory(run_directory)
    judgement = evaluate_against_reference(
        run.load_scenario(), PolicyFile.load(run.policy_path), reference, for_selection=True
    )
    return RunScore(
        cost=judgement.policy.cost,
        baseline_cost=judgement.baseline.cost,
        accepted=judgement.accepted,
        reasons=judgement.reasons,
        seconds=0,
        node="",
    )


def confirm_winner(
    directory: SweepDirectory, ranked: list[CandidateSummary], reference: ReferenceBaseline
) -> SweepWinner:
    """Evaluate the best run on new episodes, because selection biases its ranking score."""
    from ..deploy.policy_file import PolicyFile
    from ..policies.run_directory import RunDirectory
    from ..policies.sweep.reference import evaluate_against_reference
    from ..policies.sweep.sweep_directory import pack_directory, unpack_files

    best = ranked[0]
    source, winner = (
        RunDirectory(directory.get_run_directory(best["candidate"], best["best_seed"])),
        RunDirectory(directory.best_directory),
    )
    scenario, files = source.load_scenario(), pack_directory(source.path)
    winner.write_inputs(scenario, source.changes)  # Removes an earlier winner.
    unpack_files(
        {name: files[name] for name in files.keys() - {"score.json", "run.json", "scenario.yaml"}},
        directory.best_directory,
    )
    winner.save_plan(source.load_trained_policy()[0].model_copy(update={"incumbent": reference.incumbent}))
    report, policy = evaluate(directory.best_directory), PolicyFile.load(directory.best_directory)
    # `evaluate` gives the baseline the winner's fallback, and a weaker one raises the baseline's cost.
    if report["accepted"] and policy.manifest.fallback.model_dump() != reference.fallback.model_dump():
        judgement = evaluate_against_reference(scenario, policy, reference, for_selection=False)
        if not judgement.accepted:
            cost = report["cost"] | {"baseline": judgement.baseline.cost}
            report |= {"accepted": False, "reasons": judgement.reasons, "cost": cost}
    as_written = next((row for row in ranked[1:] if row["candidate"] == 0), None)
    comparison = None
    if as_written:
        comparison = _compare_runs(
            directory.best_directory, directory.get_run_directory(0, as_written["best_seed"])
        )
    return {
        "run": str(directory.best_directory),
        "candidate": best["candidate"],
        "settings": best["settings"],
        "seed": report["seed"],
        "accepted": report["accepted"],
        "reasons": report["reasons"],
        "cost": report["cost"],
        "episodes": report["episodes"],
        "against_as_written": comparison,
    }


def _compare_runs(winner: Path, other: Path) -> WinnerComparison:
    """Compare both policies on the winner's held-out episodes, with the acceptance test's statistics."""
    from ..deploy.policy_file import PolicyFile
    from ..policies.device_setup import limit_to_one_thread
    from ..policies.evaluation.acceptance import build_held_out_batch, decide_acceptance
    from ..policies.evaluation.trials import run_supervised_trial
    from ..policies.run_directory import RunDirectory
    from ..sims.stage_resolver import resolve_stages

    scenario = RunDirectory(winner).load_scenario()
    stage = resolve_stages(scenario)[-1]
    with limit_to_one_thread():
        winner_trial, other_trial = (
            run_supervised_trial(build_held_out_batch(scenario, stage), file.manifest, file)
            for file in map(PolicyFile.load, (winner, other))
        )
    low, high = decide_acceptance(scenario, winner_trial, other_trial).cost_difference_interval
    return {"cost": other_trial.cost, "difference_interval": (low, high), "confirmed": high < 0}
