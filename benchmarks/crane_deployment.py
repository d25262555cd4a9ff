"""Controls the crane's twin in real time over Modbus, and kills the loop during a move.

`bumpless twin` and `bumpless deploy` run as two processes. The loop completes four moves and is killed during
the fifth. Every check uses the true values in the twin's log.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from bumpless.plant.equipment import load_equipment
from bumpless.plant.scenario.loader import load_scenario

BUMPLESS = str(Path(sys.executable).with_name("bumpless"))
EQUIPMENT = "gantry_crane.modbus"
SETPOINTS = (0.0, 0.9, -0.6, 0.2, -0.9, 0.9)  # The loop starts during the first.
FIRST_MOVE_S, HOLD_S = 10.0, 6.0
START_TIMES_S = [0.0] + [FIRST_MOVE_S + HOLD_S * index for index in range(len(SETPOINTS) - 1)]
KILL_DELAY_S = 1.4  # From the start of the last move.


def run_deployment(run_directory, seed, state_directory):
    """Returns the twin's log and the loop's recorded cycles."""
    log_path = state_directory / "twin.jsonl"
    arguments = [run_directory, "--equipment", EQUIPMENT, "--state-dir", state_directory]
    twin_options = [f"--seed={seed}", f"--log={log_path}", f"--duration={START_TIMES_S[-1] + 4}"]
    twin_options += [
        f"--fault=setpoint position {setpoint} at {time_s}"
        for setpoint, time_s in zip(SETPOINTS, START_TIMES_S, strict=True)
    ]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    with subprocess.Popen(
        [BUMPLESS, "twin", *arguments, *twin_options], stderr=subprocess.PIPE, text=True, **streams
    ) as twin:
        assert "serving" in (line := twin.stderr.readline()), line
        kill_time = time.monotonic() + START_TIMES_S[-1] + KILL_DELAY_S
        with subprocess.Popen([BUMPLESS, "deploy", *arguments, "--engage"], **streams) as loop:
            time.sleep(kill_time - time.monotonic())
            loop.kill()
        twin.communicate()
    log = pd.json_normalize([json.loads(line) for line in log_path.read_text().splitlines()])
    return log.set_index("time"), pd.read_csv(next(state_directory.glob("*/recordings/*/cycles-000001.csv")))


def check_deployment(scenario, log, cycles):
    """Prints the measurements, and returns whether every check passed."""
    scans = log[log["event"] == "scan"]
    position, requirement = scans["truth.position"], scenario.accept.goals["position"]
    tolerance, moves = scenario.goals["position"].tolerance, []
    for start_s, previous_setpoint, setpoint in zip(
        START_TIMES_S[1:-1], SETPOINTS, SETPOINTS[1:], strict=False
    ):
        error = position.loc[start_s : start_s + HOLD_S] - setpoint
        settling_s = error.index[error.abs() > tolerance][-1] - start_s
        overshoot = max((error / (setpoint - previous_setpoint)).max(), 0)
        sway = scans["truth.angle"].loc[start_s + HOLD_S - 1 : start_s + HOLD_S].abs().max()
        moves.append((settling_s, overshoot, abs(error.iloc[-1]), sway))
    settling_s, overshoot, offset, sway = pd.DataFrame(moves).max()
    last_write_time = log[log["event"] == "write"].index[-1]
    shed_time = scans.index[(scans.index > START_TIMES_S[1]) & ~scans["granted"].astype(bool)][0]
    low, high = scenario.limits["position"].operate
    cycle_times_s = cycles[["read_s", "decide_s", "write_s"]].sum(axis=1)
    metrics = {
        "worst_settling_s": settling_s,
        "worst_overshoot": overshoot,
        "worst_offset_m": offset,
        "worst_sway_in_last_second_rad": sway,
        "speed_at_kill_m_s": scans["truth.speed"].asof(last_write_time),
        "shed_after_s": shed_time - last_write_time,
        "stopped_at_m": position.iloc[-1],
        "final_speed_m_s": scans["truth.speed"].iloc[-1],
        "cycle_ms_median": cycle_times_s.median() * 1e3,
        "cycle_ms_p99": cycle_times_s.quantile(0.99) * 1e3,
    }
    checks = {
        "goals_met": settling_s <= requirement.settling_time and overshoot <= requirement.overshoot,
        "shed_in_time": 0 <= metrics["shed_after_s"] <= load_equipment(EQUIPMENT).watchdog.timeout + 1e-6,
        "stopped_inside": position.between(low, high).all() and abs(metrics["final_speed_m_s"]) < 0.01,
    }
    output = {name: round(float(value), 4) for name, value in metrics.items()}
    output |= {name: bool(has_passed) for name, has_passed in checks.items()}
    print(json.dumps(output | cycles["state"].value_counts().to_dict()))
    return all(checks.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_directory", type=Path, help="a run of gantry_crane")
    parser.add_argument("seeds", nargs="*", type=int, default=[0, 1, 2])
    options, has_failed = parser.parse_args(), False
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as directory:
            log, cycles = run_deployment(options.run_directory, seed, Path(directory))
            has_failed |= not check_deployment(load_scenario(options.run_directory), log, cycles)
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
