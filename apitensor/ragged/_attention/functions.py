"""`attention`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.boundary import ArrayLike, wrap_like
from apitensor._array.dtypes import working_dtype
from apitensor._array.execution import keeping_width
from apitensor._array.staging import is_staged
from apitensor._descriptions.attention import Reach
from apitensor._primitive.report import report_unless
from apitensor.ragged._attention import checks, rules
from apitensor.ragged._attention.sequences import Sequences
from apitensor.ragged._checks import resolve_precision
from apitensor.ragged._offsets import missing_unless, report_offsets
from apitensor.ragged._ragged import Ragged
from apitensor.ragged._resize import resized
from apitensor.ragged._size_buckets import SizeBuckets


def attention(
    q: Ragged,
    k: Ragged,
    v: Ragged,
    *,
    causal: bool = False,
    window: Sequence[int | None] | None = None,
    key_mask: Ragged | ArrayLike | None = None,
    scale: Any = None,
    precision: lax.PrecisionLike = None,
) -> Ragged:
    """Scaled dot-product attention within each sequence.

    ``result[s][i, h] = softmax over j of (scale * q[s][i, h] · k[s][j, h]) @ v[s][:, h]``

    ``q`` has values ``[rows, heads, width]``. ``k`` and ``v`` hold as many sequences, of their own lengths, and a
    number of heads that divides q's: each serves a run of neighbouring heads of q. The result has q's offsets.

    Positions align at the ends, so query ``i`` of ``n`` stands at key ``i + m - n`` of ``m``. ``causal`` allows the
    keys up to there. ``window=(left, right)`` allows ``left`` before it and ``right`` after it; None is no limit.
    ``key_mask`` has a boolean for each row of ``k``, true for the keys allowed. A query with no allowed key gives 0,
    and passes no gradient. ``scale`` is ``1 / sqrt(width)`` by default, and may be traced and learned.

    >>> x = Ragged(jnp.array([[[2.0]], [[4.0]], [[5.0]]]), [0, 2, 3])
    >>> attention(x, x, x, scale=0).values.ravel().tolist()
    [3.0, 3.0, 5.0]
    >>> attention(x, x, x, scale=0, causal=True).values.ravel().tolist()
    [2.0, 3.0, 5.0]
    """
    queries, keys, values = checks.check_sides(q, k, v)
    reach, mask = checks.check_reach(causal, window), checks.check_key_mask(key_mask, keys)
    scale = checks.check_scale(scale, queries)
    offsets = [x.offsets for x in (queries, keys, values, mask) if x is not None]
    buckets = SizeBuckets(queries.values, keys.values, values.values, *offsets, sums=True)
    arrays = [buckets.rows(queries.values), buckets.rows(keys.values)]
    arrays += (resized(x.values, len(arrays[1])) for x in (values, mask) if x is not None)
    is_fixed = isinstance(scale, float)
    leaves, tree = jax.tree.flatten((arrays, buckets.offsets(*offsets), None if is_fixed else scale))
    options: dict[str, Any] = {
        "tree": tree,
        "reach": reach,
        "fixed_scale": scale if is_fixed else None,
        "precision": precision,
    }
    if is_staged():  # A program of its own would hide from the kernels what q, k and v were cut from.
        result = keeping_width("attention", functools.partial(_attention, **options), *leaves)
    else:
        result = resized(buckets.execute(_attention, leaves, options), q.capacity)
    return q.with_values(wrap_like(result, k.values, v.values))


def _attention(*leaves: jax.Array, tree: Any, reach: Reach, fixed_scale: float | None, precision: Any) -> jax.Array:
    (q, k, v, *mask), (query_offsets, key_offsets, *like_keys), scale = tree.unflatten(leaves)
    report_offsets("attention", "q's offsets", query_offsets, len(q))
    report_offsets("attention", "k's offsets", key_offsets, len(k))
    for other in like_keys:
        report_unless(other == key_offsets, "attention: the offsets of v or of key_mask are not k's")
        key_offsets = jnp.where(jnp.all(other == key_offsets), key_offsets, -1)
    dtype, sequences = jnp.result_type(q, k, v), Sequences(query_offsets, key_offsets, mask[0] if mask else None)
    if not (q.size and k.size and len(query_offsets) > 1):
        return missing_unless(sequences.hold(len(q), len(k)), jnp.zeros(q.shape, dtype))
    if scale is None:
        scale = jnp.asarray(fixed_scale, working_dtype(dtype))
    else:
        q, scale = _fold_into_queries(q.astype(working_dtype(dtype)), scale, query_offsets[-1])
    grouped = q.reshape(len(q), k.shape[1], -1, q.shape[2])
    operands = *(x.astype(dtype) for x in (grouped, k, v)), scale * math.log2(math.e), sequences
    (result,) = rules.attend(*operands, reach=reach, with_lse=False, precision=resolve_precision(precision))
    return result.reshape(q.shape)


def _fold_into_queries(q: jax.Array, scale: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A scale that has no derivative. q takes the derivatives, by a factor of exactly 1, or of 0 for a scale of 0."""
    scale = scale.astype(q.dtype)
    fixed = lax.stop_gradient(scale)
    nonzero, is_real = jnp.where(fixed == 0, 1, fixed), lax.broadcasted_iota(jnp.int32, q.shape, 0) < rows
    return jnp.where(is_real, q, 0) * ((fixed != 0).astype(q.dtype) + (scale - fixed) / nonzero), nonzero
