"""A short simulation that detects scenario problems before training."""

from collections.abc import Iterator

import numpy as np

from ..deploy.control.signal_spec import SignalSpec
from ..deploy.runtime.clock import MIN_PERIOD_S
from ..deploy.safety.manifest import StepResponse
from ..plant.check_types import CheckResult
from ..plant.parsing.field_types import compute_width, format_seconds
from ..plant.scenario.root_model import Scenario
from ..plant.scenario.signals import RANGE_MARGIN_FRACTION
from .closed_loop.equilibrium import solve_nominal_operating_point, solve_operating_point
from .closed_loop.finite_differences import JacobianEstimator
from .closed_loop.plant_batch import PlantBatch
from .closed_loop.random_streams import RandomStreams
from .closed_loop.randomization import sample_episodes
from .equation_backend import count_converged_substeps
from .model_diagnostics import list_hidden_unstable_modes, list_stage_disagreements
from .simulator_factory import get_backend
from .stage import SimulationStage
from .stage_resolver import resolve_stages
from .step_response import MOVEMENT_THRESHOLD, compute_poles, find_moved_sensors, measure_full_responses

_PLANT_COUNT, _PERIOD_COUNT = 64, 20
_MIN_REPORTED_FRACTION = 0.05
# Discrete-time pole magnitudes. Above the first, a delay of one period leaves almost no stability margin.
_MAX_POLE_MAGNITUDE, _TARGET_POLE_MAGNITUDE, _RINGING_POLE_MAGNITUDE = 2.0, 1.2, 0.9


def diagnose_scenario(scenario: Scenario) -> CheckResult:
    stages = resolve_stages(scenario)
    warnings = [f"stage {stage.name}: {stage.note}" for stage in stages if stage.note]
    for stage in stages:
        plant_batch = PlantBatch(scenario, stage, _PLANT_COUNT, seed=0)
        warnings += _check_step_size(plant_batch.scenario, stage)
        if stage is stages[-1]:
            estimator = JacobianEstimator(plant_batch.scenario, plant_batch.physics, stage, 1)
            warnings += _check_start_limits(plant_batch)
            warnings += [*_check_nominal_reachability(estimator)] or _check_sampled_reachability(plant_batch)
            warnings += [*_check_poles(estimator), *list_hidden_unstable_modes(estimator)]
            warnings += _check_move_costs(plant_batch.scenario)
        for _ in range(_PERIOD_COUNT):
            plant_batch.step(plant_batch.applied)
        if plant_batch.diverged.any():
            warnings.append(
                f"stage {stage.name}: {plant_batch.diverged.mean():.0%} of plants diverge within "
                f"{_PERIOD_COUNT} periods with the actuators held; look for a division by zero, "
                f"or try a step below {format_seconds(stage.step_s)}"
            )
    responses = measure_full_responses(scenario, stages[-1])
    warnings += _check_step_responses(scenario, responses)
    warnings += list_stage_disagreements(scenario, stages, responses)
    fits_python_loop = scenario.period >= MIN_PERIOD_S
    if not fits_python_loop:
        warnings.append(
            f"`bumpless deploy` cannot keep a period of {format_seconds(scenario.period)}: its Python loop "
            f"needs at least {format_seconds(MIN_PERIOD_S)}. Run the exported ONNX file, which has no guard, "
            "in your own real-time runtime, or use a longer period"
        )
    return {
        "name": scenario.name,
        "period": scenario.period,
        "runtime": {"python_loop": fits_python_loop, "python_loop_min_period": MIN_PERIOD_S},
        "stages": [
            {"name": stage.name, "simulator": stage.simulator, "step": stage.step_s} for stage in stages
        ],
        "units": {name: signal.unit for name, signal in (scenario.sensors | scenario.actuators).items()},
        "step_responses": {
            name: {"size": response.size, "change": _group_by_sensor(scenario, response)}
            for name, response in responses.items()
        },
        # An empty unit leaves a stray space.
        "warnings": [" ".join(warning.split()).replace(" ,", ",") for warning in warnings],
    }


def _group_by_sensor(scenario: Scenario, response: StepResponse) -> dict[str, list[float]]:
    """A response below `MOVEMENT_THRESHOLD` is rounding error, and is reported as zero."""
    columns = zip(scenario.sensors.items(), np.transpose(response.change), strict=False)
    return {
        name: (change * (abs(change).max() > MOVEMENT_THRESHOLD * compute_width(sensor.range))).tolist()
        for (name, sensor), change in columns
    }


def _check_start_limits(plant_batch: PlantBatch) -> Iterator[str]:
    signals = plant_batch.cost.signals
    values = signals.compute_signals(plant_batch.measured, plant_batch.setpoint)
    for column, name in enumerate(signals.names):
        limit, sensor = plant_batch.scenario.limits.get(name), plant_batch.scenario.sensors.get(name)
        span = limit.inner_range if limit else (sensor and sensor.range)
        if span and not signals.signal_spec.signals[name].turn:
            margin = 0 if limit else RANGE_MARGIN_FRACTION * compute_width(span)
            outside = (values[:, column] < span[0] - margin) | (values[:, column] > span[1] + margin)
            if outside.any():
                yield f"{name} starts outside {list(span)} in {outside.mean():.0%} of episodes"


