"""Measures how the operator page and hot swaps affect the loop's timing, on an example's twin in real time.

The swaps alternate between the run's policy and a copy of it under another name.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from multiprocessing import Pool
from pathlib import Path

import pandas as pd
import yaml

from bumpless.api import replay
from bumpless.api.deployment import load_policy
from bumpless.deploy.hmi.http_client import find_running_page
from bumpless.deploy.policy_file import attach_manifest
from bumpless.deploy.runtime.trip_latch import Installation
from bumpless.plant.equipment import load_equipment

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.deploy_fixtures import BUMPLESS, write_yaml
from support.ports import allocate_port

KILL_INTERVAL_S = 5


def send_requests(port, path, duration_s):
    connection, end_time, request_count = HTTPConnection("127.0.0.1", port), time.monotonic() + duration_s, 0
    while time.monotonic() < end_time:
        connection.request("POST" if path == "/command" else "GET", path)
        connection.getresponse().read()
        request_count += 1
    return request_count


def run_phases(page_stem, copy_path, duration_s):
    """Yields each phase's label when it ends."""
    page = find_running_page(page_stem)
    time.sleep(duration_s)
    yield "idle"
    with Pool(3) as pool:
        request_counts = pool.starmap(
            send_requests, [(page.port, path, duration_s) for path in ("/trends", "/metrics", "/command")]
        )
    yield f"{sum(request_counts)} requests"
    kill_count = int(duration_s // KILL_INTERVAL_S)
    for _ in range(kill_count):
        os.kill(find_running_page(page_stem).pid, signal.SIGKILL)
        time.sleep(KILL_INTERVAL_S)
    yield f"killed {kill_count} times"
    swap_count = 0
    for index in range(int(duration_s)):
        swap_count += page.send_command(f"swap {'previous' if index else copy_path}")["outcome"] == "taken"
        time.sleep(0.85)
    yield f"{swap_count} swaps"


def print_phase(label, cycles):
    cycle_times_ms = 1e3 * (cycles["read_s"] + cycles["decide_s"] + cycles["write_s"])
    print(
        f"{label}: {cycles['state'].value_counts().to_dict()}, {cycles['skipped'].sum()} skipped, median "
        f"{cycle_times_ms.median():.1f} ms, longest {cycle_times_ms.max():.1f} ms, latest start "
        f"{1e3 * cycles['wake_late_s'].max():.1f} ms; causes {set(cycles['cause'].dropna())}"
    )


def measure_page_load(run_directory, duration_s, state_directory):
    policy, copy_path = load_policy(run_directory), state_directory / "copy.onnx"
    example, pipes = (
        policy.manifest.name,
        {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True},
    )
    copy_path.write_bytes(attach_manifest(policy.data, policy.manifest.model_copy(update={"name": "copy"})))
    equipment = yaml.safe_load(load_equipment(f"{example}.modbus").path.read_text())
    equipment_path = write_yaml(state_directory / "equipment.yaml", equipment, {"port": allocate_port()})
    options = ["--equipment", equipment_path, "--state-dir", state_directory, "--json"]
    twin = subprocess.Popen([BUMPLESS, "twin", example, *options], stdout=subprocess.DEVNULL, **pipes)
    twin.stderr.readline()
    command = [BUMPLESS, "deploy", run_directory, *options, "--page", "--engage"]
    loop = subprocess.Popen(command, stdout=subprocess.PIPE, **pipes)
    try:
        next(line for line in loop.stderr if "s  active" in line)
        time.sleep(1)
        page_stem = Installation(load_equipment(equipment_path), state_directory, print).page_stem
        start_time = time.time()
        end_times = {label: time.time() for label in run_phases(page_stem, copy_path, duration_s)}
    finally:
        loop.terminate()
        recording = json.loads(loop.communicate()[0])["recording"]
        twin.terminate()
        twin.wait()
    cycles = pd.read_csv(f"{recording}/cycles-000001.csv")
    for label, end_time in end_times.items():
        print_phase(label, cycles[cycles["time"].between(start_time, end_time)])
        start_time = end_time
    swap_cycles = cycles[cycles["policy"].diff() > 0]
    commands, applied = (
        swap_cycles.filter(regex=rf"^{name}\.").to_numpy() for name in ("command", "applied")
    )
    print(f"largest move on the cycle of a swap: {abs(commands - applied).max():g}")
    start_time = time.perf_counter()
    result = replay(recording)
    print(f"replay: {result['reproduced']} of {result['cycles']} in {time.perf_counter() - start_time:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_directory", help="a run of an example")
    parser.add_argument("duration_s", nargs="?", type=float, default=15.0, help="of each phase; default: 15")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        measure_page_load(arguments.run_directory, arguments.duration_s, Path(directory))
