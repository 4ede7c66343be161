"""A fused operation as matrices, and how those are cut into tiles."""

import math
from typing import NamedTuple

from apitensor._arithmetic import ceil_div, power_of_two_from
from apitensor._descriptions.fusion import SINES, Fusion, Port
from apitensor._formula.scalar_function import ScalarFunction, equations
from apitensor.pallas.gpu.devices import current_gpu
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.registers import VECTOR_BYTES, WARP
from apitensor.pallas.gpu.ptx.unaligned_vectors import SHORTEST_BYTES


class Tuning(NamedTuple):
    steps: int  # vectors of each array that a thread has in flight
    blocks_per_sm: int = 0  # the blocks to aim at, when each sums over many rows
    length: int = VECTOR_BYTES  # the most elements in a vector
    widest: int = THREADS  # threads along a row
    prefetches: bool = False  # the next tile, where there are too few registers to have it in flight


# Tuned on an H100 and an H200, on the benchmark's workloads. With many arrays, as in an LSTM, registers run short.
_STREAMING, _STREAMING_MANY, _STREAMING_UNALIGNED = Tuning(2), Tuning(1), Tuning(1, length=4)
# Narrow tiles make more blocks than run at once for the same partial sums, which evens out the loads of the SMs.
_SUMMING = Tuning(4, blocks_per_sm=16, widest=WARP)
_SUMMING_MANY = Tuning(1, blocks_per_sm=4, length=4, widest=WARP, prefetches=True)
_SUMMING_UNALIGNED = Tuning(1, blocks_per_sm=36, length=4, widest=WARP, prefetches=True)
# The keys are the bytes of an element. A sine needs many registers, for the range reduction of huge arguments.
_SUMMING_SINES = {2: Tuning(2, blocks_per_sm=16, widest=WARP), 4: Tuning(1, blocks_per_sm=64, widest=WARP)}
_MANY_ARRAYS = 6
_FEWEST_SUMMED_ROWS = 16  # in a block; with fewer, its partial sums would add much to the traffic
_LARGEST_WASTE = 1.13  # the width that a row's tiles cover, over the row's own
_SECTOR_BYTES = 32

Pattern = tuple[bool, ...]  # the axes along which an array varies


class Layout(NamedTuple):
    """``shape`` has at least two axes: any that number the matrices, then rows and columns."""

    shape: tuple[int, ...]
    patterns: tuple[Pattern, ...]  # of the operands, then of the results
    fold: int = 1  # how many of the arrays' rows lie end to end in one of these
    size: int = 0  # if rows are folded, the number of elements, which may end within the last row

    def stored_shape(self, port: Port, pattern: Pattern, repeats: tuple[int, ...]) -> list[int]:
        """An array's shape in memory, with its parts before the last axis. It has ``repeats`` where it is fixed."""
        *outer, last = (size if varies else n for size, varies, n in zip(self.shape, pattern, repeats, strict=True))
        return [*outer, port.parts, last]


class Tiling(NamedTuple):
    length: int  # elements in a vector
    across: int  # threads along a row
    steps: int
    grid: tuple[int, ...]  # blocks along each axis
    overlaps: bool  # For `store_unaligned`: the last of every `summing` threads repeats the next one's vector.
    prefetches: bool

    @property
    def height(self) -> int:
        return self.steps * THREADS // self.across

    @property
    def width(self) -> int:
        return _vectors_of(self.across, self.overlaps) * self.length

    @property
    def summing(self) -> int:
        """How many threads add up their part of a row."""
        return min(self.across, WARP)

    @property
    def partials(self) -> tuple[int, ...]:
        """How many partial sums a sum along each axis is stored in."""
        *outer, rows, columns = self.grid
        return *outer, rows, columns * self.across // self.summing


