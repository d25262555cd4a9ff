"""The fault table's rows about signals and controllers, on a virtual clock, checked against the twin's log.

Faults begin at 2 s, just after a cycle, so the first cycle to detect one is at 2.2 s.
"""

import json
import time

import numpy as np
import pytest

from bumpless.deploy.control.controller import Controller
from bumpless.deploy.runtime.trip_latch import Installation
from bumpless.deploy.safety.equipment_protocol import NoReplyError
from bumpless.deploy.safety.supervisor import LoopState, PolicyTimeoutError
from support import deploy_fixtures as fixtures
from support.deploy_fixtures import PERIOD, SCAN, IntegratorPolicy
from support.loop_harness import SAFE_VALUES, LoopHarness

DETECTION_TIME_S = 2.2
FEEDBACK = {"actuators.pump.feedback": {"input_register": 12, "tolerance": 0.05, "within": 1}}


def expect_time_after(cycle_count):
    return pytest.approx(DETECTION_TIME_S + cycle_count * PERIOD)


def is_command_held(harness, start, cycles):
    """Whether the `cycles` writes from `start` on repeat the preceding command."""
    return set(harness.log.list_commands(start - PERIOD - SCAN)[: cycles + 1]) == {
        harness.log.list_commands(0, start - SCAN)[-1]
    }


def is_fallback_active(harness, start):
    """Only the fallback takes the heater to 45."""
    return {round(heater, 2) for _, heater in harness.log.list_commands(start + 5 * PERIOD)} == {45}


def inject_policy_fault(harness, command_override):
    """Apply `command_override` to the policy from the cycle at `DETECTION_TIME_S` on."""
    harness.events[DETECTION_TIME_S] = lambda: setattr(harness.policy, "command_override", command_override)
    return harness


def make_raising_function(error):
    def raise_error(*_):
        raise error

    return raise_error


def test_shadow_writes_nothing_under_any_fault():
    harness = LoopHarness("bad level at 1 for 1", "force level 19.5 at 3", "permissive no_stop at 4").run(
        engage=False
    )
    assert harness.log.list_writes() == []
    assert (harness.summary["tripped"], len(harness.summary["alarms"])) == (False, 4)


def test_engaging_and_disengaging_are_bumpless():
    harness = LoopHarness("overwrite pump 9 for 0.1").run(3)
    outputs = np.array([list(scan["outputs"].values()) for scan in harness.log.list_events("scan")])
    assert harness.log.list_commands()[:3] == [pytest.approx((5, 40), abs=0.002)] * 3
    assert np.abs(np.diff(outputs[:, 0])).max() <= 2 * PERIOD
    assert [write["handshake.request"] for write in harness.log.list_writes()] == [0] + [1] * 14 + [0]
    assert harness.log.list_commands()[-1] == harness.log.list_commands()[-2]
    # The pump's `shed` is hold, and the heater's local.
    assert outputs[-1].tolist() == [harness.log.list_commands()[-1][0], 40]


def test_engaging_far_from_the_policy_s_command_starts_from_the_readback():
    harness = LoopHarness(policy=IntegratorPolicy(lambda command: np.float32([[10, 100]]))).run(1.2)
    expected = [(5, 40), (5, 40), (5.4, 45), (5.8, 50), (6.2, 55), (6.6, 60), (6.6, 60)]
    assert np.array(harness.log.list_commands()) == pytest.approx(np.array(expected), abs=0.01)


def test_the_plc_s_own_controller_takes_over_without_a_bump():
    manifest = fixtures.create_manifest()
    harness = LoopHarness("takeover at 4", local=Controller(manifest, manifest.fallback)).run(8)
    heater = np.array([scan["outputs"]["heater"] for scan in harness.log.list_events("scan", 3.9)])
    assert heater[-1] == 45
    assert 0 < np.abs(np.diff(heater)).max() <= abs(heater[0] - 45) / 3


