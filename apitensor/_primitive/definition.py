"""The one way that an operation of the performance core becomes a JAX primitive.

An operation states its rules for a single, unmapped call. Each ``vmap`` only adds a level to the primitive's
``mapped`` parameter, and every rule is mapped over those levels when it is used. A kernel gains a grid axis that
way, so any nest of ``vmap`` is one launch, and an unmapped operand is never copied.
"""

import dataclasses
import functools
import itertools
import logging
import math
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from apitensor import _compat
from apitensor._array.dtypes import WIDE
from apitensor._formula.scalar_function import without_mesh
from apitensor._primitive import sharding
from apitensor._primitive.implementation import Implementation, current_implementation
from apitensor._primitive.implementation import implementation as use_implementation
from apitensor._primitive.parents import Cut, find_cut, is_fusible

_logger = logging.getLogger("apitensor")

# For each vmap, outermost first: 0 for an operand that has its axis in front, None for one that lacks it.
Levels = tuple[tuple[int | None, ...], ...]
Shape = jax.ShapeDtypeStruct

XLA_VECTOR = 4  # elements. On a GPU, an elementwise loop whose size they do not divide takes three times as long.


def _no_reason(*operands: Shape, **params: Any) -> None:
    return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rules:
    """What defines an operation. Each rule also gets the call's static parameters, by keyword.

    A result is one array, or a list of them if ``multiple_results`` is set.
    """

    shape: Callable[..., Any]  # (*operand shapes) -> result shape
    xla: Callable[..., Any]  # (*operands) -> result
    kernel: Callable[..., Any] | None  # (*operands) -> result; None where XLA is always best
    jvp: Callable[..., Any]  # (operands, tangents, None where zero) -> (result, its tangent)
    transpose: Callable[..., Any] | None = None  # (cotangent, operands, a Shape where linear) -> cotangents or None
    unsupported: Callable[..., str | None] = _no_reason  # (*operand shapes) -> why the kernel cannot run
    slower: Callable[..., str | None] = _no_reason  # (*operand shapes) -> why "auto" prefers XLA
    # (operands with any mapped axis in front, 0 or None for each) -> result with that axis in front. For an operation
    # that can take the axis into its own shapes, in place of a new level of `mapped`.
    batch: Callable[..., Any] | None = None
    axes: Callable[..., sharding.Axes] | None = None  # (*operand shapes) -> how it can be cut, besides along a vmap
    resized: Callable[..., dict[str, Any]] | None = None  # (a shard's size by label, *operand shapes) -> new parameters
    spread: Callable[..., Any] | None = None  # Like `xla`; on automatic mesh axes it stands in for both paths.
    multiple_results: bool = False
    drops_results: bool = False  # The parameter `wanted` has a flag for each result. JAX clears those of unused ones.
    counts_members: bool = False  # xla, kernel, unsupported and slower also get `members`, the product of the vmaps
    has_loops: bool = False  # in `xla`, for which the compiler would gather operands in spite of `axes`
    reads_parents: int = 0  # The kernel also gets `cuts`: a `Cut` for each of so many leading operands.
    sees_producers: bool = False  # `slower` also gets `fusible`: whether XLA could fuse what computes each operand


def define_primitive(name: str, rules: Rules) -> Callable[..., Any]:
    """Register the primitive ``apitensor_<name>``; the result binds it to ``(*operands, **static parameters)``."""
    primitive = Primitive(f"apitensor_{name}")
    primitive.multiple_results = rules.multiple_results
    operation = _Operation(name, primitive, rules)
    primitive.def_impl(functools.partial(_run_eagerly, primitive))
    primitive.def_abstract_eval(functools.partial(_result_types, rules))
    for platform in (None, "cuda"):
        lowering = functools.partial(_lower, operation, platform == "cuda")
        # A cached lowering would not see where its operands come from.
        looks_back = rules.reads_parents or rules.sees_producers
        mlir.register_lowering(primitive, lowering, platform=platform, cacheable=not looks_back)
    batching.primitive_batchers[primitive] = functools.partial(_batch, operation)
    ad.primitive_jvps[primitive] = functools.partial(_jvp, rules)
    if rules.transpose is not None:
        ad.primitive_transposes[primitive] = functools.partial(_transpose, rules.transpose)
    if rules.drops_results:
        _compat.register_dead_code_rule(primitive, _without_unused_results)

    def bind(*operands: jax.Array, **params: Any) -> Any:
        # Read here: lowering happens after a `with` inside a jitted function has ended.
        return operation.bind(*operands, implementation=current_implementation(), mapped=(), **params)

    return bind


