"""A recording's format: a directory with `recording.json`, and CSV files that hold one row per cycle."""

import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ..safety.status_codes import Cause, LoopState, OperatorRequest, describe_code, split_code
from .metadata import RecordingMetadata

FORMAT = 2
READABLE_FORMATS = (1, 2)
EVENTS_FILE, CHECKPOINTS_FILE = "events.jsonl", "checkpoints.jsonl"
# The first columns of every row. The per-signal columns follow.
FIXED_COLUMNS = (
    *("cycle", "time", "elapsed_s", "state", "cause", "alarm", "order", "wrote", "request", "authority"),
    *("replied", "counter", "granted", "refused", "skipped", "policy", "policy_outcome"),
    *("wake_late_s", "read_s", "decide_s", "write_s"),
    "early",  # 1 if less than a period has passed since the previous cycle, as on disengaging.
)
FAULTS_COLUMN = "faults"
_FLOAT32_FORMAT = "%.9g"  # Nine digits round-trip a float32 exactly.


def list_columns(names: dict[str, list[str]], sensors: Sequence[str]) -> list[str]:
    groups = [
        ("measured", sensors),
        ("setpoint", names["setpoints"]),
        ("setpoint_in_use", names["setpoints"]),
    ]
    outputs = ("readback", "feedback", "applied", "requested", "command", "written")
    groups += [*((group, names["actuators"]) for group in outputs), ("permitted", names["permissives"])]
    return [*FIXED_COLUMNS, *(f"{group}.{name}" for group, members in groups for name in members)]


def get_policy_path(directory: Path, number: int) -> Path:
    """`number` is the column `policy`: 0 at the start, and the swap's number after each swap."""
    return directory / f"policy-{number}.onnx"


def escape_cell(cell: str) -> str:
    """Prevent a spreadsheet from evaluating the cell as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def format_cells(row: Sequence[float], names: dict[str, list[str]]) -> list[str]:
    cycle, time, elapsed_s, state, cause, alarm, request, *numbers = row
    return [
        f"{cycle:.0f}",
        f"{time:.6f}",
        f"{elapsed_s:.6f}",
        LoopState(int(state)).name.lower(),
        escape_cell(describe_code(int(cause), names)),
        escape_cell(describe_code(int(alarm), names)),
        OperatorRequest(int(request)).name.lower() if request else "",
        *["" if math.isnan(number) else _FLOAT32_FORMAT % number for number in numbers],
    ]


def list_cause_codes(names: Mapping[str, Sequence[str]]) -> list[int]:
    """Every code that a loop with these `names` can report."""
    return [
        cause + column
        for cause in Cause
        for column in range(len(names.get(cause.name_group, ())) if cause.name_group else 1)
    ]


class RowCodec:
    """Converts a row to fixed-size bytes for the recorder's pipe, and those bytes to CSV cells.

    From format 2, the column `faults` follows `metadata["columns"]`. It lists every fault of the cycle,
    separated by spaces, as in `bad_sensor:level no_reply`.
    """

    def __init__(self, metadata: RecordingMetadata) -> None:
        self._names, self.has_faults = metadata["names"], metadata["format"] >= 2
        self.header = [*metadata["columns"], *[FAULTS_COLUMN] * self.has_faults]
        codes = list_cause_codes(self._names)
        self._bits = {code: 1 << index for index, code in enumerate(codes)}
        self._codes = {self._format_fault(code): code for code in codes}
        self._mask_size = len(codes) // 8 + 1
        self._struct = struct.Struct(f"{len(metadata['columns'])}d{self._mask_size}s")
        self.row_bytes = self._struct.size

    def pack_row(self, row: Sequence[float], fault_codes: Iterable[int] = ()) -> bytes:
        mask = sum(map(self._bits.__getitem__, fault_codes))
        return self._struct.pack(*row, mask.to_bytes(self._mask_size))

    def unpack_cells(self, packed_rows: bytes) -> Iterator[list[str]]:
        for *row, mask_bytes in self._struct.iter_unpack(packed_rows):
            mask = int.from_bytes(mask_bytes)
            faults = [text for text, code in self._codes.items() if mask & self._bits[code]] if mask else []
            yield format_cells(row, self._names) + [" ".join(faults)] * self.has_faults

    def parse_faults(self, cell: str) -> list[int]:
        return [self._codes[text] for text in cell.split()]

    def _format_fault(self, code: int) -> str:
        cause, column = split_code(code)
        subject = f":{self._names[cause.name_group][column]}" if cause.name_group else ""
        return "_".join(f"{cause.name.lower()}{subject}".split())
