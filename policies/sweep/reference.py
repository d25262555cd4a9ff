"""The reference baseline and the common episodes on which all runs of a sweep are scored."""

from pydantic import BaseModel

from ...deploy.control.control_laws import LawSpec
from ...deploy.policy_file import PolicyFile
from ...plant.scenario.loader import apply_changes, apply_stage_overrides
from ...plant.scenario.root_model import Scenario
from ...plant.scenario.time_series import MIN_EPISODES_PER_PARTITION, hold_out_selection
from ...sims.stage_resolver import build_design_stage, resolve_stages
from ..baselines.tuning import tune_baselines
from ..device_setup import limit_to_one_thread
from ..evaluation.acceptance import Judgement, build_held_out_batch, decide_acceptance, run_baseline_trial
from ..evaluation.trials import run_supervised_trial
from ..seeds import SeedPurpose, derive_seed

# Runs are ranked on this seed's episodes, so their own held-out episodes remain unused until confirmation.
COMMON_SEED = 2**31 - 1


class ReferenceBaseline(BaseModel):
    """The laws of the unmodified scenario, because a candidate's settings may weaken its own baseline."""

    incumbent: LawSpec
    fallback: LawSpec


def tune_reference(scenario: Scenario) -> ReferenceBaseline:
    if scenario.baseline.has_declared_gains:  # Retuning changes neither law.
        scenario = apply_changes(scenario, {"baseline.retune": False})
    stage, seed = build_design_stage(scenario, resolve_stages(scenario)), scenario.training.seed
    with limit_to_one_thread():
        baselines = tune_baselines(scenario, stage, derive_seed(seed, SeedPurpose.BASELINE))
    return ReferenceBaseline(incumbent=baselines.reference_law, fallback=baselines.fallback_law)


def allocate_selection_split(scenario: Scenario) -> Scenario:
    """Reserve part of the time series for ranking, so that the held-out part can confirm the winner."""
    series, data = scenario.series, scenario.series_data
    if not series or not data or series.selection:
        return scenario
    duration_s = data.held_out.end_s - data.training.start_s
    min_duration_s = (MIN_EPISODES_PER_PARTITION + 1) * scenario.episode_step_count * scenario.period
    fraction = max((1 - series.held_out) / 4, min(min_duration_s / duration_s, series.held_out))
    return apply_changes(scenario, {"series.selection": round(fraction, 6)})


def evaluate_against_reference(
    scenario: Scenario, policy: PolicyFile, reference: ReferenceBaseline, *, for_selection: bool
) -> Judgement:
    """Evaluate on the common episodes if `for_selection`, and otherwise on the held-out episodes."""
    stage = resolve_stages(scenario)[-1]
    if for_selection:
        # The stage's overrides are applied here, because applying them later would read the series again.
        reseeded = apply_changes(scenario, {"training.seed": COMMON_SEED})
        scenario = hold_out_selection(apply_stage_overrides(reseeded, stage.declared))
        stage = stage.remove_overrides()
    manifest = policy.manifest.model_copy(update={"fallback": reference.fallback})
    with limit_to_one_thread():
        policy_trial = run_supervised_trial(build_held_out_batch(scenario, stage), policy.manifest, policy)
        plant_batch = build_held_out_batch(scenario, stage)
        reference_trial = run_baseline_trial(plant_batch, manifest, reference.incumbent)
    return decide_acceptance(scenario, policy_trial, reference_trial)
