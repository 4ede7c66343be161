"""The arrays and Python numbers that an elementwise function is applied to."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from apitensor._array.dispatch import peek
from apitensor._array.dtypes import (
    BOOLEAN,
    SCALAR_RANKS,
    DType,
    common_dtype,
    default_dtype,
    rank_of,
    scalar_as,
    working_dtype,
)


def take_arguments(
    function: str, arguments: Sequence[Any], *, inputs: int | None = None
) -> tuple[list[Any], tuple[jax.ShapeDtypeStruct, ...]]:
    """An array for each argument, and for the first ``inputs`` the scalar type that the elementwise function sees.

    An `Array` is not exported, so the caller must tell it that it was read. A Python number becomes an operand, so a
    new value compiles nothing, and stays weakly typed, so it widens no result.
    """
    taken = {id(x): _take(function, x) for x in arguments}  # One object gives one array, however often it comes.
    values = [taken[id(x)] for x in arguments]
    types = []
    for place, value in enumerate(given := values[:inputs]):
        if type(value) not in SCALAR_RANKS:
            types.append(_scalar_type(value.dtype, getattr(value, "weak_type", False)))
            continue
        rank, common = SCALAR_RANKS[type(value)], common_dtype(*given)
        dtype = working_dtype(common) if rank == rank_of(common) else default_dtype(rank)
        if rank < rank_of(common) and abs(value) >= 2**31:  # too large for an int32, but it will meet floats
            dtype = working_dtype(common)
        values[place] = scalar_as(function, value, dtype)
        types.append(_scalar_type(dtype, rank != BOOLEAN))
    return values, tuple(types)


def _take(function: str, x: Any) -> Any:
    value = peek(function, x)
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value, jax.dtypes.canonicalize_dtype(value.dtype))  # narrowed as `jit` would
    return value


@functools.cache
def _scalar_type(dtype: DType, weak: bool) -> jax.ShapeDtypeStruct:
    with jax.enable_x64(True):
        return jax.ShapeDtypeStruct((), dtype, weak_type=weak)
