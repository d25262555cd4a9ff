"""Derives disturbances from sensor readings, such as a demand from a flow and a pressure."""

from typing import Any

import numpy as np

from ...plant.expressions import CONSTANTS, Expression
from ...plant.log_loader import Log, get_sensor_key
from ...plant.parsing.field_types import compute_midpoint, compute_width
from ...plant.scenario.root_model import Scenario
from ..simulator import Doubles

_MIDPOINT_OFFSET = 0.137  # Fraction of a sensor's range. A midpoint of 0 could cancel a product.


def find_disturbance_sensors(scenario: Scenario) -> dict[str, str]:
    """Map each disturbance to a sensor that is affine in it and depends on nothing else unknown."""
    sensors, sensor_by_disturbance = scenario.sensors, dict[str, str]()
    readings = {
        name: compute_midpoint(sensor.range) + _MIDPOINT_OFFSET * compute_width(sensor.range)
        for name, sensor in sensors.items()
    }
    for disturbance, declaration in scenario.disturbances.items():
        low, high = declaration.range
        levels = np.linspace(low, high if low < high else low + 1, 17)
        # Prefer a sensor that reads the disturbance directly.
        for sensor in sorted(sensors, key=lambda name: sensors[name].reads.term != disturbance):
            slopes = np.diff(_read_sensor(scenario, sensor, {disturbance: levels}, readings) + 0 * levels)
            if slopes[0] and np.allclose(slopes, slopes[0], rtol=1e-6, atol=0):
                sensor_by_disturbance.setdefault(disturbance, sensor)
    return sensor_by_disturbance


@np.errstate(all="ignore")
def derive_disturbance(scenario: Scenario, sensor: str, disturbance: str, log: Log) -> Doubles:
    """The result is NaN wherever a required reading is missing."""
    missing = np.full(len(log.time), np.nan)
    readings = {name: log.signals.get(get_sensor_key(scenario, name), missing) for name in scenario.sensors}
    low, high = scenario.disturbances[disturbance].range
    high = high if low < high else low + 1
    at_low, at_high = (_read_sensor(scenario, sensor, {disturbance: end}, readings) for end in (low, high))
    values = low + (high - low) * (readings[sensor] - at_low) / (at_high - at_low)
    return np.where(np.isfinite(values), values, np.nan)


@np.errstate(all="ignore")
def _read_sensor(scenario: Scenario, sensor: str, inputs: dict[str, Any], readings: dict[str, Any]) -> Any:
    """Return NaN unless `sensor` follows from `inputs`, constant parameters and the other `readings`."""
    plant = scenario.plant
    scope: dict[str, Any] = {
        name: parameter.value
        for name, parameter in scenario.parameters.items()
        if parameter.value is not None and not (parameter.vary or parameter.fit)
    }
    for name, other in scenario.sensors.items():
        if name != sensor and other.reads.term in plant.states:
            scope[str(other.reads.term)] = readings[name]
    scope |= inputs

    def evaluate_expression(expression: Expression) -> Any:
        for name in expression.names - CONSTANTS.keys() - scope.keys():
            is_algebraic = name in plant.define and not plant.define[name].has_delay
            scope[name] = evaluate_expression(plant.define[name]) if is_algebraic else np.nan
        # Propagate NaN explicitly, because a comparison in `expression` would discard it.
        operands = [scope[name] for name in expression.names - CONSTANTS.keys()]
        return expression.evaluate(scope, np) + 0 * sum(operands)

    return evaluate_expression(scenario.sensors[sensor].reads)
