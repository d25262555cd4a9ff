"""Drafts a scenario, and an equipment file, around a URDF, an MJCF or an FMU."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np

from ..plant.errors import InputError
from ..plant.parsing.base_model import Document
from ..plant.parsing.field_types import compute_midpoint, compute_width, format_seconds
from ..plant.parsing.yaml_editor import dump_yaml
from ..plant.scenario.loader import build_scenario
from .multibody.engine import compute_inverse_inertia
from .multibody.model_actuators import ActuatorControl, get_joint_effort_range, list_controls
from .multibody.model_file import build_model, has_contacts, list_massless_links
from .multibody.model_names import list_object_names, make_identifier, replace_symbols

_COMMENTS = {
    "parameters": "What differs between machines and days. `fit: [low, high]` is for `bumpless fit`.",
    "actuators": "Check each range and `safe` against the equipment, and add its `delay` and `lag`.",
    "sensors": "Keep only what the equipment measures, and add its `noise` or `resolution`.",
    "goals": "Placeholders: say what you really want.",
}
_LIMITS = """# Give these before engaging: outside `operate` it falls back, and outside `trip` it stops.
# limits:
#   {}: {{operate: [LOW, HIGH], trip: [LOW, HIGH]}}"""
_PLACEHOLDER_LINK = {"mass": 1, "inertia": [0.01, 0.01, 0.01]}
# The least that makes a scenario valid, so that its model can be compiled.
_PLACEHOLDER_SIGNALS = {
    "actuators": {"any": {"drives": "any.effort", "range": [0, 1], "safe": 0}},
    "sensors": {"any": {"reads": "any.position", "range": [0, 1]}},
}
_MECHANISM_PERIOD_S = 0.02


class ScenarioDraft(NamedTuple):
    scenario: str
    equipment: str
    warnings: list[str]  # Also listed in the scenario's header comment.


_ModelDescription = tuple[dict[str, Any], float, list[str]]  # The sections, the period in seconds, warnings.


