"""Handshake, permissives, readback, feedback and overruns: each threshold from both sides."""

import numpy as np
import pytest

from bumpless.deploy.safety.status_codes import OperatorRequest
from support.decision_harness import NAN, DecisionHarness


def test_a_lost_permissive_releases_control_or_trips():
    harness = DecisionHarness()
    assert (harness.step(permitted=[False, True]), harness.cause) == ("s", "the permissive cascade is lost")
    assert harness.step(permitted=[False, True], operator_request=OperatorRequest.ENGAGE) == "s"
    harness = DecisionHarness()
    assert (harness.step(permitted=[False, False]), harness.cause) == ("t", "the permissive no_stop is lost")
    assert DecisionHarness(wiring={"permissives": {}}).step(permitted=[False, False]) == "A"


def test_a_stopped_counter_holds_and_then_trips():
    harness = DecisionHarness()
    assert harness.run_cycles(3, counter=7) + harness.cause == "Aht" + "the PLC's counter has stopped"
    harness = DecisionHarness()
    assert "".join(harness.run_cycles(2, counter=count) for count in (65535, 0, 1)) == "AhAhAh"
    assert (
        harness.step(counter=2) + harness.step(has_reply=False, counter=2) + harness.step(counter=2) == "Ahh"
    )


@pytest.mark.parametrize(
    ("before", "now", "state"),
    [
        ({}, {}, "s"),
        ({"counter": 65534}, {}, "s"),
        ({"counter": 0}, {"counter": 32767}, "s"),
        ({"counter": 0}, {"counter": 32768}, "t"),
        ({"counter": 40000}, {"counter": 7231}, "s"),
        ({"counter": 500}, {"counter": 499}, "t"),
        ({"has_reply": False}, {}, "t"),
        ({"lose_write": True}, {}, "t"),
        ({"lose_write": True}, {"refused_index": 0}, "s"),
        ({}, {"skipped_slots": 1}, "t"),
    ],
)
def test_a_lost_grant_is_a_takeover_only_on_an_uninterrupted_link(before, now, state):
    harness = DecisionHarness()
    harness.step(**before)
    assert harness.step(is_granted=False, readback=[9, 90], **now) == state
    assert (harness.wrote, harness.request) == (state == "s", False)
    assert harness.decision.applied.tolist() == [[9, 90]]


@pytest.mark.parametrize(("between", "last"), [(0, "t"), (5, "t"), (6, "h")])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"refused_index": 1}, "the equipment refused second"),
        ({"readback": [5, 60]}, "the readback of heater disagrees"),
    ],
)
def test_a_second_fault_soon_after_the_first_trips(fault, cause, between, last):
    harness = DecisionHarness()
    harness.policy.command_override = lambda _: np.float32([[5, 40]])
    harness.run_cycles(2)
    assert (
        harness.step(**fault) + harness.run_cycles(between) + harness.step(**fault)
        == "h" + "A" * between + last
    )
    assert harness.cause.startswith(cause)


def test_the_first_tag_can_be_refused_too():
    harness = DecisionHarness()
    assert (harness.step(refused_index=0, has_reply=False), harness.cause) == (
        "h",
        "the equipment refused first",
    )


@pytest.mark.parametrize(
    ("readback", "state"),
    [(5.419, "A"), (5.421, "h"), (5, "A"), (4.981, "A"), (4.979, "h"), (NAN, "h")],
)
def test_the_readback_may_be_anywhere_between_the_last_two_commands(readback, state):
    harness = DecisionHarness()
    for pump in (5, 5.4):
        harness.policy.command_override = lambda _, pump=pump: np.float32([[pump, 40]])
        harness.step()
    assert harness.step(readback=[readback, 40]) == state


@pytest.mark.parametrize(("readback", "state"), [(10.019, "a"), (10.021, "s"), (-0.019, "a"), (-0.021, "s")])
def test_a_readback_outside_the_range_blocks_engaging(readback, state):
    harness = DecisionHarness(engaged=False)
    assert harness.step(operator_request=OperatorRequest.ENGAGE, readback=[readback, 40]) == state
    assert harness.command[0] == (round(readback) if state == "a" else 5)


