"""Compares the step responses of the refitted plant and the trained one."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...plant.parsing.field_types import compute_width, format_seconds
from ...plant.refit_types import ModelDifference
from ...plant.scenario.loader import apply_stage_overrides
from ...plant.scenario.root_model import Scenario
from ..fitting.scenario_changes import round_significant
from ..simulator import Doubles
from ..stage_resolver import resolve_stages
from ..step_response import measure_step_responses

_MIN_RESPONSE_FRACTION = 0.7  # Of an actuator's largest response, with each normalized by its sensor's range.
_ONSET_FRACTION = 1e-7  # Of a response's peak.
_MIN_REPORTED_GAIN_CHANGE, _MIN_REPORTED_PERIODS = 0.05, 0.5


def iter_model_differences(trained: Scenario, refitted: Scenario) -> Iterator[ModelDifference]:
    """Yield one difference for each actuator and each sensor that responds strongly to it."""
    (before, old), (after, new) = _simulate_steps(trained), _simulate_steps(refitted)
    widths = np.array([compute_width(sensor.range) for sensor in trained.sensors.values()])
    for actuator in filter(lambda name: name in old and name in new, trained.actuators):
        peaks = old[actuator].max(axis=0) / widths
        for column, sensor in enumerate(trained.sensors):
            if peaks[column] > _MIN_RESPONSE_FRACTION * peaks.max():
                gain, onset_shift = _compare_responses(old[actuator][:, column], new[actuator][:, column])
                timing_s = _sum_timing(after, actuator, sensor) - _sum_timing(before, actuator, sensor)
                delay, lag = float(timing_s[0] + onset_shift * trained.period), float(timing_s[1])
                text = f"{sensor} answers {actuator} {_describe_difference(gain, delay, lag, trained.period)}"
                yield ModelDifference(
                    actuator=actuator, sensor=sensor, gain=gain, delay=delay, lag=lag, text=text
                )


def _simulate_steps(scenario: Scenario) -> tuple[Scenario, dict[str, Doubles]]:
    """Return the last stage's scenario, and its absolute unit step responses with ideal instruments."""
    stage = resolve_stages(scenario)[-1]
    steps = measure_step_responses(scenario, replace(stage, real_instruments=False)).items()
    responses = {name: np.abs(np.array(step.change) / step.size) for name, step in steps if step.change}
    return apply_stage_overrides(scenario, stage.declared), responses


def _sum_timing(scenario: Scenario, actuator: str, sensor: str) -> Doubles:
    """Return the mean [delay, lag] of `actuator` plus that of `sensor`, in seconds."""
    signals = scenario.actuators[actuator], scenario.sensors[sensor]
    return np.asarray(np.mean([(signal.delay, signal.lag) for signal in signals], axis=2).sum(axis=0))


def _compare_responses(old: Doubles, new: Doubles) -> tuple[float, int]:
    """Return the ratio of the peaks over equal times from onset, and the onset's shift in periods."""
    old_onset, new_onset = (int((values > _ONSET_FRACTION * values.max()).argmax()) for values in (old, new))
    length = min(len(old) - old_onset, len(new) - new_onset)
    return float(new[: new_onset + length].max() / old[: old_onset + length].max()), new_onset - old_onset


def _describe_difference(gain: float, delay_s: float, lag_s: float, period_s: float) -> str:
    parts = [f"{gain:.2f} times the simulator's gain"] if abs(gain - 1) > _MIN_REPORTED_GAIN_CHANGE else []
    for label, change_s in (("delay", delay_s), ("lag", lag_s)):
        if abs(change_s) > _MIN_REPORTED_PERIODS * period_s:
            amount = format_seconds(round_significant(abs(change_s), 2))
            parts.append(f"{amount} {'more' if change_s > 0 else 'less'} {label}")
    return f"with {', and with '.join(parts)}" if parts else "as in the simulator"
