"""Solves for the steady state under fixed inputs, and for the inputs that hold the goals at setpoint."""

import math
from collections.abc import Callable

import numpy as np

from ...plant.parsing.field_types import compute_midpoint
from ...plant.scenario.root_model import Scenario
from ..simulator import Doubles, Flags
from .finite_differences import DifferenceStencil, JacobianEstimator, compute_step_sizes
from .randomization import EpisodeStarts, build_nominal_episode

_MAX_ITERATIONS = 60
_STEADY_TOLERANCE = 1e-6  # Relative to each state's drift scale.
_ROUNDING_ERROR = 1e-14  # Relative error of a state after one period.
_DRIFT_WEIGHT = 1e4  # The weight of the drift relative to the goals' errors.


def solve_steady_state(estimator: JacobianEstimator, episodes: EpisodeStarts) -> tuple[Doubles, Flags]:
    """The equilibrium nearest each episode's start state, and whether the solver converged."""
    is_free = np.isin(np.arange(estimator.column_count), estimator.dynamic_columns)
    start = estimator.build_start_point(episodes)
    scale = estimate_scale(estimator, episodes.parameters, start)
    point = _solve_gauss_newton(estimator, episodes.parameters, start, is_free, scale)
    return point[:, : estimator.state_count], _is_steady(estimator, episodes.parameters, point, scale)


def solve_nominal_operating_point(
    estimator: JacobianEstimator, pinned_values: dict[str, float]
) -> tuple[Doubles, Doubles]:
    """The nominal parameters and the steady point, each [1, n], with the goals at mid-range.

    `pinned_values` overrides a goal's target, or fixes another signal or an actuator.
    """
    episode = build_nominal_episode(estimator.scenario, estimator.physics)
    setpoint = build_nominal_setpoint(estimator.scenario, pinned_values)
    return episode.parameters, _solve_for_setpoint(estimator, episode, setpoint, pinned_values)[0]


def build_nominal_setpoint(scenario: Scenario, pinned_values: dict[str, float]) -> Doubles:
    ranges = scenario.setpoint_ranges.items()
    return np.array([pinned_values.get(name, compute_midpoint(span)) for name, span in ranges])


def solve_operating_point(
    estimator: JacobianEstimator, episodes: EpisodeStarts, targets: Doubles
) -> tuple[EpisodeStarts, Flags]:
    """The steady starts at `targets` [plants, goals], and which converged. Commands are not clipped."""
    profile_channel_count = len(estimator.scenario.setpoint_ranges) - targets.shape[1]
    setpoint = np.pad(targets, ((0, 0), (0, profile_channel_count)))[:, None]
    point, scale = _solve_for_setpoint(estimator, episodes, setpoint, {})
    is_converged = _is_steady(estimator, episodes.parameters, point, scale)
    state, inputs = point[:, : estimator.state_count], point[:, estimator.input_columns]
    return episodes._replace(state=state, inputs=inputs), is_converged


def _solve_for_setpoint(
    estimator: JacobianEstimator, episodes: EpisodeStarts, setpoint: Doubles, pinned_values: dict[str, float]
) -> tuple[Doubles, Doubles]:
    """The least-squares steady point at `setpoint`, and the scale of its columns."""
    scenario, cost = estimator.scenario, estimator.cost
    start = estimator.build_start_point(episodes)
    is_free = np.ones(estimator.column_count, dtype=bool)
    is_free[estimator.state_count + len(scenario.actuators) : estimator.input_columns.stop] = False
    for column, (name, actuator) in enumerate(scenario.actuators.items(), estimator.state_count):
        if name in pinned_values:
            start[:, column], is_free[column] = pinned_values[name], False
        elif not actuator.start and actuator.kind == "value":
            # The gradient is often zero at the safe value, such as a closed valve.
            start[:, column] = compute_midpoint(actuator.range)
    pinned = [name for name in pinned_values if name in cost.signals.names and name not in scenario.goals]
    pinned_columns = list(map(cost.signals.names.index, pinned))
    # A pinned sensor's tolerance is 1% of its range.
    sensor_tolerances = dict(zip(scenario.sensors, 0.01 * scenario.sensor_spans, strict=True))
    tolerances = [*scenario.goal_tolerances, *(sensor_tolerances.get(name, 1.0) for name in pinned)]

    def compute_errors(stencil: DifferenceStencil) -> Doubles:
        goal_values = cost.compute_goal_values(stencil.scope, stencil.sensors, setpoint)
        signals = cost.signals.compute_signals(stencil.sensors, setpoint)
        pinned_errors = signals[..., pinned_columns] - [pinned_values[name] for name in pinned]
        errors = np.dstack([cost.signals.compute_errors(goal_values, setpoint), pinned_errors])
        return np.asarray(errors / tolerances)

    scale = estimate_scale(estimator, episodes.parameters, start)
    return _solve_gauss_newton(estimator, episodes.parameters, start, is_free, scale, compute_errors), scale


def _compute_drift(stencil: DifferenceStencil) -> Doubles:
    """[plants, 1 + columns, states and delays]: the change over one period."""
    next_values = np.concatenate([stencil.next_state, stencil.delay_sources], axis=-1)
    return np.asarray(next_values - stencil.points[..., stencil.estimator.dynamic_columns])


def _compute_drift_slopes(stencil: DifferenceStencil) -> Doubles:
    """Differences within rounding error are set to zero, or the solver would drift along an integrator."""
    slopes = _compute_search_slopes(stencil, _compute_drift(stencil))
    rounding = _ROUNDING_ERROR * np.abs(stencil.points[:, 0, stencil.estimator.dynamic_columns])
    return np.where(np.abs(slopes * stencil.steps[:, None]) > rounding[..., None], slopes, 0)


