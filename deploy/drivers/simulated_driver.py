"""`driver: simulated`. Its equipment is `sims.twin.simulated_driver`, which needs the training package."""

from pathlib import Path
from typing import NoReturn

from .driver import DeviceIdentity, Driver


class SimulatedDriver(Driver):
    def create_transport(self, state_directory: Path) -> NoReturn:
        raise self.file.make_error(("driver",), "a simulated plant has no tags to connect to")

    def identify_device(self) -> DeviceIdentity:
        path = str(self.file.path.resolve())
        return DeviceIdentity([path], path)
