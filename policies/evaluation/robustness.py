"""Gain and delay margins of each controller, and the sensitivity of its cost to each parameter.

The controllers run with the limiter only: the guard would switch to the fallback and hide the failure.
"""

from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np

from ...deploy.control.array_backend import Flags, Floats
from ...deploy.control.controller import ControllerStep
from ...deploy.control.signal_spec import SignalSpec
from ...plant.parsing.field_types import Span, compute_midpoint, compute_width
from ...plant.report_types import (
    ControllerRole,
    FailureMode,
    MarginCurve,
    MarginSweep,
    ParameterCurve,
    ParameterSweep,
    RobustnessReport,
    SweepCurve,
)
from ...plant.scenario.loader import apply_stage_overrides
from ...plant.scenario.root_model import Scenario
from ...sims.closed_loop.perturbed_batch import Perturbation, PerturbedPlantBatch
from ...sims.closed_loop.plant_batch import PlantBatch
from ...sims.closed_loop.rollout import LimitedController, run_episodes
from ...sims.multibody.mechanism import Mechanism
from ...sims.simulator import Doubles, Physics
from ...sims.simulator_factory import compile_physics
from ...sims.stage import SimulationStage
from ..sample_sizes import count_episodes
from ..seeds import SeedPurpose, derive_seed

_BUDGET_SHARE = 1.5
_GAINS = (1.0, 1.1, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 4.0, 6.0, 8.0)
_DELAY_PERIODS = (0.0, 0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0, 16.0, 24.0)
# A controller fails when its cost or its travel rises by more than this fraction. Travel counts because
# a loop that hunts against its rate limit can cost little more than a stable one.
_MAX_RELATIVE_INCREASE = 1.0
_NOMINAL = Perturbation()


class _EpisodeMeans(NamedTuple):
    cost: float
    travel: float  # In full strokes, summed over the actuators.
    trip_fraction: float
    cost_scale: float  # The cost above its floor, which a constant added to the cost does not change.

    @property
    def cost_limit(self) -> float:
        return self.cost + _MAX_RELATIVE_INCREASE * self.cost_scale


Controllers = Mapping[ControllerRole, ControllerStep]
_Sweep = dict[float, Perturbation]  # By the swept value.
_Results = dict[Perturbation, _EpisodeMeans]  # Of one controller.


def run_robustness_study(
    scenario: Scenario,
    stage: SimulationStage,
    signal_spec: SignalSpec,
    controllers: Controllers,
    mean_command: Doubles,
) -> RobustnessReport:
    """Extra gain scales each actuator's deviation from `mean_command`."""
    stage_scenario = apply_stage_overrides(scenario, stage.declared)
    physics = compile_physics(stage_scenario, stage.real_instruments)
    step_s = stage.compute_timing(scenario).step_s
    delay_steps = {
        round(delay * scenario.period / step_s)
        for delay in _DELAY_PERIODS
        if delay <= scenario.episode_step_count / 4
    }
    gain_sweep = {gain: Perturbation(gain=gain) for gain in _GAINS}
    delay_sweep = {count * step_s: Perturbation(delay_s=count * step_s) for count in sorted(delay_steps)}
    parameter_sweeps = {
        name: {value: Perturbation(parameter=name, value=value) for value in list_parameter_values(span)}
        for name, span in physics.bounds.items()
        if compute_width(span)
    }
    sweeps = gain_sweep, delay_sweep, *parameter_sweeps.values()
    perturbations = list(dict.fromkeys(point for sweep in sweeps for point in sweep.values()))
    budget_share = _BUDGET_SHARE / (len(perturbations) * len(controllers))
    episode_count = count_episodes(scenario, stage, budget_share, 8, 48)
    seed = derive_seed(scenario.training.seed, SeedPurpose.STUDY)
    results: dict[ControllerRole, _Results] = {}
    for role, controller in controllers.items():
        plant_batch = PerturbedPlantBatch(scenario, stage, perturbations, episode_count, seed, mean_command)
        measures = _measure_episodes(plant_batch, controller, signal_spec)
        means = measures.reshape(len(perturbations), episode_count, -1).mean(axis=1).tolist()
        results[role] = dict(zip(perturbations, map(_EpisodeMeans._make, means), strict=True))

    def summarize_margin(sweep: _Sweep) -> MarginSweep:
        curves = {role: _build_margin_curve(sweep, result) for role, result in results.items()}
        return cast(MarginSweep, {"values": list(sweep), **curves})

    def summarize_parameter(name: str) -> ParameterSweep:
        sweep, span = parameter_sweeps[name], physics.bounds[name]
        unit = _get_unit(stage_scenario, physics, name)
        curves = {role: _build_parameter_curve(sweep, span, result) for role, result in results.items()}
        return cast(ParameterSweep, {"unit": unit, "range": list(span), "values": list(sweep), **curves})

    parameters = {name: summarize_parameter(name) for name in parameter_sweeps}
    return {
        "episodes": episode_count,
        "step": step_s,
        "cost": {role: result[_NOMINAL].cost for role, result in results.items()},
        "cost_limit": {role: result[_NOMINAL].cost_limit for role, result in results.items()},
        "gain": summarize_margin(gain_sweep),
        "delay": summarize_margin(delay_sweep),
        "parameters": dict(sorted(parameters.items(), key=lambda item: -max(item[1]["policy"]["cost"]))),
    }


