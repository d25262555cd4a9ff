"""What a simulator back end implements, and the capabilities that it declares."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from ..plant.scenario.root_model import Scenario
from .simulator import Physics, Simulator, Timing
from .stage import SimulationStage

MIN_DESIGN_SUBSTEPS = 4  # The fewest per period that resolve the instruments' delays and lags.

PhysicsT = TypeVar("PhysicsT", bound=Physics)


class SimulatorBackend(ABC, Generic[PhysicsT]):
    integrates_rates = False  # It integrates `plant.rates`: fast, vectorized, and at any step size.
    supports_derivatives = True  # It can create a `smooth` simulator.
    # Substeps of single plants per unit of effort. Every default sample size is a share of this count.
    substep_budget = 60_000

    @abstractmethod
    def compile_physics(self, scenario: Scenario, real_instruments: bool) -> PhysicsT:
        """Called on the plant's most accurate back end. The plant's other back ends share the result."""

    @abstractmethod
    def create_simulator(
        self, physics: PhysicsT, plant_count: int, timing: Timing, smooth: bool = False
    ) -> Simulator:
        """A `smooth` simulator is for differentiation: no stiction, and each delay's output is an input."""

    @abstractmethod
    def resolve_stage(
        self, scenario: Scenario, physics: PhysicsT, stage: SimulationStage, is_rough: bool
    ) -> SimulationStage:
        """`stage` with its step and note set. `is_rough` is true for every stage but the last."""

    def select_design_step(self, scenario: Scenario, last_stage: SimulationStage) -> float:
        """The longest usable step in seconds, for searches that need speed."""
        return max(scenario.period / MIN_DESIGN_SUBSTEPS, last_stage.step_s)
