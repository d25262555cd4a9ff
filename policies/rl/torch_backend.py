"""Runs the controller on torch: for SB3's updates, and for tracing into the policy file."""

from collections.abc import Sequence

import torch

from ...deploy.control.array_backend import Array, ArrayBackend


class TorchBackend(ArrayBackend):
    """The overrides compute the same as the defaults, in one operation each."""

    def is_known_true(self, condition: Array) -> bool:
        return False

    def clip(self, values: Array, low: Array, high: Array) -> Array:
        return torch.clamp(values, low, high)

    def split_columns(self, values: Array, widths: Sequence[int]) -> Sequence[Array]:
        parts = iter(values.split([width for width in widths if width], dim=-1))
        return [next(parts) if width else values[..., :0] for width in widths]

    def apply_linear(self, inputs: Array, weight: Array, bias: Array) -> Array:
        return torch.nn.functional.linear(inputs, weight, bias)

    def relu(self, values: Array) -> Array:
        return values.relu()

    def sigmoid(self, values: Array) -> Array:
        return values.sigmoid()


TORCH = TorchBackend(torch, torch.float32)
