"""The drill of the guard: the network's output is replaced by a fault in mid-episode, under supervision."""

from collections.abc import Callable
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from math import prod
from typing import NamedTuple

import numpy as np

from ...deploy.control.array_backend import Array, Flags, Floats
from ...deploy.control.controller import Controller, ResidualPolicySpec
from ...deploy.safety.manifest import Manifest
from ...deploy.safety.status_codes import LoopState
from ...plant.parsing.field_types import Span, compute_width
from ...plant.report_types import FaultInjectionReport, FaultSummary, Remedy
from ...plant.scenario.goals import Limit
from ...plant.scenario.root_model import Scenario
from ...sims.closed_loop.limit_penalty import LimitPenalty
from ...sims.closed_loop.plant_batch import PlantBatch
from ...sims.closed_loop.rollout import run_episodes
from ...sims.closed_loop.supervised_rollout import SupervisedBatch
from ...sims.simulator import Ids
from ...sims.stage import SimulationStage
from ..sample_sizes import count_episodes
from ..seeds import SeedPurpose, derive_seed
from .excursions import Excursions

_BUDGET_SHARE = 1.5
FAULTS = ("stuck", "saturating", "bang_bang", "random")
# Remedies, smallest change first: fractions of the trained authority, and of the margin between the
# `operate` limits and the extremes of the fault-free policy.
AUTHORITY_FRACTIONS = (0.5, 0.25, 0.1)
_MARGIN_FRACTIONS = (0.5, 0.1)

Network = Callable[[Array], Array]


