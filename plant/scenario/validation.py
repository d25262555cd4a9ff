"""Checks across a scenario's sections. Names inside a model file are checked when it is compiled."""

import math
from collections.abc import Collection, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from ..errors import KeyPath, KeyValidationError, require_known_name
from ..expressions import CONSTANTS, Expression
from ..parsing.field_types import format_seconds
from .observability import ObservableSpans, contains_span, format_span
from .root_model import Scenario
from .simulator_registry import SIMULATORS
from .switching_validation import check_switching
from .training_options import ClassicalOptions

MAX_STEPS = 100_000
MAX_SUBSTEPS = 10_000
MAX_STAGES = 32


def check_consistency(scenario: Scenario) -> None:
    """Raise a KeyProblem for the first fault found."""
    for section in ("actuators", "sensors"):
        if not getattr(scenario, section):
            raise KeyValidationError((section,), "needs at least one entry")
    if str(scenario.plant.model).lower().endswith((".fmu", ".py")):
        raise KeyValidationError(("plant", "model"), "this file is code; name it as `plant.code`")
    (_check_model if scenario.plant.model else _check_equations)(scenario)
    _check_code(scenario)
    _check_parameters(scenario)
    _check_plant_names(scenario)
    _check_goals(scenario)
    _check_observability(scenario)
    _check_stages(scenario)
    check_switching(scenario)
    _check_classical(scenario, "baseline", scenario.baseline)
    if scenario.fallback:
        _check_classical(scenario, "fallback", scenario.fallback)


def sort_definitions(definitions: Mapping[str, Expression], path: KeyPath = ()) -> list[str]:
    """Return the names in topological order, each after those that it uses."""
    graph = {name: sorted(value.names & definitions.keys()) for name, value in definitions.items()}
    try:
        return list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        cycle = error.args[1]
        raise KeyValidationError((*path, cycle[0]), f"defined in a circle: {' -> '.join(cycle)}") from None


def map_plant_names(scenario: Scenario) -> dict[str, KeyPath]:
    """Map each name that the plant's expressions may use to the key path that declares it."""
    plant = scenario.plant
    sections: dict[KeyPath, Collection[str]] = {
        ("parameters",): scenario.parameters,
        ("plant", "states"): plant.states,
        ("plant", "define"): plant.define,
        ("plant", "loops"): plant.loops,
        ("disturbances",): scenario.disturbances,
        ("actuators",): scenario.actuators,
    }
    declared: dict[str, KeyPath] = {}
    for path, names in sections.items():
        for name in names:
            if name in declared:
                raise KeyValidationError(
                    (*path, name), f"is already the name of {'.'.join(map(str, declared[name]))}"
                )
            declared[name] = (*path, name)
    return declared


def iter_output_expressions(scenario: Scenario) -> Iterator[tuple[KeyPath, Expression]]:
    """Yield the expressions of sensors, goals, costs and stores, each with its key path."""
    for name, sensor in scenario.sensors.items():
        yield ("sensors", name, "reads"), sensor.reads
    for name, goal in scenario.goals.items():
        if goal.truth:
            yield ("goals", name, "truth"), goal.truth
    for section in ("costs", "stores"):
        for name, term in getattr(scenario, section).items():
            yield (section, name), term


def format_setpoint_name(channel: str) -> str:
    """Return the name of the setpoint `channel` in expressions."""
    return channel if "." in channel else f"{channel}.setpoint"


def _require_names(
    path: KeyPath, expression: Expression, known_names: Collection[str], allows_delay: bool = False
) -> None:
    for name in sorted(expression.names - CONSTANTS.keys()):
        require_known_name(path, "name", name, known_names)
    if expression.has_delay and not allows_delay:
        raise KeyValidationError(path, "delay() belongs in the equations' `define` or `rates`; name it there")


def _check_model(scenario: Scenario) -> None:
    for key in ("transfer", "state_space", "code", "states", "rates", "loops"):
        if getattr(scenario.plant, key):
            raise KeyValidationError(("plant", key), "belongs to equations, and this plant has a `model`")
    for section in ("actuators", "disturbances"):
        for name, signal in getattr(scenario, section).items():
            if not signal.drives:
                raise KeyValidationError((section, name), "needs `drives`, such as JOINT.effort")


