"""A matmul whose left side is gathered from global memory straight into registers: any rows, of floats or packed codes.

Each thread loads whole vectors of the rows that it holds of a fragment, which leaves a row's features out of order. A
dot product does not depend on that order, so the right side is stored in shared memory in the same one.

Codes can be multiplied as int8, which takes half the instructions and almost no decoding. Each row of the right side
is then quantised to 15 bits, and split into two planes: a row of high bytes and a row of low bytes.

Signs are not decoded at all. Each feature of the right side is stored as a byte and its negative, and a sparse matmul
takes the signs as its choice between them. They are so coarse that 8 bits serve them as well as 15.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._arithmetic import Index, ceil_div, div_rem, round_up
from apitensor._descriptions.codes import WORD_BITS, code_at
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.matmul import matmul
from apitensor.pallas.gpu.ptx.assembly import THREADS, per_thread
from apitensor.pallas.gpu.ptx.barriers import commit_copies, sync_threads, wait_for_copies
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.elementwise import convert
from apitensor.pallas.gpu.ptx.mma import BYTE_PAIRS, acc_dtype, paired_column, sum_of_chosen
from apitensor.pallas.gpu.ptx.registers import (
    FRAGMENT_ROWS,
    MMA_N,
    VECTOR_BYTES,
    WARP,
    WARP_ROWS,
    as_int16,
    as_steps,
    element_iota,
    full,
    permute_registers,
    repeat_elements,
    split,
    steps_and_threads,
    strided_grid,
    thread_columns,
    thread_index,
    where,
)
from apitensor.pallas.gpu.ptx.tiles import MMA_K, Tiles, repeat

_LANES_PER_ROW = 4  # of a fragment
_ROWS_AT_ONCE = WARP // _LANES_PER_ROW
_DEEPEST_PIECE, _DEEPEST_PIECE_BYTES = 128, 256
_STORED_AT_ONCE = 32  # rows
_PLANE_BITS = 7  # of a quantised element's magnitude, for each plane
_LEAST_EXPONENT = -100
_DEEPEST_IN_INT32 = 1024  # With fewer features than this, the two planes' sums combine without overflow.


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

    @property
    def _codes_per_word(self) -> int:
        return WORD_BITS // self.bits if self.bits else 1

    @property
    def _is_sparse(self) -> bool:
        return self.bits == 1 and self.dtype == BYTE_PAIRS

    @property
    def _lanes(self) -> int:
        """How many share the loading of a row."""
        return 2 if self._is_sparse else _LANES_PER_ROW

    @property
    def planes(self) -> int:
        """How many rows each row of the right side becomes. It is also the features in an element of ``dtype``."""
        return 2 if self.dtype == BYTE_PAIRS and not self._is_sparse else 1

    @property
    def _length(self) -> int:
        """The length of the vectors that are loaded, in elements of the source."""
        in_a_piece = _DEEPEST_PIECE // (self._lanes * self._codes_per_word)
        longest = min(VECTOR_BYTES // self.source.dtype.itemsize, in_a_piece)
        words = self.source.shape[1]  # Signs are loaded faster than multiplied, so both lanes must get some.
        return 1 if self._is_sparse and words % (2 * longest) else math.gcd(longest, words)

    @property
    def _features(self) -> int:
        return max(1, self.source.shape[1]) * self._codes_per_word

    @property
    def depth(self) -> int:
        """The features in one piece of the summed axis."""
        deepest = min(_DEEPEST_PIECE, _DEEPEST_PIECE_BYTES * self._codes_per_word // self.source.dtype.itemsize)
        even = ceil_div(self._features, ceil_div(self._features, deepest))
        return round_up(even, max(MMA_K * self.planes, self._lanes * self._length * self._codes_per_word))

    @property
    def pieces(self) -> int:
        return ceil_div(self._features, self.depth)

    def scratch(self, rows: int) -> Tiles:
        """Shared memory for that many rows of the right side, with a stage for each piece."""
        shape = rows * self.planes, self.depth // self.planes
        return Tiles.of(Shape(shape, self.dtype), stages=self.pieces, rows=shape[0], width=shape[1])

    def quantize_right(self, right: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Run by XLA before the launch: the right side's planes, and the scale of each row's products."""
        count, bits, right = len(right), self.bits or 8, right.astype(jnp.float32)
        largest = jnp.abs(right).max(1, initial=0)
        # The step is a power of two, so 16-bit floats stay exact unless they are much smaller than the largest.
        exponent = jnp.maximum(jnp.frexp(largest)[1], _LEAST_EXPONENT)
        steps = lax.bitcast_convert_type((exponent + (127 - _PLANE_BITS * self.planes)) << 23, jnp.float32)
        whole = jnp.round(right / steps[:, None]).astype(jnp.int32)
        whole = jnp.pad(whole, ((0, 0), (0, self.pieces * self.depth - right.shape[1])))
        factors = jnp.where(jnp.isfinite(largest), steps, jnp.nan)
        if self._is_sparse:
            # The features are (vector, lane, word, pair of bits, bit). Put them in the order of `sum_of_chosen`.
            whole = jnp.clip(whole, -127, 127).reshape(count, -1, self._lanes, self._length, WORD_BITS // 2, 2)
            whole = whole.transpose(0, 1, 3, 5, 2, 4).reshape(count, -1)
            return lax.bitcast_convert_type(jnp.stack([whole, -whole], axis=2).astype(jnp.int8), BYTE_PAIRS), factors
        # The features are (vector, lane, word, byte, code in the byte). Put them in the order that `_as_bytes` leaves.
        whole = whole.reshape(count, -1, _LANES_PER_ROW, self._length, 4, 8 // bits).transpose(0, 1, 3, 5, 2, 4)
        planes = jnp.stack([(whole + 128) >> 8, whole], axis=1).astype(jnp.int8).reshape(2 * count, -1, 2)
        return lax.bitcast_convert_type(planes, BYTE_PAIRS), factors / (256 >> bits)

    def store_right(self, tiles: Tiles, right: Buffer, first: Index, count: Index) -> None:
        """Fill the tiles with ``count`` rows of ``right`` from ``first`` on, and with zeros after them."""

        def fill(step: Any) -> None:
            (piece, group), (row, column) = div_rem(step, groups), strided_grid(_STORED_AT_ONCE, THREADS)
            row, inside = row + group * _STORED_AT_ONCE, column < self.depth
            feature = piece * self.depth + self._feature(paired_column(column, self.dtype))
            values = right.load(first + row, feature, mask=inside & (row < count) & (feature < right.shape[1]))
            tiles.memory.store(tiles.position(piece, row, column), value=convert(values, self.dtype), mask=inside)

        groups = tiles.rows // _STORED_AT_ONCE
        sync_threads()  # The last matmuls may still be reading.
        if self.dtype == BYTE_PAIRS:
            repeat(
                self.pieces, lambda piece: tiles.fetch(piece, right, self.planes * first, self.planes * count, piece)
            )
            commit_copies()
        else:
            repeat(self.pieces * groups, fill)
        wait_for_copies(0)

    def _feature(self, column: jax.Array) -> jax.Array:
        """The feature of a piece that the loads leave in this column of the fragment, unless it is of int8."""
        size = self._length * self._codes_per_word
        vector, place = div_rem((column >> 3) * 2 + (column & 1), size)
        return (vector * _LANES_PER_ROW + (column >> 1 & 3)) * size + place

    def result_columns(self, places: jax.Array) -> jax.Array:
        """The row of the right side that each of ``places`` in the vectors from `multiply` belongs to."""
        if self.planes == 1:
            return thread_columns(places)
        return places * _LANES_PER_ROW + (steps_and_threads(len(places))[1] & 3)

    def source_rows(self) -> jax.Array:
        """Which of its warp's rows each thread loads, one in each step."""
        step, thread = steps_and_threads(WARP_ROWS // _ROWS_AT_ONCE)
        return step * _ROWS_AT_ONCE + ((thread & (WARP - 1)) >> 2)

    def start_load(self, source: Buffer, rows: jax.Array, piece: Index = 0) -> jax.Array:
        """Load one piece of ``rows``, without decoding it. ``rows`` has the shape of `source_rows`."""
        span = self.depth // self._codes_per_word
        vectors = span // (self._lanes * self._length)
        if self._is_sparse:  # Even lanes load the upper row, and odd lanes the lower.
            rows = where(thread_index() & 1 == 0, *split(rows, 0))
        step, thread = steps_and_threads(len(rows) * vectors)
        lane = (thread & 3) >> 1 if self._is_sparse else thread & 3
        column = (div_rem(step, vectors)[1] * self._lanes + lane) * self._length + piece * span
        rows = permute_registers(rows, column.shape, np.arange(len(rows)).repeat(vectors))
        mask = None if self.pieces * span == self.source.shape[1] else column < self.source.shape[1]
        return source.load(rows, column, mask=mask, length=self._length)

    def _as_bytes(self, words: jax.Array, bits: int) -> jax.Array:
        """Unpack codes into int8. The i-th word made from a word has the i-th code of each byte at that byte's top.

        That scales a code by a power of two, which `quantize_right` undoes.
        """
        if bits == 8:
            return words
        words, ones = repeat_elements(words, 8 // bits), 0x01010101
        words <<= 8 - bits - (element_iota(words.shape) & (8 // bits - 1)) * bits
        return words & np.uint32(ones * (256 - (256 >> bits))).view(np.int32)

    def _as_fragment(self, loaded: jax.Array) -> jax.Array:
        if self.bits and self.dtype == BYTE_PAIRS:
            loaded = as_int16(self._as_bytes(loaded, self.bits))
        elif self.bits:
            loaded = unpack_codes(loaded, self.bits)
        width = self.depth // self.planes
        order = np.arange(per_thread(loaded.shape)).reshape(-1, 2, width // MMA_N, 2).transpose(0, 2, 1, 3)
        return permute_registers(convert(loaded, self.dtype), (FRAGMENT_ROWS, width), order)

    def multiply(
        self, source: Buffer, rows: jax.Array, loaded: jax.Array, next_rows: jax.Array, tiles: Tiles, precision: Any
    ) -> tuple[jax.Array, jax.Array]:
        """Multiply ``rows``, whose first piece is ``loaded``, by the right side, and prefetch that of ``next_rows``.

        It returns the products and what it loaded. The products are a strided array, with a step for each of a thread's
        rows and its `result_columns` in the vector.
        """

        def add(piece: Any, state: tuple[Any, jax.Array]) -> tuple[jax.Array, jax.Array]:
            left = as_steps(state[1]) if self._is_sparse else self._as_fragment(state[1])
            if self.pieces == 1:
                following = self.start_load(source, next_rows)
            else:
                is_last = piece == self.pieces - 1
                coming = where(full(rows.shape, is_last, bool), next_rows, rows)
                following = self.start_load(source, coming, jnp.where(is_last, 0, piece + 1))
            if self._is_sparse:
                return sum_of_chosen(left, tiles[piece].T, state[0]), following
            return matmul(left, tiles[piece].T, state[0], precision=precision), following

        if self.pieces == 1:
            acc, loaded = add(0, (None, loaded))
        else:
            zeros = full((FRAGMENT_ROWS, tiles.rows), 0, acc_dtype(self.dtype))
            acc, loaded = lax.fori_loop(0, self.pieces, add, (zeros, loaded))
        order = np.arange(acc.size // THREADS).reshape(-1, tiles.rows // MMA_N, 2, 2).transpose(0, 2, 1, 3)
        shape = len(rows), THREADS, tiles.rows // (_LANES_PER_ROW * self.planes)
        if self.planes == 1:
            return convert(permute_registers(acc, shape, order), jnp.float32), loaded
        dtype = jnp.int32 if self._features < _DEEPEST_IN_INT32 else jnp.float32
        high, low = (convert(permute_registers(acc, shape, order[..., plane]), dtype) for plane in (0, 1))
        return convert(high * 256 + low, jnp.float32), loaded
