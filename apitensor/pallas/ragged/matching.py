"""What the kernels that multiply share: the sizes of pieces, the rows of a projection, and the activation."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._arithmetic import Index, div_rem
from apitensor._descriptions.pairs import PairShape
from apitensor._formula.scalar_function import ScalarFunction
from apitensor.pallas.gpu.chained_mainloop import ChainedMainloop
from apitensor.pallas.gpu.mainloop import WIDEST_PIECE, Mainloop, Operand
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.elementwise import convert, evaluate
from apitensor.pallas.gpu.ptx.tiles import Rows
from apitensor.pallas.gpu.tile_scheduler import PairTile, Tiling


def has_long_x(shape: PairShape, pairs: int) -> bool:
    """Whether a typical x fills half a tile, as far as the capacity tells."""
    return shape.x_capacity >= 32 * pairs


def projection_rows(pair: PairTile, first: Index, channels: int) -> Rows:
    """Where rows of a pair's matrix, which go channel by channel, lie in the projection, which goes token by token."""
    if channels == 1:
        return pair.x_start + first

    def locate(row: jax.Array) -> jax.Array:
        channel, token = div_rem(first + row, jnp.maximum(pair.x_length, 1))
        return (pair.x_start + token) * channels + channel

    return locate


def as_operands(captured: Sequence[jax.Array]) -> list[jax.Array]:
    """Scalars, as `activator` reads them."""
    return [x[None] for x in captured]


def activator(activation: ScalarFunction | None, captured: Sequence[Buffer]) -> Callable[[jax.Array], jax.Array]:
    scalars = [x.load(0) for x in captured]
    return lambda scores: (
        scores if activation is None else convert(evaluate(activation, *scalars, scores)[0], jnp.float32)
    )


def mainloop_options(projection: Any, y: Any, tiling: Tiling) -> Iterator[Mainloop | ChainedMainloop]:
    """For the products of `projected_rows` with y."""
    if y.dtype.itemsize == 2 and 0 < y.shape[1] <= WIDEST_PIECE:
        mainloops = list(ChainedMainloop.options(projection, y, stages=tiling.stages))
        if mainloops[0].tiles.barriers:  # Plain copies gain nothing from a chain.
            return iter(mainloops)
    return Mainloop.options(projection, y, rows=tiling.rows, columns=tiling.columns, stages=tiling.stages)


def projected_rows(projection: Buffer, channels: int) -> Callable[[PairTile], Operand]:
    """A tile of a pair's projection, which goes token by token."""
    return lambda pair: (projection, pair.x_start * channels + pair.first, pair.x_length * channels - pair.first)
