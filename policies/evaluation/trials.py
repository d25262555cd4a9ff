"""Runs one controller under the supervisor and measures its episodes as they run."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ...deploy.control.array_backend import Array, Flags, Floats
from ...deploy.control.controller import ControllerStep
from ...deploy.safety.manifest import Manifest
from ...deploy.safety.status_codes import LoopState
from ...plant.parsing.field_types import Span
from ...sims.closed_loop.plant_batch import PlantBatch
from ...sims.closed_loop.rollout import Rollout, run_episodes
from ...sims.closed_loop.supervised_rollout import SupervisedBatch
from ...sims.simulator import Doubles, Ids
from ..confidence import compute_segments
from ..step_metrics import ResponseMeter, Responses
from .excursions import Excursions
from .plot_traces import PlotTraces


@dataclass(frozen=True)
class SupervisedTrial:
    rollout: Rollout
    responses: Responses
    trip_count: int  # Episodes that tripped or diverged.
    fallback_fraction: float  # Of all cycles.
    failure_causes: Counter[str]  # Episodes that tripped or diverged, by display label.
    causes: Counter[str]  # The same, with the episodes that fell back.
    fallback_causes: dict[str, int]  # Episodes by the cause of their first fallback.
    cost_terms: dict[str, float]  # Mean cost per step.
    mean_command: Doubles  # [actuators]
    excursions: Excursions
    traces: PlotTraces
    start_seconds: Doubles | None  # [episodes]: the start time in the series, if the scenario has one.
    segments: Ids | None  # See `confidence`.

    @property
    def cost(self) -> float:
        return float(self.rollout.cost.mean())

    def get_extremes(self, names: Iterable[str]) -> dict[str, Span]:
        """(minimum, maximum) of the signals in `names`, over the episodes that did not diverge."""
        return self.excursions.get_spans(names, ~self.rollout.diverged)


def run_supervised_trial(
    plant_batch: PlantBatch, manifest: Manifest, controller: ControllerStep
) -> SupervisedTrial:
    scenario, batch = plant_batch.scenario, SupervisedBatch(manifest, controller, plant_batch.plant_count)
    meter, traces = ResponseMeter(scenario, plant_batch.plant_count), PlotTraces(plant_batch)
    excursions, start_seconds, segments = Excursions(manifest, plant_batch.plant_count), None, None
    if scenario.series_data:
        start_seconds = plant_batch.schedules.series_times_s.copy()
        segments = compute_segments(start_seconds, scenario.episode_step_count * scenario.period)
    command_sums, fallback_cycles = np.zeros(plant_batch.applied.shape), 0
    period_start: tuple[Array, ...] = ()

    def measure_last_period() -> None:
        changed, start_error, setpoint, applied = period_start
        meter.add_period(changed, start_error, plant_batch.errors, plant_batch.applied - applied)
        traces.add_period(plant_batch, changed, setpoint)
        command_sums[:] += plant_batch.applied

    def compute_command(plant_batch: PlantBatch) -> tuple[Floats, Flags]:
        nonlocal period_start, fallback_cycles
        if period_start:
            measure_last_period()
        setpoint, changed = plant_batch.setpoint, plant_batch.state.changed
        period_start = changed, plant_batch.state.start_errors, setpoint, plant_batch.applied
        excursions.add_period(plant_batch.measured, setpoint, plant_batch.diverged)
        command = batch.step(plant_batch.measured, setpoint, plant_batch.applied)
        fallback_cycles += int(np.count_nonzero(batch.state == LoopState.FALLBACK))
        return command, batch.state == LoopState.TRIPPED

    rollout = run_episodes(plant_batch, compute_command)
    measure_last_period()
    divergences = Counter({"the simulation diverged": int(rollout.diverged.sum())})
    return SupervisedTrial(
        rollout=rollout,
        responses=meter.build_responses(rollout.failed),
        trip_count=int(((batch.state == LoopState.TRIPPED) | rollout.diverged).sum()),
        fallback_fraction=fallback_cycles / (scenario.episode_step_count * plant_batch.plant_count),
        failure_causes=batch.count_labelled_causes(LoopState.TRIPPED) + divergences,
        causes=batch.count_labelled_causes() + divergences,
        fallback_causes=dict(batch.count_causes(LoopState.FALLBACK)),
        cost_terms=dict(zip(plant_batch.cost.term_names, rollout.terms.mean(axis=0).tolist(), strict=True)),
        mean_command=command_sums.mean(axis=0) / scenario.episode_step_count,
        excursions=excursions,
        traces=traces,
        start_seconds=start_seconds,
        segments=segments,
    )
