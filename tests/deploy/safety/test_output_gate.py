"""The output gate passes valid writes and rejects all others."""

from unittest.mock import patch

import numpy as np
import pytest

from bumpless.deploy.safety.equipment_protocol import NoReplyError
from bumpless.deploy.safety.output_gate import GateError, OutputGate
from bumpless.deploy.safety.status_codes import LoopState
from support import deploy_fixtures as fixtures


class RecordingEquipment:
    def __init__(self, encode=lambda command, low, high: list(command)):
        self.encode_command, self.writes = encode, []

    def write(self, *arguments):
        self.writes.append(arguments[:3])


def test_the_gate_is_closed_except_from_arming_to_release():
    equipment = RecordingEquipment()
    gate = OutputGate(fixtures.create_manifest(), equipment)

    def try_write(state, request, echo=7):
        try:
            return gate.write_command(state, [5, 40], [5, 40], echo, request, 1) == [5, 40]
        except GateError:
            return False

    assert not any(
        try_write(state, request)
        for state in set(LoopState) - {LoopState.ARMING}
        for request in (False, True)
    )
    assert [
        try_write(LoopState.ARMING, False),
        try_write(LoopState.ACTIVE, True, None),
        try_write(LoopState.SHADOW, True),
    ] == [
        1,
        1,
        0,
    ]
    assert [try_write(LoopState.SHADOW, False, None), try_write(LoopState.SHADOW, False)] == [1, 0]
    assert [write[1:] for write in equipment.writes] == [(7, False), (None, None), (None, False)]


def test_closing_the_gate_blocks_writes():
    gate = OutputGate(fixtures.create_manifest(), RecordingEquipment(), is_open=True)
    assert gate.write_command(LoopState.HOLD, [5, 40], [5, 40], 7, True, 1) == [5, 40]
    gate.close()
    assert not gate.is_open
    with pytest.raises(GateError, match="closed"):
        gate.write_command(LoopState.HOLD, [5, 40], [5, 40], 7, True, 1)


def test_the_gate_reopens_only_after_an_unacknowledged_release():
    equipment = RecordingEquipment()
    gate = OutputGate(fixtures.create_manifest(), equipment)

    def assert_stays_closed():
        with pytest.raises(GateError, match="unacknowledged release"):
            gate.open_after_failed_release()
        assert not gate.is_open

    def assert_write_fails(state, request):
        with patch.object(equipment, "write", side_effect=NoReplyError), pytest.raises(NoReplyError):
            gate.write_command(state, [5, 40], [5, 40], 7, request, 1)

    assert_stays_closed()
    assert_write_fails(LoopState.ARMING, True)
    with pytest.raises(GateError, match="unacknowledged release"):
        gate.open_after_failed_release()
    assert_write_fails(LoopState.SHADOW, False)
    assert not gate.is_open
    gate.open_after_failed_release()
    gate.write_command(LoopState.SHADOW, [5, 40], [5, 40], None, False, 1)
    assert equipment.writes == [([5, 40], None, False)]
    assert_stays_closed()
    assert_write_fails(LoopState.ARMING, False)
    assert_write_fails(LoopState.SHADOW, False)
    gate.close()
    assert_stays_closed()


@pytest.mark.parametrize("value", [np.nan, np.inf, -0.0001, 10.0001])
def test_the_gate_rejects_values_out_of_range_before_and_after_encoding(value):
    for command, encoded in (([value, 40], [5, 40]), ([5, 40], [value, 40])):
        equipment = RecordingEquipment(lambda *_, encoded=encoded: encoded)
        with pytest.raises(GateError, match="for pump"):
            OutputGate(fixtures.create_manifest(), equipment).write_command(
                LoopState.ARMING, command, [5, 40], 0, False, 1
            )
        assert equipment.writes == []


def test_the_gate_keeps_rounding_inside_the_range_and_any_rate_limit_that_the_command_respects():
    bounds = []
    gate = OutputGate(
        fixtures.create_manifest(),
        RecordingEquipment(lambda command, *arguments: bounds.append(arguments) or [0, 100]),
    )
    gate.write_command(LoopState.ARMING, [5.400002, 0], [5, 40], 0, False, 1)
    gate.write_command(LoopState.ARMING, [-0.000001, 100.00001], [0.1, 99], 0, False, 1)
    expected = [[[4.6, 0], [5.4, 100]], [[0, 94], [0.5, 100]]]
    assert np.array(bounds) == pytest.approx(np.array(expected), abs=2e-4)
    assert bounds[0][1][0] >= 5.400002


def test_rounding_is_measured_by_the_range_s_larger_end():
    manifest = fixtures.create_manifest({"actuators.pump": {"range": [-1000, 1], "start": 0}})
    gate = OutputGate(manifest, RecordingEquipment(lambda command, low, high: [low[0], 40]))
    assert gate.write_command(LoopState.ARMING, [-1000.0001, 40], [-1000, 40], 0, False, 1) == [-1000, 40]
