"""The plan for adapting a policy: the deployed network, on a baseline that suits the refitted plant."""

from ...deploy.control.control_laws import LawSpec
from ...deploy.control.controller import Controller
from ...plant.progress import ProgressCallback
from ...plant.scenario.root_model import Scenario
from ...sims.stage import SimulationStage
from ...sims.stage_resolver import build_design_stage
from .training_plan import TrainingPlan, build_training_plan
from .validation import Validator

# The previous baseline reproduces the deployed policy, so it is kept up to this relative score increase.
_KEEP_BASELINE_TOLERANCE = 0.03
# Declared gains remain the fallback while their score is below this multiple of the retuned score.
_MAX_FALLBACK_SCORE_RATIO = 2.0


def build_adaptation_plan(
    scenario: Scenario, stages: list[SimulationStage], previous_plan: TrainingPlan, progress: ProgressCallback
) -> tuple[TrainingPlan, str]:
    """The plan and a summary for the user. Features and scales are kept, so the weights stay valid."""
    plan = build_training_plan(scenario, build_design_stage(scenario, stages), progress)
    spec = plan.task.model_copy(update={"trim": previous_plan.task.trim})
    validator = Validator(scenario, stages[-1], spec, Controller(spec.interface, plan.incumbent))
    retuned = validator.score_controller(Controller(spec.interface, spec.baseline))

    def is_worse_than_retuned(law: LawSpec, fraction: float) -> bool:
        score = validator.score_controller(Controller(spec.interface, law)).score
        return score - retuned.score > fraction * (retuned.score - retuned.cost_floor)

    changes: dict[str, object] = {}
    summary = "The baseline was tuned again, and the network went on from its weights."
    if not is_worse_than_retuned(previous_plan.task.baseline, _KEEP_BASELINE_TOLERANCE):
        summary = "The baseline still suits the plant and was kept, and the network went on from its weights."
        changes["incumbent"] = previous_plan.incumbent
        spec = spec.model_copy(update={"baseline": previous_plan.task.baseline})
    uses_declared_gains = scenario.baseline.has_declared_gains and not scenario.fallback
    if uses_declared_gains and is_worse_than_retuned(plan.fallback, _MAX_FALLBACK_SCORE_RATIO - 1):
        summary += " The scenario's own gains no longer suit the plant, so the tuned ones are the fallback."
        changes["fallback"] = spec.baseline
    return plan.model_copy(update={"task": spec, **changes}), summary
