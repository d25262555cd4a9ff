"""Off-policy learners with multi-step returns: DDPG, TD3, SAC, DQN and QR-DQN."""

from functools import partial
from typing import Any

import numpy as np
from stable_baselines3 import SAC

from ...deploy.control.array_backend import Floats
from ...sims.closed_loop.rl_environment import ActionSampler, RlEnvironment
from .action_samplers import sample_choice, sample_clipped, sample_squashed
from .fused_adam import FusedAdam
from .learner import CRITIC_LEARNING_RATE, ExplorationNoise, LearnerSettings, build_model, scale_reward
from .sb3_policies import DeterministicPolicy, SquashedGaussianPolicy
from .torch_actors import Actor

_SAMPLES_PER_ITERATION = 2048
# Indexed by `is_direct`: for a residual policy, then for a direct one.
_WARM_UP_UPDATES, _ACTOR_LEARNING_RATE = (500, 50), (1e-4, 2e-3)


class OffPolicyLearner:
    SAMPLES_PER_UPDATE = 64

    def __init__(
        self,
        algorithm: type,
        environment: RlEnvironment,
        actor: Actor,
        settings: LearnerSettings,
        policy: type = DeterministicPolicy,
        **options: Any,
    ) -> None:
        self._settings, self._actor = settings, actor
        self._noise = ExplorationNoise(environment, settings)
        options = {"buffer_size": 300_000, "batch_size": 256, "tau": 0.03, "n_steps": 5} | options
        self.model = build_model(algorithm, policy, environment, actor, settings, **options)
        self.model.replay_buffer.handle_timeout_termination = False  # Marked in `collect_experience`.
        self._remaining_fraction = 1.0
        self.start_stage()

    def list_optimizers(self) -> list[FusedAdam]:
        return [self.model.actor.optimizer, self.model.critic.optimizer]

    def start_stage(self) -> None:
        self.model.replay_buffer.reset()
        self._update_count = 0

    def run_iteration(
        self, environment: RlEnvironment, remaining_fraction: float, is_from_scratch: bool = False
    ) -> None:
        step_count, self._remaining_fraction = (
            max(1, _SAMPLES_PER_ITERATION // environment.plant_batch.plant_count),
            remaining_fraction,
        )
        self._noise.update_correlation(remaining_fraction, is_from_scratch)
        self.collect_experience(environment, step_count)
        update_count = max(1, step_count * environment.plant_batch.plant_count // self.SAMPLES_PER_UPDATE)
        # The actor is frozen during the critic's warm-up.
        self._update_networks(
            update_count,
            0.1 + 0.9 * remaining_fraction,
            self._update_count >= _WARM_UP_UPDATES[self._settings.is_direct],
        )
        self._update_count += update_count

    def collect_experience(self, environment: RlEnvironment, step_count: int) -> None:
        buffer, rows = (
            self.model.replay_buffer,
            environment.collect_transitions(*self._prepare_exploration(step_count)),
        )
        rewards, ended = scale_reward(rows.reward, rows.failed, self._settings), rows.failed | rows.timed_out
        for step in range(step_count):
            buffer.timeouts[buffer.pos] = rows.timed_out[step]
            observations = rows.observation[step], rows.next_observation[step]
            buffer.add(*observations, rows.action[step], rewards[step], ended[step], [])
        self.model.num_timesteps += rewards.size

    def _prepare_exploration(self, step_count: int) -> tuple[Floats, ActionSampler]:
        noise = 2 * np.array(self._settings.noise_std) * self._noise.sample_noise(step_count)
        return noise, partial(sample_clipped, self._actor.get_network())

    def _update_networks(self, update_count: int, decay_factor: float, is_warmed_up: bool) -> None:
        rates = (
            _ACTOR_LEARNING_RATE[self._settings.is_direct] * decay_factor * is_warmed_up,
            CRITIC_LEARNING_RATE,
        )
        for optimizer, rate in zip(self.list_optimizers(), rates, strict=True):
            optimizer.param_groups[0]["lr"] = rate
        self.model.train(gradient_steps=update_count, batch_size=self.model.batch_size)


class SacLearner(OffPolicyLearner):
    """SAC, with the planned noise's entropy as its target, which is far below SB3's default."""

    def __init__(self, environment: RlEnvironment, actor: Actor, settings: LearnerSettings) -> None:
        noise_std = np.minimum(2 * np.array(settings.noise_std), 0.4)
        options = {"ent_coef": "auto_0.001", "learning_rate": CRITIC_LEARNING_RATE}
        options["target_entropy"] = np.log(noise_std * np.sqrt(2 * np.pi * np.e)).sum()
        exploration = {"exploration": noise_std.tolist()}
        super().__init__(
            SAC, environment, actor, settings, SquashedGaussianPolicy, policy_kwargs=exploration, **options
        )
        self.model.policy.register_buffer("log_ent_coef", self.model.log_ent_coef)  # For checkpoints.

    def _prepare_exploration(self, step_count: int) -> tuple[Floats, ActionSampler]:
        layer = tuple(values.cpu().numpy() for values in self.model.actor.log_std.state_dict().values())
        return self._noise.sample_noise(step_count), partial(
            sample_squashed, self._actor.get_network(), layer
        )


class DqnLearner(OffPolicyLearner):
    """DQN and QR-DQN, with epsilon-greedy exploration."""

    SAMPLES_PER_UPDATE = 128

    def list_optimizers(self) -> list[FusedAdam]:
        return [self.model.policy.optimizer]

    def _prepare_exploration(self, step_count: int) -> tuple[Floats, ActionSampler]:
        generator, shape = self._noise.generator, (step_count, self.model.n_envs)
        is_exploring = generator.random((*shape, 1)) < 0.02 + 0.13 * self._remaining_fraction
        noise = 1e9 * generator.random((*shape, len(self._actor.gain))) * is_exploring  # Outweighs any score.
        return noise, partial(sample_choice, self._actor.get_network())

    def _update_networks(self, update_count: int, decay_factor: float, is_warmed_up: bool) -> None:
        self.model.policy.optimizer.param_groups[0]["lr"] = CRITIC_LEARNING_RATE * decay_factor
        self.model.train(gradient_steps=update_count, batch_size=self.model.batch_size)
        self.model.target_update_interval = 1
        self.model._on_step()  # Updates the target network.
