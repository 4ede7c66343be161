"""Tiles of a matrix whose rows start at any element, on their way through shared memory into registers.

Each row keeps, in shared memory, the misalignment that it has in its array. So it is copied in aligned vectors, and
the shift is undone when it is read. `Epilogue` does the reverse.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from apitensor._arithmetic import Index, all_of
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
)
from apitensor.pallas.gpu.ptx.tiles import static


class Submatrix(NamedTuple):
    """Part of a matrix that lies in a flat array. It may be larger than the tile that is fetched from it."""

    first: jax.Array
    stride: jax.Array
    rows: jax.Array
    columns: jax.Array

    def start_of(self, row: jax.Array) -> jax.Array:
        return self.first + row * self.stride


def pitch_of(columns: int, dtype: jnp.dtype) -> int:
    """The row stride in shared memory. One more vector makes room for the shift, and avoids bank conflicts."""
    return columns + VECTOR_BYTES // dtype.itemsize


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UnalignedTiles:
    """Scratch memory with ``rows`` × ``columns`` of a `Submatrix` for each stage of a pipeline."""

    memory: Any
    stages: int = static()
    rows: int = static()
    columns: int = static()

    @classmethod
    def of(cls, source: Any, *, stages: int, rows: int, columns: int) -> "UnalignedTiles":
        return cls(Shared((stages * rows * pitch_of(columns, source.dtype),), source.dtype), stages, rows, columns)

    def _row_start(self, stage: Index, row: jax.Array) -> jax.Array:
        return stage * (len(self.memory) // self.stages) + row * pitch_of(self.columns, self.memory.dtype)

    def fetch(self, stage: Index, source: Buffer, matrix: Submatrix, down: Index = 0, right: Index = 0) -> None:
        """Start to copy the tile at row ``down`` and column ``right``, both multiples of 8. Past the matrix it is 0."""
        length, distance = source.max_length(), down * matrix.stride + right
        rows, columns = matrix.rows - down, jnp.minimum(matrix.columns - right, self.columns)

        def copy(row: jax.Array, place: Any, mask: jax.Array | None = None) -> None:
            # The shifts repeat. Written so, the compiler finds that a thread's rows share their column and count.
            column = place - (matrix.start_of(row & (length - 1)) & (length - 1))
            to, at = self._row_start(stage, row) + place, row * matrix.stride + (matrix.first + distance + column)
            count, exists = jnp.minimum(columns - column, length), (row < rows) & (column < columns)
            self.memory.copy(to, source, at, count=count, length=length, mask=all_of(exists, mask))
            self.memory.store(to, value=0, length=length, mask=all_of(~exists, mask))

        row, vector = strided_grid(self.rows, self.columns // length)
        copy(row, vector * length)
        if length > 1:  # The shift pushes the end of each row into one more vector.
            row = strided_iota(max(self.rows, THREADS))
            copy(row, self.columns, row < self.rows)

    def read(self, stage: Index, source: Buffer, matrix: Submatrix, *, transposed: bool = False) -> jax.Array:
        """Load a fetched tile into registers, as a fragment."""
        shape = (self.columns, self.rows) if transposed else (self.rows, self.columns)
        row, column = (row_iota((shape[0], MMA_N)), column_iota((shape[0], MMA_N)))[:: -1 if transposed else 1]
        # The shifts repeat every 8 rows, so the positions of the fragment's first 8 columns give all the others.
        first = self._row_start(stage, row) + (matrix.start_of(row) & (source.max_length() - 1)) + column
        stride = pitch_of(self.columns, source.dtype) if transposed else 1
        return self.memory.load(extend_columns(first, shape[1], stride))
