"""The scan loop at 1 kHz, engaged and recording, on equipment with no latency."""

import math
import tempfile
from pathlib import Path

import pandas as pd

from bumpless.deploy.recording.recorder import Recorder
from bumpless.deploy.runtime.clock import RealClock
from bumpless.deploy.runtime.scan_loop import ScanLoop
from bumpless.deploy.safety.equipment_protocol import Reading
from bumpless.deploy.safety.link_monitor import COUNTER_MODULUS, WiringSpec

PERIOD_S = 0.001


class ZeroLatencyEquipment:
    """A PLC with the handshake, whose plant stays at its setpoints."""

    def __init__(self, manifest):
        vectors, actuator_count = manifest.test_vectors, len(manifest.actuators)
        self._setpoint, self._applied = vectors.setpoint[0], vectors.applied[0]
        self._feedback, self._counter, self._is_granted = [math.nan] * actuator_count, 0, False
        zeros = (0.0,) * actuator_count
        self.wiring = WiringSpec(True, zeros, (None,) * actuator_count, zeros, {}, ())

    def read(self, timeout_s):
        self._counter = (self._counter + 1) % COUNTER_MODULUS
        setpoint = self._setpoint
        return Reading(setpoint, setpoint, self._applied, self._feedback, (), self._counter, self._is_granted)

    def encode_command(self, command, low, high):
        return list(map(min, map(max, command, low), high))

    def write(self, command, echo, request, timeout_s):
        self._applied, self._is_granted = command, bool(request)


class ProfilingClock(RealClock):
    """Records the real seconds between the end of one wait and the start of the next."""

    def __init__(self, speed):
        super().__init__(speed)
        self.busy_times_s, self._wake_time = [], 0.0

    def wait_until(self, time_s, is_cancelled=bool):
        self.busy_times_s.append((self.get_time() - self._wake_time) / self.speed)
        super().wait_until(time_s, is_cancelled)
        self._wake_time = self.get_time()


def run_loop(policy, duration_s):
    """Returns each cycle's busy time in seconds, the recorded cycles, and the loop's summary."""
    manifest = policy.manifest
    equipment, clock = ZeroLatencyEquipment(manifest), ProfilingClock(manifest.period / PERIOD_S)
    loop = ScanLoop(manifest, policy, equipment, equipment.wiring, clock)
    with tempfile.TemporaryDirectory() as directory:
        metadata = {"columns": loop.cycle_log.columns, "names": loop.supervisor.names}
        loop.cycle_log.recorder = recorder = Recorder(Path(directory), metadata)
        loop.request_engage()
        loop.run(duration_s * clock.speed)
        recorder.close()
        cycles = pd.concat(
            pd.read_csv(part, low_memory=False) for part in recorder.directory.glob("cycles-*.csv")
        )
    return clock.busy_times_s[1:], cycles, loop.cycle_log.build_summary()
