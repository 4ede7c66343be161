"""An elementwise function of windows, written into a window. Bound by memory.

    each window: [..., columns] in a flat array, with any strides and traced starts

    a block owns a few hundred consecutive vectors of the destination, across the ends of rows
        # or, for a stencil, a tile of a few rows, whose neighbours it then finds in the L1 cache
    load the same elements of each source; apply the function; store

Full bandwidth needs aligned accesses of 16 bytes. So each row's vectors are laid on the destination's cache lines,
wherever the row starts, and a source with another alignment is shifted in registers. Only the ends of a row, and rows
that are not contiguous, go element by element.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._arithmetic import all_of, ceil_div, div_rem, round_up, unravel
from apitensor._array.dtypes import DType, int64, missing_value
from apitensor._descriptions.windows import Plan, bounds, first_position, position_dtype, whole
from apitensor._formula.scalar_function import ScalarFunction
from apitensor.pallas.gpu.grid import InPlace
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.buffer import Buffer, Part
from apitensor.pallas.gpu.ptx.elementwise import convert, evaluate, map_elements
from apitensor.pallas.gpu.ptx.launch import launch
from apitensor.pallas.gpu.ptx.registers import VECTOR_BYTES, broadcast, element_iota, full, strided_iota, where
from apitensor.pallas.gpu.ptx.unaligned_vectors import SHORTEST_BYTES, start_load
from apitensor.pallas.slices.layout import Address, Layout, known_shift, lay_out

# Tuned on an H100, on the benchmark's windows.
_STEPS = {"reading": 2, "filling": 2, "by element": 8}  # vectors for each thread
_ALIGNMENTS = (128, 32)  # the bytes of a cache line, and of a sector
_FEWEST_IN_A_ROW = 8  # A row is aligned to one of those only if it spans so many, or it would waste threads.
# The vectors across a stencil's tile, and for each thread. Tuned on an H200, on the benchmark's diffusion.
_STENCIL_WIDTH, _STENCIL_STEPS = 32, 1
_STENCIL_WINDOWS = 3  # So many of one array are most likely a few rows apart.


def apply(*operands: jax.Array, plan: Plan, function: ScalarFunction, dtype: DType, members: int) -> jax.Array:
    arrays = operands[: plan.arrays]
    starts = [x.astype(jnp.int32) if x.dtype.itemsize < 4 else x for x in operands[plan.arrays :]]

    def compute(*values: jax.Array) -> jax.Array:
        return convert(evaluate(function, *values)[0], dtype)

    if plan.overlaps:
        # Blocks run in any order, so the result waits in an array of its own until every source has been read.
        result = _launch(plan._replace(target=None), compute, arrays, starts, dtype, members)
        # The sources stay in the plan, unread, since an element is skipped if one of them is outside its array.
        plan = plan._replace(arrays=plan.arrays + 1, sources=(*plan.sources, whole(plan.arrays, plan.shape)))
        return _launch(plan, None, (*arrays, result), starts, dtype, members)
    return _launch(plan, compute, arrays, starts, dtype, members)


def _launch(
    plan: Plan,
    compute: Callable[..., jax.Array] | None,
    arrays: Sequence[jax.Array],
    starts: Sequence[jax.Array],
    dtype: DType,
    members: int,
) -> jax.Array:
    """Without ``compute``, the last source is copied."""
    in_place = plan.target is not None
    result = jax.ShapeDtypeStruct(arrays[0].shape if in_place else plan.shape, dtype)
    accessed: list[Any] = [*arrays, result]
    layout = lay_out(plan, (*plan.sources, plan.target or whole(plan.arrays, plan.shape)), [x.shape for x in accessed])
    if compute is None:
        layout, compute = layout._replace(addresses=layout.addresses[-2:]), lambda x: x
    *sources, destination = layout.addresses
    tiling, index_dtype = _Tiling(plan, layout, accessed, members), position_dtype(plan, arrays)

    def kernel(block: jax.Array, buffers: list[Buffer], start_buffers: list[Buffer], out: Buffer) -> None:
        buffers, positions = [out] * in_place + buffers, [buffer.load(0) for buffer in start_buffers]
        vectors = _Vectors(plan, layout, tiling, [x.shape for x in arrays], positions, block.astype(index_dtype))
        if tiling.ends_first:
            vectors.prefetch_ends(out, destination)
        loading = [vectors.start_load(buffers[source.array], source) for source in sources]
        value, (mask, part) = compute(*(finish() for finish in loading)), vectors.inside
        if not in_place and plan.may_leave:
            value, (mask, part) = vectors.missing_outside(value), vectors.existing
        out.store(vectors.positions(destination), value=value, mask=mask, length=tiling.length, part=part)

    flat = [x.ravel() for x in arrays]
    written = InPlace(flat.pop(0)) if in_place else jax.ShapeDtypeStruct((result.size,), dtype)
    with jax.enable_x64(jax.enable_x64.value or index_dtype == int64):
        operands = flat, [x.reshape(1) for x in starts]
        return launch("slices_apply", kernel, operands, written, blocks=tiling.blocks).reshape(result.shape)


class _Tiling:
    """How the rows are cut into vectors, and what is known of their alignment at compile time."""

    def __init__(self, plan: Plan, layout: Layout, arrays: Sequence[Any], members: int) -> None:
        *sources, destination = layout.addresses
        self.rows, columns = math.prod(layout.shape[:-1]), layout.shape[-1]
        moving = [x for x in sources if x.strides[-1]]
        streams = [arrays[x.array] for x in (*moving, destination)]
        sizes = [x.dtype.itemsize for x in streams]
        # The members of a vmap lie end to end, and each must start on a vector.
        length = math.gcd(VECTOR_BYTES // max(sizes), *(x.size for x in streams if members > 1))
        is_bounded = any(run.may_leave and run.along == layout.axes[-1] for x in plan.placements for run in x.runs)
        self.has_parts = is_bounded or columns % length != 0 or known_shift(destination, None, length) != 0
        is_contiguous = all(x.strides[-1] == 1 for x in (*moving, destination))
        if not is_contiguous or length * min(sizes) < SHORTEST_BYTES or (self.has_parts and columns < 4 * length):
            length, self.has_parts = 1, False
        periods = [size // sizes[-1] for size in _ALIGNMENTS if length > 1]
        # Each row is moved left by its head, the distance from the destination's last multiple of the period.
        self.period = next((period for period in periods if _FEWEST_IN_A_ROW * period <= columns), length)
        self.length, self.head = length, known_shift(destination, None, self.period)
        self.shifts = {x: known_shift(x, destination, length) for x in moving}
        longest_head = self.period - 1 if self.head is None else self.head
        self.vectors_per_row = round_up(columns + longest_head, self.period) // length
        self.steps = _STEPS["by element" if length == 1 else "reading" if moving else "filling"]
        self.steps = min(self.steps, ceil_div(self.rows * self.vectors_per_row, THREADS))
        self.blocks = ceil_div(self.rows * self.vectors_per_row, self.steps * THREADS)
        self.height = _STENCIL_STEPS * THREADS // _STENCIL_WIDTH
        is_large = min(self.rows // self.height, self.vectors_per_row // _STENCIL_WIDTH) >= _FEWEST_IN_A_ROW
        windows = collections.Counter(x.array for x in set(moving)).values()
        self.is_stencil = is_large and length > 1 and max(windows, default=0) >= _STENCIL_WINDOWS
        if self.is_stencil:
            self.steps = _STENCIL_STEPS
            self.blocks = ceil_div(self.rows, self.height) * ceil_div(self.vectors_per_row, _STENCIL_WIDTH)
        self.ends_first = self.has_parts and not moving and self.period > length

    def locate(self, number: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The row of the vector with this number, and its index in that row."""
        if self.is_stencil:
            tile, within = div_rem(number, self.steps * THREADS)
            band, across = div_rem(tile, ceil_div(self.vectors_per_row, _STENCIL_WIDTH))
            row, place = div_rem(within, _STENCIL_WIDTH)
            return band * self.height + row, across * _STENCIL_WIDTH + place
        if not self.ends_first:
            return div_rem(number, self.vectors_per_row)
        # Writing part of a sector makes the GPU read it first. In a fill, such reads among the writes stall the bus.
        # So the three periods in which a row can start or end are numbered first, and their sectors are prefetched.
        group = self.period // self.length
        ends = 3 * group * self.rows
        end_row, end = div_rem(number, 3 * group)
        row, middle = div_rem(jnp.maximum(number - ends, 0), self.vectors_per_row - 3 * group)
        end += where(end < group, 0, self.vectors_per_row - 3 * group).astype(end.dtype)
        return where(number < ends, end_row, row), where(number < ends, end, middle + group)


