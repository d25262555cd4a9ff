"""A plant given as equations, and its simulator."""

import math
from functools import partial
from graphlib import CycleError, TopologicalSorter

import numpy as np

from ...plant.expressions import Call, Term, walk_terms
from ...plant.parsing.field_types import compute_midpoint
from ...plant.scenario.root_model import Scenario
from ...plant.scenario.validation import iter_output_expressions
from ..simulator import DIVERGENCE_THRESHOLD, Doubles, Flags, Ids, Physics, Simulator, Timing
from .integrator import Integrator
from .numpy_backend import replace_rows
from .plc_loops import build_loop_equations
from .randomization import build_nominal_episode
from .tiered_execution import TieredFunction

MAX_DELAY_SUBSTEPS = 20_000


class EquationPhysics(Physics):
    def __init__(self, scenario: Scenario, real_instruments: bool = True) -> None:
        super().__init__(scenario)
        plant, self.definitions = scenario.plant, {}  # The integrator evaluates the definitions.
        terms = {name: definition.term for name, definition in plant.define.items()}
        rates = {name: plant.rates[name].term for name in plant.states}
        self._steady_starts: dict[str, Term] = {}
        for name, loop in plant.loops.items():
            if any(loop.noise):
                raise scenario.make_error(
                    ("plant", "loops", name, "noise"), "add it to `measures` as a disturbance"
                )
            loop_terms = build_loop_equations(name, loop, real_instruments)
            terms |= loop_terms.definitions
            rates |= loop_terms.rates
            self._steady_starts |= loop_terms.steady_starts
            self.bounds |= loop_terms.bounds
            self.nominal |= {key: compute_midpoint(bounds) for key, bounds in loop_terms.bounds.items()}
            self.starts |= dict.fromkeys(loop_terms.rates, (math.nan, math.nan))
        # The threshold scales with the initial state, which can be large (a particle count).
        start = build_nominal_episode(scenario, self).state[0]
        magnitudes = np.fmax(DIVERGENCE_THRESHOLD, 1e6 * np.nan_to_num(np.abs(start), posinf=0))
        self._divergence_thresholds = (10 ** np.ceil(np.log10(magnitudes))).tolist()
        self._terms: dict[str, Term] = {}
        for name, term in terms.items():
            self._terms[name] = self._extract_stateful_calls(term)
        self._rates = {name: self._extract_stateful_calls(term) for name, term in rates.items()}
        observed_names = {
            name for _, expression in iter_output_expressions(scenario) for name in expression.names
        }
        self.variables = [name for name in (*rates, *terms) if name in observed_names]
        self.variables += [f"{name}{part}" for name in self.delays for part in ("", ".source", ".time")]

    def count_operations(self) -> int:
        terms = (*self._terms.values(), *self._rates.values())
        return sum(isinstance(part, Call) for term in terms for part in walk_terms(term))

    def create_simulator(self, plant_count: int, timing: Timing, smooth: bool = False) -> Simulator:
        scenario = self._scenario
        graph = {
            n: [p for p in walk_terms(t) if isinstance(p, str) and p in self._terms]
            for n, t in self._terms.items()
        }
        try:
            order = list(TopologicalSorter(graph).static_order())
        except CycleError as error:
            raise scenario.make_error(
                ("plant", "loops"), f"defined in a circle: {' -> '.join(error.args[1])}"
            ) from None
        inputs = [*scenario.actuators, *scenario.disturbances, *(self.delays if smooth else ())]
        terms = {name: self._terms[name] for name in order if name not in inputs}
        if smooth:
            terms = {
                name: term.arguments[0] if isinstance(term, Call) and _is_stateful_call(term) else term
                for name, term in terms.items()
            }
        limits = {
            name: (-np.inf if state.min is None else state.min, np.inf if state.max is None else state.max)
            for name, state in scenario.plant.states.items()
            if (state.min, state.max) != (None, None)
        }
        equations = self._rates, limits, self._steady_starts, terms
        integrator = Integrator(
            list(self.nominal), inputs, *equations, self.variables, self._divergence_thresholds, timing
        )
        return EquationSimulator(integrator, plant_count)

    def _extract_stateful_calls(self, term: Term) -> Term:
        """Replaces each stateful call in `term` with the name of a new definition."""
        if not isinstance(term, Call):
            return term
        term = Call(
            term.function, tuple(self._extract_stateful_calls(argument) for argument in term.arguments)
        )
        if not _is_stateful_call(term):
            return term
        name = f"{term.function}#{len(self._terms)}"
        if term.function == "delay":
            self.delays.append(name)
            self._terms[f"{name}.source"], self._terms[f"{name}.time"] = term.arguments
            term = Call("delay", (f"{name}.source", f"{name}.time"))
        self._terms[name] = term
        return name


