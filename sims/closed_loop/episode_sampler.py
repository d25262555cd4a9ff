"""Samples the starts of episodes, at equilibrium where the scenario asks for it."""

import numpy as np

from ...plant.scenario.root_model import Scenario
from ..simulator import Physics
from ..stage import SimulationStage
from .equilibrium import solve_operating_point, solve_steady_state
from .finite_differences import JacobianEstimator
from .random_streams import RandomStreams
from .randomization import EpisodeStarts, sample_episodes

# Solving for equilibria costs as much for a few plants as for many, so they are sampled ahead.
_BLOCK_SIZE = 128


class EpisodeSampler:
    def __init__(self, scenario: Scenario, physics: Physics, stage: SimulationStage) -> None:
        self._scenario, self._physics, self._settings = scenario, physics, (stage.randomize, stage.held_out)
        is_solved = scenario.plant.starts_at_equilibrium
        self._estimator = JacobianEstimator(scenario, physics, stage, _BLOCK_SIZE) if is_solved else None
        self.pending: list[EpisodeStarts] = []

    def sample_starts(self, streams: RandomStreams, count: int) -> EpisodeStarts:
        if not self._estimator:
            return sample_episodes(self._scenario, self._physics, streams, count, *self._settings)
        count //= streams.copy_count
        while sum(len(block.state) for block in self.pending) < count:
            self.pending.append(self._solve_block(self._estimator, streams))
        columns = [np.concatenate(parts) for parts in zip(*self.pending, strict=True)]
        self.pending = [EpisodeStarts(*(values[count:] for values in columns))]
        return EpisodeStarts(*(np.tile(values[:count], (streams.copy_count, 1)) for values in columns))

    def _solve_block(self, estimator: JacobianEstimator, streams: RandomStreams) -> EpisodeStarts:
        scenario, row_count = self._scenario, _BLOCK_SIZE * streams.copy_count
        starts = sample_episodes(scenario, self._physics, streams, row_count, *self._settings)
        starts = EpisodeStarts(*(values[:_BLOCK_SIZE] for values in starts))
        if scenario.plant.starts_balanced:
            targets = streams.sample_uniform(
                row_count, [goal.setpoint_range for goal in scenario.goals.values()]
            )
            starts, is_converged = solve_operating_point(estimator, starts, targets[:_BLOCK_SIZE])
            commands = starts.inputs[:, : len(scenario.actuators)]
            commands[:] = np.clip(
                commands, *np.transpose([signal.range for signal in scenario.actuators.values()])
            )
            advice = "on the setpoints; give the states and actuators a `start` nearer to it"
        else:
            state, is_converged = solve_steady_state(estimator, starts)
            starts = starts._replace(state=state)
            advice = (
                "at the actuators' `start`. `start: balanced` sets the actuators too, as a level or "
                "a sensitive plant needs; else give the states a `start` nearer to it"
            )
        if not is_converged.all():
            message = f"no equilibrium found for {1 - is_converged.mean():.0%} of the draws {advice}"
            raise scenario.make_error(("plant", "start"), message)
        return starts
