"""The invariants, over seeded random sequences of faults and operator requests."""

import json
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bumpless.deploy.recording.file_format import FORMAT
from bumpless.deploy.recording.recorder import Recorder
from bumpless.deploy.safety.link_monitor import LinkStatus
from bumpless.deploy.safety.status_codes import LoopState, OperatorRequest
from bumpless.deploy.safety.supervisor import PolicyTimeoutError, Sample, Supervisor
from bumpless.deploy.worker_threads import POLICY_LATE, POLICY_RAISED
from support.deploy_fixtures import PERIOD, IntegratorPolicy
from support.loop_harness import SAFE_VALUES, LoopHarness

CYCLE_COUNT = 80
FAULTS = [
    *("bad level", "bad ambient", "force level 17", "force level 19.5", "force level 300", "freeze level"),
    *(
        "force ambient 45",
        "setpoint level nan",
        "setpoint level 11",
        "permissive no_stop",
        "permissive cascade",
    ),
    *("takeover", "stop", "restart", "dead", "drop", "refuse pump", "stick heater"),
]
EXTERNAL_WRITE_FAULTS = ["overwrite pump 9", "overwrite pump nan", "ignore heater"]
OPERATOR_REQUESTS = ["engage", "engage", "disengage", "reset"]
POLICY_FAULTS = {
    "nan": np.nan,
    "infinite": np.inf,
    "huge": 1e9,
    "late": PolicyTimeoutError(),
    "raises": RuntimeError(),
}
CHECKS = {"sensors.ambient.spike": 5, "sensors.level.frozen": 0.6}


def make_faulty_override(events, clock):
    def override_command(command):
        cycle = round(clock() / PERIOD)
        for name, start, length in events:
            if name in POLICY_FAULTS and start <= cycle < start + length:
                if isinstance(POLICY_FAULTS[name], Exception):
                    raise POLICY_FAULTS[name]
                return command * np.float32(POLICY_FAULTS[name])
        return command

    return override_command


def create_harness(events, handshake=True):
    faults = [
        f"{name} at {start * PERIOD} for {length * PERIOD}"
        for name, start, length in events
        if name in FAULTS + EXTERNAL_WRITE_FAULTS
    ]
    tags = {} if handshake else {"handshake": "none"}
    harness = LoopHarness(*faults, plant=CHECKS, tags=tags, envelope={"ambient": (10, 30)})
    harness.policy.command_override = make_faulty_override(events, harness.clock.get_time)
    harness.events = {
        start * PERIOD: getattr(harness.loop, f"request_{name}")
        for name, start, _ in events
        if name in OPERATOR_REQUESTS
    }
    harness.cycles, record_cycle = [], harness.loop.cycle_log.record_cycle
    harness.loop.cycle_log.record_cycle = lambda cycle: (harness.cycles.append(cycle), record_cycle(cycle))
    return harness


def generate_event_sequences(names):
    return st.lists(
        st.tuples(st.sampled_from(names), st.integers(1, CYCLE_COUNT), st.integers(1, 8)),
        min_size=3,
        max_size=12,
    )


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    generate_event_sequences(FAULTS + EXTERNAL_WRITE_FAULTS + OPERATOR_REQUESTS * 2 + list(POLICY_FAULTS)),
    st.booleans(),
)
def test_invariants_hold_for_any_event_sequence(events, handshake):
    harness = create_harness(events, handshake).run(CYCLE_COUNT * PERIOD)
    assert "error in the loop" not in (harness.summary["cause"] or "") or not handshake
    states = [LoopState.SHADOW] + [LoopState(cycle.decision.state.item()) for cycle in harness.cycles]
    writes = {round(write["time"] / PERIOD): write for write in harness.log.list_events("write")}
    has_external_writes = any(name in EXTERNAL_WRITE_FAULTS for name, *_ in events)
    for number, cycle in enumerate(harness.cycles):
        before, state, write = states[number], states[number + 1], writes.get(number)
        if before == LoopState.TRIPPED and state != before:
            assert (state, cycle.sample.operator_request.item()) == (LoopState.SHADOW, OperatorRequest.RESET)
        if before == LoopState.SHADOW and state != before:
            assert (state, cycle.sample.operator_request.item()) == (LoopState.ARMING, OperatorRequest.ENGAGE)
        if write is None:
            continue
        values = write["values"]
        command = np.array([values["command.pump"], values["command.heater"]])
        assert (before, state) != (LoopState.SHADOW, LoopState.SHADOW)
        assert state != LoopState.SHADOW or not values.get("handshake.request")
        assert ((command >= 0) & (command <= [10, 100])).all()
        assert state != LoopState.TRIPPED or tuple(command) == SAFE_VALUES
        assert ("handshake.echo" in values) == (handshake and cycle.sample.link.has_reply.item())
        # Compare with the PLC's actual outputs, as long as the loop controlled them.
        scan = (
            harness.log.list_events("scan", write["time"] - PERIOD / 2, write["time"]) or [{"granted": False}]
        )[-1]
        if (
            scan["granted"]
            and not has_external_writes
            and not any(name in ("stop", "restart") for name, *_ in events)
        ):
            outputs = list(scan["outputs"].values())
            assert (
                tuple(command) == SAFE_VALUES or (abs(command - outputs) <= np.array([0.4, 5]) + 1e-3).all()
            )
            assert not cycle.sample.link.has_reply or cycle.decision.applied[0] == pytest.approx(outputs)
    for measured, _, applied, memory in harness.policy.input_history:
        assert np.isfinite([*measured[0], *applied[0], *memory[0]]).all()
        assert measured[0, 0] <= 21


