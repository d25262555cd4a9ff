"""Measures, without writing, whether the loop can keep the period. It runs before the first cycle."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from statistics import median
from typing import NamedTuple

import numpy as np

from ...plant.parsing.field_types import compute_midpoint, format_seconds
from ..control.controller import ControllerStep
from ..control.signal_spec import SignalSpec
from ..safety.equipment_protocol import Equipment, NoReplyError, RefusedError
from ..safety.manifest import Manifest
from ..safety.status_codes import OperatorRequest
from ..safety.supervisor import Sample, Supervisor
from .clock import MIN_PERIOD_S
from .cycle_timing import MAX_TIMEOUT_S, POLICY_FRACTION, READ_FRACTION

TRIAL_COUNT = 5
# A measurement over budget is repeated, so that a transient load does not cause a refusal.
ROUND_COUNT, ROUND_PAUSE_S, MAX_RETRY_TIME_S = 10, 0.05, 2.0
NEGLIGIBLE_DELAY_FRACTION = 0.02  # Of the period.


class CycleTimes(NamedTuple):
    """Real seconds."""

    read_s: float
    policy_s: float
    decision_s: float  # Includes `policy_s`.


class TimingCheck(NamedTuple):
    refusals: list[str]  # Reasons not to engage.
    warnings: list[str]


def check_timing(
    manifest: Manifest, policy: ControllerStep, equipment: Equipment, speed: float
) -> TimingCheck:
    """For a loop on the real clock, running `speed` times faster than the plant's time."""
    period_s, deadline = manifest.period / speed, time.monotonic() + MAX_RETRY_TIME_S
    operations = _build_operations(manifest, policy, equipment, period_s)
    times = CycleTimes(math.inf, math.inf, math.inf)
    for _ in range(ROUND_COUNT):
        times = CycleTimes(*map(min, times, map(_measure_median, operations)))
        if not (overruns := list_overruns(times, period_s)) or time.monotonic() > deadline:
            break
        time.sleep(ROUND_PAUSE_S)
    if manifest.period < MIN_PERIOD_S:
        overruns.insert(0, f"its shortest period is {format_seconds(MIN_PERIOD_S)}")
    if not overruns:
        return TimingCheck([], list_delay_warnings(manifest, times.read_s * speed))
    period = format_seconds(manifest.period) + f" at a speed of {speed:g}" * (speed != 1)
    remedy = (
        "lower --speed" if speed > 1 else "use a faster link or computer, or train with a longer `period`"
    )
    return TimingCheck([f"the loop cannot keep a period of {period}: {'; '.join(overruns)}; {remedy}"], [])


def list_overruns(times: CycleTimes, period_s: float) -> list[str]:
    """A write is assumed to take as long as a read, since no write is allowed yet."""
    budgets = {
        "a read": (times.read_s, READ_FRACTION * period_s),
        "the policy": (times.policy_s, POLICY_FRACTION * period_s),
        "a cycle": (2 * times.read_s + times.decision_s, period_s),
    }
    return [
        f"{name} takes {measured_s * 1e3:.3g} ms, but the period allows {allowed_s * 1e3:.3g} ms"
        for name, (measured_s, allowed_s) in budgets.items()
        if measured_s > allowed_s
    ]


def list_delay_warnings(signal_spec: SignalSpec, read_time_s: float) -> list[str]:
    """`read_time_s` is in plant seconds."""
    delay = 2 * read_time_s - NEGLIGIBLE_DELAY_FRACTION * signal_spec.period
    exceeded = {
        name: actuator.max_delay
        for name, actuator in signal_spec.actuators.items()
        if actuator.max_delay < delay
    }
    if not exceeded:
        return []
    trained = ", ".join(f"{name} {format_seconds(max_delay)}" for name, max_delay in exceeded.items())
    return [
        f"the round trip of about {2 * read_time_s * 1e3:.3g} ms is longer than the delay trained for "
        f"({trained}); raise `delay` in the scenario and train again"
    ]


def _build_operations(
    manifest: Manifest, policy: ControllerStep, equipment: Equipment, period_s: float
) -> list[Callable[[], object]]:
    """In the order of `CycleTimes`. The controllers get the midpoint of each range."""

    def read_equipment() -> None:
        equipment.read(min(max(period_s, 1.0), MAX_TIMEOUT_S))

    def run_policy() -> None:
        with suppress(Exception):  # The guard reports a failing policy.
            policy(measured, setpoint, applied, authority, memory.policy)

    measured, setpoint, applied = (
        np.array([[compute_midpoint(signal.range) for signal in section.values()]], np.float32)
        for section in (manifest.sensors, manifest.setpoints, manifest.actuators)
    )
    authority, supervisor = np.ones((1, 1), np.float32), Supervisor(manifest, policy)
    memory, sample = (
        supervisor.create_memory(1),
        Sample(measured, setpoint, applied, authority, np.array([OperatorRequest.NONE])),
    )
    return [read_equipment, run_policy, lambda: supervisor.decide_cycle(memory, sample)]


def _measure_median(operation: Callable[[], object]) -> float:
    """A failed read ends the trials without a measurement; the guard reports it later."""
    durations = []
    with suppress(NoReplyError, RefusedError):
        for _ in range(TRIAL_COUNT):
            start_time = time.perf_counter()
            operation()
            durations.append(time.perf_counter() - start_time)
    return median(durations or [0.0])
