"""`match_matrix` and `match_size`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._array.arguments.checks import as_count
from apitensor._array.arguments.operands import concrete
from apitensor._array.boundary import ArrayLike, wrap_like
from apitensor._descriptions.pairs import PairShape
from apitensor._formula.scalar_function import ScalarFunction
from apitensor._primitive.report import report_unless
from apitensor.ragged._checks import check_operands, in_buckets, resolve_precision, trace_activation
from apitensor.ragged._match import rules
from apitensor.ragged._match.matches import Matches, assemble_matches
from apitensor.ragged._offsets import check_count, entries_fit, report_offsets
from apitensor.ragged._ragged import Ragged
from apitensor.ragged._resize import resized
from apitensor.ragged._size_buckets import SizeBuckets


def match_matrix(
    x: Ragged,
    w: ArrayLike,
    y: Ragged,
    *,
    size: int | None = None,
    activation: Callable[[Any], Any] | None = None,
    precision: lax.PrecisionLike = None,
) -> Matches:
    """Match every row of each sequence of ``x`` with every row of its partner in ``y``, in T learned ways.

    ``m[i][t] = activation(x[i] @ w[:, t, :] @ y[i].T)``

    ``w`` has shape ``[hx, T, hy]``. ``size`` is the length of ``m.values``: exact by default, and required when the
    offsets are traced. ``activation`` is any elementwise function, and ``precision`` is as in ``jnp.matmul``. Traced
    offsets that are bad, or need more than ``size``, make the whole result NaN; ``checkify`` names the cause.

    >>> x = Ragged.from_list([jnp.array([[1.0, 2.0]])])
    >>> y = Ragged.from_list([jnp.array([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])])
    >>> match_matrix(x, jnp.eye(2)[:, None, :], y)[0].tolist()
    [[[1.0, 2.0, 3.0]]]
    """
    operands = check_operands("match_matrix", x, w, y)
    x_values, weights, y_values, x_offsets, y_offsets = operands
    needed = _exact_size("match_matrix", *operands)
    if size is None and needed is None:
        raise TypeError("match_matrix: the offsets are traced, so size must be given; match_size finds it outside jit")
    size = as_count("match_matrix", "size", needed if size is None else size)
    if needed is not None and size < needed:
        raise ValueError(f"match_matrix: size is {size}; these sequences need at least {needed}")
    check_count("match_matrix", "the size of the result", size)
    shape = PairShape(weights.shape[1], len(x_values), len(y_values), size)
    function, captured = trace_activation("match_matrix", activation, x_values, y_values)
    buckets = SizeBuckets(*operands, sums=True)
    options = {
        "size": buckets.size("entries", size, x_values.dtype.itemsize),
        "activation": function,
        "precision": precision,
    }
    values = resized(buckets.execute(_match_matrix, (*in_buckets(buckets, *operands), *captured), options), size)
    return assemble_matches(shape, (wrap_like(values, x.values, w, y.values), x_offsets, y_offsets))


def match_size(x: Ragged, w: ArrayLike, y: Ragged) -> int:
    """The number of entries that `match_matrix` gives for these operands, whose offsets must be concrete."""
    size = _exact_size("match_size", *check_operands("match_size", x, w, y))
    if size is None:
        raise TypeError("match_size: the offsets are traced; call it outside jit, and pass the size in as static")
    return size


def _exact_size(
    function: str, x: jax.Array, w: jax.Array, y: jax.Array, x_offsets: jax.Array, y_offsets: jax.Array
) -> int | None:
    x_known, y_known = concrete(x_offsets), concrete(y_offsets)
    if x_known is None or y_known is None:
        return None
    return w.shape[1] * int(np.diff(x_known).astype(np.int64) @ np.diff(y_known))


def _match_matrix(
    x: jax.Array,
    w: jax.Array,
    y: jax.Array,
    x_offsets: jax.Array,
    y_offsets: jax.Array,
    *captured: jax.Array,
    size: int,
    activation: ScalarFunction | None,
    precision: lax.PrecisionLike,
) -> jax.Array:
    shape = PairShape(w.shape[1], len(x), len(y), size)
    report_offsets("match_matrix", "x's offsets", x_offsets, len(x))
    report_offsets("match_matrix", "y's offsets", y_offsets, len(y))
    report_unless(entries_fit(x_offsets, y_offsets, shape), f"match_matrix: size is {shape.size}, which is too small")
    dtype = jnp.promote_types(x.dtype, y.dtype)
    operands = (x.astype(dtype), w, y.astype(dtype), x_offsets, y_offsets, *captured)
    result = jax.ShapeDtypeStruct((shape.size,), dtype)
    return rules.match(
        *operands, activation=activation, result=result, shape=shape, precision=resolve_precision(precision)
    )
