"""An elementwise function as a primitive, with broadcast operands and summed results. It serves all of `nn`.

Its tangent is the same primitive on the operands and their tangents, and so is the transpose of that, with broadcasts
and sums exchanged. So a gradient of any order is one kernel, sums a bias's gradient on its way, and keeps only inputs.
"""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval

from apitensor._array.dtypes import DType, working_dtype
from apitensor._descriptions.fusion import Fusion, Port
from apitensor._formula.approximation import approximately
from apitensor._formula.cpu_loops import results_through_xla
from apitensor._formula.scalar_function import ScalarFunction, equations, trace_scalars
from apitensor._primitive.definition import Rules, Shape, define_primitive, jvp_through
from apitensor._primitive.implementation import implementation
from apitensor._primitive.sharding import Axes, Labels, is_on_mesh, resized
from apitensor.nn._choice import why_xla_is_better

_CACHED_FUNCTIONS = 512
# The primitive is lowered anew for each use, but the layers of a model should share that work.
_lowered_once = functools.partial(jax.jit, static_argnames=("function", "fusion"))


def _chosen(flags: Sequence[bool], items: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(itertools.compress(items, flags))


def _negated(flags: Sequence[bool]) -> list[bool]:
    return [not flag for flag in flags]


def _merged(flags: Sequence[bool], chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """The inverse of `_chosen`, given the items that it left out too."""
    sources = {True: iter(chosen), False: iter(others)}
    return [next(sources[flag]) for flag in flags]


def _for_each_part(flags: Sequence[bool], ports: Sequence[Port]) -> tuple[bool, ...]:
    return tuple(flag for flag, port in zip(flags, ports, strict=True) for _ in range(port.parts))


@_lowered_once
def _xla(*operands: jax.Array, function: ScalarFunction, fusion: Fusion) -> list[jax.Array]:
    parts = [part for x, port in zip(operands, fusion.operands, strict=True) for part in jnp.split(x, port.parts, -1)]
    values = iter(results_through_xla(function, parts))

    def finish(port: Port) -> jax.Array:
        value = jnp.broadcast_to(next(values), fusion.shape)
        if summed := [axis for axis, size in enumerate(port.shape) if size != fusion.shape[axis]]:
            value = value.astype(working_dtype(value.dtype)).sum(summed, keepdims=True)
        return value.astype(port.dtype)

    return [jnp.concatenate([finish(port) for _ in range(port.parts)], -1) for port in fusion.results]


def _shape(*_: Shape, function: ScalarFunction, fusion: Fusion) -> list[Shape]:
    return [Shape(port.whole_shape, port.dtype) for port in fusion.results]


def _unsupported(*operands: Shape, function: ScalarFunction, fusion: Fusion) -> str | None:
    from apitensor.pallas.gpu.ptx import elementwise

    return elementwise.why_not_in_kernel(function, *operands, *fusion.results)


@_lowered_once
def _kernel(*operands: jax.Array, function: ScalarFunction, fusion: Fusion) -> list[jax.Array]:
    from apitensor.pallas.nn import fused

    if 0 in fusion.shape:
        return _xla(*operands, function=function, fusion=fusion)
    return fused.apply(*operands, function=function, fusion=fusion)


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, function: ScalarFunction, fusion: Fusion
) -> Any:
    size = len(operands[axes.index(0)])
    operands = [x[None] if axis is None else x for x, axis in zip(operands, axes, strict=True)]
    inputs = (port._replace(shape=(len(x), *port.shape)) for x, port in zip(operands, fusion.operands, strict=True))
    results = (port._replace(shape=(size, *port.shape)) for port in fusion.results)
    return _fused(
        *operands, function=function, fusion=Fusion(fusion.name, (size, *fusion.shape), (*inputs,), (*results,))
    )


def _labels(port: Port, fusion: Fusion) -> Labels:
    """Any axis can be cut but one that holds parts side by side."""
    packed = any(other.parts > 1 for other in (*fusion.operands, *fusion.results))
    cut = range(len(fusion.shape) - packed)
    return tuple(axis if axis in cut and size > 1 else None for axis, size in enumerate(port.shape))


def _axes(*_: Shape, function: ScalarFunction, fusion: Fusion) -> Axes:
    return Axes(*([_labels(port, fusion) for port in ports] for ports in (fusion.operands, fusion.results)))


def _resized(sizes: Mapping[Hashable, int], *_: Shape, function: ScalarFunction, fusion: Fusion) -> dict[str, Any]:
    def shard(port: Port) -> Port:
        return port._replace(shape=resized(port.shape, _labels(port, fusion), sizes))

    def shard_of_result(port: Port) -> Port:
        is_partial_sum = any(port.shape[axis] == 1 for axis in range(len(fusion.shape)) if axis in sizes)
        return shard(port._replace(dtype=working_dtype(port.dtype)) if is_partial_sum else port)

    shape = resized(fusion.shape, tuple(range(len(fusion.shape))), sizes)
    ports = tuple(map(shard, fusion.operands)), tuple(map(shard_of_result, fusion.results))
    return {"fusion": Fusion(fusion.name, shape, *ports)}


@functools.lru_cache(maxsize=_CACHED_FUNCTIONS)
def _primal_of(function: ScalarFunction, moving: tuple[bool, ...]) -> ScalarFunction:
    """The function as its derivative's rules compute it. A `custom_jvp` may take another formula there."""

    def primal(*values: jax.Array) -> Any:
        return jvp_through(function.results, values, _merged(moving, _chosen(moving, values), [None] * len(moving)))[0]

    with function.at_full_width():
        traced = trace_scalars(primal, function.argument_dtypes, function.name, (function, moving, "primal"))
    needed, _ = partial_eval.dce_jaxpr(traced.jaxpr, True, instantiate=True)
    if {x.primitive for x in equations(needed)} <= {x.primitive for x in equations(function.jaxpr)}:
        return function  # Either will do, and this one may be compiled already.
    return dataclasses.replace(traced, jaxpr=needed)


@functools.lru_cache(maxsize=_CACHED_FUNCTIONS)
def _tangent_of(function: ScalarFunction, moving: tuple[bool, ...], inexact: tuple[bool, ...]) -> ScalarFunction:
    """From the arguments and the tangents of the ``moving`` ones to the tangents of the ``inexact`` results."""

    def tangent(*values: jax.Array) -> Any:
        tangents = _merged(moving, values[len(moving) :], [None] * len(moving))
        return jvp_through(lambda *x: _chosen(inexact, function.results(*x)), values[: len(moving)], tangents)[1]

    dtypes = function.argument_dtypes
    with function.at_full_width():
        types = [*dtypes, *_chosen(moving, dtypes)]
        return trace_scalars(tangent, types, function.name, (function, moving, inexact))


@functools.lru_cache(maxsize=_CACHED_FUNCTIONS)
def _transpose_of(function: ScalarFunction, linear: tuple[bool, ...]) -> ScalarFunction:
    """From the arguments that are not ``linear``, and the results' cotangents, to the cotangents of those that are."""
    known_dtypes = _chosen(_negated(linear), function.argument_dtypes)

    def transposed(*values: jax.Array) -> Any:
        known, cotangents = values[: len(known_dtypes)], values[len(known_dtypes) :]
        shapes = [Shape((), dtype) for dtype in _chosen(linear, function.argument_dtypes)]
        return jax.linear_transpose(lambda *x: function.results(*_merged(linear, x, known)), *shapes)(list(cotangents))

    with function.at_full_width():
        return trace_scalars(transposed, [*known_dtypes, *function.result_dtypes], function.name, (function, linear))


def _jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], *, function: ScalarFunction, fusion: Fusion) -> Any:
    moving = [tangent is not None for tangent in tangents]
    inexact = [jnp.issubdtype(port.dtype, jnp.inexact) for port in fusion.results]
    if not any(inexact):
        return _fused(*operands, function=function, fusion=fusion), [None] * len(inexact)
    results = _fused(*operands, function=_primal_of(function, _for_each_part(moving, fusion.operands)), fusion=fusion)
    derivative = _tangent_of(function, _for_each_part(moving, fusion.operands), _for_each_part(inexact, fusion.results))
    ports = (*fusion.operands, *_chosen(moving, fusion.operands)), _chosen(inexact, fusion.results)
    derived = Fusion(f"{fusion.name}_tangent", fusion.shape, *ports)
    changes = _fused(*operands, *_chosen(moving, tangents), function=derivative, fusion=derived)
    return results, _merged(inexact, changes, [None] * len(results))


