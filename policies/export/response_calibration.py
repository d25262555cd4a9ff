"""Fits the guard's `ResponseModel` to simulated episodes, with thresholds above their peak evidence."""

import math
from collections import deque
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ...deploy.control.array_backend import NUMPY_DOUBLE, AngleWrapper, Flags, Floats
from ...deploy.control.controller import Controller, ControllerStep
from ...deploy.control.limiter import Limiter
from ...deploy.control.signal_spec import SignalSpec
from ...deploy.safety.guard_settings import estimate_time_scale
from ...deploy.safety.manifest import Manifest
from ...deploy.safety.response_design import (
    PREDICTION_RESIDUAL,
    RATE_FEATURE_INDEX,
    ResponseDesign,
    assemble_model,
    compute_command_weights,
    compute_hazardous_moves,
    compute_rate_weights,
    create_constant_channel,
    create_design,
    get_default_noise_band,
)
from ...deploy.safety.response_monitor import UNBOUNDED, ResponseModel, ResponseMonitor
from ...deploy.safety.sensor_monitor import find_critical_signals
from ...plant.parsing.field_types import compute_width
from ...sims.closed_loop.limit_penalty import LimitPenalty
from ...sims.closed_loop.plant_batch import PlantBatch

_THRESHOLD_MARGIN, _MIN_THRESHOLD_MARGIN, _BAND_MARGIN = 2.0, 1.25, 1.5
_BAND_SIGMAS, _BAND_QUANTA = 5.0, 1.5
_MIN_PLANT_COUNT = 256
_RIDGE = 1e-6
_TWO_EPISODE_CYCLES, _MAX_CYCLES, _MIN_TIME_SCALES = 800, 4000, 10
_MAX_FIT_ROWS = 40_000
# Mismatch on top of the declared ranges. The load and the dither are fractions of each actuator's range.
_GAIN_RANGE, _LOAD_FRACTION, _DITHER_FRACTION = (0.5, 2.0), 0.04, 0.03


class SampledRun(NamedTuple):
    measured: Floats  # [cycles, plants, sensors]
    applied: Floats  # [cycles, plants, actuators]
    valid: Flags  # [cycles, plants]


