"""The command that a trip writes."""

import pytest

from bumpless.deploy.safety.status_codes import OperatorRequest
from support import deploy_fixtures as fixtures
from support.decision_harness import DecisionHarness


@pytest.mark.parametrize(
    ("safe", "kind", "handshake", "expected"),
    [
        ("hold", "value", False, 5.04),
        ("release", "value", True, 5.04),
        ("release", "effort", True, 2),
        ("release", "velocity", True, 2),
        ("release", "value", False, 2),
    ],
)
def test_the_trip_command_depends_on_safe_kind_and_handshake(safe, kind, handshake, expected):
    actuators = fixtures.create_manifest().model_dump()["actuators"]
    actuators["pump"] |= {"safe": safe, "kind": kind, "range": [2, 10]}
    harness = DecisionHarness(wiring={"handshake": handshake}, engaged=False, actuators=actuators)
    harness.step(operator_request=OperatorRequest.ENGAGE)
    while harness.command[0] == 5:
        harness.step()
    harness.step(20)
    assert harness.command == pytest.approx([expected, 0])


def test_a_released_effort_is_zero():
    actuators = fixtures.create_manifest().model_dump()["actuators"]
    actuators["pump"] |= {"safe": "release", "kind": "effort", "range": [-10, 10]}
    harness = DecisionHarness(actuators=actuators)
    assert (harness.step(20), harness.command) == ("t", [0, 0])
