"""Step tests of the nominal plant: one actuator at a time, from the operating point."""

import math
from typing import Any

import numpy as np

from ..deploy.safety.manifest import StepResponse
from ..plant.parsing.field_types import compute_midpoint, compute_width
from ..plant.scenario.loader import apply_changes, apply_stage_overrides
from ..plant.scenario.root_model import Scenario
from ..plant.scenario.validation import MAX_STEPS
from .closed_loop.equilibrium import solve_nominal_operating_point
from .closed_loop.finite_differences import JacobianEstimator
from .closed_loop.plant_batch import PlantBatch
from .closed_loop.randomization import EpisodeStarts
from .simulator import Doubles, Flags
from .simulator_factory import compile_physics
from .stage import SimulationStage

MOVEMENT_THRESHOLD = 1e-6  # Fraction of a sensor's range.
_STEP_FRACTION = 0.05
# A response ends when it exceeds this fraction of a sensor's span.
_RUNAWAY_LIMIT, _EXTENDED_RUNAWAY_LIMIT = 0.25, 2.0
# Periods after the dead time: the length of a stored response, and the maximum length.
_RESPONSE_PERIODS, _MAX_RESPONSE_PERIODS = 200, 5000
_SETTLED_FRACTION = 0.02  # Movement over the last quarter of a response, relative to its peak.
# Fractions of the distance to the far end of an actuator's range; a negative one is toward the near end.
_LARGE_STEPS = (0.4, 1.0, -1.0)


def measure_step_responses(
    scenario: Scenario, stage: SimulationStage, period_count: int = _RESPONSE_PERIODS
) -> dict[str, StepResponse]:
    """Small steps from the operating point, simulated for `period_count` after the dead time."""
    return _StepTest(scenario, stage).measure_small_steps(period_count, until_settled=False)


def measure_full_responses(scenario: Scenario, stage: SimulationStage) -> dict[str, StepResponse]:
    """Simulated until they settle. Larger steps are tried if clearance or friction absorbs small ones."""
    test = _StepTest(scenario, stage)
    responses = test.measure_small_steps(_RESPONSE_PERIODS, until_settled=True)
    return responses if scenario.has_discrete_actuators else test.retry_larger_steps(responses)


def find_moved_sensors(scenario: Scenario, change: Any) -> Flags:
    """[..., sensors], from a change [periods, ..., sensors]."""
    sizes = np.abs(change).max(axis=0) if len(change) else 0.0
    return np.asarray(sizes > MOVEMENT_THRESHOLD * scenario.sensor_spans)


def remove_imperfections(scenario: Scenario, stage: SimulationStage) -> tuple[Scenario, SimulationStage]:
    """The scenario with constant disturbances, mean delays and lags, and no noise or stiction."""
    staged = apply_stage_overrides(scenario, stage.declared)
    changes: dict[str, Any] = {"stages": None}
    changes["disturbances"] = {name: {"changes_every": None} for name in staged.disturbances}
    removed = dict.fromkeys(("noise", "bias", "resolution", "deadband", "stiction", "backlash"))
    for section in ("actuators", "sensors"):
        changes[section] = {
            name: removed | {"delay": compute_midpoint(signal.delay), "lag": compute_midpoint(signal.lag)}
            for name, signal in getattr(staged, section).items()
        }
    return apply_changes(staged, changes), stage.remove_overrides()


def compute_poles(estimator: JacobianEstimator) -> Any:
    """The discrete-time poles at the operating point. Raises DerivativeError if not finite."""
    parameters, point = solve_nominal_operating_point(estimator, estimator.scenario.baseline.at)
    stencil = estimator.evaluate_stencil(parameters, point)
    outputs = np.concatenate([stencil.next_state, stencil.sensors], axis=-1)
    states = slice(estimator.state_count)
    return np.linalg.eigvals(stencil.compute_jacobian(outputs)[0, states, states])


