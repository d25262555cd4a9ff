"""The interface and the shared parts of the learners.

The updates are SB3's. Experience is collected here, because SB3's Python loop over the environments would
dominate the training time.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.logger import Logger

from ...deploy.control.array_backend import Floats
from ...deploy.control.controller import FEATURE_LIMIT
from ...sims.closed_loop.rl_environment import RlEnvironment
from .exploration import MAX_NOISE_STD
from .fused_adam import FusedAdam
from .torch_actors import Actor, DiscreteActor

# Values lie in [-VALUE_SCALE, 0] for any discount.
VALUE_SCALE = 10.0
CRITIC_LEARNING_RATE = 3e-3
_NOISE_CORRELATION = 0.8


class LearnerSettings(NamedTuple):
    """Hyperparameters derived from the plant."""

    horizon_periods: float  # 1 / (1 - discount).
    noise_std: list[float]
    seed: int
    device: str
    # The policy replaces the baseline. Its samples are more informative, so updates are more aggressive.
    is_direct: bool = False

    @property
    def discount(self) -> float:
        return 1 - 1 / self.horizon_periods


class Learner(Protocol):
    model: Any

    def list_optimizers(self) -> list[FusedAdam]: ...

    def run_iteration(
        self, environment: RlEnvironment, remaining_fraction: float, is_from_scratch: bool = False
    ) -> None:
        """Collects experience and updates. `remaining_fraction` falls from 1 to 0 over a stage.

        With `is_from_scratch`, the noise starts autocorrelated, to explore further, and shrinks only on a
        schedule, because a move cost would otherwise drive it to zero.
        """

    def start_stage(self) -> None: ...


def build_model(
    algorithm: type,
    policy: type,
    environment: RlEnvironment,
    actor: Actor,
    settings: LearnerSettings,
    **options: Any,
) -> Any:
    """Initializes the model as SB3 does when it loads one without an environment."""
    options["policy_kwargs"] = {"actor": actor, **options.get("policy_kwargs", {})}
    options |= {"gamma": settings.discount, "seed": settings.seed, "device": settings.device}
    model = algorithm(policy, None, _init_setup_model=False, **options)
    model.observation_space = Box(-FEATURE_LIMIT, FEATURE_LIMIT, (environment.observation_size,))
    continuous_space = Box(-1.0, 1.0, (environment.action_size,))
    model.action_space = Discrete(len(actor.gain)) if isinstance(actor, DiscreteActor) else continuous_space
    model.n_envs = environment.plant_batch.plant_count
    model._setup_model()
    model.set_logger(Logger(None, []))
    # SB3 would overwrite the actor's and the critic's learning rates with a single one.
    model._update_learning_rate = lambda _: None
    return model


def scale_reward(reward: Any, failed: Any, settings: LearnerSettings) -> Any:
    """Scales to `VALUE_SCALE`. A failure gets the discounted return of a permanent reward of -1."""
    return VALUE_SCALE * np.where(failed, -1.0, reward / settings.horizon_periods)


class ExplorationNoise:
    """Standard normal AR(1) noise, independent between environments."""

    def __init__(self, environment: RlEnvironment, settings: LearnerSettings) -> None:
        self.generator = np.random.default_rng(settings.seed)
        # Correlated only if the plant tolerates the maximum noise.
        self._max_correlation = _NOISE_CORRELATION * (max(settings.noise_std) >= MAX_NOISE_STD)
        self._correlation = 0.0
        self._previous = np.zeros((environment.plant_batch.plant_count, environment.action_size), np.float32)

    def update_correlation(self, remaining_fraction: float, is_from_scratch: bool) -> None:
        ramp = min(max(3 * remaining_fraction - 1.5, 0), 1)
        self._correlation = self._max_correlation * is_from_scratch * ramp

    def sample_noise(self, step_count: int) -> Floats:
        noise = self.generator.standard_normal((step_count, *self._previous.shape), dtype=np.float32)
        innovation_gain = (1 - self._correlation**2) ** 0.5
        for row in noise if self._correlation else ():
            self._previous = row[:] = self._correlation * self._previous + innovation_gain * row
        return noise
