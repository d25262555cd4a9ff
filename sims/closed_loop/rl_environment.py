"""The control problem as a learner sees it: features in, a residual action out, and a shaped reward."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...deploy.control.array_backend import Array, Floats
from ...deploy.control.control_laws import LawSpec
from ...deploy.control.controller import FEATURE_LIMIT, Controller, Observation, ResidualPolicySpec
from ...deploy.control.limiter import Limiter
from ...deploy.control.signal_spec import SignalSpec
from ...plant.parsing.base_model import SectionModel
from ..simulator import Doubles, Flags
from .expected_cost import ExpectedCost
from .limit_penalty import LIMIT_MARGIN, REWARD_EXCESS_WEIGHT
from .numpy_backend import SIMULATION
from .plant_batch import PlantBatch
from .plant_step import PlantState
from .setpoint_jumps import JumpDetector

# (observation, noise) -> (action, what to record). It must be pure, and keep its weights in NumPy arrays.
ActionSampler = Callable[[Array, Array], tuple[Array, Array]]
_STAGGER_GROUP_COUNT = 8
_MAX_CHUNK_PERIODS = 16  # Compiled plants run this many periods between resets.
_FIELDS = ("cost", "cost_terms", "excess", "tripped", "diverged", "setpoint", "changed", "disturbances")


class RlEnvironmentSpec(SectionModel):
    """The same in every stage, so that networks carry over."""

    interface: SignalSpec
    baseline: LawSpec
    trim: ResidualPolicySpec
    privileged: dict[str, tuple[float, float]] = {}  # The critic's own inputs: mean and scale, by name.
    # The minimum per step of the user's `costs`. The two sizes below are measured from it.
    cost_floor: float = 0.0
    usual_cost: float = 1.0
    large_cost: float = 1.0
    expected_cost: ExpectedCost | None = None


class Transitions(NamedTuple):
    """Arrays are [periods, plants, ...]."""

    observation: Floats
    action: Array  # As the sampler recorded it.
    reward: Floats  # In (-1, 1). A failure is worth -1 in every later period, which the learner must add.
    failed: Flags
    timed_out: Flags  # Never together with `failed`.
    next_observation: Floats  # Before any reset.
    cost: Doubles
    user_cost: Doubles
    jumped: Flags  # A setpoint jumped, within the episode.
    is_repeated: Flags  # The plant has failed and awaits its reset, so the row repeats that failure.


def _pass_action(observation: Array, action: Array) -> tuple[Array, Array]:
    return action, action


class RlAgent:
    """Observations are the actor's features, followed by the critic's privileged inputs."""

    is_pure = True

    def __init__(self, spec: RlEnvironmentSpec, plant_batch: PlantBatch) -> None:
        self.controller = Controller(spec.interface, spec.baseline, spec.trim)
        self.sampler: ActionSampler = _pass_action
        self._backend, self._limiter = SIMULATION, Limiter(spec.interface)
        self._limit = FEATURE_LIMIT if spec.trim.scale else np.inf
        # A stage's overrides may remove an input, which then reads 0.
        names = list_privileged_names(plant_batch)
        self._columns = tuple(names.index(name) if name in names else 0 for name in spec.privileged)
        self._mean, scale = np.reshape(list(spec.privileged.values()), (-1, 2)).T
        self._inverse_scale = [name in names for name in spec.privileged] / scale

    def compute_observation(self, state: PlantState, memory: Array) -> tuple[Observation, Array]:
        backend, actuators = self._backend, state.actuators
        half_step = self.controller.compute_observation(state.measured, state.setpoint, state.applied, memory)
        observation = half_step.features
        if self._columns:
            delivered = state.inputs[:, : state.applied.shape[1]]
            parts = [state.parameters, state.simulator.state, delivered, state.disturbances]
            parts += [actuators.get_setting("delay"), actuators.get_setting("lag"), state.errors]
            values = (
                backend.join_columns(parts)[:, np.array(self._columns)] - self._mean
            ) * self._inverse_scale
            values = backend.clip(values, -self._limit, self._limit).astype(np.float32)
            observation = backend.join_columns([observation, values])
        return half_step, backend.xp.where(state.diverged[:, None], 0, observation)

    def select_command(
        self, state: PlantState, memory: Array, agent_inputs: Any
    ) -> tuple[Array, Any, Array, Any]:
        """`agent_inputs` is the sampler's noise, and the context for the dynamics."""
        half_step, observation = self.compute_observation(state, memory)
        action, record = self.sampler(observation, agent_inputs[0])
        command, memory = self.controller.apply_action(half_step, action, np.ones((1, 1), np.float32))
        return self._limiter(command, state.applied), agent_inputs[1], memory, (observation, record)


