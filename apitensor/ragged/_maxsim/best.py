"""The best k documents of each query, as a JAX primitive.

The documents are scored a batch at a time, and each batch competes with the best so far. So memory does not grow with
the index. Scores are ranked as integer keys, of which the lowest stands for a place that no document fills.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._arithmetic import ceil_div
from apitensor._array.dtypes import working_dtype
from apitensor._descriptions.ranking import from_key, to_key
from apitensor._descriptions.search import PADDING, Search
from apitensor._primitive.definition import Rules, Shape, define_primitive
from apitensor._primitive.trees import define_on_trees
from apitensor.ragged._maxsim import rules, xla
from apitensor.ragged._offsets import missing_unless

_BATCH_BYTES = 54 * 2**20  # of the kernels' intermediates. Each batch costs a few launches.
_SCORES_AT_ONCE = 2**19  # on the XLA path


def _shapes(search: Search, mask: Shape | None, *, k: int, precision: Any) -> list[Shape]:
    return [Shape((search.query_count, k), dtype) for dtype in (working_dtype(search.queries.dtype), jnp.int32)]


def _select(keys: jax.Array, ids: jax.Array, next_id: jax.Array, k: int) -> list[jax.Array]:
    """As the kernel `select`, for k ``ids``."""
    keys, places = lax.top_k(keys, k)
    return [keys, jnp.where(places < k, jnp.take_along_axis(ids, places, axis=1, mode="clip"), next_id + places - k)]


def _in_batches(
    search: Search,
    mask: jax.Array | None,
    k: int,
    most: int,
    score: Callable[[jax.Array, Search], jax.Array],
    select: Callable[..., list[jax.Array]],
) -> list[jax.Array]:
    """``score(whether the offsets hold, a batch)``. ``select`` must keep equal keys in order, which is that of ids."""
    valid, count, shape = xla.offsets_hold(search), search.document_count, (search.query_count, k)
    dtype = working_dtype(search.queries.dtype)
    key = jnp.dtype(f"int{8 * dtype.itemsize}")
    nothing, batches = jnp.iinfo(key).min, ceil_div(count, max(most, 1))
    size = ceil_div(count, max(batches, 1))

    def add_batch(number: jax.Array, best: list[jax.Array]) -> list[jax.Array]:
        first = jnp.minimum(number * size, count - size).astype(jnp.int32)  # The last batch overlaps the one before.
        offsets, ids = lax.dynamic_slice_in_dim(search.document_offsets, first, size + 1), lax.iota(jnp.int32, size)
        allowed = (jnp.diff(offsets) > 0) & (first + ids >= number * size)
        if mask is not None:
            allowed = allowed[None] & lax.dynamic_slice_in_dim(mask, first, size, axis=1)
        keys = jnp.where(allowed, to_key(score(valid, search.replace(document_offsets=offsets))), nothing)
        return select(jnp.concatenate([best[0], keys], axis=1), best[1], first, k)

    best = [jnp.full(shape, nothing, key), jnp.full(shape, PADDING, jnp.int32)]
    if batches and search.query_count:
        best = lax.fori_loop(0, batches, add_batch, best) if batches > 1 else add_batch(jnp.int32(0), best)
    inverted, ids = lax.sort((~best[0], best[1]), num_keys=2, is_stable=False)
    filled = valid & (~inverted > nothing)
    return [missing_unless(valid, jnp.where(filled, from_key(~inverted), -jnp.inf)), jnp.where(filled, ids, PADDING)]


def _xla(search: Search, mask: jax.Array | None, *, k: int, precision: Any) -> list[jax.Array]:
    def score(valid: jax.Array, batch: Search) -> jax.Array:
        return xla.scores_if(valid, batch, with_winners=False, precision=precision)[0]

    return _in_batches(search, mask, k, max(k, _SCORES_AT_ONCE // max(search.query_count, 1)), score, _select)


def _kernel(search: Search, mask: jax.Array | None, *, k: int, precision: Any) -> list[jax.Array]:
    from apitensor.pallas.ragged.maxsim import dense, selection

    def score(_: jax.Array, batch: Search) -> jax.Array:
        maxima = rules.token_maxima(batch, with_winners=False, precision=precision)[1]
        return dense.sum_by_query(maxima, batch, statuses=None)

    if not rules.has_products(search):
        return _xla(search, mask, k=k, precision=precision)
    # For each document: a maximum for each token, and a score and a key for each query.
    most = _BATCH_BYTES // (4 * (len(search.queries) + 2 * search.query_count))
    return _in_batches(search, mask, k, most, score, selection.select if k <= selection.MOST_SELECTED else _select)


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, k: int, precision: Any) -> Any:
    """Choosing has no derivative, so the tangent is that of the chosen documents as candidates."""
    results = best_documents(*operands, k=k, precision=precision)
    chosen = operands[0].replace(candidates=results[1])
    _, (tangent,) = rules.jvp([chosen], tangents[:1], with_winners=False, precision=precision)
    return results, [tangent, None]


best_documents = define_on_trees(
    "maxsim_topk", shape=_shapes, xla=_xla, kernel=_kernel, jvp=_jvp, unsupported=rules.why_no_kernel
)


def _largest_shapes(keys: Shape, *, k: int) -> list[Shape]:
    return [Shape((keys.shape[0], k), dtype) for dtype in (keys.dtype, jnp.int32)]


def _largest_kernel(keys: jax.Array, *, k: int) -> list[jax.Array]:
    from apitensor.pallas.ragged.maxsim import selection

    if k > selection.MOST_SELECTED:
        return list(lax.top_k(keys, k))
    return selection.select(keys, lax.broadcasted_iota(jnp.int32, (len(keys), k), 1), jnp.int32(k), k)


def _why_no_selection(keys: Shape, *, k: int) -> str | None:
    from apitensor.pallas.gpu.devices import why_no_kernels

    return why_no_kernels() if keys.dtype == jnp.int32 else "the kernel ranks scores of 32 bits"


# The k largest integers of each row and their places, in any order. Of equal ones the first win.
largest_keys: Callable[..., Any] = define_primitive(
    "largest_keys",
    Rules(
        shape=_largest_shapes,
        xla=lambda keys, *, k: list(lax.top_k(keys, k)),
        kernel=_largest_kernel,
        jvp=lambda operands, _, *, k: (largest_keys(*operands, k=k), [None, None]),
        unsupported=_why_no_selection,
        multiple_results=True,
    ),
)
