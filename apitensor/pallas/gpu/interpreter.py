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

# The elements of an array are numbered from 1, and an access that reaches none of them has one of these positions.
MASKED = -1
STRAY = 0  # out of bounds or unaligned

_DROPPING: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


@functools.partial(jax.jit, static_argnames=("shape", "length"))  # A kernel has hundreds of accesses, of few shapes.
def _locate(
    member: Index,
    sides: Sequence[int],
    index: Sequence[Any],
    mask: Any,
    part: Part,
    shape: tuple[int, ...],
    length: int,
) -> jax.Array:
    *leading, last = (lax.broadcast_to_rank(jnp.int32(x), len(shape)) for x in index)
    mask = np.True_ if mask is None else mask
    within = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1) & (length - 1) if length > 1 else 0
    if len(shape) != 3 and length > 1:  # As on a GPU, a vector takes the index and mask of its first element.
        pairs = (jnp.broadcast_to(x, shape)[..., ::length] for x in (*leading, last, mask))
        *leading, last, mask = (jnp.repeat(x, length, -1) for x in pairs)
    position, is_inside = jnp.int32(member), jnp.ones((), bool)
    for coordinate, side in zip((*leading, last + within), sides, strict=True):
        position = position * jnp.int32(side) + coordinate
        is_inside &= coordinate.astype(jnp.uint32) < jnp.uint32(side)
    low, high = part or (0, length)
    if length > 1:
        is_inside &= (position & (length - 1) == within) | (low > 0) | (high < length)
    if part is not None:
        mask &= (within >= low) & (within < high)
    return jnp.broadcast_to(jnp.where(mask, jnp.where(is_inside, position + 1, STRAY), MASKED), shape)


def _checked(marks: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """``marks``, set if a position is `STRAY`, and the positions flattened.

    XLA is slow to compile so many reductions, hence the scatter. It compiles equal fusions once, so a barrier keeps
    the arithmetic behind the positions out of the gathers and scatters.
    """
    if positions.ndim == 0:
        return marks | (positions == STRAY), positions
    positions = lax.optimization_barrier(positions.ravel())
    return marks.at[positions].set(True, **_DROPPING), positions


@jax.jit
def _gathered(marks: jax.Array, array: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    marks, flat = _checked(marks, positions)
    return marks, array.at[flat].get(mode="clip", wrap_negative_indices=False).reshape(positions.shape)


@jax.jit
def _scattered(
    marks: jax.Array, array: jax.Array, positions: jax.Array, value: jax.Array
) -> tuple[jax.Array, jax.Array]:
    marks, flat = _checked(marks, positions)
    return marks, array.at[flat].set(value.reshape(flat.shape), **_DROPPING)


@dataclasses.dataclass(frozen=True)
class InterpretedBuffer(Buffer):
    """The twin of `DeviceBuffer`."""

    ref: Any  # flat: a 0, which masked loads read, and then the members of a vmap end to end
    member: Index
    marks: Any  # one flag for the whole launch, which a stray access sets

    def _positions(
        self, index: Sequence[Index], mask: Any, part: Part, shape: tuple[int, ...], length: int
    ) -> jax.Array:
        """Where each element lies in `ref`."""
        return _locate(self.member, self.shape, index, mask, part, shape, length)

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
        self.marks[...], values = _gathered(self.marks[...], self.ref[...], positions)
        return values

    def _store(self, index: Sequence[Index], mask: Any, part: Part, value: jax.Array, length: int) -> None:
        positions = self._positions(index, mask, part, value.shape, length)
        self.marks[...], self.ref[...] = _scattered(self.marks[...], self.ref[...], positions, value)

    def _copy(self, at: Any, mask: Any, source: Any, index: Sequence[Index], count: Any, length: int) -> None:
        value = source.load(*index, mask=all_of(jnp.arange(length) < count, mask), length=length)
        self.store(jnp.where((count >= 0) & (count <= length), at, -1), value=value, mask=mask, length=length)


def _poison(x: Any) -> jax.Array:
    value = jnp.nan if jnp.issubdtype(x.dtype, jnp.floating) else np.asarray(-0x55555555).astype(x.dtype)
    return jnp.full(math.prod(x.shape), value, x.dtype)


def _stored(x: jax.Array) -> jax.Array:
    return jnp.pad(x.ravel(), (1, 0))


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
                ref[1:] = _poison(x)
            block(number, marks, arrays, scratch)

    outputs = [_poison(x) if isinstance(x, Shape) else x for x in results]
    start = jax.tree.map(_stored, ([*operands, *outputs], [*map(_poison, shared)]))
    (has_strayed,), arrays, _ = pl.run_state(run)((jnp.zeros(1, bool), *start))
    complain = functools.partial(jax.pure_callback, functools.partial(_complain, name), Shape((), jnp.bool_))
    has_strayed = lax.cond(has_strayed, complain, lambda: has_strayed)
    # The results must depend on the callback, or XLA would drop it.
    finished = zip(arrays[len(operands) :], results, strict=True)
    return [jnp.where(has_strayed, _poison(result), x[1:]).reshape(result.shape) for x, result in finished]
