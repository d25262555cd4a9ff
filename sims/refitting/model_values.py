"""Exposes a model file's masses, friction and damping as parameters, so that a refit can change them."""

from ...plant.scenario.loader import apply_changes, apply_stage_overrides
from ...plant.scenario.root_model import Scenario
from ..multibody.model_names import list_object_names


def add_model_parameters(scenario: Scenario) -> Scenario:
    """Declare each nonzero value that all stages' models have as a constant parameter."""
    if not scenario.plant.model:
        return scenario
    staged = [apply_stage_overrides(scenario, stage) for stage in scenario.stages]
    first, *others = map(_list_parameter_names, staged or [scenario])
    common = set(first).intersection(*others) - scenario.parameters.keys()
    return apply_changes(scenario, {f"parameters.{name}": {} for name in first if name in common})


def _list_parameter_names(scenario: Scenario) -> list[str]:
    from ..multibody.model_file import compile_model  # Deferred, because it imports the physics engines.

    model = compile_model(scenario)
    bodies, joints = list_object_names(model, "body"), list_object_names(model, "joint")
    fields = [
        ("mass", bodies, model.body_mass * (model.body_weldid > 0)),
        ("friction", joints, model.dof_frictionloss[model.jnt_dofadr]),
        ("damping", joints, model.dof_damping[model.jnt_dofadr]),
    ]
    return [
        f"{name}.{field}"
        for field, names, values in fields
        for name, value in zip(names, values, strict=True)
        if name and value
    ]
