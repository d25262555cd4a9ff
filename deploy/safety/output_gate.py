"""The final check on every write to the equipment. The gate starts closed."""

import math
from collections.abc import Sequence

from ..control.signal_spec import SignalSpec
from .equipment_protocol import Equipment
from .status_codes import LoopState

ROUNDING_TOLERANCE = 1e-6  # Fraction of the range's larger magnitude; commands are float32.


class GateError(Exception):
    """The caller attempted a write that violates an invariant. Nothing was written."""


class OutputGate:
    def __init__(self, signal_spec: SignalSpec, equipment: Equipment, *, is_open: bool = False) -> None:
        """`is_open` is only for a gate that operates inside a write which another gate has passed."""
        self._equipment = equipment
        self._names = list(signal_spec.actuators)
        self._ranges = [actuator.range for actuator in signal_spec.actuators.values()]
        self._level_actuators = {
            name: actuator for name, actuator in signal_spec.actuators.items() if actuator.levels
        }
        self._max_moves = [
            (actuator.max_rate or math.inf) * signal_spec.period
            for actuator in signal_spec.actuators.values()
        ]
        self._is_open, self._has_failed_release = is_open, False

    @property
    def is_open(self) -> bool:
        return self._is_open

    def close(self) -> None:
        self._is_open = self._has_failed_release = False

    def open_after_failed_release(self) -> None:
        """Allow another write after a release that the equipment did not acknowledge."""
        if not self._has_failed_release:
            raise GateError("the output gate reopens only after an unacknowledged release")
        self._is_open = True

    def write_command(
        self,
        state: LoopState,
        command: Sequence[float],
        applied: Sequence[float],
        echo: int | None,
        request: bool,
        timeout_s: float,
    ) -> list[float]:
        """Return the values as encoded. Arming opens the gate, and releasing control closes it."""
        self._is_open |= state == LoopState.ARMING
        if not self._is_open or (state == LoopState.SHADOW and request):
            raise GateError(f"write in state {state.name.lower()} with request={request}: the gate is closed")
        lows, highs = [], []
        for name, value, applied_value, (low, high), max_move in zip(
            self._names, command, applied, self._ranges, self._max_moves, strict=True
        ):
            tolerance = ROUNDING_TOLERANCE * max(-low, high)
            if not low - tolerance <= value <= high + tolerance:  # NaN fails this too.
                raise GateError(f"command {value:g} for {name} is outside [{low:g}, {high:g}]")
            # Rounding to the tag must not violate a rate limit that `command` respects.
            allowed_move = (
                max_move + tolerance if abs(value - applied_value) <= max_move + tolerance else math.inf
            )
            lows.append(max(low, applied_value - allowed_move))
            highs.append(min(high, applied_value + allowed_move))
        encoded = self._equipment.encode_command(command, lows, highs)
        for name, value, (low, high) in zip(self._names, encoded, self._ranges, strict=True):
            if not low <= value <= high or (
                name in self._level_actuators and not self._level_actuators[name].is_level(value)
            ):
                raise GateError(f"encoded command {value:g} for {name} is out of range or not a level")
        self._is_open = request or state == LoopState.ARMING
        self._has_failed_release = not self._is_open  # Until `write` returns.
        # Without a sample there is no `echo`, and a raised `request` could reach a PLC that has restarted.
        self._equipment.write(encoded, echo, None if echo is None and request else request, timeout_s)
        self._has_failed_release = False
        return encoded
