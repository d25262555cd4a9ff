"""Traces the controller into one ONNX graph, and verifies the graph over whole episodes."""

import io
import warnings

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from ...deploy.control.array_backend import Array
from ...deploy.control.control_laws import LawSpec
from ...deploy.control.controller import Controller, ControllerStep, ResidualPolicySpec
from ...deploy.control.signal_spec import SignalSpec
from ...deploy.policy_file import VECTOR_TOLERANCE, PolicyFile, attach_manifest
from ...deploy.safety.manifest import INPUT_NAMES, OUTPUT_NAMES, Manifest
from ...plant.parsing.field_types import compute_width
from ...plant.scenario.root_model import Scenario
from ...sims.closed_loop.finite_differences import JacobianEstimator
from ...sims.closed_loop.plant_batch import PlantBatch
from ...sims.closed_loop.rollout import LimitedController, run_episodes
from ...sims.gain_ranges import add_gain_ranges
from ...sims.stage import SimulationStage
from ...sims.step_response import compute_poles, measure_step_responses
from ..evaluation.fault_injection import AUTHORITY_FRACTIONS, FaultInjectionStudy
from ..rl.torch_actors import Actor
from ..rl.torch_backend import TORCH
from ..sample_sizes import count_episodes
from ..seeds import SeedPurpose, derive_seed
from ..training.training_plan import TrainingPlan
from ..training.validation import Validator, build_trained_controller
from .authority import limit_authority
from .guard_thresholds import add_guard_settings
from .onnx_operators import register_operators
from .reference_vectors import build_reference_vectors

_MEMORY_SYNC_PERIODS = 4
_TIE_FRACTION = 1e-3  # Of all decisions: when two levels have equal scores, rounding selects one.


class ExportError(RuntimeError):
    """The traced graph's commands differ from the trained controller's."""


def export_policy(
    scenario: Scenario, stage: SimulationStage, plan: TrainingPlan, actor: Actor | None
) -> bytes:
    """Return the policy file, without a verdict. With no `actor`, it holds the tuned baseline alone.

    If the guard cannot contain a faulty policy at the trained authority, the file holds the largest lower
    one that it can contain and that still passes validation. If there is none, it holds the trained one.
    """
    content, manifest = _build_file(scenario, stage, plan, actor)
    trained = plan.task.trim.authority
    # At 100% the network's action is the whole command, so there is no residual to clip.
    if not actor or not any(0 < value < 1 for value in trained):
        return content
    fault_study = FaultInjectionStudy(scenario, stage, manifest, plan.task.trim, actor.get_network())
    if fault_study.list_contained([trained]):
        return content
    validate = Validator(scenario, stage, plan.task, Controller(plan.task.interface, plan.incumbent))
    already_unmet = set(validate(actor).unmet)
    lower_authorities = [
        [value if value == 1 else round(fraction * value, 6) for value in trained]
        for fraction in AUTHORITY_FRACTIONS
    ]
    contained = fault_study.list_contained(lower_authorities)
    if manifest.fallback_recovers and lower_authorities[0] not in contained:
        # The fallback recovers from the states of a healthy policy, but not from those of a faulty one.
        tripping = manifest.model_copy(update={"fallback_recovers": False})
        study = FaultInjectionStudy(scenario, stage, tripping, plan.task.trim, actor.get_network())
        if study.list_contained([trained]):
            return attach_manifest(content, tripping)
    for authority in contained:
        limited_plan, limited_actor = limit_authority(plan, actor, authority)
        score = validate.score_controller(build_trained_controller(limited_plan.task, limited_actor))
        if score.cost >= validate.baseline.cost or not already_unmet.issuperset(score.unmet):
            continue
        # The guard's thresholds depend on the policy, so the study is repeated with the new ones.
        candidate, manifest = _build_file(scenario, stage, limited_plan, limited_actor)
        fault_study = FaultInjectionStudy(
            scenario, stage, manifest, limited_plan.task.trim, limited_actor.get_network()
        )
        if fault_study.list_contained([authority]):
            return candidate
    return content


