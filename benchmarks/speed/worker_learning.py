"""Measures the CPU time in which Bumpless learns a Gymnasium task to its target return."""

import tempfile
from contextlib import suppress

from gym_adapter import build_gym_policy, locate_scenario
from gym_tasks import TASKS, LearningTimer, StopTraining, compute_mean_return
from measurement import run_worker_main

from bumpless.deploy.policy_file import PolicyFile
from bumpless.plant.scenario.loader import load_scenario
from bumpless.policies.device_setup import limit_to_one_thread
from bumpless.policies.export.onnx_exporter import export_policy
from bumpless.policies.run_directory import RunDirectory
from bumpless.policies.training.trainer import Trainer
from bumpless.policies.training.training_plan import build_training_plan
from bumpless.policies.training.validation import build_trained_controller
from bumpless.sims.stage_resolver import build_design_stage, resolve_stages

TIMEOUT_S = 30.0


@limit_to_one_thread()
def measure_learning(task_name, seed):
    scenario = load_scenario(*locate_scenario(task_name, seed))
    timer = LearningTimer(TASKS[task_name], first_scoring_s=0.4, timeout_s=TIMEOUT_S)
    stages = resolve_stages(scenario)
    stage = build_design_stage(scenario, stages)
    plan = build_training_plan(scenario, stage)
    signal_spec = plan.task.interface

    def build_policy():
        return build_gym_policy(task_name, build_trained_controller(plan.task, trainer.actor), signal_spec)

    def handle_progress(*_):
        if trainer.learner:
            timer.check_progress(build_policy)

    with tempfile.TemporaryDirectory() as directory, suppress(StopTraining):
        trainer = Trainer(scenario, stages, plan, RunDirectory(directory), "cpu", handle_progress)
        trainer.train()
    exported = PolicyFile.from_bytes(export_policy(scenario, stage, plan, trainer.actor))
    timer.mean_return = compute_mean_return(
        TASKS[task_name], build_gym_policy(task_name, exported, signal_spec)
    )
    return timer.build_result()


if __name__ == "__main__":
    run_worker_main(measure_learning)
