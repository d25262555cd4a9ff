"""The torch modules that hold a network's weights while SB3 trains them."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...deploy.control.network import DiscreteNetwork, Network, RecurrentNetwork
from .torch_backend import TORCH

HIDDEN_WIDTH = 64
RECURRENT_STATE_SIZE = 16


class Actor(nn.Module):
    """Maps features to an unclipped action. The initial output is exactly zero, which is the baseline."""

    gain: Tensor
    network_type: type[Network] = Network

    def __init__(self, feature_count: int, gain: list[float]) -> None:
        """`gain` is each action's typical magnitude, so that the weights stay of order one."""
        super().__init__()
        self.feature_count = feature_count
        self.first = nn.Linear(feature_count, HIDDEN_WIDTH)
        self.second = nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH)
        self.last = nn.Linear(HIDDEN_WIDTH + feature_count, len(gain))
        self.register_buffer("gain", torch.tensor(gain))
        self.scale_output_layer(0)

    @torch.no_grad()
    def scale_output_layer(self, factor: float) -> None:
        for values in self.last.parameters():
            values.mul_(factor)

    def forward(self, observation: Tensor) -> Any:
        return self.get_torch_network().compute_action(observation)

    def get_torch_network(self) -> Any:
        return self.network_type(self.state_dict(keep_vars=True), TORCH)

    def get_network(self) -> Any:
        """On NumPy. If the actor is on the CPU, the two share their weights."""
        return self.network_type({name: values.cpu().numpy() for name, values in self.state_dict().items()})


class RecurrentActor(Actor):
    network_type = RecurrentNetwork

    def __init__(self, feature_count: int, gain: list[float], state_size: int, time_constant: float) -> None:
        """`time_constant` is the initial one of the slowest state element, in periods."""
        super().__init__(feature_count, gain)
        self.state_size = state_size
        self.cell = nn.Linear(feature_count, 2 * state_size)
        with torch.no_grad():
            self.cell.bias[:state_size] = -torch.linspace(0, math.log(time_constant), state_size)

    def forward_sequences(self, observations: Tensor) -> Any:
        """The actions for [sequences, steps, inputs], with the state propagated from step 0."""
        network = self.get_torch_network()
        features = network.select_features(observations)
        inputs, states = features[..., : -self.state_size], [features[:, 0, -self.state_size :]]
        input_weights, state_weights = self.cell.weight.T.split([inputs.shape[-1], self.state_size])
        for driven in (inputs @ input_weights + self.cell.bias).unbind(1):
            states.append(network.update_state(states[-1], torch.addmm(driven, states[-1], state_weights)))
        return network.compute_output(torch.cat([inputs, torch.stack(states[1:], dim=1)], dim=-1))


class DiscreteActor(Actor):
    network_type = DiscreteNetwork
    choices: Tensor  # [combinations, actuators], as actions.

    def __init__(self, feature_count: int, levels: Sequence[Sequence[float]]) -> None:
        actions = [np.interp(values, (values[0], values[-1]), (-1, 1)).tolist() for values in levels]
        choices = torch.tensor(list(product(*actions)))
        super().__init__(feature_count, [1.0] * len(choices))
        self.register_buffer("choices", choices)
        # Per actuator: the number of levels per unit of action.
        self.register_buffer("_steps", torch.tensor([(len(values) - 1) / 2 for values in levels]))

    def compute_scores(self, observation: Tensor) -> Any:
        return self.get_torch_network().compute_scores(observation)


class _InwardGradientClip(torch.autograd.Function):
    """Clips to [-1, 1], but passes gradients that point inward, so a saturated action can recover."""

    @staticmethod
    def forward(context: Any, action: Tensor) -> Tensor:
        clipped = action.clamp(-1, 1)
        context.save_for_backward(action - clipped)
        return clipped

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient * (gradient * context.saved_tensors[0] >= 0)  # type: ignore[no-any-return]


class ActionClip(nn.Module):
    def forward(self, action: Tensor) -> Tensor:
        return _InwardGradientClip.apply(action)  # type: ignore[no-any-return,no-untyped-call]
