"""The scenario's cost per step, on which both the policy and the baseline are tuned and evaluated."""

from collections.abc import Mapping

from ...deploy.control.array_backend import Array
from ...deploy.control.signal_spec import SignalSpec
from ...deploy.control.signals import SignalCalculator
from ...plant.expressions import Expression
from ...plant.parsing.field_types import compute_width
from ...plant.scenario.root_model import Scenario
from ..simulator import Physics
from .numpy_backend import SIMULATION
from .output_equations import OutputEquations, Scope


class CostFunction:
    def __init__(self, scenario: Scenario, physics: Physics) -> None:
        self._backend = backend = SIMULATION
        self.output_equations = OutputEquations(scenario, physics)
        self.signals = SignalCalculator(SignalSpec.from_scenario(scenario), backend)
        self._goals, self._user_costs, self._stores = list(scenario.goals), scenario.costs, scenario.stores
        goals, actuators = scenario.goals.values(), scenario.actuators.values()
        self._has_bands = any(goal.band for goal in goals)
        half_widths = [compute_width(goal.band) / 2 if goal.band else 0 for goal in goals]
        self._band_half_widths = backend.make_constant(half_widths)
        move_names = [f"{name} moves" for name in scenario.actuators]
        self.term_names = [*scenario.goals, *move_names, *scenario.costs]
        self.cost_columns = slice(len(goals) + len(actuators), len(self.term_names))
        self.store_columns = slice(len(self.term_names), None)
        self.term_names += scenario.stores
        weights, spans = [goal.weight / goal.tolerance for goal in goals], scenario.actuator_spans
        weights += list([actuator.move_cost for actuator in actuators] / (scenario.period * spans))
        weights += [1.0] * len(scenario.costs) + [1 / scenario.period] * len(scenario.stores)
        self.weights = backend.make_constant(weights)

    def compute_goal_values(self, scope: Scope, sensors: Array, setpoint: Array) -> Array:
        """[..., goals]: the true value of each goal's controlled variable."""
        values = self.signals.compute_goal_values(self.signals.compute_signals(sensors, setpoint))
        true_values = self.output_equations.compute_true_goals(scope)
        if not true_values:
            return values
        columns = [true_values.get(name, values[..., index]) for index, name in enumerate(self._goals)]
        return self.output_equations.stack_columns(columns, scope)

    def compute_errors(self, goal_values: Array, setpoint: Array) -> Array:
        """Setpoint minus value. For a goal with a band, the signed distance to the band, and 0 inside it."""
        errors = self.signals.compute_errors(goal_values, setpoint)
        if self._has_bands:
            return errors - self._backend.clip(errors, -self._band_half_widths, self._band_half_widths)
        return errors

    def compute_store_values(self, scope: Scope) -> Array:
        """[..., stores]: the value of each of the scenario's `stores`, in cost units."""
        return self._evaluate_expressions(self._stores, scope)

    def compute_terms(self, scope: Scope, errors: Array, moves: Array, store_losses: Array) -> Array:
        """[..., terms]: the unweighted terms, ordered as `term_names`. The cost is `terms @ weights`."""
        deviations = self._backend.xp.abs(self._backend.join_columns([errors, moves]))
        user_costs = self._evaluate_expressions(self._user_costs, scope)
        return self._backend.join_columns([deviations, user_costs, store_losses])

    def _evaluate_expressions(self, expressions: Mapping[str, Expression], scope: Scope) -> Array:
        values = [self.output_equations.evaluate_expression(term, scope) for term in expressions.values()]
        return self.output_equations.stack_columns(values, scope) if values else scope[""][..., :0]
