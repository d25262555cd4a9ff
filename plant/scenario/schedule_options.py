"""The scenario's keys for scheduled signals: random step changes, or the columns of a time series."""

from typing import Any, Self

from pydantic import model_validator

from ..errors import KeyValidationError
from ..parsing import field_schemas
from ..parsing.base_model import SectionModel
from ..parsing.field_types import Duration, Label, Percentage


class SeriesOptions(SectionModel):
    """A table of recorded values. Its last part is kept for acceptance."""

    file: Label
    """A file in any of the formats of a log."""
    held_out: Percentage = 0.25
    """The last part of its duration, which only acceptance uses."""
    selection: Percentage | None = None
    """The part just before that, which is not trained on, and on which `sweep` ranks its runs. `sweep` takes
    a quarter of what is not held out, unless it is given."""
    time: Label = ""
    """The time column, if it is not detected from its name."""
    time_format: Label | None = None
    """How dates are written, such as `%d.%m.%Y %H:%M`."""

    @classmethod
    def expand_shorthand(cls, data: Any) -> Any:
        return {"file": data} if isinstance(data, str) else data

    @classmethod
    def extend_json_schema(cls, schema: dict[str, Any]) -> dict[str, Any]:
        return field_schemas.allow_shorthand(schema, "file")


class ScheduledSignal(SectionModel):
    """A disturbance or a setpoint: resampled at random intervals, or following a column of the series."""

    unit: Label = ""
    """A label. A column or a model's quantity is converted to it."""
    changes_every: Duration | None = None
    """The mean time between new draws. Each lasts from a half to one and a half times this."""
    column: Label | None = None
    """Follow this column of the `series`, in place of drawing."""
    interpolate: bool = False
    """Between the column's rows. Otherwise a value holds until the next."""

    @model_validator(mode="after")
    def _check_schedule_keys(self) -> Self:
        if self.column and self.changes_every:
            raise KeyValidationError(
                ("changes_every",), "does not go with a `column`, which has its own times"
            )
        if self.interpolate and not self.column:
            raise KeyValidationError(("interpolate",), "needs a `column`")
        return self
