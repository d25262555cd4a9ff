"""The writer process, which converts packed rows on stdin to CSV files.

The first line of stdin is the content of recording.json. The process exits at end of input, so it outlives
a killed loop and saves every row that was sent. It reports counts of dropped rows on stdout.
"""

import csv
import io
import json
import os
import signal
import struct
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ...plant.atomic_write import write_atomically
from .file_format import FIXED_COLUMNS, RowCodec
from .metadata import RecordingMetadata
from .retention import LOCK_NAME, enforce_quota, get_keep_marker

SYNC_INTERVAL_S = 0.4
# Rows accumulate in the pipe during this pause. Waking this process for each row would slow the loop's write.
SHORT_READ_PAUSE_S, SHORT_READ_BYTES = 0.01, 8000
# Rows that are kept around a trip. Replay starts at a checkpoint, of which there is one in 5,000 cycles.
ROWS_BEFORE_TRIP, ROWS_AFTER_TRIP = 10_000, 1_000
_STATE_INDEX = FIXED_COLUMNS.index("state")


def create_recording(directory: Path, metadata: RecordingMetadata) -> None:
    if not (path := directory / "recording.json").exists():
        write_atomically(path, json.dumps(metadata, indent=1).encode())


class PartWriter:
    """Numbered CSV files of bounded size, of which the oldest are deleted, except those around a trip."""

    def __init__(self, directory: Path, columns: list[str], metadata: RecordingMetadata) -> None:
        self._directory, self._metadata = directory, metadata
        self._recording_lock: object = None
        self._row_count = self._protect_until_row = 0
        self._first_rows: dict[int, int] = {}  # By part number.
        self._is_tripped = metadata.get("first_state") == "tripped"
        self._header = _encode_csv([columns])
        self._file: io.FileIO | None = None
        self._part_number = self._part_size = 0
        self._lock = threading.Lock()

    def append_rows(self, rows: list[list[str]]) -> None:
        with self._lock:
            if self._file is None or self._part_size >= self._metadata["part_bytes"]:
                self._rotate_part()
            assert self._file
            self._mark_trip_parts_protected(rows)
            data = (b"" if self._part_size else self._header) + _encode_csv(rows)
            try:
                if self._file.write(data) != len(data):
                    raise OSError("the disk is full")
            except OSError:
                self._file.truncate(self._part_size)  # Remove the partial row.
                raise
            self._part_size += len(data)

    def sync_file(self) -> None:
        with self._lock, suppress(OSError):
            if self._file:
                os.fsync(self._file.fileno())

    def _rotate_part(self) -> None:
        if finished := self._file:
            self._file = None
            with finished:
                os.fsync(finished.fileno())
        create_recording(self._directory, self._metadata)
        if quota := self._metadata.get("quota"):
            self._lock_recording()
            with suppress(OSError):  # Another loop's recorder may be deleting the same files.
                enforce_quota(self._directory, quota, self._metadata["part_bytes"])
        elif not get_keep_marker(
            oldest := self._get_part_path(self._part_number + 1 - self._metadata["parts"])
        ).exists():
            oldest.unlink(missing_ok=True)
        self._file = io.FileIO(self._get_part_path(self._part_number + 1), "a")
        self._part_number, self._part_size = self._part_number + 1, 0
        self._first_rows[self._part_number] = self._row_count

    def _lock_recording(self) -> None:
        """The lock exempts this recording from another loop's quota until this process exits."""
        from filelock import FileLock

        if self._recording_lock is None:
            self._recording_lock = FileLock(self._directory / LOCK_NAME).acquire(timeout=1)

    def _mark_trip_parts_protected(self, rows: list[list[str]]) -> None:
        protected_numbers = {self._part_number} if self._row_count < self._protect_until_row else set()
        for row in rows:
            was_tripped, self._is_tripped = self._is_tripped, row[_STATE_INDEX] == "tripped"
            self._row_count += 1
            if self._is_tripped and not was_tripped:
                self._protect_until_row = self._row_count + ROWS_AFTER_TRIP
                first_row = self._row_count - ROWS_BEFORE_TRIP
                # Part n ends where part n + 1 begins.
                protected_numbers |= {
                    number - 1 for number, row_index in self._first_rows.items() if row_index > first_row
                }
                protected_numbers.add(self._part_number)
        for part in filter(Path.exists, map(self._get_part_path, protected_numbers)):
            get_keep_marker(part).touch()

    def _get_part_path(self, number: int) -> Path:
        return self._directory / f"cycles-{number:06d}.csv"


def _encode_csv(rows: Iterable[list[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def _report_losses(lost_count: int) -> None:
    with suppress(OSError):
        os.write(1, struct.pack("Q", lost_count))


def main(directory: Path) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A service manager signals the loop's children too.
    metadata = json.loads(sys.stdin.buffer.readline())  # The loop sends no row until the first report.
    codec = RowCodec(metadata)
    writer, pending, done = PartWriter(directory, codec.header, metadata), b"", threading.Event()

    def sync_periodically() -> None:
        while not done.wait(SYNC_INTERVAL_S):
            writer.sync_file()

    threading.Thread(target=sync_periodically, daemon=True).start()
    _report_losses(0)
    while data := os.read(0, 1 << 16):
        pending += data
        row_count = len(pending) // codec.row_bytes
        complete_rows, pending = (
            pending[: row_count * codec.row_bytes],
            pending[row_count * codec.row_bytes :],
        )
        try:
            writer.append_rows(list(codec.unpack_cells(complete_rows)))
        except OSError:
            _report_losses(row_count)
        if len(data) < SHORT_READ_BYTES:
            done.wait(SHORT_READ_PAUSE_S)
    done.set()
    writer.sync_file()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
