"""An FMI 2 or 3 co-simulation unit as a plant, through FMPy."""

import io
import math
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import fmpy
import numpy as np
from fmpy.fmi1 import FMICallException

from ...plant.errors import InputError, KeyPath, format_unknown_name
from ...plant.parsing.field_types import format_seconds
from ...plant.scenario.root_model import Scenario
from ...plant.units import get_conversion
from ..stage import SimulationStage
from .external_model import ExternalBackend, ExternalPhysics
from .instances import ColumnNames, InstanceFactory

_FLOAT_TYPES = ("Real", "Float64")


def read_description(path: Path) -> Any:
    """Runs none of the FMU's code. Raises ValueError for an unreadable or unsupported file."""
    try:
        description = fmpy.read_model_description(path, validate=False)
    except Exception as error:  # FMPy raises plain Exceptions, and those of zipfile and lxml.
        raise ValueError(f"cannot read it as an FMU: {error}") from None
    if description.fmiVersion.startswith("1") or not description.coSimulation:
        raise ValueError("export it for co-simulation, with FMI 2 or 3")
    _read_relative_quantities(path, description)
    return description


def _read_relative_quantities(path: Path, description: Any) -> None:
    """FMPy reads `relativeQuantity` on declared types, but drops it on variables."""
    with zipfile.ZipFile(path) as archive, archive.open("modelDescription.xml") as file:
        root = ElementTree.parse(file)
        elements = {element.get("name"): element for element in root.iterfind("ModelVariables/*")}
    for variable in description.modelVariables:
        for element in elements[variable.name].iter():  # FMI 2 has it on a child element.
            if "relativeQuantity" in element.attrib:
                variable.relativeQuantity = element.get("relativeQuantity") in ("true", "1")


def index_scalar_variables(description: Any) -> dict[str, Any]:
    variables = description.modelVariables
    return {item.name: item for item in variables if item.type in _FLOAT_TYPES and not item.dimensions}


def is_settable(variable: Any) -> bool:
    return variable.variability != "constant" and variable.start is not None


def get_variable_unit(variable: Any) -> str:
    return str(variable.unit or getattr(variable.declaredType, "unit", "") or "")


def is_relative(variable: Any) -> bool:
    """Whether it is a difference, which takes no unit offset. The variable overrides its declared type."""
    if variable.relativeQuantity is not None:
        return bool(variable.relativeQuantity)
    return bool(getattr(variable.declaredType, "relativeQuantity", False))


def get_fixed_step(description: Any) -> float | None:
    """The FMU's fixed step in seconds, if it declares one."""
    interface = description.coSimulation
    step = interface.fixedInternalStepSize
    if not step and not interface.canHandleVariableCommunicationStepSize:
        step = getattr(description.defaultExperiment, "stepSize", None)
    return float(step or 0) or None


def _make_step_error(scenario: Scenario, path: KeyPath, step_s: float) -> InputError:
    return scenario.make_error(path, f"must be a multiple of the FMU's fixed step, {format_seconds(step_s)}")


class _ExtractedArchive:
    """A temporary directory that is deleted when no instance refers to it."""

    def __init__(self, content: bytes) -> None:
        self.directory = tempfile.mkdtemp(prefix="bumpless-fmu-")
        weakref.finalize(self, shutil.rmtree, self.directory, ignore_errors=True)
        fmpy.extract(io.BytesIO(content), self.directory)


_get_shared_archive = lru_cache(maxsize=4)(_ExtractedArchive)


