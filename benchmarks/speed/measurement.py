"""Timing of functions and processes. It imports only the standard library, so every peer can use it."""

import argparse
import json
import os
import subprocess
import sys
import time
from statistics import median
from typing import NamedTuple

# A child's peak memory starts at its parent's, so a small intermediate process spawns it. The usage that
# `wait4` returns includes the descendants that the child has waited for.
_LAUNCHER = """
import os, sys, time
start_time = time.perf_counter()
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class ProcessUsage(NamedTuple):
    wall_s: float
    cpu_s: float  # User and system time, children included.
    peak_mb: float


def pin_to_one_core():
    """Selects the last permitted core, so `taskset` can assign the core."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def measure_process(*command, exit_codes=(0,), is_pinned=True, **options):
    result = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCHER, *command],
        input="",
        capture_output=True,
        text=True,
        preexec_fn=pin_to_one_core if is_pinned else None,
        **options,
    )
    if result.returncode not in exit_codes or "Traceback" in result.stderr:
        raise RuntimeError(f"{command} exited with {result.returncode}:\n{result.stderr[-2000:]}")
    return ProcessUsage(*map(float, result.stdout.split()))


def measure_alternately(*functions, round_count=5):
    """The median result of each function. Alternating the calls distributes any other load evenly."""
    rounds = [[function() for function in functions] for _ in range(round_count)]
    return [median(results) for results in zip(*rounds, strict=True)]


def measure_rate(run_batch, duration_s=0.5, round_count=5):
    """The median items per CPU second, after a warm-up round. `run_batch` returns its item count."""

    def measure_round():
        start_time, item_count = time.process_time(), 0
        while (elapsed_s := time.process_time() - start_time) < duration_s:
            item_count += run_batch()
        return item_count / elapsed_s

    measure_round()
    return median(measure_round() for _ in range(round_count))


def run_worker_main(function):
    """The command line of a worker script: calls `function` and prints its result as JSON."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument(
        "arguments", type=json.loads, help=f"keyword arguments of {function.__name__}, in JSON"
    )
    print(json.dumps(function(**parser.parse_args().arguments)))
