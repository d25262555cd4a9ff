import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bumpless.deploy.control.control_laws import ExpressionLawSpec
from bumpless.deploy.control.signal_spec import SignalSpec
from bumpless.deploy.policy_file import MAX_BYTES, PolicyFile, attach_manifest
from bumpless.deploy.safety.manifest import INPUT_NAMES, Manifest
from bumpless.deploy.safety.verdict import Verdict
from bumpless.plant.errors import InputError
from bumpless.policies.export import onnx_exporter
from bumpless.policies.export.authority import limit_authority
from bumpless.policies.rl.algorithms import build_learner
from bumpless.policies.rl.learner import LearnerSettings
from bumpless.policies.training.training_plan import build_training_plan
from bumpless.policies.training.validation import build_trained_controller
from bumpless.sims.closed_loop.rl_environment import RlEnvironment
from bumpless.sims.closed_loop.rollout import LimitedController, run_episodes
from bumpless.sims.stage_resolver import resolve_stages
from support.plant_fixtures import LAG, create_plant_batch, load_scenario_text

FORMAT = Manifest.model_fields["format"].default
PI = {"baseline": {"type": "pid", "retune": False, "loops": {"u": {"gain": 0.5, "integral_time": 5}}}}
NEAR_500 = PI | {
    "sensors.y": {"reads": "300 + 25 * x", "range": [0, 1000]},
    "sensors.turn": {"reads": "100 * x", "unit": "deg", "range": [0, 360], "wraps": True},
    "derived.root": "sqrt(abs(y - y.setpoint) + 1) if y > 500 else min(y, 3)",
    "goals.y": {"setpoint": [450, 550], "tolerance": 2},
    "baseline.loops.u.gain": 0.02,
}


def create_plan(directory, changes):
    torch.manual_seed(0)
    scenario = load_scenario_text(directory, LAG, changes)
    stage = resolve_stages(scenario)[-1]
    plan = build_training_plan(scenario, stage)
    return scenario, stage, plan, plan.create_actor()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    scenario, stage, plan, actor = create_plan(tmp_path_factory.mktemp("export"), NEAR_500)
    torch.nn.init.normal_(actor.last.weight, std=0.03)
    return (
        scenario,
        build_trained_controller(plan.task, actor),
        onnx_exporter.export_policy(scenario, stage, plan, actor),
    )


@pytest.fixture(scope="module")
def accepted_bytes(exported):
    verdict = Verdict(accepted=True, reasons=[], cost={"policy": 1, "baseline": 2}, episodes=1000, digest="")
    data = attach_manifest(
        exported[2], PolicyFile.from_bytes(exported[2]).manifest.model_copy(update={"verdict": verdict})
    )
    assert PolicyFile.from_bytes(data).list_problems() == []
    return data


@pytest.mark.parametrize("algorithm", ["ppo", "trpo", "a2c", "ddpg", "td3"])
def test_a_saturated_network_gives_exactly_the_ends_of_the_range(tmp_path, algorithm):
    changes = PI | {"actuators.u": {"range": [2, 10], "safe": 2}, "training.authority": "100%"}
    scenario, _, plan, actor = create_plan(tmp_path, changes)
    task = RlEnvironment(plan.task, create_plant_batch(scenario, 8))
    policy = build_learner(
        algorithm, task, actor, LearnerSettings(10, plan.exploration, 0, "cpu")
    ).model.policy
    # The action follows the first feature, the reading, hard enough to saturate either way.
    actor.last.weight.data[0, -task.feature_count] = 1e4
    assert set(policy.predict(task.observation, deterministic=True)[0].ravel()) <= {-1, 1}
    session = onnxruntime.InferenceSession(
        onnx_exporter.trace_controller(plan.task.interface, plan.task.baseline, plan.task.trim, actor),
        providers=["CPUExecutionProvider"],
    )
    ones = np.ones((2, 1), np.float32)
    feed = {
        "measured": np.float32([[-4], [24]]),
        "setpoint": 8 * ones,
        "applied": 3.3 * ones,
        "authority": ones,
    }
    memory = np.zeros((2, session.get_inputs()[-1].shape[1]), np.float32)
    for _ in range(6):
        command, _, memory = session.run(["command", "baseline", "next_memory"], feed | {"memory": memory})
    assert command.tolist() == [[2], [10]]


