"""`topk_mean` and `match_topk`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.arguments.checks import as_ints
from apitensor._array.boundary import ArrayLike, wrap_like
from apitensor._descriptions.pairs import PairShape
from apitensor._formula.scalar_function import ScalarFunction
from apitensor.ragged._checks import check_operands, in_buckets, resolve_precision, trace_activation
from apitensor.ragged._match.matches import Matches
from apitensor.ragged._offsets import report_offsets
from apitensor.ragged._ragged import Ragged
from apitensor.ragged._resize import resized
from apitensor.ragged._size_buckets import SizeBuckets
from apitensor.ragged._topk.rules import pool_matrices, project_and_pool


def topk_mean(m: Matches, ks: Sequence[int]) -> Ragged:
    """Pool each row of each match matrix: for every k in ``ks``, the sum of its k largest entries, divided by k.

    The divisor is k even when the row is shorter, and an empty row gives 0. ``ks`` ascends. The result has x's offsets
    and values of shape ``[capacity, T * len(ks)]``, with column ``t * len(ks) + j`` for ``ks[j]``. Of equal entries,
    the first gets the gradient.

    >>> from apitensor.ragged import match_matrix
    >>> x, y = Ragged.from_list([jnp.ones((1, 1))]), Ragged.from_list([jnp.array([[-2.0], [-4.0]])])
    >>> topk_mean(match_matrix(x, jnp.ones((1, 1, 1)), y), (1, 3)).values.tolist()
    [[-2.0, -2.0]]
    """
    if not isinstance(m, Matches):
        raise TypeError(f"topk_mean: m is of type {type(m).__name__}; it must be the Matches that match_matrix returns")
    ks = _check_ks("topk_mean", ks)
    buckets, operands, shape = m._in_buckets(sums=True)
    pooled = resized(buckets.execute(_topk_mean, operands, {"shape": shape, "ks": ks}), m._shape.x_capacity)
    return Ragged.tree_unflatten(None, (wrap_like(pooled, m.values), m._x_offsets))


def match_topk(
    x: Ragged,
    w: ArrayLike,
    y: Ragged,
    ks: Sequence[int],
    *,
    activation: Callable[[Any], Any] | None = None,
    precision: lax.PrecisionLike = None,
) -> Ragged:
    """``topk_mean(match_matrix(x, w, y), ks)`` with no matrix in memory, forward or backward, and so no ``size``.

    Entries are ranked and summed before they would be rounded to a 16-bit dtype.

    >>> x, y = Ragged.from_list([jnp.ones((1, 1))]), Ragged.from_list([jnp.array([[1.0], [5.0], [3.0]])])
    >>> match_topk(x, jnp.ones((1, 1, 1)), y, (1, 2)).values.tolist()
    [[5.0, 4.0]]
    """
    operands = check_operands("match_topk", x, w, y)
    x_values, _, y_values, x_offsets, _ = operands
    function, captured = trace_activation("match_topk", activation, x_values, y_values)
    options = {"ks": _check_ks("match_topk", ks), "activation": function, "precision": precision}
    buckets = SizeBuckets(*operands, sums=True)
    pooled = resized(buckets.execute(_match_topk, (*in_buckets(buckets, *operands), *captured), options), len(x_values))
    return Ragged.tree_unflatten(None, (wrap_like(pooled, x.values, w, y.values), x_offsets))


def _check_ks(function: str, ks: Sequence[int]) -> tuple[int, ...]:
    ks = as_ints(function, "ks", ks)
    if not ks or any(later <= earlier for earlier, later in zip((0, *ks), ks, strict=False)):
        raise ValueError(f"{function}: ks is {ks}; it must hold one or more positive integers, ascending")
    return ks


def _pool(bind: Callable[..., Any], *operands: jax.Array, shape: PairShape, ks: tuple[int, ...], **params: Any) -> Any:
    means = jax.ShapeDtypeStruct((shape.x_capacity * shape.channels, len(ks)), operands[0].dtype)
    (pooled,) = bind(*operands, results=(means,), shape=shape, ks=ks, **params)
    return pooled.reshape(shape.x_capacity, shape.channels * len(ks))


def _topk_mean(*operands: jax.Array, shape: PairShape, ks: tuple[int, ...]) -> jax.Array:
    return _pool(pool_matrices, *operands, shape=shape, ks=ks)


def _match_topk(
    x: jax.Array,
    w: jax.Array,
    y: jax.Array,
    x_offsets: jax.Array,
    y_offsets: jax.Array,
    *captured: jax.Array,
    ks: tuple[int, ...],
    activation: ScalarFunction | None,
    precision: lax.PrecisionLike,
) -> jax.Array:
    report_offsets("match_topk", "x's offsets", x_offsets, len(x))
    report_offsets("match_topk", "y's offsets", y_offsets, len(y))
    dtype, precision = jnp.promote_types(x.dtype, y.dtype), resolve_precision(precision)
    operands = (x.astype(dtype), w, y.astype(dtype), x_offsets, y_offsets, *captured)
    shape = PairShape(w.shape[1], len(x), len(y), None)
    return _pool(project_and_pool, *operands, shape=shape, ks=ks, activation=activation, precision=precision)
