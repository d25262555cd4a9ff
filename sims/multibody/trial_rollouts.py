"""Short seeded rollouts of a mechanism, on which two engines or two step sizes are compared."""

import math
from typing import NamedTuple

import numpy as np

from ...plant.scenario.root_model import Scenario
from ..closed_loop.random_streams import RandomStreams
from ..closed_loop.randomization import sample_episodes
from ..simulator import Doubles, Flags, Timing
from .mechanism import EngineFactory, Mechanism

# Each group's commands, as a fraction of the way from their start to a draw from their range. Small ones
# expose friction, springs and drag, and large ones expose force limits.
COMMAND_FRACTIONS = (0.0, 0.02, 0.2, 1.0)
_GROUP_SIZE = 8
_PLANT_COUNT = len(COMMAND_FRACTIONS) * _GROUP_SIZE
_COMMAND_CHANGE_COUNT = 2
# Of the travel scale, per second: the speed at which half of the plants reach their end stops.
_STOP_APPROACH_RATE = 0.5


class MechanismTrial(NamedTuple):
    parameters: Doubles
    state: Doubles
    start_inputs: Doubles
    inputs: Doubles  # [segments, plants, inputs]
    braking: Flags  # In the last segment.


def sample_motion_trial(scenario: Scenario, mechanism: Mechanism) -> MechanismTrial:
    """From the scenario's own starts, with parameters and inputs often at the ends of their ranges."""
    streams = RandomStreams(0, extreme=True)
    episodes = sample_episodes(scenario, mechanism, streams, _PLANT_COUNT, randomize=True)
    ranges = scenario.input_ranges
    targets = np.array([streams.sample_uniform(_PLANT_COUNT, ranges) for _ in range(_COMMAND_CHANGE_COUNT)])
    fractions = np.repeat(COMMAND_FRACTIONS, _GROUP_SIZE)[:, None]
    inputs = episodes.inputs + fractions * (targets - episodes.inputs)
    # A delay may outlast the trial, so its buffer starts filled with the first command.
    start_inputs = inputs[0] if mechanism.model.actuator_delay.any() else episodes.inputs
    no_braking = np.zeros(_PLANT_COUNT, bool)
    return MechanismTrial(episodes.parameters, episodes.state, start_inputs, inputs, no_braking)


def sample_workspace_trial(trial: MechanismTrial, mechanism: Mechanism, speeds: Doubles) -> MechanismTrial:
    """From anywhere in the joints' travel, at up to `speeds`, and with some brakes engaged."""
    model, streams, state = mechanism.model, RandomStreams(1), trial.state.copy()
    travel = np.where(model.jnt_limited[:, None], model.jnt_range, model.qpos0[:, None] + [-math.pi, math.pi])
    state[:, : model.nv] = streams.sample_uniform(_PLANT_COUNT, travel)
    state[:, model.nv : 2 * model.nv] = speeds * (2 * streams.sample_unit(_PLANT_COUNT, model.nv) - 1)
    return trial._replace(state=state, braking=np.arange(_PLANT_COUNT) % 4 == 0)


def sample_end_stop_trial(trial: MechanismTrial, mechanism: Mechanism) -> tuple[MechanismTrial, Doubles]:
    """Each plant has one joint on an end stop. Also returns its direction, as -1, 0 or 1 by joint."""
    model, state, plants = mechanism.model, trial.state.copy(), np.arange(_PLANT_COUNT)
    limited = np.flatnonzero(model.jnt_limited)
    joints, sides = limited[plants // 2 % len(limited)], plants % 2
    is_approaching = np.random.default_rng(2).random(_PLANT_COUNT) < 0.5
    speeds = is_approaching * _STOP_APPROACH_RATE * compute_travel_scales(mechanism)[joints]
    directions = np.zeros((_PLANT_COUNT, model.nv))
    directions[plants, joints] = 2 * sides - 1
    state[plants, joints] = model.jnt_range[joints, sides]
    state[plants, model.nv + joints] = directions[plants, joints] * speeds
    return trial._replace(state=state, inputs=trial.inputs[:1]), directions


def compute_travel_scales(mechanism: Mechanism) -> Doubles:
    """Each joint's travel, up to 1 m or 1 rad."""
    model = mechanism.model
    return np.where(model.jnt_limited, np.minimum(np.ptp(model.jnt_range, axis=1), 1.0), 1.0)


def simulate_trial(
    mechanism: Mechanism,
    trial: MechanismTrial,
    engine: EngineFactory,
    sample_s: float,
    sample_count: int,
    substeps: int,
) -> Doubles:
    """[1 + samples, plants, positions then velocities], the start included. NaN once a plant diverges."""
    timing = Timing(sample_s / substeps, substeps, sample_s * sample_count)
    simulator, column_count = mechanism.create_simulator(engine, _PLANT_COUNT, timing), 2 * mechanism.model.nv
    simulator.reset(np.arange(_PLANT_COUNT), trial.parameters, trial.state, trial.start_inputs)
    states = [simulator.state[:, :column_count]]
    for sample in range(sample_count):
        segment = sample * len(trial.inputs) // sample_count
        braking = trial.braking if segment == len(trial.inputs) - 1 else None
        simulator.step(trial.inputs[segment][:, None], braking=braking)
        states.append(np.where(simulator.diverged[:, None], np.nan, simulator.state[:, :column_count]))
    return np.array(states)


def compute_group_medians(values: Doubles) -> Doubles:
    """[plants, columns] to [groups, columns]. A median is not decided by one chaotic plant."""
    return np.asarray(np.median(values.reshape(len(COMMAND_FRACTIONS), _GROUP_SIZE, -1), axis=1))
