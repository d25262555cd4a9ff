"""Runs the loop and its recorder on the virtual clock, and fails if the memory of either process grows.

One read in 500 gets no reply, so that holds and alarms are exercised too. Linux only.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from bumpless.api.deployment import load_policy
from bumpless.deploy.recording.recorder import Recorder
from bumpless.deploy.runtime.scan_loop import ScanLoop
from bumpless.deploy.safety.equipment_protocol import NoReplyError
from bumpless.plant.scenario.loader import load_scenario
from bumpless.sims.twin.simulated_driver import SimulatedEquipment

SAMPLE_COUNT = 10
READS_PER_LOSS = 500
MAX_GROWTH_MB = 2.0


def read_resident_mb(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


class LossyEquipment(SimulatedEquipment):
    def __init__(self, scenario, signal_spec, on_read):
        super().__init__(scenario, signal_spec)
        self._read_count, self._on_read = 0, on_read

    def read(self, timeout_s):
        self._read_count += 1
        self._on_read(self._read_count)
        if self._read_count % READS_PER_LOSS == 0:
            raise NoReplyError("injected loss of a reply")
        return super().read(timeout_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_directory", type=Path)
    parser.add_argument("cycle_count", nargs="?", type=float, default=1e7, help="default: 1e7")
    options = parser.parse_args()
    cycle_count, policy, samples_mb = int(options.cycle_count), load_policy(options.run_directory), []

    def sample_memory(read_count):
        if read_count % (cycle_count // SAMPLE_COUNT) == 0:
            loop_mb, recorder_mb = read_resident_mb(os.getpid()), read_resident_mb(recorder.process.pid)
            samples_mb.append((loop_mb, recorder_mb))
            print(
                f"{read_count:>11,} cycles: loop {loop_mb:.2f} MB, recorder {recorder_mb:.2f} MB", flush=True
            )

    equipment = LossyEquipment(load_scenario(options.run_directory), policy.manifest, sample_memory)
    loop = ScanLoop(policy.manifest, policy, equipment, equipment.connect(), equipment.clock)
    with tempfile.TemporaryDirectory() as directory:
        metadata = {"columns": loop.cycle_log.columns, "names": loop.supervisor.names, "parts": 2}
        loop.cycle_log.recorder = recorder = Recorder(Path(directory), metadata, is_lossless=True)
        start_time = time.perf_counter()
        loop.request_engage()
        loop.run(cycle_count * policy.manifest.period)
        recorder.close()
        part_names = sorted(path.name for path in recorder.directory.glob("*.csv"))
    summary = loop.cycle_log.build_summary()
    growth_mb = [max(column) - column[0] for column in zip(*samples_mb, strict=True)]
    cycle_us = (time.perf_counter() - start_time) / cycle_count * 1e6
    metrics = {"us_per_cycle": cycle_us, "growth_mb": growth_mb, "parts": part_names}
    print(json.dumps(metrics | {key: summary[key] for key in ("states", "cause", "unrecorded_cycles")}))
    return summary["tripped"] or max(growth_mb) > MAX_GROWTH_MB


if __name__ == "__main__":
    sys.exit(main())
