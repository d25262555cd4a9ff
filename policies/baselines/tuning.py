"""Tunes a run's classical controllers: the reference, the base of the residual policy, and the fallback."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...deploy.control.control_laws import LawSpec
from ...deploy.control.controller import Controller
from ...deploy.control.signal_spec import SignalSpec
from ...plant.progress import ProgressCallback, ignore_progress
from ...plant.scenario.root_model import Scenario
from ...plant.scenario.training_options import ClassicalOptions, HysteresisSwitch, PidLoop
from ...sims.closed_loop.plant_batch import PlantBatch
from ...sims.closed_loop.rollout import LimitedController, Rollout, run_episodes
from ...sims.simulator import Doubles
from ...sims.stage import SimulationStage
from ..sample_sizes import count_episodes
from .cma_search import CmaSearch, PopulationEvaluator
from .design import DesignRequest, build_designs
from .linear_plant import linearize_plant

# The search runs in rounds of generations. A design stops when two rounds have lowered its score by less
# than `_MIN_GAIN`. It is dropped if it is `_MAX_GAP` behind the best, or further than that gain.
_GENERATIONS_PER_ROUND, _MAX_ROUND_COUNT, _MIN_GAIN, _MAX_GAP = 10, 14, 0.01, 0.3
_SHARE_PER_CANDIDATE, _MAX_FALLBACK_ROUND_COUNT = 0.003, 8


class Baselines(NamedTuple):
    signal_spec: SignalSpec
    reference_law: LawSpec
    base_law: LawSpec
    fallback_law: LawSpec


class _TunedLaws(NamedTuple):
    lowest_cost: LawSpec
    lowest_risk: LawSpec  # Equals `lowest_cost` unless that law can trip.


def tune_baselines(
    scenario: Scenario, stage: SimulationStage, seed: int, progress: ProgressCallback = ignore_progress
) -> Baselines:
    declared = scenario.baseline
    tuner = _Tuner(scenario, stage, seed, progress)
    reference_law, fallback_law = tuner.tune_laws(declared, as_fallback=not scenario.fallback)
    base_law = reference_law
    if declared.has_declared_gains and declared.retune:
        pairing = {name: PidLoop(goal=loop.goal) for name, loop in declared.loops.items()}
        switches = {name: HysteresisSwitch(goal=switch.goal) for name, switch in declared.switches.items()}
        untuned = ClassicalOptions(type=declared.type, loops=pairing, switches=switches)
        base_law = tuner.select_best([reference_law, tuner.tune_laws(untuned, as_fallback=False).lowest_cost])
    if scenario.fallback:
        fallback_law = tuner.tune_laws(scenario.fallback, as_fallback=True).lowest_risk
    return Baselines(tuner.signal_spec, reference_law, base_law, fallback_law)


def run_boundary_episodes(
    scenario: Scenario, stage: SimulationStage, signal_spec: SignalSpec, law: LawSpec, seed: int
) -> Rollout:
    """Episodes sampled towards the ends of the ranges, where trips are more frequent."""
    plant_batch = PlantBatch(
        scenario, stage, count_episodes(scenario, stage, 0.2, 64, 512), seed, extreme=True
    )
    return run_episodes(plant_batch, LimitedController(Controller(signal_spec, law), signal_spec))


class _Tuner:
    def __init__(
        self, scenario: Scenario, stage: SimulationStage, seed: int, progress: ProgressCallback
    ) -> None:
        self._scenario, self._stage, self._seed, self._progress = scenario, stage, seed, progress
        self._plant = linearize_plant(scenario, stage, scenario.baseline.at)
        self.signal_spec = self._plant.signal_spec
        self._round_length = max(1, round(_GENERATIONS_PER_ROUND * min(scenario.training.effort, 3) ** 0.5))
        self._episode_count = count_episodes(scenario, stage, _SHARE_PER_CANDIDATE, 8, 64)
        boundary_count = count_episodes(scenario, stage, 0.2, 64, 1024)
        self._boundary_batch = PlantBatch(scenario, stage, boundary_count, seed + 2, extreme=True)
        self._scoring_batch = PlantBatch(scenario, stage, 8 * self._episode_count, seed + 1)
        self._scoring_batch.expected_periods = self._round_length * scenario.episode_step_count

    def tune_laws(self, declared: ClassicalOptions, as_fallback: bool) -> _TunedLaws:
        plant = linearize_plant(self._scenario, self._stage, declared.at) if declared.at else self._plant
        designs = build_designs(DesignRequest(self._scenario, self._stage, declared, plant, self._seed))
        if not isinstance(designs, list):
            return _TunedLaws(designs, designs)
        evaluator = PopulationEvaluator(
            self._scenario, self._stage, self.signal_spec, self._episode_count, self._seed
        )
        evaluator.plant_batch.expected_periods = 3 * self._round_length * self._scenario.episode_step_count
        searches = [
            search for design in designs if (search := CmaSearch(design, evaluator, self._seed)).is_feasible
        ]
        if not searches:
            raise self._scenario.make_error(
                ("baseline",), "no LQR can hold this plant at its operating point; try `at:` or `type: pid`"
            )
        best_law = self._run_searches(searches)
        lowest_cost = self.select_best([best_law, *_collect_candidate_laws(searches)])
        if not as_fallback or not (risk := self._measure_risk(lowest_cost))[0]:
            return _TunedLaws(lowest_cost, lowest_cost)
        evaluator.plant_batch.extreme, lowest_risk = True, lowest_cost
        for round_index in range(_MAX_FALLBACK_ROUND_COUNT):
            self._progress("baseline", 1, "a more cautious one, as the fallback")
            for search in searches * self._round_length:
                search.run_generation()
            for law in _collect_candidate_laws(searches) if round_index % 2 else ():
                if (law_risk := self._measure_risk(law)) < risk:
                    risk, lowest_risk = law_risk, law
            if round_index >= 3 and not risk[0]:
                break
        return _TunedLaws(lowest_cost, lowest_risk)

    def _run_searches(self, searches: list[CmaSearch]) -> LawSpec:
        """Returns the best law that it scored. Removes the searches that fall behind from `searches`."""
        history: dict[CmaSearch, list[float]] = {search: [] for search in searches}
        active, best = list(searches), np.inf
        for round_index in range(_MAX_ROUND_COUNT):
            self._progress("baseline", 1 - 0.7**round_index, "")
            for search in active * self._round_length:
                search.run_generation()
            laws = [search.build_candidate_laws()[:2][-1] for search in active]
            scores, floors = self._score_laws(laws)
            if round_index == 0 or scores.min() < best:
                best, best_law = scores.min(), laws[scores.argmin()]
            for search, score in zip(active, scores.tolist(), strict=True):
                history[search].append(min([score, *history[search]]))
            scale = best - floors.min()
            for search in list(active) if round_index else ():
                score, gain = history[search][-1], history[search][-3:][0] - history[search][-1]
                if score - best > min(gain + _MIN_GAIN * scale, _MAX_GAP * scale):
                    searches.remove(search)
                if search not in searches or (round_index > 1 and not gain > _MIN_GAIN * scale):
                    active.remove(search)
            if not active:
                break
        return best_law

    def _measure_risk(self, law: LawSpec) -> tuple[int, float]:
        """Trips, then the score, on episodes towards the ends of the ranges."""
        self._boundary_batch.reseed(self._seed + 2)
        rollout = run_episodes(
            self._boundary_batch, LimitedController(Controller(self.signal_spec, law), self.signal_spec)
        )
        return int(rollout.failed.sum()), float(np.nan_to_num(rollout.compute_scores()[0], nan=np.inf))

    def select_best(self, laws: Sequence[LawSpec]) -> LawSpec:
        return laws[int(self._score_laws(laws)[0].argmin())]

    def _score_laws(self, laws: Sequence[LawSpec]) -> tuple[Doubles, Doubles]:
        """Each law's score and mean cost floor, on the same episodes."""
        plant_batch, scores, floors = self._scoring_batch, [], []
        for law in laws:
            plant_batch.reseed(self._seed + 1)
            rollout = run_episodes(
                plant_batch, LimitedController(Controller(self.signal_spec, law), self.signal_spec)
            )
            scores.append(rollout.compute_scores()[0])
            floors.append(np.mean(rollout.cost_floor))
        return np.where(np.isnan(scores), np.inf, scores), np.array(floors)


def _collect_candidate_laws(searches: list[CmaSearch]) -> list[LawSpec]:
    return [law for search in searches for law in search.build_candidate_laws()]
