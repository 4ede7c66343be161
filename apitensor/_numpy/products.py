"""NumPy's products of vectors, matrices and tensors."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._array.array import Array, wrap_view
from apitensor._array.boundary import ArrayLike
from apitensor._array.eager.dispatch import Operand, apply_promoted
from apitensor._array.indexing import views
from apitensor._numpy.lists import listed_as_array
from apitensor._standard import linalg
from apitensor._standard.elementwise import multiply
from apitensor._standard.linear_algebra import contract
from apitensor._standard.manipulation import as_view, permuted, reshape

_Subscripts = str | tuple[tuple[Any, ...], ...]

_CACHED_SUBSCRIPTS = 256


def dot(a: Operand, b: Operand) -> ArrayLike:
    """The sum of products over the last axis of `a` and the last but one of `b`, or its only one. A scalar scales."""
    a, b = listed_as_array(a), listed_as_array(b)
    first, second = (getattr(x, "shape", ()) for x in (a, b))
    if not first or not second:
        return multiply(a, b)
    if first[-1] != second[axis := -min(len(second), 2)]:
        raise ValueError(f"dot: a has shape {first} and b {second}; axis -1 of a must be as long as axis {axis} of b")
    return contract(a, b, (-1,), (axis,))


def outer(a: ArrayLike, b: ArrayLike) -> ArrayLike:
    """The matrix of every ``a[i] * b[j]``, with both flattened."""
    return linalg.outer(reshape(listed_as_array(a), (-1,)), reshape(listed_as_array(b), (-1,)))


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


def einsum(*operands: Any, optimize: bool | str = True) -> ArrayLike:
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
    if len(arrays) == 1 and type(arrays[0]) is Array and (view := _einsum_view(arrays[0], subscripts)) is not None:
        return view
    return apply_promoted(_einsum, *map(listed_as_array, arrays), subscripts=subscripts)
