"""Refits a trained scenario to recordings, and returns a scenario to train on or a reason for rejection."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from ...deploy.commissioning.wiring_faults import WiringFault
from ...plant.fit_types import SensorScores
from ...plant.log_loader import Log
from ...plant.parsing.field_types import Span, compute_midpoint, compute_width
from ...plant.progress import ProgressCallback, ignore_progress
from ...plant.refit_types import ModelDifference, RefitSummary, RefittedParameter, WiringFaultSummary
from ...plant.scenario.root_model import Scenario
from ...plant.scenario.signals import Sensor
from ..fitting.decision_variables import FitTarget
from ..fitting.estimation import Estimate
from ..fitting.scenario_changes import apply_staged_changes, build_fitted_changes, round_significant
from ..fitting.thresholds import MAX_COVERABLE_ERROR, MAX_EXPLAINED_ERROR, NEGLIGIBLE_ERROR
from ..fitting.uncertainty import FittedValue, ParameterUncertainty
from ..fitting.validation import LogComparison, compare_logs, score_comparisons
from .candidate_parameters import Refitter
from .miswiring import find_wiring_faults
from .model_differences import iter_model_differences
from .ranges import compute_bias_ranges, expand_ranges, shift_ranges

_SMALL_ERROR_RATIO = 0.05  # Of the sensor's range. Such an error is exempt from `MAX_COVERABLE_ERROR`.
_WIDENING_FACTORS = (1.5, 2.25, 3.5)
_INCONCLUSIVE_REASON = (
    "the recordings cannot tell the equipment from a plant that was trained for, because the disturbances "
    "that they lack could explain any difference. Keep the running policy, or record those "
    "too, or more setpoint changes"
)


@dataclass(frozen=True)
class RefitOutcome:
    scenario: Scenario | None  # None if the refit was rejected.
    reasons: list[str] = field(default_factory=list)  # For the rejection.
    wiring_faults: list[WiringFault] = field(default_factory=list)
    differences: list[ModelDifference] = field(default_factory=list)
    parameters: dict[str, RefittedParameter] = field(default_factory=dict)
    comparisons: dict[str, LogComparison] = field(default_factory=dict)  # By log name.
    scores: SensorScores | None = None
    is_explained: bool = False
    warnings: list[str] = field(default_factory=list)

    def build_summary(self) -> RefitSummary:
        return {
            "mistakes": [cast(WiringFaultSummary, fault._asdict()) for fault in self.wiring_faults],
            "differences": self.differences,
            "parameters": self.parameters,
            "fit": self.scores or {},
            "explained": self.is_explained,
            "warnings": self.warnings,
        }


def refit_scenario(
    scenario: Scenario, logs: list[Log], progress: ProgressCallback = ignore_progress
) -> RefitOutcome:
    progress("refit", 0, "the uncertain parameters")
    refitter = Refitter(scenario, logs)
    estimate = refitter.estimate_joint_or_per_log()
    if refitter.is_inconclusive(estimate):
        return RefitOutcome(None, [_INCONCLUSIVE_REASON])
    progress("refit", 0.3, "the wiring")
    if faults := find_wiring_faults(refitter, estimate):
        return RefitOutcome(None, [", or else ".join(fault.text for fault in faults)], faults)
    progress("refit", 0.6, "the constant parameters")
    estimate = refitter.regularize_per_log_values(refitter.refit_constants(estimate))
    progress("refit", 0.9, "the new ranges")
    uncertainty = shift_ranges(refitter, estimate)
    excess_errors = estimate.compute_excess_error(np.sqrt(np.mean(uncertainty.rmse_by_log**2, axis=0)))
    if (excess_error := excess_errors.max()) < MAX_EXPLAINED_ERROR:
        outcome = _build_outcome(refitter, estimate, uncertainty, {})
        # At the start of a short window the band has no width, so it excludes even negligible errors.
        if outcome.is_explained or excess_error < NEGLIGIBLE_ERROR:
            return replace(outcome, is_explained=True)
    name, sensor = list(scenario.sensors.items())[excess_errors.argmax()]
    error = excess_error * estimate.problem.signal_std[excess_errors.argmax()]
    amount = f"{error:.2g} {sensor.unit}".strip()
    cause = f"no parameter values explain the recordings: the best miss {name} by {amount}"
    if not (excess_error < MAX_COVERABLE_ERROR or error < _SMALL_ERROR_RATIO * compute_width(sensor.range)):
        return RefitOutcome(None, [f"{cause}. Check the tags, their units, and the scenario's plant"])
    estimate = refitter.estimate_in_windows()
    uncertainty, biases = shift_ranges(refitter, estimate), compute_bias_ranges(refitter, estimate)
    for factor in _WIDENING_FACTORS:
        widened = expand_ranges(refitter, estimate, uncertainty, factor)
        outcome = _build_outcome(refitter, estimate, widened, biases)
        remedy = f"ranges at least {factor:g} times as wide{' and a bias on each actuator' if biases else ''}"
        if outcome.scores and (outcome.is_explained or excess_error < MAX_EXPLAINED_ERROR):
            coverage = min(outcome.scores["inside_band"].values())
            warning = f"{cause}. Training uses {remedy}, which hold {coverage:.0%} of the readings"
            return replace(outcome, is_explained=False, warnings=[warning, *outcome.warnings])
    return RefitOutcome(None, [f"{cause}, and even {remedy} do not cover that. The model is incomplete"])


def _build_outcome(
    refitter: Refitter, estimate: Estimate, uncertainty: ParameterUncertainty, biases: dict[str, Span]
) -> RefitOutcome:
    """`is_explained` is whether the prediction band of the ranges and `biases` covers the logs."""
    scenario, staged, logs = refitter.scenario, refitter.trained_layout.scenario, refitter.logs
    targets, settings = estimate.targets, estimate.layout.settings
    bias_ranges = {settings[path].slot: bounds for path, bounds in biases.items()}
    comparisons = compare_logs(estimate, uncertainty, logs, extra_ranges=bias_ranges)
    scores = score_comparisons(scenario.sensors, comparisons.values())
    values = {name: fitted for name, fitted in uncertainty.values.items() if not targets[name].is_nuisance}
    parameters = {name: _build_entry(refitter, name, values[name], targets[name]) for name in values}
    changed_values = {
        name: fitted
        for name, fitted in values.items()
        if name in staged.parameters or fitted.vary != refitter.get_trained_range(name)
    }
    changes = {path: list(map(round_significant, bounds)) for path, bounds in biases.items()}
    changes |= build_fitted_changes(estimate, changed_values, _is_noise_underestimated)
    refitted = apply_staged_changes(scenario, changes | dict(_iter_start_changes(staged, logs)))
    warnings = uncertainty.list_bound_warnings("search range") + [
        f"{name} is nearly constant in the recordings, so its gain and delay are poorly determined"
        for name, actuator in staged.actuators.items()
        if all(np.nanstd(log.signals[name]) < 1e-3 * compute_width(actuator.range) for log in logs)
    ]
    differences = list(iter_model_differences(scenario, refitted))
    is_covered = scores["band_holds"]
    return RefitOutcome(refitted, [], [], differences, parameters, comparisons, scores, is_covered, warnings)


def _is_noise_underestimated(sensor: Sensor, noise_std: float) -> bool:
    return noise_std > 1.5 * (sensor.noise[1] + sensor.resolution[1] / 2) + 1e-4 * compute_width(sensor.range)


def _iter_start_changes(scenario: Scenario, logs: list[Log]) -> Iterator[tuple[str, list[float]]]:
    """With a new gain, the old `start` commands give a steady state at which the plant never operates."""
    for name, actuator in scenario.actuators.items() if scenario.plant.starts_at_equilibrium else ():
        low, median, high = np.nanquantile(np.hstack([log.signals[name] for log in logs]), [0.1, 0.5, 0.9])
        if actuator.start and not actuator.levels and not low <= compute_midpoint(actuator.start) <= high:
            start = np.array(actuator.start) + median - compute_midpoint(actuator.start)
            yield f"actuators.{name}.start", list(map(round_significant, start.clip(*actuator.range)))


def _build_entry(refitter: Refitter, name: str, fitted: FittedValue, target: FitTarget) -> RefittedParameter:
    scenario, (low, high) = refitter.trained_layout.scenario, refitter.get_trained_range(name)
    tolerance = 2 * fitted.standard_error + 1e-3 * compute_width(target.bounds) * (low == high)
    if is_timing := name.endswith((".delay", ".lag")):
        # A short lag resembles a delay, so each has a large standard error even if their sum is precise.
        tolerance = scenario.period / 2
    return {
        "value": fitted.value,
        "unit": scenario.parameters[name].unit if name in scenario.parameters else "s" if is_timing else "",
        "standard_error": fitted.standard_error,
        "vary": list(fitted.vary),
        "trained": [low, high],
        "outside": not low - tolerance <= fitted.value <= high + tolerance,
    }
