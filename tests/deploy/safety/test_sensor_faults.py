"""Sensor faults in closed loop: released files on their twins, and calibrated thresholds."""

import numpy as np
import pytest

from bumpless.deploy.control.signal_spec import SignalSpec
from bumpless.deploy.drivers.tag_equipment import TagEquipment
from bumpless.deploy.policy_file import PolicyFile
from bumpless.deploy.runtime.clock import VirtualClock
from bumpless.deploy.runtime.scan_loop import ScanLoop
from bumpless.deploy.safety.manifest import Manifest
from bumpless.deploy.safety.status_codes import LoopState
from bumpless.plant.equipment import load_equipment
from bumpless.plant.scenario.loader import apply_changes, load_scenario
from bumpless.policies.export.guard_thresholds import add_guard_settings
from bumpless.sims.closed_loop.rollout import LimitedController, run_episodes
from bumpless.sims.closed_loop.supervised_rollout import SupervisedBatch
from bumpless.sims.step_response import measure_step_responses
from bumpless.sims.twin.twin import Twin
from support.loop_harness import InProcessTransport, PlcLog
from support.paths import RELEASED
from support.plant_fixtures import LAG, create_plant_batch, load_scenario_text


def run_on_twin(name, duration_s, *faults):
    policy, file, log = PolicyFile.load(RELEASED / name), load_equipment(f"{name}.modbus"), PlcLog()
    twin = Twin(load_scenario(RELEASED / name / "scenario.yaml"), file, log.append)
    for fault in faults:
        twin.inject_fault(fault)
    equipment = TagEquipment(file, policy.manifest, InProcessTransport(twin))
    loop = ScanLoop(policy.manifest, policy, equipment, equipment.connect(), VirtualClock(twin.run_until))
    loop.request_engage()
    loop.run(duration_s)
    return loop.cycle_log.build_summary(), log


@pytest.mark.parametrize(
    ("fault", "start_s", "cause"),
    [
        ("freeze", 400, "is frozen"),
        ("noisy_freeze", 400, "does not respond"),
        ("freeze", 5, "does not respond"),  # Before its noise has been measured.
    ],
)
def test_a_released_tank_trips_before_it_overflows(fault, start_s, cause):
    setpoints = f"setpoint level1 12 for {start_s + 5}", f"setpoint level1 12.5 at {start_s + 5}"
    summary, log = run_on_twin("quadruple_tank", 600, f"{fault} level1 at {start_s}", *setpoints)
    assert summary["cause"].startswith(f"level1 {cause}")
    assert max(scan["truth"]["level1"] for scan in log.list_events("scan")) < 19.5


def test_a_released_crane_trips_on_a_frozen_encoder_and_stops_inside_its_limits():
    setpoints = "setpoint position 0 for 6.1", "setpoint position 0.5 at 6.1"
    summary, log = run_on_twin("gantry_crane", 10, "freeze position at 6", *setpoints)
    assert summary["cause"] == "position does not respond to the commands"
    assert max(abs(scan["truth"]["position"]) for scan in log.list_events("scan", 6)) < 0.5


def calibrate_guard(tmp_path, changes=None, edit_traces=lambda traces: None, policy=None):
    """A lag with a gain of 2 under an integrating law. Its sensor has a resolution and no noise."""
    defaults = {"sensors.y.resolution": 0.02, "limits.y": {"trip": [0, 18]}, "episode": "100 s"}
    scenario = load_scenario_text(tmp_path, LAG, defaults | (changes or {}))
    law = {"type": "expression", "commands": {"u": "y.setpoint / 2 + 0.2 * y.error"}}
    plant_batch = create_plant_batch(scenario, 128)
    manifest = Manifest(
        **dict(SignalSpec.from_scenario(scenario)),
        name="lag",
        algorithm="ppo",
        authority={},
        baseline=law,
        fallback=law,
        step_responses=measure_step_responses(scenario, plant_batch.stage),
    )
    traces = run_episodes(
        plant_batch, LimitedController(policy := policy or integrate_error, manifest), record=True
    ).traces
    edit_traces(traces)
    return scenario, add_guard_settings(manifest, policy, plant_batch, traces)


def integrate_error(measured, setpoint, applied, authority, memory):
    error = setpoint - measured
    return applied + np.float32(0.08) * error + np.float32(0.3) * (error - memory), applied, error


integrate_error.memory_size = 1


