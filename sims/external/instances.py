"""The interface of one instance of external code, and the simulator for a batch of instances."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import numpy as np

from ...plant.errors import InputError, format_unknown_name
from ...plant.scenario.root_model import Scenario
from ..simulator import DIVERGENCE_THRESHOLD, Doubles, Flags, Ids, Timing

SEED_KEY = "#seed"  # Cannot clash with a name in a scenario.


class ModelInstance(Protocol):
    def reset(self, values: dict[str, float]) -> None:
        """`values` holds the parameters, the start state and the first inputs."""

    def step(self, inputs: dict[str, float], seconds: float) -> None:
        """Raises ArithmeticError if the plant diverges."""

    def read(self) -> Mapping[str, float]: ...


class ColumnNames(NamedTuple):
    """The names of the simulator's columns."""

    parameters: Sequence[str]
    states: Sequence[str]
    inputs: Sequence[str]
    variables: Sequence[str]
    optional: Sequence[str]  # Names in `plant.rates` that the code may lack.

    def apply_renames(self, names: Mapping[str, str]) -> "ColumnNames":
        return ColumnNames(*([names.get(name, name) for name in group] for group in self))


class InstanceFactory(NamedTuple):
    create_instance: Callable[[], ModelInstance]
    notes: Sequence[str] = ()
    is_seeded: bool = False  # Whether `reset` takes the episode's seed, under SEED_KEY.


@contextmanager
def translate_code_errors(scenario: Scenario) -> Iterator[None]:
    """Converts an exception in the user's code to an InputError that names its file and line."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(scenario.model_path)]
        cause = f"{scenario.plant.code}{lines[-1] if lines else ''}: {type(error).__name__}: {error}"
        raise scenario.make_error(("plant", "code"), cause) from error


class InstanceSimulator:
    def __init__(
        self,
        scenario: Scenario,
        factory: InstanceFactory,
        names: ColumnNames,
        plant_count: int,
        timing: Timing,
    ) -> None:
        self._scenario, self._timing = scenario, timing
        code_names = names.apply_renames(scenario.plant.names)
        self._names, self._read_names = code_names, [*code_names.states, *code_names.variables]
        self._values = np.zeros((plant_count, len(self._read_names)))
        self.diverged = np.zeros(plant_count, dtype=bool)
        self._is_seeded = factory.is_seeded
        self.seeds = np.zeros(plant_count)  # The seed of each plant's next episode.
        with translate_code_errors(scenario):
            self._instances = [factory.create_instance() for _ in range(plant_count)]

    @property
    def state(self) -> Doubles:
        return self._values[:, : len(self._names.states)].copy()

    def reset(self, ids: Ids, parameters: Doubles, state: Doubles, inputs: Doubles) -> None:
        names = self._names
        self._values[ids, : len(names.states)] = state = np.nan_to_num(state)
        self.diverged[ids] = False
        keys = [*names.parameters, *names.states, *names.inputs]
        with translate_code_errors(self._scenario):
            for plant, row in zip(ids.tolist(), np.hstack([parameters, state, inputs]).tolist(), strict=True):
                seed = {SEED_KEY: self.seeds[plant]} if self._is_seeded else {}
                try:
                    self._instances[plant].reset(dict(zip(keys, row, strict=True)) | seed)
                    self._read_instance(plant)
                except ArithmeticError:
                    self.diverged[plant] = True

    def step(self, inputs: Doubles, trace: bool = False, braking: Flags | None = None) -> Doubles:
        timing, names = self._timing, self._names
        traced = np.zeros((len(inputs), timing.substeps if trace else 1, len(names.variables)))
        with translate_code_errors(self._scenario):
            for plant in np.flatnonzero(~self.diverged).tolist():
                series = [dict(zip(names.inputs, row, strict=True)) for row in inputs[plant].tolist()]
                try:
                    for substep in range(timing.substeps):
                        self._instances[plant].step(series[substep % len(series)], timing.step_s)
                        if trace or substep == timing.substeps - 1:
                            self._read_instance(plant)
                            traced[plant, substep * trace] = self._values[plant, len(names.states) :]
                except ArithmeticError:
                    self.diverged[plant] = True
        return traced

    def read(self) -> Doubles:
        return self._values[:, len(self._names.states) :].copy()

    def _read_instance(self, plant: int) -> None:
        reading = self._instances[plant].read()
        row = self._values[plant].tolist()
        for column, name in enumerate(self._read_names):
            if name in reading:
                row[column] = float(reading[name])
            elif name not in self._names.optional or (name in self._names.variables and "#" not in name):
                problem = f"{self._scenario.plant.code}: {format_unknown_name('output', name, reading)}"
                raise self._scenario.make_error(("plant", "code"), f"{problem}. `plant.names` can rename it")
        if not all(abs(value) < DIVERGENCE_THRESHOLD for value in row):
            raise FloatingPointError
        self._values[plant] = row
