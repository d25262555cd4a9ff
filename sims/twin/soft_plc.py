"""The soft PLC that the twin and the simulated driver share: handshake logic that drives one plant."""

import math
import time
import timeit
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...deploy.codegen.plc_handshake import PlcLogic, PlcSettings
from ...deploy.control.signal_spec import SignalSpec
from ...plant.scenario.root_model import Scenario
from ..closed_loop.plant_batch import PlantBatch
from ..stage_resolver import resolve_stages

_MAX_INTERPRETED_LOAD = 0.25  # The fraction of a real-time scan that an interpreted step may take.


class SoftPlc(ABC):
    """Simulates the scenario's last stage, one scan at a time. A subclass supplies the I/O of a scan.

    `setpoints` overrides the scenario's schedule, by name.
    """

    def __init__(
        self,
        scenario: Scenario,
        interface: SignalSpec,
        settings: PlcSettings,
        setpoints: Mapping[str, float],
        seed: int,
        scans_per_period: int = 1,
    ) -> None:
        self.scan_period_s, self.scan_count = scenario.period / scans_per_period, 0
        stage = resolve_stages(scenario)[-1]
        if scans_per_period > 1:  # The integration step must divide the scan period.
            substep_count = math.ceil(self.scan_period_s / stage.step_s - 1e-9)
            stage = replace(stage, step_s=self.scan_period_s / substep_count)
        self._create_plant_batch = partial(PlantBatch, scenario, stage, 1, seed, self.scan_period_s)
        self.plant_batch = self._create_plant_batch()
        self.interface, self._settings, self._setpoint_overrides = interface, settings, dict(setpoints)
        # The commands of the PLC's own controller, for `shed: local`.
        self._local_commands: list[float] = self.plant_batch.applied[0].tolist()
        self.plc = PlcLogic(settings, self._local_commands)

    @property
    def time_s(self) -> float:
        return self.scan_count * self.scan_period_s

    def prepare_real_time(self, speed: float) -> None:
        """Compile the plant now or never, because a compilation between two scans would trip the watchdog."""
        if not self.plant_batch.integrator:
            return
        replica = self._create_plant_batch()  # Steps of the served plant would advance its time.
        replica.pin_tier(is_compiled=False)
        step_replica = partial(replica.step, replica.applied)
        step_s = min(timeit.repeat(step_replica, timer=time.thread_time, repeat=3, number=1))
        is_compiled = step_s > _MAX_INTERPRETED_LOAD * self.scan_period_s / speed
        self.plant_batch.pin_tier(is_compiled)
        if is_compiled:  # The replica's machine code also serves the plant, which has the same structure.
            replica.pin_tier(is_compiled)
            step_replica()

    def run_until(self, time_s: float) -> None:
        """Run every scan that ends by plant time `time_s`."""
        while self.scan_count + 1 <= time_s / self.scan_period_s + 1e-6:
            self._run_scan()

    @abstractmethod
    def _run_scan(self) -> None:
        """Must call `_step_plant` once."""

    def _run_handshake(
        self, echo: int, request: bool, commands: Sequence[float], enable: bool = True
    ) -> None:
        interval_us = round(self.scan_period_s * 1e6)
        self.plc.run_scan(interval_us, echo, request, commands, self._local_commands, enable)

    def _step_plant(self, outputs: Sequence[float], is_controlled: bool) -> None:
        """A mechanism's brakes engage while no controller is active."""
        self.plant_batch.step(np.array([outputs]), None if is_controlled else np.ones(1, bool))
        self.scan_count += 1

    def _read_sensors(self) -> list[float]:
        """All values are NaN once the simulation has diverged."""
        measured: list[float] = self.plant_batch.measured[0].tolist()
        return [math.nan] * len(measured) if self.plant_batch.diverged[0] else measured

    def _get_setpoints(self) -> dict[str, float]:
        scheduled = zip(self.interface.setpoints, self.plant_batch.setpoint[0].tolist(), strict=True)
        return dict(scheduled) | self._setpoint_overrides
