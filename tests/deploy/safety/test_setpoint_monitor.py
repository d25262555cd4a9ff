"""Accepted and held setpoints: each threshold from both sides."""

import numpy as np
import pytest

from bumpless.deploy.control.controller import Controller
from bumpless.deploy.safety.setpoint_monitor import SetpointMonitor
from bumpless.deploy.safety.status_codes import (
    Cause,
    FaultSet,
    LoopState,
    OperatorRequest,
    Reaction,
    list_fault_codes,
    split_code,
)
from bumpless.deploy.safety.supervisor import Sample, Supervisor
from support import deploy_fixtures as fixtures
from support.decision_harness import NAN, STATE_LETTERS, DecisionHarness

PROFILE = {"max_speed": 2, "max_acceleration": 2}
# The channels are level, temperature, level.speed and level.acceleration. The ride time is 3 periods.
PROFILED = fixtures.create_manifest({"goals.level.profile": PROFILE}, following_error={"level": 0.5})


def run_checks(*cycles, level=12, manifest=PROFILED):
    """Each cycle is the received channels. Returns the last cycle's setpoints in use, and its faults."""
    monitor = SetpointMonitor(manifest)
    memory = monitor.create_memory(1)
    for received, reading in zip(cycles, np.broadcast_to(level, len(cycles)), strict=True):
        faults = FaultSet(1, 6)
        memory = monitor.check_setpoints(
            memory, np.float32([received]), np.float32([[reading, 40, 20]]), faults
        )
    causes = {reaction: split_code(code) for reaction, code in enumerate(faults.codes[:, 0].tolist()) if code}
    return memory.in_use[0].tolist(), causes


@pytest.mark.parametrize(
    ("end", "outside"), [((10.98, 44.9), (10.98, 44.89)), ((13.02, 55.1), (13.02, 55.11))]
)
def test_a_setpoint_is_accepted_up_to_the_ends_of_its_span(end, outside):
    expected = pytest.approx(end)
    assert run_checks(end, manifest=fixtures.create_manifest()) == (expected, {})
    assert run_checks(end, outside, manifest=fixtures.create_manifest()) == (
        expected,
        {Reaction.INHIBIT: (Cause.BAD_SETPOINT, 1)},
    )


@pytest.mark.parametrize(("cycle_count", "temperature"), [(1, 50), (3, 50), (4, 52), (9, 52)])
@pytest.mark.parametrize("channel", [0, 2, 3])
def test_all_goals_are_held_for_the_ride_time_and_then_only_the_rejected_one(
    channel, cycle_count, temperature
):
    received = [12.25, 52, 0, 0]
    received[channel] = NAN
    in_use, causes = run_checks([12, 50, 0.5, 0.25], *[received] * cycle_count)
    assert (in_use, causes) == ([12, temperature, 0, 0], {Reaction.INHIBIT: (Cause.BAD_SETPOINT, channel)})


def test_the_ride_time_restarts_after_an_accepted_set():
    rejected = [[NAN, 52, 0, 0]]
    assert run_checks([12, 50, 0, 0], *rejected * 5, [12, 51, 0, 0], *rejected * 3)[0] == [12, 51, 0, 0]


def test_a_profile_continues_while_another_goal_is_held():
    cycles = [[12 + index / 16, NAN if index else 50, 0.25, 0.5] for index in range(5)]
    assert run_checks(*cycles[:4])[0] == [12, 50, 0, 0]
    assert run_checks(*cycles)[0] == [12.25, 50, 0.25, 0.5]


def test_only_a_channel_with_no_accepted_value_stops_the_controllers():
    in_use, causes = run_checks([12, 99, 0, 0])
    np.testing.assert_equal(in_use, [12, NAN, 0, 0])
    assert causes == dict.fromkeys([Reaction.HOLD_THEN_TRIP, Reaction.INHIBIT], (Cause.BAD_SETPOINT, 1))
    assert run_checks(*[[12, 99, 0, 0]] * 3, [NAN, 50, 0, 0])[1] == {
        Reaction.INHIBIT: (Cause.BAD_SETPOINT, 0)
    }


@pytest.mark.parametrize(
    ("speed", "acceleration", "repeat_count", "stalled_channel"),
    [
        *[(2, 0, 2, None), (2, 0, 3, 2), (-2, 0, 3, 2), (0, 0, 30, None)],
        # The tolerance is 0.1 and 5 periods are 1 s: speed t = 0.1, or acceleration t^2 / 2 = 0.1.
        *[(0.1, 0, 5, None), (0.101, 0, 5, 2), (0, 0.2, 5, None), (0, 0.201, 5, 3)],
        *[(0.049, 0, 10, None), (0.051, 0, 10, 2), (0, 0.049, 10, None), (0, 0.051, 10, 3)],
    ],
)
def test_a_profile_that_should_have_moved_a_tolerance_has_stalled(
    speed, acceleration, repeat_count, stalled_channel
):
    received = [12, 50, speed, acceleration]
    expected = ([12, 50, 0, 0], {Reaction.INHIBIT: (Cause.BAD_SETPOINT, stalled_channel)})
    assert run_checks(*[received] * (1 + repeat_count)) == (
        expected if stalled_channel else (pytest.approx(received), {})
    )


