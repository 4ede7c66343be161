"""What the kernels of `match` and `topk` share: the rows of a projection, their mainloop, and the activation.

The projection is ``x @ w``, with a row for each token of x and each channel. It is stored token by token, while the
rows of a pair's match matrix go channel by channel.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._arithmetic import Index, div_rem
from apitensor._formula.scalar_function import ScalarFunction
from apitensor.pallas.gpu.chained_mainloop import ChainedMainloop
from apitensor.pallas.gpu.mainloop import WIDEST_PIECE, Left, Mainloop
from apitensor.pallas.gpu.persistent import Tiling
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.elementwise import convert, evaluate
from apitensor.pallas.gpu.ptx.tiles import Rows
from apitensor.pallas.gpu.tile_scheduler import PairTile


def projection_rows(pair: PairTile, first: Index, channels: int) -> Rows:
    """The rows of the projection that belong to the rows of a pair's matrix from ``first`` on."""
    if channels == 1:
        return pair.x_start + first

    def locate(row: jax.Array) -> jax.Array:
        channel, token = div_rem(first + row, jnp.maximum(pair.x_length, 1))
        return (pair.x_start + token) * channels + channel

    return locate


def as_operands(captured: Sequence[jax.Array]) -> list[jax.Array]:
    """The scalars that an activation captured, as arrays that `activator` can load."""
    return [x[None] for x in captured]


def activator(activation: ScalarFunction | None, captured: Sequence[Buffer]) -> Callable[[jax.Array], jax.Array]:
    """The activation as a function of a tile's float32 scores."""
    scalars = [x.load(0) for x in captured]
    return lambda scores: (
        scores if activation is None else convert(evaluate(activation, *scalars, scores)[0], jnp.float32)
    )


def mainloop_options(projection: Any, y: Any, tiling: Tiling) -> Iterator[Mainloop | ChainedMainloop]:
    """The mainloops that can multiply `projected_rows` by y, from the fastest to the smallest."""
    if y.dtype.itemsize == 2 and 0 < y.shape[1] <= WIDEST_PIECE:
        mainloops = list(ChainedMainloop.options(projection, y, stages=tiling.stages))
        if mainloops[0].tiles.barriers:  # Chaining pays only with TMA.
            return iter(mainloops)
    return Mainloop.options(projection, y, rows=tiling.rows, columns=tiling.columns, stages=tiling.stages)


def projected_rows(projection: Buffer, channels: int) -> Left:
    """For each tile, the rows of its pair's projection from the tile's first on, in the order of storage."""
    return lambda pair: (projection, pair.x_start * channels + pair.first, pair.x_length * channels - pair.first)
