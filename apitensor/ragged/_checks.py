"""The checks of the arguments that the matching functions share."""

from collections.abc import Callable, Sized
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.arguments.intake import as_jax
from apitensor._array.arguments.operands import check_real_floating
from apitensor._array.boundary import ArrayLike, unwrap
from apitensor._array.dtypes import working_dtype
from apitensor._formula.scalar_function import ScalarFunction, trace_elementwise
from apitensor.ragged._offsets import check_count
from apitensor.ragged._ragged import Ragged
from apitensor.ragged._segments.rows import Rows
from apitensor.ragged._size_buckets import SizeBuckets


def check_sequences(function: str, argument: str, sequences: Ragged) -> tuple[jax.Array, jax.Array]:
    """The values and offsets of sequences of floating-point vectors."""
    if not isinstance(sequences, Ragged):
        raise TypeError(f"{function}: {argument} is of type {type(sequences).__name__}; it must be a Ragged")
    values, offsets = as_jax(function, f"{argument}.values", sequences.values), unwrap(sequences.offsets)
    if values.ndim != 2 or offsets.ndim != 1:
        raise ValueError(f"{function}: {argument}.values has shape {values.shape}; it must be [capacity, width]")
    check_real_floating(function, **{argument: values})
    return Rows.checked(function, values, offsets, f"{argument}'s offsets")[:2]


def check_paired(function: str, **sides: Sized) -> None:
    (first, left), (second, right) = sides.items()
    if len(left) != len(right):
        raise ValueError(
            f"{function}: {first} holds {len(left)} sequences and {second} holds {len(right)}; "
            "they are matched in pairs, so the counts must be equal"
        )


def check_operands(function: str, x: Ragged, w: ArrayLike, y: Ragged) -> tuple[jax.Array, ...]:
    """The values of x, w and y, and the offsets of x and y."""
    (x_values, x_offsets), (y_values, y_offsets) = check_sequences(function, "x", x), check_sequences(function, "y", y)
    weights = as_jax(function, "w", w)
    check_real_floating(function, w=weights)
    check_paired(function, x=x, y=y)
    hx, hy = x_values.shape[1], y_values.shape[1]
    if weights.ndim != 3 or weights.shape[::2] != (hx, hy):
        raise ValueError(
            f"{function}: w has shape {weights.shape}; for x of width {hx} and y of width {hy} "
            f"it must be ({hx}, T, {hy})"
        )
    check_count(function, "the capacity of x times T", len(x_values) * weights.shape[1])
    return x_values, weights, y_values, x_offsets, y_offsets


def in_buckets(
    buckets: SizeBuckets, x: jax.Array, w: jax.Array, y: jax.Array, *offsets: jax.Array
) -> tuple[jax.Array, ...]:
    """What `check_operands` gave, at the sizes to compute with."""
    return buckets.rows(x, results_each=w.shape[1] * max(w.shape[2], 1)), w, buckets.rows(y), *buckets.offsets(*offsets)


def trace_activation(
    function: str, activation: Callable[[Any], Any] | None, x: jax.Array, y: jax.Array
) -> tuple[ScalarFunction | None, tuple[jax.Array, ...]]:
    if activation is None:
        return None, ()
    dtype = working_dtype(jnp.promote_types(x.dtype, y.dtype))
    with jax.enable_x64(jax.enable_x64.value or dtype == jnp.float64):
        traced, captured = trace_elementwise(activation, [dtype], f"{function}: activation")
    if jnp.issubdtype(traced.dtype, jnp.complexfloating):
        raise TypeError(f"{function}: activation gives {traced.dtype}; it must give real numbers")
    return traced, captured


def resolve_precision(precision: lax.PrecisionLike) -> Any:
    """``precision`` as JAX's own products record it: checked, and with the ambient default filled in."""
    square = jax.ShapeDtypeStruct((1, 1), jnp.float32)
    (product,) = jax.make_jaxpr(lambda a: lax.dot(a, a, precision=precision))(square).eqns
    return product.params["precision"]
