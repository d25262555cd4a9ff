"""The scenario's sections about controller design: classical controllers, stages and training."""

from collections import ChainMap
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from ..errors import KeyValidationError
from ..expressions import Expression
from ..parsing import field_schemas
from ..parsing.base_model import SectionModel
from ..parsing.field_types import (
    Duration,
    Name,
    Number,
    Percentage,
    Seconds,
    make_choice_validator,
    make_registry_validator,
)
from .algorithm_registry import ALGORITHMS
from .baseline_registry import BASELINES
from .simulator_registry import SIMULATORS

DEFAULT_AUTHORITY = 0.3

Count = Annotated[int, Field(ge=0)]


class PidLoop(SectionModel):
    """ISA form. Omitted settings are selected and tuned."""

    goal: str | None = None
    """The goal that it controls."""
    gain: Number | None = None
    """If it is set, derivative and feed-forward action are used only if they are set too."""
    integral_time: Seconds | None = None
    """0 for none."""
    derivative_time: Seconds | None = None
    """0 for none."""
    feedforward: dict[str, Number] | None = None
    """A gain per signal or setpoint channel."""


Thresholds = Annotated[
    tuple[Number, ...],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    field_schemas.make_union(field_schemas.NUMBER, field_schemas.make_list(field_schemas.NUMBER)),
]


class HysteresisSwitch(SectionModel):
    """The thresholds for switching between adjacent levels. Omitted thresholds are tuned."""

    goal: str | None = None
    """The goal that it switches on."""
    on_at: Thresholds = ()
    """One per step up: a reading for a goal with a band, otherwise the reading less the setpoint."""
    off_at: Thresholds = ()
    """One per step down, in the same terms as `on_at`."""

    @model_validator(mode="after")
    def _check_thresholds(self) -> Self:
        if len(self.on_at) != len(self.off_at):
            counts = f"{len(self.on_at)} and {len(self.off_at)}"
            raise KeyValidationError((), f"`on_at` and `off_at` must have equal lengths, got {counts}")
        signs = {(on > off) - (on < off) for on, off in zip(self.on_at, self.off_at, strict=True)}
        if len(signs) > 1 or 0 in signs:
            raise KeyValidationError(
                ("off_at",), "must be above `on_at` for every step, or below it for every step"
            )
        return self


class ClassicalOptions(SectionModel):
    type: Annotated[
        str, make_registry_validator("controller", ChainMap[str, Any](BASELINES, {"auto": None}))
    ] = "auto"
    """`auto` tunes those that suit the actuators, and keeps the best."""
    loops: dict[str, PidLoop] = {}
    """For `pid`, by actuator. Omitted settings are selected and tuned."""
    switches: dict[str, HysteresisSwitch] = {}
    """For `hysteresis`, by actuator. Omitted settings are selected and tuned."""
    at: dict[str, Number] = {}
    """For `lqr`: moves a goal from the middle of its range, or pins another signal."""
    commands: dict[str, Expression] = {}
    """For `expression`, by actuator. They may also stand directly beside `type`."""
    retune: bool = True
    """Whether the policy's base controller is a retuned copy of the declared gains."""
    resume: Annotated[str, make_choice_validator("way to resume", "auto", "operator")] = "auto"
    """With `operator`, the policy does not return by itself after a fallback."""

    @classmethod
    def expand_shorthand(cls, data: Any) -> Any:
        if isinstance(data, str):
            return {"type": data}
        if (
            isinstance(data, dict)
            and str(data.get("type")).lower() == "expression"
            and "commands" not in data
        ):
            settings = {key: data[key] for key in ("type", "resume") if key in data}
            return settings | {"commands": {k: v for k, v in data.items() if k not in settings}}
        return data

    @classmethod
    def extend_json_schema(cls, schema: dict[str, Any]) -> dict[str, Any]:
        return field_schemas.allow_shorthand(field_schemas.allow_inline_entries(schema, "commands"), "type")

    @property
    def has_declared_gains(self) -> bool:
        loops, switches = self.loops.values(), self.switches.values()
        return any(loop.gain is not None for loop in loops) or any(switch.on_at for switch in switches)

    @model_validator(mode="after")
    def _check_type_keys(self) -> Self:
        types_by_key = {"loops": "pid", "at": "lqr", "switches": "hysteresis", "commands": "expression"}
        for key, required_type in types_by_key.items():
            if getattr(self, key) and self.type != required_type:
                raise KeyValidationError((key,), f"belongs to `type: {required_type}`")
        return self


class StageOptions(SectionModel):
    name: Name
    """For progress and the report."""
    simulator: Annotated[str, make_registry_validator("simulator", SIMULATORS)] | None = None
    """Defaults to what suits the plant."""
    step: Duration | None = None
    """Must divide the period. For equations it defaults to one at which halving no longer matters."""
    instruments: Annotated[str, make_choice_validator("instrument level", "ideal", "real")] = "real"
    """`ideal` drops the sensors' and actuators' imperfections."""
    randomize: bool = True
    """False keeps parameters nominal."""
    budget: Count | None = None
    """The maximum number of training steps. Without `until`, it also ends when it stops improving."""
    until: Number | None = None
    """End at this cost."""
    overrides: dict[str, Any] = {}
    """Changes to the plant, parameters and instruments in this stage, as `key.path: value`."""


class TrainingOptions(SectionModel):
    algorithm: Annotated[str, make_registry_validator("algorithm", ALGORITHMS)] = "ppo"
    """`dqn` and `qrdqn` are for actuators with levels, which also take `ppo` and `trpo`."""
    authority: Annotated[
        dict[str, Percentage],
        BeforeValidator(lambda value: value if isinstance(value, dict) else {"*": value}),
    ] = {}
    """The policy's maximum deviation from the baseline, for all actuators or by name: 30% of the range by
    default. 100% replaces the baseline."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """The same seed gives the same result."""
    effort: Annotated[Number, Field(gt=0, le=1000), field_schemas.NUMBER] = 1.0
    """Scales every default budget. Use 0.3 while writing a scenario."""
    polish: bool = True
    """False skips the last phase, which optimizes by gradients through the simulator."""
    environments: Annotated[int, Field(ge=1, le=16384)] | None = None
    """How many plants are simulated at once."""

    @classmethod
    def extend_json_schema(cls, schema: dict[str, Any]) -> dict[str, Any]:
        field_schemas.allow_single_value(schema, "authority")
        return schema

    def get_authority(self, actuator: str) -> float:
        return self.authority.get(actuator, self.authority.get("*", DEFAULT_AUTHORITY))
