"""Classical control laws. PID and LQR are both stored as one linear law with capped errors."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from ...plant.expressions import Expression
from ...plant.parsing.base_model import SectionModel
from .array_backend import Array, make_column_slices
from .hysteresis_law import HysteresisLaw, HysteresisLawSpec
from .law_protocol import ControlLaw, LawInputs
from .signal_spec import SignalSpec
from .signals import SignalCalculator


class LinearLawSpec(SectionModel):
    type: Literal["pid", "lqr"]
    # The gains in engineering terms, for display only. The law uses the matrices.
    gains: dict[str, Any] = {}
    signal_origin: list[float]
    setpoint_origin: list[float]
    command_origin: list[float]
    error_cap: list[float]  # [2 x goals]: bounds on the proportional errors, then on the integrands.
    start: list[list[float]]  # [signals + actuators, states]
    update: list[list[float]]  # [LinearInputRows, actuators + states]


class ExpressionLawSpec(SectionModel):
    type: Literal["expression"] = "expression"
    commands: dict[str, Expression]


LawSpec = Annotated[LinearLawSpec | HysteresisLawSpec | ExpressionLawSpec, Field(discriminator="type")]
TunedLawSpec = LinearLawSpec | HysteresisLawSpec


class LinearInputRows(NamedTuple):
    """The rows of `LinearLawSpec.update` that multiply each input."""

    signal: slice
    setpoint: slice
    error: slice
    integrand: slice
    change: slice
    applied: slice
    saturation_error: slice
    state: slice

    @classmethod
    def build_layout(cls, signal_spec: SignalSpec, state_count: int) -> "LinearInputRows":
        signals, goals = len(signal_spec.signals), len(signal_spec.goals)
        actuators = len(signal_spec.actuators)
        widths = signals, len(signal_spec.setpoints), goals, goals, signals, actuators, actuators, state_count
        return cls(*make_column_slices(*widths))


class LinearLaw:
    """One matrix product per period. Signals, setpoints and commands are deviations from their origins.

        v = (signals, setpoints, capped errors, capped integrands, change of the signals, applied,
             saturation error, state)
        (command, next state) = v @ update
        initial state = (signals, applied) @ start

    Several specs of one shape run in parallel on [specs, batch, columns].
    """

    def __init__(self, specs: Sequence[LinearLawSpec], signals: SignalCalculator) -> None:
        def stack_field(key: str) -> Array:
            values = np.array([getattr(spec, key) for spec in specs])
            if len(specs) == 1:
                return signals.backend.make_constant(values[0])
            return signals.backend.make_constant(values[:, None] if values.ndim == 2 else values)

        first_spec = specs[0]
        self._signals = signals
        self._signal_origin = signals.backend.make_constant(first_spec.signal_origin)
        self._setpoint_origin = signals.backend.make_constant(first_spec.setpoint_origin)
        self._command_origin = signals.backend.make_constant(first_spec.command_origin)
        self._error_cap = stack_field("error_cap")
        self._negative_error_cap = -self._error_cap
        self._start_matrix = stack_field("start")
        self._update_matrix = stack_field("update")
        self._result_layout = (len(first_spec.command_origin), len(first_spec.start[0]))
        self._memory_layout = (len(first_spec.start[0]), len(first_spec.signal_origin))
        self.memory_size = sum(self._memory_layout)

    def step(self, inputs: LawInputs, memory: Array) -> tuple[Array, Array]:
        backend, wrap = self._signals.backend, self._signals.wrap_angles
        deviation = wrap(inputs.signal_values - self._signal_origin)
        applied = inputs.applied - self._command_origin
        if inputs.is_first_step is not None:
            initial_memory = backend.join_columns(
                [backend.join_columns([deviation, applied]) @ self._start_matrix, deviation]
            )
            memory = backend.xp.where(inputs.is_first_step, initial_memory, memory)
        state, previous_deviation = backend.split_columns(memory, self._memory_layout)
        errors = backend.clip(
            backend.join_columns([inputs.error, inputs.error]), self._negative_error_cap, self._error_cap
        )
        setpoint = inputs.setpoint - self._setpoint_origin
        law_vector = backend.join_columns(
            [
                deviation,
                setpoint,
                errors,
                wrap(deviation - previous_deviation),
                applied,
                inputs.saturation_error,
                state,
            ]
        )
        command, state = backend.split_columns(law_vector @ self._update_matrix, self._result_layout)
        return command + self._command_origin, backend.join_columns([state, deviation])


class ExpressionLaw:
    memory_size = 0

    def __init__(self, spec: ExpressionLawSpec, signals: SignalCalculator) -> None:
        self._signals = signals
        self._commands = [spec.commands[name] for name in signals.signal_spec.actuators]

    def step(self, inputs: LawInputs, memory: Array) -> tuple[Array, Array]:
        backend = self._signals.backend
        scope = self._signals.build_scope(inputs.signal_values, inputs.setpoint)
        scope |= {
            f"{name}.error": inputs.error[..., i] for i, name in enumerate(self._signals.signal_spec.goals)
        }
        commands = [command.evaluate(scope, backend.xp, backend.dtype) for command in self._commands]
        return backend.stack_columns(commands, inputs.signal_values), memory


def build_law(spec: LawSpec | Sequence[TunedLawSpec], signals: SignalCalculator) -> ControlLaw:
    """A sequence of specs must share one type and shape."""
    if isinstance(spec, ExpressionLawSpec):
        return ExpressionLaw(spec, signals)
    specs: Any = spec if isinstance(spec, Sequence) else [spec]
    return (HysteresisLaw if specs[0].type == "hysteresis" else LinearLaw)(specs, signals)
