"""Holds, fallback, recovery, arming and trips: each transition from both sides."""

import pytest

from bumpless.deploy.safety.status_codes import LoopState, OperatorRequest
from support.decision_harness import NAN, DecisionHarness


def test_a_hold_lasts_the_ride_time_then_trips_or_falls_back():
    assert DecisionHarness().run_cycles(5, level=NAN) == "hhhtt"
    assert DecisionHarness().run_cycles(5, has_reply=False) == "hhhtt"
    assert DecisionHarness().run_cycles(6, ambient=NAN) == "hhhfff"
    harness = DecisionHarness()
    assert "".join(harness.run_cycles(3, level=NAN) + harness.step() for _ in range(2)) == "hhhAhhhA"


@pytest.mark.parametrize(("healthy_cycles", "last"), [(0, "t"), (5, "t"), (6, "h")])
def test_intermittent_faults_exceed_the_hold_load_limit(healthy_cycles, last):
    harness = DecisionHarness()
    # Each bad cycle adds 10 and each cycle removes 1: 12 pairs leave 96, and the limit is 90.
    assert "".join(harness.step(NAN) + harness.step() for _ in range(12)) == "hA" * 12
    assert harness.run_cycles(healthy_cycles) + harness.step(NAN) == "A" * healthy_cycles + last


def test_one_bad_cycle_in_ten_never_trips():
    harness = DecisionHarness()
    assert "".join(harness.step(NAN) + harness.run_cycles(9) for _ in range(40)) == ("h" + "A" * 9) * 40


def test_bad_cycles_in_shadow_do_not_count_later():
    harness = DecisionHarness(engaged=False)
    harness.run_cycles(12, level=NAN)
    assert harness.memory.mode.hold_streak == 0
    assert (
        harness.step(operator_request=OperatorRequest.ENGAGE) + harness.run_cycles(2) + harness.step(NAN)
        == "aaAh"
    )


def test_a_hold_in_fallback_returns_to_the_fallback():
    harness = DecisionHarness()
    assert harness.step(17) + harness.step(NAN) + harness.step(0.5 + 3) == "fhf"
    assert harness.cause == "level is outside its operate limits"
    assert harness.run_cycles(4, level=NAN) == "hhht"


@pytest.mark.parametrize(("level", "returns"), [(15.39, True), (15.41, False), (4.61, True), (4.59, False)])
def test_the_policy_resumes_after_twenty_cycles_inside_the_recovery_margin(level, returns):
    harness = DecisionHarness()
    assert harness.step(17) + harness.run_cycles(19, level=level) == "f" * 20
    before = harness.command
    assert harness.step(level) == ("A" if returns else "f")
    assert not returns or (harness.command, harness.cause, harness.policy.input_history[-1][3]) == (
        before,
        "",
        0,
    )


@pytest.mark.parametrize("fault", [{"ambient": NAN}, {"ambient": 30}, {"level": 15.9}])
def test_a_fault_restarts_the_recovery_time(fault):
    harness = DecisionHarness(envelope={"ambient": [15, 25]})
    assert (
        harness.step(17) + harness.run_cycles(10) + harness.step(**fault) + harness.run_cycles(20)
        == "f" * 31 + "A"
    )


@pytest.mark.parametrize(("healthy_cycles", "last"), [(957, "f"), (958, "A")])
def test_three_fallbacks_in_a_thousand_cycles_need_an_operator(healthy_cycles, last):
    harness = DecisionHarness()
    assert "".join(harness.step(17) + harness.run_cycles(20) for _ in range(2)) == ("f" * 20 + "A") * 2
    harness.run_cycles(healthy_cycles)
    assert (harness.step(17) + harness.run_cycles(20))[-1] == last
    assert (harness.step(operator_request=OperatorRequest.ENGAGE) + harness.run_cycles(19))[-1] == "A"


def test_resume_operator_locks_the_policy_out_until_an_engage_request():
    harness = DecisionHarness(resume="operator")
    assert (
        harness.run_cycles(2, operator_request=OperatorRequest.RESET)
        + harness.step(17)
        + harness.run_cycles(30)
        == "AA" + "f" * 31
    )
    assert harness.step(operator_request=OperatorRequest.ENGAGE) + harness.run_cycles(19) == "f" * 19 + "A"


def test_engaging_again_clears_the_fallback():
    harness = DecisionHarness(resume="operator")
    assert harness.step(17) + harness.step(operator_request=OperatorRequest.DISENGAGE) == "fs"
    assert harness.step(operator_request=OperatorRequest.ENGAGE) + harness.run_cycles(3) == "aaAA"
    harness.step(20) + harness.step() + harness.step(operator_request=OperatorRequest.RESET)
    assert harness.step(operator_request=OperatorRequest.ENGAGE) + harness.run_cycles(3) == "aaAA"


def test_arming_lowers_the_request_until_a_stale_grant_clears():
    harness = DecisionHarness(engaged=False)
    cycles = ({"operator_request": OperatorRequest.ENGAGE, "is_granted": True}, {"is_granted": True}, {}, {})
    requests = [
        (harness.step(**arguments), harness.wrote, harness.request, harness.command) for arguments in cycles
    ]
    assert requests == [
        (state, True, request, [5, 40]) for state, request in zip("aaaA", (0, 0, 1, 1), strict=True)
    ]