def draft_scenario(path: Path, reference: str) -> ScenarioDraft:
    """`reference` is how the scenario will name the file."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.suffix.lower() not in (".urdf", ".xml", ".mjcf", ".fmu"):
        raise InputError(f"{path}: expected a .urdf, an MJCF .xml or an .fmu; expand a .xacro to URDF first")
    try:
        describe_model = _describe_fmu if path.suffix.lower() == ".fmu" else _describe_mechanism
        data, period_s, warnings = describe_model(path)
    except ValueError as error:
        raise InputError(f"{path}: {' '.join(str(error).split())}") from None
    data["plant"]["code" if "code" in data["plant"] else "model"] = reference
    lines = [f"# Drafted from {replace_symbols(path.stem)}{path.suffix}."]
    lines += [f"# TO DO: {warning}" for warning in warnings]
    for key, value in {"name": replace_symbols(path.stem), **data}.items():
        if not isinstance(value, dict):
            lines.append(f"{key}: {value if key != 'name' else dump_yaml(value, flow=True)}")
        elif value:
            comment = [f"# {_COMMENTS[key]}"] if key in _COMMENTS else []
            lines += ["", *comment, f"{key}:", *_format_entries(value, key == "plant")]
    lines += ["", _LIMITS.format(next(iter(data["sensors"])))]
    return ScenarioDraft("\n".join([*lines, ""]), _draft_equipment(data, period_s), warnings)


def _format_entries(section: dict[str, Any], nested: bool, indent: str = "  ") -> list[str]:
    lines = []
    for key, value in section.items():
        if nested and isinstance(value, dict):
            lines += [f"{indent}{key}:", *_format_entries(value, False, indent * 2)] if value else []
        else:
            lines.append(f"{indent}{dump_yaml(key, flow=True)}: {dump_yaml(value, flow=True)}")
    return lines


def _round_values(*values: float) -> list[float]:
    return [float(f"{value:.4g}") + 0.0 for value in values]


def _build_goal(centre: float, amplitude: float, changes_every: str) -> dict[str, Any]:
    setpoint = _round_values(centre - amplitude, centre + amplitude)
    return {"setpoint": setpoint, "changes_every": changes_every, "tolerance": float(f"{amplitude / 30:.1g}")}


def _describe_mechanism(path: Path) -> _ModelDescription:
    plant: dict[str, Any] = {"model": path.name}
    warnings, is_urdf = [], path.suffix.lower() == ".urdf"
    if is_urdf and (missing := list_massless_links(mujoco.MjSpec.from_file(str(path)))):
        plant["links"] = {name: dict(_PLACEHOLDER_LINK) for name in missing}
        warnings.append("the file has no inertia for some links; those under `plant.links` are made up")
    model = build_model(build_scenario(Document(path, {"period": 1, "plant": plant, **_PLACEHOLDER_SIGNALS})))
    if has_contacts(model):
        plant["contacts"] = False
        warnings.append("contacts are left out; remove `plant.contacts` to keep them")
    data: dict[str, Any] = {"period": format_seconds(_MECHANISM_PERIOD_S), "episode": "4 s"}
    data["plant"] = plant | {"joints": {}, "start": {}}
    data |= {section: {} for section in _COMMENTS}
    servos = {control.joint_index: control for control in list_controls(model)[::-1] if control.is_enabled}
    followers = model.eq_obj1id[model.eq_type == mujoco.mjtEq.mjEQ_JOINT.value]
    for joint in range(model.njnt):
        if joint not in followers:
            _add_joint(data, model, joint, servos.get(joint), is_driven=joint in servos or not servos)
    if not data["actuators"]:
        raise ValueError("it has no joint that can be driven")
    return data, _MECHANISM_PERIOD_S, warnings


def _add_joint(
    data: dict[str, Any], model: Any, joint: int, servo: ActuatorControl | None, is_driven: bool
) -> None:
    name = list_object_names(model, "joint")[joint]
    is_rotary = model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_HINGE.value
    unit, effort_unit = ("rad", "Nm") if is_rotary else ("m", "N")
    rest, travel = float(model.qpos0[joint]), math.tau if is_rotary else 2.0
    low, high = model.jnt_range[joint] if model.jnt_limited[joint] else (rest - travel, rest + travel)
    amplitude = min(0.3, (high - low) / 8)
    centre = float(np.clip(rest, low + 2 * amplitude, high - 2 * amplitude))
    data["plant"]["start"][f"{name}.position"] = _round_values(centre - amplitude / 4, centre + amplitude / 4)
    sensor = {"reads": f"{name}.position", "unit": unit, "range": _round_values(low, high)}
    data["sensors"][f"{name}_position"] = sensor
    for body, body_name in enumerate(list_object_names(model, "body")):
        if body_name and model.body_mass[body] and model.body_weldid[body] == model.jnt_bodyid[joint]:
            data["parameters"][f"{body_name}.mass"] = {"vary": "10%"}
    if not is_driven:
        return
    data["goals"][f"{name}_position"] = _build_goal(centre, amplitude, "2 s")
    max_effort = _estimate_max_effort(model, joint, servo, amplitude)
    field = servo.field if servo else "effort" if model.njnt == 1 else "position"
    if field == "position" and not servo:
        drive = {"bandwidth": "2 Hz", "max_effort": max_effort}
        data["plant"]["joints"][model.joint(joint).name or name] = {"drive": drive}
    position_range = _round_values(centre - 2 * amplitude, centre + 2 * amplitude)
    forms: dict[str, dict[str, Any]] = {
        "position": {"unit": unit, "range": position_range, "safe": "hold"},
        "velocity": {"unit": f"{unit}/s", "range": _round_values(-5 * amplitude, 5 * amplitude), "safe": 0},
        "effort": {"unit": effort_unit, "range": [-max_effort, max_effort], "safe": 0},
    }
    actuator = {"drives": f"{name}.{field}", **forms[field], "move_cost": "0.3 s"}
    data["actuators"][f"{name}_command"] = actuator


def _estimate_max_effort(model: Any, joint: int, servo: ActuatorControl | None, amplitude: float) -> float:
    """The file's effort limit or, without one, an estimate for carrying the extended distal links."""
    limits = [get_joint_effort_range(model, joint)[1]]
    limits += [servo.command_range[1]] if servo and servo.field == "effort" else []
    if 0 < min(limits) < math.inf:
        return _round_values(min(limits))[0]
    inertia = np.linalg.inv(compute_inverse_inertia(model))[joint, joint]
    mass = model.body_subtreemass[model.jnt_bodyid[joint]]
    is_rotary = model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_HINGE.value
    weight = 9.81 * (math.sqrt(mass * inertia) if is_rotary else mass)
    return float(f"{2 * weight + 30 * amplitude * inertia:.2g}")


