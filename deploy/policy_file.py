"""The policy file: one ONNX graph with an embedded manifest, run in ONNX Runtime."""

import hashlib
import json
import threading
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from google.protobuf.message import DecodeError
from pydantic import ValidationError

from ..plant.errors import InputError
from ..plant.parsing.field_types import compute_width
from .control.array_backend import Array
from .control.controller import Controller, ControllerStep
from .execution_providers import CPU, BoundSession, Device
from .onnx_schema import parse_model
from .safety.manifest import INPUT_NAMES, METADATA_KEY, OUTPUT_NAMES, Manifest, ReferenceVectors

VECTOR_TOLERANCE = 1e-3  # Fraction of each actuator's range; rounding differs among processors.
MAX_BYTES = 50_000_000
MAX_SESSION_COUNT = 4  # Cached sessions, one per batch size.


def attach_manifest(graph: bytes, manifest: Manifest) -> bytes:
    """Return the file's bytes. The verdict's digest covers `graph` and the rest of `manifest`."""
    model = parse_model(graph)
    _pop_manifest(model)
    stored = manifest.model_dump(mode="json")
    if manifest.verdict:
        stored["verdict"]["digest"] = _compute_digest(model, stored)
    model.metadata_props.add(key=METADATA_KEY, value=json.dumps(stored, allow_nan=False))
    return bytes(model.SerializeToString(deterministic=True))


def resolve_policy_path(path: Path) -> Path:
    """`path` is a policy file or a run directory."""
    return path / "policy.onnx" if path.is_dir() else path


