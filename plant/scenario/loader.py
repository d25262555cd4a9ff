"""Builds a validated `Scenario` from a file or a document, and rebuilds it with changes."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from ..errors import InputError, KeyValidationError, format_unknown_name
from ..parsing.base_model import Document
from .change_validation import require_effective_changes
from .linear_models import expand_linear_models
from .root_model import Scenario
from .signals import Actuator, Sensor
from .time_series import load_series
from .training_options import StageOptions
from .validation import check_consistency

_SECTIONS_FIXED_ACROSS_STAGES = (
    "period",
    "episode",
    "goals",
    "limits",
    "derived",
    "stages",
    "training",
    "baseline",
    "series",
)
_SIGNAL_KEYS_FIXED_ACROSS_STAGES = ("unit", "range", "levels", "min_on", "min_off")


def load_scenario(source: str | Path | Scenario, changes: Mapping[str, Any] | None = None) -> Scenario:
    """Read a scenario file, a directory's `scenario.yaml` or a shipped example, with `key.path` changes.

    Unlike `apply_changes`, it rejects changes that have no effect, because these come from the user.
    """
    if isinstance(source, Scenario) and not changes:
        return source
    document = source.document if isinstance(source, Scenario) else read_scenario_document(source)
    scenario = build_scenario(document.apply_changes(changes or {}))
    require_effective_changes(document, scenario, changes or {})
    return scenario


def list_example_paths() -> dict[str, Path]:
    """The shipped scenarios by name. Equipment files have a second suffix, as in `NAME.modbus.yaml`."""
    directory = Path(str(files("bumpless.configs")))
    return {path.stem: path for path in sorted(directory.glob("*.yaml")) if len(path.suffixes) == 1}


def read_scenario_document(source: str | Path) -> Document:
    path = Path(source)
    if not path.is_file() and isinstance(source, str) and source in list_example_paths():
        path = list_example_paths()[source]
    elif path.is_dir():
        path /= "scenario.yaml"
    elif not path.exists() and not path.suffix:
        raise InputError(
            f"no such file, and {format_unknown_name('example', str(source), list_example_paths())}"
        )
    return Document.read(path)


def build_scenario(document: Document, model_class: type[Scenario] = Scenario) -> Scenario:
    """Validate `document`, expand its linear models, read its series and check every stage."""
    scenario = document.validate_as(model_class)
    try:
        external_names = [*scenario.parameters, *scenario.disturbances, *scenario.actuators]
        bounds = {
            name: parameter.compute_bounds(parameter.value or 1.0)
            for name, parameter in scenario.parameters.items()
        }
        plant = expand_linear_models(scenario.plant, external_names, bounds)
        scenario = scenario.model_copy(update={"name": scenario.name or document.path.stem, "plant": plant})
        scenario._document = document
        scenario, scenario._series_data = load_series(scenario)
        check_consistency(scenario)
        scenario.require_bounded_delays(scenario.period)
    except KeyValidationError as error:
        raise document.make_error(error.path, str(error)) from None
    if scenario.has_discrete_actuators:  # `training.polish` needs gradients, and discrete levels have none.
        training = scenario.training.model_copy(update={"polish": False})
        scenario = scenario.model_copy(update={"training": training})
    for stage in scenario.stages:
        apply_stage_overrides(scenario, stage)
    return scenario


def apply_changes(scenario: Scenario, changes: Mapping[str, Any]) -> Scenario:
    """Rebuild `scenario` from its document, with each `key.path` in `changes` set to its value."""
    return build_scenario(scenario.document.apply_changes(changes))


def apply_stage_overrides(scenario: Scenario, stage: StageOptions) -> Scenario:
    if not stage.overrides:
        return scenario
    path = ("stages", [other.name for other in scenario.stages].index(stage.name), "overrides")
    for key in stage.overrides:
        if key.split(".")[0] in _SECTIONS_FIXED_ACROSS_STAGES:
            raise scenario.make_error((*path, key), "cannot differ between stages")
    staged = apply_changes(scenario, {**stage.overrides, "stages": None})
    if _list_fixed_signal_settings(staged) != _list_fixed_signal_settings(scenario):
        raise scenario.make_error(
            path, "must keep the names, units, ranges and levels of sensors and actuators"
        )
    return staged


def _list_fixed_signal_settings(scenario: Scenario) -> list[tuple[str, list[Any]]]:
    sections: tuple[Mapping[str, Sensor | Actuator], ...] = (scenario.sensors, scenario.actuators)
    return [
        (name, [getattr(signal, key, None) for key in _SIGNAL_KEYS_FIXED_ACROSS_STAGES])
        for section in sections
        for name, signal in section.items()
    ]