def lay_out(fusion: Fusion, function: ScalarFunction) -> tuple[Layout, Tiling]:
    ports = (*fusion.operands, *fusion.results)
    layout = _merge_axes(fusion.shape, ports)
    streams = [port for port, pattern in zip(ports, layout.patterns, strict=True) if all(pattern[-2:])]
    itemsize = max((port.dtype.itemsize for port in streams), default=4)
    can_fold = all(port.parts == 1 for port in ports)
    sums_rows = not all(pattern[-2] for pattern in layout.patterns[len(fusion.operands) :])
    is_aligned = can_fold or layout.shape[-1] * itemsize % VECTOR_BYTES == 0
    arrays = sum(port.parts for port in streams)
    tuning = _tuning(function, arrays, itemsize, sums_rows=sums_rows, is_aligned=is_aligned)
    length = min(tuning.length, VECTOR_BYTES // itemsize)
    if length * min(port.dtype.itemsize for port in ports) < SHORTEST_BYTES:
        length = 1
    if can_fold:
        layout = _fold_rows(layout, _SECTOR_BYTES // itemsize, length)

    *outer, rows, columns = layout.shape
    overlaps = layout.fold == 1 and columns % length != 0
    if overlaps and columns < 4 * length:
        length, overlaps = 1, False
    across = min(tuning.widest, _threads_across(ceil_div(columns, length), overlaps))
    column_tiles, rows_at_once = ceil_div(columns, _vectors_of(across, overlaps) * length), THREADS // across
    steps = min(tuning.steps, ceil_div(rows, rows_at_once))
    row_blocks = ceil_div(rows, steps * rows_at_once)
    if sums_rows:
        filling = current_gpu().sms * tuning.blocks_per_sm // (math.prod(outer) * column_tiles)
        row_blocks = max(1, min(row_blocks, filling, rows // max(_FEWEST_SUMMED_ROWS, rows_at_once)))
    return layout, Tiling(length, across, steps, (*outer, row_blocks, column_tiles), overlaps, tuning.prefetches)


def _tuning(function: ScalarFunction, arrays: int, itemsize: int, *, sums_rows: bool, is_aligned: bool) -> Tuning:
    if not is_aligned:
        return _SUMMING_UNALIGNED if sums_rows else _STREAMING_UNALIGNED
    if not sums_rows:
        return _STREAMING if arrays <= 2 else _STREAMING_MANY
    if arrays >= _MANY_ARRAYS:
        return _SUMMING_MANY
    has_sines = any(x.primitive.name in SINES for x in equations(function.jaxpr))
    return _SUMMING_SINES[2 if itemsize <= 2 else 4] if has_sines else _SUMMING


def _vectors_of(threads: int, overlaps: bool) -> int:
    return threads - ceil_div(threads, WARP) * overlaps


def _threads_across(vectors: int, overlaps: bool = False) -> int:
    """The largest power of two whose tiles cover a row with little to spare."""
    threads, fewest = min(THREADS, power_of_two_from(vectors + overlaps)), WARP if overlaps else 4
    while threads > fewest and ceil_div(vectors, _vectors_of(threads, overlaps)) * threads > _LARGEST_WASTE * vectors:
        threads //= 2
    return threads


def _merge_axes(shape: tuple[int, ...], ports: tuple[Port, ...]) -> Layout:
    """Drop the axes of size 1, and merge neighbours along which the same arrays vary."""
    packed = any(port.parts > 1 for port in ports)
    sizes: list[int] = []
    varying: list[Pattern] = []
    for axis, size in enumerate(shape):
        along, apart = tuple(port.shape[axis] == size for port in ports), packed and axis == len(shape) - 1
        if varying and varying[-1] == along and not apart:
            sizes[-1] *= size
        elif size > 1 or apart:
            sizes.append(size)
            varying.append(along)
    if len(sizes) == 1 and not packed:  # A column, which folding then cuts into rows.
        sizes, varying = [*sizes, 1], varying * 2
    spare = max(0, 2 - len(sizes))
    return Layout((*[1] * spare, *sizes), tuple(zip(*[(True,) * len(ports)] * spare, *varying, strict=True)))


def _fold_rows(layout: Layout, alignment: int, length: int) -> Layout:
    """Lay rows end to end until they are aligned and fill the widest tiles."""
    if len(layout.shape) > 2 or (True, False) in layout.patterns:
        return layout
    (rows, columns), fold = layout.shape, 1
    while fold * columns % alignment or (fold < rows and _threads_across(ceil_div(fold * columns, length)) < THREADS):
        fold *= 2
    return Layout((ceil_div(rows, fold), fold * columns), layout.patterns, fold, rows * columns if fold > 1 else 0)
