"""Regression test: the supervisor reproduces stored decisions, cycle by cycle, from stored samples.

After an intended change of the decisions, record them again with
`PYTHONPATH=tests python tests/deploy/safety/test_reference_decisions.py`.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from bumpless.deploy.recording.checkpoints import restore_memory, serialize_memory
from bumpless.deploy.safety.link_monitor import LinkStatus
from bumpless.deploy.safety.status_codes import (
    Cause,
    LoopState,
    OperatorRequest,
    list_fault_codes,
    split_code,
)
from bumpless.deploy.safety.supervisor import PolicyTimeoutError, Sample
from support.decision_harness import GUARD, NAN, DecisionHarness

REFERENCE_PATH = Path(__file__).with_name("reference_decisions.npz")
CYCLE_COUNT = 1500
CHECKPOINT_CYCLE = 1300
# Columns of the stored tables, in the order of the fields of `Sample`, its link and `Decision`.
SAMPLE_COLUMNS = ("measured", "setpoint", "readback", "authority", "operator_request")
LINK_COLUMNS = ("replied", "counter", "granted", "feedback", "permitted", "written", "refused", "skipped")
DECISION_COLUMNS = (
    "state",
    "cause",
    "alarm",
    "write",
    "request",
    "applied",
    "requested",
    "command",
    "faults",
)


def raise_deadline_error(command):
    raise PolicyTimeoutError


POLICY_FAULTS = [
    None,
    lambda command: command * NAN,
    raise_deadline_error,
    lambda command: np.where(command > [4.5, 40], np.float32([0, 0]), np.float32([9, 70])),
]
# Each fault is keyword arguments of the harness's `step`, or an index into POLICY_FAULTS.
FAULTS = [
    *({"level": level} for level in (NAN, 0.5, 10, 14, 15.5, 17, 19.5)),
    *({"ambient": ambient} for ambient in (NAN, 3, 8, 20, 30)),
    {"temperature": NAN},
    *({"setpoint": setpoint} for setpoint in ((NAN, 50), (12, 99), (13, 46))),
    *({"readback": readback} for readback in ([11, 40], [5, 60])),
    *({"permitted": permitted} for permitted in ([False, True], [True, False])),
    {"has_reply": False},
    {"has_reply": False, "lose_write": True},
    {"lose_write": True},
    {"is_granted": False},
    {"is_granted": False, "skipped_slots": 1},
    {"is_granted": True},
    {"counter": 8},
    {"refused_index": 1},
    {"skipped_slots": 1},
    {"feedback": [5, 90]},
    {"operator_request": OperatorRequest.DISENGAGE},
    *({"policy_fault": index} for index in (1, 2, 3, 3)),
]

PID_LAW = {
    "type": "pid",
    "signal_origin": [10, 40, 20],
    "setpoint_origin": [12, 50],
    "command_origin": [5, 40],
    "error_cap": [1, 5, 1, 5],
    "start": [[0, 0]] * 3 + [[1, 0], [0, 1]],
    # The rows are in the order of the linear law's inputs; the columns are commands, then states.
    "update": [[0, 0, 0, 0]] * 5
    + [[0.5, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0.125, 0], [0, 0, 0, 0.25]]
    + [[0, 0, 0, 0]] * 5
    + [[0, 0, 0.5, 0], [0, 0, 0, 0.5], [1, 0, 1, 0], [0, 1, 0, 1]],
}
# The residual of `level` is the pump's move.
RESPONSE_MODEL = {
    "feature_decay": [0],
    "weights": [[[0, 0, 0]] * 3 + [[1, 0, 0], [0, 0, 0]]],
    "channels": [
        {"residual_index": 0, "decay": 0.9, "band": [0.25] * 3, "threshold": [0.3] * 3}
        | {"arming_cycles": 2, "warm_up_cycles": 1, "confirmation_cycles": 2, "latch_cycles": 99}
    ],
}
NO_RANGE = {"range": None, "max_rate": None}
CONFIGURATIONS = {
    "process_limits": {
        "plant": {
            "sensors.temperature.spike": 5,
            "sensors.ambient.frozen": 1,
            "derived.root": "sqrt(ambient - 4)",
        },
        "wiring": {"feedback_tolerance": (None, 2.0), "feedback_within": (0.0, 0.6), "watchdog_s": 1.0},
        "stopping_time": {"level": 1},
        "envelope": {"ambient": [15, 25]},
        "chatter": {"heater": 0.004},
        "fallback": {"type": "expression", "commands": {"pump": "sqrt(ambient - 10)", "heater": "45"}},
    },
    "no_handshake": {
        "plant": {"sensors.level.spike": 3},
        "wiring": {"handshake": False},
        "fallback": PID_LAW,
        "resume": "operator",
    },
    "sensor_models": {
        "plant": {"goals.level.profile": {"max_speed": 1, "max_acceleration": 1}},
        "following_error": {"level": 2.5},
        "guard": GUARD | {"noisy_sensors": ["ambient"], "response_model": RESPONSE_MODEL},
        "fallback_recovers": False,
    },
    "levels": {
        "plant": {
            "actuators.pump": NO_RANGE | {"levels": [4, 5, 6], "safe": 4, "min_on": 1.0, "min_off": 0.6},
            "actuators.heater": NO_RANGE | {"levels": [0, 40], "start": 0, "min_on": 0.7, "min_off": 1.2},
        },
        "start": LoopState.TRIPPED,
    },
}


def create_harness(name):
    return DecisionHarness(engaged=False, **CONFIGURATIONS[name])


def build_table(columns, rows):
    """A structured array with one record per cycle. Each row holds one [1, ...] array per column."""
    dtype = [(name, array.dtype, array.shape[1:]) for name, array in zip(columns, rows[0], strict=True)]
    return np.array([tuple(array[0] for array in row) for row in rows], dtype)


def record_sequence(name, seed):
    """Alternate healthy intervals with faults, while a simulated operator resets and engages."""
    random, harness = np.random.default_rng(seed), create_harness(name)
    faults = []
    while len(faults) < CYCLE_COUNT:
        for index in random.permutation(len(FAULTS)):
            faults += [{}] * random.choice([2, 6, 9, 26]) + [FAULTS[index]] * random.choice([1, 2, 4, 12])
    rows = []
    for cycle, fault in enumerate(faults[:CYCLE_COUNT]):
        if cycle == CHECKPOINT_CYCLE:
            checkpoint = json.dumps(serialize_memory(harness.memory))
        # Binary fractions compress well.
        arguments = {"level": 11.5 + random.integers(3) / 8, "ambient": 20 + random.integers(256) / 256}
        arguments["temperature"] = 49 + cycle // 100 % 3
        if harness.memory.mode.state.item() != LoopState.ACTIVE:
            arguments["operator_request"] = random.choice(
                [OperatorRequest.NONE, OperatorRequest.ENGAGE, OperatorRequest.RESET]
            )
        arguments |= {"setpoint": (12, 50)} | fault
        if name == "sensor_models":
            arguments["setpoint"] += (0, 0)
        policy_fault = arguments.pop("policy_fault", 0)
        harness.policy.command_override = POLICY_FAULTS[policy_fault]
        harness.step(**arguments)
        (*sample, link), decision = harness.history[-1]
        rows.append((np.array([policy_fault]), *sample, *link, *decision))
    table = build_table(("policy_fault", *SAMPLE_COLUMNS, *LINK_COLUMNS, *DECISION_COLUMNS), rows)
    return {name: table, f"{name}_checkpoint": np.bytes_(checkpoint)}


@cache
def load_reference():
    with np.load(REFERENCE_PATH) as reference:
        return dict(reference)


def assert_decisions_reproduced(harness, memory, table):
    """Returns the last memory."""
    decisions = []
    for row in table[:, None]:
        harness.policy.command_override = POLICY_FAULTS[row["policy_fault"].item()]
        link = LinkStatus(*(row[column].copy() for column in LINK_COLUMNS))
        sample = Sample(*(row[column].copy() for column in SAMPLE_COLUMNS), link)
        decision, memory = harness.supervisor.decide_cycle(memory, sample)
        decisions.append(decision)
    actual = build_table(DECISION_COLUMNS, decisions)
    for column in DECISION_COLUMNS:
        if table[column].dtype.kind == "f":
            np.testing.assert_allclose(actual[column], table[column], rtol=1e-6, atol=1e-6, err_msg=column)
        else:
            np.testing.assert_array_equal(actual[column], table[column], err_msg=column)
    return memory


def list_keys(document):
    """The nested keys of a JSON document, in order."""
    return [(key, list_keys(value)) for key, value in document.items()] if isinstance(document, dict) else []


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_stored_decisions_are_reproduced(name):
    harness = create_harness(name)
    assert_decisions_reproduced(harness, harness.memory, load_reference()[name])


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_a_stored_checkpoint_resumes_the_sequence_and_its_keys_are_unchanged(name):
    harness, reference = create_harness(name), load_reference()
    checkpoint = json.loads(reference[f"{name}_checkpoint"].item())
    memory = restore_memory(checkpoint, harness.memory)
    assert json.dumps(serialize_memory(memory)) == json.dumps(checkpoint)
    memory = assert_decisions_reproduced(harness, memory, reference[name][CHECKPOINT_CYCLE:])
    assert list_keys(serialize_memory(memory)) == list_keys(checkpoint)


def test_the_sequences_reach_every_state_and_every_cause():
    states, causes = set(), set()
    for name in CONFIGURATIONS:
        table = load_reference()[name]
        states.update(table["state"].tolist())
        codes = table["cause"].tolist() + [
            code for bits in table["faults"] for code in list_fault_codes(bits)
        ]
        causes.update(split_code(code)[0] for code in codes)
    assert states == set(LoopState)
    assert causes == set(Cause) - {Cause.ERROR}  # Only the scan loop reports its own errors.


if __name__ == "__main__":
    arrays = {}
    for seed, name in enumerate(CONFIGURATIONS):
        arrays |= record_sequence(name, seed)
    np.savez_compressed(REFERENCE_PATH, **arrays)