def _build_file(
    scenario: Scenario, stage: SimulationStage, plan: TrainingPlan, actor: Actor | None
) -> tuple[bytes, Manifest]:
    spec, fallback = plan.task, scenario.fallback or scenario.baseline
    residual_policy = spec.trim if actor else None
    manifest = Manifest(
        **dict(spec.interface),
        name=scenario.name,
        algorithm=scenario.training.algorithm if actor else "baseline",
        authority=dict(zip(scenario.actuators, np.multiply(spec.trim.authority, bool(actor)), strict=True)),
        baseline=spec.baseline,
        fallback=plan.fallback,
        resume="operator" if "operator" in (scenario.baseline.resume, fallback.resume) else "auto",
    )
    graph = trace_controller(spec.interface, spec.baseline, residual_policy, actor)
    exported = PolicyFile.from_bytes(attach_manifest(graph, manifest))
    network = actor.get_network() if actor else None
    comparison = _ComparingStep(exported, Controller(spec.interface, spec.baseline, residual_policy, network))
    seed = derive_seed(scenario.training.seed, SeedPurpose.EXPORT)
    plant_batch = PlantBatch(scenario, stage, count_episodes(scenario, stage, 0.7, 64, 512), seed)
    traces = run_episodes(plant_batch, LimitedController(comparison, manifest), record=True).traces
    spans = np.array([compute_width(actuator.range) for actuator in manifest.actuators.values()])
    differences = np.array(comparison.differences)[:, ~plant_batch.diverged] / spans
    quantile = 1 - _TIE_FRACTION * manifest.switched
    error = np.quantile(differences, quantile, method="higher") if differences.size else 0
    if not error <= VECTOR_TOLERANCE:
        raise ExportError(f"the exported controller differs from the trained one by {error:.2%} of a range")
    estimator = JacobianEstimator(plant_batch.scenario, plant_batch.physics, stage, 1)
    dynamics = {
        "step_responses": add_gain_ranges(scenario, stage, measure_step_responses(scenario, stage)),
        "growth": float(np.abs(compute_poles(estimator)).max(initial=0)),
    }
    manifest = add_guard_settings(manifest.model_copy(update=dynamics), exported, plant_batch, traces)
    vectors = build_reference_vectors(manifest, exported, traces)
    manifest = manifest.model_copy(update={"test_vectors": vectors})
    return attach_manifest(graph, manifest), manifest


class _ControllerModule(nn.Module):
    def __init__(self, controller: Controller, actor: Actor | None) -> None:
        super().__init__()
        self.actor, self.controller = actor, controller  # `actor` registers the weights as parameters.

    def forward(
        self, measured: Tensor, setpoint: Tensor, applied: Tensor, authority: Tensor, memory: Tensor
    ) -> tuple[Tensor, ...]:
        command, baseline, memory = self.controller(measured, setpoint, applied, authority, memory)
        return command, baseline.clone(), memory


def trace_controller(
    signal_spec: SignalSpec, law: LawSpec, residual_policy: ResidualPolicySpec | None, actor: Actor | None
) -> bytes:
    controller = Controller(signal_spec, law, residual_policy, actor and actor.get_torch_network(), TORCH)
    widths = (
        len(signal_spec.sensors),
        len(signal_spec.setpoints),
        len(signal_spec.actuators),
        1,
        controller.memory_size,
    )
    with warnings.catch_warnings(action="ignore"):
        register_operators()
        # The TorchScript exporter is 30 times faster than the default one.
        torch.onnx.export(
            _ControllerModule(controller, actor).eval(),
            tuple(torch.zeros(3, width) for width in widths),
            buffer := io.BytesIO(),  # type: ignore[arg-type]
            input_names=INPUT_NAMES,
            output_names=OUTPUT_NAMES,
            dynamic_axes={name: {0: "batch"} for name in (*INPUT_NAMES, *OUTPUT_NAMES)},
            dynamo=False,
        )
    # The exporter drops an input that the graph does not use, as a baseline does not use `authority`.
    model = onnx.load_model_from_string(buffer.getvalue())
    for values, names, sizes in (
        (model.graph.input, INPUT_NAMES, widths),
        (model.graph.output, OUTPUT_NAMES, (widths[2], widths[2], widths[4])),
    ):
        del values[:]
        values.extend(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", size])
            for name, size in zip(names, sizes, strict=True)
        )
    return bytes(model.SerializeToString())


class _ComparingStep:
    """Returns `exported`'s commands, and records their differences from `trained`'s for the same inputs.

    The memory of `trained` is overwritten every _MEMORY_SYNC_PERIODS: its commands are never applied, so its
    anti-windup could amplify a rounding difference without bound.
    """

    def __init__(self, exported: ControllerStep, trained: ControllerStep) -> None:
        self._exported, self._trained = exported, trained
        self.memory_size = exported.memory_size + trained.memory_size
        self.differences: list[Array] = []

    def __call__(
        self, measured: Array, setpoint: Array, applied: Array, authority: Array, memory: Array
    ) -> tuple[Array, Array, Array]:
        exported_memory, trained_memory = np.hsplit(memory, [self._exported.memory_size])
        if len(self.differences) % _MEMORY_SYNC_PERIODS == 0:
            trained_memory = exported_memory.copy()
        inputs = measured, setpoint, applied, authority
        command, baseline, exported_memory = self._exported(*inputs, exported_memory)
        expected, _, trained_memory = self._trained(*inputs, trained_memory)
        self.differences.append(np.where(np.isnan(expected), 0, np.abs(command - expected)))
        return command, baseline, np.hstack([exported_memory, trained_memory])
