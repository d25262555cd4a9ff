"""A PID that the PLC already runs, rewritten as further states and definitions of the plant."""

from typing import NamedTuple

from ...plant.expressions import Call, Expression, Term
from ...plant.parsing.field_types import compute_midpoint
from ...plant.scenario.dynamics import PlantLoop

_DERIVATIVE_FILTER = 10
# The functions applied to the output, in order, with the keys that become their per-episode parameters.
_IMPERFECTIONS = {
    "+": ["bias"],
    "delay": ["delay"],
    "quantize": ["resolution"],
    "stick": ["deadband", "stiction", "backlash"],
}


class LoopEquations(NamedTuple):
    definitions: dict[str, Term]
    rates: dict[str, Term]
    steady_starts: dict[str, Term]
    bounds: dict[str, tuple[float, float]]


def build_loop_equations(name: str, loop: PlantLoop, real_instruments: bool) -> LoopEquations:
    """ISA form with the derivative on the measurement, and the integral by external reset."""
    bias, filtered, lagged = f"{name}.bias_term", f"{name}.filtered", f"{name}.lagged"
    definitions = {f"{name}.measures": loop.measures.term, f"{name}.setpoint": loop.setpoint.term}
    equations = LoopEquations(definitions, {}, {}, {})

    def add_state(state: str, rate: str, steady_start: Term) -> None:
        equations.rates[state], equations.steady_starts[state] = Expression.parse(rate).term, steady_start

    action = f"{name}.setpoint - {name}.measures"
    if loop.derivative_time:
        action += f" - {_DERIVATIVE_FILTER} * ({name}.measures - {filtered})"
        bandwidth = _DERIVATIVE_FILTER / loop.derivative_time
        add_state(filtered, f"({name}.measures - {filtered}) * {bandwidth}", f"{name}.measures")
    start = compute_midpoint(loop.range) if loop.start is None else loop.start
    if loop.integral_time:
        add_state(bias, f"({name}.demand - {bias}) / {loop.integral_time}", start)
    else:
        definitions[bias] = start
    demand = f"clip({bias} + {loop.gain} * ({action}), {loop.range[0]}, {loop.range[1]})"
    definitions[f"{name}.demand"] = Expression.parse(demand).term
    output: Term = f"{name}.demand"
    for function, keys in _IMPERFECTIONS.items():
        if real_instruments and any(any(getattr(loop, key)) for key in keys):
            parameters = {f"{name}.{key}": getattr(loop, key) for key in keys}
            equations.bounds.update(parameters)
            output = Call(function, (output, *parameters))
    if real_instruments and any(loop.lag):
        equations.bounds[f"{name}.lag"], definitions[f"{name}.moved"] = loop.lag, output
        add_state(lagged, f"({name}.moved - {lagged}) / {name}.lag", start)
        output = lagged
    definitions[name] = output
    return equations
