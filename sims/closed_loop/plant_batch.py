"""Many randomized plants: samples their episodes, holds their state, and runs the closed loop on them."""

from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ...deploy.control.array_backend import AngleWrapper, Array, Floats
from ...deploy.control.signal_spec import SignalSpec
from ...plant.parsing.field_types import Span, compute_midpoint
from ...plant.scenario.loader import apply_stage_overrides
from ...plant.scenario.root_model import Scenario
from ...plant.scenario.signals import Instrument
from ..memory_limit import require_buffer_size
from ..simulator import Doubles, Flags, SeededSimulator, Simulator
from ..simulator_factory import compile_physics, get_backend
from ..stage import SimulationStage
from .cost import CostFunction
from .episode_sampler import EpisodeSampler
from .equations import EquationSimulator
from .instruments import InstrumentBank
from .limit_penalty import LimitPenalty
from .numpy_backend import SIMULATION, Tree, map_leaves, replace_rows
from .plant_step import Agent, ExtraGain, PeriodInputs, PlantState, PlantStep, run_periods
from .random_streams import RandomStreams
from .randomization import EpisodeStarts, interpolate_initial_state
from .schedules import Schedules
from .tiered_execution import TieredFunction

_STEP_OPERATION_COUNT = 150  # Per period, beside the integrator's.


class SimulatorReading(NamedTuple):
    state: Array
    variables: Array
    diverged: Array


@dataclass(frozen=True)
class _ExternalDynamics:
    """An engine or the user's code, which keeps its own state. The context is `braking`."""

    simulator: Simulator

    def advance_period(self, memory: Any, inputs: Array, trace: bool, context: Any) -> tuple[Any, Array]:
        simulator, rows = self.simulator, self.simulator.step(inputs, trace, context)
        variables = simulator.read() if trace else rows[:, 0]
        return SimulatorReading(simulator.state, variables, simulator.diverged.copy()), rows


def _expose_field(name: str) -> Any:
    return property(attrgetter(f"state.{name}"))


