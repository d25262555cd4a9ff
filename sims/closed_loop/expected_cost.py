"""The part of the cost that the disturbances alone explain, such as a high energy price.

No action affects it, so it is subtracted from the reward to reduce the variance.
"""

from typing import Self

import numpy as np

from ...plant.parsing.base_model import SectionModel
from ...plant.scenario.root_model import Scenario
from ..simulator import Doubles
from .plant_batch import PlantBatch
from .rollout import ControlFunction, run_episodes

_MAX_SAMPLED_PERIODS = 1000


class ExpectedCost(SectionModel):
    """A quadratic in the disturbances."""

    moments: dict[str, tuple[float, float]]  # Mean and standard deviation, by disturbance.
    weights: list[float] = []

    @classmethod
    def fit_under_control(cls, plant_batch: PlantBatch, control: ControlFunction) -> Self:
        """Fitted to one episode of every plant, from the batch's current state."""
        scenario, traces = plant_batch.scenario, run_episodes(plant_batch, control, record=True).traces
        rows = slice(None, None, max(1, scenario.episode_step_count // _MAX_SAMPLED_PERIODS))
        is_valid = traces["diverged"][rows] == 0
        samples, costs = (traces[name][rows][is_valid].astype(float) for name in ("disturbances", "cost"))
        columns = zip(plant_batch.scenario.disturbances, samples.T, strict=True)
        moments = {name: (float(values.mean()), float(values.std()) or 1.0) for name, values in columns}
        regressors = cls(moments=moments)._build_regressors(scenario, samples)
        return cls(moments=moments, weights=np.linalg.lstsq(regressors, costs, rcond=1e-6)[0].tolist())

    def __call__(self, scenario: Scenario, disturbances: Doubles) -> Doubles:
        return self._build_regressors(scenario, disturbances) @ self.weights

    def _build_regressors(self, scenario: Scenario, disturbances: Doubles) -> Doubles:
        # A stage's overrides may add or remove a disturbance.
        named = dict(zip(scenario.disturbances, np.moveaxis(disturbances, -1, 0), strict=True))
        factors = np.ones((*disturbances.shape[:-1], 1 + len(self.moments)))
        for column, (name, (mean, standard_deviation)) in enumerate(self.moments.items()):
            factors[..., column] = (named.get(name, mean) - mean) / standard_deviation
        return (factors[..., None] * factors[..., None, :]).reshape(*factors.shape[:-1], -1)
