"""The values of a stage's `simulator`. Entries name their code, so validating a scenario imports none."""

from collections.abc import Callable
from typing import NamedTuple

from .dynamics import Plant


class BackendEntry(NamedTuple):
    class_path: str  # MODULE:CLASS. It is imported on first use, because engines are slow to import.
    supports_plant: Callable[[Plant], object]


# From least to most accurate: of those that support a plant, rough stages default to the first, and the last
# stage to the last.
SIMULATORS = {
    "equations": BackendEntry("bumpless.sims.equation_backend:EquationBackend", lambda plant: plant.rates),
    "pybullet": BackendEntry("bumpless.sims.multibody.backends:PybulletBackend", lambda plant: plant.model),
    "mujoco": BackendEntry("bumpless.sims.multibody.backends:MujocoBackend", lambda plant: plant.model),
    "fmu": BackendEntry("bumpless.sims.external.fmu:FmuBackend", lambda plant: plant.code_kind == "fmu"),
    "python": BackendEntry(
        "bumpless.sims.external.python_instances:PythonBackend", lambda plant: plant.code_kind == "python"
    ),
    "gymnasium": BackendEntry(
        "bumpless.sims.external.python_instances:GymnasiumBackend",
        lambda plant: plant.code_kind == "gymnasium",
    ),
}
