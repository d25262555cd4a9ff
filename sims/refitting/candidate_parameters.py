"""Selects the values that may differ on the equipment, without `fit` marks, and estimates them."""

from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np
from scipy.sparse.linalg import spsolve

from ...plant.log_loader import Log
from ...plant.parsing.field_types import Span, compute_midpoint, compute_width
from ...plant.scenario.root_model import Scenario
from ..fitting.decision_variables import find_fit_targets
from ..fitting.estimation import (
    Estimate,
    build_layout,
    build_segments,
    can_run_free,
    compute_min_window_s,
    estimate_parameters,
    estimate_with_refinement,
)
from ..fitting.least_squares import LeastSquaresProblem
from ..fitting.parameter_layout import ParameterLayout
from ..fitting.scenario_changes import apply_staged_changes
from ..fitting.thresholds import MAX_EXPLAINED_ERROR, NEGLIGIBLE_ERROR
from .model_values import add_model_parameters

# In scaled units: around the trained values, and of one log's values around the mean over all logs.
_PRIOR_STD, _PER_LOG_PRIOR_STD = 0.5, 0.15
_MAX_CHANGE_FACTOR = 10.0  # Of a trained value, up or down.
_MAX_EXTRA_DELAY_FRACTION = 0.1  # Of the episode length.
_MAX_EXTRA_STICTION_FRACTION = 0.1  # Of the actuator's range.
# Minimum ratio of two misfits to prefer the smaller: if error beyond noise remains, and if none does.
MIN_MISFIT_RATIO, _MIN_NOISE_ONLY_MISFIT_RATIO = 2.5, 1.1
_MAX_FREED_COUNT, _MAX_COST_RATIO = 4, 0.8  # A constant is freed only if it reduces the cost to this ratio.
_MAX_PER_LOG_MISFIT_RATIO = 0.6  # Per-log values are used only if they reduce the misfit to this ratio.


