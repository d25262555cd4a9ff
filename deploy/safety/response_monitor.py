"""Detects a sensor that no longer follows the plant.

With z = (readings, applied commands), each period:

    features[k] = feature_decay[k] * features[k] + (z - previous z)
    residual[c] = features . weights[c]
    evidence[c] = evidence_decay[c] * evidence[c] + residual[c], or 0 when the reading leaves band[c]

A residual is the reading's change minus its predicted change, or the move of the commands that drive it.
Only increments enter, so offsets between the model and the plant have no effect. A channel c with a finite
band accumulates only while the reading is stationary. A healthy reading that is driven hard moves, whatever
the plant's true gain, so the thresholds of those channels can be low.
"""

from typing import NamedTuple

import numpy as np

from ...plant.parsing.base_model import SectionModel
from ..control.array_backend import NUMPY, AngleWrapper, Array, ArrayBackend
from ..control.signal_spec import SignalSpec

UNBOUNDED = 1e30  # JSON has no infinity.


class EvidenceChannel(SectionModel):
    """Lists have one entry per sensor, in its unit."""

    residual_index: int  # In `ResponseModel.weights`.
    decay: float
    band: list[float]
    threshold: list[float]
    arming_cycles: int  # In control, before the warm-up: engaging causes a transient.
    warm_up_cycles: int  # With a good reading inside the band, before evidence accumulates.
    confirmation_cycles: int  # From passing the threshold to the alarm. It allows for undeclared dead time.
    latch_cycles: int  # After this many cycles above the threshold, only a move of the reading resets.


class ResponseModel(SectionModel):
    feature_decay: list[float]
    weights: list[list[list[float]]]  # [residuals, feature_decay x (sensors + actuators), sensors]
    channels: list[EvidenceChannel]


class ResponseMemory(NamedTuple):
    previous: Array  # [batch, sensors + actuators]; NaN before the first cycle.
    features: Array  # [batch, feature_decay, sensors + actuators]
    evidence: Array  # [batch, channels, sensors]
    excursion: Array  # [batch, channels, sensors]: the reading's net change since it last left its band.
    exceeded_cycles: Array  # [batch, channels, sensors]
    valid_cycles: Array  # [batch, channels, sensors]: negative while arming, then the warm-up.


class ResponseMonitor:
    def __init__(self, signal_spec: SignalSpec, model: ResponseModel, backend: ArrayBackend = NUMPY) -> None:
        self._backend, self._sensor_count = backend, len(signal_spec.sensors)
        turns = [sensor.turn for sensor in signal_spec.sensors.values()] + [0.0] * len(signal_spec.actuators)
        self._wrap, self._input_count = AngleWrapper(turns, backend), len(turns)
        constant, channels = backend.make_constant, model.channels
        self._feature_decay = constant([[[decay] * len(turns) for decay in model.feature_decay]])
        self._weights = constant(np.hstack([model.weights[channel.residual_index] for channel in channels]))
        self._band = constant([[channel.band for channel in channels]])
        self._threshold = constant([[channel.threshold for channel in channels]])
        self._decay, self._arming, self._warm_up, self._confirmation, self._latch = (
            constant([[[getattr(channel, key)] * self._sensor_count for channel in channels]])
            for key in ("decay", "arming_cycles", "warm_up_cycles", "confirmation_cycles", "latch_cycles")
        )
        self._unarmed = -self._arming
        self._max_valid_cycles, self._zero, self._one = self._warm_up + 1, constant(0), constant(1)

    def create_memory(self, plant_count: int) -> ResponseMemory:
        def create_zeros(*shape: int) -> Array:
            return self._backend.xp.zeros((plant_count, *shape), dtype=self._backend.dtype)

        evidence = create_zeros(*self._band.shape[1:])
        previous = create_zeros(self._input_count) + float("nan")
        features = create_zeros(*self._feature_decay.shape[1:])
        return ResponseMemory(previous, features, evidence, evidence, evidence, evidence + self._unarmed)

    def check_response(
        self, memory: ResponseMemory, readings: Array, applied: Array, engaged: Array, valid: Array
    ) -> tuple[ResponseMemory, Array]:
        """Return the next memory and the unresponsive sensors, [batch, sensors].

        `engaged`, [batch], marks the plants in control. `valid`, [batch, sensors], marks where the commands
        drove the plant for one whole period and the readings that the residual uses are good.
        """
        xp, one = self._backend.xp, self._one
        inputs = xp.concat([readings, applied], axis=-1)
        change = self._wrap(inputs - memory.previous)
        change = xp.where(change == change, change, self._zero)[:, None]
        features = self._feature_decay * memory.features + change
        residual = (features.reshape(-1, self._weights.shape[0]) @ self._weights).reshape(
            memory.evidence.shape
        )

        excursion = memory.excursion + change[..., : self._sensor_count]
        stationary = abs(excursion) <= self._band
        max_valid_cycles = self._max_valid_cycles * (stationary & valid[:, None])
        valid_cycles = xp.minimum(memory.valid_cycles + one, max_valid_cycles)
        valid_cycles = xp.where(engaged[:, None, None], valid_cycles, self._unarmed)
        evidence = (self._decay * memory.evidence + residual) * (valid_cycles > self._warm_up)
        # A stationary reading stays suspect until it moves, so a trip cannot be reset while the fault lasts.
        confirmed = memory.exceeded_cycles >= self._confirmation
        latched = stationary & (memory.exceeded_cycles >= self._latch) & (confirmed | valid[:, None])
        exceeded = latched | (abs(evidence) > self._threshold)
        exceeded_cycles = xp.minimum(memory.exceeded_cycles + one, self._confirmation) * exceeded
        next_memory = ResponseMemory(
            inputs, features, evidence, excursion * stationary, exceeded_cycles, valid_cycles
        )
        return next_memory, (exceeded_cycles >= self._confirmation).any(axis=1)
