"""The interface between the controller and a classical control law."""

from typing import NamedTuple, Protocol

from .array_backend import Array


class LawInputs(NamedTuple):
    """Each array is [..., columns], in engineering units."""

    signal_values: Array
    setpoint: Array
    error: Array
    applied: Array
    saturation_error: Array  # `applied` minus the previous unclipped command: the input of anti-windup.
    is_first_step: Array | None  # None if it is known to be false for the whole batch.


class ControlLaw(Protocol):
    memory_size: int

    def step(self, inputs: LawInputs, memory: Array) -> tuple[Array, Array]:
        """Return the unclipped command and the next memory."""
