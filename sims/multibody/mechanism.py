"""A plant given as a model file: binds the scenario's OBJECT.FIELD names to the compiled model."""

import math
from collections.abc import Callable, Iterator

import mujoco

from ...plant.errors import KeyPath, format_unknown_name
from ...plant.scenario.dynamics import StartValue
from ...plant.scenario.root_model import Scenario
from ...plant.scenario.validation import iter_output_expressions
from ...plant.units import get_conversion
from ..simulator import Physics, Simulator, Timing
from .drives import Drives
from .engine import Engine, ModelQuantity
from .input_routing import InputRouting
from .mechanism_simulator import MechanismSimulator
from .model_file import compile_model
from .model_names import list_object_names
from .mujoco_engine import MujocoEngine
from .mujoco_state import InternalState
from .pybullet_engine import PybulletEngine

# The unit for a hinge, the unit for a slide, and what a scenario may do with the field.
_JOINT_FIELDS = {
    "position": ("rad", "m", "read start drive"),
    "velocity": ("rad/s", "m/s", "read start drive"),
    "effort": ("N*m", "N", "read drive"),
    "friction": ("N*m", "N", "parameter"),
    "damping": ("N*m*s/rad", "N*s/m", "parameter"),
    "stiffness": ("N*m/rad", "N/m", "parameter"),
    "armature": ("kg*m^2", "kg", "parameter"),
}


