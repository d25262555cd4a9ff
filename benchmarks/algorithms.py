"""Trains each algorithm on an example, then engages its policy on that example's twin over Modbus.

Each has one seed. Results are saved in `--out`, and a run that is already there is not repeated.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml
from pipeline import run_case

from bumpless.plant.equipment import load_equipment
from bumpless.plant.scenario.algorithm_registry import list_algorithms
from bumpless.plant.scenario.loader import load_scenario

BUMPLESS = str(Path(sys.executable).with_name("bumpless"))
ROWS = [f"heat_exchanger:{name}" for name in list_algorithms(has_discrete_actuators=False)]
ROWS += [f"pump_station:{name}" for name in list_algorithms(has_discrete_actuators=True)]
CYCLE_COUNT, REAL_PERIOD_S = 100, 0.08


def deploy_on_twin(run_directory: Path, example: str) -> dict:
    result_path = run_directory / "twin.json"
    if result_path.exists():
        return json.loads(result_path.read_text())
    period_s = load_scenario(example).period
    with tempfile.TemporaryDirectory() as state_directory:
        with socket.create_server(("127.0.0.1", 0)) as server:
            port_override = {"port": server.getsockname()[1]}
        equipment_path = Path(state_directory, "equipment.yaml")
        equipment_path.write_text(
            yaml.safe_dump(
                yaml.safe_load(load_equipment(f"{example}.modbus").path.read_text()) | port_override
            )
        )
        options = [
            f"--equipment={equipment_path}",
            f"--speed={period_s / REAL_PERIOD_S}",
            f"--state-dir={state_directory}",
        ]
        twin_command = [BUMPLESS, "twin", example, f"--local={run_directory}", *options]
        with subprocess.Popen(
            twin_command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as twin:
            try:
                next(line for line in twin.stdout if b"serving" in line)
                deploy_command = [
                    BUMPLESS,
                    "deploy",
                    run_directory,
                    "--engage",
                    f"--duration={CYCLE_COUNT * period_s}",
                    "--json",
                    *options,
                ]
                result_path.write_bytes(
                    subprocess.run(deploy_command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE).stdout
                )
            finally:
                twin.terminate()
    return json.loads(result_path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, metavar="EXAMPLE:ALGORITHM")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    print("| example | algorithm | accepted | before the polish | final | CPU seconds | on the twin |")
    for example, algorithm in (row.split(":") for row in options.rows):
        run = run_case(options.out, example, algorithm, 0)
        deployment = deploy_on_twin(options.out / f"{example}-{algorithm}-0", example)
        costs = (f"{run[key]:.3f}" for key in ("ratio_before_polish", "ratio"))
        states = {name: count for name, count in deployment.get("states", {}).items() if count}
        outcome = states if deployment["ok"] else deployment["cause"] or deployment["refused"]
        cells = (example, algorithm, run["accepted"], *costs, f"{run['cpu_seconds']:.0f}", outcome)
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
