"""Mapped axes become part of a kernel's grid, so any nest of ``vmap`` is one launch, and copies no shared operand."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from apitensor._arithmetic import Index, div_rem

Shape = jax.ShapeDtypeStruct

_MOST_BLOCKS = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class InPlace:
    """A result that starts out as this array, and takes over its memory if nothing else needs it."""

    array: jax.Array


@dataclasses.dataclass(frozen=True)
class Grid:
    """The blocks of a launch. A member is one element of all the surrounding ``vmap``s."""

    blocks_per_member: int
    levels: tuple[tuple[int, Sequence[bool]], ...] = ()  # each vmap's size, and which arrays have its axis

    @property
    def vmap_sizes(self) -> tuple[int, ...]:
        return tuple(size for size, _ in self.levels)

    @property
    def blocks(self) -> int:
        return math.prod(self.vmap_sizes) * self.blocks_per_member

    def locate(self, number: jax.Array, arrays: int) -> tuple[jax.Array, list[Index]]:
        """A block's number within its member, and that member's index along the first axis of each array."""
        rest, block = div_rem(number, self.blocks_per_member) if self.levels else (0, number)
        members: list[Index] = [0] * arrays
        counts = [1] * arrays
        for size, is_mapped in reversed(self.levels):
            rest, position = div_rem(rest, size)
            for array in itertools.compress(range(arrays), is_mapped):
                members[array] += position * counts[array]
                counts[array] *= size
        return block, members


# (grid, operands, results) -> the finished results. Every array has a first axis for the members. A result comes as a
# shape, or as the array that it starts out as.
Run = Callable[[Grid, Sequence[jax.Array], Sequence[Shape | jax.Array]], Sequence[jax.Array]]


def over_members(name: str, run: Run, operands: Any, results: Any, blocks: int) -> Any:
    """``run`` once, however many ``vmap``s surround the call. ``results`` is a pytree of shapes and `InPlace`."""
    # An empty array has no address. Whatever a kernel does with its stand-in must be masked off.
    arrays = [x if x.size else lax.full([n or 1 for n in x.shape], 0, x.dtype) for x in jax.tree.leaves(operands)]
    starts = [x.array if isinstance(x, InPlace) else None for x in jax.tree.leaves(results)]
    shapes = [x.array if isinstance(x, InPlace) else x for x in jax.tree.leaves(results)]

    def flattened(grid: Grid, given: Sequence[jax.Array], starts: Sequence[jax.Array | None]) -> list[jax.Array]:
        sizes = grid.vmap_sizes
        if grid.blocks > _MOST_BLOCKS:
            raise ValueError(
                f"{name}: a vmap of shape {sizes} needs {grid.blocks:,} blocks; the most is {_MOST_BLOCKS:,}"
            )
        given = [x.reshape(-1, *member.shape) for x, member in zip(given, arrays, strict=True)]
        stacked = [Shape((math.prod(sizes), *x.shape), x.dtype) for x in shapes]
        wanted = [x if start is None else start.reshape(x.shape) for x, start in zip(stacked, starts, strict=True)]
        return [x.reshape(sizes + x.shape[1:]) for x in run(grid, given, wanted)]

    def mappable(grid: Grid) -> Callable[..., list[jax.Array]]:
        call = jax.custom_batching.custom_vmap(lambda given, starts: flattened(grid, given, starts))

        @call.def_vmap
        def _(size: int, is_mapped: Any, given: Any, starts: Any) -> tuple[list[jax.Array], list[bool]]:
            every_result = [True] * len(starts)
            starts = jax.tree.map(lambda x, has_axis: x if has_axis else lax.broadcast(x, [size]), starts, is_mapped[1])
            wider = Grid(blocks, ((size, [*is_mapped[0], *every_result]), *grid.levels))
            return mappable(wider)(given, starts), every_result

        return call

    return jax.tree.unflatten(jax.tree.structure(results), mappable(Grid(blocks))(arrays, starts))
