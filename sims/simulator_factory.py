"""Selects and creates the back ends that `plant/scenario/simulator_registry.py` lists."""

from pkgutil import resolve_name
from typing import Any

from ..plant.errors import InputError, format_unknown_name
from ..plant.scenario.root_model import Scenario
from ..plant.scenario.simulator_registry import SIMULATORS
from .simulator import Physics
from .simulator_backend import SimulatorBackend


def get_backend(name: str) -> SimulatorBackend[Any]:
    if name not in SIMULATORS:
        raise InputError(format_unknown_name("simulator", name, SIMULATORS))
    backend: SimulatorBackend[Any] = resolve_name(SIMULATORS[name].class_path)()
    return backend


def list_simulators(scenario: Scenario) -> list[str]:
    """The names of the back ends that support the scenario's plant, from least to most accurate."""
    if names := [name for name, entry in SIMULATORS.items() if entry.supports_plant(scenario.plant)]:
        return names
    raise scenario.make_error(("plant",), f"no simulator supports this plant; tried {', '.join(SIMULATORS)}")


def select_derivative_simulator(scenario: Scenario, *preferred: str) -> str:
    """The first back end that supports derivatives, among `preferred` and then all of the plant's."""
    for name in (*preferred, *list_simulators(scenario)):
        if get_backend(name).supports_derivatives:
            return name
    message = "no simulator of this plant supports derivatives, which tuning needs"
    raise scenario.make_error(("plant",), message)


def compile_physics(scenario: Scenario, real_instruments: bool = True) -> Physics:
    physics: Physics = get_backend(list_simulators(scenario)[-1]).compile_physics(scenario, real_instruments)
    return physics
