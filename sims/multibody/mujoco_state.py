"""The part of MuJoCo's state that is not joint positions and velocities, as named columns.

With these columns, the state passed to a reset determines a plant's trajectory completely.
"""

import copy
import math
from typing import Any, NamedTuple

import mujoco
import numpy as np

from ..simulator import Doubles, Ids
from .model_actuators import get_actuator_name, get_feedback_gains, list_controls

# A delay of more periods than this is stored in bins longer than a period.
_MAX_HISTORY_BINS = 24
_DATA_FIELDS = ("act", "plastic", "plugin_state")


class _DelayLine(NamedTuple):
    """An actuator's `ctrl` history. Its state is the mean `ctrl` in each bin of age, newest bin first."""

    time_slice: slice  # In `history`.
    value_slice: slice  # In `history`, [samples, controls] flattened.
    ctrl_slice: slice
    state_slice: slice  # [bins, controls] flattened.
    bin_count: int
    bin_width_s: float

    def compute_bin_indices(self, batch: Any, ids: Ids | slice) -> Any:
        """[plants, samples]. A sample older than the last bin has an index of `bin_count` or more."""
        ages = batch.time[ids, None] - batch.history[ids, self.time_slice]
        return (ages / self.bin_width_s - 1e-6).astype(int)


class InternalState:
    """Columns are the activations, the plastic and plugin states, then the delay lines."""

    def __init__(self, model: Any, period_s: float) -> None:
        self._model, data = model, mujoco.MjData(model)
        self.names: list[str] = []
        sizes = {field: len(getattr(data, field)) for field in _DATA_FIELDS}
        self._field_slices = {field: self._add_columns(field, size) for field, size in sizes.items() if size}
        self._defaults = np.concatenate([getattr(data, field) for field in _DATA_FIELDS])
        delayed_actuators = np.flatnonzero(model.actuator_delay).tolist()
        self._delay_lines = [self._add_delay_line(actuator, period_s) for actuator in delayed_actuators]
        self._act_per_ctrl, self._act_per_position = _compute_rest_gains(model)

    def compute_rest_values(self, positions: Doubles, ctrl: Doubles) -> Doubles:
        """The steady state under a constant `ctrl`. An integrating servo holds `positions`."""
        model, values = self._model, np.zeros((len(ctrl), len(self.names)))
        values[:, : len(self._defaults)] = self._defaults
        limits = np.where(model.actuator_ctrllimited, model.actuator_ctrlrange.T, [[-np.inf], [np.inf]])
        values[:, : model.na] = ctrl.clip(*limits) @ self._act_per_ctrl + positions @ self._act_per_position
        for line in self._delay_lines:
            values[:, line.state_slice] = np.tile(ctrl[:, line.ctrl_slice], line.bin_count)
        return values

    def read_values(self, batch: Any) -> Doubles:
        values = np.empty((batch.nsim, len(self.names)))
        for field, columns in self._field_slices.items():
            values[:, columns] = batch.bind(field)
        for line in self._delay_lines:
            bins = line.compute_bin_indices(batch, slice(None))
            samples = batch.history[:, line.value_slice].reshape(*bins.shape, -1)
            is_in_bin = bins[:, None] == np.arange(line.bin_count)[:, None]
            means = is_in_bin @ samples / np.maximum(is_in_bin.sum(axis=2, keepdims=True), 1)
            values[:, line.state_slice] = means.reshape(batch.nsim, -1)
        return values

    def write_values(self, batch: Any, ids: Ids, values: Doubles) -> None:
        for field, columns in self._field_slices.items():
            batch.bind(field)[ids] = values[:, columns]
        for line in self._delay_lines:
            bins = np.minimum(line.compute_bin_indices(batch, ids), line.bin_count - 1)
            means = values[:, line.state_slice].reshape(len(ids), line.bin_count, -1)
            samples = np.take_along_axis(means, bins[:, :, None], axis=1)
            batch.history[ids, line.value_slice] = samples.reshape(len(ids), -1)

    def _add_columns(self, prefix: str, column_count: int) -> slice:
        self.names += [f"{prefix}[{index}]" for index in range(column_count)]
        return slice(len(self.names) - column_count, len(self.names))

    def _add_delay_line(self, actuator: int, period_s: float) -> _DelayLine:
        model, delay_s = self._model, self._model.actuator_delay[actuator]
        sample_count, ctrl_count = model.actuator_history[actuator, 0], model.actuator_ctrlnum[actuator]
        bin_width_s = max(period_s, delay_s / _MAX_HISTORY_BINS)
        bin_count = max(1, math.ceil(delay_s / bin_width_s - 1e-6))
        # MuJoCo's layout is [user slot, cursor, times, values].
        first_time, first_ctrl = model.actuator_historyadr[actuator] + 2, model.actuator_ctrladr[actuator]
        first_value = first_time + sample_count
        return _DelayLine(
            slice(first_time, first_value),
            slice(first_value, first_value + sample_count * ctrl_count),
            slice(first_ctrl, first_ctrl + ctrl_count),
            self._add_columns(f"{get_actuator_name(model, actuator)}.history", bin_count * ctrl_count),
            bin_count,
            bin_width_s,
        )


def _compute_rest_gains(model: Any) -> tuple[Doubles, Doubles]:
    """[controls, activations] and [joints, activations]."""
    act_per_ctrl, act_per_position = np.zeros((model.nu, model.na)), np.zeros((model.nq, model.na))
    if not model.na:
        return act_per_ctrl, act_per_position
    model = copy.copy(model)
    model.actuator_delay[:], model.actuator_ctrllimited[:], model.actuator_actlimited[:] = 0, False, False
    data = mujoco.MjData(model)
    data.ctrl[:] = 0.5

    def compute_rates(activation: float) -> Doubles:
        data.act[:] = activation
        mujoco.mj_forward(model, data)
        return np.array(data.act_dot)

    # A filter or a slew limiter follows its actuator's first control: it moves until it equals that.
    is_follower = (compute_rates(0.0) != 0) & (compute_rates(0.5) == 0)
    for actuator in np.flatnonzero(model.actuator_actnum * model.actuator_ctrlnum).tolist():
        columns = model.actuator_actadr[actuator] + np.arange(model.actuator_actnum[actuator])
        act_per_ctrl[model.actuator_ctrladr[actuator], columns] = is_follower[columns]
    for control in list_controls(model):
        actuator = control.actuator_index
        is_integrator = model.actuator_dyntype[actuator] == mujoco.mjtDyn.mjDYN_INTEGRATOR.value
        if is_integrator and get_feedback_gains(model, actuator)[0]:
            act_per_position[control.joint_index, model.actuator_actadr[actuator]] = control.ctrl_per_unit
    return act_per_ctrl, act_per_position
