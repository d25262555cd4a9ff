"""The interfaces of a plant's physics and of its simulators. They exclude goals, noise and rewards."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from ..plant.errors import KeyValidationError
from ..plant.parsing.field_types import Span, compute_midpoint
from ..plant.scenario.root_model import Scenario
from ..plant.scenario.validation import sort_definitions

Doubles = NDArray[np.float64]
Flags = NDArray[np.bool_]
Ids = NDArray[np.intp]

DIVERGENCE_THRESHOLD = 1e10


class Simulator(Protocol):
    """A batch of plants. Columns are in the order of the `Physics` that it was created from."""

    @property
    def diverged(self) -> Flags:
        """[plants]. Set until the plant is reset; its readings stay finite but are invalid."""

    @property
    def state(self) -> Doubles:
        """[plants, states]"""

    def reset(self, ids: Ids, parameters: Doubles, state: Doubles, inputs: Doubles) -> None:
        """Reset the plants `ids`, with `inputs` as the input history. NaN states start at steady state."""

    def step(self, inputs: Doubles, trace: bool = False, braking: Flags | None = None) -> Doubles:
        """Advance one period on inputs [plants, substeps, inputs], or [plants, 1, inputs] to hold them.

        Returns the variables as [plants, 1, variables], or after every substep with `trace`.
        """

    def read(self) -> Doubles:
        """[plants, variables]"""


@runtime_checkable
class SeededSimulator(Protocol):
    """A simulator whose plants have their own random number generators."""

    seeds: Doubles  # [plants]: the seed of each plant's next episode.


@dataclass(frozen=True)
class Timing:
    step_s: float
    substeps: int
    max_delay_s: float  # The longest transport delay that must be buffered.


class Physics:
    """A scenario's plant, compiled. Its inputs are the actuators, then the disturbances, in their units."""

    def __init__(self, scenario: Scenario, model_values: dict[str, float] | None = None) -> None:
        """`model_values` are a model file's values, for the parameters that declare no `value`."""
        self._scenario, define = scenario, scenario.plant.define
        self.nominal: dict[str, float] = {}  # By parameter.
        self.bounds: dict[str, Span] = {}  # By parameter.
        for name, parameter in scenario.parameters.items():
            value = (model_values or {}).get(name) if parameter.value is None else parameter.value
            self.nominal[name] = compute_midpoint(parameter.compute_bounds(0.0)) if value is None else value
            try:
                self.bounds[name] = parameter.compute_bounds(self.nominal[name])
            except KeyValidationError as error:
                raise scenario.make_error(("parameters", name, *error.path), str(error)) from None
        self.starts = scenario.plant.start_values  # By state.
        self.variables: list[str] = []
        # Not simulated: the caller evaluates them, in this order.
        self.definitions = {name: define[name] for name in sort_definitions(define)}
        self.delays: list[str] = []  # Transport delays, with the variables NAME, NAME.source and NAME.time.

    def get_unit(self, name: str) -> str:
        """The unit of a variable or parameter, or "" if its value needs no conversion."""
        return ""
