"""The tile sizes of attention's kernels. Tuned on an H200, on the benchmark's workloads."""

from typing import NamedTuple

from apitensor.pallas.gpu.devices import current_gpu, most_warpgroups
from apitensor.pallas.gpu.plain.tiles import WARPGROUP_ROWS, strip_width
from apitensor.pallas.ragged.attention.heads import Heads

_LONG = 512  # rows in a sequence, on average. From here matmuls set the time, and not the masks or a block's start.
_MOST_KEY_COLUMNS = 128  # for each of the two accumulators of the keys' gradients


class Tiling(NamedTuple):
    warpgroups: int = 1  # each has 64 resident rows
    heads: int = 1  # for each block
    streamed_rows: int = 64  # for each step
    stages: int = 4  # tiles, of which a step takes two
    parts: int = 1  # blocks that share the results' columns, where one has too few registers for them
    longest_first: bool = False  # whether blocks start in the order of their sequences' lengths


def _choose(resident: Heads, matrices: int, mean_length: float, *preferred: Tiling) -> Tiling:
    """Several small blocks on an SM hide each other's softmax, so the usual tiling has one warpgroup."""
    gpu, is_long = current_gpu(), mean_length >= _LONG
    several_heads = [Tiling(heads=2), Tiling(heads=3)] if resident.width <= 64 and not is_long else []
    options = [*preferred, *several_heads, Tiling(), Tiling(stages=2), Tiling(streamed_rows=32, stages=2)]

    def is_good(tiling: Tiling, warpgroups_per_sm: int) -> bool:
        rows = tiling.warpgroups * tiling.heads * matrices * WARPGROUP_ROWS + tiling.stages * tiling.streamed_rows
        fits = gpu.blocks_per_sm(2 * rows * resident.width + 1024) * tiling.warpgroups >= warpgroups_per_sm
        # Hopper's matmuls take at least 64 rows.
        suits_gpu = tiling.warpgroups <= most_warpgroups() and (tiling.streamed_rows >= 64 or not gpu.is_hopper)
        return fits and suits_gpu and resident.count % tiling.heads == 0

    return next(x for least in (2, 1) for x in options if is_good(x, least))._replace(longest_first=is_long)


def forward_tiling(q: Heads, mean_keys: float) -> Tiling:
    """Wide heads on long sequences would wait for the L2 cache, unless three warpgroups share each tile."""
    shared = [Tiling(warpgroups=3, streamed_rows=128)] if mean_keys >= _LONG and 64 < q.width <= 128 else []
    return _choose(q, 1, mean_keys, *shared)


def query_gradient_tiling(q: Heads, mean_keys: float) -> Tiling:
    return _choose(q, 2, mean_keys)


def key_gradient_tiling(k: Heads, mean_queries: float) -> Tiling:
    strips = k.width // strip_width(k.width)
    parts = next(n for n in range(1, strips + 1) if strips % n == 0 and k.width // n <= _MOST_KEY_COLUMNS)
    # mma holds both its sides in registers, which the accumulators of wide heads leave no room for.
    narrow = [Tiling(streamed_rows=32)] if k.width > 64 and strip_width(k.width) > 16 else []
    return _choose(k, 2, mean_queries, *narrow)._replace(parts=parts)