@dataclasses.dataclass(frozen=True)
class _Operation:
    name: str
    primitive: Primitive
    rules: Rules

    def bind(self, *operands: jax.Array, **params: Any) -> Any:
        if not any(map(sharding.is_explicitly_sharded, operands)):
            return self.primitive.bind(*sharding.varying_alike(operands), **params)
        on_shard, axes, shapes = self.by_shard(operands, **params)
        results = sharding.over_explicit_axes(self.name, on_shard, axes, operands, shapes)
        return results if self.rules.multiple_results else results[0]

    def by_shard(
        self, operands: Sequence[Any], *, implementation: Implementation, mapped: Levels, **params: Any
    ) -> tuple[sharding.OnShard, sharding.Axes, list[Shape]]:
        """What a shard does, the labels of all axes, and the shapes of the whole results."""
        rules, (sizes, members) = self.rules, _member_shapes(operands, mapped)
        results = jax.tree.leaves(rules.shape(*members, **params))
        whole = sharding.Axes(*([(None,) * x.ndim for x in side] for side in (members, results)))
        own = whole if rules.axes is None else rules.axes(*members, **params)
        levels = [f"vmap {depth}" for depth in range(len(mapped))]
        axes = type(own)(
            [
                (*(level for level, has in zip(levels, mapped, strict=True) if has[place] is not None), *labels)
                for place, labels in enumerate(own.operands)
            ],
            [(*levels, *labels) for labels in own.results],
        )

        def on_shard(cut: Mapping[Hashable, int], *shards: jax.Array) -> list[jax.Array]:
            changes = {} if rules.resized is None else rules.resized(cut, *members, **params)
            return jax.tree.leaves(self.bind(*shards, implementation=implementation, mapped=mapped, **params | changes))

        return on_shard, axes, [Shape(sizes + x.shape, x.dtype) for x in results]


def jvp_through(
    function: Callable[..., Any], operands: Sequence[Any], tangents: Sequence[Any], /, **params: Any
) -> Any:
    """The derivative of ``function``, taken only along the operands that have a tangent."""
    moving = [i for i, tangent in enumerate(tangents) if tangent is not None]

    def of_moving(*values: jax.Array) -> Any:
        return function(*(dict(enumerate(operands)) | dict(zip(moving, values, strict=True))).values(), **params)

    return jax.jvp(of_moving, [operands[i] for i in moving], [tangents[i] for i in moving])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _bind_compiled(primitive: Primitive, params: tuple[tuple[str, Any], ...], *operands: jax.Array) -> Any:
    return primitive.bind(*operands, **dict(params))


def _run_eagerly(primitive: Primitive, *operands: jax.Array, **params: Any) -> Any:
    with jax.disable_jit(False):  # With jit disabled, the call below would come straight back here.
        return _bind_compiled(primitive, tuple(params.items()), *operands)


def _over_levels(function: Callable[..., Any], mapped: Levels) -> Callable[..., Any]:
    for axes in reversed(mapped):
        function = jax.vmap(function, in_axes=axes)
    return function


def _member_shapes(operands: Sequence[Any], mapped: Levels) -> tuple[tuple[int, ...], list[Shape]]:
    """The size of each vmap, and the operands as one member sees them."""
    shapes, sizes = [operand.shape for operand in operands], []
    for axes in mapped:
        sizes.append(shapes[axes.index(0)][0])
        shapes = [shape if axis is None else shape[1:] for shape, axis in zip(shapes, axes, strict=True)]
    return tuple(sizes), [Shape(shape, operand.dtype) for shape, operand in zip(shapes, operands, strict=True)]


