"""The fault table's rows about the wire and the process: a child process, a real socket, the twin's log.

A busy machine can cost the loop a cycle, so tests wait for events, and those that count cycles run slowly.
"""

import os
import resource
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bumpless.deploy.drivers.modbus import ModbusTransport
from bumpless.deploy.drivers.tag_equipment import TagEquipment
from bumpless.deploy.runtime.clock import RealClock
from bumpless.deploy.runtime.scan_loop import ScanLoop
from bumpless.deploy.safety.status_codes import LoopState
from support import deploy_fixtures as fixtures
from support.deploy_fixtures import PERIOD, SCAN, WATCHDOG
from support.loop_harness import SAFE_VALUES, SLOW_SPEED, collect_result, wait_until

TIME_TOLERANCE_S = PERIOD


def list_echo_writes(served_twin, start=-1.0):
    return [
        write for write in served_twin.log.list_events("write", start) if "handshake.echo" in write["values"]
    ]


def find_recorder_pid(child):
    return int(Path(f"/proc/{child.pid}/task/{child.pid}/children").read_text().split()[0])


@pytest.mark.parametrize("faults", [("drop", "late", "short"), ("drip", "wrong_id", "zero_id", "busy")])
def test_a_bad_reply_is_never_used_and_nothing_is_sent_again(slow_twin, policy_path, faults):
    child = slow_twin.start_engaged(policy_path)
    for fault in faults:
        start_s = slow_twin.inject_between_cycles(f"{fault} once")
        wait_until(lambda start_s=start_s: slow_twin.log.list_writes(start_s + SCAN))
    wait_until(lambda: list_echo_writes(slow_twin, start_s + SCAN))
    code, result = collect_result(child)
    assert (code, slow_twin.log.find_safe_time()) == (0, None)
    assert wait_until(slow_twin.log.find_shed_time) >= slow_twin.log.list_events("write")[-1]["time"]
    # One write a cycle, and no echo on those whose reply was bad.
    assert len(slow_twin.log.list_writes()) <= result["cycles"]
    assert len(slow_twin.log.list_writes()) - len(list_echo_writes(slow_twin)) >= len(faults)
    assert result["states"]["hold"] >= len(faults)
    counts = [write["values"]["handshake.echo"] for write in list_echo_writes(slow_twin)]
    assert len(set(counts)) == len(counts)
    assert result["longest_cycle_s"] < PERIOD / SLOW_SPEED


@pytest.mark.parametrize(
    ("fault", "cause"), [("refuse heater", "command.heater"), ("stop", "counter has stopped")]
)
def test_a_persistent_refusal_or_a_stopped_counter_trips(slow_twin, policy_path, fault, cause):
    child = slow_twin.start_engaged(policy_path)
    start_s = slow_twin.inject_between_cycles(fault)
    wait_until(slow_twin.log.find_safe_time)
    code, result = collect_result(child)
    assert slow_twin.log.list_commands(start_s).index(SAFE_VALUES) <= 3
    assert slow_twin.log.find_safe_time() <= start_s + 3 * PERIOD + TIME_TOLERANCE_S
    assert code == 1
    assert cause in result["cause"]


def test_a_dead_link_trips_and_reconnects_read_only(served_twin, policy_path):
    child = served_twin.start_engaged(policy_path)
    start_s = served_twin.inject_between_cycles("dead")
    served_twin.wait_for_cycle(state=LoopState.TRIPPED, wrote=0)
    served_twin.service.inject_fault("clear")
    served_twin.wait_for_cycle(replied=1)
    code, result = collect_result(child)
    assert served_twin.log.find_shed_time() <= start_s + WATCHDOG
    assert served_twin.log.list_writes(start_s + PERIOD) == []
    assert (code, result["cause"][:27]) == (1, "the equipment did not reply")
    cycles = pd.read_csv(f"{result['recording']}/cycles-000001.csv")
    assert cycles["state"].tolist().index("tripped") - cycles["state"].tolist().index("hold") >= 3
    assert cycles.query("state == 'tripped'")["replied"].any()


