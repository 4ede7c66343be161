"""The primitives. Each takes matrices, of which any columns can be computed apart, and int32 offsets.

A reduction and a broadcast are each other's transposes, and so are a move and the move back.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.dtypes import BOOLEAN, NARROW, REAL, DType, rank_of
from apitensor._descriptions.pairs import MOST_ENTRIES
from apitensor._primitive.definition import Rules, Shape, define_primitive, jvp_through
from apitensor._primitive.sharding import Axes
from apitensor.ragged._offsets import grouped, map_rows
from apitensor.ragged._segments import formulas, xla
from apitensor.ragged._segments.formulas import Kind, Slope, Softmax

_NARROWEST_STRIP = 8  # columns of a team, where a row has more


def _kernels() -> Any:
    from apitensor.pallas.ragged.segments import reduce as segments

    return segments


def _define(name: str, run: Callable[..., Any], shape: Callable[..., Any], **rules: Any) -> Callable[..., Any]:
    """``run(path, *operands)`` computes it with the functions of `xla`, or with the kernels of the same names."""

    def unsupported(*operands: Shape, **params: Any) -> str | None:
        from apitensor.pallas.gpu.devices import why_no_kernels

        arrays = [*operands, *jax.tree.leaves(shape(*operands, **params))]
        if other := [x.dtype for x in arrays if x.dtype not in NARROW or not BOOLEAN <= rank_of(x.dtype) <= REAL]:
            return f"the kernel takes bool, integers and real floats of up to 32 bits, not {other[0]}"
        if max(len(x) for x in arrays) * -(-operands[0].shape[1] // _NARROWEST_STRIP) > MOST_ENTRIES:
            return "there are too many rows of this width to number the kernel's work in 32 bits"
        return why_no_kernels()

    def kernel(*operands: jax.Array, **params: Any) -> Any:
        is_empty = not all(x.size for x in (operands[0], *jax.tree.leaves(shape(*operands, **params))))
        return run(xla if is_empty else _kernels(), *operands, **params)

    def axes(*operands: Shape, **params: Any) -> Axes:
        sides = operands, jax.tree.leaves(shape(*operands, **params))
        return Axes(*([(None, "columns")[: x.ndim] for x in side] for side in sides))

    paths: dict[str, Any] = {"xla": functools.partial(run, xla), "kernel": kernel, "unsupported": unsupported} | rules
    return define_primitive(name, Rules(shape=shape, axes=axes, **paths))


def _linear(bind: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """The derivative rule of a primitive that is linear in its first operand, and whose others are integers."""

    def jvp(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        return bind()(*operands, **params), bind()(tangents[0], *operands[1:], **params)

    return jvp


def _only_first(cotangent: jax.Array, operands: Sequence[Any]) -> list[Any]:
    return [cotangent, *[None] * (len(operands) - 1)]


def _reduce_shape(values: Any, offsets: Any, *, dtype: DType, with_winners: bool, **_: Any) -> list[Shape]:
    return [Shape((len(offsets) - 1, values.shape[1]), x) for x in (dtype, jnp.int32)[: 1 + with_winners]]


def _reduce(
    path: Any, values: jax.Array, offsets: jax.Array, *, planned_for: Any = None, **params: Any
) -> list[jax.Array]:
    formula = formulas.reduction(**params)._replace(planned_for=planned_for)
    return path.reduce(formula, [values], offsets, _reduce_shape(values, offsets, **params))


def _reduce_jvp(operands: Any, tangents: Any, *, kind: Kind, dtype: DType, with_winners: bool) -> Any:
    bind = functools.partial(reduce, kind=kind, dtype=dtype, with_winners=kind in ("max", "min"))
    results, offsets = bind(*operands), operands[1]
    (tangent,) = bind(tangents[0], offsets) if len(results) == 1 else [pick(tangents[0], offsets, results[1])]
    return results[: 1 + with_winners], [tangent, None][: 1 + with_winners]


def _reduce_transpose(cotangents: Any, operands: Any, *, kind: Kind, **_: Any) -> list[Any]:
    values, offsets = operands
    return [broadcast(cotangents[0], offsets, kind=kind, capacity=len(values)), None]


reduce = _define("reduce", _reduce, _reduce_shape, jvp=_reduce_jvp, transpose=_reduce_transpose, multiple_results=True)


def _pick_xla(_: Any, values: jax.Array, offsets: jax.Array, winners: jax.Array) -> jax.Array:
    if not len(values):
        return jnp.zeros(winners.shape, values.dtype)
    return jnp.take_along_axis(values, winners, 0, mode="fill", fill_value=0)


def _pick_transpose(cotangent: jax.Array, operands: Sequence[Any]) -> list[Any]:
    return _only_first(broadcast(cotangent, *operands[1:], kind="max", capacity=len(operands[0])), operands)


# (values, offsets, a row of each sequence for each column): those elements, as for the tangent of an extreme.
pick: Callable[..., Any] = _define(
    "pick",
    _pick_xla,
    lambda values, offsets, winners: Shape(winners.shape, values.dtype),
    kernel=None,
    jvp=_linear(lambda: pick),
    transpose=_pick_transpose,
)


def _rows_like(given: Any, *_: Any, capacity: int, **params: Any) -> Shape:
    return Shape((capacity, given.shape[1]), given.dtype)


def _broadcast(path: Any, given: jax.Array, offsets: jax.Array, *winners: jax.Array, kind: Kind, capacity: int) -> Any:
    return path.spread(formulas.BROADCASTS[kind], [given, *winners], offsets, _rows_like(given, capacity=capacity))


def _broadcast_transpose(cotangent: jax.Array, operands: Sequence[Any], *, kind: Kind, capacity: int) -> list[Any]:
    if kind == "max":
        return _only_first(pick(cotangent, *operands[1:]), operands)
    return [*reduce(cotangent, operands[1], kind=kind, dtype=cotangent.dtype, with_winners=False), None]


broadcast: Callable[..., Any] = _define(
    "broadcast", _broadcast, _rows_like, jvp=_linear(lambda: broadcast), transpose=_broadcast_transpose
)


def _like_first(first: Shape, *_: Shape, **params: Any) -> Shape:
    return Shape(first.shape, first.dtype)


def _softmax(path: Any, values: jax.Array, offsets: jax.Array, *, kind: Softmax, planned_for: Any = None) -> jax.Array:
    formula = formulas.softmax(kind, values.dtype)._replace(planned_for=planned_for)
    return path.reduce_and_spread(formula, [values], offsets)


def _softmax_jvp(operands: Sequence[Any], tangents: Sequence[Any], *, kind: Softmax) -> Any:
    result = softmax(*operands, kind=kind)
    slope = "softmax_slope" if kind == "softmax" else "log_softmax_tangent"
    return result, _slope(result, tangents[0], operands[1], kind=slope)


softmax = _define("softmax", _softmax, _like_first, jvp=_softmax_jvp)


def _slope_at_once(path: Any, result: jax.Array, tangent: jax.Array, offsets: jax.Array, *, kind: Slope) -> jax.Array:
    return path.reduce_and_spread(formulas.slope(kind, result.dtype), [result, tangent], offsets)


def _slope_in_steps(result: jax.Array, tangent: jax.Array, offsets: jax.Array, *, kind: Slope) -> jax.Array:
    """Of primitives that have derivatives, for those of a higher order."""
    formula: Any = formulas.slope(kind, result.dtype)
    (terms,) = formula.terms(None, result, tangent)
    (totals,) = reduce(terms, offsets, kind="sum", dtype=terms.dtype, with_winners=False)
    rows = broadcast(totals, offsets, kind="sum", capacity=len(result)), result, tangent
    return map_rows(lambda rows: formula.spread(None, *rows), rows, offsets[-1]).astype(result.dtype)


def _slope_jvp(operands: Sequence[Any], tangents: Sequence[Any], *, kind: Slope) -> Any:
    real = lax.broadcasted_iota(jnp.int32, (len(operands[0]), 1), 0) < operands[2][-1]
    cleaned = (operands[0], jnp.where(real, operands[1], 0), operands[2])
    return _slope(*operands, kind=kind), jvp_through(_slope_in_steps, cleaned, tangents, kind=kind)[1]


def _slope_transpose(cotangent: jax.Array, operands: Sequence[Any], *, kind: Slope) -> list[Any]:
    opposite = {"log_softmax_tangent": "log_softmax_gradient", "log_softmax_gradient": "log_softmax_tangent"}
    return [None, _slope(operands[0], cotangent, operands[2], kind=opposite.get(kind, kind)), None]


_slope = _define("softmax_slope", _slope_at_once, _like_first, jvp=_slope_jvp, transpose=_slope_transpose)


def _move(
    path: Any, values: Any, source_offsets: Any, offsets: Any, ids: Any = None, *, back: bool, capacity: int
) -> Any:
    is_summing = back and ids is not None
    if path is xla:
        return (xla.move_back if is_summing else xla.move)(values, source_offsets, offsets, ids, capacity)
    from apitensor.pallas.ragged.segments.move import move

    sources = grouped(ids, len(offsets) - 1) if is_summing else (ids, None)
    return move(values, source_offsets, offsets, *sources, capacity=capacity)


def _move_transpose(cotangent: jax.Array, operands: Sequence[Any], *, back: bool, capacity: int) -> list[Any]:
    values, source_offsets, offsets, *ids = operands
    return _only_first(move(cotangent, offsets, source_offsets, *ids, back=not back, capacity=len(values)), operands)


# (values, their offsets, the result's offsets, perhaps ids): sequence j gets the rows of sequence `ids[j]`, or else of
# sequence j, as far as both reach, and then zeros.
move: Callable[..., Any] = _define("move", _move, _rows_like, jvp=_linear(lambda: move), transpose=_move_transpose)


def move_fronts(values: jax.Array, firsts: jax.Array, offsets: jax.Array, capacity: int) -> jax.Array:
    """Sequence j gets the first rows from ``firsts[j]`` on, which do not reach past ``firsts[j + 1]``.

    The rows before the first move to an empty sequence, since the move back needs offsets that start at 0.
    """
    sources, targets = (jnp.where(offsets[0] == 0, jnp.pad(x, (1, 0)), -1) for x in (firsts, offsets))
    return move(values, sources, targets, back=False, capacity=capacity)


def _filter(path: Any, values: jax.Array, kept_before: jax.Array, *, back: bool) -> jax.Array:
    if path is not xla:
        from apitensor.pallas.ragged.segments import filter as path
    return path.filter_rows(values, kept_before, back)


def _filter_transpose(cotangent: jax.Array, operands: Sequence[Any], *, back: bool) -> list[Any]:
    return [filter_rows(cotangent, operands[1], back=not back), None]


# (values, the number of rows that are kept before each row and in all): the rows that are kept, and then zeros.
filter_rows: Callable[..., Any] = _define(
    "filter", _filter, _like_first, jvp=_linear(lambda: filter_rows), transpose=_filter_transpose
)


def _parts(operands: Sequence[Any]) -> list[tuple[Any, Any]]:
    return list(zip(operands[:-1:2], operands[1::2], strict=True))


def _join(path: Any, *operands: jax.Array, capacity: int) -> jax.Array:
    if path is not xla:
        from apitensor.pallas.ragged.segments import join as path
    return path.join(_parts(operands), operands[-1], capacity)


def _join_jvp(operands: Sequence[Any], tangents: Sequence[Any], *, capacity: int) -> Any:
    changes = list(operands)
    for place in range(0, len(operands) - 1, 2):
        changes[place] = jnp.zeros_like(operands[place]) if tangents[place] is None else tangents[place]
    return join(*operands, capacity=capacity), join(*changes, capacity=capacity)


def _join_transpose(cotangent: jax.Array, operands: Sequence[Any], *, capacity: int) -> list[Any]:
    cotangents, firsts = [], operands[-1]
    for values, own in _parts(operands):
        targets = jnp.where(operands[-1][0] == 0, own, -1)
        is_linear = isinstance(values, Shape)
        cotangents += [move_fronts(cotangent, firsts, targets, len(values)) if is_linear else None, None]
        firsts += jnp.diff(own, append=own[-1:])
    return [*cotangents, None]


# (the values and the offsets of each part in turn, the sum of those offsets or else -1): sequence j gets the rows of
# sequence j of every part.
join: Callable[..., Any] = _define("join", _join, _rows_like, jvp=_join_jvp, transpose=_join_transpose)
