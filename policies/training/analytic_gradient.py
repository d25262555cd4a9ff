"""The polish: gradients of the scenario's own cost, taken through the compiled closed loop."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...deploy.control.array_backend import Array
from ...deploy.control.network import Network
from ...plant.scenario.root_model import Scenario
from ...sims.closed_loop.compilation import compile_function
from ...sims.closed_loop.finite_differences import JacobianEstimator
from ...sims.closed_loop.limit_penalty import GRADIENT_EXCESS_WEIGHT, LIMIT_MARGIN
from ...sims.closed_loop.linear_replay import RECORDED_FIELDS, ReplayedDynamics, linearize_rollout
from ...sims.closed_loop.numpy_backend import Tree
from ...sims.closed_loop.plant_batch import PlantBatch
from ...sims.closed_loop.plant_step import PeriodInputs, PlantState, PlantStep, run_periods
from ...sims.closed_loop.rl_environment import RlAgent
from ...sims.simulator_factory import get_backend
from ...sims.stage import SimulationStage
from ..baselines.tuning import run_boundary_episodes
from ..rl.torch_actors import Actor
from ..sample_sizes import count_periods
from .constraint_penalties import ConstraintPenalties, HoldState
from .soap_optimizer import SoapOptimizer
from .training_plan import TrainingPlan

_SAMPLE_BUDGET, _SIMULATOR_SHARE = 2_000_000, 2.0
# The plant count, the shortest window and the fewest updates. Many small updates beat few exact ones, but
# have more overhead.
_COMPILED_BATCH, _EXTERNAL_BATCH = (128, 30, 64), (24, 60, 8)
# The fewer the updates, the less time there is to recover from a step that was too large.
_RATE_PER_ROOT_UPDATE, _MAX_LEARNING_RATE = 1e-3, 1.5e-2
_MAX_WINDOW = 100
_MAX_JACOBIAN_STRIDE = 10
_MIN_OPTIMIZED_SAMPLES = 1_000_000
_FIELDS = ("cost", "errors", "applied", "truth", "changed", "start_errors", "diverged")


class _WindowStart(NamedTuple):
    state: PlantState
    memory: Array
    hold: HoldState


def _add_offset(network: Network, observation: Array, offset: Array) -> tuple[Array, None]:
    return network(observation) + offset, None


@dataclass(frozen=True)
class _WindowGradient:
    plant_step: PlantStep
    penalties: ConstraintPenalties

    def __call__(
        self, agent: RlAgent, network: Network, offsets: Array, *arguments: Any
    ) -> tuple[dict[str, Array], Array, _WindowStart, Array]:
        """Returns the weights' gradients, the loss, the next window's start, and which plants failed."""
        agent.sampler = partial(_add_offset, network)
        differentiate = jax.value_and_grad(partial(self._compute_loss, agent), has_aux=True)
        (loss, (end, failed, features)), gradient = differentiate(offsets, *arguments)
        gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
        # An episode on the edge of instability has huge gradients, which say little about the others.
        norms = jnp.sqrt(jnp.square(gradient.astype(float)).sum(axis=(0, 2)))
        gradient *= jnp.minimum(4 * jnp.quantile(norms, 0.75) / (norms + 1e-30), 1).astype(np.float32)[
            :, None
        ]
        # The weights' gradients are one large product here, which is faster than one per period.
        features = jnp.nan_to_num(features.reshape(-1, features.shape[-1]))
        action, pull_back = jax.vjp(
            lambda weights: replace(network, weights=weights).compute_action(features), network.weights
        )
        gradient = gradient.reshape(action.shape)
        # A clipped action follows only a gradient that leads back inside, so that saturation is no trap.
        return pull_back(gradient * (gradient * (action - action.clip(-1, 1)) >= 0))[0], loss, end, failed

    def _compute_loss(
        self,
        agent: RlAgent,
        offsets: Array,
        start: _WindowStart,
        inputs: PeriodInputs,
        context: Tree,
        penalty_weights: dict[str, Array],
        cost_scale: Array,
    ) -> tuple[Array, Tree]:
        step = self.plant_step
        carry, (rows, (features, _)) = run_periods(
            step.backend, step, _FIELDS, agent, start[:2], (inputs, (offsets, context))
        )
        changed, start_errors = (
            jnp.concat([getattr(start.state, name)[None], rows[name][:-1]])
            for name in ("changed", "start_errors")
        )
        moves = jnp.diff(rows["applied"], axis=0, prepend=start.state.applied[None])
        penalty, hold = self.penalties.compute_penalty(
            penalty_weights, start.hold, (changed, start_errors), rows["errors"], moves
        )
        excess, tripped = step.limits.evaluate_limits(rows["truth"], inputs.cost_setpoint)
        cost = (rows["cost"] + penalty) / cost_scale + GRADIENT_EXCESS_WEIGHT * excess / LIMIT_MARGIN
        is_running = jax.lax.cummax((tripped | rows["diverged"]).astype(np.int8), axis=0) == 0
        return jnp.where(is_running, cost, 0).mean(), (_WindowStart(*carry, hold), ~is_running[-1], features)


class AnalyticGradientTrainer:
    """Updates the weights of `actor`, which must be on the CPU."""

    def __init__(
        self, scenario: Scenario, stage: SimulationStage, plan: TrainingPlan, actor: Actor, seed: int
    ) -> None:
        spec, self._network = plan.task, actor.get_network()
        can_trip = run_boundary_episodes(scenario, stage, spec.interface, spec.baseline, seed).failed.any()
        plant_count, min_window, min_update_count = (
            _COMPILED_BATCH if get_backend(stage.simulator).integrates_rates else _EXTERNAL_BATCH
        )
        self._plant_batch = batch = PlantBatch(scenario, stage, plant_count, seed, extreme=bool(can_trip))
        self._agent = RlAgent(spec.model_copy(update={"privileged": {}}), batch)
        self._cost_scale = spec.usual_cost
        window = np.clip(plan.settling, min_window, _MAX_WINDOW)
        # In steps of 10, so that similar runs share their compiled code.
        self._max_window = min(_MAX_WINDOW, scenario.episode_step_count)
        self.window_periods: int = min(10 * round(window / 10), self._max_window)
        budget = min(
            _SAMPLE_BUDGET * scenario.training.effort, count_periods(scenario, stage, _SIMULATOR_SHARE)
        )
        self.update_count = max(min_update_count, round(budget / self.samples_per_update))
        self.learning_rate = min(_RATE_PER_ROOT_UPDATE * self.update_count**0.5, _MAX_LEARNING_RATE)
        self.penalties = ConstraintPenalties(scenario)
        self.penalty_weights = copy.deepcopy(self.penalties.initial_weights)
        step, self._estimator = batch.plant_step, None
        if not batch.integrator:
            self._estimator = JacobianEstimator(batch.scenario, batch.physics, stage, plant_count)
            step = replace(step, dynamics=ReplayedDynamics(stage.compute_timing(scenario).substeps))
        self._differentiate = compile_function(
            _WindowGradient(step, self.penalties),
            self._agent,
            self._network,
            optimize=budget >= _MIN_OPTIMIZED_SAMPLES,
        )
        self._optimizers = {
            name: SoapOptimizer(*self._network.weights[f"{name}.weight"].shape)
            for name, _ in actor.named_children()
        }
        self._action_shape = plant_count, len(scenario.actuators) + spec.trim.state
        self._memory = np.zeros((plant_count, self._agent.controller.memory_size), np.float32)
        self._hold = HoldState(np.zeros((plant_count, 1)), np.zeros((plant_count, len(scenario.goals))))
        self._ages = np.arange(plant_count) * scenario.episode_step_count // plant_count

    @property
    def samples_per_update(self) -> int:
        return self.window_periods * self._plant_batch.plant_count

    def handle_regression(self) -> None:
        """A short window hides the oscillation that a move leaves. In a long one, the motion is chaotic."""
        if self.window_periods < self._max_window:
            self.window_periods = min(2 * self.window_periods, self._max_window)
        else:
            self.learning_rate /= 5

    def step(self, remaining_fraction: float) -> None:
        """One window of every plant, and one update."""
        gradients, weights = self.compute_gradients()[0], self._network.weights
        rate = self.learning_rate * min(remaining_fraction * 1.5, 1.0, 0.1 + 30 * (1 - remaining_fraction))
        for name, optimizer in self._optimizers.items():
            weight, bias = f"{name}.weight", f"{name}.bias"
            direction = optimizer.compute_direction(np.column_stack([gradients[weight], gradients[bias]]))
            weights[weight][:] -= rate * direction[:, :-1]
            weights[bias][:] -= rate * direction[:, -1]

    def compute_gradients(self) -> tuple[dict[str, Array], float]:
        """Runs the next window. Returns the loss's gradient for each weight, and the loss."""
        batch, step_count, context = self._plant_batch, self._plant_batch.scenario.episode_step_count, None
        state, inputs = batch.state, batch.sample_inputs(self.window_periods)
        offsets = np.zeros((self.window_periods, *self._action_shape), np.float32)
        if self._estimator:
            agent = copy.copy(self._agent)
            agent.sampler = partial(_add_offset, self._network)
            memory, rows, _ = batch.run(agent, self._memory, inputs, RECORDED_FIELDS, (offsets, None))
            stride = min(self._estimator.column_count + 1, _MAX_JACOBIAN_STRIDE)
            context = linearize_rollout(self._estimator, batch.state.parameters, rows, stride)
            deviation = np.zeros_like(state.simulator.state)
            state = state._replace(simulator=state.simulator._replace(state=deviation))
        weights = {key: np.array(row) for key, row in self.penalty_weights.items()}
        start = _WindowStart(state, self._memory, self._hold)
        gradients, loss, end, failed = self._differentiate(
            offsets, start, inputs, context, weights, self._cost_scale
        )
        if not self._estimator:
            batch.state, memory = end[:2]
        self._ages += self.window_periods
        if (ended := failed | (self._ages >= step_count)).any():
            batch.reset(ended)
        self._memory, self._hold = np.where(ended[:, None], 0, memory), end.hold
        self._ages %= step_count
        return gradients, float(loss)
