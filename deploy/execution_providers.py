"""ONNX Runtime sessions per device. An unusable device raises an error and never falls back to the CPU."""

import os
import re
from contextlib import redirect_stdout
from functools import cache
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

from ..plant.errors import InputError, format_unknown_name
from .control.array_backend import Array
from .safety.manifest import INPUT_NAMES, OUTPUT_NAMES

CPU = "cpu"


class DeviceError(InputError):
    """A valid device name that cannot run the policy on this machine."""

    def __init__(self, device_name: str, reason: str) -> None:
        super().__init__(f"cannot use the device '{device_name}': {reason}")
        self.reason = reason


class _DeviceKind(NamedTuple):
    providers: tuple[str, ...]
    wheel: str
    suffix_pattern: str  # Regular expression for the text after the colon.
    memory_type: str  # Where the input buffers are allocated.


DEVICE_KINDS = {
    CPU: _DeviceKind(("CPUExecutionProvider",), "onnxruntime", "", "cpu"),
    "cuda": _DeviceKind(("CUDAExecutionProvider",), "onnxruntime-gpu", r"\d{1,2}", "cuda"),
    # CUDA runs the operators that TensorRT lacks.
    "tensorrt": _DeviceKind(
        ("TensorrtExecutionProvider", "CUDAExecutionProvider"), "onnxruntime-gpu", r"\d{1,2}", "cuda"
    ),
    "openvino": _DeviceKind(
        ("OpenVINOExecutionProvider",), "onnxruntime-openvino", r"(cpu|gpu|npu)(\.\d)?", "cpu"
    ),
}


class Device:
    """`cpu`, `cuda`, `tensorrt` or `openvino`, with an optional suffix: `cuda:1`, `openvino:gpu`."""

    def __init__(self, name: str) -> None:
        self.name = name.lower()
        kind, colon, self._suffix = self.name.partition(":")
        if kind not in DEVICE_KINDS:
            raise InputError(format_unknown_name("device", kind, DEVICE_KINDS))
        self._kind = DEVICE_KINDS[kind]
        if colon and not (self._suffix and re.fullmatch(self._kind.suffix_pattern, self._suffix)):
            raise InputError(f"unknown device '{name}'; name one as in cuda:1, tensorrt:0 or openvino:gpu")
        self.memory_location = (
            self._kind.memory_type,
            int(self._suffix or 0) if self._kind.memory_type == "cuda" else 0,
        )

    def create_session(self, data: bytes, batch_size: int) -> Any:
        """On the CPU, ONNX Runtime's errors propagate. On any other device they become `DeviceError`."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.inter_op.allow_spinning", "0")
        options.log_severity_level = 4  # Failures raise, so logging is unnecessary.
        # At batch size 1, memory reuse saves kilobytes and costs a tenth of the step time.
        options.enable_mem_reuse = batch_size > 1
        # A fixed batch size lets constant folding remove shape arithmetic, which runs only on the CPU.
        options.add_free_dimension_override_by_name("batch", batch_size)
        if self.name == CPU:
            return onnxruntime.InferenceSession(data, options, self._kind.providers, enable_fallback=False)
        try:
            return self._create_accelerated_session(data, options)
        except Exception as error:  # Its errors share no base class.
            # Strip the C++ source location.
            cause = re.sub(r"^/\S+:\d+ .*?\) ", "", str(error).strip())
            raise DeviceError(self.name, cause) from None

    def _create_accelerated_session(self, data: bytes, options: Any) -> Any:
        """Disables ONNX Runtime's three fallbacks to the CPU: at load time, per node, and during a run."""
        kind = self._kind
        if len(wheels := list_installed_wheels()) > 1:
            raise InputError(describe_wheel_conflict(wheels))
        if not set(kind.providers) <= set(onnxruntime.get_available_providers()):
            raise InputError(f"it needs the package {kind.wheel} in place of {''.join(wheels) or 'this one'}")
        if kind.memory_type == "cuda":
            _load_cuda()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        providers = [(name, self._get_provider_options(name)) for name in kind.providers]
        try:
            session = onnxruntime.InferenceSession(data, options, providers, enable_fallback=False)
        except Exception as error:
            if "fallback to CPU EP has been explicitly disabled" not in str(error):
                raise
            raise InputError(
                "ONNX Runtime would run some or all of the graph on the CPU, as when a driver or a library "
                "is missing"
            ) from None
        if missing := [name for name in kind.providers if name not in session.get_providers()]:
            raise InputError(f"{missing[0]} did not load")
        return session

    def _get_provider_options(self, provider: str) -> dict[str, Any]:
        """Force float32: by default, CUDA and OpenVINO reduce precision for speed."""
        if provider == "OpenVINOExecutionProvider":
            return {"device_type": (self._suffix or "cpu").upper(), "precision": "FP32", "num_of_threads": 1}
        precision_options = {"use_tf32": 0} if provider == "CUDAExecutionProvider" else {}
        return {"device_id": self.memory_location[1], **precision_options}


