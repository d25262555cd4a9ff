"""Returns the outputs to their initial values before a test releases control, however the test ends."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from ...plant.equipment import EquipmentFile
from ...plant.parsing.field_types import compute_width, format_seconds
from ..control.signal_spec import SignalSpec
from ..recording.cycle_table import Float64Array
from ..runtime.clock import Clock
from ..safety.equipment_protocol import Equipment, NoReplyError, Reading, RefusedError
from ..safety.link_monitor import READBACK_TOLERANCE, WiringSpec
from ..safety.output_gate import OutputGate
from ..safety.safe_action import SafeAction
from ..safety.status_codes import LoopState

MAX_STEP_SECONDS = 1.0  # Real seconds, so that a long period does not delay the release.
IO_TIMEOUT_SECONDS = 1.0
# Retry time for a lost write or a late readback: the watchdog timeout, or else RETRY_PERIODS, capped.
RETRY_PERIODS, MAX_RETRY_SECONDS = 5, 30.0


class RestoringEquipment:
    """An `Equipment` that restores the outputs within the write that lowers the request.

    It acts only if a moved output would stay as it is: under `shed: hold`, or `safe: hold` with no handshake.
    Otherwise the release itself replaces the test's values, and is not delayed. Rate limits and minimum times
    are kept, unless the loop has tripped, a permissive is lost, or `skip_ramp` was called.
    """

    def __init__(
        self,
        equipment: Equipment,
        file: EquipmentFile,
        interface: SignalSpec,
        wiring: WiringSpec,
        clock: Clock,
        notify: Callable[[str], None],
        is_tripped: Callable[[], bool],
    ) -> None:
        self._equipment, self._interface, self._clock = equipment, interface, clock
        self._notify, self._is_tripped, self._has_handshake = notify, is_tripped, wiring.handshake
        actuators = interface.actuators.values()
        self._is_held = np.array(
            [
                file.actuators[name].shed == "hold" if wiring.handshake else actuator.safe == "hold"
                for name, actuator in interface.actuators.items()
            ]
        )
        self._safe_action = SafeAction(interface, wiring.handshake)
        self._is_motion = np.array([actuator.kind in ("effort", "velocity") for actuator in actuators])
        self._max_rates = np.array([actuator.max_rate or math.inf for actuator in actuators])
        self._tolerances = np.array(
            [
                actuator.level_tolerance
                if actuator.levels
                else resolution + READBACK_TOLERANCE * compute_width(actuator.range)
                for actuator, resolution in zip(actuators, wiring.resolution, strict=True)
            ]
        )
        retry_s = wiring.watchdog_s or RETRY_PERIODS * interface.period
        self._retry_s = min(retry_s, MAX_RETRY_SECONDS * clock.speed)
        self._initial = self._last = np.zeros(0)
        self._last_write_time = 0.0
        self._next_switch_times = np.full(len(actuators), -math.inf)  # When each actuator may next change.
        self._is_requesting = self._has_released = self._skips_ramp = False
        self._is_restored = True

    def connect(self) -> WiringSpec:
        return self._equipment.connect()

    def read(self, timeout_s: float) -> Reading:
        return self._equipment.read(timeout_s)

    def encode_command(
        self, command: Sequence[float], low: Sequence[float], high: Sequence[float]
    ) -> list[float]:
        return self._equipment.encode_command(command, low, high)

    def skip_ramp(self) -> None:
        """Safe to call from any thread or from a signal handler."""
        self._skips_ramp = True

    def write(
        self, command: Sequence[float], echo: int | None, request: bool | None, timeout_s: float
    ) -> None:
        values = np.array(command)
        if not self._initial.size:  # The arming write repeats the current outputs.
            self._initial = self._last = values
        if request is False and self._is_requesting and not self._has_released:
            self._has_released = True
            if (self._is_held & (self._get_target(values) != values)).any():
                echo = self._restore_outputs(values, echo)
            else:
                self._is_restored = True
        if is_substituted := self._has_released and self._is_held.any():
            values = np.where(self._is_held, self._get_target(values), values)
        self._is_requesting |= bool(request)
        self._record_write(values)
        if is_substituted:  # The loop's gate checked other values.
            self._open_gate().write_command(
                LoopState.HOLD, values.tolist(), command, echo, request is not False, timeout_s
            )
        else:
            self._equipment.write(command, echo, request, timeout_s)

    def close(self) -> None:
        """Alarm if an output stays at a test value. The wrapped equipment stays open."""
        if not self._is_restored:
            self._notify(
                f"alarm: the outputs could not be restored, and may stay at the test's values. They began at "
                f"{self._format_outputs(self._initial)}"
            )

    def _open_gate(self) -> OutputGate:
        """Only within a write that the loop's own gate has let through."""
        return OutputGate(self._interface, self._equipment, is_open=True)

    def _get_target(self, release_command: Float64Array) -> Float64Array:
        """The initial values, except where the safe action has a value of its own and applies."""
        safe = self._safe_action.compute_trip_command(self._initial[None].astype(np.float32))[0]
        takes_safe_value = self._is_motion | self._is_tripped() | (not self._has_handshake)
        takes_safe_value &= abs(safe - self._initial) > self._tolerances
        return np.where(takes_safe_value, np.where(self._is_motion, safe, release_command), self._initial)

    def _restore_outputs(self, release_command: Float64Array, counter: int | None) -> int | None:
        """Return the PLC's latest counter. Each step is read back before the request is lowered."""
        clock, period = self._clock, self._interface.period
        gate, target = self._open_gate(), self._get_target(release_command)
        jumps = self._is_motion | (target != self._initial)
        self._notify(f"restoring the outputs to {self._format_outputs(target)}")
        if (
            wait_s := self._next_switch_times[self._last != target].max(initial=0) - clock.get_time()
        ) > period:
            self._notify(f"a minimum on or off time has {format_seconds(wait_s)} to run; Ctrl-C skips it")
        position, deadline = self._last, clock.get_time() + self._retry_s
        while clock.get_time() < deadline:
            with suppress(NoReplyError, RefusedError):
                reading = self._equipment.read(IO_TIMEOUT_SECONDS)
                counter = reading.counter
                if (position == target).all() and (abs(reading.readback - target) <= self._tolerances).all():
                    self._is_restored = True
                    break
                if not reading.granted:
                    break
                step = np.where(jumps, target, self._get_step(position, target, reading))
                applied, self._last_write_time = self._last.tolist(), clock.get_time()
                written = gate.write_command(
                    LoopState.HOLD, step.tolist(), applied, counter, True, IO_TIMEOUT_SECONDS
                )
                if (position != target).any():
                    deadline = clock.get_time() + self._retry_s
                position, self._last = step, np.array(written)
            clock.wait_until(clock.get_time() + min(period, MAX_STEP_SECONDS * clock.speed))
        return counter

    def _get_step(self, position: Float64Array, target: Float64Array, reading: Reading) -> Float64Array:
        if self._skips_ramp or self._is_tripped() or not all(reading.permitted):
            return target
        now = self._clock.get_time()
        max_moves = self._max_rates * max(min(now - self._last_write_time, self._interface.period), 1e-9)
        step = np.clip(target, position - max_moves, position + max_moves)
        return np.where(now < self._next_switch_times, position, step)

    def _record_write(self, values: Float64Array) -> None:
        now = self._last_write_time = self._clock.get_time()
        for index, actuator in enumerate(self._interface.actuators.values()):
            if change := values[index] - self._last[index]:
                self._next_switch_times[index] = now + (actuator.min_on if change > 0 else actuator.min_off)
        if not self._has_released:
            self._is_restored = not (self._is_held & (values != self._get_target(values))).any()
        self._last = values

    def _format_outputs(self, values: Float64Array) -> str:
        pairs = zip(self._interface.actuators.items(), values, strict=True)
        return ", ".join(f"{name} {value:.4g} {actuator.unit}".strip() for (name, actuator), value in pairs)
