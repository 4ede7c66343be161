"""Parameters packed into one flat array for each dtype."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
from jax import lax

from apitensor._array.array import Array, wrap
from apitensor._array.boundary import unwrap
from apitensor._array.execution import execute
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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """A pytree with one flat leaf for each dtype of the tree that `pack` was given."""

    buffers: tuple[Any, ...]
    contents: Contents = dataclasses.field(metadata={"static": True}, repr=False)

    def unpack(self) -> Any:
        """The tree that was packed. A gradient taken through this is packed too."""
        slots = self.contents.slots
        leaves = execute(_unpack, [unwrap(buffer) for buffer in self.buffers], {"contents": self.contents})
        leaves = [wrap(leaf) if slot and slot.wrapped else leaf for leaf, slot in zip(leaves, slots, strict=True)]
        return self.contents.structure.unflatten(leaves)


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
    dtypes = list(dict.fromkeys(x.dtype for x in present))
    slots = tuple(
        None if x is None else Slot(dtypes.index(x.dtype), x.shape, isinstance(leaf, Array))
        for x, leaf in zip(arrays, leaves, strict=True)
    )
    return Packed(execute(_pack, present, {}), Contents(structure, slots))


def is_packed(node: Any) -> bool:
    return isinstance(node, Packed)


def unpacked(tree: Any) -> Any:
    """``tree`` with every `Packed` in it unpacked."""
    return jax.tree.map(lambda node: node.unpack() if is_packed(node) else node, tree, is_leaf=is_packed)


def _pack(*leaves: jax.Array) -> tuple[jax.Array, ...]:
    dtypes = dict.fromkeys(leaf.dtype for leaf in leaves)
    return tuple(lax.concatenate([x.reshape(-1) for x in leaves if x.dtype == dtype], 0) for dtype in dtypes)


def _unpack(*buffers: jax.Array, contents: Contents) -> list[jax.Array | None]:
    parts = []
    for i, buffer in enumerate(buffers):
        sizes = contents.sizes(i)
        if buffer.shape[-1:] != (sum(sizes),):
            raise ValueError(f"unpack: leaf {i} has shape {buffer.shape}; its last axis must have size {sum(sizes)}")
        # In one step: its gradient is a concatenation, and on a GPU XLA takes milliseconds over some nested ones.
        parts.append(iter(lax.split(buffer, sizes, axis=buffer.ndim - 1)))
    # Leading axes are those of models that were stacked for vmap.
    return [
        slot and next(parts[slot.buffer]).reshape(buffers[slot.buffer].shape[:-1] + slot.shape)
        for slot in contents.slots
    ]
