"""Measures the figures of docs/fitting.md.

Each fit is a new process with an empty compilation cache, so its time is that of a first use.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.signal import cont2discrete, lfilter

SCRIPT_DIRECTORY = Path(__file__).parent
HEATER_SCENARIO = SCRIPT_DIRECTORY.parents[1] / "tests/released/files/heater_fit.yaml"


def measure_fit(title: str, *arguments: object) -> None:
    with tempfile.TemporaryDirectory() as directory:
        command = [
            Path(sys.executable).with_name("bumpless"),
            "fit",
            *arguments,
            "--out",
            f"{directory}/a.yaml",
        ]
        start_time = time.perf_counter()
        output = subprocess.check_output(
            [*map(str, command), "--json"], env=os.environ | {"BUMPLESS_CACHE": directory}
        )
    elapsed_s, result = time.perf_counter() - start_time, json.loads(output)
    values = {name: float(f"{estimate['value']:.4g}") for name, estimate in result["parameters"].items()}
    print(f"{title}: {elapsed_s:.1f} s\n  {values}")
    for key in ("fit", "validation"):
        if scores := result[key]:
            print(f"  {key}: RMSE {scores['rmse']}, inside the band {scores['inside_band']}")


def write_million_rows(path: Path) -> Path:
    """The heater's equations with a loss of 0.04, a capacity of 6 and a sensor lag of 14, plus noise."""
    generator = np.random.default_rng(0)
    heater = np.repeat(generator.uniform(0, 100, 5000).round(), 200)
    numerator, denominator, _ = cont2discrete(([0.032 / 0.04], np.polymul([6 / 0.04, 1], [14, 1])), 1)
    temperature = 22 + lfilter(numerator[0], denominator, heater) + generator.normal(0, 0.1, len(heater))
    rows = np.column_stack([np.arange(len(heater)), heater, temperature])
    np.savetxt(path, rows, fmt="%.7g", delimiter=",", header="Time,Q1,T1", comments="")
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "shared_directory",
        nargs="?",
        type=Path,
        default=SCRIPT_DIRECTORY.parents[2] / "shared",
        help="holds data/",
    )
    data_directory = parser.parse_args().shared_directory / "data"
    heater_logs = sorted((data_directory / "tclab_one_heater").glob("*.csv"))
    measure_fit("step test", HEATER_SCENARIO, heater_logs[1])
    for held_out_log in heater_logs:
        measure_fit(
            f"all but {held_out_log.name}",
            HEATER_SCENARIO,
            *(path for path in heater_logs if path != held_out_log),
            "--validate",
            held_out_log,
        )
    tank_log = data_directory / "cascaded_tanks" / "dataBenchmark.csv"
    columns = ("--validate-column", "pump=uVal", "--validate-column", "level=yVal")
    measure_fit(
        "cascaded tanks", SCRIPT_DIRECTORY / "cascaded_tanks.yaml", tank_log, "--validate", tank_log, *columns
    )
    two_heater_logs = sorted((data_directory / "tclab_two_heaters").glob("two_heater_*.txt"))
    measure_fit("two heaters, no equations", SCRIPT_DIRECTORY / "two_heaters.yaml", *two_heater_logs)
    with tempfile.TemporaryDirectory() as log_directory:
        measure_fit("a million rows", HEATER_SCENARIO, write_million_rows(Path(log_directory) / "long.csv"))
