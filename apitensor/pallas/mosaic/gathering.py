"""Products whose left side goes from global memory straight into registers: rows from anywhere, of floats or codes.

Each thread loads whole vectors of its rows of a fragment, which leaves a row's features out of order. A sum does not
mind that, so the right side is put into shared memory in the same order.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor.pallas.arithmetic import Index, ceil_div, div_rem, round_up
from apitensor.pallas.codes import WORD_BITS
from apitensor.pallas.mosaic.assembly import THREADS, Shape
from apitensor.pallas.mosaic.decoding import decode, decoded_place
from apitensor.pallas.mosaic.maths import convert
from apitensor.pallas.mosaic.memory import Buffer, await_copies, synchronise
from apitensor.pallas.mosaic.product import paired_column, product
from apitensor.pallas.mosaic.registers import (
    STRIP,
    VECTOR_BYTES,
    WARP,
    full,
    lanes_over,
    rearranged,
    steps_and_threads,
    where,
)
from apitensor.pallas.mosaic.tiles import DEPTH, Tiles, repeat

_IN_A_ROW = 4  # threads that share a row of a fragment
_ROWS_AT_ONCE = WARP // _IN_A_ROW
_DEEPEST_PIECE, _DEEPEST_PIECE_BYTES = 128, 256
_KEPT_AT_ONCE = 32  # rows


@dataclasses.dataclass(frozen=True)
class Gathering:
    """How rows of ``source`` are multiplied in ``dtype``, each warp taking ``height`` of them: 16, or a multiple."""

    source: Shape
    bits: int | None  # if it holds codes
    dtype: Any
    height: int

    @property
    def _per_element(self) -> int:
        return WORD_BITS // self.bits if self.bits else 1

    @property
    def _length(self) -> int:
        """Of a vector, in elements of the source."""
        longest = min(VECTOR_BYTES // self.source.dtype.itemsize, _DEEPEST_PIECE // (_IN_A_ROW * self._per_element))
        return math.gcd(longest, self.source.shape[1])

    @property
    def _features(self) -> int:
        return max(1, self.source.shape[1]) * self._per_element

    @property
    def depth(self) -> int:
        """The features in one piece of the summed axis."""
        deepest = min(_DEEPEST_PIECE, _DEEPEST_PIECE_BYTES * self._per_element // self.source.dtype.itemsize)
        even = ceil_div(self._features, ceil_div(self._features, deepest))
        return round_up(even, max(DEPTH, _IN_A_ROW * self._length * self._per_element))

    @property
    def pieces(self) -> int:
        return ceil_div(self._features, self.depth)

    def scratch(self, rows: int) -> Tiles:
        """For `keep`."""
        return Tiles.of(Shape((rows, self.depth), self.dtype), slots=self.pieces, rows=rows, width=self.depth)

    def keep(self, tiles: Tiles, right: Buffer, first: Index, count: Index) -> None:
        """Fill the tiles with ``count`` rows of ``right``, and then zeros."""

        def fill(step: Any) -> None:
            (piece, group), (row, column) = div_rem(step, groups), lanes_over(_KEPT_AT_ONCE, THREADS)
            row, inside = row + group * _KEPT_AT_ONCE, column < self.depth
            feature = piece * self.depth + self._feature(paired_column(column, self.dtype))
            values = right.load(first + row, feature, mask=inside & (row < count) & (feature < right.shape[1]))
            tiles.memory.store(tiles.position(piece, row, column), value=convert(values, self.dtype), mask=inside)

        groups = tiles.rows // _KEPT_AT_ONCE
        synchronise()  # The last products may still be reading.
        repeat(self.pieces * groups, fill)
        await_copies(0)

    def _feature(self, column: jax.Array) -> jax.Array:
        """Of a piece, the one that lands in this column of the fragment."""
        size = self._length * self._per_element
        vector, position = div_rem((column >> 3) * 2 + (column & 1), size)
        place = decoded_place(position, self.bits) if self.bits else position
        return (vector * _IN_A_ROW + (column >> 1 & 3)) * size + place

    def own_rows(self) -> jax.Array:
        """Lanes of the rows that a thread takes, among those of its warp."""
        step, thread = steps_and_threads(self.height // _ROWS_AT_ONCE)
        return step * _ROWS_AT_ONCE + ((thread & (WARP - 1)) >> 2)

    def start_load(self, source: Buffer, rows: jax.Array, piece: Index = 0) -> jax.Array:
        """One piece of ``rows``, which are like `own_rows`, as it is stored."""
        span = self.depth // self._per_element
        vectors = span // (_IN_A_ROW * self._length)
        step, thread = steps_and_threads(len(rows) * vectors)
        column = (div_rem(step, vectors)[1] * _IN_A_ROW + (thread & 3)) * self._length + piece * span
        rows = rearranged(rows, column.shape, np.arange(len(rows)).repeat(vectors))
        mask = None if self.pieces * span == self.source.shape[1] else column < self.source.shape[1]
        return source.load(rows, column, mask=mask, length=self._length)

    def _as_fragment(self, loaded: jax.Array) -> jax.Array:
        if self.bits:
            loaded = decode(loaded, self.bits, jnp.float16 if self.dtype == jnp.float16 else jnp.bfloat16)
        order = np.arange(loaded.size // THREADS).reshape(-1, 2, self.depth // STRIP, 2).transpose(0, 2, 1, 3)
        return rearranged(convert(loaded, self.dtype), (self.height * THREADS // WARP, self.depth), order)

    def multiply(
        self, source: Buffer, rows: jax.Array, loaded: jax.Array, next_rows: jax.Array, tiles: Tiles, precision: Any
    ) -> tuple[jax.Array, jax.Array]:
        """The products of ``rows`` with the kept ones, and the load that follows. ``loaded`` is their first piece.

        The products are lanes with a step for each of a thread's rows, and its columns of a fragment in the vector.
        """

        def add(piece: Any, state: tuple[Any, jax.Array]) -> tuple[jax.Array, jax.Array]:
            left = self._as_fragment(state[1])
            if self.pieces == 1:
                following = self.start_load(source, next_rows)
            else:
                is_last = piece == self.pieces - 1
                coming = where(full(rows.shape, is_last, bool), next_rows, rows)
                following = self.start_load(source, coming, jnp.where(is_last, 0, piece + 1))
            return product(left, tiles[piece].T, state[0], precision=precision), following

        if self.pieces == 1:
            total, loaded = add(0, (None, loaded))
        else:
            zeros = full((self.height * THREADS // WARP, tiles.rows), 0, jnp.float32)
            total, loaded = lax.fori_loop(0, self.pieces, add, (zeros, loaded))
        order = np.arange(total.size // THREADS).reshape(-1, tiles.rows // STRIP, 2, 2).transpose(0, 2, 1, 3)
        return rearranged(total, (len(rows), THREADS, tiles.rows // _IN_A_ROW), order), loaded
