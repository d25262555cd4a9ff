"""Short simulations are interpreted by NumPy, and long ones are compiled by JAX."""

from collections.abc import Callable
from typing import Any

import numpy as np

# Interpreting this many array operations takes about as long as compiling. A count, unlike a clock, makes
# the choice repeatable.
_COMPILATION_THRESHOLD = 300_000
_PLANTS_PER_OPERATION = 600  # An operation on this many plants counts twice.


class TieredFunction:
    """Calls `function(*objects, *arguments)`, which must suit `compile_function`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._operation_count = function, 0.0
        self.threshold: float = _COMPILATION_THRESHOLD
        self._compiled: Callable[..., Any] | None = None

    def add_work(self, operation_count: float, plant_count: int) -> bool:
        """Announce work that is about to be done. Returns whether the function is now compiled."""
        self._operation_count += operation_count * (1 + plant_count / _PLANTS_PER_OPERATION)
        return self._operation_count > self.threshold

    def __call__(self, *arguments: Any, objects: tuple[object, ...] = ()) -> Any:
        if self._operation_count <= self.threshold:
            with np.errstate(all="ignore"):
                return self._function(*objects, *arguments)
        if objects or not self._compiled:
            from .compilation import compile_function  # Importing JAX takes half a second.

            self._compiled = compile_function(self._function, *objects)
        return self._compiled(*arguments)
