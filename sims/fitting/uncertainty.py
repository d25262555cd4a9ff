"""Standard errors and identifiability of the fitted values, and the `vary` ranges to train on."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu

from ...plant.parsing.field_types import Span, compute_width
from ..simulator import Doubles
from .decision_variables import FitTarget
from .estimation import Estimate
from .least_squares import LeastSquaresProblem
from .stiction_estimation import estimate_stiction
from .windows import select_log_windows

# Minimum half-width of `vary`, relative to the value: runs differ by far more than one fit's standard error.
SINGLE_LOG_VARY_FRACTION, MULTI_LOG_VARY_FRACTION = 0.2, 0.1
_MAX_NARROWING_FACTOR = 4.0
_PER_LOG_PRIOR_STD = 0.25  # Of one log's value around the joint value, relative to its magnitude.
# Fraction of `signal_std`. Fitting far smaller errors would cause large, mutually cancelling changes.
_MIN_BIAS_FRACTION = 0.1
_HUNTING_RELATIVE_ERROR = 0.25  # Of a stiction size that is estimated from the hunting amplitude.
# A value is confounded with others if its relative standard error and marginal / conditional exceed these.
_MAX_RELATIVE_ERROR, _MAX_ERROR_INFLATION = 0.2, 5.0


@dataclass(frozen=True)
class FittedValue:
    value: float
    standard_error: float
    vary: Span
    by_log: list[float]
    at_bound: bool


@dataclass(frozen=True)
class ParameterUncertainty:
    values: dict[str, FittedValue]
    indistinguishable: list[list[str]]  # Groups that are identifiable only in combination.
    undetermined: list[str]  # Values that are not identifiable.
    rmse_by_log: Doubles  # [logs, sensors], with each log's own values.

    def list_bound_warnings(self, range_name: str) -> list[str]:
        values = {name: fitted.value for name, fitted in self.values.items() if fitted.at_bound}
        return [f"{name} ended at {values[name]:.4g}, the edge of its {range_name}" for name in values]


def estimate_uncertainty(estimate: Estimate, log_count: int) -> ParameterUncertainty:
    layout, space, targets = estimate.layout, estimate.problem.space, estimate.targets
    indices = [space.index_by_key[target.get_key(0)] for target in targets.values()]
    hessian = estimate.problem.build_normal_equations(estimate.vector)[0]
    unit_vectors = np.zeros((len(estimate.vector), len(indices)))
    unit_vectors[indices, np.arange(len(indices))] = 1
    covariance = splu(hessian).solve(unit_vectors)[indices]
    slopes, scaled_std = space.compute_slopes(estimate.vector)[indices], np.sqrt(np.abs(np.diag(covariance)))
    # `vary` uses the conditional error: independent draws of correlated values would give impossible plants.
    marginal_std, conditional_std = scaled_std * slopes, hessian.diagonal()[indices] ** -0.5 * slopes
    by_log, rmse = zip(*(_refit_log(estimate, index, log_count) for index in range(log_count)), strict=True)
    log_values = np.array(by_log).T
    centres = [
        float(values.mean()) if target.is_per_log else estimate.values[target.slot, None]
        for target, values in zip(targets.values(), log_values, strict=True)
    ]
    fraction = MULTI_LOG_VARY_FRACTION if log_count > 1 else SINGLE_LOG_VARY_FRACTION
    min_half_widths = _compute_min_half_widths(estimate, centres, fraction)
    fitted, magnitudes = {}, np.empty(len(targets))
    for column, (name, target) in enumerate(targets.items()):
        value, half_width, values = centres[column], min_half_widths[column], log_values[column]
        if (parameter := layout.scenario.parameters.get(name)) and isinstance(parameter.vary, float):
            half_width = parameter.vary * abs(value)
        half_width = max(half_width, min(2 * conditional_std[column], _compute_magnitude(value, target) / 2))
        # The expected distance from the extreme of uniform samples to the end of their range.
        margin = np.ptp(values) / max(log_count - 1, 1)
        low = max(min(value - half_width, values.min() - margin), target.bounds[0])
        high = min(max(value + half_width, values.max() + margin), target.bounds[1])
        if target.bounds[0] > 0:
            low = max(low, min(values.min(), value) / 2)
        at_bound = any(np.isclose(value, bound, rtol=1e-4) for bound in target.bounds if bound)
        error, is_stiction = float(marginal_std[column]), target.slot in layout.loop_stiction_slots
        if is_stiction and (size := estimate_stiction(estimate, target.slot)) is not None:
            value, error, values[:] = size, _HUNTING_RELATIVE_ERROR * size, size
            low, high = np.clip([size - 2 * error, size + 2 * error], *target.bounds)
        if target.is_nuisance:
            (low, high), at_bound = target.bounds, False
        fitted[name] = FittedValue(value, error, (float(low), float(high)), values.tolist(), at_bound)
        magnitudes[column] = _compute_magnitude(value, target, min_fraction=0.02)
    has_no_effect = conditional_std > 2 * _MAX_RELATIVE_ERROR * magnitudes
    is_confounded = (marginal_std > _MAX_RELATIVE_ERROR * magnitudes) & ~has_no_effect
    is_confounded &= marginal_std > _MAX_ERROR_INFLATION * conditional_std
    is_correlated = np.abs(covariance / np.outer(scaled_std, scaled_std)) > 0.8
    labels = connected_components(is_correlated & is_confounded[:, None] & ~has_no_effect, directed=False)[1]
    names, group_sizes = np.array(list(targets)), np.bincount(labels)
    groups = [names[labels == label].tolist() for label in np.flatnonzero(group_sizes > 1)]
    is_undetermined = has_no_effect | is_confounded & (group_sizes[labels] == 1)
    is_undetermined &= [not target.is_nuisance for target in targets.values()]
    return ParameterUncertainty(fitted, groups, names[is_undetermined].tolist(), np.array(rmse))


def _compute_min_half_widths(estimate: Estimate, centres: list[float], fraction: float) -> Doubles:
    """Return `fraction` of each value, reduced if all together move a sensor by more of its logged range."""
    value_rows, half_widths, step = estimate.build_rows(1 + len(centres)), np.zeros(len(centres)), 0.1
    for index, (value, target) in enumerate(zip(centres, estimate.targets.values(), strict=True)):
        half_widths[index] = 0 if target.is_nuisance else fraction * _compute_magnitude(value, target)
        change = step * half_widths[index]
        value_rows[1 + index, :, target.slot] += change if value + change < target.bounds[1] else -change
    effect = estimate.problem.compute_rms_effect(value_rows) / step
    logged_range = np.ma.masked_invalid(estimate.problem.simulation.readings).ptp(axis=0).filled(0)
    narrowing = np.max(effect[logged_range > 0] / (fraction * logged_range[logged_range > 0]), initial=1)
    return np.asarray(half_widths / min(narrowing, _MAX_NARROWING_FACTOR))


def _compute_magnitude(value: float, target: FitTarget, min_fraction: float = 0.0) -> float:
    """Return abs(value), capped at the bounds' width because of offset scales such as kelvin.

    A value that can be 0 counts as at least `min_fraction` of that width.
    """
    width = compute_width(target.bounds)
    return max(min(abs(value), width), min_fraction * width * (target.bounds[0] <= 0))


def _refit_log(estimate: Estimate, log_index: int, log_count: int) -> tuple[Doubles, Doubles]:
    """Return the targets' values for one log, with a prior at the joint values, and that log's RMSE."""
    problem, values, vector = estimate.problem, estimate.values, estimate.vector
    targets = {target.get_key(log_index): target for target in estimate.targets.values()}
    if log_count > 1:
        problem = LeastSquaresProblem(estimate.layout, select_log_windows(problem.windows, log_index))
        problem.prior_mean = vector = problem.space.pack_values(values)
        for key, target in targets.items():
            problem.set_prior_std(key, _PER_LOG_PRIOR_STD * _compute_magnitude(values[key], target, 0.01))
        for _ in range(2):
            problem.update_weights(vector, _MIN_BIAS_FRACTION)
            vector = problem.minimize_cost(vector, 20)
        values = problem.space.unpack_vector(vector)
    return np.array([values[key] for key in targets]), problem.compute_rmse(vector)
