"""An elementwise function of windows, written into a window.

A block owns a tile of a few rows of the destination. It reads the same tile of each source and writes once, so memory
traffic limits the speed, provided that threads move 16 bytes at a time, which needs aligned addresses. So each row's
tiles are laid on the destination's alignment, whatever its start. A source that is aligned otherwise is read as two
aligned vectors, the second mostly from cache, and shifted in registers. Only the tiles at the ends of a row, and
windows whose rows are not contiguous, go element by element.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from apitensor._array.dtypes import DType, int64, missing_value
from apitensor._formula.scalar_function import ScalarFunction
from apitensor.pallas.arithmetic import all_of, ceil_div, power_of_two_from
from apitensor.pallas.elementwise import convert
from apitensor.pallas.slices.layout import Address, Layout, known_shift, lay_out
from apitensor.pallas.slices.windows import Plan, bounds, first_position, position_dtype, whole
from apitensor.pallas.triton.launch import Buffer, launch
from apitensor.pallas.triton.maths import evaluate
from apitensor.pallas.triton.tiles import (
    VECTOR_BYTES,
    divide,
    join_lanes,
    split_lanes,
    tile_width,
    unravel,
    warps_for,
)


class Tuning(NamedTuple):
    vectors: int  # in a tile
    widest: int  # vectors in one row of it


# Tuned on an H200, on the benchmark's windows.
_ALIGNED = Tuning(256, 128)
_SHIFTING = Tuning(128, 32)  # One vector for each thread keeps the registers few.
_UNALIGNED_FILL = Tuning(256, 32)  # Smaller blocks would finish faster than the GPU can start them.


def apply(*operands: jax.Array, plan: Plan, function: ScalarFunction, dtype: DType, interpret: bool) -> jax.Array:
    arrays, starts = operands[: plan.arrays], operands[plan.arrays :]
    compute = functools.partial(evaluate, function, interpret=interpret)
    if plan.overlaps:
        # Blocks run in any order, so the result waits in an array of its own until every source has been read.
        result = _launch(plan._replace(target=None), compute, arrays, starts, dtype, interpret)
        # The sources stay in the plan, unread, since an element is skipped if one of them is outside its array.
        plan = plan._replace(arrays=plan.arrays + 1, sources=(*plan.sources, whole(plan.arrays, plan.shape)))
        return _launch(plan, None, (*arrays, result), starts, dtype, interpret)
    return _launch(plan, compute, arrays, starts, dtype, interpret)


def _launch(
    plan: Plan,
    compute: Callable[..., jax.Array] | None,
    arrays: Sequence[jax.Array],
    starts: Sequence[jax.Array],
    dtype: DType,
    interpret: bool,
) -> jax.Array:
    """Without ``compute``, the last source is copied."""
    in_place = plan.target is not None
    result = jax.ShapeDtypeStruct(arrays[0].shape if in_place else plan.shape, dtype)
    target = plan.target or whole(plan.arrays, plan.shape)
    accessed: list[Any] = [*arrays, result]
    layout = lay_out(plan, (*plan.sources, target), [x.shape for x in accessed])
    if compute is None:
        layout, compute = layout._replace(addresses=layout.addresses[-2:]), lambda x: x
    tiling = _Tiling(layout, [x.dtype for x in accessed], bounded=_is_bounded(plan, layout.axes[-1]))
    index_dtype = position_dtype(plan, arrays)

    def kernel(buffers: list[Buffer], start_buffers: list[Buffer], out: Buffer) -> None:
        buffers = [out, *buffers[1:]] if in_place else [*buffers, out]
        positions = [buffer.load(0) for buffer in start_buffers]
        tile = _Tile(plan, layout, tiling, [x.shape for x in arrays], positions, index_dtype)

        def run(by_vectors: bool) -> None:
            exists, inside = tile.masks(by_vectors)
            *sources, destination = layout.addresses
            values = [tile.load(buffers[x.array], x, inside, by_vectors) for x in sources]
            value = convert(compute(*values), dtype)
            if not in_place and plan.may_leave:
                value = jnp.where(inside, value, missing_value(dtype))
            out.store(tile.destination(destination, by_vectors), value=value, mask=inside if in_place else exists)

        if tiling.has_edges:
            lax.cond(tile.is_interior(), lambda: run(True), lambda: run(False))
        else:
            run(tiling.lanes > 1)

    with jax.enable_x64(jax.enable_x64.value or index_dtype == int64):
        return launch(
            "slices_apply",
            kernel,
            ([x.reshape(-1) for x in arrays], [x.reshape(1) for x in starts]),
            jax.ShapeDtypeStruct((result.size,), dtype),
            blocks=tiling.row_tiles * tiling.column_tiles,
            interpret=interpret,
            warps=tiling.warps,
            aliases={0: 0} if in_place else None,
        ).reshape(result.shape)


def _is_bounded(plan: Plan, axis: int) -> bool:
    return any(run.may_leave and run.along == axis for window in plan.placements for run in window.runs)


class _Tiling:
    """How the space is cut up, and what is known beforehand about each tile."""

    def __init__(self, layout: Layout, dtypes: Sequence[DType], bounded: bool) -> None:
        *sources, destination = layout.addresses
        rows, columns = math.prod(layout.shape[:-1]), layout.shape[-1]
        itemsize = max(dtypes[x.array].itemsize for x in layout.addresses if x.strides[-1] or x is destination)
        lanes = VECTOR_BYTES // itemsize
        # Of each contiguous source against the destination; None if it varies.
        self.shifts = {x: known_shift(x, destination, lanes) for x in sources if x.strides[-1] == 1}
        self.is_shifting = any(shift != 0 for shift in self.shifts.values())
        head = known_shift(destination, None, lanes)
        aligned = head == 0 and columns % lanes == 0 and not bounded and not self.is_shifting
        tuning = _ALIGNED if aligned else _SHIFTING if self.shifts else _UNALIGNED_FILL
        area, widest = tuning.vectors * lanes, tuning.widest * lanes
        # A row of under three tiles would be all edge.
        vectorised = destination.strides[-1] == 1 and (aligned or columns > 2 * widest)
        self.lanes = lanes if vectorised else 1  # elements in a vector
        self.has_edges = vectorised and not aligned
        self.longest_head = self.lanes - 1 if head is None else head % self.lanes
        self.width = tile_width(columns + self.longest_head, 4 * lanes, max(widest, area // power_of_two_from(rows)))
        self.height = min(area // self.width, power_of_two_from(rows))
        self.row_tiles = ceil_div(rows, self.height)
        self.column_tiles = ceil_div(columns + self.longest_head, self.width)
        self.warps = warps_for(self.height * self.width // lanes)

    def tile_of(self, block: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A block's row and column among the tiles."""
        if self.shifts or not self.has_edges or self.column_tiles <= 2:
            return divide(block, self.column_tiles)
        # Writing part of a memory sector makes the GPU read it. Scattered among nothing but writes, such reads stall
        # the bus, so the tiles at the ends of the rows all go first.
        edges = 2 * self.row_tiles
        (edge_row, side), (row, column) = divide(block, 2), divide(block - edges, self.column_tiles - 2)
        return lax.select(block < edges, edge_row, row), lax.select(
            block < edges, side * (self.column_tiles - 1), column + 1
        )


