"""The loop against a twin: in one process on a virtual clock, or as a child process over a real socket."""

import gc
import json
import subprocess
import threading
import time
from contextlib import contextmanager

from bumpless.deploy.drivers.tag_equipment import TagEquipment
from bumpless.deploy.recording.cycle_table import CycleTable
from bumpless.deploy.recording.reader import Recording
from bumpless.deploy.runtime.clock import VirtualClock
from bumpless.deploy.runtime.scan_loop import ScanLoop
from bumpless.deploy.safety.equipment_protocol import NoReplyError, RefusedError
from bumpless.deploy.safety.site_limits import apply_site_limits
from bumpless.sims.twin.service import TwinService
from bumpless.sims.twin.twin import Twin
from support.deploy_fixtures import (
    BUMPLESS,
    PERIOD,
    SCAN,
    IntegratorPolicy,
    create_equipment_file,
    create_manifest,
    create_scenario,
)

SAFE_VALUES = (1.0, 0.0)
# For tests that must not skip a cycle. At this speed a stall of 200 ms fits in a read's or a write's time.
SLOW_SPEED = 0.25


class PlcLog(list):
    """The twin's event log. Tests assert on it because it is independent of the loop's recording."""

    def list_events(self, event, start=-1.0, end=1e9):
        return [entry for entry in self[:] if entry["event"] == event and start <= entry["time"] < end]

    def list_writes(self, start=-1.0, end=1e9):
        return [entry["values"] for entry in self.list_events("write", start, end)]

    def list_commands(self, start=-1.0, end=1e9):
        writes = [write for write in self.list_writes(start, end) if "command.pump" in write]
        return [(write["command.pump"], write["command.heater"]) for write in writes]

    def find_first_time(self, event, predicate=lambda entry: True, start=-1.0):
        return next((entry["time"] for entry in self.list_events(event, start) if predicate(entry)), None)

    def find_grant_time(self, start=-1.0):
        return self.find_first_time("scan", lambda scan: scan["granted"], start)

    def find_shed_time(self):
        granted = self.find_grant_time()
        return (
            None
            if granted is None
            else self.find_first_time("scan", lambda scan: not scan["granted"], granted)
        )

    def find_safe_time(self):
        return self.find_first_time("write", lambda write: tuple(write["values"].values())[:2] == SAFE_VALUES)


class InProcessTransport:
    """A transport that calls the twin directly."""

    groups = ["pump", "heater"]

    def __init__(self, twin):
        self.twin = twin

    def connect(self, points):
        self.inputs = [point.name for point in points if not point.is_written]
        return {}

    def read(self, timeout):
        if self.twin.get_fault("dead") or self.twin.pop_reply_fault():
            raise NoReplyError("lost")
        return {name: self.twin.tags[name] for name in self.inputs}

    def write(self, values, timeout):
        if self.twin.get_fault("dead"):
            raise NoReplyError("lost")
        if refused := self.twin.write_tags(values):
            raise RefusedError(self.groups.index(refused[0].removeprefix("command.")), "no")
        if self.twin.pop_reply_fault():
            raise NoReplyError("lost")

    def close(self):
        pass


class LoopHarness:
    """Engaged by 0.6 s. `events` maps a time in plant seconds to a callable that runs then."""

    def __init__(self, *faults, policy=None, plant=None, tags=None, installation=None, local=None, **fields):
        self.log, self.messages, self.events = PlcLog(), [], {}
        file, self.policy = create_equipment_file(tags), policy or IntegratorPolicy()
        self.twin = Twin(create_scenario(plant), file, self.log.append, local=local)
        for fault in faults:
            self.twin.inject_fault(fault)
        installed_manifest = apply_site_limits(create_manifest(plant, **fields), file)
        self.equipment = TagEquipment(file, installed_manifest, InProcessTransport(self.twin))
        self.clock = VirtualClock(self._run_until)
        self.loop = ScanLoop(
            installed_manifest,
            self.policy,
            self.equipment,
            self.equipment.connect(),
            self.clock,
            self.messages.append,
            installation,
        )

    def _run_until(self, time_s):
        self.twin.run_until(time_s)
        for due in sorted(event_time for event_time in self.events if event_time <= time_s + 1e-9):
            self.events.pop(due)()

    def run(self, duration=6.0, engage=True):
        if engage:
            self.loop.request_engage()
        self.loop.run(duration)
        self.twin.run_until(self.clock.get_time() + PERIOD)
        self.summary = self.loop.cycle_log.build_summary()
        return self