class _StepTest:
    """Uses nominal parameters, mean delays and lags, and no noise or stiction."""

    def __init__(self, scenario: Scenario, stage: SimulationStage) -> None:
        ideal, self._stage = remove_imperfections(scenario, stage)
        self._scenario = ideal
        estimator = JacobianEstimator(ideal, compile_physics(ideal, stage.real_instruments), self._stage, 1)
        parameters, point = solve_nominal_operating_point(estimator, ideal.baseline.at)
        self._ranges, self._spans = np.array(ideal.actuator_ranges), ideal.sensor_spans
        state, inputs = point[:, : estimator.state_count], point[:, estimator.input_columns].copy()
        self._start = EpisodeStarts(parameters, inputs, state)
        self._steady_commands = inputs[0, : len(self._ranges)]
        self._steady_commands.clip(*self._ranges.T, out=self._steady_commands)
        self._has_goal = np.array([name in ideal.goals for name in ideal.sensors])
        self._episode_periods = ideal.episode_step_count if ideal.episode else _RESPONSE_PERIODS
        # An upper bound: transport delays may be in series. A `delay()` reaches back one episode at most.
        transport = estimator.evaluate_stencil(parameters, point).delays_s
        dead_time_s = min(np.nansum(np.maximum(transport, 0)), self._episode_periods * ideal.period)
        for bank in (ideal.actuators, ideal.sensors) if stage.real_instruments else ():
            dead_time_s += max(signal.delay[1] for signal in bank.values())
        self._dead_periods = min(math.floor(dead_time_s / ideal.period), MAX_STEPS)

    def measure_small_steps(self, period_count: int, until_settled: bool) -> dict[str, StepResponse]:
        min_periods = min(self._dead_periods + period_count, self._episode_periods)
        if self._dead_periods >= self._episode_periods:
            min_periods = self._dead_periods + min(period_count, self._episode_periods)
        if self._scenario.has_discrete_actuators:
            return self._sum_pulses(min_periods)
        sizes = _STEP_FRACTION * np.ptp(self._ranges, axis=1)
        sizes[self._steady_commands > self._ranges.mean(axis=1) + 1e-6 * sizes] *= -1
        change = self._simulate_steps(np.diag(sizes), min_periods, until_settled)
        return {
            name: StepResponse(size=sizes[i], rest=self._steady_commands[i], change=change[:, i].tolist())
            for i, name in enumerate(self._scenario.actuators)
        }

    def retry_larger_steps(self, responses: dict[str, StepResponse]) -> dict[str, StepResponse]:
        """Replaces each response by that to the first larger step that moves more sensors."""
        scenario = self._scenario
        moved = np.array([find_moved_sensors(scenario, response.change) for response in responses.values()])
        if self._is_complete(moved):
            return responses
        distances = self._ranges - self._steady_commands[:, None]
        near, far = np.transpose([sorted(ends, key=abs) for ends in distances])
        sizes = np.array([fraction * far if fraction > 0 else -fraction * near for fraction in _LARGE_STEPS])
        min_periods = min(self._dead_periods + _RESPONSE_PERIODS, self._episode_periods)
        for step_sizes in sizes:
            change = self._simulate_steps(np.diag(step_sizes), min_periods, until_settled=True)
            for index, name in enumerate(responses if len(change) else ()):
                now_moved = find_moved_sensors(scenario, change[:, index])
                if now_moved.sum() > moved[index].sum():
                    moved[index] = now_moved
                    update = {"size": float(step_sizes[index]), "change": change[:, index].tolist()}
                    responses[name] = responses[name].model_copy(update=update)
            if self._is_complete(moved):
                break
        return responses

    def _is_complete(self, moved: Flags) -> bool:
        """Whether `moved` [actuators, sensors] covers every actuator and every goal's sensor."""
        return bool(moved.any(axis=1).all() and moved[:, self._has_goal].any(axis=0).all())

    def _create_plant_batch(self, plant_count: int) -> PlantBatch:
        plant_batch = PlantBatch(self._scenario, self._stage, plant_count, seed=0)
        plant_batch.reset(episodes=self._start.select_rows(np.zeros(plant_count, int)))
        return plant_batch

    def _simulate_steps(self, steps: Doubles, min_periods: int, until_settled: bool) -> Doubles:
        """[periods, actuators, sensors]. Continues past `min_periods` while the response is incomplete."""
        # The last plant gets no step, and its drift is subtracted from the others.
        plant_batch = self._create_plant_batch(len(steps) + 1)
        commands = self._steady_commands + np.vstack([steps, np.zeros(len(steps))])
        max_periods = max(min_periods, min(self._episode_periods, self._dead_periods + _MAX_RESPONSE_PERIODS))
        change = np.zeros((max_periods, len(steps), len(self._spans)))
        peak, limits = np.zeros(change.shape[1:]), _RUNAWAY_LIMIT * self._spans
        for index in range(max_periods):
            is_complete = self._is_complete(peak > MOVEMENT_THRESHOLD * self._spans)
            if index >= min_periods and is_complete:
                if not until_settled:
                    return change[:index]
                movement = np.ptp(change[3 * index // 4 : index], axis=0) if index % 20 == 0 else np.inf
                if np.all(movement <= _SETTLED_FRACTION * peak + MOVEMENT_THRESHOLD * self._spans):
                    return change[:index]
            plant_batch.step(commands)
            change[index] = plant_batch.wrap(plant_batch.measured[:-1] - plant_batch.measured[-1])
            peak = np.maximum(peak, np.abs(change[index]))
            # A sensor that exceeds its limit early must not hide a delayed sensor's response.
            is_waiting = until_settled and not (is_complete and index > self._dead_periods)
            if is_waiting:
                limits = np.where(peak > limits, _EXTENDED_RUNAWAY_LIMIT * self._spans, limits)
            if plant_batch.diverged.any() or (index > 0 and not is_waiting and (peak > limits).any()):
                return change[:index]
        return change

    def _sum_pulses(self, period_count: int) -> dict[str, StepResponse]:
        """For levels: sums the response to a one-period pulse, as a full step could saturate the plant."""
        scenario, actuator_count = self._scenario, len(self._ranges)
        plant_batch = self._create_plant_batch(2 * actuator_count)
        steady_commands = plant_batch.applied
        steps = np.array([actuator.levels[:2] for actuator in scenario.actuators.values()])
        commands = steady_commands.reshape(actuator_count, 2, actuator_count).copy()
        commands[np.arange(actuator_count), :, np.arange(actuator_count)] = steps
        pulses = []
        for period in range(period_count):
            plant_batch.step(steady_commands if period else commands.reshape(-1, actuator_count))
            if plant_batch.diverged.any():
                break
            pulses.append(plant_batch.wrap(plant_batch.measured[1::2] - plant_batch.measured[::2]))
        change = np.cumsum(np.reshape(pulses, (-1, actuator_count, len(scenario.sensors))), axis=0)
        return {
            name: StepResponse(size=compute_width(step), change=change[:, index].tolist())
            for index, (name, step) in enumerate(zip(scenario.actuators, steps.tolist(), strict=True))
        }
