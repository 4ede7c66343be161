"""`maxsim`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.boundary import wrap_like
from apitensor._array.dtypes import working_dtype
from apitensor.pallas.ragged.pairs import PairShape
from apitensor.ragged._checks import check_paired, check_sequences, resolve_precision
from apitensor.ragged._maxsim import rules
from apitensor.ragged._maxsim.xla import sum_by_query
from apitensor.ragged._offsets import missing_unless, pairs_hold, report_offsets
from apitensor.ragged._ragged import Ragged
from apitensor.ragged._resize import resized
from apitensor.ragged._room import Room
from apitensor.ragged._topk.rules import pool_products


def maxsim(queries: Ragged, documents: Ragged, *, paired: bool = False, precision: lax.PrecisionLike = None) -> Any:
    """Score each query against each document by late interaction, as ColBERT does.

    ``score[q, d] = sum over i of max over j of queries[q][i] · documents[d][j]``

    The result has shape ``[Q, D]``, or ``[B]`` if each query is ``paired`` with one document, and is float32 or wider.
    An empty query scores 0; otherwise an empty document scores -inf, with gradient 0. Of equal products, the first gets
    the gradient. Traced offsets that are bad make the whole result NaN; ``checkify`` names the cause.

    >>> q = Ragged.from_list([jnp.eye(2)])
    >>> maxsim(q, q).tolist()
    [[2.0]]
    """
    query_values, query_offsets = check_sequences("maxsim", "queries", queries)
    document_values, document_offsets = check_sequences("maxsim", "documents", documents)
    if query_values.shape[1] != document_values.shape[1]:
        raise ValueError(
            f"maxsim: queries have width {query_values.shape[1]} and documents {document_values.shape[1]}; "
            "the widths must be equal"
        )
    if paired:
        check_paired("maxsim", queries=queries, documents=documents)
    room = Room(query_values, document_values, query_offsets, document_offsets)
    if paired:
        counts, offsets = [len(queries)], room.offsets(query_offsets, document_offsets)
    else:
        counts = [len(queries), len(documents)]
        offsets = room.offsets(query_offsets, results_each=counts[1])
        offsets += room.offsets(document_offsets, results_each=counts[0])
    operands = (room.rows(query_values, tight=not paired), room.rows(document_values), *offsets)
    scores = room.execute(_maxsim, operands, {"paired": bool(paired), "precision": precision})
    return wrap_like(resized(scores, *counts), queries.values, documents.values)


def _maxsim(
    queries: jax.Array,
    documents: jax.Array,
    query_offsets: jax.Array,
    document_offsets: jax.Array,
    *,
    paired: bool,
    precision: lax.PrecisionLike,
) -> jax.Array:
    report_offsets("maxsim", "the queries' offsets", query_offsets, len(queries))
    report_offsets("maxsim", "the documents' offsets", document_offsets, len(documents))
    dtype, shape = jnp.promote_types(queries.dtype, documents.dtype), PairShape(1, len(queries), len(documents), None)
    operands = (queries.astype(dtype), documents.astype(dtype), query_offsets, document_offsets)
    params = {"shape": shape, "precision": resolve_precision(precision)}
    if not paired:
        return rules.all_against_all(*operands, with_winners=False, **params)[0]
    maxima = jax.ShapeDtypeStruct((len(queries), 1), working_dtype(dtype))
    (best,) = pool_products(*operands, results=(maxima,), ks=(1,), activation=None, **params)
    unanswered = (jnp.diff(document_offsets) == 0) & (jnp.diff(query_offsets) > 0)
    scores = jnp.where(unanswered, -jnp.inf, sum_by_query(best[:, 0], query_offsets))
    return missing_unless(pairs_hold(query_offsets, document_offsets, shape), scores)
