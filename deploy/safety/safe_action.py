"""Each actuator's command during a hold and a trip."""

import numpy as np

from ..control.array_backend import NUMPY, Floats
from ..control.limiter import Limiter
from ..control.signal_spec import SignalSpec


class SafeAction:
    """`safe: release` holds until the PLC takes over; it is 0 for effort, velocity or no handshake."""

    def __init__(self, signal_spec: SignalSpec, has_handshake: bool) -> None:
        actuators = signal_spec.actuators.values()
        self._limiter = Limiter(signal_spec)
        self._values = NUMPY.make_constant(
            [0 if isinstance(actuator.safe, str) else actuator.safe for actuator in actuators]
        )
        self._keeps_applied = np.array(
            [
                actuator.safe == "hold"
                or (
                    actuator.safe == "release"
                    and has_handshake
                    and actuator.kind not in ("effort", "velocity")
                )
                for actuator in actuators
            ]
        )
        self.is_velocity = np.array([actuator.kind == "velocity" for actuator in actuators])

    def compute_trip_command(self, applied: Floats) -> Floats:
        safe: Floats = self._limiter.round_to_valid(np.where(self._keeps_applied, applied, self._values))
        return safe

    def compute_hold_command(self, applied: Floats) -> Floats:
        """`applied`, except that a velocity gets its trip command: holding it would keep the joint moving."""
        return np.where(self.is_velocity, self.compute_trip_command(applied), applied)
