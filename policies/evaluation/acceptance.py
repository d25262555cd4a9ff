"""The acceptance rule: a policy file against the baseline, both supervised, on held-out episodes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from ...deploy.control.control_laws import LawSpec
from ...deploy.control.controller import Controller
from ...deploy.policy_file import PolicyFile
from ...deploy.safety.manifest import Manifest
from ...plant.parsing.field_types import Span
from ...plant.progress import ProgressCallback, ignore_progress
from ...plant.report_types import RunningPolicySummary
from ...plant.scenario.root_model import Scenario
from ...sims.closed_loop.plant_batch import PlantBatch
from ...sims.simulator import Doubles
from ...sims.stage import SimulationStage
from ..confidence import CONFIDENCE, SIGNIFICANCE, compute_mean_bound, compute_quantile_bound
from ..requirements import Requirement, evaluate_requirements
from ..seeds import SeedPurpose, derive_seed
from ..step_metrics import LARGE_STEP_TOLERANCES
from .trials import SupervisedTrial, run_supervised_trial

# The policy's rate of steady offsets may exceed the baseline's by this much.
OFFSET_ALLOWANCE = 0.01
# Relative cost margin of an exported baseline, whose ONNX graph rounds differently from its NumPy law.
BASELINE_ALLOWANCE = 0.01
# At least one goal must end this fraction of its long holds with no steady offset.
MIN_HELD_FRACTION = 0.05
_WITH_CONFIDENCE = f"with {CONFIDENCE:.0%} confidence"

CheckResult = tuple[bool, str]  # Whether the check passed, and the reason to report.


@dataclass(frozen=True)
class Judgement:
    accepted: bool
    reasons: list[str]  # Of every check if accepted, otherwise of the failed checks only.
    policy: SupervisedTrial
    baseline: SupervisedTrial
    cost_difference_interval: Span  # Policy minus baseline.
    requirements: list[Requirement]
    retuned: SupervisedTrial | None = None  # The retuned law alone, if the scenario's gains were retuned.

    @property
    def trials(self) -> dict[str, SupervisedTrial]:
        trials = {"policy": self.policy, "baseline": self.baseline}
        return trials | {"retuned": self.retuned} if self.retuned else trials


def run_baseline_trial(plant_batch: PlantBatch, manifest: Manifest, law: LawSpec) -> SupervisedTrial:
    """Run `law` without the guard thresholds that were calibrated on the policy and do not apply to it."""
    overrides = {
        "envelope": {},
        "chatter": {},
        "stopping_time": {},
        "following_error": {},
        "fallback_recovers": True,
        "guard": manifest.guard_settings.model_copy(update={"response_model": None}),
    }
    return run_supervised_trial(plant_batch, manifest.model_copy(update=overrides), Controller(manifest, law))


def build_held_out_batch(scenario: Scenario, stage: SimulationStage) -> PlantBatch:
    seed = derive_seed(scenario.training.seed, SeedPurpose.ACCEPTANCE)
    return PlantBatch(scenario, replace(stage, held_out=True), scenario.accept.episodes, seed)


def compute_mean_interval(samples: Doubles) -> Span:
    """Student's t interval of the mean of `samples`, at `CONFIDENCE`."""
    standard_error = samples.std(ddof=1) / np.sqrt(len(samples))
    half_width = special.stdtrit(len(samples) - 1, 1 - SIGNIFICANCE) * standard_error
    return float(samples.mean() - half_width), float(samples.mean() + half_width)


def compute_cost_interval(policy: SupervisedTrial, baseline: SupervisedTrial) -> Span:
    """The confidence interval of the policy's mean cost minus the baseline's."""
    differences, segments = policy.rollout.cost - baseline.rollout.cost, policy.segments
    # A few very costly baseline trips widen the interval past zero. Counting no saving in those
    # episodes gives a second valid upper bound, with a lower variance.
    clipped = np.where(baseline.rollout.failed, np.maximum(differences, 0), differences)
    samples = [differences] if np.array_equal(differences, clipped) else [differences, clipped]
    # Taking the lower of two bounds needs each at half the significance (Bonferroni).
    high = min(compute_mean_bound(sample, segments, SIGNIFICANCE / len(samples)) for sample in samples)
    return -compute_mean_bound(-differences, segments), high


def evaluate_policy(
    scenario: Scenario,
    stage: SimulationStage,
    file: PolicyFile,
    reference_law: LawSpec,
    progress: ProgressCallback = ignore_progress,
    manifest: Manifest | None = None,
) -> Judgement:
    """`manifest` replaces `file.manifest`, to judge the file under an installation's limits."""
    manifest = manifest or file.manifest
    progress("evaluate", 0, "the policy")
    policy = run_supervised_trial(build_held_out_batch(scenario, stage), manifest, file)
    progress("evaluate", 0.35, "the baseline")
    baseline = run_baseline_trial(build_held_out_batch(scenario, stage), manifest, reference_law)
    is_learned = manifest.algorithm != "baseline"
    judgement = decide_acceptance(scenario, policy, baseline, must_win=is_learned)
    if not is_learned or manifest.baseline.model_dump() == reference_law.model_dump():
        return judgement
    progress("evaluate", 0.6, "the retuned baseline")
    retuned = run_baseline_trial(build_held_out_batch(scenario, stage), manifest, manifest.baseline)
    return replace(judgement, retuned=retuned)


