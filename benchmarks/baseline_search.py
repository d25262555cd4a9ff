"""Checks the baseline's tuning against SciPy's differential evolution on the same structure and cost.

The initial population is half uniform over wide bounds and half near the tuned baseline, so the search can
find another local minimum as well as refine this one. Both laws are then scored on episodes of the last stage
that neither search used.
"""

import argparse
from unittest.mock import patch

import numpy as np
from scipy.optimize import differential_evolution

from bumpless.deploy.control.controller import Controller
from bumpless.plant.scenario.loader import list_example_paths, load_scenario
from bumpless.policies.baselines.cma_search import PopulationEvaluator
from bumpless.policies.baselines.hysteresis import HysteresisDesign
from bumpless.policies.baselines.lqr import LqrDesign
from bumpless.policies.baselines.pid import PidDesign
from bumpless.policies.baselines.tuning import tune_baselines
from bumpless.policies.device_setup import limit_to_one_thread
from bumpless.policies.sample_sizes import count_episodes
from bumpless.policies.seeds import SeedPurpose, derive_seed
from bumpless.sims.closed_loop.plant_batch import PlantBatch
from bumpless.sims.closed_loop.rollout import LimitedController, run_episodes
from bumpless.sims.stage_resolver import build_design_stage, resolve_stages

POPULATION_SIZE, GENERATION_COUNT = 32, 66
WIDE_RADIUS, NARROW_RADIUS = 3.5, 0.5  # Around the tuned parameters.
CANDIDATE_BUDGET_SHARE = 0.034  # Of the simulator's substep budget.


def capture_tuning(scenario, stage):
    """Tunes the baseline. Returns the signal spec, the law, and the design and parameters that built it."""
    calls = []

    def record_calls(build_law):
        def build_recorded_law(design, parameters):
            calls.append((build_law(design, parameters), design, dict(parameters)))
            return calls[-1][0]

        return build_recorded_law

    with (
        patch.object(LqrDesign, "build_law", record_calls(LqrDesign.build_law)),
        patch.object(PidDesign, "build_law", record_calls(PidDesign.build_law)),
        patch.object(HysteresisDesign, "build_law", record_calls(HysteresisDesign.build_law)),
    ):
        baselines = tune_baselines(scenario, stage, derive_seed(0, SeedPurpose.BASELINE))
    return baselines.signal_spec, *next(call for call in calls if call[0] is baselines.reference_law)


def compare_searches(name: str) -> None:
    scenario = load_scenario(name)
    stages = resolve_stages(scenario)
    stage = build_design_stage(scenario, stages)
    signal_spec, law, design, parameters = capture_tuning(scenario, stage)
    episode_count = count_episodes(scenario, stage, CANDIDATE_BUDGET_SHARE, 16, 96)
    evaluator = PopulationEvaluator(scenario, stage, signal_spec, episode_count, seed=1)

    def build_parameters(point):
        return dict(zip(parameters, point, strict=True))

    def score_population(points):
        return np.minimum(
            evaluator(design, [build_parameters(point) for point in points.T.tolist()], seed=1), 1e9
        )

    def score_held_out(law) -> float:
        plant_batch = PlantBatch(scenario, stages[-1], 1000, seed=12345)
        return float(
            run_episodes(
                plant_batch, LimitedController(Controller(signal_spec, law), signal_spec)
            ).compute_scores()[0]
        )

    tuned_point, random = np.array(list(parameters.values())), np.random.default_rng(1)
    radii = np.repeat([WIDE_RADIUS, NARROW_RADIUS], POPULATION_SIZE // 2)[:, None]
    initial_population = tuned_point + radii * random.uniform(-1, 1, (POPULATION_SIZE, len(tuned_point)))
    bounds = list(zip(tuned_point - WIDE_RADIUS, tuned_point + WIDE_RADIUS, strict=True))
    options = {"maxiter": GENERATION_COUNT, "tol": 0, "polish": False, "updating": "deferred", "rng": 1}
    best_point = differential_evolution(
        score_population, bounds, init=initial_population, x0=tuned_point, vectorized=True, **options
    ).x
    tuned_score, searched_score = (
        score_held_out(law),
        score_held_out(design.build_law(build_parameters(best_point.tolist()))),
    )
    saving = 1 - searched_score / tuned_score
    print(
        f"| {name} | {law.type} | {tuned_score:.4g} | {searched_score:.4g} | {saving:+.1%} |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", nargs="*", default=list(list_example_paths()))
    with limit_to_one_thread():
        for example in parser.parse_args().examples:
            compare_searches(example)