def calibrate_response_model(
    manifest: Manifest, policy: ControllerStep, plant_batch: PlantBatch, noisy_sensors: list[str]
) -> ResponseModel:
    design = create_design(manifest, manifest.step_responses)
    runs = [
        simulate_healthy_run(manifest, policy, plant_batch, seed)
        for seed in range(math.ceil(_MIN_PLANT_COUNT / plant_batch.plant_count))
    ]
    run = SampledRun(*(np.concatenate(parts, axis=1) for parts in zip(*runs, strict=True)))
    noise_band = np.array(
        [
            _BAND_SIGMAS * (sensor.noise or 0) + _BAND_QUANTA * (sensor.resolution or 0)
            or get_default_noise_band(manifest, name) / 4
            for name, sensor in SignalSpec.from_scenario(plant_batch.scenario).sensors.items()
        ]
    )
    fit_plant_count = max(1, _MAX_FIT_ROWS // len(run.valid))
    fit_run = SampledRun._make(values[:, :fit_plant_count] for values in run)
    weights = np.array(
        [
            _fit_weights(manifest, design, fit_run),
            compute_command_weights(manifest, design),
            compute_rate_weights(manifest, design, RATE_FEATURE_INDEX),
        ]
    )
    thresholds = _compute_min_thresholds(manifest, design, weights, noise_band)
    # A wider band admits many more turning points, and so samples the tail of a long run.
    unlimited = assemble_model(design, weights, _BAND_MARGIN * noise_band, thresholds + UNBOUNDED)
    peaks = measure_peak_evidence(manifest, unlimited, run)
    # A real reading may be constant where the simulated one was only inside its band.
    peaks[0] = peaks[:3].max(axis=0)
    calibrated = _THRESHOLD_MARGIN * peaks
    # Where a smaller move of the commands would already reach a limit, the margin is reduced.
    hazard = compute_hazardous_moves(manifest, design, manifest.growth)
    calibrated[-1] = np.clip(hazard, _MIN_THRESHOLD_MARGIN * peaks[-1], calibrated[-1])
    channel, constant_thresholds = create_constant_channel(manifest, design, hazard, noisy_sensors)
    thresholds = np.vstack([np.maximum(thresholds, calibrated), constant_thresholds])
    design = design._replace(channels=[*design.channels, channel])
    return assemble_model(design, weights, noise_band, thresholds)


def simulate_healthy_run(
    manifest: Manifest, policy: ControllerStep, plant_batch: PlantBatch, seed: int
) -> SampledRun:
    """Policy and fallback on plants with healthy sensors, half of which differ from the scenario's.

    Some hold their setpoints through the second half, and some have dithered commands, so that the fit
    also holds for commands that these controllers would not give.
    """
    random, plant_count = np.random.default_rng(seed), plant_batch.plant_count
    # Two short episodes or one long one, and long enough for every channel to arm and warm up.
    episode_cycles = plant_batch.scenario.episode_step_count
    cycle_count = min(2 * episode_cycles, max(episode_cycles, _TWO_EPISODE_CYCLES), _MAX_CYCLES)
    cycle_count = max(cycle_count, _MIN_TIME_SCALES * estimate_time_scale(manifest, manifest.step_responses))
    limiter, bounds = Limiter(manifest), LimitPenalty(manifest)
    fallback = Controller(manifest, manifest.fallback)
    spans, shape = limiter.high - limiter.low, plant_batch.applied.shape

    def draw_mask(probability: float) -> Flags:
        return random.random((plant_count, 1)) < probability

    uses_fallback, steady = draw_mask(0.25), draw_mask(0.4)
    mismatched = draw_mask(0.5 * (not manifest.switched))
    dithered, delayed = draw_mask(0.25 * (not manifest.switched)), mismatched & draw_mask(0.5)
    gain = np.where(mismatched, random.uniform(*_GAIN_RANGE, shape), 1)
    plant_batch.reset()
    applied = initial_command = previous = plant_batch.applied
    load = dither = np.zeros(shape)
    setpoint, authority = plant_batch.setpoint, np.ones((plant_count, 1), np.float32)
    memories = [np.zeros((plant_count, step.memory_size), np.float32) for step in (policy, fallback)]
    valid, rows = np.ones(plant_count, bool), []
    with np.errstate(all="ignore"):
        for cycle in range(cycle_count):
            at_rest = ~setpoint[:, len(manifest.goals) :].any(axis=1, keepdims=True)
            setpoint = np.where(steady & at_rest & (2 * cycle > cycle_count), setpoint, plant_batch.setpoint)
            valid = valid & ~plant_batch.diverged & ~bounds.evaluate_limits(plant_batch.measured, setpoint)[1]
            rows.append((plant_batch.measured, applied, valid))
            inputs = (plant_batch.measured, setpoint, applied, authority)
            policy_command, _, memories[0] = policy(*inputs, memories[0])
            fallback_command, _, memories[1] = fallback(*inputs, memories[1])
            load = np.where(draw_mask(3 / cycle_count) & mismatched, random.uniform(-1, 1, shape), load)
            dither = np.where(draw_mask(0.3) & dithered, random.uniform(-1, 1, shape), dither)
            requested = np.where(uses_fallback, fallback_command, policy_command)
            requested = requested + _DITHER_FRACTION * spans * dither
            applied = limiter(np.nan_to_num(requested).astype(np.float32), applied)
            delivered = applied + (gain - 1) * (applied - initial_command) + _LOAD_FRACTION * spans * load
            delivered = np.clip(delivered, limiter.low, limiter.high)
            plant_batch.step(np.where(delayed, previous, delivered))
            previous = delivered
    measured, commands, valid = map(np.array, zip(*rows, strict=True))
    # A loop may start on a moving plant, so for some the samples before a random cycle are hidden.
    start = random.integers(cycle_count // 2, size=plant_count) * draw_mask(0.5)[:, 0]
    cycles, plants = np.arange(cycle_count)[:, None], np.arange(plant_count)
    visible = np.maximum(cycles, start), plants
    return SampledRun(measured[visible], commands[visible], valid & (cycles > start))


def _fit_weights(manifest: Manifest, design: ResponseDesign, run: SampledRun) -> Floats:
    """[features, inputs, sensors], by ridge regression of each reading's change on the features.

    A sensor that the fallback needs is predicted without those that it does not, which may fail first.
    """
    sensor_count = len(manifest.sensors)
    inputs = np.concatenate([run.measured, run.applied], axis=2).astype(float)
    turns = [sensor.turn for sensor in manifest.sensors.values()] + [0.0] * len(manifest.actuators)
    shape = (len(design.feature_decay), len(turns))
    features, rows = np.zeros((inputs.shape[1], *shape)), []
    for change, valid in zip(
        AngleWrapper(turns, NUMPY_DOUBLE)(np.diff(inputs, axis=0)), run.valid[1:], strict=True
    ):
        features = design.feature_decay[:, None] * features + change[:, None]
        rows.append(features.reshape(len(valid), -1)[valid])
    gram = (samples := np.concatenate(rows)).T @ samples
    is_critical = np.array([name in find_critical_signals(manifest) for name in manifest.sensors])
    weights = np.zeros((*shape, sensor_count))
    for index in np.flatnonzero(design.responsive):
        used = np.ones(shape, bool)
        used[:, :sensor_count] = is_critical | ~is_critical[index]
        used[0, index] = False
        # regressors = features . transform, which removes the target from the sensor's own features.
        transform = np.eye(used.size).reshape(*shape, *shape)
        transform[0, index, :, index] -= 1
        transform = transform.reshape(used.size, -1)[:, used.ravel()]
        covariance, cross = transform.T @ gram @ transform, transform.T @ gram[:, index]
        scale = np.sqrt(np.diag(covariance)) + 1e-30
        regularized = covariance / np.outer(scale, scale) + _RIDGE * np.eye(len(scale))
        # residual = target - regressors . coefficients
        coefficients = np.linalg.solve(regularized, cross / scale) / scale
        weights[..., index] = -(transform @ coefficients).reshape(shape)
        weights[0, index, index] += 1
    return weights


def compute_decaying_sums(values: Floats, decay: float) -> Floats:
    """sums[t] = decay * sums[t - 1] + values[t]. `scipy.signal` has this, but is slow to import."""
    return np.array(list(accumulate(values.astype(float), lambda total, value: decay * total + value)))


def _compute_min_thresholds(
    manifest: Manifest, design: ResponseDesign, weights: Floats, noise_band: Floats
) -> Floats:
    """[channels, sensors]. They cover long stationary periods, of which a short simulation has few."""
    sensor_count, horizon = len(noise_band), 3 * design.horizon
    # After a unit step in input i: residual[t] = sum over k of decay[k]^t weights[k, i]
    residuals = np.einsum("tk,rkis->rtis", design.feature_decay ** np.arange(horizon)[:, None], weights)
    ranges = np.array([[compute_width(actuator.range)] for actuator in manifest.actuators.values()])
    thresholds = []
    for channel in design.channels:
        evidence = compute_decaying_sums(residuals[channel.residual_index], channel.decay)
        command_step = abs(evidence[: horizon // 3, sensor_count:] * ranges).max(axis=(0, 1))
        # White noise is a sequence of impulses, each the difference of two steps.
        impulses = np.diff(evidence[:, :sensor_count], axis=0, prepend=0)
        noise = np.linalg.norm(impulses * noise_band[:, None], axis=(0, 1))
        if channel.residual_index == PREDICTION_RESIDUAL:
            noise = np.maximum(noise, noise_band)
        thresholds.append(np.maximum(channel.min_step_fraction * command_step, 2 * noise))
    return np.array(thresholds)


def measure_peak_evidence(manifest: Manifest, model: ResponseModel, run: SampledRun) -> Floats:
    """[channels, sensors]: the highest threshold that would have raised an alarm."""
    monitor = ResponseMonitor(manifest, model)
    memory = monitor.create_memory(run.valid.shape[1])
    recent = deque([memory.evidence] * max(channel.confirmation_cycles for channel in model.channels))
    peaks, stationary_cycles = np.zeros(memory.evidence.shape[1:]), memory.valid_cycles
    for measured, applied, valid in zip(*run, strict=True):
        memory, _ = monitor.check_response(memory, measured, applied, valid, valid[:, None])
        stationary_cycles = (stationary_cycles + 1) * (memory.valid_cycles > 0)
        recent.pop()
        recent.appendleft(abs(memory.evidence))
        for index, channel in enumerate(model.channels):
            # The alarm needs the first `latch_cycles` of the confirmation above the threshold.
            ages = range(channel.confirmation_cycles)[-channel.latch_cycles :]
            level = np.min([recent[age][:, index] for age in ages], axis=0)
            level *= stationary_cycles[:, index] >= channel.confirmation_cycles
            peaks[index] = np.fmax(peaks[index], level.max(axis=0))
    return peaks
