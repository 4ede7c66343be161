"""A matmul whose left side is gathered from global memory straight into registers: any rows, of floats or packed codes.

Each thread loads whole vectors of the rows that it holds of a fragment, which leaves a row's features out of order. A
dot product does not depend on that order, so the right side is stored in shared memory in the same one.
"""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._arithmetic import Index, ceil_div, div_rem, round_up
from apitensor._descriptions.codes import WORD_BITS, code_at
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.matmul import matmul
from apitensor.pallas.gpu.ptx.assembly import THREADS, per_thread
from apitensor.pallas.gpu.ptx.barriers import sync_threads, wait_for_copies
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.elementwise import convert
from apitensor.pallas.gpu.ptx.mma import acc_dtype, paired_column
from apitensor.pallas.gpu.ptx.registers import (
    FRAGMENT_ROWS,
    MMA_N,
    VECTOR_BYTES,
    WARP,
    WARP_ROWS,
    element_iota,
    full,
    permute_registers,
    repeat_elements,
    steps_and_threads,
    strided_grid,
    thread_columns,
    where,
)
from apitensor.pallas.gpu.ptx.tiles import MMA_K, Tile, Tiles, repeat

LANES_PER_ROW = 4  # of a fragment
_ROWS_AT_ONCE = WARP // LANES_PER_ROW
_DEEPEST_PIECE, _DEEPEST_PIECE_BYTES = 128, 256
_STORED_AT_ONCE = 32  # rows


