"""1 kHz for 60 s with recording, against an empty Python loop that sleeps until the same deadlines."""

import math
import time

import numpy as np
from realtime_loop import PERIOD_S, run_loop
from tables import build_comparison_row

from bumpless.deploy.policy_file import PolicyFile
from bumpless.deploy.runtime.cycle_timing import MAX_START_DELAY_FRACTION

DURATION_S = 60
PEER = "An empty loop"


def run_empty_loop():
    """Returns the wake-up delays in seconds, and the count of slots that the scan loop's rule would skip."""
    start_time, slot, skipped_count, delays_s = time.perf_counter(), 0, 0, []
    while (slot := slot + 1) < DURATION_S / PERIOD_S:
        time.sleep(max(start_time + slot * PERIOD_S - time.perf_counter(), 0))
        delay_s = time.perf_counter() - start_time - slot * PERIOD_S
        if delay_s > MAX_START_DELAY_FRACTION * PERIOD_S:
            late_slot_count = math.ceil(delay_s / PERIOD_S - MAX_START_DELAY_FRACTION)
            slot, skipped_count = slot + late_slot_count - 1, skipped_count + late_slot_count
        else:
            delays_s.append(delay_s)
    return delays_s, skipped_count


def measure_rows(context):
    _, cycles, summary = run_loop(PolicyFile.load(context.train_briefly("quadruple_tank")), DURATION_S)
    peer_delays_s, peer_skipped_count = run_empty_loop()
    delay_us, peer_delay_us = (
        np.percentile(delays, 99) * 1e6 for delays in (cycles["wake_late_s"], peer_delays_s)
    )
    yield build_comparison_row("Wake-up delay at p99", delay_us, PEER, peer_delay_us, "us", 1)
    states = ", ".join(f"{count} {state}" for state, count in summary["states"].items() if count)
    note = f"{states}; {len(cycles)} recorded" + (
        f"; tripped: {summary['cause']}" if summary["tripped"] else ""
    )
    yield build_comparison_row(
        "Skipped cycles", summary["skipped_cycles"], PEER, peer_skipped_count, "cycles", 1, note=note
    )
