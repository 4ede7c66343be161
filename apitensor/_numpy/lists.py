"""Nested lists as arrays, which NumPy's functions take and the standard's do not."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from apitensor._array.arguments.intake import is_tracer, peek_array
from apitensor._array.array import Array, is_array
from apitensor._array.boundary import unwrap
from apitensor._array.dtypes import SCALAR_RANKS, WIDE, index_dtype
from apitensor._array.execution import data_dependent_shape
from apitensor._standard.conversion import asarray, from_numbers

LISTS = (list, tuple, range)


def holds_array(tree: Any) -> bool:
    """Whether there is an `Array` anywhere in `tree`."""
    return any(map(is_array, jax.tree.leaves(tree, is_leaf=is_array)))


def listed_as_array(x: Any) -> Any:
    """A nested sequence as an array, which is an `Array` only if it holds one; anything else as it is.

    Plain numbers stay on the host, so that they are concrete inside a transformation too.
    """
    if not isinstance(x, LISTS):
        return x
    leaves = list(x) if isinstance(x, range) else jax.tree.leaves(x, is_leaf=is_array)
    if (types := set(map(type, leaves))) <= SCALAR_RANKS.keys():
        return from_numbers(x, leaves, types, None)
    return asarray(x) if Array in types else unwrap(asarray(x))


def beside(values: Sequence[Any]) -> Any:
    """A context in which Python's numbers get 64 bits if an array among `values` has them."""
    arrays = (x for x in values if type(x) not in SCALAR_RANKS)
    return jax.enable_x64(jax.enable_x64.value or any(getattr(x, "dtype", None) in WIDE for x in arrays))


def listed_as_arrays(*values: Any) -> Sequence[Any]:
    """`listed_as_array` for the arguments of one call, where a list keeps its digits if it meets 64-bit data."""
    for value in values:
        if isinstance(value, LISTS):
            with beside(values):
                return list(map(listed_as_array, values))
    return values


def as_arrays(function: str, *values: Any) -> list[Any]:
    """`listed_as_arrays`, with each number as a 0-d array."""
    with beside(values):
        return [x if is_array(x) else peek_array(function, listed_as_array(x)) for x in values]


def listed_as_indices(x: Any) -> Any:
    """`listed_as_array`, where an empty list holds integers."""
    return np.zeros(0, index_dtype()) if isinstance(x, LISTS) and not x else listed_as_array(x)


def on_host(function: str, argument: str, x: Any) -> np.ndarray:
    """The elements of an argument that decides the shape of the result."""
    if is_tracer(x := listed_as_indices(x)):
        raise data_dependent_shape(function, f"give {argument} as Python numbers or a NumPy array")
    return np.asarray(x)
