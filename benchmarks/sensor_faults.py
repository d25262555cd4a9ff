"""The sensor checks on trained runs: python benchmarks/sensor_faults.py {detection,false-alarms} RUN...

`detection` fails each sensor that a goal or a limit uses, on the example's twin behind the real loop, and
moves the setpoints. `false-alarms` runs the decision for a million cycles on plants with healthy sensors.
"""

import argparse
import itertools
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from bumpless.deploy.drivers.tag_equipment import TagEquipment
from bumpless.deploy.policy_file import PolicyFile
from bumpless.deploy.runtime.clock import VirtualClock
from bumpless.deploy.runtime.scan_loop import ScanLoop
from bumpless.deploy.safety.status_codes import Cause, LoopState
from bumpless.deploy.safety.supervisor import Sample, Supervisor
from bumpless.plant.equipment import EquipmentFile, load_equipment
from bumpless.plant.parsing.base_model import Document
from bumpless.plant.scenario.loader import load_scenario
from bumpless.sims.closed_loop.limit_penalty import LimitPenalty
from bumpless.sims.closed_loop.plant_batch import PlantBatch
from bumpless.sims.stage_resolver import resolve_stages
from bumpless.sims.twin.twin import Twin

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.loop_harness import InProcessTransport

SMALL_MOVE_TOLERANCES = 5
HEALTHY_CYCLE_COUNT, PLANT_COUNT = 1_000_000, 256
CONDITIONS = ("scheduled", "steady", "quantized", "saturated")
SENSOR_CAUSE_BITS = Cause.FROZEN.bit | Cause.UNRESPONSIVE.bit


def list_guarded_sensors(manifest):
    names = {*manifest.goals, *manifest.limits}
    for name, derived in reversed(manifest.derived.items()):
        if name in names:
            names |= derived.value.names
    return [name for name in manifest.sensors if name in names]


def run_fault(policy, scenario, fault, move, seed):
    """Return the cycles until the reaction, or None, and whether a trip limit was passed first."""
    manifest, period_s = policy.manifest, scenario.period
    stepped = {name: goal.setpoint_range for name, goal in scenario.goals.items() if not goal.profile}
    tags = {
        f"setpoints.{name}": {"holding_register": 100 + 2 * index, "type": "float32"}
        for index, name in enumerate(manifest.goals)
        if name in stepped and stepped[name][0] < stepped[name][1]
    }
    example_document = Document.read(load_equipment(f"{scenario.name}.modbus").path)
    file = EquipmentFile.from_document(
        example_document.apply_changes(dict.fromkeys(tags)).apply_changes(tags)
    )
    twin = Twin(scenario, file, lambda _: None, seed)
    fault_s = scenario.episode_step_count // 2 * period_s
    twin.inject_fault(f"{fault} at {fault_s}")
    for key in tags:
        low, high = stepped[name := key.removeprefix("setpoints.")]
        start = np.random.default_rng(seed).uniform(low, high)
        distance = SMALL_MOVE_TOLERANCES * manifest.goals[name].tolerance if move == "small" else high - low
        moved = np.clip(start + distance * np.sign(low + high - 2 * start), low, high)
        twin.inject_fault(f"setpoint {name} {start} for {fault_s + period_s}")
        twin.inject_fault(f"setpoint {name} {moved} at {fault_s + period_s}")
    equipment = TagEquipment(file, manifest, InProcessTransport(twin))
    bounds, outcome = LimitPenalty(manifest), {"cycles": None, "passed": False}

    def advance_twin(time_s):
        if outcome["cycles"] is None and loop.cycle_log.state in (LoopState.FALLBACK, LoopState.TRIPPED):
            outcome["cycles"] = round((twin.time_s - fault_s) / period_s)
            loop.request_stop()
        twin.run_until(time_s)
        if outcome["cycles"] is None:
            outcome["passed"] |= bounds.evaluate_limits(
                np.float32(twin.plant_batch.truth), twin.plant_batch.setpoint
            )[1].item()

    loop = ScanLoop(manifest, policy, equipment, equipment.connect(), VirtualClock(advance_twin))
    loop.request_engage()
    loop.run(fault_s + 2 * scenario.episode_step_count * period_s)
    assert loop.cycle_log.has_engaged, loop.refusals
    return outcome["cycles"], outcome["passed"]


