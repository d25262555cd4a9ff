"""Runs `bumpless run` as a user would, and tabulates the results.

    python benchmarks/pipeline.py quadruple_tank gantry_crane --algorithms ppo trpo ddpg --seeds 5

A case is an example's name or a key of `CASES`. Results are saved in `--out`, and a run that is already there
is not repeated. Times are valid only with one job on an otherwise idle machine.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bumpless.plant.scenario.loader import list_example_paths, load_scenario

SCRIPT_DIRECTORY = Path(__file__).parent
NO_POLISH = "training.polish=false"
DETUNED_PI = "{gain: 0.15, integral_time: 200 s}"
DETUNED_PD = "{goal: position, gain: 60, integral_time: 0, derivative_time: 1.5 s}"

# A scenario and its overrides.
CASES: dict[str, tuple[str, ...]] = {
    "real_pendulum": (str(SCRIPT_DIRECTORY / "real_pendulum.yaml"),),
    **{path.stem: (str(path),) for path in (SCRIPT_DIRECTORY / "more_plants").glob("*.yaml")},
    "tank_poor_gains": (
        "quadruple_tank",
        f"baseline={{type: pid, retune: false, loops: {{pump1: {DETUNED_PI}, pump2: {DETUNED_PI}}}}}",
        NO_POLISH,
    ),
    "crane_poor_gains": (
        "gantry_crane",
        f"baseline={{type: pid, retune: false, loops: {{drive: {DETUNED_PD}}}}}",
        "accept=null",
        "stages.0.budget=null",
        NO_POLISH,
    ),
}


def run_case(output_directory: Path, case: str, algorithm: str, seed: int) -> dict:
    run_directory = output_directory / f"{case}-{algorithm}-{seed}"
    result_path = run_directory / "benchmark.json"
    if not result_path.exists():
        scenario, *changes = CASES.get(case, (case,))
        command = [
            str(Path(sys.executable).with_name("bumpless")),
            "run",
            scenario,
            "--out",
            str(run_directory),
        ]
        command += ["--overwrite", f"--algorithm={algorithm}", f"--seed={seed}"]
        start_time = time.perf_counter()
        with (output_directory / f"{run_directory.name}.log").open("w") as log:
            process = subprocess.Popen(
                [*command, *(f"--set={change}" for change in changes)], stdout=log, stderr=log
            )
            _, _, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - start_time
        report = json.loads((run_directory / "report.json").read_text())
        last_stage = report["stages"][-1]
        metrics = {
            "accepted": report["accepted"],
            "baseline": report["baseline"]["type"],
            "baseline_cost": report["cost"]["baseline"],
            "ratio": report["cost"]["policy"] / report["cost"]["baseline"],
            "ratio_before_polish": last_stage["cost"] / last_stage["baseline_cost"],
            "success_rate": report["controllers"]["policy"]["success_rate"],
            "seconds": wall_s,
            "cpu_seconds": usage.ru_utime + usage.ru_stime,
            "megabytes": usage.ru_maxrss / 1024,
        }
        result_path.write_text(json.dumps(metrics))
    return json.loads(result_path.read_text())


def format_median(runs: list[dict], key: str, format_spec: str) -> str:
    """The median, with the range if there are several runs."""
    values = [run[key] for run in runs]
    value_range = f" ({min(values):{format_spec}} to {max(values):{format_spec}})" if len(values) > 1 else ""
    return f"{statistics.median(values):{format_spec}}{value_range}"


def has_residual_policy(example: str) -> bool:
    return 1 not in load_scenario(example).training.authority.values()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(list_example_paths()))
    parser.add_argument("--algorithms", nargs="+", default=["ppo"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    rows = list(itertools.product(options.cases, options.algorithms))
    with ThreadPoolExecutor(options.jobs) as pool:
        jobs = {
            (row, seed): pool.submit(run_case, options.out, *row, seed)
            for seed in range(options.seeds)
            for row in rows
        }
    columns = {"baseline_cost": ".3g", "ratio_before_polish": ".3f", "ratio": ".3f", "success_rate": ".1%"}
    columns |= {"seconds": ".0f", "cpu_seconds": ".0f", "megabytes": ".0f"}
    print("| case | algorithm | baseline | accepted |", " | ".join(columns), "|")
    for row in rows:
        runs = [jobs[row, seed].result() for seed in range(options.seeds)]
        baseline_types = "/".join(sorted({run["baseline"] for run in runs}))
        cells = [*row, baseline_types, f"{sum(run['accepted'] for run in runs)} of {len(runs)}"]
        print(
            "|",
            " | ".join(
                cells + [format_median(runs, key, format_spec) for key, format_spec in columns.items()]
            ),
            "|",
        )
    for algorithm in options.algorithms:
        # The ratio is meaningless where a policy replaces a baseline that cannot do the task at all.
        residual_cases = [
            case for case in options.cases if case in list_example_paths() and has_residual_policy(case)
        ]
        medians = [
            statistics.median(
                jobs[(case, algorithm), seed].result()["ratio"] for seed in range(options.seeds)
            )
            for case in residual_cases
        ]
        if medians:
            mean = statistics.geometric_mean(medians)
            print(f"{algorithm}: the geometric mean of {len(medians)} examples' medians is {mean:.3f}")


if __name__ == "__main__":
    main()
