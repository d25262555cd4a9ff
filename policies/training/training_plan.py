"""The settings fixed before learning: baselines, normalization, horizon and exploration noise."""

import numpy as np

from ...deploy.control.control_laws import LawSpec
from ...deploy.control.controller import Controller, ResidualPolicySpec
from ...deploy.control.features import FeatureSpec
from ...plant.parsing.base_model import SectionModel
from ...plant.progress import ProgressCallback, ignore_progress
from ...plant.scenario.algorithm_registry import ALGORITHMS
from ...plant.scenario.root_model import Scenario
from ...sims.closed_loop.equilibrium import solve_nominal_operating_point
from ...sims.closed_loop.finite_differences import JacobianEstimator
from ...sims.closed_loop.normalization import calibrate_normalization
from ...sims.closed_loop.plant_batch import PlantBatch
from ...sims.closed_loop.rl_environment import RlEnvironmentSpec
from ...sims.closed_loop.rollout import LimitedController, run_episodes
from ...sims.simulator import Doubles
from ...sims.stage import SimulationStage
from ..baselines.tuning import tune_baselines
from ..rl.exploration import select_direct_noise, select_residual_noise
from ..rl.torch_actors import RECURRENT_STATE_SIZE, Actor, DiscreteActor, RecurrentActor
from ..seeds import SeedPurpose, derive_seed

_CALIBRATION_EPISODE_COUNT = 128


class TrainingPlan(SectionModel):
    task: RlEnvironmentSpec
    incumbent: LawSpec
    fallback: LawSpec
    settling: float  # Under the baseline, in periods.
    exploration: list[float]  # Per actuator, in units of the action.
    head_start: dict[str, float] = {}

    @property
    def horizon_periods(self) -> float:
        """The discount horizon, 1 / (1 - discount)."""
        return float(np.clip(self.settling, 15, 150))

    @property
    def is_direct(self) -> bool:
        """Whether the policy outputs a continuous actuator's whole command instead of a residual."""
        return 1 in self.task.trim.authority and not self.task.interface.switched

    def build_baseline_only_plan(self, scenario: Scenario) -> "TrainingPlan":
        """Without a policy to prevent trips, the lower-risk fallback replaces a tuned baseline."""
        if scenario.fallback or scenario.baseline.has_declared_gains:
            return self
        spec = self.task.model_copy(update={"baseline": self.fallback})
        return self.model_copy(update={"task": spec, "incumbent": self.fallback})

    def create_actor(self) -> Actor:
        residual_spec, signal_spec = self.task.trim, self.task.interface
        feature_count = len(residual_spec.mean)
        if signal_spec.switched:
            levels = [actuator.levels for actuator in signal_spec.actuators.values()]
            return DiscreteActor(feature_count, levels)
        gain = [min(3 * noise_std, 1.0) for noise_std in self.exploration]
        if residual_spec.state:
            return RecurrentActor(feature_count, gain, residual_spec.state, self.horizon_periods)
        return Actor(feature_count, gain)


def build_training_plan(
    scenario: Scenario, stage: SimulationStage, progress: ProgressCallback = ignore_progress
) -> TrainingPlan:
    seed = derive_seed(scenario.training.seed, SeedPurpose.BASELINE)
    signal_spec, reference_law, base_law, fallback_law = tune_baselines(scenario, stage, seed, progress)
    seed = derive_seed(scenario.training.seed, SeedPurpose.CALIBRATION)
    plant_batch = PlantBatch(scenario, stage, _CALIBRATION_EPISODE_COUNT, seed)
    control = LimitedController(Controller(signal_spec, base_law), signal_spec)
    rollout = run_episodes(plant_batch, control, record=True)
    settling_periods = _estimate_settling_periods(rollout.traces["error"] / scenario.goal_tolerances)
    authority = np.array([scenario.training.get_authority(name) for name in scenario.actuators])
    if scenario.has_discrete_actuators:
        # The error is 0 inside a band, so the time scale is taken from the readings.
        deviations = rollout.traces["measured"] - rollout.traces["measured"].mean(axis=(0, 1))
        settling_periods = _estimate_settling_periods(deviations / (deviations.std(axis=(0, 1)) + 1e-9))
        authority = np.ones_like(authority)
    exploration = select_residual_noise(scenario, rollout, authority)

    def build_spec() -> RlEnvironmentSpec:
        features = FeatureSpec.derive_from_settling_time(settling_periods)
        residual_spec = ResidualPolicySpec(authority=authority.tolist(), features=features)
        return RlEnvironmentSpec(interface=signal_spec, baseline=base_law, trim=residual_spec)

    if (authority == 1).any() and not scenario.has_discrete_actuators:
        noise_std, periods_to_failure = select_direct_noise(build_spec(), plant_batch, seed)
        exploration[authority == 1] = noise_std
        # The response after a failure does not indicate the time scale for preventing it.
        settling_periods = min(settling_periods, max(1.5 * periods_to_failure, 12))
        # Random actions rarely reach a distant goal, so some episodes start closer to it.
        plant_batch.curriculum_state = _solve_goal_state(plant_batch)
    plant_batch.reset()
    spec = calibrate_normalization(build_spec(), plant_batch, exploration)
    return TrainingPlan(
        task=spec.model_copy(update={"trim": _append_unnormalized_inputs(spec.trim, scenario)}),
        incumbent=reference_law,
        fallback=fallback_law,
        settling=settling_periods,
        exploration=exploration.tolist(),
        head_start=plant_batch.curriculum_state,
    )


def _append_unnormalized_inputs(residual_spec: ResidualPolicySpec, scenario: Scenario) -> ResidualPolicySpec:
    """Gives mean 0 and scale 1 to the last inputs: the baseline's levels, or the recurrent state."""
    state_size = RECURRENT_STATE_SIZE * ALGORITHMS[scenario.training.algorithm].is_recurrent
    normalized_count = len(residual_spec.mean) - len(scenario.actuators) * scenario.has_discrete_actuators
    unnormalized_count = len(residual_spec.mean) + state_size - normalized_count
    mean = residual_spec.mean[:normalized_count] + [0.0] * unnormalized_count
    scale = residual_spec.scale[:normalized_count] + [1.0] * unnormalized_count
    return residual_spec.model_copy(update={"mean": mean, "scale": scale, "state": state_size})


def _solve_goal_state(plant_batch: PlantBatch) -> dict[str, float]:
    estimator = JacobianEstimator(plant_batch.scenario, plant_batch.physics, plant_batch.stage, 1)
    _, point = solve_nominal_operating_point(estimator, plant_batch.scenario.baseline.at)
    return dict(zip(plant_batch.physics.starts, np.nan_to_num(point[0]).tolist(), strict=False))


def _estimate_settling_periods(errors: Doubles) -> float:
    """The decorrelation time of `errors` [steps, episodes, goals], in periods."""
    step_count = len(errors)
    power = np.abs(np.fft.rfft(np.tanh(errors / (errors.std() + 1e-9)), 2 * step_count, axis=0)) ** 2
    correlation = np.fft.irfft(power.sum(axis=(1, 2)))[: step_count // 2 + 1]
    correlated_lags = np.flatnonzero(np.abs(correlation) >= 0.1 * correlation[0])
    return float(np.clip(1.5 * (correlated_lags[-1] + 1), min(12, step_count), max(step_count / 2, 12)))
