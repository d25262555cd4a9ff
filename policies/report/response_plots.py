"""Plots of the held-out episodes: costs, response percentiles and single episodes."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from ...deploy.control.array_backend import Array
from ...deploy.control.signal_spec import SignalSpec
from ...deploy.control.signals import SignalCalculator
from ...plant.parsing.field_types import format_seconds
from ...plant.scenario.root_model import Scenario
from ...sims.simulator import Doubles, Flags, Ids
from ..evaluation.trials import SupervisedTrial
from ..step_metrics import detect_large_steps
from .chart import WHOLE_AXIS, Chart, Figure, build_staircase, format_axis_label

_MIN_STEP_COUNT = 20  # With fewer large steps, the absolute error is plotted instead.
_MAX_POINT_COUNT = 400
_DRAW_ORDER = ("baseline", "policy")

Trials = Mapping[str, SupervisedTrial]


def select_episodes(trial: SupervisedTrial) -> tuple[int, int]:
    """The indices of the episodes with the median and the highest cost."""
    order = np.argsort(trial.rollout.cost)
    return int(order[len(order) // 2]), int(order[-1])


def plot_costs(trials: Trials, names: Mapping[str, str]) -> Figure:
    distribution = Chart("cost per step", "episodes at or below (%)", "All episodes")
    for role in _DRAW_ORDER:
        cost = np.sort(trials[role].rollout.cost)
        distribution.add_line(cost, np.linspace(0, 100, len(cost)), role)
        distribution.legend[role] = names[role]
    counts, edges = np.histogram(trials["baseline"].rollout.cost - trials["policy"].rollout.cost, 41)
    x_label = f"cost per step saved against the {names['baseline']}"
    histogram = Chart(x_label, "episodes", "Paired by episode", y_range=(0, 1.05 * counts.max()))
    is_saving = edges[:-1] + edges[1:] > 0
    for role, in_group in (("policy", is_saving), ("baseline", ~is_saving)):
        histogram.add_area(*build_staircase(edges, counts * in_group), 0, role)
    histogram.add_line(0, WHOLE_AXIS, "baseline")
    return Figure([distribution, histogram])


def plot_responses(scenario: Scenario, signal_spec: SignalSpec, trials: Trials) -> Figure:
    """Per goal, the median and the 5 to 95% band of the responses."""
    traces = {role: trials[role].traces.columns for role in _DRAW_ORDER}
    row_count, row_s = trials["policy"].traces.row_count, trials["policy"].traces.row_seconds
    intervals = [goal.changes_every for goal in scenario.goals.values() if goal.changes_every]

    def compute_window_rows(interval_s: float | None) -> int:
        """Shorter than `interval_s`, so that many holds cover the whole window."""
        return max(1, round(min(0.8 * interval_s / row_s, row_count / 2))) if interval_s else row_count

    charts = []
    for column, (name, goal) in enumerate(scenario.goals.items()):
        window = compute_window_rows(goal.changes_every)
        series = {role: compute_step_responses(signal_spec, traces[role], column, window) for role in traces}
        has_steps = not goal.profile and all(steps.shape[1] >= _MIN_STEP_COUNT for steps in series.values())
        if has_steps:
            chart = Chart("time since the step (s)", "fraction of the step (%)", f"{name}: setpoint steps")
        else:
            window = compute_window_rows(min(intervals) / len(intervals) if intervals else None)
            for role, trace in traces.items():
                rows, episodes = _find_holds(trace["changed"].any(axis=-1), window)
                series[role] = np.abs(trace["error"][rows, episodes, column])
            chart = Chart(
                f"time since {'a new target' if intervals else 'the start'} (s)",
                format_axis_label("error", signal_spec.setpoints[name].unit),
                f"{name}: distance from its {'band' if goal.band else 'setpoint'}",
            )
        chart.add_line(WHOLE_AXIS, 100 if has_steps else goal.tolerance, "dotted")
        time = np.arange(0 if has_steps else 1, window + 1) * row_s
        chart.x_range, stride = (0, time[-1]), math.ceil(len(time) / _MAX_POINT_COUNT)
        for role, values in series.items():
            if values.size:
                low, median, high = np.percentile(values[::stride], [5, 50, 95], axis=1)
                chart.add_area(time[::stride], low, high, f"{role} translucent")
                chart.add_line(time[::stride], median, role)
        charts.append(chart)
    return Figure(charts, min(len(charts), 3), 270)


def compute_step_responses(
    signal_spec: SignalSpec, traces: dict[str, Array], column: int, window: int
) -> Doubles:
    """[1 + window, steps]: the responses of goal `column` to its large steps, in percent of each step.

    The start of an episode is excluded, because the handover to the controller is in progress then.
    """
    goals, error = list(signal_spec.goals.values()), traces["error"]
    jumps = np.diff(traces["setpoint"][..., : len(goals)], axis=0)
    start_errors = SignalCalculator(signal_spec).wrap_goal_angles(error[:-1] + jumps)[..., column]
    changed = traces["changed"][..., column] > 0
    steps = np.zeros(changed.shape)
    steps[1:] = detect_large_steps(changed[1:], start_errors, goals[column].tolerance)
    rows, episodes = _find_holds(changed, window)
    sizes = steps[rows[0], episodes]
    errors = np.vstack([sizes, error[rows, episodes, column]])[:, sizes != 0]
    return np.asarray(100 * (1 - errors / errors[0]))


def _find_holds(changed: Flags, window: int) -> tuple[Ids, Ids]:
    """Row indices [window, holds] and episode indices [holds] of the holds of at least `window` rows."""
    end, change_counts = len(changed) - window + 1, np.cumsum(changed, axis=0)
    first_rows, episodes = np.nonzero(changed[:end] & (change_counts[window - 1 :] == change_counts[:end]))
    return first_rows + np.arange(window)[:, None], episodes


def plot_episodes(scenario: Scenario, signal_spec: SignalSpec, trials: Trials) -> Figure:
    """The policy's median episode on the left and its worst on the right."""
    row_count, row_s = trials["policy"].traces.row_count, trials["policy"].traces.row_seconds
    time, columns = np.arange(row_count + 1, dtype=float) * row_s, []
    is_partial = time[-1] + row_s <= scenario.episode_step_count * scenario.period
    title_suffix = f", first {format_seconds(time[-1])}" if is_partial else ""
    for label, episode in zip(("Median", "Worst"), select_episodes(trials["policy"]), strict=True):
        traces = {
            role: {name: values[:, episode] for name, values in trials[role].traces.columns.items()}
            for role in _DRAW_ORDER
        }
        columns.append(list(_plot_episode(scenario, signal_spec, traces, time)))
        columns[-1][0].title = f"{label} episode{title_suffix}"
    return Figure([chart for row in zip(*columns, strict=True) for chart in row], row_height_px=185)


