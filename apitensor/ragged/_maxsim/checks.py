"""The checks of the arguments of `maxsim` and `maxsim_topk`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from apitensor._array.arguments.intake import as_jax
from apitensor._array.boundary import unwrap
from apitensor._array.dtypes import int32, working_dtype
from apitensor._array.execution import is_traced
from apitensor._array.indexing.positions import saturated
from apitensor._descriptions.search import PADDING, Search
from apitensor.ragged._checks import check_sequences
from apitensor.ragged._offsets import as_filler
from apitensor.ragged._quantized.quantized import Quantized, check_quantized
from apitensor.ragged._ragged import Ragged


def check_search(function: str, queries: Ragged, documents: Ragged | Quantized) -> Search:
    tokens, query_offsets = check_sequences(function, "queries", queries)
    if isinstance(documents, Quantized):
        codes, scales, offsets = check_quantized(function, "documents", documents)
        search, width = Search(tokens, codes, query_offsets, offsets, scales, bits=documents.bits), documents.width
    elif isinstance(documents, Ragged):
        rows, offsets = check_sequences(function, "documents", documents)
        search, width = Search(tokens, rows, query_offsets, offsets), rows.shape[1]
    else:
        raise TypeError(
            f"{function}: documents is of type {type(documents).__name__}; it must be a Ragged or a Quantized"
        )
    if tokens.shape[1] != width:
        raise ValueError(
            f"{function}: queries have width {tokens.shape[1]} and documents {width}; the widths must be equal"
        )
    return search


def _as_array(function: str, argument: str, value: Any, empty_dtype: Any) -> Any:
    """An array of any kind, or nested lists."""
    if not isinstance(value, list | tuple):
        return value if isinstance(value, np.ndarray) else as_jax(function, argument, value)
    value = jax.tree.map(unwrap, value, is_leaf=lambda x: not isinstance(x, list | tuple))
    dtype = None if jax.tree.leaves(value) else empty_dtype
    try:
        return jnp.asarray(value) if is_traced(value) else np.asarray(value, dtype)
    except (TypeError, ValueError):
        raise ValueError(
            f"{function}: {argument} is no array; its rows must be numbers, equally many in each"
        ) from None


def check_candidates(candidates: Any, search: Search) -> Any:
    """As int32."""
    ids, count = _as_array("maxsim", "candidates", candidates, int32), search.document_count
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"maxsim: candidates has dtype {ids.dtype}; it must hold integers")
    if ids.ndim != 2 or len(ids) != search.query_count:
        raise ValueError(
            f"maxsim: candidates has shape {ids.shape}; it must be ({search.query_count}, K), a row for each query"
        )
    if isinstance(ids, Tracer):
        return saturated(ids, int32)
    known = np.asarray(ids)
    if (bad := np.argwhere((known < PADDING) | (known >= count))).size:
        query, place = bad[0]
        raise IndexError(
            f"maxsim: candidates[{query}, {place}] is {known[query, place]}; "
            f"it must be the id of one of the {count} documents, or -1 for padding"
        )
    return ids if ids.dtype == int32 else known.astype(int32)


def padded_ids(ids: Any, *shape: int) -> Any:
    if ids.shape == shape:
        return ids
    padding = [(0, new - old) for new, old in zip(shape, ids.shape, strict=True)]
    return np.pad(np.asarray(ids), padding, constant_values=PADDING)


def check_mask(mask: Any, search: Search) -> Any:
    allowed = _as_array("maxsim_topk", "mask", mask, bool)
    if allowed.dtype != bool:
        raise TypeError(f"maxsim_topk: mask has dtype {allowed.dtype}; it must be bool, so pass mask != 0")
    shapes = (search.document_count,), (search.query_count, search.document_count)
    if allowed.shape not in shapes:
        raise ValueError(f"maxsim_topk: mask has shape {allowed.shape}; it must be {shapes[0]} or {shapes[1]}")
    return allowed


def check_empty(empty: Any, search: Search) -> Any:
    """A scalar array, or None for -inf, which needs no work."""
    if type(empty) is float and empty == -math.inf:
        return None
    return as_filler("maxsim", "empty", empty, working_dtype(search.common_dtype))
