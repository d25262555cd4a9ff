"""Sends rows to the writer process through a non-blocking pipe, so that the disk never delays a cycle."""

import errno
import json
import os
import struct
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import cast

from .file_format import FORMAT, RowCodec
from .metadata import Quota, RecordingMetadata, RunMetadata
from .retention import get_keep_marker
from .writer_process import create_recording

PART_BYTES, MAX_PART_COUNT = 16_000_000, 128
MIN_PARTS_IN_QUOTA = 8
MAX_BACKLOG_BYTES = 1_000_000
_BATCH_BYTES = 32_000
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LOSS_POLL_INTERVAL_S = 0.05  # For the writer process's count of dropped rows.


class Recorder:
    """Call it with each row. With `is_lossless` it blocks instead of dropping rows, for a virtual clock."""

    def __init__(
        self,
        parent_directory: Path,
        run: RunMetadata,
        is_lossless: bool = False,
        quota: Quota | None = None,
    ) -> None:
        """Without `quota`, no other recording is deleted.

        If the recording cannot be created, `error` holds the cause, and the writer retries with each batch.
        Without `quota` (the user chose the directory), any error but a full disk is raised instead.
        """
        self.directory = parent_directory / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}"
        defaults = {"format": FORMAT, "part_bytes": PART_BYTES, "parts": MAX_PART_COUNT}
        metadata = cast(RecordingMetadata, {**defaults, **run})
        if quota:
            metadata["quota"] = quota | {"directory": self.directory.name}
            metadata["part_bytes"] = min(metadata["part_bytes"], quota["bytes"] // MIN_PARTS_IN_QUOTA)
        self.error: OSError | None = None
        try:
            create_recording(self.directory, metadata)
        except OSError as error:
            if not quota and error.errno not in _DISK_FULL_ERRNOS:
                raise
            self.error = error
        self._codec = RowCodec(metadata)
        self._backlog = bytearray()
        self._min_send_bytes = _BATCH_BYTES if is_lossless else 1
        self.dropped_count, self._next_poll_time = 0, 0.0
        # -P stops modules in the working directory from shadowing this package. A new session does not
        # receive the terminal's SIGINT.
        command = [sys.executable, "-P", "-m", f"{__package__}.writer_process", str(self.directory)]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, start_new_session=True
        )
        assert self.process.stdin
        assert self.process.stdout
        self._row_pipe, self._loss_pipe = self.process.stdin, self.process.stdout
        self._backlog += json.dumps(metadata).encode() + b"\n"
        while self._backlog:
            del self._backlog[: self._row_pipe.write(self._backlog)]
        self._loss_pipe.read(8)  # The first report signals that the writer is ready.
        os.set_blocking(self._row_pipe.fileno(), is_lossless)
        os.set_blocking(self._loss_pipe.fileno(), False)

    def __call__(self, row: Sequence[float], fault_codes: Sequence[int] = ()) -> None:
        if len(self._backlog) < MAX_BACKLOG_BYTES:
            self._backlog += self._codec.pack_row(row, fault_codes)
        else:
            self.dropped_count += 1
        if len(self._backlog) >= self._min_send_bytes:
            self._send_backlog()

    def mark_latest_parts_protected(self) -> None:
        """Exempt the last two parts from deletion, after a trip that has no row."""
        for part in sorted(self.directory.glob("cycles-*.csv"))[-2:]:
            with suppress(OSError):
                get_keep_marker(part).touch()

    def close(self, timeout_s: float = 5.0) -> None:
        for _ in range(100):
            self._send_backlog()
            if not self._backlog:
                break
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(timeout_s / 100)
        self._row_pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout_s)
        self._drop_backlog()
        self._count_losses()
        self._loss_pipe.close()

    def _send_backlog(self) -> None:
        try:
            del self._backlog[: self._row_pipe.write(self._backlog) or 0]
        except OSError:  # The writer process has exited.
            self._drop_backlog()
        if (now := time.monotonic()) > self._next_poll_time:
            self._next_poll_time = now + _LOSS_POLL_INTERVAL_S
            self._count_losses()

    def _drop_backlog(self) -> None:
        self.dropped_count += -(-len(self._backlog) // self._codec.row_bytes)
        self._backlog.clear()

    def _count_losses(self) -> None:
        self.dropped_count += sum(
            lost_count for (lost_count,) in struct.iter_unpack("Q", self._loss_pipe.read(1 << 16) or b"")
        )
