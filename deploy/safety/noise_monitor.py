"""Detects a frozen sensor from the loss of its previously observed noise. It needs no model."""

from collections.abc import Sequence
from typing import NamedTuple

from ...plant.parsing.field_types import compute_width
from ..control.array_backend import NUMPY, Array, ArrayBackend
from ..control.signal_spec import SignalSpec

# The second difference of white noise changes sign on 73% of samples; that of a smooth signal hardly ever.
# A sign change scores only if it spans many quanta. A reading that reaches MIN_NOISE_SCORE thus has a noise
# of about 10 quanta or more, and repeats with a probability under 0.03.
MIN_CURVATURE_QUANTA = 8
MIN_NOISE_SCORE = 0.5
SCORE_CYCLES, PEAK_DECAY = 12, 0.997
FROZEN_REPEATS = 5
# Transmitters clamp at the ends of their span, and cut off at zero: a healthy reading has no noise there.
CLAMP_FRACTION = 0.005


class NoiseMemory(NamedTuple):
    """Arrays are [batch, sensors]."""

    previous: Array
    change: Array
    curvature: Array  # The second difference.
    quantum: Array  # The smallest nonzero change so far.
    score: Array  # Exponential average of the sign changes.
    peak_score: Array  # Decays slowly, because a fast move masks the noise.
    repeats: Array


class NoiseMonitor:
    def __init__(
        self, signal_spec: SignalSpec, enabled: Sequence[bool], backend: ArrayBackend = NUMPY
    ) -> None:
        self._backend, constant = backend, backend.make_constant
        ranges = [sensor.range for sensor in signal_spec.sensors.values()]
        self._low = constant([[span[0] + CLAMP_FRACTION * compute_width(span) for span in ranges]])
        self._high = constant([[span[1] - CLAMP_FRACTION * compute_width(span) for span in ranges]])
        self._min_score = constant([[MIN_NOISE_SCORE if is_enabled else 2 for is_enabled in enabled]])
        self._zero, self._one, self._gain, self._peak_decay = map(
            constant, (0, 1, 1 / SCORE_CYCLES, PEAK_DECAY)
        )
        self._min_quanta, self._frozen_repeats = map(constant, (MIN_CURVATURE_QUANTA, FROZEN_REPEATS))

    def create_memory(self, plant_count: int) -> NoiseMemory:
        zeros = self._backend.xp.zeros((plant_count, self._low.shape[1]), dtype=self._backend.dtype)
        return NoiseMemory(zeros + float("nan"), zeros, zeros, zeros + float("inf"), zeros, zeros, zeros)

    def check_noise(self, memory: NoiseMemory, measured: Array) -> tuple[NoiseMemory, Array]:
        """Return the next memory and the frozen sensors. NaN is neither a change nor a repeat."""
        xp, zero = self._backend.xp, self._zero
        change = measured - memory.previous
        curvature = change - memory.change
        repeated = change == zero
        quantum = xp.fmin(memory.quantum, xp.where(repeated, memory.quantum, abs(change)))
        amplitude = xp.minimum(abs(curvature), abs(memory.curvature))
        scores = (curvature * memory.curvature < zero) & (amplitude >= self._min_quanta * quantum)
        score = memory.score + self._gain * (scores * self._one - memory.score)
        peak_score, repeats = xp.maximum(score, self._peak_decay * memory.peak_score), zero * score
        if not self._backend.is_known_true(~repeated):
            unclamped = (measured > self._low) & (measured < self._high) & (measured != zero)
            suspect = repeated & unclamped & (memory.peak_score > self._min_score)
            # The peak is held while the reading is suspect, so the alarm lasts as long as the fault.
            peak_score = xp.where(suspect, memory.peak_score, peak_score)
            repeats = xp.minimum(memory.repeats + self._one, self._frozen_repeats) * suspect
        next_memory = NoiseMemory(measured + zero, change, curvature, quantum, score, peak_score, repeats)
        return next_memory, repeats >= self._frozen_repeats
