"""What the match-matrix kernels share: the addresses of a tile, and products of tiles."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from apitensor._formula.scalar_function import ScalarFunction
from apitensor.pallas.ragged.pairs import PairShape
from apitensor.pallas.ragged.schedule import Pair, Tiling
from apitensor.pallas.triton.elementwise import evaluate
from apitensor.pallas.triton.launch import Buffer, all_of, ceil_div, div_rem, lanes

WIDEST_TILE = 128
STRIP = 8  # Columns of a product that are this far apart lie in one thread.
_VECTOR_BYTES = 16


def has_long_x(shape: PairShape, pairs: int) -> bool:
    """Whether a typical x fills half a tile, as far as the capacity tells."""
    return shape.x_capacity >= 32 * pairs


def tile_width(width: int) -> int:
    """How much of the feature axis one tile holds. A product needs at least 16."""
    return max(16, min(WIDEST_TILE, pl.next_power_of_2(width)))


def pieces_of(width: int) -> int:
    return ceil_div(width, tile_width(width))


def features(width: int, piece: jax.Array | int) -> tuple[jax.Array, jax.Array | None]:
    """The positions along a feature axis that a piece covers, and which of them exist."""
    positions = piece * tile_width(width) + lanes(tile_width(width))
    return positions, positions < width if width % tile_width(width) else None


def load_rows(array: Buffer, rows: jax.Array, real: jax.Array | None, piece: jax.Array | int = 0) -> jax.Array:
    """A piece of some rows; zeros stand in for what is not real."""
    columns, exist = features(array.shape[1], piece)
    return array.load(rows[:, None], columns[None, :], mask=all_of(None if real is None else real[:, None], exist))


def store_rows(array: Buffer, rows: jax.Array, real: jax.Array, piece: jax.Array, value: jax.Array) -> None:
    columns, exist = features(array.shape[1], piece)
    array.store(rows[:, None], columns[None, :], value=value, mask=all_of(real[:, None], exist))


def projection_rows(pair: Pair, rows: jax.Array, channels: int) -> jax.Array:
    """Where rows of a pair's matrix, which go channel by channel, lie in the projection, which goes token by token."""
    channel, token = div_rem(rows, pair.x_length)
    return (pair.x_start + token) * channels + channel


def matrix_rows(pair: Pair, tiling: Tiling, channels: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The rows of the pair's tile, which of them exist, and their `projection_rows`."""
    rows = pair.tile * tiling.rows + lanes(tiling.rows)
    return rows, rows < pair.x_length * channels, projection_rows(pair, rows, channels)


def load_entries(matrices: Buffer, pair: Pair, rows: jax.Array, real: jax.Array, columns: jax.Array) -> jax.Array:
    positions, exist = entries_at(pair, rows, real, columns)
    return matrices.load(positions, mask=exist)


def entries_at(pair: Pair, rows: jax.Array, real: jax.Array, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The positions of a tile of a pair's matrix, and which of them exist."""
    positions = (pair.entry_start + rows * pair.y_length)[:, None] + columns[None, :]
    return positions, real[:, None] & (columns < pair.y_length)[None, :]


def loop_by_alignment(pair: Pair, dtype: jnp.dtype, steps: jax.Array, step: Callable[..., Any], start: Any) -> Any:
    """A loop of ``step(pair, index, carry)``, compiled twice: matrix rows on 16-byte bounds move in 16-byte vectors."""
    vector = _VECTOR_BYTES // dtype.itemsize
    is_aligned = (pair.entry_start | pair.y_length) & (vector - 1) == 0
    # Rounding down changes nothing in an aligned pair, but shows the alignment to the compiler.
    entry_start, y_length = (lax.div(n, jnp.int32(vector)) * vector for n in (pair.entry_start, pair.y_length))
    aligned = pair._replace(entry_start=entry_start, y_length=y_length)
    # One loop after the other, of which one is empty. In two branches they would not share their buffers.
    aligned_steps = steps * is_aligned.astype(jnp.int32)
    carry = lax.fori_loop(0, aligned_steps, functools.partial(step, aligned), start)
    return lax.fori_loop(0, steps - aligned_steps, functools.partial(step, pair), carry)


def product(a: jax.Array, b: jax.Array, axes: tuple[int, int], precision: Any) -> jax.Array:
    """``a`` and ``b`` contracted over one axis each, in float32."""
    precision = precision if a.dtype == jnp.float32 and precision else lax.Precision.DEFAULT
    dimensions = (((axes[0],), (axes[1],)), ((), ()))
    return lax.dot_general(a, b, dimensions, precision=precision, preferred_element_type=jnp.float32)


def zeros_for_product(rows: int, columns: int) -> jax.Array:
    """Zeros that come out of a product. What is made from them can enter the next one straight from the registers."""
    return product(jnp.zeros((rows, 16), jnp.float16), jnp.zeros((columns, 16), jnp.float16), (1, 1), None)


def tile_products(
    left: Callable[[Any], jax.Array], width: int, precision: Any
) -> Callable[[Callable[[Any], jax.Array]], jax.Array]:
    """Multiplies the rows ``left(piece)`` by any rows ``right(piece)``. Narrow ones are loaded once, here."""
    if pieces_of(width) == 1:
        kept = left(0)
        return lambda right: product(kept, right(0), (1, 1), precision)

    def products(right: Callable[[Any], jax.Array]) -> jax.Array:
        def of_piece(piece: Any) -> jax.Array:
            return product(left(piece), right(piece), (1, 1), precision)

        return lax.fori_loop(1, pieces_of(width), lambda piece, total: total + of_piece(piece), of_piece(0))

    return products


def row_products(
    pair: Pair, sources: jax.Array, real: jax.Array, projection: Buffer, y: Buffer, precision: Any
) -> Callable[[jax.Array], jax.Array]:
    """A function from columns to that tile of the pair's matrix, for the rows ``sources`` of the projection."""
    products = tile_products(functools.partial(load_rows, projection, sources, real), y.shape[1], precision)
    return lambda columns: products(functools.partial(load_rows, y, pair.y_start + columns, columns < pair.y_length))


def activate(activation: ScalarFunction | None, scores: jax.Array) -> jax.Array:
    return scores if activation is None else evaluate(activation, scores).astype(jnp.float32)


def column_strips(first: jax.Array, tile: jax.Array) -> Iterator[tuple[jax.Array, jax.Array]]:
    """A tile that starts at column ``first`` in strips, from the left, each with its columns."""
    for index, strip in enumerate(jnp.split(tile, tile.shape[1] // STRIP, axis=1)):
        yield first + index * STRIP + lax.broadcasted_iota(jnp.int32, strip.shape, 1), strip
