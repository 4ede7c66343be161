"""The intake of array arguments, for the namespace and for every family.

An argument is an `Array`, a JAX or NumPy array, or a number, and keeps its dtype: 64 bits are never narrowed.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from apitensor._array.devices import Device, device_of
from apitensor._array.dtypes import (
    BOOLEAN,
    INTEGER,
    NARROW,
    SCALAR_RANKS,
    DType,
    check_fits,
    check_same_kind,
    common_dtype,
    default_dtype,
    rank_of,
    scalar_as,
    working_dtype,
)
from apitensor._array.execution import is_traced, put
from apitensor._array.indexing.access import export
from apitensor._array.indexing.keys import plain
from apitensor._array.indexing.views import View
from apitensor._array.masked import Masked, traced_mask_error
from apitensor._array.ownership import Handle, peek_buffer


def peek(function: str, x: Any) -> Any:
    """`x` as a Python number, or as something with its shape, dtype and weak type. That is no export."""
    if isinstance(x, Handle):
        value = x._value
        return x if value is None else value
    if type(x) in SCALAR_RANKS or isinstance(x, jax.Array) or type(x) is View:
        return x
    if isinstance(x, np.ndarray | np.generic):
        rank_of(x.dtype)
        return x
    if isinstance(x, int | float):  # an enum member, say
        return int(x) if isinstance(x, int) else float(x)
    if type(x) is Masked:
        raise traced_mask_error()
    raise TypeError(
        f"{function}: an argument is of type {type(x).__name__}; it must be a number or an apitensor, JAX or "
        "NumPy array, so convert it with xp.asarray"
    )


def peek_array(function: str, x: Any) -> Any:
    """Like `peek`, with a Python number as a 0-d array of its default dtype."""
    if isinstance(x, Handle):
        value = x._value
        return x if value is None else value
    if type(x) is np.ndarray and x.dtype in NARROW:
        return x
    value = peek(function, x)
    return scalar_as(function, value, common_dtype(value)) if type(value) in SCALAR_RANKS else value


def as_jax(function: str, argument: str, x: Any) -> jax.Array:
    """An array of any kind as a JAX array that the caller may keep."""
    if isinstance(x := export(x), jax.Array):
        return x
    if not isinstance(x, np.ndarray | np.generic):
        raise TypeError(f"{function}: {argument} is of type {type(x).__name__}; it must be an array")
    return put(function, peek(function, x), copy=True)


def is_tracer(x: Any) -> bool:
    """Whether the elements of `x` belong to a JAX transformation."""
    if isinstance(x, Handle):
        if (value := x._value) is None:
            return isinstance(peek_buffer(x), Tracer) or (x._view is not None and x._view.may_leave)
        x = value
    return isinstance(x, Tracer)


def is_number(x: Any) -> bool:
    """Whether `x` is a Python number, or what a transformation makes of one."""
    value = x._value if isinstance(x, Handle) else x
    return type(x) in SCALAR_RANKS or (isinstance(value, Tracer) and value.weak_type and not value.shape)


def is_on(x: Any, device: Device) -> bool:
    """Whether an `Array` or JAX array needs no move to `device`, where None means anywhere."""
    return device is None or device == (x.device if isinstance(x, Handle) else device_of(x))  # type: ignore[attr-defined]


def promoted_dtype(function: str, *operands: Any) -> DType:
    """The dtype that arrays and Python numbers promote to."""
    return common_dtype(*[peek(function, operand) for operand in operands])


def as_operand(function: str, x: Any, dtype: DType) -> Any:
    """A Python number as a 0-d array of `dtype`; an array as it is."""
    value = peek(function, x)
    return scalar_as(function, value, dtype) if type(value) in SCALAR_RANKS else x


def storable(function: str, value: Any, dtype: DType) -> Any:
    """`value` as an operand to store in `dtype`. Raises if its kind, or a concrete integer, would change."""
    if type(value) in SCALAR_RANKS:
        check_same_kind(function, common_dtype(dtype, value), dtype)
        return scalar_as(function, value, dtype)
    if isinstance(value, list | tuple | range):
        value = plain(value)
        value = jnp.asarray(value) if is_traced(value) else np.asarray(value) if len(value) else np.zeros(0, dtype)
    if type(value) is Masked:
        raise traced_mask_error()
    if not isinstance(value, Handle | jax.Array | np.ndarray | np.generic):
        raise TypeError(f"{function}: the value is of type {type(value).__name__}; it must be an array or a number")
    if value.dtype == dtype:
        return value
    check_same_kind(function, value.dtype, dtype)
    if rank_of(dtype) == INTEGER and value.size and not np.can_cast(value.dtype, dtype) and not is_tracer(value):
        value = export(value)  # What is checked must be what is stored.
        on_host = np.asarray(value)
        check_fits(function, int(on_host.min()), dtype)
        check_fits(function, int(on_host.max()), dtype)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    with np.errstate(over="ignore"):
        return value.astype(dtype)


def take_arguments(function: str, arguments: Sequence[Any]) -> tuple[list[Any], tuple[jax.ShapeDtypeStruct, ...]]:
    """An operand for each argument of an elementwise function, and the scalar type that the function sees.

    A Python number becomes an operand, so a new value compiles nothing, and stays weakly typed, so it widens no result.
    """
    operands, given, types = list(arguments), [peek(function, x) for x in arguments], []
    for place, value in enumerate(given):
        if type(value) not in SCALAR_RANKS:
            types.append(_scalar_type(value.dtype, getattr(value, "weak_type", False)))
            continue
        rank, common = SCALAR_RANKS[type(value)], common_dtype(*given)
        dtype = working_dtype(common) if rank == rank_of(common) else default_dtype(rank)
        if rank < rank_of(common) and abs(value) >= 2**31:  # too large for an int32, but it will meet floats
            dtype = working_dtype(common)
        operands[place] = scalar_as(function, value, dtype)
        types.append(_scalar_type(dtype, rank != BOOLEAN))
    return operands, tuple(types)


@functools.cache
def _scalar_type(dtype: DType, weak: bool) -> jax.ShapeDtypeStruct:
    with jax.enable_x64(True):
        return jax.ShapeDtypeStruct((), dtype, weak_type=weak)
