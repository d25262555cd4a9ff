"""The JSON structure of the result of `check`."""

from typing import TypedDict


class RuntimeSupport(TypedDict):
    python_loop: bool  # Whether the loop of `bumpless deploy` can keep the scenario's period.
    python_loop_min_period: float


class StageSummary(TypedDict):
    name: str
    simulator: str
    step: float


class StepResponseSummary(TypedDict):
    size: float
    change: dict[str, list[float]]  # By sensor, one value per period.


class CheckResult(TypedDict):
    """Times are in seconds."""

    name: str
    period: float
    runtime: RuntimeSupport
    stages: list[StageSummary]
    units: dict[str, str]
    step_responses: dict[str, StepResponseSummary]  # By actuator.
    warnings: list[str]
