"""Every query against every document as a JAX primitive.

It gives the scores, and when it is differentiated also the winners, ``[D, query capacity]``: for each query token the
row of each document that scored best. Nothing else is kept for the backward pass.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.dtypes import working_dtype
from apitensor._primitive.definition import Rules, Shape, define_primitive
from apitensor.pallas.ragged.pairs import PairShape
from apitensor.ragged._maxsim import xla
from apitensor.ragged._offsets import pairs_hold
from apitensor.ragged._topk.winners import won_products
from apitensor.ragged._trilinear import bilinear_tangent, why_no_product_kernel


def _shapes(queries: Shape, _: Shape, *offsets: Shape, with_winners: bool, **params: Any) -> list[Shape]:
    query_count, count = (len(x) - 1 for x in offsets)
    scores = Shape((query_count, count), working_dtype(queries.dtype))
    return [scores, Shape((count, len(queries)), jnp.int32)][: 1 + with_winners]


def _kernel(*operands: jax.Array, shape: PairShape, **params: Any) -> list[jax.Array]:
    from apitensor.pallas.ragged import maxsim

    queries, _, query_offsets, document_offsets = operands
    if not (len(queries) and len(query_offsets) > 1 and len(document_offsets) > 1):  # There is no product to take.
        return xla.all_against_all(*operands, shape=shape, **params)
    is_bad, maxima, *winners = maxsim.token_maxima(*operands, **params)
    return [
        maxsim.sum_by_query(maxima, query_offsets, document_offsets, is_bad),
        *winners,
    ]


def _jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], *, with_winners: bool, **params: Any) -> Any:
    queries, documents, query_offsets, document_offsets = operands
    results = all_against_all(*operands, with_winners=True, **params)
    valid, tokens = pairs_hold(query_offsets, document_offsets, params["shape"]), query_offsets[-1]
    found = valid & (jnp.diff(document_offsets) > 0)[:, None] & (lax.iota(jnp.int32, len(queries)) < tokens)
    # The backward kernel takes the documents as pairs whose x are empty but for the last, which has every token.
    as_pairs = jnp.zeros_like(document_offsets).at[-1].set(jnp.where(valid, tokens, -1))
    products = functools.partial(
        won_products,
        winners=jnp.where(found, results[1], -1),
        offsets=(as_pairs if len(as_pairs) > 1 else jnp.where(valid, 0, as_pairs), document_offsets),
        all_against_all=True,
        **params,
    )
    tangent = xla.sum_by_query(bilinear_tangent(products, (queries, documents), tangents).T, query_offsets)
    return results[: 1 + with_winners], [tangent, None][: 1 + with_winners]


all_against_all = define_primitive(
    "maxsim",
    Rules(
        shape=_shapes,
        xla=xla.all_against_all,
        kernel=_kernel,
        jvp=_jvp,
        unsupported=why_no_product_kernel,
        multiple_results=True,
    ),
)
