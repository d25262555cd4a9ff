"""Monotonic clocks in plant seconds. Control never uses the wall clock."""

import time
from collections.abc import Callable
from typing import Protocol

SPIN_DURATION_S = 0.0002  # `time.sleep` overshoots by about this much, so a wait ends with a busy loop.
MAX_SLEEP_S = 0.1  # Between polls of `is_cancelled`.
# The shortest period of the Python loop, with zero-latency equipment and a dedicated core.
MIN_PERIOD_S = 0.001


class Clock(Protocol):
    is_virtual: bool
    speed: float  # Plant seconds per real second.

    def get_time(self) -> float: ...

    def wait_until(self, time_s: float, is_cancelled: Callable[[], bool] = bool) -> None: ...


class RealClock:
    is_virtual = False

    def __init__(self, speed: float = 1.0) -> None:
        self.speed = speed
        self._origin = time.perf_counter()

    def get_time(self) -> float:
        return (time.perf_counter() - self._origin) * self.speed

    def wait_until(self, time_s: float, is_cancelled: Callable[[], bool] = bool) -> None:
        while (remaining_s := (time_s - self.get_time()) / self.speed) > 0 and not is_cancelled():
            if remaining_s > SPIN_DURATION_S:
                time.sleep(min(remaining_s - SPIN_DURATION_S, MAX_SLEEP_S))


class VirtualClock:
    """`wait_until` advances the simulation to `time_s` instead of sleeping."""

    is_virtual, speed = True, 1.0

    def __init__(self, run_until: Callable[[float], None]) -> None:
        self._run_until = run_until
        self._time_s = 0.0

    def get_time(self) -> float:
        return self._time_s

    def wait_until(self, time_s: float, is_cancelled: Callable[[], bool] = bool) -> None:
        self._time_s = max(self._time_s, time_s)
        self._run_until(self._time_s)