class RecordedOutcomePolicy(IntegratorPolicy):
    """Reproduces the timeouts and errors in the recording's `policy_outcome` column."""

    outcome = 0

    def __call__(self, *inputs):
        if self.outcome in (POLICY_LATE, POLICY_RAISED):
            raise PolicyTimeoutError if self.outcome == POLICY_LATE else RuntimeError
        return super().__call__(*inputs)


def test_a_recording_reproduces_every_decision(tmp_path):
    events = [
        ("bad level", 8, 2),
        ("late", 14, 2),
        ("drop", 18, 1),
        ("force level 17", 22, 2),
        ("raises", 50, 1),
    ]
    events += [("permissive no_stop", 55, 2), ("reset", 60, 1), ("engage", 61, 1), ("refuse pump", 70, 8)]
    harness = create_harness(events)
    loop = harness.loop
    loop.cycle_log.recorder = Recorder(
        tmp_path, {"columns": loop.cycle_log.columns, "names": loop.supervisor.names}, True
    )
    harness.run(CYCLE_COUNT * PERIOD).loop.cycle_log.recorder.close()
    table = pd.read_csv(next(tmp_path.glob("*/cycles-000001.csv")))
    assert set(table["state"]) == {state.name.lower() for state in LoopState}
    assert json.loads(next(tmp_path.glob("*/recording.json")).read_text())["format"] == FORMAT

    policy = RecordedOutcomePolicy()
    supervisor = Supervisor(loop.supervisor.manifest, policy, harness.equipment.connect())
    memory = supervisor.create_memory(1)
    for index in table.index:
        row = table.loc[[index]]

        def select_columns(name, row=row):
            return row.filter(regex=rf"^{name}\.").to_numpy(np.float32)

        replied, counter, granted, refused, skipped = (
            row[["replied", "counter", "granted", "refused", "skipped"]].to_numpy().T
        )
        written = select_columns("written", table.reindex([index - 1]))
        link = LinkStatus(
            replied == 1,
            counter,
            granted == 1,
            select_columns("feedback"),
            select_columns("permitted") == 1,
            written,
            refused,
            skipped,
        )
        operator_request = np.array([OperatorRequest[row["order"].fillna("none").item().upper()]])
        sample = Sample(
            select_columns("measured"),
            select_columns("setpoint"),
            select_columns("readback"),
            np.float32([row["authority"]]),
            operator_request,
            link,
        )
        policy.outcome, memory_before = row["policy_outcome"].item(), deepcopy(memory)
        decision, next_memory = supervisor.decide_cycle(memory, sample)
        np.testing.assert_equal(memory, memory_before)  # The decision is pure.
        memory = next_memory
        assert LoopState(decision.state.item()).name.lower() == row["state"].item()
        assert supervisor.describe_code(decision.cause.item()) == row["cause"].fillna("").item()
        assert (decision.write.item(), decision.request.item()) == (
            row["wrote"].item(),
            row["request"].item(),
        )
        assert (decision.command == select_columns("command")).all()
