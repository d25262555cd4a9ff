"""Calibrates the guard's thresholds on simulated episodes of one policy and its fallback."""

import itertools
from typing import Any

import numpy as np

from ...deploy.control.array_backend import Array
from ...deploy.control.controller import ControllerStep
from ...deploy.control.signal_spec import SignalSpec
from ...deploy.control.signals import SignalCalculator
from ...deploy.safety.guard_settings import derive_guard_settings
from ...deploy.safety.manifest import Manifest
from ...deploy.safety.process_monitor import CHATTER_PERIODS
from ...deploy.safety.safe_action import SafeAction
from ...deploy.safety.sensor_defaults import list_noisy_sensors
from ...deploy.safety.status_codes import LoopState
from ...plant.parsing.field_types import compute_midpoint, compute_width
from ...sims.closed_loop.limit_penalty import LimitPenalty
from ...sims.closed_loop.plant_batch import PlantBatch
from ...sims.closed_loop.rollout import LimitedController, run_episodes
from ...sims.closed_loop.supervised_rollout import SupervisedBatch
from .response_calibration import calibrate_response_model, compute_decaying_sums

# Margins, because a few hundred episodes do not contain the extremes of long operation.
_ENVELOPE_MARGIN = 0.5
_CHATTER_MARGIN, _MIN_CHATTER = 2.5, 0.02
_LOOKAHEAD_MARGIN, _CLOSE_APPROACH_FRACTION, _MIN_LOOKAHEAD_PERIODS = 0.6, 0.01, 0.5
_HOLD_MARGIN = 0.5
_FOLLOWING_MARGIN = 2.0


def add_guard_settings(
    manifest: Manifest, policy: ControllerStep, plant_batch: PlantBatch, traces: dict[str, Any]
) -> Manifest:
    """`traces` are the policy's own episodes in `plant_batch`. `manifest` has its step responses."""
    # The simulations below must run without sensor checks, including those of an earlier call.
    manifest = manifest.model_copy(update={"guard": derive_guard_settings(manifest, manifest.step_responses)})
    signals = SignalCalculator(manifest)
    traces = _select_healthy_episodes(manifest, traces)
    envelope = {}
    for column, (name, sensor) in enumerate(manifest.sensors.items()):
        low, high = float(traces["measured"][..., column].min()), float(traces["measured"][..., column].max())
        margin = _ENVELOPE_MARGIN * (high - low) + 0.02 * compute_width(sensor.range)
        if not sensor.turn:
            envelope[name] = (low - margin, high + margin)
    gain, moves = 1 / CHATTER_PERIODS, np.abs(traces["command"] - traces["applied"])
    travel = gain * compute_decaying_sums(moves, 1 - gain).max(axis=(0, 1))
    chatter = {
        name: _MIN_CHATTER + _CHATTER_MARGIN * float(peak) / compute_width(actuator.range)
        for (name, actuator), peak in zip(manifest.actuators.items(), np.nan_to_num(travel), strict=True)
    }
    recovers, stopping_times_s = _simulate_fallback_takeover(manifest, policy, plant_batch)
    values = signals.compute_signals(traces["measured"], traces["setpoint"])
    rates = signals.wrap_angles(np.diff(values, axis=0)) / manifest.period
    stopping_time = {}
    for name, limit in manifest.limits.items():
        column, span = signals.names.index(name), limit.outer_range
        rate = rates[..., column]
        offset = signals.wrap_angles(values[1:] - compute_midpoint(span))[..., column]
        time_to_limit_s = (compute_width(span) / 2 - offset * np.sign(rate)) / (np.abs(rate) + 1e-30)
        # Normal moves must not trigger the lookahead check; a rare close approach should.
        closest_s = np.quantile(time_to_limit_s.min(axis=0), _CLOSE_APPROACH_FRACTION, method="higher")
        lookahead_s = np.fmin(_LOOKAHEAD_MARGIN * closest_s, stopping_times_s[column])
        stopping_time[name] = float(np.fmax(lookahead_s, _MIN_LOOKAHEAD_PERIODS * manifest.period))
    errors = np.abs(signals.compute_errors(signals.compute_goal_values(values), traces["setpoint"]))
    following_error = {
        name: _FOLLOWING_MARGIN * (float(np.nan_to_num(peak)) + goal.tolerance)
        for (name, goal), peak in zip(
            plant_batch.scenario.goals.items(), errors.max(axis=(0, 1)), strict=True
        )
        if goal.profile
    }
    max_hold_s = _measure_max_hold(manifest, policy, plant_batch)
    timing = derive_guard_settings(manifest, manifest.step_responses, max_hold_s)
    noisy_sensors = list_noisy_sensors(SignalSpec.from_scenario(plant_batch.scenario))
    model = calibrate_response_model(manifest, policy, plant_batch, noisy_sensors)
    update = {
        "guard": timing.model_copy(update={"noisy_sensors": noisy_sensors, "response_model": model}),
        "following_error": following_error,
        "envelope": envelope,
        "chatter": chatter,
        "fallback_recovers": recovers,
        "stopping_time": stopping_time,
    }
    return manifest.model_copy(update=update)


