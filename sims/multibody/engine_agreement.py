"""Chooses a mechanism's engine and step by comparing rollouts with MuJoCo at the model's own timestep."""

import copy
import hashlib
import math
import pickle
from functools import cached_property

import mujoco
import numpy as np

from ...plant.scenario.root_model import Scenario
from ..simulator import Doubles
from . import trial_rollouts as trials
from .mechanism import MUJOCO, PYBULLET, EngineFactory, Mechanism
from .model_actuators import get_actuator_name
from .model_file import has_contacts
from .trial_rollouts import COMMAND_FRACTIONS, compute_group_medians, simulate_trial

# Differences as fractions of the motion, except that an end stop's is a fraction of the travel scale.
_ENGINE_TOLERANCE, _END_STOP_TOLERANCE = 0.02, 0.03
# Motion is not compared below these fractions of the joint's largest, and of any joint's largest.
_JOINT_FLOOR, _MODEL_FLOOR = 1e-3, 1e-4
_MOTION_TRIAL_S, _MAX_MOTION_STEPS, _MAX_MOTION_PERIODS = 1.0, 500, 16
_END_STOP_TRIAL_S, _SPEED_EXTRAPOLATION = 0.1, 2.0
_WORKSPACE_SAMPLES, _STABILITY_SAMPLES, _STEPS_PER_SAMPLE = 4, 10, 10
# A step is unstable if halving it reduces a speed by more than this factor.
_MAX_SPEED_RATIO, _MAX_HALVINGS = 4.0, 7
_MAX_CACHED_MODELS = 32
# Only for the message, once a mismatch is measured: the model's fields that may explain it.
_FEATURE_FIELDS = {
    "equality constraints or mimic joints": ("eq_active0",),
    "joint springs": ("jnt_stiffness", "jnt_stiffnesspoly"),
    "rotor inertia (armature)": ("dof_armature", "actuator_armature"),
    "damping": ("dof_dampingpoly", "actuator_damping", "actuator_dampingpoly"),
    "gravity compensation": ("body_gravcomp",),
    "tendons": ("tendon_stiffness", "tendon_damping", "tendon_frictionloss", "tendon_limited"),
    "actuators": ("actuator_biasprm",),
    "fluid forces": ("opt.density", "opt.viscosity"),
    "option flags": ("opt.disableflags",),
}

_cache: dict[bytes, "EngineAgreement"] = {}


def measure_agreement(scenario: Scenario, mechanism: Mechanism) -> "EngineAgreement":
    """Cached, because a command resolves its stages several times."""
    inputs = scenario.period, scenario.plant, scenario.parameters, scenario.actuators, scenario.disturbances
    data = pickle.dumps(mechanism.model) + repr(inputs).encode() + mechanism.routing.speed_limits.tobytes()
    if (key := hashlib.sha256(data).digest()) not in _cache:
        if len(_cache) >= _MAX_CACHED_MODELS:
            _cache.clear()
        _cache[key] = EngineAgreement(scenario, mechanism)
    return _cache[key]


