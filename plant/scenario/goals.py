"""The scenario's sections about the control objective: goals, limits and acceptance."""

import math
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from ..errors import KeyValidationError
from ..expressions import Expression
from ..parsing import field_schemas
from ..parsing.base_model import SectionModel
from ..parsing.field_types import (
    Duration,
    NonNegative,
    OrderedSpan,
    Percentage,
    Positive,
    Span,
    UniformRange,
    compute_midpoint,
    parse_fraction,
)
from .schedule_options import ScheduledSignal


class Profile(SectionModel):
    """Moves between drawn targets at bounded speed and acceleration."""

    max_speed: Positive
    """Units per second."""
    max_acceleration: Positive
    """Units per second squared."""


class Goal(ScheduledSignal):
    setpoint: UniformRange | None = None
    """A constant, a pair to draw targets from, or a profile: `{between, max_speed, max_acceleration}`."""
    profile: Profile | None = None
    """Limits the setpoint's speed and acceleration. A profile under `setpoint` is equivalent."""
    band: OrderedSpan | None = None
    """In place of a setpoint: no cost inside, the distance outside. Its setpoint channel is the middle."""
    tolerance: Positive
    """The scale of the cost, the settling band and the permitted offset."""
    weight: NonNegative = 1.0
    """Of its error in the cost."""
    truth: Expression | None = None
    """The true controlled variable, where no sensor measures it, such as `tool.x`."""

    @classmethod
    def expand_shorthand(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(data.get("setpoint"), dict):
            profile = dict(data["setpoint"])
            if "between" not in profile:
                raise KeyValidationError(
                    ("setpoint",), "a profile needs `between`, `max_speed` and `max_acceleration`"
                )
            return data | {"setpoint": profile.pop("between"), "profile": profile}
        return data

    @classmethod
    def extend_json_schema(cls, schema: dict[str, Any]) -> dict[str, Any]:
        keys = {
            "between": field_schemas.PAIR.json_schema,
            **dict.fromkeys(Profile.model_fields, field_schemas.NUMBER.json_schema),
        }
        profile = {"title": "profile", "type": "object", "properties": keys, "required": list(keys)}
        setpoint = schema["properties"]["setpoint"]
        setpoint["anyOf"] = [*setpoint["anyOf"], profile]
        return schema

    @property
    def setpoint_range(self) -> Span:
        """The range of its setpoint channel. A band's channel is the band's middle."""
        return self.setpoint or (compute_midpoint(self.band or (0, 0)),) * 2

    @model_validator(mode="after")
    def _check_setpoint_or_band(self) -> Self:
        if bool(self.setpoint or self.column) == bool(self.band):
            raise KeyValidationError(
                (), "needs either a `setpoint` or a `band`, or a `column` of the `series`"
            )
        if self.changes_every and self.setpoint_range[0] == self.setpoint_range[1]:
            raise KeyValidationError(
                ("changes_every",), "needs a setpoint of [low, high] to draw targets from"
            )
        return self


class Limit(SectionModel):
    operate: OrderedSpan | None = None
    """Outside it the fallback takes over."""
    trip: OrderedSpan | None = None
    """Outside it every actuator goes to `safe`."""

    @property
    def inner_range(self) -> Span:
        """`operate`, or `trip` without it. Unbounded for the empty limit of `model_construct`."""
        return self.operate or self.trip or (-math.inf, math.inf)

    @property
    def outer_range(self) -> Span:
        """`trip`, or `operate` without it."""
        return self.trip or self.inner_range

    @model_validator(mode="after")
    def _check_nesting(self) -> Self:
        if not self.operate and not self.trip:
            raise KeyValidationError((), "needs `operate`, `trip` or both")
        if (
            self.operate
            and self.trip
            and not self.trip[0] <= self.operate[0] < self.operate[1] <= self.trip[1]
        ):
            raise KeyValidationError(("operate",), f"must lie inside `trip`, {list(self.trip)}")
        return self


class GoalAcceptance(SectionModel):
    overshoot: Percentage | None = None
    """The maximum, as a percentage of a large step."""
    settling_time: Duration | None = None
    """The maximum, after a large step."""
    max_error: Positive | None = None
    """The maximum, excluding the approach after a step."""
    time_in_band: Percentage | None = None
    """The minimum percentage of an episode within tolerance."""


class AcceptanceCriteria(SectionModel):
    goals: dict[str, GoalAcceptance] = {}
    """Limits per goal. A goal's name may also stand directly under `accept`."""
    success_rate: Percentage | None = None
    """The minimum percentage of episodes that end every long hold within tolerance."""
    travel: dict[str, Positive] = {}
    """The maximum number of full strokes per episode, for every actuator or by name."""
    episodes: Annotated[int, Field(ge=1000, le=100_000)] = 1000
    """The number of evaluation episodes."""

    @classmethod
    def expand_shorthand(cls, data: Any) -> Any:
        if not isinstance(data, dict) or "goals" in data:
            return data
        goals = {k: v for k, v in data.items() if k not in cls.model_fields and isinstance(v, dict)}
        settings = {key: value for key, value in data.items() if key not in goals}
        if not isinstance(settings.get("travel") or {}, dict):
            settings["travel"] = {"*": parse_fraction(settings["travel"])}
        return settings | {"goals": goals}

    @classmethod
    def extend_json_schema(cls, schema: dict[str, Any]) -> dict[str, Any]:
        field_schemas.allow_single_value(schema, "travel")
        return field_schemas.allow_inline_entries(schema, "goals")
