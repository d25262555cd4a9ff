"""Detects edits to a run's copy of its scenario, model and series after training began."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from math import isclose
from typing import Any

from ..deploy.control.control_laws import LawSpec
from ..deploy.control.controller import Controller
from ..deploy.control.signal_spec import SignalSpec
from ..plant.errors import KeyPath
from ..plant.scenario.baseline_registry import BASELINES
from ..plant.scenario.loader import apply_stage_overrides
from ..plant.scenario.root_model import Scenario
from ..plant.scenario.training_options import ClassicalOptions
from ..sims.closed_loop.equations import EquationPhysics
from ..sims.simulator_factory import compile_physics, get_backend
from ..sims.stage_resolver import resolve_stages
from .training.history import TrainingHistory
from .training.training_plan import TrainingPlan
from .training.validation import Validator

# These keys affect only the evaluation and labels, so `evaluate` uses their current values.
EDITABLE_KEYS = ("accept", "episode", "log", "name")
# Fields of `SignalSpec` that depend on tuning or on the release, and not on the scenario.
_COMPUTED_FIELDS = ("estimate", "offset", "quantized")
_REPLAY_TOLERANCE = 1e-4


def compute_digests(sections: Mapping[str, Any], files: Mapping[str, bytes]) -> dict[str, str]:
    """SHA-256 by top-level key and by file name. Comments, YAML layout and line endings do not count."""
    fixed_keys = [key for key in sections if key not in EDITABLE_KEYS]
    contents = {key: json.dumps(sections[key], default=str).encode() for key in fixed_keys}
    contents |= {name: content.replace(b"\r\n", b"\n") for name, content in files.items()}
    return {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}


def list_format_1_edits(scenario: Scenario, plan_json: bytes, history: TrainingHistory) -> Iterator[KeyPath]:
    """A run of format 1 has no digests, so its scenario is compared with what training stored."""
    plan, trained = TrainingPlan.model_validate_json(plan_json), json.loads(plan_json)["task"]["interface"]
    current = SignalSpec.from_scenario(scenario).model_dump(mode="json")
    yield from _list_differences(trained, current, ())
    authority = [scenario.training.get_authority(name) for name in scenario.actuators]
    if not scenario.has_discrete_actuators and authority != plan.task.trim.authority:
        yield "training", "authority"
    if not _is_declared_law(plan.incumbent, scenario.baseline):
        yield ("baseline",)
    if scenario.fallback and not _is_declared_law(plan.fallback, scenario.fallback):
        yield ("fallback",)
    declares_split = scenario.series and "held_out" in scenario.series.model_fields_set
    if declares_split and history.stages and not _has_stored_validation_cost(scenario, plan, history):
        yield "series", "held_out"


def _list_differences(trained: Any, current: Any, path: KeyPath) -> Iterator[KeyPath]:
    if not (isinstance(trained, dict) and isinstance(current, dict)):
        if trained != current:
            yield path
        return
    # Depth 1 maps signal names to their fields. At other depths, later releases add fields.
    for key in trained | current if len(path) == 1 else trained:
        if len(path) != 2 or key not in _COMPUTED_FIELDS:
            yield from _list_differences(trained.get(key), current.get(key), (*path, key))


def _is_declared_law(law: LawSpec, declared: ClassicalOptions) -> bool:
    """Whether `law` has the type, the commands and the settings of `declared`."""
    stored = law.model_dump(mode="json")
    declared_keys = declared.model_dump(mode="json", exclude_defaults=True)
    commands = declared_keys.get("commands")
    law_type = law.type if declared.type == "auto" else BASELINES[declared.type].law_type
    if law_type != law.type or commands != stored.get("commands"):
        return False
    return all(
        isclose(value, stored["gains"].get(actuator, {}).get(key, value), rel_tol=_REPLAY_TOLERANCE)
        for actuator, loop in declared_keys.get("loops", {}).items()
        for key, value in loop.items()
        if isinstance(value, float)
    )


def _has_stored_validation_cost(scenario: Scenario, plan: TrainingPlan, history: TrainingHistory) -> bool:
    """Validation episodes start in the training part of the series, so their cost identifies that part."""
    phase = history.stages[-1]
    stage = next((stage for stage in resolve_stages(scenario) if stage.name == phase.name), None)
    if stage is None:
        return False
    # The episode count of format 1, which is known here for equations only.
    physics = compile_physics(apply_stage_overrides(scenario, stage.declared), stage.real_instruments)
    if not isinstance(physics, EquationPhysics) or not get_backend(stage.simulator).integrates_rates:
        return True
    size = (0.01 + 0.001 * physics.count_operations()) * stage.compute_timing(scenario).substeps
    size += (len(scenario.sensors) + len(scenario.actuators)) / 8
    count = 8 * round(250_000 * scenario.training.effort / size / scenario.episode_step_count / 8)
    baseline = Controller(plan.task.interface, plan.incumbent)
    cost = Validator(scenario, stage, plan.task, baseline, max(64, min(512, count))).baseline.cost
    return isclose(cost, phase.baseline_cost, rel_tol=_REPLAY_TOLERANCE)
