"""The canonical device endpoints and output addresses of an equipment file."""

import hashlib
import struct
from collections.abc import Mapping
from pathlib import Path

from ...plant.equipment import EquipmentFile
from ...plant.tags import DATA_TYPES, Tag
from ..drivers.driver import create_driver


class EquipmentIdentity:
    """Two files refer to one device if they have any of their `endpoints` in common."""

    def __init__(self, file: EquipmentFile, canonical_nodes: Mapping[str, str] = {}) -> None:
        """`canonical_nodes` maps an OPC UA node id, as written, to its form with the namespace's URI."""
        self.file, self._canonical_nodes = file, canonical_nodes
        device = create_driver(file).identify_device()
        self.endpoints = [f"{file.driver} {endpoint}" for endpoint in device.endpoints]
        # Of the installation's recordings and wiring records, in the state directory.
        self.directory_name = self._format_directory_name(device.directory_key)
        self._alias_keys = device.alias_directory_keys

    def list_addresses(self, tag: Tag) -> list[str]:
        """Each register that the tag occupies, or its coil or node."""
        if tag.node is not None:
            return [f"node {self._canonical_nodes.get(tag.node, tag.node)}"]
        byte_count = struct.calcsize(DATA_TYPES[tag.type or "uint16"][0])
        return [f"{tag.address_space} {tag.address + offset}" for offset in range(max(byte_count // 2, 1))]

    def list_written_addresses(self) -> list[str]:
        handshake = self.file.watchdog
        tags = [*self.file.actuators.values(), *((handshake.echo, handshake.request) if handshake else ())]
        return sorted({address for tag in tags for address in self.list_addresses(tag)}) or ["plant"]

    def filter_directories(self, directories: list[Path]) -> list[Path]:
        """Those of this driver's `directories` that may belong to this device, under any spelling."""
        if self._alias_keys is None:
            return directories
        names = {self.directory_name, *map(self._format_directory_name, self._alias_keys)}
        return [directory for directory in directories if directory.name in names]

    def _format_directory_name(self, key: str) -> str:
        return f"{self.file.driver}-{compute_digest(key)}"


def compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
