"""Tiles of a 16-bit matrix in shared memory. A tile may start at any row, and may pass the matrix's end.

A tile lies in strips of up to 64 columns. Pallas starts a copy into tiled memory only at a multiple of 8 rows, but a
strip has the same bytes whether it is tiled or not. So copies go through one view of it, and matmuls through another.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from apitensor._arithmetic import Index
from apitensor._compat import ref_union
from apitensor.pallas.gpu.devices import current_gpu, interpreting
from apitensor.pallas.gpu.ptx import clipped_copies

WARPGROUP_ROWS = 64  # of an accumulator
ACC_LAYOUT = plgpu.Layout.WGMMA
ROW_LAYOUT, COLUMN_LAYOUT = ACC_LAYOUT.reduce(1), ACC_LAYOUT.reduce(0)  # of a value for each row; for each column


def full(shape: tuple[int, ...], value: float) -> jax.Array:
    """An accumulator, or a value for each of its rows."""
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), ACC_LAYOUT if len(shape) == 2 else ROW_LAYOUT)


def in_each_column(per_row: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(per_row, like.shape, [0])


def in_each_row(per_column: jax.Array, like: jax.Array) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_column, like.shape, [1]), ACC_LAYOUT)


def strip_width(width: int) -> int:
    return math.gcd(width, 64)


def allocate_tiles(count: int, rows: int, width: int, dtype: Any) -> Any:
    """Scratch memory for `Tile.at`. ``width`` is a multiple of 16. Float32 can be loaded and multiplied too."""
    size = jnp.dtype(dtype).itemsize
    strip = strip_width(width * size // 2) * 2 // size
    shape, swizzle = (count, width // strip, rows, strip), plgpu.SwizzleTransform(size * strip)  # type: ignore[abstract]
    tiling = plgpu.TilingTransform((8, strip))  # type: ignore[abstract]
    views = [plgpu.SMEM(shape, dtype, transforms=transforms) for transforms in [(swizzle,), (tiling, swizzle)]]
    return views[1] if interpreting() else ref_union(*views)  # The interpreter takes two views for a mistake.


def allocate_copy_barriers(count: int, tiles: int, width: int) -> Any:
    """Each waits for the copies of so many tiles. None where copies take no barrier."""
    arrivals = tiles * width // strip_width(width)
    return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count) if current_gpu().is_hopper else None


class Window(NamedTuple):
    """The first element of a tile in global memory. ``column`` is a multiple of 8."""

    matrix: Any
    row: jax.Array
    column: jax.Array


class Tile(NamedTuple):
    """Both views have the shape ``[strips, rows, columns of a strip]``."""

    untiled: Any
    tiled: Any

    @classmethod
    def at(cls, tiles: Any, index: Index) -> "Tile":
        return cls(*(view.at[index] for view in ([tiles] * 2 if interpreting() else tiles)))

    @property
    def strips(self) -> list[Any]:
        return [self.tiled.at[strip] for strip in range(self.tiled.shape[0])]

    def some_strips(self, first: Index, count: int) -> "Tile":
        return Tile(*(view.at[pl.ds(first, count)] for view in self))

    def _in_global_memory(self, window: Window) -> list[Any]:
        strips, rows, columns = self.untiled.shape
        starts = (pl.multiple_of(window.column + strip * columns, 8) for strip in range(strips))
        return [window.matrix.at[pl.ds(window.row, rows), pl.ds(start, columns)] for start in starts]

    def start_load(self, source: Window, barriers: Any, index: Index) -> None:
        """Rows past the end of the source come as zeros. Wait with `wait_for_loads`."""
        if barriers is None:
            return clipped_copies.start_load(self.untiled, *source)
        for strip, part in enumerate(self._in_global_memory(source)):
            plgpu.copy_gmem_to_smem(part, self.untiled.at[strip], barriers.at[index])

    def start_store(self, values: jax.Array, target: Window) -> None:
        """Rows past the end of the target are dropped. The tile is busy until `wait_for_stores`."""
        values, columns = values.astype(self.tiled.dtype), self.tiled.shape[2]
        if not current_gpu().is_hopper:
            return clipped_copies.store(values, *target)
        for number, strip in enumerate(self.strips):
            strip[...] = values[:, number * columns : (number + 1) * columns]
        plgpu.commit_smem()
        for number, part in enumerate(self._in_global_memory(target)):
            plgpu.copy_smem_to_gmem(self.untiled.at[number], part)

    def update(self, function: Callable[[jax.Array], jax.Array]) -> None:
        """Apply an elementwise function in place. It is slow, since it keeps to few registers."""

        @pl.loop(0, self.tiled.shape[0])
        def _(number: jax.Array) -> None:
            strip = self.tiled.at[number]
            layout = plgpu.Layout.SMEM_GMEM_COPY(strip.shape, strip.dtype, swizzle=2 * strip.shape[1])
            strip[...] = function(plgpu.load(strip, layout=layout))

        if current_gpu().is_hopper:
            plgpu.commit_smem()


def commit_loads() -> None:
    """Close a group of loads. Where loads take no barrier, groups finish in order and are awaited by their count."""
    if not current_gpu().is_hopper:
        clipped_copies.commit_copies()


def wait_for_loads(barriers: Any, index: Index, *, later_groups: int) -> None:
    if barriers is None:
        clipped_copies.wait_for_copies(later_groups)
    else:
        plgpu.barrier_wait(barriers.at[index])


def wait_for_stores() -> None:
    if current_gpu().is_hopper:
        plgpu.wait_smem_to_gmem(0)
