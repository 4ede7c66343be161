"""One step as a program: the norm, the numbers that all elements share, and an update for each group of leaves."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._array.dtypes import HALF, working_dtype
from apitensor._primitive.sharding import is_explicitly_sharded, may_be_sharded, names_by_axis, varying_axes
from apitensor.optim import _narrow, _rounding
from apitensor.optim._formula import UpdateFormula, clipping
from apitensor.optim._launches import in_launches
from apitensor.optim._mask import Decayed
from apitensor.optim._norm import global_norm
from apitensor.optim._rules import Rule
from apitensor.optim._state import holds_scales, scales_name
from apitensor.optim._update import Task, update_leaves


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Leaf:
    gradient: jax.Array
    parameter: jax.Array | None
    kept: dict[str, jax.Array]  # by the field of the state
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})  # of the parameter

    @property
    def is_narrow(self) -> bool:
        return any(map(holds_scales, self.kept))

    @property
    def explicit_axes(self) -> frozenset[Hashable]:
        """The mesh axes along which its update is cut. All that one launch gives varies along all of them."""
        if self.is_narrow:
            return frozenset(jax.tree.leaves(_narrow.kept_axes(self.codes)))
        return frozenset(jax.tree.leaves([[*names_by_axis(jax.typeof(x))] for x in jax.tree.leaves(self)]))

    @property
    def codes(self) -> jax.Array:
        """Of one of its moments of 8 bits."""
        return next(x for name, x in self.kept.items() if scales_name(name) in self.kept)


@dataclasses.dataclass(frozen=True)
class Options:
    """What a step is compiled for. No number is among them, so a new rate needs no new program."""

    rule: Rule
    decayed: tuple[Decayed, ...]  # for each leaf
    norm_axes: tuple[Hashable, ...]
    skip_nonfinite: bool
    maximize: bool
    as_update: bool
    in_place: bool


def widest(parameters: Sequence[Any]) -> jnp.dtype:
    """The dtype of the norm, and of the numbers."""
    return jnp.dtype("float64" if any(x.dtype == "float64" for x in parameters) else "float32")


@functools.partial(jax.jit, static_argnums=0, inline=True)
def optimizer_step(
    options: Options, numbers: dict[str, Any], counters: tuple[jax.Array, jax.Array], leaves: list[Leaf], seed: Any
) -> tuple[list[Any], list[jax.Array], list[dict[str, jax.Array]]]:
    """The new counters, the result for each leaf, and what is kept for each. A ``seed`` rounds stochastically."""
    (count, skipped), dtype = map(jnp.asarray, counters), widest(leaves)
    c = {name: jnp.asarray(value, dtype) for name, value in numbers.items()}
    if "rate_factor" in c:
        c["learning_rate"] *= c.pop("rate_factor")
    c |= options.rule.corrections(c, count.astype(dtype) + 1)
    if any(leaf.is_narrow for leaf in leaves):
        c["phase"] = _narrow.phase_at(count).astype(dtype)

    norm, taken = None, jnp.asarray(True)
    if options.skip_nonfinite or "clip_norm" in c:
        norm = global_norm([leaf.gradient for leaf in leaves], dtype, options.norm_axes)
        if (limit := c.pop("clip_norm", None)) is not None:
            c |= clipping(norm, limit)
        if options.skip_nonfinite:
            taken = jnp.isfinite(norm)
            c["finite"] = taken.astype(dtype)

    results: list[Any] = [None if x.gradient.size else jnp.zeros_like(x.gradient, x.dtype) for x in leaves]
    kept = [leaf.kept for leaf in leaves]
    for members in _groups(leaves):
        is_stochastic = seed is not None and leaves[members[0]].dtype in HALF
        keys_of = functools.partial(_rounding.leaf_keys, seed, count) if is_stochastic else None
        for i, (result, new) in _update(options, c, {i: leaves[i] for i in members}, keys_of):
            results[i], kept[i] = result, new
    return [_add(count, taken), _add(skipped, ~taken), norm], results, kept


def _groups(leaves: Sequence[Leaf]) -> list[list[int]]:
    """The places of the leaves that one kernel can take. An empty leaf needs none."""
    groups: dict[Hashable, list[int]] = {}
    for i, leaf in enumerate(leaves):
        if leaf.gradient.size:
            kinds = tuple((x.dtype, varying_axes(x)) for x in jax.tree.leaves(leaf))
            groups.setdefault((leaf.dtype, kinds, leaf.explicit_axes), []).append(i)
    return list(groups.values())


def _update(
    options: Options, c: dict[str, jax.Array], group: dict[int, Leaf], keys_of: Callable[..., jax.Array] | None
) -> Iterator[tuple[int, Any]]:
    first = next(iter(group.values()))
    flags = options.maximize, options.as_update, first.is_narrow, keys_of is not None
    formula = UpdateFormula(options.rule, first.dtype, tuple(c), *flags)
    decays = "weight_decay" in c and any(options.decayed[i] for i in group)
    task = Task(formula, (), not options.as_update or decays or first.dtype in HALF, options.in_place)
    scalars = [x.astype(working_dtype(first.dtype)) for x in c.values()]
    kinds = {i: (leaf.gradient.shape, options.decayed[i]) for i, leaf in group.items()}
    offsets_of = functools.cache(_rounding.axis_offsets)
    for members in in_launches(kinds, task.buffers_per_leaf):
        by_leaf = [_operands(task, group[i]) for i in members]
        operands, decayed = jax.tree.leaves(by_leaf), tuple(decays and options.decayed[i] for i in members)
        own = dataclasses.replace(task, decayed=decayed)
        if keys_of is not None:
            own = dataclasses.replace(own, whole_shapes=tuple(arrays[0].shape for arrays in by_leaf))
            operands += [keys_of(members), *(x for shape in own.whole_shapes for x in offsets_of(shape))]
        new = iter(update_leaves(*scalars, *operands, task=own))
        for i in members:
            leaf = group[i]
            result = _as_before(next(new), leaf.gradient if leaf.parameter is None else leaf.parameter, leaf)
            yield i, (result, {name: _as_before(next(new), leaf.kept[name], leaf) for name in formula.kept})


def _operands(task: Task, leaf: Leaf) -> list[Any]:
    arrays: dict[str, Any] = {"gradient": leaf.gradient} | ({"parameter": leaf.parameter} if task.reads_params else {})
    arrays |= {name: leaf.kept[name] for name in task.formula.kept}
    if not leaf.is_narrow:
        return list(arrays.values())
    return [_narrow.in_blocks(x, leaf.codes, is_scales=holds_scales(name)) for name, x in arrays.items()]


def _as_before(x: jax.Array, old: jax.Array, leaf: Leaf) -> jax.Array:
    if not leaf.is_narrow:
        return x
    x = _narrow.reshaped(x, old.shape, old, jax.typeof(old).sharding.spec)
    # Where shards cut blocks, the compiler gathers them. This choice, which it later drops, shards them again.
    return jnp.where(False, old.astype(x.dtype), x) if may_be_sharded(old) and not is_explicitly_sharded(old) else x


def _add(counter: jax.Array, flag: jax.Array) -> jax.Array:
    """A counter stays at its largest value, since a negative count would spoil the bias correction."""
    return counter + (flag & (counter < jnp.iinfo(counter.dtype).max))
