"""Step-response metrics, accumulated one period at a time in bounded memory.

A hold lasts from one change of any setpoint to the next. docs/acceptance.md defines each metric.
"""

from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np

from ..deploy.control.array_backend import Array
from ..plant.scenario.root_model import Scenario
from ..sims.closed_loop.rollout import Rollout
from ..sims.simulator import Doubles, Flags, Ids

# Overshoot and settling are judged on steps of more than this many tolerances.
LARGE_STEP_TOLERANCES = 10
# The last fifth of a hold starts on a grid of this many intervals per hold, which `_RING_SIZE` must cover.
_GRID_SIZE, _RING_SIZE = 1024, 256
_FLUSH_PERIODS = 256
_MAX_SAMPLE_COUNT = 100_000
_HOLD_MEASURES = ("overshoot", "settling_time", "offset", "final_error")


@dataclass(frozen=True)
class GoalResponse:
    overshoot: Doubles  # Per large step, as a fraction of it.
    settling_time: Doubles  # Per large step, in seconds.
    offset: Doubles  # Per long hold: the mean error over its last fifth.
    final_error: Doubles  # Per long hold: the mean absolute error over its last fifth.
    max_error: Doubles  # Per episode, excluding the approach after a step.
    time_in_band: Doubles  # Per episode.
    integrated_error: Doubles  # Per episode, in the goal's unit times seconds.
    hold_episodes: dict[str, Ids]  # For the measures per step or hold: each value's episode.

    def get_episodes(self, measure: str) -> Ids:
        return self.hold_episodes.get(measure, np.arange(len(self.max_error)))


@dataclass(frozen=True)
class Responses:
    goals: dict[str, GoalResponse]
    travel: dict[str, Doubles]  # Per episode, in full strokes.
    success: Doubles  # Per episode: every goal stayed in tolerance over the last fifth of every long hold.
    long_hold_counts: Doubles  # Per episode.
    offset_counts: Doubles  # Per episode: its long holds with a steady offset, averaged over the goals.

    @property
    def offset_rate(self) -> float:
        return float(self.offset_counts.sum() / max(self.long_hold_counts.sum(), 1))


def compute_long_hold_periods(scenario: Scenario) -> int:
    """The length of the shortest hold in which a controller is expected to settle."""
    intervals = [goal.changes_every for goal in scenario.goals.values() if goal.changes_every]
    shortest_s = min([*intervals, scenario.episode_step_count * scenario.period])
    return max(1, round(shortest_s / scenario.period / 2))


def detect_large_steps(changed: Array, start_error: Array, tolerance: Array) -> Array:
    """The signed size of each large step, else 0. `start_error` is against the new setpoint."""
    return start_error * (changed & (abs(start_error) > LARGE_STEP_TOLERANCES * tolerance))


def measure_responses(scenario: Scenario, rollout: Rollout) -> Responses:
    """`rollout` must have recorded traces."""
    traces, meter = rollout.traces, ResponseMeter(scenario, len(rollout.failed))
    moves = traces["command"] - traces["applied"]
    for row in zip(traces["changed"] > 0, traces["opening_error"], traces["error"], moves, strict=True):
        meter.add_period(*row)
    return meter.build_responses(rollout.failed)


class _Reservoir:
    """A uniform random subset of at most `_MAX_SAMPLE_COUNT` values, with their episode indices."""

    def __init__(self) -> None:
        self.values: Doubles = np.empty(0)
        self.episodes: Ids = np.empty(0, np.intp)
        self._keys, self._max_key = np.empty(0), 1.0

    def add_values(self, values: Doubles, episodes: Ids, keys: Doubles) -> None:
        """`keys` are uniform in [0, 1), and the values with the smallest keys are retained."""
        self._keys = np.append(self._keys, keys)
        while (retained := self._keys < self._max_key).sum() > _MAX_SAMPLE_COUNT:
            self._max_key /= 2
        self._keys = self._keys[retained]
        self.values = np.append(self.values, values)[retained]
        self.episodes = np.append(self.episodes, episodes)[retained]


