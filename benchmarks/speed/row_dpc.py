"""Time to equal cost on two tanks, against NeuroMANCER's differentiable predictive control.

Each side trains from the start with each of a series of budgets, and two_tank.py scores every policy on the
same episodes. The common cost is 1% above the higher of the two sides' best, and each side's time is that
of its smallest budget that reaches it. Learning excludes imports. Our whole process is `bumpless run`,
which also exports, evaluates and reports; NeuroMANCER's is its imports and its learning.
"""

import tempfile
from functools import partial

import numpy as np
import two_tank
from context import BUILD_DIRECTORY, SCRIPT_DIRECTORY
from tables import format_ratio
from whole_run import measure_cold_and_warm_runs, measure_run

from bumpless.deploy.policy_file import PolicyFile

SCENARIO = SCRIPT_DIRECTORY / "tasks/two_tank.yaml"
EFFORTS = (0.03, 0.1, 0.3, 1.0, 3.0)
EPOCH_COUNTS = (10, 15, 22, 33, 50, 100, 200)
# For information only: the comparison uses the faster defaults of peer_dpc.py.
TUTORIAL_SETTINGS = {
    "epoch_count": 100,
    "horizon_periods": 50,
    "mean_hold_periods": 25,
    "learning_rate": 0.002,
}
COST_TOLERANCE = 0.01
TARGET = 5


def compute_policy_cost(run_directory):
    policy, count = PolicyFile.load(run_directory), two_tank.EVALUATION_EPISODE_COUNT
    authority, memory = np.ones((count, 1), np.float32), np.zeros((count, policy.memory_size), np.float32)

    def select_command(levels, setpoints, demand, previous_command):
        command, _, memory[:] = policy(
            np.hstack([levels, demand]), setpoints, previous_command, authority, memory
        )
        return command.copy()

    return two_tank.compute_mean_cost(select_command)


def measure_scored_run(measure, checkout, effort):
    run_directory = BUILD_DIRECTORY / "runs/dpc"
    result = measure(checkout, SCENARIO, run_directory, {"training.effort": effort})
    return result | {"cost": compute_policy_cost(run_directory)}


def measure_all_times(checkout, effort):
    with tempfile.TemporaryDirectory() as cache:
        cold_s, warm_s = (
            checkout.run_worker("worker_training", cache, scenario=SCENARIO, effort=effort) for _ in range(2)
        )
    result = measure_scored_run(measure_cold_and_warm_runs, checkout, effort)
    return result | {"learning_cpu_s": warm_s, "cold_learning_cpu_s": cold_s}


def measure_rows(context):
    result = context.run_peer("neuromancer", "peer_dpc", **TUTORIAL_SETTINGS)
    yield {
        "Budget": "NeuroMANCER, its tutorial's epochs, horizon and learning rate",
        **format_progress(result),
    }
    peer_results, results = {}, {}
    for epoch_count in EPOCH_COUNTS:
        result = peer_results[epoch_count] = context.run_peer(
            "neuromancer", "peer_dpc", epoch_count=epoch_count
        )
        yield {"Budget": f"NeuroMANCER, {epoch_count} epochs", **format_progress(result)}
    for effort in context.efforts or EFFORTS:
        measure = partial(measure_scored_run, measure_run, context.current, effort)
        results[effort] = context.load_or_measure(f"current/dpc/{effort}/search", measure)
        yield {"Budget": f"Bumpless, effort {effort:g}", **format_progress(results[effort])}
    sides = peer_results, results
    common_cost = (1 + COST_TOLERANCE) * max(
        min(result["cost"] for result in side.values()) for side in sides
    )
    epoch_count, effort = (
        min(budget for budget in side if side[budget]["cost"] <= common_cost) for side in sides
    )
    result = context.load_or_measure(
        f"current/dpc/{effort}", partial(measure_all_times, context.current, effort)
    )
    for work, key in (("Learning", "learning_cpu_s"), ("Whole process", "cpu_s")):
        peer_s, warm_s, cold_s = peer_results[epoch_count][key], result[key], result[f"cold_{key}"]
        yield {
            f"To a cost of {common_cost:.4g}": work,
            f"NeuroMANCER, {epoch_count} epochs, CPU s": f"{peer_s:.1f}",
            f"Effort {effort:g}, warm, CPU s": f"{warm_s:.1f}",
            "Cold, CPU s": f"{cold_s:.1f}",
            "Warm speedup": format_ratio(peer_s / warm_s, TARGET),
            "Cold speedup": format_ratio(peer_s / cold_s),
        }


def format_progress(result):
    return {"Cost": f"{result['cost']:.4g}", "Whole process, CPU s": f"{result['cpu_s']:.1f}"}
