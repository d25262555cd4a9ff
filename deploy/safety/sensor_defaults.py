"""Sensor checks for a policy file that stores no `guard`, from its step responses and test vectors alone.

Such a file records no friction or disturbances, so the thresholds are wider than calibrated ones.
"""

from collections.abc import Sequence

import numpy as np

from ...plant.parsing.field_types import compute_width
from ..control.signal_spec import SignalSpec
from .guard_settings import GuardSettings
from .manifest import Manifest
from .response_design import (
    MIN_RESPONSE_PERIODS,
    ChannelDesign,
    assemble_model,
    compute_command_weights,
    compute_hazardous_moves,
    compute_rate_weights,
    create_constant_channel,
    create_design,
    get_default_noise_band,
)
from .response_monitor import UNBOUNDED, ResponseModel

_RATE_FRACTIONS = 0.005, 0.02  # Of a rate sensor's span, for a constant and for a noisy reading.
_COMMAND_FRACTION = 0.14  # Of an actuator's range: more than friction would absorb.
_RATE_FILTER_PERIODS = 3


def derive_sensor_settings(manifest: Manifest) -> GuardSettings:
    readings = manifest.test_vectors.measured if manifest.test_vectors else ()
    noisy_sensors = list_noisy_sensors(manifest, readings)
    update = {"noisy_sensors": noisy_sensors, "response_model": _derive_model(manifest, noisy_sensors)}
    return manifest.guard_settings.model_copy(update=update)


def list_noisy_sensors(signal_spec: SignalSpec, readings: Sequence[Sequence[float]] = ()) -> list[str]:
    """A sensor whose `noise` is not recorded counts as noisy if no consecutive `readings` are equal."""
    changes = np.diff(np.reshape(readings, (-1, len(signal_spec.sensors))), axis=0)
    return [
        name
        for (name, sensor), never_repeats in zip(
            signal_spec.sensors.items(), map(all, changes.T), strict=True
        )
        if not sensor.quantized and (never_repeats and readings if sensor.noise is None else sensor.noise)
    ]


def _derive_model(manifest: Manifest, noisy_sensors: list[str]) -> ResponseModel | None:
    design = create_design(manifest, manifest.step_responses)
    if len(design.steps) < MIN_RESPONSE_PERIODS:
        return None
    decay, slow_decay = np.exp(-1 / _RATE_FILTER_PERIODS), np.exp(-1 / design.horizon)
    hazard = compute_hazardous_moves(manifest, design, manifest.growth)
    constant_channel, constant_thresholds = create_constant_channel(manifest, design, hazard, noisy_sensors)
    channels = [ChannelDesign(0, 1.0, 0.0, 0, 0, 6, 6), ChannelDesign(0, slow_decay, 1.0, 3, 0, 4, 4)]
    channels.append(constant_channel._replace(residual_index=0))
    design = design._replace(feature_decay=np.array([0, decay]), channels=channels)
    weights = compute_command_weights(manifest, design)
    # A noisy reading may be kept stationary by feed-forward from a sensor that no command moves.
    noisy_thresholds = np.maximum(_COMMAND_FRACTION, hazard if design.responsive.all() else UNBOUNDED)
    thresholds = np.array(np.broadcast_arrays(_COMMAND_FRACTION, noisy_thresholds, constant_thresholds))
    rate_weights = compute_rate_weights(manifest, design, 1)
    spans = [compute_width(sensor.range) for sensor in manifest.sensors.values()]
    for index in np.flatnonzero(rate_weights.any(axis=(0, 1))):
        weights[..., index], rate_weights[:, index, index] = rate_weights[..., index], 0
        # The evidence of a step across the rate sensor's span.
        full_step = abs(
            (rate_weights[0, : len(spans), index] + rate_weights[1, : len(spans), index] / (1 - decay))
            @ spans
        )
        thresholds[:, index] = *np.multiply(_RATE_FRACTIONS, full_step), UNBOUNDED
    noise_band = np.array([get_default_noise_band(manifest, name) for name in manifest.sensors])
    return assemble_model(design, weights[None], noise_band, thresholds)
