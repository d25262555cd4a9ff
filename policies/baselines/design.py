"""What a baseline's module receives, and what it returns to the search that tunes it."""

import math
from pkgutil import resolve_name
from typing import NamedTuple, Protocol

from ...deploy.control.control_laws import ExpressionLawSpec, LawSpec, TunedLawSpec
from ...plant.scenario.baseline_registry import BASELINES, list_baselines
from ...plant.scenario.root_model import Scenario
from ...plant.scenario.training_options import ClassicalOptions
from ...sims.stage import SimulationStage
from .linear_plant import LinearPlant

# Settings scaled so that a change of 1 is a large one. Most are logarithms.
TuningParameters = dict[str, float]


class DesignRequest(NamedTuple):
    scenario: Scenario
    stage: SimulationStage
    declared: ClassicalOptions  # The scenario's `baseline` or `fallback` section.
    plant: LinearPlant  # Linearized at `declared.at`.
    seed: int


class Design(Protocol):
    def get_initial_guesses(self) -> list[TuningParameters]:
        """Widely spaced starting points for the search. Omitted parameters take their defaults."""

    def build_law(self, tuning: TuningParameters) -> TunedLawSpec:
        """Also inserts the default of every tuning parameter that it reads and that is missing."""


def build_designs(request: DesignRequest) -> list[Design] | LawSpec:
    """The designs to tune, or the law itself if the scenario fixes every setting."""
    if request.declared.type != "auto":
        declared: list[Design] | LawSpec = resolve_name(BASELINES[request.declared.type].builder_path)(
            request
        )
        return declared
    entries = [BASELINES[name] for name in list_baselines(request.scenario.has_discrete_actuators)]
    return [
        design for entry in entries if entry.is_auto for design in resolve_name(entry.builder_path)(request)
    ]


def build_expression_law(request: DesignRequest) -> LawSpec:
    return ExpressionLawSpec(commands=request.declared.commands)


def decode_positive(tuning: TuningParameters, name: str, default: float) -> float:
    """A setting that is tuned as a logarithm. Inserts `default` if `name` is missing."""
    return math.exp(tuning.setdefault(name, default))
