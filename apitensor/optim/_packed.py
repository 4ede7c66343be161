"""Parameters packed into one flat array for each dtype."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from apitensor._array.array import Array, wrap
from apitensor._array.boundary import unwrap
from apitensor._array.execution import execute
from apitensor._interop.flax import serialise_with_flax
from apitensor.optim._trees import as_array, flatten, paths


class Slot(NamedTuple):
    """Where a leaf is. The leaves of one buffer follow each other in the tree's order, with no gaps."""

    buffer: int
    shape: tuple[int, ...]
    wrapped: bool  # it was an `Array`


@dataclasses.dataclass(frozen=True)
class Contents:
    structure: Any
    slots: tuple[Slot | None, ...] = dataclasses.field(repr=False)  # None for a leaf that is None

    def sizes(self, buffer: int) -> list[int]:
        return [math.prod(slot.shape) for slot in self.slots if slot and slot.buffer == buffer]

    @functools.cached_property
    def keys(self) -> tuple[str, ...]:
        """For each buffer, a digest of its leaves' paths and shapes. So a checkpoint fits no other parameters."""
        held: dict[int, list[str]] = {}
        for path, slot in zip(paths(self.structure, simple=True), self.slots, strict=True):
            if slot:
                held.setdefault(slot.buffer, []).append(f"{path}{list(slot.shape)}")
        return tuple(f"packed_{hashlib.sha256(' '.join(x).encode()).hexdigest()[:16]}" for x in held.values())


@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """A pytree with one flat leaf for each dtype of the tree that `pack` was given."""

    buffers: tuple[Any, ...]
    contents: Contents = dataclasses.field(repr=False)

    def unpack(self) -> Any:
        """The tree that was packed. A gradient taken through this is packed too."""
        present = {i: unwrap(buffer) for i, buffer in enumerate(self.buffers) if buffer is not None}  # as in a state
        arrays = execute(_unpack, list(present.values()), {"contents": self.contents, "numbers": tuple(present)})
        pairs = zip(arrays, self.contents.slots, strict=True)
        leaves = [wrap(x) if x is not None and slot and slot.wrapped else x for x, slot in pairs]
        return self.contents.structure.unflatten(leaves)


def _by_key(packed: Packed) -> dict[str, Any]:
    return dict(zip(packed.contents.keys, packed.buffers, strict=True))


jax.tree_util.register_pytree_with_keys(
    Packed,
    lambda packed: ([(jax.tree_util.DictKey(key), x) for key, x in _by_key(packed).items()], packed.contents),
    lambda contents, buffers: Packed(tuple(buffers), contents),
    lambda packed: (packed.buffers, packed.contents),
)
serialise_with_flax(Packed, _by_key, lambda like, buffers: Packed(tuple(buffers.values()), like.contents))


def pack(params: Any) -> Packed:
    """``params`` as a pytree with one flat leaf for each dtype, which makes a jitted call cheap for the host.

    >>> import jax.numpy as jnp
    >>> packed = pack({"w": jnp.ones((2, 2)), "b": jnp.zeros(2)})
    >>> [leaf.shape for leaf in jax.tree.leaves(packed)]
    [(6,)]
    >>> packed.unpack()["w"].tolist()
    [[1.0, 1.0], [1.0, 1.0]]
    """
    params = unpacked(params)
    leaves, structure = flatten(params)
    arrays = [None if x is None else as_array("pack", "params", structure, i, x) for i, x in enumerate(leaves)]
    present = [x for x in arrays if x is not None]
    for i, x in enumerate(arrays):
        if x is not None and x.dtype == jax.dtypes.float0:
            raise TypeError(
                f"pack: params{paths(structure)[i]} has dtype float0, which holds no data; "
                "for packed gradients, differentiate through unpack"
            )
    return Packed(execute(_pack, present, {}), contents_of(structure, leaves, [x.dtype for x in present]))


def contents_of(structure: Any, leaves: Sequence[Any], labels: Sequence[Hashable]) -> Contents:
    """The leaves that are not None have a label each, and those with equal labels share a buffer."""
    buffers, remaining = list(dict.fromkeys(labels)), iter(labels)
    slots = (
        None if x is None else Slot(buffers.index(next(remaining)), getattr(x, "shape", ()), isinstance(x, Array))
        for x in leaves
    )
    return Contents(structure, tuple(slots))


def is_packed(node: Any) -> bool:
    return isinstance(node, Packed)


def unpacked(tree: Any) -> Any:
    """``tree`` with every `Packed` in it unpacked."""
    return jax.tree.map(lambda node: node.unpack() if is_packed(node) else node, tree, is_leaf=is_packed)


def _pack(*leaves: jax.Array) -> tuple[jax.Array, ...]:
    dtypes = dict.fromkeys(leaf.dtype for leaf in leaves)
    return tuple(lax.concatenate([x.reshape(-1) for x in leaves if x.dtype == dtype], 0) for dtype in dtypes)


def _unpack(*buffers: jax.Array, contents: Contents, numbers: tuple[int, ...]) -> list[jax.Array | None]:
    parts, stacks = {}, {}
    for i, buffer in zip(numbers, buffers, strict=True):
        sizes = contents.sizes(i)
        if buffer.shape[-1:] != (sum(sizes),):
            raise ValueError(f"unpack: leaf {i} has shape {buffer.shape}; its last axis must have size {sum(sizes)}")
        # In one step: its gradient is a concatenation, and on a GPU XLA takes milliseconds over some nested ones.
        parts[i] = iter(lax.split(buffer, sizes, axis=buffer.ndim - 1))
        stacks[i] = buffer.shape[:-1]  # of models that were stacked for vmap
    return [
        next(parts[slot.buffer]).reshape(stacks[slot.buffer] + slot.shape) if slot and slot.buffer in parts else None
        for slot in contents.slots
    ]
