"""What a mechanism needs of a physics engine: joints moved by `ctrl` values and by efforts."""

from typing import Any, NamedTuple, Protocol

import mujoco
import numpy as np

from ..simulator import Doubles, Ids

RIGID_IMPEDANCE = mujoco.mjMAXIMP  # The `solimp` of MuJoCo's hardest constraint.

MODEL_FIELDS = {
    "mass": "body_mass",
    "friction": "dof_frictionloss",
    "damping": "dof_damping",
    "stiffness": "jnt_stiffness",
    "armature": "dof_armature",
}


class ModelQuantity(NamedTuple):
    """One OBJECT.FIELD of a compiled model."""

    owner: str  # joint, body or site
    index: int  # type: ignore[assignment]
    field: str
    unit: str = ""
    uses: str = ""  # Any of: read, start, drive, parameter.

    def get_value(self, model: Any) -> float:
        return float(getattr(model, MODEL_FIELDS[self.field])[self.index])


class Engine(Protocol):
    joints: Doubles  # [plants, positions then velocities], current after every call.
    actuator_efforts: Doubles  # [plants, joints]: the mean of the model's actuators over the last call.

    def read_internal_state(self) -> Doubles:
        """[plants, the columns of `InternalState`]"""

    def set_quantity(self, ids: Ids, quantity: ModelQuantity, values: Doubles) -> None:
        """A mass takes effect at the next `set_state`, the others at once."""

    def set_actuator_power(self, ids: Ids, actuator: int, is_powered: bool) -> None:
        """An unpowered servo exerts no force."""

    def set_state(self, ids: Ids, joints: Doubles, internal: Doubles, ctrl: Doubles) -> None:
        """NaN entries of `internal` start at their steady state under `ctrl`."""

    def advance_substeps(self, channels: Doubles, substeps: int) -> None:
        """`channels`: [plants, substeps or 1, `ctrl` then efforts]. A failed plant reads NaN or huge."""


def compute_inverse_inertia(model: Any) -> Doubles:
    """The inverse of the mass matrix in the model's reference pose."""
    data, inverse = mujoco.MjData(model), np.zeros((model.nv, model.nv))
    mujoco.mj_forward(model, data)
    mujoco.mj_solveM(model, data, inverse, np.eye(model.nv))
    return inverse


def scale_inertia(model: Any, body: int, mass: Doubles) -> Doubles:
    """A link's inertia scales with its mass. A frame that has none carries a point mass."""
    ratio = mass / (model.body_mass[body] or np.inf)
    return np.outer(ratio, model.body_inertia[body])
