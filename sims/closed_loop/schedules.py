"""Setpoints and disturbances, sampled ahead: random steps, motion profiles and recorded series."""

from collections.abc import Iterable

import numpy as np

from ...plant.parsing.field_types import Span
from ...plant.scenario.root_model import Scenario
from ..simulator import Doubles, Flags, Ids
from .random_streams import RandomStreams

_NEVER = 2**60


class StepSchedule:
    """Piecewise-constant random levels. Each hold is uniform in 0.5 to 1.5 times the mean interval."""

    def __init__(
        self,
        channels: Iterable[tuple[Span, float | None]],
        period_s: float,
        count: int,
        streams: RandomStreams,
    ) -> None:
        """`channels` gives each channel's range and mean interval in seconds (None for constant)."""
        channels = list(channels)
        self._bounds, self._streams, self._period_index = [bounds for bounds, _ in channels], streams, 0
        self._low, self._high = np.reshape(self._bounds, (-1, 2)).T
        holds = [interval_s / period_s if interval_s else _NEVER for _, interval_s in channels]
        self._mean_holds = np.array(holds, dtype=float)
        self._min_hold = max(round(min(holds, default=0) / 2), 1)
        self._next_changes = np.zeros((count, len(channels)), dtype=np.int64)
        self.values = np.zeros((count, len(channels)))

    def reset(self, ids: Ids, values: Doubles | None = None) -> None:
        self.values[ids] = self._streams.sample_uniform(len(ids), self._bounds) if values is None else values
        fractions = self._streams.sample_unit(len(ids), len(self._bounds))
        self._next_changes[ids] = self._period_index + _round_holds(self._mean_holds, fractions)

    def sample_periods(self, period_count: int) -> tuple[Doubles, Flags]:
        """[periods, plants, channels]: the values after each further period, and which are new."""
        values = np.repeat(self.values[None], period_count, axis=0)
        changed, end = np.zeros(values.shape, dtype=bool), self._period_index + period_count
        while (first := self._next_changes.min(initial=_NEVER)) <= end:
            # No channel changes twice within the shortest hold, so those changes are sampled together, in
            # an order that does not depend on `period_count`.
            plants, channels = np.nonzero(self._next_changes <= min(first + self._min_hold - 1, end))
            due = self._next_changes[plants, channels]
            order = np.lexsort((due, plants * self._streams.copy_count // len(self.values)))
            plants, channels, due = plants[order], channels[order], due[order]
            level, hold = self._streams.sample_unit(len(plants), 2).T
            cells = due - self._period_index - 1, plants, channels
            values[cells], changed[cells] = (
                self._low[channels] + level * (self._high - self._low)[channels],
                True,
            )
            self._next_changes[plants, channels] = due + _round_holds(self._mean_holds[channels], hold)
        for row in range(1, period_count if self._min_hold < _NEVER // 2 else 0):
            np.copyto(values[row], values[row - 1], where=~changed[row])
        self.values, self._period_index = values[-1].copy(), end
        return values, changed


def _round_holds(mean_holds: Doubles, fractions: Doubles) -> Doubles:
    return np.asarray(np.maximum(np.round(mean_holds * (0.5 + fractions)), 1))


class Schedules:
    """A setpoint has one column per goal, then each profile's speed and acceleration."""

    def __init__(
        self, scenario: Scenario, held_out: bool, period_s: float, count: int, streams: list[RandomStreams]
    ) -> None:
        goals, self._scenario, self._period_s = list(scenario.goals.values()), scenario, period_s
        targets = [(goal.setpoint_range, goal.changes_every) for goal in goals]
        levels = [(signal.range, signal.changes_every) for signal in scenario.disturbances.values()]
        self._targets = StepSchedule(targets, period_s, count, streams[0])
        self.disturbances = StepSchedule(levels, period_s, count, streams[1])
        self.setpoint = np.zeros((count, len(scenario.setpoint_ranges)))
        self._profiled = np.array([index for index, goal in enumerate(goals) if goal.profile], dtype=int)
        self._speeds = len(goals) + 2 * np.arange(len(self._profiled))
        self._ranges = np.reshape([goal.setpoint_range for goal in goals if goal.profile], (-1, 2)).T
        limits = [(goal.profile.max_speed, goal.profile.max_acceleration) for goal in goals if goal.profile]
        self._max_speed, self._max_acceleration = np.reshape(limits, (-1, 2)).T
        self._series = series = scenario.series_data
        self._partition = series and (series.held_out if held_out else series.training)
        self.series_times_s = np.full(count, np.nan)  # NaN for a plant that follows no series.

    def reset(self, ids: Ids, disturbances: Doubles, series_times_s: Doubles) -> None:
        self.disturbances.reset(ids, disturbances)
        self._targets.reset(ids)
        self.series_times_s[ids] = series_times_s[:, 0] if len(series_times_s) else np.nan
        self._write_series(self.series_times_s, self._targets.values, self.disturbances.values)
        self.setpoint[ids] = 0
        self.setpoint[ids, : len(self._scenario.goals)] = self._targets.values[ids]

    def start_profiles(self, ids: Ids, goal_values: Doubles) -> None:
        """Each profile starts at the plant's current goal value."""
        if len(self._profiled):
            self.setpoint[ids[:, None], self._profiled] = np.clip(
                goal_values[:, self._profiled], *self._ranges
            )
            self._plan_acceleration(self.setpoint, self._targets.values)

    def sample_periods(self, period_count: int) -> tuple[Doubles, Doubles, Flags, Doubles]:
        """The first four fields of `PeriodInputs`, as [periods, plants, columns]."""
        previous_targets = self._targets.values
        targets, changed = self._targets.sample_periods(period_count)
        disturbances = self.disturbances.sample_periods(period_count)[0]
        if self._partition:
            times_s = np.empty((period_count, len(self.setpoint)))
            for row in times_s:  # Playback wraps at the end of its partition.
                row[:] = self.series_times_s + self._period_s
                row[row > self._partition.end_s] = self._partition.episode_starts_s[0]
                self.series_times_s = row
            self._write_series(times_s, targets, disturbances)
            # Only a change larger than the tolerance starts a new hold.
            tolerances = [goal.tolerance for goal in self._scenario.goals.values()]
            changed |= np.abs(np.diff(targets, axis=0, prepend=previous_targets[None])) > tolerances
            self._targets.values = targets[-1].copy()
        if len(self._profiled):
            ends, setpoints = self._follow_profiles(targets)
        else:
            ends, setpoints = np.concatenate([self.setpoint[None], targets[:-1]]), targets
        self.setpoint = setpoints[-1].copy()
        return ends, setpoints, changed, disturbances

    def _write_series(self, times_s: Doubles, targets: Doubles, disturbances: Doubles) -> None:
        if not (series := self._series):
            return
        scenario, is_playing = self._scenario, np.isfinite(times_s)
        for values, names, columns in (
            (targets, list(scenario.goals), series.goals),
            (disturbances, list(scenario.disturbances), series.disturbances),
        ):
            for name, column in columns.items():
                values[is_playing, names.index(name)] = column.sample_values(times_s[is_playing])

    def _follow_profiles(self, targets: Doubles) -> tuple[Doubles, Doubles]:
        """The setpoints at the end of each period, and at the start of the next."""
        ends, setpoints = np.empty((2, len(targets), *self.setpoint.shape))
        setpoint, speeds, profiled = self.setpoint, self._speeds, self._profiled
        for row, target in enumerate(targets):
            ends[row], speed_change = setpoint, setpoint[:, speeds + 1] * self._period_s
            ends[row][:, profiled] += (setpoint[:, speeds] + speed_change / 2) * self._period_s
            ends[row][:, speeds] += speed_change
            setpoints[row], setpoint = ends[row], setpoints[row]
            setpoint[:, : target.shape[1]], setpoint[:, profiled] = target, ends[row][:, profiled]
            self._plan_acceleration(setpoint, target)
        return ends, setpoints

    def _plan_acceleration(self, setpoint: Doubles, targets: Doubles) -> None:
        """Sets the next period's acceleration: the largest that still allows a stop at the target."""
        period_s, limit, speed = self._period_s, self._max_acceleration, setpoint[:, self._speeds]
        distance = targets[:, self._profiled] - setpoint[:, self._profiled] - speed * period_s / 2
        braking_speed = (
            np.sqrt((limit * period_s / 2) ** 2 + 2 * limit * abs(distance)) - limit * period_s / 2
        )
        target_speed = np.minimum(np.minimum(braking_speed, abs(distance) / period_s), self._max_speed)
        acceleration = (np.sign(distance) * target_speed - speed) / period_s
        setpoint[:, self._speeds + 1] = np.minimum(np.maximum(acceleration, -limit), limit)
