"""An optimiser's update of many leaves in one multi-tensor launch. Bound by memory.

    each leaf: a gradient, a parameter and the state that is kept, all flat    # 8-bit state also has scales

    a block owns 1,024 or 2,048 elements of one leaf
    load the gradient, the parameter and the state; apply the formula; store the last two, in place if allowed

Elements that share a scale lie in adjacent lanes of one warp, so shuffles find their maximum.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._arithmetic import quotient
from apitensor.pallas.gpu.grid import InPlace, Shape
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.elementwise import map_approximately, map_elements
from apitensor.pallas.gpu.ptx.multi_tensor import TensorBlock, TensorList, launch_multi_tensor
from apitensor.pallas.gpu.ptx.registers import broadcast, element_iota, full, split, where
from apitensor.pallas.gpu.reductions import warp_reduce
from apitensor.pallas.optim.counters import Counters
from apitensor.pallas.optim.leaf_tile import LeafTile

# In elements. Tuned on an H200, with AdamW on GPT-2, ResNet-50 and 448 adapter matrices.
_TILE = 1024
_SMALL_STATE_TILE = 2048  # With 8 bits and no residual, what each thread does once would limit the speed.
_VECTOR_WITH_SCALES = 8  # A thread computes one scale for each vector, so longer vectors cost less.

Decayed = bool | Sequence[int]


@dataclasses.dataclass(frozen=True)
class _Elements:
    """The formula's view of a tile, in which every ``sharing`` adjacent elements have one scale."""

    tile: LeafTile
    size: int
    sharing: int

    def each(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return map_approximately(function, *arguments)  # The rules divide only by roots, which are in range.

    def positions(self) -> jax.Array:
        return broadcast(self.tile.starts, self.tile.length) + element_iota(self.tile.shape)

    def places(self) -> jax.Array:
        return self.positions() & (self.sharing - 1)

    def largest(self, integers: jax.Array) -> jax.Array:
        if self.tile.ends_within(self.sharing):
            integers = where(self.positions() < self.tile.count, integers, 0)
        return broadcast(warp_reduce(lax.max, integers, self.sharing // self.tile.length), self.tile.length)

    def load(self, buffers: Sequence[Buffer]) -> list[jax.Array]:
        """The gradient and any parameter must come first, and the buffers of scales last."""
        tile, own = self.tile, [x for x in buffers if len(x) == self.size]
        scales = [
            x.load(quotient(tile.starts, self.sharing), mask=tile.starts < tile.count) for x in buffers[len(own) :]
        ]
        return [*tile.load(own, early=2 if scales else 0), *(broadcast(x, tile.length) for x in scales)]

    def store(self, buffer: Buffer, value: jax.Array) -> None:
        if len(buffer) == self.size:
            return self.tile.store(buffer, value)
        starts = self.tile.starts
        is_first = (starts < self.tile.count) & (starts & (self.sharing - 1) == 0)
        buffer.store(quotient(starts, self.sharing), value=split(value, 2)[0], mask=is_first)


def _edges(decayed: Sequence[Decayed], gradients: TensorList) -> np.ndarray:
    """The positions at which weight decay starts and stops in turn, as a table with a column for each.

    Its rows are the edge's block, its position in that block's tile, and the column after that block's last edge. The
    columns are padded to a power of two with edges past every block, for a binary search.
    """
    firsts = gradients.first_blocks()
    found: list[tuple[int, int]] = []
    for first, leaf in zip(firsts, decayed, strict=False):
        own = [0] * leaf if isinstance(leaf, bool) else list(leaf)
        if len(found) % 2:  # The leaf before ends decayed.
            own = own[1:] if own[:1] == [0] else [0, *own]
        found += [divmod(first * gradients.length + edge, gradients.length) for edge in own]
    blocks, positions = np.array(found + [(firsts[-1], 0)] * ((1 << len(found).bit_length()) - len(found))).T
    return np.stack([blocks, positions, np.searchsorted(blocks, blocks, side="right")]).astype(np.int32)


def _is_decayed(block: jax.Array, positions: jax.Array, edges: Buffer) -> jax.Array:
    """An element is decayed if an odd number of edges lie at or before it."""
    before = jnp.zeros((), jnp.int32)
    for level in reversed(range(edges.shape[1].bit_length() - 1)):
        further = before + np.int32(1 << level)
        before = lax.select(edges.load(0, further - 1) < block, further, before)
    end = lax.select(edges.load(0, before) == block, edges.load(2, before), before)

    def count(edge: jax.Array, passed: jax.Array) -> jax.Array:
        return map_elements(lambda passed, at, edge: passed + (at >= edge), passed, positions, edges.load(1, edge))

    return lax.fori_loop(before, end, count, full(positions.shape, before, jnp.int32)) & 1 != 0


def update(
    formula: Callable[..., list[jax.Array]],
    scalars: Sequence[jax.Array],
    leaves: Sequence[tuple[jax.Array, jax.Array | None, Sequence[jax.Array]]],
    *,
    first_counters: jax.Array | None,
    whole_shapes: Sequence[tuple[int, ...]],
    decayed: Sequence[Decayed],
    dtype: jnp.dtype,
    sharing: Sequence[int],
    reuse_params: bool,
    reuse_kept: bool,
) -> list[jax.Array]:
    """Leaf by leaf, ``formula(elements, scalars, decayed, *leaf, counter)``: a ``dtype`` result, and what is kept.

    A leaf is a gradient, a parameter or None, and what is kept, each element of which serves ``sharing`` adjacent ones.
    ``decayed`` is a flag for each leaf, or the positions in it where decay starts and stops in turn. For stochastic
    rounding, ``first_counters`` and ``whole_shapes`` are those of `Counters`.
    """
    shapes = [g.shape for g, *_ in leaves]
    counters = None if first_counters is None else Counters(first_counters, shapes, whole_shapes)
    most_shared = max(sharing, default=1)
    size = _SMALL_STATE_TILE if counters is not None and most_shared > 1 and reuse_params else _TILE
    flat = jax.tree.map(jnp.ravel, leaves)
    gradients, parameters = (TensorList([leaf[i] for leaf in flat], size) for i in range(2))
    kept = [TensorList([leaf[2][i] for leaf in flat], size // shared) for i, shared in enumerate(sharing)]
    has_params, is_uniform = leaves[0][1] is not None, set(decayed) in ({True}, {False})

    # What is updated in place is read from its result.
    sources = gradients, parameters if has_params and not reuse_params else None, [] if reuse_kept else kept
    edges = None if is_uniform else jnp.asarray(_edges(decayed, gradients))
    tables = jnp.stack(scalars), edges, None if counters is None else counters.table(gradients)
    result = _result(parameters if reuse_params else gradients, dtype, reuse_params)
    results = [result, [_result(x, x.arrays[0].dtype, reuse_kept) for x in kept]]

    def kernel(block: TensorBlock, sources: Any, tables: Any, out: Buffer, new_kept: Any) -> None:
        (gradient, parameter, old_kept), (numbers, edges, origins), written = sources, tables, [out, *new_kept]
        read = jax.tree.leaves([gradient, out if reuse_params else parameter, new_kept if reuse_kept else old_kept])
        own = [x for x in (*read, *written) if len(x) == size]
        tile = LeafTile(own, block.count, [g.size for g, *_ in flat], min_length=min(most_shared, _VECTOR_WITH_SCALES))
        elements = _Elements(tile, size, most_shared)
        c = [numbers.load(i) for i in range(len(numbers))]
        g, *old = elements.load(read)
        p = old.pop(0) if has_params else None
        decays = decayed[0] if is_uniform else _is_decayed(block.number, elements.positions(), edges)
        counter = None if counters is None else counters.of_tile(origins, block.number, block.tensor, tile)
        for buffer, value in zip(written, formula(elements, c, decays, g, p, old, counter), strict=True):
            elements.store(buffer, value)

    new_results, new_kept = launch_multi_tensor("update", kernel, [sources, tables], results)
    outputs = zip(new_results, *new_kept, strict=True)
    return [
        x.reshape(like.shape)
        for new, (g, _, old) in zip(outputs, leaves, strict=True)
        for x, like in zip(new, (g, *old), strict=True)
    ]


def _result(like: TensorList, dtype: jnp.dtype, in_place: bool) -> TensorList:
    return TensorList([InPlace(x) if in_place else Shape(x.shape, dtype) for x in like.arrays], like.length)