class Refitter:
    def __init__(self, scenario: Scenario, logs: list[Log]) -> None:
        self.scenario, self.logs, self._is_per_log = scenario, logs, False
        self._extended_scenario = add_model_parameters(scenario)
        self.trained_layout = layout = build_layout(self._extended_scenario, logs)
        # Search bounds, by parameter name or by the setting's key path.
        self._uncertain: dict[str, Span] = {}  # Always fitted: varied or marked values, and actuator timing.
        self._constants: dict[str, Span] = {}  # Fitted only by `refit_constants`.
        for name, parameter in layout.scenario.parameters.items():
            trained_range = layout.physics.bounds[name]
            if bounds := _compute_search_bounds(trained_range, parameter.fit):
                is_uncertain = parameter.fit or compute_width(trained_range)
                (self._uncertain if is_uncertain else self._constants)[name] = bounds
        actuators = scenario.actuators
        for path, (_, (low, high), bounds) in layout.settings.items():
            section, name, key = path.rsplit(".", 2)
            is_fitted_signal = section != "plant.loops" and name not in layout.disturbance_sensors.values()
            if bounds:
                self._uncertain[path] = min(bounds[0], low), max(bounds[1], high)
            elif key in ("delay", "lag") and is_fitted_signal:
                max_delay_s = high + _MAX_EXTRA_DELAY_FRACTION * scenario.episode_step_count * scenario.period
                candidates = self._uncertain if section == "actuators" else self._constants
                candidates[path] = 0, max_delay_s / (1 if key == "delay" else 2)
            elif section == "actuators" and key in ("stiction", "backlash") and not actuators[name].levels:
                max_increase = _MAX_EXTRA_STICTION_FRACTION * compute_width(actuators[name].range)
                self._constants[path] = 0, high + max_increase

    def get_trained_range(self, name: str) -> Span:
        setting = self.trained_layout.settings.get(name)
        return setting.declared_range if setting else self.trained_layout.physics.bounds[name]

    def estimate_uncertain_values(self, logs: list[Log]) -> Estimate:
        return _estimate_from_two_starts(self._build_layout(self._uncertain), logs)

    def estimate_joint_or_per_log(self) -> Estimate:
        """Fit one plant to all logs, unless per-log values fit much better, as with different loads."""
        joint = self.estimate_uncertain_values(self.logs)
        if len(self.logs) == 1 or joint.excess_error.max() < NEGLIGIBLE_ERROR:
            return joint
        self._is_per_log = True
        per_log = self.estimate_uncertain_values(self.logs)
        self._is_per_log = per_log.misfit < _MAX_PER_LOG_MISFIT_RATIO * joint.misfit
        return per_log if self._is_per_log else joint

    def estimate_in_windows(self, window_s: float | None = None) -> Estimate:
        """In a long free run, a controller's rejection of an unlogged disturbance biases the gain low."""
        segments = build_segments(layout := self._build_layout(self._uncertain), self.logs)
        return estimate_with_refinement(layout, segments, window_s or compute_min_window_s(layout, segments))

    def is_inconclusive(self, estimate: Estimate) -> bool:
        """Whether `estimate` is outside the trained ranges although values inside them fit about as well.

        An unlogged, time-varying disturbance can compensate for almost any value, and in closed loop it
        biases the estimate towards a slower plant.
        """
        layout, is_unlogged = estimate.layout, np.isnan(estimate.problem.windows[0].segment.inputs[0])
        if layout.knots.keys().isdisjoint(compress(layout.input_names, is_unlogged)):
            return False
        values = compute_mean_values(estimate)
        if all(self._is_near_trained_range(name, values[name]) for name in self._uncertain):
            return False
        ranges = {name: self.get_trained_range(name) for name in self._uncertain}
        layout = self._build_layout({name: ranges[name] for name in ranges if compute_width(ranges[name])})
        in_range = estimate_with_refinement(layout, build_segments(layout, self.logs), estimate.horizon_s)
        min_ratio = MIN_MISFIT_RATIO if estimate.excess_error.any() else _MIN_NOISE_ONLY_MISFIT_RATIO
        is_explained = in_range.excess_error.max() < MAX_EXPLAINED_ERROR
        return bool(is_explained and in_range.misfit < min_ratio * estimate.misfit)

    def refit_constants(self, estimate: Estimate) -> Estimate:
        """Add to the fit, by forward selection, the constants that explain most of the remaining error."""
        # Short windows hide model error, so there any excess error counts.
        if estimate.excess_error.max() <= (NEGLIGIBLE_ERROR / 3 if np.isinf(estimate.horizon_s) else 0):
            return estimate
        layout = self._build_layout(self._uncertain | self._constants)
        problem, targets = LeastSquaresProblem(layout, estimate.problem.windows), find_fit_targets(layout)
        problem.error_std, vector = estimate.problem.error_std, problem.space.pack_values(estimate.values)
        frozen = {name: problem.space.index_by_key[targets[name].slot, None] for name in self._constants}
        freed: dict[str, Span] = {}
        while frozen and len(freed) < _MAX_FREED_COUNT:
            hessian, gradient, cost = problem.build_normal_equations(vector)
            free, predicted_decrease = np.setdiff1d(np.arange(len(vector)), list(frozen.values())), {}
            for name, index in frozen.items():
                subset = np.append(free, index)
                step = -spsolve(hessian[subset][:, subset].tocsc(), gradient[subset])
                is_at_bound = step[-1] < 0 and vector[index] - problem.space.low[index] < 1e-4
                predicted_decrease[name] = -(step @ gradient[subset]) * (not is_at_bound)
            trials = {
                name: problem.minimize_cost(vector, 15, [frozen[other] for other in frozen if other != name])
                for name in sorted(predicted_decrease, key=predicted_decrease.__getitem__)[-2:]
            }
            costs = problem.compute_costs(np.array(list(trials.values())))
            if costs.min() > _MAX_COST_RATIO * cost:
                break
            best_name = list(trials)[costs.argmin()]
            freed[best_name] = self._constants[best_name]
            del frozen[best_name]
            # Converge fully, or the next candidate would be credited with the remainder of this decrease.
            vector = problem.minimize_cost(trials[best_name], frozen=list(frozen.values()))
        if not freed:
            return estimate
        guesses = compute_mean_values(Estimate(problem, vector, estimate.horizon_s))
        extended = _estimate_from_two_starts(self._build_layout(self._uncertain | freed, guesses), self.logs)
        return min(estimate, extended, key=lambda candidate: candidate.misfit)

    def regularize_per_log_values(self, estimate: Estimate) -> Estimate:
        """Shrink the values that a single log does not determine towards the mean over all logs."""
        if not self._is_per_log:
            return estimate
        bounds = {name: target.bounds for name, target in estimate.targets.items() if not target.is_nuisance}
        layout = self._build_layout(bounds, compute_mean_values(estimate), _PER_LOG_PRIOR_STD)
        return _estimate_from_two_starts(layout, self.logs)

    def _is_near_trained_range(self, name: str, value: float) -> bool:
        low, high = self.get_trained_range(name)
        tolerance = self.scenario.period / 2 if name.endswith((".delay", ".lag")) else (high - low) / 10
        return low - tolerance <= value <= high + tolerance

    def _build_layout(
        self, fit_bounds: dict[str, Span], guesses: Mapping[str, float] = {}, prior_std: float = _PRIOR_STD
    ) -> ParameterLayout:
        changes: dict[str, Any] = {}
        for name, bounds in fit_bounds.items():
            if setting := self.trained_layout.settings.get(name):
                instrument, key = name.rsplit(".", 1)
                guess = guesses.get(name, compute_midpoint(setting.declared_range))
                changes[name] = max(guess, 1e-6 * bounds[1])  # `find_fit_targets` treats 0 as no guess.
                changes[f"{instrument}.fit.{key}"] = list(bounds)
            else:
                value = guesses.get(name, self.trained_layout.physics.nominal[name])
                changes |= {f"parameters.{name}.fit": list(bounds), f"parameters.{name}.value": value}
                if self._is_per_log and name in self._uncertain:
                    changes[f"parameters.{name}.per_log"] = True
        return build_layout(apply_staged_changes(self._extended_scenario, changes), self.logs, prior_std)


