"""Tunes a classical design on the scenario's own cost, with every candidate on the same random episodes."""

from collections.abc import Sequence

import numpy as np
from cmaes import CMA

from ...deploy.control.control_laws import TunedLawSpec
from ...deploy.control.controller import Controller
from ...deploy.control.signal_spec import SignalSpec
from ...plant.scenario.root_model import Scenario
from ...sims.closed_loop.plant_batch import PlantBatch
from ...sims.closed_loop.rollout import LimitedController, run_episodes
from ...sims.simulator import Doubles
from ...sims.stage import SimulationStage
from .design import Design, TuningParameters

POPULATION_SIZE = 16
_SEARCH_RADIUS = 9.0
# A seed on which the median candidate has up to this many trips is replayed with this probability, until the
# trips stop.
_MAX_RARE_FAILURES, _REPLAY_PROBABILITY = 2, 0.4


class PopulationEvaluator:
    """Scores a population of laws in one batch. Each call samples new episodes, to cover rare cases."""

    def __init__(
        self,
        scenario: Scenario,
        stage: SimulationStage,
        signal_spec: SignalSpec,
        episode_count: int,
        seed: int,
    ) -> None:
        self.plant_batch = PlantBatch(
            scenario, stage, POPULATION_SIZE * episode_count, seed, copy_count=POPULATION_SIZE
        )
        self._signal_spec = signal_spec
        self._generator = np.random.default_rng(seed)
        self._failure_seeds: list[int] = []

    def __call__(
        self, design: Design, candidates: Sequence[TuningParameters], seed: int | None = None
    ) -> Doubles:
        laws: dict[int, TunedLawSpec] = {}
        for index, tuning in enumerate(candidates):
            try:
                laws[index] = design.build_law(tuning)
            except (np.linalg.LinAlgError, ValueError):  # No Riccati solution for these weights.
                continue
        scores = np.full(len(candidates), np.inf)
        if seed is None:
            is_replay = self._failure_seeds and self._generator.random() < _REPLAY_PROBABILITY
            seed = self._failure_seeds.pop(0) if is_replay else int(self._generator.integers(2**63))
        indices, failures = list(laws), np.zeros(len(candidates))
        for start in range(0, len(indices), POPULATION_SIZE):
            chunk = indices[start : start + POPULATION_SIZE]
            population = [laws[chunk[index % len(chunk)]] for index in range(POPULATION_SIZE)]
            self.plant_batch.reseed(seed)
            control = LimitedController(
                Controller(self._signal_spec, population), self._signal_spec, POPULATION_SIZE
            )
            rollout = run_episodes(self.plant_batch, control)
            scores[chunk] = rollout.compute_scores(POPULATION_SIZE)[: len(chunk)]
            failures[chunk] = rollout.failed.reshape(POPULATION_SIZE, -1).sum(axis=1)[: len(chunk)]
        if 0 < np.median(failures) <= _MAX_RARE_FAILURES:
            self._failure_seeds.insert(0, seed)
        return np.where(np.isnan(scores), np.inf, scores)


class CmaSearch:
    """CMA-ES from the best of the design's initial guesses."""

    def __init__(self, design: Design, evaluator: PopulationEvaluator, seed: int) -> None:
        self._design, self._evaluator = design, evaluator
        guesses = design.get_initial_guesses()
        scores = evaluator(design, guesses)
        self.is_feasible = bool(np.isfinite(scores.min()))
        self._initial_guess = guesses[int(scores.argmin())]
        self._mean_history = [np.array(list(self._initial_guess.values()))]
        self._optimizer = CMA(self._mean_history[0].copy(), 0.8, seed=seed, population_size=POPULATION_SIZE)

    def run_generation(self) -> None:
        points = [self._optimizer.ask() for _ in range(POPULATION_SIZE)]
        scores = np.minimum(
            self._evaluator(self._design, [self._decode_point(point) for point in points]), 1e30
        )
        self._optimizer.tell(list(zip(points, scores.tolist(), strict=True)))
        self._mean_history.append(self._optimizer.mean.copy())

    def build_candidate_laws(self) -> list[TunedLawSpec]:
        """The distribution's mean is noisy, so its moving averages and the start are candidates too."""
        points = [np.mean(self._mean_history[-window_length:], axis=0) for window_length in (1, 4, 10)]
        laws = []
        for point in (*points, self._mean_history[0]):
            try:
                laws.append(self._design.build_law(self._decode_point(point)))
            except (np.linalg.LinAlgError, ValueError):
                continue
        return laws

    def _decode_point(self, point: Doubles) -> TuningParameters:
        origin = self._mean_history[0]
        return dict(
            zip(
                self._initial_guess,
                np.clip(point, origin - _SEARCH_RADIUS, origin + _SEARCH_RADIUS).tolist(),
                strict=True,
            )
        )
