"""An equipment file: one installation's driver, tags and handshake."""

import re
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    PrivateAttr,
    create_model,
    model_validator,
)

from .driver_registry import DRIVERS, SERIAL_KEYS, parse_driver_name
from .errors import InputError, KeyPath, KeyValidationError
from .parsing import field_schemas
from .parsing.base_model import Document, ModelT, SectionModel
from .parsing.field_types import (
    Duration,
    Label,
    Name,
    OrderedSpan,
    Positive,
    make_choice_validator,
    parse_number,
)
from .tags import OutputTag, PermissiveTag, Tag

_COMMON_KEYS = ("format", "driver", "setpoints", "limits", "allow_uncontained_policy")


def _parse_setpoint_source(value: Any) -> float | Tag:
    try:
        return parse_number(value)
    except ValueError:
        if not isinstance(value, dict) and not (isinstance(value, str) and "=" in value):
            raise ValueError(f"expected a number, a node or a tag in braces, found {value!r:.60}") from None
        return Tag.model_validate(value)


def _validate_host(name: str) -> str:
    if not re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?|[0-9a-fA-F]*(:[0-9a-fA-F]*){2,7}", name):
        raise ValueError(
            f"expected an address or a host's name, with the port under `port`, found {name!r:.60}"
        )
    return name


class Handshake(SectionModel):
    counter: Tag
    """The PLC advances it at least twice a period."""
    granted: Tag
    """The PLC sets it while it applies the loop's commands."""
    echo: Tag
    """Each completed cycle writes the count that it read."""
    request: Tag
    """The loop sets it to request control."""
    timeout: Duration
    """The PLC's watchdog: at least two periods, and usually five. A shorter link outage is tolerated."""


def _parse_handshake(value: Any) -> Handshake | str:
    if isinstance(value, str) and value.lower() != "none":
        raise ValueError(
            f"expected `none`, or counter, granted, echo, request and timeout, found {value!r:.60}"
        )
    return "none" if isinstance(value, str) else Handshake.model_validate(value)


class SiteLimit(SectionModel):
    """`operate` and `trip` for a sensor; `range` and `max_rate` for an actuator."""

    operate: OrderedSpan | None = None
    """For a sensor."""
    trip: OrderedSpan | None = None
    """For a sensor."""
    range: OrderedSpan | None = None
    """For an actuator."""
    max_rate: Positive | None = None
    """For an actuator."""


