"""The array operations with which the controller runs unchanged on every array library."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = Any  # An array of the backend in use.
Floats = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class ArrayBackend:
    """An array namespace, and the dtype of its constants."""

    xp: ModuleType
    dtype: Any

    def make_constant(self, values: Any) -> Array:
        return self.xp.asarray(np.array(values, dtype=np.float64), dtype=self.dtype)

    def clip(self, values: Array, low: Array, high: Array) -> Array:
        """Propagates NaN, so that the guard detects it."""
        return self.xp.minimum(self.xp.maximum(values, low), high)

    def is_known_true(self, condition: Array) -> bool:
        """Whether every element of `condition` is true. Always False on a backend that traces a graph."""
        return bool(condition.all())

    def where(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        return self.xp.where(condition, if_true, if_false)

    def join_columns(self, parts: Sequence[Array]) -> Array:
        return self.xp.concat([part for part in parts if part.shape[-1]], axis=-1)

    def split_columns(self, values: Array, widths: Sequence[int]) -> Sequence[Array]:
        return [values[index] for index in _get_column_indices(tuple(widths))]

    def stack_columns(self, values: Sequence[Array], like: Array) -> Array:
        """Stack one array per column, giving constants the batch shape of `like`."""
        zeros = self.xp.zeros_like(like[..., 0])
        return self.xp.stack([value + zeros for value in values], axis=-1)

    def apply_linear(self, inputs: Array, weight: Array, bias: Array) -> Array:
        return inputs @ weight.T + bias

    def relu(self, values: Array) -> Array:
        return self.xp.maximum(values, 0)

    def sigmoid(self, values: Array) -> Array:
        return 0.5 + 0.5 * self.xp.tanh(0.5 * values)


class _SinglePlantBackend(ArrayBackend):
    """NumPy for the scan loop, where the batch size is 1 and call overhead dominates each operation."""

    def make_constant(self, values: Any) -> Array:
        constant = super().make_constant(values)
        return constant[None] if constant.ndim == 1 else constant

    def is_known_true(self, condition: Array) -> bool:
        return has_all_flags(condition)

    def where(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        return select_where(condition, if_true, if_false)


NUMPY = ArrayBackend(np, np.float32)
NUMPY_SINGLE_PLANT = _SinglePlantBackend(np, np.float32)
NUMPY_DOUBLE = ArrayBackend(np, np.float64)


def make_row(values: Any) -> Floats:
    """A [1, columns] constant. At batch size 1 this avoids broadcasting, which is slow."""
    constant: Floats = NUMPY.make_constant(values).reshape(1, -1)
    return constant


def has_any_flag(flags: Flags) -> bool:
    """Equivalent to `flags.any()`, in a tenth of the time."""
    return 1 in flags.tobytes()


def has_all_flags(flags: Flags) -> bool:
    return 0 not in flags.tobytes()


def select_where(flags: Flags, if_true: Array, if_false: Array) -> Array:
    """Like `np.where`, but returns `if_true` uncopied if all flags are set; it needs the result's shape."""
    return if_true if has_all_flags(flags) else np.where(flags, if_true, if_false)


def make_column_slices(*widths: int) -> list[slice]:
    """Consecutive column ranges of the given widths."""
    return [slice(end - width, end) for width, end in zip(widths, accumulate(widths), strict=True)]


@cache
def _get_column_indices(widths: tuple[int, ...]) -> list[Any]:
    return [(..., columns) for columns in make_column_slices(*widths)]


class AngleWrapper:
    """Wraps angle differences into [-turn / 2, turn / 2]. Columns whose turn is 0 pass unchanged."""

    def __init__(self, turns: Sequence[float], backend: ArrayBackend = NUMPY) -> None:
        self._backend = backend
        self._has_angles = any(turns)
        self._turn = backend.make_constant(turns)
        self._inverse_turn = backend.make_constant([1 / turn if turn else 0.0 for turn in turns])

    def __call__(self, difference: Array) -> Array:
        if not self._has_angles:
            return difference
        return difference - self._turn * self._backend.xp.round(difference * self._inverse_turn)
