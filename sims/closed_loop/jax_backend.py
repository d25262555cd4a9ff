"""The closed loop's array operations on JAX."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp

from ...deploy.control.array_backend import Array
from .numpy_backend import SimulationBackend, Tree


@jax.custom_vjp
def _drop_nonfinite_gradient(values: Array) -> Array:
    return values


_drop_nonfinite_gradient.defvjp(
    lambda values: (values, None), lambda _, gradient: (jnp.where(jnp.isfinite(gradient), gradient, 0),)
)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _gather_columns(values: Array, columns: Array, column_count: int) -> Array:
    return jnp.take_along_axis(values, columns, axis=1, mode="promise_in_bounds")


# XLA's scatter is slow on a CPU, so the gradient is a masked sum.
_gather_columns.defvjp(
    lambda values, columns, column_count: (_gather_columns(values, columns, column_count), columns),
    lambda column_count, columns, gradient: (
        jnp.where(columns[..., None] == jnp.arange(column_count), gradient[..., None], 0).sum(axis=1),
        None,
    ),
)


class JaxBackend(SimulationBackend):
    drop_nonfinite_gradient = staticmethod(_drop_nonfinite_gradient)

    def is_known_true(self, condition: Array) -> bool:
        return False

    def clip(self, values: Array, low: Array, high: Array) -> Array:
        # Unlike `minimum` and `maximum`, a selection does not halve the gradient on a bound.
        return jnp.where(values > high, high, jnp.where(values < low, low, values))

    def split_columns(self, values: Array, widths: Sequence[int]) -> Sequence[Array]:
        return jnp.split(values, list(accumulate(widths))[:-1], axis=-1)

    def relu(self, values: Array) -> Array:
        return values * (values > 0).astype(values.dtype)  # XLA vectorizes this gradient, unlike `relu`'s.

    def scan(self, step: Callable[..., Any], carry: Tree, inputs: Tree, length: int) -> tuple[Tree, Tree]:
        return jax.lax.scan(step, carry, inputs, length)

    def gather_columns(self, values: Array, columns: Array) -> Array:
        return _gather_columns(values, columns, values.shape[1])

    def set_column(self, values: Array, column: Array, new_values: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(values, new_values, column, axis=1)

    def stop_gradient(self, values: Array) -> Array:
        return jax.lax.stop_gradient(values)

    def pass_gradient(self, values: Array, source: Array) -> Array:
        return jax.lax.stop_gradient(values) + (source - jax.lax.stop_gradient(source))

    def checkpoint(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.checkpoint(function, prevent_cse=False)