class EquipmentFile(SectionModel):
    format: Literal[1] = 1
    """The version of this file's format."""
    driver: Annotated[
        str,
        BeforeValidator(
            parse_driver_name, json_schema_input_type=Annotated[str, field_schemas.make_enum(*DRIVERS)]
        ),
    ]
    """The protocol or class that communicates with the equipment."""

    host: Annotated[Label, AfterValidator(_validate_host)] | None = None
    """Modbus TCP: the device's address or name."""
    port: Annotated[int, Field(ge=1, le=65535)] = 502
    """Modbus TCP."""
    serial: Label | None = None
    """Modbus RTU: the serial port."""
    baudrate: Annotated[int, Field(ge=300, le=4_000_000)] = 19200
    """Modbus RTU."""
    parity: Annotated[str, make_choice_validator("parity", "even", "odd", "none")] = "even"
    """Modbus RTU."""
    stop_bits: Literal[1, 2] = 1
    """Modbus RTU."""
    device_id: Annotated[int, Field(ge=0, le=255)] = 1
    """Modbus."""
    max_gap: Annotated[int, Field(ge=0, le=124)] = 16
    """Modbus: how many unused addresses one read may span. If the device refuses them, none is spanned."""

    url: Label | None = None
    """OPC UA, as in `opc.tcp://127.0.0.1:4840`."""
    security: Annotated[str, make_choice_validator("security", "sign_and_encrypt", "sign", "none")] = (
        "sign_and_encrypt"
    )
    """OPC UA. `none` allows no `username`."""
    security_policy: Annotated[
        str,
        make_choice_validator(
            "security policy", "basic256sha256", "aes128sha256rsaoaep", "aes256sha256rsapss"
        ),
    ] = "basic256sha256"
    """OPC UA."""
    server_certificate: Label | None = None
    """OPC UA: the one certificate that is trusted, exported from the PLC. Required unless `security:
    none`."""
    certificate: Label | None = None
    """OPC UA: the client's certificate, which the PLC must trust. By default, `certificates/client.der` is
    generated in the state directory."""
    private_key: Label | None = None
    """OPC UA: the private key of `certificate`."""
    username: Label | None = None
    """OPC UA."""
    password_env: Label = "BUMPLESS_PASSWORD"
    """OPC UA: the environment variable that holds the password."""

    factory: Label | None = None
    """Python: `file.py:Class` or `package.module:Class`. This runs that code."""
    options: dict[str, Any] = {}
    """Python: the class's keyword arguments."""

    scenario: Label | None = None
    """Simulated: a path or an example. Defaults to `scenario.yaml` beside the policy, or else beside this
    file."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Simulated: the random seed for the plant's parameters."""

    sensors: dict[Name, Tag] = {}
    """A tag for each sensor. A node id alone is shorthand for `{node: ID}`."""
    setpoints: dict[Name, Annotated[float | Tag, PlainValidator(_parse_setpoint_source, float | Tag)]] = {}
    """A tag or a number for each setpoint channel. One that was trained as a constant may be left out."""
    actuators: dict[Name, OutputTag] = {}
    """A tag for each actuator."""
    permissives: dict[Name, PermissiveTag] = {}
    """Tags that must have a value, such as an emergency stop."""
    handshake: (
        Annotated[
            Handshake | str,
            PlainValidator(_parse_handshake, Handshake | Annotated[str, field_schemas.make_enum("none")]),
        ]
        | None
    ) = None
    """Or `none`, for equipment with no watchdog. Without the key, only shadow is allowed."""
    limits: dict[Name, SiteLimit] = {}
    """Tighter than the policy's. Wider ones are refused. Limits that change what the policy does need their
    own verdict: `bumpless evaluate RUN --equipment FILE`."""
    allow_uncontained_policy: bool = False
    """Engage a policy although the guard failed to keep an injected policy fault inside the trip limits."""

    _document: Document = PrivateAttr()

    @classmethod
    def expand_shorthand(cls, data: Any) -> Any:
        if isinstance(data, dict) and "password" in data:
            raise KeyValidationError(
                ("password",), "is never kept in a file: name a variable with `password_env`"
            )
        return data

    @classmethod
    def from_document(cls, document: Document) -> Self:
        equipment = document.validate_as(cls)
        equipment._document = document
        return equipment

    @property
    def path(self) -> Path:
        return self._document.path

    @property
    def watchdog(self) -> Handshake | None:
        return self.handshake if isinstance(self.handshake, Handshake) else None

    def resolve_path(self, name: str) -> Path:
        """Resolve `name` relative to the equipment file's directory."""
        return self.path.parent / Path(name).expanduser()

    def parse_options(self, model: type[ModelT]) -> ModelT:
        """Validate `options` against a driver's `model`. An error names the file, line and key."""
        document = replace(self._document, data={"options": self.options})
        options: ModelT = dict(document.validate_as(create_model("Options", options=(model, ...))))["options"]
        return options

    def make_error(self, path: KeyPath, message: str) -> InputError:
        return self._document.make_error(path, message)

    @model_validator(mode="after")
    def _check_driver_keys(self) -> Self:
        declared_keys = self.model_fields_set
        for key in sorted(declared_keys - {*_COMMON_KEYS, *DRIVERS[self.driver].keys}):
            raise KeyValidationError((key,), f"does not belong to `driver: {self.driver}`")
        if self.driver == "modbus":
            if (self.host is None) == (self.serial is None):
                raise KeyValidationError(("driver",), "Modbus needs either `host` (TCP) or `serial` (RTU)")
            for key in sorted(declared_keys & set(SERIAL_KEYS if self.host else ("port",))):
                raise KeyValidationError((key,), f"does not go with `{'host' if self.host else 'serial'}`")
            if self.serial and not 1 <= self.device_id <= 247:
                raise KeyValidationError(
                    ("device_id",),
                    f"must be 1 to 247 on a serial line, found {self.device_id}; 0 writes to every device",
                )
        if self.driver == "opcua":
            self._check_opcua()
        if self.driver == "python" and ":" not in (self.factory or ""):
            raise KeyValidationError(
                ("factory",), "is required, as `file.py:Class` or `package.module:Class`"
            )
        return self

    def _check_opcua(self) -> None:
        url = urlsplit(self.url or "")
        if url.username is not None:
            raise KeyValidationError(("url",), "must not hold a login: use `username` and `password_env`")
        if url.scheme != "opc.tcp" or not url.hostname or not url.port:
            raise KeyValidationError(("url",), "is required, as in opc.tcp://127.0.0.1:4840")
        if self.security != "none" and not self.server_certificate:
            raise KeyValidationError(
                ("server_certificate",), "is required: the server's certificate file. No other is trusted"
            )
        if self.security == "none" and self.username:
            raise KeyValidationError(
                ("username",), "with `security: none` the password could be read by anyone"
            )
        if (self.certificate is None) != (self.private_key is None):
            key = "certificate" if self.certificate else "private_key"
            raise KeyValidationError((key,), "`certificate` and `private_key` go together")


def load_equipment(source: str | Path | EquipmentFile) -> EquipmentFile:
    """Read an equipment file, or a shipped one by its name, such as `NAME.modbus`."""
    if isinstance(source, EquipmentFile):
        return source
    path = Path(source)
    example_path = Path(str(files("bumpless.configs"))) / f"{path.name.removesuffix('.yaml')}.yaml"
    if not path.exists() and path.name == str(source) and example_path.is_file():
        path = example_path
    return EquipmentFile.from_document(Document.read(path))
