"""The training ranges after a refit: shifted to the equipment's values, and never narrower than before."""

from dataclasses import replace

import numpy as np

from ...plant.parsing.field_types import Span, compute_midpoint, compute_width
from ..fitting.estimation import Estimate
from ..fitting.uncertainty import FittedValue, ParameterUncertainty, estimate_uncertainty
from .candidate_parameters import Refitter

# A range with a larger high / low is an operating range, such as a load, so it is extended and not shifted.
_MAX_TOLERANCE_RATIO = 2.0
_MIN_MARGIN_FRACTION = 0.1
_MAX_BIAS_FRACTION = 0.1  # Of an actuator's range.


def shift_ranges(refitter: Refitter, estimate: Estimate) -> ParameterUncertainty:
    """Return the uncertainty of `estimate`, with each `vary` derived from the trained range."""
    uncertainty = estimate_uncertainty(estimate, len(refitter.logs))
    for name, fitted in uncertainty.values.items():
        if not (target := estimate.targets[name]).is_nuisance:
            vary = _shift_range(refitter, name, fitted, target.bounds)
            uncertainty.values[name] = replace(fitted, vary=vary)
    return uncertainty


def _shift_range(refitter: Refitter, name: str, fitted: FittedValue, search_bounds: Span) -> Span:
    (low, high), value = refitter.get_trained_range(name), fitted.value
    layout, is_inside, has_one_sign = refitter.trained_layout, low <= value <= high, low * high > 0
    is_tolerance = has_one_sign and 1 / _MAX_TOLERANCE_RATIO <= low / high <= _MAX_TOLERANCE_RATIO
    if not (parameter := layout.scenario.parameters.get(name)):  # An instrument setting.
        if is_inside or value < search_bounds[1] / 1000:
            value = float(np.clip(value, low, high))
        else:
            half_width = max((high - low) / 2, _MIN_MARGIN_FRACTION * value)
            low, high = value - half_width, value + half_width
    elif low == high:
        low, high = fitted.vary
    elif is_inside and fitted.standard_error > high - low:
        pass  # The trained range is more informative than the recordings.
    elif parameter.fit or isinstance(parameter.vary, float) or is_tolerance:
        nominal = layout.physics.nominal[name] if parameter.fit else compute_midpoint((low, high))
        low, high = (end * value / nominal if has_one_sign else end + value - nominal for end in (low, high))
    elif not is_inside:
        margin = _MIN_MARGIN_FRACTION * (high - low)
        low, high = min(low, value - margin), max(high, value + margin)
    log_values = fitted.by_log if len(fitted.by_log) > 1 and low < high else []
    floor, ceiling = min(search_bounds[0], value), max(search_bounds[1], value)
    return max(min(low, value, *log_values), floor), min(max(high, value, *log_values), ceiling)


def expand_ranges(
    refitter: Refitter, estimate: Estimate, uncertainty: ParameterUncertainty, factor: float
) -> ParameterUncertainty:
    """For an unreliable fit, scale each range by `factor` and extend it to include the trained range."""
    values = {}
    for name, fitted in uncertainty.values.items():
        low, high = (fitted.value + factor * (end - fitted.value) for end in fitted.vary)
        low = max(low, fitted.vary[0] / 2) if fitted.vary[0] >= 0 else low
        high = min(high, fitted.vary[1] / 2) if fitted.vary[1] <= 0 else high
        (trained_low, trained_high), target = refitter.get_trained_range(name), estimate.targets[name]
        vary = min(max(low, target.bounds[0]), trained_low), max(min(high, target.bounds[1]), trained_high)
        values[name] = fitted if target.is_nuisance else replace(fitted, vary=vary)
    return replace(uncertainty, values=values)


def compute_bias_ranges(refitter: Refitter, estimate: Estimate) -> dict[str, Span]:
    """Return, by key path, actuator bias ranges whose effect on the sensors covers the excess error."""
    max_biases = {
        f"actuators.{name}.bias": _MAX_BIAS_FRACTION * compute_width(actuator.range)
        for name, actuator in refitter.trained_layout.scenario.actuators.items()
        if not actuator.levels
    }
    value_rows = estimate.build_rows(1 + len(max_biases))
    for trial, (path, max_bias) in zip(value_rows[1:], max_biases.items(), strict=True):
        trial[:, estimate.layout.settings[path].slot] += max_bias / 10
    effect = 10 * estimate.problem.compute_rms_effect(value_rows)
    error = estimate.excess_error * estimate.problem.signal_std
    fraction = min(float(np.max(2 * error[effect > 0] / effect[effect > 0], initial=0)), 1)
    trained_ranges = {path: refitter.get_trained_range(path) for path in max_biases}
    return {
        path: (low - fraction * max_biases[path], high + fraction * max_biases[path])
        for path, (low, high) in trained_ranges.items()
    }
