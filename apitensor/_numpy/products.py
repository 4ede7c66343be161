"""NumPy's products of vectors, matrices and tensors."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._array.arguments.intake import storable
from apitensor._array.array import Array, wrap_view
from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import DTypeLike, as_dtype
from apitensor._array.eager.dispatch import apply_promoted
from apitensor._array.indexing import views
from apitensor._numpy.lists import listed_as_array, listed_as_arrays
from apitensor._numpy.wrapping import Data, Out, stored
from apitensor._standard import linalg, linear_algebra
from apitensor._standard.data_types import astype
from apitensor._standard.elementwise import multiply
from apitensor._standard.linear_algebra import contract
from apitensor._standard.manipulation import as_view, moveaxis, permuted, reshape

_Subscripts = str | tuple[tuple[Any, ...], ...]

_CACHED_SUBSCRIPTS = 256


def dot(a: Data, b: Data, out: Out = None) -> Any:
    """The sum of products over the last axis of `a` and the last but one of `b`, or its only one. A scalar scales."""
    a, b = listed_as_arrays(a, b)
    first, second = (getattr(x, "shape", ()) for x in (a, b))
    if not first or not second:
        return stored("dot", multiply(a, b), out)
    if first[-1] != second[axis := -min(len(second), 2)]:
        raise ValueError(f"dot: a has shape {first} and b {second}; axis -1 of a must be as long as axis {axis} of b")
    return stored("dot", contract(a, b, (-1,), (axis,)), out)


def outer(a: Data, b: Data, out: Out = None) -> Any:
    """The matrix of every ``a[i] * b[j]``, with both flattened."""
    return stored("outer", linalg.outer(*(reshape(x, -1) for x in listed_as_arrays(a, b))), out)


def inner(a: Data, b: Data, /) -> ArrayLike:
    """The sum of products over the last axes. A scalar scales."""
    a, b = listed_as_arrays(a, b)
    return contract(a, b, (-1,), (-1,)) if np.ndim(a) and np.ndim(b) else multiply(a, b)


def vdot(a: Data, b: Data, /) -> ArrayLike:
    """`vecdot`, with both flattened."""
    return linear_algebra.vecdot(*(reshape(x, -1) for x in listed_as_arrays(a, b)))


def matmul(x1: Data, x2: Data, /, out: Out = None) -> Any:
    """``x1 @ x2``. As in JAX, a GPU multiplies float32 in TF32 unless `jax.default_matmul_precision` says otherwise."""
    return stored("matmul", linear_algebra.matmul(*listed_as_arrays(x1, x2)), out)


def vecdot(x1: Data, x2: Data, /, out: Out = None, *, axis: int = -1) -> Any:
    """``sum(conj(x1) * x2)`` along `axis`; the other axes broadcast."""
    return stored("vecdot", linear_algebra.vecdot(*listed_as_arrays(x1, x2), axis=axis), out)


def matvec(x1: Data, x2: Data, /, out: Out = None) -> Any:
    """Each matrix of `x1` times a vector of `x2`."""
    return stored("matvec", apply_promoted(jnp.matvec, *listed_as_arrays(x1, x2)), out)


def vecmat(x1: Data, x2: Data, /, out: Out = None) -> Any:
    """The conjugate of each vector of `x1` times a matrix of `x2`."""
    return stored("vecmat", apply_promoted(jnp.vecmat, *listed_as_arrays(x1, x2)), out)


def cross(a: Data, b: Data, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> ArrayLike:
    """The cross product of 3-vectors, which lie along the axes named for `a`, `b` and the result, or along `axis`."""
    (a, b), (axisa, axisb, axisc) = listed_as_arrays(a, b), (axisa, axisb, axisc) if axis is None else (axis,) * 3
    return moveaxis(linalg.cross(moveaxis(a, axisa, -1), moveaxis(b, axisb, -1)), -1, axisc)


def trace(
    a: Data, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None, out: Out = None
) -> Any:
    """The sum of `diagonal`."""
    matrices = moveaxis(listed_as_array(a), (axis1, axis2), (-2, -1))
    return stored("trace", linalg.trace(matrices, offset=offset, dtype=dtype), out)


def _einsum_arguments(subscripts: _Subscripts, *arrays: Any) -> list[Any]:
    if isinstance(subscripts, str):
        return [subscripts, *arrays]
    pairs = [x for array, labels in zip(arrays, subscripts, strict=False) for x in (array, list(labels))]
    return [*pairs, *map(list, subscripts[len(arrays) :])]


def _einsum(*arrays: jax.Array, subscripts: _Subscripts) -> jax.Array:
    return jnp.einsum(*_einsum_arguments(subscripts, *arrays))


@functools.lru_cache(maxsize=_CACHED_SUBSCRIPTS)
def _axes_of_view(subscripts: _Subscripts, ndim: int) -> list[list[int]] | None:
    """For each axis of the result, the axes of the one operand that it runs along; None unless NumPy gives a view.

    NumPy's result tells: each axis of the probe has its own bit for a stride, and a diagonal's stride is their sum.
    """
    probe = np.empty((2,) * ndim, np.int8)
    try:
        result = np.einsum(*_einsum_arguments(subscripts, probe))
    except (TypeError, ValueError):
        return None  # JAX gives the error.
    if result.base is not probe:
        return None
    return [[axis for axis, bit in enumerate(probe.strides) if stride & bit] for stride in result.strides]


def _einsum_view(x: Array, subscripts: _Subscripts) -> Array | None:
    groups = _axes_of_view(subscripts, x.ndim)
    if groups is None or any(len({x.shape[axis] for axis in group}) > 1 for group in groups):
        return None
    view = as_view("einsum", x)
    places = {axis: place for place, group in enumerate(groups) for axis in group}
    labels = [places[axis] for axis in range(x.ndim)]  # the axis of the result that each of the view's becomes
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        others = [axis for axis in range(len(labels)) if axis not in pair]
        view = views.diagonal(permuted(view, others + pair), 0)
        labels = [*(labels[axis] for axis in others), repeated[0]]
    return wrap_view(permuted(view, [labels.index(place) for place in range(len(labels))]))


def einsum(*operands: Any, out: Out = None, dtype: DTypeLike | None = None, optimize: Any = True) -> Any:
    """Einstein's summation, with the subscripts as a string in front, or as a list after each array.

    The order of the products is always chosen for speed, whatever `optimize` says. Their precision is that of `matmul`.
    With one operand and no sum, as in ``"ii->i"``, the result is a view.

    >>> einsum("ij,j->i", xp.eye(2), [1.0, 2.0]).tolist()
    [1.0, 2.0]
    """
    if len(operands) < 2:
        raise ValueError(f"einsum: it got {len(operands)} arguments; it takes subscripts and at least one array")
    if isinstance(operands[0], str):
        subscripts, arrays = operands[0], operands[1:]
    else:
        arrays = operands[:-1:2]
        subscripts = tuple(map(tuple, operands[1::2] + operands[2 * len(arrays) :]))  # type: ignore[assignment]
    if dtype is not None:
        arrays = tuple(astype(storable("einsum", x, as_dtype("einsum", dtype)), dtype, copy=False) for x in arrays)
    if len(arrays) == 1 and type(arrays[0]) is Array and (view := _einsum_view(arrays[0], subscripts)) is not None:
        return stored("einsum", view, out)
    return stored("einsum", apply_promoted(_einsum, *listed_as_arrays(*arrays), subscripts=subscripts), out)


def einsum_path(*operands: Any, optimize: Any = "greedy") -> tuple[list[Any], str]:
    """The order of products that NumPy would choose for `einsum`, and a report on it."""
    stand_ins = (np.broadcast_to(0, x.shape) if hasattr(x, "shape") else x for x in operands)
    return np.einsum_path(*stand_ins, optimize=optimize)