class PolicyFile:
    """A `ControllerStep` on one CPU thread, or on `device`."""

    def __init__(self, data: bytes, origin: str, device: str = CPU) -> None:
        if len(data) > MAX_BYTES:
            raise InputError(f"{origin}: larger than the limit of {MAX_BYTES:,} bytes")
        self.data, self.origin, self.device = data, origin, Device(device)
        self.sha256 = hashlib.sha256(data).hexdigest()
        try:
            model = parse_model(data)
        except DecodeError:
            raise InputError(f"{origin}: not an ONNX file, or a damaged one") from None
        stored, self.manifest = self._read_manifest(_pop_manifest(model))
        self._digest = _compute_digest(model, stored) if self.manifest.verdict else ""
        if any(tensor.data_location == tensor.EXTERNAL for tensor in model.graph.initializer):
            raise InputError(f"{origin}: keeps its weights in other files; a policy is one file")
        # A graph without subgraphs has no loop, and the CPU has no device driver that can hang.
        has_subgraph = any(field.HasField("g") for node in model.graph.node for field in node.attribute)
        self.always_returns = self.device.name == CPU and not has_subgraph and not model.functions
        session = self._open_session(1)
        self.memory_size = self._check_signature(session)
        self._sessions, self._lock = {1: BoundSession(session, self.device, 1)}, threading.Lock()

    @classmethod
    def load(cls, path: str | Path, device: str = CPU) -> Self:
        path = resolve_policy_path(Path(path))
        try:
            with path.open("rb") as file:
                return cls(file.read(MAX_BYTES + 1), str(path), device)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(data, "the policy")

    def __call__(
        self, measured: Array, setpoint: Array, applied: Array, authority: Array, memory: Array
    ) -> tuple[Array, Array, Array]:
        with self._lock:
            session = self._sessions.get(len(measured)) or self._bind_session(len(measured))
            return session(measured, setpoint, applied, authority, memory)

    def list_problems(self) -> list[str]:
        """The reasons that prevent this policy from controlling equipment; empty if there are none."""
        verdict = self.manifest.verdict
        if verdict is None:
            return [
                "the policy has not been evaluated: run `bumpless evaluate`",
                *self.list_integrity_errors(),
            ]
        refusal = [] if verdict.accepted else [f"the policy was not accepted: {'; '.join(verdict.reasons)}"]
        return refusal + self.list_integrity_errors()

    def list_integrity_errors(self) -> list[str]:
        """Those of `list_problems` that concern the digest and the test vectors."""
        return list(self._integrity_errors)

    @cached_property
    def _integrity_errors(self) -> list[str]:
        """Cached, so that an operator request never holds the session's lock while the loop runs."""
        manifest, errors = self.manifest, []
        if manifest.verdict and manifest.verdict.digest != self._digest:
            errors.append("the policy file was altered after it was evaluated")
        if (vectors := manifest.test_vectors) is None:
            return [*errors, "the policy file has no test vectors"]
        fallback = Controller(manifest, manifest.fallback)
        for name, step in (("policy", self), ("fallback", fallback)):
            if failure := self._describe_vector_failure(step, vectors, getattr(vectors, name)):
                errors.append(f"the {name} fails its test vectors: {failure}")
        return errors

    def is_reproduced_by(self, controller: ControllerStep) -> bool:
        """Whether `controller` gives the commands of this file's test vectors."""
        vectors = self.manifest.test_vectors
        return vectors is not None and not self._describe_vector_failure(controller, vectors, vectors.policy)

    def _describe_vector_failure(
        self, step: ControllerStep, vectors: ReferenceVectors, expected: list[list[float]]
    ) -> str:
        actuators = self.manifest.actuators
        memory, authority = np.zeros((1, step.memory_size), np.float32), np.ones((1, 1), np.float32)
        rows = zip(vectors.measured, vectors.setpoint, vectors.applied, expected, strict=True)
        try:
            for index, (*inputs, expected_command) in enumerate(rows):
                measured, setpoint, applied = (np.array([row], np.float32) for row in inputs)
                command, _, memory = step(measured, setpoint, applied, authority, memory)
                for name, actual, value in zip(actuators, command[0], expected_command, strict=True):
                    if not abs(actual - value) <= VECTOR_TOLERANCE * compute_width(actuators[name].range):
                        return f"{name} is {actual:g} on step {index + 1}, not {value:g}"
        except Exception as error:  # Any error of the runtime counts as a failure.
            return str(error)
        return "" if expected else "there are none"

    def _read_manifest(self, text: str | None) -> tuple[dict[str, Any], Manifest]:
        if text is None:
            raise InputError(f"{self.origin}: not a Bumpless policy: it has no `{METADATA_KEY}` metadata")
        try:
            stored = json.loads(text)
            if isinstance(stored, dict) and stored.get("format", 1) not in (1, 2):
                raise InputError(
                    f"{self.origin}: has format {stored['format']}; this version reads formats 1 and 2"
                )
            return stored, Manifest.model_validate(stored)
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        except (ValueError, RecursionError) as error:
            cause = str(error)
        raise InputError(f"{self.origin}: its metadata is damaged: {cause}")

    def _bind_session(self, batch_size: int) -> BoundSession:
        if len(self._sessions) >= MAX_SESSION_COUNT:
            self._sessions.popitem()
        self._sessions[batch_size] = BoundSession(self._open_session(batch_size), self.device, batch_size)
        return self._sessions[batch_size]

    def _open_session(self, batch_size: int) -> Any:
        try:
            return self.device.create_session(self.data, batch_size)
        except InputError:
            raise
        except Exception as error:  # Its errors share no base class.
            raise InputError(f"{self.origin}: ONNX Runtime cannot load it: {error}") from None

    def _check_signature(self, session: Any) -> int:
        """Verify the graph's inputs and outputs against the manifest, and return the memory size."""
        manifest = self.manifest
        widths = {port.name: port.shape[-1:] for port in (*session.get_inputs(), *session.get_outputs())}
        memory_size, actuator_count = (widths.get("memory") or [None])[0], len(manifest.actuators)
        input_sizes = (len(manifest.sensors), len(manifest.setpoints), actuator_count, 1, memory_size)
        output_sizes = (actuator_count, actuator_count, memory_size)
        expected = {
            name: [size]
            for name, size in zip(INPUT_NAMES + OUTPUT_NAMES, input_sizes + output_sizes, strict=True)
        }
        inputs = {port.name for port in session.get_inputs()}
        if (
            inputs != set(INPUT_NAMES)
            or not isinstance(memory_size, int)
            or any(widths.get(name) != size for name, size in expected.items())
        ):
            raise InputError(f"{self.origin}: its inputs and outputs do not match its metadata")
        return memory_size


def _pop_manifest(model: Any) -> str | None:
    entries = {entry.key: entry.value for entry in model.metadata_props}
    text: str | None = entries.pop(METADATA_KEY, None)
    del model.metadata_props[:]
    for key, value in entries.items():
        model.metadata_props.add(key=key, value=value)
    return text


def _compute_digest(model: Any, stored: dict[str, Any]) -> str:
    """Hashes the JSON as stored, so that defaults added by a later version do not change the digest."""
    unsigned = stored | {"verdict": stored["verdict"] | {"digest": ""}}
    graph = hashlib.sha256(model.SerializeToString(deterministic=True)).digest()
    return hashlib.sha256(graph + json.dumps(unsigned, sort_keys=True).encode()).hexdigest()
