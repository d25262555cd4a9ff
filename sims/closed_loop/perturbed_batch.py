"""A batch whose plants differ from the scenario's by extra gain, extra delay or a fixed parameter."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...plant.scenario.root_model import Scenario
from ..simulator import Doubles
from ..stage import SimulationStage
from .equilibrium import solve_steady_state
from .finite_differences import JacobianEstimator
from .plant_batch import PlantBatch
from .plant_step import ExtraGain
from .randomization import EpisodeStarts, fill_derived_starts


class Perturbation(NamedTuple):
    gain: float = 1.0  # Multiplies each command's deviation from the pivot.
    delay_s: float = 0.0  # Added to every actuator, and rounded to the simulator's step.
    parameter: str = ""
    value: float = 0.0


class PerturbedPlantBatch(PlantBatch):
    """One block of identical episodes per perturbation. All plants must be reset together."""

    def __init__(
        self,
        scenario: Scenario,
        stage: SimulationStage,
        perturbations: Sequence[Perturbation],
        episode_count: int,
        seed: int,
        pivot: Doubles,
    ) -> None:
        """`pivot` is each actuator's mean command, the fixed point of the gain perturbation."""
        self._perturbations, copy_count = perturbations, len(perturbations)
        settings = np.repeat([(item.gain, item.delay_s) for item in perturbations], episode_count, axis=0)
        gains, self._extra_delay_s = np.hsplit(settings, 2)
        low, high = np.transpose(scenario.actuator_ranges)
        if scenario.has_discrete_actuators:  # A switch is always at an end of its range, so that is lifted.
            pivot, low, high = np.clip(0, low, high), -np.inf, np.inf
        self._extra_gain = ExtraGain(gains, pivot, low, high)
        super().__init__(scenario, stage, episode_count * copy_count, seed, copy_count=copy_count)

    def _sample_episodes(self, episode_count: int) -> EpisodeStarts:
        episodes = super()._sample_episodes(episode_count)
        blocks = np.arange(episode_count).reshape(len(self._perturbations), -1)
        pinned = np.empty(0, np.intp)
        for rows, (_, _, parameter, value) in zip(blocks, self._perturbations, strict=True):
            if parameter:
                episodes.parameters[rows, list(self.physics.nominal).index(parameter)] = value
                pinned = np.append(pinned, rows)
        if not self.scenario.plant.starts_at_equilibrium:
            return fill_derived_starts(self.scenario, self.physics, episodes)
        if len(pinned):
            estimator = JacobianEstimator(self.scenario, self.physics, self.stage, len(pinned))
            state, is_converged = solve_steady_state(estimator, episodes.select_rows(pinned))
            # An out-of-range parameter may have no equilibrium; that plant keeps its original start.
            episodes.state[pinned[is_converged]] = state[is_converged]
        return episodes
