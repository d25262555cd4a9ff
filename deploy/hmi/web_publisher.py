"""Starts the page's process and sends it updates, through a queue that drops lines when it is full."""

import json
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Unpack

from ...plant.errors import InputError
from ..recording.metadata import RunMetadata
from ..worker_threads import MessageForwarder
from .commands import CommandDispatcher, Confirmation
from .http_client import PageAddress
from .pipe_messages import CommandMessage, LoopUpdate, PageSettings

SNAPSHOT_INTERVAL_S = 0.2
RESTART_INTERVAL_S = 1.0


class PagePublisher:
    """Call it with each row. If the page's process exits, it is restarted with the same port and token."""

    def __init__(
        self,
        dispatcher: CommandDispatcher,
        metadata: RunMetadata,
        run_name: str,
        port: int,
        stem: Path,
        notify: Callable[[str], None],
    ) -> None:
        self._dispatcher, self._notify = dispatcher, notify
        self._settings: PageSettings = {
            "metadata": metadata,
            "run_name": run_name,
            "port": port,
            "token": secrets.token_urlsafe(24),
        }
        self._closing = threading.Event()
        self._next_snapshot_time = 0.0
        self._process = self._launch_process()
        self.address = PageAddress(
            self._settings["port"], self._settings["token"], run_name, self._process.pid
        )
        self._stem = stem
        try:
            self.address.save_file(stem)
        except OSError as error:
            notify(
                "alarm: the page's address cannot be saved, so `bumpless control` cannot find this loop: "
                f"{error.strerror}"
            )
        self._enqueue_line = MessageForwarder(self._send_line)
        threading.Thread(target=self._serve_process, name="page", daemon=True).start()
        threading.Thread(target=self._refresh_snapshots, name="page snapshots", daemon=True).start()

    def __call__(self, row: list[float]) -> None:
        if time.monotonic() >= self._next_snapshot_time:
            self._publish_snapshot(row=row)
        else:
            self._enqueue_line(json.dumps({"row": row}))

    def close(self) -> None:
        self._closing.set()
        with suppress(OSError):
            self.address.get_path(self._stem).unlink()
        self._process.kill()
        self._enqueue_line.close()
        self._process.wait()

    def _publish_snapshot(self, **update: Unpack[LoopUpdate]) -> None:
        with self._dispatcher.loop_lock:  # No row may come between the snapshot and its line.
            self._next_snapshot_time = time.monotonic() + SNAPSHOT_INTERVAL_S
            self._enqueue_line(json.dumps(update | {"snapshot": self._dispatcher.build_snapshot()}))

    def _refresh_snapshots(self) -> None:
        """With a long period, terminal commands and refusals change the snapshot between cycles."""
        while not self._closing.wait(SNAPSHOT_INTERVAL_S):
            if time.monotonic() >= self._next_snapshot_time + SNAPSHOT_INTERVAL_S:
                self._publish_snapshot()

    def _launch_process(self) -> subprocess.Popen[bytes]:
        # -P and the new session are there for the same reasons as in `Recorder`.
        command = [sys.executable, "-P", "-m", f"{__package__}.web_process"]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        assert process.stdout
        _write_line(process, json.dumps(self._settings))
        response = json.loads(process.stdout.readline() or '{"error": "its process ended"}')
        if "error" in response:
            process.communicate()
            raise InputError(
                f"the page cannot be served on port {self._settings['port']}: {response['error']}"
            )
        self._settings["port"] = response["port"]
        return process

    def _send_line(self, line: str) -> None:
        with suppress(ValueError):  # The pipe is closed.
            _write_line(self._process, line)

    def _serve_process(self) -> None:
        while True:
            with suppress(OSError, ValueError), self._process as process:
                for line in process.stdout or ():
                    self._handle_command(json.loads(line))
            if self._closing.is_set():
                return
            self._notify("alarm: the page has stopped and is restarting; control continues")
            while self._process is process:
                if self._closing.wait(RESTART_INTERVAL_S):
                    return
                with suppress(InputError, OSError):
                    self._process = self._launch_process()
            if self._closing.is_set():
                self._process.kill()
                continue
            with suppress(OSError):
                self.address._replace(pid=self._process.pid).save_file(self._stem)

    def _handle_command(self, request: CommandMessage) -> None:
        confirmation = Confirmation(*request["confirmation"]) if request["confirmation"] else None
        outcome, message, cycle = self._dispatcher.dispatch_command(
            request["text"], request["source"], confirmation
        )
        self._publish_snapshot(
            reply={"outcome": outcome, "message": message, "cycle": cycle, "number": request["number"]}
        )


def _write_line(process: subprocess.Popen[bytes], line: str) -> None:
    assert process.stdin
    process.stdin.write(line.encode() + b"\n")
    process.stdin.flush()
