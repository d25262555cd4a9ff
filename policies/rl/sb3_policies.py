"""SB3 policies that wrap the actors, with critics that also receive privileged inputs."""

import copy
from types import SimpleNamespace
from typing import Any

import torch
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.qrdqn.policies import QRDQNPolicy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import Tensor, nn

from .action_samplers import ATANH_LIMIT
from .fused_adam import FusedAdam
from .torch_actors import HIDDEN_WIDTH, ActionClip, Actor, DiscreteActor, RecurrentActor

QUANTILE_COUNT = 16
# Action values differ far less than the actor's scores.
_VALUE_PER_SCORE = 0.01
_CRITIC_OPTIONS: dict[str, Any] = {"net_arch": [HIDDEN_WIDTH] * 2, "optimizer_class": FusedAdam}


def _build_critic(input_size: int, output_size: int = 1) -> nn.Module:
    return nn.Sequential(*create_mlp(input_size, output_size, [HIDDEN_WIDTH] * 2))


class _ActorAndCritic(nn.Module):
    def __init__(self, actor: Actor, input_size: int) -> None:
        super().__init__()
        self.policy_net = actor
        # TRPO leaves parameters with "value" in their name out of its policy step.
        self.value_net = _build_critic(input_size)

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward_actor(observation), self.value_net(observation)

    def forward_actor(self, observation: Tensor) -> Any:
        actor = self.policy_net
        return actor.compute_scores(observation) if isinstance(actor, DiscreteActor) else actor(observation)

    def forward_critic(self, observation: Tensor) -> Tensor:
        return self.value_net(observation)  # type: ignore[no-any-return]


class StochasticPolicy(ActorCriticPolicy):
    """For PPO, TRPO and A2C: Gaussian noise on the action, or a softmax over a discrete actor's scores."""

    def __init__(self, *arguments: Any, actor: Actor, exploration: list[float], **options: Any) -> None:
        self._actor_and_noise = actor, exploration
        ActorCriticPolicy.__init__(self, *arguments, **options)

    def _build(self, lr_schedule: Schedule) -> None:
        actor, exploration = self._actor_and_noise
        self.mlp_extractor = _ActorAndCritic(actor, self.features_dim)  # type: ignore[assignment]
        self.action_net = self.value_net = nn.Identity()  # type: ignore[assignment]
        actor_parameters = list(actor.parameters())
        if not isinstance(actor, DiscreteActor):
            self.log_std = nn.Parameter(torch.tensor(exploration).log())
            actor_parameters.append(self.log_std)
        groups = [actor_parameters, self.mlp_extractor.value_net.parameters()]
        self.optimizer = FusedAdam(map(list, groups), eps=1e-5)  # type: ignore[assignment]


class RecurrentPolicy(StochasticPolicy, RecurrentActorCriticPolicy):
    """The state is part of each observation, so the buffer's own states serve only to count the sequences."""

    lstm_actor: Any = SimpleNamespace(num_layers=1, hidden_size=1)
    predict_values = ActorCriticPolicy.predict_values  # type: ignore[assignment]

    def evaluate_actions(  # type: ignore[override]
        self, obs: Tensor, actions: Tensor, lstm_states: Any, episode_starts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        actor = self._actor_and_noise[0]
        assert isinstance(actor, RecurrentActor)
        means = actor.forward_sequences(obs.unflatten(0, (lstm_states.pi[0].shape[1], -1)))
        distribution = self._get_action_dist_from_latent(means.flatten(0, 1))
        return self.mlp_extractor.forward_critic(obs), distribution.log_prob(actions), distribution.entropy()


class DeterministicPolicy(TD3Policy):
    """For DDPG and TD3."""

    def __init__(self, *arguments: Any, actor: Actor, **options: Any) -> None:
        self._pending_networks = [actor, Actor(actor.feature_count, actor.gain.tolist())]
        super().__init__(*arguments, **options | _CRITIC_OPTIONS)

    def make_actor(self, features_extractor: Any = None) -> Any:
        """Called for the actor, then for its target."""
        wrapper = super().make_actor(features_extractor)
        wrapper.mu = nn.Sequential(self._pending_networks.pop(0), ActionClip())
        return wrapper


class _Unsquash(nn.Module):
    def forward(self, action: Tensor) -> Tensor:
        return (ATANH_LIMIT * action).atanh()


class SquashedGaussianPolicy(SACPolicy):
    """For SAC, which applies tanh to its samples. The mean is atanh of the actor's action."""

    def __init__(self, *arguments: Any, actor: Actor, exploration: list[float], **options: Any) -> None:
        self._actor_and_noise = actor, exploration
        super().__init__(*arguments, **options | _CRITIC_OPTIONS)

    def make_actor(self, features_extractor: Any = None) -> Any:
        wrapper: Any = super().make_actor(features_extractor)
        actor, exploration = self._actor_and_noise
        wrapper.latent_pi, wrapper.mu = nn.Identity(), nn.Sequential(actor, ActionClip(), _Unsquash())
        wrapper.log_std = nn.Linear(wrapper.features_dim, len(exploration))
        wrapper.log_std.weight.data.zero_()
        wrapper.log_std.bias.data[:] = torch.tensor(exploration).log()
        return wrapper.to(self.device)


class _DuelingHead(nn.Module):
    """The quantiles of each action's value. The actor gives the advantages, and the critic the rest."""

    def __init__(self, actor: DiscreteActor, input_size: int, quantile_count: int) -> None:
        super().__init__()
        self.chooser, self._quantile_count = actor, quantile_count
        self.critic = _build_critic(input_size, 1 + quantile_count * len(actor.choices))

    def forward(self, observation: Tensor) -> Tensor:
        scores, critic_output = self.chooser.compute_scores(observation), self.critic(observation)
        values = critic_output[:, :1] + _VALUE_PER_SCORE * (scores - scores.amax(dim=1, keepdim=True))
        if self._quantile_count == 1:
            return values  # type: ignore[no-any-return]
        quantile_offsets = critic_output[:, 1:].unflatten(1, (self._quantile_count, -1))
        return (values[:, None] + quantile_offsets - quantile_offsets.mean(dim=1, keepdim=True)).flatten(1)  # type: ignore[no-any-return]


def _build_dueling_heads(actor: DiscreteActor, input_size: int, quantile_count: int) -> list[nn.Module]:
    """The online network and its target."""
    head = _DuelingHead(actor, input_size, quantile_count)
    return [head, copy.deepcopy(head)]


class DuelingDqnPolicy(DQNPolicy):
    def __init__(self, space: Any, *arguments: Any, actor: DiscreteActor, **options: Any) -> None:
        self._pending_networks = _build_dueling_heads(actor, space.shape[0], 1)
        super().__init__(space, *arguments, **options | _CRITIC_OPTIONS)

    def make_q_net(self) -> Any:
        wrapper: Any = super().make_q_net()
        wrapper.q_net = self._pending_networks.pop(0)
        return wrapper


class QuantilePolicy(QRDQNPolicy):
    def __init__(self, space: Any, *arguments: Any, actor: DiscreteActor, **options: Any) -> None:
        self._pending_networks = _build_dueling_heads(actor, space.shape[0], QUANTILE_COUNT)
        options["n_quantiles"] = QUANTILE_COUNT
        super().__init__(space, *arguments, **options | _CRITIC_OPTIONS)

    def make_quantile_net(self) -> Any:
        wrapper: Any = super().make_quantile_net()
        wrapper.quantile_net = self._pending_networks.pop(0)
        return wrapper
