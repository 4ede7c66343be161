"""A norm, or its gradient, in one pass over memory, which limits the speed.

    x, residual, cotangents, results: [rows, width]      scale, offset: [width]

    a block owns a tile of a few rows, each of which lies in the registers of up to 128 threads
    for each of its tiles:                              # only one, unless a scale or an offset has a gradient
        load the rows; run the formula's passes on them, with a reduction across the row's threads after each
        store the results; add to the sums over the rows, in shared memory
    store the block's sums                              # XLA adds them up, in a fixed order

The gradient computes the row's statistics again, since that costs no time and the forward pass then keeps nothing. A
row that is too wide for the registers is read in pieces, once for each pass, and its sums are kept in global memory.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._arithmetic import Index, all_of, ceil_div, power_of_two_from, quotient
from apitensor._descriptions.norms import NormFormula, Operands
from apitensor.pallas.gpu.devices import current_gpu
from apitensor.pallas.gpu.ptx.assembly import THREADS, Shape
from apitensor.pallas.gpu.ptx.barriers import no_unroll, sync_threads
from apitensor.pallas.gpu.ptx.buffer import Buffer, Shared
from apitensor.pallas.gpu.ptx.elementwise import map_approximately, map_elements
from apitensor.pallas.gpu.ptx.launch import launch
from apitensor.pallas.gpu.ptx.registers import VECTOR_BYTES, broadcast, full, permute_registers, steps_and_threads
from apitensor.pallas.gpu.reductions import REDUCTION_SCRATCH, reduce_across, thread_reduce

# Tuned on an H200, on the benchmark's workloads.
_STEPS, _MOST_STEPS = 4, 16  # the vectors of each array that a thread should hold, and can hold
_MOST_ELEMENTS, _MOST_GRADIENT_ELEMENTS = 128, 64  # that it can hold of a row
_FEWEST_THREADS = 8  # along a row that has so many vectors, so that they read whole cache lines
_SUM_LENGTH = VECTOR_BYTES // 4  # of a vector of sums in shared memory; a longer one would meet bank conflicts


class _Tiling(NamedTuple):
    length: int  # elements in a vector
    across: int  # threads along a row
    steps: int  # vectors that each holds of a piece
    pieces: int  # of a row

    @property
    def height(self) -> int:
        return THREADS // self.across

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.steps, THREADS, self.length

    @property
    def sums_shape(self) -> tuple[int, int, int]:
        """The same elements of each thread, as they lie in shared memory."""
        length = min(self.length, _SUM_LENGTH)
        return self.steps * self.length // length, THREADS, length


def _tiling(formula: NormFormula, is_gradient: bool) -> _Tiling:
    length = math.gcd(formula.width, VECTOR_BYTES // formula.dtype.itemsize)
    vectors = formula.width // length
    across = min(THREADS, power_of_two_from(max(ceil_div(vectors, _STEPS), min(vectors, _FEWEST_THREADS))))
    steps = ceil_div(vectors, across)
    if steps <= _MOST_STEPS and steps * length <= (_MOST_GRADIENT_ELEMENTS if is_gradient else _MOST_ELEMENTS):
        return _Tiling(length, across, steps, 1)
    return _Tiling(length, THREADS, _STEPS, ceil_div(vectors, THREADS * _STEPS))


def holds_a_row(formula: NormFormula, is_gradient: bool) -> bool:
    return _tiling(formula, is_gradient).pieces == 1


def _blocks_per_sm(formula: NormFormula, tiling: _Tiling, operands: Operands) -> int:
    """As many as the registers allow a gradient that sums over rows. Any more would run alone at the end."""
    elements = tiling.steps * tiling.length * tiling.pieces
    if elements > 32:
        return 2
    is_light = not formula.is_centred and operands.residual is None and operands.sum_cotangent is None
    return 4 if is_light and elements <= 24 else 3


def norm(name: str, formula: NormFormula, operands: Operands, eps: jax.Array, has_sum: Any = ()) -> list[Any]:
    """With ``has_sum``, the gradient: its two flags ask for those of the scale and of the offset too."""
    passes = functools.partial(formula.backward, sums=has_sum) if has_sum else formula.forward
    has_result = (True,) if has_sum else (True, formula.returns_sum)
    shape, width, tiling = operands.x.shape, formula.width, _tiling(formula, is_gradient=bool(has_sum))
    rows = math.prod(shape[:-1])
    tiles = ceil_div(rows, tiling.height)
    blocks = min(tiles, current_gpu().sms * _blocks_per_sm(formula, tiling, operands)) if any(has_sum) else tiles
    results = tuple(Shape((rows, width), formula.dtype) if flag else None for flag in has_result)
    partials = tuple(Shape((blocks, width), jnp.float32) if flag else None for flag in has_sum)
    sums = tuple(Shared(tiling.sums_shape, jnp.float32) if flag and tiling.pieces == 1 else None for flag in has_sum)

    def kernel(number: jax.Array, operands: Any, eps: Buffer, *outputs: Any) -> None:
        block, eps_value = _Block(tiling, number, operands, *outputs), eps.load(0)

        def run_tile(turn: Any, _: None) -> None:
            no_unroll()
            # Blocks take turns, so that those that run together read neighbouring memory.
            tile = _Tile(block, turn * blocks + number, turn)
            if blocks < tiles and tiling.pieces == 1:
                tile.prefetch(blocks * tiling.height)
            passes(tile, eps_value)

        block.clear_sums()
        if blocks == tiles:
            run_tile(0, None)
        else:
            lax.fori_loop(0, ceil_div(tiles - number, blocks), run_tile, None)
        block.store_sums()

    matrices = jax.tree.map(lambda x: x.reshape(-1, width), operands._replace(scale=None, offset=None))
    inputs = [matrices._replace(scale=operands.scale, offset=operands.offset), eps.reshape(1)]
    arrays, totals = launch(name, kernel, inputs, [results, partials], blocks=blocks, scratch=[sums, REDUCTION_SCRATCH])
    return [*jax.tree.map(lambda x: x.reshape(shape), arrays), *jax.tree.map(lambda x: x.sum(0), totals)]


def _reshaped(values: jax.Array, shape: tuple[int, int, int]) -> jax.Array:
    return values if values.shape == shape else permute_registers(values, shape, np.arange(shape[0] * shape[2]))


class _Block(NamedTuple):
    tiling: _Tiling
    number: jax.Array
    operands: Operands
    results: Sequence[Any]
    partials: Sequence[Any]  # a row of each sum for each block
    sums: Sequence[Any]  # in shared memory, where each thread has its own
    scratch: Buffer

    def columns(self, piece: Index) -> tuple[jax.Array, jax.Array | None]:
        """Where each vector of this piece starts, and whether it lies in the row."""
        (length, across, steps, pieces), width = self.tiling, self.operands.x.shape[1]
        step, thread = steps_and_threads(steps)
        column = ((thread & (across - 1)) + (step + piece * steps) * across) * length
        return column, column < width if length * across * steps * pieces > width else None

    def clear_sums(self) -> None:
        for total in jax.tree.leaves(self.sums):
            steps, _, length = total.shape
            total.store(*steps_and_threads(steps), 0, value=full(total.shape, 0, jnp.float32), length=length)

    def store_sums(self) -> None:
        """The threads of the tile's first row add up the sums of all its rows."""
        tiling = self.tiling
        for total, partial in zip(self.sums, self.partials, strict=True):
            if total is None:
                continue
            sync_threads()
            step, thread = steps_and_threads(len(total))
            lane, rows = thread & (tiling.across - 1), range(0, THREADS, tiling.across)
            parts = [total.load(step, lane + first, 0, length=total.shape[2]) for first in rows]
            value = _reshaped(map_elements(lambda *parts: functools.reduce(lax.add, parts), *parts), tiling.shape)
            column, inside = self.columns(0)
            mask = all_of(inside, steps_and_threads(tiling.steps)[1] < tiling.across)
            partial.store(self.number, column, value=value, mask=mask, length=tiling.length)


