"""The network's inputs: signals, errors at several scales, their integral, and filtered history."""

import math

import numpy as np

from ...plant.parsing.base_model import SectionModel
from ...plant.parsing.field_types import compute_midpoint
from .array_backend import Array
from .law_protocol import LawInputs
from .signals import SignalCalculator

# In tolerances. The fine scale resolves the errors that matter once the plant has settled.
_ERROR_SCALES = (2.0, 12.0)


class FeatureSpec(SectionModel):
    """Time constants in periods."""

    filters: tuple[float, ...]
    integral: float

    @classmethod
    def derive_from_settling_time(cls, settling_periods: float) -> "FeatureSpec":
        """Cover the time scales from one period to the plant's settling time."""
        slowest_periods = max(settling_periods / 2, 6.0)
        return cls(filters=(0.0, *np.geomspace(1.5, slowest_periods, 3).tolist()), integral=slowest_periods)


class FeatureExtractor:
    def __init__(self, spec: FeatureSpec, signals: SignalCalculator) -> None:
        signal_spec, backend = signals.signal_spec, signals.backend
        self._backend = backend
        turns = [signal.turn for signal in signal_spec.signals.values()]
        self._encode_signals = _ColumnEncoder(
            turns,
            [compute_midpoint(sensor.range) for sensor in signal_spec.sensors.values()]
            + [0.0] * len(signal_spec.derived),
            signals,
        )
        self._encode_setpoints = _ColumnEncoder(
            [signal_spec.signals[n].turn if n in signal_spec.signals else 0.0 for n in signal_spec.setpoints],
            [compute_midpoint(setpoint.range) for setpoint in signal_spec.setpoints.values()],
            signals,
        )
        tolerances = np.array([goal.tolerance for goal in signal_spec.goals.values()])
        self._goal_count = len(tolerances)
        self._inverse_error_scale = backend.make_constant(
            np.concatenate([1 / (tolerances * scale) for scale in _ERROR_SCALES])
        )
        self._filter_input_size = self._encode_signals.size + len(signal_spec.actuators)
        self._filter_count = len(spec.filters)
        filter_decay = np.repeat(
            [math.exp(-1 / periods) if periods else 0.0 for periods in spec.filters], self._filter_input_size
        )
        self._filter_decay = backend.make_constant(filter_decay)
        self._integral_leak = backend.make_constant(1 / spec.integral)
        self.memory_size = len(filter_decay) + self._goal_count
        instantaneous_size = (
            self._filter_input_size + self._encode_setpoints.size + len(signal_spec.actuators)
        )
        self.size = instantaneous_size + self._goal_count * (1 + len(_ERROR_SCALES)) + self.memory_size

    def step(self, inputs: LawInputs, baseline: Array, memory: Array) -> tuple[Array, Array]:
        """Return the features, not yet normalized, and the next memory."""
        xp, join = self._backend.xp, self._backend.join_columns
        filter_input = join([self._encode_signals(inputs.signal_values), inputs.applied])
        repeated = join([filter_input] * self._filter_count)
        filtered, integral = self._backend.split_columns(
            memory, (self.memory_size - self._goal_count, self._goal_count)
        )
        trend = repeated - filtered
        if inputs.is_first_step is not None:
            trend = xp.where(inputs.is_first_step, 0.0, trend)
        bounded_error = xp.tanh(join([inputs.error] * len(_ERROR_SCALES)) * self._inverse_error_scale)
        integral = integral + self._integral_leak * (bounded_error[..., : self._goal_count] - integral)
        setpoint = self._encode_setpoints(inputs.setpoint)
        features = join(
            [filter_input, setpoint, baseline - inputs.applied, inputs.error, bounded_error, integral, trend]
        )
        return features, join([repeated - self._filter_decay * trend, integral])


class _ColumnEncoder:
    """Centres every column, and encodes each angle as its sine and cosine."""

    def __init__(self, turns: list[float], centres: list[float], signals: SignalCalculator) -> None:
        self._backend = backend = signals.backend
        self._centres = backend.make_constant(centres)
        self._has_angles = any(turns)
        turn, columns = np.array(turns), np.eye(len(turns))
        self._linear_selector = backend.make_constant(columns[:, turn == 0])
        self._angle_selector = backend.make_constant(columns[:, turn != 0] * math.tau / turn[turn != 0])
        self.size = len(turns) + int(np.count_nonzero(turn))

    def __call__(self, values: Array) -> Array:
        centred = values - self._centres
        if not self._has_angles:
            return centred
        xp, angles = self._backend.xp, centred @ self._angle_selector
        return self._backend.join_columns([centred @ self._linear_selector, xp.sin(angles), xp.cos(angles)])
