"""Applies `plant.joints.NAME.locked` to a model's spec, and keeps every other constraint."""

from typing import Any

import mujoco
import numpy as np
from numpy.polynomial import Polynomial

from .engine import RIGID_IMPEDANCE

_JOINT_EQUALITY = mujoco.mjtEq.mjEQ_JOINT
_JOINT_TRANSMISSIONS = (mujoco.mjtTrn.mjTRN_JOINT, mujoco.mjtTrn.mjTRN_JOINTINPARENT)


def lock_joints(spec: Any, displacements: dict[str, float]) -> None:
    """`displacements` are from each joint's reference position, in SI units.

    A joint is removed if nothing else depends on it. Otherwise a rigid equality constraint holds it, as
    one holds each joint that is coupled to it, so that the scenario can still read that joint.
    """
    locked = _propagate_displacements(spec, displacements)
    for equality in list(spec.equalities):
        if equality.type == _JOINT_EQUALITY and {equality.name1, equality.name2} & locked.keys():
            spec.delete(equality)
    # Welds, connections and tendons take their rest lengths from the reference pose, which must then stay.
    is_pose_fixed = any(equality.type != _JOINT_EQUALITY for equality in spec.equalities)
    for joint in [joint for joint in spec.joints if joint.name in locked]:
        name, displacement = joint.name, locked[joint.name]
        is_movable = not is_pose_fixed and joint.parent.joints[0].name == name
        if name not in displacements or spec.tendons or (displacement and not is_movable):
            _add_lock_constraint(spec, name, displacement)
            continue
        if displacement:
            _move_link(spec, joint, displacement)
        for actuator in list(spec.actuators):
            if actuator.trntype in _JOINT_TRANSMISSIONS and actuator.target == name:
                spec.delete(actuator)
        spec.delete(joint)


def _propagate_displacements(spec: Any, displacements: dict[str, float]) -> dict[str, float]:
    """Adds the joints coupled to a locked one, by follower = polynomial(leader)."""
    locked = dict(displacements)
    couplings = [
        (equality.name1, equality.name2, Polynomial(equality.data[:5]))
        for equality in spec.equalities
        if equality.type == _JOINT_EQUALITY and equality.active and equality.name2
    ]
    for follower, leader, polynomial in couplings * len(couplings):
        if leader in locked and follower not in locked:
            locked[follower] = float(polynomial(locked[leader]))
        elif follower in locked and leader not in locked and polynomial.trim().degree():
            roots = (polynomial - locked[follower]).roots()
            if not (real_roots := roots[np.abs(roots.imag) < 1e-9].real.tolist()):
                raise ValueError(f"no position of {leader} gives the locked position of its mimic {follower}")
            locked[leader] = min(real_roots, key=abs)
    return locked


def _add_lock_constraint(spec: Any, joint_name: str, displacement: float) -> None:
    equality = spec.add_equality(type=_JOINT_EQUALITY, name1=joint_name, active=True)
    equality.data[:5] = displacement, 0, 0, 0, 0
    equality.solref[:], equality.solimp[:2] = (2 * spec.option.timestep, 1), RIGID_IMPEDANCE


def _move_link(spec: Any, joint: Any, displacement: float) -> None:
    """Builds a joint's displacement into its link's frame."""
    body = joint.parent
    if body.alt.type != mujoco.mjtOrientation.mjORIENTATION_QUAT:
        body.quat = spec.resolve_orientation(spec.compiler.degree, spec.compiler.eulerseq, body.alt)
        body.alt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT
    axis = joint.axis / np.linalg.norm(joint.axis)
    rotation, translation = np.array([1.0, 0, 0, 0]), axis * displacement
    if joint.type == mujoco.mjtJoint.mjJNT_HINGE:
        mujoco.mju_axisAngle2Quat(rotation, axis, displacement)
        translation = joint.pos - rotate_vector(rotation, joint.pos)
    position, orientation = np.zeros(3), np.zeros(4)
    unit_quaternion = body.quat / np.linalg.norm(body.quat)
    mujoco.mju_mulPose(position, orientation, body.pos, unit_quaternion, translation, rotation)
    body.pos, body.quat = position, orientation


def rotate_vector(quaternion: Any, vector: Any) -> Any:
    result = np.zeros(3)
    mujoco.mju_rotVecQuat(result, np.asarray(vector, dtype=float), quaternion)
    return result