def _result_types(rules: Rules, *operands: ShapedArray, implementation: str, mapped: Levels, **params: Any) -> Any:
    sizes, members = _member_shapes(operands, mapped)
    results = rules.shape(*members, **params)
    return jax.tree.map(lambda x: sharding.result_type(Shape(sizes + x.shape, x.dtype), operands), results)


def _batch(
    operation: _Operation, operands: Sequence[Any], axes: Sequence[Any], *, mapped: Levels, **params: Any
) -> Any:
    rules, level = operation.rules, tuple(None if axis is None else 0 for axis in axes)
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    if rules.batch is None:
        result = operation.bind(*moved, mapped=(level, *mapped), **params)
    else:
        with use_implementation(params.pop("implementation")):
            result = rules.batch(moved, level, **params)
    return result, jax.tree.map(lambda _: 0, result)


def _jvp(
    rules: Rules,
    operands: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    implementation: Implementation,
    mapped: Levels,
    **params: Any,
) -> Any:
    tangents = tuple(None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents)
    rule = _over_levels(functools.partial(rules.jvp, **params), tuple((axes, axes) for axes in mapped))  # type: ignore[misc]
    with use_implementation(implementation):
        result, tangent = rule(tuple(operands), tangents)

    def or_zero(result: jax.Array, tangent: jax.Array | None) -> Any:
        return ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent

    return result, jax.tree.map(or_zero, result, tangent)


def _transpose(
    rule: Callable[..., Any],
    cotangent: Any,
    *operands: Any,
    implementation: Implementation,
    mapped: Levels,
    **params: Any,
) -> Any:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    known = tuple(None if ad.is_undefined_primal(x) else x for x in operands)
    _, members = _member_shapes([x.aval if ad.is_undefined_primal(x) else x for x in operands], mapped)

    def transposed(cotangent: Any, known: Sequence[Any], levels: Levels) -> list[Any]:
        if not levels:
            return rule(cotangent, [m if x is None else x for x, m in zip(known, members, strict=True)], **params)
        inner = functools.partial(transposed, levels=levels[1:])
        results = jax.vmap(inner, in_axes=(0, levels[0]))(cotangent, known)
        # An operand that all members share gets the sum of their cotangents.
        return [x.sum(0) if x is not None and axis is None else x for x, axis in zip(results, levels[0], strict=True)]

    with use_implementation(implementation):
        return transposed(jax.tree.map(ad.instantiate_zeros, cotangent, is_leaf=_is_zero), known, mapped)


def _without_unused_results(used: Sequence[bool], equation: Any) -> Any:
    flags = iter(used)
    params = equation.params | {"wanted": tuple(was and next(flags) for was in equation.params["wanted"])}
    return equation.replace(params=params, outvars=[*itertools.compress(equation.outvars, used)]) if any(used) else None


def _is_zero(x: Any) -> bool:
    return isinstance(x, ad.Zero)


