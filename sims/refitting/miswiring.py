"""Tests whether the recordings fit better with two signals swapped, or with one reversed."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np

from ...deploy.commissioning.wiring_faults import WiringFault
from ...plant.log_loader import Log, get_sensor_key
from ...plant.parsing.field_types import Span, compute_midpoint, compute_width
from ...plant.scenario.root_model import Scenario
from ..fitting.estimation import Estimate, build_segments, compute_min_window_s
from ..fitting.least_squares import LeastSquaresProblem
from ..fitting.parameter_layout import ParameterLayout
from ..fitting.thresholds import NEGLIGIBLE_ERROR
from ..fitting.windows import sample_windows, split_windows
from ..simulator import Doubles
from .candidate_parameters import MIN_MISFIT_RATIO, Refitter, compute_mean_values

_FULL_FIT_COUNT, _SCREENING_WINDOW_COUNT = 3, 8
# The wiring is tested only if the excess error, or a parameter's change factor, reaches these.
_MIN_SUSPECT_ERROR, _MIN_SUSPECT_FACTOR = 0.1, 2.5


def find_wiring_faults(refitter: Refitter, as_wired: Estimate) -> list[WiringFault]:
    """Return the fault that best explains the logs, and any that explain them about as well."""
    max_log_ratio = _compute_log_ratios(as_wired).max(initial=0)
    if _compute_error(as_wired) < _MIN_SUSPECT_ERROR and max_log_ratio < np.log(_MIN_SUSPECT_FACTOR):
        return []
    layout, logs = as_wired.layout, refitter.logs
    hypotheses = sorted(
        _iter_hypotheses(refitter.scenario, logs),
        key=lambda hypothesis: _compute_screening_cost(layout, _apply_correction(logs[:2], *hypothesis)),
    )
    scored, estimate_in_windows = [], cache(refitter.estimate_in_windows)
    for fault, centre in hypotheses[:_FULL_FIT_COUNT]:
        corrected = refitter.estimate_uncertain_values(_apply_correction(logs, fault, centre))
        # Any model fits shorter windows better, so the comparison must also hold at an equal horizon.
        if _is_clearly_better(corrected, as_wired) and (
            corrected.horizon_s >= as_wired.horizon_s
            or _is_clearly_better(corrected, estimate_in_windows(corrected.horizon_s))
        ):
            scored.append((_compute_error(corrected) * (1 + _compute_change(corrected)), fault))
    best_score = min((score for score, _ in scored), default=0)
    best_faults = [fault for score, fault in scored if score < 1.3 * best_score]
    return list({(fault.kind, *fault.signals): fault for fault in best_faults}.values())


def _is_clearly_better(corrected: Estimate, as_wired: Estimate) -> bool:
    """Whether `corrected` has a much smaller error, or a similar one with much smaller parameter changes."""
    error, wired_error = _compute_error(corrected), _compute_error(as_wired)
    changes_less = MIN_MISFIT_RATIO * _compute_change(corrected) < _compute_change(as_wired)
    return MIN_MISFIT_RATIO * error < wired_error or (error < 1.2 * wired_error and changes_less)


def _compute_error(estimate: Estimate) -> float:
    return max(float(np.linalg.norm(estimate.excess_error)), NEGLIGIBLE_ERROR)


def _compute_change(estimate: Estimate) -> float:
    return float(np.linalg.norm(_compute_log_ratios(estimate)))


def _compute_log_ratios(estimate: Estimate) -> Doubles:
    """Return abs(log(fitted / trained)) for each parameter whose sign is fixed."""
    values = compute_mean_values(estimate)
    ratios = [
        values[name] / target.guess
        for name, target in estimate.targets.items()
        if name in estimate.layout.scenario.parameters and target.bounds[0] * target.bounds[1] > 0
    ]
    return np.asarray(np.abs(np.log(ratios)))


def _compute_screening_cost(layout: ParameterLayout, logs: list[Log]) -> float:
    """Run five iterations on a few short windows, weighted so that the values stay near the trained ones."""
    segments = build_segments(layout, logs)
    window_s = 2 * compute_min_window_s(layout, segments)
    windows = sample_windows(split_windows(segments, window_s), _SCREENING_WINDOW_COUNT * window_s)
    problem = LeastSquaresProblem(layout, windows)
    problem.error_std = problem.signal_std * np.sqrt(problem.sample_counts) / 10
    return float(problem.compute_costs(problem.minimize_cost(problem.space.guess, 5)[None])[0])


def _iter_hypotheses(scenario: Scenario, logs: list[Log]) -> Iterator[tuple[WiringFault, float]]:
    """Yield each plausible fault, and the level about which a reversed signal is mirrored."""
    sensors = {get_sensor_key(scenario, name): sensor for name, sensor in scenario.sensors.items()}
    for signals in (scenario.actuators, sensors):
        ranges = {name: signals[name].range for name in signals if all(name in log.signals for log in logs)}
        medians = {name: np.nanmedian(np.hstack([log.signals[name] for log in logs])) for name in ranges}
        for first, second in combinations(ranges, 2):
            if _is_in_range(medians[first], ranges[second]) and _is_in_range(medians[second], ranges[first]):
                text = f"the tags of {first} and {second} are swapped: each behaves as the other should"
                yield WiringFault("swapped", [first, second], text), 0.0
        for name, bounds in ranges.items():
            text = f"the sign of {name} is reversed: the plant responds in the opposite direction"
            # Reversed scaling mirrors about the midpoint; a reverse-acting actuator, about its median.
            for centre in (compute_midpoint(bounds), medians[name]):
                yield WiringFault("reversed", [name], text), centre


def _is_in_range(value: float, bounds: Span) -> bool:
    """With a tolerance of 5% of the width at each end."""
    return abs(value - compute_midpoint(bounds)) <= 0.55 * compute_width(bounds)


def _apply_correction(logs: list[Log], fault: WiringFault, centre: float) -> list[Log]:
    def transform_signals(signals: dict[str, Doubles]) -> dict[str, Doubles]:
        first, second = fault.signals[0], fault.signals[-1]
        if fault.kind == "swapped":
            return signals | {first: signals[second], second: signals[first]}
        return signals | {first: 2 * centre - signals[first]}

    return [replace(log, signals=transform_signals(log.signals)) for log in logs]
