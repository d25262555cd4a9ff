"""Progress on stderr: a live bar on a terminal, and periodic lines otherwise."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..plant.progress import JobStatus

_LOG_INTERVAL_S = 15


def _format_status(status: JobStatus) -> str:
    minutes, seconds = divmod(round(status.seconds_left), 60)
    return f"{status.phase}: {status.remark + ', ' if status.remark else ''}about {minutes}:{seconds:02} left"


@contextmanager
def show_progress() -> Iterator[Callable[[JobStatus], None]]:
    if not sys.stderr.isatty():
        yield _ProgressLogger()
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    with Progress(
        BarColumn(24),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task("loading", total=1)
        yield lambda status: bar.update(task, completed=status.done, description=_format_status(status))


class _ProgressLogger:
    def __init__(self) -> None:
        self._phase, self._next_log_time = "", 0.0

    def __call__(self, status: JobStatus) -> None:
        if status.phase != self._phase or time.monotonic() > self._next_log_time:
            self._phase, self._next_log_time = status.phase, time.monotonic() + _LOG_INTERVAL_S
            print(f"{status.done:4.0%} {_format_status(status)}", file=sys.stderr, flush=True)
