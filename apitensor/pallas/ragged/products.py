"""What the kernels that multiply share: the sizes of pieces, the rows of a projection, and the activation."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from apitensor._formula.scalar_function import ScalarFunction
from apitensor.pallas.arithmetic import Index, div_rem, round_up
from apitensor.pallas.mosaic.maths import convert, evaluate
from apitensor.pallas.mosaic.memory import Buffer
from apitensor.pallas.mosaic.tiles import STRIP_BYTES, Rows
from apitensor.pallas.ragged.pairs import PairShape
from apitensor.pallas.ragged.schedule import Pair

WIDEST_PIECE = 128  # of a result, whose sums fill a thread's registers
DEEPEST_PIECE_BYTES = 256  # of the summed axis, for one step


def has_long_x(shape: PairShape, pairs: int) -> bool:
    """Whether a typical x fills half a tile, as far as the capacity tells."""
    return shape.x_capacity >= 32 * pairs


def piece_width(width: int, dtype: jnp.dtype) -> int:
    """How many of a result's features one block sums."""
    return min(WIDEST_PIECE, round_up(max(width, 1), STRIP_BYTES // dtype.itemsize))


def piece_depth(depth: int, dtype: jnp.dtype, deepest: int = DEEPEST_PIECE_BYTES) -> int:
    return max(1, min(depth, deepest // dtype.itemsize))


def projection_rows(pair: Pair, first: Index, channels: int) -> Rows:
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
