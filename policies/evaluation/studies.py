"""The studies that are reported with a verdict but do not decide it: robustness and fault injection."""

from ...deploy.control.controller import Controller
from ...deploy.policy_file import PolicyFile
from ...deploy.safety.manifest import Manifest
from ...plant.progress import ProgressCallback
from ...plant.report_types import StudyReports
from ...plant.scenario.root_model import Scenario
from ...sims.stage import SimulationStage
from ..rl.torch_actors import Actor
from ..training.training_plan import TrainingPlan
from .acceptance import Judgement
from .fault_injection import FaultInjectionStudy
from .robustness import Controllers, run_robustness_study


def run_studies(
    scenario: Scenario,
    stage: SimulationStage,
    file: PolicyFile,
    manifest: Manifest,
    plan: TrainingPlan,
    actor: Actor,
    judgement: Judgement,
    progress: ProgressCallback,
) -> StudyReports:
    """`manifest` has the judged limits. An exported baseline has no network to inject faults into."""
    progress("evaluate", 0.75, "robustness")
    controllers: Controllers = {"policy": file, "baseline": Controller(manifest, plan.incumbent)}
    robustness = run_robustness_study(scenario, stage, manifest, controllers, judgement.baseline.mean_command)
    if manifest.algorithm == "baseline":
        return {"robustness": robustness, "drill": None}
    progress("evaluate", 0.85, "the drill of the guard")
    study = FaultInjectionStudy(scenario, stage, manifest, plan.task.trim, actor.get_network())
    return {"robustness": robustness, "drill": study.run(judgement.policy.get_extremes(manifest.limits))}
