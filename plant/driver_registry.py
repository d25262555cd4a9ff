"""The values of an equipment file's `driver`, and what each one supports.

To add a driver, subclass `deploy.drivers.driver.Driver` in a new module and add an entry to `DRIVERS`.
Entries name their classes as `module:Class`, like entry points, so validating a file imports no driver.
"""

from typing import NamedTuple

from .errors import format_unknown_name

SERIAL_KEYS = ("baudrate", "parity", "stop_bits")
_OPCUA_SECURITY_KEYS = ("security", "security_policy", "server_certificate", "certificate", "private_key")
_TAG_KEYS = ("sensors", "actuators", "permissives", "handshake")


class DriverEntry(NamedTuple):
    driver_class: str
    # The top-level keys that it accepts beside the common ones. `Driver.options_model` validates `options`.
    keys: tuple[str, ...] = ("options", *_TAG_KEYS)
    address_spaces: tuple[str, ...] = ("node",)  # The keys by which its tags may give their address.
    declares_types: bool = False  # The equipment reports each tag's type when the transport connects.
    twin_server_class: str | None = None  # None if the twin cannot serve its protocol.


DRIVERS = {
    "modbus": DriverEntry(
        "bumpless.deploy.drivers.modbus_driver:ModbusDriver",
        keys=("host", "port", "serial", *SERIAL_KEYS, "device_id", "max_gap", *_TAG_KEYS),
        address_spaces=("input_register", "holding_register", "coil", "discrete_input"),
        twin_server_class="bumpless.sims.twin.modbus_server:ModbusServer",
    ),
    "opcua": DriverEntry(
        "bumpless.deploy.drivers.opcua_driver:OpcUaDriver",
        keys=("url", *_OPCUA_SECURITY_KEYS, "username", "password_env", *_TAG_KEYS),
        declares_types=True,
        twin_server_class="bumpless.sims.twin.opcua_server:OpcUaServer",
    ),
    "python": DriverEntry(
        "bumpless.deploy.drivers.python_driver:PythonDriver", keys=("factory", "options", *_TAG_KEYS)
    ),
    "simulated": DriverEntry(
        "bumpless.deploy.drivers.simulated_driver:SimulatedDriver",
        keys=("scenario", "seed"),
        address_spaces=(),
    ),
}


def parse_driver_name(value: object) -> str:
    """Accept a key of `DRIVERS` in any letter case."""
    if (name := str(value).lower()) not in DRIVERS:
        raise ValueError(format_unknown_name("driver", str(value), DRIVERS))
    return name
