"""Deadband, stiction, backlash and quantization. Each passes its input's gradient straight through."""

from typing import NamedTuple

import numpy as np

from ...deploy.control.array_backend import Array
from .numpy_backend import SimulationBackend


class StictionState(NamedTuple):
    accepted: Array  # The last demand that left the deadband.
    position: Array
    direction: Array  # The sign of the last slip, or 0 while stuck.
    idle_substeps: Array
    output: Array

    @classmethod
    def create_at_rest(cls, value: Array) -> "StictionState":
        return cls(value, value, np.zeros_like(value), np.zeros_like(value), value)


def advance_stiction(
    backend: SimulationBackend, state: StictionState, demand: Array, sizes: Array, restick_substeps: int
) -> tuple[StictionState, Array]:
    """One substep. `sizes` are the deadband, the stiction and the backlash.

    A sliding signal sticks again when it reverses, or rests for `restick_substeps`.
    """
    xp, (deadband, stiction, backlash), value = backend.xp, sizes, backend.stop_gradient(demand)
    accepted = xp.where(xp.abs(value - state.accepted) > deadband, value, state.accepted)
    gap = accepted - state.position
    slips = (xp.abs(gap) > stiction) | (gap * state.direction > 0)
    idle_substeps = xp.where(slips, 0.0, state.idle_substeps + 1)
    resticks = (gap != 0) | (idle_substeps >= restick_substeps)
    direction = xp.where(slips, gap, xp.where(resticks, 0.0, state.direction))
    position = xp.where(slips, accepted, state.position)
    output = backend.clip(state.output, position - backlash / 2, position + backlash / 2)
    state = StictionState(accepted, position, direction, idle_substeps, output)
    return state, backend.pass_gradient(output, demand)


def quantize_values(backend: SimulationBackend, values: Array, resolution: Array) -> Array:
    """A `resolution` of 0 leaves the values as they are."""
    rounded = backend.xp.round(values / resolution) * resolution
    return backend.pass_gradient(backend.xp.where(resolution > 0, rounded, values), values)
