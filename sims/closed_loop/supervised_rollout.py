"""A batch of simulated plants under the deployed supervisor, already engaged and with no handshake."""

from collections import Counter

import numpy as np

from ...deploy.control.array_backend import Floats
from ...deploy.control.controller import ControllerStep
from ...deploy.safety.manifest import Manifest
from ...deploy.safety.status_codes import Integers, LoopState
from ...deploy.safety.supervisor import Sample, Supervisor

_LABELS = {LoopState.TRIPPED: "tripped", LoopState.FALLBACK: "fell back"}


class SupervisedBatch:
    def __init__(self, manifest: Manifest, policy: ControllerStep, plant_count: int) -> None:
        self._supervisor = Supervisor(manifest, policy)
        self._memory = self._supervisor.create_memory(plant_count, LoopState.ACTIVE)
        self._authority = np.ones((plant_count, 1), np.float32)
        self._no_request = np.zeros(plant_count, np.int64)
        self._first_causes = {state: np.zeros(plant_count, np.int64) for state in _LABELS}

    @property
    def state(self) -> Integers:
        return self._memory.mode.state

    def step(self, measured: Floats, setpoint: Floats, applied: Floats) -> Floats:
        previous_mode = self._memory.mode
        sample = Sample(measured, setpoint, applied, self._authority, self._no_request)
        decision, self._memory = self._supervisor.decide_cycle(self._memory, sample)
        if self._memory.mode is not previous_mode:
            for state, first_causes in self._first_causes.items():
                np.copyto(first_causes, decision.cause, where=(decision.state == state) & (first_causes == 0))
        return decision.command

    def count_causes(self, state: LoopState) -> Counter[str]:
        """Plant counts by the cause of their first entry into `state`, which is TRIPPED or FALLBACK."""
        codes = self._first_causes[state]
        return Counter(map(self._supervisor.describe_code, codes[codes != 0].tolist()))

    def count_labelled_causes(self, *states: LoopState) -> Counter[str]:
        """For display: each cause has its state's label. `states` defaults to both."""
        counts: Counter[str] = Counter()
        for state in states or _LABELS:
            counts.update({f"{_LABELS[state]}: {cause}": n for cause, n in self.count_causes(state).items()})
        return counts
