"""PyBullet, a second and independent engine, on a plain URDF written from the compiled model.

It simulates rigid links, end stops, dry friction, linear damping and ideal motors, and ignores the rest of
the model. `engine_agreement` measures whether that is enough.
"""

import os
import tempfile
import weakref
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ..simulator import Doubles, Ids
from .engine import ModelQuantity, scale_inertia
from .model_actuators import ActuatorControl, get_joint_effort_range
from .urdf_writer import serialize_urdf

# One world's cost grows faster than its number of bodies, and each world takes memory.
_PLANTS_PER_WORLD = 32


@cache
def _import_pybullet() -> Any:
    """Suppresses the build time that PyBullet prints to stderr on import."""
    original_stderr, null_descriptor = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null_descriptor, 2)
    try:
        import pybullet
    finally:
        os.dup2(original_stderr, 2)
        os.close(original_stderr)
        os.close(null_descriptor)
    return pybullet


class PybulletEngine:
    def __init__(self, model: Any, plant_count: int, step_s: float, motors: list[ActuatorControl]) -> None:
        self._bullet = bullet = _import_pybullet()
        self._model = model
        self._motors = [motor for motor in dict.fromkeys(motors) if motor.is_enabled]
        self._effort_ranges = np.array([get_joint_effort_range(model, joint) for joint in range(model.nv)]).T
        self._worlds: list[int] = []
        self._plants: list[tuple[int, int]] = []
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "plant.urdf"
            path.write_bytes(serialize_urdf(model))
            for index in range(plant_count):
                if index % _PLANTS_PER_WORLD == 0:
                    self._add_world(step_s)
                world = self._worlds[-1]
                flags = bullet.URDF_USE_INERTIA_FROM_FILE
                body = bullet.loadURDF(str(path), useFixedBase=True, flags=flags, physicsClientId=world)
                self._plants.append((body, world))
        body, world = self._plants[0]
        infos = [bullet.getJointInfo(body, i, world) for i in range(bullet.getNumJoints(body, world))]
        by_joint = {info[1].decode(): info[0] for info in infos}
        self._joints = [by_joint[f"joint{index}"] for index in range(model.njnt)]
        self._links = {info[12].decode(): info[0] for info in infos}
        all_ids = np.arange(plant_count)
        for body, world in self._plants:
            # By default PyBullet damps every link and caps joint speeds.
            bullet.changeDynamics(
                body, -1, linearDamping=0, angularDamping=0, maxJointVelocity=1e30, physicsClientId=world
            )
            # By default an end stop yields to an impulse above 100 N s per step.
            for joint in self._joints:
                bullet.changeDynamics(body, joint, jointLimitForce=1e30, physicsClientId=world)
            # The plants overlap, and even shapeless links would be paired up for collision checks.
            for link in range(-1, len(infos)):
                bullet.setCollisionFilterGroupMask(body, link, 0, 0, physicsClientId=world)
        for index in range(model.njnt):
            for field in ("friction", "damping"):
                quantity = ModelQuantity("joint", index, field)
                self.set_quantity(all_ids, quantity, np.full(plant_count, quantity.get_value(model)))
        self.joints = np.zeros((plant_count, 2 * model.nv))
        self.actuator_efforts = np.zeros((plant_count, model.nv))

    def _add_world(self, step_s: float) -> None:
        bullet = self._bullet
        world = bullet.connect(bullet.DIRECT)
        weakref.finalize(self, bullet.disconnect, world)
        bullet.setGravity(*self._model.opt.gravity, physicsClientId=world)
        # No early exit from the solver: it would let one plant's result depend on its neighbours.
        bullet.setPhysicsEngineParameter(
            fixedTimeStep=step_s, numSolverIterations=10, solverResidualThreshold=0, physicsClientId=world
        )
        self._worlds.append(world)

    def set_quantity(self, ids: Ids, quantity: ModelQuantity, values: Doubles) -> None:
        bullet, index = self._bullet, quantity.index
        inertias = scale_inertia(self._model, index, values).tolist() if quantity.field == "mass" else []
        for row, (plant, value) in enumerate(zip(ids.tolist(), values.tolist(), strict=True)):
            body, world = self._plants[plant]
            if quantity.field == "mass":
                inertial = {"mass": value, "localInertiaDiagonal": inertias[row]}
                bullet.changeDynamics(body, self._links[f"body{index}"], **inertial, physicsClientId=world)
            elif quantity.field == "damping":
                bullet.changeDynamics(body, self._joints[index], jointDamping=value, physicsClientId=world)
            elif quantity.field == "friction":
                # Dry friction is a velocity motor with a target of zero. It replaces the default motor.
                bullet.setJointMotorControl2(
                    body, self._joints[index], bullet.VELOCITY_CONTROL, force=value, physicsClientId=world
                )

    def read_internal_state(self) -> Doubles:
        return np.empty((len(self.joints), 0))

    def set_actuator_power(self, ids: Ids, actuator: int, is_powered: bool) -> None:
        """Does nothing, because this engine simulates no servos."""

    def set_state(self, ids: Ids, joints: Doubles, internal: Doubles, ctrl: Doubles) -> None:
        self.joints[ids], self.actuator_efforts[ids] = joints, self._compute_motor_efforts(ctrl)
        positions, velocities = np.hsplit(joints, 2)
        for plant, displacements, speeds in zip(ids, positions - self._model.qpos0, velocities, strict=True):
            body, world = self._plants[plant]
            for joint, position, velocity in zip(self._joints, displacements, speeds, strict=True):
                self._bullet.resetJointState(body, joint, position, velocity, world)

    def _compute_motor_efforts(self, ctrl: Doubles) -> Doubles:
        efforts = np.zeros((*ctrl.shape[:-1], self._model.nv))
        for motor in self._motors:
            requested = ctrl[..., motor.ctrl_index] / motor.ctrl_per_unit
            efforts[..., motor.joint_index] += requested.clip(*motor.command_range)
        return np.asarray(efforts.clip(*self._effort_ranges))

    def advance_substeps(self, channels: Doubles, substeps: int) -> None:
        efforts = channels[..., self._model.nu :]
        if self._motors:
            motor_efforts = self._compute_motor_efforts(channels)
            efforts, self.actuator_efforts = efforts + motor_efforts, motor_efforts.mean(axis=1)
        bullet, joints = self._bullet, self._joints
        set_efforts, mode = bullet.setJointMotorControlArray, bullet.TORQUE_CONTROL
        series = efforts.swapaxes(0, 1).tolist()
        for substep in range(substeps):
            # Efforts are cleared by every step, so each substep sets them again.
            for (body, world), forces in zip(self._plants, series[substep % len(series)], strict=True):
                set_efforts(body, joints, mode, forces=forces, physicsClientId=world)
            for world in self._worlds:
                bullet.stepSimulation(world)
        read_states = bullet.getJointStates
        states = [state[:2] for body, world in self._plants for state in read_states(body, joints, world)]
        positions, velocities = np.reshape([*zip(*states, strict=True)], (2, -1, len(joints)))
        self.joints = np.hstack([positions + self._model.qpos0, velocities])
