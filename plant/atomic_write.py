"""Atomic file writes and directory locks, so that a kill, a power loss or a race leaves no partial file."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .errors import InputError

LOCK_FILE_NAME = ".lock"


def write_atomically(path: Path, content: bytes) -> None:
    with _write_temporary_file(path, content) as temporary_path:
        temporary_path.replace(path)


def replace_files_atomically(contents: Mapping[Path, bytes], outdated_paths: Iterable[Path]) -> None:
    """Write all of `contents` or none. `outdated_paths` are removed first, so a kill mixes no versions."""
    with ExitStack() as stack:
        try:
            temporary_paths = {
                path: stack.enter_context(_write_temporary_file(path, data))
                for path, data in contents.items()
            }
        except OSError as error:
            names = ", ".join(map(str, contents))
            raise OSError(error.errno, f"{error.strerror}; none of {names} was replaced") from None
        for path in outdated_paths:
            path.unlink(missing_ok=True)
        for path, temporary_path in temporary_paths.items():
            temporary_path.replace(path)


@contextmanager
def _write_temporary_file(path: Path, content: bytes) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield temporary_path
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / LOCK_FILE_NAME, blocking=False).acquire()
    except Timeout:
        raise InputError(f"{directory} is in use by another process") from None
    with lock:
        yield