def compare_with_running_policy(
    scenario: Scenario, stage: SimulationStage, judgement: Judgement, running: PolicyFile, manifest: Manifest
) -> tuple[Judgement, RunningPolicySummary]:
    """Add the check that an adapted policy costs less than `running`, which runs under `manifest`."""
    trial = run_supervised_trial(build_held_out_batch(scenario, stage), manifest, running)
    interval = compute_cost_interval(judgement.policy, trial)
    cost_check = _check_cost(judgement.policy, trial, "running policy", interval, must_win=True)
    checks = [cost_check, *((judgement.accepted, reason) for reason in judgement.reasons)]
    accepted, reasons = _combine_checks(checks)
    return replace(judgement, accepted=accepted, reasons=reasons), {
        "sha256": running.sha256,
        "cost": trial.cost,
        "cost_difference_interval": interval,
        "trips": trial.trip_count,
        "holds_goals": not any(list_goal_failures(scenario, trial)),
        "time_in_fallback": trial.fallback_fraction,
    }


def decide_acceptance(
    scenario: Scenario, policy: SupervisedTrial, baseline: SupervisedTrial, must_win: bool = True
) -> Judgement:
    """If `must_win` is false, a cost within `BASELINE_ALLOWANCE` of the baseline's is sufficient."""
    interval = compute_cost_interval(policy, baseline)
    requirements = list(evaluate_requirements(scenario, policy.responses, policy.segments))
    checks = [
        _check_cost(policy, baseline, "baseline", interval, must_win),
        _check_trips(policy),
        _check_offsets(policy, baseline),
        *((False, reason) for reason in list_goal_failures(scenario, policy)),
        *((requirement.is_met, str(requirement)) for requirement in requirements if requirement.is_measured),
    ]
    return Judgement(*_combine_checks(checks), policy, baseline, interval, requirements)


def list_goal_failures(scenario: Scenario, trial: SupervisedTrial) -> Iterator[str]:
    """Absolute checks: a lower cost than that of a baseline far from its setpoints is not sufficient."""
    has_offsets = []
    for name, goal in scenario.goals.items():
        if not goal.weight:
            continue
        response = trial.responses.goals[name]
        errors, episodes = response.final_error, response.get_episodes("final_error")
        offsets = np.abs(response.offset)
        if not np.isfinite(compute_quantile_bound(errors, episodes, 0.5)):
            # A setpoint that follows a series may have too few long holds, so use episode means.
            errors = response.integrated_error / (scenario.episode_step_count * scenario.period)
            episodes, offsets = np.arange(len(errors)), np.zeros_like(errors)
        if compute_quantile_bound(errors, episodes, 0.5) > LARGE_STEP_TOLERANCES * goal.tolerance:
            median = np.median(errors) / goal.tolerance
            yield (
                f"{name} is not held: the median error at the end of a hold is {median:.3g} tolerances "
                f"(at most {LARGE_STEP_TOLERANCES} required, with {CONFIDENCE:.0%} confidence)"
            )
        has_offsets.append(compute_quantile_bound(offsets, episodes, MIN_HELD_FRACTION) > goal.tolerance)
    if has_offsets and all(has_offsets):
        yield f"no goal is held: none reliably ends {MIN_HELD_FRACTION:.0%} of its holds within tolerance"


def _combine_checks(checks: list[CheckResult]) -> tuple[bool, list[str]]:
    accepted = all(passed for passed, _ in checks)
    return accepted, [reason for passed, reason in checks if passed == accepted]


def _check_cost(
    policy: SupervisedTrial, reference: SupervisedTrial, reference_name: str, interval: Span, must_win: bool
) -> CheckResult:
    (low, high), scale = interval, abs(reference.cost) or 1.0
    costs = f"cost {policy.cost:.4g} against the {reference_name}'s {reference.cost:.4g}"
    if high < 0:
        return True, f"{costs}: lower by {-high / scale:.1%} to {-low / scale:.1%}, {_WITH_CONFIDENCE}"
    if must_win:
        return False, f"{costs}: not lower {_WITH_CONFIDENCE}"
    passed = high <= BASELINE_ALLOWANCE * reference.rollout.cost_scale
    relation = "within" if passed else "not within"
    return passed, f"{costs}: {relation} {BASELINE_ALLOWANCE:.0%} of it {_WITH_CONFIDENCE}"


def _check_trips(policy: SupervisedTrial) -> CheckResult:
    episode_count = len(policy.rollout.cost)
    if not policy.trip_count:
        return True, f"no trip in {episode_count} episodes"
    cause = max(policy.failure_causes, key=policy.failure_causes.__getitem__, default="")
    return False, f"{policy.trip_count} of {episode_count} episodes tripped or diverged ({cause})"


def _check_offsets(policy_trial: SupervisedTrial, baseline_trial: SupervisedTrial) -> CheckResult:
    """Both have the same holds, so the rates differ by at most `OFFSET_ALLOWANCE` if mean(excess) <= 0."""
    policy, baseline = policy_trial.responses, baseline_trial.responses
    excess = policy.offset_counts - baseline.offset_counts - OFFSET_ALLOWANCE * policy.long_hold_counts
    passed = compute_mean_bound(excess, policy_trial.segments) <= 0
    rates = f"steady offset in {policy.offset_rate:.1%} of holds"
    rates += f", against the baseline's {baseline.offset_rate:.1%}"
    return passed, rates if passed else f"{rates}: not within one point of it {_WITH_CONFIDENCE}"
