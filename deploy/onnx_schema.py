"""Loads only ONNX's protobuf schema: importing `onnx` takes longer than the rest of `deploy` together."""

import runpy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_PACKAGE = find_spec("onnx")
assert _PACKAGE
_SCHEMA = runpy.run_path(str(Path(str(_PACKAGE.origin)).with_name("onnx_ml_pb2.py")))


def parse_model(data: bytes) -> Any:
    """An `onnx.ModelProto`."""
    return _SCHEMA["ModelProto"].FromString(data)