def _describe_fmu(path: Path) -> _ModelDescription:
    from .external.fmu import get_variable_unit, index_scalar_variables, is_settable, read_description

    description = read_description(path)
    variables = index_scalar_variables(description)
    names: dict[str, str] = {}

    def register_name(variable: Any) -> str:
        if (name := make_identifier(variable.name)) != variable.name:
            names[name] = variable.name
        return name

    def describe_signal(variable: Any) -> dict[str, Any]:
        start = float(variable.start or 0)
        low = float(variable.min) if variable.min else start - max(10, abs(start))
        high = float(variable.max) if variable.max else max(low, start) + max(10, abs(start))
        return ({"unit": unit} if (unit := get_variable_unit(variable)) else {}) | {"range": [low, high]}

    def list_variables(causality: str) -> list[Any]:
        return [variable for variable in variables.values() if variable.causality == causality]

    states = [variable.derivative for variable in variables.values() if variable.derivative]
    states = list(filter(is_settable, states))
    if not (list_variables("input") and list_variables("output") and states):
        raise ValueError(
            "it lacks a real-valued input, output or settable state; write its scenario with rough `rates`"
        )
    episode_s = float(getattr(description.defaultExperiment, "stopTime", None) or 10)
    period_s = episode_s / 200
    actuators, sensors = {}, {}
    for variable in list_variables("input"):
        signal = actuators[register_name(variable)] = describe_signal(variable)
        signal["safe"] = float(np.clip(float(variable.start or 0), *signal["range"]))
    for variable in list_variables("output"):
        sensors[register_name(variable)] = {"reads": register_name(variable)} | describe_signal(variable)
    settable = filter(is_settable, list_variables("parameter"))
    parameters = {register_name(variable): float(variable.start) for variable in settable}
    starts = {register_name(variable): float(variable.start) for variable in states}
    plant = {"code": path.name, "states": starts, "names": names}
    goals = {}
    for name in list(sensors)[: len(actuators)]:
        span: Any = sensors[name]["range"]
        goals[name] = _build_goal(compute_midpoint(span), compute_width(span) / 10, f"{episode_s / 2:g} s")
    data: dict[str, Any] = {"period": f"{period_s:g} s", "episode": f"{episode_s:g} s", "plant": plant}
    warning = "an FMU is code, so commands that simulate need --allow-code; ranges that it omits are made up"
    data |= {"parameters": parameters, "actuators": actuators, "sensors": sensors, "goals": goals}
    return data, period_s, [warning]


def _draft_equipment(data: dict[str, Any], period_s: float) -> str:
    inputs, outputs = iter(range(0, 1 << 16, 2)), iter(range(0, 1 << 16, 2))
    encoding = {"type": "float32", "order": "ABCD"}

    def describe_actuator() -> dict[str, Any]:
        readback = {"input_register": next(inputs)}
        return {"holding_register": next(outputs), **encoding, "readback": readback, "shed": "local"}

    sections: dict[str, dict[str, Any]] = {
        "sensors": {name: {"input_register": next(inputs), **encoding} for name in data["sensors"]},
        "actuators": {name: describe_actuator() for name in data["actuators"]},
        "handshake": {key: {"input_register": next(inputs)} for key in ("counter", "granted")}
        | {key: {"holding_register": next(outputs)} for key in ("echo", "request")}
        | {"timeout": format_seconds(10 * period_s)},
        "setpoints": {name: {"holding_register": next(outputs), **encoding} for name in data["goals"]},
    }
    lines = ["# Placeholder wiring. Addresses count from 0, as on the wire."]
    lines += ["driver: modbus", "host: 127.0.0.1", "port: 5020"]
    for key, section in sections.items():
        lines += ["", f"{key}:", *_format_entries(section, False)]
    return "\n".join([*lines, ""])
