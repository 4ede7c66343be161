"""What a kernel in plain Pallas needs from this folder: `Buffer`s on its refs, and a counter.

The gaps in Pallas are those of `buffer`, and that its atomics give no result. The twins here run in Pallas's
own interpreter.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from apitensor._arithmetic import Index
from apitensor.pallas.gpu.devices import interpreting
from apitensor.pallas.gpu.interpreter import STRAY, InterpretedBuffer
from apitensor.pallas.gpu.ptx.assembly import addresses_of, inline_ptx
from apitensor.pallas.gpu.ptx.buffer import Buffer, Part
from apitensor.pallas.gpu.ptx.device_buffer import DeviceBuffer
from apitensor.pallas.gpu.ptx.launch import member_alignment
from apitensor.pallas.gpu.ptx.registers import VECTOR_BYTES, thread_index

_RUNS = (1, 4, 16, 64)  # The twin stores so many adjacent elements at once.


@dataclasses.dataclass(frozen=True)
class _Twin(InterpretedBuffer):
    """A load that strays gives NaN, and Pallas refuses a store that does."""

    is_private: bool = False  # to one warpgroup, so that rewriting all of it is no race

    @property
    def _end(self) -> int:
        return math.prod(self.shape)

    def _positions(self, *arguments: Any) -> jax.Array:  # type: ignore[override]
        """Here the elements are numbered from 0. A masked access lies at the end, and a stray one past it."""
        positions = super()._positions(*arguments)
        return jnp.where(positions > STRAY, positions - 1, self._end + (positions == STRAY))

    def _gather(self, positions: jax.Array) -> jax.Array:
        return jnp.append(self.ref[...], jnp.zeros(1, self.dtype)).at[positions].get(mode="fill")

    def _store(self, index: Sequence[Index], mask: Any, part: Part, value: jax.Array, length: int) -> None:
        positions, value = self._positions(index, mask, part, value.shape, length).ravel(), value.ravel()
        if self.is_private:
            self.ref[...] = self.ref[...].at[positions].set(value, mode="drop")
            return
        count, runs = (positions != self._end).sum(dtype=jnp.int32), [n for n in _RUNS if n <= self.shape[-1]]
        order = jnp.pad(jnp.argsort(jnp.where(positions == self._end, 2**31 - 1, positions)), (0, _RUNS[-1]))
        positions, value = positions[order], value[order]

        def store_run(done: jax.Array) -> jax.Array:
            *leading, last = jnp.unravel_index(positions[done], self.shape)
            last = jnp.where(positions[done] < self._end, last, self.shape[-1])

            def store(size: int) -> jax.Array:
                self.ref[*leading, pl.ds(last, size)] = lax.dynamic_slice_in_dim(value, done, size)
                return done + size

            is_run = [(positions[done + n - 1] == positions[done] + n - 1) & (done + n <= count) for n in runs]
            fits = [x & (last + n <= self.shape[-1]) for x, n in zip(is_run, runs, strict=True)]
            return lax.switch(sum(fits[1:], jnp.int32(0)), [lambda n=n: store(n) for n in runs])

        lax.while_loop(lambda done: done < count, store_run, jnp.int32(0))


def global_buffer(ref: Any, *, written: bool = False) -> Buffer:
    """For an operand or a result of `launch`."""
    if interpreting():
        return _Twin(ref.shape, ref.dtype, member_alignment(ref.ref), ref, 0, None)
    with jax.enable_x64(True):
        (start,) = addresses_of([ref], shared=False, written=[written])
    return DeviceBuffer(ref.shape, ref.dtype, member_alignment(ref.ref), start, "global" + ".nc" * (not written), ref)


def shared_buffer(ref: Any) -> Buffer:
    """For a vector in shared memory that starts at a multiple of 16 bytes, and that one warpgroup writes at a time."""
    if interpreting():
        return _Twin(ref.shape, ref.dtype, VECTOR_BYTES, ref, 0, None, is_private=True)
    (start,) = addresses_of([ref], shared=True, written=[True])
    return DeviceBuffer(ref.shape, ref.dtype, VECTOR_BYTES, start, "shared", ref)


def swizzled_buffer(tile: Any) -> Buffer:
    """A tile's ref ``[strips, rows, columns]`` as the flat memory that it lies in. It has no twin."""
    swizzle = plgpu.SwizzleTransform(tile.shape[2] * tile.dtype.itemsize)  # type: ignore[abstract]
    (start,) = addresses_of([tile], shared=True, written=[True], transforms=(swizzle,))
    return DeviceBuffer((math.prod(tile.shape),), tile.dtype, VECTOR_BYTES, start, "shared", tile)


def count_up(counter: Any, slot: Any, first: int, twin: jax.Array) -> None:
    """Add 1 to ``counter[0]``, which all blocks share, and put ``first`` plus its old value into ``slot[0]``.

    The interpreter runs the blocks one after another, and gives ``twin``.
    """
    if interpreting():
        slot[0] = twin
        return

    def text(counter: list[str], slot: list[str], on: list[str]) -> str:
        count = f".reg .b32 old; @{on[0]} atom.relaxed.gpu.global.add.u32 old, [{counter[0]}], 1;"
        return f"{count} add.u32 old, old, {first}; @{on[0]} st.shared.b32 [{slot[0]}], old;"

    addresses: Any = global_buffer(counter, written=True), shared_buffer(slot)
    inline_ptx(text, [*(x.start for x in addresses), thread_index() == 0])
