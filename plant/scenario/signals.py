"""The scenario's sections about signals: actuators, sensors and derived signals."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import PlainValidator, model_validator

from ..errors import KeyValidationError
from ..expressions import Expression
from ..parsing import field_schemas
from ..parsing.base_model import SectionModel
from ..parsing.field_types import (
    Duration,
    Label,
    NonNegativeRange,
    OrderedSpan,
    Positive,
    Seconds,
    SecondsRange,
    Span,
    UniformRange,
    compute_midpoint,
    compute_width,
    convert_switch_words,
    parse_number,
    parse_number_or_word,
)
from ..units import get_full_turn

# A reading is bad if it lies outside its sensor's `range` by more than this fraction of the width.
RANGE_MARGIN_FRACTION = 0.05
_ZERO_RANGE = (0.0, 0.0)
_CONTINUOUS_ONLY_KEYS = ("max_rate", "noise", "bias", "resolution", "deadband", "stiction", "backlash")


def _parse_levels(value: Any) -> tuple[float, ...]:
    levels = sorted(map(parse_number, convert_switch_words(value))) if isinstance(value, list | tuple) else []
    if not 2 <= len(levels) == len(set(levels)):
        raise ValueError(
            f"expected two or more different values, as in [off, on] or [0, 1, 2], found {value!r:.60}"
        )
    return tuple(levels)


SafeValue = Annotated[
    float | Literal["hold", "release"],
    PlainValidator(lambda value: parse_number_or_word(value, "hold", "release")),
    field_schemas.make_union(field_schemas.LEVEL, field_schemas.make_enum("hold", "release")),
]


class Instrument(SectionModel):
    """The imperfections of a sensor or an actuator. Magnitudes are in the signal's unit."""

    unit: Label = ""
    """A label in equations. A model's quantities, tags and logs are converted to it."""
    delay: SecondsRange = _ZERO_RANGE
    """Rounds to the simulator's step."""
    lag: SecondsRange = _ZERO_RANGE
    """A first-order time constant."""
    noise: NonNegativeRange = _ZERO_RANGE
    """A standard deviation per sample."""
    bias: UniformRange = _ZERO_RANGE
    """Added to every sample."""
    resolution: NonNegativeRange = _ZERO_RANGE
    """Samples are rounded to it."""
    deadband: NonNegativeRange = _ZERO_RANGE
    """Changes smaller than this are ignored."""
    stiction: NonNegativeRange = _ZERO_RANGE
    """At rest it sticks until the demand differs by this much. It then follows until it reverses or rests for
    a period."""
    backlash: NonNegativeRange = _ZERO_RANGE
    """The total lost motion, taken up on each reversal."""


class TimingFit(SectionModel):
    """The search bounds of `bumpless fit` for an instrument's timing."""

    delay: SecondsRange | None = None
    """Bounds on the delay."""
    lag: SecondsRange | None = None
    """Bounds on the lag."""


class FrictionFit(SectionModel):
    deadband: NonNegativeRange | None = None
    """Bounds on the deadband."""
    stiction: NonNegativeRange | None = None
    """Bounds on the stiction."""
    backlash: NonNegativeRange | None = None
    """Bounds on the backlash."""


class ActuatorFit(TimingFit, FrictionFit):
    pass


INSTRUMENT_KEYS = tuple(key for key in Instrument.model_fields if key != "unit")