def _select_healthy_episodes(manifest: Manifest, traces: dict[str, Any]) -> dict[str, Any]:
    """The episodes that stayed inside the limits, if any. One runaway would inflate every threshold."""
    signals = SignalCalculator(manifest)
    values = signals.compute_signals(traces["measured"], traces["setpoint"])
    healthy = ~LimitPenalty(manifest).evaluate_limits(traces["measured"], traces["setpoint"])[1].any(axis=0)
    for name, limit in manifest.limits.items():
        if not limit.trip and (span := limit.operate):
            offset = signals.wrap_angles(values - compute_midpoint(span))[..., signals.names.index(name)]
            healthy &= (abs(offset) < compute_width(span) / 2).all(axis=0)
    return {name: trace[:, healthy] for name, trace in traces.items()} if healthy.any() else traces


def _schedule_onset_cycles(plant_batch: PlantBatch) -> Array:
    """One fault onset per plant, evenly spaced over the first half of an episode."""
    cycle_count = max(plant_batch.scenario.episode_step_count // 2 - 2, 0)
    return 2 + np.arange(plant_batch.plant_count) * cycle_count // plant_batch.plant_count


def _measure_max_hold(manifest: Manifest, policy: ControllerStep, plant_batch: PlantBatch) -> float:
    """Seconds for which the policy's command may be held: a fraction of the shortest time to a trip limit."""
    onset_cycles, cycles = _schedule_onset_cycles(plant_batch), itertools.count()
    max_hold_cycles = round(manifest.guard_settings.ride_time / manifest.period / _HOLD_MARGIN)
    run_policy, safe_action = LimitedController(policy, manifest), SafeAction(manifest, has_handshake=True)

    def hold_command(plant_batch: PlantBatch) -> tuple[Array, None]:
        held_command = safe_action.compute_hold_command(plant_batch.applied)
        return np.where(next(cycles) >= onset_cycles[:, None], held_command, run_policy(plant_batch)[0]), None

    plant_batch.reset()
    step_count = int(onset_cycles.max()) + max_hold_cycles
    traces = run_episodes(plant_batch, hold_command, record=True, step_count=step_count).traces
    past_limit = LimitPenalty(manifest).evaluate_limits(traces["measured"], traces["setpoint"])[1]
    hold_cycles = (past_limit.argmax(axis=0) - onset_cycles)[past_limit.any(axis=0)]
    return float(_HOLD_MARGIN * manifest.period * np.append(hold_cycles[hold_cycles > 0], np.inf).min())


class _FailingPolicy:
    """Wraps `policy`, and returns NaN commands for each plant from its entry of `onset_cycles` on."""

    def __init__(self, policy: ControllerStep, onset_cycles: Array) -> None:
        self._policy, self._onset_cycles, self.cycle = policy, onset_cycles, 0
        self.memory_size = policy.memory_size

    def __call__(
        self, measured: Array, setpoint: Array, applied: Array, authority: Array, memory: Array
    ) -> tuple[Array, Array, Array]:
        command, baseline, memory = self._policy(measured, setpoint, applied, authority, memory)
        has_failed = self.cycle >= self._onset_cycles[:, None]
        return np.where(has_failed, np.float32(np.nan), command), baseline, memory


def _simulate_fallback_takeover(
    manifest: Manifest, policy: ControllerStep, plant_batch: PlantBatch
) -> tuple[bool, Array]:
    """Hand over to the fallback from states that the policy visits.

    Returns whether no plant then tripped, and per signal the stopping distance over the rate, in seconds.
    """
    step_count, plants = plant_batch.scenario.episode_step_count, np.arange(plant_batch.plant_count)
    onset_cycles = _schedule_onset_cycles(plant_batch)
    failing = _FailingPolicy(policy, onset_cycles)
    batch = SupervisedBatch(manifest, failing, plant_batch.plant_count)
    tripped_before = np.zeros(plant_batch.plant_count, dtype=bool)

    def compute_command(plant_batch: PlantBatch) -> tuple[Array, Array]:
        command = batch.step(plant_batch.measured, plant_batch.setpoint, plant_batch.applied)
        tripped = batch.state == LoopState.TRIPPED
        tripped_before[tripped & (failing.cycle < onset_cycles)] = True
        failing.cycle += 1
        return command, tripped

    plant_batch.reset()
    traces = run_episodes(plant_batch, compute_command, record=True, step_count=max(step_count, 4)).traces
    signals = SignalCalculator(manifest)
    values = signals.compute_signals(traces["truth"], traces["setpoint"])
    change = signals.wrap_angles(np.diff(values, axis=0))
    at_handover = change[onset_cycles - 2, plants]
    is_after_handover = (np.arange(len(change))[:, None] >= onset_cycles - 1)[..., None]
    keeps_direction = np.logical_and.accumulate(~is_after_handover | (change * at_handover > 0), axis=0)
    distance = np.abs((change * (keeps_direction & is_after_handover)).sum(axis=0))
    speed = np.abs(at_handover)
    stopping_times_s = manifest.period * (distance * speed).sum(axis=0) / ((speed**2).sum(axis=0) + 1e-30)
    return not ((batch.state == LoopState.TRIPPED) & ~tripped_before).any(), stopping_times_s
