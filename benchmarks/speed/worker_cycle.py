"""Measures the CPU time of one engaged, recorded cycle of the loop in either checkout, without I/O.

The loop first controls the simulated plant. It is then timed on the readings of that run, which reproduce its
commands with no simulation in between.
"""

import resource
import tempfile
import time
from pathlib import Path

from measurement import run_worker_main

from bumpless.deploy.policy_file import PolicyFile

# Subtracting the short run from the long one removes the startup of the loop and of the recorder.
CYCLE_COUNTS = (100, 3100)


def import_current():
    from bumpless.deploy.recording.recorder import Recorder
    from bumpless.deploy.runtime.clock import VirtualClock
    from bumpless.deploy.runtime.scan_loop import ScanLoop
    from bumpless.plant.scenario.loader import load_scenario
    from bumpless.sims.twin.simulated_driver import SimulatedEquipment

    def run_loop(policy, equipment, clock, duration_s, directory):
        loop = ScanLoop(policy.manifest, policy, equipment, equipment.connect(), clock)
        metadata = {"columns": loop.cycle_log.columns, "names": loop.supervisor.names}
        loop.cycle_log.recorder = recorder = Recorder(directory, metadata)
        loop.request_engage()
        loop.run(duration_s)
        recorder.close()
        return loop.cycle_log.build_summary()

    return load_scenario, SimulatedEquipment, VirtualClock, run_loop


def import_reference():
    """As `import_current`, with the names of commit a650b2d."""
    from bumpless.deploy.clock import VirtualClock
    from bumpless.deploy.loop import Loop
    from bumpless.deploy.recorder import Recorder
    from bumpless.plant.scenario import load_scenario
    from bumpless.sims.simulated_driver import SimulatedEquipment

    def run_loop(policy, equipment, clock, duration_s, directory):
        loop = Loop(policy.manifest, policy, equipment, equipment.connect(), clock)
        metadata = {"columns": loop.journal.columns, "names": loop.supervisor.names}
        loop.journal.recorder = recorder = Recorder(directory, metadata)
        loop.engage()
        loop.run(duration_s)
        recorder.close()
        return loop.journal.summary()

    return load_scenario, SimulatedEquipment, VirtualClock, run_loop


def get_cpu_time():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def measure_cycle(version, scenario_path, run_directory):
    load_scenario, equipment_class, clock_class, run_loop = (
        import_current() if version == "current" else import_reference()
    )
    scenario, policy = load_scenario(scenario_path), PolicyFile.load(Path(run_directory))

    def measure_replay(cycle_count, directory):
        equipment, readings = equipment_class(scenario, policy.manifest), []
        read_plant, duration_s = equipment.read, cycle_count * scenario.period
        equipment.read = lambda timeout_s: readings.append(read_plant(timeout_s)) or readings[-1]
        expected_states = run_loop(policy, equipment, equipment.clock, duration_s, directory)["states"]
        readings.reverse()
        equipment.read, equipment.write = lambda _: readings.pop(), lambda *_: None
        start_time = get_cpu_time()
        states = run_loop(policy, equipment, clock_class(lambda _: None), duration_s, directory)["states"]
        cpu_s = get_cpu_time() - start_time
        if states != expected_states or states["active"] < 0.9 * cycle_count:
            raise RuntimeError(f"expected equal, mostly active cycles, got {expected_states} and {states}")
        return cpu_s

    with tempfile.TemporaryDirectory() as directory:
        short_s, long_s = (measure_replay(cycle_count, Path(directory)) for cycle_count in CYCLE_COUNTS)
    return (long_s - short_s) / (CYCLE_COUNTS[1] - CYCLE_COUNTS[0])


if __name__ == "__main__":
    run_worker_main(measure_cycle)
