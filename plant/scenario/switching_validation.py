"""Checks that algorithms and controllers match the actuators: discrete (`levels`) or continuous."""

import math

from ..errors import KeyValidationError, require_known_name
from .algorithm_registry import list_algorithms
from .baseline_registry import list_baselines
from .root_model import Scenario
from .training_options import ClassicalOptions

# The policy scores every combination of levels.
MAX_COMBINATIONS = 256


def check_switching(scenario: Scenario) -> None:
    is_discrete, training = scenario.has_discrete_actuators, scenario.training
    kind = "actuators with `levels`" if is_discrete else "continuous actuators"
    _check_actuators(scenario)
    algorithms = list_algorithms(is_discrete)
    if training.algorithm not in algorithms:
        raise KeyValidationError(
            ("training", "algorithm"),
            f"{training.algorithm} cannot train {kind}; use {', '.join(algorithms)}",
        )
    if is_discrete and any(fraction != 1 for fraction in training.authority.values()):
        raise KeyValidationError(
            ("training", "authority"), f"does not apply to {kind}: the policy commands them directly"
        )
    if is_discrete and training.polish and "polish" in training.model_fields_set:
        raise KeyValidationError(("training", "polish"), f"follows gradients, and {kind} have none")
    if is_discrete and scenario.plant.starts_balanced:
        raise KeyValidationError(
            ("plant", "start"), f"{kind} cannot be set to balance the plant; give start values"
        )
    types = list_baselines(is_discrete)
    for section in ("baseline", "fallback"):
        if controller := getattr(scenario, section):
            if controller.type not in ("auto", *types):
                raise KeyValidationError(
                    (section, "type"), f"{controller.type} cannot run {kind}; use {', '.join(types)}"
                )
            _check_switches(scenario, section, controller)


def _check_actuators(scenario: Scenario) -> None:
    discrete_names = [name for name, actuator in scenario.actuators.items() if actuator.levels]
    for name, actuator in scenario.actuators.items() if discrete_names else ():
        if not actuator.levels:
            raise KeyValidationError(
                ("actuators", name),
                f"is continuous, but {discrete_names[0]} has `levels`, "
                "and one policy cannot command both kinds; "
                "give it `levels` too, or leave it to the PLC's own controller under `plant.loops`",
            )
        for key in ("min_on", "min_off"):
            if scenario.episode and getattr(actuator, key) > scenario.episode / 4:
                raise KeyValidationError(
                    ("actuators", name, key), "is over a quarter of the `episode`; lengthen that"
                )
    if math.prod(len(scenario.actuators[name].levels) for name in discrete_names) > MAX_COMBINATIONS:
        raise KeyValidationError(
            ("actuators",),
            f"their levels make more than {MAX_COMBINATIONS} combinations; "
            "declare like units as one actuator whose levels count how many run",
        )


def _check_switches(scenario: Scenario, section: str, controller: ClassicalOptions) -> None:
    for name, switch in controller.switches.items():
        path = (section, "switches", name)
        require_known_name(path, "actuator", name, scenario.actuators)
        if switch.goal:
            require_known_name((*path, "goal"), "goal", switch.goal, scenario.goals)
        if switch.on_at and not switch.goal and len(scenario.goals) > 1:
            raise KeyValidationError(path, "needs the `goal` that its thresholds are about")
        step_count = len(scenario.actuators[name].levels) - 1
        if switch.on_at and len(switch.on_at) != step_count:
            raise KeyValidationError(
                (*path, "on_at"), f"needs {step_count} value(s): one for each step from a level to the next"
            )
