"""Requests are decided immediately, and a fault cancels pending ones. Assertions use the twin's log."""

import threading
from contextlib import contextmanager

import pytest

from bumpless.deploy.runtime import cycle_timing
from bumpless.deploy.runtime.clock import RealClock
from bumpless.deploy.runtime.scan_loop import ScanLoop
from bumpless.deploy.safety.equipment_protocol import NoReplyError
from bumpless.deploy.safety.site_limits import apply_site_limits
from bumpless.deploy.safety.status_codes import Cause, LoopState
from support import deploy_fixtures as fixtures
from support.deploy_fixtures import PERIOD, WATCHDOG
from support.loop_harness import SAFE_VALUES, LoopHarness, wait_until

LONG_PERIOD_S = 900
SLOW_PLANT = {
    "period": LONG_PERIOD_S,
    "episode": 100 * LONG_PERIOD_S,
    "plant.rates.h": "(2 * pump - h) / 4500",
    "plant.rates.warmth": "(heater - warmth) / 4500",
}
NO_HANDSHAKE = {"handshake": "none"}
FAULTS = {
    "permissive no_stop": "the permissive no_stop is lost",
    "permissive cascade": "the permissive cascade is lost",
    "bad level": "level is bad",
    "bad ambient": "ambient is bad",
    "force level 17": "level is outside its operate limits",
    "setpoint level 10": "the setpoint of level is bad",
    "dead": "the equipment did not reply (lost)",
    "stop": "the PLC's counter has stopped",
}


def run_requests(harness, requests, duration):
    """Return what each of `requests`, a mapping from a time to a method name of the loop, returned."""
    replies = []
    for time_s, name in requests.items():
        harness.events[time_s] = lambda name=name: replies.append(getattr(harness.loop, name)())
    harness.run(duration, engage=False)
    return replies


@pytest.mark.parametrize(("fault", "reason"), FAULTS.items())
def test_engage_during_a_fault_is_refused_at_once_and_does_not_act_when_it_clears(fault, reason):
    harness = LoopHarness(f"{fault} at 1 for 0.8")
    (refusal,) = run_requests(harness, {1.4: "request_engage"}, 4)
    assert reason in refusal
    assert (harness.log.list_writes(), harness.loop.refusals) == ([], [f"could not engage: {refusal}"])


def test_a_refusal_names_every_fault_but_not_the_readings_of_a_dead_link():
    harness = LoopHarness("permissive no_stop for 1", "bad ambient for 1", "dead at 2")
    assert run_requests(harness, {0.4: "request_engage", 2.4: "request_engage"}, 3) == [
        "the permissive no_stop is lost; ambient is bad or outside its range",
        "the equipment did not reply (lost)",
    ]


def test_engage_at_the_start_is_decided_by_the_first_cycle():
    harness = LoopHarness("permissive no_stop for 0.1")
    harness.twin.run_until(fixtures.SCAN)
    harness.run(3)
    assert (harness.log.list_writes(), harness.loop.refusals) == (
        [],
        [f"could not engage: {FAULTS['permissive no_stop']}"],
    )


def test_reset_during_a_fault_is_refused_and_the_trip_stays_when_it_clears():
    harness = LoopHarness("permissive no_stop at 1 for 2")
    replies = run_requests(harness, {0.2: "request_engage", 2.6: "request_reset"}, 5)
    assert (replies, harness.summary["state"]) == ([None, "the permissive no_stop is lost"], "tripped")


def test_engage_queued_after_a_reset_is_refused_by_a_fault_that_permits_the_reset():
    harness = LoopHarness("permissive no_stop at 1 for 0.4", plant={"plant.rates.h": "0"})

    def request_both_before_a_fault():
        assert (harness.loop.request_reset(), harness.loop.request_engage()) == (None, None)
        harness.twin.inject_fault("permissive cascade for 0.1")
        harness.twin.run_until(harness.twin.time_s + fixtures.SCAN)

    harness.events[3] = request_both_before_a_fault
    harness.run(6)
    assert (harness.summary["state"], harness.log.list_writes(2.5)) == ("shadow", [])
    assert harness.loop.refusals == ["could not engage: the permissive cascade is lost"]


@pytest.mark.parametrize("fault", ["permissive cascade at 0.3 for 0.2", "takeover for 1.5"])
def test_an_aborted_arming_is_not_tried_again(fault):
    harness = LoopHarness(fault).run(8)
    assert (harness.summary["engaged"], len(harness.loop.refusals), harness.log.list_writes(3)) == (
        False,
        1,
        [],
    )


