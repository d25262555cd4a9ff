"""Runs a controller through one episode of every plant in a batch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...deploy.control.array_backend import Array, Floats
from ...deploy.control.controller import Controller, ControllerStep
from ...deploy.control.limiter import Limiter
from ...deploy.control.network import Network
from ...deploy.control.signal_spec import SignalSpec
from ..simulator import Doubles, Flags
from .cost_reference import CostReference, get_cost_reference
from .limit_penalty import LIMIT_MARGIN, SEARCH_EXCESS_WEIGHT
from .plant_batch import PlantBatch
from .plant_step import PlantState

# Returns the commands to apply and, optionally, which plants' brakes are on.
ControlFunction = Callable[[PlantBatch], tuple[Floats, Flags | None]]
_TRIP_WEIGHT = 10.0  # An episode that trips counts as this many more episodes' cost.
_MAX_CHUNK_SAMPLES = 500_000  # Periods times plants, which bounds the memory of a long episode.
_SCORED_FIELDS = ("cost", "cost_terms", "excess", "tripped", "diverged")
# Each trace's field of `PlantState`, from the start of the period and then from its end.
_START_TRACES = {name: name for name in ("measured", "setpoint", "applied", "changed", "disturbances")}
_START_TRACES["opening_error"] = "start_errors"
_END_TRACES = {
    "command": "applied",
    "error": "errors",
    "truth": "truth",
    "cost": "cost",
    "diverged": "diverged",
}


@dataclass(frozen=True)
class Rollout:
    """Per episode."""

    cost: Doubles  # Mean per step.
    terms: Doubles  # [episodes, terms], summing to `cost`.
    excess: Doubles  # The deepest intrusion into the limits' margin: 1 is on `operate`.
    failed: Flags  # Passed a trip limit, or diverged.
    diverged: Flags
    traces: dict[str, Any]  # [steps, episodes, columns], if recorded.
    # A lower bound of `cost` that moves with any constant added to it. It is 0 with no `costs` or `stores`.
    cost_floor: Doubles | float = 0.0
    reference: CostReference = field(default_factory=CostReference)

    @property
    def cost_scale(self) -> float:
        """The mean cost above its floor: the base of every relative threshold, in place of `abs(cost)`."""
        return float(np.mean(self.cost - self.cost_floor))

    def compute_scores(self, copy_count: int = 1) -> Doubles:
        """What searches minimize, per copy: the mean cost, marked up for nearing and passing limits."""
        # Income that is only possible beyond a trip limit earns no credit.
        credited = np.where(self.failed, np.maximum(self.cost, self.reference.floor), self.cost)
        cost, scale, excess, failed = (
            values.reshape(copy_count, -1).mean(axis=1)
            for values in (credited, self.cost - self.cost_floor, self.excess, self.failed)
        )
        # A law that maximizes an income runs on the floor, where `scale` alone would make trips free.
        trip_scale = np.maximum(scale, self.reference.mean_above_minimum)
        return np.asarray(cost + SEARCH_EXCESS_WEIGHT * scale * excess + _TRIP_WEIGHT * trip_scale * failed)


class LimitedController:
    """A controller behind the limiter alone. With `copy_count`, it is a population of laws."""

    def __init__(self, controller: ControllerStep, signal_spec: SignalSpec, copy_count: int = 1) -> None:
        self._controller, self._limiter = controller, Limiter(signal_spec)
        self._copy_count = copy_count
        self.is_pure = isinstance(controller, Controller) and isinstance(controller.network, Network | None)
        self._memory: Array = None

    def create_memory(self, plant_count: int) -> Floats:
        shape = (
            (self._copy_count, plant_count // self._copy_count) if self._copy_count > 1 else (plant_count,)
        )
        return np.zeros((*shape, self._controller.memory_size), np.float32)

    def select_command(
        self, state: PlantState, memory: Array, agent_inputs: None
    ) -> tuple[Array, None, Array, None]:
        rows = state.measured, state.setpoint, state.applied
        measured, setpoint, applied = (values.reshape(*memory.shape[:-1], -1) for values in rows)
        authority = np.ones((*memory.shape[:-1], 1), np.float32)
        command, _, memory = self._controller(measured, setpoint, applied, authority, memory)
        return self._limiter(command, applied).reshape(state.applied.shape), None, memory, None

    def __call__(self, plant_batch: PlantBatch) -> tuple[Floats, None]:
        """As a `ControlFunction`, which keeps its own memory."""
        memory = self.create_memory(plant_batch.plant_count) if self._memory is None else self._memory
        command, _, self._memory, _ = self.select_command(plant_batch.state, memory, None)
        return command, None


@dataclass(frozen=True)
class _StatefulAgent:
    control: ControlFunction
    plant_batch: PlantBatch
    is_pure = False

    def select_command(
        self, state: PlantState, memory: None, agent_inputs: None
    ) -> tuple[Array, Any, None, None]:
        return *self.control(self.plant_batch), None, None


def run_episodes(
    plant_batch: PlantBatch, control: ControlFunction, record: bool = False, step_count: int | None = None
) -> Rollout:
    """From the batch's current state. A plant that diverges keeps costing its maximum cost so far."""
    step_count = step_count or plant_batch.scenario.episode_step_count
    count, cost_function, reference = (
        plant_batch.plant_count,
        plant_batch.cost,
        get_cost_reference(plant_batch),
    )
    agent = control if isinstance(control, LimitedController) else _StatefulAgent(control, plant_batch)
    memory = agent.create_memory(count) if isinstance(agent, LimitedController) else None
    fields = (*_SCORED_FIELDS, *_START_TRACES.values(), *_END_TRACES.values()) if record else _SCORED_FIELDS
    term_sums, failed = np.zeros((count, len(cost_function.weights))), np.zeros(count, dtype=bool)
    excess, diverged_counts, floor, max_cost = np.repeat(
        [[0.0], [0], [reference.floor], [reference.floor + 1]], count, 1
    )
    chunks, chunk_size = [], max(1, _MAX_CHUNK_SAMPLES // count)
    for start in range(0, step_count, chunk_size):
        inputs = plant_batch.sample_inputs(min(chunk_size, step_count - start))
        memory, rows, _ = plant_batch.run(agent, memory, inputs, fields)
        cost, terms, excesses, tripped, diverged = (rows[name][1:] for name in _SCORED_FIELDS)
        term_sums, diverged_counts = term_sums + terms.sum(axis=0), diverged_counts + diverged.sum(axis=0)
        excess, failed = np.maximum(excess, excesses.max(axis=0) / LIMIT_MARGIN), failed | tripped.any(axis=0)
        max_cost = np.maximum(max_cost, cost.max(axis=0, where=~diverged, initial=-np.inf))
        if plant_batch.scenario.costs:
            user_cost = terms[..., cost_function.cost_columns].sum(axis=-1)
            floor = np.minimum(floor, user_cost.min(axis=0, where=~diverged, initial=np.inf))
        if record:
            chunk = {name: rows[source][:-1] for name, source in _START_TRACES.items()}
            chunks.append(chunk | {name: rows[source][1:] for name, source in _END_TRACES.items()})
    names = chunks[0] if record else ()
    traces = {name: np.concatenate([chunk[name] for chunk in chunks], dtype=np.float32) for name in names}
    terms, diverged = term_sums * cost_function.weights / step_count, plant_batch.diverged
    cost = terms.sum(axis=1) + max_cost * diverged_counts / step_count
    floor += np.minimum(terms[:, cost_function.store_columns].sum(axis=1), 0)
    return Rollout(
        cost, terms, np.nan_to_num(excess, nan=1), failed | diverged, diverged, traces, floor, reference
    )
