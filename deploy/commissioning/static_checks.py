"""Wiring faults that show in raw values: in readings before any write, or in a readback."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from ...plant.parsing.field_types import Span, compute_midpoint, compute_width
from ...plant.scenario.signals import RANGE_MARGIN_FRACTION
from ..drivers.codec import RawValue
from ..drivers.modbus_registers import RegisterLayout
from ..drivers.tag_binding import Point
from ..drivers.tag_equipment import TagEquipment
from ..recording.cycle_table import Float64Array
from ..runtime.clock import Clock
from ..safety.equipment_protocol import NoReplyError, RefusedError
from ..safety.link_monitor import READBACK_TOLERANCE
from ..safety.manifest import Manifest
from .wiring_faults import WiringFault

SAMPLE_COUNT, READ_TIMEOUT_S = 6, 2.0
BYTE_ORDERS = ("abcd", "cdab", "badc", "dcba")
UNDERFLOW_FRACTION = (
    # No instrument resolves this fraction of its span, but a float with swapped words is often smaller.
    1e-12
)
UNIT_FACTORS = (10, 0.1, 100, 0.01, 1000, 0.001)
MIN_MAGNITUDE_FRACTION = 1e-5  # Of the span. A wrong unit seldom changes a value by a larger factor.
MAX_VARIATION_FRACTION = 0.2  # Maximum peak-to-peak variation over the samples, as a fraction of the span.


def check_static_readings(manifest: Manifest, equipment: TagEquipment, clock: Clock) -> list[WiringFault]:
    """Diagnose each input tag from SAMPLE_COUNT readings, one period apart but at most a second."""
    samples, faults = [], []
    for _ in range(SAMPLE_COUNT):
        try:
            samples.append(dict(equipment.transport.read(READ_TIMEOUT_S)))
        except (NoReplyError, RefusedError) as error:
            return [WiringFault("unproven", [], f"the tags could not be read: {error}")]
        clock.wait_until(clock.get_time() + min(manifest.period, clock.speed))
    for point in equipment.points:
        if point.role in ("sensor", "readback", "feedback", "setpoint"):
            raw_values = [sample[point.name] for sample in samples]
            if fault := _diagnose_point(point, raw_values, *_get_expected_spans(manifest, point)):
                faults.append(fault._replace(roles=(point.role,)))
    return faults


def _get_expected_spans(manifest: Manifest, point: Point) -> tuple[Span, Span, str]:
    """Return the span required for the check to start, the signal's full scale, and its unit."""
    name = point.signal
    if point.role == "setpoint":
        setpoint, sensor = manifest.setpoints[name], manifest.sensors.get(name)
        low, high = setpoint.range
        scale = sensor.range if sensor else (low - abs(low) - 1, high + abs(high) + 1)
        return scale, scale, setpoint.unit
    signal = (manifest.sensors if point.role == "sensor" else manifest.actuators)[name]
    margin = RANGE_MARGIN_FRACTION * compute_width(signal.range)
    spans = [(signal.range[0] - margin, signal.range[1] + margin)]
    if point.role == "sensor" and not manifest.sensors[name].turn:
        limit = manifest.limits.get(name)
        spans += filter(None, (manifest.envelope.get(name), limit.inner_range if limit else None))
    return (max(low for low, _ in spans), min(high for _, high in spans)), signal.range, signal.unit


def _diagnose_point(
    point: Point, raw_values: list[RawValue | None], span: Span, scale: Span, unit: str
) -> WiringFault | None:
    def is_plausible(values: Float64Array) -> bool:
        is_underflow = (values != 0) & (abs(values) < UNDERFLOW_FRACTION * compute_width(scale))
        return bool(np.all((values >= span[0]) & (values <= span[1]) & ~is_underflow))

    def is_steady(values: Float64Array) -> bool:
        return bool(np.ptp(values) <= MAX_VARIATION_FRACTION * compute_width(scale))

    values = np.array([point.codec.decode_raw(raw) for raw in raw_values])
    alternatives = {
        order: decoded
        for order, decoded in _decode_other_orders(point, raw_values)
        if is_plausible(decoded) and is_steady(decoded)
    }
    if is_plausible(values) and (is_steady(values) or not alternatives):
        return None
    name = point.signal if point.role == "sensor" else f"the {point.role} of {point.signal}"
    # Reordered bytes that decode into the range by chance are usually close to zero.
    nonzero_orders = [
        order
        for order, decoded in alternatives.items()
        if abs(decoded).max() > MIN_MAGNITUDE_FRACTION * compute_width(scale)
    ]
    has_valid_magnitude = (
        MIN_MAGNITUDE_FRACTION < abs(values).max() / compute_width(scale) < 1 / MIN_MAGNITUDE_FRACTION
    )
    factors = " or ".join(f"{factor:g}" for factor in UNIT_FACTORS if is_plausible(values * factor))
    if orders := nonzero_orders or ([] if has_valid_magnitude else list(alternatives)):
        advice = ", and ".join(
            f"with `order: {order.upper()}` it would read {_format_quantity(alternatives[order][-1], unit)}"
            for order in orders
        )
        unit_hint = (
            f"; or else its unit is wrong by a factor of {factors}" if factors and not np.ptp(values) else ""
        )
        return WiringFault(
            "word order", [point.signal], f"{name} has the wrong word order: {advice}{unit_hint}"
        )
    if not has_valid_magnitude:
        text = f"{name} gives no plausible number: check its address, `type` and `order`"
        return WiringFault("unreadable", [point.signal], text)
    worst = values[abs(values - compute_midpoint(span)).argmax()]
    observation = f"{name} reads {_format_quantity(worst, unit)}, outside [{span[0]:.4g}, {span[1]:.4g}]"
    if is_plausible(-values) or is_plausible(sum(scale) - values):
        text = f"{observation}: unless the plant is really there, its sign or scaling is reversed"
        return WiringFault("reversed", [point.signal], text)
    if factors or not scale[0] <= worst <= scale[1]:
        hint = f" (times {factors}, it would fit)" if factors else ""
        text = f"{observation}: unless the plant is really there, its `unit` or scaling is wrong{hint}"
        return WiringFault("units", [point.signal], text)
    return WiringFault(
        "unproven", [point.signal], f"{observation}: bring the plant there, or check its scaling"
    )


