"""Measures the steps per CPU second of an algorithm, of an example's environment, or of bare MuJoCo."""

import numpy as np
from gym_adapter import locate_scenario
from measurement import measure_rate, run_worker_main
from mujoco.batch import Batch

from bumpless.plant.scenario.algorithm_registry import ALGORITHMS
from bumpless.plant.scenario.loader import load_scenario
from bumpless.policies.device_setup import limit_to_one_thread
from bumpless.policies.run_directory import RunDirectory
from bumpless.policies.training.trainer import Trainer
from bumpless.policies.training.training_plan import build_training_plan
from bumpless.sims.gymnasium_env import ScenarioVectorEnv
from bumpless.sims.multibody.model_file import compile_model
from bumpless.sims.stage_resolver import resolve_stages

PLANT_COUNT = 4096


def measure_algorithm(algorithm):
    scenario_path, changes = locate_scenario("pendulum", 0)
    scenario = load_scenario(scenario_path, changes | {"training.algorithm": algorithm})
    [stage] = stages = resolve_stages(scenario)
    trainer = Trainer(
        scenario, stages, build_training_plan(scenario, stage), RunDirectory("unused"), "cpu", print
    )
    environment, learner = trainer.prepare_stage(stage)

    def run_iteration():
        previous_step_count = learner.model.num_timesteps
        learner.run_iteration(environment, 1.0)
        return learner.model.num_timesteps - previous_step_count

    return measure_rate(run_iteration)


def measure_environment(example):
    environment, random = ScenarioVectorEnv(example, PLANT_COUNT), np.random.default_rng(0)
    environment.reset(seed=0)
    return measure_rate(
        lambda: len(environment.step(random.normal(0, 0.1, environment.action_space.shape))[1])
    )


def measure_bare_mujoco():
    """The physics of the crane's fine stage alone: the same model, friction, step and kind of force."""
    scenario = load_scenario("gantry_crane")
    timing, model = resolve_stages(scenario)[-1].compute_timing(scenario), compile_model(scenario)
    model.opt.timestep = timing.step_s
    model.dof_frictionloss[0] = scenario.parameters["trolley.friction"].value
    batch, random = Batch(model, PLANT_COUNT, 1), np.random.default_rng(0)
    forces = batch.bind("qfrc_applied")

    def step_batch():
        forces[:, 0] = random.normal(0, 40, PLANT_COUNT)
        batch.step(nstep=timing.substeps)
        return PLANT_COUNT

    return measure_rate(step_batch)


@limit_to_one_thread()
def measure_workload(workload):
    if workload == "bare_mujoco":
        return measure_bare_mujoco()
    return measure_algorithm(workload) if workload in ALGORITHMS else measure_environment(workload)


if __name__ == "__main__":
    run_worker_main(measure_workload)
