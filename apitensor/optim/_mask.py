"""Which elements weight decay applies to."""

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

# All of a leaf, none of it, or the places among its flattened elements where decay starts and stops in turn.
Decayed: TypeAlias = bool | tuple[int, ...]


def decayed_elements(function: str, mask: Any, params: Any) -> tuple[Decayed, ...]:
    """For each leaf of ``params``. Only that of a `Packed` can decay in part, since it holds many parameters."""
    nodes = jax.tree.leaves(params, is_leaf=lambda node: is_leaf(node) or is_packed(node))
    flags: list[bool] = []
    if any(map(is_packed, nodes)):
        # Traced, so that nothing is copied for the mask to look at.
        jax.eval_shape(lambda: flags.extend(_flags(function, mask, unpacked(params))))
    else:
        flags = _flags(function, mask, params)
    remaining = iter(flags)
    decayed: list[Decayed] = []
    for node in nodes:
        decayed += _in_buffers(node.contents, len(node.buffers), remaining) if is_packed(node) else [next(remaining)]
    return tuple(decayed)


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


def _in_buffers(contents: Contents, buffers: int, flags: Iterator[bool]) -> list[Decayed]:
    edges: list[list[int]] = [[] for _ in range(buffers)]
    filled = [0] * buffers
    for slot, flag in zip(contents.slots, flags, strict=False):
        if slot is not None and 0 not in slot.shape:
            if flag != len(edges[slot.buffer]) % 2:
                edges[slot.buffer].append(filled[slot.buffer])
            filled[slot.buffer] += math.prod(slot.shape)
    return [bool(found) if found in ([], [0]) else tuple(found) for found in edges]


def as_flags(decayed: Decayed, like: jax.Array) -> jax.Array | bool:
    """Whether each element decays."""
    if isinstance(decayed, bool):
        return decayed
    lengths = np.diff([0, *decayed, like.size])
    return jnp.concatenate([jnp.full(length, i % 2 == 1) for i, length in enumerate(lengths)]).reshape(like.shape)
