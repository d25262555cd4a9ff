"""The offset and scale of the scenario's `costs`, whose zero is arbitrary.

Relative thresholds and penalties are measured from this offset, so adding a constant changes no decision.
"""

import weakref
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..simulator_factory import get_backend
from .plant_batch import PlantBatch

_PLANT_COUNT, _COMMANDS_PER_EPISODE = 16, 4
_MIN_PERIODS, _MAX_PERIODS, _BUDGET_SHARE = 40, 1000, 0.05


class CostReference(NamedTuple):
    """Measured inside the trip limits, under random commands. Both are 0 with no `costs` and no `stores`."""

    floor: float = 0.0  # The minimum per step of the sum of `costs`.
    mean_above_minimum: float = 0.0  # The mean minus the minimum per step of the sum of `costs` and `stores`.


# By scenario identity, because a scenario is not hashable, then by the stage's settings.
_cache: dict[int, dict[tuple[object, ...], CostReference]] = {}


def get_cost_reference(plant_batch: PlantBatch) -> CostReference:
    """Depends only on the batch's scenario and stage, not on its seed, size or controller."""
    scenario, stage = plant_batch.scenario, plant_batch.stage
    if not scenario.costs and not scenario.stores:
        return CostReference()
    if id(scenario) not in _cache:
        weakref.finalize(scenario, _cache.pop, id(scenario))
    by_stage = _cache.setdefault(id(scenario), {})
    key = (stage.simulator, stage.step_s, stage.real_instruments, stage.randomize)
    if key not in by_stage:
        training_stage = replace(stage.remove_overrides(), held_out=False)
        by_stage[key] = _measure_reference(PlantBatch(scenario, training_stage, _PLANT_COUNT, seed=0))
    return by_stage[key]


def _measure_reference(plant_batch: PlantBatch) -> CostReference:
    scenario, cost, generator = plant_batch.scenario, plant_batch.cost, np.random.default_rng(0)
    choices = [actuator.levels or np.linspace(*actuator.range, 9) for actuator in scenario.actuators.values()]
    stage, plant_count = plant_batch.stage, plant_batch.plant_count
    substeps = _BUDGET_SHARE * get_backend(stage.simulator).substep_budget / plant_count
    affordable_periods = int(substeps / stage.compute_timing(scenario).substeps)
    period_count = min(max(affordable_periods, _MIN_PERIODS), _MAX_PERIODS, scenario.episode_step_count)
    failed = np.zeros(plant_count, dtype=bool)
    samples = []
    with np.errstate(all="ignore"):
        for index in range(period_count):
            if index % max(1, period_count // _COMMANDS_PER_EPISODE) == 0:
                if failed.any():
                    plant_batch.reset(failed)
                commands = np.column_stack([generator.choice(levels, plant_count) for levels in choices])
                failed[:] = False
            plant_batch.step(commands)
            samples.append((plant_batch.state.cost_terms * cost.weights)[~failed & ~plant_batch.diverged])
            failed |= plant_batch.state.tripped | plant_batch.diverged
    terms = np.vstack(samples)
    if not len(terms):
        return CostReference()
    user_cost = terms[:, cost.cost_columns].sum(axis=1)
    with_stores = user_cost + terms[:, cost.store_columns].sum(axis=1)
    return CostReference(float(user_cost.min()), float(with_stores.mean() - with_stores.min()))