class Actuator(Instrument):
    drives: str | None = None
    """On a model: `JOINT.effort`, `JOINT.velocity` or `JOINT.position`."""
    range: OrderedSpan
    """What may be commanded. Required unless it has `levels`."""
    safe: SafeValue
    """The command on a trip. `hold` is refused for a velocity or an effort."""
    start: (
        Annotated[
            UniformRange,
            field_schemas.make_union(field_schemas.LEVEL, field_schemas.make_pair(field_schemas.LEVEL)),
        ]
        | None
    ) = None
    """The command before control begins. Defaults to `safe`, or to where a position drive stands."""
    brake: Positive | None = None
    """Effort that a mechanical brake adds while tripped or shed."""
    max_rate: Positive | None = None
    """Units per second."""
    move_cost: Seconds = 0.0
    """One full stroke costs as much as an error of one tolerance for this long."""
    levels: Annotated[
        tuple[float, ...], PlainValidator(_parse_levels), field_schemas.make_list(field_schemas.LEVEL)
    ] = ()
    """A relay's or a staged actuator's only values, such as `[off, on]`."""
    min_on: Seconds = 0.0
    """With `levels`: the minimum time from a step up to a step down."""
    min_off: Seconds = 0.0
    """With `levels`: the minimum time from a step down to a step up."""
    fit: ActuatorFit = ActuatorFit()
    """The search bounds for `bumpless fit`."""

    @classmethod
    def expand_shorthand(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.get("levels") is None:
            return data
        try:
            levels = _parse_levels(data["levels"])
        except ValueError as error:
            raise KeyValidationError(("levels",), str(error)) from None
        converted = {key: convert_switch_words(data[key]) for key in ("safe", "start") if key in data}
        return data | converted | {"range": data.get("range") or (levels[0], levels[-1])}

    @classmethod
    def extend_json_schema(cls, schema: dict[str, Any]) -> dict[str, Any]:
        return schema | {"required": ["safe"]}

    @property
    def kind(self) -> str:
        """What it commands: a joint's `effort`, `velocity` or `position`, or else a plain `value`."""
        return self.drives.rpartition(".")[2] if self.drives else "value"

    @property
    def start_range(self) -> Span:
        if self.start:
            return self.start
        default = self.levels[0] if self.levels else compute_midpoint(self.range)
        value = default if isinstance(self.safe, str) else self.safe
        return value, value

    @model_validator(mode="after")
    def _check_safe_and_start(self) -> Self:
        low, high = self.range
        if self.safe == "hold" and self.kind in ("effort", "velocity"):
            raise KeyValidationError(
                ("safe",), f"holding a {self.kind} command keeps the joint moving; give a value"
            )
        if not isinstance(self.safe, str) and not low <= self.safe <= high:
            raise KeyValidationError(
                ("safe",),
                f"{self.safe:g} is outside the range [{low:g}, {high:g}], and nothing outside it is ever "
                "written. Give the nearest end, and leave shutting it off to the PLC's own interlock",
            )
        if self.start and not low <= self.start[0] <= self.start[1] <= high:
            raise KeyValidationError(("start",), f"is outside the range [{low:g}, {high:g}]")
        return self

    @model_validator(mode="after")
    def _check_level_keys(self) -> Self:
        if not self.levels:
            for key in self.model_fields_set & {"min_on", "min_off"}:
                raise KeyValidationError((key,), "needs `levels`, such as [off, on]")
            return self
        for key in sorted(self.model_fields_set & set(_CONTINUOUS_ONLY_KEYS)):
            raise KeyValidationError(
                (key,), "does not go with `levels`, which take `min_on`, `min_off`, `delay` and `lag`"
            )
        if self.range != (self.levels[0], self.levels[-1]):
            raise KeyValidationError(("range",), "follows from `levels`; leave it out")
        for key, values in (("safe", [self.safe]), ("start", self.start or ())):
            if any(not isinstance(value, str) and value not in self.levels for value in values):
                raise KeyValidationError((key,), f"must be one of the levels {list(self.levels)}")
        return self


def has_plausible_turn(sensor_range: Span, turn: float) -> bool:
    """A wrapping sensor whose range covers more than two turns has the wrong unit."""
    return compute_width(sensor_range) <= 2.1 * turn


class _WrappingSignal(SectionModel):
    unit: Label = ""
    """A label in equations. A model's quantities, tags and logs are converted to it."""
    wraps: bool = False
    """An angle whose `unit` is `rad`, `deg` or `rev`: errors, features and limits use the shortest arc."""

    @property
    def turn(self) -> float:
        """One revolution in the signal's unit, or 0 if it does not wrap."""
        return get_full_turn(self.unit) if self.wraps else 0.0

    @model_validator(mode="after")
    def _check_angle_unit(self) -> Self:
        try:
            _ = self.turn
        except ValueError:
            raise KeyValidationError(
                ("wraps",), f"needs an angle's unit (rad, deg, rev), not {self.unit}"
            ) from None
        if self.wraps and not self.unit and not self._is_implicitly_radians():
            raise KeyValidationError(
                ("wraps",), "needs the angle's `unit` (rad, deg or rev), which sets one turn"
            )
        return self

    def _is_implicitly_radians(self) -> bool:
        return False


class Sensor(Instrument, _WrappingSignal):
    reads: Expression
    """One that reads a disturbance makes it a measured disturbance."""
    range: OrderedSpan
    """The span. A reading more than 5% of the span outside it is bad."""
    spike: Positive | None = None
    """The largest plausible change in one period. By default the loop does not check."""
    frozen: Duration | None = None
    """The longest plausible time without a change. The loop also detects a frozen sensor without it."""
    fit: TimingFit = TimingFit()
    """The search bounds for `bumpless fit`."""

    def _is_implicitly_radians(self) -> bool:
        """True for a model's joint angle, and for a `range` that is 2 pi wide."""
        reads_joint = isinstance(self.reads.term, str) and self.reads.term.endswith(".position")
        return reads_joint or math.isclose(compute_width(self.range), math.tau, rel_tol=0.03)

    @model_validator(mode="after")
    def _check_range_against_turn(self) -> Self:
        if self.wraps and not has_plausible_turn(self.range, self.turn):
            turn_count = compute_width(self.range) / self.turn
            raise KeyValidationError(
                ("range",), f"covers {turn_count:.3g} turns of {self.turn:g}; check the angle's `unit`"
            )
        return self


class DerivedSignal(_WrappingSignal):
    value: Expression
    """Over sensors, setpoints and other derived signals."""

    @classmethod
    def expand_shorthand(cls, data: Any) -> Any:
        return data if isinstance(data, dict | SectionModel) else {"value": data}

    @classmethod
    def extend_json_schema(cls, schema: dict[str, Any]) -> dict[str, Any]:
        return field_schemas.allow_shorthand(schema, "value")