def _check_step_size(scenario: Scenario, stage: SimulationStage) -> Iterator[str]:
    if get_backend(stage.simulator).integrates_rates and stage.declared.step:
        converged_step_s = scenario.period / count_converged_substeps(scenario)
        if stage.step_s > 1.001 * converged_step_s:
            yield (
                f"stage {stage.name}: a step of {format_seconds(stage.step_s)} is too coarse for these "
                f"equations; leave `step` out, or use {format_seconds(converged_step_s)}"
            )


def _check_poles(estimator: JacobianEstimator) -> Iterator[str]:
    poles = compute_poles(estimator)
    if (growth := np.abs(poles).max(initial=0)) > _MAX_POLE_MAGNITUDE:
        period = estimator.scenario.period * np.log(_TARGET_POLE_MAGNITUDE) / np.log(growth)
        yield (
            f"the open-loop plant is unstable and deviates {growth:.3g} times further in every period; "
            f"try a period of {format_seconds(float(f'{period:.1g}'))}"
        )
    elif ((np.abs(poles) > _RINGING_POLE_MAGNITUDE) & (poles.real < 0)).any():
        yield "the plant oscillates in under four periods, too fast to be damped; try a shorter period"


def _check_nominal_reachability(estimator: JacobianEstimator) -> Iterator[str]:
    scenario = estimator.scenario
    units = SignalSpec.from_scenario(scenario).setpoints
    for goal_name, goal in scenario.goals.items():
        for target in dict.fromkeys(goal.setpoint_range):
            point = solve_nominal_operating_point(estimator, {goal_name: target})[1][0]
            for column, (name, actuator) in enumerate(scenario.actuators.items(), estimator.state_count):
                (low, high), required = actuator.range, point[column]
                if not low - 1e-3 * (high - low) <= required <= high + 1e-3 * (high - low):
                    yield (
                        f"holding {goal_name} at {target:g} {units[goal_name].unit} needs {name} at "
                        f"{required:.3g} {actuator.unit}, outside its range {[low, high]}"
                    )


def _check_sampled_reachability(plant_batch: PlantBatch) -> Iterator[str]:
    """Skips bands and levels, which need no steady state, and external code, which is too slow."""
    scenario, physics, goals = plant_batch.scenario, plant_batch.physics, plant_batch.scenario.goals.values()
    has_bands = any(goal.band for goal in goals)
    if not goals or has_bands or scenario.has_discrete_actuators or scenario.plant.code:
        return
    streams = RandomStreams(0)
    episodes = sample_episodes(scenario, physics, streams, _PLANT_COUNT, plant_batch.stage.randomize)
    targets = streams.sample_uniform(_PLANT_COUNT, [goal.setpoint_range for goal in goals])
    estimator = JacobianEstimator(scenario, physics, plant_batch.stage, _PLANT_COUNT)
    starts, is_converged = solve_operating_point(estimator, episodes, targets)
    for column, (name, actuator) in enumerate(scenario.actuators.items()):
        required = starts.inputs[is_converged, column]
        excess = abs(required - np.clip(required, *actuator.range)) / compute_width(actuator.range)
        if (fraction := (excess > 1e-3).sum() / _PLANT_COUNT) >= _MIN_REPORTED_FRACTION:
            yield (
                f"in {fraction:.0%} of the draws of parameters, disturbances and setpoints, holding the "
                f"goals needs {name} outside its range {list(actuator.range)}, as far as "
                f"{required[excess.argmax()]:.3g} {actuator.unit}"
            )


def _check_move_costs(scenario: Scenario) -> Iterator[str]:
    if any(sensor.noise[1] for sensor in scenario.sensors.values()) and not scenario.accept.travel:
        for name, actuator in scenario.actuators.items():
            if not actuator.move_cost and not actuator.levels and not scenario.costs:
                yield (
                    f"moving {name} costs nothing, so controllers will wear it out in response to noise; "
                    f"try `move_cost: {format_seconds(10 * scenario.period)}`"
                )


def _check_step_responses(scenario: Scenario, responses: dict[str, StepResponse]) -> Iterator[str]:
    spans, episode_periods = scenario.sensor_spans, round(scenario.horizon_s / scenario.period)
    has_responded = np.zeros(len(spans), dtype=bool)
    for name, response in responses.items():
        sizes = np.abs(np.reshape(response.change, (-1, len(spans)))) / spans
        moved = find_moved_sensors(scenario, response.change)
        has_responded |= moved
        if not moved.any():
            yield f"a step of {name} moves no sensor, at any size; check its equations and its range"
        elif scenario.episode and not find_moved_sensors(scenario, response.change[:episode_periods]).any():
            yield f"the dead time of {name} is longer than an episode; lengthen `episode`"
        elif (sizes[0] > 0.95 * sizes.max(axis=0))[moved].all():
            yield f"the plant follows {name} within one period; try a shorter period"
    for name, is_responsive in zip(scenario.sensors, has_responded, strict=True):
        if name in scenario.goals and not is_responsive and has_responded.any():
            yield f"no actuator's step moves {name}, which has a goal"
