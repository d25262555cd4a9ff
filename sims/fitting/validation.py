"""Compares the fitted model, and the prediction band of its `vary` ranges, with logs."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...plant.fit_types import SensorScores
from ...plant.log_loader import Log
from ...plant.parsing.field_types import Span
from ..simulator import Doubles, Ids
from .decision_variables import VariableKey
from .estimation import Estimate, compute_budget_s, compute_max_window_s
from .least_squares import LeastSquaresProblem
from .uncertainty import ParameterUncertainty
from .windows import LogSegment, sample_windows, select_log_windows, split_windows, truncate_window

MIN_BAND_COVERAGE = 0.95
_INITIALIZATION_FRACTION = 0.05  # Of a validation log, used to estimate its initial conditions.
_BAND_BATCH_COUNT, _BAND_BATCH_SIZE = 4, 32


@dataclass(frozen=True)
class LogComparison:
    """The last four arrays are [samples, sensors], and NaN where the log has no reading."""

    time: Doubles
    window_index: Ids
    inputs: Doubles
    logged: Doubles
    predicted: Doubles
    band_low: Doubles
    band_high: Doubles


def compare_logs(
    estimate: Estimate,
    uncertainty: ParameterUncertainty,
    logs: Sequence[Log],
    validation_segments: list[LogSegment] | None = None,
    extra_ranges: Mapping[int, Span] = {},
) -> dict[str, LogComparison]:
    """Return comparisons by log name. Without `validation_segments`, `logs` are those of `estimate`.

    `extra_ranges`, by slot, are sampled for the band in addition to the `vary` ranges.
    """
    layout, comparisons = estimate.layout, {}
    targets = estimate.targets.items()
    shared = {target.slot: uncertainty.values[name] for name, target in targets if not target.is_per_log}
    fixed_values = {slot: fitted.value for slot, fitted in shared.items()}
    ranges = {slot: fitted.vary for slot, fitted in shared.items()} | dict(extra_ranges)
    for index, log in enumerate(logs):
        if validation_segments:
            segments = [segment for segment in validation_segments if segment.log_index == index]
            horizon_s = min(estimate.horizon_s, compute_max_window_s(layout, segments))
            windows = sample_windows(split_windows(segments, horizon_s), compute_budget_s(layout))
        else:
            windows = select_log_windows(estimate.problem.windows, index)
        problem, values = LeastSquaresProblem(layout, windows, fixed_values), estimate.values
        if validation_segments:
            values = _fit_initial_conditions(estimate, uncertainty, problem, fixed_values)
        value_rows = problem.space.build_rows(problem.space.pack_values(values)[None])
        comparisons[log.name] = _simulate_band(problem, value_rows, ranges, 3 * estimate.noise_std)
    return comparisons


def score_comparisons(sensor_names: Collection[str], comparisons: Collection[LogComparison]) -> SensorScores:
    logged, predicted, low, high = (
        np.concatenate([getattr(comparison, field) for comparison in comparisons])
        for field in ("logged", "predicted", "band_low", "band_high")
    )
    is_in_band = (low <= logged) & (logged <= high)
    scores = SensorScores(rmse={}, spread={}, inside_band={}, band_holds=False)
    for column, name in enumerate(sensor_names):
        if (has_reading := np.isfinite(logged[:, column])).any():
            with np.errstate(over="ignore"):
                rmse = float(np.sqrt(np.mean(np.square(predicted - logged)[has_reading, column])))
            scores["rmse"][name] = rmse if math.isfinite(rmse) else None
            scores["spread"][name] = float(logged[has_reading, column].std())
            scores["inside_band"][name] = float(is_in_band[has_reading, column].mean())
    return scores | {"band_holds": min(scores["inside_band"].values()) >= MIN_BAND_COVERAGE}


def _simulate_band(
    problem: LeastSquaresProblem, value_rows: Doubles, ranges: dict[int, Span], margin: Doubles
) -> LogComparison:
    """The band is the envelope of plants sampled uniformly from `ranges`, widened by `margin`."""
    simulation, logged, rng = problem.simulation, problem.simulation.readings, np.random.default_rng(0)
    low = high = nominal = simulation.compute_errors(value_rows)[0]
    batch = np.repeat(value_rows, _BAND_BATCH_SIZE, axis=0)
    bounds = np.reshape(list(ranges.values()), (-1, 2))
    for _ in range(_BAND_BATCH_COUNT):
        batch[:, :, list(ranges)] = rng.uniform(bounds[:, 0], bounds[:, 1], (len(batch), 1, len(ranges)))
        errors = simulation.compute_errors(batch)
        low, high = np.fmin(low, np.fmin.reduce(errors)), np.fmax(high, np.fmax.reduce(errors))
    inputs = np.concatenate([window.segment.inputs[window.rows] for window in problem.windows])
    band = logged + low - margin, logged + high + margin
    return LogComparison(simulation.time, simulation.window_index, inputs, logged, logged + nominal, *band)


def _fit_initial_conditions(
    estimate: Estimate,
    uncertainty: ParameterUncertainty,
    validation: LeastSquaresProblem,
    fixed_values: dict[int, float],
) -> dict[VariableKey, float]:
    """Fit the start of each window, with priors for per-log values from the fitted logs."""
    # In a short window only the initial state is free, and estimating it takes the whole window.
    fraction = _INITIALIZATION_FRACTION if math.isinf(estimate.horizon_s) else 1
    windows = [truncate_window(window, fraction) for window in validation.windows]
    problem, joint = LeastSquaresProblem(estimate.layout, windows, fixed_values), estimate.problem
    problem.signal_std = validation.signal_std
    problem.error_std = np.maximum(joint.compute_rmse(estimate.vector), 1e-4 * joint.signal_std)
    by_slot = {target.slot: uncertainty.values[name] for name, target in estimate.targets.items()}
    per_log = {key: by_slot[key[0]] for key in problem.space.index_by_key if key[0] in by_slot}
    problem.prior_mean = problem.space.pack_values({key: fitted.value for key, fitted in per_log.items()})
    for key, fitted in per_log.items():
        problem.set_prior_std(key, max(np.ptp(fitted.vary) / 2, 1e-9))
    return problem.space.unpack_vector(problem.minimize_cost(problem.prior_mean))
