"""Routes a scenario's actuators and disturbances to an engine's channels: `ctrl`, then joint efforts."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...plant.errors import KeyPath
from ...plant.parsing.field_types import Span
from ...plant.scenario.dynamics import Drive
from ...plant.scenario.root_model import Scenario
from .drives import DriveBinding
from .engine import ModelQuantity
from .model_actuators import (
    ActuatorControl,
    get_actuator_name,
    get_joint_effort_range,
    intersect_ranges,
    list_controls,
)
from .model_file import read_speed_limits

# Fraction by which a range may exceed a limit without a note, so that a rounded value raises none.
_LIMIT_TOLERANCE = 1e-3


class InputRouting:
    """An effort goes through the joint's motor if the model has one, and to the joint directly otherwise."""

    def __init__(self, scenario: Scenario, model: Any, joint_names: list[str]) -> None:
        self._scenario, self._model, self._joint_names = scenario, model, joint_names
        self._controls = list_controls(model)
        self._notes: list[str] = []
        input_count = len(scenario.actuators) + len(scenario.disturbances)
        self.to_channels = np.zeros((input_count, model.nu + model.nv))
        self.to_loads = np.zeros((input_count, model.nv))  # Disturbance efforts, which no rating limits.
        self.effort_ranges = np.array([get_joint_effort_range(model, joint) for joint in range(model.nv)]).T
        self.speed_limits = read_speed_limits(scenario, model)
        self.brakes = np.zeros(model.nv)
        self.drives: list[DriveBinding] = []
        self.commanded: list[ActuatorControl] = []
        self.replaced_actuators: set[int] = set()

    def bind_input(self, path: KeyPath, column: int, quantity: ModelQuantity, scale: float) -> None:
        """`path` is the signal's section and name, and `scale` converts its unit to SI."""
        section, name = map(str, path)
        signal, joint, field = getattr(self._scenario, section)[name], quantity.index, quantity.field
        if field == "effort" and section == "disturbances":
            self.to_loads[column, joint] = scale
            return
        self.brakes[joint] += (getattr(signal, "brake", None) or 0.0) * (scale if field == "effort" else 1)
        declared = self._scenario.plant.joints.get(self._model.joint(joint).name)
        if field == "effort":
            channel, gain, limits = self._select_effort_channel(joint)
            self.to_channels[column, channel] = scale * gain
        elif declared and declared.drive:
            limits = self._bind_drive(path, column, quantity, scale, declared.drive)
        else:
            control = self._assign_servo(path, quantity)
            self.to_channels[column, control.ctrl_index] = scale * control.ctrl_per_unit
            limits = control.command_range
        self._check_range(f"{section}.{name}.range", signal.range, limits, scale, quantity)

    def list_notes(self) -> Iterator[str]:
        """Notes on inputs that the model limits, disables or overrides."""
        yield from self._notes
        model, recognized = self._model, {control.actuator_index for control in self._controls}
        for control in self.commanded:
            if not control.is_enabled:
                name = get_actuator_name(model, control.actuator_index)
                yield f"the model's options disable its actuator {name}, so commanding it has no effect"
        for actuator in range(model.nactuator):
            name = get_actuator_name(model, actuator)
            if actuator in self.replaced_actuators:
                yield f"the scenario's effort command or drive replaces the model's servo {name}"
            elif actuator not in recognized and model.actuator_ctrlnum[actuator]:
                yield (
                    f"the model's actuator {name} takes no position, velocity or effort of one joint, "
                    "so it runs with a `ctrl` of 0"
                )

    def list_servos(self, joint: int) -> list[int]:
        """The indices of the actuators that feed back the joint's position or velocity."""
        controls = [control for control in self._controls if control.joint_index == joint]
        return sorted({control.actuator_index for control in controls if control.field != "effort"})

    def _list_candidates(self, joint: int, field: str) -> list[ActuatorControl]:
        """The best first: enabled, then not yet commanded."""
        matches = [item for item in self._controls if (item.joint_index, item.field) == (joint, field)]
        return sorted(matches, key=lambda control: (not control.is_enabled, control in self.commanded))

    def _select_effort_channel(self, joint: int) -> tuple[int, float, Span]:
        """The channel, its value per SI effort, and the efforts that it can deliver."""
        limits = get_joint_effort_range(self._model, joint)
        if not (motors := self._list_candidates(joint, "effort")):
            self.replaced_actuators.update(self.list_servos(joint))
            return self._model.nu + joint, 1.0, limits
        motor = motors[0]
        self.commanded.append(motor)
        return motor.ctrl_index, motor.ctrl_per_unit, intersect_ranges(limits, motor.command_range)

    def _assign_servo(self, path: KeyPath, quantity: ModelQuantity) -> ActuatorControl:
        candidates = self._list_candidates(quantity.index, quantity.field)
        if free := [control for control in candidates if control not in self.commanded]:
            self.commanded.append(free[0])
            return free[0]
        joint_name = self._model.joint(quantity.index).name or self._joint_names[quantity.index]
        required_key = f"plant.joints.{joint_name}: {{drive: {{bandwidth: HZ, max_effort: EFFORT}}}}"
        raise self._scenario.make_error(
            (*path, "drives"),
            f"a {quantity.field} command needs `{required_key}`, or a {quantity.field} actuator of its own "
            "on that joint in the model",
        )

    def _bind_drive(
        self, path: KeyPath, column: int, quantity: ModelQuantity, scale: float, drive: Drive
    ) -> Span:
        """Returns the commands that the drive can follow."""
        joint, joint_name = quantity.index, self._model.joint(quantity.index).name
        if any(binding.joint == joint for binding in self.drives):
            message = f"the drive of {joint_name} already has a command"
            raise self._scenario.make_error((*path, "drives"), message)
        channel, gain, limits = self._select_effort_channel(joint)
        commanded_actuators = {control.actuator_index for control in self.commanded}
        self.replaced_actuators |= set(self.list_servos(joint)) - commanded_actuators
        efforts = -drive.max_effort, drive.max_effort
        effort = quantity._replace(field="effort")
        self._check_range(f"plant.joints.{joint_name}.drive.max_effort", efforts, limits, 1.0, effort)
        efforts, speed = intersect_ranges(efforts, limits), float(self.speed_limits[joint])
        self.drives.append(
            DriveBinding(column, joint, scale, quantity.field, drive.bandwidth, efforts, speed, channel, gain)
        )
        return (-speed, speed) if quantity.field == "velocity" else (-math.inf, math.inf)

    def _check_range(
        self, key: str, requested: Span, limits: Span, scale: float, quantity: ModelQuantity
    ) -> None:
        """`requested` times `scale` is in SI units, as `limits` is."""
        low, high = (limit / scale for limit in limits)
        tolerance = _LIMIT_TOLERANCE * max(map(abs, requested))
        if requested[0] < low - tolerance or requested[1] > high + tolerance:
            name = f"{self._joint_names[quantity.index]}.{quantity.field}"
            self._notes.append(f"{key} exceeds the model's limit on {name}, which holds: [{low:g}, {high:g}]")
