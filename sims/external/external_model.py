"""The physics of a plant that is code, alone or with approximate `rates`, and the base of its back ends."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...plant.code_permission import ALLOW_CODE_VARIABLE, is_code_allowed
from ...plant.expressions import CONSTANTS
from ...plant.scenario.root_model import Scenario
from ...plant.scenario.validation import iter_output_expressions, map_plant_names
from ..closed_loop.equations import EquationPhysics
from ..closed_loop.random_streams import RandomStreams
from ..closed_loop.randomization import sample_episodes
from ..equation_backend import count_converged_substeps
from ..simulator import Physics, Simulator, Timing
from ..simulator_backend import SimulatorBackend
from ..stage import SimulationStage
from .instances import ColumnNames, InstanceFactory, InstanceSimulator, translate_code_errors

_TRIAL_PLANT_COUNT, _TRIAL_PERIODS = 4, 4
_FINE_SUBSTEPS = 4

FactoryLoader = Callable[[Scenario, ColumnNames], InstanceFactory]


class CodeWithEquations(EquationPhysics):
    """Derivatives come from the equations, so the code may have state that cannot be read or set."""

    def __init__(self, scenario: Scenario, real_instruments: bool, load_factory: FactoryLoader) -> None:
        super().__init__(scenario, real_instruments)
        delay_variables = [name for name in self.variables if name.startswith(tuple(self.delays))]
        optional = [*self.nominal, *self.starts, *delay_variables]
        self.code = _LoadedCode(scenario, self, optional, load_factory)


class CodePhysics(Physics):
    def __init__(self, scenario: Scenario, load_factory: FactoryLoader) -> None:
        super().__init__(scenario)
        expressions = [expression for _, expression in iter_output_expressions(scenario)]
        used = {
            name for expression in (*expressions, *self.definitions.values()) for name in expression.names
        }
        self.variables = sorted(used - ({*map_plant_names(scenario), *CONSTANTS} - self.starts.keys()))
        used |= {name for start in self.starts.values() for name in getattr(start, "names", ())}
        self.code = _LoadedCode(scenario, self, [name for name in self.nominal if name in used], load_factory)

    def require_complete_state(self, timing: Timing) -> None:
        """Finite differences need a plant that is reset to its reported state to continue identically."""
        scenario, streams, count = self._scenario, RandomStreams(0), _TRIAL_PLANT_COUNT
        episodes = sample_episodes(scenario, self, streams, count, randomize=True)
        original, restarted = (self.code.create_simulator(count, timing) for _ in range(2))
        episodes.reset_simulator(original)
        commands = episodes.inputs[:, : len(scenario.actuators)]
        outputs = [np.hstack([original.state, original.read()])]
        for _ in range(_TRIAL_PERIODS):
            commands[:] = streams.sample_uniform(count, scenario.actuator_ranges)
            episodes._replace(state=original.state).reset_simulator(restarted)
            for simulator in (original, restarted):
                simulator.step(episodes.inputs[:, None])
            outputs.append(np.hstack([original.state, original.read()]))
        mismatch = np.abs(np.hstack([restarted.state, restarted.read()]) - outputs[-1])[~original.diverged]
        if (mismatch > 0.01 * np.abs(np.diff(outputs, axis=0)).max(axis=(0, 1)) + 1e-12).any():
            raise scenario.make_error(
                ("plant", "states"),
                f"{scenario.plant.code} does not repeat itself when restarted from these states, "
                "and tuning needs that. List all of its states and take its noise out, "
                "or add rough `rates` for tuning to use",
            )


ExternalPhysics = CodePhysics | CodeWithEquations


class _LoadedCode:
    def __init__(
        self, scenario: Scenario, physics: Physics, optional: list[str], load: FactoryLoader
    ) -> None:
        self._scenario, inputs = scenario, [*scenario.actuators, *scenario.disturbances]
        self._names = ColumnNames([*physics.nominal], [*physics.starts], inputs, physics.variables, optional)
        with translate_code_errors(scenario):
            self.factory = load(scenario, self._names)

    def create_simulator(self, plant_count: int, timing: Timing) -> Simulator:
        return InstanceSimulator(self._scenario, self.factory, self._names, plant_count, timing)


class ExternalBackend(SimulatorBackend[ExternalPhysics]):
    @abstractmethod
    def load_factory(self, scenario: Scenario, names: ColumnNames) -> InstanceFactory: ...

    def compile_physics(self, scenario: Scenario, real_instruments: bool) -> ExternalPhysics:
        if not is_code_allowed():
            raise scenario.make_error(
                ("plant", "code"),
                f"{scenario.plant.code} is code, which would run with all your rights. "
                f"If you trust it, add --allow-code (or set {ALLOW_CODE_VARIABLE}=1)",
            )
        if (path := scenario.model_path) and not path.is_file():
            raise scenario.make_error(("plant", "code"), f"no such file: {path}")
        if scenario.plant.rates:
            return CodeWithEquations(scenario, real_instruments, self.load_factory)
        return CodePhysics(scenario, self.load_factory)

    def create_simulator(
        self, physics: ExternalPhysics, plant_count: int, timing: Timing, smooth: bool = False
    ) -> Simulator:
        if smooth:
            if isinstance(physics, EquationPhysics):
                return physics.create_simulator(plant_count, timing, smooth)
            physics.require_complete_state(timing)
        return physics.code.create_simulator(plant_count, timing)

    def resolve_stage(
        self, scenario: Scenario, physics: ExternalPhysics, stage: SimulationStage, is_rough: bool
    ) -> SimulationStage:
        step_s = stage.declared.step or scenario.period / self.count_default_substeps(scenario, is_rough)
        return replace(stage, step_s=step_s, note="" if is_rough else "; ".join(physics.code.factory.notes))

    def count_default_substeps(self, scenario: Scenario, is_rough: bool) -> int:
        """The code integrates internally, so substeps only resolve delays and the `rates`' derivatives."""
        substeps = 1 if is_rough else _FINE_SUBSTEPS
        return max(substeps, count_converged_substeps(scenario)) if scenario.plant.rates else substeps