def _machine_obstacle(context: mlir.LoweringRuleContext, on_cuda: bool, implementation: str) -> str | None:
    """Why no kernel can run where this program is going. A kernel's `unsupported` looks at the GPU."""
    if not on_cuda and implementation != "interpret":
        return "the kernels need an NVIDIA GPU"
    if not _compat.HAS_KERNELS:
        if implementation == "auto":
            _warn_once(f"apitensor runs through XLA, which is slower: {_compat.WHY_NO_KERNELS}")
        return _compat.WHY_NO_KERNELS
    if implementation != "interpret" and (platforms := _compat.exported_platforms(context)):
        sides = [side for x in context.avals_in for side in x.shape]  # type: ignore[attr-defined]
        if len(platforms) > 1 or any(map(jax.export.is_symbolic_dim, sides)) or _compat.automatic_devices(context) > 1:
            return "jax.export takes kernels only for CUDA alone, fixed shapes and one device"
    return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _lower(
    operation: _Operation,
    on_cuda: bool,
    context: mlir.LoweringRuleContext,
    *operands: Any,
    implementation: Implementation,
    mapped: Levels,
    **params: Any,
) -> Any:
    name, rules, types = operation.name, operation.rules, context.avals_in
    sizes, members = _member_shapes(types, mapped)
    given = params | {"members": math.prod(sizes)} if rules.counts_members else params
    is_spread = _compat.automatic_devices(context) > 1
    if is_spread and rules.spread is not None:
        return _emit(_over_levels(functools.partial(rules.spread, **given), mapped), context, operands)
    spread = _compat.for_custom_partitioning(context, sharding.mesh_of(types)) if is_spread else None
    path = rules.xla
    if rules.kernel is not None and 0 not in sizes:
        reason = "it was asked for" if implementation == "xla" else _machine_obstacle(context, on_cuda, implementation)
        with use_implementation(implementation):
            reason = reason or rules.unsupported(*members, **given)
        if is_spread and not spread:
            reason = reason or "a kernel inside shard_map needs every mesh axis to be manual"
        if reason and implementation in ("pallas", "interpret"):
            raise NotImplementedError(f'{name}: implementation "{implementation}" cannot run here: {reason}')
        if implementation == "auto":
            seen = {"fusible": list(map(is_fusible, operands))} if rules.sees_producers else {}
            reason = reason or rules.slower(*members, **given, **seen)
        _logger.debug("%s: %s", name, f"XLA, because {reason}" if reason else "Pallas kernel")
        if not reason:
            path = functools.partial(_run_kernel, rules, implementation)
    # The compiler would gather the operands of a kernel, and of the loops that XLA paths without `axes` run.
    if spread and (path is not rules.xla or rules.has_loops or (mapped and rules.axes is None)):
        by_shard = operation.by_shard(types, implementation=implementation, mapped=mapped, **params)
        return _emit(sharding.over_automatic_axes(*by_shard), spread, operands)
    if path is not rules.xla and rules.reads_parents:
        return _emit_with_parents(rules, implementation, mapped, given, context, operands)
    return _emit(_over_levels(functools.partial(path, **given), mapped), context, operands)


def _emit_with_parents(
    rules: Rules,
    implementation: Implementation,
    mapped: Levels,
    params: Mapping[str, Any],
    context: mlir.LoweringRuleContext,
    operands: Sequence[Any],
) -> Any:
    """The parents become further operands. XLA drops the cuts that the kernel then leaves unread."""
    cuts = [Cut(x) if mapped else find_cut(x) for x in operands[: rules.reads_parents]]
    values = [*operands, *dict.fromkeys(cut.parent for cut in cuts if cut.steps)]
    dtypes = {cut.parent: x.dtype for cut, x in zip(cuts, context.avals_in, strict=False)}  # type: ignore[attr-defined]
    types = [*context.avals_in, *(ShapedArray(x.type.shape, dtypes[x]) for x in values[len(operands) :])]
    numbered = tuple(cut._replace(parent=values.index(cut.parent)) for cut in cuts)
    call = rules, implementation, len(operands), numbered, tuple(params.items())
    return _emit(
        _over_levels(functools.partial(_run_on_parents, call), mapped), context.replace(avals_in=types), values
    )


@functools.partial(jax.jit, static_argnums=0)  # so that the layers of a model share one lowering of the kernel
def _run_on_parents(call: tuple[Any, ...], *arrays: jax.Array) -> Any:
    rules, implementation, count, numbered, params = call
    cuts = [cut._replace(parent=arrays[cut.parent]) for cut in numbered]
    return _run_kernel(rules, implementation, *arrays[:count], cuts=cuts, **dict(params))


def _run_kernel(rules: Rules, implementation: Implementation, *operands: jax.Array, **params: Any) -> Any:
    assert rules.kernel is not None
    with use_implementation(implementation):
        return rules.kernel(*operands, **params)


def _emit(function: Callable[..., Any], context: mlir.LoweringRuleContext, operands: Sequence[Any]) -> Any:
    """Lower ``function`` as if there were one device, since sharding has been dealt with."""
    types: list[Any] = [*context.avals_in, *context.avals_out]
    context = context.replace(avals_in=[ShapedArray(x.shape, x.dtype) for x in types[: len(operands)]])
    with (
        jax.enable_x64(any(x.dtype in WIDE for x in types)),  # The flag may have changed since they were traced.
        jax.disable_jit(False),
        without_mesh(),
    ):
        return mlir.lower_fun(lambda *arrays: jax.tree.leaves(function(*arrays)))(context, *operands)
