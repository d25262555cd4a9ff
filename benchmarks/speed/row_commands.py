"""`check`, `fit`, `evaluate` and one cycle of the loop, on small and large inputs, against the reference.

The checkouts alternate, and a figure is a median of CPU times. Each evaluates and runs a policy of its own.
"""

import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from command_suite import CommandSuite
from scalable_inputs import SCALES
from tables import format_ratio


def measure_command(suite, command):
    """Returns CPU times by the suffix of their table row."""
    if command == "cycle":
        arguments = {"scenario_path": suite.scenario_path, "run_directory": suite.run_directory}
        return {
            "us": 1e6 * suite.checkout.run_worker("worker_cycle", version=suite.checkout.name, **arguments)
        }
    if command == "evaluate":
        assert suite.run_directory.exists()  # Trains first, because training would fill the cache.
    suite.clear_cache()
    return {f"{state} cache, s": getattr(suite, f"measure_{command}")().cpu_s for state in ("cold", "warm")}


def compare_command(context, suites, command, size):
    samples = [[] for _ in suites]
    for index in range(context.repeat_count):
        for suite, suite_samples in zip(suites, samples, strict=True):
            key = f"{suite.checkout.name}/commands/{command}/{size}/{index}"
            suite_samples.append(context.load_or_measure(key, partial(measure_command, suite, command)))
    for suffix in samples[0][0]:
        reference, current = (median(sample[suffix] for sample in suite_samples) for suite_samples in samples)
        yield {
            "Work": f"{command}, {size}, {suffix}",
            "Reference": f"{reference:.4g}",
            "Current": f"{current:.4g}",
            "Speedup": format_ratio(reference / current, 1),
        }


def measure_rows(context):
    for size, scale in SCALES.items():
        with tempfile.TemporaryDirectory() as directory:
            checkouts = context.reference, context.current
            suites = [CommandSuite(checkout, Path(directory, checkout.name), scale) for checkout in checkouts]
            for command in context.select_cases(("check", "fit", "evaluate", "cycle")):
                yield from compare_command(context, suites, command, size)
