"""An equipment file's tags bound by name to a controller's signals, and checked against them."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ...plant.driver_registry import DRIVERS
from ...plant.equipment import EquipmentFile
from ...plant.errors import KeyPath, format_unknown_name
from ...plant.parsing.field_types import compute_width, format_seconds
from ...plant.scenario.observability import contains_span, format_span
from ...plant.tags import OutputTag, Tag, ValueWithUnit
from ...plant.units import get_conversion
from ..control.signal_spec import ActuatorInfo, SignalSpec
from .codec import TagCodec
from .signal_chain import check_installed_limits, check_sensor_spans


class Point(NamedTuple):
    """An I/O point: one tag, bound to the signal that it carries."""

    role: str  # sensor, setpoint, command, readback, feedback, permissive or handshake.
    signal: str
    tag: Tag
    codec: TagCodec
    path: KeyPath  # Where the equipment file declares it.

    @property
    def name(self) -> str:
        return f"{self.role}.{self.signal}"

    @property
    def is_written(self) -> bool:
        return self.role == "command" or self.name in ("handshake.echo", "handshake.request")


def bind_tags(file: EquipmentFile, signal_spec: SignalSpec, types: Mapping[str, str] = {}) -> list[Point]:
    """`types` are the types that the equipment declares, by point name."""
    _match_names(file, "sensors", file.sensors, signal_spec.sensors)
    _match_names(file, "actuators", file.actuators, signal_spec.actuators)
    resolve_constant_setpoints(file, signal_spec)
    points = []
    for role, signal, tag, unit, path in _list_declared_tags(file, signal_spec):
        if tag.address_space not in DRIVERS[file.driver].address_spaces:
            raise file.make_error(path, f"a {tag.address_space} does not belong to `driver: {file.driver}`")
        levels = signal_spec.actuators[signal].levels if role in ("command", "readback", "feedback") else ()
        type_name = types.get(f"{role}.{signal}") or _infer_type(role, signal, tag, len(levels) == 2)
        if type_name is None:
            raise file.make_error((*path, "type"), "is required for a register, as in float32 or int16")
        if len(levels) == 2 and (tag.is_bit or type_name == "bool") and not tag.raw:
            tag = tag.model_copy(update={"raw": (0, 1), "scaled": levels, "unit": ""})
        if tag.unit and not unit and role not in ("permissive", "handshake"):
            raise file.make_error(
                (*path, "unit"),
                f"cannot convert {tag.unit}: {signal} has no `unit` in the scenario. Give it one there, or "
                "remove this key if the tag's values need no conversion",
            )
        try:
            points.append(Point(role, signal, tag, TagCodec(tag, type_name, unit), path))
        except ValueError as error:
            raise file.make_error((*path, "unit"), str(error)) from None
    for point in points:
        if problem := _find_point_error(file, signal_spec, point):
            raise file.make_error(point.path, problem)
    check_sensor_spans(
        file, signal_spec, {point.signal: point.codec.span for point in points if point.role == "sensor"}
    )
    if file.watchdog and file.watchdog.timeout < 2 * signal_spec.period:
        min_timeout = format_seconds(2 * signal_spec.period)
        raise file.make_error(
            ("handshake", "timeout"), f"must be at least two periods, {min_timeout}; five is usual"
        )
    return points


def resolve_constant_setpoints(file: EquipmentFile, signal_spec: SignalSpec) -> dict[str, float]:
    """The setpoints that have no tag. One that was trained as a constant defaults to that value."""
    constants = {
        name: setpoint.range[0]
        for name, setpoint in signal_spec.setpoints.items()
        if setpoint.range[0] == setpoint.range[1]
    }
    has_tags = bool(DRIVERS[file.driver].address_spaces)
    optional = constants if has_tags else signal_spec.setpoints
    _match_names(file, "setpoints", file.setpoints, signal_spec.setpoints, optional)
    for name, source in file.setpoints.items():
        if isinstance(source, Tag):
            if not has_tags:
                raise file.make_error(("setpoints", name), "a simulated plant has no tags; give a number")
            constants.pop(name, None)
        else:
            constants[name] = source
    check_installed_limits(file, signal_spec)
    return constants


def get_shed(file: EquipmentFile, signal_spec: SignalSpec, name: str) -> float | str | None:
    """An actuator's `shed`, with a value converted to the actuator's unit."""
    output, actuator = file.actuators[name], signal_spec.actuators[name]
    shed, path = output.shed, ("actuators", name, "shed")
    if not isinstance(shed, float | ValueWithUnit):
        return shed
    value, unit = shed if isinstance(shed, ValueWithUnit) else (shed, output.unit)
    if unit and not actuator.unit:
        raise file.make_error(path, f"cannot convert {unit}: {name} has no `unit` in the scenario")
    try:
        scale, offset = get_conversion(unit, actuator.unit)
    except ValueError as error:
        raise file.make_error(path, str(error)) from None
    converted = scale * value + offset
    if isinstance(shed, float) and not math.isclose(converted, shed):
        choices = f"`{shed:g} {unit}` or `{shed:g} {actuator.unit}`"
        raise file.make_error(path, f"{shed:g} could be in the tag's unit or the actuator's; write {choices}")
    # Rounding in the conversion must not move it off a level, or past an end of the range.
    exact = (*actuator.range, *actuator.levels)
    return next(
        (
            candidate
            for candidate in exact
            if abs(candidate - converted) < 1e-9 * compute_width(actuator.range)
        ),
        converted,
    )


def _match_names(
    file: EquipmentFile,
    section: str,
    declared: Collection[str],
    expected: Collection[str],
    optional: Collection[str] = (),
) -> None:
    for name in declared:
        if name not in expected:
            raise file.make_error((section, name), format_unknown_name(section[:-1], name, expected))
    if missing := [name for name in expected if name not in declared and name not in optional]:
        raise file.make_error((section,), f"needs {', '.join(missing)}")


def _list_declared_tags(
    file: EquipmentFile, signal_spec: SignalSpec
) -> Iterator[tuple[str, str, Tag, str, KeyPath]]:
    for name, sensor in signal_spec.sensors.items():
        yield "sensor", name, file.sensors[name], sensor.unit, ("sensors", name)
    for name, source in file.setpoints.items():
        if isinstance(source, Tag):
            yield "setpoint", name, source, signal_spec.setpoints[name].unit, ("setpoints", name)
    for name, actuator in signal_spec.actuators.items():
        output, path = file.actuators[name], ("actuators", name)
        yield "command", name, output, actuator.unit, path
        # Without a `readback`, the output tag itself is read back.
        yield (
            "readback",
            name,
            output.apply_format_defaults(output.readback or output),
            actuator.unit,
            (*path, "readback"),
        )
        if output.feedback:
            yield (
                "feedback",
                name,
                output.apply_format_defaults(output.feedback),
                actuator.unit,
                (*path, "feedback"),
            )
    for name, permissive in file.permissives.items():
        yield "permissive", name, permissive, "", ("permissives", name)
    for name in ("counter", "granted", "request", "echo") if file.watchdog else ():
        yield "handshake", name, getattr(file.watchdog, name), "", ("handshake", name)


def _infer_type(role: str, signal: str, tag: Tag, is_on_off: bool) -> str | None:
    if tag.bit is not None:
        return "uint16"
    if tag.type or tag.is_bit:
        return tag.type or "bool"
    if role not in ("handshake", "permissive"):
        return ("bool" if is_on_off else "float32") if tag.address_space == "node" else None
    is_flag = (
        getattr(tag, "value", None) in (0, 1) if role == "permissive" else signal in ("granted", "request")
    )
    return "bool" if is_flag and tag.address_space == "node" else "uint16"


def _find_point_error(file: EquipmentFile, signal_spec: SignalSpec, point: Point) -> str | None:
    tag, codec = point.tag, point.codec
    if point.is_written and (
        tag.address_space in ("input_register", "discrete_input") or tag.bit is not None
    ):
        return f"{tag.location} cannot be written; use a whole holding_register, coil or node"
    if point.name in ("handshake.counter", "handshake.echo") and (tag.is_bit or codec.type_name == "bool"):
        return "needs 16 bits, not one"
    if point.role in ("command", "readback", "feedback") and (
        problem := _find_level_error(signal_spec.actuators[point.signal], point.codec)
    ):
        return problem
    if point.role == "command":
        return _find_output_error(file, signal_spec, point)
    if point.role == "setpoint":
        low, high = signal_spec.get_setpoint_span(point.signal)
        if codec.span[1] < low or high < codec.span[0]:
            return f"spans {format_span(codec.span)}, so it holds no setpoint in {format_span((low, high))}"
    if point.role == "readback" and not contains_span(codec.span, signal_spec.actuators[point.signal].range):
        actuator_range = format_span(signal_spec.actuators[point.signal].range)
        return f"spans {format_span(codec.span)}, so it could never show every command in {actuator_range}"
    if point.role == "feedback" and (feedback := file.actuators[point.signal].feedback):
        actuator = signal_spec.actuators[point.signal]
        if feedback.tolerance >= compute_width(actuator.range):
            return (
                f"`tolerance: {feedback.tolerance:g}` covers the whole range {format_span(actuator.range)} "
                f"{actuator.unit}, so it could never be exceeded; it is in the actuator's unit"
            )
    return None


def _find_level_error(actuator: ActuatorInfo, codec: TagCodec) -> str | None:
    if codec.is_bit and len(actuator.levels) > 2:
        return f"one bit cannot hold {len(actuator.levels)} levels; use a register"
    for level in actuator.levels:
        try:
            stored = codec.decode_raw(codec.encode_value(level))
        except ValueError as error:
            return str(error)
        if not abs(stored - level) <= actuator.level_tolerance:
            return f"would hold the level {level:g} as {stored:g}; check its `type`, `raw` and `scaled`"
    return None


def _find_output_error(file: EquipmentFile, signal_spec: SignalSpec, point: Point) -> str | None:
    output: OutputTag = file.actuators[point.signal]
    actuator, shed = signal_spec.actuators[point.signal], get_shed(file, signal_spec, point.signal)
    low, high = actuator.range
    if point.codec.is_bit and not actuator.levels:
        return "a command needs a number, not one bit, unless its actuator has `levels: [off, on]`"
    try:
        point.codec.encode_value(low), point.codec.encode_value(high)
    except ValueError as error:
        return str(error)
    if not contains_span(point.codec.span, actuator.range):
        span = format_span(point.codec.span)
        return f"spans {span}, not the policy's range {format_span(actuator.range)} {actuator.unit}"
    if file.watchdog and not output.readback:
        return "needs a `readback`: the tag that shows the command which the PLC is applying"
    if file.watchdog and shed is None:
        return "needs `shed`: what the PLC outputs when it takes control back (hold, local or a value)"
    if shed == "hold" and actuator.kind in ("effort", "velocity"):
        return f"`shed: hold` would keep the joint moving under a {actuator.kind} command; give a value"
    if isinstance(shed, float) and not low <= shed <= high:
        return f"`shed: {shed:g}` is outside the range [{low:g}, {high:g}]"
    if isinstance(shed, float) and actuator.levels and shed not in actuator.levels:
        return f"`shed: {shed:g}` is none of the levels {list(actuator.levels)}"
    if file.handshake == "none" and actuator.safe == "release" and actuator.kind in ("value", "position"):
        return "its safe action is `release`, but with `handshake: none` there is no PLC to release it to"
    return None
