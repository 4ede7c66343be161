"""An elementwise function of whole arrays, whose operands may be broadcast and whose results may be summed.

    every array: [..., rows, columns], or of size 1 along some of these axes

    a block owns some columns of one matrix
    for each of its tiles of a few rows:                # only one, unless a result is summed over the rows
        load the operands; apply the function; store each result, or add it to a sum in registers
    store the partial sums, such as those of a bias's gradient    # XLA adds them up, in a fixed order

Memory limits the speed as long as the function takes under some 20 instructions for each 4 bytes moved. Short or
unaligned rows are folded: several are laid end to end as one row. Where that cannot be done, as with packed gates,
their vectors are shifted in registers.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._arithmetic import all_of, ceil_div, quotient, strides_of, unravel
from apitensor._array.dtypes import int32, int64, working_dtype
from apitensor._descriptions.fusion import Fusion, Port
from apitensor._formula.scalar_function import ScalarFunction
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.buffer import Buffer, Shared
from apitensor.pallas.gpu.ptx.elementwise import convert, evaluate, map_elements
from apitensor.pallas.gpu.ptx.launch import launch
from apitensor.pallas.gpu.ptx.registers import broadcast, element_iota, full, split, strided_grid
from apitensor.pallas.gpu.ptx.unaligned_vectors import start_load, store_unaligned
from apitensor.pallas.gpu.reductions import block_reduce, warp_sum
from apitensor.pallas.nn.layout import Layout, Pattern, Tiling, lay_out

_MOST_ELEMENTS_FOR_INT32 = 2**30  # The last tiles reach past the end.


def apply(*operands: jax.Array, function: ScalarFunction, fusion: Fusion) -> list[jax.Array]:
    layout, tiling = lay_out(fusion, function)
    # A vector that is added to each row has to be repeated for the rows that are folded together.
    inputs = [
        jnp.tile(x.reshape(-1), layout.fold) if pattern == (False, True) else x.reshape(-1)
        for x, pattern in zip(operands, layout.patterns, strict=False)
    ]
    results = list(zip(fusion.results, layout.patterns[len(operands) :], strict=True))
    outputs = [_partial(*result, layout, tiling) for result in results]
    wide = max([x.size for x in inputs] + [x.size for x in outputs]) > _MOST_ELEMENTS_FOR_INT32

    summed = {x.dtype.name for x, (_, pattern) in zip(outputs, results, strict=True) if not pattern[-2]}
    scratch = {dtype: Shared((THREADS, tiling.length), dtype) for dtype in summed}

    def kernel(block: jax.Array, inputs: Sequence[Buffer], outputs: Sequence[Buffer], scratch: Any) -> None:
        position = unravel(block.astype(int64 if wide else int32), tiling.grid)

        def run(is_interior: bool) -> None:
            _Block(fusion, layout, tiling, position, inputs, outputs, is_interior).run(function, scratch)

        # Handling the ends of unaligned rows doubles the instructions, so the tiles in between skip it.
        last_interior = (layout.shape[-1] - 2 * tiling.length) // tiling.width - 1
        if tiling.overlaps and last_interior > 0:
            lax.cond((position[-1] > 0) & (position[-1] <= last_interior), lambda: run(True), lambda: run(False))
        else:
            run(False)

    with jax.enable_x64(jax.enable_x64.value or wide):
        (partials,) = launch(fusion.name, kernel, [inputs], [outputs], blocks=math.prod(tiling.grid), scratch=[scratch])
    return [_add_up(partial, *result, layout, tiling) for partial, result in zip(partials, results, strict=True)]


def _partial(port: Port, pattern: Pattern, layout: Layout, tiling: Tiling) -> jax.ShapeDtypeStruct:
    """What the kernel writes for a result: the result itself, or its partial sums."""
    if all(pattern):
        return jax.ShapeDtypeStruct((math.prod(port.whole_shape),), port.dtype)
    partials = layout.stored_shape(port, pattern, tiling.partials)
    return jax.ShapeDtypeStruct((math.prod(partials),), working_dtype(port.dtype))


def _add_up(partial: jax.Array, port: Port, pattern: Pattern, layout: Layout, tiling: Tiling) -> jax.Array:
    if all(pattern):
        return partial.reshape(port.whole_shape)
    if layout.fold > 1:
        total = partial.reshape(-1, math.prod(port.shape)).sum(0)
    else:
        kept = (*pattern[:-1], True, pattern[-1])  # The parts come before the columns.
        partials = partial.reshape(layout.stored_shape(port, pattern, tiling.partials))
        total = partials.sum([axis for axis, keep in enumerate(kept) if not keep])
    return total.astype(port.dtype).reshape(port.whole_shape)


def _zero_unless(x: jax.Array, keeps: jax.Array) -> jax.Array:
    return jnp.where(keeps, x, 0)


class _Place(NamedTuple):
    """Where a tile's vectors lie, as strided arrays."""

    row: jax.Array
    thread: jax.Array  # counted along the whole row
    column: jax.Array
    row_exists: jax.Array | None  # None if that is certain
    remaining: jax.Array  # elements from each vector's start to the end of its row, and 0 or less past the last


