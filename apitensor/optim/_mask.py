"""Which elements weight decay applies to."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from apitensor._array.boundary import unwrap
from apitensor.optim._packed import Contents, is_packed, unpacked
from apitensor.optim._trees import flatten, is_leaf, paths

Ranges: TypeAlias = tuple[tuple[int, int], ...]  # of the flattened elements of a leaf, ascending


def decayed_ranges(function: str, mask: Any, params: Any) -> tuple[Ranges, ...]:
    """The ranges of each leaf of ``params``. A leaf of a `Packed` may have several, since it holds many parameters."""
    nodes = jax.tree.leaves(params, is_leaf=lambda node: is_leaf(node) or is_packed(node))
    flags: list[bool] = []
    if any(map(is_packed, nodes)):
        # Traced, so that nothing is copied for the mask to look at.
        jax.eval_shape(lambda: flags.extend(_flags(function, mask, unpacked(params))))
    else:
        flags = _flags(function, mask, params)
    remaining, ranges = iter(flags), []
    for node in nodes:
        if is_packed(node):
            ranges += _packed_ranges(node.contents, len(node.buffers), remaining)
        else:
            ranges.append(((0, math.prod(np.shape(node))),) if next(remaining) else ())
    return tuple(ranges)


def _flags(function: str, mask: Any, params: Any) -> list[bool]:
    """One for each leaf. The mask is a prefix of the tree, or a function that gives one."""
    # A model may be callable, and so is a mask of the same class.
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        with jax.ensure_compile_time_eval():
            mask = mask(params)
    entries, structure = flatten(mask)
    try:
        subtrees = structure.flatten_up_to(params)
    except (TypeError, ValueError):
        wanted = paths(flatten(params)[1])
        given = paths(structure)
        uncovered = [f"has nothing for params{x}" for x in wanted if not x.startswith(tuple(given))]
        stray = [f"has {x}, which params lacks" for x in given if not any(y.startswith(x) for y in wanted)]
        problem = [*uncovered, *stray, "is made of other containers than params"][0]
        raise ValueError(
            f"{function}: mask {problem}; it must have the structure of params, or a prefix of it"
        ) from None
    flags = []
    for i, (entry, subtree) in enumerate(zip(map(unwrap, entries), subtrees, strict=True)):
        if entry is not None and (
            isinstance(entry, Tracer) or np.shape(entry) or np.asarray(entry).dtype.kind not in "bi"
        ):
            raise TypeError(f"{function}: mask{paths(structure)[i]} is {entry!r}; it must be one concrete boolean")
        flags += [bool(entry)] * len(flatten(subtree)[0])
    return flags


def _packed_ranges(contents: Contents, buffers: int, flags: Iterator[bool]) -> list[Ranges]:
    ranges: list[list[tuple[int, int]]] = [[] for _ in range(buffers)]
    filled = [0] * buffers
    for slot, flag in zip(contents.slots, flags, strict=False):
        if slot is None:
            continue
        found, start = ranges[slot.buffer], filled[slot.buffer]
        filled[slot.buffer] += math.prod(slot.shape)
        if flag:
            adjoins = found and found[-1][1] == start
            found.append((found.pop()[0] if adjoins else start, filled[slot.buffer]))
    return [tuple(found) for found in ranges]


def in_ranges(ranges: Ranges, like: jax.Array) -> jax.Array | bool:
    """Whether each element lies in one of the ranges."""
    if ranges in ((), ((0, like.size),)):
        return bool(ranges)
    lengths = np.diff([0, *itertools.chain.from_iterable(ranges), like.size])
    return jnp.concatenate([jnp.full(length, i % 2 == 1) for i, length in enumerate(lengths)]).reshape(like.shape)
