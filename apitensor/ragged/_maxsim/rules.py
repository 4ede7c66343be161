"""The scores of a `Search` as a JAX primitive.

When it is differentiated it also gives the winners, ``[documents per query, tokens]``: for each token, the row that
scored best in each document that its query meets, or -1 if there is none. Those of spare tokens may be anything.
Nothing else is kept for the backward pass.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.dtypes import working_dtype
from apitensor._descriptions.search import Search
from apitensor._primitive.definition import Shape
from apitensor._primitive.trees import define_on_trees
from apitensor.ragged._maxsim import xla
from apitensor.ragged._offsets import take_rows
from apitensor.ragged._topk.winners import won_products
from apitensor.ragged._trilinear import bilinear_tangent, why_no_product_kernel


def _shapes(search: Search, *, with_winners: bool, **_: Any) -> list[Shape]:
    result = Shape((search.query_count, search.documents_per_query), working_dtype(search.queries.dtype))
    return [result, Shape((search.documents_per_query, len(search.queries)), jnp.int32)][: 1 + with_winners]


def why_no_kernel(search: Search, *_: Any, precision: Any, **params: Any) -> str | None:
    if (reason := why_no_product_kernel(search.queries, precision=precision)) or search.is_plain:
        return reason
    from apitensor.pallas.ragged.maxsim.gathered import why_not

    return why_not(search, precision)


def has_products(search: Search) -> bool:
    return bool(len(search.queries) and search.query_count and search.documents_per_query)


def token_maxima(search: Search, *, with_winners: bool, precision: Any) -> list[jax.Array]:
    """By the kernel that suits the operands."""
    from apitensor.pallas.ragged.maxsim import dense, gathered
    from apitensor.pallas.ragged.maxsim.large import forward

    if forward.takes(search, precision):
        return forward.token_maxima(search, xla.offsets_hold(search), with_winners=with_winners, precision=precision)
    if search.is_plain:
        return dense.token_maxima(search, with_winners=with_winners, precision=precision)
    statuses, maxima, *winners = gathered.token_maxima(search, with_winners=with_winners, precision=precision)
    return [statuses, maxima, *(xla.unless_empty(x, search) for x in winners)]


def _kernel(search: Search, **params: Any) -> list[jax.Array]:
    from apitensor.pallas.ragged.maxsim.dense import sum_by_query

    if not has_products(search):
        return xla.scores(search, **params)
    statuses, maxima, *winners = token_maxima(search, **params)
    return [sum_by_query(maxima, search, statuses), *winners]


def jvp(operands: Sequence[Search], tangents: Sequence[Search], *, with_winners: bool, precision: Any) -> Any:
    (search,), (moving,) = operands, tangents
    results, valid = scores(search, with_winners=True, precision=precision), xla.offsets_hold(search)
    query_offsets, document_offsets, winners = search.query_offsets, search.document_offsets, results[1]
    # To clear the spare tokens moves far fewer bytes than to clear their winners. Bad offsets must give NaN in all.
    is_real = lax.iota(jnp.int32, len(search.queries))[:, None] < jnp.where(
        valid, query_offsets[-1], len(search.queries)
    )
    queries, moving_queries = jax.tree.map(lambda x: jnp.where(is_real, x, 0), (search.queries, moving.queries))
    # The backward kernel takes the documents as pairs whose x are empty but for the last, which has every token.
    as_pairs = jnp.zeros_like(document_offsets).at[-1].set(jnp.where(valid, query_offsets[-1], -1))
    as_pairs = as_pairs if len(as_pairs) > 1 else jnp.where(valid, 0, as_pairs)
    products = functools.partial(
        won_products,
        winners=winners,
        offsets=(
            as_pairs,
            document_offsets,
            *(() if search.candidates is None else (query_offsets, search.candidates)),
        ),
        all_against_all=True,
        shape=search.shape,
        precision=precision,
        bits=search.bits,
    )

    def scaled_products(queries: jax.Array, scales: jax.Array) -> jax.Array:
        return products(queries, search.documents) * take_rows(scales, winners, winners >= 0)

    if search.bits:
        best = bilinear_tangent(scaled_products, (queries, search.scales), (moving_queries, moving.scales))
    else:
        best = bilinear_tangent(products, (queries, search.documents), (moving_queries, moving.documents))
    return results[: 1 + with_winners], [xla.sum_by_query(best.T, query_offsets), None][: 1 + with_winners]


scores = define_on_trees("maxsim", shape=_shapes, xla=xla.scores, kernel=_kernel, jvp=jvp, unsupported=why_no_kernel)