def test_refusal_and_trip_keep_their_cause_codes():
    assert LoopHarness("takeover").run(8).loop.refusal_codes == [Cause.NOT_GRANTED]
    harness = LoopHarness("permissive no_stop at 1 for 0.4")
    trip_codes = []
    harness.events[2] = lambda: trip_codes.append(harness.loop.cycle_log.trip_code)
    run_requests(harness, {0.2: "request_engage", 3: "request_reset"}, 4)
    assert [*trip_codes, harness.loop.cycle_log.trip_code] == [Cause.PERMISSIVE_LOST, 0]


def test_engage_in_fallback_does_not_unlock_the_policy_during_a_fault():
    harness = LoopHarness("force level 16.5 at 2 for 1", resume="operator")
    replies = run_requests(harness, {0.2: "request_engage", 2.6: "request_engage"}, 20)
    assert "level is outside its operate limits" in replies[1]
    assert harness.summary["states"]["fallback"] == round((20 - 2.2) / PERIOD)
    assert harness.loop.memory.mode.is_locked_out.item()


def test_disengage_cancels_an_accepted_engage():
    harness = LoopHarness()
    replies = run_requests(harness, {0.9: "request_engage", 0.95: "request_disengage"}, 3)
    assert (replies, harness.log.list_writes(), harness.loop.refusals) == ([None, None], [], [])


def test_engage_is_refused_while_another_process_holds_the_grant():
    harness = LoopHarness()
    harness.twin.run_until(fixtures.SCAN)
    harness.twin.write_tags({"handshake.request": 1, "handshake.echo": 0})
    harness.twin.run_until(2 * fixtures.SCAN)
    harness.loop.request_engage()
    replies = run_requests(harness, {0.4: "request_engage", WATCHDOG + PERIOD: "request_engage"}, 3)
    assert [refusal.count("another process holds") for refusal in harness.loop.refusals] == [1, 1]
    assert (replies[1], harness.log.list_writes(0.1, WATCHDOG), harness.summary["engaged"]) == (
        None,
        [],
        True,
    )


@pytest.mark.parametrize(("authority", "engaged"), [(1.0, False), (0.25, True)])
@pytest.mark.parametrize("delay", [0.001, PERIOD])
def test_raising_the_authority_cancels_an_engage_that_has_not_taken_control(authority, engaged, delay):
    harness = LoopHarness()
    harness.loop.set_authority(0.5)
    harness.events = {
        1 - 0.001: harness.loop.request_engage,
        0.999 + delay: lambda: harness.loop.set_authority(authority),
    }
    harness.run(3, engage=False)
    assert (harness.summary["engaged"], harness.log.find_grant_time() is not None) == (engaged, engaged)


def test_without_a_handshake_safe_is_written_until_it_reads_back_after_a_lost_release():
    harness = LoopHarness("dead at 1.9 for 30", tags=NO_HANDSHAKE)
    run_requests(harness, {0.2: "request_engage", 2: "request_disengage"}, 60)
    assert harness.log.find_safe_time() == pytest.approx(32)
    assert tuple(harness.log.list_events("scan")[-1]["outputs"].values()) == SAFE_VALUES
    assert (harness.summary["tripped"], harness.summary["safe_unconfirmed"]) == (True, False)


@pytest.mark.parametrize("dead_at", [1, 3.9])
def test_a_stop_waits_a_bounded_time_for_safe_and_reports_that_it_was_not_confirmed(dead_at):
    harness = LoopHarness(f"dead at {dead_at}", tags=NO_HANDSHAKE).run(4)
    assert harness.clock.get_time() == pytest.approx(4 + cycle_timing.STOP_TIMEOUT_S, abs=2 * PERIOD)
    assert harness.summary["safe_unconfirmed"]
    assert "the safe values did not read back" in harness.messages[-1]


class SteppedClock(RealClock):
    """Real time, to which the test adds whole periods."""

    offset_s = 0.0

    def get_time(self):
        return super().get_time() + self.offset_s


@pytest.fixture(autouse=True)
def shorten_intervals(monkeypatch):
    monkeypatch.setattr(cycle_timing, "EARLY_CYCLE_GAP_S", 0.02)
    monkeypatch.setattr(cycle_timing, "RECHECK_INTERVAL_S", 0.02)


