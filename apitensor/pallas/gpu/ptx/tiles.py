"""Rows of an array in shared memory, as products read them, and a ring that fetches them ahead of their use.

A tile is cut into strips of 128 bytes, within which the 16-byte vectors of row r are permuted by r modulo 8.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from apitensor._arithmetic import Index, ceil_div, div_rem, round_up
from apitensor.pallas.gpu.devices import current_gpu, interpreting
from apitensor.pallas.gpu.ptx.assembly import constants
from apitensor.pallas.gpu.ptx.buffer import Barriers, Buffer, Shared
from apitensor.pallas.gpu.ptx.registers import VECTOR_BYTES, column_iota, row_iota, strided_grid, where

SWIZZLE_BYTES = 128
MMA_K = 16  # A product takes a multiple of this along the axis that it sums.

# The row of an array for each row of a tile, or the first of consecutive ones.
Rows = Index | Callable[[jax.Array], jax.Array]


def static(**options: Any) -> Any:
    """For a field of scratch memory that `launch` leaves as it is."""
    return dataclasses.field(metadata={"static": True}, **options)


def repeat(count: int, step: Callable[[Any], None]) -> None:
    step(0) if count == 1 else pl.loop(0, count)(step)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiles:
    """Scratch memory with a tile of ``rows`` × ``width`` in each of its slots."""

    memory: Any
    barriers: Any  # None unless TMA fills it
    stages: int = static()
    rows: int = static()
    width: int = static()

    @classmethod
    def of(cls, *sources: Any, stages: int, rows: int, width: int, may_overrun: bool = False) -> "Tiles":
        """With ``may_overrun``, only whole consecutive rows are fetched, and those past the count may hold anything."""
        dtype = sources[0].dtype
        strip = SWIZZLE_BYTES // dtype.itemsize
        strips = ceil_div(width, strip)
        suits_tma = all(
            len(x) >= rows and x.shape[1] >= strip and x.shape[1] * dtype.itemsize % VECTOR_BYTES == 0 for x in sources
        )
        barriers = Barriers(stages, strips) if may_overrun and suits_tma and current_gpu().is_hopper else None
        return cls(Shared((stages, strips, rows, strip), dtype, True), barriers, stages, rows, round_up(width, MMA_K))

    @property
    def strip(self) -> int:
        return SWIZZLE_BYTES // self.memory.dtype.itemsize

    @property
    def strips(self) -> int:
        return ceil_div(self.width, self.strip)

    def __getitem__(self, stage: Index) -> "Tile":
        return Tile(self, stage, self.width)

    def position(self, stage: Index, row: Any, column: Any) -> jax.Array:
        strip, within = div_rem(column, self.strip)
        swizzled = within ^ ((row & 7) * (VECTOR_BYTES // self.memory.dtype.itemsize))
        return ((stage * self.strips + strip) * self.rows + row) * self.strip + swizzled

    def fetch(
        self,
        stage: Index,
        source: Buffer,
        rows: Rows,
        count: Index,
        piece: Index = 0,
        *,
        piece_width: int | None = None,
    ) -> None:
        """Start to copy ``count`` rows, and of those a piece as wide as a tile, or ``piece_width``. The rest is 0."""
        if self.barriers is not None:
            assert not callable(rows)
            if not interpreting():
                return self._fetch_by_tma(stage, source, rows, piece * self.width)
            count = len(source) - rows
        width = piece_width or self.width
        first, length = piece * width, source.max_length(source.shape[1], width)
        is_whole = source.shape[1] % width == 0 and width == self.strips * self.strip
        end = None if is_whole else jnp.minimum(width, source.shape[1] - first)
        # Short vectors are so many that they go in a loop.
        together = self.rows if length * source.dtype.itemsize >= 8 else MMA_K

        def copy_rows(group: Index) -> None:
            row, vector = strided_grid(together, self.strip // length)
            row += group * together
            at, filled = rows(row) if callable(rows) else rows + row, where(row < count, length, 0)
            for strip in range(self.strips):
                column = vector * length + strip * self.strip
                inside = filled if end is None else where(column < end, filled, 0)
                to = self.position(stage, row, vector * length) + strip * self.rows * self.strip
                self.memory.copy(to, source, at, first + column, count=inside, length=length)

        repeat(self.rows // together, copy_rows)

    def _fetch_by_tma(self, stage: Index, source: Any, row: Index, column: Index) -> None:
        for strip in range(self.strips):
            # What lies outside the array comes as zeros. Pallas allows that only for a start that it does not know.
            columns = pl.ds(pl.multiple_of(column + constants([strip * self.strip], ()), MMA_K), self.strip)
            window = source.ref.at[source.member, pl.ds(row, self.rows), columns]
            plgpu.copy_gmem_to_smem(window, self.memory.ref.at[stage, strip], self.barriers.at[stage])

    def wait_for_tma(self, stage: Index) -> None:
        if not interpreting():
            plgpu.barrier_wait(self.barriers.at[stage])


class Tile(NamedTuple):
    tiles: Tiles
    stage: Index
    width: int
    is_transposed: bool = False

    @property
    def T(self) -> "Tile":
        return self._replace(is_transposed=not self.is_transposed)

    @property
    def shape(self) -> tuple[int, int]:
        rows, width = self.tiles.rows, self.width
        return (width, rows) if self.is_transposed else (rows, width)

    @property
    def dtype(self) -> jnp.dtype:
        return self.tiles.memory.dtype

    def cut_to(self, width: int) -> "Tile":
        return self._replace(width=round_up(width, MMA_K))

    def position(self, row: Any, column: Any) -> jax.Array:
        return self.tiles.position(self.stage, *((column, row) if self.is_transposed else (row, column)))

    def read(self) -> jax.Array:
        """As a fragment."""
        positions = self.position(row_iota(self.shape), column_iota(self.shape))
        return self.tiles.memory.load(positions, length=1 if self.is_transposed else 2)
