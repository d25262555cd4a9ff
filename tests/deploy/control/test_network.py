import operator

import numpy as np
import pytest
import torch

from bumpless.policies.rl.torch_actors import Actor, DiscreteActor, RecurrentActor
from bumpless.sims.closed_loop.compilation import compile_function

ACTORS = {
    "feedforward": lambda: Actor(9, [0.5, 1.0]),
    "recurrent": lambda: RecurrentActor(9, [0.5, 1.0], 4, 20),
    "discrete": lambda: DiscreteActor(9, [[0, 1], [0, 2, 4]]),
}


@pytest.mark.parametrize("name", ACTORS)
def test_numpy_torch_and_jax_compute_the_same_actions(name):
    torch.manual_seed(0)
    actor = ACTORS[name]()
    torch.nn.init.normal_(actor.last.weight, std=0.5)
    # The last two columns are the critic's.
    observation = np.random.default_rng(0).uniform(-1, 1, (50, 11)).astype(np.float32)
    expected = actor.get_network()(observation)
    assert len(np.unique(expected, axis=0)) > 3
    assert np.abs(expected).max() == 1
    on_torch = actor.get_torch_network()(torch.from_numpy(observation)).detach().numpy()
    on_jax = compile_function(operator.call, actor.get_network())(observation)
    for actual in (on_torch, on_jax):
        assert actual.dtype == expected.dtype == np.float32
        np.testing.assert_allclose(actual, expected, atol=1e-5)
