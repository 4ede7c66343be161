"""Top-k pooling as JAX primitives.

Each gives the means, ``[projection rows, len(ks)]``, and when it is differentiated also the winners,
``[ranks, projection rows]``: the rows of y that gave the largest entries. Nothing else is kept for the backward pass.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.dtypes import working_dtype
from apitensor._descriptions.pairs import PairShape
from apitensor._descriptions.ranking import top_means
from apitensor._formula.scalar_function import ScalarFunction
from apitensor._primitive.definition import Rules, Shape, define_primitive, jvp_through
from apitensor.nn._fused import evaluate
from apitensor.ragged._match.projection import project, project_real_rows, projection_for_kernel
from apitensor.ragged._offsets import lay_out_pairs, locate, pairs_hold, take_rows
from apitensor.ragged._topk import xla
from apitensor.ragged._topk.winners import MOST_RANKS_IN_KERNEL, won_products
from apitensor.ragged._trilinear import why_no_product_kernel


def _unsupported(
    *operands: Shape, shape: PairShape, ks: tuple[int, ...], activation: Any = None, precision: Any = None, **_: Any
) -> str | None:
    from apitensor.pallas.gpu.ptx import elementwise

    if shape.ranks(ks) > MOST_RANKS_IN_KERNEL:
        return f"the kernel takes k up to {MOST_RANKS_IN_KERNEL}, not {ks[-1]}"
    if activation is not None and elementwise.why_not_in_kernel(activation):
        return f"the kernel cannot lower the activation {activation.name}"
    return why_no_product_kernel(*operands, precision=precision)


def _search(
    bind: Callable[..., Any], operands: Sequence[jax.Array], offsets: Sequence[jax.Array], **params: Any
) -> Any:
    """The results that ``params`` ask for, and the winners, which are -1 for rows that the kernel leaves alone."""
    shape, asked = params["shape"], params.pop("results")
    count = len(asked[0])
    results = bind(*operands, results=(asked[0], Shape((shape.ranks(params["ks"]), count), jnp.int32)), **params)
    real = pairs_hold(offsets[0], offsets[1], shape) & (lax.iota(jnp.int32, count) < offsets[0][-1] * shape.channels)
    return results[: len(asked)], jnp.where(real, results[1], -1)


def _with_tangent(
    results: list[jax.Array],
    largest: Callable[..., jax.Array],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    ks: Any,
) -> tuple[list[jax.Array], list[Any]]:
    """``largest(*primals)`` gives the winners' entries again, as something that JAX can differentiate."""

    def means(*arguments: jax.Array) -> jax.Array:
        return jnp.stack(top_means(largest(*arguments), ks), axis=1).astype(results[0].dtype)

    _, tangent = jvp_through(means, primals, tangents)
    return results, [tangent, None][: len(results)]


def _matrices_jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    shape, (_, *offsets) = params["shape"], operands
    results, winners = _search(pool_matrices, operands, offsets, **params)
    pairs = lay_out_pairs(offsets[0], offsets[1], shape)
    pair, token = locate(pairs.x_starts, lax.iota(jnp.int32, shape.x_capacity)[:, None])
    row = lax.iota(jnp.int32, shape.channels) * pairs.x_lengths[pair] + token
    entries = winners + (pairs.entry_starts[pair] + row * pairs.y_lengths[pair] - pairs.y_starts[pair]).ravel()

    def largest(matrices: jax.Array, *_: jax.Array) -> jax.Array:
        return take_rows(matrices, entries, winners >= 0).astype(working_dtype(matrices.dtype))

    return _with_tangent(results, largest, operands, tangents, params["ks"])


def _products_jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    offsets, activation = operands[2:4], params["activation"]
    results, winners = _search(pool_products, operands, offsets, **params)
    options = {"shape": params["shape"], "precision": params["precision"], "all_against_all": False}

    def largest(projection: jax.Array, y: jax.Array, _x_offsets: Any, _y_offsets: Any, *captured: Any) -> jax.Array:
        scores = won_products(projection, y, winners, offsets, **options)
        if activation is None:
            return scores
        # As in `map_rows`: where there is no winner, a real score stands in, so that no slope is 0 × inf.
        stand_in = lax.stop_gradient(jnp.where(winners >= 0, scores, -jnp.inf)).max(initial=-jnp.inf)
        scores = jnp.where(winners >= 0, scores, jnp.where(jnp.isfinite(stand_in), stand_in, 1))
        return jnp.where(winners >= 0, evaluate(activation, *captured, scores), 0).astype(scores.dtype)

    return _with_tangent(results, largest, operands, tangents, params["ks"])


def _products_xla(*operands: jax.Array, activation: ScalarFunction | None, **params: Any) -> list[jax.Array]:
    function = None if activation is None else functools.partial(activation, *operands[4:])
    return xla.pool_products(*operands[:4], activation=function, **params)


def _pool_matrices_kernel(*operands: jax.Array, **params: Any) -> Any:
    from apitensor.pallas.ragged.topk.forward import pool_matrices

    return pool_matrices(*operands, **params)


def _pool_products_kernel(*operands: jax.Array, **params: Any) -> Any:
    from apitensor.pallas.ragged.topk.forward import pool_products

    return pool_products(*operands, **params)


def _project_and_pool_xla(x: jax.Array, w: jax.Array, *rest: jax.Array, **params: Any) -> list[jax.Array]:
    return _products_xla(project(x, w, params["precision"]), *rest, **params)


def _project_and_pool_kernel(x: jax.Array, w: jax.Array, *rest: jax.Array, precision: Any, **params: Any) -> Any:
    from apitensor.pallas.ragged.projecting import can_project
    from apitensor.pallas.ragged.topk import forward

    shape, (y, x_offsets, *_) = params["shape"], rest
    if shape.ranks(params["ks"]) <= forward.MOST_RANKS_BESIDE_W and can_project(x, w, y, shape, len(x_offsets) - 1):
        return forward.project_and_pool(x, w, *rest, **params)
    return forward.pool_products(projection_for_kernel(x, w, precision), *rest, precision=precision, **params)


def _in_two_steps(x: jax.Array, w: jax.Array, *rest: jax.Array, **params: Any) -> list[jax.Array]:
    """The derivatives need the projection in memory."""
    return pool_products(project_real_rows(x, w, rest[1], precision=params["precision"]), *rest, **params)


def _define(name: str, **rules: Any) -> Callable[..., list[jax.Array]]:
    shared: dict[str, Any] = {"shape": lambda *_, results, **params: list(results), "unsupported": _unsupported}
    return define_primitive(name, Rules(multiple_results=True, **shared, **rules))


# (matrices, x's offsets, y's offsets)
pool_matrices = _define(
    "topk_mean",
    xla=xla.pool_matrices,
    kernel=_pool_matrices_kernel,
    jvp=_matrices_jvp,
)
# (projection, y, x's offsets, y's offsets, *what the activation captured)
pool_products = _define(
    "match_topk",
    xla=_products_xla,
    kernel=_pool_products_kernel,
    jvp=_products_jvp,
)
# (x, w, and the rest as before). It gives no winners.
project_and_pool = _define(
    "match_topk",
    xla=_project_and_pool_xla,
    kernel=_project_and_pool_kernel,
    jvp=functools.partial(jvp_through, _in_two_steps),
)