class _Vectors:
    """One block's vectors, as strided arrays. ``existing`` and ``inside`` are a mask and a `Part` each.

    They say which elements are in the space, and which of those have every window inside its array.
    """

    def __init__(
        self,
        plan: Plan,
        layout: Layout,
        tiling: _Tiling,
        shapes: Sequence[Any],
        starts: Sequence[jax.Array],
        block: jax.Array,
    ) -> None:
        self._tiling, self._starts, self._dtype, self._columns = tiling, starts, block.dtype, layout.shape[-1]
        vectors = tiling.steps * THREADS
        row, place = tiling.locate(block * vectors + strided_iota(vectors).astype(block.dtype))
        self._coordinates = unravel(row, layout.shape[:-1])
        head = self._row_start(layout.addresses[-1]) & (tiling.period - 1) if tiling.head is None else tiling.head
        self._column = place * tiling.length - head
        limits, self._exists = bounds(plan, shapes, starts, block.dtype)
        within = [
            (coordinate >= limits[axis][0]) & (coordinate < limits[axis][1])
            for coordinate, axis in zip(self._coordinates, layout.axes, strict=False)
            if axis in limits
        ]
        self._row_inside: Any = all_of(row < tiling.rows, self._exists, *within)
        self.existing = self._between(row < tiling.rows, 0, layout.shape[-1])
        self.inside = self._between(self._row_inside, *limits.get(layout.axes[-1], (0, layout.shape[-1])))

    def _between(self, rows: Any, low: Any, high: Any) -> tuple[jax.Array, Part]:
        if not self._tiling.has_parts:
            return rows & (self._column >= low) & (self._column < high), None
        first, end = (jnp.clip(limit - self._column, 0, self._tiling.length).astype(jnp.int32) for limit in (low, high))
        return rows, (first, end)

    def _row_start(self, address: Address) -> Any:
        starts = sum(first_position(*x[:2], self._starts, self._dtype) * x.stride for x in address.starts)
        steps = zip(self._coordinates, address.strides, strict=False)
        return sum((coordinate * stride for coordinate, stride in steps if stride), address.offset + starts)

    def positions(self, address: Address) -> jax.Array:
        return self._row_start(address) + self._column * address.strides[-1]

    def start_load(self, buffer: Buffer, address: Address) -> Callable[[], jax.Array]:
        (mask, part), length = self.inside, self._tiling.length
        if address.strides[-1]:
            shift = self._tiling.shifts[address]
            return start_load(buffer, self.positions(address), length, mask=mask, part=part, shift=shift)
        if not any(address.strides):
            scalar = buffer.load(self._row_start(address), mask=self._exists)
            return lambda: scalar
        return functools.partial(broadcast, buffer.load(self._row_start(address), mask=self._row_inside), length)

    def prefetch_ends(self, buffer: Buffer, address: Address) -> None:
        (mask, part), length = self.inside, self._tiling.length
        assert part is not None
        is_end = (self._column <= 0) | (self._column + length >= self._columns)
        buffer.prefetch(self.positions(address) + part[0], mask=mask & is_end & (part[0] < part[1]))

    def missing_outside(self, value: jax.Array) -> jax.Array:
        (mask, part), length = self.inside, self._tiling.length
        low, high = (full(mask.shape, end, jnp.int32) for end in part or (0, length))
        low, high = broadcast(low, length), broadcast(where(mask, high, 0), length)
        place, missing = element_iota(low.shape), missing_value(value.dtype)
        return map_elements(lambda x, keep: jnp.where(keep, x, missing), value, (place >= low) & (place < high))
