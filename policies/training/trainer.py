"""Trains one policy through the stages and the polish, keeping the best validated weights."""

import copy
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.tensorboard import SummaryWriter

from ...deploy.control.controller import Controller
from ...plant.progress import ProgressCallback
from ...plant.scenario.algorithm_registry import ALGORITHMS
from ...plant.scenario.root_model import Scenario
from ...sims.closed_loop.plant_batch import PlantBatch
from ...sims.closed_loop.rl_environment import RlEnvironment
from ...sims.stage import SimulationStage
from ...sims.stage_resolver import build_design_stage
from ..rl.algorithms import build_learner
from ..rl.learner import Learner, LearnerSettings
from ..run_directory import RunDirectory, select_prefixed_tensors
from ..sample_sizes import count_episodes
from ..seeds import SeedPurpose, derive_seed
from .analytic_gradient import AnalyticGradientTrainer
from .budgets import compute_stage_budget, is_trained_from_scratch
from .history import TrainingPhase
from .training_plan import TrainingPlan
from .validation import ValidationScore, Validator

_OUTPUT_SCALE_FACTORS, _RESCALE_THRESHOLD = (0.5, 0.2, 0.0), 0.05
# A stage has plateaued when this many validations improve the score by less than this fraction.
_PLATEAU_CHECK_COUNT, _MIN_IMPROVEMENT = 4, 0.02
_POLISH_VALIDATION_COUNT = 8
_MAX_REGRESSION = 0.1  # A polish that raises the cost by this fraction returns to its best weights.