class ResponseMeter:
    """Accumulates `Responses`. The state arrays are [goals, episodes] unless they are per episode."""

    def __init__(self, scenario: Scenario, episode_count: int) -> None:
        self._scenario, self._period_count = scenario, 0
        shape = len(scenario.goals), episode_count
        self._tolerances = scenario.goal_tolerances[:, None]
        # Of the current hold: the large step or 0, the peak overshoot, and the settling time in periods.
        self._hold_state = np.zeros((3, *shape))
        self._hold_age, self._episodes = np.zeros(episode_count, np.intp), np.arange(episode_count)
        # Running sums of error and absolute error. The ring buffer samples them every `_stride` periods.
        self._error_sums = np.zeros((2, *shape))
        self._error_sum_ring = np.zeros((_RING_SIZE, episode_count, 2, shape[0]))
        self._long_hold_periods = compute_long_hold_periods(scenario)
        self._stride = ceil(min(3 * self._long_hold_periods + 2, scenario.episode_step_count) / _GRID_SIZE)
        self._ended_holds: list[tuple[Any, ...]] = []
        self._reservoirs = [{measure: _Reservoir() for measure in _HOLD_MEASURES} for _ in scenario.goals]
        self._random = np.random.default_rng(0)
        self._approach_sign, self._outside_counts = np.zeros((2, *shape))
        self._max_error, self._last_abs_error = np.zeros((2, *shape))
        self._has_arrived, self._has_stepped = np.zeros((2, *shape), dtype=bool)
        self._is_unsettled = np.zeros(episode_count, dtype=bool)
        self._long_hold_counts, self._offset_counts = np.zeros((2, episode_count))
        self._travel = np.zeros((episode_count, len(scenario.actuators)))

    def add_period(self, changed: Flags, start_error: Doubles, error: Doubles, moves: Doubles) -> None:
        """Arguments are [episodes, goals or actuators]. The errors are at the period's start and end."""
        error = np.array(error.T, dtype=float, order="C")
        abs_error, is_first_period = np.abs(error), self._period_count == 0
        if is_first_period or changed.any():
            new_holds = self._episodes if is_first_period else np.flatnonzero(changed.any(axis=1))
            stepped = changed[new_holds].T
            if not is_first_period:
                self._close_holds(new_holds)
                self._has_stepped[:, new_holds] |= stepped
            self._hold_age[new_holds] = self._hold_state[..., new_holds] = 0
            steps = detect_large_steps(stepped, start_error[new_holds].T, self._tolerances)
            self._hold_state[0][:, new_holds] = steps
            np.copyto(self._approach_sign, np.sign(error), where=changed.T)
            self._has_arrived &= ~changed.T
        step, overshoot, settling_periods = self._hold_state
        is_outside = abs_error > self._tolerances
        np.maximum(overshoot, -error * np.sign(step), out=overshoot)
        np.copyto(settling_periods, self._hold_age + 2, where=is_outside)
        slot = -(-self._hold_age // self._stride)
        self._error_sum_ring[slot % _RING_SIZE, self._episodes] = self._error_sums.transpose(2, 0, 1)
        self._error_sums[0] += error
        self._error_sums[1] += abs_error
        # An approach ends when the error first enters the band or changes sign.
        self._has_arrived |= error * self._approach_sign <= self._tolerances
        np.maximum(self._max_error, abs_error * self._has_arrived, out=self._max_error)
        self._outside_counts += is_outside
        self._travel += np.abs(moves)
        self._last_abs_error = abs_error
        self._hold_age += 1
        self._period_count += 1
        if self._period_count % _FLUSH_PERIODS == 0 and self._ended_holds:
            self._measure_ended_holds()

    def build_responses(self, failed: Flags) -> Responses:
        """`failed` marks the episodes that passed a trip limit or diverged."""
        scenario = self._scenario
        self._close_holds(self._episodes)
        self._measure_ended_holds()
        max_error = np.maximum(self._max_error, self._last_abs_error * ~self._has_stepped)
        goals = {
            name: GoalResponse(
                **{measure: reservoir.values for measure, reservoir in reservoirs.items()},
                max_error=max_error[row],
                time_in_band=1 - self._outside_counts[row] / self._period_count,
                integrated_error=self._error_sums[1, row] * scenario.period,
                hold_episodes={measure: reservoir.episodes for measure, reservoir in reservoirs.items()},
            )
            for row, (name, reservoirs) in enumerate(zip(scenario.goals, self._reservoirs, strict=True))
        }
        travel = dict(zip(scenario.actuators, (self._travel / scenario.actuator_spans).T, strict=True))
        success = np.where(failed | self._is_unsettled, 0.0, 1.0)
        return Responses(goals, travel, success, self._long_hold_counts, self._offset_counts)

    def _close_holds(self, episodes: Ids) -> None:
        length = self._hold_age[episodes]
        slot = length * 4 // 5 // self._stride
        start_sums = self._error_sum_ring[slot % _RING_SIZE, episodes].transpose(1, 2, 0)
        tail_means = (self._error_sums[..., episodes] - start_sums) / (length - slot * self._stride)
        self._ended_holds.append((episodes, length, self._hold_state[..., episodes], tail_means))

    def _measure_ended_holds(self) -> None:
        scenario, episode_count = self._scenario, len(self._episodes)
        episodes, length, (step, overshoot, settling_periods), (offset, final_error) = (
            np.concatenate(parts, axis=-1) for parts in zip(*self._ended_holds, strict=True)
        )
        self._ended_holds.clear()
        is_long, is_large = length >= self._long_hold_periods, step != 0
        self._is_unsettled[episodes[is_long & (settling_periods >= length * 4 // 5 + 2).any(axis=0)]] = True
        self._long_hold_counts += np.bincount(episodes, is_long, episode_count)
        has_offset = np.abs(offset) > self._tolerances
        self._offset_counts += np.bincount(episodes, is_long * has_offset.mean(axis=0), episode_count)
        keys = self._random.random(len(episodes))
        for row, name in enumerate(scenario.goals):
            limit = getattr(scenario.accept.goals.get(name), "settling_time", None)
            can_settle = length * scenario.period > limit if limit else is_long
            measures = (
                (overshoot[row] / np.where(is_large[row], np.abs(step[row]), 1), is_large[row]),
                (settling_periods[row] * scenario.period, is_large[row] & can_settle),
                (offset[row], is_long),
                (final_error[row], is_long),
            )
            for reservoir, (values, is_counted) in zip(self._reservoirs[row].values(), measures, strict=True):
                reservoir.add_values(values[is_counted], episodes[is_counted], keys[is_counted])
