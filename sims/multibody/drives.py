"""A drive's own loops: PI on velocity, with a proportional position loop around it, up to `max_effort`."""

import math
from typing import Any, NamedTuple

import mujoco
import numpy as np

from ..simulator import Doubles
from .engine import compute_inverse_inertia

# Inner to outer bandwidth, the standard ratio for a cascade.
_BANDWIDTH_RATIO = 4
_MAX_BANDWIDTH_TIMES_STEP = 0.5


class DriveBinding(NamedTuple):
    column: int
    joint: int
    scale: float
    commanded_field: str  # position or velocity
    bandwidth_hz: float
    effort_range: tuple[float, float]  # Within both `max_effort` and the model's limits.
    max_speed: float
    channel: int
    channel_per_effort: float


class Drives:
    """`bandwidth` is that of the commanded loop, tuned on the model's nominal inertia."""

    def __init__(self, model: Any, bindings: list[DriveBinding], plant_count: int, step_s: float) -> None:
        self.joints = [binding.joint for binding in bindings]
        self.holding_efforts = np.zeros((plant_count, len(bindings)))  # The integrators' states.
        self.to_channels = np.zeros((len(bindings), model.nu + model.nv))
        self.substeps = 1
        if not bindings:
            return
        self._model, self._data = model, mujoco.MjData(model)
        for row, binding in zip(self.to_channels, bindings, strict=True):
            row[binding.channel] = binding.channel_per_effort
        self._columns = [binding.column for binding in bindings]
        self._scale = np.array([binding.scale for binding in bindings])
        self._min_effort, self._max_effort = np.transpose([binding.effort_range for binding in bindings])
        self._max_speed = np.array([binding.max_speed for binding in bindings])
        self._is_position_loop = np.array([binding.commanded_field == "position" for binding in bindings])
        self._outer_bandwidths = np.array([math.tau * binding.bandwidth_hz for binding in bindings])
        inner_bandwidths = self._outer_bandwidths * np.where(self._is_position_loop, _BANDWIDTH_RATIO, 1)
        inverse_inertia = compute_inverse_inertia(model)[np.ix_(self.joints, self.joints)]
        self._gain = inner_bandwidths * np.diag(np.linalg.inv(inverse_inertia))
        fastest = np.abs(np.linalg.eigvals(inverse_inertia * self._gain)).max()
        self.substeps = math.ceil(fastest * step_s / _MAX_BANDWIDTH_TIMES_STEP)
        self._reset_rate = inner_bandwidths / _BANDWIDTH_RATIO * step_s / self.substeps

    def compute_holding_efforts(self, positions: Doubles) -> Doubles:
        """The efforts that hold the nominal model still, given its springs and gravity compensation."""
        model, data = self._model, self._data
        efforts = np.zeros((len(positions), len(self.joints)))
        for row, position in enumerate(positions):
            data.qpos[:] = position
            mujoco.mj_forward(model, data)
            # With `actuatorgravcomp`, the compensation is an actuator force and not a passive one.
            compensation = data.qfrc_gravcomp * model.jnt_actgravcomp
            efforts[row] = (data.qfrc_bias - data.qfrc_passive - compensation)[self.joints]
        return np.asarray(np.clip(efforts, self._min_effort, self._max_effort))

    def compute_efforts(self, inputs: Doubles, joints: Doubles) -> Doubles:
        """Advances the loops by one drive substep, and returns their efforts."""
        positions, velocities = (half[:, self.joints] for half in np.hsplit(joints, 2))
        command = inputs[:, self._columns] * self._scale
        requested = np.where(self._is_position_loop, self._outer_bandwidths * (command - positions), command)
        error = requested.clip(-self._max_speed, self._max_speed) - velocities
        unlimited = self.holding_efforts + self._gain * error
        effort: Doubles = unlimited.clip(self._min_effort, self._max_effort)
        # Anti-windup: the integrator is frozen while the effort saturates.
        self.holding_efforts += self._reset_rate * (effort - self.holding_efforts) * (effort == unlimited)
        return effort