def _compute_search_slopes(stencil: DifferenceStencil, values: Doubles) -> Doubles:
    """A non-finite slope becomes 0, which freezes its column. `_is_steady` validates the result."""
    return np.nan_to_num(stencil.compute_differences(values), posinf=0, neginf=0)


def _evaluate_stencil(
    estimator: JacobianEstimator, parameters: Doubles, point: Doubles, scale: Doubles
) -> DifferenceStencil:
    return estimator.evaluate_stencil(parameters, point, compute_step_sizes(point, 0.01 * scale))


def estimate_scale(estimator: JacobianEstimator, parameters: Doubles, start: Doubles) -> Doubles:
    """[plants, columns]: a typical magnitude of each column, proportional to the column's unit."""
    scenario, dynamic, scale = estimator.scenario, estimator.dynamic_columns, np.abs(start)
    magnitudes = [max(map(abs, disturbance.range)) for disturbance in scenario.disturbances.values()]
    scale[:, estimator.input_columns] = spans = [*scenario.actuator_spans, *magnitudes]
    if scenario.plant.model:  # A mechanism's states are always SI.
        scale[:, dynamic] = np.maximum(scale[:, dynamic], 1.0)
        return np.where(scale > 0, scale, 1.0)
    stencil = estimator.evaluate_stencil(parameters, start)
    drift, slopes = _compute_drift(stencil), _compute_drift_slopes(stencil)
    transition = slopes[:, :, dynamic] + np.eye(len(dynamic))
    response = np.dstack([slopes[:, :, estimator.input_columns] * spans, np.nan_to_num(drift[:, 0])])
    # Linear step responses by doubling: x[2k] = x[k] + A^k x[k], until an unstable mode has grown tenfold.
    growth = np.abs(np.linalg.eigvals(transition)).max(axis=1)
    for _ in range(math.ceil(math.log2(scenario.horizon_s / scenario.period)) + 1):
        scale[:, dynamic] = np.maximum(scale[:, dynamic], np.abs(response).max(axis=2))
        transition[growth > 10] = 0
        response, transition = response + transition @ response, transition @ transition
        growth = np.minimum(growth, 10) ** 2
    return np.where(scale > 0, scale, 1.0)


def _compute_drift_scale(stencil: DifferenceStencil, scale: Doubles) -> Doubles:
    """[plants, states and delays]: sum over columns j of |d drift / d column j| * magnitude of column j."""
    slopes = _compute_drift_slopes(stencil)
    magnitude = np.maximum(np.abs(stencil.points[:, 0]), scale)
    floor = 1e-7 * magnitude[:, stencil.estimator.dynamic_columns]
    return np.asarray(np.matvec(np.abs(slopes), magnitude) + floor)


def _is_steady(estimator: JacobianEstimator, parameters: Doubles, point: Doubles, scale: Doubles) -> Flags:
    """Each state is compared with its own scale, so the units of the others cannot hide its drift."""
    stencil = _evaluate_stencil(estimator, parameters, point, scale)
    tolerance = _STEADY_TOLERANCE * _compute_drift_scale(stencil, scale)
    return np.asarray((np.abs(_compute_drift(stencil)[:, 0]) <= tolerance).all(axis=1))


@np.errstate(all="ignore")  # A trial outside the domain of the equations is rejected as NaN.
def _solve_gauss_newton(
    estimator: JacobianEstimator,
    parameters: Doubles,
    point: Doubles,
    is_free: Flags,
    scale: Doubles,
    compute_errors: Callable[[DifferenceStencil], Doubles] | None = None,
) -> Doubles:
    """Gauss-Newton on the drift and then the errors, for all plants, damped by Deuflhard's test."""
    stencil, free_scale = _evaluate_stencil(estimator, parameters, point, scale), scale * is_free
    weights = 1 / _compute_drift_scale(stencil, scale)
    if compute_errors:
        # If the goals cannot all be met, zero drift takes priority.
        slopes = _compute_search_slopes(stencil, compute_errors(stencil))
        weights *= _DRIFT_WEIGHT * np.matvec(np.abs(slopes), scale).max(axis=1, initial=1, keepdims=True)

    def linearize_residual(stencil: DifferenceStencil) -> tuple[Doubles, Doubles]:
        residual = _compute_drift(stencil)[:, 0] * weights
        slopes = _compute_drift_slopes(stencil) * weights[..., None]
        if compute_errors:
            errors = compute_errors(stencil)
            residual = np.hstack([residual, errors[:, 0]])
            slopes = np.hstack([slopes, _compute_search_slopes(stencil, errors)])
        return residual, np.linalg.pinv(slopes * free_scale[:, None], rtol=1e-8).astype(np.float64)

    residual, inverse = linearize_residual(stencil)
    damping = np.ones(len(point))
    for _ in range(_MAX_ITERATIONS):
        step = np.matvec(inverse, residual)
        step_norm = np.linalg.norm(step, axis=1)
        if not (step_norm > 1e-9).any():
            break
        trial = point - damping[:, None] * np.nan_to_num(step) * free_scale
        new_residual, new_inverse = linearize_residual(_evaluate_stencil(estimator, parameters, trial, scale))
        is_improved = np.linalg.norm(np.matvec(inverse, new_residual), axis=1) < step_norm
        for current, updated in ((point, trial), (residual, new_residual), (inverse, new_inverse)):
            current[is_improved] = updated[is_improved]
        damping = np.where(is_improved, np.minimum(2 * damping, 1), damping / 3)
    return point
