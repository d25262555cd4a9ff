"""Parses a recording into the same numeric rows that the loop produced."""

import csv
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...plant.errors import InputError
from ..control.signal_spec import SignalSpec
from ..execution_providers import CPU
from ..policy_file import PolicyFile
from ..safety.link_monitor import WiringSpec
from ..safety.manifest import Manifest
from ..safety.status_codes import LoopState, OperatorRequest, describe_code
from .checkpoints import migrate_format_1
from .file_format import (
    CHECKPOINTS_FILE,
    FORMAT,
    READABLE_FORMATS,
    RowCodec,
    escape_cell,
    get_policy_path,
    list_cause_codes,
)
from .metadata import RecordingMetadata


class Recording:
    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory)
        path = self.directory / "recording.json"
        if not path.is_file():
            raise InputError(f"{directory}: not a recording, as it contains no recording.json")
        try:
            metadata: RecordingMetadata = json.loads(path.read_bytes())
            self.metadata = metadata
            if metadata["format"] not in READABLE_FORMATS:
                raise InputError(
                    f"{path}: has format {metadata['format']}; this version reads formats up to {FORMAT}"
                )
            self.columns: list[str] = metadata["columns"]
            self.names: dict[str, list[str]] = metadata["names"]
            self.signal_spec = SignalSpec.model_validate(metadata["interface"])
            self.wiring = WiringSpec(**metadata["wiring"])
            self.first_state = LoopState[metadata["first_state"].upper()]
            self._codec, codes = RowCodec(metadata), list_cause_codes(self.names)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{path}: is damaged: {error!r:.200}") from None
        causes = {escape_cell(describe_code(code, self.names)): code for code in codes}
        requests = {request.name.lower() if request else "": request.value for request in OperatorRequest}
        self._cell_codes = (
            {state.name.lower(): state.value for state in LoopState},
            causes,
            causes,
            requests,
        )

    @property
    def parts(self) -> list[Path]:
        return sorted(self.directory.glob("cycles-*.csv"))

    def read_rows(self, parts: list[Path] | None = None) -> Iterator[list[float]]:
        for path in self.parts if parts is None else parts:
            with path.open(encoding="utf-8", errors="replace", newline="") as file:
                # An unterminated last line is still being written, or was truncated by a power loss.
                lines = csv.reader(line for line in file if line.endswith("\n"))
                try:
                    if next(lines, self._codec.header) != self._codec.header:
                        raise ValueError("the header differs from `columns` in recording.json")
                    yield from map(self._parse_row, lines)
                except (ValueError, KeyError, csv.Error) as error:
                    raise InputError(f"{path}:{lines.line_num}: is damaged: {error}") from None

    def load_policy(self, number: int, device: str = CPU) -> PolicyFile:
        return PolicyFile.load(get_policy_path(self.directory, number), device)

    def apply_recorded_limits(self, manifest: Manifest) -> Manifest:
        """Return `manifest` with the limits that the equipment file set during the run."""
        return manifest.model_copy(
            update={"limits": self.signal_spec.limits, "actuators": self.signal_spec.actuators}
        )

    def read_checkpoints(self) -> dict[int, Any]:
        """The serialized memories, keyed by the cycle after which each was saved."""
        checkpoints = {}
        with suppress(FileNotFoundError), (self.directory / CHECKPOINTS_FILE).open("rb") as file:
            for line in file:
                with suppress(ValueError):  # A full disk may have truncated the line.
                    saved = json.loads(line)
                    memory = saved["memory"]
                    checkpoints[saved["after_cycle"]] = (
                        migrate_format_1(memory) if isinstance(memory, list) else memory
                    )
        return checkpoints

    def _parse_row(self, cells: list[str]) -> list[float]:
        if len(cells) != len(self._codec.header):
            raise ValueError(f"expected {len(self._codec.header)} cells, found {len(cells)}")
        enum_codes = [codes[cell] for codes, cell in zip(self._cell_codes, cells[3:7], strict=True)]
        return [
            *map(float, cells[:3]),
            *enum_codes,
            *[float(cell) if cell else math.nan for cell in cells[7 : len(self.columns)]],
        ]
