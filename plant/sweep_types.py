"""The JSON structure of a sweep's ranking. docs/sweep.md describes the fields."""

from typing import Any, TypedDict

Settings = dict[str, Any]  # Scenario overrides, by key path.


class CandidateSummary(TypedDict):
    candidate: int
    settings: Settings
    costs: dict[str, float]  # By seed.
    cost: float
    interval: tuple[float, float] | None
    accepted: int  # Number of accepted runs.
    best_seed: int
    difference_interval: tuple[float, float] | None  # Paired with candidate 0 by seed.
    p_value: float | None
    significant: bool
