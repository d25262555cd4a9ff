"""The step budget of each training stage, and each phase's share of the progress display."""

from typing import NamedTuple

from ...plant.scenario.algorithm_registry import ALGORITHMS
from ...plant.scenario.root_model import Scenario
from ...sims.stage import SimulationStage
from ..sample_sizes import count_periods

# With a polish to follow, a stage only has to give it a start. Otherwise the algorithm does all the learning.
_SHARE_BEFORE_POLISH, _SHARE_ALONE, _SHARE_FROM_SCRATCH = 1.0, 8.0, 12.0
_VALIDATION_COUNT = 8
_MIN_VALIDATION_SHARE = 0.5  # Between two validations.


class StageBudget(NamedTuple):
    max_steps: int
    default_steps: int
    validation_interval: int


def compute_stage_budget(scenario: Scenario, stages: list[SimulationStage], index: int) -> StageBudget:
    training, share = scenario.training, _select_share(scenario, index)
    algorithm_steps = share * training.effort * ALGORITHMS[training.algorithm].sample_budget
    default_steps = round(min(algorithm_steps, count_periods(scenario, stages[index], share)))
    declared_steps = stages[index].declared.budget
    max_steps = default_steps if declared_steps is None else declared_steps
    interval = min(max_steps, default_steps) * max(1 / _VALIDATION_COUNT, _MIN_VALIDATION_SHARE / share)
    return StageBudget(max_steps, default_steps, max(1, round(interval)))


def _select_share(scenario: Scenario, stage_index: int) -> float:
    if is_trained_from_scratch(scenario, stage_index):
        return _SHARE_FROM_SCRATCH
    return _SHARE_BEFORE_POLISH if scenario.training.polish else _SHARE_ALONE


def is_trained_from_scratch(scenario: Scenario, stage_index: int) -> bool:
    return stage_index == 0 and any(scenario.training.get_authority(name) == 1 for name in scenario.actuators)


def estimate_training_seconds(scenario: Scenario, stages: list[SimulationStage]) -> dict[str, float]:
    """By phase. The progress display corrects these first guesses by the speed that it observes."""
    effort = scenario.training.effort
    learning = {stage.name: effort * _select_share(scenario, index) for index, stage in enumerate(stages)}
    return {"baseline": 5 * effort, **learning, "polish": 10 * effort * scenario.training.polish}
