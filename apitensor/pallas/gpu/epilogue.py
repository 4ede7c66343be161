"""The epilogue of a matmul: storing its accumulator to rows that may start at any element.

A thread holds only two adjacent columns of a fragment. So the fragment goes through shared memory, where each row is
shifted to match its place in the result, as in `unaligned_tiles`, and leaves in aligned vectors of 16 bytes.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from apitensor._arithmetic import Index, div_rem
from apitensor.pallas.gpu.ptx.barriers import sync_warp
from apitensor.pallas.gpu.ptx.buffer import Buffer, Shared
from apitensor.pallas.gpu.ptx.registers import (
    FRAGMENT_ROWS,
    MMA_N,
    WARP,
    column_iota,
    extend_columns,
    row_iota,
    strided_grid_by_warp,
    thread_index,
    where,
)
from apitensor.pallas.gpu.ptx.tiles import SWIZZLE_BYTES, Rows, row_at
from apitensor.pallas.gpu.unaligned_tiles import pitch_of

_OUTSIDE = 2**31 - 2**10  # a column past the end of every row


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Epilogue:
    """Scratch memory through which fragments are stored. Each warp has its own rows, so no warp waits for another."""

    memory: Any

    @classmethod
    def of(cls, result: Any) -> "Epilogue":
        pitch = pitch_of(SWIZZLE_BYTES // result.dtype.itemsize, result.dtype)
        return cls(Shared((FRAGMENT_ROWS * pitch,), result.dtype))

    def open(self, out: Buffer, start_of: Callable[[jax.Array], jax.Array], rows: Index, columns: Index) -> "RowWriter":
        """A writer for ``rows`` × ``columns`` of a flat array, where row r begins at ``start_of(r)``."""
        is_aligned = out.max_length() == 1  # Single elements always are.
        return RowWriter(self.memory, out, lambda row: (start_of(row),), rows, columns, is_aligned=is_aligned)

    def store_rows(self, out: Buffer, rows: Rows, count: Index, piece: Index, fragment: jax.Array) -> None:
        """Store a fragment's first ``count`` rows to ``rows`` of a matrix, as their ``piece``-th piece."""
        width, is_aligned = fragment.shape[1], out.max_length(out.shape[1]) == out.max_length()
        first = piece * width
        columns = jnp.minimum(out.shape[1] - first, width) if out.shape[1] % width else width
        for top in range(0, len(fragment), FRAGMENT_ROWS):

            def locate(row: jax.Array, top: int = top) -> tuple[Any, ...]:
                return row_at(rows, row + top), first

            writer = RowWriter(self.memory, out, locate, count - top, columns, is_aligned=is_aligned)
            writer.write(0, fragment[top : top + FRAGMENT_ROWS])


class _Places(NamedTuple):
    """Strided arrays that say what each thread moves, for a row's first strip."""

    place: jax.Array  # in shared memory
    leading: list[Any]  # the index in the result, but for its last axis
    last: Any
    column: Any  # within the row that is written, or `_OUTSIDE` if that row does not exist


class RowWriter:
    """Stores 64 rows from left to right, a strip at a time. ``locate(row)`` gives the index of a row's first element.

    What overhangs a strip's last aligned vector waits in shared memory for the next strip, so only the two ends of a
    row are stored element by element. All that depends on the rows alone is computed once.
    """

    def __init__(
        self, memory: Buffer, out: Buffer, locate: Callable[..., Any], rows: Index, columns: Index, *, is_aligned: bool
    ) -> None:
        self._memory, self._out, self._columns, self._is_aligned = memory, out, columns, is_aligned
        self._length, self._width = out.max_length(), SWIZZLE_BYTES // out.dtype.itemsize
        self._pitch = len(memory) // FRAGMENT_ROWS

        def shift(row: jax.Array) -> Any:
            *leading, last = locate(row)
            position = last + sum(x * (out.shape[1] % self._length) for x in leading)
            return 0 if is_aligned else position & (self._length - 1)

        def places(count: int, step: int) -> _Places:
            row, place = strided_grid_by_warp(count)
            (*leading, last), column = locate(row), place * step - shift(row)
            checked_column = where(row < rows, column, _OUTSIDE)
            return _Places(row * self._pitch + place * step, leading, last + column, checked_column)

        row, column = row_iota((FRAGMENT_ROWS, MMA_N)), column_iota((FRAGMENT_ROWS, MMA_N))
        self._first_columns = row * self._pitch + shift(row) + column
        self._vectors = places(self._width // self._length, self._length)
        self._elements = None if is_aligned else places(self._length, 1)

    def write(self, first: Index, fragment: jax.Array) -> None:
        """Store a fragment at column ``first``. Every fragment but the last must be whole strips wide."""
        for left in range(0, fragment.shape[1], self._width):
            self._write_strip(first + left, fragment[:, left : left + self._width])

    def _move(self, places: _Places, first: Index, further: Any, mask: jax.Array, length: int) -> None:
        value = self._memory.load(places.place + further, length=length)
        self._out.store(*places.leading, places.last + (first + further), value=value, mask=mask, length=length)

    def _write_strip(self, first: Index, part: jax.Array) -> None:
        length, vectors, elements, remaining = self._length, self._vectors, self._elements, self._columns - first
        positions = extend_columns(self._first_columns, part.shape[1], 1)
        self._memory.store(positions, value=part, length=2 if self._is_aligned else 1)
        sync_warp()
        if elements is not None:
            warp, lane = div_rem(thread_index(), WARP)
            start = (warp * 16 + (lane & 15)) * self._pitch
            overhang = self._memory.load(start + self._width, length=length)
        is_whole = vectors.column <= remaining - length
        self._move(vectors, first, 0, is_whole if self._is_aligned else is_whole & (vectors.column >= -first), length)
        if elements is not None:

            def move_elements(further: Any) -> None:
                column = elements.column + further
                self._move(elements, first, further, (column >= -first) & (column < remaining), 1)

            def move_tail() -> None:
                shift = (elements.place - elements.column) & (length - 1)  # The pitch is a multiple of the length.
                move_elements((shift + remaining) & -length)

            pl.when(first == 0)(lambda: move_elements(0))
            pl.when((remaining > 0) & (remaining <= self._width))(move_tail)
            sync_warp()
            self._memory.store(start, value=overhang, mask=lane < 16, length=length)
        sync_warp()
