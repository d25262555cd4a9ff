"""Runs a twin in real time and serves its tags, on loopback only."""

import asyncio
import ipaddress
import time
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from queue import SimpleQueue
from urllib.parse import urlsplit

from ...deploy.runtime.clock import RealClock
from ...plant.driver_registry import DRIVERS
from ...plant.equipment import EquipmentFile
from ...plant.errors import InputError
from .server_protocol import ServerOptions, TwinServer
from .twin import Twin

MAX_SYNC_S = 0.05  # Maximum time for which a backlog of scans delays a request.


def check_servable(file: EquipmentFile, serial: str | None) -> None:
    served_drivers = [name for name, entry in DRIVERS.items() if entry.twin_server_class]
    if file.driver not in served_drivers:
        raise file.make_error(("driver",), f"the twin serves {' and '.join(served_drivers)}")
    if bool(file.serial) != bool(serial):
        raise file.make_error(("serial",), "for RTU, and only then, give the line's other end with --serial")
    host = file.host or urlsplit(file.url or "").hostname
    try:
        is_loopback = host in (None, "localhost") or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        is_loopback = False
    if not is_loopback:
        raise file.make_error(
            ("host" if file.host else "url",),
            f"`deploy` with this file would reach {host}, not the twin; use a copy that says 127.0.0.1",
        )


class TwinService:
    """`inject_fault` and `request_stop` may be called from any thread."""

    def __init__(
        self,
        twin: Twin,
        speed: float,
        state_directory: Path,
        serial: str | None,
        notify: Callable[[str], None],
    ) -> None:
        self.twin, self._notify = twin, notify
        self._speed = speed
        self._pending_faults: SimpleQueue[str] = SimpleQueue()
        self._clock: RealClock | None = None
        self._is_stopping = self._was_granted = self._has_reported_runaway = False
        self._restart_count = 0
        self.slipped_s = 0.0  # Plant time dropped because the simulation could not keep up.
        server_class = resolve_name(DRIVERS[twin.file.driver].twin_server_class or "")
        options = ServerOptions(speed, self._sync_twin, serial, state_directory)
        self._server: TwinServer = server_class(twin, options)

    def inject_fault(self, fault: str) -> None:
        self._pending_faults.put(fault)

    def request_stop(self) -> None:
        self._is_stopping = True

    def run(self, duration_s: float | None = None, on_ready: Callable[[], None] = lambda: None) -> None:
        self.twin.prepare_real_time(self._speed)
        self.twin.run_until(self.twin.scan_period_s)
        asyncio.run(self._serve_twin(duration_s, on_ready))

    async def _serve_twin(self, duration_s: float | None, on_ready: Callable[[], None]) -> None:
        twin = self.twin
        async with self._server.serve_tags():
            self._clock = clock = RealClock(self._speed)
            on_ready()
            while not self._is_stopping and (duration_s is None or twin.time_s < duration_s):
                wait_s = (twin.time_s + twin.scan_period_s + self.slipped_s - clock.get_time()) / self._speed
                await asyncio.sleep(min(wait_s, 0.1))
                self._sync_twin()
                if not self._has_reported_runaway and twin.has_run_away:
                    self._has_reported_runaway = True
                    self._notify(
                        f"{twin.time_s:9.2f} s  warning: with nothing regulating it, the plant has passed a "
                        "trip limit. --local RUN gives the twin's PLC a controller of its own"
                    )

    def _sync_twin(self) -> None:
        twin, deadline = self.twin, time.monotonic() + MAX_SYNC_S
        if self._clock is None:
            return
        while (lag_s := self._clock.get_time() - self.slipped_s - twin.time_s) >= twin.scan_period_s:
            if time.monotonic() > deadline and lag_s > 10 * twin.interface.period:
                if not self.slipped_s:
                    self._notify("warning: the twin cannot keep pace; lower --speed")
                self.slipped_s += lag_s
                break
            twin.run_until(twin.time_s + twin.scan_period_s)
        while not self._pending_faults.empty():
            try:
                twin.inject_fault(self._pending_faults.get())
            except InputError as error:
                self._notify(f"error: {error}")
        if twin.restart_count != self._restart_count or twin.get_fault("dead"):
            self._restart_count = twin.restart_count
            self._server.close_connections()
        if twin.plc.granted != self._was_granted:
            self._was_granted = twin.plc.granted
            self._notify(
                f"{twin.time_s:9.2f} s  {'granted control' if self._was_granted else 'shed control'}"
            )
