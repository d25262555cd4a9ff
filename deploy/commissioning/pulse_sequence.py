"""Collects the cycles of a pulse test and diagnoses the wiring from them."""

from collections.abc import Sequence

import numpy as np

from ..drivers.tag_binding import Point
from ..recording.cycle_table import CycleTable
from ..runtime.scan_loop import ScanLoop
from ..safety.status_codes import Cause, split_code
from .excitation_monitor import ExcitationMonitor, is_readback_fault
from .pulse_plan import PulsePlan
from .response_diagnosis import GainEstimate, diagnose_responses, estimate_gains, extract_pulse_responses
from .static_checks import diagnose_readback, find_order_mismatches
from .wiring_faults import WiringFault

_EXCURSION_CAUSES = (Cause.OUTSIDE_TRIP, Cause.OUTSIDE_OPERATE, Cause.HEADING_OUT, Cause.OUTSIDE_ENVELOPE)


class PulseMonitor(ExcitationMonitor):
    def __init__(self, loop: ScanLoop, pulses: PulsePlan) -> None:
        super().__init__(loop, pulses.period_count)
        self._pulses = pulses
        self._rows: list[list[float]] = []

    def store_row(self, row: list[float]) -> None:
        self._rows.append(row)

    def diagnose_wiring(self, points: Sequence[Point]) -> tuple[list[WiringFault], list[GainEstimate]]:
        loop, manifest = self._loop, self._loop.supervisor.manifest
        cycles, code = CycleTable(loop.cycle_log.columns, self._rows), self.cause_code
        cause, column = split_code(code)
        if len(cycles) > 1 and is_readback_fault(code):
            name = list(manifest.actuators)[column]
            written, readback = cycles.get_group("applied")[-1], cycles.get_group("readback")[-1]
            if np.isfinite(written).all():
                return [diagnose_readback(manifest, points, name, written, readback)], []
        responses = extract_pulse_responses(manifest, self._pulses, cycles)
        faults = diagnose_responses(manifest, responses)
        if not responses and (code == Cause.TAKEOVER or Cause.NOT_GRANTED in loop.refusal_codes):
            faults += find_order_mismatches(points)
        if reason := self.describe_interruption():
            text, names = f"the nudges were cut short: {reason}", []
            if cause in _EXCURSION_CAUSES:
                names = [list(manifest.signals)[column]]
                text += f"; unless the plant really went there, the unit or scaling of {names[0]} is wrong"
            elif cause in (Cause.FROZEN, Cause.UNRESPONSIVE):
                # The guard's sensor checks may detect a wrong tag before the pulses have identified it.
                names = [list(manifest.signals)[column], *manifest.actuators]
                text += "; check the address, sign and scaling of its tag and of the actuators'"
            faults.append(WiringFault("suspect" if names else "unproven", names, text))
        return faults, estimate_gains(manifest, responses)
