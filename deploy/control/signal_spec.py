"""The part of a scenario that the controller and the guard need: signals, units, ranges and limits."""

from itertools import pairwise
from typing import Literal, Self

from ...plant.expressions import Expression
from ...plant.parsing.base_model import SectionModel
from ...plant.parsing.field_types import compute_width
from ...plant.scenario.goals import Limit
from ...plant.scenario.root_model import Scenario
from ...plant.scenario.validation import sort_definitions

SETPOINT_MARGIN = 0.01  # Fraction of the trained range; allows for the rounding of a tag.


class SensorInfo(SectionModel):
    unit: str = ""
    range: tuple[float, float]
    turn: float = 0.0  # One revolution if the signal wraps, else 0.
    spike: float | None = None
    frozen: float | None = None
    quantized: bool = False  # Its resolution can exceed its noise, so a healthy reading may be constant.
    # The largest values trained for, in the sensor's unit. None in a file that does not record them.
    noise: float | None = None
    resolution: float | None = None


class DerivedInfo(SectionModel):
    value: Expression
    unit: str = ""
    turn: float = 0.0


class SetpointInfo(SectionModel):
    unit: str = ""
    range: tuple[float, float]  # The trained range; the ends are equal for a constant.


class GoalInfo(SectionModel):
    tolerance: float
    band: tuple[float, float] | None = None
    # Where no signal measures the goal: its estimate, as weights on signals plus an offset.
    estimate: dict[str, float] | None = None
    offset: float = 0.0


class ActuatorInfo(SectionModel):
    unit: str = ""
    range: tuple[float, float]
    safe: float | Literal["hold", "release"]
    max_rate: float | None = None  # Units per second.
    kind: str = "value"  # For a joint: "effort", "velocity" or "position".
    max_delay: float = 0.0  # The longest delay trained for, in seconds.
    levels: tuple[float, ...] = ()  # The valid values, ascending; empty if continuous.
    min_on: float = 0.0  # Seconds.
    min_off: float = 0.0
    noise: float = 0.0  # The largest value trained for, in the actuator's unit.
    resolution: float = 0.0  # Likewise: the largest of its resolution, deadband and stiction.

    @property
    def level_tolerance(self) -> float:
        """The largest distance from a level that counts as a tag's rounding error."""
        return min(upper - lower for lower, upper in pairwise(self.levels)) / 20

    def is_level(self, value: float) -> bool:
        return any(abs(value - level) <= self.level_tolerance for level in self.levels)


class SignalSpec(SectionModel):
    """Entries are in the order of the controller's columns. `setpoints` starts with one per goal."""

    period: float
    sensors: dict[str, SensorInfo]
    derived: dict[str, DerivedInfo] = {}  # In dependency order.
    setpoints: dict[str, SetpointInfo]
    goals: dict[str, GoalInfo]
    actuators: dict[str, ActuatorInfo]
    limits: dict[str, Limit] = {}

    @property
    def signals(self) -> dict[str, SensorInfo | DerivedInfo]:
        """Sensors, then derived signals: what goals and limits may name."""
        return {**self.sensors, **self.derived}

    @property
    def switched(self) -> bool:
        """Whether the actuators have levels. Either all have, or none."""
        return any(actuator.levels for actuator in self.actuators.values())

    def get_setpoint_span(self, name: str) -> tuple[float, float]:
        """The values that a setpoint channel may take: its trained range, inside its signal's limits."""
        low, high = trained = self.setpoints[name].range
        margin = SETPOINT_MARGIN * compute_width(trained) or self.goals[name].tolerance / 10
        low, high = low - margin, high + margin
        if limit := self.limits.get(name):
            return max(low, limit.inner_range[0]), min(high, limit.inner_range[1])
        return low, high

    @classmethod
    def from_scenario(cls, scenario: Scenario) -> Self:
        order = sort_definitions({name: signal.value for name, signal in scenario.derived.items()})
        derived = {name: scenario.derived[name] for name in order}
        units = {name: goal.unit for name, goal in scenario.goals.items()}
        units |= {name: signal.unit for name, signal in (scenario.sensors | derived).items()}
        for name, unit in list(units.items()):
            units |= {f"{name}.speed": unit and f"{unit}/s", f"{name}.acceleration": unit and f"{unit}/s^2"}
        return cls(
            period=scenario.period,
            sensors={
                name: SensorInfo(
                    unit=s.unit,
                    range=s.range,
                    turn=s.turn,
                    spike=s.spike,
                    frozen=s.frozen,
                    quantized=max(s.resolution[1], s.deadband[1]) > s.noise[0],
                    noise=s.noise[1],
                    resolution=max(s.resolution[1], s.deadband[1]),
                )
                for name, s in scenario.sensors.items()
            },
            derived={
                name: DerivedInfo(value=d.value, unit=d.unit, turn=d.turn) for name, d in derived.items()
            },
            setpoints={
                name: SetpointInfo(unit=units[name], range=span)
                for name, span in scenario.setpoint_ranges.items()
            },
            goals={name: GoalInfo(tolerance=g.tolerance, band=g.band) for name, g in scenario.goals.items()},
            actuators={
                name: ActuatorInfo(
                    unit=a.unit,
                    range=a.range,
                    safe=a.safe,
                    max_rate=a.max_rate,
                    kind=a.kind,
                    max_delay=a.delay[1],
                    levels=a.levels,
                    min_on=a.min_on,
                    min_off=a.min_off,
                    noise=a.noise[1],
                    resolution=max(a.resolution[1], a.deadband[1], a.stiction[1]),
                )
                for name, a in scenario.actuators.items()
            },
            limits=scenario.limits,
        )
