"""Finds the shortest period that each driver sustains.

The loop is engaged and recording, against the tests' peers on loopback (see .ci/run). A period is sustained
if 1,000 consecutive cycles run with no hold, no skipped slot and no trip.
"""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests/deploy/drivers"))
import test_drivers as driver_tests

from bumpless.deploy.drivers.driver import create_transport
from bumpless.deploy.drivers.tag_equipment import TagEquipment
from bumpless.deploy.policy_file import PolicyFile
from bumpless.deploy.recording.recorder import Recorder
from bumpless.deploy.runtime.clock import RealClock
from bumpless.deploy.runtime.scan_loop import ScanLoop
from support import deploy_fixtures as fixtures
from support import peer_processes as peers
from support.ports import allocate_port

PERIODS_MS = (2, 5, 10, 20, 50, 100)
CYCLE_COUNT = 1000


def start_node_opcua(stack, directory):
    port, os.environ["BUMPLESS_PASSWORD"] = allocate_port(), "test only"
    stack.enter_context(peers.run_node_opcua_server(directory, port))
    return fixtures.write_equipment_file(
        directory, {"url": f"opc.tcp://127.0.0.1:{port}"}, driver_tests.OPCUA
    )


PEER_FACTORIES = {
    "python": driver_tests.PEER_FACTORIES["python"],
    "modbus_tcp": driver_tests.start_libmodbus_tcp,
    "modbus_rtu": driver_tests.start_libmodbus_rtu,
    "opcua": start_node_opcua,
}


def measure_cycle_times(equipment_file, period_s):
    """Returns the cycles' times in milliseconds, or None if `period_s` was not sustained."""
    policy = PolicyFile.from_bytes(fixtures.create_policy_bytes({"period": period_s}))
    with closing(
        TagEquipment(
            equipment_file, policy.manifest, create_transport(equipment_file, equipment_file.path.parent)
        )
    ) as equipment:
        wiring = equipment.connect()
        for _ in range(200):  # Warms up the peer: Node.js compiles just in time.
            equipment.read(1.0)

        def stop_on_alarm(message):
            if not message.endswith(("arming", "active")):
                loop.request_stop()

        loop = ScanLoop(policy.manifest, policy, equipment, wiring, RealClock(), stop_on_alarm)
        metadata = {"columns": loop.cycle_log.columns, "names": loop.supervisor.names}
        loop.cycle_log.recorder = recorder = Recorder(equipment_file.path.parent, metadata)
        loop.request_engage()
        loop.run((CYCLE_COUNT + 2) * period_s)
        recorder.close()
    summary = loop.cycle_log.build_summary()
    if summary["states"]["active"] < CYCLE_COUNT or summary["alarms"]:
        print(f"  {period_s * 1e3:g} ms: {list(summary['alarms'])} after {summary['cycles']} cycles")
        return None
    return pd.read_csv(recorder.directory / "cycles-000001.csv")[["read_s", "decide_s", "write_s"]] * 1e3


def find_shortest_period(driver):
    with ExitStack() as stack:
        equipment_file = PEER_FACTORIES[driver](
            stack, Path(stack.enter_context(tempfile.TemporaryDirectory()))
        )
        for period_ms in PERIODS_MS:
            if (times_ms := measure_cycle_times(equipment_file, period_ms / 1e3)) is not None:
                totals_ms, medians = (
                    times_ms.sum(axis=1),
                    ", ".join(f"{value:.2f}" for value in times_ms.median()),
                )
                return (
                    f"{period_ms} ms is sustained; a cycle takes {totals_ms.median():.2f} ms "
                    f"(read, decide, write: {medians}), at most {totals_ms.max():.2f}"
                )
    return "no period was sustained"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drivers", nargs="*", default=list(PEER_FACTORIES), help=", ".join(PEER_FACTORIES))
    for name in parser.parse_args().drivers:
        print(f"{name}: {find_shortest_period(name)}")
