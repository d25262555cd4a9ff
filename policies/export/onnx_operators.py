"""ONNX forms of the expression functions that torch's TorchScript exporter lacks or gets wrong."""

import math
from typing import Any

import torch

_MIN_OPSET = 9


def _export_atan2(graph: Any, y: Any, x: Any) -> Any:
    """torch's own form gives NaN at (0, 0) and -pi at (0, -1)."""
    op = graph.op
    zero, pi = (op("Constant", value_t=torch.tensor(value)) for value in (0.0, math.pi))
    # `x - x` is 0, but keeps a NaN.
    angle = op("Where", op("Equal", y, zero), op("Sub", x, x), op("Atan", op("Div", y, op("Abs", x))))
    half_turn = op("Where", op("Less", y, zero), op("Neg", pi), pi)
    return op("Where", op("Less", x, zero), op("Sub", half_turn, angle), angle)


def register_operators() -> None:
    register = torch.onnx.register_custom_op_symbolic  # type: ignore[attr-defined,unused-ignore]
    register("aten::atan2", _export_atan2, _MIN_OPSET)
    register("aten::sinh", lambda graph, x: graph.op("Sinh", x), _MIN_OPSET)
    register("aten::cosh", lambda graph, x: graph.op("Cosh", x), _MIN_OPSET)
