"""Writes a recording's messages, operator commands, checkpoints and policy files."""

import json
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Unpack

from ...plant.atomic_write import write_atomically
from ..safety.supervisor import SupervisorMemory
from ..worker_threads import MessageForwarder
from .checkpoints import CHECKPOINT_INTERVAL_CYCLES, serialize_memory
from .file_format import CHECKPOINTS_FILE, EVENTS_FILE, get_policy_path
from .metadata import CommandDetails, Event

RECENT_MESSAGE_COUNT = 40
MAX_UNANNOUNCED_BYTES = 64_000_000  # Per run: a chattering fault adds a line each cycle.


class EventLog:
    """Calling it stores and announces a message. Only `save_policy` blocks on the disk."""

    def __init__(self, directory: Path, announce: Callable[[str], None]) -> None:
        self.directory, self._announce = directory, announce
        self.recent_messages: deque[tuple[float, str]] = deque(maxlen=RECENT_MESSAGE_COUNT)
        self._unannounced_bytes = 0
        self._events = MessageForwarder(partial(self._append_line, EVENTS_FILE))
        self._checkpoints = MessageForwarder(partial(self._append_line, CHECKPOINTS_FILE))

    def __call__(self, message: str, **details: Unpack[CommandDetails]) -> None:
        self.recent_messages.append((time.time(), " ".join(message.split())))
        self._events(_format_event(message, details))
        self._announce(message)

    def record_event(self, message: str, **details: Unpack[CommandDetails]) -> None:
        """Append to events.jsonl without announcing."""
        if self._unannounced_bytes < MAX_UNANNOUNCED_BYTES:
            self._events(line := _format_event(message, details))
            self._unannounced_bytes += len(line)
            if self._unannounced_bytes >= MAX_UNANNOUNCED_BYTES:
                self(f"note: {EVENTS_FILE} is full; further edges of faults are only in the column `faults`")

    def save_checkpoint(self, memory: SupervisorMemory) -> None:
        """Call it after every cycle. It saves once per `CHECKPOINT_INTERVAL_CYCLES`."""
        if memory.cycle % CHECKPOINT_INTERVAL_CYCLES == 0:
            self._checkpoints(
                json.dumps({"after_cycle": memory.cycle - 1, "memory": serialize_memory(memory)})
            )

    def save_policy(self, number: int, data: bytes) -> None:
        try:
            write_atomically(get_policy_path(self.directory, number), data)
        except OSError as error:
            self(f"alarm: cannot save the policy, so the recording cannot be replayed: {error.strerror}")

    def close(self) -> None:
        self._events.close()
        self._checkpoints.close()

    def _append_line(self, name: str, line: str) -> None:
        with (self.directory / name).open("a", encoding="utf-8") as file:
            file.write(line + "\n")


def _format_event(message: str, details: CommandDetails) -> str:
    event: Event = {"time": time.time(), "message": message.strip(), **details}
    return json.dumps(event)
