"""NumPy's mathematical functions."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._array.arguments.checks import Axes, as_axes, as_int, check_choice, resolve_axes, resolve_axis
from apitensor._array.arguments.intake import peek_array, storable
from apitensor._array.array import Array
from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import (
    COMPLEX,
    INTEGER,
    REAL,
    rank_of,
    scalar_as,
    working_dtype,
)
from apitensor._array.eager.dispatch import Operand, apply
from apitensor._formula.correct_rounding import divide
from apitensor._numpy.lists import listed_as_array, listed_as_arrays
from apitensor._numpy.manipulation import ravel
from apitensor._numpy.wrapping import (
    Data,
    Floating,
    Out,
    Promoted,
    by_element,
    is_known,
    on_arrays,
    one_program,
    stored,
)
from apitensor._standard import elementwise, utility
from apitensor._standard.data_types import astype
from apitensor._standard.manipulation import concat
from apitensor._standard.precision import rounded_once
from apitensor._standard.scaling import ratio


def _nan_to_num(x: jax.Array, *stand_ins: jax.Array) -> jax.Array:
    if rank_of(x.dtype) == COMPLEX:
        return lax.complex(_nan_to_num(x.real, *stand_ins), _nan_to_num(x.imag, *stand_ins))
    return jnp.select([jnp.isnan(x), x == jnp.inf, x == -jnp.inf], [value.astype(x.dtype) for value in stand_ins], x)


@by_element
def nan_to_num(
    x: Operand, copy: bool = True, nan: Operand = 0.0, posinf: Operand | None = None, neginf: Operand | None = None
) -> ArrayLike:
    """`x` with NaN and the infinities replaced, by default by 0 and the largest finite numbers.

    With ``copy=False``, `x` must be an `Array`, and is changed in place.
    """
    if not copy and not isinstance(x, Array):
        raise TypeError(f"nan_to_num: copy is False, but x is of type {type(x).__name__}; only an Array can be changed")
    x = listed_as_array(x)
    dtype = peek_array("nan_to_num", x).dtype
    if rank_of(dtype) < REAL:
        return apply(jnp.copy, x) if copy else x  # type: ignore[return-value]
    limits = jnp.finfo(dtype)
    stand_ins = nan, float(limits.max) if posinf is None else posinf, float(limits.min) if neginf is None else neginf
    result = apply(_nan_to_num, x, *[storable("nan_to_num", value, limits.dtype) for value in stand_ins])
    if copy or not isinstance(x, Array):
        return result
    x[...] = result
    return x


def clip(
    x: Data, /, min: Data = None, max: Data = None, out: Out = None, *, a_min: Data = None, a_max: Data = None
) -> Any:
    """Each element brought into the range from `min` to `max`. The result keeps the dtype of `x`."""
    bounds = min if a_min is None else a_min, max if a_max is None else a_max
    return stored("clip", elementwise.clip(*listed_as_arrays(x, *bounds)), out)


@rounded_once
def _round(x: jax.Array, unit: jax.Array, *, is_fraction: bool) -> jax.Array:
    """To multiples of `unit`, or of its reciprocal."""
    if rank_of(x.dtype) == COMPLEX:
        return lax.complex(*(_round(part, unit, is_fraction=is_fraction) for part in (x.real, x.imag)))
    if rank_of(x.dtype) == INTEGER:
        whole, rest = jnp.divmod(x, unit)
        return (whole + ((rest > unit // 2) | ((rest == unit // 2) & (whole % 2 == 1)))) * unit
    if is_fraction:
        return jnp.where(jnp.isfinite(x * unit), divide(jnp.round(x * unit), unit), x)
    return jnp.where(jnp.isfinite(unit), jnp.round(divide(x, unit)) * unit, x * 0)


@by_element
def round(x: Data, /, decimals: int = 0, out: Out = None) -> Any:
    """Each element rounded to `decimals` places, and to the even digit on a tie."""
    x, decimals = listed_as_array(x), as_int("round", "decimals", decimals)
    if decimals == 0 or (rank_of(dtype := peek_array("round", x).dtype) < REAL and decimals > 0):
        return stored("round", elementwise.round(x), out)
    with np.errstate(over="ignore"):
        unit = 10**-decimals if rank_of(dtype) < REAL else np.float64(10) ** abs(decimals)
    unit = scalar_as("round", unit, dtype if rank_of(dtype) < REAL else jnp.finfo(working_dtype(dtype)).dtype)
    return stored("round", apply(_round, x, unit, is_fraction=decimals > 0), out)


around = round


def real(x: Data, /) -> Any:
    """A view of the real part of each element."""
    return elementwise.real(listed_as_array(x))


def imag(x: Data, /) -> Any:
    """A view of the imaginary part of each element. For real `x`, zeros that cannot be written to."""
    return elementwise.imag(listed_as_array(x))


def diff(x: Data, /, n: int = 1, axis: int = -1, prepend: Data = None, append: Data = None) -> Any:
    """Each entry along `axis` less the one before it, `n` times over, after joining `prepend`, `x` and `append`."""
    x, prepend, append = listed_as_arrays(x, prepend, append)
    return utility.diff(x, n, axis, prepend, append)


def ediff1d(ary: Data, to_end: Data = None, to_begin: Data = None) -> Any:
    """`diff` of the flattened array, between `to_begin` and `to_end`."""
    middle = diff(ravel(ary))
    begin, end = (
        [] if x is None else [astype(storable("ediff1d", x, middle.dtype), middle.dtype)] for x in (to_begin, to_end)
    )
    return concat([*begin, middle, *end], axis=None)


@one_program
def unwrap(p: Promoted, discont: Promoted = None, axis: int = -1, *, period: Promoted = 2 * np.pi) -> Any:
    """`p` with each jump of more than `discont` reduced by whole periods."""
    if p.dtype.kind in "bu":
        raise TypeError(f"unwrap: p has dtype {p.dtype}; it must hold numbers that may be negative")
    axis, half = resolve_axis("unwrap", axis, p.ndim), period / 2
    jumps = jnp.diff(p, axis=axis, prepend=lax.slice_in_dim(p, 0, min(p.shape[axis], 1), axis=axis))
    turns = jnp.sign(jumps) * jnp.ceil(divide(jnp.abs(jumps) - half, period))
    turns = jnp.where(jnp.abs(jumps) < (half if discont is None else discont), 0, turns)
    return p - jnp.cumsum(turns, axis).astype(p.dtype) * period


@one_program
def _gradient(f: Floating, spacing: Data, axis: int, edge_order: int) -> Any:
    f, size = jnp.moveaxis(f, axis, -1), f.shape[axis]
    if size <= edge_order or spacing.shape not in ((), (size,)):
        raise ValueError(
            f"gradient: axis {axis} has size {size} and its spacing shape {spacing.shape}; "
            f"it needs over {edge_order} points, and one distance or a coordinate for each"
        )
    steps = (jnp.diff(spacing) if spacing.ndim else jnp.full(size - 1, spacing)).astype(f.real.dtype)
    slopes, spans = ratio(jnp.diff(f), steps), steps[1:] + steps[:-1]
    bends = ratio(jnp.diff(slopes), spans)  # the second divided differences
    inner = slopes[..., :-1] + bends * steps[:-1] if spacing.ndim else ratio(f[..., 2:] - f[..., :-2], spans)
    first, last = slopes[..., :1], slopes[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * steps[0], last + bends[..., -1:] * steps[-1]
    return jnp.moveaxis(jnp.concatenate([first, inner, last], -1), -1, axis)


def gradient(f: Data, *varargs: Data, axis: Axes = None, edge_order: Literal[1, 2] = 1) -> Any:
    """The derivative along each axis, by central differences. `varargs` are spacings or coordinates."""
    check_choice("gradient", "edge_order", edge_order, (1, 2))
    axes = resolve_axes("gradient", as_axes("gradient", axis), peek_array("gradient", f := listed_as_array(f)).ndim)
    spacings = varargs if len(varargs) > 1 else (varargs or (1.0,)) * len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient: it got {len(varargs)} spacings for {len(axes)} axes; give one, or one for each")
    results = tuple(_gradient(f, spacing, one, edge_order) for spacing, one in zip(spacings, axes, strict=True))
    return results[0] if len(results) == 1 else results


@one_program
def _interp(x: Data, xp: Data, fp: Floating, left: Floating, right: Floating) -> Any:
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError(
            f"interp: xp has shape {xp.shape} and fp {fp.shape}; they must be vectors of one length, not 0"
        )
    x, xp = (part.astype(jnp.result_type(x, xp, fp.real)) for part in (x, xp))
    low = jnp.maximum(jnp.searchsorted(xp, x, "right") - 1, 0)
    high = jnp.minimum(low + 1, xp.size - 1)
    slope = ratio(fp[high] - fp[low], jnp.where(xp[high] > xp[low], xp[high] - xp[low], 1))
    is_level = (x == xp[low]) | (fp[low] == fp[high])
    inside = jnp.where(is_level & ~jnp.isfinite(slope), fp[low], slope * (x - xp[low]) + fp[low])
    return jnp.where(x < xp[0], left, jnp.where(x > xp[-1], right, inside))


@on_arrays
def interp(x: Data, xp: Data, fp: Data, left: Any = None, right: Any = None, period: Any = None) -> Any:
    """The values at `x` of the line through the points ``(xp, fp)``, where `xp` ascends unless there is a `period`."""
    if period is not None:
        if is_known((period := abs(period)) == 0):
            raise ValueError("interp: period is 0; it must be another number, or None")
        x, xp = x % period, xp % period
        xp, fp = xp[order := xp.argsort()], fp[order]
        xp, fp = concat((xp[-1:] - period, xp, xp[:1] + period)), concat((fp[-1:], fp, fp[:1]))
    ends = (fp[place] if end is None and fp.size else end for place, end in ((0, left), (-1, right)))
    return _interp(x, xp, fp, *(0 if end is None else end for end in ends))


@one_program
def _convolve(a: Promoted, v: Promoted, function: str, mode: str) -> Any:
    check_choice(function, "mode", mode, ("full", "same", "valid"))
    if max(a.ndim, v.ndim) > 1 or not a.size or not v.size:
        raise ValueError(f"{function}: a has shape {a.shape} and v {v.shape}; each must be a vector, and not empty")
    a, v = a.ravel(), v.ravel() if function == "convolve" else v.ravel()[::-1].conj()
    long, short = (v, a) if len(v) > len(a) else (a, v)
    reach = len(short) - 1
    before = (reach + (function == "convolve" or long is a)) // 2  # NumPy leans the other way if it swaps them.
    padded = jnp.pad(long, {"full": (reach, reach), "same": (before, reach - before), "valid": (0, 0)}[mode])
    if rank_of(a.dtype) >= REAL:
        return jnp.convolve(padded, short, "valid")
    total = jnp.zeros(len(padded) - reach, a.dtype)  # JAX would round integers to floats.
    return lax.fori_loop(
        0, reach + 1, lambda i, total: total + short[i] * lax.dynamic_slice(padded, [reach - i], total.shape), total
    )


def convolve(a: Data, v: Data, mode: Literal["full", "same", "valid"] = "full") -> Any:
    """The convolution of two vectors: wherever they overlap, as long as the longer, or where they overlap in full."""
    return _convolve(a, v, "convolve", mode)


def correlate(a: Data, v: Data, mode: Literal["full", "same", "valid"] = "valid") -> Any:
    """`convolve`, with `v` reversed and conjugated."""
    return _convolve(a, v, "correlate", mode)
