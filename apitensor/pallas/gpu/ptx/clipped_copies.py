"""Copies of tiles that may pass the end of a matrix, for GPUs that are not given TMA.

The gap in Pallas: its cp.async checks no bounds and exists only before capability 9.0, and its stores take no mask.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from apitensor._arithmetic import div_rem
from apitensor.pallas.gpu.ptx.barriers import commit_copies, sync_threads, wait_for_copies
from apitensor.pallas.gpu.ptx.ref_buffers import global_buffer, swizzled_buffer
from apitensor.pallas.gpu.ptx.registers import VECTOR_BYTES, column_iota, row_iota, strided_iota, where

__all__ = ["commit_copies", "wait_for_copies"]


def start_load(tile: Any, matrix: Any, row: jax.Array, column: jax.Array) -> None:
    """Into a swizzled ``[strips, rows, columns]`` of shared memory, once every thread has finished reading that."""
    (strips, rows, columns), length = tile.shape, VECTOR_BYTES // tile.dtype.itemsize
    target, source, vectors = swizzled_buffer(tile), global_buffer(matrix), strided_iota(rows * columns // length)
    own_row, own_vector = div_rem(vectors, columns // length)
    swizzled = vectors ^ (vectors >> 3 & (columns // length - 1))
    count = where(row + own_row < len(source), length, 0)
    sync_threads()
    for strip in range(strips):
        index = row + own_row, column + own_vector * length + strip * columns
        target.copy(swizzled * length + strip * rows * columns, source, *index, count=count, length=length)


def store(values: jax.Array, matrix: Any, row: jax.Array, column: jax.Array) -> None:
    """From an accumulator's registers."""
    target, rows = global_buffer(matrix, written=True), row + row_iota(values.shape)
    target.store(rows, column + column_iota(values.shape), value=values, mask=rows < len(target), length=2)


def as_mma_left(x: jax.Array) -> jax.Array:
    """Pallas has no cast from mma's result to its left side, though a thread holds the same elements of both."""
    layout = plgpu.Layout.MMA_LHS(x.dtype)

    def relabel(_: Any, x: Any) -> Any:
        registers = x.registers.reshape(layout.to_mgpu().registers_shape(x.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout.to_mgpu(), _is_signed=None)

    result = plgpu.ShapeDtypeStruct(x.shape, jnp.dtype(x.dtype), layout=layout)
    return plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=result)(relabel)(x)
