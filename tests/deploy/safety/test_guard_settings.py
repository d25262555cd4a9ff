"""The guard's timing follows the plant's time scale and the PLC's watchdog, not a count of cycles."""

import numpy as np
import pytest

from bumpless.deploy.safety import guard_settings
from bumpless.deploy.safety.state_machine import MAX_AGE
from bumpless.deploy.safety.status_codes import OperatorRequest
from support import deploy_fixtures as fixtures
from support.decision_harness import GUARD, NAN, DecisionHarness

MANIFEST = fixtures.create_manifest()
PERIODS = np.arange(1, 801)


def create_step_response(level, size=1):
    """The span of `level` is 20, and the pump's range is 10."""
    change = np.outer(level, [1, 0, 0]).tolist()
    return guard_settings.StepResponse(size=size, change=change)


def create_lag_response(time_constant_periods, gain=1, size=1):
    return create_step_response(gain * size * (1 - np.exp(-PERIODS / time_constant_periods)), size)


@pytest.mark.parametrize(("duration_s", "expected"), [(0, 1), (0.199, 1), (0.2, 2), (0.3, 3), (0.399, 3)])
def test_a_duration_is_rounded_down_to_at_least_one_period(duration_s, expected):
    assert guard_settings.count_cycles(duration_s, 0.1) == expected


@pytest.mark.parametrize(("watchdog_s", "expected"), [(None, 5), (0.06, 6), (0.07, 7), (0.0701, 8)])
def test_the_watchdog_is_rounded_up(watchdog_s, expected):
    assert guard_settings.count_watchdog_cycles(watchdog_s, 0.01) == expected


@pytest.mark.parametrize(
    ("responses", "expected"),
    [
        ({}, 20),
        ({"pump": create_step_response([0, 0])}, 20),
        ({"pump": create_lag_response(30)}, 30),
        ({"pump": create_lag_response(30, gain=-0.1, size=-2)}, 30),
        ({"pump": create_lag_response(30), "heater": create_lag_response(50, gain=0.1)}, 50),
        # An integrator: a step of 10 raises the level by 0.625 a period, so it crosses 20 in 32.
        ({"pump": create_step_response(PERIODS / 8, size=2)}, 32),
        ({"pump": create_step_response(PERIODS / 8, size=-2)}, 32),
    ],
)
def test_the_time_scale_is_that_of_the_slowest_actuator(responses, expected):
    assert guard_settings.estimate_time_scale(MANIFEST, responses) == expected


@pytest.mark.parametrize(
    ("time_scale", "max_hold_s", "expected_s"),
    [
        (2, np.inf, [0.6, 2, 100]),
        (50, np.inf, [1.4, 10, 500]),
        (50, 0.9, [0.8, 10, 500]),
        (50, 0, [0.2, 10, 500]),
    ],
)
def test_the_settings_follow_the_time_scale(time_scale, max_hold_s, expected_s):
    responses = {"pump": create_lag_response(time_scale)}
    settings = guard_settings.derive_guard_settings(MANIFEST, responses, max_hold_s)
    assert [settings.ride_time, settings.recovery_time, settings.lockout_window] == pytest.approx(expected_s)


def test_a_step_response_that_stores_no_rest_command_starts_from_zero():
    assert create_step_response([1]).rest == 0


def test_the_stored_settings_set_the_ride_time_and_the_recovery_time():
    harness = DecisionHarness(guard=GUARD | {"ride_time": 1, "recovery_time": 1.4})
    assert harness.run_cycles(6, ambient=NAN) + harness.run_cycles(7) == "hhhhh" + "f" * 7 + "A"


@pytest.mark.parametrize(
    ("outage_cycles", "expected"), [(4, "hhhhhA"), (9, "h" * 10 + "A"), (10, "h" * 10 + "tt")]
)
def test_an_outage_is_held_until_the_watchdog_sheds(outage_cycles, expected):
    harness = DecisionHarness({"period": 0.1}, wiring={"watchdog_s": 1})
    # The first cycle after the outage still has an unacknowledged write.
    assert (
        harness.run_cycles(outage_cycles, has_reply=False, lose_write=True) + harness.run_cycles(2)
        == expected
    )


def test_the_watchdog_does_not_extend_the_hold_while_writes_are_acknowledged():
    assert DecisionHarness(wiring={"watchdog_s": 2}).run_cycles(4, level=NAN) == "hhht"


