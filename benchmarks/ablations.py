"""Measures what each part of training contributes, by training a run again without it.

It prints the cost over the baseline's before the polish (by the run's own validation) and after it (on the
same 1,000 randomized episodes of the last stage for all), and the seconds that the stages took.
"""

import argparse
import tempfile

from bumpless.deploy.control.controller import Controller
from bumpless.plant.progress import ignore_progress
from bumpless.plant.scenario.loader import load_scenario
from bumpless.policies.device_setup import limit_to_one_thread
from bumpless.policies.run_directory import RunDirectory
from bumpless.policies.training.trainer import Trainer
from bumpless.policies.training.training_plan import build_training_plan
from bumpless.policies.training.validation import build_trained_controller
from bumpless.sims.closed_loop.plant_batch import PlantBatch
from bumpless.sims.closed_loop.rollout import LimitedController, run_episodes
from bumpless.sims.stage_resolver import build_design_stage, resolve_stages


def compare_variants(run_directory: str) -> None:
    scenario = RunDirectory(run_directory).load_scenario()
    default_plan, history, actor = RunDirectory(run_directory).load_trained_policy()
    stages, signal_spec = resolve_stages(scenario), default_plan.task.interface

    def measure_cost(controller) -> float:
        return run_episodes(
            PlantBatch(scenario, stages[-1], 1000, 4321), LimitedController(controller, signal_spec)
        ).cost.mean()

    baseline_cost = measure_cost(Controller(signal_spec, default_plan.incumbent))

    def print_row(variant, plan, history, actor) -> None:
        last_phase, seconds = history.stages[-1], sum(phase.seconds for phase in history.stages)
        ratios = (
            last_phase.cost / last_phase.baseline_cost,
            measure_cost(build_trained_controller(plan.task, actor)) / baseline_cost,
        )
        print(
            f"| {scenario.name} | {variant} | {ratios[0]:.3f} | {ratios[1]:.3f} | {seconds:.0f} |", flush=True
        )

    print_row("default", default_plan, history, actor)
    declared_stages = [stage.declared.model_dump(exclude_none=True) for stage in stages]
    fine_phase = history.stages[-1]
    equal_time_steps = round(
        fine_phase.steps * sum(phase.seconds for phase in history.stages) / fine_phase.seconds
    )
    variants = {
        "no randomization": [stage | {"randomize": False} for stage in declared_stages],
        # An unreachable `until` disables early stopping.
        "fine stage alone": [declared_stages[-1] | {"budget": equal_time_steps, "until": -1e30}],
        "polish alone": [declared_stages[-1] | {"budget": 0}],
    }
    for variant, stage_changes in variants.items():
        variant_scenario = load_scenario(scenario, {"stages": stage_changes})
        variant_stages = resolve_stages(variant_scenario)
        plan = (
            default_plan
            if variant_stages[-1].randomize
            else build_training_plan(variant_scenario, build_design_stage(variant_scenario, variant_stages))
        )
        with tempfile.TemporaryDirectory() as directory:
            trainer = Trainer(
                variant_scenario, variant_stages, plan, RunDirectory(directory), "cpu", ignore_progress
            )
            trainer.train()
        print_row(variant, plan, trainer.history, trainer.actor)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_directories", nargs="+")
    with limit_to_one_thread():
        for path in parser.parse_args().run_directories:
            compare_variants(path)
