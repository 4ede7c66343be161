"""NumPy's array creation routines."""

from typing import Any

import jax
import jax.numpy as jnp

from apitensor._array.arguments.checks import (
    as_count,
    as_int,
)
from apitensor._array.arguments.intake import peek_array
from apitensor._array.array import Array
from apitensor._array.boundary import ArrayLike
from apitensor._array.devices import Device
from apitensor._array.dtypes import (
    DTypeLike,
)
from apitensor._array.eager.dispatch import apply
from apitensor._numpy.lists import listed_as_array
from apitensor._standard import linalg
from apitensor._standard.conversion import asarray


def array(
    object: Any,
    dtype: DTypeLike | None = None,
    *,
    copy: bool | None = True,
    ndmin: int = 0,
    device: Device | None = None,
) -> Array:
    """`asarray` that copies by default, and adds leading axes until there are `ndmin`.

    >>> array([1, 2], "int8", ndmin=2).tolist()
    [[1, 2]]
    """
    ndmin, result = as_count("array", "ndmin", ndmin), asarray(object, dtype=dtype, device=device, copy=copy)
    return result if result.ndim >= ndmin else result[(None,) * (ndmin - result.ndim)]


def _diag(v: jax.Array, *, k: int) -> jax.Array:
    size = v.size + abs(k)
    return jnp.where(jnp.eye(size, k=k, dtype=bool), jnp.pad(v, (max(k, 0), max(-k, 0))), jnp.zeros((), v.dtype))


def diag(v: ArrayLike, k: int = 0) -> ArrayLike:
    """A read-only view of diagonal `k` of a matrix, or a matrix with a vector on that diagonal."""
    v, k = listed_as_array(v), as_int("diag", "k", k)
    shape = peek_array("diag", v).shape
    if len(shape) not in (1, 2):
        raise ValueError(f"diag: v has shape {shape}; it must have 1 or 2 axes")
    return apply(_diag, v, k=k) if len(shape) == 1 else linalg.diagonal(v, offset=k)
