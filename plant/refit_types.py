"""The JSON structure of a refit's result. docs/adapting.md describes the fields."""

from typing import TypedDict

from .fit_types import SensorScores


class WiringFaultSummary(TypedDict):
    kind: str
    signals: list[str]
    text: str
    roles: tuple[str, ...]


class ModelDifference(TypedDict):
    actuator: str
    sensor: str
    gain: float  # Refitted gain / trained gain.
    delay: float  # Refitted dead time - trained dead time, in seconds.
    lag: float  # Refitted instrument lag - trained instrument lag, in seconds.
    text: str


class RefittedParameter(TypedDict):
    value: float
    unit: str
    standard_error: float
    vary: list[float]
    trained: list[float]
    outside: bool  # Whether `value` is significantly outside the range `trained`.


class RefitSummary(TypedDict):
    mistakes: list[WiringFaultSummary]
    differences: list[ModelDifference]
    parameters: dict[str, RefittedParameter]
    fit: SensorScores | dict[str, None]  # Empty if the refit was rejected.
    explained: bool
    warnings: list[str]
