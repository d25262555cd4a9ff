"""Domain randomization: each episode's parameters, initial inputs and initial state."""

from typing import NamedTuple

import numpy as np

from ...plant.expressions import Expression
from ...plant.parsing.field_types import compute_midpoint
from ...plant.scenario.root_model import Scenario
from ...plant.units import get_conversion
from ..simulator import Doubles, Ids, Physics, Simulator
from .random_streams import RandomStreams


class EpisodeStarts(NamedTuple):
    parameters: Doubles
    inputs: Doubles  # Actuators, then disturbances.
    state: Doubles
    series_times_s: Doubles = np.empty((0, 1))  # Start times in the series; no rows without a series.

    def select_rows(self, rows: Ids) -> "EpisodeStarts":
        """Without the series times."""
        return EpisodeStarts(self.parameters[rows], self.inputs[rows], self.state[rows])

    def reset_simulator(self, simulator: Simulator) -> Simulator:
        """Starts one plant per row, and returns `simulator`."""
        simulator.reset(np.arange(len(self.state)), self.parameters, self.state, self.inputs)
        return simulator


def sample_episodes(
    scenario: Scenario,
    physics: Physics,
    streams: RandomStreams,
    episode_count: int,
    randomize: bool,
    held_out: bool = False,
) -> EpisodeStarts:
    """Without `randomize`, the parameters are nominal; inputs and states are still sampled."""
    parameters = streams.sample_uniform(episode_count, physics.bounds.values())
    if not randomize:
        parameters[:] = list(physics.nominal.values())
    inputs = streams.sample_uniform(episode_count, _list_input_ranges(scenario))
    state = streams.sample_uniform(episode_count, _list_start_ranges(physics))
    episodes = EpisodeStarts(parameters, inputs, state)
    if recorded := scenario.series_data:
        starts = (recorded.held_out if held_out else recorded.training).episode_starts_s
        indices = (streams.sample_unit(episode_count, 1) * len(starts)).astype(int)
        episodes = episodes._replace(series_times_s=starts[indices])
        for column, name in enumerate(scenario.disturbances, len(scenario.actuators)):
            if name in recorded.disturbances:
                inputs[:, column] = recorded.disturbances[name].sample_values(episodes.series_times_s[:, 0])
    for column, actuator in enumerate(scenario.actuators.values()):
        low, high = actuator.start_range
        if actuator.levels and low < high:
            levels = np.array([level for level in actuator.levels if low <= level <= high])
            inputs[:, column] = levels[((inputs[:, column] - low) / (high - low) * len(levels)).astype(int)]
    return fill_derived_starts(scenario, physics, episodes)


def build_nominal_episode(scenario: Scenario, physics: Physics) -> EpisodeStarts:
    """One episode with nominal parameters, at the midpoint of every other range."""
    inputs = list(map(compute_midpoint, _list_input_ranges(scenario)))
    state = list(map(compute_midpoint, _list_start_ranges(physics)))
    if recorded := scenario.series_data:
        # The mean represents a recorded series better than the midpoint of its extremes.
        for column, name in enumerate(scenario.disturbances, len(scenario.actuators)):
            if series := recorded.disturbances.get(name):
                inputs[column] = float(series.sample_values(recorded.training.episode_starts_s).mean())
    rows = (np.array([values], dtype=float) for values in (list(physics.nominal.values()), inputs, state))
    return fill_derived_starts(scenario, physics, EpisodeStarts(*rows))


def interpolate_initial_state(
    target: dict[str, float], state: Doubles, physics: Physics, streams: RandomStreams
) -> Doubles:
    """Moves two thirds of the states a uniformly random fraction of the way to `target`."""
    fraction = np.maximum(1.5 * streams.sample_unit(len(state), 1) - 0.5, 0)
    target_state = np.array([target.get(name, np.nan) for name in physics.starts])
    return np.where(np.isnan(target_state), state, state + fraction * (target_state - state))


def _list_input_ranges(scenario: Scenario) -> list[tuple[float, float]]:
    commands = [actuator.start_range for actuator in scenario.actuators.values()]
    return commands + [disturbance.range for disturbance in scenario.disturbances.values()]


def _list_start_ranges(physics: Physics) -> list[tuple[float, float]]:
    return [(0.0, 0.0) if isinstance(start, Expression) else start for start in physics.starts.values()]


def fill_derived_starts(scenario: Scenario, physics: Physics, episodes: EpisodeStarts) -> EpisodeStarts:
    """Sets, in place, the initial states and position commands that depend on other samples."""
    parameters, inputs, state, _ = episodes
    names = (*physics.nominal, *scenario.actuators, *scenario.disturbances)
    scope = dict(zip(names, (*parameters.T, *inputs.T), strict=True))
    for column, start in enumerate(physics.starts.values()):
        if isinstance(start, Expression):
            state[:, column] = start.evaluate(scope, np)
    for column, actuator in enumerate(scenario.actuators.values()):
        if actuator.kind == "position" and actuator.drives and not (actuator.start or actuator.levels):
            scale = get_conversion(physics.get_unit(actuator.drives), actuator.unit)[0]
            position = state[:, list(physics.starts).index(actuator.drives)]
            inputs[:, column] = np.clip(position * scale, *actuator.range)
    return episodes
