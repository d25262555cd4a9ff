"""The MuJoCo and PyBullet back ends, with steps chosen by comparison with a reference rollout."""

import math
from dataclasses import replace
from importlib.util import find_spec

from ...plant.parsing.field_types import format_seconds
from ...plant.scenario.root_model import Scenario
from ...plant.scenario.validation import MAX_SUBSTEPS
from ..simulator import Simulator, Timing
from ..simulator_backend import MIN_DESIGN_SUBSTEPS, SimulatorBackend
from ..stage import SimulationStage
from .engine_agreement import EngineAgreement, measure_agreement
from .mechanism import MUJOCO, PYBULLET, Mechanism
from .model_file import is_urdf

_MAX_ROUGH_STEP_S = 0.025
# Error of a longer step than the reference, as a fraction of the motion. An MJCF states its timestep, so a
# default step must reproduce it closely. A declared step, or a rough one for a URDF, may be coarse.
_MUJOCO_TOLERANCE, _PYBULLET_TOLERANCE, _COARSE_TOLERANCE = 0.025, 0.06, 0.2
# Beyond this, PyBullet would be several times slower than MuJoCo at the reference step.
_MAX_DOUBLINGS = 2


class MujocoBackend(SimulatorBackend[Mechanism]):
    substep_budget, _engine = 1_000_000, staticmethod(MUJOCO)

    def compile_physics(self, scenario: Scenario, real_instruments: bool) -> Mechanism:
        return Mechanism(scenario)

    def create_simulator(
        self, physics: Mechanism, plant_count: int, timing: Timing, smooth: bool = False
    ) -> Simulator:
        return physics.create_simulator(self._engine, plant_count, timing, smooth)

    def resolve_stage(
        self, scenario: Scenario, physics: Mechanism, stage: SimulationStage, is_rough: bool
    ) -> SimulationStage:
        agreement = measure_agreement(scenario, physics)
        initial = _count_initial_substeps(scenario, agreement, stage, is_rough)
        tolerance = _select_tolerance(scenario, stage, is_rough, _MUJOCO_TOLERANCE)
        substeps = _select_mujoco_substeps(agreement, initial, tolerance)
        return _apply_substeps(scenario, physics, stage, is_rough, initial, substeps)

    def select_design_step(self, scenario: Scenario, last_stage: SimulationStage) -> float:
        agreement = measure_agreement(scenario, Mechanism(scenario))
        rough_substeps = min(_count_substeps(scenario.period, _MAX_ROUGH_STEP_S), MAX_SUBSTEPS)
        tolerance = _select_tolerance(scenario, last_stage, is_rough=True, default=_MUJOCO_TOLERANCE)
        substeps = _select_mujoco_substeps(agreement, max(MIN_DESIGN_SUBSTEPS, rough_substeps), tolerance)
        return max(scenario.period / substeps, last_stage.step_s)


class PybulletBackend(MujocoBackend):
    """It takes its model from MuJoCo's compiler, and passes a stage to MuJoCo if the engines disagree."""

    supports_derivatives, substep_budget, _engine = False, 130_000, staticmethod(PYBULLET)

    def resolve_stage(
        self, scenario: Scenario, physics: Mechanism, stage: SimulationStage, is_rough: bool
    ) -> SimulationStage:
        agreement = measure_agreement(scenario, physics)
        initial = _count_initial_substeps(scenario, agreement, stage, is_rough)
        tolerance = _select_tolerance(scenario, stage, is_rough, _PYBULLET_TOLERANCE)
        if not find_spec("pybullet"):
            reason = "PyBullet is not installed (it is the `pybullet` extra)"
        elif not (reason := agreement.pybullet_mismatch):
            if substeps := agreement.find_accurate_substeps(PYBULLET, initial, tolerance, _MAX_DOUBLINGS):
                return _apply_substeps(scenario, physics, stage, is_rough, initial, substeps)
            reason = f"at a rough step, PyBullet's motion differs from MuJoCo's by more than {tolerance:.0%}"
        stage = replace(stage, simulator="mujoco", note=f"{reason}, so this stage runs in MuJoCo")
        return super().resolve_stage(scenario, physics, stage, is_rough)


def _select_tolerance(scenario: Scenario, stage: SimulationStage, is_rough: bool, default: float) -> float:
    return _COARSE_TOLERANCE if stage.declared.step or (is_rough and is_urdf(scenario)) else default


def _count_initial_substeps(
    scenario: Scenario, agreement: EngineAgreement, stage: SimulationStage, is_rough: bool
) -> int:
    period_s = scenario.period
    if stage.declared.step:
        substeps = max(1, round(period_s / stage.declared.step))
    elif is_rough:
        substeps = _count_substeps(period_s, _MAX_ROUGH_STEP_S)
    elif is_urdf(scenario):
        substeps = max(5, min(25, _count_substeps(period_s, 0.0025)), _count_substeps(period_s, 0.01))
    else:
        substeps = min(agreement.model_substeps, MAX_SUBSTEPS)
    # The second count is that of the reference rollout for one of this stage's steps.
    _require_step_count(scenario, max(substeps, agreement.model_substeps // substeps))
    return substeps


def _apply_substeps(
    scenario: Scenario, physics: Mechanism, stage: SimulationStage, is_rough: bool, initial: int, final: int
) -> SimulationStage:
    """Sets the step for `final` substeps per period, with a note if that overrides the user's choice."""
    _require_step_count(scenario, final)
    declared_s, step_s, notes = stage.declared.step, scenario.period / final, [stage.note]
    step = format_seconds(step_s)
    if declared_s and final == initial:
        step_s = declared_s
    elif declared_s:
        notes.append(f"a step of {format_seconds(declared_s)} is too coarse for this model, so it is {step}")
    elif final > max(initial, _count_substeps(scenario.period, physics.model.opt.timestep)):
        timestep = format_seconds(physics.model.opt.timestep)
        notes.append(f"MuJoCo is unstable at the model's timestep of {timestep}, so the step is {step}")
    notes += [] if is_rough else physics.notes
    return replace(stage, step_s=step_s, note="; ".join(filter(None, notes)))


def _require_step_count(scenario: Scenario, step_count: int) -> None:
    if step_count > MAX_SUBSTEPS:
        raise scenario.make_error(
            ("period",),
            f"a period of {format_seconds(scenario.period)} needs more than {MAX_SUBSTEPS:,} steps of this "
            "model; shorten the period, or lengthen the model's `timestep` and each stage's `step`",
        )


def _select_mujoco_substeps(agreement: EngineAgreement, initial: int, tolerance: float) -> int:
    return agreement.find_accurate_substeps(MUJOCO, initial, tolerance) or agreement.reference_substeps


def _count_substeps(period_s: float, max_step_s: float) -> int:
    return math.ceil(period_s / max_step_s - 1e-9)
