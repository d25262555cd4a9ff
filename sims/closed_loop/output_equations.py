"""Evaluates the scenario's output expressions: true sensor values, true goal values and cost terms."""

from ...deploy.control.array_backend import Array
from ...plant.errors import KeyPath
from ...plant.expressions import Expression, evaluate_term
from ...plant.scenario.root_model import Scenario
from ...plant.units import get_conversion
from ..simulator import Physics
from .numpy_backend import SIMULATION

Scope = dict[str, Array]


class OutputEquations:
    def __init__(self, scenario: Scenario, physics: Physics) -> None:
        self._backend, self._definitions = SIMULATION, physics.definitions
        self._names = list(physics.nominal), [*scenario.actuators, *scenario.disturbances], physics.variables

        def resolve_unit_scale(path: KeyPath, expression: Expression, unit: str) -> tuple[Expression, float]:
            """An expression that is a single model quantity is converted to `unit`."""
            try:
                source = physics.get_unit(expression.term) if isinstance(expression.term, str) else ""
                return expression, get_conversion(source, unit)[0]
            except ValueError as error:
                raise scenario.make_error((*path, "unit"), str(error)) from None

        self._sensors = [
            resolve_unit_scale(("sensors", name), sensor.reads, sensor.unit)
            for name, sensor in scenario.sensors.items()
        ]
        signals = scenario.goals | scenario.sensors | scenario.derived
        self._true_goals = {
            name: resolve_unit_scale(("goals", name), goal.truth, signals[name].unit)
            for name, goal in scenario.goals.items()
            if goal.truth
        }

    def build_scope(self, parameters: Array, inputs: Array, variables: Array) -> Scope:
        """Maps each name to its column. The arrays' leading axes must broadcast together."""
        groups = zip(self._names, (parameters, inputs, variables), strict=True)
        scope = {name: values[..., column] for names, values in groups for column, name in enumerate(names)}
        scope[""] = inputs[..., :1] if variables.shape[-1] == 0 else variables[..., :1]
        for name, definition in self._definitions.items():
            scope[name] = self.evaluate_expression(definition, scope)
        return scope

    def evaluate_expression(self, expression: Expression, scope: Scope, scale: float = 1.0) -> Array:
        backend = self._backend
        value = evaluate_term(expression.term, scope, backend.xp, float, backend.drop_nonfinite_gradient)
        return value if scale == 1 else value * scale

    def stack_columns(self, values: list[Array], scope: Scope) -> Array:
        """Stack values, giving constants the scope's batch shape."""
        return self._backend.stack_columns(values, scope[""])

    def compute_sensors(self, scope: Scope) -> Array:
        values = [self.evaluate_expression(reads, scope, scale) for reads, scale in self._sensors]
        return self.stack_columns(values, scope)

    def compute_true_goals(self, scope: Scope) -> dict[str, Array]:
        goals = self._true_goals.items()
        return {name: self.evaluate_expression(truth, scope, scale) for name, (truth, scale) in goals}