def test_the_file_matches_the_trained_controller_in_closed_loop_and_after_a_restart(exported):
    scenario, trained, content = exported
    commands = []
    for controller in (trained, PolicyFile.from_bytes(content)):
        plant_batch, signal_spec = create_plant_batch(scenario, 16), PolicyFile.from_bytes(content).manifest
        commands.append(
            [
                run_episodes(plant_batch, LimitedController(controller, signal_spec), True).traces["command"]
                for _ in range(2)
            ]
        )
    assert np.std(commands[0]) > 0.3
    assert np.array(commands[1]) == pytest.approx(np.array(commands[0]), abs=1e-3)


def test_a_lower_authority_clips_the_residual_and_keeps_it_inside_that_bound(tmp_path):
    _, _, plan, actor = create_plan(tmp_path, PI)
    torch.nn.init.normal_(actor.last.weight, std=0.3)
    features = np.random.default_rng(0).normal(size=(200, actor.feature_count)).astype(np.float32)
    limited_plan, limited_actor = limit_authority(plan, actor, [0.1])
    residual = 0.3 * actor.get_network()(features)
    assert abs(residual).min() < 0.1 < abs(residual).max()
    assert limited_plan.task.trim.authority == [0.1]
    assert 0.1 * limited_actor.get_network()(features) == pytest.approx(residual.clip(-0.1, 0.1), abs=1e-6)


def test_a_recurrent_networks_state_is_stored_in_the_files_memory(tmp_path):
    scenario, stage, plan, actor = create_plan(tmp_path, PI | {"training.algorithm": "recurrent_ppo"})
    torch.nn.init.normal_(actor.last.weight, std=0.03)
    file = PolicyFile.from_bytes(onnx_exporter.export_policy(scenario, stage, plan, actor))
    ones, memory = np.ones((2, 1), np.float32), np.zeros((2, file.memory_size), np.float32)
    commands = []
    for step in range(200):
        command, _, memory = file(8 * ones, 8 * ones, 4 * ones, ones, memory)
        commands.append(command[:, 0])
        if step == 9:
            memory[1, -actor.state_size :] = 0
    assert commands[0].tolist() == [4, 4]
    assert commands[9][0] == commands[9][1]
    assert abs(commands[10][0] - commands[10][1]) > 1e-3
    assert 0 < abs(memory[:, -actor.state_size :]).max() <= 1


def test_inputs_far_outside_training_give_the_same_bounded_command(exported):
    _, trained, content = exported
    file = PolicyFile.from_bytes(content)
    ones, measured = np.ones((3, 1), np.float32), np.float32([[1e6, 0], [-1e6, 720], [0, -90]])
    trained_memory = file_memory = np.zeros((3, file.memory_size), np.float32)
    for _ in range(8):
        expected, _, trained_memory = trained(measured, 500 * ones, ones, ones, trained_memory)
        command, _, file_memory = file(measured, 500 * ones, ones, ones, file_memory)
        assert command == pytest.approx(expected, abs=1e-3)
        assert ((command >= 0) & (command <= 10)).all()


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.floats(0, 1), st.integers(0, 40), st.binary(max_size=6))
def test_damaged_bytes_are_rejected_or_detected(accepted_bytes, position_fraction, cut, inserted):
    offset = int(position_fraction * len(accepted_bytes))
    assert_rejected_or_unchanged(
        accepted_bytes[:offset] + inserted + accepted_bytes[offset + cut :], accepted_bytes
    )


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 30), max_size=4), _JSON)
def test_any_value_anywhere_in_the_metadata_is_rejected_or_detected(accepted_bytes, path, value):
    model = onnx.load_from_string(accepted_bytes)
    owner, key = [json.loads(model.metadata_props[0].value)], 0
    whole = owner
    for index in path:
        if isinstance(owner[key], dict | list) and owner[key]:
            owner = owner[key]
            key = list(owner)[index % len(owner)] if isinstance(owner, dict) else index % len(owner)
    owner[key] = value
    model.metadata_props[0].value = json.dumps(whole[0])
    assert_rejected_or_unchanged(model.SerializeToString(), accepted_bytes)


def assert_rejected_or_unchanged(data, original):
    try:
        policy = PolicyFile.from_bytes(data)
    except InputError:
        return
    assert policy.list_problems() or onnx.load_from_string(data) == onnx.load_from_string(original)


