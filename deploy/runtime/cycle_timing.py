"""The timeouts and intervals of the scan loop, derived from its period."""

from typing import NamedTuple

from .clock import Clock

# Fractions of the period.
READ_FRACTION, POLICY_FRACTION, WRITE_FRACTION = 0.4, 0.2, 0.3
MAX_START_DELAY_FRACTION = 0.5  # A cycle that would start later than this skips its slot.
PLC_SCAN_FRACTION = 0.75  # Long enough to contain a PLC scan, as the counter advances twice per period.

# Real seconds. They keep the response time to an operator independent of a long period.
MAX_TIMEOUT_S = 10.0  # Of a read, the policy or a write.
EARLY_CYCLE_GAP_S = 0.5  # Minimum time from a cycle to an early one, in which the PLC applies the write.
RECHECK_INTERVAL_S = 1.0  # Between reads while an accepted request waits for its cycle.
STOP_TIMEOUT_S = 10.0  # For the safe action to read back after a stop is requested.

MIN_STOP_ATTEMPTS = 10  # `stop_timeout_s` always allows this many writes of the safe action.


class CycleTiming(NamedTuple):
    # Real seconds.
    read_timeout_s: float
    policy_timeout_s: float
    write_timeout_s: float
    # Plant seconds, like the clock.
    period_s: float
    min_cycle_gap_s: float
    recheck_interval_s: float
    stop_timeout_s: float

    @property
    def allows_early_cycles(self) -> bool:
        """Whether the period is long enough that a release should not wait for the next slot."""
        return self.min_cycle_gap_s < self.period_s


def compute_cycle_timing(period_s: float, clock: Clock) -> CycleTiming:
    real_period_s = period_s / clock.speed
    # No real time passes between the cycles of a virtual clock, so no request can arrive there.
    gap_s = period_s if clock.is_virtual else min(period_s, EARLY_CYCLE_GAP_S * clock.speed)
    return CycleTiming(
        read_timeout_s=min(READ_FRACTION * real_period_s, MAX_TIMEOUT_S),
        policy_timeout_s=min(POLICY_FRACTION * real_period_s, MAX_TIMEOUT_S),
        write_timeout_s=min(WRITE_FRACTION * real_period_s, MAX_TIMEOUT_S),
        period_s=period_s,
        min_cycle_gap_s=gap_s,
        recheck_interval_s=RECHECK_INTERVAL_S * clock.speed,
        stop_timeout_s=max(STOP_TIMEOUT_S * clock.speed, MIN_STOP_ATTEMPTS * gap_s),
    )
