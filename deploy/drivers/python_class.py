"""Adapts a user's class with `read() -> {name: number}`, `write({name: number})` and optional `close()`."""

import pkgutil
import runpy
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ...plant.equipment import EquipmentFile
from ..safety.equipment_protocol import NoReplyError, RefusedError, UnreachableError
from ..worker_threads import Worker
from .codec import RawValue
from .tag_binding import Point
from .tag_equipment import CONNECT_TIMEOUT_S


class PythonClassTransport:
    """The class's methods run on one worker thread, so that a call that hangs times out."""

    def __init__(self, file: EquipmentFile) -> None:
        self._file = file
        self._worker = Worker("driver")
        self._device: Any = None
        self.groups: list[str] = []

    def connect(self, points: list[Point]) -> dict[str, str]:
        self._inputs = {point.name: point.tag.address for point in points if not point.is_written}
        self._outputs = {point.name: point.tag.address for point in points if point.is_written}
        self.groups = [", ".join(self._outputs)]
        for point in points:
            if point.is_written and list(self._outputs.values()).count(point.tag.address) > 1:
                raise self._file.make_error(
                    point.path, f"{point.tag.location} is also written as another tag"
                )
        try:
            self._device = self._worker.run_job(self._create_device, 12 * CONNECT_TIMEOUT_S)
            first_values = self._worker.run_job(lambda: dict(self._device.read()), CONNECT_TIMEOUT_S)
        except Exception as error:
            problem = self._file.make_error(("factory",), f"{type(error).__name__}: {error}")
            is_unreachable = isinstance(error, ConnectionError | TimeoutError)
            raise (UnreachableError(str(problem)) if is_unreachable else problem) from None
        for point in points:
            if not point.is_written and point.tag.address not in first_values:
                raise self._file.make_error(point.path, f"read() gives no '{point.tag.address}'")
        if not callable(getattr(self._device, "write", None)):
            raise self._file.make_error(("factory",), "needs a `write` method")
        return {}

    def read(self, timeout_s: float) -> dict[str, RawValue | None]:
        def read_inputs() -> dict[str, RawValue | None]:
            values = self._device.read()
            return {
                name: None if values.get(key) is None else float(values[key])
                for name, key in self._inputs.items()
            }

        try:
            return self._worker.run_job(read_inputs, timeout_s)
        except Exception as error:
            raise NoReplyError(f"{type(error).__name__}: {error}") from None

    def read_output(self, name: str, timeout_s: float) -> RawValue | None:
        try:
            value = self._worker.run_job(lambda: self._device.read().get(self._outputs[name]), timeout_s)
            return None if value is None else float(value)
        except Exception as error:
            raise NoReplyError(f"{type(error).__name__}: {error}") from None

    def write(self, values: Mapping[str, RawValue], timeout_s: float) -> None:
        named = {self._outputs[name]: raw for name, raw in values.items()}
        try:
            self._worker.run_job(lambda: self._device.write(named), timeout_s)
        except OSError as error:
            raise NoReplyError(f"{type(error).__name__}: {error}") from None
        except Exception as error:
            raise RefusedError(0, f"{type(error).__name__}: {error}") from None

    def read_twin_speed(self) -> None:
        return None

    def close(self) -> None:
        with suppress(Exception):
            self._worker.run_job(self._device.close, CONNECT_TIMEOUT_S)
        self._worker.close()

    def _create_device(self) -> Any:
        name = self._file.factory or ""
        source, _, attribute = name.rpartition(":")
        factory: Callable[..., Any]
        if source.endswith(".py"):
            factory = runpy.run_path(str(self._file.resolve_path(source)))[attribute]
        else:
            factory = pkgutil.resolve_name(name)
        return factory(**self._file.options)