@pytest.mark.parametrize("fault", ["bad level", "force level 21.1", "force level -1.1", "force level 1e35"])
def test_a_bad_reading_never_reaches_the_policy_and_the_command_is_held(fault):
    harness = LoopHarness(f"{fault} at 2 for 0.6").run()
    assert is_command_held(harness, DETECTION_TIME_S, 3)
    assert not is_command_held(harness, DETECTION_TIME_S, 4)
    measured, *_, memory = (
        np.concatenate(column) for column in zip(*harness.policy.input_history[1:], strict=True)
    )
    assert 9.9 < measured[1:, 0].min() < measured[:, 0].max() < 13.5
    assert np.count_nonzero(np.diff(memory[4:, 0]) == 0) == 3
    assert harness.log.find_shed_time() == pytest.approx(6)


def test_a_persistent_bad_reading_trips_if_the_fallback_needs_it():
    harness = LoopHarness("bad level at 2").run()
    assert harness.log.find_safe_time() == expect_time_after(3)
    assert harness.log.find_shed_time() == expect_time_after(4)  # The safe values had read back.
    assert harness.log.list_events("scan", DETECTION_TIME_S + 3.5 * PERIOD)[0]["outputs"] == {
        "pump": 1,
        "heater": 0,
    }
    assert harness.log.list_writes(DETECTION_TIME_S + 4.5 * PERIOD) == []


def test_a_persistent_bad_reading_falls_back_if_the_fallback_does_not():
    harness = LoopHarness("bad ambient at 2").run()
    assert is_command_held(harness, DETECTION_TIME_S, 4)
    assert is_fallback_active(harness, DETECTION_TIME_S + 3 * PERIOD)


