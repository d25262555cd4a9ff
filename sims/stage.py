"""One way to simulate a scenario: a simulator, a step size, an instrument level and overrides."""

from dataclasses import dataclass, field, replace

from ..plant.errors import KeyPath
from ..plant.scenario.root_model import Scenario
from ..plant.scenario.training_options import StageOptions
from .simulator import Timing


@dataclass(frozen=True)
class SimulationStage:
    name: str
    simulator: str
    step_s: float
    real_instruments: bool = True
    randomize: bool = True
    declared: StageOptions = field(default_factory=lambda: StageOptions(name="stage"))
    note: str = ""  # Why the simulator or step differs from the default or the declared one.
    held_out: bool = False  # Whether its episodes come from the held-out part of the scenario's series.
    key_path: KeyPath = ()  # Of `declared` in the scenario file, for errors.

    def compute_timing(self, scenario: Scenario, period_s: float | None = None) -> Timing:
        period_s = period_s or scenario.period
        substeps = max(1, round(period_s / self.step_s))
        return Timing(period_s / substeps, substeps, scenario.horizon_s)

    def remove_overrides(self) -> "SimulationStage":
        """For a scenario to which they have been applied."""
        return replace(self, declared=self.declared.model_copy(update={"overrides": {}}))
