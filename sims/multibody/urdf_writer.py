"""Writes a compiled model's links, inertias and joints as a URDF with nothing else in it.

A URDF link's frame sits on its joint, and it has one joint only. So each link's origin is moved to its
last joint's anchor, and a body's earlier joints get massless links of their own.
"""

import warnings
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from .joint_locking import rotate_vector

_IDENTITY_QUATERNION = np.array([1.0, 0, 0, 0])


def serialize_urdf(model: Any) -> bytes:
    robot = Element("robot", name="plant")
    _add_link(robot, "body0", model, 0, np.zeros(3))
    anchors = np.zeros((model.nbody, 3))
    for body in range(1, model.nbody):
        parent = model.body_parentid[body]
        joints = range(model.body_jntadr[body], model.body_jntadr[body] + model.body_jntnum[body])
        parent_link, orientation = f"body{parent}", model.body_quat[body]
        offset = model.body_pos[body] - anchors[parent]
        if not joints:
            _add_joint(robot, f"fixed{body}", "fixed", parent_link, f"body{body}", offset, orientation)
        for joint in joints:
            child_link = f"body{body}" if joint == joints[-1] else f"between{joint}"
            if joint != joints[-1]:
                _add_link(robot, child_link, model, 0, np.zeros(3))
            offset = offset + rotate_vector(orientation, model.jnt_pos[joint] - anchors[body])
            limited = model.jnt_limited[joint]
            is_prismatic = model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_SLIDE.value
            kind = "prismatic" if is_prismatic else "revolute" if limited else "continuous"
            element = _add_joint(robot, f"joint{joint}", kind, parent_link, child_link, offset, orientation)
            SubElement(element, "axis", xyz=_format_numbers(model.jnt_axis[joint]))
            low, high = model.jnt_range[joint] - model.qpos0[joint] if limited else (1.0, -1.0)
            lower, upper = _format_numbers([low]), _format_numbers([high])
            SubElement(element, "limit", lower=lower, upper=upper, effort="0", velocity="0")
            anchors[body] = model.jnt_pos[joint]
            parent_link, orientation, offset = child_link, _IDENTITY_QUATERNION, np.zeros(3)
        _add_link(robot, f"body{body}", model, body, anchors[body])
    return bytes(tostring(robot))


def _add_link(robot: Element, name: str, model: Any, body: int, anchor: Any) -> None:
    """With the inertia of `body`. That of the world, body 0, is zero."""
    inertial = SubElement(SubElement(robot, "link", name=name), "inertial")
    _add_origin(inertial, model.body_ipos[body] - anchor, model.body_iquat[body])
    SubElement(inertial, "mass", value=_format_numbers([model.body_mass[body]]))
    ixx, iyy, izz = _format_numbers(model.body_inertia[body]).split()
    SubElement(inertial, "inertia", ixx=ixx, iyy=iyy, izz=izz, ixy="0", ixz="0", iyz="0")


def _add_joint(
    robot: Element, name: str, kind: str, parent: str, child: str, offset: Any, orientation: Any
) -> Element:
    joint = SubElement(robot, "joint", name=name, type=kind)
    SubElement(joint, "parent", link=parent)
    SubElement(joint, "child", link=child)
    _add_origin(joint, offset, orientation)
    return joint


def _add_origin(element: Element, offset: Any, quaternion: Any) -> None:
    with warnings.catch_warnings(action="ignore"):  # In gimbal lock the angles are still right.
        angles = Rotation.from_quat(quaternion, scalar_first=True).as_euler("xyz")
    SubElement(element, "origin", xyz=_format_numbers(offset), rpy=_format_numbers(angles))


def _format_numbers(values: Any) -> str:
    return " ".join(repr(float(value)) for value in values)
