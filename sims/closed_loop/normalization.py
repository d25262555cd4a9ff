"""Fixes the scales of a learner's observations and rewards, once for all stages."""

import numpy as np

from ...deploy.control.controller import Controller
from ..simulator import Doubles
from .expected_cost import ExpectedCost
from .plant_batch import PlantBatch
from .rl_environment import RlEnvironment, RlEnvironmentSpec, list_privileged_names
from .rollout import LimitedController

_CHUNK_PERIODS, _SAMPLED_PERIODS = 16, 200
_CONSTANT_SCALE = 1e30  # For a column that never varied, so that the network cannot come to depend on it.


def calibrate_normalization(
    spec: RlEnvironmentSpec, plant_batch: PlantBatch, noise_std: Doubles, privileged: bool = True
) -> RlEnvironmentSpec:
    """From one episode of autocorrelated random actions."""
    names = list_privileged_names(plant_batch) if privileged else []
    environment = RlEnvironment(
        spec.model_copy(update={"privileged": dict.fromkeys(names, (0, 1))}), plant_batch
    )
    generator, step_count = np.random.default_rng(0), plant_batch.scenario.episode_step_count
    actions, samples = np.zeros((_CHUNK_PERIODS, plant_batch.plant_count, environment.action_size)), []
    for start in range(0, step_count, _CHUNK_PERIODS):
        for row in range(_CHUNK_PERIODS):
            actions[row] = 0.8 * actions[row - 1] + 0.6 * noise_std * generator.standard_normal(
                actions[0].shape
            )
        rows = environment.collect_transitions(actions)
        is_sampled = (start + np.arange(_CHUNK_PERIODS)) % max(1, step_count // _SAMPLED_PERIODS) == 0
        mask = is_sampled[:, None] & ~rows.is_repeated
        samples.append(np.column_stack([rows.cost[mask], rows.user_cost[mask], rows.observation[mask]]))
    table = np.concatenate(samples)
    if not len(table := table[np.isfinite(table).all(axis=1)]):
        raise plant_batch.scenario.make_error(("plant",), "every episode diverges in its first period")
    means, scales, count = table[:, 2:].mean(axis=0), table[:, 2:].std(axis=0), environment.feature_count
    means, scales = (
        means.tolist(),
        np.where(scales > 1e-6 * abs(means) + 1e-12, scales, _CONSTANT_SCALE).tolist(),
    )
    moments = zip(names, means[count:], scales[count:], strict=True)
    floor = float(table[:, 1].min())
    costs = np.abs(table[:, 0] - floor)
    mean_cost = max(float(costs.mean()), 1e-6)
    update = {
        "trim": spec.trim.model_copy(update={"mean": means[:count], "scale": scales[:count]}),
        "privileged": {name: (mean, scale) for name, mean, scale in moments if scale < _CONSTANT_SCALE},
        "cost_floor": floor,
        "usual_cost": mean_cost,
        "large_cost": max(float(np.percentile(costs, 95)), mean_cost),
    }
    if privileged and spec.interface.switched:
        plant_batch.reset()
        baseline = LimitedController(Controller(spec.interface, spec.baseline), spec.interface)
        update["expected_cost"] = ExpectedCost.fit_under_control(plant_batch, baseline)
    return spec.model_copy(update=update)
