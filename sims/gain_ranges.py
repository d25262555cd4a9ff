"""The range of each step response's gain over the scenario's parameters and setpoints."""

import numpy as np

from ..deploy.safety.manifest import StepResponse
from ..plant.scenario.root_model import Scenario
from .closed_loop.equilibrium import solve_operating_point
from .closed_loop.finite_differences import JacobianEstimator
from .closed_loop.plant_batch import PlantBatch
from .closed_loop.random_streams import RandomStreams
from .closed_loop.randomization import sample_episodes
from .simulator_factory import compile_physics
from .stage import SimulationStage
from .step_response import remove_imperfections

PLANT_COUNT = 24
MAX_PERIODS = 25  # The wiring check holds no level for longer.
MIN_RISE = 0.005  # Of the stored response's peak.


def add_gain_ranges(
    scenario: Scenario, stage: SimulationStage, responses: dict[str, StepResponse]
) -> dict[str, StepResponse]:
    """Steps sampled plants from steady state. A gain is <response, nominal> / <nominal, nominal>."""
    period_count = min(MAX_PERIODS, *(len(response.change) for response in responses.values()))
    # Balancing a mechanism or external code takes many instances, so those keep the check's default bounds.
    if scenario.has_discrete_actuators or scenario.plant.model or scenario.plant.code or not period_count:
        return responses
    ideal, stage = remove_imperfections(scenario, stage)
    estimator = JacobianEstimator(ideal, compile_physics(ideal, stage.real_instruments), stage, PLANT_COUNT)
    streams = RandomStreams(0, extreme=True)
    targets = streams.sample_uniform(PLANT_COUNT, [ideal.setpoint_ranges[name] for name in ideal.goals])
    starts = sample_episodes(ideal, estimator.physics, streams, PLANT_COUNT, randomize=True)
    episodes, is_valid = solve_operating_point(estimator, starts, targets)
    low, high = np.transpose(ideal.actuator_ranges)
    steady_commands = episodes.inputs[:, : len(low)]
    is_valid &= ((steady_commands >= low) & (steady_commands <= high)).all(axis=1)
    if not is_valid.any():
        return responses
    # Each plant is stepped up and down on each actuator; its last copy gets no step.
    steps = np.kron(np.diag([abs(response.size) for response in responses.values()]), [[1], [-1]])
    commands = np.clip(steady_commands[is_valid, None] + np.vstack([steps, np.zeros(len(low))]), low, high)
    plant_count, copy_count, _ = commands.shape
    plant_batch = PlantBatch(ideal, stage, plant_count * copy_count, seed=0)
    plant_batch.reset(episodes=episodes.select_rows(np.flatnonzero(is_valid).repeat(copy_count)))
    readings = []
    for _ in range(period_count):
        plant_batch.step(commands.reshape(plant_batch.plant_count, -1))
        readings.append(np.where(plant_batch.diverged[:, None], np.nan, plant_batch.measured))
    measured = np.reshape(readings, (period_count, plant_count, copy_count, -1))
    changes = plant_batch.wrap(measured - measured[:, :, -1:])
    result = {}
    for index, (name, response) in enumerate(responses.items()):
        copies = slice(2 * index, 2 * index + 2)
        nominal = np.array(response.change[:period_count]) / response.size
        sizes = commands[:, copies, index] - commands[:, -1:, index]
        with np.errstate(all="ignore"):
            gains = np.einsum("tpcs,ts->pcs", changes[:, :, copies], nominal) / np.sum(nominal**2, axis=0)
            gains = (gains / sizes[..., None]).reshape(-1, len(ideal.sensors))
        # Within a dead time the nominal response is near zero, so the ratio is undefined.
        peaks = abs(np.array(response.change) / response.size).max(axis=0)
        has_risen = abs(nominal).max(axis=0) > MIN_RISE * peaks
        gains = np.where(np.isfinite(gains) & (gains > 0) & has_risen, gains, 1)
        ranges = list(zip(gains.min(axis=0).tolist(), gains.max(axis=0).tolist(), strict=True))
        result[name] = response.model_copy(update={"gain_ranges": ranges})
    return result
