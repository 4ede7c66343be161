"""The `fft` extension. `norm` names the direction that divides by the length; "ortho" shares that between both."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.arguments.checks import Axes, as_axes, as_count, as_int, check_choice, resolve_axes
from apitensor._array.arguments.intake import as_operand
from apitensor._array.array import Array
from apitensor._array.boundary import ArrayLike, unwrap
from apitensor._array.devices import Device
from apitensor._array.dtypes import (
    COMPLEX,
    REAL,
    DType,
    DTypeLike,
    dtype_or_default,
    floating_dtype,
    rank_of,
    working_dtype,
)
from apitensor._array.eager.dispatch import apply
from apitensor._standard.creation import create

Norm: TypeAlias = Literal["backward", "ortho", "forward"]
_Ints: TypeAlias = Sequence[int] | None

_OPPOSITE_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
_AXES_AT_ONCE = 3  # XLA's limit


def _lengths_and_axes(function: str, x: jax.Array, s: _Ints, axes: _Ints) -> tuple[list[int], tuple[int, ...]]:
    if axes is None and s is not None:
        axes = tuple(range(-len(s), 0))
    axes = resolve_axes(function, axes, x.ndim, "axes" if function.endswith("n") else "axis")
    lengths = [x.shape[axis] for axis in axes]
    if s is not None:
        if len(s) != len(axes):
            raise ValueError(f"{function}: s is {s} and axes is {axes}; they must be equally long")
        lengths = [whole if length == -1 else length for length, whole in zip(s, lengths, strict=True)]
    elif function in ("irfft", "irfftn", "hfft") and axes:
        lengths[-1] = 2 * (lengths[-1] - 1)
    if min(lengths, default=1) < 1:
        raise ValueError(f"{function}: the lengths to transform are {lengths}; each must be at least 1")
    return lengths, axes


def _complex_transform(transform: Any, x: jax.Array, lengths: list[int], axes: tuple[int, ...], norm: str) -> jax.Array:
    for first in range(0, len(axes), _AXES_AT_ONCE):
        x = transform(x, lengths[first : first + _AXES_AT_ONCE], axes[first : first + _AXES_AT_ONCE], norm)
    return x


def _fft(x: jax.Array, *, function: str, s: _Ints, axes: _Ints, norm: str) -> jax.Array:
    lengths, axes = _lengths_and_axes(function, x, s, axes)
    x = x.astype(working_dtype(floating_dtype(x.dtype)))
    if function in ("fft", "fftn", "ifft", "ifftn"):
        transform = jnp.fft.ifftn if function.startswith("i") else jnp.fft.fftn
        return _complex_transform(transform, x.astype(jnp.result_type(x, 1j)), lengths, axes, norm)
    if not axes:
        raise ValueError(f"{function}: there is no axis to transform; at least one is needed")
    if function == "hfft":
        return jnp.fft.irfftn(jnp.conj(x), lengths, axes, _OPPOSITE_NORM[norm])
    split = -_AXES_AT_ONCE  # the last axis is the halved one
    if function in ("irfft", "irfftn"):
        x = _complex_transform(jnp.fft.ifftn, x, lengths[:split], axes[:split], norm)
        return jnp.fft.irfftn(x, lengths[split:], axes[split:], norm)
    if rank_of(x.dtype) == COMPLEX:
        raise TypeError(f"{function}: x has dtype {x.dtype}; it must be real")
    if function == "ihfft":
        return jnp.conj(jnp.fft.rfftn(x, lengths, axes, _OPPOSITE_NORM[norm]))
    x = jnp.fft.rfftn(x, lengths[split:], axes[split:], norm)
    return _complex_transform(jnp.fft.fftn, x, lengths[:split], axes[:split], norm)


def along_axes(function: str, x: ArrayLike, /, s: _Ints = None, axes: _Ints = None, norm: Norm = "backward") -> Any:
    """`fftn` and its kin, by name."""
    norm = "backward" if norm is None else norm  # SciPy passes its own default on
    check_choice(function, "norm", norm, tuple(_OPPOSITE_NORM))
    s, axes = as_axes(function, s, "s"), as_axes(function, axes, "axes")
    return apply(_fft, x, function=function, s=s, axes=axes, norm=norm)


def along_axis(function: str, x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Any:
    """`fft` and its kin, by name."""
    s = None if n is None else [as_count(function, "n", n, 1)]
    return along_axes(function, x, s, [as_int(function, "axis", axis)], norm)


def _fftfreq(d: jax.Array, *, n: int, one_sided: bool, dtype: DType) -> jax.Array:
    cycles = lax.iota(jnp.int32, n // 2 + 1 if one_sided else n)
    if not one_sided:
        cycles = jnp.where(cycles < (n + 1) // 2, cycles, cycles - n)
    return (cycles.astype(working_dtype(dtype)) / (n * d)).astype(dtype)


def _frequencies(function: str, n: int, d: float, dtype: DTypeLike | None, device: Device) -> Array:
    n, dtype = as_count(function, "n", n, 1), dtype_or_default(function, dtype)
    if rank_of(dtype) != REAL:
        raise TypeError(f"{function}: dtype is {dtype}; it must be a real floating dtype")
    spacing = unwrap(as_operand(function, d, working_dtype(dtype)))
    return create(_fftfreq, spacing, n=n, one_sided=function == "rfftfreq", dtype=dtype, device=device)


def fftfreq(n: int, d: float = 1.0, *, dtype: DTypeLike | None = None, device: Device | None = None) -> Array:
    """The frequency of each entry of `fft`, for `n` samples that are `d` apart."""
    return _frequencies("fftfreq", n, d, dtype, device)


def rfftfreq(n: int, d: float = 1.0, *, dtype: DTypeLike | None = None, device: Device | None = None) -> Array:
    """The frequency of each entry of `rfft`, for `n` samples that are `d` apart."""
    return _frequencies("rfftfreq", n, d, dtype, device)


def _fftshift(x: jax.Array, *, function: str, axes: _Ints) -> jax.Array:
    axes = resolve_axes(function, axes, x.ndim, "axes")
    direction = 1 if function == "fftshift" else -1
    return jnp.roll(x, [direction * (x.shape[axis] // 2) for axis in axes], axes) if axes else x


def fftshift(x: ArrayLike, /, axes: Axes = None) -> ArrayLike:
    """A spectrum with frequency 0 moved to the middle of `axes`."""
    return apply(_fftshift, x, function="fftshift", axes=as_axes("fftshift", axes, "axes"))


def ifftshift(x: ArrayLike, /, axes: Axes = None) -> ArrayLike:
    """The inverse of `fftshift`."""
    return apply(_fftshift, x, function="ifftshift", axes=as_axes("ifftshift", axes, "axes"))
