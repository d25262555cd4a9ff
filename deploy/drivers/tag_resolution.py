"""Whether each integer tag's quantization step suits what was trained. A verdict holds for no coarser one."""

from collections.abc import Iterable

import numpy as np

from ...plant.equipment import EquipmentFile
from ...plant.parsing.field_types import compute_width
from ..control.array_backend import NUMPY_DOUBLE
from ..control.signal_spec import SignalSpec
from ..control.signals import SignalCalculator
from .tag_binding import Point

# Rounding to a step q adds noise of q / sqrt(12), so 3 standard deviations raise the noise by a third.
NOISE_MULTIPLE = 3.0
# A step below these needs no training. A policy file that records no noise is allowed five times as much.
TOLERANCE_FRACTION = 0.2  # Of a goal's tolerance.
SENSOR_RANGE_FRACTION = 0.002  # Of the range of a sensor that is not a goal.
UNKNOWN_NOISE_FACTOR = 5.0
COMMAND_RANGE_FRACTION = 0.02
SAMPLE_COUNT = 64


def check_resolution(file: EquipmentFile, signal_spec: SignalSpec, points: Iterable[Point]) -> None:
    """Raises InputError for the first tag that is too coarse."""
    for point in points:
        name, step = point.signal, point.codec.resolution
        remedy = ", or declare this `resolution` in the scenario and train again"
        if not step:
            continue
        if point.role == "sensor":
            allowed, unit = _compute_max_sensor_step(signal_spec, point), signal_spec.sensors[name].unit
        elif point.role == "setpoint":
            allowed, unit = _compute_max_setpoint_step(signal_spec, point), signal_spec.setpoints[name].unit
            remedy = ""
        elif point.role in ("command", "readback") and not signal_spec.switched:
            actuator = signal_spec.actuators[name]
            trained = max(actuator.resolution, NOISE_MULTIPLE * actuator.noise)
            allowed, unit = (
                max(trained, COMMAND_RANGE_FRACTION * compute_width(actuator.range)),
                actuator.unit,
            )
        else:
            continue
        if step > allowed * (1 + 1e-6):
            actual, expected = (f"{value:.3g} {unit}".strip() for value in (step, allowed))
            raise file.make_error(
                point.path,
                f"the tag's resolution is {actual}, but the training allows at most {expected}; "
                f"use a float or a finer `raw` and `scaled`{remedy}",
            )


def _compute_max_sensor_step(signal_spec: SignalSpec, point: Point) -> float:
    name, step, sensor = point.signal, point.codec.resolution, signal_spec.sensors[point.signal]
    trained = max(sensor.resolution or 0.0, NOISE_MULTIPLE * (sensor.noise or 0.0))
    is_flag = point.codec.is_bit and name not in signal_spec.goals and compute_width(sensor.range) < 2 * step
    if step <= trained or is_flag:
        return step
    negligible = TOLERANCE_FRACTION / max(_compute_goal_sensitivity(signal_spec, name), 1e-30)
    if name not in signal_spec.goals:
        negligible = min(negligible, SENSOR_RANGE_FRACTION * compute_width(sensor.range))
    return negligible * UNKNOWN_NOISE_FACTOR if sensor.noise is None else max(negligible, trained)


def _compute_goal_sensitivity(signal_spec: SignalSpec, name: str) -> float:
    """max over goals of median |d goal / d sensor| / tolerance, over the sensors' ranges."""
    if not signal_spec.goals:
        return 0.0
    signals, generator = SignalCalculator(signal_spec, NUMPY_DOUBLE), np.random.default_rng(0)
    measured, setpoint = (
        np.column_stack([generator.uniform(*entry.range, SAMPLE_COUNT) for entry in section.values()])
        for section in (signal_spec.sensors, signal_spec.setpoints)
    )
    increment = 1e-6 * compute_width(signal_spec.sensors[name].range)
    moved = measured + increment * (np.array(list(signal_spec.sensors)) == name)
    with np.errstate(all="ignore"):
        before, after = (
            signals.compute_goal_values(signals.compute_signals(entry, setpoint))
            for entry in (measured, moved)
        )
        slopes = abs(after - before) / increment / [goal.tolerance for goal in signal_spec.goals.values()]
    slopes = slopes[np.isfinite(slopes).all(axis=1)]
    return float(np.median(slopes, axis=0).max()) if len(slopes) else 0.0


def _compute_max_setpoint_step(signal_spec: SignalSpec, point: Point) -> float:
    name = point.signal
    if name not in signal_spec.goals:  # A profile's speed or acceleration.
        return COMMAND_RANGE_FRACTION * compute_width(signal_spec.setpoints[name].range)
    # A profile must stay smooth. A fixed target need only be rounded by less than its tolerance.
    fraction = TOLERANCE_FRACTION if f"{name}.speed" in signal_spec.setpoints else 2.0
    return fraction * signal_spec.goals[name].tolerance
