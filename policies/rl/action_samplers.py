"""Exploration around a network, as pure functions for the closed loop. See `ActionSampler`."""

from ...deploy.control.array_backend import Array
from ...deploy.control.network import DiscreteNetwork, Network

ATANH_LIMIT = 0.999


def sample_gaussian(network: Network, observation: Array, noise: Array) -> tuple[Array, Array]:
    """Records the unclipped action. A recurrent network's state gets no noise."""
    backend, mean, count = network.backend, network.compute_action(observation), noise.shape[1]
    action = mean[:, :count] + noise
    return backend.join_columns([backend.clip(action, -1.0, 1.0), mean[:, count:]]), action


def sample_clipped(network: Network, observation: Array, noise: Array) -> tuple[Array, Array]:
    action = network.backend.clip(network(observation) + noise, -1.0, 1.0)
    return action, action


def sample_squashed(
    network: Network, log_std_layer: tuple[Array, Array], observation: Array, noise: Array
) -> tuple[Array, Array]:
    xp, log_std = network.backend.xp, network.backend.apply_linear(observation, *log_std_layer)
    action = xp.tanh(xp.atanh(ATANH_LIMIT * network(observation)) + xp.exp(log_std) * noise)
    return action, action


def sample_choice(network: DiscreteNetwork, observation: Array, noise: Array) -> tuple[Array, Array]:
    """Records the index of the combination with the highest score plus noise."""
    indices = (network.compute_scores(observation) + noise).argmax(axis=1)
    return network.weights["choices"][indices], indices
