"""The quota of recordings: which files the recorder may delete, oldest first.

Only a recording whose recording.json has a `quota` entry, with this loop's `owner` and the directory's own
name, is ever deleted. So a recording that was copied, renamed, directed elsewhere or made without a quota is
not. Within one, only the files that the loop wrote are deleted, and never those around a trip.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...plant.errors import InputError
from .file_format import CHECKPOINTS_FILE, EVENTS_FILE
from .metadata import Quota

QUOTA_VARIABLE = "BUMPLESS_RECORDING_QUOTA_MB"
DEFAULT_QUOTA_BYTES = 2_000_000_000
MAX_DISK_FRACTION = 0.25
LOCK_NAME = ".recorder.lock"  # Held while the recording is being written.
_METADATA_PATTERNS = (EVENTS_FILE, CHECKPOINTS_FILE, "policy-[0-9]*.onnx", LOCK_NAME, "recording.json")
_PART_PATTERN = f"cycles-{'[0-9]' * 6}.csv"


def get_quota_bytes(directory: Path) -> int:
    """From the environment; by default 2 GB, or a quarter of a smaller disk."""
    if text := os.environ.get(QUOTA_VARIABLE):
        if not (text.strip().isdecimal() and int(text) > 0):
            raise InputError(
                f"{QUOTA_VARIABLE} must be a whole number of megabytes above 0, not {text!r:.60}"
            )
        return int(text) * 1_000_000
    existing = next(path for path in (directory, *directory.parents) if os.path.exists(path))
    return min(DEFAULT_QUOTA_BYTES, int(MAX_DISK_FRACTION * shutil.disk_usage(existing).total))


def get_keep_marker(part: Path) -> Path:
    """An empty file that exempts `part` from deletion. It can be created on a full disk."""
    return part.with_suffix(".keep")


def enforce_quota(current_directory: Path, quota: Quota, reserved_bytes: int) -> None:
    """Delete until `reserved_bytes` more fit into `quota["bytes"]`. `current_directory` is being recorded."""
    recordings = [
        directory
        for directory in sorted(current_directory.parent.iterdir())
        if _is_owned(directory, quota["owner"])
    ]
    total_bytes = sum(
        path.lstat().st_size for directory in recordings for path in _list_deletable_files(directory)
    )
    excess_bytes = total_bytes + reserved_bytes - quota["bytes"]
    for directory in recordings:
        if excess_bytes <= 0:
            return
        if directory == current_directory:
            paths = _list_deletable_parts(directory)
        else:
            paths = [] if _is_live(directory) else list(_list_deletable_files(directory))
        for path in paths:
            # Metadata is deleted all together, so that no directory is left without its recording.json.
            if excess_bytes <= 0 and (path.match(_PART_PATTERN) or any(directory.glob(_PART_PATTERN))):
                return
            with suppress(OSError):
                size = path.lstat().st_size
                path.unlink()
                excess_bytes -= size
        with suppress(OSError):
            directory.rmdir()  # Fails if anything is left in it.


def _is_owned(directory: Path, owner: str) -> bool:
    try:
        quota = json.loads((directory / "recording.json").read_bytes())["quota"]
        return not directory.is_symlink() and (quota["owner"], quota["directory"]) == (owner, directory.name)
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _is_live(directory: Path) -> bool:
    from filelock import FileLock

    try:
        with FileLock(directory / LOCK_NAME, blocking=False):
            return False
    except OSError:  # Includes the lock's Timeout.
        return True


def _list_deletable_parts(directory: Path) -> list[Path]:
    return [part for part in sorted(directory.glob(_PART_PATTERN)) if not get_keep_marker(part).exists()]


def _list_deletable_files(directory: Path) -> Iterator[Path]:
    """In the order of deletion. Replaying a kept part needs the metadata."""
    parts = _list_deletable_parts(directory)
    has_protected_part = len(parts) < len(list(directory.glob(_PART_PATTERN)))
    yield from parts
    for pattern in () if has_protected_part else _METADATA_PATTERNS:
        yield from directory.glob(pattern)