class _Tile:
    """One block's tile. What belongs to a row has the shape ``(height, 1)``."""

    def __init__(
        self,
        plan: Plan,
        layout: Layout,
        tiling: _Tiling,
        shapes: Sequence[tuple[int, ...]],
        starts: Sequence[jax.Array],
        dtype: DType,
    ) -> None:
        self.tiling, self.starts, self.dtype, self.columns_in_row = tiling, starts, dtype, layout.shape[-1]
        row_tile, column_tile = tiling.tile_of(pl.program_id(0).astype(dtype))
        rows = row_tile * tiling.height + lax.broadcasted_iota(dtype, (tiling.height, 1), 0)
        self.coordinates = unravel(rows, layout.shape[:-1])
        self.zeros = jnp.zeros_like(rows)
        self.row_exists = rows < math.prod(layout.shape[:-1])
        limits, exists = bounds(plan, shapes, starts, dtype)
        within = [
            (coordinate >= limits[axis][0]) & (coordinate < limits[axis][1])
            for coordinate, axis in zip(self.coordinates, layout.axes, strict=False)
            if axis in limits
        ]
        self.row_inside: Any = all_of(self.row_exists, exists, *within)
        ends: tuple[Any, Any] = limits.get(layout.axes[-1], (0, self.columns_in_row))
        self.low, self.high = ends
        self.first = column_tile * tiling.width
        self.across = self.first + lax.broadcasted_iota(dtype, (1, tiling.width), 1)
        # Each row is moved left by its head, the distance from the destination's last aligned address.
        self.head = self._row_start(layout.addresses[-1]) & (tiling.lanes - 1) if tiling.has_edges else 0
        self.columns = self.across - self.head

    def _row_start(self, address: Address) -> jax.Array:
        start = address.offset + sum(first_position(*x[:2], self.starts, self.dtype) * x.stride for x in address.starts)
        return sum(map(jnp.multiply, self.coordinates, address.strides), self.zeros + start)

    def _aligned(self, start: jax.Array) -> jax.Array:
        """The tile's addresses from ``start`` rounded down, in a form that proves their alignment to Triton."""
        return (start >> (self.tiling.lanes.bit_length() - 1)) * self.tiling.lanes + self.across

    def is_interior(self) -> jax.Array:
        """Whether each row's vectors, and the next one that a shifted source reads, are all inside the windows."""
        tiling = self.tiling
        beyond = tiling.lanes if tiling.is_shifting else 0
        return (self.first - tiling.longest_head >= self.low) & (self.first + tiling.width + beyond <= self.high)

    def masks(self, by_vectors: bool) -> tuple[jax.Array, jax.Array]:
        """Which elements are in the space, and which of those have every window inside its array."""
        if by_vectors and self.tiling.has_edges:
            return self.row_exists, self.row_inside
        return (
            self.row_exists & (self.columns >= 0) & (self.columns < self.columns_in_row),
            self.row_inside & (self.columns >= self.low) & (self.columns < self.high),
        )

    def destination(self, address: Address, by_vectors: bool) -> jax.Array:
        # Even element by element, an aligned store is laid out over the threads as the loads are. Any other would go
        # through shared memory, and a kernel that uses any is launched with the smallest L1 cache.
        start, aligned = self._row_start(address), by_vectors or (self.tiling.has_edges and self.tiling.shifts)
        return self._aligned(start - self.head) if aligned else start + self.columns * address.strides[-1]

    def load(self, buffer: Buffer, address: Address, inside: jax.Array, by_vectors: bool) -> jax.Array:
        start, stride = self._row_start(address), address.strides[-1]
        if stride == 0:
            return buffer.load(start, mask=self.row_inside)
        if stride != 1 or not by_vectors:
            return buffer.load(start + self.columns * stride, mask=inside)
        start, shift, lanes = start - self.head, self.tiling.shifts[address], self.tiling.lanes
        vectors = buffer.load(self._aligned(start), mask=inside)
        if shift == 0:
            return vectors
        following = buffer.load(self._aligned(start) + lanes, mask=inside)
        return _shifted(vectors, following, start & (lanes - 1) if shift is None else shift, lanes)


def _shifted(vectors: jax.Array, following: jax.Array, shift: jax.Array | int, lanes: int) -> jax.Array:
    """For each vector, the ``lanes`` elements from ``shift`` on, which run over into the following vector."""
    height, width = vectors.shape
    elements = [x for tile in (vectors, following) for x in split_lanes(tile.reshape(height, width // lanes, lanes))]
    if isinstance(shift, int):
        return join_lanes(elements[shift : shift + lanes]).reshape(height, width)
    for bit in reversed(range(lanes.bit_length() - 1)):
        distance = 1 << bit
        moves = jnp.broadcast_to(shift & distance != 0, elements[0].shape)
        elements = [lax.select(moves, elements[i + distance], elements[i]) for i in range(lanes + distance - 1)]
    return join_lanes(elements).reshape(height, width)
