"""The problem of tasks/two_tank.yaml in NumPy, which scores the policies of Bumpless and of NeuroMANCER."""

from typing import NamedTuple

import numpy as np

PERIOD_S, EPISODE_PERIODS, MEAN_HOLD_PERIODS = 10.0, 100, 25
INLET, OUTLET = 0.08, 0.04
TOLERANCE, MOVE_WEIGHT = 0.01, 1.0
# Of the two setpoints and the demand.
SCHEDULE_MIN, SCHEDULE_MAX = np.array([0.2, 0.5, 0.0]), np.array([0.45, 0.8, 0.005])
EVALUATION_SEED, EVALUATION_EPISODE_COUNT = 12345, 1000


class Episodes(NamedTuple):
    """Each starts in equilibrium at its first setpoints, so a controller's handover has no cost."""

    initial_levels: np.ndarray  # [episodes, 2]
    initial_command: np.ndarray  # [episodes, 2]: pump and valve.
    setpoints: np.ndarray  # [episodes, periods, 2]
    demand: np.ndarray  # [episodes, periods, 1]


def sample_episodes(seed, episode_count, period_count=EPISODE_PERIODS, mean_hold_periods=MEAN_HOLD_PERIODS):
    """Each schedule holds a uniform draw for 0.5 to 1.5 times `mean_hold_periods`."""
    random, hold_count = np.random.default_rng(seed), 2 * period_count // mean_hold_periods + 2
    values = random.uniform(SCHEDULE_MIN, SCHEDULE_MAX, (episode_count, hold_count, 3))
    hold_ends = (mean_hold_periods * random.uniform(0.5, 1.5, values.shape)).cumsum(axis=1)
    hold_indices = (hold_ends[:, None] <= np.arange(period_count)[:, None, None]).sum(axis=2)
    schedules = np.take_along_axis(values, hold_indices, axis=1)
    upper, lower, demand = schedules[:, 0].T
    inflow = OUTLET * np.sqrt(lower) + demand
    command = np.column_stack([inflow / INLET, 1 - OUTLET * np.sqrt(upper) / inflow])
    arrays = schedules[:, 0, :2], command, schedules[..., :2], schedules[..., 2:]
    return Episodes(*(array.astype(np.float32) for array in arrays))


def compute_rates(levels, command, demand):
    (upper_outflow, lower_outflow), (pump, valve) = OUTLET * np.sqrt(levels.clip(0)).T, command.T
    upper_rate = INLET * (1 - valve) * pump - upper_outflow
    return np.column_stack([upper_rate, INLET * valve * pump + upper_outflow - lower_outflow - demand[:, 0]])


def integrate_period(levels, *inputs):
    """One step of RK4."""
    k1 = compute_rates(levels, *inputs)
    k2 = compute_rates(levels + PERIOD_S / 2 * k1, *inputs)
    k3 = compute_rates(levels + PERIOD_S / 2 * k2, *inputs)
    k4 = compute_rates(levels + PERIOD_S * k3, *inputs)
    return levels + PERIOD_S / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def compute_mean_cost(select_command):
    """The cost per period of `select_command(levels, setpoints, demand, previous_command)`."""
    episodes = sample_episodes(EVALUATION_SEED, EVALUATION_EPISODE_COUNT)
    levels, previous_command, total_cost = episodes.initial_levels, episodes.initial_command, 0.0
    for index in range(EPISODE_PERIODS):
        setpoints, demand = episodes.setpoints[:, index].copy(), episodes.demand[:, index].copy()
        command = select_command(levels, setpoints, demand, previous_command).clip(0, 1)
        levels = integrate_period(levels, command, demand)
        total_cost += (
            abs(setpoints - levels).sum() / TOLERANCE + MOVE_WEIGHT * abs(command - previous_command).sum()
        )
        previous_command = command
    return float(total_cost / (EVALUATION_EPISODE_COUNT * EPISODE_PERIODS))