def test_after_a_lost_write_the_readback_is_what_was_applied():
    harness = DecisionHarness()
    before = harness.command
    harness.step(lose_write=True)
    assert (harness.step(), harness.cause, harness.command) == ("h", "a write was not acknowledged", before)
    assert harness.step() == "A"
    assert DecisionHarness().run_cycles(5, lose_write=True) == "Ahhht"


def test_with_no_reply_the_last_write_is_what_was_applied():
    harness = DecisionHarness()
    before = harness.command
    assert (harness.step(has_reply=False), harness.cause, harness.command) == (
        "h",
        "the equipment did not reply",
        before,
    )
    harness.step(has_reply=False, lose_write=True) + harness.step(has_reply=False)
    assert harness.command == before


def test_feedback_must_come_within_its_tolerance_in_time():
    def create_harness():
        harness = DecisionHarness(wiring={"feedback_tolerance": (None, 2.0), "feedback_within": (0.0, 0.6)})
        harness.policy.command_override = lambda _: np.float32([[5, 40]])
        harness.step()
        return harness

    assert create_harness().run_cycles(4, feedback=[NAN, 42]) == "AAAA"
    assert (
        create_harness().run_cycles(3, feedback=[5, 37.9]) + create_harness().run_cycles(3, feedback=[5, NAN])
        == "AAtAAt"
    )
    stuck, off = create_harness(), {"feedback": [5, 42.1]}
    assert stuck.run_cycles(2, **off) + stuck.step() + stuck.run_cycles(2, **off) == "AAAAA"
    assert (
        stuck.step(has_reply=False) + stuck.step(**off) + stuck.cause[:22] == "ht" + "the feedback of heater"
    )
    shadow_harness = DecisionHarness(wiring={"feedback_tolerance": (1.0, 1.0)}, engaged=False)
    assert (shadow_harness.step(feedback=[0, 0]), shadow_harness.alarm) == ("s", "")


@pytest.mark.parametrize(("between", "last"), [(0, "t"), (1, "t"), (2, "A")])
def test_three_overruns_close_together_trip(between, last):
    harness = DecisionHarness()
    states = "".join(harness.run_cycles(between) + harness.step(skipped_slots=1) for _ in range(3))
    assert (states, harness.alarm) == ("A" * (3 * between + 2) + last, "the cycle overran its period")


def test_a_readback_that_agrees_must_still_be_in_range():
    harness = DecisionHarness()
    assert harness.step(written=[11, 40], readback=[11, 40]) == "h"
    assert harness.cause == "the readback of pump is bad or outside its range"


def test_values_without_a_reply_are_ignored():
    stale = {"has_reply": False, "stale": True}
    harness = DecisionHarness()
    assert harness.run_cycles(3, counter=harness.counter, readback=[9, 90], **stale) == "hhh"
    harness = DecisionHarness(engaged=False)
    harness.step(readback=[9, 90], **stale)
    assert harness.decision.applied.tolist() == [[5, 50]]
    harness = DecisionHarness()
    assert (harness.step(20) + harness.step(**stale), harness.request) == ("tt", True)


def test_a_partly_acknowledged_write_is_lost():
    harness = DecisionHarness()
    assert harness.step(written=[harness.command[0], NAN]) == "h"


def test_a_readback_out_of_range_in_shadow_is_not_a_mismatch():
    harness = DecisionHarness(engaged=False)
    harness.run_cycles(3, readback=[11, 40])
    assert harness.alarm == "the readback of pump is bad or outside its range"


def test_the_readback_tolerance_is_a_fraction_of_the_range():
    plant = {"actuators.pump.range": [-10, 10]}
    states = [
        DecisionHarness(plant, engaged=False).step(
            operator_request=OperatorRequest.ENGAGE, readback=[readback, 40]
        )
        for readback in (10.03, 10.05)
    ]
    assert states == ["a", "s"]
