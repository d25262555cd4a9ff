"""Fits a scenario to logs in memory, and reports scores, warnings and notes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from ...plant.errors import InputError
from ...plant.fit_types import FitSummary, FittedParameter, LogSetScores
from ...plant.log_loader import Log
from ...plant.parsing.field_types import compute_width, format_seconds
from ...plant.scenario.root_model import Scenario
from .decision_variables import find_fit_targets
from .estimation import build_layout, build_segments, estimate_with_refinement
from .scenario_changes import apply_staged_changes, build_fitted_changes
from .thresholds import POOR_MISFIT
from .uncertainty import SINGLE_LOG_VARY_FRACTION, ParameterUncertainty, estimate_uncertainty
from .validation import MIN_BAND_COVERAGE, LogComparison, compare_logs, score_comparisons
from .windows import LogSegment


@dataclass(frozen=True)
class FitOutcome:
    scenario: Scenario  # With the fitted values and their ranges.
    uncertainty: ParameterUncertainty
    horizon_s: float
    fitted: dict[str, LogComparison]  # By log name.
    validated: dict[str, LogComparison]
    notes: list[str]

    def build_summary(self) -> FitSummary:
        scenario, uncertainty = self.scenario, self.uncertainty
        fit_scores = _score_logs(scenario, self.fitted)
        validation_scores = _score_logs(scenario, self.validated) if self.validated else None
        return {
            "parameters": {
                name: cast(FittedParameter, vars(fitted) | {"vary": list(fitted.vary)})
                for name, fitted in uncertainty.values.items()
            },
            "horizon": None if math.isinf(self.horizon_s) else self.horizon_s,
            "fit": fit_scores,
            "validation": validation_scores,
            "units": {name: sensor.unit for name, sensor in scenario.sensors.items()},
            "indistinguishable": uncertainty.indistinguishable,
            "undetermined": uncertainty.undetermined,
            "warnings": list(self._iter_warnings(fit_scores, validation_scores)),
            "notes": self.notes,
        }

    def _iter_warnings(self, fit: LogSetScores, validation: LogSetScores | None) -> Iterator[str]:
        yield from self.uncertainty.list_bound_warnings("`fit` range")
        for *names, last_name in self.uncertainty.indistinguishable:
            group = f"{', '.join(names)} and {last_name}"
            yield f"the data cannot distinguish {group}; fix one of them, or log a test with more excitation"
        if self.uncertainty.undetermined:
            yield f"the data only weakly determines {', '.join(self.uncertainty.undetermined)}"
        for name, rmse in fit["rmse"].items():
            if (signal_std := fit["spread"][name]) < 1e-9 * compute_width(self.scenario.sensors[name].range):
                yield f"{name} is constant in the logs; check that it is read from the right column"
            elif rmse and rmse > POOR_MISFIT * signal_std:
                yield (
                    f"the model misses {name} by {rmse / signal_std:.0%} of its standard deviation; "
                    "unless that is noise, the equations are incomplete, or a column, unit or sign is wrong"
                )
        for scores, advice in ((fit, "the model is incomplete"), (validation, "fit to this log as well")):
            for log_name, log_scores in scores["logs"].items() if scores else ():
                for name, coverage in log_scores["inside_band"].items():
                    if coverage < MIN_BAND_COVERAGE:
                        yield (
                            f"the `vary` ranges do not hold {log_name}: "
                            f"only {coverage:.0%} of {name} is in their band; {advice}"
                        )


def fit_logs(
    scenario: Scenario,
    logs: list[Log],
    validation_logs: Sequence[Log] = (),
    horizon_s: float | None = None,
    search: bool = True,
) -> FitOutcome:
    """`search` adds a multistart search; without it, the scenario's values must be near the optimum."""
    layout = build_layout(scenario, logs)
    if all(target.is_nuisance for target in find_fit_targets(layout).values()):
        message = "nothing is marked for fitting; add `fit: [low, high]` to each unknown parameter"
        raise layout.scenario.make_error(("parameters",), message)
    segments = build_segments(layout, logs)
    validation_segments = build_segments(layout, list(validation_logs))
    estimate = estimate_with_refinement(layout, segments, horizon_s, search)
    if not np.isfinite(estimate.problem.simulation.compute_errors(estimate.build_rows())).all():
        raise InputError(
            f"{scenario.document.path}: the simulation diverges on these logs for every value tried; "
            "check the equations and the `fit` ranges, or give a short --horizon"
        )
    uncertainty = estimate_uncertainty(estimate, len(logs))
    fitted = compare_logs(estimate, uncertainty, logs)
    validated = compare_logs(estimate, uncertainty, validation_logs, validation_segments)
    notes = [f"{log.name}: {note}" for log in (*logs, *validation_logs) for note in log.notes]
    notes += _iter_notes(estimate.horizon_s, logs, segments, fitted)
    changes = build_fitted_changes(
        estimate, uncertainty.values, lambda sensor, _: not sensor.model_fields_set & {"noise", "resolution"}
    )
    fitted_scenario = apply_staged_changes(scenario, changes)
    return FitOutcome(fitted_scenario, uncertainty, estimate.horizon_s, fitted, validated, notes)


def _score_logs(scenario: Scenario, comparisons: dict[str, LogComparison]) -> LogSetScores:
    by_log = {name: score_comparisons(scenario.sensors, [value]) for name, value in comparisons.items()}
    pooled = score_comparisons(scenario.sensors, comparisons.values())
    return {**pooled, "band_holds": all(scores["band_holds"] for scores in by_log.values()), "logs": by_log}


def _iter_notes(
    horizon_s: float, logs: list[Log], segments: list[LogSegment], fitted: dict[str, LogComparison]
) -> Iterator[str]:
    if not math.isinf(horizon_s):
        yield (
            f"errors are over windows of up to {format_seconds(horizon_s)}, "
            "each from its own fitted initial state, not over a free run of the whole log"
        )
    for index, log in enumerate(logs):
        row_counts = [len(segment.time) for segment in segments if segment.log_index == index]
        if len(row_counts) > 1:
            yield f"{log.name}: has gaps, so its {len(row_counts)} segments each start from a fitted state"
        used_count, row_count = len(fitted[log.name].time), sum(row_counts)
        if row_count < len(log.time):
            yield f"{log.name}: left out {len(log.time) - row_count:,} rows, isolated or with unknown inputs"
        if used_count < 0.9 * row_count:
            yield f"{log.name}: fitted and scored on {used_count:,} of its {row_count:,} rows"
    if len(logs) == 1:
        yield (
            f"one log cannot show how runs differ, so `vary` assumes up to {SINGLE_LOG_VARY_FRACTION:.0%}; "
            "fit to several logs to measure it"
        )
