"""Seeded random streams, optionally tiled so that several controllers run identical episodes."""

from collections.abc import Iterable

import numpy as np

from ..simulator import Doubles

_BELOW_ONE = np.nextafter(1, 0)


class RandomStreams:
    """The rows of every sample are `copy_count` identical blocks.

    If `extreme`, a third of uniform samples lie on the range's ends, which makes corner cases frequent.
    """

    def __init__(self, seed: int | np.random.Generator, copy_count: int = 1, extreme: bool = False) -> None:
        self._generator = np.random.default_rng(seed)
        self.copy_count, self._extreme = copy_count, extreme
        self._children: list[RandomStreams] = []

    def spawn_streams(self, stream_count: int) -> list["RandomStreams"]:
        """Independent child streams, so that disabling noise does not change the other samples."""
        generators = self._generator.spawn(stream_count)
        children = [RandomStreams(generator, self.copy_count, self._extreme) for generator in generators]
        self._children += children
        return children

    def reseed(self, generator: np.random.Generator) -> None:
        """Continues this stream and all of its children from `generator`."""
        self._generator = generator
        for child, spawned in zip(self._children, generator.spawn(len(self._children)), strict=True):
            child.reseed(spawned)

    def sample_seeds(self, row_count: int) -> Doubles:
        """[row_count] integers below 2**48, which float64 represents exactly."""
        seeds = self._generator.integers(2**48, size=(row_count // self.copy_count, 1))
        return self._stack_copies(seeds.astype(np.float64))[:, 0]

    def sample_unit(self, row_count: int, column_count: int) -> Doubles:
        fractions = self._generator.random((row_count // self.copy_count, column_count))
        fractions = np.clip(1.5 * fractions - 0.25, 0, _BELOW_ONE) if self._extreme else fractions
        return self._stack_copies(fractions)

    def sample_uniform(self, row_count: int, bounds: Iterable[tuple[float, float]]) -> Doubles:
        low, high = np.reshape(list(bounds), (-1, 2)).T
        return np.asarray(low + (high - low) * self.sample_unit(row_count, len(low)))

    def sample_normal(self, *shape: int) -> Doubles:
        """`shape` ends with the row count and the column count."""
        block_shape = (*shape[:-2], shape[-2] // self.copy_count, shape[-1])
        return self._stack_copies(self._generator.standard_normal(block_shape))

    def _stack_copies(self, block: Doubles) -> Doubles:
        return block if self.copy_count == 1 else np.tile(block, (self.copy_count, 1))
