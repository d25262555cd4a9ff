"""Schedules one run per core on Ray until every candidate has a score for every seed."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import ray

from ...plant.errors import InputError
from ...plant.scenario.loader import apply_changes
from ...plant.scenario.root_model import Scenario
from ...plant.sweep_types import Settings
from .cluster import count_cores
from .search_space import SWEEPABLE_SECTIONS, CandidateSampler
from .sweep_directory import FileContents, RunScore, SweepDirectory, SweepState, pack_directory

_MAX_RETRIES = 5  # For a run whose process or node was lost. A run that raises is not retried.
_POLL_INTERVAL_S = 5.0  # For detecting new nodes.

Job = Callable[[FileContents, Settings, int], tuple[FileContents, RunScore]]


class SweepScheduler:
    """A run is identified by (candidate index, seed)."""

    def __init__(
        self,
        directory: SweepDirectory,
        state: SweepState,
        scenario: Scenario,
        seeds: Sequence[int],
        max_trials: int,
        notify: Callable[[str], None],
    ) -> None:
        self._directory, self._state, self._scenario = directory, state, scenario
        self._seeds, self._max_trials, self._notify = seeds, max_trials, notify
        self._sampler = CandidateSampler(state.space, max_trials, len(state.candidates))
        self.failures: dict[tuple[int, int], str] = {}  # Not stored, so that resuming retries them.
        runs = [(index, seed) for index in range(len(state.candidates)) for seed in seeds]
        self.scores = {run: score for run in runs if (score := directory.load_score(*run))}
        self._pending_runs = [run for run in runs if run not in self.scores]
        self._tried_configs = list(map(self._resolve_config, state.candidates))
        self._is_exhausted = False

    def has_work(self) -> bool:
        if not self._pending_runs and not self._is_exhausted:
            self._is_exhausted = not self._add_candidate()
        return bool(self._pending_runs)

    def run_jobs(self, job: Job, worker_count: int | None) -> None:
        task: Any = ray.remote(num_cpus=1, max_retries=_MAX_RETRIES)(lambda *arguments: job(*arguments))
        files = ray.put(pack_directory(self._directory.scenario_directory))
        running: dict[Any, tuple[int, int]] = {}
        while True:
            while len(running) < (worker_count or count_cores() or 1) and self.has_work():
                index, seed = run = self._pending_runs.pop(0)
                running[task.remote(files, self._state.candidates[index], seed)] = run
            if not running:
                return
            for future in ray.wait(list(running), timeout=_POLL_INTERVAL_S)[0]:
                self._collect_result(future, *running.pop(future))

    def _collect_result(self, future: Any, index: int, seed: int) -> None:
        try:
            files, score = ray.get(future)
        except ray.exceptions.RayError as error:
            self.failures[index, seed] = _summarize_error(getattr(error, "cause", error))
            outcome = f"failed: {self.failures[index, seed]}"
        else:
            self._directory.save_run(index, seed, files, score)
            self.scores[index, seed] = score
            outcome = f"cost {score.cost:.4g}{'' if score.accepted else ', not accepted'}"
        self._notify(f"candidate {index}, seed {seed}: {outcome}")

    def _add_candidate(self) -> bool:
        candidates = self._state.candidates
        if len(candidates) > self._max_trials:
            return False
        mean_costs = [
            (settings, fmean(self.scores[index, seed].cost for seed in self._seeds))
            for index, settings in enumerate(candidates)
            if all((index, seed) in self.scores for seed in self._seeds)
        ]
        for settings in self._sampler.iter_candidates(mean_costs):
            if (config := self._resolve_config(settings)) not in self._tried_configs:
                self._pending_runs += [(len(candidates), seed) for seed in self._seeds]
                self._tried_configs.append(config)
                candidates.append(settings)
                self._directory.save_state(self._state)
                return True
        return False

    def _resolve_config(self, settings: Settings) -> Any:
        """Return a key for deduplication, so that `settings` equal to the scenario's values do not run."""
        try:
            scenario = apply_changes(self._scenario, settings)
        except InputError:  # An invalid combination. Its runs will fail and report the error.
            return settings
        return [getattr(scenario, section) for section in SWEEPABLE_SECTIONS]


def _summarize_error(error: BaseException) -> str:
    """Keep the first line only, because Ray's out-of-memory message is several pages long."""
    line = str(error).strip().partition("\n")[0]
    return line if isinstance(error, InputError) else f"{type(error).__name__}: {line}".removesuffix(": ")
