"""The matmul of two tiles: by wgmma on Hopper, by mma on other GPUs, or without tensor cores in exact float32."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._arithmetic import div_rem
from apitensor.pallas.gpu.devices import current_gpu, interpreting
from apitensor.pallas.gpu.ptx.mma import BYTE_PAIRS, acc_dtype, mma, paired_column, wgmma
from apitensor.pallas.gpu.ptx.registers import (
    MMA_N,
    broadcast_row,
    column_iota,
    full,
    reduce_rows,
    row_iota,
    split_columns,
    where,
)
from apitensor.pallas.gpu.ptx.tiles import Tile


def _is_exact(dtype: Any, precision: Any) -> bool:
    return dtype == jnp.float32 and lax.Precision.HIGHEST in (precision or ())


def uses_wgmma(dtype: Any, precision: Any) -> bool:
    """Whether `matmul` takes wgmma. In float32 it also needs its right side to be transposed."""
    return current_gpu().is_hopper and not _is_exact(dtype, precision)


def matmul(
    left: Any,
    right: Tile,
    acc: jax.Array | None = None,
    *,
    precision: Any = None,
    overlap: Callable[[], None] | None = None,
) -> jax.Array:
    """``acc + left @ right``, as a fragment. ``left`` is a `Tile`, or a fragment that is rounded to right's dtype.

    A ``right`` that is not transposed must be whole strips wide. One that is transposed meets a fragment's columns in
    the order of `paired_column`. Hopper runs ``overlap`` while it multiplies, and other GPUs run it first.
    """
    left = left if isinstance(left, Tile) else left.astype(right.dtype)
    is_float32 = right.dtype == jnp.float32
    if uses_wgmma(right.dtype, precision) and (right.is_transposed or not is_float32) and not interpreting():
        return wgmma(left, right, acc, overlap)
    if overlap is not None:
        overlap()
    if interpreting():
        if right.is_transposed and not isinstance(left, Tile):
            left = left[:, paired_column(np.arange(left.shape[1]), right.dtype)]
        rows, columns, dtype = left.read() if isinstance(left, Tile) else left, right.T.read(), acc_dtype(right.dtype)
        if right.dtype == BYTE_PAIRS:
            rows, columns = (lax.collapse(lax.bitcast_convert_type(x, jnp.int8), 1) for x in (rows, columns))
        result = jnp.matmul(rows.astype(dtype), columns.astype(dtype).T, precision="highest")
    elif _is_exact(right.dtype, precision):
        result = _without_tensor_cores(left, right)
    else:
        must_read = isinstance(left, Tile) and (left.is_transposed or (is_float32 and not right.is_transposed))
        return mma(left.read() if must_read else left, right, acc)
    return result if acc is None else acc + result


def _without_tensor_cores(left: Any, right: Tile) -> jax.Array:
    """A sum of outer products in float32, one for each k."""
    rows, columns = left.shape[0], right.shape[1]

    def add(factors: jax.Array, k: jax.Array, acc: jax.Array) -> jax.Array:
        row = right.tiles.memory.load(right.position(k, column_iota((columns,))))
        return acc + jnp.concatenate([factors] * (columns // MMA_N), axis=1) * broadcast_row(row, rows)

    def add_from_tile(k: jax.Array, acc: jax.Array) -> jax.Array:
        return add(left.tiles.memory.load(left.position(row_iota((rows, MMA_N)), k)), k, acc)

    def add_from_fragment(k: jax.Array, acc: jax.Array) -> jax.Array:
        number, within = div_rem(paired_column(k, right.dtype) if right.is_transposed else k, MMA_N)
        group, *others = split_columns(left, MMA_N)
        for index, other in enumerate(others, 1):
            group = jnp.where(number == index, other, group)
        return add(reduce_rows(jnp.sum, where(column_iota(group.shape) == within, group, 0)), k, acc)

    step = add_from_tile if isinstance(left, Tile) else add_from_fragment
    return lax.fori_loop(0, left.shape[1], step, full((rows, columns), 0, jnp.float32))
