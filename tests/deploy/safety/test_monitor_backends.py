"""The sensor monitors are pure functions, with the same results on NumPy and on torch."""

import numpy as np
from test_response_monitor import create_model

from bumpless.deploy.control.array_backend import NUMPY
from bumpless.deploy.safety.noise_monitor import NoiseMonitor
from bumpless.deploy.safety.response_monitor import ResponseModel, ResponseMonitor
from bumpless.policies.rl.torch_backend import TORCH
from support import deploy_fixtures as fixtures


def run_monitors(backend):
    """Returns every cycle's alarms and memories, and asserts that no call changes an argument."""
    random, manifest = np.random.default_rng(0), fixtures.create_manifest()
    readings, applied = random.normal(10, 0.1, (120, 4, 3)), random.normal(5, 0.5, (120, 4, 2))
    readings[80:, 0], readings[40, 1] = readings[79, 0], np.nan
    valid = backend.make_constant(random.random(readings.shape)) < 0.9
    engaged = backend.make_constant(random.random((120, 4))) < 0.95
    readings, applied = backend.make_constant(readings), backend.make_constant(applied)
    noise = NoiseMonitor(manifest, [True] * 3, backend)
    model = ResponseModel(
        **create_model(arming_cycles=2, warm_up_cycles=1, confirmation_cycles=2, latch_cycles=1)
    )
    response, results = ResponseMonitor(manifest, model, backend), []
    for check, memory, inputs in (
        (noise.check_noise, noise.create_memory(4), [readings]),
        (response.check_response, response.create_memory(4), [readings, applied, engaged, valid]),
    ):
        alarm_count = 0
        for arguments in zip(*inputs, strict=True):
            before = [array.tolist() for array in (*memory, *arguments)]
            next_memory, alarms = check(memory, *arguments)
            np.testing.assert_equal([array.tolist() for array in (*memory, *arguments)], before)
            memory, alarm_count = next_memory, alarm_count + int(alarms.sum())
            results += [np.ravel(array.tolist()) for array in (alarms, *memory)]
        assert alarm_count > 0
    return np.concatenate(results)


def test_the_monitors_are_pure_and_agree_across_backends():
    np.testing.assert_allclose(run_monitors(TORCH), run_monitors(NUMPY), atol=1e-6)
