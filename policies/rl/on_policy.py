"""On-policy learners: PPO, recurrent PPO, TRPO and A2C."""

from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.special import log_softmax

from ...sims.closed_loop.rl_environment import RlEnvironment
from .action_samplers import sample_choice, sample_gaussian
from .fused_adam import FusedAdam
from .learner import CRITIC_LEARNING_RATE, ExplorationNoise, LearnerSettings, build_model, scale_reward
from .sb3_policies import RecurrentPolicy, StochasticPolicy
from .torch_actors import Actor, DiscreteActor, RecurrentActor

TARGET_KL = 0.02
_DIRECT_BATCH_DIVISOR = 4
# A switching action's return is delayed, and a saturated softmax stops exploring.
_DISCRETE_GAE_LAMBDA, _DISCRETE_ENTROPY_WEIGHT = 0.9, 0.02


class OnPolicyLearner:
    def __init__(
        self,
        algorithm: type,
        environment: RlEnvironment,
        actor: Actor,
        settings: LearnerSettings,
        sample_count: int = 16384,
        minibatch_count: int | None = 8,
        **options: Any,
    ) -> None:
        """Each iteration collects `sample_count` samples. `minibatch_count` is None for full batches."""
        self._settings, self._actor = settings, actor
        self._noise = ExplorationNoise(environment, settings)
        self._learning_rate = 1e-3
        plant_count = environment.plant_batch.plant_count
        sample_count //= _DIRECT_BATCH_DIVISOR if settings.is_direct else 1
        step_count = 16 * max(1, sample_count // plant_count // 16)
        if minibatch_count:
            options["batch_size"] = max(2, step_count * plant_count // minibatch_count)
        self.model = build_model(
            algorithm,
            RecurrentPolicy if isinstance(actor, RecurrentActor) else StochasticPolicy,
            environment,
            actor,
            settings,
            n_steps=step_count,
            gae_lambda=_DISCRETE_GAE_LAMBDA if isinstance(actor, DiscreteActor) else 0.8,
            policy_kwargs={"exploration": settings.noise_std},
            **options,
        )

    def list_optimizers(self) -> list[FusedAdam]:
        return [self.model.policy.optimizer]

    def start_stage(self) -> None:
        pass

    def run_iteration(
        self, environment: RlEnvironment, remaining_fraction: float, is_from_scratch: bool = False
    ) -> None:
        self._noise.update_correlation(remaining_fraction, is_from_scratch)
        decay_factor = 0.2 + 0.8 * remaining_fraction
        if isinstance(self._actor, DiscreteActor):
            self.model.ent_coef = _DISCRETE_ENTROPY_WEIGHT * remaining_fraction
        elif is_from_scratch:
            log_std = self.model.policy.log_std.data
            log_std.clamp_(min=(log_std.new_tensor(self._settings.noise_std) * decay_factor).log())
        self.collect_experience(environment)
        for group, rate in zip(
            self.model.policy.optimizer.param_groups, (self._learning_rate, CRITIC_LEARNING_RATE), strict=True
        ):
            group["lr"] = rate
        self.model.train()
        if (kl_divergence := self.model.logger.name_to_value.get("train/approx_kl")) is None:
            self._learning_rate = 1e-3 * decay_factor
            return
        # Adapt the learning rate to a KL target that decays over the stage.
        kl_divergence /= TARGET_KL * decay_factor
        self._learning_rate = float(
            np.clip(self._learning_rate * np.clip(max(kl_divergence, 1e-9) ** -0.5, 0.6, 1.3), 1e-5, 5e-3)
        )

    def collect_experience(self, environment: RlEnvironment) -> None:
        model, buffer, actor = self.model, self.model.rollout_buffer, self._actor
        network = actor.get_network()
        buffer.reset()
        if isinstance(actor, DiscreteActor):
            noise: Any = self._noise.generator.gumbel(size=(*buffer.rewards.shape, len(actor.gain)))
            rows = environment.collect_transitions(noise, partial(sample_choice, network))
            log_probabilities = log_softmax(network.compute_scores(rows.observation), axis=-1)
            buffer.actions[:] = indices = rows.action[..., None]
            buffer.log_probs[:] = np.take_along_axis(log_probabilities, indices, axis=-1)[..., 0]
        else:
            noise_std = model.policy.log_std.detach().exp().cpu().numpy()
            noise = self._noise.sample_noise(buffer.buffer_size)
            rows = environment.collect_transitions(noise_std * noise, partial(sample_gaussian, network))
            buffer.actions[:] = rows.action
            buffer.log_probs[:] = -(0.5 * noise**2 + np.log(noise_std * np.sqrt(2 * np.pi))).sum(axis=-1)
            for step, plant in np.argwhere(rows.is_repeated):
                buffer.log_probs[step, plant] = buffer.log_probs[step - 1, plant]
        buffer.observations[:] = rows.observation
        buffer.values[:] = self._predict_values(rows.observation)
        buffer.rewards[:] = scale_reward(rows.reward, rows.failed, self._settings)
        buffer.rewards[rows.timed_out] += model.gamma * self._predict_values(
            rows.next_observation[rows.timed_out]
        )
        # No action causes a setpoint's jump or a repeated row, so these get no advantage and end a return.
        is_neutral = rows.jumped | rows.is_repeated
        buffer.rewards[is_neutral] = buffer.values[is_neutral]
        ended = rows.failed | rows.timed_out | is_neutral
        buffer.episode_starts[1:] = ended[:-1]
        last_values = torch.from_numpy(self._predict_values(rows.next_observation[-1]))
        buffer.compute_returns_and_advantage(last_values, ended[-1])
        buffer.pos, buffer.full = buffer.buffer_size, True
        model.num_timesteps += buffer.rewards.size

    @torch.no_grad()
    def _predict_values(self, observations: Any) -> Any:
        tensor = torch.from_numpy(observations).to(self.model.device).flatten(0, -2)
        return self.model.policy.predict_values(tensor).cpu().numpy().reshape(observations.shape[:-1])
