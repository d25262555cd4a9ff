"""Measures a policy file's step time on this machine: for one plant at its period, and for batches."""

import time

import numpy as np

from .control.array_backend import Floats
from .latency_types import BatchLatency, LatencyMeasurement, SingleStepLatency
from .policy_file import PolicyFile
from .runtime.clock import RealClock
from .runtime.cycle_timing import POLICY_FRACTION

BATCH_SIZES = (256, 4096)
MIN_STEP_COUNT = 30
BATCH_TIME_FRACTION = 0.1  # Of `duration_s`, per batch size.
MIN_DEVICE_SPEEDUP = 2.0  # The speedup over the CPU that justifies depending on another device.


def compute_deadline_s(policy: PolicyFile) -> float:
    return POLICY_FRACTION * policy.manifest.period


def compute_step_interval_s(policy: PolicyFile, duration_s: float) -> float:
    """The period, if `duration_s` allows: idle time between steps evicts caches and lowers clock speeds."""
    return min(policy.manifest.period, duration_s / MIN_STEP_COUNT)


def measure_latency(policy: PolicyFile, duration_s: float) -> LatencyMeasurement:
    """`policy` must have test vectors, which are used as its inputs."""
    interval_s = compute_step_interval_s(policy, duration_s)
    step_times_s = _measure_step_times(policy, 1, duration_s, interval_s)
    single = SingleStepLatency(
        steps=len(step_times_s),
        median_s=float(np.median(step_times_s)),
        p99_s=float(np.percentile(step_times_s, 99)),
        max_s=max(step_times_s),
    )
    batches: list[BatchLatency] = []
    for batch_size in BATCH_SIZES:
        median = float(
            np.median(_measure_step_times(policy, batch_size, BATCH_TIME_FRACTION * duration_s, 0))
        )
        batches.append({"batch": batch_size, "median_s": median, "steps_per_second": batch_size / median})
    return {"single": single, "in_time": single["p99_s"] <= compute_deadline_s(policy), "batches": batches}


def select_loop_device(measurements: dict[str, LatencyMeasurement]) -> str | None:
    """The fastest device that meets the deadline, or None. `measurements` is keyed by device name."""

    def compute_weighted_latency(device: str) -> float:
        return measurements[device]["single"]["median_s"] * (1 if device == "cpu" else MIN_DEVICE_SPEEDUP)

    return min(
        (device for device, measurement in measurements.items() if measurement["in_time"]),
        key=compute_weighted_latency,
        default=None,
    )


def select_batch_device(measurements: dict[str, LatencyMeasurement]) -> str | None:
    return min(measurements, key=lambda device: measurements[device]["batches"][-1]["median_s"], default=None)


def _measure_step_times(
    policy: PolicyFile, batch_size: int, duration_s: float, interval_s: float
) -> list[float]:
    measured, setpoint, applied = _build_inputs(policy, batch_size)
    authority = np.ones((batch_size, 1), np.float32)
    memory = np.zeros((batch_size, policy.memory_size), np.float32)
    for _ in range(3):  # The first calls build the session, and are slow.
        policy(measured, setpoint, applied, authority, memory)
    clock, step_times_s = RealClock(), list[float]()
    while len(step_times_s) < 3 or clock.get_time() < duration_s:
        clock.wait_until(clock.get_time() + interval_s - (step_times_s[-1] if step_times_s else 0))
        start_s = time.perf_counter()
        _, _, memory = policy(measured, setpoint, applied, authority, memory)
        step_times_s.append(time.perf_counter() - start_s)
    return step_times_s


def _build_inputs(policy: PolicyFile, batch_size: int) -> list[Floats]:
    vectors = policy.manifest.test_vectors
    assert vectors
    columns = (np.array(rows, np.float32) for rows in (vectors.measured, vectors.setpoint, vectors.applied))
    return [rows[np.arange(batch_size) % len(rows)] for rows in columns]