class FmuBackend(ExternalBackend):
    def load_factory(self, scenario: Scenario, names: ColumnNames) -> InstanceFactory:
        path = scenario.model_path
        assert path
        description, content = read_description(path), path.read_bytes()
        if fmpy.platform not in (platforms := fmpy.supported_platforms(path)):
            raise ValueError(f"it has no binary for {fmpy.platform}, only: {', '.join(platforms)}")
        fixed_step = get_fixed_step(description)
        calls_per_period = scenario.period / (fixed_step or scenario.period)
        if fixed_step and not math.isclose(calls_per_period, round(calls_per_period), rel_tol=1e-6):
            raise _make_step_error(scenario, ("period",), fixed_step)
        binding = _VariableBinding(scenario, index_scalar_variables(description), names)
        # Such an FMU keeps its state in globals, so each plant loads its own copy of the library.
        is_single_instance = description.coSimulation.canBeInstantiatedOnlyOncePerProcess
        unpack = _ExtractedArchive if is_single_instance else _get_shared_archive
        return InstanceFactory(lambda: _FmuInstance(unpack(content), description, binding), binding.notes)

    def resolve_stage(
        self, scenario: Scenario, physics: ExternalPhysics, stage: SimulationStage, is_rough: bool
    ) -> SimulationStage:
        """Rounds a default step to a multiple of the FMU's fixed step that divides the period."""
        stage = super().resolve_stage(scenario, physics, stage, is_rough)
        assert scenario.model_path
        if not (fixed_step := get_fixed_step(read_description(scenario.model_path))):
            return stage
        per_period = round(scenario.period / fixed_step)
        longest = max(1, math.floor(stage.step_s / fixed_step + 1e-6))
        multiple = next(count for count in range(longest, 0, -1) if per_period % count == 0)
        if stage.declared.step and not math.isclose(multiple * fixed_step, stage.step_s, rel_tol=1e-6):
            raise _make_step_error(scenario, (*stage.key_path, "step"), fixed_step)
        return replace(stage, step_s=scenario.period / (per_period // multiple))

    def select_design_step(self, scenario: Scenario, last_stage: SimulationStage) -> float:
        return last_stage.step_s  # Another step might not be a multiple of the fixed step.


class _VariableBinding:
    """Maps the scenario's names to value references, with conversions to the FMU's units."""

    def __init__(self, scenario: Scenario, variables: dict[str, Any], names: ColumnNames) -> None:
        self._scenario, self._variables = scenario, variables
        self.notes: list[str] = []
        inputs = [name for name, variable in variables.items() if variable.causality == "input"]
        settable = [name for name, variable in variables.items() if is_settable(variable)]
        self.inputs = [*self._bind_section("actuators", scenario.actuators, inputs, ())]
        self.inputs += self._bind_section("disturbances", scenario.disturbances, inputs, ())
        self.starts = [*self._bind_section("parameters", scenario.parameters, settable, names.optional)]
        self.starts += self._bind_section("plant.states", scenario.plant.states, settable, names.optional)
        read_names = map(self._get_fmu_name, (*names.states, *names.variables))
        self.references = {name: variables[name].valueReference for name in read_names if name in variables}
        # States are set in the FMU's units, so they are converted back when they are read.
        self.state_conversions = {
            self._get_fmu_name(name): self._resolve_conversion(("plant", "states", name), state.unit, name)
            for name, state in scenario.plant.states.items()
            if self._get_fmu_name(name) in variables
        }
        for name, sensor in scenario.sensors.items():
            for source in sensor.reads.names & set(names.variables):
                if self._get_fmu_name(source) not in variables:
                    message = format_unknown_name("FMU variable", source, variables)
                    raise scenario.make_error(("sensors", name, "reads"), message)
                if sensor.reads.term == source and sensor.unit:
                    self._require_unit(("sensors", name), sensor.unit, source)

    def _require_unit(self, path: KeyPath, unit: str, name: str) -> None:
        """Raises unless the instance reports the variable `name` in `unit`."""
        fmu_name, state = self._get_fmu_name(name), self._scenario.plant.states.get(name)
        delivered = self.state_conversions.get(fmu_name, (1, 0))
        if not np.allclose(self._resolve_conversion(path, unit, name), delivered, atol=0):
            source = f"the FMU gives {name} in {get_variable_unit(self._variables[fmu_name])}"
            if state and state.unit:
                source = f"the state {name} is in {state.unit}"
            message = f"{source}; use that unit, or convert it in `reads`"
            raise self._scenario.make_error((*path, "unit"), message)

    def _get_fmu_name(self, name: str) -> str:
        return self._scenario.plant.names.get(name, name)

    def _resolve_conversion(self, path: KeyPath, unit: str, name: str) -> tuple[float, float]:
        variable = self._variables[self._get_fmu_name(name)]
        unit = unit.removeprefix("delta_") if is_relative(variable) else unit
        try:
            scale, offset = get_conversion(unit, get_variable_unit(variable))
        except ValueError as error:
            message = f"{error}; leave the unit out to take the FMU's"
            raise self._scenario.make_error((*path, "unit"), message) from None
        return scale, 0.0 if is_relative(variable) else offset

    def _bind_section(
        self, section: str, declared: dict[str, Any], choices: list[str], optional: Sequence[str]
    ) -> Iterator[tuple[str, int, float, float]]:
        for name, signal in declared.items():
            path, fmu_name = (*section.split("."), name), self._get_fmu_name(name)
            if fmu_name in choices:
                scale, offset = self._resolve_conversion(path, signal.unit, name)
                yield fmu_name, self._variables[fmu_name].valueReference, scale, offset
            elif name not in optional:
                kind = "settable FMU variable" if optional else "FMU input"
                message = f"{format_unknown_name(kind, fmu_name, choices)}. `plant.names` can rename it"
                raise self._scenario.make_error(path, message)
            elif self._scenario.plant.rates and (section == "plant.states" or signal.vary or signal.fit):
                self.notes += [f"the FMU has no {fmu_name} that can be set, so it affects only the equations"]


class _FmuInstance:
    def __init__(self, archive: _ExtractedArchive, description: Any, binding: _VariableBinding) -> None:
        self._archive, self._binding = archive, binding
        self._fmu = fmu = fmpy.instantiate_fmu(archive.directory, description, "CoSimulation")
        weakref.finalize(self, fmu.freeInstance)
        self._is_fmi2 = description.fmiVersion.startswith("2")
        self._set = fmu.setReal if self._is_fmi2 else fmu.setFloat64
        self._get = fmu.getReal if self._is_fmi2 else fmu.getFloat64
        self._fixed_step = get_fixed_step(description)
        self._time_s, self._is_initialized = 0.0, False
        self._elapsed_s = 0.0  # Ahead of `_time_s` by less than one fixed step.

    def reset(self, values: dict[str, float]) -> None:
        fmu = self._fmu
        if self._is_initialized:
            fmu.reset()
        self._time_s, self._elapsed_s, self._is_initialized = 0.0, 0.0, True
        if self._is_fmi2:
            fmu.setupExperiment()
        self._write_values(self._binding.starts + self._binding.inputs, values)
        fmu.enterInitializationMode()
        fmu.exitInitializationMode()

    def step(self, inputs: dict[str, float], seconds: float) -> None:
        self._elapsed_s += seconds
        step_s = self._fixed_step or seconds
        try:
            self._write_values(self._binding.inputs, inputs)
            for _ in range(math.floor((self._elapsed_s - self._time_s) / step_s + 0.01)):
                outcome = self._fmu.doStep(self._time_s, step_s)
                if outcome and outcome[1]:  # The FMU requests termination.
                    raise FloatingPointError
                self._time_s += step_s
        except FMICallException as error:
            raise FloatingPointError from error

    def read(self) -> dict[str, float]:
        references = self._binding.references
        values = dict(zip(references, self._get(list(references.values())), strict=True))
        for name, (scale, offset) in self._binding.state_conversions.items():
            values[name] = (values[name] - offset) / scale
        return values

    def _write_values(self, bound: list[tuple[str, int, float, float]], values: dict[str, float]) -> None:
        references = [reference for _, reference, _, _ in bound]
        self._set(references, [values[name] * scale + offset for name, _, scale, offset in bound])
