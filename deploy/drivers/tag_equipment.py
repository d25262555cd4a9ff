"""`Equipment` over any `Transport`: the scaling and the handshake tags that all protocols share."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

from ...plant.driver_registry import DRIVERS
from ...plant.equipment import EquipmentFile
from ..control.signal_spec import SignalSpec
from ..safety.equipment_protocol import NoReplyError, Reading
from ..safety.link_monitor import COUNTER_MODULUS, WiringSpec
from ..safety.manifest import Manifest
from .codec import RawValue
from .tag_binding import Point, bind_tags, resolve_constant_setpoints
from .tag_resolution import check_resolution

CONNECT_TIMEOUT_S = 5.0


class Transport(Protocol):
    """One protocol. Values are raw and keyed by the point's name."""

    groups: list[str]  # Set by `connect`: labels of requests or tags, indexed by `RefusedError.index`.

    def connect(self, points: list[Point]) -> Mapping[str, str]:
        """Return the types that the equipment declares, if it does."""

    def read(self, timeout_s: float) -> Mapping[str, RawValue | None]:
        """Every point that is not written. None is bad quality."""

    def read_output(self, name: str, timeout_s: float) -> RawValue | None:
        """The current value of one written point. None if it is of bad quality or cannot be read."""

    def write(self, values: Mapping[str, RawValue], timeout_s: float) -> None: ...

    def read_twin_speed(self) -> float | None:
        """The peer's speed relative to real time, or None if it is not a twin."""

    def close(self) -> None: ...


class TagEquipment:
    def __init__(self, file: EquipmentFile, signal_spec: SignalSpec, transport: Transport) -> None:
        self._file, self._signal_spec = file, signal_spec
        self.transport = transport
        self._points = bind_tags(file, signal_spec)
        if not DRIVERS[file.driver].declares_types:  # Otherwise the types are unknown until `connect`.
            self._check_resolution(self._points)
        self._constants = {
            f"setpoint.{name}": value for name, value in resolve_constant_setpoints(file, signal_spec).items()
        }
        sections = [("sensor", list(signal_spec.sensors)), ("setpoint", list(signal_spec.setpoints))]
        self._columns = [[f"{role}.{name}" for name in names] for role, names in sections]
        self._columns += [
            [f"{role}.{name}" for name in signal_spec.actuators] for role in ("readback", "feedback")
        ]

    def connect(self) -> WiringSpec:
        file, signal_spec = self._file, self._signal_spec
        self.points = points = bind_tags(file, signal_spec, self.transport.connect(self._points))
        self._codecs = codecs = {point.name: point.codec for point in points}
        self._commands = {point.name: point.codec for point in points if point.role == "command"}
        for name, actuator in signal_spec.actuators.items():
            if codecs[f"command.{name}"].resolution > (actuator.max_rate or math.inf) * signal_spec.period:
                raise file.make_error(
                    ("actuators", name), "one step of the tag is more than its rate limit allows"
                )
        self._check_resolution(points)
        feedback = [file.actuators[name].feedback for name in signal_spec.actuators]
        return WiringSpec(
            handshake=file.watchdog is not None,
            resolution=tuple(
                max(codecs[f"{role}.{name}"].resolution for role in ("command", "readback"))
                for name in signal_spec.actuators
            ),
            feedback_tolerance=tuple(tag.tolerance if tag else None for tag in feedback),
            feedback_within=tuple(tag.within if tag else 0.0 for tag in feedback),
            permissives={name: tag.otherwise == "trip" for name, tag in file.permissives.items()},
            tags=tuple(self.transport.groups),
            watchdog_s=file.watchdog.timeout if file.watchdog else None,
        )

    def read(self, timeout_s: float) -> Reading:
        codecs = self._codecs
        values = {
            name: codecs[name].decode_reading(raw) for name, raw in self.transport.read(timeout_s).items()
        }
        values |= self._constants
        counter, granted = values.get("handshake.counter", 0), values.get("handshake.granted", 1)
        if math.isnan(counter + granted):
            raise NoReplyError("the handshake's `counter` or `granted` has bad quality")
        measured, setpoint, readback, feedback = (
            [values.get(name, math.nan) for name in names] for names in self._columns
        )
        permitted = [
            values[f"permissive.{name}"] == permissive.value
            for name, permissive in self._file.permissives.items()
        ]
        return Reading(
            measured, setpoint, readback, feedback, permitted, int(counter) % COUNTER_MODULUS, granted != 0
        )

    def read_echo(self, timeout_s: float) -> int | None:
        """The handshake's echo as any client last wrote it, or None if it cannot be read."""
        echo = self._codecs["handshake.echo"].decode_raw(
            self.transport.read_output("handshake.echo", timeout_s)
        )
        return None if math.isnan(echo) else int(echo) % COUNTER_MODULUS

    def encode_command(
        self, command: Sequence[float], low: Sequence[float], high: Sequence[float]
    ) -> list[float]:
        columns = zip(self._commands.values(), command, low, high, strict=True)
        return [codec.quantize_value(*numbers) for codec, *numbers in columns]

    def write(
        self, command: Sequence[float], echo: int | None, request: bool | None, timeout_s: float
    ) -> None:
        columns = zip(self._commands.items(), command, strict=True)
        values = {name: codec.encode_value(value) for (name, codec), value in columns}
        if self._file.watchdog and request is not None:
            values["handshake.request"] = self._codecs["handshake.request"].encode_value(request)
        if self._file.watchdog and echo is not None:
            codec = self._codecs["handshake.echo"]
            values["handshake.echo"] = codec.encode_value(convert_count(echo, codec.type_name))
        self.transport.write(values, timeout_s)

    def close(self) -> None:
        self.transport.close()

    def _check_resolution(self, points: list[Point]) -> None:
        """Skipped for an excitation run, which has no trained policy."""
        if not isinstance(self._signal_spec, Manifest) or self._signal_spec.algorithm != "none":
            check_resolution(self._file, self._signal_spec, points)


def convert_count(count: int, type_name: str) -> int:
    """Reinterpret the unsigned 16-bit `count` as signed for an int16 tag."""
    return count - COUNTER_MODULUS if type_name == "int16" and count >= COUNTER_MODULUS // 2 else count