def compute_mean_values(estimate: Estimate) -> dict[str, float]:
    """Return each fit target's mean over the logs."""
    values = estimate.values.items()
    return {
        name: float(np.mean([value for (slot, _), value in values if slot == target.slot]))
        for name, target in estimate.targets.items()
    }


def _estimate_from_two_starts(layout: ParameterLayout, logs: list[Log]) -> Estimate:
    """Start from a short-window fit and from the declared values, as either may reach a local minimum."""
    segments = build_segments(layout, logs)
    windowed = estimate_parameters(layout, segments, compute_min_window_s(layout, segments))
    starts = (windowed, None) if can_run_free(layout, segments) else (windowed,)
    estimates = [estimate_with_refinement(layout, segments, None, warm_start=start) for start in starts]
    return min(estimates, key=lambda estimate: estimate.misfit)


def _compute_search_bounds(trained_range: Span, fit_range: Span | None) -> Span | None:
    """The bounds keep the sign, so that reversed wiring is not fitted as a negative gain."""
    low, high = trained_range
    if low > 0 or high < 0:
        smaller, larger = sorted((low, high), key=abs)
        low, high = sorted((smaller / _MAX_CHANGE_FACTOR, larger * _MAX_CHANGE_FACTOR))
    elif fit_range and low == high:
        return fit_range
    else:
        margin = _MAX_CHANGE_FACTOR / 2 * (high - low)
        low, high = low - margin * (low < 0), high + margin * (high > 0)
    if fit_range:
        low, high = max(low, fit_range[0]), min(high, fit_range[1])
    return (low, high) if low < high else fit_range
