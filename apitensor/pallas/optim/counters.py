"""The counters from which stochastic rounding takes its noise: a key for each leaf, plus each element's place in it.

In a shard of a leaf, places that follow each other are parted by a gap at the end of each axis that is cut.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.elementwise import map_elements
from apitensor.pallas.gpu.ptx.multi_tensor import TensorList
from apitensor.pallas.gpu.ptx.registers import broadcast, element_iota
from apitensor.pallas.optim.leaf_tile import LeafTile


class Counters(NamedTuple):
    firsts: jax.Array  # the counter of each array's first element
    shapes: Sequence[tuple[int, ...]]  # of the arrays, which may be shards
    whole_shapes: Sequence[tuple[int, ...]]  # of their leaves

    def _gaps(self) -> list[list[tuple[int, int]]]:
        """For each array and each axis that is cut: after how many elements a gap comes, and its size."""
        return [
            [
                (math.prod(own[axis:]), (whole[axis] - own[axis]) * math.prod(whole[axis + 1 :]))
                for axis in range(1, len(own))
                if own[axis] != whole[axis]
            ]
            for own, whole in zip(self.shapes, self.whole_shapes, strict=True)
        ]

    def table(self, tensors: TensorList) -> jax.Array:
        """A row for each array: its first counter, its first block, and its gaps, padded with empty ones."""
        gaps = self._gaps()
        padded = [own + [(1, 0)] * (max(map(len, gaps)) - len(own)) for own in gaps]
        rows = [[first, *np.ravel(own)] for first, own in zip(tensors.first_blocks(), padded, strict=False)]
        return jnp.concatenate([self.firsts[:, None], np.array(rows, np.int64).astype(np.int32)], axis=1)

    def of_tile(self, table: Buffer, block: jax.Array, tensor: jax.Array, tile: LeafTile) -> jax.Array:
        def counter(
            position: jax.Array, block: jax.Array, first: jax.Array, first_block: jax.Array, *gaps: jax.Array
        ) -> jax.Array:
            place = (block - first_block) * math.prod(tile.shape) + position
            passed = (lax.div(place.astype(jnp.uint32), run.astype(jnp.uint32)).astype(jnp.int32) for run in gaps[::2])
            return sum((count * gap for count, gap in zip(passed, gaps[1::2], strict=True)), first + place)

        row, within = [table.load(tensor, column) for column in range(table.shape[1])], element_iota(tile.shape)
        if any(run % tile.length for own in self._gaps() for run, _ in own):  # A gap may come inside a vector.
            return map_elements(counter, broadcast(tile.starts, tile.length) + within, block, *row)
        return broadcast(map_elements(counter, tile.starts, block, *row), tile.length) + within
