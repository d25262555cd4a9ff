"""The linear model of one period around a point, instruments' delays and lags included.

A signal here is a row of coefficients on the model's states and inputs.
"""

import math
from itertools import islice

import numpy as np

from ..plant.scenario.signals import Instrument
from .closed_loop.finite_differences import DifferenceStencil
from .closed_loop.instruments import compute_lag_weights
from .simulator import Doubles

# A longer delay is approximated by this many all-pass sections.
_MAX_SECTIONS = 6


class Linearizer:
    """Maps [state, commands, disturbances] to [next state, next measured, extra outputs], for one plant."""

    def __init__(self, stencil: DifferenceStencil, real_instruments: bool) -> None:
        self._stencil, estimator, scenario = stencil, stencil.estimator, stencil.estimator.scenario
        self._period_s = scenario.period
        self._actuators, self._sensors = (
            [instrument if real_instruments else Instrument() for instrument in bank.values()]
            for bank in (scenario.actuators, scenario.sensors)
        )
        state_count = estimator.state_count + sum(1 + self._count_sections(t) for t in stencil.delays_s)
        for instrument in (*self._actuators, *self._sensors):
            state_count += self._count_sections(instrument.delay[1]) + any(instrument.lag)
        self._basis, self._input_basis = np.vsplit(np.eye(state_count + estimator.input_count), [state_count])
        self._next_state = np.zeros_like(self._basis)
        self._free_indices = iter(range(estimator.state_count, state_count))

    def compute_matrix(self, extra_outputs: Doubles) -> Doubles:
        """Call it once. `extra_outputs` are evaluated on the stencil."""
        stencil, plant_states = self._stencil, slice(self._stencil.estimator.state_count)
        commands, disturbances = np.vsplit(self._input_basis, [len(self._actuators)])
        inputs = [*map(self._apply_instrument, commands, self._actuators), *disturbances]
        sources = [next(self._free_indices) for _ in stencil.delays_s]
        for source, delay_s in zip(sources, stencil.delays_s, strict=True):
            # A source is known at the start of the period, half a period before its mean.
            periods = max(delay_s / self._period_s - 0.5, 0)
            inputs.append(self._apply_delay(self._basis[source], periods, self._count_sections(delay_s)))
        point = np.vstack([self._basis[plant_states], *inputs])
        self._next_state[plant_states], self._next_state[sources], sensed, extra_rows = (
            stencil.compute_jacobian(values)[0] @ point
            for values in (stencil.next_state, stencil.delay_sources, stencil.sensors, extra_outputs)
        )
        measured = list(map(self._apply_instrument, sensed, self._sensors))
        return np.vstack([self._next_state, measured, extra_rows])

    def _count_sections(self, delay_s: float) -> int:
        return min(math.ceil(max(delay_s, 0) / self._period_s - 1e-9), _MAX_SECTIONS)

    def _apply_instrument(self, signal: Doubles, instrument: Instrument) -> Doubles:
        """With its mean delay and lag."""
        delay, lag = np.mean([instrument.delay, instrument.lag], axis=1) / self._period_s
        signal = self._apply_delay(signal, delay, self._count_sections(instrument.delay[1]))
        if not lag:
            return signal
        index, (end_weight, mean_weight) = next(self._free_indices), compute_lag_weights(lag)
        difference = signal - self._basis[index]
        self._next_state[index] = self._basis[index] + end_weight * difference
        return np.asarray(self._basis[index] + mean_weight * difference)

    def _apply_delay(self, signal: Doubles, periods: float, section_count: int) -> Doubles:
        """Each section interpolates up to one period, and is an all-pass beyond that."""
        section_periods = periods / max(section_count, 1)
        pole = max((section_periods - 1) / (section_periods + 1), 0)
        direct_gain = 1 - section_periods if section_periods <= 1 else -pole
        for index in islice(self._free_indices, section_count):
            output = direct_gain * signal + self._basis[index]
            self._next_state[index] = min(section_periods, 1) * signal + pole * output
            signal = output
        return signal