def _check_equations(scenario: Scenario) -> None:
    plant = scenario.plant
    if not plant.states:
        forms = "a `model` file, `states` and their `rates`, `transfer` functions or `state_space`"
        raise KeyValidationError(
            ("plant",), "needs the `states` of its `code`" if plant.code else f"needs {forms}"
        )
    for name in plant.rates:
        require_known_name(("plant", "rates", name), "state", name, plant.states)
    for name in plant.start_values:
        require_known_name(("plant", "start", name), "state", name, plant.states)
    for name in plant.states:
        if name not in plant.rates and not _is_code_only(scenario):
            raise KeyValidationError(("plant", "states", name), "has no entry in `rates`")
    model_keys: list[tuple[KeyPath, object]] = [
        (("plant", "joints"), plant.joints),
        (("plant", "links"), plant.links),
    ]
    for name, actuator in scenario.actuators.items():
        model_keys += [(("actuators", name, key), getattr(actuator, key)) for key in ("drives", "brake")]
    model_keys += [
        (("disturbances", name, "drives"), disturbance.drives)
        for name, disturbance in scenario.disturbances.items()
    ]
    for path, value in model_keys:
        if value:
            raise KeyValidationError(
                path, "needs a `model`; equations use actuators and disturbances by name"
            )


def _is_code_only(scenario: Scenario) -> bool:
    return bool(scenario.plant.code and not scenario.plant.rates)


def _check_code(scenario: Scenario) -> None:
    plant = scenario.plant
    if plant.code and not plant.code_kind:
        raise KeyValidationError(("plant", "code"), "expected FILE.fmu, FILE.py or gymnasium:ENVIRONMENT")
    if plant.names and not plant.code:
        raise KeyValidationError(("plant", "names"), "needs `code`")
    if plant.code and plant.loops:
        raise KeyValidationError(("plant", "loops"), "cannot be closed around `code`; build the loop into it")
    if _is_code_only(scenario):
        for name, state in plant.states.items():
            if state.min is not None or state.max is not None:
                raise KeyValidationError(("plant", "states", name), "`min` and `max` belong to equations")


def _check_parameters(scenario: Scenario) -> None:
    for name, parameter in scenario.parameters.items():
        is_model_quantity = bool(scenario.plant.model) and "." in name
        if parameter.value is None and not is_model_quantity and not isinstance(parameter.vary, tuple):
            raise KeyValidationError(("parameters", name), "needs a `value`")
        try:
            parameter.compute_bounds(1.0 if parameter.value is None else parameter.value)
        except KeyValidationError as error:
            raise KeyValidationError(("parameters", name, *error.path), str(error)) from None


def _check_plant_names(scenario: Scenario) -> None:
    plant = scenario.plant
    known_names = dict.fromkeys(map_plant_names(scenario))
    equations: list[tuple[KeyPath, Expression]] = [
        (("plant", "define", name), value) for name, value in plant.define.items()
    ]
    equations += [(("plant", "rates", name), rate) for name, rate in plant.rates.items()]
    for name, loop in plant.loops.items():
        equations += [(("plant", "loops", name, key), getattr(loop, key)) for key in ("measures", "setpoint")]
    outputs = list(iter_output_expressions(scenario))
    if plant.model:
        known_names |= {
            name: None for _, expression in equations + outputs for name in expression.names if "." in name
        }
    if _is_code_only(scenario):
        known_names |= {name: None for _, expression in equations + outputs for name in expression.names}
    for path, expression in equations:
        _require_names(path, expression, known_names, allows_delay=bool(plant.rates))
    for path, expression in outputs:
        _require_names(path, expression, known_names)
    sort_definitions(plant.define, ("plant", "define"))
    for name, start in plant.start_values.items():
        if isinstance(start, Expression):
            path = ("plant", "start", name) if name in plant.start else ("plant", "states", name, "start")
            _require_names(path, start, [*scenario.parameters, *scenario.disturbances, *scenario.actuators])


def _list_controller_inputs(scenario: Scenario) -> Collection[str]:
    return dict.fromkeys(
        [*scenario.sensors, *scenario.derived, *map(format_setpoint_name, scenario.setpoint_ranges)]
    )


def _check_goals(scenario: Scenario) -> None:
    signals = [*scenario.sensors, *scenario.derived]
    readable = _list_controller_inputs(scenario)
    for name, derived in scenario.derived.items():
        if name in scenario.sensors:
            raise KeyValidationError(("derived", name), "is already the name of a sensor")
        _require_names(("derived", name), derived.value, readable)
    sort_definitions({name: signal.value for name, signal in scenario.derived.items()}, ("derived",))
    for name, goal in scenario.goals.items():
        if not goal.truth:
            require_known_name(("goals", name), "sensor", name, signals)
        limit = scenario.limits.get(name)
        allowed = limit and limit.inner_range
        if allowed and not allowed[0] <= goal.setpoint_range[0] <= goal.setpoint_range[1] <= allowed[1]:
            key = "column" if goal.column else "setpoint"
            raise KeyValidationError(("goals", name, key), f"reaches outside its limits, {list(allowed)}")
    for name in scenario.stores.keys() & (scenario.costs.keys() | scenario.goals.keys()):
        raise KeyValidationError(("stores", name), "is already the name of a cost or a goal")
    for name in scenario.limits:
        require_known_name(("limits", name), "sensor", name, signals)
    for name in scenario.accept.goals:
        require_known_name(("accept", name), "goal", name, scenario.goals)
    for path, names in (
        (("accept", "travel"), scenario.accept.travel),
        (("training", "authority"), scenario.training.authority),
    ):
        for name in names.keys() - {"*"}:
            require_known_name((*path, name), "actuator", name, scenario.actuators)


