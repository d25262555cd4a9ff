"""A policy file's metadata, stored as JSON under the metadata key `bumpless`."""

from typing import Literal

from ...plant.parsing.base_model import SectionModel
from ..control.control_laws import LawSpec
from ..control.signal_spec import SignalSpec
from .guard_settings import GuardSettings, StepResponse, derive_guard_settings
from .verdict import Verdict

__all__ = ["INPUT_NAMES", "METADATA_KEY", "OUTPUT_NAMES", "Manifest", "ReferenceVectors", "StepResponse"]

METADATA_KEY = "bumpless"
INPUT_NAMES = ("measured", "setpoint", "applied", "authority", "memory")
OUTPUT_NAMES = ("command", "baseline", "next_memory")

Rows = list[list[float]]


class ReferenceVectors(SectionModel):
    """Consecutive steps from zero memory at full authority, and each controller's expected commands."""

    measured: Rows
    setpoint: Rows
    applied: Rows
    policy: Rows
    fallback: Rows


class Manifest(SignalSpec):
    format: Literal[1, 2] = 2
    name: str
    algorithm: str
    authority: dict[str, float]
    baseline: LawSpec  # The law inside the graph, to which the network adds its residual.
    fallback: LawSpec
    resume: Literal["auto", "operator"] = "auto"
    # False where the fallback could not recover states that the policy visits: falling back then trips.
    fallback_recovers: bool = True
    # Per limited signal: the lookahead, in seconds, over which its rate is extrapolated to a limit.
    stopping_time: dict[str, float] = {}
    envelope: dict[str, tuple[float, float]] = {}  # Per sensor: the range of training, with a margin.
    # Per actuator: the limit on mean travel per period, as a fraction of the range.
    chatter: dict[str, float] = {}
    # Per goal with a profile: the largest tracking error in training, with a margin.
    following_error: dict[str, float] = {}
    step_responses: dict[str, StepResponse] = {}
    growth: float = 1.0  # Spectral radius of the open-loop plant, per period.
    guard: GuardSettings | None = None
    test_vectors: ReferenceVectors | None = None
    verdict: Verdict | None = None

    @property
    def guard_settings(self) -> GuardSettings:
        """`guard`, or settings derived from `step_responses` if the file stores none."""
        return self.guard or derive_guard_settings(self, self.step_responses)