class Mechanism(Physics):
    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self.model = scenario, compile_model(scenario)
        self.joint_names = list_object_names(self.model, "joint")
        self._quantities = dict(self._list_quantities())
        self._fields: dict[int, tuple[ModelQuantity, float]] = {}
        super().__init__(scenario, self._bind_parameters())
        for name, (low, _) in self.bounds.items():
            if "." in name and low < 0:
                raise scenario.make_error(("parameters", name), "cannot be negative")
        self.routing = self._bind_inputs()
        self.notes = list(self.routing.list_notes())
        self.internal_state_names = InternalState(self.model, scenario.period).names
        self.starts = self._bind_starts()
        definitions = [(("plant", "define", name), value) for name, value in scenario.plant.define.items()]
        for path, expression in (*iter_output_expressions(scenario), *definitions):
            for name in sorted(expression.names):
                if "." in name and name not in (*self.nominal, *self.variables):
                    self._find_quantity(path, name, "read")
                    self.variables.append(name)

    def get_unit(self, name: str) -> str:
        return quantity.unit if (quantity := self._quantities.get(name)) and "read" in quantity.uses else ""

    def get_si_unit(self, name: str) -> str:
        """Of any model quantity, a parameter included."""
        return self._quantities[name].unit if name in self._quantities else ""

    def create_simulator(
        self, create_engine: "EngineFactory", plant_count: int, timing: Timing, smooth: bool = False
    ) -> Simulator:
        drives = Drives(self.model, self.routing.drives, plant_count, timing.step_s)
        engine = create_engine(self, plant_count, timing.step_s / drives.substeps, smooth)
        reads = [self._quantities[name] for name in self.variables]
        return MechanismSimulator(self.model, engine, drives, self.routing, self._fields, reads, timing)

    def create_pybullet_engine(self, plant_count: int, step_s: float, smooth: bool) -> Engine:
        return PybulletEngine(self.model, plant_count, step_s, self.routing.commanded)

    def create_mujoco_engine(self, plant_count: int, step_s: float, smooth: bool) -> Engine:
        model = self.model
        if model.actuator_delay.any() and step_s < model.opt.timestep:
            model = compile_model(self._scenario, step_s)
        reads_efforts = any(self._quantities[name].field == "effort" for name in self.variables)
        return MujocoEngine(model, plant_count, step_s, self._scenario.period, reads_efforts, smooth)

    def _list_quantities(self) -> Iterator[tuple[str, ModelQuantity]]:
        for index, name in enumerate(self.joint_names):
            is_rotary = self.model.jnt_type[index] == mujoco.mjtJoint.mjJNT_HINGE.value
            for field, (rotary_unit, linear_unit, uses) in _JOINT_FIELDS.items():
                unit = rotary_unit if is_rotary else linear_unit
                yield f"{name}.{field}", ModelQuantity("joint", index, field, unit, uses)
        for owner in ("site", "body"):
            for index, name in enumerate(list_object_names(self.model, owner)):
                for axis in "xyz" if name else "":
                    yield f"{name}.{axis}", ModelQuantity(owner, index, axis, "m", "read")
                if name and owner == "body" and index:
                    yield f"{name}.mass", ModelQuantity(owner, index, "mass", "kg", "parameter")

    def _find_quantity(self, path: KeyPath, name: str, use: str) -> ModelQuantity:
        choices = [candidate for candidate, quantity in self._quantities.items() if use in quantity.uses]
        if name in choices:
            return self._quantities[name]
        message = format_unknown_name("model quantity", name, choices)
        if use == "read" and name in self._quantities:
            message = f"list {name} under `parameters` to use it in an expression"
        raise self._scenario.make_error(path, message)

    def _compute_si_scale(self, path: KeyPath, unit: str, quantity: ModelQuantity) -> float:
        try:
            return get_conversion(unit, quantity.unit)[0]
        except ValueError as error:
            raise self._scenario.make_error((*path, "unit"), str(error)) from None

    def _bind_parameters(self) -> dict[str, float]:
        """Returns the file's value of each parameter that is a model quantity, in the parameter's unit."""
        values = {}
        for column, (name, parameter) in enumerate(self._scenario.parameters.items()):
            if "." in name:
                quantity = self._find_quantity(("parameters", name), name, "parameter")
                scale = self._compute_si_scale(("parameters", name), parameter.unit, quantity)
                self._fields[column], values[name] = (quantity, scale), quantity.get_value(self.model) / scale
        return values

    def _bind_inputs(self) -> InputRouting:
        scenario = self._scenario
        routing = InputRouting(scenario, self.model, self.joint_names)
        for column, (name, signal) in enumerate((scenario.actuators | scenario.disturbances).items()):
            path = ("actuators" if name in scenario.actuators else "disturbances", name)
            quantity = self._find_quantity((*path, "drives"), signal.drives or "", "drive")
            routing.bind_input(path, column, quantity, self._compute_si_scale(path, signal.unit, quantity))
        return routing

    def _bind_starts(self) -> dict[str, StartValue]:
        joints = self.joint_names
        positions = zip(joints, self.model.qpos0.tolist(), strict=True)
        starts: dict[str, StartValue] = {f"{name}.position": (value, value) for name, value in positions}
        starts |= {f"{name}.velocity": (0.0, 0.0) for name in joints}
        holding_names = [f"{joints[drive.joint]}.holding_effort" for drive in self.routing.drives]
        starts |= dict.fromkeys([*holding_names, *self.internal_state_names], (math.nan, math.nan))
        for name, start in self._scenario.plant.start_values.items():
            path = ("plant", "start", name)
            quantity = self._find_quantity(path, name, "start")
            if isinstance(start, tuple) and quantity.field == "position":
                self._require_within_travel(path, quantity, start)
            starts[name] = start
        return starts

    def _require_within_travel(self, path: KeyPath, joint: ModelQuantity, start: tuple[float, float]) -> None:
        low, high = self.model.jnt_range[joint.index]
        tolerance = 0.01 * (high - low)
        is_within = low - tolerance <= start[0] <= start[1] <= high + tolerance
        if self.model.jnt_limited[joint.index] and not is_within:
            unit = "deg" if joint.unit == "rad" else "mm"
            converted = ", ".join(f"{value * get_conversion(unit, joint.unit)[0]:.4g}" for value in start)
            raise self._scenario.make_error(
                path,
                f"is outside the joint's travel of [{low:.4g}, {high:.4g}] {joint.unit}. Every start is in "
                f"SI units, whatever the sensors' are; if you meant {unit}, write [{converted}]",
            )


# Takes the mechanism, `plant_count`, `step_s` and `smooth`.
EngineFactory = Callable[[Mechanism, int, float, bool], Engine]
MUJOCO, PYBULLET = Mechanism.create_mujoco_engine, Mechanism.create_pybullet_engine
