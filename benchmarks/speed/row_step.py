"""One controller step in consecutive calls, against stable-baselines3's `predict`."""

from functools import partial
from timeit import timeit

import numpy as np
from measurement import measure_alternately
from sb3_predictor import build_predictor
from tables import build_comparison_row

from bumpless.deploy.policy_file import PolicyFile

CALL_COUNT = 100


def measure_call_us(function):
    return timeit(function, number=CALL_COUNT) / CALL_COUNT * 1e6


def measure_rows(context):
    policy = PolicyFile.load(context.train_briefly("quadruple_tank"))
    vectors = policy.manifest.test_vectors
    rows = (vectors.measured[0], vectors.setpoint[0], vectors.applied[0], [1], [0] * policy.memory_size)
    *inputs, memory = (np.array([row], np.float32) for row in rows)

    def step_controller():
        nonlocal memory
        _, _, memory = policy(*inputs, memory)

    timers = (
        partial(measure_call_us, function) for function in (step_controller, build_predictor(policy.manifest))
    )
    step_us, predict_us = measure_alternately(*timers, round_count=50)
    yield build_comparison_row("One controller step", step_us, "SB3's `predict`", predict_us, "us", 5)
