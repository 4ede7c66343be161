"""Converting between data types, and questions about them."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._array import dtypes
from apitensor._array.arguments.checks import check_choice
from apitensor._array.arguments.intake import is_on, peek, peek_array
from apitensor._array.array import Array, never_scalar, wrap, wrap_view
from apitensor._array.boundary import ArrayLike, unwrap, wrap_like
from apitensor._array.devices import Device, check_device
from apitensor._array.dtypes import COMPLEX, INTEGER, KINDS, REAL, WIDE, DType, DTypeLike, as_dtype, rank_of
from apitensor._array.eager.dispatch import Operand, apply
from apitensor._array.execution import put
from apitensor._array.indexing.access import computed_where_made, view_of
from apitensor._array.indexing.views import View, part_of, read_only
from apitensor._array.masked import Masked, under_mask
from apitensor._array.ownership import derive, is_scalar


@dataclass(frozen=True)
class FloatInfo:
    """The limits of a floating dtype, as Python numbers."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        """NumPy's name for `smallest_normal`."""
        return self.smallest_normal


@dataclass(frozen=True)
class IntegerInfo:
    """The limits of an integer dtype, as Python numbers."""

    bits: int
    max: int
    min: int
    dtype: DType


def check_keeps_imaginary(function: str, source: DType, target: DType) -> None:
    """Raise if a conversion would drop an imaginary part."""
    if rank_of(source) == COMPLEX and rank_of(target) in (INTEGER, REAL):
        raise TypeError(f"{function}: converting {source} to {target} would drop the imaginary part; use xp.real first")


def _astype(x: jax.Array, *, dtype: DType) -> jax.Array:
    check_keeps_imaginary("astype", x.dtype, dtype)
    return x != 0 if dtype == dtypes.bool_ else x.astype(dtype)


def convert(x: Any, dtype: DType) -> Any:
    """`x` in `dtype`, in a new buffer. Narrowing 64-bit data is the way out of the x64 error, so it works anywhere."""
    value = peek_array("astype", x)
    if value.dtype in WIDE and dtype not in WIDE and not jax.enable_x64.value:
        if not isinstance(value, np.ndarray | np.generic):
            with jax.ensure_compile_time_eval(), jax.enable_x64(True):
                return apply(_astype, x, dtype=dtype)
        check_keeps_imaginary("astype", value.dtype, dtype)
        return put("astype", np.asarray(value).astype(dtype))
    return apply(_astype, x, dtype=dtype)


def astype(x: ArrayLike, dtype: DTypeLike, /, *, copy: bool = True, device: Device | None = None) -> ArrayLike:
    """`x` converted to `dtype`. With ``copy=False``, `x` itself if there is nothing to change."""
    dtype = as_dtype("astype", dtype)
    check_device("astype", device)
    if type(x) is Masked:
        return under_mask(lambda x: astype(x, dtype), x)
    if not copy and isinstance(x, Array | jax.Array) and x.dtype == dtype and is_on(x, device):
        return x
    result = convert(x, dtype)
    if device is not None:
        result = wrap_like(put("astype", unwrap(result), device), x)
    return result if type(x) is Array and is_scalar(x) else never_scalar(result)


