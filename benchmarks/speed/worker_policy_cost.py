"""Measures the mean cost of a policy file behind the limiter, on an example's held-out episodes."""

from pathlib import Path

from measurement import run_worker_main

from bumpless.deploy.policy_file import PolicyFile
from bumpless.plant.scenario.loader import load_scenario
from bumpless.policies.evaluation.acceptance import build_held_out_batch
from bumpless.sims.closed_loop.rollout import LimitedController, run_episodes
from bumpless.sims.stage_resolver import resolve_stages


def measure_policy_cost(example, run_directory):
    scenario, policy = load_scenario(example), PolicyFile.load(Path(run_directory))
    plant_batch = build_held_out_batch(scenario, resolve_stages(scenario)[-1])
    rollout = run_episodes(plant_batch, LimitedController(policy, policy.manifest))
    return {"common_cost": float(rollout.cost.mean()), "failure_count": int(rollout.failed.sum())}


if __name__ == "__main__":
    run_worker_main(measure_policy_cost)
