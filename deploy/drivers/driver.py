"""The base class of drivers, and their lookup in `plant.driver_registry.DRIVERS`.

A driver's module imports its protocol library only in `create_transport`, since commands such as
`bumpless control` need just the device's identity.
"""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ...plant.driver_registry import DRIVERS
from ...plant.equipment import EquipmentFile
from ...plant.parsing.base_model import SectionModel

if TYPE_CHECKING:
    from .tag_binding import Point
    from .tag_equipment import Transport


class DeviceIdentity(NamedTuple):
    """Digests of these strings name stored locks, latches and directories, so they must never change."""

    endpoints: Sequence[str]  # Two files refer to one device if they have any of these in common.
    directory_key: str  # Names the directory of the device's recordings and wiring records.
    # The `directory_key` of other files for this device. None if any of the driver's directories may be one.
    alias_directory_keys: Sequence[str] | None = ()


class Driver(ABC):
    # The keys under `options`: none by default. None leaves `file.options` unvalidated.
    options_model: ClassVar[type[SectionModel] | None] = SectionModel
    options: Any  # An instance of `options_model`.

    def __init__(self, file: EquipmentFile) -> None:
        """Raises InputError if the file's `options` are invalid."""
        self.file = file
        if self.options_model and "options" in DRIVERS[file.driver].keys:
            self.options = file.parse_options(self.options_model)

    @abstractmethod
    def create_transport(self, state_directory: Path) -> Transport:
        """Return a transport that has not connected yet."""

    @abstractmethod
    def identify_device(self) -> DeviceIdentity:
        """It must not connect to the device."""

    def check_points(self, points: list[Point]) -> None:  # noqa: B027
        """Raise InputError for addresses that conflict, if that can be determined without connecting."""


def create_driver(file: EquipmentFile) -> Driver:
    driver_class: type[Driver] = pkgutil.resolve_name(DRIVERS[file.driver].driver_class)
    return driver_class(file)


def create_transport(file: EquipmentFile, state_directory: Path) -> Transport:
    return create_driver(file).create_transport(state_directory)
