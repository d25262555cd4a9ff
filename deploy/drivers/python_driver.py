"""`driver: python`."""

from __future__ import annotations

from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from .driver import DeviceIdentity, Driver

if TYPE_CHECKING:
    from .tag_equipment import Transport


class PythonDriver(Driver):
    options_model = None  # They are the keyword arguments of the user's class.

    def create_transport(self, state_directory: Path) -> Transport:
        from .python_class import PythonClassTransport

        return PythonClassTransport(self.file)

    def identify_device(self) -> DeviceIdentity:
        """`options` holds timeouts as well as addresses, so it is not part of the endpoint."""
        file = self.file
        source, _, class_name = (file.factory or "").rpartition(":")
        # `./lab/plc.py:Plc` and `lab.plc:Plc` are both `plc:Plc`.
        module_name = PureWindowsPath(source).name.removesuffix(".py").rpartition(".")[2]
        directory_key = f"{file.factory} {sorted(file.options.items())}"
        return DeviceIdentity([f"{module_name}:{class_name}"], directory_key, alias_directory_keys=None)
