"""The JSON structure of a latency measurement on one device."""

from typing import TypedDict


class SingleStepLatency(TypedDict):
    steps: int
    median_s: float
    p99_s: float
    max_s: float


class BatchLatency(TypedDict):
    batch: int
    median_s: float
    steps_per_second: float


class LatencyMeasurement(TypedDict):
    single: SingleStepLatency
    in_time: bool  # Whether `single["p99_s"]` meets the loop's deadline for the policy.
    batches: list[BatchLatency]
