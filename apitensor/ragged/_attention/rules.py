"""Attention and its derivatives as JAX primitives.

    q: [rows, key heads, group, width]      k, v: [key rows, key heads, width]      lse: [rows, key heads, group]

Logits are in base 2, and ``scale`` has no tangent. The backward pass keeps only the operands, the result and ``lse``,
the logarithm of the softmax's normaliser. Every derivative is a `PairSum`, and of those the gradient has kernels.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax

from apitensor._array.dtypes import HALF, working_dtype
from apitensor._descriptions.attention import Reach
from apitensor._primitive.definition import Shape
from apitensor._primitive.parents import Cut
from apitensor._primitive.sharding import Axes
from apitensor._primitive.trees import define_on_trees
from apitensor.ragged._attention import xla
from apitensor.ragged._attention.pair_sums import PairSum, Tangent, Transpose, WeightedSums, moving_in_gradient
from apitensor.ragged._attention.sequences import Sequences
from apitensor.ragged._trilinear import why_no_product_kernel

_LABELS = {"q": (None, "heads", None, None), "k": (None, "heads", None), "l": (None, "heads", None)}


def _axes(operands: str, results: str, *others: Any) -> Axes:
    """Heads do not meet, so each device may take some."""
    whole = [(None,) * x.ndim for x in jax.tree.leaves(others)]
    return Axes([*map(_LABELS.__getitem__, operands), *whole], [*map(_LABELS.__getitem__, results)])


def _why_no_kernel(q: Shape, precision: Any) -> str | None:
    if q.dtype not in HALF:
        return f"the kernel takes bfloat16 and float16, not {q.dtype}"
    if (width := q.shape[-1]) not in (*range(16, 129, 16), 192, 256):
        return f"the kernel takes heads whose width is 192, 256 or a multiple of 16 up to 128, not {width}"
    from apitensor.pallas.gpu.devices import why_no_plain_kernels

    return why_no_product_kernel(q, precision=precision) or why_no_plain_kernels()


# Forward


def _attend_kernel(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scale: jax.Array,
    sequences: Sequences,
    *,
    reach: Reach,
    with_lse: bool,
    cuts: Sequence[Cut],
    **_: Any,
) -> list[jax.Array]:
    from apitensor.pallas.ragged.attention.forward import forward

    queries, keys, fill = sequences.sides(q, k, reach)
    operands = q, k, v, cuts, queries.all_ranges(keys), keys.mask, scale, fill
    return forward(*operands, sequences=len(keys.offsets) - 1, with_lse=with_lse)


def _attend_jvp(operands: Sequence[Any], tangents: Sequence[Any], *, with_lse: bool, **params: Any) -> Any:
    (*arrays, scale, sequences), (result, lse) = operands, attend(*operands, with_lse=True, **params)
    if all(tangent is None for tangent in tangents[:3]):
        return [result, lse][: 1 + with_lse], [None] * (1 + with_lse)
    of_values, of_ones = _tangent(WeightedSums(), [*arrays, lse], tangents[:3], scale, sequences, **params)
    tangent = (of_values - result.astype(lse.dtype) * of_ones[..., None]).astype(result.dtype)
    return [result, lse][: 1 + with_lse], [tangent, of_ones * math.log2(math.e)][: 1 + with_lse]


attend = define_on_trees(
    "attention",
    shape=lambda q, *_, with_lse, **params: [q, Shape(q.shape[:3], working_dtype(q.dtype))][: 1 + with_lse],
    xla=xla.attend,
    kernel=_attend_kernel,
    jvp=_attend_jvp,
    unsupported=lambda q, *_, precision, **params: _why_no_kernel(q, precision),
    axes=lambda q, k, v, *others, with_lse, **params: _axes("qkk", "ql"[: 1 + with_lse], *others),
    reads_parents=3,
    has_loops=True,
)

# Derivatives. Their operands are q, k and v, and further arrays of the working dtype, as are their results.


def _pair_sums(formula: PairSum, *operands: Any, **params: Any) -> list[jax.Array]:
    return (_gradient if moving_in_gradient(formula) else _derivative)(*operands, formula=formula, **params)


def _tangent(formula: PairSum, arrays: Sequence[Any], tangents: Sequence[Any], *others: Any, **params: Any) -> Any:
    moving = {i: x.astype(arrays[3].dtype) for i, x in enumerate(tangents) if x is not None}
    return _pair_sums(Tangent(formula, tuple(moving)), [*arrays, *moving.values()], *others, **params)


def _sums_jvp(operands: Sequence[Any], tangents: Sequence[Any], *, formula: PairSum, **params: Any) -> Any:
    results = _pair_sums(formula, *operands, **params)
    if all(tangent is None for tangent in tangents[0]):
        return results, [None] * len(results)
    return results, _tangent(formula, operands[0], tangents[0], *operands[1:], **params)


def _sums_transpose(cotangents: Sequence[Any], operands: Sequence[Any], *, formula: PairSum, **params: Any) -> Any:
    arrays, *others = operands
    linear = tuple(i for i, x in enumerate(arrays) if isinstance(x, Shape))
    known = [x for x in arrays if not isinstance(x, Shape)]
    results = dict(
        zip(linear, _pair_sums(Transpose(formula, linear), [*known, *cotangents], *others, **params), strict=True)
    )
    return [results.get(i) for i in range(len(jax.tree.leaves(operands)))]


def _gradient_kernel(
    arrays: Sequence[jax.Array],
    scale: jax.Array,
    sequences: Sequences,
    *,
    formula: PairSum,
    reach: Reach,
    cuts: Sequence[Cut],
    **_: Any,
) -> list[jax.Array]:
    from apitensor.pallas.ragged.attention.backward import backward

    q, k, v, lse, of_values, of_ones = arrays
    queries, keys, fill = sequences.sides(q, k, reach)
    ranges, upstream = (queries.all_ranges(keys), keys.all_ranges(queries)), (of_values.astype(q.dtype), lse, -of_ones)
    gradients = backward(q, k, v, cuts, *upstream, *ranges, keys.mask, scale, fill, sequences=len(keys.offsets) - 1)
    return [gradients[i].astype(lse.dtype) for i in moving_in_gradient(formula)]


def _sums_shapes(arrays: Sequence[Shape], *_: Any, formula: PairSum, **params: Any) -> list[Shape]:
    shapes = dict(zip(formula.operands, arrays, strict=True))
    return [Shape(shapes[letter].shape, arrays[3].dtype) for letter in formula.results]


_SUMS: dict[str, Any] = {
    "shape": _sums_shapes,
    "xla": xla.pair_sums,
    "jvp": _sums_jvp,
    "transpose": _sums_transpose,
    "axes": lambda arrays, *others, formula, **params: _axes(formula.operands, formula.results, *others),
    "has_loops": True,
}
_derivative = define_on_trees("attention_derivative", kernel=None, **_SUMS)
_gradient = define_on_trees(
    "attention_gradient",
    kernel=_gradient_kernel,
    unsupported=lambda arrays, *_, precision, **params: _why_no_kernel(arrays[0], precision),
    reads_parents=3,
    **_SUMS,
)
