"""The Simulator for a mechanism, around either engine: inputs to channels, drives, brakes and readings."""

from typing import Any

import mujoco
import numpy as np

from ..simulator import DIVERGENCE_THRESHOLD, Doubles, Flags, Ids, Timing
from .drives import Drives
from .engine import Engine, ModelQuantity, compute_inverse_inertia
from .input_routing import InputRouting
from .model_actuators import has_disable_flag
from .mujoco_engine import make_batch

# Factor on a joint's acceleration in the reference pose, to bound that in any pose.
_ACCELERATION_MARGIN = 2.0
_FRAME_FIELDS = {"body": "xpos", "site": "site_xpos"}


def _apply_couplings(model: Any, joints: Doubles) -> Doubles:
    """With each mimic or locked joint where its constraint puts it, so that no episode begins with a jump."""
    joints = joints.copy()
    is_enabled = not (has_disable_flag(model, "EQUALITY") or has_disable_flag(model, "CONSTRAINT"))
    is_coupling = (model.eq_type == mujoco.mjtEq.mjEQ_JOINT.value) & model.eq_active0 & is_enabled
    couplings = np.flatnonzero(is_coupling).tolist()
    is_chained = np.isin(model.eq_obj2id[couplings], model.eq_obj1id[couplings])
    for index in couplings * (1 + int(is_chained.sum())):
        follower, leader = model.eq_obj1id[index], model.eq_obj2id[index]
        polynomial = np.polynomial.Polynomial(model.eq_data[index, : 5 if leader >= 0 else 1])
        displacement = joints[:, leader] - model.qpos0[leader]
        joints[:, follower] = model.qpos0[follower] + polynomial(displacement)
        joints[:, model.nv + follower] = polynomial.deriv()(displacement) * joints[:, model.nv + leader]
    return joints