def test_a_restarted_plc_trips_and_the_trip_persists_after_the_process_exits(served_twin, policy_path):
    child = served_twin.start_engaged(policy_path)
    start_s = served_twin.inject_between_cycles("restart")
    served_twin.wait_for_cycle(state=LoopState.TRIPPED)
    assert collect_result(child)[1]["cause"].startswith("the PLC restarted")
    code, result = collect_result(served_twin.start_deploy(policy_path, "--engage"), terminate=False)
    assert (code, result["cycles"]) == (1, 0)
    assert "has not been reset (the PLC restarted" in result["refused"][0]
    assert list_echo_writes(served_twin, start_s + PERIOD) == []
    assert served_twin.log.find_grant_time(start_s) is None
    assert collect_result(served_twin.start_engaged(policy_path, "--reset"))[0] == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_disengages_at_the_applied_value(served_twin, policy_path, number):
    child = served_twin.start_engaged(policy_path, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    signal_time_s = served_twin.twin.time_s
    child.send_signal(number)
    code, result = collect_result(child, terminate=False)
    assert (code, result["state"]) == (0, "shadow")
    assert wait_until(served_twin.log.find_shed_time) <= signal_time_s + 2 * PERIOD + TIME_TOLERANCE_S
    assert served_twin.log.list_commands()[-1] == served_twin.log.list_commands()[-2]
    assert served_twin.log.list_writes()[-1]["handshake.request"] == 0


def test_a_second_instance_is_refused_and_a_kill_is_shed_with_the_recording_intact(
    served_twin, policy_path, state_dir
):
    child = served_twin.start_engaged(policy_path)
    engaged = served_twin.twin.time_s
    code, second = collect_result(served_twin.start_deploy(policy_path, "--engage"), terminate=False)
    assert (code, len(second["refused"])) == (1, 1)
    assert second["refused"][0].startswith("another `bumpless deploy` is in charge of these outputs")
    assert 0 not in [write.get("handshake.request") for write in served_twin.log.list_writes(engaged)]
    child.kill()
    child.communicate()  # Its recorder shares the pipes, so this waits for both.
    assert wait_until(served_twin.log.find_shed_time) <= list_echo_writes(served_twin)[-1]["time"] + WATCHDOG
    cycles = pd.read_csv(next(state_dir.glob("*/recordings/*/cycles-000001.csv")))
    assert len(served_twin.log.list_writes()) - cycles["wrote"].sum() in (0, 1)


def test_after_a_stop_the_plc_has_shed_and_rejects_writes_after_sigcont(served_twin, policy_path):
    child = served_twin.start_engaged(policy_path)
    child.send_signal(signal.SIGSTOP)
    shed = wait_until(served_twin.log.find_shed_time)
    assert shed <= list_echo_writes(served_twin)[-1]["time"] + WATCHDOG
    child.send_signal(signal.SIGCONT)
    served_twin.wait_for_cycle(state=LoopState.TRIPPED)
    served_twin.wait_periods(2)
    code, result = collect_result(child)
    assert served_twin.log.find_grant_time(shed) is None
    assert len(served_twin.log.list_writes(shed)) <= 1
    assert (code, result["skipped_cycles"] >= 2) == (1, True)


def test_a_short_stop_skips_slots_with_no_burst(slow_twin, policy_path):
    child = slow_twin.start_engaged(policy_path)
    time.sleep(PERIOD / 4 / SLOW_SPEED)
    child.send_signal(signal.SIGSTOP)
    time.sleep(2 * PERIOD / SLOW_SPEED)
    child.send_signal(signal.SIGCONT)
    slow_twin.wait_periods(3)
    code, result = collect_result(child)
    times = np.array(
        [write["time"] for write in slow_twin.log.list_events("write")[:-1]]
    )  # The release is early.
    assert (code, result["skipped_cycles"] >= 1) == (0, True)
    assert len(times) <= round((times[-1] - times[0]) / PERIOD)


def test_control_continues_when_the_recorder_stalls_runs_out_of_space_or_dies(
    served_twin, policy_path, state_dir
):
    child = served_twin.start_engaged(policy_path)
    recorder = find_recorder_pid(child)
    os.kill(recorder, signal.SIGSTOP)
    served_twin.wait_periods(2)
    resource.prlimit(recorder, resource.RLIMIT_FSIZE, (2000, 2000))
    os.kill(recorder, signal.SIGCONT)
    wait_until(lambda: "losing cycles" in next(state_dir.glob("*/recordings/*/events.jsonl")).read_text())
    served_twin.wait_periods(2)
    os.kill(recorder, signal.SIGKILL)
    served_twin.wait_periods(2)
    assert served_twin.log.find_shed_time() is None
    child.terminate()
    assert "alarm: the recording is losing cycles" in child.stderr.read()
    code, result = collect_result(child)
    recorded = pd.read_csv(f"{result['recording']}/cycles-000001.csv")
    assert (code, recorded["permitted.cascade"].notna().all()) == (0, True)
    assert result["cycles"] - len(recorded) - result["unrecorded_cycles"] in (0, 1)
    assert result["unrecorded_cycles"] >= 4


def test_a_policy_that_hangs_costs_no_cycle(slow_twin):
    manifest, policy, release = fixtures.create_manifest(), fixtures.IntegratorPolicy(), threading.Event()
    equipment = TagEquipment(slow_twin.file, manifest, ModbusTransport(slow_twin.file))
    loop = ScanLoop(manifest, policy, equipment, equipment.connect(), RealClock(SLOW_SPEED))
    policy.command_override = lambda command: release.wait() if len(policy.input_history) > 4 else command
    loop.request_engage()
    loop.run(12 * PERIOD)
    release.set()
    equipment.close()
    assert len(slow_twin.log.list_writes()) >= 11
    assert slow_twin.log.list_commands()[-1][1] == pytest.approx(45, abs=0.01)
    assert loop.cycle_log.build_summary()["longest_cycle_s"] < PERIOD / SLOW_SPEED