def list_parameter_values(span: Span) -> list[float]:
    """The midpoint and the ends of `span`, and half its width beyond each end without a change of sign."""
    low, high, midpoint = *span, compute_midpoint(span)
    below, above = 2 * low - midpoint, 2 * high - midpoint
    if low >= 0:
        below = max(below, low / 2)
    if high <= 0:
        above = min(above, high / 2)
    return sorted({below, low, midpoint, high, above})


def _get_unit(scenario: Scenario, physics: Physics, name: str) -> str:
    if name not in scenario.parameters:
        # The instrument settings of a loop in the PLC are randomized as parameters too.
        loop, _, key = name.rpartition(".")
        return "s" if key in ("delay", "lag") else scenario.plant.loops[loop].unit
    unit = scenario.parameters[name].unit
    return unit or (physics.get_si_unit(name) if isinstance(physics, Mechanism) else "")


def _measure_episodes(
    plant_batch: PlantBatch, controller: ControllerStep, signal_spec: SignalSpec
) -> Doubles:
    """[plants, fields of `_EpisodeMeans`]"""
    compute_command = LimitedController(controller, signal_spec)
    travel = np.zeros(plant_batch.applied.shape)

    def accumulate_travel(plant_batch: PlantBatch) -> tuple[Floats, Flags | None]:
        command, braking = compute_command(plant_batch)
        travel[:] += np.nan_to_num(np.abs(command - plant_batch.applied)) * ~plant_batch.diverged[:, None]
        return command, braking

    rollout = run_episodes(plant_batch, accumulate_travel)
    ranges = [compute_width(actuator.range) for actuator in signal_spec.actuators.values()]
    strokes = (travel / ranges).sum(axis=1)
    return np.column_stack([rollout.cost, strokes, rollout.failed, rollout.cost - rollout.cost_floor])


def _classify_failure(perturbed: _EpisodeMeans, nominal: _EpisodeMeans) -> FailureMode | None:
    if perturbed.trip_fraction > nominal.trip_fraction:
        return FailureMode.TRIPS
    if perturbed.travel > (1 + _MAX_RELATIVE_INCREASE) * nominal.travel:
        return FailureMode.HUNTS
    return FailureMode.COST_DOUBLES if perturbed.cost > nominal.cost_limit else None


def _build_curve(sweep: _Sweep, results: _Results) -> SweepCurve:
    points = [results[perturbation] for perturbation in sweep.values()]
    return {
        "cost": [point.cost for point in points],
        "travel": [point.travel for point in points],
        "past_trip": [point.trip_fraction for point in points],
        "fault": [_classify_failure(point, results[_NOMINAL]) for point in points],
    }


def _build_margin_curve(sweep: _Sweep, results: _Results) -> MarginCurve:
    curve, values = _build_curve(sweep, results), list(sweep)
    for index, failure in enumerate(curve["fault"]):
        if failure:  # Never at index 0, which is the nominal plant.
            return {**curve, "stands": values[index - 1], "fails_at": values[index], "because": failure}
    return {**curve, "stands": values[-1], "fails_at": None, "because": None}


def _build_parameter_curve(sweep: _Sweep, span: Span, results: _Results) -> ParameterCurve:
    curve = _build_curve(sweep, results)
    cost, in_range = np.array(curve["cost"]), np.array([span[0] <= value <= span[1] for value in sweep])
    worst_inside, worst_outside = float(cost[in_range].max()), float(cost[~in_range].max())
    return {**curve, "worst_in_range": worst_inside, "worst_past_range": worst_outside}
