"""Builds the learners that `plant/scenario/algorithm_registry.py` lists."""

from functools import partial
from pkgutil import resolve_name

from sb3_contrib import QRDQN, TRPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, TD3

from ...plant.scenario.algorithm_registry import ALGORITHMS
from ...sims.closed_loop.rl_environment import RlEnvironment
from .learner import Learner, LearnerSettings
from .off_policy import DqnLearner, OffPolicyLearner
from .on_policy import TARGET_KL, OnPolicyLearner
from .sb3_policies import DuelingDqnPolicy, QuantilePolicy
from .torch_actors import Actor


def build_learner(name: str, environment: RlEnvironment, actor: Actor, settings: LearnerSettings) -> Learner:
    learner: Learner = resolve_name(ALGORITHMS[name].builder_path)(environment, actor, settings)
    return learner


def build_td3(environment: RlEnvironment, actor: Actor, settings: LearnerSettings) -> Learner:
    noise = min(settings.noise_std) / 2
    return OffPolicyLearner(
        TD3, environment, actor, settings, target_policy_noise=noise, target_noise_clip=2 * noise
    )


build_ppo = partial(OnPolicyLearner, PPO, n_epochs=2, max_grad_norm=1.0)
build_recurrent_ppo = partial(OnPolicyLearner, RecurrentPPO, **build_ppo.keywords)
build_trpo = partial(
    OnPolicyLearner, TRPO, n_critic_updates=2, target_kl=TARGET_KL, cg_max_steps=8, sub_sampling_factor=2
)
build_a2c = partial(
    OnPolicyLearner, A2C, sample_count=4096, minibatch_count=None, normalize_advantage=True, max_grad_norm=1.0
)
build_ddpg = partial(OffPolicyLearner, DDPG)
build_dqn = partial(DqnLearner, DQN, policy=DuelingDqnPolicy, tau=0.5)
build_qrdqn = partial(DqnLearner, QRDQN, policy=QuantilePolicy, tau=0.5)
