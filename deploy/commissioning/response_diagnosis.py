"""Diagnoses wiring by comparing the shape, sign and gain of pulse responses with the model's."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...plant.parsing.field_types import compute_width
from ..control.array_backend import AngleWrapper
from ..recording.cycle_table import CycleTable, Float64Array
from ..safety.manifest import Manifest, StepResponse
from ..safety.status_codes import LoopState
from .pulse_plan import (
    HISTORY_LEGS,
    PulsePlan,
    compute_unit_response,
    map_goal_sensors_to_actuators,
    predict_response,
)
from .wiring_faults import WiringFault, WiringFaultKind

MAX_GAIN_RATIO = 3.0  # A measured / predicted gain above this, or below its inverse, is a fault.
GAIN_MARGIN = 1.5  # Margin on the scenario's range of gains, which applies where it is wider.
SIGNIFICANCE_SIGMAS = 4.0  # A gain within this many standard errors of zero is not significant.
MIN_RELATIVE_RESPONSE = 0.1  # Minimum predicted response, relative to the largest for the same pulse.
MIN_EXPLAINED_FRACTION = 0.7  # A prediction must explain this fraction of a response to count as its source.
MAX_FREE_MODES = 4


class GainEstimate(NamedTuple):
    """The least-squares gain from the predicted to the measured response of one actuator-sensor pair."""

    actuator: str
    sensor: str
    ratio: float  # Measured / predicted response; 1 matches the model.
    standard_error: float
    model_norm: float  # Norm of the predicted response, as a fraction of the sensor's range.
    allowed_ratios: tuple[float, float]

    @property
    def fault(self) -> WiringFaultKind | None:
        magnitude, margin = abs(self.ratio), SIGNIFICANCE_SIGMAS * self.standard_error
        min_ratio, max_ratio = self.allowed_ratios
        if magnitude <= margin:
            return "no response" if magnitude + margin < min_ratio else "unproven"
        if self.ratio < 0:
            return "reversed"
        return None if min_ratio <= magnitude <= max_ratio else "units"


class PulseResponse(NamedTuple):
    """The response to one actuator's pulses, as fractions of the sensor ranges, with drift removed."""

    measured: Float64Array  # [periods, sensors]
    predictions: Float64Array  # [actuators, periods, sensors]: the same pulses applied to each actuator.
    degrees_of_freedom: int


def extract_pulse_responses(
    manifest: Manifest, pulses: PulsePlan, cycles: CycleTable
) -> dict[str, PulseResponse]:
    """Return the responses with enough valid rows, by actuator. `cycles` starts at the first in control."""
    responses, start_step = {}, 0
    steps = np.cumsum(cycles["state"] == LoopState.ACTIVE)
    for name, pulse in pulses.actuators.items():
        window = cycles.select_rows((steps > start_step) & (steps <= start_step + len(pulse.offsets)))
        start_step += len(pulse.offsets)
        valid_count = np.isfinite(window.get_group("measured")).all(axis=1).sum()
        if valid_count >= max(2 * pulse.leg, MAX_FREE_MODES + 6):
            responses[name] = _build_pulse_response(manifest, name, pulse.leg, window)
    return responses


def _build_pulse_response(
    manifest: Manifest, name: str, leg_periods: int, window: CycleTable
) -> PulseResponse:
    sensors = manifest.sensors.values()
    spans = np.array([compute_width(sensor.range) for sensor in sensors])
    slots = np.rint((window["elapsed_s"] - window["elapsed_s"][0]) / manifest.period).astype(int)
    # During a skipped slot, the command equals the applied command of the next recorded cycle.
    applied = window[f"applied.{name}"][np.searchsorted(slots, np.arange(slots[-1] + 1))]
    offsets = (applied - applied[0]) / compute_width(manifest.actuators[name].range)
    predictions = np.array(
        [
            predict_response(manifest, other, offsets * compute_width(actuator.range))
            for other, actuator in manifest.actuators.items()
        ]
    )
    is_valid = np.isfinite(window.get_group("measured")).all(axis=1)
    increments = AngleWrapper([sensor.turn for sensor in sensors])(
        np.diff(window.get_group("measured")[is_valid], axis=0)
    )
    measured = np.vstack([np.zeros(len(spans)), np.cumsum(increments, axis=0)])
    drift_basis, _ = np.linalg.qr(
        _build_drift_basis(manifest, len(offsets), HISTORY_LEGS * leg_periods, spans)[slots[is_valid]]
    )

    def remove_drift(values: Float64Array) -> Float64Array:
        residual: Float64Array = (values - drift_basis @ (drift_basis.T @ values)) / spans
        return residual

    return PulseResponse(
        remove_drift(measured),
        remove_drift(predictions[:, slots[is_valid]]),
        len(measured) - drift_basis.shape[1] - 1,
    )


