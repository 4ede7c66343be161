"""An optimiser's state, and where each leaf's part of it lies.

A jitted call costs the host time for every buffer, so the leaves of one dtype form banks, and a bank keeps each moment
in one flat buffer. A bank is also what one launch updates. A bank of one leaf keeps its moments in the leaf's shape.

XLA cannot update a shared buffer in place from many threads, so where no kernel will run, only small leaves share one.
A sharded leaf shares none, so that its moments can be sharded as it is. Every path takes every layout.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._array.operands import KERNEL_FLOATS
from apitensor._compat import HAS_TRITON
from apitensor._primitive.implementation import current_implementation
from apitensor._primitive.sharding import may_be_sharded, varying_axes

# A launch takes about 500 buffers and a leaf needs three, but compile time grows with the square of the count.
_MOST_LEAVES_IN_A_BANK = 128
# A leaf starts at a multiple of this many elements, which the kernel relies on for its wide accesses.
_ALIGNMENT = 32
# Up to here, XLA's copy of a leaf's moments costs a CPU less than handling two more buffers.
_LARGEST_SHARED_WITHOUT_KERNELS = 4096

TRAINABLE = KERNEL_FLOATS | {jnp.dtype("float64")}


@dataclasses.dataclass(frozen=True)
class Bank:
    dtype: jnp.dtype  # of the parameters
    members: tuple[int, ...]  # the leaves, by their place in the tree
    offsets: tuple[int, ...]
    shape: tuple[int, ...]  # of each moment
    is_sharded: bool


@dataclasses.dataclass(frozen=True, repr=False)
class Layout:
    """The tree that a state was made for. A leaf that is None has None for its shape and dtype."""

    structure: Any
    shapes: tuple[tuple[int, ...] | None, ...]
    dtypes: tuple[Any, ...]
    banks: tuple[Bank, ...]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.shapes)

    def __repr__(self) -> str:
        return f"Layout({len(self.shapes)} leaves in {len(self.banks)} banks)"

    @property
    def widest(self) -> jnp.dtype:
        """The dtype of the norm."""
        return jnp.dtype("float64" if any(bank.dtype == "float64" for bank in self.banks) else "float32")


def _expects_kernels() -> bool:
    chosen = current_implementation()
    return HAS_TRITON and jax.default_backend() == "gpu" if chosen == "auto" else chosen != "xla"


def lay_out(structure: Any, leaves: Sequence[jax.Array | None]) -> Layout:
    largest_shared = math.inf if _expects_kernels() else _LARGEST_SHARED_WITHOUT_KERNELS
    shapes = tuple(getattr(leaf, "shape", None) for leaf in leaves)
    banks: list[Bank] = []
    alike: dict[tuple[jnp.dtype, frozenset[Any]], list[int]] = {}
    for i, leaf in enumerate(leaves):
        if leaf is None or leaf.dtype not in TRAINABLE or not leaf.size:
            continue
        is_large = leaf.size > (largest_shared if leaf.dtype in KERNEL_FLOATS else _LARGEST_SHARED_WITHOUT_KERNELS)
        if (is_sharded := may_be_sharded(leaf)) or is_large:
            banks.append(_bank(leaf.dtype, [i], shapes, is_sharded))
        else:
            alike.setdefault((leaf.dtype, varying_axes(leaf)), []).append(i)
    for (dtype, _), members in alike.items():
        count = -(-len(members) // _MOST_LEAVES_IN_A_BANK)
        bounds = [len(members) * i // count for i in range(count + 1)]
        banks += [_bank(dtype, members[low:high], shapes) for low, high in itertools.pairwise(bounds)]
    return Layout(structure, shapes, tuple(getattr(leaf, "dtype", None) for leaf in leaves), tuple(banks))


def _bank(dtype: jnp.dtype, members: Sequence[int], shapes: Sequence[Any], is_sharded: bool = False) -> Bank:
    padded = (-(-math.prod(shapes[i]) // _ALIGNMENT) * _ALIGNMENT for i in members)
    *offsets, size = itertools.accumulate(padded, initial=0)
    shape = shapes[members[0]] if len(members) == 1 else (size,)
    return Bank(dtype, tuple(members), tuple(offsets), shape, is_sharded)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """What an optimiser carries from step to step: a pytree of arrays.

    ``count`` is the number of steps taken and ``skipped`` the number that `skip_nonfinite` left out. ``grad_norm`` is
    the last global norm before clipping, or None if the optimiser neither clips nor skips. The rest is private.
    """

    count: jax.Array
    skipped: jax.Array
    grad_norm: jax.Array | None
    moments: tuple[dict[str, jax.Array], ...] = dataclasses.field(repr=False)  # for each bank, by name
    layout: Layout = dataclasses.field(metadata={"static": True}, repr=False)
