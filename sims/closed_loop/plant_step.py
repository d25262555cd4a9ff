"""One period of the closed loop as pure functions: instruments, plant, cost and limits, then a controller."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...deploy.control.array_backend import AngleWrapper, Array
from .cost import CostFunction
from .instruments import InstrumentBank, InstrumentState
from .limit_penalty import LimitPenalty
from .numpy_backend import SIMULATION, SimulationBackend, Tree


class PlantState(NamedTuple):
    """Between two periods. Arrays are [plants, ...]. A diverged plant has no cost, errors or truth."""

    parameters: Array
    simulator: Any  # Has the fields `state`, `variables` and `diverged`.
    actuators: InstrumentState
    sensors: InstrumentState
    stored: Array
    diverged: Array
    # The period that has ended.
    applied: Array
    inputs: Array  # The mean of each delivered command and each disturbance.
    truth: Array
    errors: Array
    cost_terms: Array
    cost: Array
    # The period that begins.
    measured: Array
    setpoint: Array
    changed: Array  # Per goal: whether its target is new.
    disturbances: Array
    start_errors: Array  # Against the new setpoint.
    excess: Array  # As `LimitPenalty.evaluate_limits` returns them.
    tripped: Array


class PeriodInputs(NamedTuple):
    """What is sampled ahead for one period."""

    cost_setpoint: Array  # At its end, before any new target.
    setpoint: Array  # This and the next two are for the following period.
    changed: Array
    disturbances: Array
    actuator_noise: Array | None
    sensor_noise: Array | None


class Dynamics(Protocol):
    def advance_period(self, memory: Any, inputs: Array, trace: bool, context: Any) -> tuple[Any, Array]:
        """As `Simulator.step`, on `PlantState.simulator`. `context` is what the agent passes on."""


class Agent(Protocol):
    @property
    def is_pure(self) -> bool:
        """Whether `select_command` runs on any array backend and has no side effects."""

    def select_command(
        self, state: PlantState, memory: Tree, agent_inputs: Tree
    ) -> tuple[Array, Tree, Tree, Tree]:
        """Returns the command, the context for the dynamics, the next memory, and what to record."""


class ExtraGain(NamedTuple):
    """delivered = clip(pivot + gain * (command - pivot), low, high)"""

    gain: Array  # [plants, 1]
    pivot: Array
    low: Array
    high: Array


@dataclass(frozen=True)
class PlantStep:
    dynamics: Dynamics
    actuator_bank: InstrumentBank
    sensor_bank: InstrumentBank
    cost: CostFunction
    limits: LimitPenalty
    wrap_angles: AngleWrapper
    sensor_midpoints: Array | None  # None if no sensor wraps.
    extra_gain: ExtraGain | None = None
    backend: SimulationBackend = SIMULATION

    def __call__(self, state: PlantState, inputs: PeriodInputs, command: Array, context: Tree) -> PlantState:
        xp, cost, outputs = self.backend.xp, self.cost, self.cost.output_equations
        actuators, series = self._compute_plant_inputs(state, command.astype(float), inputs.actuator_noise)
        is_traced, mean_inputs = self.sensor_bank.needs_substeps, series.mean(axis=1)
        simulator, trace = self.dynamics.advance_period(state.simulator, series, is_traced, context)
        scope = outputs.build_scope(state.parameters, mean_inputs, simulator.variables)
        truth = outputs.compute_sensors(scope)
        goal_values = cost.compute_goal_values(scope, truth, inputs.cost_setpoint)
        errors = cost.compute_errors(goal_values, inputs.cost_setpoint)
        stored = cost.compute_store_values(scope)
        terms = cost.compute_terms(scope, errors, command - state.applied, state.stored - stored)
        total, readings = (terms * cost.weights).sum(axis=1), truth[:, None]
        if is_traced:
            readings = outputs.compute_sensors(outputs.build_scope(state.parameters[:, None], series, trace))
        diverged = state.diverged | simulator.diverged | ~xp.isfinite(total + truth.sum(axis=1))
        if not self.backend.is_known_true(~diverged):
            total, readings = xp.where(diverged, 0, total), xp.where(diverged[:, None, None], 0, readings)
            terms, errors, truth = (xp.where(diverged[:, None], 0, part) for part in (terms, errors, truth))
        sensors, readings = self.sensor_bank.apply_dynamics(state.sensors, readings)
        ended = (command, mean_inputs, truth, errors, terms, total)
        begun = self.begin_period(sensors, readings[:, -1], goal_values, inputs)
        return PlantState(state.parameters, simulator, actuators, sensors, stored, diverged, *ended, *begun)

    def begin_period(
        self, sensors: InstrumentState, readings: Array, goal_values: Array, inputs: PeriodInputs
    ) -> tuple[Array, ...]:
        """The fields of `PlantState` from `measured` on."""
        measured = self.sensor_bank.apply_measurement_errors(sensors, readings, inputs.sensor_noise)
        if self.sensor_midpoints is not None:
            measured = self.sensor_midpoints + self.wrap_angles(measured - self.sensor_midpoints)
        measured, setpoint = measured.astype(np.float32), inputs.setpoint.astype(np.float32)
        errors = self.cost.compute_errors(goal_values, inputs.setpoint)
        errors = self.backend.xp.where(self.backend.xp.isfinite(errors), errors, 0)
        limits = self.limits.evaluate_limits(measured, setpoint)
        return measured, setpoint, inputs.changed, inputs.disturbances, errors, *limits

    def _compute_plant_inputs(
        self, state: PlantState, command: Array, noise: Array | None
    ) -> tuple[InstrumentState, Array]:
        """[plants, substeps or 1, inputs]: the delivered commands, then the disturbances."""
        xp = self.backend.xp
        if self.extra_gain:
            gain, pivot, low, high = self.extra_gain
            command = xp.where(gain == 1, command, xp.clip(pivot + gain * (command - pivot), low, high))
        demand = self.actuator_bank.apply_measurement_errors(state.actuators, command, noise)
        actuators, series = self.actuator_bank.apply_dynamics(state.actuators, demand[:, None])
        disturbances = state.disturbances[:, None] + xp.zeros((series.shape[1], 1))
        return actuators, xp.concat([series, disturbances], axis=-1)


def run_periods(
    backend: SimulationBackend,
    step_plant: Callable[[PlantState, PeriodInputs, Array, Tree], PlantState],
    fields: tuple[str, ...],
    agent: Agent,
    carry: tuple[PlantState, Tree],
    inputs: tuple[PeriodInputs, Tree],
) -> tuple[tuple[PlantState, Tree], tuple[dict[str, Array], Tree]]:
    """The closed loop. `carry` is the plant's state and the agent's memory; `inputs` has a row per period.

    Returns the last `carry`, then by period the `fields` of the state that ends it and the agent's record.
    """

    def run_period(carry: tuple[PlantState, Tree], row: tuple[PeriodInputs, Tree]) -> tuple[Tree, Tree]:
        (state, memory), (period_inputs, agent_inputs) = carry, row
        command, context, memory, record = agent.select_command(state, memory, agent_inputs)
        state = step_plant(state, period_inputs, command, context)
        return (state, memory), ({name: attrgetter(name)(state) for name in fields}, record)

    return backend.scan(run_period, carry, inputs, len(inputs[0].setpoint))