def _check_observability(scenario: Scenario) -> None:
    """A transmitter saturates at the ends of its range, so no limit or setpoint may lie beyond them."""
    spans = {format_setpoint_name(name): span for name, span in scenario.setpoint_ranges.items()}
    spans |= {name: sensor.range for name, sensor in scenario.sensors.items()}
    expressions = {name: signal.value for name, signal in scenario.derived.items()}
    turns = {name: signal.turn for name, signal in (scenario.sensors | scenario.derived).items()}
    observable = ObservableSpans(
        spans, {name: expressions[name] for name in sort_definitions(expressions)}, turns
    )
    for name, limit in scenario.limits.items():
        if unobservable := observable.find_unobservable_limit(name, limit):
            key, reason = unobservable
            raise KeyValidationError(("limits", name, key), f"{reason}; narrow `{key}`")
    for name, goal in scenario.goals.items():
        if (sensor := scenario.sensors.get(name)) and not contains_span(
            sensor.range, goal.setpoint_range, sensor.turn
        ):
            key = "column" if goal.column else "band" if goal.band else "setpoint"
            raise KeyValidationError(
                ("goals", name, key), f"reaches outside its sensor's range, {format_span(sensor.range)}"
            )


def _check_stages(scenario: Scenario) -> None:
    period, plant = format_seconds(scenario.period), scenario.plant
    kinds = sorted(name for name, entry in SIMULATORS.items() if entry.supports_plant(plant))
    if scenario.episode and not 2 <= scenario.episode / scenario.period <= MAX_STEPS:
        raise KeyValidationError(("episode",), f"must last between 2 and {MAX_STEPS:,} periods of {period}")
    if len(scenario.stages) > MAX_STAGES:
        raise KeyValidationError(("stages",), f"has more than the limit of {MAX_STAGES} stages")
    for index, stage in enumerate(scenario.stages):
        if stage.name in [earlier.name for earlier in scenario.stages[:index]]:
            raise KeyValidationError(
                ("stages", index, "name"), f"an earlier stage is also called {stage.name}"
            )
        if stage.simulator and stage.simulator not in kinds:
            kind = "a model, which needs " * bool(plant.model) + " or ".join(kinds)
            raise KeyValidationError(("stages", index, "simulator"), f"this plant is {kind}")
        if stage.step:
            substeps = scenario.period / stage.step
            step = format_seconds(stage.step)
            if substeps > MAX_SUBSTEPS:
                raise KeyValidationError(
                    ("stages", index, "step"), f"makes over {MAX_SUBSTEPS:,} steps per period"
                )
            if not math.isclose(substeps, round(substeps), rel_tol=1e-6):
                raise KeyValidationError(
                    ("stages", index, "step"), f"step {step} does not divide period {period}"
                )


def _check_classical(scenario: Scenario, section: str, controller: ClassicalOptions) -> None:
    signals = [*scenario.sensors, *scenario.derived]
    for name, loop in controller.loops.items():
        path = (section, "loops", name)
        require_known_name(path, "actuator", name, scenario.actuators)
        if loop.goal:
            require_known_name((*path, "goal"), "goal", loop.goal, scenario.goals)
        for source in loop.feedforward or {}:
            require_known_name(
                (*path, "feedforward", source), "signal", source, _list_controller_inputs(scenario)
            )
    for name in controller.at:
        require_known_name(
            (section, "at", name), "signal", name, [*signals, *scenario.goals, *scenario.actuators]
        )
    errors = [f"{name}.error" for name in scenario.goals]
    for name, command in controller.commands.items():
        require_known_name((section, name), "actuator", name, scenario.actuators)
        _require_names((section, name), command, [*_list_controller_inputs(scenario), *errors])
    for name in scenario.actuators if controller.type == "expression" else ():
        if name not in controller.commands:
            raise KeyValidationError((section,), f"needs an expression for the actuator {name}")
