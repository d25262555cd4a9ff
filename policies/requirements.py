"""Compares measured responses with the scenario's `accept` limits."""

from collections.abc import Iterator
from math import isfinite
from typing import NamedTuple

import numpy as np

from ..deploy.control.signal_spec import SignalSpec
from ..plant.report_text import format_requirement_name
from ..plant.scenario.root_model import Scenario
from ..sims.simulator import Doubles, Ids
from .confidence import compute_bounding_rank, compute_quantile_bound, compute_rate_bound
from .step_metrics import Responses

PERCENTILE = 95
FRACTION_MEASURES = ("overshoot", "time_in_band", "success_rate")  # Stored as fractions, displayed in %.


class Requirement(NamedTuple):
    subject: str  # The name of a goal or an actuator; empty for the success rate.
    measure: str
    value: float
    bound: float  # The confidence bound of `value` towards the limit. Infinite if the samples are too few.
    expected_bound: float  # The estimate of `bound` for `accept.episodes` episodes of this distribution.
    limit: float
    unit: str
    is_lower_limit: bool = False
    is_measured: bool = True  # False for overshoot and settling time if there was no large step.

    @property
    def expected_violation(self) -> float:
        """The excess of `expected_bound` over `limit`, as a fraction of it; negative if the limit is met."""
        return self._compute_excess(self.expected_bound)

    @property
    def is_fraction(self) -> bool:
        return self.measure in FRACTION_MEASURES

    @property
    def is_met(self) -> bool:
        return not self.is_measured or self._compute_excess(self.bound) <= 1e-9

    def _compute_excess(self, value: float) -> float:
        excess = self.limit - value if self.is_lower_limit else value - self.limit
        return excess / max(self.limit, 0.01 * self.is_fraction)

    def __str__(self) -> str:
        value, bound, limit = (
            f"{number:.1%}" if self.is_fraction else f"{number:.3g} {self.unit}".strip()
            for number in (self.value, self.bound, self.limit)
        )
        name = format_requirement_name(self.subject, self.measure)
        evidence = f"confidence bound {bound}" if isfinite(self.bound) else "from too few steps to be certain"
        relation = "at least" if self.is_lower_limit else "at most"
        return f"{name} is {value}, {evidence} ({relation} {limit} required)"


def compute_worst_percentile(
    values: Doubles, is_lower_limit: bool = False, percentile: float = PERCENTILE
) -> float:
    """The value that `percentile` percent of `values` meet; 0 if there are none."""
    rank = 100 - percentile if is_lower_limit else percentile
    return float(np.percentile(values, rank)) if len(values) else 0.0


def evaluate_requirements(
    scenario: Scenario, responses: Responses, segments: Ids | None = None
) -> Iterator[Requirement]:
    """`segments` is defined in `confidence`."""
    accept, setpoints = scenario.accept, SignalSpec.from_scenario(scenario).setpoints
    bounding_percentile = 100 * compute_bounding_rank(accept.episodes, PERCENTILE / 100) / accept.episodes

    def build_requirement(
        subject: str, measure: str, values: Doubles, episodes: Ids, limit: float, unit: str
    ) -> Requirement:
        is_lower = measure == "time_in_band"
        sign = -1 if is_lower else 1
        bound = sign * compute_quantile_bound(sign * values, episodes, PERCENTILE / 100, segments)
        value = compute_worst_percentile(values, is_lower)
        expected = compute_worst_percentile(values, is_lower, bounding_percentile)
        return Requirement(subject, measure, value, bound, expected, limit, unit, is_lower, bool(len(values)))

    for name, limits in accept.goals.items():
        goal, goal_unit = responses.goals[name], setpoints[name].unit
        units = {"overshoot": "%", "settling_time": "s", "max_error": goal_unit, "time_in_band": "%"}
        for measure, unit in units.items():
            if (limit := getattr(limits, measure)) is not None:
                values, episodes = getattr(goal, measure), goal.get_episodes(measure)
                yield build_requirement(name, measure, values, episodes, limit, unit)
    for name, travel in responses.travel.items():
        if limit := accept.travel.get(name, accept.travel.get("*")):
            yield build_requirement(name, "travel", travel, np.arange(len(travel)), limit, "strokes")
    if (limit := accept.success_rate) is not None:
        rate = float(responses.success.mean())
        # No finite sample bounds a rate at 100%, so that limit requires zero failures instead.
        bound = rate if limit == 1 else 1 - compute_rate_bound(1 - responses.success, segments)
        yield Requirement("", "success_rate", rate, bound, rate, limit, "%", is_lower_limit=True)