def test_a_file_past_the_size_limit_is_refused(tmp_path):
    with (tmp_path / "policy.onnx").open("wb") as file:
        file.truncate(20 * MAX_BYTES)
    with pytest.raises(InputError, match="larger than the limit"):
        PolicyFile.load(tmp_path)


def test_the_file_is_self_contained_and_contains_no_local_paths(exported, tmp_path):
    content = exported[2]
    (tmp_path / "alone.onnx").write_bytes(content)
    assert PolicyFile.load(tmp_path / "alone.onnx").list_integrity_errors() == []
    model = onnx.load(tmp_path / "alone.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert [port.name for port in model.graph.input] == [
        "measured",
        "setpoint",
        "applied",
        "authority",
        "memory",
    ]
    assert [port.name for port in model.graph.output] == ["command", "baseline", "next_memory"]
    assert not [node for node in model.graph.node if node.domain or "Random" in node.op_type]
    for trace in (b".py", b"site-packages", sys.prefix.encode(), b"pytest"):
        assert trace not in content
    (entry,) = model.metadata_props
    manifest = json.loads(entry.value)
    assert (entry.key, manifest["format"], manifest["period"]) == ("bumpless", FORMAT, 1)
    assert manifest["envelope"]["y"][0] < 450 < 550 < manifest["envelope"]["y"][1]
    response = manifest["step_responses"]["u"]
    assert response["change"][-1][0] == pytest.approx(
        25 * 2 * response["size"] * (1 - np.exp(-len(response["change"]) / 5)), 1e-3
    )


def test_a_graph_that_differs_from_the_trained_controller_is_never_returned(tmp_path, monkeypatch):
    scenario, stage, plan, actor = create_plan(tmp_path, PI)
    wrong, trace = plan.create_actor(), onnx_exporter.trace_controller
    wrong.last.bias.data += 0.1
    monkeypatch.setattr(onnx_exporter, "trace_controller", lambda *parts: trace(*parts[:-1], wrong))
    with pytest.raises(onnx_exporter.ExportError, match="differs"):
        onnx_exporter.export_policy(scenario, stage, plan, actor)


def test_a_graph_that_differs_only_in_its_memory_update_is_never_returned(tmp_path, monkeypatch):
    scenario, stage, plan, actor = create_plan(tmp_path, PI)
    slower = create_plan(tmp_path, PI | {"baseline.loops.u.integral_time": 6})[2]
    trace = onnx_exporter.trace_controller
    monkeypatch.setattr(
        onnx_exporter,
        "trace_controller",
        lambda signal_spec, _, *rest: trace(signal_spec, slower.task.baseline, *rest),
    )
    with pytest.raises(onnx_exporter.ExportError, match="differs"):
        onnx_exporter.export_policy(scenario, stage, plan, actor)


def test_rounding_that_grows_only_in_the_copy_that_is_not_applied_is_no_difference():
    def create_unstable_step(rounding):
        def step(measured, setpoint, applied, authority, memory):
            command = 1 + rounding + 1.5 * (memory - applied)
            return command, command, command

        step.memory_size = 1
        return step

    comparison = onnx_exporter._ComparingStep(create_unstable_step(0), create_unstable_step(1e-6))
    applied, memory = np.zeros((1, 1)), np.zeros((1, 2))
    for _ in range(60):
        applied, _, memory = comparison(None, None, applied, None, memory)
    assert 1e-6 < np.max(comparison.differences) < 1e-5


@pytest.mark.parametrize(("command", "expected"), [("y.setpoint / 2", 4), ("3", 3)])
def test_a_baseline_alone_keeps_the_inputs_that_it_does_not_use(tmp_path, command, expected):
    signal_spec = SignalSpec.from_scenario(load_scenario_text(tmp_path, LAG))
    graph = onnx_exporter.trace_controller(
        signal_spec, ExpressionLawSpec(commands={"u": command}), None, None
    )
    session = onnxruntime.InferenceSession(graph)
    assert [port.name for port in session.get_inputs()] == list(INPUT_NAMES)
    inputs = {port.name: np.ones((2, port.shape[1]), np.float32) for port in session.get_inputs()}
    assert session.run(None, inputs | {"setpoint": 8 * inputs["setpoint"]})[0].tolist() == [[expected]] * 2