def _build_drift_basis(
    manifest: Manifest, period_count: int, history_periods: int, spans: Float64Array
) -> Float64Array:
    """Return [periods, n]: an offset, a ramp, and the dominant modes of the model's free response."""
    tails = []
    for name, actuator in manifest.actuators.items():
        response = (
            compute_unit_response(manifest, name, period_count + history_periods)
            * compute_width(actuator.range)
            / spans
        )
        tails += [
            response[lag : lag + period_count] for lag in range(history_periods // 2, history_periods + 1)
        ]
    linear_basis, _ = np.linalg.qr(np.vander(np.linspace(-1, 1, period_count), 2))
    tail_matrix = np.hstack(tails)
    modes, singular_values, _ = np.linalg.svd(
        tail_matrix - linear_basis @ (linear_basis.T @ tail_matrix), full_matrices=False
    )
    is_significant = singular_values[:MAX_FREE_MODES] > 0.02 * singular_values[0]
    return np.hstack([linear_basis, modes[:, :MAX_FREE_MODES][:, is_significant]])


def estimate_gains(manifest: Manifest, responses: dict[str, PulseResponse]) -> list[GainEstimate]:
    """Estimate the gain of each sensor that has a significant predicted response or that a goal uses."""
    estimates, goal_actuators = [], map_goal_sensors_to_actuators(manifest)
    for name, response in responses.items():
        prediction = response.predictions[list(manifest.actuators).index(name)]
        norms = np.linalg.norm(prediction, axis=0)
        for column, sensor in enumerate(manifest.sensors):
            min_norm = 0 if goal_actuators.get(sensor) == name else MIN_RELATIVE_RESPONSE * norms.max()
            if (norm := norms[column]) > max(min_norm, 1e-9):
                ratio = prediction[:, column] @ response.measured[:, column] / norm**2
                residual = np.linalg.norm(response.measured[:, column] - ratio * prediction[:, column])
                error = residual / np.sqrt(response.degrees_of_freedom) / norm
                allowed = _get_allowed_ratios(manifest.step_responses[name], column)
                estimates.append(GainEstimate(name, sensor, float(ratio), float(error), float(norm), allowed))
    return estimates


def _get_allowed_ratios(response: StepResponse, column: int) -> tuple[float, float]:
    min_ratio, max_ratio = response.gain_ranges[column] if response.gain_ranges else (1, 1)
    return min(1 / MAX_GAIN_RATIO, min_ratio / GAIN_MARGIN), max(MAX_GAIN_RATIO, max_ratio * GAIN_MARGIN)


def diagnose_responses(manifest: Manifest, responses: dict[str, PulseResponse]) -> list[WiringFault]:
    if not responses:
        return []
    estimates = estimate_gains(manifest, responses)
    return (
        _find_swap_faults(manifest, responses)
        or list(_find_gain_faults(list(responses), estimates))
        or list(_find_unproven_sensors(manifest, estimates))
    )


def _find_unproven_sensors(manifest: Manifest, estimates: list[GainEstimate]) -> Iterator[WiringFault]:
    for name in map_goal_sensors_to_actuators(manifest):
        if all(estimate.fault for estimate in estimates if estimate.sensor == name):
            text = f"the response of {name} is below its noise and drift; try a larger --size"
            yield WiringFault("unproven", [name], text)


def _compute_explained_fraction(measured: Float64Array, prediction: Float64Array) -> float:
    """Return the fraction of the energy of `measured` that the best multiple of `prediction` explains."""
    energy = np.sum(measured**2) * np.sum(prediction**2)
    return float(np.sum(measured * prediction) ** 2 / energy) if energy > 1e-30 else 0.0


def _find_swapped_pairs(names: list[str], explained: dict[str, list[float]]) -> list[list[str]]:
    """Return disjoint pairs in which one signal matches the other's prediction much better than its own.

    `explained[name][i]` is the fraction of that signal's response that the prediction for `names[i]`
    explains.
    """
    evidence: dict[frozenset[str], float] = {}
    for name, fractions in explained.items():
        own_fraction, best_index = fractions[names.index(name)], int(np.argmax(fractions))
        if (
            own_fraction < MIN_EXPLAINED_FRACTION <= fractions[best_index]
            and 1 - fractions[best_index] < (1 - own_fraction) / 3
        ):
            reverse = explained.get(names[best_index], [0.0] * len(names))
            evidence[frozenset((name, names[best_index]))] = (
                fractions[best_index] - own_fraction + reverse[names.index(name)] - reverse[best_index]
            )
    # Pairs are accepted by decreasing evidence, which excludes a third signal with a similar response.
    pairs: list[list[str]] = []
    for pair in sorted(evidence, key=evidence.__getitem__, reverse=True):
        if all(map(pair.isdisjoint, pairs)):
            pairs.append(sorted(pair, key=names.index))
    return pairs


def _find_swap_faults(manifest: Manifest, responses: dict[str, PulseResponse]) -> list[WiringFault]:
    actuators, sensors = list(manifest.actuators), list(manifest.sensors)
    measured = np.vstack([response.measured for response in responses.values()])
    predicted_changes = np.vstack(
        [response.predictions[actuators.index(name)] for name, response in responses.items()]
    )
    by_sensor = {
        name: [
            _compute_explained_fraction(measured[:, index], prediction) for prediction in predicted_changes.T
        ]
        for index, name in enumerate(sensors)
    }
    by_actuator = {
        name: [
            _compute_explained_fraction(response.measured, prediction) for prediction in response.predictions
        ]
        for name, response in responses.items()
    }
    actuator_pairs, sensor_pairs = (
        _find_swapped_pairs(actuators, by_actuator),
        _find_swapped_pairs(sensors, by_sensor),
    )
    if not actuator_pairs and not sensor_pairs:
        return []
    # In a symmetric plant, swapped actuators and swapped sensors give the same responses.
    alternatives = [
        ", ".join(" and ".join(pair) for pair in pairs) for pairs in (actuator_pairs, sensor_pairs) if pairs
    ]
    text = f"the tags of {', or else of '.join(alternatives)} are swapped: they respond as each other"
    return [WiringFault("swapped", [name for pair in actuator_pairs + sensor_pairs for name in pair], text)]


def _find_gain_faults(actuators: list[str], estimates: list[GainEstimate]) -> Iterator[WiringFault]:
    def find_strongest(key: str, name: str) -> GainEstimate | None:
        pairs = (estimate for estimate in estimates if getattr(estimate, key) == name)
        return max(pairs, key=lambda estimate: estimate.model_norm, default=None)

    # Only dominant pairs count: a weak cross-coupling can be far from the model despite correct wiring.
    dominant = {
        find_strongest(key, getattr(estimate, key))
        for estimate in estimates
        for key in ("actuator", "sensor")
    }
    reported = set()
    for estimate in estimates:
        if estimate in dominant and estimate.fault not in (None, "unproven"):
            fault = _build_gain_fault(estimate, estimates)
            if (key := (fault.kind, *fault.signals)) not in reported:
                reported.add(key)
                yield fault
    for name in actuators:
        if all(estimate.fault == "unproven" for estimate in estimates if estimate.actuator == name):
            text = f"the response to {name} is below the plant's noise and drift; try a larger --size"
            yield WiringFault("unproven", [name], text)


def _build_gain_fault(faulty: GainEstimate, estimates: list[GainEstimate]) -> WiringFault:
    """Attribute the fault to the actuator, the sensor or both.

    A signal with the same fault in all its pairs is the suspect. One with a correct response in any pair is
    not.
    """
    pair = [faulty.actuator, faulty.sensor]
    faults = {
        name: [other.fault for other in estimates if name in (other.actuator, other.sensor)] for name in pair
    }
    always_faulty = [name for name in pair if faults[name].count(faulty.fault) == len(faults[name]) > 1]
    suspects = always_faulty or [name for name in pair if None not in faults[name]] or pair
    suspect_names, response = " or ".join(suspects), f"{faulty.sensor} responds to {faulty.actuator}"
    texts: dict[WiringFaultKind | None, str] = {
        "reversed": f"the sign of {suspect_names} is reversed: {response} the wrong way",
        "units": (
            f"{response} at {faulty.ratio:.2g} times the model: unless the plant's gain really varies that "
            f"much, the unit or scaling of {suspect_names} is wrong"
        ),
        "no response": (
            f"{faulty.sensor} does not respond to {faulty.actuator}: "
            f"check the tag and unit of {suspect_names}"
        ),
    }
    assert faulty.fault
    return WiringFault(faulty.fault, suspects, texts[faulty.fault])