def test_a_profile_has_not_stalled_while_its_position_or_its_speed_changes():
    assert not run_checks(*[[12 + index / 100, 50, 1, 1] for index in range(9)])[1]
    assert not run_checks(*[[12, 50, 0, 0]] * 9, [12, 50, 1, 1])[1]


def test_each_profile_stalls_by_its_own_position_and_tolerance():
    manifest = fixtures.create_manifest(
        {f"goals.{name}.profile": PROFILE for name in ("level", "temperature")}
    )
    channel = list(manifest.setpoints).index("temperature.speed")
    for speed, expected in ((0.99, {}), (1.01, {Reaction.INHIBIT: (Cause.BAD_SETPOINT, channel)})):
        cycles = np.array([[12 + index / 100, 50, 0, 0, 0, 0] for index in range(6)])
        cycles[:, channel] = speed
        assert run_checks(*cycles, manifest=manifest)[1] == expected


@pytest.mark.parametrize(("position", "is_far"), [(12.5, False), (12.51, True), (11.5, False), (11.49, True)])
def test_a_position_beyond_the_following_error_is_held(position, is_far):
    expected = ([12, 50, 0, 0], {Reaction.INHIBIT: (Cause.FAR_SETPOINT, 0)})
    received = [position, 51, 0.5, 0.25]
    assert run_checks([12, 50, 0, 0], received) == (expected if is_far else (received, {}))


def test_a_nan_in_a_derived_signal_s_setpoint_masks_no_step_of_another_goal():
    changes = {"goals.level.profile": PROFILE, "derived.lift": "temperature.setpoint - ambient"}
    manifest = fixtures.create_manifest(changes, following_error={"level": 0.5})
    assert run_checks([12, 50, 0, 0], *[[13, NAN, 0, 0]] * 5, manifest=manifest)[0] == [12, 50, 0, 0]


def test_a_plant_that_leaves_its_held_position_falls_back():
    causes = run_checks(*[[12, 50, 0, 0]] * 2, level=[12, 11.4])[1]
    assert causes == dict.fromkeys([Reaction.FALLBACK, Reaction.INHIBIT], (Cause.FAR_SETPOINT, 0))
    causes = run_checks([12, 50, 0, 0], [NAN, 50, 0, 0], level=[12, 11.4])[1]
    assert causes == {Reaction.FALLBACK: (Cause.FAR_SETPOINT, 0), Reaction.INHIBIT: (Cause.BAD_SETPOINT, 0)}


@pytest.mark.parametrize(("position", "cause"), [(13, Cause.FAR_SETPOINT), (14, Cause.BAD_SETPOINT)])
def test_a_rejected_position_is_one_fault_of_one_plant(position, cause):
    monitor, measured = SetpointMonitor(PROFILED), np.float32([[12, 40, 20]] * 2)
    memory = monitor.create_memory(2)
    for received in ([[12, 50, 0, 0]] * 2, [[position, 51, 0, 0], [12.25, 51, 0.5, 0]]):
        faults = FaultSet(2, 4)
        memory = monitor.check_setpoints(memory, np.float32(received), measured, faults)
    assert memory.in_use.tolist() == [[12, 50, 0, 0], [12.25, 51, 0.5, 0]]
    assert memory.rejected_cycles.tolist() == [[1], [0]]
    assert [list_fault_codes(bits) for bits in faults.fault_bits] == [[cause], []]


def test_a_rejected_setpoint_prevents_clearing_the_lockout():
    harness = DecisionHarness(resume="operator")
    assert (
        harness.step(17)
        + harness.step(operator_request=OperatorRequest.ENGAGE, setpoint=(NAN, 50))
        + harness.run_cycles(21)
        == "f" * 23
    )


def test_a_bad_setpoint_blocks_engaging_but_not_recovery():
    harness = DecisionHarness()
    assert harness.step(17) + harness.run_cycles(20, setpoint=(NAN, 50)) == "f" * 20 + "A"
    harness = DecisionHarness(engaged=False)
    assert harness.step() + harness.step(operator_request=OperatorRequest.ENGAGE, setpoint=(NAN, 50)) == "ss"
    assert (
        harness.step(operator_request=OperatorRequest.ENGAGE, skipped_slots=1)
        + harness.step(setpoint=(10, 50))
        == "as"
    )
    assert harness.cause == "the setpoint of level is bad or outside what was trained"


