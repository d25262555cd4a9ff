"""The scenario's sections about the plant itself: parameters, equations or a model, and disturbances."""

from typing import Annotated, Any, Self

from pydantic import PlainValidator, WrapValidator, model_validator

from ..errors import KeyValidationError
from ..expressions import Expression
from ..parsing import field_schemas
from ..parsing.base_model import SectionModel
from ..parsing.field_types import (
    Duration,
    Hertz,
    Label,
    Name,
    Number,
    OrderedSpan,
    Positive,
    Seconds,
    Span,
    UniformRange,
    parse_fraction,
    parse_uniform_range,
)
from .schedule_options import ScheduledSignal
from .signals import FrictionFit, Instrument

_EQUILIBRIUM_STARTS = ("steady", "balanced")


def _parse_variation(value: Any) -> float | Span:
    if isinstance(value, list | tuple):
        return parse_uniform_range(value)
    if not str(value).endswith("%") or parse_fraction(value) < 0:
        raise ValueError(f"expected a percentage such as 12%, or [low, high], found {value!r:.60}")
    return parse_fraction(value)


def _parse_start_value(value: Any) -> Span | Expression:
    return Expression.parse(value) if isinstance(value, str) else parse_uniform_range(value)


def _parse_plant_start(value: Any, validate: Any) -> Any:
    return str(value).lower() if str(value).lower() in _EQUILIBRIUM_STARTS else validate(value)


StartValue = Annotated[
    Span | Expression,
    PlainValidator(_parse_start_value),
    field_schemas.make_union(field_schemas.EXPRESSION, field_schemas.PAIR),
]
Variation = Annotated[
    float | Span,
    PlainValidator(_parse_variation),
    field_schemas.make_union(field_schemas.PERCENTAGE, field_schemas.PAIR),
]
_EquilibriumStart = Annotated[str, field_schemas.make_enum(*_EQUILIBRIUM_STARTS)]


class Parameter(SectionModel):
    value: Number | None = None
    """The nominal value. For a model's quantity it defaults to the file's."""
    vary: Variation | None = None
    """A percentage around `value`, or the range to sample from."""
    unit: Label = ""
    """A label. A model's quantity is converted from it."""
    fit: OrderedSpan | None = None
    """The search bounds for `bumpless fit`."""
    per_log: bool = False
    """Fit a separate value to each log."""

    @classmethod
    def expand_shorthand(cls, data: Any) -> Any:
        return (
            data
            if isinstance(data, dict | SectionModel)
            else {"vary" if isinstance(data, list) else "value": data}
        )

    @classmethod
    def extend_json_schema(cls, schema: dict[str, Any]) -> dict[str, Any]:
        return field_schemas.allow_shorthand(schema, "value", "vary")

    def compute_bounds(self, nominal: float) -> Span:
        """Return the range that each episode samples from."""
        if isinstance(self.vary, tuple):
            return self.vary
        if self.vary and not nominal:
            raise KeyValidationError(
                ("vary",), "a percentage of zero is no variation; give a `value` or [low, high]"
            )
        half_width = abs(nominal) * (self.vary or 0.0)
        return nominal - half_width, nominal + half_width


class StateVariable(SectionModel):
    start: StartValue = (0.0, 0.0)
    """An expression may name parameters and inputs."""
    min: Number | None = None
    """The lower bound at which the state is clamped."""
    max: Number | None = None
    """The upper bound at which the state is clamped."""
    unit: Label = ""
    """A label."""

    @classmethod
    def expand_shorthand(cls, data: Any) -> Any:
        return data if isinstance(data, dict | SectionModel) else {"start": data}

    @classmethod
    def extend_json_schema(cls, schema: dict[str, Any]) -> dict[str, Any]:
        return field_schemas.allow_shorthand(schema, "start")

    @model_validator(mode="after")
    def _check_min_below_max(self) -> Self:
        if self.min is not None and self.max is not None and self.min >= self.max:
            raise KeyValidationError(("max",), f"must be above `min`, {self.min:g}, found {self.max:g}")
        return self


class Drive(SectionModel):
    """A drive's internal control loop, which receives a velocity or position command."""

    bandwidth: Hertz
    """Of the commanded loop."""
    max_effort: Positive
    """In N or Nm."""


class Joint(SectionModel):
    locked: bool | float = False
    """True locks it at the model's zero, and a number at that position."""
    range: OrderedSpan | None = None
    """Its end stops."""
    drive: Drive | None = None
    """Its own loop, for velocity and position commands: PI on velocity, with a position loop around it."""


class LinkInertia(SectionModel):
    """Inertia that the model file lacks or has wrong, in the link's own frame."""

    mass: Positive
    """In kg."""
    inertia: tuple[Positive, Positive, Positive]
    """About x, y and z, in kg m²."""
    center: tuple[Number, Number, Number] = (0.0, 0.0, 0.0)
    """Of its mass, in m."""


