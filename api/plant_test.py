"""The connection for `wiring` and `deploy --excite`, which run planned commands instead of a policy."""

from ..deploy.commissioning.pulse_plan import PulseGenerator
from ..deploy.commissioning.restoration import RestoringEquipment
from ..deploy.runtime.preflight import check_timing
from ..deploy.safety.equipment_protocol import Equipment
from ..deploy.safety.status_codes import LoopState
from .connection import EquipmentConnection
from .process_lifecycle import handle_stop_signals


class PlantTestConnection(EquipmentConnection):
    _has_recording_quota = False  # A plant test is costly to repeat.
    _restoring: RestoringEquipment | None = None

    def list_test_refusals(self, reset: bool) -> list[str]:
        """Return the reasons why the test may not write. Call after connecting."""
        if refusals := self.acquire_outputs(True, reset):
            return refusals
        if not self.clock.is_virtual:
            idle_step = PulseGenerator(self.manifest, [[0.0] * len(self.manifest.actuators)])
            refusals = check_timing(self.manifest, idle_step, self.equipment, self.clock.speed).refusals
        return refusals or self._list_grant_refusals()

    def run_test(self, duration: float | None = None) -> None:
        """A first signal stops the loop, which restores the outputs. A second skips their ramp."""
        signal_count = 0

        def stop_loop() -> None:
            nonlocal signal_count
            signal_count += 1
            if signal_count > 1 and self._restoring:
                self._restoring.skip_ramp()
            self.loop.request_stop()

        with handle_stop_signals(stop_loop):
            try:
                self.loop.run(duration)
            finally:
                if self._restoring:
                    self._restoring.close()

    def _create_loop_equipment(self) -> Equipment:
        if self.file.driver == "simulated":
            return self.equipment
        self._restoring = RestoringEquipment(
            self.equipment,
            self.file,
            self.manifest,
            self._wiring,
            self.clock,
            notify=lambda message: self.event_log(message),
            is_tripped=lambda: self.loop.cycle_log.state == LoopState.TRIPPED,
        )
        return self._restoring
