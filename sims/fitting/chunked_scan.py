"""Runs a compiled scan in chunks of fixed shape, because each new array shape needs a new compilation."""

import math
from collections.abc import Callable
from operator import itemgetter

import numpy as np

from ..closed_loop.compilation import compile_function
from ..closed_loop.numpy_backend import Tree, map_leaves
from ..simulator import Doubles, Ids

_NARROW_WIDTH, _WIDE_WIDTH = 16, 64  # Plants per chunk.
_MAX_CHUNK_SIZE = 2**17  # Plants times substeps.


def scan_in_chunks(
    scan: Callable[..., Tree], state: Tree, inputs: Doubles, input_rows: Ids, substep_count: int = 1
) -> Doubles:
    """Run the pure `state, outputs = scan(state, inputs)`, which takes arrays of [steps, plants, ...].

    The plants' inputs are `inputs[input_rows]`; those and the result are [plants, steps, ...]. A step has
    `substep_count` substeps, and each array in `state` has one row per plant.
    """
    plant_count, step_count = len(input_rows), inputs.shape[1]
    width = _NARROW_WIDTH if plant_count <= 3 * _NARROW_WIDTH else _WIDE_WIDTH
    chunk_count = math.ceil(step_count * substep_count * width / _MAX_CHUNK_SIZE)
    # Four lengths per octave, so that series of similar length share a compilation.
    length = math.ceil(2 ** (math.ceil(4 * math.log2(step_count / chunk_count)) / 4))
    padding = np.zeros((-step_count % length, len(inputs), *inputs.shape[2:]))
    inputs, scan, blocks = np.vstack([inputs.swapaxes(0, 1), padding]), compile_function(scan), []
    for first_plant in range(0, plant_count, width):
        plants = np.minimum(np.arange(first_plant, first_plant + width), plant_count - 1)
        block_state, chunks = map_leaves(itemgetter(plants), state), []
        for start in range(0, step_count, length):
            block_state, outputs = scan(
                block_state, inputs[start : start + length].take(input_rows[plants], 1)
            )
            chunks.append(outputs[: step_count - start, : plant_count - first_plant].swapaxes(0, 1))
        blocks.append(np.hstack(chunks))
    return np.vstack(blocks)
