"""The page's process. It reads `pipe_messages` on stdin, writes commands to stdout, and exits at EOF."""

import json
import logging
import os
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any

from waitress.server import create_server

from ..control.signal_spec import SignalSpec
from ..recording.cycle_table import CycleTable
from ..recording.metadata import RunMetadata
from ..recording.trend_data import Trends, build_trends
from .http_handlers import PageApplication
from .pipe_messages import CommandMessage, LoopUpdate, PageSettings
from .status import build_status
from .status_types import CommandReply, LoopSnapshot, LoopStatus, ProxyStatus

TREND_CYCLE_COUNT = 400
STALE_AFTER_S = 2.0
REPLY_TIMEOUT_S = 20.0
MIN_COMMAND_INTERVAL_S = 0.1  # Limits the load that even an authorized client can put on the loop.
MAX_COMMAND_BYTES = 4096


class PipeLoopProxy:
    """A replica of the loop's state, updated from the pipe."""

    def __init__(self, metadata: RunMetadata, run_name: str) -> None:
        self._metadata, self._run_name = metadata, run_name
        self._signal_spec = SignalSpec.model_validate(metadata["interface"])
        self._rows: deque[list[float]] = deque(maxlen=TREND_CYCLE_COUNT)
        self._pending_rows: list[list[float]] = []
        self._snapshot: LoopSnapshot | None = None
        # Cached until the next snapshot, so that the work does not grow with the request rate.
        self._status: LoopStatus | None = None
        self._trends: Trends | None = None
        self._replies: SimpleQueue[CommandReply] = SimpleQueue()
        self._command_numbers, self._last_row_time = count(), time.monotonic()
        self._view_lock, self._command_lock = threading.Lock(), threading.Lock()

    def receive_message(self, message: LoopUpdate) -> None:
        """Rows become visible only with the next snapshot, so that the two are consistent."""
        if "row" in message:
            self._pending_rows.append(message["row"])
            self._last_row_time = time.monotonic()
        if "snapshot" in message:
            with self._view_lock:
                self._rows.extend(self._pending_rows)
                self._pending_rows, self._snapshot = [], message["snapshot"]
                self._status = self._trends = None
        if "reply" in message:
            self._replies.put(message["reply"])

    def get_status(self) -> ProxyStatus | None:
        with self._view_lock:
            if not (self._rows and self._snapshot):
                return None
            self._status = status = self._status or build_status(
                self._metadata, self._signal_spec, self._build_table(), self._snapshot
            )
        row_age_s = time.monotonic() - self._last_row_time
        is_stale = row_age_s > STALE_AFTER_S + 2 * status["timing"]["period_s"]
        return {**status, "run": self._run_name, "stale": is_stale}

    def get_trends(self) -> Trends | None:
        with self._view_lock:
            if self._rows and not self._trends:
                cycles = self._build_table()
                self._trends = build_trends(self._signal_spec, cycles, cycles["elapsed_s"][-1])
            return self._trends

    def send_command(
        self, text: str, source: str, confirmation: tuple[str, float] | None
    ) -> CommandReply | None:
        with self._command_lock, suppress(Empty):
            number = next(self._command_numbers)
            request: CommandMessage = {
                "number": number,
                "text": text,
                "source": source,
                "confirmation": confirmation,
            }
            print(json.dumps(request), flush=True)
            time.sleep(MIN_COMMAND_INTERVAL_S)
            while (reply := self._replies.get(timeout=REPLY_TIMEOUT_S))["number"] != number:
                pass
            return reply
        return None

    def _build_table(self) -> CycleTable:
        return CycleTable(self._metadata["columns"], list(self._rows))


def main() -> None:
    if hasattr(os, "nice"):
        os.nice(10)  # Before any thread starts, so that all inherit it.
    logging.getLogger("waitress").setLevel(logging.ERROR)  # Overload warnings would fill the loop's terminal.
    settings: PageSettings = json.loads(sys.stdin.readline())
    proxy = PipeLoopProxy(settings["metadata"], settings["run_name"])
    try:
        server: Any = create_server(
            PageApplication(proxy, settings["token"]),
            host="127.0.0.1",
            port=settings["port"],
            max_request_body_size=MAX_COMMAND_BYTES,
            channel_timeout=10,
            cleanup_interval=5,
        )
    except OSError as error:
        print(json.dumps({"error": error.strerror}), flush=True)
        return
    print(json.dumps({"port": int(server.effective_port)}), flush=True)
    threading.Thread(target=server.run, daemon=True).start()
    for line in sys.stdin:
        with suppress(ValueError):  # The loop was killed in the middle of a line.
            proxy.receive_message(json.loads(line))


if __name__ == "__main__":
    main()
