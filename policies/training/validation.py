"""Scores checkpoints on fixed episodes that neither training nor acceptance uses."""

from typing import NamedTuple

import numpy as np

from ...deploy.control.controller import Controller, ControllerStep
from ...plant.scenario.root_model import Scenario
from ...sims.closed_loop.plant_batch import PlantBatch
from ...sims.closed_loop.rl_environment import RlEnvironmentSpec
from ...sims.closed_loop.rollout import LimitedController, run_episodes
from ...sims.stage import SimulationStage
from ..requirements import evaluate_requirements
from ..rl.torch_actors import Actor
from ..sample_sizes import count_episodes
from ..seeds import SeedPurpose, derive_seed
from ..step_metrics import measure_responses

# Acceptance uses other episodes, so a limit counts as met only with this relative margin.
_REQUIREMENT_MARGIN = 0.03


class ValidationScore(NamedTuple):
    score: float  # The cost plus penalties for limit violations and unmet requirements.
    cost: float
    terms: dict[str, float]
    unmet: list[tuple[str, str]]  # Subject and measure.
    offset_rate: float
    cost_floor: float  # Relative thresholds apply to the cost above this.


def build_trained_controller(spec: RlEnvironmentSpec, actor: Actor) -> Controller:
    return Controller(spec.interface, spec.baseline, spec.trim, actor.get_network())


class Validator:
    def __init__(
        self,
        scenario: Scenario,
        stage: SimulationStage,
        spec: RlEnvironmentSpec,
        reference_controller: ControllerStep,
        episode_count: int | None = None,
    ) -> None:
        self._scenario, self._spec = scenario, spec
        self._seed = derive_seed(scenario.training.seed, SeedPurpose.VALIDATION)
        episode_count = episode_count or count_episodes(scenario, stage, 0.3, 48, 256)
        self._plant_batch = PlantBatch(scenario, stage, episode_count, self._seed)
        self._max_offset_rate = np.inf
        self.baseline = self.score_controller(reference_controller)
        self._max_offset_rate = self.baseline.offset_rate

    def __call__(self, actor: Actor) -> ValidationScore:
        return self.score_controller(build_trained_controller(self._spec, actor))

    def score_controller(self, controller: ControllerStep) -> ValidationScore:
        self._plant_batch.reseed(self._seed)
        rollout = run_episodes(
            self._plant_batch, LimitedController(controller, self._spec.interface), record=True
        )
        responses = measure_responses(self._scenario, rollout)
        violations = {
            (requirement.subject, requirement.measure): requirement.expected_violation + _REQUIREMENT_MARGIN
            for requirement in evaluate_requirements(self._scenario, responses)
        }
        violations["", "offset"] = 5 * (responses.offset_rate - self._max_offset_rate - 0.005)
        unmet = {key: min(violation, 1.0) for key, violation in violations.items() if violation > 0}
        cost = float(rollout.cost.mean())
        score = float(rollout.compute_scores()[0]) + rollout.cost_scale * sum(unmet.values())
        terms = dict(zip(self._plant_batch.cost.term_names, rollout.terms.mean(axis=0).tolist(), strict=True))
        score, floor = score if np.isfinite(score) else 1e30, float(np.mean(rollout.cost_floor))
        return ValidationScore(score, cost, terms, list(unmet), responses.offset_rate, floor)
