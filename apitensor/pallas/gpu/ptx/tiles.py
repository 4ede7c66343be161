"""Tiles in shared memory, in the swizzled layout that the tensor cores read, filled from any rows of an array.

Pallas's copies into tiled shared memory start at a multiple of 8 rows, and cannot gather rows or stop at a traced
count. TMA also needs a row stride that is a multiple of 16 bytes. The sequences of a ragged batch start anywhere.

A tile is cut into strips of 128 bytes. Within a strip, the 16-byte vectors of row r are permuted by r modulo 8.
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
from apitensor.pallas.gpu.ptx.assembly import batched, braced, constants, inline_ptx
from apitensor.pallas.gpu.ptx.buffer import Barriers, Buffer, Shared
from apitensor.pallas.gpu.ptx.registers import (
    FRAGMENT_ROWS,
    VECTOR_BYTES,
    WARP,
    column_iota,
    row_iota,
    strided_grid,
    thread_index,
    where,
)

SWIZZLE_BYTES = 128
MMA_K = 16  # The summed axis of a matmul is a multiple of this.

# Which rows of an array a tile holds: the first of consecutive ones, or a function from the tile's row to the array's.
Rows = Index | Callable[[jax.Array], jax.Array]


def row_at(rows: Rows, row: jax.Array) -> jax.Array:
    return rows(row) if callable(rows) else rows + row


def static() -> Any:
    """Marks a field of a scratch dataclass that is no memory, so that `launch` passes it on as it is."""
    return dataclasses.field(metadata={"static": True})


def repeat(count: int, step: Callable[[Any], None]) -> None:
    """Run ``step`` in a loop, or with the constant 0 if there is only one turn."""
    step(0) if count == 1 else pl.loop(0, count)(step)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiles:
    """Scratch memory with one tile of ``rows`` × ``width`` for each stage of a pipeline."""

    memory: Any
    barriers: Any  # one for each stage if TMA fills the tiles, or else None
    stages: int = static()
    rows: int = static()
    width: int = static()

    @classmethod
    def of(cls, *sources: Any, stages: int, rows: int, width: int, may_overrun: bool = False) -> "Tiles":
        """Ask for tiles that can be filled from any of ``sources``.

        ``may_overrun`` allows TMA. The caller then fetches only consecutive rows, and ignores those past its count.
        """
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
        """Where an element lies in `memory`, after the swizzle."""
        strip, within = div_rem(column, self.strip)
        swizzled = within ^ ((row & 7) * (VECTOR_BYTES // self.memory.dtype.itemsize))
        return ((stage * self.strips + strip) * self.rows + row) * self.strip + swizzled

    def fetch(
        self, stage: Index, source: Buffer, rows: Rows, count: Index, piece: Index = 0, piece_width: int | None = None
    ) -> None:
        """Start to copy ``count`` rows of ``source`` into a stage, and zeros where there is no such row or column.

        Of each row it takes the ``piece``-th run of ``piece_width`` columns, which is the tile's width by default.
        """
        if self.barriers is not None:
            assert not callable(rows)
            if not interpreting():
                return self._fetch_by_tma(stage, source, rows, piece * self.width)
            count = len(source) - rows  # The twin overruns the count, as TMA does.
        width = piece_width or self.width
        first, length = piece * width, source.max_length(source.shape[1], width)
        is_whole = source.shape[1] % width == 0 and width == self.strips * self.strip
        end = None if is_whole else jnp.minimum(width, source.shape[1] - first)
        # Short vectors take too many instructions to unroll, so their rows are copied in a loop.
        rows_at_once = self.rows if length * source.dtype.itemsize >= 8 else MMA_K

        def copy_rows(group: Index) -> None:
            row, vector = strided_grid(rows_at_once, self.strip // length)
            row += group * rows_at_once
            at, filled = row_at(rows, row), where(row < count, length, 0)
            for strip in range(self.strips):
                column = vector * length + strip * self.strip
                inside = filled if end is None else where(column < end, filled, 0)
                to = self.position(stage, row, vector * length) + strip * self.rows * self.strip
                self.memory.copy(to, source, at, first + column, count=inside, length=length)

        repeat(self.rows // rows_at_once, copy_rows)

    def _fetch_by_tma(self, stage: Index, source: Any, row: Index, column: Index) -> None:
        for strip in range(self.strips):
            # TMA gives zeros outside the array. Pallas refuses a static slice that leaves it, so the start is hidden.
            columns = pl.ds(pl.multiple_of(column + constants([strip * self.strip], ()), MMA_K), self.strip)
            window = source.ref.at[source.member, pl.ds(row, self.rows), columns]
            plgpu.copy_gmem_to_smem(window, self.memory.ref.at[stage, strip], self.barriers.at[stage])

    def wait_for_tma(self, stage: Index) -> None:
        if not interpreting():
            plgpu.barrier_wait(self.barriers.at[stage])


class Tile(NamedTuple):
    """One stage of `Tiles`, as an operand of `matmul`."""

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
        """Load the tile into registers, as a fragment."""
        if self.dtype.itemsize == 2 and self.tiles.rows == FRAGMENT_ROWS and not (self.is_transposed or interpreting()):
            return self._read_by_ldmatrix()
        positions = self.position(row_iota(self.shape), column_iota(self.shape))
        return self.tiles.memory.load(positions, length=1 if self.is_transposed else 2)

    def _read_by_ldmatrix(self) -> jax.Array:
        """Each lane points to a row of one of four 8 × 8 matrices."""

        def text(words: list[str], start: list[str]) -> str:
            lines = [".reg .b32 at;"]
            for number, part in enumerate(batched(words, 4)):
                strip, within = divmod(2 * MMA_K * number, SWIZZLE_BYTES)
                address = f"[at+{strip * self.tiles.rows * SWIZZLE_BYTES}]"
                lines += [
                    f"xor.b32 at, {start[0]}, {within};",
                    f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {braced(part)}, {address};",
                ]
            return " ".join(lines)

        warp, lane = div_rem(thread_index(), WARP)
        start = self.tiles.memory.address(self.position(warp * 16 + (lane & 15), (lane >> 4) * 8))
        return inline_ptx(text, [start], [jax.ShapeDtypeStruct(self.shape, self.dtype)])[0]
