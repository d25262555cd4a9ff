"""Gymnasium's tasks, the target return of each, and the timer that measures every library's learning."""

import time
from typing import NamedTuple

import gymnasium
import numpy as np

# A policy is scored whenever its training time has grown by this factor.
SCORING_INTERVAL_FACTOR = 1.15


class GymTask(NamedTuple):
    environment_id: str
    algorithm: str
    target_return: float  # A mean return that the RL Zoo's hyperparameters reach.
    episode_count: int
    zoo_entry: str
    # The values that Bumpless derives for this task, for a peer that runs with its hyperparameters.
    horizon_periods: float
    exploration: float


TASKS = {
    "pendulum": GymTask("Pendulum-v1", "ddpg", -165, 50, "Pendulum-v1", 100, 0.4),
    "inverted_double_pendulum": GymTask(
        "InvertedDoublePendulum-v5", "ppo", 9000, 10, "InvertedDoublePendulum-v2", 17, 0.4
    ),
    "reacher": GymTask("Reacher-v5", "ppo", -6, 50, "Reacher-v2", 25, 0.2),
}


def compute_mean_return(task, select_actions):
    """Every call runs the same episodes. `select_actions` maps a batch of observations to actions."""
    environments = [gymnasium.make(task.environment_id).unwrapped for _ in range(task.episode_count)]
    observations = np.array(
        [environment.reset(seed=seed)[0] for seed, environment in enumerate(environments)]
    )
    total_reward, running_indices = 0.0, set(range(task.episode_count))
    for _ in range(gymnasium.spec(task.environment_id).max_episode_steps):
        actions = select_actions(observations)
        for index in list(running_indices):
            observations[index], reward, is_terminated, _, _ = environments[index].step(actions[index])
            total_reward += reward
            if is_terminated:
                running_indices.remove(index)
        if not running_indices:
            break
    return float(total_reward / task.episode_count)


class StopTraining(Exception):
    """Ends a training loop at the target return or at the timeout."""


class LearningTimer:
    """Counts CPU seconds from the first `check_progress`, and excludes the time of scoring."""

    def __init__(self, task, first_scoring_s, timeout_s):
        self._task, self._next_scoring_s, self._timeout_s = task, first_scoring_s, timeout_s
        self.elapsed_s, self.mean_return, self._start_time = 0.0, -np.inf, None

    def check_progress(self, build_policy):
        """Call this often. `build_policy()` returns the `select_actions` of `compute_mean_return`."""
        self._start_time = self._start_time or time.process_time()
        self.elapsed_s = time.process_time() - self._start_time
        if self.elapsed_s < self._next_scoring_s:
            return
        self.mean_return = compute_mean_return(self._task, build_policy())
        self._next_scoring_s = self.elapsed_s * SCORING_INTERVAL_FACTOR
        if self.mean_return >= self._task.target_return or self.elapsed_s > self._timeout_s:
            raise StopTraining
        self._start_time = time.process_time() - self.elapsed_s

    def build_result(self):
        has_reached_target = self.mean_return >= self._task.target_return
        return {"cpu_s": self.elapsed_s, "mean_return": self.mean_return, "reached": has_reached_target}


def get_time_to_target(result):
    return result["cpu_s"] if result["reached"] else np.inf
