"""An elementwise function of whole arrays, whose operands may be broadcast and whose results may be summed.

The arrays are seen as matrices, and a block owns a tile of a few rows. Where a result is summed over the rows, as a
bias's gradient is, the block goes on down its columns and keeps the sum in registers; XLA then adds up the few partial
sums, in a fixed order. Memory traffic limits the speed as long as the function takes under some 20 instructions for
each 4 bytes moved. Rows that are short or unaligned are laid end to end, several to a row of the tile.

A kernel that uses any shared memory is launched with the smallest L1 cache, which costs about 5%. Triton uses it to
move values between threads, so the accesses are written in ways that need no such move.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from apitensor._array.dtypes import DType, int32, int64, working_dtype
from apitensor._formula.scalar_function import ScalarFunction
from apitensor.pallas.arithmetic import all_of
from apitensor.pallas.elementwise import convert
from apitensor.pallas.nn.fusion import Fusion, Port
from apitensor.pallas.nn.layout import Layout, Pattern, Tiling, lay_out
from apitensor.pallas.triton.launch import Buffer, launch
from apitensor.pallas.triton.maths import evaluate_all
from apitensor.pallas.triton.tiles import VECTOR_BYTES, strides_of, unravel

_MOST_ELEMENTS_FOR_INT32 = 2**30  # The last tiles reach past the end.


def apply(*operands: jax.Array, function: ScalarFunction, fusion: Fusion, interpret: bool) -> list[jax.Array]:
    layout, tiling = lay_out(fusion, function)
    # A vector that is added to each row has to be repeated for the rows that are folded together.
    inputs = [
        jnp.tile(x.reshape(-1), layout.fold) if pattern == (False, True) else x.reshape(-1)
        for x, pattern in zip(operands, layout.patterns, strict=False)
    ]
    results = list(zip(fusion.results, layout.patterns[len(operands) :], strict=True))
    outputs = tuple(_partial(*result, layout, tiling) for result in results)
    wide = max([x.size for x in inputs] + [x.size for x in outputs]) > _MOST_ELEMENTS_FOR_INT32
    compute = functools.partial(evaluate_all, function, interpret=interpret)
    with jax.enable_x64(jax.enable_x64.value or wide):
        (partials,) = launch(
            fusion.name,
            lambda *buffers: _Block(fusion, layout, tiling, int64 if wide else int32, compute, *buffers).run(),
            [inputs],
            [outputs],
            blocks=math.prod(tiling.grid),
            interpret=interpret,
            warps=tiling.warps,
        )
    return [_add_up(partial, *result, layout, tiling) for partial, result in zip(partials, results, strict=True)]


def _partial(port: Port, pattern: Pattern, layout: Layout, tiling: Tiling) -> jax.ShapeDtypeStruct:
    """What the kernel writes for a result: the result itself, or each block's share of its sums."""
    size = math.prod(port.whole_shape)
    stored = size if all(pattern) else math.prod(layout.stored_shape(port, pattern, tiling.grid))
    return jax.ShapeDtypeStruct((stored,), port.dtype if stored == size else working_dtype(port.dtype))


def _add_up(partial: jax.Array, port: Port, pattern: Pattern, layout: Layout, tiling: Tiling) -> jax.Array:
    if partial.size == math.prod(port.whole_shape):
        return partial.reshape(port.whole_shape)
    if layout.fold > 1:
        total = partial.reshape(-1, math.prod(port.shape)).sum(0)
    else:
        kept = (*pattern[:-1], True, pattern[-1])  # The parts come before the columns.
        shares = partial.reshape(layout.stored_shape(port, pattern, tiling.grid))
        total = shares.sum([axis for axis, keep in enumerate(kept) if not keep])
    return total.astype(port.dtype).reshape(port.whole_shape)


class _Place(NamedTuple):
    """Where a tile lies. None stands for a mask that is known to hold."""

    rows: jax.Array
    columns: jax.Array
    row_exists: jax.Array | None
    column_exists: jax.Array | None
    exists: jax.Array | None


class _Part(NamedTuple):
    """One argument or result of the function, in memory."""

    buffer: Buffer
    start: Any  # of the block's matrix, or of the block's own share of a sum
    row_stride: int
    has_rows: bool
    has_columns: bool

    def _index_and_mask(self, place: _Place) -> tuple[jax.Array, jax.Array | None]:
        index = self.start + (place.rows * self.row_stride if self.has_rows else jnp.zeros((1, 1), place.rows.dtype))
        if self.has_columns:
            return index + place.columns, place.exists if self.has_rows else place.column_exists
        return index, place.row_exists if self.has_rows else None

    def load(self, place: _Place) -> jax.Array:
        index, mask = self._index_and_mask(place)
        return self.buffer.load(index, mask=mask)

    def store(self, place: _Place, value: jax.Array) -> None:
        index, mask = self._index_and_mask(place)
        value = value if self.has_columns else value.sum(1, keepdims=True)
        self.buffer.store(index, value=convert(value, self.buffer.dtype), mask=mask)


