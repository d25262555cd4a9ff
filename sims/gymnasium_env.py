"""Any scenario as a Gymnasium `Env` or `VectorEnv`.

An action in [-1, 1] spans each actuator's range, and passes the same handover and limiter as a policy's
command. The reward lies in (0, 1] and falls as the cost rises. A trip earns 0, so ending early never pays.
"""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ..deploy.control.array_backend import Floats
from ..deploy.control.control_laws import ExpressionLawSpec
from ..deploy.control.controller import FEATURE_LIMIT, ResidualPolicySpec
from ..deploy.control.features import FeatureSpec
from ..deploy.control.signal_spec import SignalSpec
from ..plant.errors import InputError, format_unknown_name
from ..plant.expressions import Expression
from ..plant.parsing.field_types import compute_midpoint
from ..plant.scenario.loader import load_scenario
from ..plant.scenario.root_model import Scenario
from .closed_loop.normalization import calibrate_normalization
from .closed_loop.plant_batch import PlantBatch
from .closed_loop.rl_environment import RlEnvironment, RlEnvironmentSpec, Transitions
from .simulator import Doubles
from .stage_resolver import resolve_stages


def _build_environment(source: str | Path | Scenario, stage: str | None, plant_count: int) -> RlEnvironment:
    scenario = load_scenario(source)
    scenario.require_goals()
    stages = {item.name: item for item in resolve_stages(scenario)}
    last_stage = list(stages.values())[-1]
    if stage and stage not in stages:
        raise InputError(format_unknown_name("stage", stage, stages))
    actuators = scenario.actuators
    starts = {name: Expression.parse(compute_midpoint(actuators[name].start_range)) for name in actuators}
    features = FeatureSpec.derive_from_settling_time(scenario.episode_step_count / 5)
    spec = RlEnvironmentSpec(
        interface=SignalSpec.from_scenario(scenario),
        baseline=ExpressionLawSpec(commands=starts),
        trim=ResidualPolicySpec(authority=[1.0] * len(actuators), features=features),
    )
    calibration_batch = PlantBatch(scenario, last_stage, 32, seed=0)
    spec = calibrate_normalization(spec, calibration_batch, np.full(len(actuators), 0.5), privileged=False)
    plant_batch = PlantBatch(scenario, stages[stage] if stage else last_stage, plant_count, seed=None)
    return RlEnvironment(spec, plant_batch, autoreset=False)


def _build_spaces(environment: RlEnvironment) -> tuple[Box[Any], Box[Any]]:
    observation_space = Box(-FEATURE_LIMIT, FEATURE_LIMIT, (environment.observation_size,))
    return observation_space, Box(-1.0, 1.0, (environment.action_size,))


def _restart_episodes(environment: RlEnvironment, generator: np.random.Generator) -> Floats:
    environment.plant_batch.reseed(int(generator.integers(2**63)))
    environment.restart_episodes()
    return environment.observation


def _step_once(environment: RlEnvironment, actions: Floats) -> Transitions:
    actions = np.reshape(actions, (1, environment.plant_batch.plant_count, environment.action_size))
    return Transitions(*(rows[0] for rows in environment.collect_transitions(actions)))


def _compute_reward(environment: RlEnvironment, transition: Transitions) -> Doubles:
    """Maps `transition.reward` to (0, 1]. It is in (-1, 0], or (-1, 1) with `costs` or `stores`."""
    scenario = environment.plant_batch.scenario
    reward = (1.0 + transition.reward.astype(float)) / (2 if scenario.costs or scenario.stores else 1)
    return np.where(transition.failed, 0, np.maximum(reward, np.finfo(np.float32).tiny))


class ScenarioEnv(gymnasium.Env[Floats, Floats]):
    """`stage` defaults to the last one. `info["cost"]` is the scenario's own cost of the step."""

    def __init__(self, scenario: str | Path | Scenario, stage: str | None = None) -> None:
        self._environment = _build_environment(scenario, stage, 1)
        self.observation_space, self.action_space = _build_spaces(self._environment)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Floats, dict[str, Any]]:
        super().reset(seed=seed)
        return _restart_episodes(self._environment, self.np_random)[0], {}

    def step(self, action: Floats) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        transition = _step_once(self._environment, action)
        reward = float(_compute_reward(self._environment, transition)[0])
        terminated, truncated = bool(transition.failed[0]), bool(transition.timed_out[0])
        info = {"cost": float(transition.cost[0])}
        return transition.next_observation[0], reward, terminated, truncated, info


class ScenarioVectorEnv(VectorEnv[Floats, Floats, Any]):
    """Natively batched, with Gymnasium's three autoreset modes and its `reset_mask` option."""

    def __init__(
        self,
        scenario: str | Path | Scenario,
        num_envs: int,
        stage: str | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    ) -> None:
        self._autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = {"autoreset_mode": self._autoreset_mode}
        self._environment = _build_environment(scenario, stage, num_envs)
        self._needs_reset = np.zeros(num_envs, dtype=bool)
        self.num_envs = num_envs
        self.single_observation_space, self.single_action_space = _build_spaces(self._environment)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Floats, dict[str, Any]]:
        super().reset(seed=seed)
        mask = (options or {}).get("reset_mask")
        if mask is None:
            self._needs_reset[:] = False
            return _restart_episodes(self._environment, self.np_random), {}
        mask = np.asarray(mask)
        if mask.dtype != bool or mask.shape != (self.num_envs,):
            expected = f"dtype bool and shape ({self.num_envs},)"
            raise ValueError(f"reset_mask must have {expected}, got {mask.dtype} and {mask.shape}")
        if seed is not None:
            self._environment.plant_batch.reseed_future_episodes(int(self.np_random.integers(2**63)))
        self._environment.reset(mask)
        self._needs_reset[mask] = False
        return self._environment.observation, {}

    def step(self, actions: Floats) -> tuple[Floats, Any, Any, Any, dict[str, Any]]:
        environment, running = self._environment, ~self._needs_reset
        if self._autoreset_mode == AutoresetMode.DISABLED and not running.all():
            raise ResetNeeded(f"environments {np.flatnonzero(~running).tolist()} have ended and need a reset")
        transition = _step_once(environment, actions)
        terminated, truncated = transition.failed & running, transition.timed_out & running
        ended = terminated | truncated
        info: dict[str, Any] = {"cost": np.where(running, transition.cost, 0), "_cost": running}
        is_reset = ended if self._autoreset_mode == AutoresetMode.SAME_STEP else ~running
        environment.reset(is_reset)
        if self._autoreset_mode != AutoresetMode.SAME_STEP:
            self._needs_reset = ended
        elif ended.any():
            final_info = {"cost": np.where(ended, transition.cost, 0), "_cost": ended}
            info |= {"final_obs": transition.next_observation, "final_info": final_info}
            info |= {"_final_obs": ended, "_final_info": ended}
        observation = environment.observation if is_reset.any() else transition.next_observation
        reward = np.where(running, _compute_reward(environment, transition), 0)
        return observation, reward, terminated, truncated, info
