"""Assigns each quantity that a fit can vary a slot in one row of values."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...deploy.control.array_backend import NUMPY_DOUBLE, AngleWrapper, make_column_slices
from ...plant.expressions import Expression
from ...plant.parsing.field_types import Span, compute_midpoint, compute_width
from ...plant.scenario.root_model import Scenario
from ..closed_loop.equilibrium import solve_steady_state
from ..closed_loop.finite_differences import JacobianEstimator
from ..closed_loop.output_equations import OutputEquations
from ..closed_loop.randomization import EpisodeStarts
from ..simulator import Doubles, Simulator, Timing
from ..simulator_factory import compile_physics, get_backend
from ..stage import SimulationStage
from .measured_disturbances import find_disturbance_sensors

LINEAR_KEYS, STICTION_KEYS = ("delay", "lag", "bias"), ("deadband", "stiction", "backlash")
DEFAULT_PRIOR_STD = 5.0  # In scaled units (see `DecisionSpace`), so the prior is nearly flat.
_SETTLING_TIME_CONSTANTS = 4
_STEADY_STATE_BATCH_SIZE = 32
# An unlogged, time-varying disturbance is piecewise linear, with `KNOT_COUNT` knots per window.
KNOT_COUNT, _KNOTS_PER_CHANGE = 18, 6


class InstrumentSetting(NamedTuple):
    slot: int
    declared_range: Span
    fit_range: Span | None


class ParameterLayout:
    """A value row holds the parameters, initial inputs, initial state, instrument settings and knots."""

    def __init__(
        self, scenario: Scenario, stage: SimulationStage, interval_s: float, prior_std: float
    ) -> None:
        """The simulation is sampled every `interval_s`. `prior_std` applies to the fit targets."""
        self.scenario, self.stage, self.interval_s, self.prior_std = scenario, stage, interval_s, prior_std
        self.physics = physics = compile_physics(scenario)
        self.backend = get_backend(stage.simulator)
        self.outputs = OutputEquations(scenario, physics)
        self.substep_count = math.ceil(interval_s / stage.step_s - 1e-6)
        self.step_s = interval_s / self.substep_count
        self.input_names = [*scenario.actuators, *scenario.disturbances]
        self.slot_names = [*physics.nominal, *self.input_names, *physics.starts]
        sizes = (len(physics.nominal), len(self.input_names), len(physics.starts))
        self.parameter_slots, self.initial_input_slots, self.state_slots = make_column_slices(*sizes)
        # By key path in the scenario. A PLC loop's settings are parameters, so they already have slots.
        self.settings = {
            f"plant.loops.{name}.{key}": InstrumentSetting(
                self.slot_names.index(f"{name}.{key}"), getattr(loop, key), getattr(loop.fit, key, None)
            )
            for name, loop in scenario.plant.loops.items()
            for key in LINEAR_KEYS + STICTION_KEYS
            if f"{name}.{key}" in physics.nominal
        }
        self.loop_stiction_slots = self.list_stiction_slots()
        for section, keys in (("actuators", LINEAR_KEYS + STICTION_KEYS), ("sensors", LINEAR_KEYS)):
            for name, signal in getattr(scenario, section).items():
                for key in keys:
                    path = f"{section}.{name}.{key}"
                    self._add_setting(path, getattr(signal, key), getattr(signal.fit, key, None))
        # A measured disturbance trails the true one by the sensor's delay and lag, plus up to one period.
        self.disturbance_sensors = find_disturbance_sensors(scenario)
        for name in self.disturbance_sensors.values():
            delay, lag = scenario.sensors[name].delay, scenario.sensors[name].lag
            latency_range = delay[0] + lag[0], delay[1] + lag[1] + scenario.period
            self._add_setting(f"sensors.{name}.lateness", latency_range, None)
        self.knots: dict[str, tuple[int, float]] = {}  # By disturbance: (first slot, spacing in seconds).
        for name, disturbance in scenario.disturbances.items():
            hold_s = (scenario.episode or 0) / 3 if disturbance.column else disturbance.changes_every
            if hold_s and compute_width(disturbance.range):
                self.knots[name] = len(self.slot_names), hold_s / _KNOTS_PER_CHANGE
                self.slot_names += [f"{name}.knot{index}" for index in range(KNOT_COUNT)]
        self.wrap_angles = AngleWrapper([sensor.turn for sensor in scenario.sensors.values()], NUMPY_DOUBLE)
        self._simulators: dict[tuple[int, Timing], Simulator] = {}
        self._jacobian_estimators: dict[int, JacobianEstimator] = {}

    def start_simulator(self, starts: EpisodeStarts, max_delay_s: float) -> Simulator:
        """Return a cached simulator, reset to `starts`, that advances one interval per call."""
        key = len(starts.state), Timing(self.step_s, self.substep_count, max_delay_s)
        if key not in self._simulators:
            if len(self._simulators) > 4:
                self._simulators.clear()
            self._simulators[key] = self.backend.create_simulator(self.physics, *key)
        return starts.reset_simulator(self._simulators[key])

    def get_jacobian_estimator(self, plant_count: int) -> JacobianEstimator:
        cache, stage = self._jacobian_estimators, replace(self.stage, step_s=self.step_s)
        if plant_count not in cache:
            cache[plant_count] = JacobianEstimator(self.scenario, self.physics, stage, plant_count)
        return cache[plant_count]

    def build_episodes(self, value_rows: Doubles) -> EpisodeStarts:
        """A NaN initial state is replaced by the scenario's `start`, or by the steady state."""
        slots = self.parameter_slots, self.initial_input_slots, self.state_slots
        parameters, inputs, state = (value_rows[:, columns].copy() for columns in slots)
        scope = dict(zip(self.slot_names, value_rows[:, : self.state_slots.start].T, strict=False))
        is_nan = np.isnan(state).all(axis=1)
        for values, start in zip(state.T, self.physics.starts.values(), strict=True):
            default = start.evaluate(scope, np) if isinstance(start, Expression) else compute_midpoint(start)
            values[:] = np.where(np.isnan(values), default, values)
        if self.scenario.plant.starts_at_equilibrium and is_nan.any():
            # Repeating rows up to a common batch size lets calls share one compiled estimator.
            block_size = _STEADY_STATE_BATCH_SIZE if self.backend.integrates_rates else 1
            rows = np.resize(np.flatnonzero(is_nan), math.ceil(is_nan.sum() / block_size) * block_size)
            episodes = EpisodeStarts(parameters[rows], inputs[rows], state[rows])
            state[rows] = solve_steady_state(self.get_jacobian_estimator(len(rows)), episodes)[0]
        return EpisodeStarts(parameters, inputs, state)

    def compute_memory_s(self, section: str) -> float:
        """Return the maximum delay plus settling time of the `section` "actuators" or "sensors"."""

        def get_maximum(name: str, key: str) -> float:
            setting = self.settings[f"{section}.{name}.{key}"]
            return (setting.fit_range or setting.declared_range)[1]

        return max(
            get_maximum(name, "delay") + _SETTLING_TIME_CONSTANTS * get_maximum(name, "lag")
            for name in getattr(self.scenario, section)
        )

    def select_settings(self, value_rows: Doubles, section: str, name: str, *keys: str) -> Doubles:
        """Return [keys, plants]."""
        return value_rows[:, [self.settings[f"{section}.{name}.{key}"].slot for key in keys]].T

    def list_stiction_slots(self) -> list[int]:
        return [setting.slot for path, setting in self.settings.items() if path.endswith(STICTION_KEYS)]

    def _add_setting(self, path: str, declared_range: Span, fit_range: Span | None) -> None:
        self.settings[path] = InstrumentSetting(len(self.slot_names), declared_range, fit_range)
        self.slot_names.append(path)
