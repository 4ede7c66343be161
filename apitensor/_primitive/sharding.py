"""Running a primitive shard by shard, so that no device gathers an operand.

An operation labels the axes along which it can be cut, as in `einsum`: equal labels are cut alike, an axis labelled
None is needed whole, and a result that lacks a label is a sum over it. Explicit mesh axes are known when the primitive
is bound, and get a `shard_map` there. Automatic ones are chosen by the compiler, which calls back once it has.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray, Tracer
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

Labels: TypeAlias = tuple[Hashable | None, ...]
MeshAxes: TypeAlias = tuple[Hashable, ...]
# (the size that each label that is cut has in a shard, *the shard's operands) -> the shard's results
OnShard: TypeAlias = Callable[..., Sequence[jax.Array]]


class Axes(NamedTuple):
    operands: Sequence[Labels]
    results: Sequence[Labels]


class SeparateAxes(Axes):
    """Those of many operations side by side: each is cut in its own way, and no result is a sum."""


class _Cuts:
    """The mesh axes that cut each label: those of the first of the largest arrays that is sharded along it."""

    def __init__(self, axes: Axes, arrays: Sequence[Any]) -> None:
        """``arrays`` describe the operands, and then perhaps the results."""
        self.axes, self.sizes = axes, {}
        self.mesh_axes: dict[Hashable, MeshAxes] = {}
        neighbours: dict[Hashable, set[Hashable]] = {}
        for labels in (*axes.operands, *axes.results):
            for label in labels:
                neighbours.setdefault(label, set()).update(set(labels) - {None})
        labelled = zip([*axes.operands, *axes.results], arrays, strict=False)
        for labels, x in sorted(labelled, key=lambda pair: -math.prod(pair[1].shape)):
            for label, size, names in zip(labels, x.shape, names_by_axis(x), strict=True):
                shards = math.prod(x.sharding.mesh.shape[name] for name in names)
                rivals = neighbours[label] if isinstance(axes, SeparateAxes) else self.mesh_axes
                is_free = label not in self.mesh_axes and set(names).isdisjoint(self._names(rivals))
                if label is not None and names and is_free and size % shards == 0:
                    self.mesh_axes[label], self.sizes[label] = names, size // shards

    def _names(self, labels: Any) -> MeshAxes:
        return tuple(name for label in labels for name in self.mesh_axes.get(label, ()))

    def specs(self, arrays: Sequence[Labels]) -> list[PartitionSpec]:
        return [PartitionSpec(*map(self.mesh_axes.get, labels)) for labels in arrays]

    def run(self, on_shard: OnShard, dtypes: Sequence[Any], *operands: jax.Array) -> list[jax.Array]:
        results = zip(on_shard(self.sizes, *operands), self.axes.results, dtypes, strict=True)
        summed = () if isinstance(self.axes, SeparateAxes) else self.mesh_axes
        return [
            lax.psum(x, self._names(label for label in summed if label not in labels)).astype(dtype)
            for x, labels, dtype in results
        ]


def names_by_axis(x: Any) -> Iterator[MeshAxes]:
    for entry in (*x.sharding.spec, *[None] * (len(x.shape) - len(x.sharding.spec))):
        yield () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def is_explicitly_sharded(x: Any) -> bool:
    return any(entry is not None for entry in jax.typeof(x).sharding.spec)


def is_on_mesh(x: Any) -> bool:
    return not mesh_of([jax.typeof(x)]).empty


def may_be_sharded(x: Any) -> bool:
    """Whether a device may hold only a part of ``x``. Under `jit`, its type is silent on automatic axes."""
    if isinstance(x, Tracer):
        mesh = mesh_of([jax.typeof(x)])
        return is_explicitly_sharded(x) or any(mesh.shape[name] > 1 for name in mesh.auto_axes)
    return isinstance(x, jax.Array) and not x.sharding.is_fully_replicated


def full_like(x: jax.Array, value: Any, dtype: Any) -> jax.Array:
    """As in `jax.numpy`, but sharded like ``x`` on automatic axes too, since the result seems to depend on it."""
    return jnp.where(lax.optimization_barrier(False), x.astype(dtype), jnp.asarray(value, dtype))


def mesh_of(types: Sequence[Any]) -> AbstractMesh:
    """The mesh that these types carry, else the surrounding one, which may be empty."""
    return next((x.sharding.mesh for x in types if not x.sharding.mesh.empty), jax.sharding.get_abstract_mesh())


def result_type(result: Any, operands: Sequence[ShapedArray]) -> ShapedArray:
    """The type of a result of that shape and dtype, for operands that are whole and vary alike."""
    sharding = NamedSharding(mesh_of(operands), PartitionSpec(*[None] * len(result.shape)))
    return ShapedArray(result.shape, result.dtype, sharding=sharding, manual_axis_type=operands[0].manual_axis_type)


def varying_axes(x: Any) -> frozenset[Hashable]:
    """The axes of the surrounding `shard_map` along which the devices hold different values."""
    return jax.typeof(x).manual_axis_type.varying if isinstance(x, Tracer) else frozenset()


def varying_alike(operands: Sequence[Any]) -> Sequence[Any]:
    """Inside `shard_map`, an operand that the devices share becomes each one's own; its gradient is then summed."""
    varying = list(map(varying_axes, operands))
    if not any(varying):
        return operands
    union = frozenset().union(*varying)
    return [lax.pcast(x, tuple(union - own), to="varying") for x, own in zip(operands, varying, strict=True)]


