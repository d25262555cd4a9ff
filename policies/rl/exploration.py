"""Selects exploration noise that is large enough to affect the plant without dominating the cost."""

import numpy as np

from ...plant.scenario.root_model import Scenario
from ...sims.closed_loop.cost_reference import get_cost_reference
from ...sims.closed_loop.plant_batch import PlantBatch
from ...sims.closed_loop.rl_environment import RlEnvironment, RlEnvironmentSpec
from ...sims.closed_loop.rollout import Rollout
from ...sims.simulator import Doubles
from ..step_metrics import measure_responses

# Standard deviations, in action units.
MAX_NOISE_STD, _MIN_NOISE_STD = 0.4, 0.05
_TRIAL_STEPS = 48
_MAX_COST_INCREASE = 0.4  # The relative cost increase that the noise may cause.


def select_residual_noise(scenario: Scenario, rollout: Rollout, authority: Doubles) -> Doubles:
    """Per actuator: a fraction of the standard deviation of the baseline's commands in `rollout`."""
    command_std = np.nan_to_num(rollout.traces["command"]).std(axis=0).mean(axis=0) / scenario.actuator_spans
    range_fraction = np.clip(0.3 * command_std, 0.025, 0.05)
    # More noise if the baseline often ends a hold with an offset.
    range_fraction += 0.08 * measure_responses(scenario, rollout).offset_rate ** 2
    noise_std = np.minimum(range_fraction / np.maximum(authority, 1e-9), MAX_NOISE_STD)
    return np.where(authority == 1, MAX_NOISE_STD, noise_std)


def select_direct_noise(spec: RlEnvironmentSpec, plant_batch: PlantBatch, seed: int) -> tuple[float, float]:
    """The largest noise within `_MAX_COST_INCREASE`, and the mean periods to failure at zero action."""
    spec = spec.model_copy(update={"cost_floor": get_cost_reference(plant_batch).floor})

    def run_trial(noise_std: float) -> tuple[float, float]:
        plant_batch.reseed(seed)
        environment, generator = RlEnvironment(spec, plant_batch), np.random.default_rng(seed)
        shape = _TRIAL_STEPS, plant_batch.plant_count, environment.action_size
        rows = environment.collect_transitions(noise_std * generator.standard_normal(shape, dtype=np.float32))
        return float(rows.cost[~rows.is_repeated].mean()), float(rows.failed[~rows.is_repeated].mean())

    noiseless_cost, failure_rate = run_trial(0)
    noise_std, max_increase = MAX_NOISE_STD, _MAX_COST_INCREASE * abs(noiseless_cost - spec.cost_floor)
    while noise_std > _MIN_NOISE_STD and run_trial(noise_std)[0] - noiseless_cost > max_increase:
        noise_std /= 2
    return noise_std, 1 / failure_rate if failure_rate else np.inf