def test_a_reading_that_is_bad_one_cycle_in_three_trips_at_the_hold_load_limit():
    harness = LoopHarness(*(f"bad level at {2 + 0.6 * index} for 0.2" for index in range(30))).run(20)
    limit = harness.loop.supervisor.cycle_limits.hold_load
    assert harness.log.find_safe_time() == expect_time_after(
        3 * (limit // 7 + 1)
    )  # Three cycles add 10 and remove 3.


def test_a_spike_causes_a_hold_only_if_configured():
    fault = "force level 14 at 2 for 0.2"
    assert is_command_held(LoopHarness(fault, plant={"sensors.level.spike": 1}).run(3), DETECTION_TIME_S, 1)
    assert not is_command_held(LoopHarness(fault).run(3), DETECTION_TIME_S, 1)


def test_a_frozen_sensor_trips_after_its_window_only_if_configured():
    assert LoopHarness(
        "freeze level at 2", plant={"sensors.level.frozen": 1}
    ).run().log.find_safe_time() == expect_time_after(4 + 3)
    assert LoopHarness("freeze level at 2").run().log.find_safe_time() is None


def test_a_steady_quantized_signal_does_not_trip_but_an_unresponsive_one_does():
    plant = {"sensors.level": {"frozen": 1, "noise": 0, "resolution": 0.25}}
    steady = LoopHarness("setpoint level 12", plant=plant).run(60)
    assert len({inputs[0][0, 0] for inputs in steady.policy.input_history[-100:]}) == 1
    assert steady.log.find_safe_time() is None
    assert (
        LoopHarness("freeze level at 1", "setpoint level 13", plant=plant).run().summary["cause"]
        == "level is frozen"
    )


@pytest.mark.parametrize("value", ["nan", "13.1", "10.9"])
def test_a_bad_setpoint_holds_the_whole_set_briefly_and_then_only_its_own_goal(value):
    tags = {"setpoints.temperature": {"holding_register": 22, "type": "float32"}}
    good = ("setpoint level 12", "setpoint temperature 50")
    harness = LoopHarness(
        *good, f"setpoint level {value} at 2", "setpoint temperature 46 at 2", tags=tags
    ).run()
    setpoints = [inputs[1][0].tolist() for inputs in harness.policy.input_history[-19:]]
    assert setpoints == [[12, 50]] * 2 + [[12, 46]] * 17
    assert sum("alarm: the setpoint of level" in message for message in harness.messages) == 1


def test_a_stopped_counter_trips_within_three_periods():
    harness = LoopHarness("stop at 2.05").run()
    assert harness.log.find_safe_time() <= 2.05 + 3 * PERIOD
    assert (
        len(harness.log.list_writes(harness.log.find_safe_time())) == 6
    )  # The safe values never read back, so the writes time out.


def test_outside_operate_falls_back_at_once_and_resumes_after_the_recovery_time():
    harness = LoopHarness("force level 16.5 at 2 for 1").run(9)
    heater = [round(command[1], 2) for command in harness.log.list_commands(DETECTION_TIME_S - SCAN)]
    assert is_command_held(harness, DETECTION_TIME_S, 1)
    assert heater[4:25] == [45] * 21
    assert heater[25] != 45


def test_a_fast_approach_falls_back_before_the_limit():
    rising = {"plant.rates.h": "1"}
    assert LoopHarness(plant=rising).run(5).summary["states"]["fallback"] == 0
    harness = LoopHarness(plant=rising, stopping_time={"level": 6}).run(7)
    assert is_fallback_active(harness, 4)  # 14 now, and 19 in five seconds.


def test_a_fallback_that_cannot_recover_trips_instead():
    assert LoopHarness(
        "force level 16.5 at 2", fallback_recovers=False
    ).run().log.find_safe_time() == expect_time_after(0)


@pytest.mark.parametrize("fault", ["force level 19.1", "permissive no_stop"])
def test_a_trip_limit_or_permissive_trips_at_once_and_cannot_be_reset_while_it_lasts(fault):
    harness = LoopHarness(f"{fault} at 2 for 6")
    harness.events = {
        3: harness.loop.request_reset,
        3.2: harness.loop.request_engage,
        9: harness.loop.request_reset,
        9.2: harness.loop.request_engage,
    }
    harness.twin.inject_fault("force level 10 at 8")  # The safe pump has drained it meanwhile.
    harness.run(11)
    assert harness.log.find_safe_time() == expect_time_after(0)
    assert harness.log.list_writes(2.5, 9.1) == []
    assert [refusal[:16] for refusal in harness.loop.refusals] == ["could not reset:", "could not engage"]
    assert harness.log.find_grant_time(3) == pytest.approx(9.4)


@pytest.mark.parametrize("fault", ["permissive cascade", "takeover"])
def test_a_takeover_or_a_shadow_permissive_releases_and_does_not_return(fault):
    harness = LoopHarness(f"{fault} at 2 for 0.6").run()
    (last,) = harness.log.list_writes(2.1)
    assert last["handshake.request"] == 0
    assert (harness.log.find_safe_time(), harness.log.find_grant_time(2.3), harness.summary["tripped"]) == (
        None,
        None,
        False,
    )


def test_inputs_outside_the_envelope_fall_back_in_three_periods():
    envelope = {"ambient": (15, 25)}
    harness = LoopHarness("force ambient 30 at 2", envelope=envelope).run()
    assert is_command_held(harness, DETECTION_TIME_S + 2 * PERIOD, 1)
    assert is_fallback_active(harness, DETECTION_TIME_S + 2 * PERIOD)
    assert (
        LoopHarness("force ambient 30 at 2 for 0.4", envelope=envelope).run().log.list_commands()
        == LoopHarness().run().log.list_commands()
    )


@pytest.mark.parametrize(
    "change", [lambda command: command * np.nan, make_raising_function(RuntimeError("inference failed"))]
)
def test_a_faulty_policy_falls_back_at_once_and_needs_an_operator(change):
    harness = inject_policy_fault(LoopHarness(), change)
    harness.events |= {
        3: lambda: setattr(harness.policy, "command_override", None),
        10: harness.loop.request_engage,
    }
    harness.run(16)
    assert is_command_held(harness, DETECTION_TIME_S, 1)
    assert {round(heater, 2) for _, heater in harness.log.list_commands(3.1, 13.9)} == {45}
    assert harness.log.list_commands(15)[0][1] > 45.1


def test_late_inference_is_discarded_and_holds_then_falls_back():
    harness = inject_policy_fault(LoopHarness(), make_raising_function(PolicyTimeoutError())).run()
    assert is_command_held(harness, DETECTION_TIME_S, 4)
    assert is_fallback_active(harness, DETECTION_TIME_S + 3 * PERIOD)


def test_a_command_beyond_range_or_rate_is_limited_and_counted():
    harness = inject_policy_fault(LoopHarness(), lambda command: command + np.float32([[0, 1e6]])).run()
    heater = np.array(harness.log.list_commands())[:, 1]
    assert heater.max() == 100
    assert 4.99 < np.diff(heater).max() <= 5.0001
    assert harness.summary["limited_cycles"] == 19


def test_sustained_chatter_falls_back():
    signs = iter([1, -1] * 100)
    harness = inject_policy_fault(
        LoopHarness(chatter={"pump": 0.02}), lambda command: command + next(signs) * np.float32([[1, 0]])
    )
    harness.run(12)
    # Travel of 0.04 of the range, averaged over 50 periods, passes 0.02 in 50 ln 2 of them.
    message = next(message for message in harness.messages if "fallback: pump is chattering" in message)
    assert float(message.split()[0]) == pytest.approx(DETECTION_TIME_S + 34 * PERIOD, abs=2 * PERIOD)
    assert is_fallback_active(harness, 9.4)


def test_a_fallback_that_gives_nan_trips():
    law = {"type": "expression", "commands": {"pump": "5 + log(ambient - 10)", "heater": "45"}}
    assert LoopHarness("force ambient 5 at 2", fallback=law).run().log.find_safe_time() == expect_time_after(
        0
    )


@pytest.mark.parametrize("fault", ["overwrite pump 8", "ignore pump", "refuse pump"])
def test_a_second_writer_or_an_ineffective_write_trips_within_three_periods(fault):
    harness = LoopHarness(f"{fault} at 2", "setpoint level 13").run()
    assert harness.log.find_safe_time() <= 2 + 4 * PERIOD + 1e-9
    assert "pump" in harness.summary["cause"]
    assert len(harness.log.list_writes(harness.log.find_safe_time())) <= 6
    assert harness.log.find_shed_time() < 4


def test_a_stuck_valve_trips_within_its_time():
    harness = LoopHarness("stick pump at 2", "setpoint level 13", tags=FEEDBACK).run()
    stuck = harness.log.list_events("scan", 1.9, 2)[-1]["outputs"]["pump"]
    mismatch_time_s = harness.log.find_first_time("scan", lambda scan: scan["outputs"]["pump"] > stuck + 0.05)
    assert mismatch_time_s + 1 - PERIOD < harness.log.find_safe_time() <= mismatch_time_s + 1 + 1e-9
    assert LoopHarness("setpoint level 13", tags=FEEDBACK).run().log.find_safe_time() is None


@pytest.mark.parametrize("method_path", ["supervisor.decide_cycle", "cycle_log.record_cycle"])
def test_an_uncaught_error_trips_within_two_periods(method_path):
    harness = LoopHarness()
    owner, method = method_path.split(".")
    harness.events[DETECTION_TIME_S] = lambda: setattr(
        getattr(harness.loop, owner), method, make_raising_function(ZeroDivisionError("oops"))
    )
    harness.run()
    assert (harness.log.find_safe_time(), harness.log.find_shed_time()) == (
        expect_time_after(0),
        expect_time_after(1),
    )
    assert harness.summary["cause"] == "an error in the loop: ZeroDivisionError: oops"


def test_an_interrupt_that_no_handler_caught_still_releases():
    harness = LoopHarness()
    harness.events[DETECTION_TIME_S] = make_raising_function(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        harness.run()
    assert harness.log.list_commands()[-2:] == [SAFE_VALUES] * 2
    assert harness.log.list_writes()[-1]["handshake.request"] == 0


def test_an_overrun_skips_its_slots_and_repeated_ones_trip():
    harness = LoopHarness()
    for time_s in (2, 8, 8.6, 9.2):
        harness.events[time_s] = lambda: harness.clock.wait_until(harness.clock.get_time() + 1.7 * PERIOD)
    harness.run(12)
    times = [write["time"] for write in harness.log.list_events("write", 1.7, 2.9)]
    assert times == pytest.approx([1.8, 2.4, 2.6, 2.8])
    assert harness.log.find_safe_time() == pytest.approx(9.6)


def test_the_wall_clock_has_no_effect(monkeypatch):
    expected = LoopHarness().run(3).log
    jumps = iter([1e9, 5.0, 2e9] * 100)
    monkeypatch.setattr(time, "time", lambda: next(jumps))
    assert LoopHarness().run(3).log == expected


def test_arming_times_out_if_the_plc_does_not_grant():
    harness = LoopHarness("takeover for 8").run(12)
    assert harness.log.find_grant_time() is None
    assert harness.log.list_writes()[-1]["handshake.request"] == 0
    assert harness.loop.refusals == ["could not engage: the PLC did not grant control"]


def test_without_a_handshake_disengaging_writes_safe():
    harness = LoopHarness(tags={"handshake": "none"}).run(2)
    assert harness.log.list_commands()[-1] == SAFE_VALUES
    assert not harness.summary["tripped"]


def test_without_a_handshake_a_lost_last_write_is_a_trip():
    harness = LoopHarness("dead at 1.9 for 0.2", tags={"handshake": "none"}).run(2)
    assert harness.log.list_commands()[-1] == SAFE_VALUES
    assert "not acknowledged on disengaging" in harness.summary["cause"]


def test_an_installation_s_limits_override_the_policy_s():
    limits = {"limits": {"level": {"trip": [1, 11.5]}, "heater": {"range": [0, 41], "max_rate": 0.5}}}
    overshooting = IntegratorPolicy(lambda command: command + np.float32([[0.02, 0]]))
    harness = LoopHarness(tags=limits | {"setpoints.level": 11.2}, policy=overshooting).run(10)
    heater = np.array(harness.log.list_commands(0, harness.log.find_safe_time()))[:, 1]
    assert 40.99 < heater.max() <= 41
    assert np.diff(heater).max() <= 0.1001
    assert max(scan["truth"]["level"] for scan in harness.log.list_events("scan")) == pytest.approx(
        11.55, abs=0.06
    )


def test_a_trip_persists_through_a_takeover_and_a_restart_until_it_is_reset(state_dir):
    def acquire_installation(changes=None):
        installation = Installation(fixtures.create_equipment_file(changes), state_dir, print)
        assert installation.acquire_outputs()
        return installation

    first = acquire_installation()
    LoopHarness("force level 19.5 at 2 for 0.2", "takeover at 3", "bad level at 4", installation=first).run()
    first.close()
    saved = json.loads(next(state_dir.glob("*/trip-*.json")).read_text())
    assert (saved["cause"], len(saved["cycles"])) == ("level is outside its trip limits", 12)

    second = acquire_installation({"host": "localhost", "max_gap": 3})
    restarted = LoopHarness(installation=second).run()
    assert (restarted.log.list_writes(), restarted.summary["tripped"]) == ([], True)
    reset = LoopHarness(installation=second)
    reset.loop.request_reset()
    assert reset.run().log.find_grant_time() < 1
    assert second.read_trip_cause() is None
    second.close()


def test_a_latch_whose_cause_could_not_be_written_still_holds(state_dir):
    messages = []
    installation = Installation(fixtures.create_equipment_file(), state_dir, messages.append)
    installation.acquire_outputs()
    installation.latch_trip("a cause", make_raising_function(OSError(28, "No space left on device")))
    installation.close()
    assert installation.read_trip_cause() == "its cause could not be saved"
    assert "No space left" in messages[0]
    assert (
        Installation(fixtures.create_equipment_file({"port": 5021}), state_dir, print).read_trip_cause()
        is None
    )


def test_a_stop_on_the_cycle_that_a_request_takes_effect_is_not_a_refusal():
    def stop_in_state(harness, state):
        harness.loop.cycle_log.listeners.append(
            lambda _: harness.loop.cycle_log.state == state and harness.loop.request_stop()
        )

    engaged = LoopHarness()
    stop_in_state(engaged, LoopState.ACTIVE)
    assert (engaged.run().summary["states"]["active"], engaged.loop.refusals) == (1, [])

    reset = LoopHarness("bad level at 1")
    reset.events[3] = lambda: reset.twin.inject_fault("clear")
    reset.events[4] = lambda: (reset.loop.request_reset(), stop_in_state(reset, LoopState.SHADOW))
    assert reset.run().summary["states"]["tripped"] > 0
    assert (reset.summary["state"], reset.loop.refusals) == ("shadow", [])


def test_a_request_is_pending_until_the_cycle_log_records_its_outcome(state_dir):
    installation = Installation(fixtures.create_equipment_file(), state_dir, print)
    installation.acquire_outputs()
    harness = LoopHarness("bad level at 1 for 1", installation=installation)
    snapshots = []
    reset = installation.reset_trip
    installation.reset_trip = lambda: (
        snapshots.append((harness.loop.pending_requests, harness.loop.cycle_log.trip_cause)),
        reset(),
    )
    harness.events[3] = harness.loop.request_reset
    harness.run(4)
    installation.close()
    assert snapshots == [(["reset"], "level is bad or outside its range")]
    assert (harness.loop.pending_requests, installation.read_trip_cause()) == ([], None)


def test_a_watchdog_that_sheds_over_lost_writes_is_a_trip_and_no_takeover():
    harness = LoopHarness(tags={"handshake.timeout": 3 * PERIOD})
    harness.events[DETECTION_TIME_S] = lambda: setattr(
        harness.equipment.transport, "write", make_raising_function(NoReplyError("lost"))
    )
    assert harness.run().summary["cause"].startswith("the PLC restarted, or its watchdog shed control")


def test_an_error_in_shadow_writes_nothing_even_after_a_lost_grant():
    harness = LoopHarness("restart at 2")
    harness.events = {3: harness.loop.request_reset, 4: make_raising_function(ZeroDivisionError())}
    assert "shadow: the trip is reset" in harness.run().messages[-2]
    assert harness.log.list_writes(2.1) == []


@pytest.mark.parametrize(("resume", "message_count"), [("auto", 0), ("operator", 1)])
def test_a_policy_that_is_locked_out_is_reported_once(resume, message_count):
    harness = LoopHarness("force level 16.5 at 2 for 1", resume=resume).run(5)
    assert sum("until an operator engages" in message for message in harness.messages) == message_count
    assert harness.summary["states"]["fallback"] > 5


def test_the_twin_s_own_controller_keeps_the_plant_from_running_away_and_follows_a_forced_setpoint():
    def run_twin(local):
        plant, tags = {"actuators.pump.start": 10}, {"actuators.pump.shed": "local"}
        twin = LoopHarness("setpoint level 13", plant=plant, tags=tags, local=local).twin
        twin.run_until(0.2)
        assert not twin.has_run_away
        twin.run_until(20)
        return twin.has_run_away, pytest.approx(twin.plant_batch.truth[0, 0], abs=0.01)

    assert run_twin(None) == (True, 20)
    assert run_twin(Controller(fixtures.create_manifest(), fixtures.create_manifest().fallback)) == (
        False,
        13,
    )
