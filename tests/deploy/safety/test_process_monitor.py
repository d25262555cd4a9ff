"""Limits, lookahead, envelope and chatter: each threshold from both sides."""

import math

import numpy as np
import pytest

from bumpless.deploy.safety.status_codes import OperatorRequest
from support.decision_harness import NAN, DecisionHarness

ANGLE_SENSOR = {"sensors.ambient": {"unit": "deg", "range": [0, 360], "wraps": True}}


@pytest.mark.parametrize(
    ("level", "state"),
    [
        *[(4, "A"), (16, "A"), (3.99, "f"), (16.01, "f"), (1, "f"), (19, "f"), (0.99, "t"), (19.01, "t")],
        *[(-1, "t"), (21, "t"), (-1.01, "h"), (21.01, "h"), (NAN, "h"), (math.inf, "h"), (-math.inf, "h")],
    ],
)
def test_limits_and_sensor_range_select_the_state(level, state):
    harness = DecisionHarness()
    assert harness.step(level) == state
    assert harness.cause == harness.alarm
    assert ("level" in harness.cause) == (state != "A")


def test_the_first_reading_raises_no_alarm():
    plant = {"sensors.level": {"spike": 0.1, "frozen": 0.2}}
    for level, counter in ((10, 0), (15, 1)):
        harness = DecisionHarness(plant, engaged=False, stopping_time={"level": 100}, chatter={"pump": 1e-6})
        assert (
            harness.step(level, operator_request=OperatorRequest.ENGAGE, counter=counter),
            harness.alarm,
        ) == ("a", "")


def test_a_sensor_with_no_valid_reading_violates_no_limit():
    harness = DecisionHarness({"limits.ambient": {"trip": [0, 22]}}, engaged=False)
    harness.step(ambient=NAN)
    assert harness.alarm == "ambient is bad or outside its range"


def test_other_limits_still_act_during_a_hold():
    assert DecisionHarness().step(19.5, ambient=NAN) == "t"
    assert DecisionHarness().step(17, ambient=NAN) == "f"


def test_angles_are_wrapped_before_they_are_checked():
    plant = {
        **ANGLE_SENSOR,
        "sensors.ambient.spike": 25,
        "limits.ambient": {"operate": [-10, 30], "trip": [-30, 40]},
    }
    harness = DecisionHarness(plant, stopping_time={"ambient": 0.2})
    assert [harness.step(ambient=angle) for angle in (359, 357, 1, 349, 329)] == list("AAAft")
    harness = DecisionHarness(ANGLE_SENSOR, envelope={"ambient": [10, 358]})
    assert harness.run_cycles(3, ambient=-5) + harness.run_cycles(3, ambient=365) == "AAAAAf"


def test_a_derived_signal_is_limited_and_must_be_finite():
    plant = {"derived.margin": "sqrt(ambient - 4)", "limits.margin": {"trip": [0, 5]}}
    assert DecisionHarness(plant).step(ambient=28) + DecisionHarness(plant).step(ambient=30) == "At"
    harness = DecisionHarness(plant)
    assert (harness.run_cycles(4, ambient=3), harness.cause) == ("hhht", "margin is bad or outside its range")
    harness = DecisionHarness({**plant, "limits.margin": None})
    assert harness.run_cycles(4, ambient=3) == "hhht"


@pytest.mark.parametrize(
    ("lookahead_s", "limit", "max_step"),
    [
        (0.4, {"operate": [4, 16]}, 6 / (1 + 2 / 2)),  # Two periods ahead, at half the step.
        (1.2, {"operate": [4, 16], "trip": [1, 19]}, 9 / (1 + 6 / 2)),
        (8, {"trip": [1, 19]}, 9 / (1 + 40 / 10)),  # A longer filter for a longer look ahead.
    ],
)
def test_a_rate_that_extrapolates_past_a_limit_falls_back(lookahead_s, limit, max_step):
    def create_harness():
        return DecisionHarness({"limits": None, "limits.level": limit}, stopping_time={"level": lookahead_s})

    steps = (0.99 * max_step, -0.99 * max_step, 1.01 * max_step, -1.01 * max_step)
    assert [create_harness().step(10 + step) for step in steps] == list("AAff")


def test_the_rate_filter_decays_and_skips_an_invalid_reading():
    harness = DecisionHarness(stopping_time={"level": 0.4})
    harness.step(11) + harness.step(11) + harness.step(NAN) + harness.step(12)
    assert harness.memory.process.rate.tolist() == [[0.25, 0, 0]]


def test_an_envelope_violation_needs_three_consecutive_cycles():
    harness = DecisionHarness(envelope={"ambient": [15, 25]})
    assert (
        harness.run_cycles(2, ambient=26) + harness.step(ambient=25) + harness.run_cycles(3, ambient=14)
        == "AAAAAf"
    )


def test_chatter_is_averaged_over_fifty_periods_of_the_policy_s_own_moves():
    harness = DecisionHarness(chatter={"heater": 0.01})
    harness.policy.command_override = lambda command: np.float32([[5, 36 if command[0, 1] > 38 else 40]])
    # Moves of 4 average 1 after ln(4/3) / -ln(49/50) = 14.2 periods, and each is seen a period late.
    assert harness.run_cycles(16) == "A" * 15 + "f"
    assert harness.run_cycles(20) == "f" * 19 + "A"
    assert harness.memory.process.travel.tolist() == [[0, 0]]


def test_travel_is_a_fiftieth_of_each_move():
    harness = DecisionHarness(chatter={"heater": 1})
    harness.step()
    assert harness.memory.process.travel[0, 1] == pytest.approx(0.2 / 50, rel=1e-3)


def test_a_signal_with_no_stopping_time_is_not_projected():
    assert DecisionHarness(stopping_time={"ambient": 1}).step(15.9) == "A"
