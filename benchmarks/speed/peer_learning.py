"""Measures the CPU time in which another library learns a Gymnasium task to its target return."""

import argparse
import tempfile
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np
from gym_tasks import TASKS, LearningTimer, StopTraining
from measurement import run_worker_main

TIMEOUT_S = 300.0


def train_model(model, timer):
    def select_actions(observations):
        if normalizer := model.get_vec_normalize_env():
            observations = normalizer.normalize_obs(observations)
        return model.predict(observations, deterministic=True)[0]

    model.learn(10**9, callback=lambda *_: timer.check_progress(lambda: select_actions) or True)


def train_zoo(task, seed, timer):
    import rl_zoo3
    import yaml
    from rl_zoo3.exp_manager import ExperimentManager

    published = yaml.safe_load((Path(rl_zoo3.__path__[0]) / f"hyperparams/{task.algorithm}.yml").read_text())
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory) / "hyperparameters.yml"
        config_path.write_text(yaml.safe_dump({task.environment_id: published[task.zoo_entry]}))
        options = {"eval_freq": -1, "seed": seed, "verbose": 0, "config": str(config_path), "device": "cpu"}
        manager = ExperimentManager(
            argparse.Namespace(), task.algorithm, task.environment_id, directory, **options
        )
        train_model(manager.setup_experiment()[0], timer)


def train_sbx(task, seed, timer):
    """Its authors run it through the Zoo, with the Zoo's hyperparameters."""
    import rl_zoo3
    import sbx

    rl_zoo3.ALGOS[task.algorithm] = getattr(sbx, task.algorithm.upper())
    train_zoo(task, seed, timer)


def train_sb3_on_envpool(task, seed, timer):
    import stable_baselines3
    from envpool_models import build_envpool_model

    train_model(build_envpool_model(stable_baselines3, task.algorithm, task, seed), timer)


def train_rltools(task, seed, timer):
    """SAC on every task, because RLtools publishes hyperparameters for no other algorithm."""
    from rltools import SAC

    def create_environment():
        environment = gymnasium.wrappers.RescaleAction(gymnasium.make(task.environment_id), -1, 1)
        environment.reset(seed=seed)
        return environment

    def select_actions(observations):
        return max_action * np.clip([state.action(observation) for observation in observations], -1, 1)

    max_action = gymnasium.make(task.environment_id).action_space.high
    options = {"interface_name": task.zoo_entry[:7], "enable_evaluation": False, "STEP_LIMIT": 300_000}
    state = SAC(create_environment, **options).State(seed)
    while not state.step():
        timer.check_progress(lambda: select_actions)


TRAINERS = {"zoo": train_zoo, "sbx": train_sbx, "envpool": train_sb3_on_envpool, "rltools": train_rltools}


def measure_learning(peer, task_name, seed):
    timer = LearningTimer(
        TASKS[task_name], first_scoring_s=1.0 if peer == "envpool" else 4.0, timeout_s=TIMEOUT_S
    )
    with suppress(StopTraining):
        TRAINERS[peer](TASKS[task_name], seed, timer)
    return timer.build_result()


if __name__ == "__main__":
    run_worker_main(measure_learning)