class FaultyNetwork:
    """One block of `episode_count` plants per fault. A plant follows `network` until its random onset."""

    def __init__(
        self, network: Network, episode_count: int, output_count: int, step_count: int, seed: int
    ) -> None:
        self._network, self._random = network, np.random.default_rng(seed)
        plant_count = episode_count * len(FAULTS)
        self._fault_index = np.repeat(np.arange(len(FAULTS)), episode_count)[:, None]
        self._onset_step = self._random.integers(0, max(step_count // 2, 1), (plant_count, 1))
        self._sign = self._random.choice([-1.0, 1.0], (plant_count, output_count))
        # Log-uniform from one period to a quarter of the episode, so that some excite the plant's resonance.
        self._switch_steps = np.round(max(step_count / 4, 1) ** self._random.random((plant_count, 1)))
        self._stuck_output, self._noise = np.zeros((2, plant_count, output_count))
        self._step = 0

    def __call__(self, features: Array) -> Array:
        output, age = self._network(features), self._step - self._onset_step
        self._step += 1
        self._stuck_output = np.where(age <= 0, output, self._stuck_output)
        noise = self._random.uniform(-1, 1, output.shape)
        self._noise = np.where(age % self._switch_steps == 0, noise, self._noise)
        square_wave = self._sign * (1 - 2 * (age // self._switch_steps % 2))
        fault_outputs = [self._stuck_output, self._sign, square_wave, self._noise]
        return np.where(age < 0, output, np.choose(self._fault_index, fault_outputs)).astype(np.float32)


class _Configuration(NamedTuple):
    manifest: Manifest
    residual_policy: ResidualPolicySpec

    def replace_authority(self, authority: list[float]) -> "_Configuration":
        return self._replace(residual_policy=self.residual_policy.model_copy(update={"authority": authority}))


class _InjectionResult(NamedTuple):
    faults: dict[str, FaultSummary]
    batch: SupervisedBatch

    @property
    def violation_count(self) -> int:
        """The episodes that reached a trip limit no later than the guard tripped."""
        return sum(fault["reached_trip_limit"] for fault in self.faults.values())


class FaultInjectionStudy:
    def __init__(
        self,
        scenario: Scenario,
        stage: SimulationStage,
        manifest: Manifest,
        residual_policy: ResidualPolicySpec,
        network: Network,
    ) -> None:
        self._scenario, self._stage, self._network = scenario, stage, network
        self._trained = _Configuration(manifest, residual_policy)
        block_count = (1 + len(AUTHORITY_FRACTIONS) + len(_MARGIN_FRACTIONS)) * len(FAULTS)
        self._episode_count = count_episodes(scenario, stage, _BUDGET_SHARE / block_count, 16, 128)

    def run(self, fault_free_extremes: dict[str, Span]) -> FaultInjectionReport:
        """Proposed `operate` limits always contain `fault_free_extremes`, which is keyed by signal."""
        (result,) = self._simulate_faults([self._trained])
        remedies = self._evaluate_remedies(fault_free_extremes) if result.violation_count else []
        effective = [remedy for remedy in remedies if not remedy["reached_trip_limit"]]
        return {
            "episodes": self._episode_count,
            "held": not result.violation_count,
            "faults": result.faults,
            "causes": dict(result.batch.count_labelled_causes()),
            "trip_causes": dict(result.batch.count_causes(LoopState.TRIPPED)),
            "remedies": remedies,
            "proposals": {
                "authority": next(
                    (remedy["authority"] for remedy in effective if "authority" in remedy), None
                ),
                "operate": next((remedy["operate"] for remedy in effective if "operate" in remedy), None),
            },
        }

    def list_contained(self, authorities: list[list[float]]) -> list[list[float]]:
        """The entries of `authorities` (one value per actuator) at which no fault reaches a trip limit."""
        results = self._simulate_faults(list(map(self._trained.replace_authority, authorities)))
        return [
            entry for entry, result in zip(authorities, results, strict=True) if not result.violation_count
        ]

    def _evaluate_remedies(self, fault_free_extremes: dict[str, Span]) -> list[Remedy]:
        manifest, residual_policy = self._trained
        remedies: list[Remedy] = []
        configurations = []
        for fraction in () if manifest.switched else AUTHORITY_FRACTIONS:  # Levels have no partial authority.
            authority = [round(fraction * trained, 6) for trained in residual_policy.authority]
            remedies.append({"authority": dict(zip(manifest.actuators, authority, strict=True))})
            configurations.append(self._trained.replace_authority(authority))
        for fraction in _MARGIN_FRACTIONS:
            operate, limits = {}, dict(manifest.limits)
            for name, extremes in fault_free_extremes.items():
                if span := narrow_operate_limit(limits[name], extremes, fraction):
                    operate[name], limits[name] = span, Limit(operate=span, trip=limits[name].trip)
            if operate:
                remedies.append({"operate": operate})
                narrowed_manifest = manifest.model_copy(update={"limits": limits})
                configurations.append(_Configuration(narrowed_manifest, residual_policy))
        for remedy, result in zip(remedies, self._simulate_faults(configurations), strict=True):
            remedy["reached_trip_limit"] = result.violation_count
        return remedies

    def _simulate_faults(self, configurations: list[_Configuration]) -> list[_InjectionResult]:
        """Run the same episodes and faults in one batch, ordered as [configuration, fault, episode]."""
        if not configurations:
            return []
        scenario, trained_manifest = self._scenario, self._trained.manifest
        shape = len(configurations), len(FAULTS), self._episode_count
        seed = derive_seed(scenario.training.seed, SeedPurpose.STUDY, 1)
        plant_batch = PlantBatch(scenario, self._stage, prod(shape), seed, copy_count=prod(shape[:2]))
        plant_indices = np.arange(plant_batch.plant_count).reshape(shape)
        batches = []
        for manifest, residual_policy in configurations:
            output_count = len(residual_policy.authority) + residual_policy.state
            network = FaultyNetwork(
                self._network, self._episode_count, output_count, scenario.episode_step_count, seed
            )
            controller = Controller(manifest, manifest.baseline, residual_policy, network)
            batches.append(SupervisedBatch(manifest, controller, prod(shape[1:])))
        limit_penalty = LimitPenalty(trained_manifest)
        excursions = Excursions(trained_manifest, plant_batch.plant_count)
        reached_limit, fell_back, tripped = np.zeros((3, plant_batch.plant_count), dtype=bool)

        def compute_command(plant_batch: PlantBatch) -> tuple[Floats, Flags]:
            measured, setpoint = plant_batch.measured, plant_batch.setpoint
            # After a trip the safe action is in control, so later violations are not the policy's.
            is_outside = limit_penalty.evaluate_limits(measured, setpoint)[1]
            reached_limit[~tripped & (is_outside | plant_batch.diverged)] = True
            excursions.add_period(measured, setpoint, tripped | plant_batch.diverged)
            commands = [
                batch.step(measured[rows], setpoint[rows], plant_batch.applied[rows])
                for batch, rows in zip(batches, plant_indices.reshape(len(batches), -1), strict=True)
            ]
            state = np.concatenate([batch.state for batch in batches])
            fell_back[state == LoopState.FALLBACK] = tripped[state == LoopState.TRIPPED] = True
            return np.vstack(commands), tripped

        def summarize_fault(rows: Ids) -> FaultSummary:
            return {
                "reached_trip_limit": int(reached_limit[rows].sum()),
                "fell_back": int(fell_back[rows].sum()),
                "tripped": int(tripped[rows].sum()),
                "extremes": excursions.get_spans(trained_manifest.limits, rows),
            }

        run_episodes(plant_batch, compute_command)
        return [
            _InjectionResult(dict(zip(FAULTS, map(summarize_fault, blocks), strict=True)), batch)
            for batch, blocks in zip(batches, plant_indices, strict=True)
        ]


def narrow_operate_limit(limit: Limit, extremes: Span, margin_fraction: float) -> Span | None:
    """`operate` with `margin_fraction` of its margin around `extremes`, rounded outwards, if narrower."""
    current = limit.inner_range
    resolution = Decimal(1).scaleb(Decimal(compute_width(current)).adjusted() - 2)  # Three digits.
    low, high = (
        float(Decimal(inner + margin_fraction * (outer - inner)).quantize(resolution, rounding))
        for inner, outer, rounding in zip(extremes, current, (ROUND_FLOOR, ROUND_CEILING), strict=True)
    )
    span = max(low, current[0]), min(high, current[1])
    return span if span[0] < span[1] and span != current else None