class BoundSession:
    """A session for one batch size, with buffers that are bound once. Not thread-safe."""

    def __init__(self, session: Any, device: Device, batch_size: int) -> None:
        self._session, self._binding = session, session.io_binding()
        widths = {port.name: port.shape[-1] for port in (*session.get_inputs(), *session.get_outputs())}
        self._inputs, self._outputs = (
            [np.zeros((batch_size, widths[name]), np.float32) for name in names]
            for names in (INPUT_NAMES, OUTPUT_NAMES)
        )
        # On the CPU a value shares its array's memory. On a GPU it is a copy, to be refreshed for each run.
        create_value = onnxruntime.OrtValue.ortvalue_from_numpy
        inputs = [create_value(array, *device.memory_location) for array in self._inputs]
        self._copies = (
            [] if device.memory_location[0] == "cpu" else list(zip(inputs, self._inputs, strict=True))
        )
        for name, value in zip(INPUT_NAMES, inputs, strict=True):
            self._binding.bind_ortvalue_input(name, value)
        for name, array in zip(OUTPUT_NAMES, self._outputs, strict=True):
            self._binding.bind_ortvalue_output(name, create_value(array))

    def __call__(self, *inputs: Array) -> tuple[Array, Array, Array]:
        measured, setpoint, applied, authority, memory = self._inputs
        measured[...], setpoint[...], applied[...], authority[...], memory[...] = inputs
        if self._copies:
            for value, array in self._copies:
                value.update_inplace(array)
            self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._binding)
        command, baseline, memory = self._outputs
        return command.copy(), baseline.copy(), memory.copy()


def list_installed_wheels() -> list[str]:
    """The installed distributions that provide the imported `onnxruntime` package."""
    directory_entries = os.listdir(Path(onnxruntime.__file__).parents[1])
    names = {
        entry.partition("-")[0].replace("_", "-")
        for entry in directory_entries
        if entry.endswith(".dist-info")
    }
    builds = ("", "-gpu", "-openvino", "-directml", "-qnn", "-rocm", "-migraphx", "-webgpu")
    return sorted(names & {f"onnxruntime{build}" for build in builds})


def describe_wheel_conflict(wheels: list[str]) -> str:
    return (
        f"{' and '.join(wheels)} are installed together, and overwrite each other's files. "
        f"Run `pip uninstall {' '.join(wheels)}`, then install one of them"
    )


def list_runtime_warnings() -> list[str]:
    return [describe_wheel_conflict(wheels)] if len(wheels := list_installed_wheels()) > 1 else []


@cache
def _load_cuda() -> None:
    """Load the libraries of NVIDIA's wheels, which are on no search path. Missing ones print to stdout."""
    with redirect_stdout(StringIO()):
        onnxruntime.preload_dlls()
