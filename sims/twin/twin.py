"""The twin: a scenario's last-stage simulator behind a soft PLC, with an equipment file's tags."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ...deploy.codegen.plc_handshake import COUNTS_PER_PERIOD, PlcLogic, build_plc_settings
from ...deploy.control.controller import Controller
from ...deploy.control.signal_spec import SignalSpec
from ...deploy.drivers.codec import RawValue
from ...deploy.drivers.tag_binding import Point, bind_tags, resolve_constant_setpoints
from ...deploy.drivers.tag_equipment import convert_count
from ...deploy.safety.link_monitor import COUNTER_MODULUS
from ...deploy.safety.site_limits import apply_site_limits
from ...plant.equipment import EquipmentFile
from ...plant.scenario.root_model import Scenario
from ..closed_loop.limit_penalty import LimitPenalty
from .fault_injection import FAULT_KINDS, REPLY_KINDS, InjectedFault, parse_fault
from .soft_plc import SoftPlc

EventLogger = Callable[[dict[str, Any]], None]


class Twin(SoftPlc):
    """Has no clock or socket: a server calls `run_until`, serves `tags` and forwards writes to `write_tags`.

    `local` is the PLC's own controller, for `shed: local`. Without one, the outputs return to the initial
    commands.
    """

    def __init__(
        self,
        scenario: Scenario,
        file: EquipmentFile,
        log: EventLogger,
        seed: int = 0,
        local: Controller | None = None,
    ) -> None:
        interface = apply_site_limits(SignalSpec.from_scenario(scenario), file)
        self.file, self._log = file, log
        self.points = {point.name: point for point in bind_tags(file, interface)}
        settings, setpoints = build_plc_settings(interface, file), resolve_constant_setpoints(file, interface)
        super().__init__(scenario, interface, settings, setpoints, seed, COUNTS_PER_PERIOD)
        self._limit_penalty = LimitPenalty(interface)
        self._delivered_commands = self._local_commands[:]  # The PLC's outputs, after `stick` faults.
        self._local_controller = local
        self._local_memory = np.zeros((1, local.memory_size if local else 0), np.float32)
        self._faults: list[InjectedFault] = []
        self._fault_noise = np.random.default_rng(seed)
        self._active_faults: dict[tuple[str, str], InjectedFault] = {}
        self.tags: dict[str, RawValue | None] = {}  # By point name. None is bad quality.
        self.restart_count = self.write_count = 0
        self._restart_plc()
        self._publish_tags()

    @property
    def is_in_control(self) -> bool:
        """Whether the written commands drive the plant."""
        return self.plc.granted or not self.file.watchdog

    @property
    def has_run_away(self) -> bool:
        """Whether the plant is outside a trip limit with no controller active."""
        if self.is_in_control or self._local_controller:
            return False
        return bool(
            self._limit_penalty.evaluate_limits(self.plant_batch.measured, self.plant_batch.setpoint)[
                1
            ].item()
        )

    def inject_fault(self, text: str) -> None:
        signals = {
            role: [point.signal for point in self.points.values() if point.role == role]
            for role, _ in FAULT_KINDS.values()
        }
        self._faults.append(parse_fault(text, self.time_s, signals, self.file.driver == "modbus"))

    def get_fault(self, kind: str, signal: str = "") -> InjectedFault | None:
        return self._active_faults.get((kind, signal))

    def pop_reply_fault(self) -> str:
        """Return the kind of fault that affects the next reply, or "". A one-shot fault is consumed."""
        fault = next(filter(None, map(self.get_fault, REPLY_KINDS)), None)
        if fault and fault.is_one_shot:
            fault.end_s = -math.inf
            self._update_faults()
        return fault.kind if fault else ""

    def write_tags(self, values: Mapping[str, RawValue]) -> list[str]:
        """Apply one write request atomically. Return the names of the points that refuse it."""
        points = [self.points[name] for name in values]
        refused = [
            point.name
            for point in points
            if point.role == "command" and self.get_fault("refuse", point.signal)
        ]
        self.write_count += 1
        decoded = {point.name: point.codec.decode_raw(values[point.name]) for point in points}
        self._log_event("write", values=decoded, refused=refused)
        for point in () if refused else points:
            if point.role == "setpoint":
                self._setpoint_overrides[point.signal] = decoded[point.name]
            if point.role != "command" or not self.get_fault("ignore", point.signal):
                self.tags[point.name] = values[point.name]
        return refused

    def _log_event(self, event: str, **details: Any) -> None:
        self._log({"time": round(self.time_s, 9), "event": event, **details})

    def _restart_plc(self) -> None:
        self.plc = PlcLogic(self._settings, self._delivered_commands)
        for name, value in zip(self.interface.actuators, self._delivered_commands, strict=True):
            self._set_tag(f"command.{name}", value)
        self._set_tag("handshake.echo", 0)
        self._set_tag("handshake.request", 0)

    def _update_faults(self) -> None:
        now_s = self.time_s + 1e-9
        due_events = [
            fault for fault in self._faults if fault.kind in ("clear", "restart") and fault.start_s <= now_s
        ]
        for event in due_events:
            self._faults.remove(event)
            self._log_event("fault", kind=event.kind, signal="")
            if event.kind == "clear":
                self._faults = [fault for fault in self._faults if fault.start_s > now_s]
            else:
                self.restart_count += 1
                self._restart_plc()
        self._faults = [fault for fault in self._faults if fault.end_s > now_s]
        active = {(fault.kind, fault.signal): fault for fault in self._faults if fault.start_s <= now_s}
        for kind, signal in active.keys() ^ self._active_faults.keys():
            self._log_event("fault" if (kind, signal) in active else "mended", kind=kind, signal=signal)
        self._active_faults = active

    def _run_scan(self) -> None:
        self._update_faults()
        names = list(self.interface.actuators)
        if not self.get_fault("stop"):
            self._run_program(names)
        for index, name in enumerate(names):
            if not self.get_fault("stick", name):
                self._delivered_commands[index] = self.plc.outputs[index]
        outputs = dict(zip(names, self.plc.outputs, strict=True))
        truth = dict(zip(self.interface.sensors, self.plant_batch.truth[0].tolist(), strict=True))
        self._log_event(
            "scan", granted=self.is_in_control, outputs=outputs, truth=truth, setpoints=self._get_setpoints()
        )
        is_controlled = self.is_in_control or (
            self._local_controller is not None and "local" in self._settings.shed
        )
        self._step_plant(self._delivered_commands, is_controlled)
        if not self.get_fault("stop"):
            self._publish_tags()

    def _run_program(self, names: list[str]) -> None:
        for name in names:
            if fault := self.get_fault("overwrite", name):
                self._set_tag(f"command.{name}", fault.value)
        commands = [self._get_tag(f"command.{name}") for name in names]
        if not self.file.watchdog:
            self.plc.outputs = commands if all(map(math.isfinite, commands)) else self.plc.outputs
            return
        if self._local_controller and self.scan_count % COUNTS_PER_PERIOD == 0:
            self._run_local_controller(self._local_controller)
        echo = int(self._get_tag("handshake.echo")) % COUNTER_MODULUS
        request = self._get_tag("handshake.request") != 0
        self._run_handshake(echo, request, commands, enable=not self.get_fault("takeover"))

    def _run_local_controller(self, local: Controller) -> None:
        if self.plc.granted:
            local.restart_handover(self._local_memory)
        rows = (list(self._get_published_setpoints().values()), self.plc.outputs, [0])
        setpoint, applied, authority = (np.array([row], np.float32) for row in rows)
        command, _, self._local_memory = local(
            self.plant_batch.measured, setpoint, applied, authority, self._local_memory
        )
        self._local_commands = command[0].tolist()

    def _get_published_setpoints(self, allow_nan: bool = False) -> dict[str, float]:
        setpoints = self._get_setpoints()
        for name in setpoints:
            if (forced := self.get_fault("setpoint", name)) and (allow_nan or math.isfinite(forced.value)):
                setpoints[name] = forced.value
        return setpoints

    def _publish_tags(self) -> None:
        for index, name in enumerate(self.interface.sensors):
            if not self.get_fault("freeze", name):
                self._set_tag(f"sensor.{name}", self._sample_sensor(index, name))
        for name, value in self._get_published_setpoints(allow_nan=True).items():
            self._set_tag(f"setpoint.{name}", value)
        for index, name in enumerate(self.interface.actuators):
            self._set_tag(f"readback.{name}", self.plc.outputs[index])
            self._set_tag(f"feedback.{name}", float(self.plant_batch.inputs[0, index]))
        for name, permissive in self.file.permissives.items():
            self._set_tag(
                f"permissive.{name}",
                not permissive.value if self.get_fault("permissive", name) else permissive.value,
            )
        if counter := self.points.get("handshake.counter"):
            self._set_tag(counter.name, convert_count(self.plc.counter, counter.codec.type_name))
            self._set_tag("handshake.granted", self.plc.granted)

    def _sample_sensor(self, index: int, name: str) -> float:
        """The sensor's reading with its active faults applied. NaN is bad quality."""
        if forced := self.get_fault("force", name) or self.get_fault("bad", name):
            return forced.value
        value = self._read_sensors()[index]
        if stuck := self.get_fault("noisy_freeze", name):
            if math.isnan(stuck.value):
                stuck.value = value
            noise, step = (
                float(self.plant_batch.state.sensors.get_setting(key)[0, index])
                for key in ("noise", "resolution")
            )
            value = stuck.value + noise * self._fault_noise.standard_normal()
            value = float(np.round(value / step)) * step if step else value
        if drift := self.get_fault("drift", name):
            value += drift.value * (self.time_s - drift.start_s)
        # A healthy transmitter saturates short of its failure codes.
        point = self.points[f"sensor.{name}"]
        if point.tag.raw and not point.codec.is_bit:
            value = float(np.clip(value, *point.codec.span))
        return value

    def _get_tag(self, name: str) -> float:
        return self.points[name].codec.decode_raw(self.tags[name])

    def _set_tag(self, name: str, value: float) -> None:
        if point := self.points.get(name):
            self.tags[name] = _encode_value(point, value)


def _encode_value(point: Point, value: float) -> RawValue | None:
    if point.tag.bit is not None:
        return round((value - point.codec.offset) / point.codec.gain) << point.tag.bit
    with suppress(ValueError):
        return point.codec.encode_value(value)
    return None
