"""Reads a `deploy` recording by column for fitting, and masks the cycles with stale or faulty data."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from .array_types import FloatArray, Mask
from .errors import InputError
from .parsing.field_types import compute_width
from .scenario.signals import Sensor
from .tables.reader import Table
from .tables.timestamps import TIME_NAMES

# Format 2 lists a cycle's faults by these names. Format 1 has only the text of the most severe.
_FORMAT_1_TEXTS = {
    "no_reply": "the equipment did not reply",
    "counter_stopped": "the PLC's counter has stopped",
    "bad_sensor": "{} is bad or outside its range",
    "spike": "{} jumped further than is believable",
    "frozen": "{} is frozen",
}
_MIN_FROZEN_CYCLES = 20


class RecordedSignal(NamedTuple):
    values: FloatArray  # NaN where it is not trusted.
    unit: str


class RecordedCycles:
    """`notes` accumulates one message for each group of cycles that is masked."""

    def __init__(self, directory: Path, pattern: str) -> None:
        try:
            metadata = json.loads((directory / "recording.json").read_bytes())
            self._wiring = dict(metadata.get("wiring") or {})
            self.sensor_units, self.actuator_units = (
                {name: str(spec["unit"]) for name, spec in metadata["interface"][section].items()}
                for section in ("sensors", "actuators")
            )
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{directory / 'recording.json'} is damaged") from None
        self._tables = [Table(path, TIME_NAMES) for path in sorted(directory.glob(pattern))]
        if not self._tables:
            raise InputError(f"{directory} has no recorded cycles")
        self.labels = self._tables[0].labels
        self.notes: list[str] = []
        self.time = self.read_column("elapsed_s")
        self._lists_faults = "faults" in self.labels
        fault_label = "faults" if self._lists_faults else "alarm"
        cells = pd.concat([table.get_cells(_find_column(table, fault_label)) for table in self._tables])
        self._fault_indices, self._fault_cells = cells.factorize(use_na_sentinel=False)
        self._is_stale = self._find_fault("no_reply") | self._find_fault("counter_stopped")
        self._is_stale |= self._find_stopped_counter()
        self._add_note(self._is_stale, "in which the equipment's data was stale or absent")

    def read_column(self, label: str) -> FloatArray:
        return np.concatenate([table.read_numbers(_find_column(table, label)) for table in self._tables])

    def read_signal(self, label: str, sensor: Sensor | None, lookback_s: float) -> RecordedSignal:
        """`label` is a column, such as `measured.level`. `sensor` is the scenario's, if it is read as one."""
        group, _, name = label.partition(".")
        values = np.where(self._is_stale, np.nan, self.read_column(label))
        if group == "measured":
            is_faulty = self._find_sensor_faults(name, values, sensor, lookback_s)
            self._add_note(is_faulty & ~self._is_stale, f"of {name}, whose sensor was faulty or suspect")
            return RecordedSignal(np.where(is_faulty, np.nan, values), self.sensor_units.get(name, ""))
        if group == "readback":
            # Without a readback, the applied command is known only after an acknowledged write.
            is_written = np.isfinite(np.append(np.nan, self.read_column(f"written.{name}")[:-1]))
            is_unread = np.isnan(values) & is_written & ~self._is_stale
            values[is_unread] = self.read_column(f"applied.{name}")[is_unread]
            is_faulty = self._find_actuator_faults(name, values)
            self._add_note(is_faulty & ~self._is_stale, f"in which {name} did not follow its command")
            values[is_faulty] = np.nan
        if group in ("readback", "applied"):
            # The value read back in cycle k was applied from cycle k - 1, so shift it one row earlier.
            values = np.append(values[1:], values[-1:])
        units = self.sensor_units if group == "setpoint" else self.actuator_units
        return RecordedSignal(values, units.get(name, ""))

    def _add_note(self, is_left_out: Mask, reason: str) -> None:
        if is_left_out.any():
            self.notes.append(f"left out {is_left_out.sum():,} of {len(is_left_out):,} cycles {reason}")

    def _find_fault(self, cause: str, subject: str = "") -> Mask:
        """`cause` is a fault's name in the `faults` column, and `subject` the signal that it concerns."""
        if self._lists_faults:
            has_fault = [f"{cause}:{subject}".rstrip(":") in str(cell).split() for cell in self._fault_cells]
        else:
            has_fault = [cell == _FORMAT_1_TEXTS.get(cause, "").format(subject) for cell in self._fault_cells]
        return np.asarray(np.array(has_fault, bool)[self._fault_indices])

    def _find_stopped_counter(self) -> Mask:
        """Uses the `counter` column, because in format 1 a more severe alarm hides this fault."""
        if not self._wiring.get("handshake"):
            return np.zeros(len(self.time), bool)
        is_repeat = np.diff(self.read_column("counter"), prepend=np.nan) == 0
        return np.asarray(is_repeat & (self.read_column("replied") == 1))

    def _find_sensor_faults(
        self, name: str, values: FloatArray, sensor: Sensor | None, lookback_s: float
    ) -> Mask:
        run_indices = np.cumsum(values != pd.Series(values).ffill().shift().to_numpy())
        run_lengths = np.bincount(run_indices)[run_indices]
        # The guard reports these two some time after the sensor failed.
        is_implausible = self._find_fault("unresponsive", name)
        reported_runs = run_indices[is_implausible | self._find_fault("frozen", name)]
        is_faulty = self._find_fault("bad_sensor", name) | self._find_fault("spike", name)
        is_faulty |= np.isin(run_indices, reported_runs)
        # A constant run marks the fault's start and end. Without one, mask from `lookback_s` earlier onward.
        if (has_no_onset := is_implausible & (run_lengths < _MIN_FROZEN_CYCLES)).any():
            is_faulty |= self.time >= self.time[has_no_onset.argmax()] - lookback_s
        distinct = np.unique(values[np.isfinite(values)])
        # Noise above the resolution changes most readings, so a long constant run is an unreported freeze.
        if sensor and sensor.noise[0] and len(distinct) > 1 and np.median(run_lengths) < _MIN_FROZEN_CYCLES:
            is_saturated = np.isclose(
                values[:, None], sensor.range, atol=1e-3 * compute_width(sensor.range)
            ).any(axis=1)
            is_noisy = sensor.noise[0] >= np.diff(distinct).min() / 2
            is_faulty |= is_noisy & ~is_saturated & (run_lengths >= _MIN_FROZEN_CYCLES)
        return np.asarray(is_faulty)

    def _find_actuator_faults(self, name: str, commands: FloatArray) -> Mask:
        """Cycles with a tripping permissive lost, or a feedback mismatch that lasts `feedback_within`."""
        is_faulty = np.zeros(len(commands), bool)
        for permissive, is_tripping in self._wiring.get("permissives", {}).items():
            is_faulty |= bool(is_tripping) & (self.read_column(f"permitted.{permissive}") == 0)
        tolerances, timeouts_s = (
            dict(zip(self.actuator_units, self._wiring.get(key, ()), strict=False))
            for key in ("feedback_tolerance", "feedback_within")
        )
        if (tolerance := tolerances.get(name)) is not None:
            disagrees = np.abs(self.read_column(f"feedback.{name}") - commands) > tolerance
            run_indices = np.cumsum(~disagrees)
            durations_s = np.bincount(run_indices, np.diff(self.time, prepend=self.time[0]) * disagrees)
            is_faulty |= disagrees & (durations_s[run_indices] >= timeouts_s[name])
        return is_faulty


def _find_column(table: Table, label: str) -> int:
    if label not in table.labels:
        raise table.make_error(f"has no column {label}; was it recorded with another scenario?")
    return table.labels.index(label)