class PlantBatch:
    """Runs on past the end of an episode or a limit; the caller decides when to reset.

    With `copy_count`, the plants are that many blocks of the same episodes, for comparing controllers.
    With `extreme`, samples favour the ends of their ranges; a change takes effect at the next `reseed`.
    """

    measured, setpoint, applied = map(_expose_field, ("measured", "setpoint", "applied"))
    parameters = _expose_field("parameters")
    truth, errors, inputs, diverged = map(_expose_field, ("truth", "errors", "inputs", "diverged"))
    state: PlantState
    _extra_gain: ExtraGain | None = None
    _extra_delay_s: Any = 0.0  # [plants, 1], on every actuator.

    def __init__(
        self,
        scenario: Scenario,
        stage: SimulationStage,
        plant_count: int,
        seed: int | None,
        period_s: float | None = None,
        copy_count: int = 1,
        extreme: bool = False,
    ) -> None:
        self.scenario = scenario = apply_stage_overrides(scenario, stage.declared)
        self.stage, self.plant_count, self._copy_count, self.extreme = stage, plant_count, copy_count, extreme
        self.physics = compile_physics(scenario, stage.real_instruments)
        self.cost = CostFunction(scenario, self.physics)
        self._period_s, self._timing = period_s or scenario.period, stage.compute_timing(scenario, period_s)
        self._require_bounded_buffers()
        self._simulator = get_backend(stage.simulator).create_simulator(
            self.physics, plant_count, self._timing
        )
        self.integrator = (
            self._simulator.integrator if isinstance(self._simulator, EquationSimulator) else None
        )
        if isinstance(self._simulator, EquationSimulator) and not scenario.has_discrete_actuators:
            self._simulator.input_ranges = _list_delivered_ranges(scenario)
        self._sampler = EpisodeSampler(scenario, self.physics, stage)
        sensors = scenario.sensors.values()
        self.wrap = AngleWrapper([sensor.turn for sensor in sensors], SIMULATION)
        midpoints = np.array([compute_midpoint(sensor.range) for sensor in sensors])
        actuator_instruments, sensor_instruments = (
            [signal if stage.real_instruments else Instrument() for signal in signals]
            for signals in (scenario.actuators.values(), sensors)
        )
        self.plant_step = PlantStep(
            self.integrator or _ExternalDynamics(self._simulator),
            InstrumentBank(actuator_instruments, self._timing, True, np.max(self._extra_delay_s)),
            InstrumentBank(sensor_instruments, self._timing, False),
            self.cost,
            LimitPenalty(SignalSpec.from_scenario(scenario)),
            self.wrap,
            midpoints if any(sensor.wraps for sensor in sensors) else None,
            self._extra_gain,
        )
        self._step_plant = TieredFunction(self.plant_step)
        self._loops: dict[tuple[object, ...], TieredFunction] = {}
        # External dynamics count no work, and so are never compiled.
        self._operation_count = (
            self.integrator.count_operations() + _STEP_OPERATION_COUNT if self.integrator else 0
        )
        # For learning only: a state, by name, that some episodes start part of the way to.
        self.curriculum_state: dict[str, float] = {}
        self.expected_periods = 0  # A caller that will run many sets this, so that none is interpreted.
        self.reseed(seed)

    def reseed(self, seed: int | None) -> None:
        """Restart every plant on the episodes that belong to `seed`."""
        self._root_streams = RandomStreams(np.random.default_rng(seed), self._copy_count, self.extreme)
        self._streams, *schedule_streams, actuators, sensors, self._seeds = self._root_streams.spawn_streams(
            6
        )
        self._actuator_streams, self._actuator_noise = actuators.spawn_streams(2)
        self._sensor_streams, self._sensor_noise = sensors.spawn_streams(2)
        self._sampler.pending = []
        self.schedules = Schedules(
            self.scenario, self.stage.held_out, self._period_s, self.plant_count, schedule_streams
        )
        self.reset()

    def reseed_future_episodes(self, seed: int) -> None:
        """Like `reseed`, but restarts no plant."""
        self._root_streams.reseed(np.random.default_rng(seed))
        self._sampler.pending = []

    @np.errstate(all="ignore")
    def reset(self, mask: Flags | None = None, episodes: EpisodeStarts | None = None) -> None:
        """Restart the plants in `mask`, or all, on new samples or on the `episodes` given."""
        ids = np.arange(self.plant_count) if mask is None else np.flatnonzero(mask)
        parameters, inputs, start, series_times_s = episodes or self._sample_episodes(len(ids))
        if self.curriculum_state and not episodes:
            start = interpolate_initial_state(self.curriculum_state, start, self.physics, self._streams)
        simulator, schedules, step, cost = self._simulator, self.schedules, self.plant_step, self.cost
        if isinstance(simulator, SeededSimulator):  # Given episodes must differ only as given.
            simulator.seeds[ids] = 0 if episodes else self._seeds.sample_seeds(len(ids))
        if isinstance(simulator, EquationSimulator) and mask is not None:
            simulator.memory = self.state.simulator
        simulator.reset(ids, parameters, start, inputs)
        commands, disturbances = np.hsplit(inputs, [len(self.scenario.actuators)])
        schedules.reset(ids, disturbances, series_times_s)
        reading = SimulatorReading(simulator.state, simulator.read(), simulator.diverged.copy())
        scope = cost.output_equations.build_scope(parameters, inputs, reading.variables[ids])
        truth = cost.output_equations.compute_sensors(scope)
        goal_values = cost.compute_goal_values(scope, truth, schedules.setpoint[ids])
        schedules.start_profiles(ids, goal_values)
        diverged, truth = reading.diverged[ids] | ~np.isfinite(truth).all(axis=1), np.nan_to_num(truth)
        actuators = step.actuator_bank.sample_state(commands, self._actuator_streams, self._extra_delay_s)
        sensors = step.sensor_bank.sample_state(truth, self._sensor_streams)
        setpoint, changed = schedules.setpoint[ids], np.ones(goal_values.shape, dtype=bool)
        noise = self._sensor_noise.sample_normal(*truth.shape) if step.sensor_bank.has_noise else None
        first = PeriodInputs(setpoint, setpoint, changed, schedules.disturbances.values[ids], None, noise)
        persistent = parameters, None, actuators, sensors, cost.compute_store_values(scope), diverged
        errors, terms = cost.compute_errors(goal_values, setpoint), np.zeros((len(ids), len(cost.weights)))
        ended = commands.astype(np.float32), inputs, truth, errors, terms, np.zeros(len(ids))
        state = PlantState(*persistent, *ended, *step.begin_period(sensors, truth, goal_values, first))
        if mask is not None:
            state = replace_rows(self.state._replace(simulator=None), ids, state)
        self.state = state._replace(simulator=getattr(simulator, "memory", reading))

    def step(self, command: Floats, braking: Flags | None = None) -> Doubles:
        """Apply the command for one period, and return each plant's cost."""
        self._step_plant.add_work(self._operation_count, self.plant_count)
        inputs = PeriodInputs(*(None if rows is None else rows[0] for rows in self.sample_inputs(1)))
        return np.asarray(self._advance_state(self.state, inputs, command, braking).cost)

    def run(
        self,
        agent: Agent,
        memory: Tree,
        inputs: PeriodInputs,
        fields: tuple[str, ...],
        agent_inputs: Tree = None,
    ) -> tuple[Tree, dict[str, Array], Tree]:
        """Run the closed loop from the current state, one period per row of `inputs` and `agent_inputs`.

        Returns the agent's memory, the state's `fields` with a row for now and for the end of each period,
        and the agent's records.
        """
        first = {name: attrgetter(name)(self.state)[None] for name in fields}
        carry, period_count = (self.state, memory), len(inputs.setpoint)
        work = max(period_count, self.expected_periods) * self._operation_count, self.plant_count
        if agent.is_pure and self.integrator:
            loop = TieredFunction(partial(run_periods, SIMULATION, self.plant_step, fields))
            loop = self._loops.setdefault((fields, period_count, np.shape(memory)), loop)
            loop.add_work(*work)
            (self.state, memory), (rows, records) = loop(carry, (inputs, agent_inputs), objects=(agent,))
        else:
            self._step_plant.add_work(*work)
            with np.errstate(all="ignore"):
                (_, memory), (rows, records) = run_periods(
                    SIMULATION, self._advance_state, fields, agent, carry, (inputs, agent_inputs)
                )
        return memory, map_leaves(lambda *parts: np.concatenate(parts), first, rows), records

    def pin_tier(self, is_compiled: bool) -> None:
        """For real time: `step` compiles on its next call, or never."""
        self._step_plant.threshold = -1 if is_compiled and self.integrator else np.inf

    def sample_inputs(self, period_count: int) -> PeriodInputs:
        """Advances the schedules, so the plants must then run these periods."""
        step, state = self.plant_step, self.state
        banks = (
            (step.actuator_bank, self._actuator_noise, state.applied),
            (step.sensor_bank, self._sensor_noise, state.measured),
        )
        noise = [
            streams.sample_normal(period_count, *like.shape) if bank.has_noise else None
            for bank, streams, like in banks
        ]
        return PeriodInputs(*self.schedules.sample_periods(period_count), *noise)

    def _advance_state(
        self, state: PlantState, inputs: PeriodInputs, command: Array, context: Tree
    ) -> PlantState:
        next_state: PlantState = self._step_plant(
            state, inputs, command.astype(np.float32), None if self.integrator else context
        )
        self.state = next_state
        return next_state

    def _sample_episodes(self, episode_count: int) -> EpisodeStarts:
        return self._sampler.sample_starts(self._streams, episode_count)

    def _require_bounded_buffers(self) -> None:
        scenario, timing, count = self.scenario, self._timing, self.plant_count
        signal_count = len(scenario.actuators) + len(scenario.disturbances) + len(scenario.sensors)
        value_count = timing.substeps * signal_count
        require_buffer_size(scenario, ("period",), count, value_count, "signal values per period")
        if self.stage.real_instruments:
            scenario.require_bounded_delays(timing.step_s)
            for section in ("actuators", "sensors"):
                delay_s = sum(signal.delay[1] for signal in getattr(scenario, section).values())
                require_buffer_size(scenario, (section,), count, delay_s / timing.step_s, "steps of `delay`")


def _list_delivered_ranges(scenario: Scenario) -> list[Span]:
    """Of each input. An actuator's errors can take it outside its range."""
    ranges = []
    for actuator in scenario.actuators.values():
        error = max(map(abs, actuator.bias)) + 8 * actuator.noise[1] + actuator.resolution[1]
        ranges.append((actuator.range[0] - error, actuator.range[1] + error))
    return ranges + [disturbance.range for disturbance in scenario.disturbances.values()]
