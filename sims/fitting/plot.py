"""Plots the model against the logs: one column per log, one row per sensor, and one for the actuators."""

import io
import math
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from ...plant.scenario.root_model import Scenario
from .validation import LogComparison

_MAX_LOGS, _MAX_POINTS = 6, 4000
_LOGGED_COLOUR, _MODEL_COLOUR = "#444444", "#0b6fb8"


# Names and units are user text, in which a dollar sign must not start math mode.
@rc_context({"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False})
def plot_comparisons(
    scenario: Scenario, fitted: dict[str, LogComparison], validated: dict[str, LogComparison]
) -> bytes:
    """Return a PNG of at most `_MAX_LOGS` logs, of which at most half are validation logs."""
    panels = [(name, "not fitted to", validated[name]) for name in list(validated)[: _MAX_LOGS // 2]]
    panels[:0] = [(name, "fitted to", fitted[name]) for name in list(fitted)[: _MAX_LOGS - len(panels)]]
    sensors = [
        (column, f"{name}, {sensor.unit}" if sensor.unit else name)
        for column, (name, sensor) in enumerate(scenario.sensors.items())
        if any(np.isfinite(comparison.logged[:, column]).any() for *_, comparison in panels)
    ]
    figure = Figure((max(8, 4.5 * len(panels)), 2.6 * len(sensors) + 2), layout="constrained")
    heights = [2] * len(sensors) + [1]
    grid = figure.subplots(len(heights), len(panels), sharex="col", squeeze=False, height_ratios=heights)
    for axes, (log_name, role, comparison) in zip(grid.T, panels, strict=True):
        rows = slice(None, None, math.ceil(len(comparison.time) / _MAX_POINTS))
        time = comparison.time[rows]
        # A NaN breaks the line between windows.
        line_time = np.where(np.diff(comparison.window_index[rows], prepend=0) > 0, np.nan, time)
        series = comparison.logged, comparison.predicted, comparison.band_low, comparison.band_high
        axes[0].set_title(f"{Path(log_name).name}\n{role}")
        for axis, (column, label) in zip(axes, sensors, strict=False):
            is_valid = np.isfinite(comparison.logged[rows, column])
            logged, predicted, low, high = (values[rows, column][is_valid] for values in series)
            axis.plot(time[is_valid], logged, ".", color=_LOGGED_COLOUR, markersize=2, label="logged")
            axis.plot(line_time[is_valid], predicted, color=_MODEL_COLOUR, linewidth=1.2, label="model")
            axis.fill_between(
                line_time[is_valid], low, high, color=_MODEL_COLOUR, alpha=0.15, lw=0, label="vary ranges"
            )
            if is_valid.any():
                margin, (bottom, top) = np.ptp(logged) or 1.0, axis.get_ylim()
                axis.set_ylim(max(bottom, logged.min() - margin), min(top, logged.max() + margin))
            axis.set_ylabel(label)
        for column, (name, actuator) in enumerate(scenario.actuators.items()):
            label = f"{name}, {actuator.unit}".strip(", ")
            axes[-1].step(line_time, comparison.inputs[rows, column], where="post", linewidth=1, label=label)
        axes[-1].set_xlabel("time, s")
    for axis in (grid[0, 0], grid[-1, 0]):
        axis.legend(frameon=False)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=110)
    return buffer.getvalue()
