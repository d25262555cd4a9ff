"""The PLC's half of the handshake. The twin runs it; `bumpless plc` writes it in Structured Text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...plant.equipment import EquipmentFile
from ..control.signal_spec import SignalSpec
from ..drivers.tag_binding import get_shed
from ..safety.link_monitor import COUNTER_MODULUS

COUNTS_PER_PERIOD = 4


@dataclass(frozen=True)
class PlcSettings:
    period_s: float
    timeout_s: float
    ranges: Sequence[tuple[float, float]]
    shed: Sequence[float | str]  # A value, `hold` or `local`.
    # Per actuator and level: the span of commands that count as that level. Empty if continuous.
    levels: Sequence[Sequence[tuple[float, float]]] = ()

    @property
    def count_us(self) -> int:
        return round(self.period_s / COUNTS_PER_PERIOD * 1e6)

    @property
    def stale_counts(self) -> int:
        """The echo's age, in counts, at which the watchdog sheds."""
        return min(round(self.timeout_s * 1e6) // self.count_us, COUNTER_MODULUS // 2)


class PlcLogic:
    def __init__(self, settings: PlcSettings, outputs: Sequence[float]) -> None:
        self._settings = settings
        self.outputs = list(outputs)
        self.counter = self._elapsed_us = 0
        self.granted = False
        self._was_requested = True  # A request that is already set at power-on is not a rising edge.

    def run_scan(
        self,
        interval_us: int,
        echo: int,
        request: bool,
        commands: Sequence[float],
        local: Sequence[float],
        enable: bool = True,
    ) -> None:
        settings = self._settings
        counts, self._elapsed_us = divmod(self._elapsed_us + interval_us, settings.count_us)
        self.counter = (self.counter + counts) % COUNTER_MODULUS
        is_echo_fresh = (self.counter - echo) % COUNTER_MODULUS < settings.stale_counts
        is_valid = interval_us > 0 and all(map(math.isfinite, commands))
        for command, spans in zip(commands, settings.levels, strict=False):
            is_valid = is_valid and any(low < command < high for low, high in spans)
        self.granted = (
            enable and request and is_echo_fresh and is_valid and (self.granted or not self._was_requested)
        )
        self._was_requested = request
        for index, ((low, high), shed) in enumerate(zip(settings.ranges, settings.shed, strict=True)):
            if self.granted:
                self.outputs[index] = min(max(commands[index], low), high)
            elif shed != "hold":
                self.outputs[index] = local[index] if isinstance(shed, str) else shed


def build_plc_settings(signal_spec: SignalSpec, equipment_file: EquipmentFile) -> PlcSettings:
    actuators = signal_spec.actuators
    shed = [
        "hold" if (value := get_shed(equipment_file, signal_spec, name)) is None else value
        for name in actuators
    ]
    timeout_s = equipment_file.watchdog.timeout if equipment_file.watchdog else 0.0
    levels = [
        [(level - actuator.level_tolerance, level + actuator.level_tolerance) for level in actuator.levels]
        for actuator in actuators.values()
        if actuator.levels
    ]
    return PlcSettings(
        signal_spec.period, timeout_s, [actuator.range for actuator in actuators.values()], shed, levels
    )