@pytest.mark.parametrize(
    ("setpoint", "is_valid"),
    [((13.019, 50), True), ((13.021, 50), False), ((12, 44.91), True), ((12, 44.89), False)],
)
def test_setpoints_may_be_one_percent_outside_the_trained_range(setpoint, is_valid):
    harness = DecisionHarness()
    assert harness.step(setpoint=setpoint) == "A"
    assert harness.policy.input_history[-1][1][0] == pytest.approx(setpoint if is_valid else (12, 50))
    assert bool(harness.alarm) != is_valid


@pytest.mark.parametrize(("value", "is_valid"), [(50.1, True), (50.11, False), (49.9, True), (49.89, False)])
def test_a_constant_setpoint_may_be_a_tenth_of_its_tolerance_off(value, is_valid):
    harness = DecisionHarness({"goals.temperature.setpoint": 50})
    harness.step(setpoint=(12, value))
    assert bool(harness.alarm) != is_valid


def test_engaging_needs_a_valid_setpoint():
    harness = DecisionHarness(engaged=False)
    assert harness.step(operator_request=OperatorRequest.ENGAGE, setpoint=(12, 99)) == "s"
    assert harness.alarm.startswith("the setpoint of temperature")


CONSTANT_LAW = {"type": "expression", "commands": {"pump": 5, "heater": 40}}


PROFILE_CHANGES = {"goals.level.profile": {"max_speed": 1, "max_acceleration": 1}}


def run_profile_cycles(*cycles, start=LoopState.ACTIVE, operator_request=OperatorRequest.NONE):
    """Each cycle is a level and its setpoint. Returns the states, and the last alarm and setpoints."""
    manifest = fixtures.create_manifest(
        PROFILE_CHANGES, following_error={"level": 0.5}, baseline=CONSTANT_LAW, fallback=CONSTANT_LAW
    )
    supervisor = Supervisor(manifest, Controller(manifest, manifest.fallback))
    memory, states = supervisor.create_memory(1, start), ""
    for level, setpoint in cycles:
        rows = (np.float32([row]) for row in ([level, 40, 20], [setpoint, 50, 0.5, 0.25], [5, 40], [1]))
        decision, memory = supervisor.decide_cycle(memory, Sample(*rows, np.array([operator_request])))
        states += STATE_LETTERS[decision.state.item()]
    return states, supervisor.describe_code(decision.alarm.item()), memory.process.setpoint[0].tolist()


def test_a_profile_step_is_held_until_it_is_within_the_following_error():
    ramp_alarm = "the setpoint of level must be ramped from where the plant is"
    assert run_profile_cycles((12, 12), (12, 12.5)) == ("AA", "", [12.5, 50, 0.5, 0.25])
    assert run_profile_cycles((12, 12), (12, 12.51)) == ("AA", ramp_alarm, [12, 50, 0, 0])
    assert run_profile_cycles((12, 12), (12, 11), (12, 11.5)) == ("AAA", "", [11.5, 50, 0.5, 0.25])
    assert run_profile_cycles((12, 12), (11.4, 12))[:2] == ("Af", ramp_alarm)


def test_a_setpoint_that_jumps_down_is_held_in_that_plant_alone():
    manifest = fixtures.create_manifest(
        PROFILE_CHANGES, following_error={"level": 0.5}, baseline=CONSTANT_LAW, fallback=CONSTANT_LAW
    )
    supervisor = Supervisor(manifest, Controller(manifest, manifest.fallback))
    memory = supervisor.create_memory(2, LoopState.ACTIVE)
    for setpoints in ([12, 12], [11, 11.75]):
        rows = [[12, 40, 20]] * 2, [[setpoint, 50, 0, 0] for setpoint in setpoints], [[5, 40]] * 2, [[1]] * 2
        _, memory = supervisor.decide_cycle(memory, Sample(*map(np.float32, rows), np.zeros(2, int)))
    assert memory.process.setpoint[:, 0].tolist() == [12, 11.75]


def test_a_plant_far_from_its_profile_is_not_engaged():
    assert (
        run_profile_cycles(
            (11, 12), (11, 12), start=LoopState.SHADOW, operator_request=OperatorRequest.ENGAGE
        )[0]
        == "ss"
    )
    assert (
        run_profile_cycles(
            (11, 12), (11, 11.5), start=LoopState.SHADOW, operator_request=OperatorRequest.ENGAGE
        )[0]
        == "sa"
    )
