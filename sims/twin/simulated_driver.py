"""`driver: simulated`: the soft PLC with direct I/O and one scan per period, on a virtual clock."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ...deploy.codegen.plc_handshake import PlcSettings
from ...deploy.control.signal_spec import SignalSpec
from ...deploy.runtime.clock import VirtualClock
from ...deploy.safety.equipment_protocol import Reading
from ...deploy.safety.link_monitor import WiringSpec
from ...deploy.safety.safe_action import SafeAction
from ...plant.errors import InputError
from ...plant.scenario.root_model import Scenario
from .soft_plc import SoftPlc

WATCHDOG_PERIODS = 5


class SimulatedEquipment(SoftPlc):
    """Holds the initial commands until control is first granted; afterwards it sheds to the safe values."""

    def __init__(
        self, scenario: Scenario, interface: SignalSpec, seed: int = 0, setpoints: Mapping[str, float] = {}
    ) -> None:
        require_same_signals(scenario, interface)
        ranges = [actuator.range for actuator in interface.actuators.values()]
        timeout_s = WATCHDOG_PERIODS * scenario.period
        settings = PlcSettings(scenario.period, timeout_s, ranges, ["local"] * len(ranges))
        super().__init__(scenario, interface, settings, setpoints, seed)
        self.clock = VirtualClock(self.run_until)
        self._safe_action = SafeAction(interface, has_handshake=False)
        self._commands, self._echo, self._request = self._local_commands, 0, False

    def connect(self) -> WiringSpec:
        actuator_count = len(self._commands)
        zeros, no_tolerances = (0.0,) * actuator_count, (None,) * actuator_count
        return WiringSpec(True, zeros, no_tolerances, zeros, {}, (), WATCHDOG_PERIODS * self.scan_period_s)

    def read(self, timeout_s: float) -> Reading:
        plc, setpoints = self.plc, list(self._get_setpoints().values())
        feedback = [math.nan] * len(plc.outputs)
        return Reading(
            self._read_sensors(), setpoints, plc.outputs[:], feedback, [], plc.counter, plc.granted
        )

    def encode_command(
        self, command: Sequence[float], low: Sequence[float], high: Sequence[float]
    ) -> list[float]:
        return list(map(min, map(max, command, low), high))

    def write(
        self, command: Sequence[float], echo: int | None, request: bool | None, timeout_s: float
    ) -> None:
        self._commands = list(command)
        self._echo = self._echo if echo is None else echo
        self._request = self._request if request is None else request
        if self.plc.granted and not request:
            self._local_commands = self._safe_action.compute_trip_command(np.array(command)).tolist()

    def close(self) -> None:
        pass

    def _run_scan(self) -> None:
        self._run_handshake(self._echo, self._request, self._commands)
        self._step_plant(self.plc.outputs, self.plc.granted)


def require_same_signals(scenario: Scenario, interface: SignalSpec) -> None:
    """Raise unless the period and the signals' names, order and units match: a policy binds by column."""
    scenario_spec = SignalSpec.from_scenario(scenario)
    if not math.isclose(scenario_spec.period, interface.period):
        raise scenario.make_error(("period",), f"the policy was made for a period of {interface.period:g} s")
    for section in ("sensors", "setpoints", "actuators"):
        scenario_signals, policy_signals = (
            ", ".join(f"{name} [{signal.unit}]" for name, signal in getattr(spec, section).items())
            for spec in (scenario_spec, interface)
        )
        if scenario_signals != policy_signals:
            raise InputError(
                f"{scenario.document.path}: its {section} are {scenario_signals}; the policy's are "
                f"{policy_signals}"
            )