def unpack_codes(words: jax.Array, bits: int) -> jax.Array:
    """A strided array of words as one of their codes, in int32."""
    words = repeat_elements(words, WORD_BITS // bits)
    return code_at(words, element_iota(words.shape) & (WORD_BITS // bits - 1), bits)


@dataclasses.dataclass(frozen=True)
class GatheredMatmul:
    """How rows of ``source`` are multiplied in ``dtype``. Each warp takes 16 at a time."""

    source: Shape
    bits: int | None  # of each code, or None if the source holds floats
    dtype: Any
    lanes: ClassVar[int] = LANES_PER_ROW  # that share the loading of a row
    planes: ClassVar[int] = 1  # The rows that each row of the right side becomes, and the features in its elements.

    @property
    def _codes_per_word(self) -> int:
        return WORD_BITS // self.bits if self.bits else 1

    @property
    def _longest(self) -> int:
        in_a_piece = _DEEPEST_PIECE // (self.lanes * self._codes_per_word)
        return min(VECTOR_BYTES // self.source.dtype.itemsize, in_a_piece)

    @property
    def _length(self) -> int:
        """The length of the vectors that are loaded, in elements of the source."""
        return math.gcd(self._longest, self.source.shape[1])

    @property
    def _features(self) -> int:
        return max(1, self.source.shape[1]) * self._codes_per_word

    @property
    def depth(self) -> int:
        """The features in one piece of the summed axis."""
        deepest = min(_DEEPEST_PIECE, _DEEPEST_PIECE_BYTES * self._codes_per_word // self.source.dtype.itemsize)
        even = ceil_div(self._features, ceil_div(self._features, deepest))
        return round_up(even, max(MMA_K * self.planes, self.lanes * self._length * self._codes_per_word))

    @property
    def pieces(self) -> int:
        return ceil_div(self._features, self.depth)

    def scratch(self, rows: int) -> Tiles:
        """Shared memory for that many rows of the right side, with a stage for each piece."""
        shape = rows * self.planes, self.depth // self.planes
        return Tiles.of(Shape(shape, self.dtype), stages=self.pieces, rows=shape[0], width=shape[1])

    def prepare_right(self, right: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """Run by XLA before the launch: what `store_right` takes, and any scale for each row's products."""
        return right, None

    def store_right(self, tiles: Tiles, right: Buffer, first: Index, count: Index) -> None:
        """Fill the tiles with ``count`` rows of ``right`` from ``first`` on, and with zeros after them."""
        sync_threads()  # The last matmuls may still be reading.
        self._fill(tiles, right, first, count)
        wait_for_copies(0)

    def _fill(self, tiles: Tiles, right: Buffer, first: Index, count: Index) -> None:
        def fill(step: Any) -> None:
            (piece, group), (row, column) = div_rem(step, groups), strided_grid(_STORED_AT_ONCE, THREADS)
            row, inside = row + group * _STORED_AT_ONCE, column < self.depth
            feature = piece * self.depth + self._feature(paired_column(column, self.dtype))
            values = right.load(first + row, feature, mask=inside & (row < count) & (feature < right.shape[1]))
            tiles.memory.store(tiles.position(piece, row, column), value=convert(values, self.dtype), mask=inside)

        groups = tiles.rows // _STORED_AT_ONCE
        repeat(self.pieces * groups, fill)

    def _feature(self, column: jax.Array) -> jax.Array:
        """The feature of a piece that the loads leave in this column of the fragment."""
        size = self._length * self._codes_per_word
        vector, place = div_rem((column >> 3) * 2 + (column & 1), size)
        return (vector * LANES_PER_ROW + (column >> 1 & 3)) * size + place

    def result_columns(self, places: jax.Array) -> jax.Array:
        """The row of the right side that each of ``places`` in the vectors from `multiply` belongs to."""
        return thread_columns(places)

    def source_rows(self) -> jax.Array:
        """Which of its warp's rows each thread loads, one in each step."""
        step, thread = steps_and_threads(WARP_ROWS // _ROWS_AT_ONCE)
        return step * _ROWS_AT_ONCE + ((thread & (WARP - 1)) >> 2)

    def _loaded_rows(self, rows: jax.Array) -> jax.Array:
        return rows

    def _lane(self, thread: jax.Array) -> jax.Array:
        """Its place among those that load the same row."""
        return thread & 3

    def start_load(self, source: Buffer, rows: jax.Array, piece: Index = 0) -> jax.Array:
        """Load one piece of ``rows``, without decoding it. ``rows`` has the shape of `source_rows`."""
        span = self.depth // self._codes_per_word
        vectors = span // (self.lanes * self._length)
        rows = self._loaded_rows(rows)
        step, thread = steps_and_threads(len(rows) * vectors)
        lane = self._lane(thread)
        column = (div_rem(step, vectors)[1] * self.lanes + lane) * self._length + piece * span
        rows = permute_registers(rows, column.shape, np.arange(len(rows)).repeat(vectors))
        mask = None if self.pieces * span == self.source.shape[1] else column < self.source.shape[1]
        return source.load(rows, column, mask=mask, length=self._length)

    def _decode(self, loaded: jax.Array) -> jax.Array:
        return unpack_codes(loaded, self.bits) if self.bits else loaded

    def _as_left(self, loaded: jax.Array) -> jax.Array:
        loaded = self._decode(loaded)
        width = self.depth // self.planes
        order = np.arange(per_thread(loaded.shape)).reshape(-1, 2, width // MMA_N, 2).transpose(0, 2, 1, 3)
        return permute_registers(convert(loaded, self.dtype), (FRAGMENT_ROWS, width), order)

    def _add_product(self, left: jax.Array, right: Tile, acc: jax.Array | None, precision: Any) -> jax.Array:
        return matmul(left, right, acc, precision=precision)

    def _join_planes(self, acc: jax.Array, shape: tuple[int, ...], order: np.ndarray) -> jax.Array:
        return permute_registers(acc, shape, order)

    def multiply(
        self, source: Buffer, rows: jax.Array, loaded: jax.Array, next_rows: jax.Array, tiles: Tiles, precision: Any
    ) -> tuple[jax.Array, jax.Array]:
        """Multiply ``rows``, whose first piece is ``loaded``, by the right side, and prefetch that of ``next_rows``.

        It returns the products and what it loaded. The products are a strided array, with a step for each of a thread's
        rows and its `result_columns` in the vector.
        """

        def add(piece: Any, state: tuple[Any, jax.Array]) -> tuple[jax.Array, jax.Array]:
            left = self._as_left(state[1])
            if self.pieces == 1:
                following = self.start_load(source, next_rows)
            else:
                is_last = piece == self.pieces - 1
                coming = where(full(rows.shape, is_last, bool), next_rows, rows)
                following = self.start_load(source, coming, jnp.where(is_last, 0, piece + 1))
            return self._add_product(left, tiles[piece].T, state[0], precision), following

        if self.pieces == 1:
            acc, loaded = add(0, (None, loaded))
        else:
            zeros = full((FRAGMENT_ROWS, tiles.rows), 0, acc_dtype(self.dtype))
            acc, loaded = lax.fori_loop(0, self.pieces, add, (zeros, loaded))
        order = np.arange(acc.size // THREADS).reshape(-1, tiles.rows // MMA_N, 2, 2).transpose(0, 2, 1, 3)
        shape = len(rows), THREADS, tiles.rows // (LANES_PER_ROW * self.planes)
        return convert(self._join_planes(acc, shape, order), jnp.float32), loaded