def _is_stateful_call(term: Term) -> bool:
    return isinstance(term, Call) and term.function in ("delay", "stick", "quantize")


class EquationSimulator:
    """Holds an `Integrator`'s state between calls."""

    def __init__(self, integrator: Integrator, plant_count: int) -> None:
        self.integrator = integrator
        self._extremes = np.empty((0, len(integrator.parameters)))  # Of all the parameters so far.
        # A caller that keeps the inputs within ranges sets them here, which can shorten the delay lines.
        self.input_ranges = [(-math.inf, math.inf)] * len(integrator.inputs)
        self._advance_period = [
            TieredFunction(partial(integrator.advance_period, trace=trace)) for trace in (False, True)
        ]
        self._operation_count = integrator.count_operations()
        columns = integrator.parameters, integrator.rates, integrator.inputs
        self.memory = integrator.create_state(*(np.zeros((plant_count, len(names))) for names in columns))
        self.memory.diverged[:] = False

    @property
    def state(self) -> Doubles:
        return np.asarray(self.memory.state)

    @property
    def diverged(self) -> Flags:
        return np.asarray(self.memory.diverged)

    def reset(self, ids: Ids, parameters: Doubles, state: Doubles, inputs: Doubles) -> None:
        if self.memory.delay_lines and len(ids):
            self._extend_delay_lines(parameters)
        self.memory = replace_rows(self.memory, ids, self.integrator.create_state(parameters, state, inputs))

    def _extend_delay_lines(self, parameters: Doubles) -> None:
        from .delay_bounds import compute_upper_bounds  # Imports mpmath.

        integrator, timing = self.integrator, self.integrator.timing
        values = np.vstack([np.nan_to_num(parameters), self._extremes])
        if np.array_equal(extremes := np.sort(values, axis=0)[[0, -1]], self._extremes):
            return
        self._extremes = extremes
        known = dict.fromkeys(integrator.rates, (-math.inf, math.inf)) | integrator.limits
        known |= zip(
            [*integrator.parameters, *integrator.inputs],
            [*extremes.T.tolist(), *self.input_ranges],
            strict=True,
        )
        bounds_s, lines = compute_upper_bounds(integrator.definitions, known), self.memory.delay_lines
        max_length = min(math.ceil(timing.max_delay_s / timing.step_s), MAX_DELAY_SUBSTEPS)
        for name, line in lines.items():
            # A power of 2, because each new length needs a new compilation.
            length = int(
                min(max_length, 2 ** np.ceil(np.log2(max(bounds_s[f"{name}.time"] / timing.step_s, 1))))
            )
            if line.shape[1] == 1:  # A view, because `reset` copies the line, which may be large.
                lines[name] = np.broadcast_to(line, (len(line), length))
            else:
                lines[name] = np.pad(line, ((0, 0), (max(length - line.shape[1], 0), 0)), mode="edge")

    def step(self, inputs: Doubles, trace: bool = False, braking: Flags | None = None) -> Doubles:
        advance_period = self._advance_period[trace]
        advance_period.add_work(self._operation_count, len(inputs))
        self.memory, variables = advance_period(self.memory, inputs)
        return np.asarray(variables)

    def read(self) -> Doubles:
        return np.asarray(self.memory.variables)
