"""Devices, bound buffers and `bench`."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from bumpless.api import bench
from bumpless.cli.main import main
from bumpless.deploy import execution_providers as devices
from bumpless.deploy import latency
from bumpless.deploy.policy_file import PolicyFile, attach_manifest
from bumpless.deploy.safety.supervisor import PolicyTimeoutError
from bumpless.deploy.worker_threads import TimedPolicy
from bumpless.plant.errors import InputError
from support import deploy_fixtures as fixtures

ABSENT_DEVICE = "openvino:npu.9"


def create_inputs(batch_size, seed=0):
    random = np.random.default_rng(seed)
    return [random.uniform(0, 9, (batch_size, width)).astype(np.float32) for width in (3, 2, 2, 1, 1)]


def test_bound_buffers_give_each_call_its_own_result(policy_path):
    policy, sizes = PolicyFile.load(policy_path), [1, 1, 7, 2, 3, 4, 5, 7, 1]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda seed: policy(*create_inputs(sizes[seed % 9], seed)), range(90)))
    for seed, result in enumerate(results):
        for actual, expected in zip(
            result, fixtures.IntegratorPolicy()(*create_inputs(sizes[seed % 9], seed)), strict=True
        ):
            assert actual == pytest.approx(expected, abs=1e-5)


def test_inputs_that_are_copies_are_refreshed(policy_path, monkeypatch):
    """A GPU's path, with CPU memory in place of GPU memory."""
    make, device = onnxruntime.OrtValue.ortvalue_from_numpy, devices.Device("cpu")
    session, device.memory_location = device.create_session(policy_path.read_bytes(), 1), ("cuda", 0)
    monkeypatch.setattr(
        onnxruntime.OrtValue, "ortvalue_from_numpy", lambda array, *to: make(array.copy() if to else array)
    )
    bound = devices.BoundSession(session, device, 1)
    for seed in range(2):
        assert bound(*create_inputs(1, seed))[0] == pytest.approx(
            fixtures.IntegratorPolicy()(*create_inputs(1, seed))[0], abs=1e-5
        )


@pytest.mark.parametrize("device", ["cuda:99", "tensorrt:99", ABSENT_DEVICE, "tpu", "cuda:", "cpu:1"])
def test_a_device_that_cannot_be_used_is_refused_with_no_write(served_twin, policy_path, device, capfd):
    command = ["deploy", str(policy_path), "--equipment", str(served_twin.file.path), "--engage", "--json"]
    assert main([*command, "--device", device]) == 2
    assert f"device '{device}'" in json.loads(capfd.readouterr().out)["error"]
    assert not served_twin.log.list_writes()


