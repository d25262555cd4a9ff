"""Default sample sizes. They are counts, never times, so one seed gives one result on any machine."""

from ..plant.scenario.root_model import Scenario
from ..sims.simulator_factory import get_backend
from ..sims.stage import SimulationStage


def count_periods(scenario: Scenario, stage: SimulationStage, share: float) -> float:
    """The periods of single plants in `share` of the simulator's substep budget, at the scenario's effort."""
    substep_count = share * scenario.training.effort * get_backend(stage.simulator).substep_budget
    return substep_count / stage.compute_timing(scenario).substeps


def count_episodes(
    scenario: Scenario, stage: SimulationStage, share: float, minimum: int, maximum: int
) -> int:
    episode_count = count_periods(scenario, stage, share) / scenario.episode_step_count
    return max(minimum, min(maximum, round(episode_count / 8) * 8))
