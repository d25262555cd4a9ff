"""`driver: opcua`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from .driver import DeviceIdentity, Driver
from .network_identity import identify_network_device

if TYPE_CHECKING:
    from .tag_equipment import Transport


class OpcUaDriver(Driver):
    def create_transport(self, state_directory: Path) -> Transport:
        from .opcua import OpcUaTransport

        return OpcUaTransport(self.file, state_directory)

    def identify_device(self) -> DeviceIdentity:
        url = urlsplit(self.file.url or "")
        return identify_network_device(url.hostname or "", url.port)
