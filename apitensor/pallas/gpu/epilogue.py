"""The epilogue of a matmul: storing its accumulator to rows of a matrix, or to rows that start at any element.

A thread holds only two adjacent columns of a fragment. So the fragment goes through shared memory, a strip at a time,
and leaves in vectors. Each warp has its own rows there.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from apitensor._arithmetic import Index
from apitensor.pallas.gpu.ptx.barriers import sync_threads, sync_warp
from apitensor.pallas.gpu.ptx.buffer import Buffer, Shared
from apitensor.pallas.gpu.ptx.registers import (
    FRAGMENT_ROWS,
    MMA_N,
    VECTOR_BYTES,
    WARP_ROWS,
    broadcast,
    column_iota,
    element_iota,
    extend_columns,
    row_iota,
    split_columns,
    strided_grid_by_warp,
    where,
)
from apitensor.pallas.gpu.ptx.shuffles import warp_max
from apitensor.pallas.gpu.ptx.tiles import SWIZZLE_BYTES, Rows, row_at

_OUTSIDE = 2**31 - 2**10  # a column past the end of every row
_FIRST_COLUMNS = FRAGMENT_ROWS, MMA_N

# For a row, the rows that may lie just before it and just after it in the result.
Neighbours = Callable[[jax.Array], tuple[jax.Array, jax.Array]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Epilogue:
    """Scratch memory through which fragments are stored: by `store_rows` to a matrix, or else by a `RowWriter`."""

    memory: Any

    @classmethod
    def of(cls, result: Any) -> "Epilogue":
        """A row takes an odd number of vectors, against bank conflicts. A `RowWriter` needs room to shift it."""
        pitch = SWIZZLE_BYTES + (1 if result.ndim == 2 else 3) * VECTOR_BYTES
        return cls(Shared((FRAGMENT_ROWS * pitch // result.dtype.itemsize,), result.dtype))

    def store_rows(self, out: Buffer, rows: Rows, count: Index, piece: Index, fragment: jax.Array) -> None:
        """Store a fragment's first ``count`` rows to ``rows`` of a matrix, as their ``piece``-th piece."""
        strip, length = SWIZZLE_BYTES // out.dtype.itemsize, out.max_length(out.shape[1])
        (height, width), pitch = fragment.shape, len(self.memory) // FRAGMENT_ROWS
        row, vector = strided_grid_by_warp(strip // length)
        first_columns = row_iota(_FIRST_COLUMNS) * pitch + column_iota(_FIRST_COLUMNS)
        for top in range(0, height, FRAGMENT_ROWS):
            targets = row_at(rows, row + top)
            for number, part in enumerate(split_columns(fragment[top : top + FRAGMENT_ROWS], strip)):
                self.memory.store(extend_columns(first_columns, part.shape[1], 1), value=part, length=2)
                sync_warp()
                column, mask = piece * width + number * strip + vector * length, row < count - top
                mask = mask & (column < out.shape[1]) if out.shape[1] % width else mask
                value = self.memory.load(row * pitch + vector * length, length=length)
                out.store(targets, column, value=value, mask=mask, length=length)
                sync_warp()


class _Vectors(NamedTuple):
    """Strided arrays that say what each thread moves of a row's first strip."""

    place: jax.Array  # in shared memory
    target: jax.Array  # in the result
    sector_column: jax.Array  # where the vector's sector begins within the row, or `_OUTSIDE` if there is no such row


def _within_warp(row: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Consecutive rows. Joining those of two warps would take a barrier."""
    place = row & (WARP_ROWS - 1)
    return where(place > 0, row - 1, -1), where(place < WARP_ROWS - 1, row + 1, -1)


class RowWriter:
    """Stores ``rows`` × ``columns`` of a flat array from left to right. Row r begins at ``start_of(r)``.

    In shared memory each row is shifted to match its place in the result, as in `unaligned_tiles`. It leaves in whole
    sectors of two vectors, and what overhangs the last waits for the next strip. Where one row ends and the next
    begins, both parts of the sector leave together: to store a part, the L2 cache would read the rest from memory.
    """

    def __init__(
        self,
        epilogue: Epilogue,
        out: Buffer,
        start_of: Callable[[jax.Array], jax.Array],
        rows: Index,
        columns: Index,
        neighbours: Neighbours = _within_warp,
    ) -> None:
        self._memory, self._out, self._columns = epilogue.memory, out, columns
        self._length, self._strip = out.max_length(), SWIZZLE_BYTES // out.dtype.itemsize
        length, sector, pitch = self._length, 2 * self._length, len(self._memory) // FRAGMENT_ROWS

        def shift(row: jax.Array) -> jax.Array:
            return where(row < rows, start_of(row) & (sector - 1), 0)

        def vectors(row: jax.Array, vector: jax.Array) -> _Vectors:
            # All rows start within one vector of shared memory, or their banks would conflict more.
            place = row * pitch + length - (shift(row) & length) + vector * length
            sector_column = where(row < rows, (vector * length & -sector) - shift(row), _OUTSIDE)
            return _Vectors(place, start_of(row) - shift(row) + vector * length, sector_column)

        def are_joined(a: jax.Array, b: jax.Array) -> jax.Array:
            exist = (jnp.minimum(a, b) >= 0) & (jnp.maximum(a, b) < jnp.minimum(rows, FRAGMENT_ROWS))
            return exist & (start_of(a) + columns == start_of(b)) & (columns >= sector)

        row = row_iota(_FIRST_COLUMNS)
        self._first_columns = row * pitch + length + (shift(row) & (length - 1)) + column_iota(_FIRST_COLUMNS)
        self._body = vectors(*strided_grid_by_warp(self._strip // length))
        # Two threads take a row's first sector, its head, and its last, its tail.
        row, half = strided_grid_by_warp(2)
        before, after = neighbours(row)
        self._ends, self._half = vectors(row, half), half * length
        self._overhangs = shift(row) > self._half
        self._joins_before, self._joins_after = are_joined(before, row), are_joined(row, after)
        # A head waits for the tail of the row before in the outermost vectors of its own row.
        kept_by = row, where(self._joins_after, after, row)
        self._own_head, self._next_head = (x * pitch + half * (pitch - length) for x in kept_by)
        self._sync_neighbours = sync_warp if neighbours is _within_warp else sync_threads
        self._has_odd_row = warp_max(shift(row) & 1) != 0

    def write(self, first: Index, fragment: jax.Array) -> None:
        """Store a fragment at column ``first``. Every fragment but the last must be whole strips wide."""
        for number, part in enumerate(split_columns(fragment, self._strip)):
            self._write_strip(first + number * self._strip, part)

    def _load(self, place: jax.Array) -> jax.Array:
        return self._memory.load(place, length=self._length)

    def _write_strip(self, first: Index, part: jax.Array) -> None:
        def stage(length: int) -> None:
            self._memory.store(extend_columns(self._first_columns, part.shape[1], 1), value=part, length=length)

        body, place, length, remaining = self._body, self._ends.place, self._length, self._columns - first
        stage(1) if length == 1 else lax.cond(self._has_odd_row, lambda: stage(1), lambda: stage(2))
        sync_warp()
        is_whole = (body.sector_column >= -first) & (body.sector_column <= remaining - 2 * length)
        self._out.store(body.target + first, value=self._load(body.place), mask=is_whole, length=length)
        goes_on = self._overhangs & (remaining > self._strip)
        overhang = self._memory.load(place + self._strip, mask=goes_on, length=length)
        pl.when(first == 0)(self._write_heads)
        pl.when((remaining > 0) & (remaining <= self._strip))(functools.partial(self._write_tails, first))
        sync_warp()
        self._memory.store(place, value=overhang, mask=goes_on, length=length)
        sync_warp()

    def _write_heads(self) -> None:
        ends, length = self._ends, self._length
        head, column = self._load(ends.place), ends.sector_column + self._half
        is_alone = (ends.sector_column < 0) & ~self._joins_before
        self._out.store(ends.target, value=head, mask=is_alone, length=length, part=(-column, self._columns - column))
        sync_warp()
        self._memory.store(self._own_head, value=head, length=length)

    def _write_tails(self, first: Index) -> None:
        ends, length = self._ends, self._length
        end = self._columns - ends.sector_column  # counted from the row's first sector
        sector = end & (-2 * length)
        has_tail, own = (ends.sector_column != _OUTSIDE) & (sector != end), end - sector - self._half
        tail = self._load(ends.place + where(has_tail, sector - first, 0))
        self._sync_neighbours()
        tail = jnp.where(element_iota(tail.shape) < broadcast(own, length), tail, self._load(self._next_head))
        self._sync_neighbours()
        part = -(ends.sector_column + sector + self._half), where(self._joins_after, length, own)
        self._out.store(ends.target + sector, value=tail, mask=has_tail, length=length, part=part)
