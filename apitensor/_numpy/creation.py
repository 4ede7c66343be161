"""NumPy's array creation routines. All of them give an `Array`."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._array.arguments.checks import Shape, as_count, as_int, check_choice
from apitensor._array.arguments.intake import peek_array
from apitensor._array.array import Array
from apitensor._array.boundary import ArrayLike
from apitensor._array.devices import Device
from apitensor._array.dtypes import DTypeLike, dtype_or_default
from apitensor._array.eager.dispatch import apply
from apitensor._array.execution import named
from apitensor._array.indexing.access import view_of
from apitensor._array.indexing.strides import is_contiguous
from apitensor._numpy.lists import listed_as_array
from apitensor._numpy.manipulation import ravel, transpose
from apitensor._numpy.wrapping import Data, variant
from apitensor._standard import conversion, creation, linalg

Order = Literal["C", "F", "A", "K"] | None


def _in_order(function: str, x: Array, order: Order, copy: bool | None = None) -> Array:
    """`x`, copied if it does not lie in `order`. Column by column, it is the transpose of an array of its own."""
    if order is None or (order == "C" and x._view is None):
        return x
    check_choice(function, "order", order, ("C", "F", "A", "K"))
    rows = transpose(x) if order == "F" else x
    if order in "AK" or is_contiguous(view_of(rows)):
        return x
    if copy is False:
        raise conversion.needs_copy(function, f"the data does not lie in order {order!r}")
    return transpose(rows.copy()) if order == "F" else x.copy()


def asarray(
    obj: Any,
    /,
    dtype: DTypeLike | None = None,
    order: Order = None,
    *,
    device: Device | None = None,
    copy: bool | None = None,
) -> Array:
    """An `Array` from an array, a Python number, nested sequences or a buffer.

    An `Array` that needs no change is returned itself, but a scalar becomes a new 0-d array, as in NumPy. A JAX array
    is not copied. Host data is, unless ``copy=False``. Data that has a 64-bit dtype keeps it, whatever JAX's x64 flag.
    """
    return _in_order("asarray", conversion.asarray(obj, dtype, device=device, copy=copy), order, copy)


def array(
    object: Any,
    dtype: DTypeLike | None = None,
    *,
    copy: bool | None = True,
    order: Order = "K",
    ndmin: int = 0,
    device: Device | None = None,
) -> Array:
    """`asarray` that copies by default, and adds leading axes until there are `ndmin`.

    >>> array([1, 2], "int8", ndmin=2).tolist()
    [[1, 2]]
    """
    ndmin, result = as_count("array", "ndmin", ndmin), conversion.asarray(object, dtype, device=device, copy=copy)
    result = _in_order("array", result, order, copy)
    return result if result.ndim >= ndmin else result[(None,) * (ndmin - result.ndim)]


def copy(a: Data, order: Order = "K") -> Array:
    """The same elements in a buffer of their own."""
    return array(a, order=order)


def _blank(
    function: str, shape: Shape, dtype: DTypeLike | None = None, order: Order = "C", *, device: Device | None = None
) -> Array:
    return _in_order(function, creation.blank(function, shape, dtype, device), order)


empty = variant(_blank, "empty", "An array to be written into. XLA has no uninitialised memory, so it holds zeros.")
zeros = variant(_blank, "zeros", "An array of zeros.")
ones = variant(_blank, "ones", "An array of ones.")


def full(
    shape: Shape, fill_value: Data, dtype: DTypeLike | None = None, order: Order = "C", *, device: Device | None = None
) -> Array:
    """An array with `fill_value`, broadcast, in every element."""
    return _in_order("full", creation.full(shape, listed_as_array(fill_value), dtype=dtype, device=device), order)


def _model(function: str, x: Any, shape: Shape | None) -> Any:
    """`x`, or an array of its dtype and device in another shape."""
    x = listed_as_array(x)
    if shape is None:
        return x
    device = x.device if isinstance(x, Array) and isinstance(x.device, jax.Device) else None
    return empty(shape, peek_array(function, x).dtype, device=device)


def _blank_like(
    function: str,
    x: Data,
    /,
    dtype: DTypeLike | None = None,
    order: Order = "K",
    *,
    shape: Shape | None = None,
    device: Device | None = None,
) -> Array:
    result = creation.filled_like(function, _model(function, x, shape), function == "ones_like", dtype, device)
    return _in_order(function, result, order)


empty_like = variant(_blank_like, "empty_like", "`empty` with the shape, and by default the dtype and device, of `x`.")
zeros_like = variant(_blank_like, "zeros_like", "`zeros` with the shape, and by default the dtype and device, of `x`.")
ones_like = variant(_blank_like, "ones_like", "`ones` with the shape, and by default the dtype and device, of `x`.")


def full_like(
    x: Data,
    /,
    fill_value: Data,
    dtype: DTypeLike | None = None,
    order: Order = "K",
    *,
    shape: Shape | None = None,
    device: Device | None = None,
) -> Array:
    """`full` with the shape, and by default the dtype and device, of `x`."""
    result = creation.filled_like(
        "full_like", _model("full_like", x, shape), listed_as_array(fill_value), dtype, device
    )
    return _in_order("full_like", result, order)


def identity(n: int, dtype: DTypeLike | None = None) -> Array:
    """The square `eye`."""
    return creation.eye(n, dtype=dtype)


def tri(N: int, M: int | None = None, k: int = 0, dtype: DTypeLike | None = None) -> Array:
    """A matrix with ones on and below diagonal `k`, and zeros above."""
    return creation.tril(ones((N, N if M is None else M), dtype), k)


def _diag(v: jax.Array, *, k: int) -> jax.Array:
    size = v.size + abs(k)
    return jnp.where(jnp.eye(size, k=k, dtype=bool), jnp.pad(v, (max(k, 0), max(-k, 0))), jnp.zeros((), v.dtype))


def diag(v: Data, k: int = 0) -> ArrayLike:
    """A read-only view of diagonal `k` of a matrix, or a matrix with a vector on that diagonal."""
    v, k = listed_as_array(v), as_int("diag", "k", k)
    shape = peek_array("diag", v).shape
    if len(shape) not in (1, 2):
        raise ValueError(f"diag: v has shape {shape}; it must have 1 or 2 axes")
    return apply(_diag, v, k=k) if len(shape) == 1 else linalg.diagonal(v, offset=k)


def diagflat(v: Data, k: int = 0) -> ArrayLike:
    """A matrix with the flattened `v` on diagonal `k`."""
    return diag(ravel(v), k)


def frombuffer(buffer: Any, dtype: DTypeLike = float, count: int = -1, offset: int = 0) -> Array:
    """A copy of the numbers in `buffer`. Python's `float` means 64 bits here, whatever the x64 flag."""
    return conversion.asarray(np.frombuffer(buffer, dtype, count, offset))


