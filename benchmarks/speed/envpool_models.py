"""Unmodified SB3 or SBX with the hyperparameters of Bumpless, on EnvPool's environments."""

import envpool
import numpy as np
import torch
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize


class EnvPoolVecEnv(DummyVecEnv):
    def __init__(self, environment_id, environment_count, seed):
        self._pool = envpool.make_gymnasium(
            environment_id, num_envs=environment_count, seed=seed, num_threads=1
        )
        self.num_envs, self.render_mode = environment_count, None
        self.observation_space, self.action_space = self._pool.observation_space, self._pool.action_space

    def seed(self, seed=None):
        pass

    def reset(self):
        return self._pool.reset()[0]

    def step_wait(self):
        observations, rewards, terminated, truncated, _ = self._pool.step(self.actions)
        infos, done_indices = [{}] * self.num_envs, np.flatnonzero(terminated | truncated)
        for index in done_indices:
            terminal_observation, is_timeout = (
                observations[index].copy(),
                truncated[index] and not terminated[index],
            )
            infos[index] = {"terminal_observation": terminal_observation, "TimeLimit.truncated": is_timeout}
        if len(done_indices):
            observations = observations.copy()
            initial_observations, info = self._pool.reset(done_indices.astype(np.int32))
            observations[info["env_id"]] = initial_observations
        return observations, rewards, terminated | truncated, infos


def build_envpool_model(library, algorithm, task, seed):
    """With the hyperparameters that Bumpless uses for a policy with no baseline."""
    exploration, gamma = task.exploration, 1 - 1 / task.horizon_periods
    pool = EnvPoolVecEnv(task.environment_id, 128 if algorithm == "ddpg" else 256, seed)
    network = {"net_arch": [64, 64]}
    on_policy = {"n_steps": 16, "batch_size": 512, "gae_lambda": 0.8, "learning_rate": 3e-3}
    noise = NormalActionNoise(np.zeros(pool.action_space.shape), 2 * exploration)
    options = {
        "ppo": on_policy | {"n_epochs": 2, "max_grad_norm": 1.0},
        "trpo": on_policy
        | {"n_critic_updates": 2, "target_kl": 0.02, "cg_max_steps": 8, "sub_sampling_factor": 2},
        "ddpg": {"buffer_size": 300_000, "batch_size": 256, "tau": 0.03, "n_steps": 5, "learning_rate": 2e-3}
        | {"train_freq": 16, "gradient_steps": 32, "learning_starts": 2048, "action_noise": noise},
    }[algorithm]
    if algorithm != "ddpg":
        network["log_std_init"] = float(np.log(exploration))
        pool = VecNormalize(pool, gamma=gamma)
    if library.__name__ == "sbx":
        import flax

        network["activation_fn"] = flax.linen.relu
    else:
        network["activation_fn"] = torch.nn.ReLU
    return getattr(library, algorithm.upper())(
        "MlpPolicy", pool, gamma=gamma, policy_kwargs=network, seed=seed, **options
    )
