"""What the closed loop needs beyond the controller's array operations: loops, and gradient rules."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...deploy.control.array_backend import Array, ArrayBackend

Tree = Any  # Arrays, nested in tuples, lists and dicts. None is an empty tree.


def map_leaves(function: Callable[..., Array], tree: Tree, *others: Tree) -> Tree:
    """Like `jax.tree.map`, without importing JAX."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, tree[key], *(other[key] for other in others)) for key in tree}
    if isinstance(tree, tuple | list):
        parts = [map_leaves(function, *leaves) for leaves in zip(tree, *others, strict=True)]
        return getattr(tree, "_make", type(tree))(parts)
    return None if tree is None else function(tree, *others)


def replace_rows(tree: Tree, rows: Array, replacement: Tree) -> Tree:
    """A copy of `tree` in which `rows` of every array come from `replacement`."""

    def replace_leaf(values: Array, new_values: Array) -> Array:
        values = np.array(values)
        values[rows] = new_values
        return values

    return map_leaves(replace_leaf, tree, replacement)


class SimulationBackend(ArrayBackend):
    """Interprets the closed loop on NumPy, which has no gradients. `JaxBackend` overrides each method."""

    # An identity function that zeroes a gradient that is not finite, as that of sqrt(0) is.
    drop_nonfinite_gradient: Callable[[Array], Array] | None = None

    def scan(self, step: Callable[..., Any], carry: Tree, inputs: Tree, length: int) -> tuple[Tree, Tree]:
        """(carry, outputs[i]) = step(carry, inputs[i]), along the first axis."""
        outputs = []
        for index in range(length):
            carry, output = step(carry, map_leaves(lambda values: values[index], inputs))  # noqa: B023
            outputs.append(output)
        return carry, map_leaves(lambda *rows: np.array(rows), *outputs)

    def gather_columns(self, values: Array, columns: Array) -> Array:
        """result[i, j] = values[i, columns[i, j]]"""
        return values[np.arange(len(values))[:, None], columns]

    def set_column(self, values: Array, column: Array, new_values: Array) -> Array:
        """May overwrite `values`."""
        values[:, column] = new_values
        return values

    def stop_gradient(self, values: Array) -> Array:
        return values

    def pass_gradient(self, values: Array, source: Array) -> Array:
        """`values`, with the gradient of `source`: the straight-through estimator."""
        return values

    def checkpoint(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Marks `function` to be recomputed for its gradient, which is faster than storing its terms."""
        return function


SIMULATION = SimulationBackend(np, np.float64)