def fromfile(file: Any, dtype: DTypeLike = float, count: int = -1, sep: str = "", offset: int = 0) -> Array:
    """The numbers in a file: its bytes, as for `frombuffer`, or its text if there is a `sep`."""
    dtype = dtype_or_default("fromfile", dtype) if sep else dtype
    return conversion.asarray(np.fromfile(file, dtype, count, sep, offset))


def fromstring(string: str, dtype: DTypeLike | None = None, count: int = -1, *, sep: str) -> Array:
    """The numbers in a text, with `sep` between them."""
    return conversion.asarray(np.fromstring(string, dtype_or_default("fromstring", dtype), count, sep=sep))


def fromiter(iter: Iterable[Any], dtype: DTypeLike, count: int = -1) -> Array:
    """The first `count` numbers that `iter` gives, or all of them."""
    return conversion.asarray(np.fromiter(iter, dtype_or_default("fromiter", dtype), count))


def _window(make: Callable[..., np.ndarray]) -> Callable[[int], Array]:
    def window(M: int) -> Array:
        return conversion.asarray(make(M), float)

    return named(window, make.__name__, f"The {make.__name__.title()} window of `M` points.")


bartlett, blackman, hamming, hanning = map(_window, (np.bartlett, np.blackman, np.hamming, np.hanning))


def kaiser(M: int, beta: float) -> Array:
    """The Kaiser window of `M` points."""
    return conversion.asarray(np.kaiser(M, float(beta)), float)
