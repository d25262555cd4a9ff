"""Measures the CPU time of `train`, with baseline tuning and compilation, and without imports."""

import tempfile
import time

import jax  # noqa: F401
import torch._dynamo  # noqa: F401
from measurement import run_worker_main

import bumpless.policies.training.trainer  # noqa: F401
from bumpless.api import train


def measure_training(scenario, effort):
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.process_time()
        train(scenario, f"{directory}/run", changes={"training.effort": effort})
        return time.process_time() - start_time


if __name__ == "__main__":
    run_worker_main(measure_training)
