"""The solver's variables: fitted parameters, instrument settings, and each window's initial conditions."""

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from ...plant.expressions import Expression
from ...plant.parsing.field_types import Span, compute_midpoint, compute_width
from ...plant.units import get_conversion
from ..closed_loop.randomization import build_nominal_episode
from ..simulator import Doubles
from .parameter_layout import DEFAULT_PRIOR_STD, KNOT_COUNT, ParameterLayout
from .windows import LogWindow

# (slot, scope). The scope is None for all logs, a log index for one log, or `LogWindow.key` for one window.
VariableKey = tuple[int, Hashable]
_RANGE_PRIOR_STD = 0.3  # Of a value that is only known to lie in a range, as a fraction of its width.


class DecisionVariable(NamedTuple):
    guess: float
    low: float
    high: float
    scale: float  # The change that equals 1 in the solver's vector; 0 selects a logarithmic scale.
    prior_std: float = DEFAULT_PRIOR_STD


class FitTarget(NamedTuple):
    """A parameter or instrument setting to estimate."""

    slot: int
    bounds: Span
    guess: float
    is_per_log: bool = False
    # Declared as a range without `fit`. The range is kept, but fixing its midpoint would bias other values.
    is_nuisance: bool = False

    def build_variable(self, prior_std: float) -> DecisionVariable:
        scale = 0 if self.bounds[0] > 0 and not self.is_nuisance else compute_width(self.bounds)
        prior_std = _RANGE_PRIOR_STD if self.is_nuisance else prior_std
        return DecisionVariable(self.guess, *self.bounds, scale, prior_std)

    def get_key(self, log_index: int) -> VariableKey:
        return self.slot, log_index if self.is_per_log else None


def find_fit_targets(layout: ParameterLayout) -> dict[str, FitTarget]:
    """Return the targets by parameter name or by the setting's key path."""
    targets = {}
    for slot, (name, parameter) in enumerate(layout.scenario.parameters.items()):
        if bounds := parameter.fit:
            if "." in name and bounds[0] < 0:
                raise layout.scenario.make_error(("parameters", name, "fit"), "cannot be negative")
            targets[name] = FitTarget(slot, bounds, layout.physics.nominal[name], parameter.per_log)
        elif parameter.per_log:
            raise layout.scenario.make_error(("parameters", name, "per_log"), "needs `fit: [low, high]`")
    for path, (slot, declared_range, bounds) in layout.settings.items():
        guess = compute_midpoint(declared_range)
        if bounds and compute_width(bounds):
            targets[path] = FitTarget(slot, bounds, guess or bounds[0] + compute_width(bounds) / 4)
        elif compute_width(declared_range):
            targets[path] = FitTarget(slot, declared_range, guess, is_nuisance=True)
    return targets


