"""The operators, which treat each row by itself."""

import operator
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._array.arguments.intake import as_jax, as_operand, promoted_dtype
from apitensor._array.array import wrap
from apitensor._array.boundary import unwrap
from apitensor._array.dtypes import INTEGER, DType, bool_, floating_dtype, rank_of
from apitensor._primitive.report import report_unless
from apitensor._standard import elementwise, elementwise_formulas
from apitensor.ragged._offsets import map_rows, missing_unless, offsets_hold, report_offsets
from apitensor.ragged._resize import resized
from apitensor.ragged._segments.rows import Rows, check_same_offsets
from apitensor.ragged._size_buckets import SizeBuckets

# These are left to the operators of `Array`, which compare integers with floats exactly.
_COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def _result_dtype(name: str, *operands: Any) -> DType:
    dtype = promoted_dtype(name, *operands)
    if dtype == jnp.bool_ and name in ("subtract", "negative"):
        raise TypeError(f"{name}: the values have dtype bool; they must be numbers")
    if name.startswith("bitwise") and rank_of(dtype) > INTEGER:
        raise TypeError(f"{name}: the operands promote to {dtype}; they must be booleans or integers")
    return floating_dtype(dtype) if name == "divide" else dtype


def _check_rows_broadcast(name: str, row: tuple[int, ...], other: tuple[int, ...]) -> None:
    if any(a != b and 1 not in (a, b) for a, b in zip(row[::-1], other[::-1], strict=False)):
        raise ValueError(
            f"{name}: the other operand has rows of shape {other}; they must broadcast against one row, "
            f"of shape {row}. For a value for each sequence, use broadcast"
        )


def with_constant(name: str, rows: Rows, other: Any, *, reflected: bool) -> jax.Array:
    row, shape = rows.values.shape[1:], getattr(other, "shape", ())
    if len(shape) > len(row):
        raise ValueError(
            f"{name}: the other operand has shape {shape}, with more axes than one row, of shape {row}. For a value "
            "for each sequence, use r.broadcast(values); for one for each row, use r.map(fn) or r.with_values(values)"
        )
    _check_rows_broadcast(name, row, shape)
    if name in _COMPARISONS:
        return _compare(name, rows, other)
    if name == "pow" and not reflected and type(other) is int and other <= elementwise.LARGEST_UNROLLED_POWER:
        return rows.run(_power, exponent=other)
    dtype = _result_dtype(name, rows.values, other)
    other = as_jax(name, "the other operand", as_operand(name, unwrap(other), dtype))
    return rows.run(_with_constant, other, name=name, dtype=dtype, reflected=reflected)


def _compare(name: str, rows: Rows, other: Any) -> jax.Array:
    """A Python number would be rounded on its way into a program, so only the spare rows are cleared in one."""
    buckets = SizeBuckets(rows.values, rows.offsets)
    values, offsets = rows.in_buckets(buckets)
    flags = unwrap(_COMPARISONS[name](wrap(values), other))
    return resized(buckets.execute(_unary, (flags, offsets), {"name": "astype", "dtype": bool_}), len(rows.values))


def with_rows(name: str, rows: Rows, other: Rows) -> jax.Array:
    check_same_offsets(name, {"the Ragged": rows, "the other operand": other})
    _check_rows_broadcast(name, rows.values.shape[1:], other.values.shape[1:])
    buckets = SizeBuckets(*rows[:2], *other[:2])
    operands = buckets.rows(rows.values), buckets.rows(other.values), *buckets.offsets(rows.offsets, other.offsets)
    options = {"name": name, "dtype": _result_dtype(name, rows.values, other.values)}
    return resized(buckets.execute(_with_rows, operands, options), len(rows.values))


def matmul(rows: Rows, w: Any) -> jax.Array:
    w, row = as_jax("matmul", "w", w), rows.values.shape[1:]
    if w.ndim not in (1, 2) or row[-1:] != w.shape[:1]:
        raise ValueError(
            f"matmul: w has shape {w.shape}; it must be a vector or matrix whose first axis is the last of {row}"
        )
    dtype = _result_dtype("matmul", rows.values, w)
    return rows.run(_with_constant, w, sums=True, name="matmul", dtype=dtype, reflected=False)


def unary(name: str, rows: Rows, dtype: DType | None = None) -> jax.Array:
    """``negative``, ``abs``, ``bitwise_invert`` or ``astype``."""
    return rows.run(_unary, name=name, dtype=dtype or _result_dtype(name, rows.values))


def _mapped(name: str, function: Any, values: Any, offsets: jax.Array) -> jax.Array:
    capacity = len(jax.tree.leaves(values)[0])
    report_offsets(name, "the offsets", offsets, capacity)
    return missing_unless(offsets_hold(offsets, capacity), map_rows(function, values, offsets[-1]))


def _formula(name: str) -> Any:
    is_own = name in ("abs", "divide", "floor_divide", "remainder")  # The namespace departs from JAX in these.
    return getattr(elementwise_formulas if is_own else jnp, name)


def _of_rank(values: jax.Array, rank: int) -> jax.Array:
    return jnp.expand_dims(values, range(1, 1 + rank - values.ndim))


def _unary(values: jax.Array, offsets: jax.Array, *, name: str, dtype: DType) -> jax.Array:
    return _mapped(name, (lambda x: x.astype(dtype)) if name == "astype" else _formula(name), values, offsets)


def _power(values: jax.Array, offsets: jax.Array, *, exponent: int) -> jax.Array:
    return _mapped("pow", lambda x: elementwise.pow(x, exponent), values, offsets)


def _with_constant(values: Any, offsets: Any, other: jax.Array, *, name: str, dtype: DType, reflected: bool) -> Any:
    def operation(x: jax.Array) -> jax.Array:
        return _formula(name)(*(x.astype(dtype), other.astype(dtype))[:: -1 if reflected else 1])

    return _mapped(name, operation, values, offsets)


def _with_rows(values: Any, other: Any, offsets: Any, other_offsets: Any, *, name: str, dtype: DType) -> jax.Array:
    def operation(pair: Any) -> jax.Array:
        first, second = (_of_rank(x, max(values.ndim, other.ndim)) for x in pair)
        if name in _COMPARISONS:
            return unwrap(_COMPARISONS[name](wrap(first), second))
        return _formula(name)(first.astype(dtype), second.astype(dtype))

    are_equal = jnp.all(offsets == other_offsets) & (offsets[-1] <= len(other))
    report_unless(are_equal, f"{name}: the operands' offsets differ, or end past the second one's capacity")
    return missing_unless(are_equal, _mapped(name, operation, (values, resized(other, len(values))), offsets))
