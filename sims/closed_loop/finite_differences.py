"""Derivatives of one period of any simulator, by finite differences over the batch."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...plant.errors import InputError
from ...plant.parsing.field_types import compute_width
from ...plant.scenario.root_model import Scenario
from ..memory_limit import require_buffer_size
from ..simulator import Doubles, Physics
from ..simulator_factory import get_backend, select_derivative_simulator
from ..stage import SimulationStage
from .cost import CostFunction
from .output_equations import Scope
from .randomization import EpisodeStarts, build_nominal_episode

_STEP_FLOOR = 0.01


class DerivativeError(InputError):
    """The plant has no finite derivative at the requested point."""


@dataclass(frozen=True)
class DifferenceStencil:
    """Arrays are [plants, 1 + columns, ...]: the point itself, then one small step along each column."""

    points: Doubles
    steps: Doubles
    next_state: Doubles
    variables: Doubles
    scope: Scope
    estimator: "JacobianEstimator"

    @cached_property
    @np.errstate(all="ignore")
    def sensors(self) -> Doubles:
        return np.asarray(self.estimator.cost.output_equations.compute_sensors(self.scope))

    @property
    def delay_sources(self) -> Doubles:
        return self.variables[..., self.estimator.list_delay_columns(".source")]

    @property
    def delays_s(self) -> Doubles:
        """[delays]: the duration of each transport delay, at the first plant's point."""
        return self.variables[0, 0, self.estimator.list_delay_columns(".time")]

    def compute_differences(self, values: Doubles) -> Doubles:
        """[plants, outputs, columns]. Entries are NaN or infinite where the plant or `values` are."""
        with np.errstate(all="ignore"):
            return np.asarray((values[:, 1:] - values[:, :1]).swapaxes(1, 2) / self.steps[:, None])

    def compute_jacobian(self, values: Doubles) -> Doubles:
        """[plants, outputs, columns]. Raises DerivativeError unless every entry is finite."""
        slopes = self.compute_differences(values)
        if np.isfinite(slopes).all():
            return slopes
        plant, _, column = np.argwhere(~np.isfinite(slopes))[0]
        scenario, physics = self.estimator.scenario, self.estimator.physics
        names = [*physics.starts, *scenario.actuators, *scenario.disturbances, *physics.delays]
        point = [f"{name} = {value:.4g}" for name, value in zip(names, self.points[plant, 0], strict=True)]
        has_value = np.isfinite(values[plant, 0]).all()
        subject = f"derivative with respect to {names[column]}" if has_value else "value"
        message = f"has no finite {subject} at {', '.join(point[:12])}; "
        message += "look for a root or logarithm of a negative number, or a division by zero"
        raise DerivativeError(str(scenario.make_error(("plant",), message)))


def compute_step_sizes(point: Doubles, floor: Doubles | float = _STEP_FLOOR) -> Doubles:
    return 1e-6 * np.maximum(np.abs(point), floor)


class JacobianEstimator:
    """A point's columns are the state, the inputs, and the output of each transport delay."""

    def __init__(
        self, scenario: Scenario, physics: Physics, stage: SimulationStage, plant_count: int
    ) -> None:
        self.scenario, self.physics = scenario, physics
        self.cost = CostFunction(scenario, physics)
        self.state_count = len(physics.starts)
        self.input_count = len(scenario.actuators) + len(scenario.disturbances)
        self.column_count = self.state_count + self.input_count + len(physics.delays)
        require_buffer_size(scenario, ("plant",), plant_count, self.column_count**2, "partial derivatives")
        self.input_columns = slice(self.state_count, self.state_count + self.input_count)
        self.dynamic_columns = np.delete(np.arange(self.column_count), self.input_columns)  # All the others.
        # A quantity that is small in its unit, such as 1e-9 mol/L, needs a proportionally small step.
        magnitudes = np.zeros(self.column_count)
        if not scenario.plant.model:
            magnitudes[: self.state_count] = np.abs(build_nominal_episode(scenario, physics).state[0])
        magnitudes[self.input_columns] = list(map(compute_width, scenario.input_ranges))
        self._step_floor = np.where(magnitudes > 0, np.minimum(magnitudes, _STEP_FLOOR), _STEP_FLOOR)
        backend = get_backend(select_derivative_simulator(scenario, stage.simulator))
        timing, point_count = stage.compute_timing(scenario), plant_count * (1 + self.column_count)
        self._smooth_simulator = backend.create_simulator(physics, point_count, timing, smooth=True)
        self._start_simulator = backend.create_simulator(physics, plant_count, timing)

    def list_delay_columns(self, suffix: str = "") -> list[int]:
        return [self.physics.variables.index(name + suffix) for name in self.physics.delays]

    def build_start_point(self, episodes: EpisodeStarts) -> Doubles:
        simulator = episodes.reset_simulator(self._start_simulator)
        return np.hstack([simulator.state, episodes.inputs, simulator.read()[:, self.list_delay_columns()]])

    def evaluate_stencil(
        self, parameters: Doubles, point: Doubles, steps: Doubles | None = None
    ) -> DifferenceStencil:
        """Steps backward along any column whose forward step leaves the domain of the equations."""
        steps = compute_step_sizes(point, self._step_floor) if steps is None else steps
        stencil = self._simulate_steps(parameters, point, steps)
        is_finite = np.isfinite(stencil.next_state.sum(axis=-1) + stencil.variables.sum(axis=-1))
        is_outside_domain = is_finite[:, :1] & ~is_finite[:, 1:]
        if is_outside_domain.any():
            return self._simulate_steps(parameters, point, np.where(is_outside_domain, -steps, steps))
        return stencil

    @np.errstate(all="ignore")
    def _simulate_steps(self, parameters: Doubles, point: Doubles, steps: Doubles) -> DifferenceStencil:
        points = point[:, None] + np.eye(1 + self.column_count, self.column_count, -1) * steps[:, None]
        state, held_inputs = np.hsplit(points.reshape(-1, self.column_count), [self.state_count])
        repeated_parameters = np.repeat(parameters, 1 + self.column_count, axis=0)
        simulator = self._smooth_simulator
        simulator.reset(np.arange(len(state)), repeated_parameters, state, held_inputs)
        variables = simulator.step(held_inputs[:, None]).reshape(*points.shape[:2], -1)
        next_state = np.where(simulator.diverged[:, None], np.nan, simulator.state)
        inputs, next_state = points[..., self.state_count :], next_state.reshape(*points.shape[:2], -1)
        scope = self.cost.output_equations.build_scope(parameters[:, None], inputs, variables)
        return DifferenceStencil(points, steps, next_state, variables, scope, self)