def _decode_other_orders(
    point: Point, raw_values: Sequence[RawValue | None]
) -> Iterator[tuple[str, Float64Array]]:
    """Yield (order, values) for each byte order that decodes the same bytes differently."""
    if point.tag.address_space == "node" or point.tag.is_bit or None in raw_values:
        return
    declared = RegisterLayout(point)
    visited: set[str] = set()
    for order in (point.tag.order, *BYTE_ORDERS):
        layout = RegisterLayout(point._replace(tag=point.tag.model_copy(update={"order": order})))
        reordered = [layout.unpack_raw(declared.pack_raw(raw or 0), layout.start) for raw in raw_values]
        if visited and repr(reordered) not in visited:
            yield order, np.array([point.codec.decode_raw(raw) for raw in reordered])
        visited.add(repr(reordered))


def diagnose_readback(
    manifest: Manifest, points: Sequence[Point], name: str, written: Float64Array, readback: Float64Array
) -> WiringFault:
    """Explain why the readback of actuator `name` differs from its command.

    `written` and `readback` are [actuators].
    """
    names, actuator = list(manifest.actuators), manifest.actuators[name]
    point = next(point for point in points if point.name == f"command.{name}")
    command, actual = written[names.index(name)], readback[names.index(name)]
    tolerance = point.codec.resolution + READBACK_TOLERANCE * compute_width(actuator.range)
    observation = (
        f"{name} was sent {_format_quantity(command, actuator.unit)} and reads back "
        f"{_format_quantity(actual, actuator.unit)}"
    )
    if actuator.levels:  # With few levels, a match with another command or with the inverse is no evidence.
        text = f"{observation}: its command or its readback has the wrong address or is inverted"
        return WiringFault("no response", [name], text)
    for index, other in enumerate(names):
        if other != name and abs(actual - written[index]) <= tolerance:
            text = (
                f"{observation}, which is the command of {other}: their commands' or readbacks' tags are "
                "swapped"
            )
            return WiringFault("swapped", [name, other], text)
    if abs(actual - (sum(actuator.range) - command)) <= tolerance or abs(actual + command) <= tolerance:
        return WiringFault("reversed", [name], f"{observation}: its command or its readback is reversed")
    with suppress(ValueError):
        for order, (decoded,) in _decode_other_orders(point, [point.codec.encode_value(command)]):
            # The PLC clamps commands to the range, and treats a value too small to decode as zero.
            if abs(actual - np.clip(np.nan_to_num(decoded), *actuator.range)) <= tolerance:
                text = f"{observation}, as it would with the wrong word order: try `order: {order.upper()}`"
                return WiringFault("word order", [name], text)
    text = (
        f"{observation}: its command and its readback differ in unit or scaling, or something else writes it"
    )
    return WiringFault("units", [name], text)


def find_order_mismatches(points: Sequence[Point]) -> list[WiringFault]:
    """Report commands whose word order differs from their readback's.

    This is the likely cause when the readbacks are plausible but the PLC refuses or revokes the grant.
    """
    readbacks = {point.signal: point.tag.order for point in points if point.role == "readback"}
    return [
        WiringFault(
            "word order",
            [point.signal],
            f"the PLC would not take the commands, and that of {point.signal} seems to have the wrong word "
            f"order: it is {point.tag.order.upper()}, where its readback is "
            f"{readbacks[point.signal].upper()}",
        )
        for point in points
        if point.role == "command" and point.tag.order != readbacks[point.signal]
    ]


def _format_quantity(value: float, unit: str) -> str:
    return f"{value:.4g} {unit}".strip()
