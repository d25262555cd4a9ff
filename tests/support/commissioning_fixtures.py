"""Policies with step responses, and an in-process twin with a register transport and a virtual clock."""

import json
from types import SimpleNamespace

import numpy as np

from bumpless.api import connection
from bumpless.deploy.control.controller import Controller
from bumpless.deploy.drivers.modbus_registers import RegisterLayout
from bumpless.deploy.policy_file import PolicyFile, attach_manifest
from bumpless.deploy.runtime.clock import VirtualClock
from bumpless.deploy.safety.manifest import ReferenceVectors
from bumpless.sims.twin.twin import Twin
from support import deploy_fixtures as fixtures
from support.loop_harness import PlcLog

# The test plant's response in closed form: two lags of 1 s, after a mean delay of 50 ms.
STEP_RESPONSE = 1 - np.exp(0.05 - fixtures.PERIOD * np.arange(1, 101))
RESPONSES = {
    "pump": {"size": 0.5, "change": np.outer(STEP_RESPONSE, [1, 0, 0]).tolist()},
    "heater": {"size": 5, "change": np.outer(STEP_RESPONSE, [0, 5, 0]).tolist()},
}


def save_policy(path, gain=fixtures.GAIN, changes=None, **fields):
    manifest = fixtures.add_reference_vectors(
        fixtures.create_manifest(changes, **{"step_responses": RESPONSES, **fields})
    )
    vectors = manifest.test_vectors.model_dump()
    step, memory = (
        PolicyFile.from_bytes(attach_manifest(fixtures.create_graph(gain), manifest)),
        np.zeros((1, 1), np.float32),
    )
    for index in range(3):
        inputs = [*(vectors[key][index] for key in ("measured", "setpoint", "applied")), [1]]
        command, _, memory = step(*(np.array([row], np.float32) for row in inputs), memory)
        vectors["policy"][index] = command[0].tolist()
    path.write_bytes(
        attach_manifest(
            fixtures.create_graph(gain),
            manifest.model_copy(update={"test_vectors": ReferenceVectors(**vectors)}),
        )
    )
    return path


def read_events(recording):
    with open(f"{recording}/events.jsonl") as file:
        return [json.loads(line) for line in file]


class RegisterTransport:
    """A transport that shares only addresses and bytes with the twin, so that two files can disagree."""

    groups = ["all"]

    def __init__(self, twin):
        self.twin, self.twin_layouts = twin, [RegisterLayout(point) for point in twin.points.values()]

    def connect(self, points):
        self.client_layouts = {point.name: RegisterLayout(point) for point in points}
        return {}

    def read(self, timeout):
        tables = self._build_tables()
        return {
            name: layout.unpack_raw(tables[layout.table], 0)
            for name, layout in self.client_layouts.items()
            if not layout.point.is_written
        }

    def read_output(self, name, timeout):
        return self.client_layouts[name].unpack_raw(self._build_tables()[self.client_layouts[name].table], 0)

    def write(self, values, timeout):
        tables, written = (
            self._build_tables(),
            [layout for layout in self.twin_layouts if layout.point.is_written],
        )
        for name, raw in values.items():
            client_layout = self.client_layouts[name]
            tables[client_layout.table][2 * client_layout.start : 2 * client_layout.end] = (
                client_layout.pack_raw(raw)
            )
        self.twin.write_tags({layout.name: layout.unpack_raw(tables[layout.table], 0) for layout in written})

    def close(self):
        pass

    def _build_tables(self):
        tables = {layout.table: bytearray(200) for layout in self.twin_layouts}
        for layout in self.twin_layouts:
            raw = self.twin.tags[layout.name]
            tables[layout.table][2 * layout.start : 2 * layout.end] = layout.pack_raw(
                np.nan if raw is None else raw
            )
        return tables


def install_virtual_plant(monkeypatch, file, scenario=None, seed=0, local=None, settle_s=0.0):
    """Route the API's connections to a new twin. The result's `at` maps run times to callbacks."""
    plant = SimpleNamespace(log=PlcLog(), at={})
    law = local and Controller(local, local.fallback)
    plant.twin = twin = Twin(scenario or fixtures.create_scenario(), file, plant.log.append, seed, law)
    twin.run_until(settle_s)

    def create_clock(speed):
        start_s = twin.time_s

        def run_until(time_s):
            twin.run_until(start_s + time_s)
            for due_s in sorted(event_s for event_s in plant.at if event_s <= time_s + 1e-9):
                plant.at.pop(due_s, bool)()

        return VirtualClock(run_until)

    monkeypatch.setattr(connection, "create_transport", lambda *_: RegisterTransport(twin))
    monkeypatch.setattr(connection, "RealClock", create_clock)
    return plant
