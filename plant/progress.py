"""Progress callbacks of long-running jobs."""

import time
from collections.abc import Callable
from typing import NamedTuple

# Arguments: the phase's name, its completed fraction (0 to 1), and a short message.
ProgressCallback = Callable[[str, float, str], None]


def ignore_progress(phase: str, done: float, remark: str) -> None:
    pass


class JobStatus(NamedTuple):
    phase: str
    remark: str
    done: float  # Completed fraction of the whole job.
    seconds_left: float


def make_progress_estimator(
    expected_seconds: dict[str, float], on_status: Callable[[JobStatus], None] | None
) -> ProgressCallback:
    """Convert per-phase progress to a `JobStatus`. `expected_seconds` lists the phases in execution order."""
    if on_status is None:
        return ignore_progress
    start_time, total_s = time.monotonic(), sum(expected_seconds.values())
    completed_s, previous = 0.0, ("", 0.0)

    def report_progress(phase: str, done: float, remark: str) -> None:
        nonlocal completed_s, previous
        # Count only observed progress toward the speed estimate, because a phase may stop early or resume.
        completed_s += expected_seconds[phase] * max(done - previous[1], 0) * (phase == previous[0])
        previous = (phase, done)
        later_phases_s = list(expected_seconds.values())[list(expected_seconds).index(phase) + 1 :]
        remaining_s = sum(later_phases_s) + expected_seconds[phase] * (1 - done)
        slowdown = (time.monotonic() - start_time + 10) / (completed_s + 10)
        on_status(JobStatus(phase, remark, max(1 - remaining_s / total_s, 0), remaining_s * slowdown))

    return report_progress
