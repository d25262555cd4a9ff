"""`bench`: verifies and times a policy on each inference device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..plant.errors import InputError
from .process_lifecycle import require_positive

if TYPE_CHECKING:
    from .result_types import BenchResult, DeviceResult

MAX_SECONDS = 3600


def bench(
    policy: str | Path,
    *,
    devices: Sequence[str] = (),
    seconds: float = 3.0,
    notify: Callable[[str], None] = lambda _: None,
) -> BenchResult:
    """Check a policy against its test vectors, and measure its latency on each device.

    Args:
        policy: A policy file or a run directory.
        devices: The devices to test, each of which must be usable; by default every available one.
        seconds: The approximate measurement time per device.
        notify: Called before each device is timed.
    """
    from ..deploy import latency
    from ..deploy.execution_providers import DEVICE_KINDS, DeviceError, list_runtime_warnings
    from ..deploy.policy_file import PolicyFile

    require_positive(seconds=seconds)
    if seconds > MAX_SECONDS:
        raise InputError(f"seconds must be at most {MAX_SECONDS}, not {seconds:g}")
    cpu_policy = PolicyFile.load(policy)
    files, unusable = {}, {}
    for device in dict.fromkeys(map(str.lower, devices or DEVICE_KINDS)):
        try:
            files[device] = PolicyFile(cpu_policy.data, cpu_policy.origin, device)
        except DeviceError as error:
            if devices:
                raise
            unusable[device] = error.reason
    failures = {device: file.list_integrity_errors() for device, file in files.items()}
    measured = {}
    for device, file in files.items():
        if not failures[device]:
            notify(f"timing {device}")
            measured[device] = latency.measure_latency(file, seconds)
    results: dict[str, DeviceResult] = {device: {"failures": errors} for device, errors in failures.items()}
    for device, measurement in measured.items():
        results[device] = {"failures": [], **measurement}
    best_device = latency.select_loop_device(measured)
    return {
        "ok": best_device is not None,
        "use": best_device,
        "use_for_batches": latency.select_batch_device(measured),
        "period_s": cpu_policy.manifest.period,
        "paced_at_s": latency.compute_step_interval_s(cpu_policy, seconds),
        "deadline_s": latency.compute_deadline_s(cpu_policy),
        "devices": results,
        "unusable": unusable,
        "warnings": list_runtime_warnings(),
    }
