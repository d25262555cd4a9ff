"""Fills in the simulator and the step that a scenario's `stages` leave out."""

from ..plant.scenario.loader import apply_stage_overrides
from ..plant.scenario.root_model import Scenario
from ..plant.scenario.training_options import StageOptions
from .simulator_factory import compile_physics, get_backend, list_simulators, select_derivative_simulator
from .stage import SimulationStage

_DEFAULT_STAGES = (StageOptions(name="rough"), StageOptions(name="fine"))


def resolve_stages(scenario: Scenario) -> list[SimulationStage]:
    """Compiles the plant for every stage, so an error in a model file is raised here."""
    declared_stages, stages = scenario.stages or _DEFAULT_STAGES, []
    for index, declared in enumerate(declared_stages):
        staged, is_rough = apply_stage_overrides(scenario, declared), index < len(declared_stages) - 1
        draft = SimulationStage(
            name=declared.name,
            simulator=declared.simulator or list_simulators(staged)[0 if is_rough else -1],
            step_s=scenario.period,
            real_instruments=declared.instruments == "real",
            randomize=declared.randomize,
            declared=declared,
            key_path=("stages", index),
        )
        physics = compile_physics(staged, draft.real_instruments)
        stages.append(get_backend(draft.simulator).resolve_stage(staged, physics, draft, is_rough))
    return stages


def build_design_stage(scenario: Scenario, stages: list[SimulationStage]) -> SimulationStage:
    """The last stage on the fastest differentiable simulator and the longest usable step, for searches."""
    last = stages[-1]
    scenario = apply_stage_overrides(scenario, last.declared)
    simulator = select_derivative_simulator(scenario)
    step_s = get_backend(simulator).select_design_step(scenario, last)
    return SimulationStage("design", simulator, step_s, last.real_instruments, last.randomize, last.declared)