def over_explicit_axes(
    name: str, on_shard: OnShard, axes: Axes, operands: Sequence[jax.Array], results: Sequence[Any]
) -> list[jax.Array]:
    """As everywhere on explicit axes, a sharding that would need a gather is refused."""
    types = [jax.typeof(x) for x in operands]
    cuts, mesh = _Cuts(axes, types), mesh_of(types)
    for x, labels in zip(types, axes.operands, strict=True):
        for axis, (label, names) in enumerate(zip(labels, names_by_axis(x), strict=True)):
            if names != cuts.mesh_axes.get(label) and any(mesh.shape[name] > 1 for name in names):
                need = "whole" if label is None else "sharded as in its other operands"
                raise ValueError(
                    f"{name}: an operand of shape {x.shape} is sharded over {names} along axis {axis}, "
                    f"which this operation needs {need}; change that with jax.sharding.reshard"
                )
    specs, dtypes = cuts.specs(axes.operands), [x.dtype for x in results]
    with jax.sharding.use_abstract_mesh(mesh):
        function = jax.shard_map(
            lambda *shards: cuts.run(on_shard, dtypes, *shards),
            in_specs=tuple(specs),
            out_specs=cuts.specs(axes.results),
            # No names stand for all the axes that no surrounding vmap has taken, which JAX does not tell.
            axis_names=frozenset(() if mesh.are_all_axes_explicit else mesh.explicit_axes),
        )
        whole = function(*map(jax.sharding.reshard, operands, specs))
        # A mesh axis of one device may lie along a whole axis. A result that is like an operand keeps that in its type.
        alike = {(labels, x.shape): x.sharding.spec for labels, x in zip(axes.operands[::-1], types[::-1], strict=True)}
        return [
            jax.sharding.reshard(x, alike.get((labels, x.shape), jax.typeof(x).sharding.spec))
            for x, labels in zip(whole, axes.results, strict=True)
        ]


def over_automatic_axes(on_shard: OnShard, axes: Axes, results: Sequence[Any]) -> Callable[..., list[jax.Array]]:
    """The operation, for a program that the compiler will partition."""

    @custom_partitioning
    def whole(*_: jax.Array) -> list[jax.Array]:
        return [jnp.zeros(x.shape, x.dtype) for x in results]  # Only these types are used.

    def partition(mesh: Any, operands: Sequence[Any], wanted: Sequence[Any]) -> tuple[Any, ...]:
        cuts, dtypes = _Cuts(axes, [*operands, *wanted]), [x.dtype for x in results]
        taken, given = ([NamedSharding(mesh, spec) for spec in cuts.specs(side)] for side in axes)
        return mesh, lambda *shards: cuts.run(on_shard, dtypes, *shards), given, tuple(taken)

    factors: dict[Hashable, str] = {}

    def spell(labels: Labels) -> str:
        return " ".join(factors.setdefault(object() if x is None else x, f"f{len(factors)}") for x in labels)

    whole.def_partition(partition, sharding_rule=" -> ".join(", ".join(map(spell, side)) for side in axes))
    return whole


def resized(shape: Sequence[int], labels: Labels, sizes: Mapping[Hashable, int]) -> tuple[int, ...]:
    """The shape of a shard."""
    return tuple(sizes.get(label, size) for label, size in zip(labels, shape, strict=True))
