"""Maps a joint's position, velocity or effort command to a `ctrl` entry of the model's own actuators.

Only the unit conversion is computed here. MuJoCo computes the forces.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import mujoco

from ...plant.parsing.field_types import Span
from ..simulator import Doubles

_JOINT_TRANSMISSIONS = (mujoco.mjtTrn.mjTRN_JOINT.value, mujoco.mjtTrn.mjTRN_JOINTINPARENT.value)
_FIELDS_BY_INPUT_NAME = {"pos": "position", "vel": "velocity", "ff": "effort"}


class ActuatorControl(NamedTuple):
    """One `ctrl` entry that commands a joint's `field`."""

    actuator_index: int
    ctrl_index: int
    joint_index: int
    field: str  # position, velocity or effort
    ctrl_per_unit: float  # Per SI unit of the joint, with the gear and the gain included.
    command_range: Span  # In the joint's SI units. For an effort, `forcerange` is included.
    is_enabled: bool


def list_controls(model: Any) -> list[ActuatorControl]:
    """Those of enabled actuators first, each group in the file's order."""
    controls = []
    is_clamped = not has_disable_flag(model, "CLAMPCTRL")
    for actuator in range(model.nactuator):
        gear = float(model.actuator_gear[model.actuator_outadr[actuator], 0])
        if model.actuator_trntype[actuator] not in _JOINT_TRANSMISSIONS or not gear:
            continue
        group = int(model.actuator_group[actuator])
        is_group_disabled = group >= 0 and model.opt.disableactuator >> group & 1
        is_enabled = not (is_group_disabled or has_disable_flag(model, "ACTUATION"))
        for offset, field, ctrl_per_actuator_unit in _list_inputs(model, actuator):
            index = int(model.actuator_ctrladr[actuator]) + offset
            # actuator length = gear * position, and joint effort = gear * actuator force
            scale = ctrl_per_actuator_unit * (1 / gear if field == "effort" else gear)
            is_limited = is_clamped and model.actuator_ctrllimited[index]
            limits = _scale_range(model.actuator_ctrlrange[index], is_limited, 1 / scale)
            if field == "effort":
                forces = model.actuator_forcerange[actuator], model.actuator_forcelimited[actuator]
                limits = intersect_ranges(limits, _scale_range(*forces, gear))
            joint = int(model.actuator_trnid[actuator, 0])
            controls.append(ActuatorControl(actuator, index, joint, field, scale, limits, is_enabled))
    return sorted(controls, key=lambda control: not control.is_enabled)


def _list_inputs(model: Any, actuator: int) -> Iterator[tuple[int, str, float]]:
    """Each input's offset in the actuator's controls, its field, and its `ctrl` per actuator unit."""
    if model.actuator_plugin[actuator] >= 0:  # Only the plugin knows what its input means.
        return
    if model.actuator_gaintype[actuator] != mujoco.mjtGain.mjGAIN_FIXED.value:
        for offset in range(model.actuator_ctrlnum[actuator]):
            if field := _FIELDS_BY_INPUT_NAME.get(mujoco.mj_actuatorInputName(model, actuator, offset)):
                yield offset, field, 1.0
        return
    if not (gain := float(model.actuator_gainprm[actuator, 0])):
        return
    # force = gain * activation + bias - stiffness * length - damping * velocity
    stiffness, damping = get_feedback_gains(model, actuator)
    if model.actuator_dyntype[actuator] == mujoco.mjtDyn.mjDYN_INTEGRATOR.value:
        if stiffness:
            yield 0, "velocity", stiffness / gain
    else:
        field = "position" if stiffness else "velocity" if damping else "effort"
        yield 0, field, (stiffness or damping or 1.0) / gain


def get_feedback_gains(model: Any, actuator: int) -> tuple[float, float]:
    """The stiffness and damping of an affine bias, in the actuator's units; zeros for any other bias."""
    is_affine = model.actuator_biastype[actuator] == mujoco.mjtBias.mjBIAS_AFFINE.value
    stiffness, damping = (-model.actuator_biasprm[actuator, 1:3] * is_affine).tolist()
    return stiffness, damping


def get_actuator_name(model: Any, actuator: int) -> str:
    return str(model.actuator(actuator).name or f"number {actuator + 1}")


def get_joint_effort_range(model: Any, joint: int) -> Span:
    """MJCF's `actuatorfrcrange`, or URDF's `effort`."""
    return _scale_range(model.jnt_actfrcrange[joint], model.jnt_actfrclimited[joint], 1.0)


def has_disable_flag(model: Any, name: str) -> bool:
    return bool(model.opt.disableflags & getattr(mujoco.mjtDisableBit, f"mjDSBL_{name}").value)


def intersect_ranges(first: Span, second: Span) -> Span:
    return max(first[0], second[0]), min(first[1], second[1])


def _scale_range(limits: Doubles, is_limited: bool, scale: float) -> Span:
    low, high = sorted((limits * scale).tolist()) if is_limited else (-math.inf, math.inf)
    return low, high