def _view(x: jax.Array, *, dtype: DType) -> jax.Array:
    bytes_in_row = x.shape[-1] * x.dtype.itemsize if x.ndim else None
    if dtype.itemsize != x.dtype.itemsize and (bytes_in_row is None or bytes_in_row % dtype.itemsize):
        raise ValueError(
            f"view: the array is {x.dtype} of shape {x.shape}; its last axis must hold whole {dtype} numbers"
        )
    shape = x.shape if bytes_in_row is None else (*x.shape[:-1], bytes_in_row // dtype.itemsize)
    # JAX's own method does arithmetic on complex numbers, which turns an infinity into NaN.
    parts = jnp.stack([x.real, x.imag], -1) if rank_of(x.dtype) == COMPLEX else x
    if rank_of(dtype) != COMPLEX:
        return parts.ravel().view(dtype).reshape(shape)
    pairs = parts.ravel().view(jnp.finfo(dtype).dtype).reshape(*shape, 2)
    return jax.lax.complex(pairs[..., 0], pairs[..., 1])


def reinterpret(x: Array, dtype: DTypeLike | None) -> Array:
    """`Array.view`. Python's `float`, `int` and `complex` mean 64 bits here, as in NumPy, whatever the x64 flag."""
    with jax.enable_x64(True):
        dtype = x.dtype if dtype is None else as_dtype("view", dtype)
    if dtype == x.dtype:
        return x[...]
    view = view_of(source := x[...])
    if dtype.itemsize == x.dtype.itemsize and {rank_of(dtype), rank_of(view.base.dtype)} <= {INTEGER, REAL}:
        return wrap_view(part_of(view, None if dtype == view.base.dtype else dtype.name))
    derive(bits := wrap(None), source, lambda: computed_where_made(_view, source, {"dtype": dtype}))
    return wrap_view(read_only(View(bits), "it is another array's bits in another dtype", "write into that array"))


def _dtype_of(function: str, argument: str, source: Any) -> DType:
    if isinstance(source, Array | Masked | jax.Array | np.ndarray | np.generic):
        return source.dtype
    return as_dtype(function, source, argument)


def can_cast(from_: DTypeLike | ArrayLike, to: DTypeLike, /) -> bool:
    """Whether promoting `from_` with `to` gives `to`."""
    target = as_dtype("can_cast", to, "to")
    return dtypes.promote_types(_dtype_of("can_cast", "from_", from_), target) == target


def finfo(type: DTypeLike | ArrayLike, /) -> FloatInfo:
    """The limits of a floating dtype, or of each part of a complex one."""
    dtype = _dtype_of("finfo", "type", type)
    if rank_of(dtype) < REAL:
        raise ValueError(f"finfo: type is {dtype}; it must be a real or complex floating dtype")
    info = jnp.finfo(dtype)
    return FloatInfo(info.bits, float(info.eps), float(info.max), float(info.min), float(info.tiny), info.dtype)


def iinfo(type: DTypeLike | ArrayLike, /) -> IntegerInfo:
    """The limits of an integer dtype."""
    dtype = _dtype_of("iinfo", "type", type)
    if rank_of(dtype) != INTEGER:
        raise ValueError(f"iinfo: type is {dtype}; it must be an integer dtype")
    info = jnp.iinfo(dtype)
    return IntegerInfo(info.bits, int(info.max), int(info.min), dtype)


def isdtype(dtype: DTypeLike, kind: DTypeLike | tuple[DTypeLike, ...]) -> bool:
    """Whether `dtype` is of `kind`: a dtype, a name such as ``"real floating"``, or any of a tuple of those."""
    dtype = as_dtype("isdtype", dtype)
    matching: list[DType] = []
    for one in kind if isinstance(kind, tuple) else (kind,):
        if isinstance(one, str):
            check_choice("isdtype", "kind", one, tuple(KINDS))
            matching += KINDS[one]
        else:
            matching.append(as_dtype("isdtype", one, "kind"))
    return dtype in matching


def result_type(*arrays_and_dtypes: Operand | DTypeLike) -> DType:
    """The dtype that arrays, dtypes and Python numbers promote to."""
    if not arrays_and_dtypes:
        raise ValueError("result_type: there are no arguments; give at least one array or dtype")
    arrays_and_dtypes = tuple(one.dtype if type(one) is Masked else one for one in arrays_and_dtypes)
    return dtypes.common_dtype(
        *[
            as_dtype("result_type", one) if isinstance(one, np.dtype | type | str) else peek("result_type", one)
            for one in arrays_and_dtypes
        ]
    )
