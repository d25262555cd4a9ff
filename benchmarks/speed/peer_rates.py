"""Measures the steps per CPU second of another library's algorithm, or of PC-Gym's reactor."""

import importlib

import numpy as np
from measurement import measure_rate, run_worker_main

STEPS_PER_CALL = 16384
REACTOR_EPISODE_STEPS = 60


def measure_algorithm(library, algorithm):
    from envpool_models import build_envpool_model
    from gym_tasks import TASKS

    model = build_envpool_model(importlib.import_module(library), algorithm, TASKS["pendulum"], 0)
    return measure_rate(lambda: model.learn(STEPS_PER_CALL, reset_num_timesteps=False) and STEPS_PER_CALL)


def measure_reactor():
    """PC-Gym's CSTR, configured as in its quick start."""
    from pcgym import make_env

    environment = make_env(
        {
            "model": "cstr",
            "N": REACTOR_EPISODE_STEPS,
            "tsim": 25,
            "SP": {"Ca": [0.85] * REACTOR_EPISODE_STEPS},
            "x0": np.array([0.8, 330, 0.8]),
            "o_space": {"low": np.array([0.7, 300, 0.8]), "high": np.array([1, 350, 0.9])},
            "a_space": {"low": np.array([295]), "high": np.array([302])},
            "r_scale": {"Ca": 1e3},
            "noise": True,
            "noise_percentage": 0.001,
        }
    )

    def run_episode():
        environment.reset()
        for action in np.random.default_rng(0).uniform(-1, 1, (REACTOR_EPISODE_STEPS - 1, 1)):
            environment.step(action)
        return REACTOR_EPISODE_STEPS - 1

    return measure_rate(run_episode)


def measure_library(library, algorithm=None):
    return measure_reactor() if library == "pcgym" else measure_algorithm(library, algorithm)


if __name__ == "__main__":
    run_worker_main(measure_library)
