"""Learning time to a target return on Gymnasium's tasks, as medians over seeds."""

from functools import partial
from statistics import median

from gym_tasks import TASKS, get_time_to_target
from tables import build_comparison_row

# The label, the target ratio and the maximum seed count. SBX shares its target with RLtools, which is faster.
PEERS = {
    "zoo": ("the RL Zoo", 20, None),
    "rltools": ("RLtools", 5, None),
    "sbx": ("SBX", 5, 1),
    "envpool": ("SB3 on EnvPool", 2, None),
}


def summarize_times(results):
    """Returns the median time to the target, and the range as text."""
    times_s = list(map(get_time_to_target, results))
    return median(times_s), f"{min(times_s):.3g} to {max(times_s):.3g} s"


def measure_rows(context):
    for task_name in context.select_cases(TASKS):
        run_worker = partial(context.current.run_worker, "worker_learning", task_name=task_name)
        time_s, time_range = summarize_times(
            context.load_or_measure(f"current/learning/{task_name}/{seed}", partial(run_worker, seed=seed))
            for seed in context.seeds
        )
        for peer, (label, target, max_seed_count) in PEERS.items():
            peer_time_s, peer_range = summarize_times(
                context.run_peer("rl_peers", "peer_learning", peer=peer, task_name=task_name, seed=seed)
                for seed in context.seeds[:max_seed_count]
            )
            work = f"{TASKS[task_name].environment_id} to {TASKS[task_name].target_return}"
            note = f"Bumpless {time_range}; peer {peer_range}"
            yield build_comparison_row(work, time_s, label, peer_time_s, "s", target, note=note)