class LongPeriodHarness(LoopHarness):
    """The loop runs on a thread, at a period of 15 minutes."""

    def __init__(self, tags=None):
        tags = {"handshake.timeout": 5 * LONG_PERIOD_S} | (tags or {})
        super().__init__(plant=SLOW_PLANT, tags=tags)
        self.clock, self.rows = SteppedClock(), []
        manifest = apply_site_limits(
            fixtures.create_manifest(SLOW_PLANT), fixtures.create_equipment_file(tags)
        )
        wiring = self.equipment.connect()
        self.loop = ScanLoop(manifest, self.policy, self.equipment, wiring, self.clock, self.messages.append)
        self.loop.cycle_log.listeners.append(
            lambda row: self.rows.append(dict(zip(self.loop.cycle_log.columns, row, strict=True)))
        )
        self.thread = threading.Thread(target=self.loop.run, daemon=True)

    def advance_cycles(self, cycle_count):
        for _ in range(cycle_count):
            with self.loop.lock:
                self.twin.run_until(self.clock.offset_s + LONG_PERIOD_S)
                self.clock.offset_s, row_count = self.clock.offset_s + LONG_PERIOD_S, len(self.rows)
            wait_until(lambda row_count=row_count: len(self.rows) > row_count)
        with self.loop.lock:
            return self.loop.cycle_log.state

    def set_tag(self, name, value):
        self.twin.tags[name] = value


@contextmanager
def run_long_period(tags=None, engaged=True):
    harness = LongPeriodHarness(tags)
    harness.thread.start()
    try:
        wait_until(lambda: harness.rows)
        if engaged:
            assert harness.loop.request_engage() is None
            assert harness.advance_cycles(3) == LoopState.ACTIVE
        yield harness
    finally:
        harness.loop.request_stop()
        harness.thread.join(30)
    assert not harness.thread.is_alive()


@pytest.mark.parametrize("method", ["request_disengage", "request_stop"])
@pytest.mark.parametrize("tags", [None, NO_HANDSHAKE])
def test_control_is_released_without_waiting_for_the_next_cycle(method, tags):
    with run_long_period(tags) as harness:
        write_count = len(harness.log.list_writes())
        getattr(harness.loop, method)()
        wait_until(
            lambda: harness.loop.cycle_log.state == LoopState.SHADOW and not harness.loop.pending_requests
        )
        (write,) = harness.log.list_writes()[write_count:]
        assert harness.log.list_commands()[-1] == SAFE_VALUES if tags else write["handshake.request"] == 0
        assert (harness.rows[-1]["early"], harness.loop.cycle_log.build_summary()["alarms"]) == (1, {})
        if method == "request_disengage":
            assert harness.advance_cycles(2) == LoopState.SHADOW
            assert [(row["elapsed_s"] / LONG_PERIOD_S, row["early"]) for row in harness.rows[-2:]] == [
                (4, 1),
                (5, 0),
            ]


def test_early_release_does_not_shorten_the_feedback_timeout():
    feedback = {"input_register": 30, "type": "float32", "tolerance": 0.001, "within": 30}
    with run_long_period({"actuators.pump.feedback": feedback}) as harness:
        harness.set_tag("feedback.pump", 0.0)
        harness.loop.request_disengage()
        wait_until(lambda: not harness.loop.pending_requests)
        assert (harness.loop.cycle_log.state, harness.loop.cycle_log.trip_cause) == (LoopState.SHADOW, None)


def test_a_lost_release_is_sent_again_at_a_long_period():
    with run_long_period() as harness:
        transport = harness.equipment.transport

        def drop_one_write(values, timeout):
            del transport.write
            raise NoReplyError("lost")

        transport.write = drop_one_write
        harness.loop.request_disengage()
        wait_until(lambda: not harness.loop.pending_requests)
        assert harness.log.list_writes()[-1]["handshake.request"] == 0


def test_fault_between_cycles_refuses_new_and_pending_requests():
    with run_long_period(engaged=False) as harness:
        harness.set_tag("permissive.no_stop", False)
        assert harness.loop.request_engage() == "the permissive no_stop is lost"
        harness.set_tag("permissive.no_stop", True)
        assert (harness.loop.request_engage(), harness.loop.pending_requests) == (None, ["engage"])
        harness.set_tag("permissive.no_stop", False)
        wait_until(lambda: not harness.loop.pending_requests)
        harness.set_tag("permissive.no_stop", True)
        assert (harness.advance_cycles(3), harness.log.list_writes()) == (LoopState.SHADOW, [])
        assert harness.loop.refusals == ["could not engage: the permissive no_stop is lost"] * 2


def test_a_fault_between_the_cycles_of_arming_releases():
    with run_long_period(engaged=False) as harness:
        assert (harness.loop.request_engage(), harness.advance_cycles(2)) == (None, LoopState.ARMING)
        harness.set_tag("permissive.no_stop", False)
        wait_until(lambda: not harness.loop.pending_requests)
        harness.set_tag("permissive.no_stop", True)
        assert (harness.advance_cycles(2), harness.log.find_grant_time()) == (LoopState.SHADOW, None)
