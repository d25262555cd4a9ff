"""An installation's persistent state: the trip latch, and the locks that exclude a second loop.

Each written address has its own latch and lock under each endpoint of the device. The identity is in the
file's name, so that an empty file, which a full disk still allows, is enough.
"""

import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TypedDict, cast

from filelock import BaseFileLock, FileLock, Timeout
from platformdirs import user_state_path

from ...plant.equipment import EquipmentFile
from .identity import EquipmentIdentity, compute_digest

STATE_VARIABLE = "BUMPLESS_STATE_DIR"
LATCH_FORMAT = 2
_MAX_NAMESPACE_COUNT = 64


class TripContext(TypedDict, total=False):
    """The rows that precede a trip, as CSV cells."""

    columns: list[str]
    cycles: list[list[str]]


class LatchRecord(TripContext, total=False):
    """The content of a latch file. Any key may be absent, since an empty file latches too."""

    format: int
    cause: str
    time: str
    endpoints: list[str]


def resolve_state_directory(override: str | Path | None = None) -> Path:
    return Path(override or os.environ.get(STATE_VARIABLE) or user_state_path("bumpless")).absolute()


class Installation:
    """Identified by the addresses that it writes, so a copied or edited file finds the same latch."""

    def __init__(self, file: EquipmentFile, state_directory: Path, notify: Callable[[str], None]) -> None:
        self._file, self._state_directory, self._notify = file, state_directory, notify
        self.outputs_directory = state_directory / "outputs"
        self._locks: dict[Path, BaseFileLock] = {}
        self._save_thread: threading.Thread | None = None
        self.resolve_identity()

    def resolve_identity(self, canonical_nodes: Mapping[str, str] = {}) -> None:
        """Call it again once connected: host names and OPC UA namespaces may not resolve before."""
        file = self._file
        self.identity = EquipmentIdentity(file, canonical_nodes)
        self.directory = self._state_directory / self.identity.directory_name
        outputs = [compute_digest(output.location) for output in file.actuators.values()] or ["plant"]
        self.page_stem = self.directory / f"page-{min(outputs)}"

    def list_directories(self) -> list[Path]:
        """`directory`, and those of this device's other spellings, where they exist."""
        return self.identity.filter_directories(sorted(self._state_directory.glob(f"{self._file.driver}-*")))

    def acquire_outputs(self) -> bool:
        """Lock every output. False if another process holds a lock; OSError if one cannot be created."""
        self.outputs_directory.mkdir(parents=True, exist_ok=True)
        acquired: dict[Path, BaseFileLock] = {}
        try:
            for path in self._list_paths("{}.lock", self.identity.endpoints):
                if path not in self._locks:
                    # A command's thread may acquire it, and the loop's thread releases it.
                    lock: BaseFileLock = FileLock(path, thread_local=False)
                    lock.acquire(blocking=False)
                    acquired[path] = lock
        except OSError as error:
            for lock in acquired.values():
                lock.release()
            if isinstance(error, Timeout):
                return False
            raise
        self._locks |= acquired
        return True

    def read_trip_cause(self) -> str | None:
        """The cause of a trip that has not been reset."""
        for latch in self._find_latches():
            saved = _read_latch(latch)
            if "cause" in saved and "time" in saved:
                return f"{saved['cause']}, at {saved['time']}"
            return "its cause could not be saved"
        return None

    def latch_trip(self, cause: str, get_details: Callable[[], TripContext]) -> None:
        """Save the latch on another thread, since a slow disk must not delay the safe action."""
        self._wait_for_save()
        self._save_thread = threading.Thread(
            target=self._save_latches, args=(cause, get_details), name="latch"
        )
        self._save_thread.start()

    def reset_trip(self) -> None:
        """Rename each latch to `reset-*`, which preserves the record of the trip."""
        self._wait_for_save()
        saved_endpoints = [
            endpoint for path in self._find_latches() for endpoint in _read_latch(path).get("endpoints", ())
        ]
        for latch in self._find_latches(saved_endpoints):
            with suppress(OSError):
                latch.replace(latch.with_name(f"reset-{latch.name}"))
            try:
                latch.unlink(missing_ok=True)  # A full disk may refuse the longer name.
            except OSError as error:
                self._notify(f"alarm: the latch {latch} could not be removed: {error.strerror}")

    def close(self) -> None:
        self._wait_for_save()
        while self._locks:
            self._locks.popitem()[1].release()

    def _list_paths(self, name_template: str, endpoints: Iterable[str]) -> list[Path]:
        addresses = self.identity.list_written_addresses()
        return [
            self.outputs_directory / name_template.format(compute_digest(f"{endpoint} {address}"))
            for endpoint in sorted(set(endpoints))
            for address in addresses
        ]

    def _find_latches(self, extra_endpoints: Iterable[str] = ()) -> list[Path]:
        paths = self._list_paths("trip-{}.json", [*self.identity.endpoints, *extra_endpoints])
        return list(filter(os.path.exists, paths)) + self._find_format_1_latches()

    def _find_format_1_latches(self) -> list[Path]:
        """They are in the installation's directory, named after an output's address as written."""
        outputs = [output.location for output in self._file.actuators.values()]
        addresses = {*outputs, *self.identity.list_written_addresses()}
        for output in outputs:  # Format 1 identified a namespace only by its index.
            indexes = range(_MAX_NAMESPACE_COUNT) if "nsu=" in output else ()
            addresses |= {re.sub("nsu=[^;]*", f"ns={index}", output, count=1) for index in indexes}
        names = {f"trip-{compute_digest(address) if outputs else address}.json" for address in addresses}
        latches = (path for directory in self.list_directories() for path in sorted(directory.glob("trip-*")))
        return [path for path in latches if path.name in names]

    def _wait_for_save(self) -> None:
        if self._save_thread:
            self._save_thread.join()

    def _save_latches(self, cause: str, get_details: Callable[[], TripContext]) -> None:
        endpoints = self.identity.endpoints
        latches = self._list_paths("trip-{}.json", endpoints)
        try:
            for latch in latches:
                latch.touch()  # An empty file latches, and can be created on a full disk.
            time = datetime.now(UTC).isoformat(timespec="seconds")
            record: LatchRecord = {
                "format": LATCH_FORMAT,
                "cause": cause,
                "time": time,
                "endpoints": endpoints,
                **get_details(),
            }
            text = json.dumps(record)
            for latch in latches:
                with latch.open("w") as file:
                    file.write(text)
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            self._notify(f"alarm: the trip could not be saved in {self.outputs_directory}: {error.strerror}")


def _read_latch(path: Path) -> LatchRecord:
    """Empty if the file is empty or damaged."""
    try:
        return cast(LatchRecord, dict(json.loads(path.read_bytes())))
    except (OSError, ValueError, TypeError):
        return {}
