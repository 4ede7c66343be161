"""`x[mask]` for a traced mask, whose number of true elements no program can know.

So every element that the mask could pick is kept, along one axis, and computed on. The others are left out where the
result is reduced or assigned. Their values may be NaN, so each operation also cuts them off from the gradient.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer

from apitensor._array.arguments.checks import Axes, as_axes, resolve_axes
from apitensor._array.dtypes import (
    BOOLEAN,
    INTEGER,
    DType,
    DTypeLike,
    check_same_kind,
    floating_dtype,
    rank_of,
    working_dtype,
)
from apitensor._array.execution import data_dependent_shape
from apitensor._array.operators import Operators, namespace
from apitensor._array.ownership import Handle
from apitensor._array.staging import present_trace
from apitensor._compat import as_closed_over, origin_of


def traced_mask_error() -> TypeError:
    """The error for a traced mask where the number of true elements matters."""
    return data_dependent_shape(
        "indexing by a mask",
        "use xp.where(mask, x, fill). Under a traced mask, x[mask] may only be computed on element by element, reduced "
        "by sum, mean, min, max, any or all, and assigned under the same mask",
    )


class Masked(Operators):
    """The elements of `padded` at the true places of the flattened `mask` along `axis`, which counts from the end."""

    __slots__ = ("_axis", "_mask", "_padded", "_trace")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, padded: jax.Array, mask: jax.Array, axis: int) -> None:
        self._padded, self._mask, self._axis, self._trace = padded, mask, axis, present_trace()

    @property
    def dtype(self) -> DType:
        return self._padded.dtype

    @property
    def ndim(self) -> int:
        return self._padded.ndim

    @property
    def device(self) -> None:
        return None

    @property
    def real(self) -> Any:  # type: ignore[override]
        return under_mask(namespace.real, self)

    @property
    def imag(self) -> Any:  # type: ignore[override]
        return under_mask(namespace.imag, self)

    def copy(self) -> "Masked":
        return Masked(self._padded, self._mask, self._axis)

    def __getitem__(self, key: Any) -> "Masked":
        """Integers, slices and None on the other axes, as in `points[mask][:, 0]`."""
        entries = list(key if isinstance(key, tuple) else (key,))
        if not all(type(entry) in (int, slice) or entry is None or entry is Ellipsis for entry in entries):
            raise traced_mask_error()
        padded = namespace.Array(self._padded)[key]
        at = entries.index(Ellipsis) if Ellipsis in entries else len(entries)
        entries[at : at + 1] = [slice(None)] * (self.ndim - sum(x is not None and x is not Ellipsis for x in entries))
        own = [place for place, entry in enumerate(entries) if entry is not None][self._axis]
        if entries[own] != slice(None):
            raise traced_mask_error()
        return Masked(_elements(padded), self._mask, -sum(type(entry) is not int for entry in entries[own:]))

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return namespace.Array(self._padded).__array_namespace__(api_version=api_version)

    def __repr__(self) -> str:
        return f"<the {self.dtype} elements under a traced mask of shape {self._mask.shape}>"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise traced_mask_error()

    __len__ = __iter__ = __bool__ = __int__ = __float__ = __array__ = __setitem__ = item = tolist = _refuse
    if not TYPE_CHECKING:
        shape = size = T = property(_refuse)

    def _chosen(self) -> jax.Array:
        return self._mask.reshape((self._mask.size,) + (1,) * (-self._axis - 1))


jax.tree_util.register_pytree_node(Masked, Masked._refuse, Masked._refuse)  # type: ignore[type-var]


def _elements(x: Any) -> Any:
    return x.__jax_array__() if isinstance(x, Handle) else x  # type: ignore[attr-defined]


def _are_same(a: Any, b: Any) -> bool:
    """Whether two masks are one, or were computed in the same way, as in `x[x > 0] = 2 * x[x > 0]`."""
    pairs, seen = [(a, b)], set()
    while pairs:
        a, b = map(as_closed_over, pairs.pop())
        if a is b or (id(a), id(b)) in seen:
            continue
        seen.add((id(a), id(b)))
        if not isinstance(a, Tracer) and not isinstance(b, Tracer):
            first, second = np.asarray(a), np.asarray(b)
            if (first.dtype, first.shape, first.tobytes()) != (second.dtype, second.shape, second.tobytes()):
                return False
            continue
        one, other = (origin_of(x) if isinstance(x, Tracer) else None for x in (a, b))
        if one is None or other is None or one[0] != other[0] or len(one[1]) != len(other[1]):
            return False
        pairs += zip(one[1], other[1], strict=True)
    return True


def padded_like(x: Any, mask: jax.Array, axis: int) -> Any:
    """`x` as an operand beside what `mask` picks along `axis`. It is under that mask too, or the same all along it."""
    if type(x) is Masked:
        if x._axis != axis or not _are_same(x._mask, mask):
            raise traced_mask_error()
        return x._padded
    if len(shape := getattr(x, "shape", ())) >= -axis and shape[axis] != 1:
        raise traced_mask_error()
    return x


def under_mask(function: Callable[..., Any], *operands: Any) -> Any:
    """An elementwise `function` of operands of which at least one is `Masked`."""
    first = next(x for x in operands if type(x) is Masked)
    values = [_elements(padded_like(x, first._mask, first._axis)) for x in operands]
    shape = np.broadcast_shapes(*(getattr(x, "shape", ()) for x in values))

    def cut_off(x: Any) -> Any:
        if not isinstance(x, Tracer) or rank_of(x.dtype) <= INTEGER:
            return x
        x = jnp.broadcast_to(x, shape)  # or its gradient would be summed first
        return jnp.where(first._chosen(), x, lax.stop_gradient(x))

    return Masked(_elements(function(*map(cut_off, values))), first._mask, first._axis)


def update_masked(name: str, x: Masked, other: Any) -> Any:
    """An in-place operator on what `x[mask]` gave, which is a copy."""
    if x._trace != present_trace():
        raise RuntimeError(f"in-place {name}: x[mask] was read outside this function; write x[mask] += ... inside it")
    result = getattr(namespace, name)(x, other)
    check_same_kind(f"in-place {name}", result.dtype, x.dtype)
    if result._padded.shape != x._padded.shape:
        raise ValueError(f"in-place {name}: the other operand has shape {other.shape}, which would enlarge x[mask]")
    x._padded = result._padded.astype(x.dtype)
    return x


def _neutral(name: str, dtype: DType) -> Any:
    if name not in ("min", "max"):
        return name in ("all", "prod")
    if rank_of(dtype) == BOOLEAN:
        return name == "min"
    low, high = (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max) if rank_of(dtype) == INTEGER else (-np.inf, np.inf)
    return high if name == "min" else low


def reduce_masked(name: str, x: Masked, axis: Axes, keepdims: bool, dtype: DTypeLike | None = None) -> Any:
    """The namespace's reduction `name`. The minimum or maximum of no elements is the dtype's other extreme."""
    axes = resolve_axes(name, as_axes(name, axis), x.ndim)
    options = {"axis": axes, "keepdims": keepdims} | ({} if dtype is None else {"dtype": dtype})
    reduce = functools.partial(getattr(namespace, name), **options)
    kept = jnp.where(x._chosen(), x._padded, np.array(_neutral(name, x.dtype), x.dtype))
    if x._axis + x.ndim not in axes:
        later = sum(other > x._axis + x.ndim for other in axes)
        return Masked(reduce(kept), x._mask, x._axis + later * (not keepdims))
    if name != "mean":
        return reduce(namespace.Array(kept))
    dtype = floating_dtype(x.dtype)
    total = namespace.sum(namespace.Array(kept), axis=axes, keepdims=keepdims, dtype=working_dtype(dtype))
    count = namespace.count_nonzero(x._mask).astype(total.dtype)
    others = np.prod([x._padded.shape[other] for other in axes if other != x._axis + x.ndim])
    return namespace.astype(total / (count * float(others)), dtype)
