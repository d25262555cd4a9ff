"""CPU time and peak memory of each command that does not train, on small inputs and on ten times as much."""

import tempfile
from pathlib import Path

from command_suite import REPLAY_CYCLE_COUNT, CommandSuite
from scalable_inputs import SCALES
from tables import build_comparison_row

COMMANDS = [name.removeprefix("measure_") for name in vars(CommandSuite) if name.startswith("measure_")]
FACTOR = SCALES["large"] // SCALES["small"]


def compare_usage(work, small_usage, large_usage):
    for field, unit in (("cpu_s", "s"), ("peak_mb", "MB")):
        small, large = getattr(small_usage, field), getattr(large_usage, field)
        note = f"small: {small:.4g} {unit}"
        yield build_comparison_row(
            work, large, f"{FACTOR} times the small", FACTOR * small, unit, 1, note=note
        )


def measure_rows(context):
    with tempfile.TemporaryDirectory() as directory:
        suites = [
            CommandSuite(context.current, Path(directory, size), scale) for size, scale in SCALES.items()
        ]
        for command in context.select_cases(COMMANDS):
            small_usage, large_usage = (getattr(suite, f"measure_{command}")() for suite in suites)
            yield from compare_usage(f"`{command}`, large", small_usage, large_usage)
            if command == "replay":
                long_usage = suites[0].measure_replay(FACTOR * REPLAY_CYCLE_COUNT)
                yield from compare_usage("`replay`, long", small_usage, long_usage)
