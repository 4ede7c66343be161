"""Windows whose rows start at any element, on their way to or from the registers.

In shared memory each row is shifted as it is in its array, so that all but its ends move in aligned vectors.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from apitensor.pallas.arithmetic import Index
from apitensor.pallas.mosaic.assembly import THREADS
from apitensor.pallas.mosaic.memory import Buffer, Shared, synchronise_warp
from apitensor.pallas.mosaic.registers import (
    FRAGMENT_ROWS,
    STRIP,
    VECTOR_BYTES,
    column_numbers,
    cut,
    lanes,
    lanes_over,
    lanes_over_own_rows,
    row_numbers,
    where,
)
from apitensor.pallas.mosaic.tiles import STRIP_BYTES, Rows, static


class Window(NamedTuple):
    """Part of a matrix that lies in a flat array. It may reach past the patch that takes it."""

    first: jax.Array
    stride: jax.Array
    rows: jax.Array
    columns: jax.Array

    def start_of(self, row: jax.Array) -> jax.Array:
        return self.first + row * self.stride


def _pitch(columns: int, dtype: jnp.dtype) -> int:
    """Room for the shift, which also spreads the rows over the banks."""
    return columns + VECTOR_BYTES // dtype.itemsize


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Patches:
    """Scratch memory that takes ``rows`` × ``columns`` of a `Window` into each of its slots."""

    memory: Any
    slots: int = static()
    rows: int = static()
    columns: int = static()

    @classmethod
    def of(cls, source: Any, *, slots: int, rows: int, columns: int) -> "Patches":
        return cls(Shared((slots * rows * _pitch(columns, source.dtype),), source.dtype), slots, rows, columns)

    def _row_start(self, slot: Index, row: jax.Array) -> jax.Array:
        return (slot * self.rows + row) * _pitch(self.columns, self.memory.dtype)

    def fetch(self, slot: Index, source: Buffer, window: Window) -> None:
        """Start to copy. What lies outside the window will be 0."""
        length, columns = source.longest(), jnp.minimum(window.columns, self.columns)

        def copy(row: jax.Array, place: Any, mask: jax.Array | None = None) -> None:
            start = window.start_of(row)
            at = (start & -length) + place
            count = where(row < window.rows, jnp.clip(start + columns - at, 0, length), 0)
            self.memory.copy(self._row_start(slot, row) + place, source, at, count=count, length=length, mask=mask)

        row, vector = lanes_over(self.rows, self.columns // length)
        copy(row, vector * length)
        if length > 1:  # The shift pushes the end of each row into one more vector.
            row = lanes(max(self.rows, THREADS))
            copy(row, self.columns, row < self.rows)

    def read(self, slot: Index, source: Buffer, window: Window, *, transposed: bool = False) -> jax.Array:
        """What was fetched, as a fragment."""
        shape = (self.columns, self.rows) if transposed else (self.rows, self.columns)
        row, column = (row_numbers(shape), column_numbers(shape))[:: -1 if transposed else 1]
        # The shifts repeat every eight rows, so those of one strip serve for all.
        shifts = [window.start_of(row[:, :STRIP]) & (source.longest() - 1)] * (shape[1] // STRIP)
        return self.memory.load(self._row_start(slot, row) + jnp.concatenate(shifts, axis=1) + column)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Outbox:
    """Scratch memory through which fragments are stored. Each warp has its own rows, so no warp waits for another."""

    memory: Any

    @classmethod
    def of(cls, result: Any) -> "Outbox":
        pitch = _pitch(STRIP_BYTES // result.dtype.itemsize, result.dtype)
        return cls(Shared((FRAGMENT_ROWS, pitch), result.dtype))

    def store_window(self, out: Buffer, window: Window, fragment: jax.Array) -> None:
        def locate(row: jax.Array, column: Any) -> tuple[jax.Array, ...]:
            return (window.start_of(row) + column,)

        self._store(out, locate, window.rows, window.columns, fragment, is_aligned=False)

    def store_rows(self, out: Buffer, rows: Rows, count: Index, piece: Index, fragment: jax.Array) -> None:
        """``count`` rows of a matrix, and of those a piece as wide as the fragment."""
        first = piece * fragment.shape[1]

        def locate(row: jax.Array, column: Any) -> tuple[jax.Array, ...]:
            return rows(row) if callable(rows) else rows + row, first + column

        is_aligned = out.longest(out.shape[1]) == out.longest()
        self._store(out, locate, count, out.shape[1] - first, fragment, is_aligned)

    def _store(
        self, out: Buffer, locate: Callable[..., Any], rows: Index, columns: Any, fragment: jax.Array, is_aligned: bool
    ) -> None:
        width = min(fragment.shape[1], STRIP_BYTES // out.dtype.itemsize)
        for top in range(0, len(fragment), FRAGMENT_ROWS):
            for index, part in enumerate(cut(fragment[top : top + FRAGMENT_ROWS], width)):

                def moved(row: jax.Array, column: Any, top: int = top, left: int = index * width) -> Any:
                    return locate(row + top, column + left)

                real = rows - top, jnp.clip(columns - index * width, 0, width)
                self._store_part(out, moved, *real, part, is_aligned or out.longest() == 1)

    def _store_part(
        self, out: Buffer, locate: Callable[..., Any], rows: Index, columns: Any, part: Any, is_aligned: bool
    ) -> None:
        length = out.longest()

        def shift(row: jax.Array) -> Any:
            *leading, last = locate(row, 0)
            return 0 if is_aligned else (last + sum(x * (out.shape[1] % length) for x in leading)) & (length - 1)

        def move(row: jax.Array, column: jax.Array, mask: jax.Array, length: int) -> None:
            mask &= row < rows
            value = self.memory.load(row, shift(row) + column, length=length)
            out.store(*locate(row, column), value=value, mask=mask, length=length)

        row = row_numbers(part.shape)
        self.memory.store(row, shift(row) + column_numbers(part.shape), value=part, length=2 if is_aligned else 1)
        synchronise_warp()
        row, vector = lanes_over_own_rows(part.shape[1] // length)
        column = (-shift(row) & (length - 1)) + vector * length
        move(row, column, column + length <= columns, length)
        if not is_aligned:
            row, lane = lanes_over_own_rows(2 * length)
            head = -shift(row) & (length - 1)
            column = where(lane < length, lane, head + ((columns - head) & -length) + lane - length)
            move(row, column, (column < columns) & ((lane < length) == (column < head)), 1)
        synchronise_warp()