def report_detection(policy, scenario, options):
    for sensor, kind in itertools.product(list_guarded_sensors(policy.manifest), options.faults):
        info = scenario.sensors[sensor]
        if kind == "noisy_freeze" and not info.noise[1]:
            continue
        # A drift of a quarter of the span in one episode.
        rate = (info.range[1] - info.range[0]) / 4 / (scenario.episode_step_count * scenario.period)
        fault = f"{kind} {sensor}" + f" {rate}" * (kind == "drift")
        cases = itertools.product(("small", "large"), range(options.seeds))
        outcomes = [run_fault(policy, scenario, fault, move, seed) for move, seed in cases]
        in_time = [cycles for cycles, passed in outcomes if cycles is not None and cycles >= 0 and not passed]
        print(
            f"{scenario.name:20}{sensor:16}{kind:14}{len(in_time)} of {len(outcomes)} in time, "
            f"after at most {max(in_time, default='-')} cycles; "
            f"{sum(passed for _, passed in outcomes)} passed a trip limit; "
            f"{sum(cycles is None and not passed for cycles, passed in outcomes)} not detected",
            flush=True,
        )


def run_healthy(policy, scenario, condition, seed, saturation_limits):
    """Return the cycles in control, the alarms by text, and the commands."""
    manifest, goal_count = policy.manifest, len(scenario.goals)
    if condition == "saturated":
        actuators = {
            name: actuator if actuator.levels else actuator.model_copy(update={"range": tuple(limits)})
            for (name, actuator), limits in zip(manifest.actuators.items(), saturation_limits, strict=True)
        }
        manifest = manifest.model_copy(update={"actuators": actuators})
    supervisor = Supervisor(manifest, policy)
    plant_batch = PlantBatch(scenario, resolve_stages(scenario)[-1], PLANT_COUNT // 4, seed)
    memory = supervisor.create_memory(plant_batch.plant_count, LoopState.ACTIVE)
    setpoint = plant_batch.setpoint
    alarms = Counter()
    authority = np.ones((plant_batch.plant_count, 1), np.float32)
    no_request = np.zeros(plant_batch.plant_count, np.int64)
    # Steps of four standard deviations hide the noise, so that a reading at rest is constant.
    quantum = np.float32([4 * sensor.noise[1] for sensor in scenario.sensors.values()]) * (
        condition == "quantized"
    )
    cycle_count, commands = 0, []
    for _ in range(HEALTHY_CYCLE_COUNT // PLANT_COUNT + 1):
        at_rest = ~setpoint[:, goal_count:].any(axis=1, keepdims=True)
        setpoint = np.where(at_rest & (condition in ("steady", "quantized")), setpoint, plant_batch.setpoint)
        with np.errstate(all="ignore"):
            measured = np.where(
                quantum > 0, np.round(plant_batch.measured / quantum) * quantum, plant_batch.measured
            )
        in_control = memory.mode.in_control
        decision, memory = supervisor.decide_cycle(
            memory, Sample(measured, setpoint, plant_batch.applied, authority, no_request)
        )
        cycle_count += in_control.sum()
        for index in np.flatnonzero(in_control & (decision.fault_bits & SENSOR_CAUSE_BITS).any(axis=1)):
            alarms[f"{condition}: {supervisor.describe_code(decision.alarm[index])}"] += 1
        if not memory.mode.in_control.any():
            break
        commands.append(decision.command[memory.mode.in_control])
        plant_batch.step(decision.command, ~memory.mode.in_control)
    return cycle_count, alarms, np.concatenate(commands)


def report_false_alarms(policy, scenario, _):
    cycle_counts, alarms, limits = Counter(), Counter(), None
    for seed, condition in enumerate(itertools.cycle(CONDITIONS), 1000):
        if cycle_counts.total() >= HEALTHY_CYCLE_COUNT and len(cycle_counts) == len(CONDITIONS):
            break
        cycle_count, new_alarms, commands = run_healthy(policy, scenario, condition, seed, limits)
        if limits is None:  # One command in ten lies beyond these.
            limits = np.quantile(commands, [0.05, 0.95], axis=0).T.tolist()
        cycle_counts[condition] += int(cycle_count)
        alarms += new_alarms
    print(
        f"{scenario.name:20}{cycle_counts.total():,} cycles {dict(cycle_counts)}; alarms: {dict(alarms)}",
        flush=True,
    )


def main():
    reports = {"detection": report_detection, "false-alarms": report_false_alarms}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", choices=reports)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--faults", nargs="+", default=["freeze", "noisy_freeze", "drift"])
    options = parser.parse_args()
    for run in options.runs:
        reports[options.report](PolicyFile.load(run), load_scenario(run / "scenario.yaml"), options)


if __name__ == "__main__":
    main()