class Trainer:
    """Resumes from the run directory's checkpoint, if there is one."""

    def __init__(
        self,
        scenario: Scenario,
        stages: list[SimulationStage],
        plan: TrainingPlan,
        run_directory: RunDirectory,
        device: str,
        progress: ProgressCallback,
    ) -> None:
        self._scenario, self._stages, self._plan = scenario, stages, plan
        self._run_directory, self._device, self._progress = run_directory, device, progress
        self._reference_controller = Controller(plan.task.interface, plan.incumbent)
        self.history, self._checkpoint_tensors = run_directory.load_checkpoint()
        torch.manual_seed(self._derive_seed())
        self.actor = plan.create_actor()
        self._best_actor = copy.deepcopy(self.actor)
        self.learner: Learner | None = None
        if self._checkpoint_tensors:
            self.actor.load_state_dict(select_prefixed_tensors(self._checkpoint_tensors, "actor."))
            self._best_actor.load_state_dict(select_prefixed_tensors(self._checkpoint_tensors, "best."))

    def train(self) -> None:
        with SummaryWriter(
            self._run_directory.path / "tensorboard", purge_step=self.history.steps + 1
        ) as self._summary_writer:
            for index in range(len(self._stages)):
                if index >= len(self.history.stages) or not self.history.stages[index].ended:
                    self._train_stage(index)
            if self._scenario.training.polish and not self.history.finished:
                self._run_polish()
        self.history.finished = True
        self._save_checkpoint()

    def prepare_stage(self, stage: SimulationStage) -> tuple[RlEnvironment, Learner]:
        plan, training = self._plan, self._scenario.training
        algorithm = ALGORITHMS[training.algorithm]
        environment = RlEnvironment(
            plan.task,
            PlantBatch(
                self._scenario,
                stage,
                training.environments or algorithm.environment_count,
                self._derive_seed(),
            ),
        )
        environment.plant_batch.curriculum_state = plan.head_start
        environment.plant_batch.reset()
        environment.restart_episodes(stagger=True)
        if self.learner:
            self.learner.start_stage()
            return environment, self.learner
        settings = LearnerSettings(
            plan.horizon_periods, plan.exploration, self._derive_seed(), self._device, plan.is_direct
        )
        self.learner = build_learner(training.algorithm, environment, self.actor, settings)
        self.learner.model.num_timesteps = self.history.steps
        if stored := select_prefixed_tensors(self._checkpoint_tensors, "policy."):
            self.learner.model.policy.load_state_dict(stored)
            for index, optimizer in enumerate(self.learner.list_optimizers()):
                optimizer.state = select_prefixed_tensors(self._checkpoint_tensors, f"optimizer{index}.")
        return environment, self.learner

    def _train_stage(self, index: int) -> None:
        stage = self._stages[index]
        max_steps, default_steps, validation_interval = compute_stage_budget(
            self._scenario, self._stages, index
        )
        self._progress(stage.name, 0, stage.note)
        validator = Validator(
            self._scenario,
            stage,
            self._plan.task,
            self._reference_controller,
            count_episodes(self._scenario, stage, 0.1, 32, 256),
        )
        environment, learner = self.prepare_stage(stage)
        environment.plant_batch.expected_periods = max_steps // environment.plant_batch.plant_count
        if index == len(self.history.stages):
            self.history.stages.append(self._start_phase(stage.name, stage, validator))
        phase, is_from_scratch = self.history.stages[index], is_trained_from_scratch(self._scenario, index)

        def run_iteration(remaining_fraction: float) -> int:
            previous_steps = learner.model.num_timesteps
            learner.run_iteration(environment, remaining_fraction, is_from_scratch)
            return int(learner.model.num_timesteps - previous_steps)

        def get_stop_reason(score: ValidationScore) -> str:
            until, scores = stage.declared.until, phase.scores
            if until is not None:
                return "reached its cost" if phase.cost <= until else ""
            if len(scores) <= _PLATEAU_CHECK_COUNT or (is_from_scratch and phase.steps <= default_steps):
                return ""
            improvement = scores[-_PLATEAU_CHECK_COUNT - 1] - scores[-1]
            has_plateaued = improvement < _MIN_IMPROVEMENT * abs(scores[-1] - validator.baseline.cost_floor)
            return "stopped improving" if has_plateaued else ""

        self._run_phase(phase, validator, max_steps, validation_interval, run_iteration, get_stop_reason)

    def _run_polish(self) -> None:
        scenario, last_stage = self._scenario, self._stages[-1]
        self._progress("polish", 0, "")
        self.actor.cpu()
        self.learner = None
        validator = Validator(scenario, last_stage, self._plan.task, self._reference_controller)
        polish = AnalyticGradientTrainer(
            scenario, build_design_stage(scenario, self._stages), self._plan, self.actor, self._derive_seed()
        )
        self.history.pressure = polish.penalty_weights = self.history.pressure or polish.penalty_weights
        phase = self.history.polish = self.history.polish or self._start_phase(
            "polish", last_stage, validator
        )
        max_steps, cost_floor = polish.samples_per_update * polish.update_count, validator.baseline.cost_floor
        initial_rate = polish.learning_rate

        def run_iteration(remaining_fraction: float) -> int:
            polish.step(remaining_fraction)
            return polish.samples_per_update

        def handle_validation(score: ValidationScore) -> str:
            if score.cost - phase.cost < _MAX_REGRESSION * abs(phase.cost - cost_floor):
                polish.penalties.raise_weights(polish.penalty_weights, score.unmet)
            else:
                self.actor.load_state_dict(self._best_actor.state_dict())
                polish.handle_regression()
            has_stalled = len(phase.scores) > 3 and phase.scores[-4] == phase.scores[-1]
            return "stopped improving" if has_stalled and polish.learning_rate < initial_rate else ""

        self._run_phase(
            phase,
            validator,
            max_steps,
            max_steps // _POLISH_VALIDATION_COUNT,
            run_iteration,
            handle_validation,
        )

    def _start_phase(self, name: str, stage: SimulationStage, validator: Validator) -> TrainingPhase:
        """A policy from a coarser simulator may overact, so copies with scaled outputs are tried too."""
        initial = best = validator(self.actor)
        self._best_actor.load_state_dict(self.actor.state_dict())
        for factor in (
            _OUTPUT_SCALE_FACTORS
            if initial.score > validator.baseline.score and self.actor.last.weight.any()
            else ()
        ):
            scaled_actor = copy.deepcopy(self.actor)
            scaled_actor.scale_output_layer(factor)
            if (score := validator(scaled_actor)).score < best.score:
                self._best_actor, best = scaled_actor, score
        if initial.score - best.score > _RESCALE_THRESHOLD * abs(best.score - validator.baseline.cost_floor):
            self.actor.load_state_dict(self._best_actor.state_dict())
        return TrainingPhase(
            name=name,
            simulator=stage.simulator,
            note=stage.note,
            baseline_cost=validator.baseline.cost,
            cost_before=initial.cost,
            cost=best.cost,
            score=best.score,
            curve=[(0, initial.cost)],
            scores=[best.score],
        )

    def _run_phase(
        self,
        phase: TrainingPhase,
        validator: Validator,
        max_steps: int,
        validation_interval: int,
        run_iteration: Callable[[float], int],
        after_validation: Callable[[ValidationScore], str],
    ) -> None:
        reason = ""
        while phase.steps < max_steps and not reason:
            start_time, next_validation_step = (
                time.perf_counter(),
                min(phase.steps + validation_interval, max_steps),
            )
            while phase.steps < next_validation_step:
                self._progress(
                    phase.name,
                    phase.steps / max_steps,
                    f"cost {phase.cost:.4g}, baseline {phase.baseline_cost:.4g}",
                )
                phase.steps += run_iteration(1 - phase.steps / max_steps)
            score = validator(self.actor)
            if score.score < phase.score:
                phase.score, phase.cost = score.score, score.cost
                self._best_actor.load_state_dict(self.actor.state_dict())
            phase.curve.append((phase.steps, score.cost))
            phase.scores.append(phase.score)
            reason = after_validation(score)
            phase.seconds += time.perf_counter() - start_time
            self._log_scalars(score, phase)
            self._save_checkpoint()
        phase.ended = reason or "spent its budget"
        self.actor.load_state_dict(self._best_actor.state_dict())
        self._save_checkpoint()

    def _derive_seed(self) -> int:
        return derive_seed(
            self._scenario.training.seed, SeedPurpose.TRAINING, len(self.history.stages), self.history.steps
        )

    def _log_scalars(self, score: ValidationScore, phase: TrainingPhase) -> None:
        values: dict[str, Any] = {"cost/policy": score.cost, "cost/baseline": phase.baseline_cost}
        values |= {f"terms/{name}": value for name, value in score.terms.items()}
        for name, value in (
            values | (self.learner.model.logger.name_to_value if self.learner else {})
        ).items():
            self._summary_writer.add_scalar(name, value, self.history.steps)
        self._summary_writer.flush()

    def _save_checkpoint(self) -> None:
        groups = {"actor": self.actor.state_dict(), "best": self._best_actor.state_dict()}
        if self.learner:
            groups["policy"] = self.learner.model.policy.state_dict()
            for index, optimizer in enumerate(self.learner.list_optimizers()):
                groups[f"optimizer{index}"] = optimizer.state
        tensors = {
            f"{group}.{name}": value for group, named in groups.items() for name, value in named.items()
        }
        self._run_directory.save_checkpoint(self.history, tensors)
