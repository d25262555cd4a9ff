"""Writes fitted values, ranges and noise levels into a scenario."""

from collections.abc import Callable, Mapping
from typing import Any

from ...plant.scenario.loader import apply_changes, apply_stage_overrides
from ...plant.scenario.root_model import Scenario
from ...plant.scenario.signals import Sensor
from .estimation import Estimate
from .uncertainty import FittedValue


def round_significant(value: float, digit_count: int = 5) -> float:
    return float(f"{value:.{digit_count}g}")


def build_fitted_changes(
    estimate: Estimate, values: Mapping[str, FittedValue], should_set_noise: Callable[[Sensor, float], bool]
) -> dict[str, Any]:
    """`should_set_noise` receives each sensor and the estimated standard deviation of its noise."""
    scenario, changes = estimate.layout.scenario, dict[str, Any]()
    for name, fitted in values.items():
        vary = list(map(round_significant, fitted.vary))
        if name in scenario.parameters:
            changes[f"parameters.{name}"] = {"value": round_significant(fitted.value), "vary": vary}
        elif not estimate.targets[name].is_nuisance:
            changes[name] = vary
    for (name, sensor), noise_std in zip(scenario.sensors.items(), estimate.noise_std, strict=True):
        if noise_std and should_set_noise(sensor, noise_std):
            changes[f"sensors.{name}.noise"] = round_significant(noise_std, 2)
    return changes


def apply_staged_changes(scenario: Scenario, changes: dict[str, Any]) -> Scenario:
    """A key that the last stage also overrides is changed there too, or the stage would revert it."""
    if scenario.stages:
        stage = scenario.stages[-1]
        stage_changes = {
            key: value
            for key, value in changes.items()
            if any(f"{key}.".startswith(f"{path}.") or path.startswith(f"{key}.") for path in stage.overrides)
        }
        stage_only = apply_stage_overrides(scenario, stage).parameters.keys() - scenario.parameters.keys()
        stage_only_keys = {f"parameters.{name}" for name in stage_only}
        changes = {key: value for key, value in changes.items() if key not in stage_only_keys}
        if stage_changes:
            changes[f"stages.{len(scenario.stages) - 1}.overrides"] = stage_changes
    return apply_changes(scenario, changes)