class MechanismSimulator:
    def __init__(
        self,
        model: Any,
        engine: Engine,
        drives: Drives,
        routing: InputRouting,
        fields: dict[int, tuple[ModelQuantity, float]],
        reads: list[ModelQuantity],
        timing: Timing,
    ) -> None:
        """`fields` maps a parameter's column to its quantity and its scale to SI."""
        plant_count = len(engine.joints)
        self._model, self._engine, self._drives, self._routing = model, engine, drives, routing
        self._fields, self._reads, self._substeps = fields, reads, timing.substeps
        self._has_loads = routing.to_loads.any()
        self._has_effort_limits = np.isfinite(routing.effort_ranges).any()
        # A drive limits its own speed.
        is_direct = routing.to_channels[:, model.nu :].any(axis=0)
        self._speed_limits = np.where(is_direct, routing.speed_limits, np.inf)
        self._has_speed_limits = np.isfinite(self._speed_limits).any()
        self._inverse_inertias = np.diag(compute_inverse_inertia(model))
        self._duration_s = timing.step_s * timing.substeps
        self._reads_efforts = any(quantity.field == "effort" for quantity in reads)
        self._friction = np.tile(model.dof_frictionloss, (plant_count, 1))
        self._braking = np.zeros(plant_count, dtype=bool)
        self._efforts = np.zeros((plant_count, model.nv))
        self.diverged = np.zeros(plant_count, dtype=bool)
        for actuator in routing.replaced_actuators:
            engine.set_actuator_power(np.arange(plant_count), actuator, False)
        # Frames come from kinematics at the present joints: an engine's own are a substep behind.
        reads_frames = any(quantity.owner != "joint" for quantity in reads)
        self._frames = make_batch(model, plant_count) if reads_frames else None
        if self._frames:
            self._frame_positions = {owner: self._frames.bind(name) for owner, name in _FRAME_FIELDS.items()}

    @property
    def state(self) -> Doubles:
        engine = self._engine
        return np.hstack([engine.joints, self._drives.holding_efforts, engine.read_internal_state()])

    def reset(self, ids: Ids, parameters: Doubles, state: Doubles, inputs: Doubles) -> None:
        model, drives = self._model, self._drives
        self._set_brakes(ids[self._braking[ids]], False)
        for column, (quantity, scale) in self._fields.items():
            self._engine.set_quantity(ids, quantity, parameters[:, column] * scale)
            if quantity.field == "friction":
                self._friction[ids, quantity.index] = parameters[:, column] * scale
        joints, holding, internal = np.hsplit(state, [2 * model.nv, 2 * model.nv + len(drives.joints)])
        joints = _apply_couplings(model, joints) if model.neq else joints
        if np.isnan(holding).any():
            steady_efforts = drives.compute_holding_efforts(joints[:, : model.nv])
            holding = np.where(np.isnan(holding), steady_efforts, holding)
        drives.holding_efforts[ids] = holding
        commanded = inputs @ self._routing.to_channels + holding @ drives.to_channels
        channels = self._finish_channels(inputs, commanded)
        self._engine.set_state(ids, joints, internal, channels[:, : model.nu])
        self._efforts[ids] = channels[:, model.nu :] + self._engine.actuator_efforts[ids]
        self.diverged[ids] = False
        self._reset_diverged()

    def step(self, inputs: Doubles, trace: bool = False, braking: Flags | None = None) -> Doubles:
        if braking is not None or self._braking.any():
            requested = np.zeros_like(self._braking) if braking is None else braking
            for engaged in (True, False):
                self._set_brakes(np.flatnonzero((requested == engaged) & (self._braking != engaged)), engaged)
        channels = inputs.reshape(-1, inputs.shape[2]) @ self._routing.to_channels
        channels = channels.reshape(*inputs.shape[:2], -1)
        speed_limits = self._find_reachable_speed_limits(channels)
        readings = []
        if trace or self._drives.joints or speed_limits is not None:
            total = np.zeros_like(self._efforts)
            for substep in range(self._substeps):
                index = substep % inputs.shape[1]
                self._efforts = self._advance_substep(inputs[:, index], channels[:, index], speed_limits)
                total += self._efforts
                if trace:
                    readings.append(self.read())
            self._efforts = total / self._substeps
        else:
            self._efforts = self._advance_engine(self._finish_channels(inputs, channels), self._substeps)
        return np.stack(readings, axis=1) if trace else self.read()[:, None]

    def read(self) -> Doubles:
        positions, velocities = np.hsplit(self._engine.joints, 2)
        joint_values = {"position": positions, "velocity": velocities, "effort": self._efforts}
        if self._frames:
            self._frames.qpos = positions
            self._frames.forward(stage=int(mujoco.mjtStage.mjSTAGE_POS))
        values = np.empty((len(positions), len(self._reads)))
        for column, (owner, index, field, *_) in enumerate(self._reads):
            if owner == "joint":
                values[:, column] = joint_values[field][:, index]
            else:
                values[:, column] = self._frame_positions[owner][:, index, "xyz".index(field)]
        return values

    def _finish_channels(self, inputs: Doubles, channels: Doubles) -> Doubles:
        """In place: limits the efforts that act on joints directly, then adds the disturbances."""
        efforts = channels[..., self._model.nu :]
        if self._has_effort_limits:
            low, high = self._routing.effort_ranges
            if efforts.max() > high.min() or efforts.min() < low.max():
                efforts.clip(low, high, out=efforts)
        if self._has_loads:
            efforts += inputs @ self._routing.to_loads
        return channels

    def _find_reachable_speed_limits(self, channels: Doubles) -> Doubles | None:
        """[plants, joints], infinite where out of reach in this call. None spares the loop over substeps."""
        if not self._has_speed_limits:
            return None
        efforts = np.maximum(np.abs(channels[:, 0]), np.abs(channels[:, -1]))[:, self._model.nu :]
        # speed change <= margin * effort / inertia * duration
        change = efforts * (_ACCELERATION_MARGIN * self._duration_s * self._inverse_inertias)
        is_reachable = np.abs(self._engine.joints[:, self._model.nv :]) + change >= self._speed_limits
        return np.where(is_reachable, self._speed_limits, np.inf) if is_reachable.any() else None

    def _advance_substep(self, inputs: Doubles, commanded: Doubles, speed_limits: Doubles | None) -> Doubles:
        """Returns the mean efforts."""
        drives, total = self._drives, np.zeros_like(self._efforts)
        for _ in range(drives.substeps):
            channels = commanded.copy()
            if speed_limits is not None:
                # At its rated speed an actuator can only decelerate the joint.
                efforts, velocities = channels[:, self._model.nu :], self._engine.joints[:, self._model.nv :]
                efforts[np.sign(efforts) * velocities >= speed_limits] = 0
            if drives.joints:
                # A drive is switched off while its brake holds.
                powered = ~self._braking[:, None] | (self._routing.brakes[drives.joints] == 0)
                drive_efforts = drives.compute_efforts(inputs, self._engine.joints) * powered
                channels += drive_efforts @ drives.to_channels
            total += self._advance_engine(self._finish_channels(inputs, channels)[:, None], 1)
        return total / drives.substeps

    def _advance_engine(self, channels: Doubles, substeps: int) -> Doubles:
        """Returns the mean efforts, if the scenario reads any."""
        self._engine.advance_substeps(channels, substeps)
        self._reset_diverged()
        if not self._reads_efforts:
            return self._efforts
        return np.asarray(channels[..., self._model.nu :].mean(axis=1) + self._engine.actuator_efforts)

    def _set_brakes(self, ids: Ids, engaged: bool) -> None:
        self._braking[ids] = engaged
        for joint in np.flatnonzero(self._routing.brakes).tolist() if len(ids) else ():
            friction = self._friction[ids, joint] + engaged * self._routing.brakes[joint]
            self._engine.set_quantity(ids, ModelQuantity("joint", joint, "friction"), friction)
            for actuator in set(self._routing.list_servos(joint)) - self._routing.replaced_actuators:
                self._engine.set_actuator_power(ids, actuator, not engaged)

    def _reset_diverged(self) -> None:
        """Resets diverged plants to the reference pose, so that no NaN reaches the solver or a reading."""
        is_bounded = np.abs(self._engine.joints) < DIVERGENCE_THRESHOLD
        if not is_bounded.all():
            model, ids = self._model, np.flatnonzero(~is_bounded.all(axis=1))
            self.diverged[ids] = True
            self._drives.holding_efforts[ids] = 0
            joints = np.tile([*model.qpos0, *np.zeros(model.nv)], (len(ids), 1))
            internal, ctrl = np.full((len(ids), 1), np.nan), np.zeros((len(ids), model.nu))
            self._engine.set_state(ids, joints, internal, ctrl)
