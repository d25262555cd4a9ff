"""The CPU time of `bumpless run`, with a cold and with a warm compilation cache."""

import json
import tempfile


def measure_run(checkout, scenario, run_directory, changes=None, cache_directory=None):
    settings = [f"--set={key}={value}" for key, value in (changes or {}).items()]
    arguments = ("run", scenario, "--out", run_directory, "--overwrite", *settings)
    usage = checkout.measure_command(*arguments, cache_directory=cache_directory)
    report = json.loads((run_directory / "report.json").read_text())
    return usage._asdict() | {"accepted": report["accepted"], "cost": report["cost"]}


def measure_cold_and_warm_runs(checkout, scenario, run_directory, changes=None):
    """Returns the warm run's measurements, and `cold_cpu_s` of the run that filled its cache."""
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (measure_run(checkout, scenario, run_directory, changes, cache) for _ in range(2))
    return warm | {"cold_cpu_s": cold["cpu_s"]}
