"""The PLC's half of the handshake as an IEC 61131-3 function block, and the list of tags that it needs."""

import csv
import io
import re
from importlib.resources import files

import jinja2

from ...plant.equipment import EquipmentFile
from ...plant.tags import DATA_TYPES
from ..control.signal_spec import SignalSpec
from ..drivers.codec import TagCodec
from ..drivers.tag_binding import bind_tags
from ..drivers.tag_resolution import check_resolution
from ..recording.file_format import escape_cell
from .plc_handshake import build_plc_settings

_PREFIXES = {"command": "Command_", "readback": "Readback_", "handshake": ""}


def generate_function_block(signal_spec: SignalSpec, equipment_file: EquipmentFile) -> str:
    if not equipment_file.watchdog:
        raise equipment_file.make_error(
            ("handshake",), "is required: the function block is the PLC's half of it"
        )
    points = {point.name: point for point in bind_tags(equipment_file, signal_spec)}
    if signal_spec.goals:
        check_resolution(equipment_file, signal_spec, points.values())
    settings, names = build_plc_settings(signal_spec, equipment_file), _build_identifiers(signal_spec)
    actuators = [
        {
            "name": names[name],
            # Sanitized, so that it cannot close a Structured Text comment.
            "unit": re.sub(r"[^A-Za-z0-9/%^. ]", "_", actuator.unit),
            "low": actuator.range[0],
            "high": actuator.range[1],
            "shed": shed,
            "levels": actuator.levels,
            "tolerance": actuator.levels and actuator.level_tolerance,
            "type": "BOOL" if points[f"command.{name}"].codec.is_bit else "REAL",
            "command": points[f"command.{name}"].codec,
            "readback": points[f"readback.{name}"].codec,
        }
        for (name, actuator), shed in zip(signal_spec.actuators.items(), settings.shed, strict=True)
    ]
    handshake = {
        point.signal: _get_iec_type(point.codec) for point in points.values() if point.role == "handshake"
    }
    environment = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(real=_format_real, iec=_get_iec_type)
    template = environment.from_string((files(__package__) / "handshake.st.jinja").read_text("utf-8"))
    return template.render(settings=settings, actuators=actuators, handshake=handshake)


def generate_tag_list(signal_spec: SignalSpec, equipment_file: EquipmentFile) -> str:
    """The tags that the PLC must provide, as CSV."""
    text, names = io.StringIO(), _build_identifiers(signal_spec)
    table = csv.writer(text, lineterminator="\n")
    scaling = ("raw_low", "raw_high", "scaled_low", "scaled_high")
    table.writerow(
        ("tag", "written_by", "place", "address", "bit", "type", "order", *scaling, "unit", "variable")
    )
    signals = {"sensor": signal_spec.sensors, "setpoint": signal_spec.setpoints}
    for point in bind_tags(equipment_file, signal_spec):
        tag, variable = point.tag, ""
        if point.role in _PREFIXES:
            variable = _PREFIXES[point.role] + (
                point.signal.title() if point.role == "handshake" else names[point.signal]
            )
        signal = signals.get(point.role, signal_spec.actuators).get(point.signal)  # type: ignore[attr-defined]
        unit = tag.unit or (signal.unit if signal and point.role not in ("handshake", "permissive") else "")
        address_columns = (
            tag.address_space,
            escape_cell(str(tag.address)),
            tag.bit,
            _get_iec_type(point.codec),
            tag.order.upper() * (tag.address_space != "node"),
        )
        scaling_columns = (*(tag.raw or ("", "")), *(tag.scaled or ("", "")))
        writer = "Bumpless" if point.is_written else "PLC"
        table.writerow((point.name, writer, *address_columns, *scaling_columns, escape_cell(unit), variable))
    return text.getvalue()


def _get_iec_type(codec: TagCodec) -> str:
    return "BOOL" if codec.is_bit else DATA_TYPES[codec.type_name][1]


def _build_identifiers(signal_spec: SignalSpec) -> dict[str, str]:
    """IEC names are ASCII, ignore case, and have no doubled or trailing underscore."""
    names = ["_".join(re.findall(r"[A-Za-z0-9]+", name)) for name in signal_spec.actuators]
    if "" in names or len({name.lower() for name in names}) < len(names):
        names = [f"{number}_{name}".rstrip("_") for number, name in enumerate(names, 1)]
    return dict(zip(signal_spec.actuators, names, strict=True))


def _format_real(value: float) -> str:
    """An IEC REAL literal requires a decimal point, even before an exponent."""
    mantissa, mark, exponent = f"{value:.9G}".partition("E")
    text = mantissa + ".0" * ("." not in mantissa) + mark + exponent
    return f"({text})" if text.startswith("-") else text