@pytest.mark.parametrize(
    ("watchdog_s", "ride_time", "load"),
    # The first cycle adds 10 and each later one 10 ride / watchdog, from 2 to 10. Each cycle removes 1.
    [(0.6, 1, 27), (1.2, 0.6, 29), (20, 0.2, 108)],
)
def test_a_whole_outage_is_held_and_adds_to_the_hold_load(watchdog_s, ride_time, load):
    harness = DecisionHarness(wiring={"watchdog_s": watchdog_s}, guard=GUARD | {"ride_time": ride_time})
    cycle_count = round(watchdog_s / fixtures.PERIOD)
    states = harness.run_cycles(cycle_count - 1, has_reply=False, lose_write=True) + harness.run_cycles(2)
    assert (states, harness.memory.mode.hold_load.item()) == ("h" * cycle_count + "A", load)


@pytest.mark.parametrize(("healthy_cycles", "expected"), [(8, "t"), (9, "h")])
def test_an_outage_that_begins_above_the_hold_load_limit_trips(healthy_cycles, expected):
    harness = DecisionHarness(wiring={"watchdog_s": 20}, guard=GUARD | {"ride_time": 0.2})
    # 40 cycles leave a load of 41, and the limit is 30.
    assert harness.run_cycles(40, lose_write=True) + harness.step() == "A" + "h" * 40
    harness.run_cycles(healthy_cycles)
    assert harness.step(lose_write=True) + harness.step() == "A" + expected


def test_the_watchdog_does_not_raise_the_hold_load_limit_for_sensor_faults():
    harness = DecisionHarness(wiring={"watchdog_s": 20})
    assert "".join(harness.step(NAN) + harness.step() for _ in range(13)) == "hA" * 12 + "tt"


def test_the_hold_load_limit_can_end_a_hold_in_progress():
    harness = DecisionHarness()
    assert "".join(harness.step(NAN) + harness.step() for _ in range(11)) == "hA" * 11
    assert harness.run_cycles(2, level=NAN) == "ht"


@pytest.mark.parametrize(("watchdog_s", "arming_cycles"), [(0.2, 4), (0.6, 6), (2, 20)])
def test_arming_times_out_after_twice_the_watchdog(watchdog_s, arming_cycles):
    harness = DecisionHarness(wiring={"watchdog_s": watchdog_s}, engaged=False)
    states = harness.step(operator_request=OperatorRequest.ENGAGE) + harness.run_cycles(
        arming_cycles, is_granted=False
    )
    assert states == "a" * arming_cycles + "s"


def test_a_trip_releases_control_after_the_watchdog_time_and_only_then_accepts_a_reset():
    harness = DecisionHarness(wiring={"watchdog_s": 1.6})
    harness.step(20)
    cycles = [
        (harness.step(readback=[5, 40], operator_request=OperatorRequest.RESET), harness.request)
        for _ in range(9)
    ]
    assert cycles == [("t", True)] * 7 + [("t", False), ("s", False)]


def test_with_no_handshake_the_safe_action_is_written_until_it_reads_back():
    harness = DecisionHarness(wiring={"handshake": False})
    harness.step(20)
    cycles = {(harness.step(readback=[5, 40]), harness.wrote, *harness.command) for _ in range(30)}
    assert cycles == {("t", True, 1, 0)}
    assert (harness.run_cycles(2), harness.wrote) == ("tt", False)


def test_with_no_handshake_a_reset_ends_a_safe_action_that_never_reads_back():
    harness = DecisionHarness(wiring={"handshake": False})
    harness.step(20)
    assert (
        harness.run_cycles(5, readback=[5, 40], operator_request=OperatorRequest.RESET),
        harness.wrote,
    ) == ("tttts", False)


def test_every_cycle_is_counted_once():
    harness = DecisionHarness(engaged=False)
    harness.run_cycles(2), harness.run_cycles(3, operator_request=OperatorRequest.RESET)
    assert (harness.memory.cycle, harness.memory.mode.age.item()) == (5, 5)


def test_ages_saturate():
    harness = DecisionHarness(guard=GUARD | {"lockout_window": 1e12})
    harness.memory = harness.memory._replace(mode_age=MAX_AGE)
    assert (harness.step(), harness.memory.mode_age) == ("A", MAX_AGE)
    harness.run_cycles(25, operator_request=OperatorRequest.RESET)
    mode = harness.memory.mode
    assert (mode.age.item(), mode.recovery_cycles.item(), mode.fallback_ages.tolist()) == (
        MAX_AGE,
        20,
        [[MAX_AGE] * 2],
    )
    assert np.iinfo(np.int32).max > MAX_AGE
    assert harness.step(17) + harness.run_cycles(20) == "f" * 20 + "A"
