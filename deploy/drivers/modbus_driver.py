"""`driver: modbus`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from .driver import DeviceIdentity, Driver
from .network_identity import identify_network_device

if TYPE_CHECKING:
    from .tag_binding import Point
    from .tag_equipment import Transport


class ModbusDriver(Driver):
    def create_transport(self, state_directory: Path) -> Transport:
        from .modbus import ModbusTransport

        return ModbusTransport(self.file)

    def identify_device(self) -> DeviceIdentity:
        """Most PLCs ignore `device_id` over TCP, so there it is not part of an endpoint."""
        file = self.file
        if file.host:
            alias_suffixes = [f" {device_id}" for device_id in range(256)]
            return identify_network_device(file.host, file.port, f" {file.device_id}", alias_suffixes)
        assert file.serial
        # Both names count: after a reboot, a link in /dev/serial/by-id may resolve to another device file.
        real_path = os.path.realpath(file.serial)
        names = {os.path.normcase(file.serial.removeprefix("\\\\.\\")), real_path}
        endpoints = [f"{name} {file.device_id}" for name in sorted(names)]
        return DeviceIdentity(endpoints, f"{real_path} {file.device_id}")

    def check_points(self, points: list[Point]) -> None:
        from .modbus_registers import build_layouts

        build_layouts(self.file, points)
