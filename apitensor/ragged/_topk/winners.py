"""The products that won a pooling, as a function of the rows that made them.

``winners[k, r]`` is the row of y that gave row r its k-th product, or -1. Choosing winners has no derivative, so a
pooling's tangent is that of these few products, whose transposes need neither the matrix nor the search again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.dtypes import working_dtype
from apitensor._descriptions.codes import unpack
from apitensor._descriptions.pairs import PairShape
from apitensor._descriptions.search import Mentions
from apitensor._primitive.definition import Shape
from apitensor.ragged._match.xla import gather_rows
from apitensor.ragged._offsets import grouped, missing_unless, pairs_hold, take_rows
from apitensor.ragged._trilinear import TrilinearForm, why_no_product_kernel

MOST_RANKS_IN_KERNEL = 16  # Each rank takes registers, and code of its own.
_GATHERED_AT_ONCE = 2**20  # elements, which bounds the XLA path's temporary memory


def won_products(
    rows: jax.Array,
    y: jax.Array,
    winners: jax.Array,
    offsets: Sequence[jax.Array],
    bits: int | None = None,
    **params: Any,
) -> jax.Array:
    """``rows[r] · y[winners[k, r]]``, unrounded; 0 where there is no winner. See `pallas.ragged.topk.winners`.

    With ``bits``, y holds packed codes.
    """
    result = Shape(winners.shape, working_dtype(jnp.promote_types(rows.dtype, y.dtype)))
    return _products(rows, y, winners, *offsets, result=result, bits=bits, **params)


def _in_chunks(update: Callable[..., Any], start: Any, width: int, winners: jax.Array, *others: jax.Array) -> Any:
    """Scan ``update(carry, winners, *others)`` over the ranks, as many at a time as is worth a step."""
    ranks, count = winners.shape
    chunk = max(1, min(ranks, _GATHERED_AT_ONCE // max(1, count * width)))
    shape, padding = (-(-ranks // chunk), chunk, count), ((0, -ranks % chunk), (0, 0))
    chunks = [jnp.pad(x, padding, constant_values=-1).reshape(shape) for x in (winners, *others)]
    return lax.scan(lambda carry, chunk: update(carry, *chunk), start, chunks)


def _won_rows(y: jax.Array, winners: jax.Array, bits: int | None, width: int) -> jax.Array:
    if bits:
        return unpack(take_rows(y, winners, winners >= 0), bits)[..., :width].astype(jnp.float32)
    return gather_rows(y, jnp.where(winners >= 0, winners, len(y)))


def _products_xla(
    rows: jax.Array, y: jax.Array, winners: jax.Array, *_: Any, result: Shape, bits: int | None, **params: Any
) -> jax.Array:
    def multiply(_: None, winners: jax.Array) -> tuple[None, jax.Array]:
        return None, jnp.where(winners >= 0, (_won_rows(y, winners, bits, width) * rows).sum(-1), 0)

    width = rows.shape[1]
    return lax.collapse(_in_chunks(multiply, None, width, winners)[1], 0, 2)[: len(winners)].astype(result.dtype)


def _nan_for_bad_offsets(gradient: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def checked(*operands: jax.Array, result: Shape, shape: PairShape, **params: Any) -> jax.Array:
        valid = pairs_hold(operands[3], operands[4], shape)
        return missing_unless(valid, gradient(*operands, result=result, **params).astype(result.dtype))

    return checked


def _row_gradient_xla(
    weights: jax.Array, y: jax.Array, winners: jax.Array, *_: Any, result: Shape, bits: int | None, **params: Any
) -> jax.Array:
    def add(total: jax.Array, winners: jax.Array, weights: jax.Array) -> tuple[jax.Array, None]:
        won = _won_rows(y, winners, bits, result.shape[1])
        return total + (jnp.where(winners >= 0, weights, 0)[..., None] * won).sum(0), None

    return _in_chunks(add, jnp.zeros(result.shape, weights.dtype), result.shape[1], winners, weights)[0]


def _y_gradient_xla(
    weights: jax.Array, rows: jax.Array, winners: jax.Array, *_: Any, result: Shape, **params: Any
) -> jax.Array:
    def add(total: jax.Array, winners: jax.Array, weights: jax.Array) -> tuple[jax.Array, None]:
        return total.at[winners].add(weights[..., None] * rows, mode="drop", wrap_negative_indices=False), None

    total = jnp.zeros(result.shape, weights.dtype)
    return _in_chunks(add, total, rows.shape[1], winners, weights)[0] if total.size else total


def _row_gradient_kernel(*operands: jax.Array, result: Shape, bits: int | None, **params: Any) -> jax.Array:
    from apitensor.pallas.ragged.maxsim.large import query_gradient as large
    from apitensor.pallas.ragged.topk.winners import row_gradient

    weights, y, winners, _, y_offsets, *naming = operands
    if params["all_against_all"] and not naming and y.dtype == result.dtype and large.takes(y, winners):
        return large.query_gradient(weights, y, winners, y_offsets)
    return row_gradient(weights, y, winners, dtype=result.dtype, bits=bits)[:, : result.shape[1]]


def _why_no_y_gradient(weights: Shape, *others: Shape, all_against_all: bool, **params: Any) -> str | None:
    if all_against_all or len(weights) <= MOST_RANKS_IN_KERNEL:
        return why_no_product_kernel(weights, *others, **params)
    return f"the kernel takes k up to {MOST_RANKS_IN_KERNEL}"


def _y_gradient_kernel(*operands: Any, bits: None, all_against_all: bool, shape: PairShape, **params: Any) -> Any:
    from apitensor.pallas.ragged.maxsim.backward import document_gradient
    from apitensor.pallas.ragged.maxsim.large import backward as large
    from apitensor.pallas.ragged.topk.winners import y_gradient

    weights, rows, winners, x_offsets, y_offsets, *naming = operands
    if all_against_all and not naming and large.takes(rows, len(winners), params["result"]):
        return large.document_gradient(weights, rows, winners, x_offsets[-1], y_offsets, params["result"])
    if all_against_all and not naming:
        return document_gradient(weights, rows, winners, x_offsets[-1], y_offsets, **params)
    mentions = Mentions(naming[0], *grouped(naming[1].ravel(), len(y_offsets) - 1)) if naming else None
    return y_gradient(weights, rows, winners, x_offsets, y_offsets, mentions, shape=shape, **params)


_form = TrilinearForm()
_products = _form.define("winners_products", "ry->g", xla=_products_xla, kernel=None)
_form.define(
    "winners_row_gradient",
    "gy->r",
    xla=_nan_for_bad_offsets(_row_gradient_xla),
    kernel=_nan_for_bad_offsets(_row_gradient_kernel),
)
_form.define(
    "winners_y_gradient",
    "gr->y",
    xla=_nan_for_bad_offsets(_y_gradient_xla),
    kernel=_y_gradient_kernel,
    unsupported=_why_no_y_gradient,
)
