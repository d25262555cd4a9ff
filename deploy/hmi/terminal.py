"""Reads operator commands from the loop's terminal."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from ..recording.cycle_table import CycleTable
from ..recording.metadata import RunMetadata
from ..runtime.scan_loop import ScanLoop
from .commands import CommandDispatcher
from .status import build_status, format_status


def start_terminal_thread(
    lines: Iterable[str],
    dispatcher: CommandDispatcher,
    loop: ScanLoop,
    metadata: RunMetadata,
    show: Callable[[str], None],
) -> None:
    """The thread dispatches each of `lines`, and ends when they do."""

    def describe_status() -> str:
        with loop.lock:
            rows, snapshot = list(loop.cycle_log.recent_rows), dispatcher.build_snapshot()
        cycles = CycleTable(metadata["columns"], rows)
        if not len(cycles):
            return "no cycle yet"
        return "\n".join(format_status(build_status(metadata, loop.supervisor.manifest, cycles, snapshot)))

    def handle_lines() -> None:
        with suppress(OSError):  # A background job cannot read the terminal.
            for line in filter(None, map(str.strip, lines)):
                if line == "status":
                    show(describe_status())
                else:
                    dispatcher.dispatch_command(line, "terminal")

    threading.Thread(target=handle_lines, name="terminal", daemon=True).start()
