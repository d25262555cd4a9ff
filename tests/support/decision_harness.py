"""Runs the supervisor cycle by cycle, with a minimal model of the PLC and no plant."""

import math
from functools import cache
from json import dumps, loads

import numpy as np

from bumpless.deploy.safety.link_monitor import LinkStatus, WiringSpec
from bumpless.deploy.safety.status_codes import LoopState, OperatorRequest
from bumpless.deploy.safety.supervisor import Sample, Supervisor
from support import deploy_fixtures as fixtures
from support.deploy_fixtures import IntegratorPolicy

NAN = math.nan
STATE_LETTERS = dict(
    zip(LoopState, "saAhft", strict=True)
)  # Shadow, arming, Active, hold, fallback, tripped.
WIRING = {
    "handshake": True,
    "resolution": (0.0, 0.5),
    "feedback_tolerance": (None, None),
    "feedback_within": (0.0, 0.0),
    "permissives": {"cascade": False, "no_stop": True},
    "tags": ("first", "second"),
}
DERIVED_SIGNAL = {"derived.root": "sqrt(ambient - 4)"}  # NaN while ambient < 4.
# The defaults for the bench plant: 3, 20 and 1000 periods.
GUARD = {"ride_time": 0.6, "recovery_time": 4, "lockout_window": 200}


@cache
def _get_cached_manifest(settings):
    plant, fields = loads(settings)
    return fixtures.create_manifest(plant, **fields)


class DecisionHarness:
    """The PLC is healthy unless the arguments of `step` override a value. `step` returns a state letter."""

    def __init__(self, plant=None, wiring=None, start=LoopState.SHADOW, engaged=True, **fields):
        self.policy, self.wiring = IntegratorPolicy(), WiringSpec(**WIRING | (wiring or {}))
        self.supervisor = Supervisor(_get_cached_manifest(dumps([plant, fields])), self.policy, self.wiring)
        self.memory = self.supervisor.create_memory(1, start)
        self.counter = 100
        self.granted = not self.wiring.handshake
        self.output, self.written, self.history = [5.0, 40.0], [NAN, NAN], []
        if engaged and start == LoopState.SHADOW:
            assert (self.step(operator_request=OperatorRequest.ENGAGE) + self.run_cycles(3)).endswith("AA")

    def step(
        self,
        level=10,
        temperature=40,
        ambient=20,
        setpoint=(12, 50),
        operator_request=0,
        lose_write=False,
        **link,
    ):
        self.counter = link.pop("counter", self.counter + 4) % 65536
        self.granted = link.pop("is_granted", self.granted)
        readback = link.pop("readback", self.output)
        values = {
            "has_reply": True,
            "counter": self.counter,
            "is_granted": self.granted,
            "feedback": self.output,
        }
        values |= {
            "permitted": [True, True],
            "written": self.written,
            "refused_index": -1,
            "skipped_slots": 0,
            **link,
        }
        rows = [level, temperature, ambient], setpoint, readback
        if not values["has_reply"] and not values.pop("stale", False):
            rows = [[NAN] * len(row) for row in rows]
            values |= {"counter": 0, "is_granted": False, "feedback": [NAN, NAN], "permitted": [False, False]}
        floats = ("feedback", "written")
        arrays = {
            key: np.array([value], np.float32 if key in floats else None) for key, value in values.items()
        }
        sample = Sample(
            *(np.float32([row]) for row in (*rows, [1])), np.array([operator_request]), LinkStatus(**arrays)
        )
        self.decision, self.memory = self.supervisor.decide_cycle(self.memory, sample)
        self.history.append((sample, self.decision))
        assert bool(self.cause) == bool(self.decision.cause)
        self.command, self.written = self.decision.command[0].tolist(), [NAN, NAN]
        self.wrote, self.request = self.decision.write.item(), self.decision.request.item()
        if self.wrote and not lose_write:
            self.written, self.granted = self.command, self.request or not self.wiring.handshake
            self.output = self.command if self.granted else self.output
        return STATE_LETTERS[self.decision.state.item()]

    def run_cycles(self, cycle_count, **step_arguments):
        return "".join(self.step(**step_arguments) for _ in range(cycle_count))

    @property
    def cause(self):
        return self.supervisor.describe_code(self.decision.cause.item())

    @property
    def alarm(self):
        return self.supervisor.describe_code(self.decision.alarm.item())
