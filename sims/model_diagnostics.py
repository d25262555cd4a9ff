"""Finds stages that model different plants, and unstable modes that no controller can stabilize."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ..deploy.safety.manifest import StepResponse
from ..plant.parsing.field_types import format_seconds
from ..plant.scenario.root_model import Scenario
from .closed_loop.equilibrium import estimate_scale, solve_nominal_operating_point
from .closed_loop.finite_differences import JacobianEstimator
from .simulator_factory import get_backend
from .stage import SimulationStage
from .stage_resolver import build_design_stage
from .step_response import MOVEMENT_THRESHOLD, measure_full_responses

_MAX_GAIN_RATIO, _MAX_RISE_RATIO = 2.5, 3.0
_MIN_RELATIVE_RESPONSE = 0.1  # Relative to an actuator's largest response, in sensor spans.
_MAX_HIDDEN_GROWTH = 100.0  # Over one episode.


def list_stage_disagreements(
    scenario: Scenario, stages: list[SimulationStage], last_responses: dict[str, StepResponse]
) -> Iterator[str]:
    """Compares the last stage with each one that has other equations or other overrides."""
    last = stages[-1]
    others = {
        f"stage {stage.name}": stage
        for stage in stages[:-1]
        if stage.declared.overrides != last.declared.overrides
        or (scenario.plant.code and stage.simulator != last.simulator)
    }
    uses_rates = any(get_backend(stage.simulator).integrates_rates for stage in stages)
    if scenario.plant.code and scenario.plant.rates and not uses_rates:
        others["`plant.rates`, which tuning uses,"] = build_design_stage(scenario, stages)
    for label, stage in others.items():
        responses = measure_full_responses(scenario, replace(stage, real_instruments=last.real_instruments))
        for actuator, response in responses.items():
            for sensor, difference in _compare_responses(scenario, response, last_responses[actuator]):
                yield (
                    f"{label} and stage {last.name} disagree: in the former, the response of {sensor} "
                    f"to {actuator} {difference}"
                )


def _compare_responses(
    scenario: Scenario, response: StepResponse, reference: StepResponse
) -> Iterator[tuple[str, str]]:
    if not response.change or not reference.change:
        return
    normalized = [np.array(step.change) / scenario.sensor_spans / step.size for step in (response, reference)]
    common = np.array([values[: min(map(len, normalized))] for values in normalized])
    sizes = np.sqrt(np.mean(common**2, axis=1))
    threshold = max(_MIN_RELATIVE_RESPONSE * sizes.max(), MOVEMENT_THRESHOLD / abs(reference.size))
    for column, sensor in enumerate(scenario.sensors):
        size, reference_size = sizes[:, column]
        if max(size, reference_size) < threshold:
            continue
        rise, reference_rise = (count_rise_periods(values[:, column]) for values in common)
        if common[0, :, column] @ common[1, :, column] < -0.5 * common.shape[1] * size * reference_size:
            yield sensor, "has the opposite sign"
        elif min(size, reference_size) * _MAX_GAIN_RATIO < max(size, reference_size):
            ratio = f"is {size / reference_size:.3g} times as large" if reference_size else "is not zero"
            yield sensor, ratio
        elif _MAX_RISE_RATIO * (min(rise, reference_rise) + 1) < max(rise, reference_rise):
            times = [format_seconds(periods * scenario.period) for periods in (rise, reference_rise)]
            yield sensor, f"reaches 63% in {times[0]}, against {times[1]}"


def count_rise_periods(change: ArrayLike) -> int:
    """Periods until 63% of the peak."""
    return 1 + int(np.argmax(np.abs(change) >= 0.63 * np.abs(change).max()))


def list_hidden_unstable_modes(estimator: JacobianEstimator) -> Iterator[str]:
    """The Hautus test: a pole p is unobservable if [A - p I; C] loses rank, and likewise with A', B'."""
    scenario = estimator.scenario
    if not scenario.plant.transfer and not scenario.plant.state_space:
        return
    parameters, point = solve_nominal_operating_point(estimator, scenario.baseline.at)
    stencil = estimator.evaluate_stencil(parameters, point)
    scale = estimate_scale(estimator, parameters, point)[0]
    slopes = stencil.compute_jacobian(stencil.next_state)[0] * scale / scale[: estimator.state_count, None]
    # A transport delay counts as both an output and an input, so a path through one is never reported.
    outputs = np.concatenate([stencil.sensors, stencil.delay_sources], axis=-1)
    disturbances = np.s_[estimator.state_count + len(scenario.actuators) : estimator.input_columns.stop]
    transition, control = np.hsplit(np.delete(slopes, disturbances, axis=1), [estimator.state_count])
    observation = (stencil.compute_jacobian(outputs)[0] * scale)[:, : estimator.state_count]
    tests = {
        "no sensor observes": (transition, observation),
        "no actuator controls": (transition.T, control.T),
    }
    growth_limit = _MAX_HIDDEN_GROWTH ** (scenario.period / scenario.horizon_s)
    for problem, (matrix, rows) in tests.items():
        rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
        poles = np.linalg.eigvals(matrix)
        for pole in poles[abs(poles) > growth_limit]:
            shifted = (matrix - pole * np.eye(len(matrix))) / max(abs(pole - 1), 1e-12)
            if np.linalg.svdvals(np.vstack([shifted, rows]))[-1] < 1e-6:
                yield (
                    f"{problem} the unstable pole at {np.log(abs(pole)) / scenario.period:.3g} per second, "
                    "so episodes will diverge; cancel it, or write outputs that share it as one `state_space`"
                )
                break