class _Block:
    def __init__(
        self,
        fusion: Fusion,
        layout: Layout,
        tiling: Tiling,
        dtype: DType,
        compute: Callable[..., list[jax.Array]],
        operands: Sequence[Buffer],
        results: Sequence[Buffer],
    ) -> None:
        self.layout, self.tiling, self.dtype, self.compute = layout, tiling, dtype, compute
        self.position = unravel(pl.program_id(0).astype(dtype), tiling.grid)
        self.row_count, self.column_count = layout.shape[-2:]
        self.sources = self._parts(operands, fusion.operands, layout.patterns[: len(operands)], are_results=False)
        self.targets = self._parts(results, fusion.results, layout.patterns[len(operands) :], are_results=True)
        self.first_column = self.position[-1] * tiling.width
        if self.column_count % tiling.lanes:
            # Adds 0, but hides that some rows are partly aligned, so that all are laid out alike over the threads.
            self.first_column += self.position[-1] >> 31
        # A mask that could end within a vector would make every access a scalar one, so the last few elements go apart.
        self.in_vectors = layout.size - layout.size % tiling.lanes
        self.kept: list[Any] = [None if part.has_rows else part.load(self._place(0)) for part in self.sources]

    def _parts(
        self, buffers: Sequence[Buffer], ports: Sequence[Port], patterns: Sequence[Pattern], are_results: bool
    ) -> list[_Part]:
        parts = []
        for buffer, port, pattern in zip(buffers, ports, patterns, strict=True):
            repeats = self.tiling.grid if are_results else (1,) * len(pattern)
            *strides, part_stride, _ = strides_of(self.layout.stored_shape(port, pattern, repeats))
            # The tile's own rows and columns come later. A share of a sum is stored under the block's position.
            placed = [*(x or are_results for x in pattern[:-2]), *(are_results and not x for x in pattern[-2:])]
            start = sum(at * n for at, n, used in zip(self.position, (*strides, 1), placed, strict=True) if used)
            parts += [_Part(buffer, start + k * part_stride, strides[-1], *pattern[-2:]) for k in range(port.parts)]
        return parts

    def _iota(self, count: int, axis: int) -> jax.Array:
        return lax.broadcasted_iota(self.dtype, (count, 1) if axis == 0 else (1, count), axis)

    def _place(self, step: Any) -> _Place:
        height, width, _, steps, grid, _ = self.tiling
        # Blocks take turns, so that those that run together read neighbouring memory.
        rows = (step * grid[-2] + self.position[-2]) * height + self._iota(height, 0)
        columns = self.first_column + self._iota(width, 1)
        row_exists = rows < self.row_count if self.row_count % (height * steps) else None
        column_exists = columns < self.column_count if self.column_count % width else None
        ends_early = self.layout.size % self.column_count
        before_end = rows * self.column_count + columns < self.in_vectors if ends_early else None
        return _Place(rows, columns, row_exists, column_exists, all_of(row_exists, column_exists, before_end))

    def _read(self, place: _Place) -> list[Any]:
        return [part.load(place) if part.has_rows else None for part in self.sources]

    def _write(self, place: _Place, tiles: Sequence[Any], sums: Sequence[Any]) -> list[Any]:
        """Compute a tile, store the results that have rows, and add the others to their ``sums``."""
        tiles = [
            jnp.broadcast_to(a if b is None else b, self.tiling[:2]) for a, b in zip(self.kept, tiles, strict=True)
        ]
        sums = list(sums)
        for number, (part, value) in enumerate(zip(self.targets, self.compute(tiles), strict=True)):
            if not (part.has_rows and part.has_columns):
                value = convert(value, working_dtype(value.dtype))
                value = value if place.exists is None else jnp.where(place.exists, value, jnp.zeros_like(value))
            if part.has_rows:
                part.store(place, value)
            else:
                sums[number] += value
        return sums

    def _write_last_elements(self, sums: Sequence[Any]) -> list[Any]:
        place = self._place(0)
        rows = self.row_count - 1 + self._iota(self.tiling.height, 0)
        index = rows * self.column_count + place.columns
        exists = all_of(place.column_exists, index >= self.in_vectors, index < self.layout.size)
        place = place._replace(rows=rows, exists=exists)
        return self._write(place, self._read(place), sums)

    def _store_sum(self, part: _Part, row: jax.Array) -> None:
        """Each thread stores its own lanes, in pieces if they have grown wider than a vector."""
        place, lanes, piece = self._place(0), self.tiling.lanes, VECTOR_BYTES // part.buffer.dtype.itemsize
        if not part.has_columns or piece >= lanes or row.size <= lanes:
            part.store(place, row)
            return
        for number, values in enumerate(jnp.split(row.reshape(-1, lanes), lanes // piece, 1)):
            columns = self.first_column + number * piece + self._iota(len(values), 0) * lanes + self._iota(piece, 1)
            part.store(place._replace(columns=columns, column_exists=columns < self.column_count), values)

    def run(self) -> None:
        def advance(step: jax.Array, carried: Any) -> Any:
            """The next tile is on its way while this one is computed."""
            return self._read(self._place(step + 1)), self._write(self._place(step), *carried)

        shape, last_step = self.tiling[:2], self.tiling.steps - 1
        sums = [None if x.has_rows else jnp.zeros(shape, working_dtype(x.buffer.dtype)) for x in self.targets]
        carried = self._read(self._place(0)), sums
        if last_step:
            carried = lax.fori_loop(0, last_step, advance, carried)
        sums = self._write(self._place(last_step), *carried)
        if self.in_vectors < self.layout.size:
            column_tile = self.in_vectors % self.column_count // self.tiling.width
            owns_them = (self.position[-2] == 0) & (self.position[-1] == column_tile)
            sums = lax.cond(owns_them, self._write_last_elements, list, sums)
        for part, total in zip(self.targets, sums, strict=True):
            if total is not None:
                self._store_sum(part, total.sum(0, keepdims=True))
