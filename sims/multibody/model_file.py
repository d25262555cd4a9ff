"""Compiles a URDF or MJCF file, once, into the MuJoCo model that both engines run."""

import logging
import math
from html.parser import HTMLParser
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from ...plant.errors import format_unknown_name
from ...plant.scenario.root_model import Scenario
from ..simulator import Doubles
from .joint_locking import lock_joints
from .model_actuators import has_disable_flag

# MuJoCo would print its warnings and append them to a file in the working directory.
mujoco.set_mju_user_warning(logging.getLogger(__name__).debug)

_SCALAR_JOINTS = (mujoco.mjtJoint.mjJNT_HINGE.value, mujoco.mjtJoint.mjJNT_SLIDE.value)


def compile_model(scenario: Scenario, step_s: float | None = None) -> Any:
    """`step_s` is the step that delay buffers are sized for, if not the model's own."""
    path = scenario.model_path
    assert path
    if not path.is_file():
        raise scenario.make_error(("plant", "model"), f"no such file: {path}")
    try:
        return build_model(scenario, step_s)
    except ValueError as error:
        reason = " ".join(str(error).split())
        raise scenario.make_error(("plant", "model"), f"{path.name}: {reason}") from None


def build_model(scenario: Scenario, step_s: float | None = None) -> Any:
    """Like `compile_model`, but an invalid model file raises ValueError with only the reason."""
    spec = mujoco.MjSpec.from_file(str(scenario.model_path))
    spec.compiler.fusestatic = False  # Keeps fixed frames, which the scenario may name.
    if is_urdf(scenario) or not scenario.plant.contacts:
        spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT.value
    if is_urdf(scenario):
        _drop_geometry(spec)
    else:
        _drop_visual_meshes(spec)
    for unused in (*spec.keys, *spec.sensors):
        spec.delete(unused)
    _allocate_delay_buffers(spec, step_s or spec.option.timestep)
    _apply_links(scenario, spec)
    _apply_joints(scenario, spec)
    if is_urdf(scenario) and (missing := list_massless_links(spec)):
        raise scenario.make_error(
            ("plant", "model"),
            f"no inertia for the moving link {', '.join(missing)}; supply it as "
            f"`plant.links.{missing[0]}: {{mass: KG, inertia: [IXX, IYY, IZZ], center: [X, Y, Z]}}`",
        )
    model = spec.compile()
    for joint_type, body in zip(model.jnt_type, model.jnt_bodyid, strict=True):
        if joint_type not in _SCALAR_JOINTS:
            raise ValueError(f"{model.body(body).name} has a free or ball joint; use hinges and slides")
    if not model.njnt:
        raise ValueError("it has no joint that can move")
    return model


def is_urdf(scenario: Scenario) -> bool:
    return str(scenario.plant.model).lower().endswith(".urdf")


def has_contacts(model: Any) -> bool:
    may_collide = model.geom_contype.any() and len(set(model.geom_bodyid)) > 1
    return bool(may_collide or model.npair) and not has_disable_flag(model, "CONTACT")


class _SpeedLimitParser(HTMLParser):
    """As lenient as MuJoCo's parser: an XML parser refuses the undeclared prefixes of many Gazebo tags."""

    def __init__(self) -> None:
        super().__init__()
        self.limits: dict[str | None, float] = {}
        self._joint_name: str | None = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "joint":
            self._joint_name = dict(attrs).get("name")
        elif tag == "limit":
            self.limits.setdefault(self._joint_name, abs(float(dict(attrs).get("velocity") or 0)))


def read_speed_limits(scenario: Scenario, model: Any) -> Doubles:
    """Each joint's URDF `velocity`, which MuJoCo does not read. Infinite if absent or 0."""
    parser = _SpeedLimitParser()
    if (path := scenario.model_path) and is_urdf(scenario):
        try:
            parser.feed(path.read_text(encoding="utf-8", errors="replace"))
        except ValueError as error:
            message = f"{path.name}: a joint's `velocity`: {error}"
            raise scenario.make_error(("plant", "model"), message) from None
    return np.array([parser.limits.get(model.joint(index).name) or math.inf for index in range(model.njnt)])


def _allocate_delay_buffers(spec: Any, step_s: float) -> None:
    """A buffer holds one sample per step, so a shorter step needs more samples for the same delay."""
    for actuator in spec.actuators:
        if actuator.delay and actuator.nsample:
            # MuJoCo reads the oldest sample for any delay beyond the buffer.
            span_s = actuator.nsample * spec.option.timestep
            actuator.delay = min(actuator.delay, span_s)
            actuator.nsample = max(actuator.nsample, math.ceil(span_s / step_s - 1e-9))


def _drop_geometry(spec: Any) -> None:
    """A URDF declares its inertias, and its shapes overlap at the joints, so they are not needed."""
    for shape in (*spec.geoms, *spec.meshes):
        spec.delete(shape)
    for body in spec.bodies[1:]:
        if not body.mass:
            body.explicitinertial, body.ipos = True, [0, 0, 0]


def _drop_visual_meshes(spec: Any) -> None:
    """Drops meshes without collisions or mass: they compile slowly, and their files are often missing."""
    paired = {name for pair in spec.pairs for name in (pair.geomname1, pair.geomname2)}
    has_contacts_enabled = not spec.option.disableflags & mujoco.mjtDisableBit.mjDSBL_CONTACT.value
    from_shapes = spec.compiler.inertiafromgeom == mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_TRUE
    for shape in list(spec.geoms):
        can_collide = shape.name in paired or (has_contacts_enabled and (shape.contype or shape.conaffinity))
        adds_mass = (from_shapes or not shape.parent.explicitinertial) and shape.density and shape.mass != 0
        if shape.meshname and not can_collide and not adds_mass:
            spec.delete(shape)
    used = {shape.meshname for shape in spec.geoms}
    for mesh in [mesh for mesh in spec.meshes if (mesh.name or Path(mesh.file).stem) not in used]:
        spec.delete(mesh)


def _apply_links(scenario: Scenario, spec: Any) -> None:
    bodies = {body.name: body for body in spec.bodies[1:]}
    for name, link in scenario.plant.links.items():
        if name not in bodies:
            raise scenario.make_error(("plant", "links", name), format_unknown_name("link", name, bodies))
        body = bodies[name]
        body.explicitinertial, body.mass, body.ipos, body.inertia = True, link.mass, link.center, link.inertia
        body.iquat, body.fullinertia = [1, 0, 0, 0], [np.nan] * 6


def _apply_joints(scenario: Scenario, spec: Any) -> None:
    joints, displacements = {joint.name: joint for joint in spec.joints}, {}
    for name, declared in scenario.plant.joints.items():
        if name not in joints:
            raise scenario.make_error(("plant", "joints", name), format_unknown_name("joint", name, joints))
        joint = joints[name]
        in_degrees = spec.compiler.degree and joint.type == mujoco.mjtJoint.mjJNT_HINGE
        if declared.range:
            joint.limited = mujoco.mjtLimited.mjLIMITED_TRUE
            joint.range = np.degrees(declared.range) if in_degrees else declared.range
        if declared.locked is not False:
            reference = math.radians(joint.ref) if in_degrees else joint.ref
            displacements[name] = 0.0 if declared.locked is True else declared.locked - reference
    lock_joints(spec, displacements)


def list_massless_links(spec: Any) -> list[str]:
    def has_mass(body: Any) -> bool:
        return bool(body.mass) or any(has_mass(child) for child in body.bodies if not child.joints)

    return [body.name for body in spec.bodies if body.joints and not has_mass(body)]
