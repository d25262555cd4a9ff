"""The JSON structure of a fit's result. docs/fitting.md describes the fields."""

from typing import TypedDict


class FittedParameter(TypedDict):
    value: float
    standard_error: float
    vary: list[float]
    by_log: list[float]
    at_bound: bool


class SensorScores(TypedDict):
    """Each dictionary is keyed by sensor name."""

    rmse: dict[str, float | None]  # None if the simulation diverged.
    spread: dict[str, float]  # Standard deviation of the readings.
    inside_band: dict[str, float]  # Fraction of the readings inside the prediction band.
    band_holds: bool


class LogSetScores(SensorScores):
    logs: dict[str, SensorScores]


class FitSummary(TypedDict):
    parameters: dict[str, FittedParameter]
    horizon: float | None
    fit: LogSetScores
    validation: LogSetScores | None
    units: dict[str, str]
    indistinguishable: list[list[str]]
    undetermined: list[str]
    warnings: list[str]
    notes: list[str]