def _plot_episode(
    scenario: Scenario, signal_spec: SignalSpec, traces: dict[str, dict[str, Array]], time: Doubles
) -> Iterator[Chart]:
    """One chart per goal, actuator and sensor of a series. `time` has the rows' boundaries, in seconds."""
    signals = SignalCalculator(signal_spec)

    def create_chart(name: str, unit: str) -> Chart:
        return Chart("time (s)", format_axis_label(name, unit), x_range=(0, time[-1]))

    for column, (name, goal) in enumerate(scenario.goals.items()):
        label = f"{name} past its band" if goal.band and goal.truth else name
        chart = create_chart(label, signal_spec.setpoints[name].unit)
        if goal.band and not goal.truth:
            chart.add_area(WHOLE_AXIS, *goal.band, "range")
        for role, trace in traces.items():
            values = -trace["error"][:, column]
            if not goal.band:
                # A profile moves during the period, and the error is against its value at the end.
                setpoint = trace["setpoint"][1 if goal.profile else 0 :, column]
                values = setpoint + values[: len(setpoint)]
            elif not goal.truth:
                true_signals = signals.compute_signals(trace["truth"], trace["setpoint"])
                values = signals.compute_goal_values(true_signals)[:, column]
            chart.add_line(time[1 : len(values) + 1], values, role)
        if not goal.band:
            chart.add_line(*build_staircase(time, setpoint), "dotted")
        yield chart
    for column, (name, actuator) in enumerate(scenario.actuators.items()):
        chart = create_chart(name, actuator.unit)
        for role, trace in traces.items():
            chart.add_line(*build_staircase(time, trace["command"][:, column]), f"{role} thin")
        yield chart
    # An input from a series, such as a tariff, explains much of what the controllers do.
    series_names = scenario.series_data.disturbances.keys() if scenario.series_data else set()
    for column, (name, sensor) in enumerate(scenario.sensors.items()):
        if sensor.reads.names & series_names and not sensor.wraps:
            chart = create_chart(name, sensor.unit)
            chart.add_line(time[1:], traces["policy"]["truth"][:, column], "thin")
            yield chart
