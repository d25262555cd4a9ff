"""Builds the acceptance results of `report.json`."""

from itertools import pairwise
from typing import cast

import numpy as np

from ...deploy.control.control_laws import LawSpec
from ...deploy.safety.manifest import Manifest
from ...plant import report_types
from ...plant.scenario.root_model import Scenario
from ...sims.stage import SimulationStage
from ..confidence import compute_mean_bound
from ..evaluation.acceptance import Judgement, list_goal_failures
from ..evaluation.trials import SupervisedTrial
from ..requirements import Requirement, compute_worst_percentile, evaluate_requirements
from ..training.history import TrainingHistory, TrainingPhase
from ..training.training_plan import TrainingPlan

FORMAT = 1


def build_report(
    scenario: Scenario,
    stage: SimulationStage,
    manifest: Manifest,
    plan: TrainingPlan,
    history: TrainingHistory,
    judgement: Judgement,
) -> report_types.AcceptanceReport:
    """`history` is empty for an exported baseline, which was not trained."""
    trials, baseline, timing = judgement.trials, judgement.baseline, stage.compute_timing(scenario)
    baseline_requirements = evaluate_requirements(scenario, baseline.responses, baseline.segments)
    is_retuned = manifest.baseline.model_dump() != plan.incumbent.model_dump()
    return {
        "format": FORMAT,
        "name": scenario.name,
        "algorithm": manifest.algorithm,
        "seed": scenario.training.seed,
        "accepted": judgement.accepted,
        "reasons": judgement.reasons,
        "episodes": len(judgement.policy.rollout.cost),
        "judged_on": {"stage": stage.name, "simulator": stage.simulator, "step": timing.step_s},
        "cost": {role: trial.cost for role, trial in trials.items()},
        "cost_difference_interval": judgement.cost_difference_interval,
        "episodes_won": float(np.mean(judgement.policy.rollout.cost < baseline.rollout.cost)),
        "requirements": list(map(_summarize_requirement, judgement.requirements, baseline_requirements)),
        "controllers": {role: _summarize_trial(scenario, manifest, trial) for role, trial in trials.items()},
        "baseline": {**_summarize_law(plan.incumbent), "given": scenario.baseline.has_declared_gains},
        "retuned": _summarize_law(manifest.baseline) if is_retuned else None,
        "authority": manifest.authority,
        "trained_authority": dict(zip(manifest.actuators, plan.task.trim.authority, strict=True)),
        "training_finished": history.finished or manifest.algorithm == "baseline",
        "fallback_recovers": manifest.fallback_recovers,
        "stages": list(map(_summarize_phase, history.stages)),
        "polish": _summarize_phase(history.polish) if history.polish else None,
        "transfer": [_summarize_transfer(*phases) for phases in pairwise(history.stages)],
        "contributions": _compute_contributions(history) if history.stages else None,
    }


def compute_saving(cost: float, baseline_cost: float) -> float:
    """The fraction of `baseline_cost` that is saved; negative if `cost` is higher."""
    return (baseline_cost - cost) / (abs(baseline_cost) or 1.0)


def _summarize_requirement(policy: Requirement, baseline: Requirement) -> report_types.RequirementSummary:
    return {
        "subject": policy.subject,
        "measure": policy.measure,
        "value": policy.value,
        "bound": policy.bound if np.isfinite(policy.bound) else None,
        "limit": policy.limit,
        "unit": policy.unit,
        "at_least": policy.is_lower_limit,
        "measured": policy.is_measured,
        "met": policy.is_met,
        "baseline": baseline.value,
        "baseline_met": baseline.is_met,
    }


def _summarize_law(law: LawSpec) -> report_types.LawSummary:
    return cast(report_types.LawSummary, law.model_dump(mode="json", include={"type", "gains", "commands"}))


def _summarize_phase(phase: TrainingPhase) -> report_types.PhaseSummary:
    return cast(report_types.PhaseSummary, phase.model_dump(mode="json", exclude={"scores", "score"}))


def _summarize_transfer(source: TrainingPhase, target: TrainingPhase) -> report_types.TransferSummary:
    return {
        "from": source.name,
        "to": target.name,
        "at_home": compute_saving(source.cost, source.baseline_cost),
        "on_arrival": compute_saving(target.cost_before, target.baseline_cost),
        "retrained": compute_saving(target.cost, target.baseline_cost),
    }


def _compute_contributions(history: TrainingHistory) -> report_types.Contributions:
    """With a polish, both savings are measured on its validation episodes, so that they sum to the total."""
    last_stage, polish = history.stages[-1], history.polish
    if not polish:
        return {"algorithm": compute_saving(last_stage.cost, last_stage.baseline_cost), "polish": None}
    before, after = (compute_saving(cost, polish.baseline_cost) for cost in (polish.cost_before, polish.cost))
    return {"algorithm": before, "polish": after - before}


def _summarize_trial(
    scenario: Scenario, manifest: Manifest, trial: SupervisedTrial
) -> report_types.ControllerSummary:
    cost, responses, segments = trial.rollout.cost, trial.responses, trial.segments
    episode_s = scenario.episode_step_count * scenario.period
    goals: dict[str, report_types.GoalSummary] = {
        name: {
            "unit": manifest.setpoints[name].unit,
            "mean_error": float(goal.integrated_error.mean() / episode_s),
            "integrated_error": float(goal.integrated_error.mean()),
            "overshoot": compute_worst_percentile(goal.overshoot) if len(goal.overshoot) else None,
            "settling_time": compute_worst_percentile(times) if len(times := goal.settling_time) else None,
            "steady_offset": compute_worst_percentile(np.abs(goal.offset)),
            "max_error": compute_worst_percentile(goal.max_error),
            "time_in_band": compute_worst_percentile(goal.time_in_band, is_lower_limit=True),
        }
        for name, goal in responses.goals.items()
    }
    return {
        "cost": trial.cost,
        "cost_interval": (-compute_mean_bound(-cost, segments), compute_mean_bound(cost, segments)),
        "worst_episodes_cost": float(cost[cost >= compute_worst_percentile(cost)].mean()),
        "cost_terms": trial.cost_terms,
        "goals": goals,
        "travel": {name: float(strokes.mean()) for name, strokes in responses.travel.items()},
        "offset_rate": responses.offset_rate,
        "holds_goals": not any(list_goal_failures(scenario, trial)),
        "success_rate": float(responses.success.mean()),
        "outside_operate": trial.excursions.count_outside("operate", ~trial.rollout.diverged),
        "outside_trip": trial.excursions.count_outside("trip", ~trial.rollout.diverged),
        "extremes": trial.get_extremes(manifest.limits),
        "trips": trial.trip_count,
        "time_in_fallback": trial.fallback_fraction,
        "causes": dict(trial.causes),
        "fallback_causes": trial.fallback_causes,
    }
