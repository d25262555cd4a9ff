"""Real sensors and actuators: delay, stiction and lag per substep; bias, noise and resolution per sample."""

import math
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from ...deploy.control.array_backend import Array
from ...plant.scenario.signals import INSTRUMENT_KEYS, Instrument
from ..simulator import Doubles, Timing
from .numpy_backend import SIMULATION, SimulationBackend, Tree
from .random_streams import RandomStreams
from .stiction import StictionState, advance_stiction, quantize_values

_STICTION_KEYS = ("deadband", "stiction", "backlash")
_SETTINGS = (*INSTRUMENT_KEYS, "lag_decay", "output_decay")

StictionAndLag = tuple[StictionState | None, Array | None]  # Each is None if it is not simulated.


class InstrumentState(NamedTuple):
    settings: Array  # [plants, settings, channels]
    delay_lines: tuple[Array | None, ...]  # Per channel: [plants, past samples], oldest first.
    stiction: StictionState | None
    lagged: Array | None

    def get_setting(self, key: str) -> Array:
        """[plants, channels]"""
        return self.settings[:, _SETTINGS.index(key)]


class InstrumentBank:
    """All the actuators, or all the sensors, of many plants."""

    def __init__(
        self, instruments: Iterable[Instrument], timing: Timing, are_actuators: bool, extra_delay_s: float = 0
    ) -> None:
        """Actuators hold their demand over a period. `extra_delay_s` bounds what `sample_state` may add."""
        instruments = list(instruments)
        self._bounds = {key: [getattr(channel, key) for channel in instruments] for key in INSTRUMENT_KEYS}
        self._keys = [key for key, bounds in self._bounds.items() if np.any(bounds)]
        self._backend, self._timing, self._are_actuators = SIMULATION, timing, are_actuators
        self._substeps_per_sample = timing.substeps if are_actuators else 1
        delays = [round((channel.delay[1] + extra_delay_s) / timing.step_s + 1e-9) for channel in instruments]
        self._line_lengths = [math.ceil(substeps / self._substeps_per_sample) for substeps in delays]
        self._sticks = any(key in self._keys for key in _STICTION_KEYS)
        self.has_noise = "noise" in self._keys
        self.needs_substeps = any(delays) or "lag" in self._keys

    def sample_state(
        self, values: Doubles, streams: RandomStreams, extra_delay_s: Array = 0
    ) -> InstrumentState:
        """New settings for plants that rest at `values`."""
        step_s, settings = self._timing.step_s, dict.fromkeys(_SETTINGS, np.zeros_like(values))
        settings |= {key: streams.sample_uniform(len(values), self._bounds[key]) for key in self._keys}
        settings["delay"] = (np.round(settings["delay"] / step_s) + np.round(extra_delay_s / step_s)) * step_s
        at_end, on_average = compute_lag_weights(settings["lag"] / step_s)
        # A plant integrates each substep's mean input, whereas a sensor is sampled at its end.
        settings["lag_decay"] = 1 - at_end
        settings["output_decay"] = 1 - (on_average if self._are_actuators else at_end)
        return InstrumentState(
            np.stack(list(settings.values()), axis=1),
            tuple(
                np.repeat(column[:, None], length, axis=1) if length else None
                for column, length in zip(values.T, self._line_lengths, strict=True)
            ),
            StictionState.create_at_rest(values) if self._sticks else None,
            values if "lag" in self._keys else None,
        )

    def apply_dynamics(self, state: InstrumentState, series: Array) -> tuple[InstrumentState, Array]:
        """Pass one period's `series`, [plants, substeps or 1, channels], through delay, stiction and lag."""
        backend, xp = self._backend, self._backend.xp
        length = self._timing.substeps if self._are_actuators or self.needs_substeps else 1
        if any(self._line_lengths):
            state, series = self._apply_delays(state, series)
        if state.stiction is None and state.lagged is None:
            return state, series
        sizes = [state.get_setting(key) for key in _STICTION_KEYS]
        decays = state.get_setting("lag_decay"), state.get_setting("output_decay")

        def advance_substep(carry: StictionAndLag, value: Array | None) -> tuple[StictionAndLag, Array]:
            value = series[:, 0] if value is None else value
            return advance_stiction_and_lag(backend, carry, value, sizes, decays, length)

        values = xp.swapaxes(series, 0, 1) if series.shape[1] > 1 else None
        (stiction, lagged), outputs = backend.scan(advance_substep, state[2:], values, length)
        return state._replace(stiction=stiction, lagged=lagged), xp.swapaxes(outputs, 0, 1)

    def apply_measurement_errors(self, state: InstrumentState, values: Array, noise: Array | None) -> Array:
        """Add the bias and the scaled standard normal `noise`, then round to the resolution."""
        if "bias" in self._keys:
            values = values + state.get_setting("bias")
        if self.has_noise:
            values = values + state.get_setting("noise") * noise
        if "resolution" in self._keys:
            values = quantize_values(self._backend, values, state.get_setting("resolution"))
        return values

    def _apply_delays(self, state: InstrumentState, series: Array) -> tuple[InstrumentState, Array]:
        xp, hold, substeps = self._backend.xp, self._substeps_per_sample, np.arange(self._timing.substeps)
        delays = xp.round(state.get_setting("delay") / self._timing.step_s).astype(np.int32)
        lines, outputs = [], []
        for channel, line in enumerate(state.delay_lines):
            output = series[..., channel]
            if line is not None:
                samples = xp.concat([line, output], axis=1)
                columns = line.shape[1] + (substeps - delays[:, channel, None]) // hold
                line, output = samples[:, output.shape[1] :], self._backend.gather_columns(samples, columns)
            lines.append(line)
            outputs.append(output)
        return state._replace(delay_lines=tuple(lines)), xp.stack(xp.broadcast_arrays(*outputs), axis=-1)


def advance_stiction_and_lag(
    backend: SimulationBackend,
    state: StictionAndLag,
    value: Array,
    sizes: Array,
    decays: Array,
    restick_substeps: int,
) -> tuple[StictionAndLag, Array]:
    """One substep. `decays` are the fractions of the lag's gap that remain in its state and in its output."""
    stiction, lagged = state
    if stiction is not None:
        stiction, value = advance_stiction(backend, stiction, value, sizes, restick_substeps)
    if lagged is None:
        return (stiction, None), value
    gap = value - lagged
    return (stiction, value - decays[0] * gap), value - decays[1] * gap


def scan_stiction_and_lag(
    backend: SimulationBackend, restick_substeps: int, state: Tree, values: Array
) -> Tree:
    """Filter `values` [substeps, plants] in open loop. `state` is (`StictionAndLag`, sizes, decays)."""
    memory, sizes, decays = state
    step = partial(
        advance_stiction_and_lag, backend, sizes=sizes, decays=decays, restick_substeps=restick_substeps
    )
    memory, values = backend.scan(step, memory, values, len(values))
    return (memory, sizes, decays), values


def compute_lag_weights(lag_in_steps: Doubles) -> tuple[Doubles, Doubles]:
    """The fractions of the gap to a held input that a lag closes by the step's end, and on average."""
    at_end = -np.expm1(-1 / np.maximum(lag_in_steps, 1e-12))
    return at_end, 1 - lag_in_steps * at_end