def test_a_provider_that_silently_failed_to_load_is_refused(policy_path, monkeypatch):
    real, session_settings = onnxruntime.InferenceSession, {}

    def create_cpu_session(data, options, providers, **options_by_name):
        session_settings.update(
            options_by_name, by_node=options.get_session_config_entry("session.disable_cpu_ep_fallback")
        )
        return real(data, providers=["CPUExecutionProvider"])

    monkeypatch.setattr(onnxruntime, "InferenceSession", create_cpu_session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(InputError, match="CUDAExecutionProvider did not load"):
        PolicyFile.load(policy_path, "cuda")
    assert session_settings == {"enable_fallback": False, "by_node": "1"}


def test_two_wheels_at_once_are_diagnosed(policy_path, tmp_path, monkeypatch):
    for name in ("onnxruntime-1.32.0", "onnxruntime_gpu-1.32.0", "onnxruntime_extensions-0.1"):
        (tmp_path / f"{name}.dist-info").mkdir()
    monkeypatch.setattr(onnxruntime, "__file__", str(tmp_path / "onnxruntime/__init__.py"))
    with pytest.raises(InputError, match="pip uninstall onnxruntime onnxruntime-gpu`"):
        PolicyFile.load(policy_path, "cuda")
    assert "overwrite each other" in bench(policy_path, seconds=0.01)["warnings"][0]


def test_onnx_runtime_keeps_no_identifier_to_report(policy_path, tmp_path):
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    load = "import sys; from bumpless.deploy.policy_file import PolicyFile; PolicyFile.load(sys.argv[1])"
    check = "; import os; assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    # The variable is checked before ONNX Runtime loads, so that a failure of this test sends nothing.
    program = f"import bumpless.deploy{check}; {load}"
    subprocess.run([sys.executable, "-c", program, policy_path], env=environment, check=True)
    assert not list(tmp_path.rglob("deviceid"))


def test_bench_is_fast_for_a_slow_plant_and_recommends_the_cpu(tmp_path, capfd):
    (tmp_path / "policy.onnx").write_bytes(fixtures.create_policy_bytes({"period": 600, "episode": 60000}))
    assert main(["bench", str(tmp_path), "--seconds", "0.3", "--device", "cpu"]) == 0
    assert "Use the CPU" in capfd.readouterr().out
    result = bench(tmp_path, seconds=0.3)
    assert (result["use"], result["paced_at_s"], result["deadline_s"]) == ("cpu", 0.01, 120)
    assert {*result["devices"], *result["unusable"]} == set(devices.DEVICE_KINDS)
    assert [batch["batch"] for batch in result["devices"]["cpu"]["batches"]] == [256, 4096]
    assert main(["bench", str(tmp_path), "--device", ABSENT_DEVICE]) == 2


def test_bench_fails_a_policy_that_is_wrong_or_too_slow(tmp_path, capfd):
    (tmp_path / "policy.onnx").write_bytes(
        attach_manifest(
            fixtures.create_graph(gain=1), fixtures.add_reference_vectors(fixtures.create_manifest())
        )
    )
    assert main(["bench", str(tmp_path), "--device", "cpu"]) == 1
    assert "fails its test vectors" in capfd.readouterr().out
    short_period_manifest = fixtures.create_manifest().model_copy(update={"period": 1e-7})
    (tmp_path / "policy.onnx").write_bytes(
        attach_manifest(fixtures.create_graph(), fixtures.add_reference_vectors(short_period_manifest))
    )
    assert main(["bench", str(tmp_path), "--device", "cpu", "--seconds", "0.01"]) == 1
    assert "No device stays within" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("cpu", "cuda", "use"),
    [((3, True), (2, True), "cpu"), ((5, True), (2, True), "cuda"), ((3, False), (9, True), "cuda")],
)
def test_another_device_needs_twice_the_cpu_s_speed_unless_the_cpu_is_late(cpu, cuda, use):
    timings = {"cpu": cpu, "cuda": cuda}
    measured = {name: {"single": {"median_s": time}, "in_time": ok} for name, (time, ok) in timings.items()}
    assert latency.select_loop_device(measured) == use


def test_a_fast_policy_runs_on_the_loops_thread_until_it_is_late():
    class SlowThirdCallPolicy(fixtures.IntegratorPolicy):
        always_returns, threads = True, []

        def __call__(self, *inputs):
            self.threads.append(threading.current_thread() is caller)
            time.sleep(0.6 * (len(self.threads) == 3))
            return super().__call__(*inputs)

    caller, timed = threading.current_thread(), TimedPolicy(SlowThirdCallPolicy(), 0.5)
    timed(*create_inputs(1)), timed(*create_inputs(1))
    with pytest.raises(PolicyTimeoutError):
        timed(*create_inputs(1))
    timed(*create_inputs(1)), timed(*create_inputs(1))
    timed.close()
    assert SlowThirdCallPolicy.threads == [False, True, True, False, True]


def test_a_graph_with_a_loop_is_not_marked_always_returns(policy_path):
    model = onnx.load_model_from_string(fixtures.create_graph())
    flags = [helper.make_tensor_value_info(name, onnx.TensorProto.BOOL, []) for name in ("go", "on")]
    counter = helper.make_tensor_value_info("count", onnx.TensorProto.INT64, [])
    counts = helper.make_tensor_value_info("seen", onnx.TensorProto.INT64, [])
    steps = [helper.make_node("Identity", ["go"], ["on"]), helper.make_node("Identity", ["count"], ["seen"])]
    body = helper.make_graph(steps, "body", [counter, flags[0]], [flags[1], counts])
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(2), "twice"))
    model.graph.node.append(helper.make_node("Loop", ["twice", ""], ["all"], body=body))
    looping = PolicyFile.from_bytes(attach_manifest(model.SerializeToString(), fixtures.create_manifest()))
    assert (PolicyFile.load(policy_path).always_returns, looping.always_returns) == (True, False)
