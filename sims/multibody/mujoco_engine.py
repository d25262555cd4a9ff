"""MuJoCo, threaded over the batch. It runs the model's own actuators, integrator and options."""

import copy
import os
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import Batch, SimulationError

from ..simulator import Doubles, Ids
from .engine import MODEL_FIELDS, RIGID_IMPEDANCE, ModelQuantity, scale_inertia
from .mujoco_state import InternalState

_PLANTS_PER_THREAD = 32
_NO_STAGE = int(mujoco.mjtStage.mjSTAGE_NONE)
_CHANNELS = mujoco.mjtState.mjSTATE_CTRL.value | mujoco.mjtState.mjSTATE_QFRC_APPLIED.value
_SLEEP = mujoco.mjtEnableBit.mjENBL_SLEEP.value
_DEFAULT_SOLREF, _DEFAULT_SOLIMP = np.zeros(mujoco.mjNREF), np.zeros(mujoco.mjNIMP)
mujoco.mj_defaultSolRefImp(_DEFAULT_SOLREF, _DEFAULT_SOLIMP)


def make_batch(model: Any, plant_count: int) -> Any:
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    thread_count = max(1, min(core_count, plant_count // _PLANTS_PER_THREAD))
    return Batch(model, plant_count, thread_count, persistent=bool(model.opt.enableflags & _SLEEP))


def _make_friction_static(solref: Doubles, solimp: Doubles, step_s: float) -> None:
    """With MuJoCo's default softness, dry friction creeps under any load. A file's own values are kept."""
    is_default = (solref == _DEFAULT_SOLREF).all(axis=1) & (solimp == _DEFAULT_SOLIMP).all(axis=1)
    # The reference acceleration is -2 v / timeconst, so this timeconst stops a joint in one step.
    solref[is_default, 0], solimp[is_default, :2] = 2 * step_s, RIGID_IMPEDANCE


class MujocoEngine:
    def __init__(
        self, model: Any, plant_count: int, step_s: float, period_s: float, reads_efforts: bool, smooth: bool
    ) -> None:
        """A `smooth` engine is for differentiating: it has neither dry friction nor sleep."""
        self._model = model = copy.copy(model)
        model.opt.timestep = step_s
        _make_friction_static(model.dof_solref, model.dof_solimp, step_s)
        _make_friction_static(model.tendon_solref_fri, model.tendon_solimp_fri, step_s)
        if smooth:
            model.opt.enableflags &= ~_SLEEP
        # Without AUTORESET a diverged plant stays visibly diverged. The others only save time.
        unused = ["AUTORESET", "SENSOR"] + ["ISLAND"] * (not model.opt.enableflags & _SLEEP)
        can_touch = model.geom_contype.any() or model.npair or model.nflex
        unused += ["CONTACT"] * (not can_touch) + ["FRICTIONLOSS"] * smooth
        for feature in unused:
            model.opt.disableflags |= int(getattr(mujoco.mjtDisableBit, f"mjDSBL_{feature}"))
        self._batch = make_batch(model, plant_count)
        self._positions, self._velocities = self._batch.bind("qpos"), self._batch.bind("qvel")
        self._ctrl, self._efforts = self._batch.bind("ctrl"), self._batch.bind("qfrc_applied")
        self._internal = InternalState(model, period_s)
        self._records_efforts = reads_efforts and bool(model.nactuator)
        self._has_stale_constants = np.zeros(plant_count, dtype=bool)
        self.joints = np.zeros((plant_count, 2 * model.nv))
        self.actuator_efforts = np.zeros((plant_count, model.nv))

    def read_internal_state(self) -> Doubles:
        return self._internal.read_values(self._batch)

    def set_quantity(self, ids: Ids, quantity: ModelQuantity, values: Doubles) -> None:
        field = self._batch.expand(MODEL_FIELDS[quantity.field])
        if quantity.field in ("mass", "armature"):
            self._has_stale_constants[ids] |= field[ids, quantity.index] != values
        field[ids, quantity.index] = values
        if quantity.field == "mass":
            inertias = scale_inertia(self._model, quantity.index, values)
            self._batch.expand("body_inertia")[ids, quantity.index] = inertias

    def set_actuator_power(self, ids: Ids, actuator: int, is_powered: bool) -> None:
        # A force range of zero keeps the actuator's armature and damping.
        is_limited = self._model.actuator_forcelimited[actuator] or not is_powered
        self._batch.expand("actuator_forcelimited")[ids, actuator] = is_limited
        limits = self._model.actuator_forcerange[actuator] * is_powered
        self._batch.expand("actuator_forcerange")[ids, actuator] = limits

    def set_state(self, ids: Ids, joints: Doubles, internal: Doubles, ctrl: Doubles) -> None:
        if self._has_stale_constants.any():
            self._batch.set_const(self._has_stale_constants)
            self._has_stale_constants[:] = False
        self._batch.reset(ids, stage=_NO_STAGE)
        positions, self._velocities[ids] = np.hsplit(joints, 2)
        self._positions[ids], self._ctrl[ids], self.joints[ids] = positions, ctrl, joints
        if self._internal.names:
            at_rest = self._internal.compute_rest_values(positions, ctrl)
            self._internal.write_values(self._batch, ids, np.where(np.isnan(internal), at_rest, internal))
        if self._records_efforts:
            self._batch.forward(ids)
            self.actuator_efforts[ids] = self._batch.bind("qfrc_actuator")[ids]

    def advance_substeps(self, channels: Doubles, substeps: int) -> None:
        try:
            if self._records_efforts:
                records = self._batch.rollout(substeps, channels, _CHANNELS, record=("qfrc_actuator",))
                self.actuator_efforts = records["qfrc_actuator"].mean(axis=1)
            elif channels.shape[1] == 1:
                ctrl_count = self._model.nu
                self._ctrl[:], self._efforts[:] = channels[:, 0, :ctrl_count], channels[:, 0, ctrl_count:]
                self._batch.step(nstep=substeps)
            else:
                self._batch.rollout(substeps, channels, _CHANNELS, record=())
        except SimulationError as error:
            self._velocities[error.ids] = np.nan
        self.joints = np.hstack([self._positions, self._velocities])
        if self._batch.warning.any():
            self.joints[self._batch.warning.reshape(len(self.joints), -1).any(axis=1)] = np.nan