class _Tile:
    """The formula's `Rows`. A statistic is a strided array with one element for each thread."""

    def __init__(self, block: _Block, number: jax.Array, turn: Index) -> None:
        self._block, self._tiling, self._turn, tiling = block, block.tiling, turn, block.tiling
        self._count = len(block.operands.x)
        row = number * tiling.height + quotient(steps_and_threads(1)[1], tiling.across)
        self._exists = row < self._count if self._count % tiling.height else None
        self._row = broadcast(row if self._exists is None else jnp.minimum(row, self._count - 1), 1, tiling.steps)
        self._matrices = block.operands._replace(scale=None, offset=None)
        self._held = self._load(self._matrices, 0, self._row) if tiling.pieces == 1 else None

    def _load(self, buffers: Any, piece: Index, *row: jax.Array) -> Any:
        column, inside = self._block.columns(piece)
        return jax.tree.map(lambda x: x.load(*row, column, mask=inside, length=self._tiling.length), buffers)

    def _where_row_exists(self, steps: int) -> jax.Array | None:
        return None if self._exists is None else broadcast(self._exists, 1, steps)

    def _evaluate(self, function: Callable[..., Any], piece: Index, statistics: Any) -> Any:
        """ptxas drops the loads that a pass does not use."""
        scale, offset = self._load((self._block.operands.scale, self._block.operands.offset), piece)
        values = self._held or self._load(self._matrices, piece, self._row)
        return map_approximately(function, values._replace(scale=scale, offset=offset), *statistics)

    def prefetch(self, rows_ahead: int) -> None:
        (column, inside), row = self._block.columns(0), self._row + rows_ahead
        for matrix in jax.tree.leaves(self._matrices):
            matrix.prefetch(row, column, mask=all_of(inside, row < self._count))

    def each(self, function: Callable[..., Any], *statistics: Any) -> Any:
        return map_approximately(function, *statistics)

    def max(self, terms: Callable[..., Any], *statistics: Any) -> Sequence[jax.Array]:
        return self._reduce(lax.max, terms, statistics)

    def sum(self, terms: Callable[..., Any], *statistics: Any) -> Sequence[jax.Array]:
        return self._reduce(lax.add, terms, statistics)

    def _reduce(self, operation: Callable[..., Any], terms: Callable[..., Any], statistics: Any) -> list[jax.Array]:
        def of_piece(piece: Index) -> list[jax.Array]:
            inside = self._block.columns(piece)[1]
            return [thread_reduce(operation, x, inside) for x in self._evaluate(terms, piece, statistics)]

        def add_piece(piece: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            return [map_elements(operation, *pair) for pair in zip(totals, of_piece(piece), strict=True)]

        totals = of_piece(0)
        if self._tiling.pieces > 1:
            totals = lax.fori_loop(1, self._tiling.pieces, add_piece, totals)
        return reduce_across(operation, totals, self._tiling.across, self._block.scratch)

    def write(self, results: Callable[..., Any], *statistics: Any) -> None:
        block, (length, _, steps, pieces) = self._block, self._tiling

        def write_piece(piece: Index, _: None) -> None:
            (arrays, terms), (column, inside) = self._evaluate(results, piece, statistics), block.columns(piece)
            mask = all_of(inside, self._where_row_exists(steps))
            jax.tree.map(
                lambda out, x: out.store(self._row, column, value=x, mask=mask, length=length), block.results, arrays
            )
            if pieces == 1:
                jax.tree.map(self._add_in_shared_memory, block.sums, terms)
            else:
                jax.tree.map(functools.partial(self._add_in_global_memory, column, inside), block.partials, terms)

        if pieces == 1:
            write_piece(0, None)
        else:
            lax.fori_loop(0, pieces, write_piece, None)

    def _add_in_shared_memory(self, total: Buffer, terms: jax.Array) -> None:
        steps, _, length = shape = self._tiling.sums_shape
        index = *steps_and_threads(steps), 0
        value = self.each(lax.add, total.load(*index, length=length), _reshaped(terms, shape))
        total.store(*index, value=value, mask=self._where_row_exists(steps), length=length)

    def _add_in_global_memory(self, column: jax.Array, inside: Any, partial: Buffer, terms: jax.Array) -> None:
        index, length = (self._block.number, column), self._tiling.length
        so_far = partial.load(*index, mask=all_of(inside, full(column.shape, self._turn, jnp.int32) > 0), length=length)
        partial.store(*index, value=self.each(lax.add, so_far, terms), mask=inside, length=length)