def test_arming_times_out_and_ends_on_any_fault():
    harness = DecisionHarness(engaged=False)
    assert (
        harness.run_cycles(3)
        + harness.step(operator_request=OperatorRequest.ENGAGE)
        + harness.run_cycles(10, is_granted=False)
        == "sss" + "a" * 10 + "s"
    )
    assert (harness.cause, harness.wrote, harness.request) == ("the PLC did not grant control", True, False)
    assert (harness.step(), harness.wrote) == ("s", False)
    assert harness.step(operator_request=OperatorRequest.ENGAGE) + harness.step() + harness.step(20) == "aas"
    assert (harness.cause, harness.command) == ("level is outside its trip limits", [5, 40])
    assert (
        harness.step(operator_request=OperatorRequest.ENGAGE)
        + harness.step(operator_request=OperatorRequest.DISENGAGE)
        == "as"
    )


def test_without_a_handshake_the_counter_is_ignored_and_disengaging_writes_safe_values():
    harness = DecisionHarness(wiring={"handshake": False}, engaged=False)
    assert harness.step(operator_request=OperatorRequest.ENGAGE) + harness.run_cycles(3, counter=0) == "aAAA"
    assert (harness.step(operator_request=OperatorRequest.DISENGAGE), harness.wrote, harness.command) == (
        "s",
        True,
        [1, 0],
    )
    harness.step()
    assert harness.command != [1, 0]


def test_disengaging_releases_at_the_applied_value():
    harness = DecisionHarness()
    before = harness.command
    assert (harness.step(operator_request=OperatorRequest.DISENGAGE), harness.cause) == ("s", "disengaged")
    assert (harness.wrote, harness.request, harness.command) == (True, False, before)


def test_a_trip_writes_safe_until_it_reads_back_or_five_cycles_pass():
    def count_write_flags(harness, **step_arguments):
        return [harness.wrote + harness.request for _ in range(7) if harness.step(20, **step_arguments)]

    assert count_write_flags(DecisionHarness()) == [2, 1, 0, 0, 0, 0, 0]
    assert count_write_flags(DecisionHarness(), readback=[1, 0.69]) == [2, 1, 0, 0, 0, 0, 0]
    assert count_write_flags(DecisionHarness(), readback=[1, 0.71]) == [2, 2, 2, 2, 2, 1, 0]
    assert count_write_flags(DecisionHarness(), readback=[0.97, 0]) == [2, 2, 2, 2, 2, 1, 0]
    assert count_write_flags(DecisionHarness(), is_granted=False) == [0] * 7
    harness = DecisionHarness()
    harness.step(20)
    assert count_write_flags(harness, has_reply=False) == [2, 2, 2, 2, 1, 0, 0]


def test_only_a_reset_with_no_trip_fault_and_valid_readings_ends_a_trip():
    harness = DecisionHarness()
    assert (
        harness.step(20, operator_request=OperatorRequest.DISENGAGE)
        + harness.step(operator_request=OperatorRequest.RESET)
        == "tt"
    )
    assert (
        harness.step(operator_request=OperatorRequest.ENGAGE)
        + harness.step(operator_request=OperatorRequest.DISENGAGE)
        + harness.step()
        == "ttt"
    )
    for fault in ({"level": 0}, {"level": NAN}, {"permitted": [True, False]}):
        assert (harness.step(operator_request=OperatorRequest.RESET, **fault), harness.cause) == (
            "t",
            "level is outside its trip limits",
        )
    assert (harness.step(17, operator_request=OperatorRequest.RESET), harness.cause, harness.wrote) == (
        "s",
        "",
        False,
    )


def test_a_latched_trip_starts_tripped_and_writes_nothing():
    harness = DecisionHarness(start=LoopState.TRIPPED)
    assert (harness.step(is_granted=True), harness.wrote, harness.cause) == (
        "t",
        False,
        "an earlier trip has not been reset",
    )


def test_only_entering_fallback_counts_toward_the_lockout():
    harness = DecisionHarness(engaged=False)
    assert (
        harness.run_cycles(3, level=17)
        + harness.step(operator_request=OperatorRequest.ENGAGE)
        + harness.run_cycles(2)
        == "sssaaA"
    )
    assert harness.run_cycles(5, level=17) + harness.run_cycles(20) == "f" * 24 + "A"


def test_a_reset_in_shadow_changes_nothing():
    harness = DecisionHarness()
    assert (
        harness.step(operator_request=OperatorRequest.DISENGAGE)
        + harness.step(operator_request=OperatorRequest.RESET),
        harness.cause,
    ) == (
        "ss",
        "disengaged",
    )


def test_arming_writes_the_readback_and_ignores_the_policy():
    harness = DecisionHarness(engaged=False)
    assert (
        harness.run_cycles(2) + harness.step(operator_request=OperatorRequest.ENGAGE),
        harness.command,
    ) == ("ssa", [5, 40])


def test_without_a_handshake_aborted_arming_keeps_the_applied_command():
    harness = DecisionHarness(wiring={"handshake": False}, engaged=False)
    assert (harness.step(operator_request=OperatorRequest.ENGAGE) + harness.step(NAN), harness.command) == (
        "as",
        [5, 40],
    )
