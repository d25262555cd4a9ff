"""The whole `bumpless run` on Gymnasium's tasks, against the RL Zoo's learning alone.

The Zoo stops at the first score that reaches the target return. `run` does not know that return, so it gets
the lowest `training.effort` at which the exported file reaches it in Gymnasium's own environment.
"""

from functools import partial
from math import inf
from statistics import median

from context import BUILD_DIRECTORY
from gym_adapter import build_gym_policy, locate_scenario
from gym_tasks import TASKS, compute_mean_return, get_time_to_target
from tables import format_ratio
from whole_run import measure_cold_and_warm_runs, measure_run

from bumpless.deploy.policy_file import PolicyFile

EFFORTS = (0.025, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
TARGET = 4


def measure_scored_run(measure, checkout, task_name, seed, effort):
    scenario, changes = locate_scenario(task_name, seed)
    run_directory = BUILD_DIRECTORY / "runs/gymnasium" / task_name
    result = measure(checkout, scenario, run_directory, changes | {"training.effort": effort})
    policy, task = PolicyFile.load(run_directory), TASKS[task_name]
    mean_return = compute_mean_return(task, build_gym_policy(task_name, policy, policy.manifest))
    return result | {
        "effort": effort,
        "mean_return": mean_return,
        "reached": mean_return >= task.target_return,
    }


def measure_lowest_effort(context, task_name, seed):
    """If no effort reaches the target return, the result is that of the last, with infinite times."""
    for effort in context.efforts or EFFORTS:
        key, case = (
            f"current/gymnasium/{task_name}/{seed}/{effort}",
            (context.current, task_name, seed, effort),
        )
        result = context.load_or_measure(f"{key}/search", partial(measure_scored_run, measure_run, *case))
        if result["reached"]:
            return context.load_or_measure(
                key, partial(measure_scored_run, measure_cold_and_warm_runs, *case)
            )
    return result | {"cpu_s": inf, "cold_cpu_s": inf}


def measure_rows(context):
    for task_name in context.select_cases(TASKS):
        zoo_results = [
            context.run_peer("rl_peers", "peer_learning", peer="zoo", task_name=task_name, seed=seed)
            for seed in context.seeds
        ]
        results = [measure_lowest_effort(context, task_name, seed) for seed in context.seeds]
        zoo_s, warm_s = (median(map(get_time_to_target, side)) for side in (zoo_results, results))
        cold_s = median(result["cold_cpu_s"] for result in results)
        yield {
            "Task": f"{TASKS[task_name].environment_id} to {TASKS[task_name].target_return}",
            "RL Zoo, CPU s": f"{zoo_s:.1f}",
            "Warm, CPU s": f"{warm_s:.1f}",
            "Cold, CPU s": f"{cold_s:.1f}",
            "Warm speedup": format_ratio(zoo_s / warm_s, TARGET),
            "Cold speedup": format_ratio(zoo_s / cold_s),
            "Effort, by seed": ", ".join(f"{result['effort']:g}" for result in results),
            "Return, by seed": ", ".join(f"{result['mean_return']:.4g}" for result in results),
        }