class EngineAgreement:
    """Step sizes are given as substeps per period."""

    def __init__(self, scenario: Scenario, mechanism: Mechanism) -> None:
        self._mechanism, self._period_s = mechanism, scenario.period
        self._motion_trial = trials.sample_motion_trial(scenario, mechanism)
        self.model_substeps: int = math.ceil(scenario.period / mechanism.model.opt.timestep - 1e-9)
        self._motions: dict[tuple[EngineFactory, int, int], Doubles] = {}

    @cached_property
    def reference_substeps(self) -> int:
        """The model's own timestep, halved while MuJoCo itself is unstable at it."""
        for halving_count in range(_MAX_HALVINGS):
            substeps = self.model_substeps << halving_count
            trial, sample_s = self._motion_trial, _STEPS_PER_SAMPLE * self._period_s / substeps
            motion, finer_motion = (
                simulate_trial(self._mechanism, trial, MUJOCO, sample_s, _STABILITY_SAMPLES, step_count)
                for step_count in (_STEPS_PER_SAMPLE, 2 * _STEPS_PER_SAMPLE)
            )
            if _is_stable(motion, finer_motion):
                return substeps
        return self.model_substeps

    def find_accurate_substeps(
        self, engine: EngineFactory, substeps: int, tolerance: float, max_doublings: int = 32
    ) -> int | None:
        """Doubles `substeps` until the motion is within `tolerance` of the reference. None if it never is."""
        if substeps >= self.reference_substeps:
            return substeps
        # A long period is sampled after every step, so that the trial can end within it.
        samples_per_period = substeps if self.model_substeps > _MAX_MOTION_STEPS else 1
        reference = self._simulate_motion(MUJOCO, self.reference_substeps, samples_per_period)
        for doubling_count in range(max_doublings + 1):
            if (candidate := substeps << doubling_count) >= self.reference_substeps:
                return None
            motion = self._simulate_motion(engine, candidate, samples_per_period)
            errors = map(_compute_errors, np.dsplit(motion, 2), np.dsplit(reference, 2))  # Positions, speeds.
            if _is_stable(motion, reference) and max(map(np.max, errors)) <= tolerance:
                return candidate
        return None

    @cached_property
    def pybullet_mismatch(self) -> str:
        """Why PyBullet cannot stand in for MuJoCo, or "" if it can."""
        mechanism, model = self._mechanism, self._mechanism.model
        # A short rollout cannot rule out a collision.
        if has_contacts(model):
            return "only MuJoCo simulates the model's contacts (`plant.contacts: false` leaves them out)"
        servos = [item.actuator_index for item in mechanism.routing.commanded if item.field != "effort"]
        if actuators := [*servos, *np.flatnonzero(model.actuator_actnum + model.actuator_delay)]:
            return f"only MuJoCo simulates the model's actuator {get_actuator_name(model, actuators[0])}"
        if mechanism.internal_state_names:
            return f"only MuJoCo simulates the model's state {mechanism.internal_state_names[0]}"
        return self._compare_workspace() or self._compare_end_stops()

    def _compare_workspace(self) -> str:
        """At the reference step, over few steps and without end stops, so that only the forces differ."""
        joint_count = self._mechanism.model.nv
        samples_per_period = math.ceil(self.model_substeps / _MAX_MOTION_STEPS)
        reference = self._simulate_motion(MUJOCO, self.reference_substeps, samples_per_period)
        speeds = np.abs(reference[..., joint_count:])
        # An episode is longer than the motion trial, and reaches higher speeds.
        speeds = _SPEED_EXTRAPOLATION * np.quantile(np.nan_to_num(speeds).max(axis=0), 0.9, axis=0)
        trial = trials.sample_workspace_trial(self._motion_trial, self._mechanism, speeds)
        sample_s = _STEPS_PER_SAMPLE * self._period_s / self.reference_substeps

        def simulate_speeds(engine: EngineFactory, *cleared_fields: str) -> Doubles:
            mechanism = _clear_fields(self._mechanism, (*cleared_fields, "jnt_limited"))
            motion = simulate_trial(mechanism, trial, engine, sample_s, _WORKSPACE_SAMPLES, _STEPS_PER_SAMPLE)
            return motion[..., joint_count:]

        pybullet_speeds = simulate_speeds(PYBULLET)
        errors = _compute_errors(pybullet_speeds, simulate_speeds(MUJOCO)).max(axis=0)
        if errors.max() <= _ENGINE_TOLERANCE:
            return ""
        # The cause is the feature without which MuJoCo comes closest to PyBullet.
        ablations = {
            feature: _compute_errors(pybullet_speeds, simulate_speeds(MUJOCO, *fields)).max()
            for feature, fields in _FEATURE_FIELDS.items()
        }
        cause = min(ablations, key=ablations.__getitem__)
        size = f"{errors.max():.0%}" if errors.max() < 1 else "100% or more"
        name = self._mechanism.joint_names[errors.argmax()]
        explanation = f", owing to the model's {cause}" if ablations[cause] < errors.max() / 2 else ""
        return f"PyBullet's {name}.velocity differs from MuJoCo's by {size} in a trial rollout{explanation}"

    def _compare_end_stops(self) -> str:
        mechanism = self._mechanism
        if not mechanism.model.jnt_limited.any():
            return ""
        trial, directions = trials.sample_end_stop_trial(self._motion_trial, mechanism)
        step_s = self._period_s / self.reference_substeps
        step_count = min(math.ceil(_END_STOP_TRIAL_S / step_s), _MAX_MOTION_STEPS)
        allowed = _END_STOP_TOLERANCE * trials.compute_travel_scales(mechanism)

        def measure_depth(engine: EngineFactory) -> Doubles:
            start, end = simulate_trial(mechanism, trial, engine, step_s * step_count, 1, step_count)
            return np.asarray(directions * (end - start)[:, : len(allowed)])

        depth, reference_depth = measure_depth(PYBULLET), measure_depth(MUJOCO)
        # A joint that moves away from its stop does not test the stop.
        is_mismatch = (depth > -allowed / 3) & (np.abs(depth - reference_depth) > allowed)
        if not is_mismatch.any():
            return ""
        name = mechanism.joint_names[is_mismatch.any(axis=0).argmax()]
        return f"PyBullet's {name}.position differs from MuJoCo's at an end stop in a trial rollout"

    def _simulate_motion(self, engine: EngineFactory, substeps: int, samples_per_period: int) -> Doubles:
        if (key := (engine, substeps, samples_per_period)) not in self._motions:
            max_periods = min(_MOTION_TRIAL_S / self._period_s, _MAX_MOTION_STEPS / self.model_substeps)
            sample_count = max(2, int(min(max_periods, _MAX_MOTION_PERIODS) * samples_per_period))
            sample_s = self._period_s / samples_per_period
            step_count = math.ceil(substeps / samples_per_period)
            self._motions[key] = simulate_trial(
                self._mechanism, self._motion_trial, engine, sample_s, sample_count, step_count
            )
        return self._motions[key]


