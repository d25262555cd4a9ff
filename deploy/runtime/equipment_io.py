"""The loop's I/O: converts readings to samples, and writes commands through the gate."""

import math
from contextlib import suppress

import numpy as np

from ..control.array_backend import NUMPY, Floats
from ..control.signal_spec import SignalSpec
from ..safety.equipment_protocol import Equipment, NoReplyError, Reading, RefusedError
from ..safety.link_monitor import LinkStatus, WiringSpec
from ..safety.output_gate import OutputGate
from ..safety.status_codes import LoopState, OperatorRequest
from ..safety.supervisor import Decision, Sample, Supervisor


class EquipmentIo:
    """Stores the outcome of the last write, which the next sample reports. Timeouts are in real seconds."""

    def __init__(
        self,
        signal_spec: SignalSpec,
        equipment: Equipment,
        wiring: WiringSpec,
        read_timeout_s: float,
        write_timeout_s: float,
    ) -> None:
        self._equipment, self.gate = equipment, OutputGate(signal_spec, equipment)
        self._read_timeout_s, self._write_timeout_s = read_timeout_s, write_timeout_s
        self.has_handshake = wiring.handshake
        actuator_count = len(signal_spec.actuators)
        sizes = (len(signal_spec.sensors), len(signal_spec.setpoints), actuator_count, actuator_count)
        measured, setpoint, readback, feedback = ([math.nan] * size for size in sizes)
        self._widths = (*sizes, actuator_count, 1)
        self._no_reading = Reading(
            measured, setpoint, readback, feedback, [False] * len(wiring.permissives), 0, False
        )
        self._applied: Floats = np.array([readback], np.float32)
        self._clear_write_outcome()

    def read_sample(
        self, operator_request: OperatorRequest, authority: float, skipped_count: int = 0
    ) -> tuple[Sample, str]:
        """Return the sample, and the driver's error message for this read or else the last write."""
        reading, refused_index, error_detail = None, self._refused_index, self.write_error
        try:
            reading = self._equipment.read(self._read_timeout_s)
        except (NoReplyError, RefusedError) as error:
            refused_index, error_detail = getattr(error, "index", refused_index), str(error)
        sample = self.build_sample(reading, operator_request, authority, refused_index, skipped_count)
        return sample, error_detail

    def build_sample(
        self,
        reading: Reading | None,
        operator_request: OperatorRequest,
        authority: float,
        refused_index: int = -1,
        skipped_count: int = 0,
    ) -> Sample:
        values = reading or self._no_reading
        # One array of each type, split into views, which cost several times less than new arrays.
        numbers = [*values[0], *values[1], *values[2], *values[3], *self.written, authority]
        measured, setpoint, readback, feedback, written, authorities = NUMPY.split_columns(
            np.array([numbers], np.float32), self._widths
        )
        flags = np.array((reading is not None, values.granted, *values.permitted), bool)
        replied, granted, permitted = flags[:1], flags[1:2], flags[None, 2:]
        counts = np.array((values.counter, refused_index, skipped_count, int(operator_request)))
        counter, refused, skipped_slots, operator_requests = counts[:1], counts[1:2], counts[2:3], counts[3:]
        link = LinkStatus(replied, counter, granted, feedback, permitted, written, refused, skipped_slots)
        return Sample(measured, setpoint, readback, authorities, operator_requests, link)

    def write_decision(self, state: LoopState, decision: Decision, link: LinkStatus) -> None:
        """Write the command if `decision.write` is set."""
        self._applied = decision.applied
        if decision.write.item():
            echo = link.counter.item() if link.has_reply.item() else None
            self._write_command(state, decision.command.tolist()[0], echo, decision.request.item())
        else:
            self._clear_write_outcome()
            self.gate.close()  # A lost grant ends control with no write to close the gate.

    def retry_release(self, state: LoopState, decision: Decision) -> None:
        self.gate.open_after_failed_release()
        self._write_command(state, decision.command.tolist()[0], None, False)

    def write_safe_action(self, supervisor: Supervisor, request: bool) -> None:
        """Never raises, since the loop's error path calls it."""
        with suppress(Exception):
            safe = supervisor.safe_action.compute_trip_command(self._applied).tolist()[0]
            self._write_command(LoopState.TRIPPED, safe, None, request)

    def read_safe_action(self, supervisor: Supervisor) -> tuple[bool, bool]:
        """Return whether the safe action reads back, and whether the PLC has withdrawn its grant."""
        with suppress(Exception):
            reading = self._equipment.read(self._read_timeout_s)
            readback = np.array([reading.readback], np.float32)
            return supervisor.is_safe_action_applied(readback, self._applied).item(), not reading.granted
        return False, False

    def _clear_write_outcome(self) -> None:
        self.written = self._no_reading.readback  # As encoded; NaN unless acknowledged.
        self._refused_index, self.write_error = -1, ""

    def _write_command(self, state: LoopState, command: list[float], echo: int | None, request: bool) -> None:
        self._clear_write_outcome()
        applied = self._applied.tolist()[0]
        try:
            self.written = self.gate.write_command(
                state, command, applied, echo, request, self._write_timeout_s
            )
        except (NoReplyError, RefusedError) as error:
            self._refused_index, self.write_error = getattr(error, "index", -1), str(error) or "no reply"
