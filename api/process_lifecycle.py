"""Argument checks and signal handling for the long-running commands."""

import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..plant.errors import InputError

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def require_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} must be above zero, not {value:g}")


@contextmanager
def handle_stop_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` on SIGINT, and on SIGTERM and SIGHUP unless they are ignored, as under nohup."""
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in _SIGNALS:
            if signal_number == signal.SIGINT or signal.getsignal(signal_number) != signal.SIG_IGN:
                previous_handlers[signal_number] = signal.signal(signal_number, lambda *_: stop())
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
