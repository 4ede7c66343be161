"""NumPy's names for data types, and its questions about them."""

import numbers
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from apitensor._array import dtypes
from apitensor._array.array import Array
from apitensor._array.dtypes import DType, DTypeLike, as_dtype
from apitensor._array.ownership import is_scalar
from apitensor._numpy.creation import empty
from apitensor._standard import data_types

bool_ = jnp.bool
cdouble = jnp.complex128
csingle = jnp.complex64
double = jnp.float64
int_ = jnp.int64
single = jnp.float32
uint = jnp.uint64

if TYPE_CHECKING:
    ndarray = Array
else:

    class _StandsForArray(type):
        def __instancecheck__(cls, x: object) -> bool:
            return isinstance(x, Array)

    class ndarray(metaclass=_StandsForArray):
        """`Array` for `isinstance` and annotations, and `empty` when it is called."""

        def __new__(cls, shape: Any, dtype: DTypeLike | None = None) -> Array:
            return empty(shape, dtype)


def issubdtype(arg1: Any, arg2: Any) -> bool:
    """Whether the first dtype is the second, or of that kind. `bfloat16` is `floating`."""
    return jnp.issubdtype(arg1, arg2)


def promote_types(type1: DTypeLike, type2: DTypeLike, /) -> DType:
    """`result_type` of two dtypes."""
    return dtypes.promote_types(as_dtype("promote_types", type1, "type1"), as_dtype("promote_types", type2, "type2"))


def can_cast(from_: Any, to: DTypeLike, /, casting: Any = "safe") -> bool:
    """Whether promoting `from_` with `to` gives `to`, or whether another of NumPy's rules allows the conversion."""
    if casting == "safe":
        return data_types.can_cast(from_, to)
    return np.can_cast(data_types.result_type(from_), as_dtype("can_cast", to, "to"), casting)


def isscalar(element: Any) -> bool:
    """Whether NumPy would have a scalar here, as it has for a number, one element of an array or a total."""
    return (
        is_scalar(element)
        if isinstance(element, Array)
        else isinstance(element, numbers.Number) or np.isscalar(element)
    )
