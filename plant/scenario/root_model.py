"""A scenario: everything that the user declares about one control problem."""

from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PrivateAttr

from ..errors import InputError, KeyPath
from ..expressions import Expression
from ..parsing.base_model import Document, SectionModel
from ..parsing.field_types import Duration, Label, Name, Span, compute_width, format_seconds
from .dynamics import Disturbance, Parameter, Plant
from .goals import AcceptanceCriteria, Goal, Limit
from .schedule_options import SeriesOptions
from .series_data import SeriesData
from .signals import Actuator, DerivedSignal, Sensor
from .training_options import ClassicalOptions, StageOptions, TrainingOptions

MAX_INSTRUMENT_DELAY_STEPS = 50_000


class Scenario(SectionModel):
    format: Literal[1] = 1
    """The version of this file's format."""
    name: Label = ""
    """Defaults to the file's name."""
    period: Duration
    """How often the controller runs."""
    episode: Duration | None = None
    """The duration of one simulated episode. Make it several settling times. Fitting does not need it."""
    parameters: dict[Name, Parameter] = {}
    """The plant's numbers, and how far they vary. A number alone is fixed, and a pair is drawn from."""
    plant: Plant
    """Equations, transfer functions, state space, a model file or code."""
    disturbances: dict[Name, Disturbance] = {}
    """Inputs that the controller does not command."""
    series: SeriesOptions | None = None
    """A CSV file that disturbances and setpoints follow. A name alone is shorthand for `file`."""
    actuators: dict[Name, Actuator]
    """What the controller commands."""
    sensors: dict[Name, Sensor]
    """What the controller reads."""
    derived: dict[Name, DerivedSignal] = {}
    """Signals computed from sensors and `GOAL.setpoint`, in the policy and the guard alike. An expression
    alone is shorthand for `value`."""
    goals: dict[Name, Goal] = {}
    """The control objective for a sensor or a derived signal, under its name."""
    costs: dict[Name, Expression] = {}
    """Further terms of the cost, over true values. An actuator's name is its mean delivered value."""
    stores: dict[Name, Expression] = {}
    """The value of the plant's stored material or energy, in cost times seconds."""
    limits: dict[str, Limit] = {}
    """For sensors and derived signals."""
    baseline: ClassicalOptions = ClassicalOptions()
    """The classical controller to beat. By default, the best applicable type is tuned."""
    fallback: ClassicalOptions | None = None
    """The guard's fallback controller, where the baseline cannot recover the plant."""
    stages: tuple[StageOptions, ...] = ()
    """The simulators to train in, lowest fidelity first."""
    training: TrainingOptions = TrainingOptions()
    """The training options, which all have defaults."""
    accept: AcceptanceCriteria = AcceptanceCriteria()
    """Further conditions of acceptance."""
    log: dict[str, Label] = {}
    """Which column of a log holds each signal and the `time`, where the names differ."""

    _document: Document = PrivateAttr()
    _series_data: SeriesData | None = PrivateAttr(None)

    @property
    def document(self) -> Document:
        return self._document

    @property
    def model_path(self) -> Path | None:
        """The plant's model file, FMU or Python file."""
        key = self.plant.file_key
        return self._document.path.parent / getattr(self.plant, key) if key else None

    @property
    def series_path(self) -> Path | None:
        return self._document.path.parent / self.series.file if self.series else None

    @property
    def series_data(self) -> SeriesData | None:
        """The columns and partitions read from `series`."""
        return self._series_data

    @property
    def has_discrete_actuators(self) -> bool:
        """Whether its actuators have `levels`. Either all have, or none."""
        return any(actuator.levels for actuator in self.actuators.values())

    @property
    def episode_step_count(self) -> int:
        """Periods in one episode."""
        if self.episode is None:
            raise self.make_error(("episode",), "is required to simulate: how long one trial lasts")
        return round(self.episode / self.period)

    @property
    def horizon_s(self) -> float:
        """The episode's duration, or 1000 periods if the scenario has no `episode`."""
        return self.episode or 1000 * self.period

    @property
    def actuator_ranges(self) -> list[Span]:
        return [actuator.range for actuator in self.actuators.values()]

    @property
    def input_ranges(self) -> list[Span]:
        """Of the actuators, then the disturbances."""
        return self.actuator_ranges + [disturbance.range for disturbance in self.disturbances.values()]

    @property
    def actuator_spans(self) -> NDArray[np.float64]:
        return np.array([compute_width(actuator.range) for actuator in self.actuators.values()])

    @property
    def sensor_spans(self) -> NDArray[np.float64]:
        return np.array([compute_width(sensor.range) for sensor in self.sensors.values()])

    @property
    def goal_tolerances(self) -> NDArray[np.float64]:
        return np.array([goal.tolerance for goal in self.goals.values()])

    @property
    def setpoint_ranges(self) -> dict[str, Span]:
        """The setpoint channels: one per goal, then each profile's speed and acceleration."""
        channels = {name: goal.setpoint_range for name, goal in self.goals.items()}
        for name, goal in self.goals.items():
            if profile := goal.profile:
                channels[f"{name}.speed"] = (-profile.max_speed, profile.max_speed)
                channels[f"{name}.acceleration"] = (-profile.max_acceleration, profile.max_acceleration)
        return channels

    def is_disturbance_sensor(self, sensor: str) -> bool:
        """Whether `sensor` reads a disturbance, directly or through definitions that use no actuator."""
        names = self.sensors[sensor].reads.names
        reached, pending = set(), set(names)
        while pending:
            reached.add(name := pending.pop())
            pending |= self.plant.define[name].names - reached if name in self.plant.define else set()
        dependencies = reached if reached.isdisjoint({*self.actuators, *self.plant.loops}) else names
        return not dependencies.isdisjoint(self.disturbances)

    def require_goals(self) -> None:
        """Fitting needs neither goals nor an episode; control needs both."""
        if not self.goals:
            raise self.make_error(
                ("goals",), "is required to control the plant: at least one sensor with a setpoint"
            )
        _ = self.episode_step_count

    def require_bounded_delays(self, step_s: float) -> None:
        """Each step of an instrument's delay takes memory in every simulated plant."""
        for section in ("actuators", "sensors"):
            for name, signal in getattr(self, section).items():
                for keys, bounds in ((("delay",), signal.delay), (("fit", "delay"), signal.fit.delay)):
                    if bounds and bounds[1] / step_s > MAX_INSTRUMENT_DELAY_STEPS:
                        limit = f"{MAX_INSTRUMENT_DELAY_STEPS:,} steps of {format_seconds(step_s)}"
                        raise self.make_error(
                            (section, name, *keys),
                            f"{format_seconds(bounds[1])} is more than the limit of {limit}; "
                            "check its unit, or use a longer period or step",
                        )

    def make_error(self, path: KeyPath, message: str) -> InputError:
        return self._document.make_error(path, message)
