"""Simulates the plant on logged inputs, for many windows and many trial values in one batch."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ..closed_loop.equations import EquationSimulator
from ..closed_loop.instruments import compute_lag_weights, scan_stiction_and_lag
from ..closed_loop.numpy_backend import SIMULATION
from ..closed_loop.stiction import StictionState
from ..simulator import Doubles, Ids
from .chunked_scan import scan_in_chunks
from .parameter_layout import KNOT_COUNT, LINEAR_KEYS, STICTION_KEYS, ParameterLayout
from .windows import LogWindow

_NO_STICTION = np.zeros(0)


class OpenLoopSimulation:
    """Per-sample arrays concatenate the rows of all windows."""

    def __init__(self, layout: ParameterLayout, windows: list[LogWindow]) -> None:
        self._layout, self._windows = layout, windows
        duration_s = max(window.duration_s for window in windows)
        self._interval_count = math.ceil(duration_s / layout.interval_s - 1e-6)
        self._warmup_steps = math.ceil(layout.compute_memory_s("actuators") / layout.step_s) + 1
        step_count = self._interval_count * layout.substep_count
        self._step_edges_s = np.arange(-self._warmup_steps, step_count + 1) * layout.step_s
        self.window_index = np.repeat(np.arange(len(windows)), [len(window.time) for window in windows])
        self.time = np.concatenate([window.time for window in windows])
        self._elapsed_s = np.concatenate([window.time - window.time[0] for window in windows])
        self.readings = np.concatenate([window.readings for window in windows])
        # Mask the first readings of a window, in which a slow sensor still reports earlier values.
        memory_s = layout.compute_memory_s("sensors")
        masked_s = [0 if window.is_run_start else min(memory_s, window.duration_s / 2) for window in windows]
        self.readings[self._elapsed_s < np.take(masked_s, self.window_index)] = np.nan
        self.has_reading = np.isfinite(self.readings)
        self._logged_inputs = self._resample_inputs()
        self._is_segment_start = np.array([window.rows.start == 0 for window in windows])
        self._is_unlogged = np.isnan([window.segment.inputs[0] for window in windows])

    @np.errstate(all="ignore")
    def compute_errors(self, value_rows: Doubles) -> Doubles:
        """Map [trials, windows, slots] to predicted minus logged readings, [trials, samples, sensors].

        The error is 0 where the log has no reading, and NaN where the simulation diverged.
        """
        layout, plant_rows = self._layout, np.concatenate(value_rows)
        outputs = self._simulate_plants(plant_rows, *self._compute_plant_inputs(plant_rows))
        predicted = np.empty((len(value_rows), *self.readings.shape))
        plants = np.arange(len(value_rows))[:, None] * len(self._windows) + self.window_index
        for column, name in enumerate(layout.scenario.sensors):
            delay_s, lag_s, bias = layout.select_settings(plant_rows, "sensors", name, *LINEAR_KEYS)
            values = _apply_stiction_and_lag(outputs[:, :, column], lag_s / layout.interval_s)
            # Usually all trials share the delay, and then the interpolation weights are computed once.
            delay_s = delay_s.reshape(len(value_rows), -1)[: None if np.ptp(delay_s) else 1]
            position = (self._elapsed_s - delay_s[:, self.window_index]) / layout.interval_s
            fraction, index = np.modf(np.clip(position, 0, self._interval_count - 1e-9))
            index = plants * values.shape[1] + index.astype(int)
            left, right = values.take(index), values.take(index + 1)
            predicted[..., column] = left + fraction * (right - left) + bias[plants]
        return np.where(self.has_reading, layout.wrap_angles(predicted - self.readings), 0.0)

    def _resample_inputs(self) -> Doubles:
        """Return [inputs, windows, warm-up steps + substeps]: each held input's mean over each substep."""
        series = np.empty((len(self._layout.input_names), len(self._windows), len(self._step_edges_s) - 1))
        for index, window in enumerate(self._windows):
            time, edges_s = window.segment.time, window.time[0] + self._step_edges_s
            first_row, last_row = np.maximum(np.searchsorted(time, edges_s[[0, -1]], "right") - 1, 0)
            times_s = np.r_[0, time[first_row + 1 : last_row + 1] - edges_s[0], edges_s[-1] - edges_s[0]]
            for column, levels in enumerate(window.segment.inputs[first_row : last_row + 1].T):
                integral = np.r_[0, np.cumsum(levels * np.diff(times_s))]
                series[column, index] = np.diff(np.interp(edges_s - edges_s[0], times_s, integral))
        return series / self._layout.step_s

    def _compute_plant_inputs(self, plant_rows: Doubles) -> tuple[Doubles, Ids]:
        """Return the distinct inputs, [cases, intervals, substeps, inputs], and each plant's case index."""
        layout, distinct_series, series_indices = self._layout, [], []
        window_index = np.arange(len(plant_rows)) % len(self._windows)
        for column, name in enumerate(layout.input_names):
            settings = plant_rows[:, :0]
            transform: Callable[[Doubles, Doubles], Doubles] | None = None
            if name in layout.scenario.actuators:
                keys = LINEAR_KEYS + STICTION_KEYS
                settings = layout.select_settings(plant_rows, "actuators", name, *keys).T
                transform = self._apply_actuator
            elif (sensor := layout.disturbance_sensors.get(name)) and not self._is_unlogged[:, column].any():
                latency_s = layout.select_settings(plant_rows, "sensors", sensor, "lateness").T
                settings, transform = -latency_s / layout.step_s, _apply_delays
            elif name in layout.knots:
                first_slot, spacing_s = layout.knots[name]
                settings = plant_rows[:, first_slot : first_slot + KNOT_COUNT]
                transform = partial(self._add_knot_offsets, spacing_s=spacing_s)
            # Most trials share an input's series, so compute each distinct one once.
            initial_inputs = plant_rows[:, layout.initial_input_slots.start + column]
            cases = np.column_stack([window_index, initial_inputs, settings])
            cases, indices = np.unique(cases, axis=0, return_inverse=True)
            windows, initial = cases[:, 0].astype(int), cases[:, 1:2]
            series, is_first = self._logged_inputs[column, windows], self._is_segment_start[windows]
            series[is_first, : self._warmup_steps] = initial[is_first]
            series[self._is_unlogged[windows, column]] = initial[self._is_unlogged[windows, column]]
            series = transform(series, cases[:, 2:]) if transform else series
            distinct_series.append(series[:, self._warmup_steps :])
            series_indices.append(indices)
        combinations, case_index = np.unique(series_indices, axis=1, return_inverse=True)
        inputs = np.dstack([series[rows] for series, rows in zip(distinct_series, combinations, strict=True)])
        return inputs.reshape(len(inputs), self._interval_count, layout.substep_count, -1), case_index

    def _apply_actuator(self, series: Doubles, settings: Doubles) -> Doubles:
        """The columns of `settings` are `LINEAR_KEYS`, then `STICTION_KEYS`."""
        layout, (delays, lags) = self._layout, settings[:, :2].T / self._layout.step_s
        restick_substeps = layout.stage.compute_timing(layout.scenario).substeps
        # The delay comes last, because stiction would suppress the effect of a fractional one.
        series = _apply_stiction_and_lag(series + settings[:, 2:3], lags, settings[:, 3:], restick_substeps)
        return _apply_delays(series, delays[:, None])

    def _add_knot_offsets(self, series: Doubles, knots: Doubles, spacing_s: float) -> Doubles:
        position = np.minimum(self._step_edges_s[1:] / spacing_s, KNOT_COUNT)
        hat_functions = np.maximum(1 - np.abs(position - np.arange(1, KNOT_COUNT + 1)[:, None]), 0)
        return np.asarray(series + knots @ hat_functions)

    def _simulate_plants(self, plant_rows: Doubles, inputs: Doubles, case_index: Ids) -> Doubles:
        """Return the true sensor values, [plants, 1 + intervals, sensors]."""
        layout, starts = self._layout, self._layout.build_episodes(plant_rows)
        simulator = layout.start_simulator(starts, self._interval_count * layout.interval_s)
        variables = np.empty((len(plant_rows), 1 + self._interval_count, len(layout.physics.variables)))
        variables[:, 0] = simulator.read()
        if isinstance(simulator, EquationSimulator):
            # Only a reset uses `max_delay_s`, and each distinct value would need a new compilation.
            timing = replace(simulator.integrator.timing, max_delay_s=0)
            scan = replace(simulator.integrator, timing=timing).advance_periods
            variables[:, 1:] = scan_in_chunks(scan, simulator.memory, inputs, case_index, timing.substeps)
        else:  # An engine or the user's code, which keeps its own state.
            for index in range(self._interval_count):
                variables[:, 1 + index] = simulator.step(inputs[case_index, index])[:, 0]
                variables[simulator.diverged, 1 + index] = np.nan
        mean_inputs = np.hstack([starts.inputs[:, None], inputs.mean(axis=2)[case_index]])
        scope = layout.outputs.build_scope(starts.parameters[:, None], mean_inputs, variables)
        return np.asarray(layout.outputs.compute_sensors(scope))


def _apply_stiction_and_lag(
    series: Doubles, lags: Doubles, sizes: Doubles = _NO_STICTION, restick_substeps: int = 0
) -> Doubles:
    """Filter each row of `series`, from rest. `lags` are in samples, and `sizes` is [rows, `STICTION_KEYS`].

    A lag's mean response to a held input equals its sampled response to a piecewise linear one, so this
    serves both actuators and sensors.
    """
    stiction = StictionState.create_at_rest(series[:, 0]) if sizes.any() else None
    if not stiction and not lags.any():
        return series
    decays = tuple(1 - weight for weight in compute_lag_weights(lags))
    state = (stiction, series[:, 0]), tuple(sizes.T) if stiction else None, decays
    scan = partial(scan_stiction_and_lag, SIMULATION, restick_substeps)
    return scan_in_chunks(scan, state, series, np.arange(len(series)))


def _apply_delays(series: Doubles, delays: Doubles) -> Doubles:
    """Delay each row by its own number of samples, which may be fractional."""
    if not delays.any():
        return series
    grid = np.arange(series.shape[1])
    return np.array([np.interp(grid - delay, grid, row) for row, delay in zip(series, delays, strict=True)])