class PlantLoop(Instrument):
    """A PID that the PLC already runs. Its name stands for its delivered output in the equations."""

    measures: Expression
    """The process variable."""
    setpoint: Expression
    """Its setpoint, usually an actuator."""
    gain: Number
    """In ISA form, as are the times."""
    integral_time: Duration | None = None
    """By default there is no integral action."""
    derivative_time: Seconds = 0.0
    """By default there is no derivative action."""
    range: OrderedSpan
    """Of its output."""
    start: Number | None = None
    """Its output at the start."""
    fit: FrictionFit = FrictionFit()
    """The search bounds for `bumpless fit`."""


Matrix = tuple[tuple[Expression, ...], ...]


class StateSpace(SectionModel):
    """The rates are A x + B u, and the outputs C x + D u."""

    states: tuple[Name, ...]
    """Their names, in the matrices' order."""
    inputs: tuple[Expression, ...]
    """Usually actuators and disturbances."""
    outputs: tuple[Name, ...] = ()
    """Names for the rows of C."""
    A: Matrix
    """States by states, per second."""
    B: Matrix
    """States by inputs, per second."""
    C: Matrix = ()
    """Outputs by states."""
    D: Matrix = ()
    """Outputs by inputs."""

    @model_validator(mode="after")
    def _check_matrix_shapes(self) -> Self:
        shapes = {"A": ("states", "states"), "B": ("states", "inputs"), "C": ("outputs", "states")}
        for key, (row_key, column_key) in (shapes | ({"D": ("outputs", "inputs")} if self.D else {})).items():
            row_count, column_count = len(getattr(self, row_key)), len(getattr(self, column_key))
            if [len(row) for row in getattr(self, key)] != [column_count] * row_count:
                raise KeyValidationError(
                    (key,), f"must be {row_count} by {column_count}: {row_key} down, {column_key} across"
                )
        return self


class Plant(SectionModel):
    model: str | None = None
    """A URDF or MJCF file."""
    contacts: bool = True
    """False leaves an MJCF's contacts out."""
    code: str | None = None
    """An FMU, a Python file or `gymnasium:ID`. It runs only with `--allow-code`."""
    names: dict[str, Label] = {}
    """The code's variable name for each of the scenario's names, where the two differ."""
    transfer: dict[Name, Expression] = {}
    """Each output as a sum of transfer functions in `s`, times their inputs."""
    state_space: StateSpace | None = None
    """Continuous-time matrices."""
    start: Annotated[
        dict[str, StartValue], WrapValidator(_parse_plant_start, dict[str, StartValue] | _EquilibriumStart)
    ] = {}
    """Start values by state, or by `JOINT.FIELD` in SI units. `steady` is the equilibrium at the actuators'
    `start`; `balanced` is at rest on a drawn setpoint, with the commands that hold it there."""
    joints: dict[str, Joint] = {}
    """Changes to the model's joints."""
    links: dict[str, LinkInertia] = {}
    """Inertia that the model lacks or has wrong."""
    states: dict[Name, StateVariable] = {}
    """The states of the equations. A value alone is shorthand for `start`."""
    define: dict[Name, Expression] = {}
    """Named expressions, in any order."""
    rates: dict[Name, Expression] = {}
    """Each state's derivative per second. Actuators and disturbances appear by name."""
    loops: dict[Name, PlantLoop] = {}
    """PIDs that the PLC already runs. A name stands for its delivered output, which takes no `noise`."""

    @property
    def code_kind(self) -> str | None:
        """The simulator that runs `code`."""
        code = (self.code or "").lower()
        if code.startswith("gymnasium:"):
            return "gymnasium"
        return {"fmu": "fmu", "py": "python"}.get(code.rpartition(".")[2])

    @property
    def file_key(self) -> str | None:
        """The key that names the plant's file, if it has one."""
        return "model" if self.model else "code" if self.code_kind in ("fmu", "python") else None

    @property
    def starts_at_equilibrium(self) -> bool:
        """Whether `start` is `steady` or `balanced`."""
        start: dict[str, StartValue] | str = self.start
        return isinstance(start, str)

    @property
    def starts_balanced(self) -> bool:
        start: dict[str, StartValue] | str = self.start
        return start == "balanced"

    @property
    def start_values(self) -> dict[str, StartValue]:
        """Start values by state. For a start at equilibrium they are the solver's initial guess."""
        return {name: state.start for name, state in self.states.items()} | (
            {} if self.starts_at_equilibrium else self.start
        )


class Disturbance(ScheduledSignal):
    range: UniformRange = (0.0, 0.0)
    """The range that its values are sampled from. With a `column`, it defaults to that column's range."""
    drives: str | None = None
    """On a model: `JOINT.effort`."""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if not self.column and "range" not in self.model_fields_set:
            raise KeyValidationError((), "needs a `range` to draw from, or a `column` of the `series`")
        return self
