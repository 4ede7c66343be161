"""`maxsim` and `maxsim_topk`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.arguments.checks import as_count
from apitensor._array.boundary import ArrayLike, wrap_like
from apitensor._array.dtypes import working_dtype
from apitensor._array.execution import is_traced
from apitensor._descriptions.search import PADDING, Search
from apitensor._primitive.report import report_unless
from apitensor.ragged._checks import check_paired, resolve_precision
from apitensor.ragged._maxsim import checks, rules, xla
from apitensor.ragged._maxsim.best import best_documents
from apitensor.ragged._offsets import check_count, missing_unless, report_offsets
from apitensor.ragged._quantized.quantized import Quantized
from apitensor.ragged._ragged import Ragged
from apitensor.ragged._resize import resized
from apitensor.ragged._size_buckets import SizeBuckets
from apitensor.ragged._topk.rules import pool_products

_FEW_DOCUMENTS = 1024  # Beyond these, the time that spare ones take matters more than the number of programs.
_COST_OF_A_DOCUMENT = 256  # as so many results, which keeps the offsets of a large index from being copied


def maxsim(
    queries: Ragged,
    documents: Ragged | Quantized,
    *,
    paired: bool = False,
    candidates: Any = None,
    empty: Any = -math.inf,
    precision: lax.PrecisionLike = None,
) -> Any:
    """Score queries against documents by late interaction, as ColBERT does.

    ``score[q, d] = sum over i of max over j of queries[q][i] · documents[d][j]``

    The result is float32 or wider, and has shape ``[Q, D]``; or ``[B]`` if each query is ``paired`` with one document;
    or ``[Q, K]`` if ``candidates`` names K documents for each query, with -1 for padding. Padding scores ``empty``,
    with gradient 0, and so does an empty document, but for an empty query, which scores 0. Of equal products, the first
    gets the gradient. Traced offsets that are bad make the whole result NaN, and a traced id out of range its own
    score; ``checkify`` names the cause.

    >>> q = Ragged.from_list([jnp.eye(2)])
    >>> maxsim(q, q).tolist(), maxsim(q, q, candidates=[[0, -1]], empty=0).tolist()
    ([[2.0]], [[2.0, 0.0]])
    """
    search = checks.check_search("maxsim", queries, documents)
    filler = checks.check_empty(empty, search)
    if paired and candidates is not None:
        raise ValueError("maxsim: candidates was given with paired=True; each says which documents a query meets")
    if paired:
        check_paired("maxsim", queries=queries, documents=documents)
    elif candidates is not None:
        search = search.replace(candidates=checks.check_candidates(candidates, search))
    buckets, rounded = _in_buckets(search, paired=paired)
    counts = [search.query_count] if paired else [search.query_count, search.documents_per_query]
    scores = _execute(buckets, _maxsim, (rounded, filler), paired=bool(paired), precision=precision)
    return wrap_like(resized(scores, *counts), queries.values, documents.offsets, candidates, empty)


def maxsim_topk(
    queries: Ragged,
    documents: Ragged | Quantized,
    k: int,
    *,
    mask: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
) -> tuple[Any, Any]:
    """The ``k`` best `maxsim` scores of each query and their documents' ids, ``[Q, k]`` each, best first.

    Ties go to the lower id, and NaN comes first. ``mask`` is ``[D]`` or ``[Q, D]``, true for the documents allowed.
    Places that no allowed, non-empty document fills hold -inf and id -1. The scores are never all in memory.

    >>> documents = Ragged(jnp.array([[1.0], [3.0], [2.0]]), [0, 1, 2, 3])
    >>> [x.tolist() for x in maxsim_topk(Ragged(jnp.ones((1, 1)), [0, 1]), documents, 2)]
    [[[3.0, 2.0]], [[1, 2]]]
    """
    search, k = checks.check_search("maxsim_topk", queries, documents), as_count("maxsim_topk", "k", k, 1)
    check_count("maxsim_topk", "k times the number of queries", k * max(search.query_count, 1))
    allowed = None if mask is None else checks.check_mask(mask, search)
    buckets, rounded = _in_buckets(search, allowed, paired=False)
    if allowed is not None:
        allowed = resized(allowed, *(rounded.query_count, rounded.document_count)[-allowed.ndim :])
    # The best k start any longer list. A derivative would reach the rest of that too, where 0 times infinity is NaN.
    places = k if is_traced(search) else buckets.size("places", k, 8 * rounded.query_count, smallest=16)
    results = _execute(buckets, _maxsim_topk, (rounded, allowed), k=places, precision=precision)
    scores, ids = (wrap_like(resized(x, len(queries), k), queries.values, documents.offsets, mask) for x in results)
    return scores, ids


def _in_buckets(search: Search, *others: Any, paired: bool) -> tuple[SizeBuckets, Search]:
    operands = jax.tree.leaves((search, others))
    buckets = SizeBuckets(*operands, sums=True)
    queries, count, per_query = (
        buckets.rows(search.queries, tight=not paired),
        search.query_count,
        search.documents_per_query,
    )
    # No sum runs along the rows of the documents, so an index that is searched again and again is read in place.
    documents, candidates = SizeBuckets(*operands).rows(search.documents), search.candidates
    if paired:
        offsets = buckets.offsets(search.query_offsets, search.document_offsets)
    else:
        offsets = buckets.offsets(search.query_offsets, results_each=per_query)
        each = max(count if candidates is None else 1, _COST_OF_A_DOCUMENT)
        is_large = search.document_count > _FEW_DOCUMENTS
        offsets += buckets.offsets(search.document_offsets, results_each=each, tight=is_large)
    if candidates is not None:
        candidates = checks.padded_ids(
            candidates, len(offsets[0]) - 1, buckets.size("candidates", per_query, 4 * count)
        )
    scales = None if search.scales is None else resized(search.scales, len(documents))
    return buckets, Search(queries, documents, offsets[0], offsets[1], scales, candidates, search.bits)


def _execute(buckets: SizeBuckets, formula: Any, operands: tuple[Any, ...], **options: Any) -> Any:
    leaves, tree = jax.tree.flatten(operands)
    return buckets.execute(formula, leaves, {"tree": tree, **options})


def _prepared(function: str, search: Search) -> Search:
    """With the queries in the dtype of the products. The documents are never converted, since that would copy them."""
    report_offsets(function, "the queries' offsets", search.query_offsets, len(search.queries))
    report_offsets(function, "the documents' offsets", search.document_offsets, len(search.documents))
    if (ids := search.candidates) is not None:
        report_unless((ids >= PADDING) & (ids < search.document_count), f"{function}: a candidate is out of range")
    if search.bits and search.scales.dtype == jnp.float32:
        return search
    return search.replace(queries=search.queries.astype(search.common_dtype))


def _maxsim(*leaves: jax.Array, tree: Any, paired: bool, precision: lax.PrecisionLike) -> jax.Array:
    search, empty = tree.unflatten(leaves)
    search, precision = _prepared("maxsim", search), resolve_precision(precision)
    if paired and search.is_plain:
        scores = _of_pairs(search, precision)
    elif paired:
        own = lax.iota(jnp.int32, search.query_count)[:, None]
        scores = rules.scores(search.replace(candidates=own), with_winners=False, precision=precision)[0][:, 0]
    else:
        (scores,) = rules.scores(search, with_winners=False, precision=precision)
    if empty is None:
        return scores
    has_no_rows = jnp.diff(search.document_offsets) == 0 if paired else xla.member_lengths(search) == 0
    return jnp.where(has_no_rows & (scores == -jnp.inf), empty.astype(scores.dtype), scores)


def _of_pairs(search: Search, precision: Any) -> jax.Array:
    maxima = jax.ShapeDtypeStruct((len(search.queries), 1), working_dtype(search.queries.dtype))
    options = {"ks": (1,), "activation": None, "shape": search.shape, "precision": precision}
    (best,) = pool_products(*jax.tree.leaves(search), results=(maxima,), **options)
    unanswered = (jnp.diff(search.document_offsets) == 0) & (jnp.diff(search.query_offsets) > 0)
    scores = jnp.where(unanswered, -jnp.inf, xla.sum_by_query(best[:, 0], search.query_offsets))
    return missing_unless(xla.offsets_hold(search), scores)


def _maxsim_topk(*leaves: jax.Array, tree: Any, k: int, precision: lax.PrecisionLike) -> list[jax.Array]:
    search, mask = tree.unflatten(leaves)
    mask = None if mask is None else jnp.atleast_2d(mask)
    return best_documents(_prepared("maxsim_topk", search), mask, k=k, precision=resolve_precision(precision))