class _Access(NamedTuple):
    """Where one argument or result of the function lies in memory."""

    buffer: Buffer
    start: Any  # of the block's matrix
    row_stride: int
    has_rows: bool
    has_columns: bool


class _Block:
    """The work of one block. ``is_interior`` says that its tiles are far from both ends of their rows."""

    def __init__(
        self,
        fusion: Fusion,
        layout: Layout,
        tiling: Tiling,
        position: Sequence[jax.Array],
        operands: Sequence[Buffer],
        results: Sequence[Buffer],
        is_interior: bool,
    ) -> None:
        self.layout, self.tiling, self.position, self.is_interior = layout, tiling, position, is_interior
        self.sources = self._accesses(operands, fusion.operands, layout.patterns[: len(operands)], are_results=False)
        self.targets = self._accesses(results, fusion.results, layout.patterns[len(operands) :], are_results=True)
        self.has_ends = tiling.overlaps or layout.size % tiling.length != 0  # Rows may end within a vector.

    def _accesses(
        self, buffers: Sequence[Buffer], ports: Sequence[Port], patterns: Sequence[Pattern], are_results: bool
    ) -> list[_Access]:
        accesses = []
        for buffer, port, pattern in zip(buffers, ports, patterns, strict=True):
            repeats = self.tiling.partials if are_results else (1,) * len(pattern)
            *strides, row_stride, part_stride, _ = strides_of(self.layout.stored_shape(port, pattern, repeats))
            # A partial sum over the matrices is stored under the block's position.
            start = sum(
                at * n for at, n, varies in zip(self.position, strides, pattern, strict=False) if varies or are_results
            )
            first = _Access(buffer, start, row_stride, pattern[-2], pattern[-1])
            accesses += [first._replace(start=start + k * part_stride) for k in range(port.parts)]
        return accesses

    def _place(self, first_row: Any, rows: int, *, in_space: bool = True) -> _Place:
        """Where ``rows`` rows from ``first_row`` lie. Without ``in_space``, they are not checked against the end."""
        tiling, (row_count, columns) = self.tiling, self.layout.shape[-2:]
        row, vector = (x.astype(self.position[0].dtype) for x in strided_grid(rows, tiling.across))
        row, thread = first_row + row, self.position[-1] * tiling.across + vector
        column = (thread - quotient(thread, tiling.summing) if tiling.overlaps else thread) * tiling.length
        exists = row < row_count if in_space and row_count % tiling.height else None
        end = jnp.minimum(self.layout.size - row * columns, columns) if in_space and self.layout.size else columns
        return _Place(row, thread, column, exists, end - column)

    def _extent(self, place: _Place) -> dict[str, Any]:
        """The ``mask`` and the ``part`` with which to load or store the vectors at this place."""
        tiling, layout = self.tiling, self.layout
        if self.is_interior:
            return {"mask": place.row_exists, "part": None}
        if self.has_ends:
            return {"mask": place.row_exists, "part": (0, jnp.clip(place.remaining, 0, tiling.length).astype(int32))}
        may_be_empty = layout.shape[-1] % (tiling.across * tiling.length) or layout.size % layout.shape[-1]
        return {"mask": all_of(place.row_exists, place.remaining > 0 if may_be_empty else None), "part": None}

    def _start_load(self, access: _Access, place: _Place) -> Callable[[], jax.Array]:
        at = access.start + (place.row * access.row_stride if access.has_rows else 0)
        if access.has_columns:
            known: dict[str, Any] = {"shift": None if self.tiling.overlaps else 0, "may_end": not self.is_interior}
            return start_load(access.buffer, at + place.column, self.tiling.length, **known, **self._extent(place))
        value = access.buffer.load(at, mask=place.row_exists if access.has_rows else None)
        return lambda: value

    def _prefetch(self, place: _Place) -> None:
        """Ask the L2 cache for a tile, which may lie past the last row."""
        mask = (place.row < self.layout.shape[-2]) & (place.remaining > 0)
        for access in self.sources:
            if access.has_rows and access.has_columns:
                access.buffer.prefetch(access.start + place.row * access.row_stride + place.column, mask=mask)

    def _store(self, access: _Access, place: _Place, value: jax.Array) -> None:
        tiling, at = self.tiling, access.start + place.row * access.row_stride
        among = place.thread & (tiling.summing - 1)
        is_own = among < tiling.summing - tiling.overlaps
        if not access.has_columns:
            value = map_elements(_zero_unless, value, broadcast(is_own, tiling.length)) if tiling.overlaps else value
            at, mask = at + quotient(place.thread, tiling.summing), all_of(place.row_exists, among == 0)
            access.buffer.store(at, value=warp_sum(value, tiling.summing), mask=mask)
        elif tiling.overlaps:
            is_own &= True if place.row_exists is None else place.row_exists
            ends = None if self.is_interior else (place.column == 0, place.remaining)
            store_unaligned(access.buffer, at + place.column, value, mask=is_own, ends=ends)
        else:
            access.buffer.store(at + place.column, value=value, length=tiling.length, **self._extent(place))

    def _zero_outside(self, value: jax.Array, place: _Place) -> jax.Array:
        (mask, part), length = self._extent(place).values(), self.tiling.length
        inside = all_of(
            None if mask is None else broadcast(mask, length),
            None if part is None else element_iota(value.shape) < broadcast(part[1], length),
        )
        return value if inside is None else map_elements(_zero_unless, value, inside)

    def run(self, function: ScalarFunction, scratch: Mapping[str, Buffer]) -> None:
        """``scratch`` has an array for each dtype that is summed over the rows."""
        tiling, row_blocks = self.tiling, self.tiling.grid[-2]
        shape = (tiling.steps, THREADS, tiling.length)
        rows = THREADS // tiling.across  # in one step
        one_row = self._place(0, rows, in_space=False)
        loaded_once = [None if access.has_rows else self._start_load(access, one_row) for access in self.sources]

        def add_tile(tile: Any, sums: list[Any]) -> list[Any]:
            # Blocks take turns, so that those that run together read neighbouring memory.
            first_row = (tile * row_blocks + self.position[-2]) * tiling.height
            place = self._place(first_row, tiling.height)
            loading = [load or self._start_load(x, place) for load, x in zip(loaded_once, self.sources, strict=True)]
            if tiling.prefetches:
                self._prefetch(self._place(first_row + row_blocks * tiling.height, tiling.height))
            loaded = (finish_load() for finish_load in loading)
            values = evaluate(function, *(broadcast(x, tiling.length, tiling.steps) if x.ndim else x for x in loaded))
            return [finish(*x, place) for x in zip(self.targets, values, sums, strict=True)]

        def finish(access: _Access, value: jax.Array, total: Any, place: _Place) -> Any:
            value = full(shape, convert(value, access.buffer.dtype), access.buffer.dtype)
            value = value if access.has_rows and access.has_columns else self._zero_outside(value, place)
            if access.has_rows:
                return self._store(access, place, value)
            return functools.reduce(functools.partial(map_elements, lax.add), split(value, 0), total)

        sums = [None if access.has_rows else full((1, *shape[1:]), 0, access.buffer.dtype) for access in self.targets]
        tiles = ceil_div(self.layout.shape[-2], tiling.height)
        if tiles == row_blocks:
            sums = add_tile(0, sums)
        else:
            sums = lax.fori_loop(0, ceil_div(tiles - self.position[-2], row_blocks), add_tile, sums)
        for access, total in zip(self.targets, sums, strict=True):
            if total is not None:
                partial_row = one_row._replace(row=one_row.row + self.position[-2], row_exists=one_row.row == 0)
                total = block_reduce(lax.add, total, tiling.across, rows, scratch[total.dtype.name])
                self._store(access, partial_row, total)
