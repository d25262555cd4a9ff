"""Tags: the address, data type and scaling of each value in the equipment."""

import re
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from .errors import KeyValidationError
from .parsing import field_schemas
from .parsing.base_model import SectionModel
from .parsing.field_types import (
    Duration,
    Label,
    Number,
    OrderedSpan,
    Positive,
    convert_switch_words,
    make_choice_validator,
    parse_number,
    parse_number_or_word,
)

BIT_TABLES = ("coil", "discrete_input")
ADDRESS_SPACES = ("input_register", "holding_register", *BIT_TABLES, "node")
# Each type's `struct` code, and its name in IEC 61131-3.
DATA_TYPES = {
    "bool": ("?", "BOOL"),
    "int16": ("h", "INT"),
    "uint16": ("H", "UINT"),
    "int32": ("i", "DINT"),
    "uint32": ("I", "UDINT"),
    "float32": ("f", "REAL"),
    "float64": ("d", "LREAL"),
}
_TYPE_ALIASES = {iec.lower(): name for name, (_, iec) in DATA_TYPES.items()}
_TYPE_ALIASES |= {
    "word": "uint16",
    "dword": "uint32",
    "float": "float32",
    "double": "float64",
    "boolean": "bool",
}


def _parse_scaled_range(value: Any) -> tuple[float, float]:
    if (
        not isinstance(value, list | tuple)
        or len(value) != 2
        or parse_number(value[0]) == parse_number(value[1])
    ):
        raise ValueError(f"expected two different numbers, as in [0, 100], found {value!r:.60}")
    return parse_number(value[0]), parse_number(value[1])


class ValueWithUnit(NamedTuple):
    value: float
    unit: str


def _parse_shed_value(value: Any) -> float | str | ValueWithUnit:
    try:
        return parse_number_or_word(convert_switch_words(value), "hold", "local")
    except ValueError:
        if match := re.fullmatch(r"([-+]?[\d.]+(?:[eE][-+]?\d+)?+) *+([^\d\s,.].*)", str(value)):
            return ValueWithUnit(parse_number(match[1]), match[2])
        raise


Address = Annotated[int, Field(ge=0, le=65535)]
TypeName = Annotated[
    str,
    make_choice_validator("type", *DATA_TYPES),
    BeforeValidator(lambda name: _TYPE_ALIASES.get(str(name).lower(), name)),
    field_schemas.make_enum(*dict.fromkeys([*DATA_TYPES, *_TYPE_ALIASES])),
]


class Tag(SectionModel):
    input_register: Address | None = None
    """A Modbus address: decimal, counted from 0."""
    holding_register: Address | None = None
    """A manual's 40001 is 0."""
    coil: Address | None = None
    """A Modbus bit that can be written."""
    discrete_input: Address | None = None
    """A Modbus bit that is read only."""
    node: Label | None = None
    """An OPC UA node id, or the key that is passed to a Python driver."""
    bit: Annotated[int, Field(ge=0, le=15)] | None = None
    """One bit of a word, from 0 for the lowest. Read only."""
    type: TypeName | None = None
    """Required for a signal in a register; handshake and permissive registers default to `uint16`. OPC UA
    takes it from the server."""
    order: Annotated[str, make_choice_validator("byte order", "abcd", "badc", "cdab", "dcba")] = "abcd"
    """`abcd` is high byte first, and `cdab` has its words swapped."""
    raw: OrderedSpan | None = None
    """With `scaled`, a linear scaling, such as `[0, 27648]`."""
    scaled: (
        Annotated[tuple[float, float], BeforeValidator(_parse_scaled_range), field_schemas.PAIR] | None
    ) = None
    """The engineering values at the ends of `raw`. They may be in descending order."""
    unit: Label = ""
    """Of the scaled value, if it is not the scenario's. The signal must then have a `unit` to convert to."""

    @classmethod
    def expand_shorthand(cls, data: Any) -> Any:
        return {"node": data} if isinstance(data, str) else data

    @classmethod
    def extend_json_schema(cls, schema: dict[str, Any]) -> dict[str, Any]:
        return field_schemas.allow_shorthand(schema, "node")

    @property
    def address_space(self) -> str:
        return next(
            address_space for address_space in ADDRESS_SPACES if getattr(self, address_space) is not None
        )

    @property
    def address(self) -> Any:
        return getattr(self, self.address_space)

    @property
    def is_bit(self) -> bool:
        return self.address_space in BIT_TABLES or self.bit is not None

    @property
    def location(self) -> str:
        return f"{self.address_space} {self.address}" + ("" if self.bit is None else f" bit {self.bit}")

    @model_validator(mode="after")
    def _check_address_and_format(self) -> Self:
        if sum(getattr(self, address_space) is not None for address_space in ADDRESS_SPACES) != 1:
            raise KeyValidationError((), f"needs exactly one of {', '.join(ADDRESS_SPACES)}")
        if (self.raw is None) != (self.scaled is None):
            raise KeyValidationError(("raw" if self.raw else "scaled",), "`raw` and `scaled` go together")
        if self.bit is not None and self.address_space in BIT_TABLES:
            raise KeyValidationError(("bit",), f"a {self.address_space} is one bit already")
        if self.is_bit and self.type not in (None, "bool"):
            raise KeyValidationError(("type",), f"one bit cannot hold a {self.type}")
        return self


class FeedbackTag(Tag):
    tolerance: Positive
    """The maximum difference from the command, in the actuator's unit."""
    within: Duration
    """The maximum time for which `tolerance` may be exceeded."""


class OutputTag(Tag):
    readback: Tag | None = None
    """The command that the PLC is applying, from any source. It takes this tag's format unless it gives its
    own. Required with a handshake; without one, the output itself is read."""
    feedback: FeedbackTag | None = None
    """A measured position, to catch a stuck actuator."""
    shed: (
        Annotated[
            float | str | ValueWithUnit,
            PlainValidator(_parse_shed_value),
            field_schemas.make_union(field_schemas.LEVEL, field_schemas.make_enum("hold", "local")),
        ]
        | None
    ) = None
    """What the PLC outputs when it takes control back; `local` is its own controller. Required with a
    handshake. `hold` is refused for a velocity or an effort. If the tag's `unit` is not the actuator's,
    a value needs its unit, as in `68 degF`."""

    def apply_format_defaults(self, other: Tag) -> Tag:
        """Copy `other` with its unset format keys from this tag. Scaling needs the same `type`."""
        keys = {"type", "order", "unit"} | ({"raw", "scaled"} if other.type in (None, self.type) else set())
        return other.model_copy(update={key: getattr(self, key) for key in keys - other.model_fields_set})


class PermissiveTag(Tag):
    value: Annotated[Number, BeforeValidator(convert_switch_words), field_schemas.LEVEL]
    """The value that it must have."""
    otherwise: Annotated[str, make_choice_validator("reaction", "shadow", "trip")]
    """The state that the loop enters when the tag has another value."""
