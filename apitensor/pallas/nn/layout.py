"""A fused operation as matrices, and how those are cut into tiles."""

import math
from typing import NamedTuple

from apitensor._formula.scalar_function import ScalarFunction, equations
from apitensor.pallas.arithmetic import ceil_div, power_of_two_from
from apitensor.pallas.nn.fusion import Fusion, Port
from apitensor.pallas.triton.tiles import VECTOR_BYTES, tile_width, warps_for


class Tuning(NamedTuple):
    vectors: int  # of each array in a tile
    vector_bytes: int = VECTOR_BYTES
    fewest_blocks: int = 0  # that keep the GPU full, where a block could sum many rows
    widest: int = 128  # vectors in a row of a tile
    warps: int = 4


# Tuned on an H100 and an H200, on the benchmark's workloads. With many arrays, as in an LSTM, registers run short.
_STREAMING = Tuning(256)
_STREAMING_MANY = Tuning(128)
_UNALIGNED_MANY = Tuning(128, vector_bytes=4)  # Each element then needs an address of its own.
# Narrow tiles make more blocks than run at once for the same partial sums, which evens out the multiprocessors' loads.
_SUMMING = Tuning(512, fewest_blocks=1024, widest=32, warps=16)
_SUMMING_MANY = Tuning(256, vector_bytes=8, fewest_blocks=2048, widest=32, warps=8)
_ONLY_SUMMING, _ONLY_SUMMING_NARROW = Tuning(256, fewest_blocks=1024), Tuning(128, fewest_blocks=1024)
# A sine needs many registers, for the sake of huge arguments, so blocks are smaller.
_SUMMING_SINES = Tuning(256, fewest_blocks=1024, widest=32, warps=8)
_SINES = frozenset({"sin", "cos", "tan"})
_MANY_ARRAYS = 6
_SUMMED_BYTES = 256  # of each column, in a block: the partial sums then add about 1% to the traffic
_FEWEST_SUMMED_ROWS = 4
_SECTOR_BYTES = 32

Pattern = tuple[bool, ...]  # the axes along which an array varies


class Layout(NamedTuple):
    """``shape`` has at least two axes: any that number the matrices, then rows and columns."""

    shape: tuple[int, ...]
    patterns: tuple[Pattern, ...]  # of the operands, then of the results
    fold: int = 1  # how many of the arrays' rows lie end to end in one of these
    size: int = 0  # if rows are folded, the number of elements, which may end within the last row

    def stored_shape(self, port: Port, pattern: Pattern, repeats: tuple[int, ...]) -> list[int]:
        """The shape in memory, with the parts as the axis before the last. Where it does not vary, ``repeats``."""
        *outer, last = (size if varies else n for size, varies, n in zip(self.shape, pattern, repeats, strict=True))
        return [*outer, port.parts, last]


class Tiling(NamedTuple):
    height: int
    width: int
    lanes: int  # elements in a vector
    steps: int  # tiles that a block takes, all in the same columns
    grid: tuple[int, ...]  # blocks along each axis
    warps: int


def lay_out(fusion: Fusion, function: ScalarFunction) -> tuple[Layout, Tiling]:
    ports = (*fusion.operands, *fusion.results)
    layout = _merge_axes(fusion.shape, ports)
    streams = [port for port, pattern in zip(ports, layout.patterns, strict=True) if all(pattern[-2:])]
    many = sum(port.parts for port in streams) >= _MANY_ARRAYS
    itemsize = max((port.dtype.itemsize for port in streams), default=4)
    can_fold = all(port.parts == 1 for port in ports)
    aligned = can_fold or layout.shape[-1] * itemsize % VECTOR_BYTES == 0
    have_rows = [pattern[-2] for pattern in layout.patterns[len(fusion.operands) :]]
    tuning = _tuning(function, have_rows, many=many, aligned=aligned, narrow=itemsize < 4)
    lanes = max(1, tuning.vector_bytes // itemsize)
    if can_fold:
        layout = _fold_rows(layout, _SECTOR_BYTES // itemsize, tuning.widest * lanes)

    *outer, rows, columns = layout.shape
    width = tile_width(columns, 4 * lanes, tuning.widest * lanes)
    height = min(tuning.vectors * lanes // width, power_of_two_from(rows))
    column_tiles, steps = ceil_div(columns, width), 1
    if tuning.fewest_blocks:
        affordable = max(_FEWEST_SUMMED_ROWS, math.prod(outer) * rows * column_tiles // tuning.fewest_blocks)
        steps = ceil_div(min(rows, affordable, _SUMMED_BYTES // itemsize), height)
    grid = (*outer, ceil_div(rows, height * steps), column_tiles)
    return layout, Tiling(height, width, lanes, steps, grid, warps_for(height * width // lanes, tuning.warps))


def _tuning(function: ScalarFunction, have_rows: list[bool], *, many: bool, aligned: bool, narrow: bool) -> Tuning:
    """``have_rows`` says of each result that it is not summed over the rows."""
    if all(have_rows):
        if many:
            return _STREAMING_MANY if aligned else _UNALIGNED_MANY
        return _STREAMING
    if many:
        return _SUMMING_MANY
    if not any(have_rows):
        return _ONLY_SUMMING_NARROW if narrow else _ONLY_SUMMING
    if narrow and any(x.primitive.name in _SINES for x in equations(function.jaxpr)):
        return _SUMMING_SINES
    return _SUMMING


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


def _fold_rows(layout: Layout, alignment: int, widest: int) -> Layout:
    """Lay rows end to end until they are aligned and fill the widest tiles."""
    if len(layout.shape) > 2 or (True, False) in layout.patterns:
        return layout
    (rows, columns), fold = layout.shape, 1
    while fold * columns % alignment or (fold < rows and tile_width(fold * columns, 1, widest) < widest):
        fold *= 2
    return Layout((ceil_div(rows, fold), fold * columns), layout.patterns, fold, rows * columns if fold > 1 else 0)
