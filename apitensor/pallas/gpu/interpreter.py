"""``"interpret"`` for kernels on `Buffer`s: the blocks run one after another in plain JAX, and every access is checked.

Pallas's own interpreter cannot run inline PTX. Results and shared memory start out as NaN, or as a large negative
integer, so that reading them before they are written shows.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from apitensor._arithmetic import Index, all_of
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.ptx.buffer import Buffer, Part

_DROPPING: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


@dataclasses.dataclass(frozen=True)
class InterpretedBuffer(Buffer):
    """The twin of `DeviceBuffer`.

    Its array has two extra elements at the end. The first stays 0, and masked loads read it. A store that is out of
    bounds or unaligned sets the second. So no check needs a reduction, which XLA is slow to compile in such numbers.
    """

    ref: Any  # flat, with the members of a vmap end to end
    member: Index
    marks: Any  # one flag for the whole launch, which a load sets if it is out of bounds or unaligned

    @property
    def _end(self) -> int:
        return self.ref.shape[0] - 2

    def _positions(
        self, index: Sequence[Index], mask: Any, part: Part, shape: tuple[int, ...], length: int
    ) -> jax.Array:
        """Where each element lies in `ref`."""
        *leading, last = (lax.broadcast_to_rank(jnp.int32(x), len(shape)) for x in index)
        mask, zero = np.True_ if mask is None else mask, self._end
        within = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1) & (length - 1) if length > 1 else 0
        if len(shape) != 3 and length > 1:  # As on a GPU, a vector takes the index and mask of its first element.
            pairs = (jnp.broadcast_to(x, shape)[..., ::length] for x in (*leading, last, mask))
            *leading, last, mask = (jnp.repeat(x, length, -1) for x in pairs)
        position, is_inside = jnp.int32(self.member), jnp.ones((), bool)
        for coordinate, size in zip((*leading, last + within), self.shape, strict=True):
            position, is_inside = position * size + coordinate, is_inside & (coordinate.astype(jnp.uint32) < size)
        low, high = part or (0, length)
        if length > 1:
            is_inside &= (position & (length - 1) == within) | (low > 0) | (high < length)
        if part is not None:
            mask &= (within >= low) & (within < high)
        return jnp.broadcast_to(jnp.where(mask, jnp.where(is_inside, position, zero + 1), zero), shape)

    def _load(self, index: Sequence[Index], mask: Any, result: Shape, length: int, fill: np.ndarray) -> jax.Array:
        values = self._gather(self._positions(index, mask, None, result.shape, length))
        return jnp.where(mask, values, fill) if fill else values

    def load_into(self, values: jax.Array, at: jax.Array, part: tuple[Index, Index]) -> jax.Array:
        place = jnp.arange(values.shape[2], dtype=at.dtype)
        inside = (place >= part[0]) & (place < part[1])
        return jnp.where(inside, self._gather(self._positions([at + place], inside, None, values.shape, 1)), values)

    def prefetch(self, *index: Index, mask: jax.Array) -> None:
        self.load(*index, mask=mask)

    def _gather(self, positions: jax.Array) -> jax.Array:
        self.marks[...] = self.marks[...].at[positions - (self._end + 1)].set(True, **_DROPPING)
        return self.ref[...].at[positions].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def _store(self, index: Sequence[Index], mask: Any, part: Part, value: jax.Array, length: int) -> None:
        positions, zero = self._positions(index, mask, part, value.shape, length), self._end
        value = jnp.where(positions < zero, value, (positions - zero).astype(value.dtype))
        self.ref[...] = self.ref[...].at[positions].set(value, **_DROPPING)

    def _copy(self, at: Any, mask: Any, source: Any, index: Sequence[Index], count: Any, length: int) -> None:
        value = source.load(*index, mask=all_of(jnp.arange(length) < count, mask), length=length)
        self.store(jnp.where((count >= 0) & (count <= length), at, -1), value=value, mask=mask, length=length)


def _poison(x: Any) -> jax.Array:
    value = jnp.nan if jnp.issubdtype(x.dtype, jnp.floating) else np.asarray(-0x55555555).astype(x.dtype)
    return jnp.full(math.prod(x.shape), value, x.dtype)


def _stored(x: jax.Array) -> jax.Array:
    return jnp.pad(x.ravel(), (0, 2))


def _complain(name: str) -> None:
    raise IndexError(f"the kernel {name} touched memory outside an array, or a vector that is not aligned")


def interpret(
    name: str,
    block: Callable[..., None],
    operands: Sequence[jax.Array],
    results: Sequence[Shape | jax.Array],
    shared: Sequence[Any],
    blocks: int,
) -> list[jax.Array]:
    """Run ``block(number, marks, refs of the operands and results, refs of the shared arrays)`` for each block."""

    def run(refs: Any) -> None:
        marks, arrays, scratch = refs

        @pl.loop(0, blocks)
        def _(number: jax.Array) -> None:
            for ref, x in zip(scratch, shared, strict=True):
                ref[:-2] = _poison(x)
            block(number, marks, arrays, scratch)

    outputs = [_poison(x) if isinstance(x, Shape) else x for x in results]
    start = jax.tree.map(_stored, ([*operands, *outputs], [*map(_poison, shared)]))
    marks, arrays, scratch = pl.run_state(run)((jnp.zeros(1, bool), *start))
    has_strayed = functools.reduce(jnp.logical_or, (x[-1] != 0 for x in (marks, *arrays[len(operands) :], *scratch)))
    complain = functools.partial(jax.pure_callback, functools.partial(_complain, name), Shape((), jnp.bool_))
    has_strayed = lax.cond(has_strayed, complain, lambda: has_strayed)
    # The results must depend on the callback, or XLA would drop it.
    finished = zip(arrays[len(operands) :], results, strict=True)
    return [jnp.where(has_strayed, _poison(result), x[:-2]).reshape(result.shape) for x, result in finished]