class DecisionSpace:
    """Maps the solver's vector, scaled so that 1 is a large change, to one value row per window."""

    def __init__(
        self, layout: ParameterLayout, windows: list[LogWindow], fixed_values: Mapping[int, float] = {}
    ) -> None:
        """`fixed_values`, by slot, removes fit targets from the variables."""
        self._layout, self._nominal = layout, build_nominal_episode(layout.scenario, layout.physics)
        row = np.zeros(len(layout.slot_names))
        row[: layout.state_slots.stop] = np.concatenate([values[0] for values in self._nominal[:3]])
        for setting in layout.settings.values():
            row[setting.slot] = compute_midpoint(setting.declared_range)
        row[list(fixed_values)] = list(fixed_values.values())
        self._fixed_rows = np.tile(row, (len(windows), 1))
        self._fixed_rows[:, layout.state_slots] = np.nan
        self.index_table = np.full(self._fixed_rows.shape, -1)  # [windows, slots]: variable index, or -1.
        self.index_by_key: dict[VariableKey, int] = {}
        self._variables: list[DecisionVariable] = []
        targets = [target for target in find_fit_targets(layout).values() if target.slot not in fixed_values]
        for window_index, window in enumerate(windows):
            for target in targets:
                key = target.get_key(window.segment.log_index)
                self._add_variable(window_index, key, target.build_variable(layout.prior_std))
            self._add_inputs(window_index, window)
            self._add_states(window_index, window)
        guess, low, high, scale, self.prior_std = np.reshape(self._variables, (-1, 5)).T
        self._is_logarithmic, self._scale = scale == 0, np.where(scale == 0, 1, scale)
        self.low, self.high = self.encode_values(low), self.encode_values(high)
        self.guess = np.clip(self.encode_values(np.clip(guess, low, high)), self.low, self.high)
        self.variable_slots = np.flatnonzero((self.index_table >= 0).any(axis=0))

    def encode_values(self, values: Doubles) -> Doubles:
        logarithms = np.log(np.where(self._is_logarithmic, values, 1))
        return np.where(self._is_logarithmic, logarithms, values / self._scale)

    def decode_vector(self, vector: Doubles) -> Doubles:
        exponentials = np.exp(np.where(self._is_logarithmic, vector, 0))
        return np.where(self._is_logarithmic, exponentials, vector * self._scale)

    def compute_slopes(self, vector: Doubles) -> Doubles:
        """Return the elementwise derivative of `decode_vector`."""
        return np.where(self._is_logarithmic, self.decode_vector(vector), self._scale)

    def build_rows(self, vectors: Doubles) -> Doubles:
        """Map [trials, variables] to [trials, windows, slots]."""
        values = np.hstack([self.decode_vector(vectors), np.zeros((len(vectors), 1))])
        return np.where(self.index_table >= 0, values[:, self.index_table], self._fixed_rows)

    def unpack_vector(self, vector: Doubles) -> dict[VariableKey, float]:
        return dict(zip(self.index_by_key, self.decode_vector(vector).tolist(), strict=True))

    def pack_values(self, values: Mapping[VariableKey, float]) -> Doubles:
        """Return a vector within the bounds. A variable that `values` lacks takes its guess."""
        merged = [values.get(key, guess) for key, guess in self.unpack_vector(self.guess).items()]
        return np.clip(self.encode_values(np.array(merged)), self.low, self.high)

    def _add_variable(self, window_index: int, key: VariableKey, variable: DecisionVariable) -> None:
        if key not in self.index_by_key:
            self.index_by_key[key] = len(self._variables)
            self._variables.append(variable)
        self.index_table[window_index, key[0]] = self.index_by_key[key]

    def _add_inputs(self, window_index: int, window: LogWindow) -> None:
        layout, scenario, physics = self._layout, self._layout.scenario, self._layout.physics
        start_expressions = [start for start in physics.starts.values() if isinstance(start, Expression)]
        has_actuator_memory = layout.compute_memory_s("actuators") > 0
        depends_on_history = scenario.plant.starts_at_equilibrium or physics.delays or has_actuator_memory
        for column, name in enumerate(layout.input_names):
            slot, logged = layout.initial_input_slots.start + column, window.segment.inputs[:, column]
            low, high = (scenario.actuators.get(name) or scenario.disturbances[name]).range
            variable = DecisionVariable((low + high) / 2, low, high, width := high - low)
            if math.isnan(logged[0]):
                if width:
                    self._add_variable(window_index, (slot, window.key), variable)
                if name in layout.knots:
                    first_slot, spacing_s = layout.knots[name]
                    offset = DecisionVariable(0, -width, width, width, _RANGE_PRIOR_STD)
                    for knot in range(min(math.ceil(np.ptp(window.time) / spacing_s), KNOT_COUNT)):
                        self._add_variable(window_index, (first_slot + knot, window.key), offset)
            elif not window.is_run_start or name in scenario.disturbances:
                self._fixed_rows[window_index, slot] = previous = logged[max(window.rows.start - 1, 0)]
                # Earlier commands still act: through a transport delay, or from before a mid-run segment.
                is_delayed = physics.delays or (window.rows.start == 0 and has_actuator_memory)
                if is_delayed and np.ptp(logged[window.rows][:3]) and name in scenario.actuators:
                    variable = variable._replace(guess=previous, prior_std=_RANGE_PRIOR_STD)
                    self._add_variable(window_index, (slot, window.key), variable)
            # A constant input is treated as a step from the actuator's `start` at the first row.
            elif logged.min() < logged.max():
                self._fixed_rows[window_index, slot] = logged[0]
                if depends_on_history or any(name in start.names for start in start_expressions):
                    key = slot, window.segment.log_index
                    self._add_variable(window_index, key, variable._replace(guess=logged[0]))

    def _add_states(self, window_index: int, window: LogWindow) -> None:
        layout, plant = self._layout, self._layout.scenario.plant
        if window.is_run_start and plant.starts_at_equilibrium:
            return
        measured_states = _read_measured_states(layout, window)
        row = self._fixed_rows[window_index, : layout.state_slots.start]
        for column, (name, start) in enumerate(layout.physics.starts.items()):
            is_uncertain = isinstance(start, tuple) and (name in measured_states or start[0] < start[1])
            if window.is_run_start and not is_uncertain:
                continue
            if isinstance(start, Expression):
                default, width = start.evaluate(dict(zip(layout.slot_names, row, strict=False)), np), 0.0
            else:
                default, width = self._nominal.state[0, column], np.nan_to_num(compute_width(start))
            state = plant.states.get(name)
            low = -math.inf if not state or state.min is None else state.min
            high = math.inf if not state or state.max is None else state.max
            guess = measured_states.get(name, float(default) if math.isfinite(default) else 0.0)
            variable = DecisionVariable(guess, low, high, scale=10 * max(abs(guess), 1, width))
            self._add_variable(window_index, (layout.state_slots.start + column, window.key), variable)


def _read_measured_states(layout: ParameterLayout, window: LogWindow) -> dict[str, float]:
    """Return the initial value of each directly measured state, and the velocity of each measured joint."""
    states: dict[str, float] = {}
    for sensor, readings in zip(layout.scenario.sensors.values(), window.readings.T, strict=True):
        name, first_rows = sensor.reads.term, np.flatnonzero(np.isfinite(readings))[:3]
        if isinstance(name, str) and name in layout.physics.starts and len(first_rows) > 1:
            scale = get_conversion(sensor.unit, unit)[0] if (unit := layout.physics.get_unit(name)) else 1.0
            values = readings[first_rows]
            values = scale * (np.unwrap(values, period=sensor.turn) if sensor.turn else values)
            states[name] = values[0]
            if name.endswith(".position"):
                velocity = (values[-1] - values[0]) / np.ptp(window.time[first_rows])
                states.setdefault(name.removesuffix("position") + "velocity", velocity)
    return states