def wait_until(condition, timeout_s=30.0):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition!r} was still false after {timeout_s=}"
        time.sleep(0.02)
    return result


class ServedTwin:
    """A twin in real time on a thread of the test's process."""

    def __init__(self, file, directory, serial=None, speed=1.0):
        self.file, self.directory, self.log, self.children = file, directory, PlcLog(), []
        self.twin, self.speed = Twin(create_scenario(), file, self.log.append), speed
        self.service = TwinService(self.twin, speed, directory / "state", serial, lambda _: None)

    def start_deploy(self, policy, *options, **popen):
        command = [BUMPLESS, "deploy", policy, "--equipment", self.file.path, "--json", *options]
        command += ["--speed", str(self.speed)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.children.append(subprocess.Popen(command, **pipes | popen))
        return self.children[-1]

    def start_engaged(self, policy, *options, **popen):
        """Return once the policy has written several distinct commands."""
        start = self.twin.time_s
        child = self.start_deploy(policy, "--engage", *options, **popen)
        wait_until(lambda: child.poll() is not None or len(set(self.log.list_commands(start))) > 2)
        assert child.poll() is None, child.communicate()
        return child

    def inject_fault(self, fault):
        """Return the plant time at which the fault started."""
        count = len(self.log.list_events("fault"))
        self.service.inject_fault(fault)
        return wait_until(lambda: self.log.list_events("fault")[count:])[0]["time"]

    def inject_between_cycles(self, fault):
        """As `inject_fault`, but just after the loop's next write, so that a read encounters it first."""
        twin, count = self.twin, len(self.log.list_events("fault"))

        def receive_and_inject(values):
            del twin.write_tags
            refused = twin.write_tags(values)
            twin.inject_fault(fault)
            twin._update_faults()
            return refused

        twin.write_tags = receive_and_inject
        return wait_until(lambda: self.log.list_events("fault")[count:])[0]["time"]

    def wait_for_cycle(self, **expected):
        """Wait until the last row of the newest recording has the `expected` values."""
        recording = Recording(max(self.directory.glob("state/*/recordings/*")))

        def has_expected_row():
            cycles = CycleTable(recording.columns, list(recording.read_rows()))
            return len(cycles) and all(cycles[column][-1] == value for column, value in expected.items())

        wait_until(has_expected_row)

    def wait_periods(self, period_count):
        end_time = self.twin.time_s + period_count * PERIOD + SCAN
        wait_until(lambda: self.twin.time_s >= end_time)


@contextmanager
def serve_twin(file, directory, **options):
    served, ready = ServedTwin(file, directory, **options), threading.Event()
    thread = threading.Thread(target=served.service.run, args=(None, ready.set))
    gc.disable()  # Collecting a test session's heap would stall the twin beyond the read timeout.
    thread.start()
    try:
        wait_until(lambda: ready.is_set() or not thread.is_alive())
        assert ready.is_set()
        yield served
    finally:
        for child in served.children:
            if child.poll() is None:
                child.kill()
                child.communicate()
        served.service.request_stop()
        thread.join()
        gc.enable()


def collect_result(child, terminate=True):
    """Return the child's exit code and its JSON result."""
    if terminate:
        child.terminate()
    out, errors = child.communicate(timeout=30)
    assert out, errors
    return child.returncode, json.loads(out)
