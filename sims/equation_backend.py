"""The back end for a plant given as `rates`, with a step chosen by a convergence test."""

from dataclasses import replace

import numpy as np

from ..plant.parsing.field_types import format_seconds
from ..plant.scenario.root_model import Scenario
from .closed_loop.equations import MAX_DELAY_SUBSTEPS, EquationPhysics
from .closed_loop.random_streams import RandomStreams
from .closed_loop.randomization import sample_episodes
from .simulator import Doubles, Simulator, Timing
from .simulator_backend import MIN_DESIGN_SUBSTEPS, SimulatorBackend
from .simulator_factory import get_backend
from .stage import SimulationStage

_MIN_FINE_SUBSTEPS, _MAX_SUBSTEPS = 10, 1024
_TRIAL_PLANT_COUNT, _TRIAL_PERIODS = 32, 4


class EquationBackend(SimulatorBackend[EquationPhysics]):
    integrates_rates, substep_budget = True, 10_000_000

    def compile_physics(self, scenario: Scenario, real_instruments: bool) -> EquationPhysics:
        return EquationPhysics(scenario, real_instruments)

    def create_simulator(
        self, physics: EquationPhysics, plant_count: int, timing: Timing, smooth: bool = False
    ) -> Simulator:
        return physics.create_simulator(plant_count, timing, smooth)

    def resolve_stage(
        self, scenario: Scenario, physics: EquationPhysics, stage: SimulationStage, is_rough: bool
    ) -> SimulationStage:
        if not (step_s := stage.declared.step):
            substeps = count_converged_substeps(scenario)
            step_s = scenario.period / (substeps if is_rough else max(_MIN_FINE_SUBSTEPS, 2 * substeps))
        stage = replace(stage, step_s=step_s)
        _require_bounded_delays(scenario, physics, stage.compute_timing(scenario))
        return stage

    def select_design_step(self, scenario: Scenario, last_stage: SimulationStage) -> float:
        step_s = scenario.period / max(count_converged_substeps(scenario), MIN_DESIGN_SUBSTEPS)
        # The step of external code, which integrates internally, may be too long for the equations.
        is_comparable = get_backend(last_stage.simulator).integrates_rates
        return max(step_s, last_stage.step_s) if is_comparable else step_s


def _require_bounded_delays(scenario: Scenario, physics: EquationPhysics, timing: Timing) -> None:
    max_delay_s = MAX_DELAY_SUBSTEPS * timing.step_s
    if not physics.delays or timing.max_delay_s <= max_delay_s:
        return
    episodes = sample_episodes(scenario, physics, RandomStreams(0), _TRIAL_PLANT_COUNT, randomize=True)
    simulator = episodes.reset_simulator(physics.create_simulator(_TRIAL_PLANT_COUNT, timing))
    delays_s = simulator.read()[:, [physics.variables.index(f"{name}.time") for name in physics.delays]]
    if (longest_s := delays_s[np.isfinite(delays_s)].max(initial=0)) > max_delay_s:
        raise scenario.make_error(
            ("plant",),
            f"a delay of {format_seconds(longest_s)} is more than {MAX_DELAY_SUBSTEPS:,} steps of "
            f"{format_seconds(timing.step_s)}; use a longer period or step, or omit the fastest dynamics",
        )


def count_converged_substeps(scenario: Scenario) -> int:
    """The fewest substeps at which halving the step changes 90% of trials by under 2%."""
    physics, streams = EquationPhysics(scenario, real_instruments=False), RandomStreams(0)
    episodes = sample_episodes(scenario, physics, streams, _TRIAL_PLANT_COUNT, randomize=True)
    commands = streams.sample_uniform(_TRIAL_PLANT_COUNT, scenario.actuator_ranges)
    inputs = np.hstack([commands, episodes.inputs[:, commands.shape[1] :]])[:, None]

    def simulate_trajectory(substeps: int) -> Doubles:
        timing = Timing(scenario.period / substeps, substeps, _TRIAL_PERIODS * scenario.period)
        simulator = episodes.reset_simulator(physics.create_simulator(_TRIAL_PLANT_COUNT, timing))
        states = [simulator.state.copy()]
        for _ in range(_TRIAL_PERIODS):
            simulator.step(inputs)
            states.append(np.where(simulator.diverged[:, None], np.nan, simulator.state))
        return np.array(states)

    substeps, coarse = 1, simulate_trajectory(1)
    while substeps < _MAX_SUBSTEPS:
        fine = simulate_trajectory(2 * substeps)
        excursion = np.nan_to_num(np.abs(fine - fine[0])).max(axis=0)
        excursion = np.maximum(excursion, np.median(excursion, axis=0))
        is_converged = (np.abs(coarse - fine) <= 0.02 * excursion + 1e-9 * np.abs(fine)).all(axis=(0, 2))
        if is_converged.mean() >= 0.9:
            return substeps
        substeps, coarse = 2 * substeps, fine
    raise scenario.make_error(
        ("plant", "rates"),
        f"the integration does not converge at {_MAX_SUBSTEPS} steps per period: the rates are very "
        "stiff, or give NaN (a root or logarithm of a negative number, or a division by zero)",
    )