class RlEnvironment:
    def __init__(self, spec: RlEnvironmentSpec, plant_batch: PlantBatch, autoreset: bool = True) -> None:
        self.spec, self.plant_batch, self._autoreset = spec, plant_batch, autoreset
        self._agent = RlAgent(spec, plant_batch)
        self.feature_count = self._agent.controller.network_input_size
        self.observation_size = self.feature_count + len(spec.privileged)
        self.action_size = len(spec.interface.actuators)
        self.restart_episodes()

    @property
    def observation(self) -> Floats:
        with np.errstate(all="ignore"):
            return np.asarray(self._agent.compute_observation(self.plant_batch.state, self._memory)[1])

    def restart_episodes(self, stagger: bool = False) -> None:
        """Start from the batch's current state. `stagger` ends the first episodes at different times."""
        count, scenario = self.plant_batch.plant_count, self.plant_batch.scenario
        self._memory = np.zeros((count, self._agent.controller.memory_size), dtype=np.float32)
        groups = np.arange(count) % _STAGGER_GROUP_COUNT * stagger
        self._ages = groups * (scenario.episode_step_count // _STAGGER_GROUP_COUNT)
        self._jumps = JumpDetector(scenario)

    def reset(self, mask: Flags) -> None:
        """Start a new episode for the plants in `mask`."""
        if mask.any():
            self.plant_batch.reset(mask)
            self._memory, self._ages = np.where(mask[:, None], 0, self._memory), self._ages * ~mask

    def collect_transitions(self, noise: Floats, sampler: ActionSampler | None = None) -> Transitions:
        """One period per row of `noise`. With no `sampler`, its rows are the actions."""
        self._agent.sampler = sampler or _pass_action
        noise = noise if sampler else np.clip(noise, -1, 1)
        max_length = _MAX_CHUNK_PERIODS if self.plant_batch.integrator else 1
        while max_length > max(self.plant_batch.scenario.episode_step_count / 8, 1):
            max_length //= 2
        chunks = noise.astype(np.float32).reshape(-1, math.gcd(len(noise), max_length), *noise.shape[1:])
        return Transitions(*map(np.concatenate, zip(*map(self._collect_chunk, chunks), strict=True)))

    def _collect_chunk(self, noise: Floats) -> Transitions:
        spec, plant_batch, scenario = self.spec, self.plant_batch, self.plant_batch.scenario
        self._memory, rows, (observation, action) = plant_batch.run(
            self._agent, self._memory, plant_batch.sample_inputs(len(noise)), _FIELDS, (noise, None)
        )
        cost, terms, excess, tripped, diverged = (rows[name][1:] for name in _FIELDS[:5])
        cost, failed = np.where(diverged, spec.cost_floor, cost), tripped | diverged
        expected = (
            spec.expected_cost(scenario, rows["disturbances"][:-1]) if spec.expected_cost else spec.cost_floor
        )
        penalty = REWARD_EXCESS_WEIGHT * spec.usual_cost * excess / LIMIT_MARGIN
        # Bounded, so that one bad episode cannot dominate the critic, and ending early never pays.
        relative_cost = np.where(failed, 0, cost - expected + penalty) / spec.large_cost
        reward = np.where(failed, -1, -relative_cost / (1 + np.abs(relative_cost))).astype(np.float32)
        self._ages = self._ages + len(noise)
        has_failed, timed_out = np.logical_or.accumulate(failed), np.zeros_like(failed)
        timed_out[-1] = (self._ages >= scenario.episode_step_count) & ~has_failed[-1]
        jumped = self._jumps.detect_jumps(rows["setpoint"], rows["changed"]) & ~failed & ~timed_out
        next_observation = np.concatenate([observation[1:], self.observation[None]])
        user_cost = np.where(diverged, np.nan, terms[..., plant_batch.cost.cost_columns].sum(axis=-1))
        columns = [observation, action, reward, failed, timed_out, next_observation, cost, user_cost, jumped]
        is_repeated = np.zeros_like(failed)
        is_repeated[1:] = has_failed[:-1]
        if is_repeated.any():
            sources = np.where(is_repeated, failed.argmax(axis=0), np.arange(len(noise))[:, None])
            columns = [values[sources, np.arange(plant_batch.plant_count)] for values in columns]
        if self._autoreset:
            self.reset(has_failed[-1] | timed_out[-1])
        return Transitions._make([*columns, is_repeated])


def list_privileged_names(plant_batch: PlantBatch) -> list[str]:
    scenario = plant_batch.scenario
    names = [f"parameter {name}" for name in plant_batch.physics.nominal]
    names += [f"state {name}" for name in plant_batch.physics.starts]
    names += [f"delivered {name}" for name in scenario.actuators]
    names += [f"disturbance {name}" for name in scenario.disturbances]
    names += [f"{key} of actuator {name}" for key in ("delay", "lag") for name in scenario.actuators]
    return names + [f"error of {name}" for name in scenario.goals]