def _clear_fields(mechanism: Mechanism, fields: tuple[str, ...]) -> Mechanism:
    mechanism = copy.copy(mechanism)
    mechanism.model = model = copy.copy(mechanism.model)
    for field in fields:
        if field.startswith("opt."):
            setattr(model.opt, field.removeprefix("opt."), 0)
        else:
            getattr(model, field)[:] = 0
    mujoco.mj_setConst(model, mujoco.MjData(model))
    return mechanism


def _compute_errors(motion: Doubles, reference: Doubles) -> Doubles:
    """[groups, columns]: the largest difference, as a fraction of the reference's largest excursion."""
    is_valid = np.isfinite(reference)
    differences = np.nan_to_num(np.abs(motion - reference), nan=np.inf).max(axis=0, where=is_valid, initial=0)
    excursions = np.abs(reference - reference[0]).max(axis=0, where=is_valid, initial=0)
    excursions = compute_group_medians(excursions)
    floor = _JOINT_FLOOR * excursions.max(axis=0) + _MODEL_FLOOR * excursions.max() + 1e-12
    return np.asarray(compute_group_medians(differences) / (excursions + floor))


def _is_stable(motion: Doubles, finer_motion: Doubles) -> bool:
    """Judged without the largest commands, under which a light link may spin too fast for any step."""
    plant_count = motion.shape[1] // len(COMMAND_FRACTIONS) * (len(COMMAND_FRACTIONS) - 2)
    speeds, finer_speeds = (
        np.abs(states[:, :plant_count, states.shape[2] // 2 :]).max(axis=(0, 1))
        for states in (motion, finer_motion)
    )
    return bool((speeds <= _MAX_SPEED_RATIO * finer_speeds + 1e-3).all())
