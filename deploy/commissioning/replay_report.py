"""The summary of a replay, and its HTML page: the cycles around each trip, and an overview."""

from collections import deque
from importlib.resources import files

import numpy as np
from jinja2 import Environment, StrictUndefined

from ..recording.cycle_table import CycleTable, list_group_indexes, round_for_json
from ..recording.reader import Recording
from ..recording.trend_data import Trends, build_trends
from ..safety.status_codes import LoopState, describe_code
from .replay import ReplayedCycle
from .result_types import CommandDifference, RecordedTrip, ReplayMismatch, ReplaySummary

PRE_TRIP_CYCLES, POST_TRIP_CYCLES = 120, 30
OVERVIEW_CYCLES = 1000
MAX_PLOTTED_TRIPS = 20


class ReplayReport:
    """Accumulates replayed cycles in one pass, and retains a bounded number of them for plotting."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._column_indices = {name: index for index, name in enumerate(recording.columns)}
        self._command_indices = list_group_indexes(recording.columns, "command")
        self._cycle_count = self._decided_count = self._mismatch_count = self._compared_count = 0
        self._first_difference: ReplayMismatch | None = None
        self._difference_sum, self._difference_max = np.zeros((2, len(self._command_indices)))
        self._state = recording.first_state.value
        self._trips: list[RecordedTrip] = []
        self._windows: deque[tuple[RecordedTrip, list[ReplayedCycle]]] = deque(maxlen=MAX_PLOTTED_TRIPS)
        self._recent: deque[ReplayedCycle] = deque(maxlen=PRE_TRIP_CYCLES)
        self._overview: list[ReplayedCycle] = []
        self._stride = 1

    def add_cycle(self, cycle: ReplayedCycle) -> None:
        row, indices = cycle.row, self._column_indices
        self._decided_count += cycle.is_decided
        if cycle.mismatches:
            self._mismatch_count += 1
            column, (recorded, replayed) = next(iter(cycle.mismatches.items()))
            self._first_difference = self._first_difference or {
                "cycle": int(row[indices["cycle"]]),
                "column": column,
                "recorded": self._format_value(column, recorded),
                "replayed": self._format_value(column, replayed),
                "corrected_rule": self._describe_corrected_rule(cycle),
            }
        if cycle.candidate_command is not None:
            recorded_command = np.array([row[index] for index in self._command_indices], np.float32)
            difference = abs(cycle.candidate_command - recorded_command)
            self._compared_count += 1
            self._difference_sum += difference
            self._difference_max = np.maximum(self._difference_max, difference)
        if row[indices["state"]] == LoopState.TRIPPED != self._state:
            cause = describe_code(int(row[indices["cause"]]), self._recording.names)
            self._trips.append(
                {"cycle": int(row[indices["cycle"]]), "elapsed_s": row[indices["elapsed_s"]], "cause": cause}
            )
            self._windows.append((self._trips[-1], list(self._recent)))
        for trip, window in self._windows:
            if row[indices["cycle"]] <= trip["cycle"] + POST_TRIP_CYCLES:
                window.append(cycle)
        if self._cycle_count % self._stride == 0:
            self._overview.append(cycle)
            if len(self._overview) > 2 * OVERVIEW_CYCLES:
                self._overview, self._stride = self._overview[::2], 2 * self._stride
        self._recent.append(cycle)
        self._cycle_count, self._state = self._cycle_count + 1, int(row[indices["state"]])

    def build_summary(self) -> ReplaySummary:
        actuators = self._recording.signal_spec.actuators
        differences: dict[str, CommandDifference] = {
            name: {
                "unit": actuator.unit,
                "mean_difference": round_for_json(total / self._compared_count),
                "largest_difference": round_for_json(maximum),
            }
            for (name, actuator), total, maximum in zip(
                actuators.items(), self._difference_sum, self._difference_max, strict=True
            )
            if self._compared_count
        }
        return {
            "cycles": self._cycle_count,
            "reproduced": self._decided_count - self._mismatch_count,
            "different": self._mismatch_count,
            "undecided": self._cycle_count - self._decided_count,
            "first_difference": self._first_difference,
            "trips": self._trips,
            "other": differences or None,
        }

    def render_page(self, summary_lines: list[str]) -> str:
        sections = [
            {
                "title": f"Trip at {trip['elapsed_s']:g} s: {trip['cause']}",
                "axis": "time from the trip, s",
                "trends": self._build_trends(window, trip["elapsed_s"]),
            }
            for trip, window in self._windows
        ]
        stride_note = f", one cycle in {self._stride}" * (self._stride > 1)
        overview = self._build_trends(self._overview, 0)
        sections.append(
            {
                "title": f"The whole recording{stride_note}",
                "axis": "time from the start, s",
                "trends": overview,
            }
        )
        assets = files("bumpless.deploy.hmi")
        template, style, script = (
            (assets / name).read_text("utf-8") for name in ("replay.html.jinja", "page.css", "trends.js")
        )
        page = Environment(autoescape=True, undefined=StrictUndefined).from_string(template)
        name = self._recording.directory.resolve().name
        return page.render(name=name, summary=summary_lines, sections=sections, style=style, script=script)

    def _build_trends(self, cycles: list[ReplayedCycle], origin_s: float) -> Trends:
        recording, missing = self._recording, np.full(len(self._command_indices), np.nan)
        candidate = np.array(
            [missing if cycle.candidate_command is None else cycle.candidate_command for cycle in cycles],
            np.float64,
        )
        table = CycleTable(recording.columns, [cycle.row for cycle in cycles])
        return build_trends(
            recording.signal_spec, table, origin_s, candidate if self._compared_count else None
        )

    def _describe_corrected_rule(self, cycle: ReplayedCycle) -> str | None:
        """Name the fault behind a mismatch in a format-1 recording, or return None.

        Format 1 was recorded under earlier guard rules, which differ only while a fault is active.
        """
        recorded = [int(cycle.row[self._column_indices[column]]) for column in ("cause", "alarm")]
        codes = [code for code in (*cycle.fault_codes, *recorded) if code]
        if self._recording.metadata["format"] > 1 or not codes:
            return None
        return describe_code(codes[0], self._recording.names)

    def _format_value(self, column: str, value: float) -> str:
        if column == "state":
            return LoopState(int(value)).name.lower()
        if column in ("cause", "alarm"):
            return describe_code(int(value), self._recording.names) or "none"
        return f"{value:.9g}"


def format_replay_summary(result: ReplaySummary) -> list[str]:
    lines = [f"{result['reproduced']} of {result['cycles']} decisions were reproduced exactly."]
    if first := result["first_difference"]:
        lines.append(
            f"{result['different']} differ. The first is cycle {first['cycle']}: {first['column']} "
            f"was recorded as {first['recorded']}, and is now {first['replayed']}."
        )
        if first["corrected_rule"]:
            lines.append(
                "This is because an earlier version made the recording, and the guard's rule for this case "
                f"has been corrected since: {first['corrected_rule']}."
            )
    if result["undecided"]:
        lines.append(
            f"{result['undecided']} could not be decided again: they follow missing rows, "
            "and precede the next checkpoint."
        )
    lines += [f"Trip at {trip['elapsed_s']:g} s: {trip['cause']}." for trip in result["trips"]]
    for name, difference in (result["other"] or {}).items():
        mean, maximum = (
            f"{value:.3g} {difference['unit']}".strip()
            for value in (difference["mean_difference"], difference["largest_difference"])
        )
        lines.append(f"The other policy's {name} differs by {mean} on average, and by {maximum} at most.")
    if result["other"]:
        lines.append("Its commands never reached the plant, so this does not show which policy is better.")
    return lines