def _transpose(cotangents: Any, operands: Sequence[Any], *, function: ScalarFunction, fusion: Fusion) -> list[Any]:
    linear = [isinstance(x, Shape) for x in operands]
    transposed = _transpose_of(function, _for_each_part(linear, fusion.operands))
    ports = (*_chosen(_negated(linear), fusion.operands), *fusion.results), _chosen(linear, fusion.operands)
    derived = Fusion(f"{fusion.name.removesuffix('_tangent')}_gradient", fusion.shape, *ports)
    gradients = _fused(*_chosen(_negated(linear), operands), *cotangents, function=transposed, fusion=derived)
    return _merged(linear, gradients, [None] * len(operands))


_fused = define_primitive(
    "fused",
    Rules(
        shape=_shape,
        xla=_xla,
        kernel=_kernel,
        jvp=_jvp,
        transpose=_transpose,
        batch=_batch,
        axes=_axes,
        resized=_resized,
        unsupported=_unsupported,
        slower=why_xla_is_better,
        multiple_results=True,
        sees_producers=True,
    ),
)


def apply_fused(
    name: str,
    function: ScalarFunction,
    arrays: Sequence[jax.Array],
    ports: Sequence[Port],
    dtypes: Sequence[DType],
    summed: Sequence[int] = (),
) -> list[jax.Array]:
    """``ports`` describe the arrays, at any ranks that broadcast. The results are summed over the axes ``summed``."""
    shape = jnp.broadcast_shapes(*(port.shape for port in ports))
    space = shape or (1,)
    ports = [port._replace(shape=(1,) * (len(space) - len(port.shape)) + port.shape) for port in ports]
    kept = tuple(1 if axis in summed else size for axis, size in enumerate(space))
    fusion = Fusion(name, space, tuple(ports), tuple(Port(kept, dtype) for dtype in dtypes))
    operands = (x.reshape(port.whole_shape) for x, port in zip(arrays, ports, strict=True))
    result_shape = [size for axis, size in enumerate(shape) if axis not in summed]
    return [x.reshape(result_shape) for x in _fused(*operands, function=function, fusion=fusion)]


@functools.lru_cache(maxsize=_CACHED_FUNCTIONS)
def of_captured_too(function: ScalarFunction, fast: bool = False) -> ScalarFunction:
    """The function with what it captured as its first arguments, which may then be mapped and differentiated."""
    captured: Any = function.jaxpr.constvars
    dtypes = [*(x.aval.dtype for x in captured), *function.argument_dtypes]
    formula = approximately(function.results) if fast else function.results
    with function.at_full_width():
        return trace_scalars(formula, dtypes, function.name, (function, fast))


def evaluate(function: ScalarFunction, *arguments: jax.Array) -> jax.Array:
    """``function(*arguments)`` through XLA, in code that JAX may yet transform.

    The function was traced without a mesh, and on one JAX refuses to replay such a trace.
    """
    if not any(is_on_mesh(x) for x in arguments):
        return function(*arguments)
    ports = [Port(x.shape, x.dtype) for x in arguments]
    with implementation("xla"):
        return apply_fused(function.name, of_captured_too(function), arguments, ports, [function.dtype])[0]
