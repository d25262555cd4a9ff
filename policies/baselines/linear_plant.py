"""The nominal plant, linearized at its operating point, for the classical designs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...deploy.control.array_backend import make_column_slices
from ...deploy.control.control_laws import LinearInputRows, LinearLawSpec
from ...deploy.control.signal_spec import SignalSpec
from ...plant.parsing.field_types import compute_midpoint, compute_width
from ...plant.scenario.loader import apply_stage_overrides
from ...plant.scenario.root_model import Scenario
from ...sims.closed_loop.equilibrium import build_nominal_setpoint, solve_nominal_operating_point
from ...sims.closed_loop.finite_differences import DifferenceStencil, JacobianEstimator, compute_step_sizes
from ...sims.linearization import Linearizer
from ...sims.simulator import Doubles
from ...sims.simulator_factory import compile_physics
from ...sims.stage import SimulationStage


@dataclass(frozen=True)
class LinearPlant:
    """`state' = transition @ state + control @ command + disturbance @ disturbances`, in deviations.

    The measured values, the true goal values and the last command are themselves states.
    """

    scenario: Scenario
    signal_spec: SignalSpec
    transition: Doubles
    control: Doubles
    disturbance: Doubles
    measured: slice
    goals: slice
    last_command: slice
    signal_origin: Doubles
    setpoint_origin: Doubles
    command_origin: Doubles
    goal_from_sensors: Doubles  # [goals, sensors]

    @cached_property
    def step_responses(self) -> Doubles:
        """[periods, states, actuators then disturbances], for unit steps."""
        inputs = np.hstack([self.control, self.disturbance])
        return _compute_step_responses(self.transition, inputs, self.scenario.episode_step_count // 2)

    def is_similar_to(self, other: "LinearPlant") -> bool:
        responses, others = (plant.step_responses[:20, self.goals] for plant in (self, other))
        tolerance = 0.3 * float(np.abs(responses).max())
        return responses.shape == others.shape and bool(np.abs(responses - others).max() < tolerance)

    def build_selectors(self, state_count: int) -> tuple[Doubles, ...]:
        """One selection matrix per input of a linear law, in the order of `LinearInputRows`."""
        layout = LinearInputRows.build_layout(self.signal_spec, state_count)
        return tuple(np.eye(layout.state.stop)[rows] for rows in layout)

    def assemble_law(
        self, law_type: Any, gains: dict[str, Any], caps: Doubles, start: Doubles, update: Doubles
    ) -> LinearLawSpec:
        """`start` has one row per state, and `update` one per command and then per state."""
        return LinearLawSpec.model_construct(
            type=law_type,
            gains=gains,
            signal_origin=self.signal_origin.tolist(),
            setpoint_origin=self.setpoint_origin.tolist(),
            command_origin=self.command_origin.tolist(),
            error_cap=caps.tolist(),
            start=start.T.tolist(),
            update=update.T.tolist(),
        )


def linearize_plant(
    scenario: Scenario, stage: SimulationStage, pinned_values: dict[str, float], large_signal: bool = False
) -> LinearPlant:
    """`large_signal` uses secants over a typical move, which average over backlash and dry friction."""
    scenario = apply_stage_overrides(scenario, stage.declared)
    estimator = JacobianEstimator(scenario, compile_physics(scenario, stage.real_instruments), stage, 1)
    cost = estimator.cost
    parameters, point = solve_nominal_operating_point(estimator, pinned_values)
    stencil = estimator.evaluate_stencil(parameters, point)
    setpoint = build_nominal_setpoint(scenario, pinned_values)

    def compute_goal_values(stencil: DifferenceStencil) -> Doubles:
        return np.asarray(cost.compute_goal_values(stencil.scope, stencil.sensors, setpoint))

    origin = stencil.sensors[0, 0]
    if not np.isfinite(origin).all():
        raise scenario.make_error(("plant",), "gives NaN at its operating point; check the `start` values")
    stencils = [stencil]
    if large_signal:
        move = _estimate_typical_move(estimator, parameters, point)
        stencils = [estimator.evaluate_stencil(parameters, point, sign * move) for sign in (1, -1)]
    sides = [(Linearizer(side, stage.real_instruments), compute_goal_values(side)) for side in stencils]
    matrix = np.mean([linearizer.compute_matrix(goal_values) for linearizer, goal_values in sides], axis=0)
    state_count, actuator_count = matrix.shape[1] - estimator.input_count, len(scenario.actuators)
    matrix = np.vstack([matrix, np.eye(actuator_count, matrix.shape[1], state_count)])
    _, measured, goals, last_command = make_column_slices(
        state_count, len(origin), len(scenario.goals), actuator_count
    )
    transition = np.pad(matrix[:, :state_count], ((0, 0), (0, len(matrix) - state_count)))
    control, disturbance = np.hsplit(matrix[:, state_count:], [actuator_count])

    sensor_steps = 1e-6 * scenario.sensor_spans
    stepped_sensors = np.vstack([origin, origin + np.diag(sensor_steps)])
    stepped_goals = cost.signals.compute_goal_values(cost.signals.compute_signals(stepped_sensors, setpoint))
    goal_from_sensors = ((stepped_goals[1:] - stepped_goals[0]) / sensor_steps[:, None]).T
    signal_spec = SignalSpec.from_scenario(scenario)
    goal_specs = dict(signal_spec.goals)
    for index, (name, goal) in enumerate(signal_spec.goals.items()):
        if name not in signal_spec.signals:
            # An unmeasured goal is estimated from the sensors, by regression on the step responses.
            responses = _compute_step_responses(transition, matrix[:, state_count:], 50)
            samples = responses.swapaxes(1, 2).reshape(-1, len(matrix))
            regressors, targets = samples[:, measured], samples[:, goals][:, index]
            goal_from_sensors[index] = np.linalg.lstsq(regressors, targets, rcond=1e-8)[0]
            weights = dict(zip(scenario.sensors, goal_from_sensors[index].tolist(), strict=True))
            offset = float(compute_goal_values(stencil)[0, 0, index] - goal_from_sensors[index] @ origin)
            goal_specs[name] = goal.model_copy(update={"estimate": weights, "offset": offset})
    return LinearPlant(
        scenario,
        signal_spec.model_copy(update={"goals": goal_specs}),
        transition,
        control,
        disturbance,
        measured,
        goals,
        last_command,
        cost.signals.compute_signals(origin, setpoint),
        setpoint,
        np.clip(point[0, estimator.input_columns][:actuator_count], *np.transpose(scenario.actuator_ranges)),
        goal_from_sensors,
    )


def _estimate_typical_move(estimator: JacobianEstimator, parameters: Doubles, point: Doubles) -> Doubles:
    """Each column's change in 10 periods after every actuator steps by 10% of its range."""
    scenario, moved = estimator.scenario, point.copy()
    for column, actuator in enumerate(scenario.actuators.values(), estimator.state_count):
        direction = 1 if point[0, column] <= compute_midpoint(actuator.range) else -1
        moved[:, column] += 0.1 * compute_width(actuator.range) * direction
    for _ in range(10):
        moved[:, : estimator.state_count] = estimator.evaluate_stencil(parameters, moved).next_state[:, 0]
    move = np.nan_to_num(np.abs(moved - point))
    for column, state in enumerate(scenario.plant.states.values()):
        for limit in {state.min, state.max} - {None}:
            move[0, column] = min(move[0, column], abs(point[0, column] - limit) / 2)
    return np.asarray(np.maximum(move, compute_step_sizes(point)))


def _compute_step_responses(transition: Doubles, inputs: Doubles, period_count: int) -> Doubles:
    """Stops early once an unstable response exceeds 1e6 times the inputs."""
    responses = [inputs]
    while len(responses) < max(period_count, 2) and np.abs(responses[-1]).max() < 1e6 * np.abs(inputs).max():
        responses.append(transition @ responses[-1] + inputs)
    return np.array(responses)
