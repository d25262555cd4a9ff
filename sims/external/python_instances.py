"""The user's own Python class, or a Gymnasium environment, as a plant."""

import math
import runpy
from functools import lru_cache
from typing import Any

import numpy as np

from ...plant.errors import format_unknown_name
from ...plant.parsing.field_types import format_seconds
from ...plant.scenario.root_model import Scenario
from .external_model import ExternalBackend
from .instances import SEED_KEY, ColumnNames, InstanceFactory

CLASS_NAME = "Simulator"


@lru_cache(maxsize=8)
def _run_file(path: str, content: bytes) -> dict[str, Any]:
    """`content` is part of the cache key, so that an edited file is run again."""
    return runpy.run_path(path)


class PythonBackend(ExternalBackend):
    def load_factory(self, scenario: Scenario, names: ColumnNames) -> InstanceFactory:
        path = scenario.model_path
        assert path
        simulator_class = _run_file(str(path), path.read_bytes()).get(CLASS_NAME)
        if not all(callable(getattr(simulator_class, method, None)) for method in ("reset", "step", "read")):
            expected = f"a class {CLASS_NAME} with reset(values), step(inputs, seconds) and read()"
            raise scenario.make_error(("plant", "code"), f"{path.name} needs {expected}")
        return InstanceFactory(simulator_class)  # type: ignore[arg-type]


class GymnasiumBackend(ExternalBackend):
    def load_factory(self, scenario: Scenario, names: ColumnNames) -> InstanceFactory:
        return InstanceFactory(lambda: _GymnasiumInstance(scenario, names), is_seeded=True)

    def count_default_substeps(self, scenario: Scenario, is_rough: bool) -> int:
        return 1  # An environment has a fixed step of its own.


class _GymnasiumInstance:
    """Uses only the dynamics. The scenario replaces the reward, the termination and the time limit."""

    def __init__(self, scenario: Scenario, names: ColumnNames) -> None:
        import gymnasium

        self._scenario = scenario
        self._names = names.apply_renames(scenario.plant.names)
        self._env: Any = gymnasium.make(str(scenario.plant.code).partition(":")[2]).unwrapped
        self._observation = self._env.reset(seed=0)[0]
        space = self._env.action_space
        if not isinstance(space, gymnasium.spaces.Box) or math.prod(space.shape) != len(names.inputs):
            raise ValueError(f"its actions are {space}, and must be one number for each of {[*names.inputs]}")
        if not isinstance(self._env.observation_space, gymnasium.spaces.Box):
            raise ValueError(f"its observations are {self._env.observation_space}, and must be a Box")
        self._has_joint_state = hasattr(self._env, "set_state") and hasattr(self._env, "state_vector")
        state_size = len(self._read_state())
        self._has_state = 0 < len(names.states) == state_size
        if not self._has_state and not scenario.plant.rates:
            raise ValueError(f"its state has {state_size} values; name them, in order, under `plant.states`")
        attributes = [name for name, value in vars(self._env).items() if isinstance(value, int | float)]
        self._attributes = [name for name in self._names.parameters if name in attributes]
        for name in set(self._names.parameters) - {*attributes, *self._names.optional}:
            message = format_unknown_name("attribute of the environment", name, attributes)
            raise scenario.make_error(("parameters", name), message)

    def reset(self, values: dict[str, float]) -> None:
        self._set_parameters(values)
        self._observation = self._env.reset(seed=int(values[SEED_KEY]))[0]
        self._set_parameters(values)  # The scenario's values override any that `reset` has drawn.
        if not self._has_state:
            return
        state = np.array([values[name] for name in self._names.states])
        if self._has_joint_state:
            self._env.set_state(*np.split(state, [self._env.model.nq]))
        else:
            self._env.state = state
        # Gymnasium has no public way to observe without a step. Without `_get_obs`, the state is the
        # observation.
        self._observation = self._env._get_obs() if hasattr(self._env, "_get_obs") else state

    def step(self, inputs: dict[str, float], seconds: float) -> None:
        env_step_s = getattr(self._env, "dt", self._scenario.period)
        if not math.isclose(seconds / env_step_s, round(seconds / env_step_s), rel_tol=1e-6):
            own_step, requested_step = format_seconds(env_step_s), format_seconds(seconds)
            raise ValueError(f"its step is {own_step}, which does not divide {requested_step}")
        action = np.reshape(list(inputs.values()), self._env.action_space.shape)
        for _ in range(round(seconds / env_step_s)):
            self._observation = self._env.step(action)[0]

    def read(self) -> dict[str, float]:
        reading = {f"observation{i}": value for i, value in enumerate(np.ravel(self._observation).tolist())}
        state = dict(zip(self._names.states, self._read_state(), strict=True)) if self._has_state else {}
        return reading | state

    def _set_parameters(self, values: dict[str, float]) -> None:
        for name in self._attributes:
            setattr(self._env, name, values[name])

    def _read_state(self) -> list[float]:
        state = self._env.state_vector() if self._has_joint_state else getattr(self._env, "state", ())
        return list(np.ravel(state).tolist())
