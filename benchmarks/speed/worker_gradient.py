"""Measures the rate of the polish's updates in either checkout."""

import time

from measurement import measure_rate, run_worker_main

WARM_UP_UPDATE_COUNT = 3
REMAINING_FRACTION = 0.5  # Selects the learning rate of the middle of the polish.


def prepare_current(example):
    """Returns a function that builds the trainer, with its actor, window length and steps per update."""
    from bumpless.plant.scenario.loader import load_scenario
    from bumpless.policies.training.analytic_gradient import AnalyticGradientTrainer
    from bumpless.policies.training.training_plan import build_training_plan
    from bumpless.sims.stage_resolver import build_design_stage, resolve_stages

    scenario = load_scenario(example)
    stage = build_design_stage(scenario, resolve_stages(scenario))
    plan = build_training_plan(scenario, stage)

    def build_trainer():
        actor = plan.create_actor()
        trainer = AnalyticGradientTrainer(scenario, stage, plan, actor, 0)
        return trainer, actor, trainer.window_periods, trainer.samples_per_update

    return build_trainer


def prepare_reference(example):
    """As `prepare_current`, with the names of commit a650b2d."""
    from bumpless.plant.scenario import load_scenario
    from bumpless.policies.plan import make_plan
    from bumpless.policies.polish import Polish
    from bumpless.sims.stages import design_stage, resolve_stages

    scenario = load_scenario(example)
    stage = design_stage(scenario, resolve_stages(scenario))
    plan = make_plan(scenario, stage)

    def build_trainer():
        actor = plan.new_actor()
        trainer = Polish(scenario, stage, plan, actor, 0)
        return trainer, actor, trainer.window, trainer.samples

    return build_trainer


def measure_updates(version, example):
    build_trainer = {"current": prepare_current, "reference": prepare_reference}[version](example)
    start_time = time.process_time()
    trainer, actor, window_periods, steps_per_update = build_trainer()

    def run_update():
        trainer.step(REMAINING_FRACTION)
        return 1

    for _ in range(WARM_UP_UPDATE_COUNT):
        run_update()
    warm_up_s = time.process_time() - start_time
    updates_per_s = measure_rate(run_update, duration_s=1.0)
    return {
        "steps_per_s": updates_per_s * steps_per_update,
        "updates_per_s": updates_per_s,
        "window_periods": window_periods,
        "plant_count": steps_per_update // window_periods,
        "weight_count": sum(weights.numel() for weights in actor.parameters()),
        "setup_s": warm_up_s - WARM_UP_UPDATE_COUNT / updates_per_s,
    }


if __name__ == "__main__":
    run_worker_main(measure_updates)
