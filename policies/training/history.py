"""Training progress. It is stored in every checkpoint, and is the source of the report's curves."""

from pydantic import BaseModel


class TrainingPhase(BaseModel):
    """A stage, or the polish. Costs are on its validation episodes."""

    name: str
    simulator: str
    note: str = ""
    steps: int = 0
    seconds: float = 0.0
    baseline_cost: float
    cost_before: float  # Of the policy at the start of the phase.
    cost: float  # Of the best policy so far.
    score: float
    curve: list[tuple[int, float]] = []  # Steps and cost.
    scores: list[float] = []  # The best score at each point of the curve.
    ended: str = ""  # The stop reason; empty while it runs.


class TrainingHistory(BaseModel):
    stages: list[TrainingPhase] = []
    polish: TrainingPhase | None = None
    pressure: dict[str, list[float]] = {}
    finished: bool = False

    @property
    def steps(self) -> int:
        return sum(phase.steps for phase in (*self.stages, self.polish) if phase)
