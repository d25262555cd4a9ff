"""Integrates a plant's equations over one period by fourth-order Runge-Kutta, as a pure function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...deploy.control.array_backend import Array
from ...plant.expressions import Call, Term, evaluate_term, walk_terms
from ..simulator import Doubles, Timing
from .numpy_backend import SIMULATION, SimulationBackend, map_leaves
from .stiction import StictionState, advance_stiction, quantize_values

Scope = dict[str, Array]


class IntegratorState(NamedTuple):
    state: Array
    variables: Array
    diverged: Array
    parameters: Array
    delay_lines: dict[str, Array]  # [plants, past substeps], oldest first.
    stiction: dict[str, StictionState]


@dataclass(frozen=True)
class Integrator:
    parameters: list[str]
    inputs: list[str]
    rates: dict[str, Term]
    limits: dict[str, tuple[float, float]]  # Of the states that have any.
    steady_starts: dict[str, Term]  # The start of a state that is given as NaN.
    definitions: dict[str, Term]  # In evaluation order. A stateful call is a whole definition.
    variables: list[str]
    divergence_thresholds: list[float]
    timing: Timing
    backend: SimulationBackend = SIMULATION

    def list_calls(self, function: str) -> list[str]:
        return [name for name, term in self.definitions.items() if getattr(term, "function", "") == function]

    def count_operations(self) -> int:
        """Array operations per period."""
        terms = (*self.definitions.values(), *self.rates.values())
        call_count = sum(isinstance(part, Call) for term in terms for part in walk_terms(term))
        return self.timing.substeps * (4 * call_count + 16 * len(self.rates))

    @np.errstate(all="ignore")
    def create_state(self, parameters: Doubles, state: Doubles, inputs: Doubles) -> IntegratorState:
        """As if `inputs` had long been applied. Each delay line has one sample."""
        known = self._name_columns(self.parameters, parameters) | self._name_columns(self.inputs, inputs)
        states = self._name_columns(list(self.rates), state)
        scope = self._evaluate_definitions(known, states, lambda name, arguments: arguments[0])
        for name, term in self.steady_starts.items():
            scope[name] = np.where(np.isnan(scope[name]), self._evaluate_term(term, scope), scope[name])
        states = {name: scope[name] for name in self.rates}
        scope = self._evaluate_definitions(known, states, lambda name, arguments: arguments[0])
        state, zeros = self._stack_columns(list(self.rates), scope, state), np.zeros(len(state))
        diverged = self._detect_divergence(state)
        return IntegratorState(
            state,
            np.where(diverged[:, None], 0, self._stack_columns(self.variables, scope, state)),
            diverged,
            parameters,
            {name: (scope[name] + zeros)[:, None] for name in self.list_calls("delay")},
            {name: StictionState.create_at_rest(scope[name] + zeros) for name in self.list_calls("stick")},
        )

    def advance_period(
        self, memory: IntegratorState, inputs: Array, trace: bool = False, context: object = None
    ) -> tuple[IntegratorState, Array]:
        """As `Simulator.step`. A plant that diverges keeps its last state, and its variables are 0."""
        substeps = self.timing.substeps
        memory, variables = self._advance_substeps(
            self._extend_lines(memory, substeps), inputs, trace, 0, substeps
        )
        return self._trim_lines(memory, substeps), variables

    def advance_periods(self, memory: IntegratorState, inputs: Array) -> tuple[IntegratorState, Array]:
        """An open-loop run on [periods, plants, substeps, inputs]. The variables are NaN after a divergence.

        Unlike a loop over `advance_period`, this copies the delay lines only once.
        """
        starts, total = np.arange(len(inputs)) * self.timing.substeps, len(inputs) * self.timing.substeps

        def run_period(memory: IntegratorState, row: tuple[Array, Array]) -> tuple[IntegratorState, Array]:
            memory = self._advance_substeps(memory, row[0], False, row[1], total)[0]
            return memory, self.backend.xp.where(memory.diverged[:, None], np.nan, memory.variables)

        memory = self._extend_lines(memory, total)
        memory, variables = self.backend.scan(run_period, memory, (inputs, starts), len(inputs))
        return self._trim_lines(memory, total), variables

    def _extend_lines(self, memory: IntegratorState, length: int) -> IntegratorState:
        xp, zeros = self.backend.xp, self.backend.xp.zeros((len(memory.state), length))
        return memory._replace(
            delay_lines=map_leaves(lambda line: xp.hstack([line, zeros]), memory.delay_lines)
        )

    def _trim_lines(self, memory: IntegratorState, length: int) -> IntegratorState:
        return memory._replace(delay_lines=map_leaves(lambda line: line[:, length:], memory.delay_lines))

    def _advance_substeps(
        self, memory: IntegratorState, inputs: Array, trace: bool, start: Array, added_columns: int
    ) -> tuple[IntegratorState, Array]:
        """One period, which writes to the delay lines from column `start` of their `added_columns`."""
        backend, xp, substeps = self.backend, self.backend.xp, self.timing.substeps
        parameters, zeros = self._name_columns(self.parameters, memory.parameters), 0 * memory.diverged
        held_inputs = self._name_columns(self.inputs, inputs[:, -1])

        def advance_substep(carry: Any, current: Any) -> tuple[Any, Any]:
            (states, _, lines, stiction), (index, row) = carry, current
            known = parameters | (held_inputs if row is None else self._name_columns(self.inputs, row))
            lines, stiction, reported = dict(lines), dict(stiction), {}

            def advance_call(name: str, arguments: list[Array]) -> Array:
                source = arguments[0] + zeros
                if name in stiction:
                    stiction[name], value = advance_stiction(
                        backend, stiction[name], source, arguments[1:], substeps
                    )
                    known[name] = reported[name] = value
                    return value
                length = lines[name].shape[1] - added_columns
                lines[name] = backend.set_column(lines[name], length + index, source)
                delay = xp.where(arguments[1] > 0, xp.minimum(arguments[1] / self.timing.step_s, length), 0)
                delay = xp.round(delay).astype(np.int32) + zeros
                # At the substep's end the output has moved on by one sample.
                columns = length + index - xp.stack([delay, xp.maximum(delay - 1, 0)], axis=1)
                known[name], reported[name] = backend.gather_columns(lines[name], columns).T
                return known[name]

            if lines or stiction:
                self._evaluate_definitions(known, states, advance_call)
            states = backend.checkpoint(self._integrate_substep)(known, states)
            return (states, reported, lines, stiction), (states | reported if trace else None)

        lines = memory.delay_lines
        reported = dict.fromkeys([*lines, *memory.stiction], xp.zeros(len(inputs)))
        carry = self._name_columns(list(self.rates), memory.state), reported, lines, memory.stiction
        rows = xp.swapaxes(inputs, 0, 1) if inputs.shape[1] > 1 else None
        carry, history = backend.scan(advance_substep, carry, (start + np.arange(substeps), rows), substeps)
        states, reported, lines, stiction = carry
        if trace and rows is not None:
            held_inputs = self._name_columns(self.inputs, rows)
        values = history if trace else states | reported
        scope = self._evaluate_definitions(parameters | held_inputs | values, {})
        template = xp.zeros((substeps if trace else 1, len(inputs), 1))
        variables = xp.swapaxes(self._stack_columns(self.variables, scope, template), 0, 1)
        state = self._stack_columns(list(self.rates), states, memory.state)
        diverged = memory.diverged | self._detect_divergence(state)
        variables = xp.where(diverged[:, None, None], 0, variables)
        state = xp.where(diverged[:, None], memory.state, state)
        memory = IntegratorState(state, variables[:, -1], diverged, memory.parameters, lines, stiction)
        return memory, variables

    def _integrate_substep(self, known: Scope, states: Scope) -> Scope:
        # k1 = f(x), k2 = f(x + h k1 / 2), k3 = f(x + h k2 / 2), k4 = f(x + h k3)
        # x' = x + h (k1 + 2 k2 + 2 k3 + k4) / 6
        step_s, slopes, moved = self.timing.step_s, [], states
        for fraction in (0.5, 0.5, 1.0, None):
            scope = self._evaluate_definitions(known, moved)
            slopes.append({name: self._evaluate_term(term, scope) for name, term in self.rates.items()})
            if fraction:
                moved = {name: states[name] + fraction * step_s * slopes[-1][name] for name in states}
        k1, k2, k3, k4 = slopes
        return self._clip_states(
            {x: states[x] + step_s / 6 * (k1[x] + 2 * (k2[x] + k3[x]) + k4[x]) for x in states}
        )

    def _evaluate_definitions(
        self, known: Scope, states: Scope, evaluate_call: Callable[[str, list[Array]], Array] | None = None
    ) -> Scope:
        """Without `evaluate_call`, `known` must hold the value of each stateful call."""
        scope = known | self._clip_states(states)
        for name, term in self.definitions.items():
            function = getattr(term, "function", "")
            if function not in ("delay", "stick", "quantize"):
                scope[name] = self._evaluate_term(term, scope)
            elif isinstance(term, Call) and name not in scope:
                arguments = [self._evaluate_term(argument, scope) for argument in term.arguments]
                if function == "quantize":
                    scope[name] = quantize_values(self.backend, *arguments)
                elif evaluate_call:
                    scope[name] = evaluate_call(name, arguments)
        return scope

    def _evaluate_term(self, term: Term, scope: Scope) -> Array:
        return evaluate_term(term, scope, self.backend.xp, np.float64, self.backend.drop_nonfinite_gradient)

    def _clip_states(self, states: Scope) -> Scope:
        limits = self.limits
        return {
            x: self.backend.clip(value, *limits[x]) if x in limits else value for x, value in states.items()
        }

    def _detect_divergence(self, state: Array) -> Array:
        return ~(self.backend.xp.abs(state) < np.array(self.divergence_thresholds)).all(axis=1)

    def _stack_columns(self, names: list[str], scope: Scope, like: Array) -> Array:
        return self.backend.stack_columns([scope[name] for name in names], like) if names else like[..., :0]

    def _name_columns(self, names: list[str], values: Array) -> Scope:
        return {name: values[..., column] for column, name in enumerate(names)}
