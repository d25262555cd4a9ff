"""A sweep's reference baseline and episode sets. No test here starts Ray."""

import json

import pytest

from bumpless import api
from bumpless.api.sweep_runs import score_run
from bumpless.deploy.policy_file import PolicyFile
from bumpless.plant.errors import InputError
from bumpless.plant.scenario.loader import apply_changes
from bumpless.policies.evaluation.acceptance import build_held_out_batch
from bumpless.policies.run_directory import RunDirectory
from bumpless.policies.sweep.reference import (
    allocate_selection_split,
    evaluate_against_reference,
    tune_reference,
)
from bumpless.policies.sweep.search_space import SearchSpace
from bumpless.policies.sweep.sweep_directory import RunScore, SweepDirectory, pack_directory, unpack_files
from bumpless.sims.stage_resolver import resolve_stages
from support.plant_fixtures import LAG, load_scenario_text

SCENARIO = (
    LAG
    + "baseline: {type: pid, retune: false, loops: {u: {gain: 0.8, integral_time: 5}}}\n"
    + "training: {effort: 0.1, polish: false}\n"
)
WEAK_SETTINGS = {"baseline.loops.u.gain": 0.01}


def save_format_1_sweep(directory, scenario, settings):
    sweep = SweepDirectory(directory / "sweep")
    RunDirectory(directory / "packed").write_inputs(scenario, {})
    unpack_files(
        {name: data for name, data in pack_directory(directory / "packed").items() if name != "run.json"},
        sweep.scenario_directory,
    )
    space = SearchSpace.parse_settings(
        {key: [value] for key, value in settings.items()}, scenario
    ).model_dump()
    state = {"format": 1, "space": space, "candidates": [{}, settings]}
    (sweep.path / "sweep.json").write_text(json.dumps(state))
    return sweep


def test_a_candidate_that_weakens_the_baseline_is_judged_against_the_baseline_as_written(
    tmp_path, monkeypatch
):
    # Enough training for the weakened candidate to be accepted against its own baseline.
    scenario = load_scenario_text(tmp_path, SCENARIO, {"stages": [{"name": "only", "budget": 160_000}]})
    sweep = save_format_1_sweep(tmp_path, scenario, WEAK_SETTINGS)
    for candidate, settings in enumerate([{}, WEAK_SETTINGS]):
        api.train(scenario, sweep.get_run_directory(candidate, 0), changes=settings)
        api.export(sweep.get_run_directory(candidate, 0))
        # As format 1 scored them, each against its own baseline.
        score = RunScore(cost=1, baseline_cost=2, accepted=bool(candidate), reasons=[], seconds=7, node="")
        sweep.save_run(candidate, 0, {}, score)
    own_score = score_run(
        sweep.get_run_directory(1, 0), tune_reference(apply_changes(scenario, WEAK_SETTINGS))
    )
    assert own_score.accepted

    settings = {key: [value] for key, value in WEAK_SETTINGS.items()}
    result = api.sweep(scenario, sweep.path, settings=settings, seeds=1, resume=True)
    written_score, weak_score = sweep.load_score(0, 0), sweep.load_score(1, 0)
    assert written_score.baseline_cost == weak_score.baseline_cost < weak_score.cost < own_score.baseline_cost
    assert (weak_score.accepted, weak_score.seconds, result["winner"]["candidate"]) == (False, 7, 0)

    # Even if it is ranked first, the verdict in its policy file is against the baseline as written.
    sweep.save_run(1, 0, {}, weak_score.model_copy(update={"accepted": True, "cost": 0.0}))
    forced_result = api.sweep(scenario, sweep.path, settings=settings, seeds=1, resume=True)
    assert (forced_result["winner"]["candidate"], forced_result["ok"]) == (1, False)
    assert forced_result["winner"]["cost"]["baseline"] == pytest.approx(result["winner"]["cost"]["baseline"])
    assert not PolicyFile.load(sweep.best_directory).manifest.verdict.accepted

    # Acceptance on the confirmation episodes does not override rejection on the common ones.
    for candidate in (0, 1):
        sweep.save_run(candidate, 0, {}, weak_score)
    monkeypatch.setattr("bumpless.api.parameter_sweep.confirm_winner", lambda *_: {"accepted": True})
    assert not api.sweep(scenario, sweep.path, settings=settings, seeds=1, resume=True)["ok"]


def test_training_selection_and_confirmation_use_separate_parts_of_a_series(tmp_path):
    (tmp_path / "record.csv").write_text("\n".join(["time,Load", *(f"{t},{t / 2000}" for t in range(2001))]))
    changes = {"series": "record.csv", "disturbances.load.column": "Load"}
    changes |= {"plant.rates.x": "(gain * u + load - x) / tau"}
    changes |= {"stages": [{"name": "only", "overrides": {"parameters.tau": 6}}]}
    declared = load_scenario_text(tmp_path, SCENARIO, changes)
    scenario = allocate_selection_split(declared)
    api.train(scenario, tmp_path / "run")
    policy, stored = (
        PolicyFile.load(api.export(tmp_path / "run")),
        RunDirectory(tmp_path / "run").load_scenario(),
    )
    selection = evaluate_against_reference(stored, policy, tune_reference(scenario), for_selection=True)
    confirmation_starts = build_held_out_batch(stored, resolve_stages(stored)[-1]).schedules.series_times_s
    episode_s = scenario.episode
    assert stored.series_data.training.episode_starts_s.max() + episode_s == 1125
    for trial in (selection.policy, selection.baseline):
        assert 1125 <= trial.start_seconds.min() < trial.start_seconds.max() + episode_s <= 1500
    assert confirmation_starts.min() >= 1500

    sweep = save_format_1_sweep(tmp_path, declared, WEAK_SETTINGS)
    with pytest.raises(InputError, match="ranked on the held-out part"):
        api.sweep(declared, sweep.path, resume=True)