def run_batch(scenario, manifest, cycle_count, read_sensor):
    """Return the batch, and the highest true value of any plant that was still in control."""
    plant_batch, highest = create_plant_batch(scenario, 64, seed=9), 0
    batch, setpoint = SupervisedBatch(manifest, integrate_error, 64), np.full((64, 1), 8, np.float32)
    for cycle in range(cycle_count):
        measured = read_sensor(cycle, plant_batch.measured).astype(np.float32)
        plant_batch.step(batch.step(measured, setpoint + (cycle > 100), plant_batch.applied))
        highest = max(highest, plant_batch.truth[batch.state != LoopState.TRIPPED].max(initial=0))
    return batch, highest


@pytest.mark.parametrize(
    "failed_reading",
    [
        lambda cycle, _: np.full((64, 1), 8),
        lambda cycle, _: np.full((64, 1), 8 + 0.02 * (cycle % 2)),
        lambda cycle, reading: reading - 0.3 * (cycle - 100),
        lambda cycle, _: np.full((64, 1), 2 + 6 * np.exp((100 - cycle) / 10)),
    ],
    ids=["frozen", "dithering", "drifting", "detached"],
)
def test_calibrated_checks_trip_before_the_limit(tmp_path, failed_reading):
    scenario, manifest = calibrate_guard(tmp_path)
    batch, highest = run_batch(
        scenario, manifest, 200, lambda cycle, y: failed_reading(cycle, y) if cycle >= 100 else y
    )
    assert batch.count_causes(LoopState.TRIPPED) == {"y does not respond to the commands": 64}
    assert highest < 18


@pytest.mark.parametrize(
    "mismatch",
    [
        {},
        {"parameters.gain": 4},
        {"parameters.gain": 1},
        {"actuators.u.delay": "2 s"},
        {"actuators.u.stiction": 0.2},
        {"actuators.u.range": [0, 3]},
        {"sensors.y.resolution": 0.1},
        {"sensors.y.noise": 0.05},
    ],
    ids=str,
)
def test_healthy_sensors_raise_no_alarm_on_a_plant_that_differs(tmp_path, mismatch):
    scenario, manifest = calibrate_guard(tmp_path)
    actual = apply_changes(scenario, mismatch)
    manifest = manifest.model_copy(update={"actuators": SignalSpec.from_scenario(actual).actuators})
    batch, _ = run_batch(actual, manifest, 600, lambda _, reading: reading)
    assert not batch.count_causes(LoopState.TRIPPED)


def test_one_episode_past_a_limit_disables_no_check(tmp_path):
    def add_runaway(traces):
        traces["measured"][50:, 0] = 24

    _, healthy = calibrate_guard(tmp_path)
    _, disturbed = calibrate_guard(tmp_path, edit_traces=add_runaway)
    assert disturbed.stopping_time["y"] == pytest.approx(healthy.stopping_time["y"], rel=0.2)
    assert disturbed.stopping_time["y"] >= healthy.period / 2
    assert disturbed.envelope["y"] == pytest.approx(healthy.envelope["y"], rel=0.05)


def test_the_ride_time_follows_the_plant(tmp_path):
    _, slow = calibrate_guard(tmp_path, {"parameters.tau": 60, "episode": "300 s"})
    assert slow.guard.ride_time == pytest.approx(0.15 * slow.guard.recovery_time, abs=1)
    assert 30 < slow.guard.recovery_time <= 60
    # Held in mid-move, this one passes its limit within a few periods.
    _, fast = calibrate_guard(tmp_path, {"plant.rates.x": "1.5 * (u - 2.5)", "limits.y": {"trip": [0, 16]}})
    assert fast.guard.ride_time < 3


def test_a_speed_sensor_shows_a_frozen_position_that_creeps(tmp_path):
    def track_position(measured, setpoint, applied, authority, memory):
        return 2.5 + np.float32(0.2) * (setpoint - measured[:, :1]), applied, memory

    track_position.memory_size = 1
    changes = {
        "plant.states.position": 8,
        "plant.rates": {"x": "(2 * u - x) / 2", "position": "0.2 * (x - 5)"},
        "sensors.y": {"reads": "position", "resolution": 0.002},
        "sensors.speed": {"reads": "0.2 * (x - 5)", "range": [-3, 3], "noise": 0.0005},
    }
    scenario, manifest = calibrate_guard(tmp_path, changes, policy=track_position)
    plant_batch = create_plant_batch(scenario, 16, seed=9)
    batch = SupervisedBatch(manifest, track_position, 16)
    for cycle in range(200):
        # The move changes the command by 0.6% of its range, which friction could absorb.
        measured = np.where([cycle >= 150, False], np.float32(8), plant_batch.measured)
        plant_batch.step(
            batch.step(measured, np.full((16, 1), 8 + 0.3 * (cycle > 160), np.float32), plant_batch.applied)
        )
        assert cycle > 160 or not batch.count_causes(LoopState.TRIPPED)
    assert batch.count_causes(LoopState.TRIPPED) == {"y does not respond to the commands": 16}
