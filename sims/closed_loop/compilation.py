"""Compiles pure functions of the closed loop with JAX, and caches the machine code on disk.

JAX's own cache must first trace a function, which takes a third as long as compiling it. This one is keyed by
all that a trace depends on: the source code, the objects' structure, the arguments' shapes and the processor.
"""

import hashlib
import io
import os
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import numpy as np
from jax.experimental import serialize_executable
from platformdirs import user_cache_path

from ...deploy.control.array_backend import Array, ArrayBackend
from ...plant.atomic_write import write_atomically
from .jax_backend import JaxBackend
from .numpy_backend import Tree

_MAX_CACHE_FILES = 2000
_SOURCE_PACKAGES = ("plant", "deploy/control", "sims", "policies")

if not find_spec("jax_plugins"):  # Without this, JAX warns that it cannot use a visible GPU.
    jax.config.update("jax_platforms", "cpu")
# The arrays are too small to share between threads: a pool doubles the CPU time and saves nothing. The flag
# compiles each loop over substeps into one kernel. XLA reads both only when it starts.
_XLA_FLAG = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=100000000"
with patch.dict(os.environ, PJRT_NPROC="1", XLA_FLAGS=f"{_XLA_FLAG} {os.environ.get('XLA_FLAGS', '')}"):
    _CPU = jax.devices("cpu")[0]


def compile_function(
    function: Callable[..., Any], *objects: object, optimize: bool = False
) -> Callable[..., Any]:
    """Returns `call(*arguments)`, which is `function(*objects, *arguments)` compiled.

    `function` and `objects` are built on NumPy from code in `_SOURCE_PACKAGES`, and are rebuilt on JAX when
    they are traced. The arrays in `objects` are read at each call, so new weights need no compilation.
    The results are read-only. `optimize` doubles the compilation time, for a tenth more speed.
    """
    arrays: list[Array] = []
    structures = _split_structure(function), _split_structure(objects, arrays)

    def call_function(*arguments: Tree) -> Tree:
        leaves, tree = jax.tree.flatten((arrays, arguments))
        leaves = list(map(np.asarray, leaves))
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        with jax.enable_x64(True):
            return jax.tree.map(np.asarray, _load_executable(*structures, tree, shapes, optimize)(*leaves))

    return call_function


@lru_cache(maxsize=64)
def _load_executable(
    function: bytes, objects: bytes, tree: Any, shapes: tuple[Any, ...], optimize: bool
) -> Any:
    key = _hash_environment() + function + objects + repr((tree, shapes, optimize)).encode()
    directory = Path(os.environ.get("BUMPLESS_CACHE") or user_cache_path("bumpless"))
    path = directory / f"{hashlib.sha256(key).hexdigest()}.executable"
    with suppress(OSError, zlib.error):  # zlib's checksum detects a damaged file.
        code, in_tree, out_tree = pickle.loads(zlib.decompress(path.read_bytes()))
        return serialize_executable.deserialize_and_load(code, in_tree, out_tree, _CPU.client, [_CPU])

    def call_flat(*leaves: Array) -> Tree:
        arrays, arguments = tree.unflatten(leaves)
        return _join_structure(function, [])(*_join_structure(objects, arrays), *arguments)

    with jax.default_device(_CPU):
        lowered = jax.jit(call_flat).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
        options: dict[str, Any] = {"xla_llvm_disable_expensive_passes": True}
        options["xla_cpu_parallel_codegen_split_count"] = 1
        if jax.__version_info__ < (0, 11):  # Later releases have only the optimizing emitters.
            options["xla_cpu_use_fusion_emitters"] = optimize
        executable = lowered.compile(options)
    with suppress(OSError):
        directory.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(path, zlib.compress(pickle.dumps(serialize_executable.serialize(executable)), 1))
        for old_path in sorted(directory.glob("*.executable"), key=os.path.getmtime)[:-_MAX_CACHE_FILES]:
            old_path.unlink()
    return executable


@cache
def _hash_environment() -> bytes:
    root, digest = Path(__file__).parents[2], hashlib.sha256()
    for path in sorted(path for package in _SOURCE_PACKAGES for path in (root / package).rglob("*.py")):
        digest.update(path.read_bytes())
    digest.update(repr((jax.__version__, _CPU.client.platform_version, np.show_config("dicts"))).encode())
    return digest.digest()


def _split_structure(value: object, arrays: list[Array] | None = None) -> bytes:
    """Serialize `value` without its backends. Its arrays move to `arrays`, if that is given."""

    class Splitter(pickle.Pickler):
        def persistent_id(self, part: Any) -> object:
            if isinstance(part, ArrayBackend):
                return np.dtype(part.dtype).name
            if isinstance(part, set | frozenset):  # Their order differs between processes.
                return " ".join(sorted(part)).encode()
            if arrays is None or not isinstance(part, np.ndarray):
                return None
            arrays.append(part)
            return len(arrays) - 1

    Splitter(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def _join_structure(structure: bytes, arrays: list[Array]) -> Any:
    class Joiner(pickle.Unpickler):
        def persistent_load(self, key: int | str | bytes) -> Any:
            if isinstance(key, str):
                return JaxBackend(jax.numpy, np.dtype(key).type)
            return arrays[key] if isinstance(key, int) else set(key.decode().split())

    return Joiner(io.BytesIO(structure)).load()
