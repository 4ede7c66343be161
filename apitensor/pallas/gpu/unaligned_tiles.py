"""Windows whose rows start at any element, on their way to the registers.

In shared memory each row is shifted as it is in its array, so that all but its ends move in aligned vectors.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from apitensor._arithmetic import Index
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.buffer import Buffer, Shared
from apitensor.pallas.gpu.ptx.registers import (
    MMA_N,
    VECTOR_BYTES,
    column_iota,
    extend_columns,
    row_iota,
    strided_grid,
    strided_iota,
    where,
)
from apitensor.pallas.gpu.ptx.tiles import static


class Submatrix(NamedTuple):
    """Part of a matrix that lies in a flat array. It may reach past the patch that takes it."""

    first: jax.Array
    stride: jax.Array
    rows: jax.Array
    columns: jax.Array

    def start_of(self, row: jax.Array) -> jax.Array:
        return self.first + row * self.stride


def pitch_of(columns: int, dtype: jnp.dtype) -> int:
    """Room for the shift, which also spreads the rows over the banks."""
    return columns + VECTOR_BYTES // dtype.itemsize


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UnalignedTiles:
    """Scratch memory that takes ``rows`` × ``columns`` of a `Submatrix` into each of its slots."""

    memory: Any
    stages: int = static()
    rows: int = static()
    columns: int = static()

    @classmethod
    def of(cls, source: Any, *, stages: int, rows: int, columns: int) -> "UnalignedTiles":
        return cls(Shared((stages * rows * pitch_of(columns, source.dtype),), source.dtype), stages, rows, columns)

    def _row_start(self, stage: Index, row: jax.Array) -> jax.Array:
        return (stage * self.rows + row) * pitch_of(self.columns, self.memory.dtype)

    def fetch(self, stage: Index, source: Buffer, window: Submatrix, down: Index = 0, right: Index = 0) -> None:
        """Start to copy, from a row and a column that are multiples of 8. What lies outside the window will be 0."""
        length, distance = source.max_length(), down * window.stride + right
        rows, columns = window.rows - down, jnp.minimum(window.columns - right, self.columns)

        def copy(row: jax.Array, place: Any, mask: jax.Array | None = None) -> None:
            column = place - (window.start_of(row) & (length - 1))
            count = where(row < rows, jnp.clip(columns - column, 0, length), 0)
            at = window.start_of(row) + column + distance
            self.memory.copy(self._row_start(stage, row) + place, source, at, count=count, length=length, mask=mask)

        row, vector = strided_grid(self.rows, self.columns // length)
        copy(row, vector * length)
        if length > 1:  # The shift pushes the end of each row into one more vector.
            row = strided_iota(max(self.rows, THREADS))
            copy(row, self.columns, row < self.rows)

    def read(self, stage: Index, source: Buffer, window: Submatrix, *, transposed: bool = False) -> jax.Array:
        """What was fetched, as a fragment."""
        shape = (self.columns, self.rows) if transposed else (self.rows, self.columns)
        row, column = (row_iota((shape[0], MMA_N)), column_iota((shape[0], MMA_N)))[:: -1 if transposed else 1]
        # The shifts repeat every eight rows, so those of one strip serve for all.
        first = self._row_start(stage, row) + (window.start_of(row) & (source.max_length() - 1)) + column
        return self.memory.load(
            extend_columns(first, shape[1], pitch_of(self.columns, source.dtype) if transposed else 1)
        )
