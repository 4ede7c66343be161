"""Matmuls of one warpgroup on `Tile`s, summed in float32: by wgmma on Hopper, and by mma elsewhere.

Each takes a function ``overlap``, which Hopper runs while it multiplies, and gives that function's result too.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from apitensor.pallas.gpu.devices import current_gpu
from apitensor.pallas.gpu.plain.tiles import Tile, full
from apitensor.pallas.gpu.ptx.clipped_copies import as_mma_left


def matmul_transposed(left: Tile, right: Tile, overlap: Callable[[], Any] = tuple) -> tuple[jax.Array, Any]:
    """``left @ right.T``."""
    shape, dtype = (left.tiled.shape[1], right.tiled.shape[1]), left.tiled.dtype
    pairs = [(a, b.transpose((1, 0))) for a, b in zip(left.strips, right.strips, strict=True)]

    def by_wgmma(acc: Any) -> tuple[jax.Array, Any]:
        for a, b in pairs:
            plgpu.wgmma(acc, a, b)
        overlapped = overlap()
        return acc[...], overlapped

    if current_gpu().is_hopper:
        return pl.run_scoped(by_wgmma, plgpu.ACC(shape, jnp.float32))
    overlapped, acc = overlap(), full(shape, 0)
    for a, b in pairs:
        acc = plgpu.mma(acc, plgpu.load(a, layout=plgpu.Layout.MMA_LHS(dtype)), _mma_right(b))
    return acc, overlapped


def accumulate(acc: jax.Array, left: jax.Array, right: Tile) -> jax.Array:
    """``acc + left @ right``. ``left`` is in registers, and is rounded to right's dtype."""
    left, width = left.astype(right.tiled.dtype), right.tiled.shape[2]
    parts = [(slice(number * width, (number + 1) * width), strip) for number, strip in enumerate(right.strips)]

    def by_wgmma(acc: Any) -> None:
        for columns, strip in parts:
            plgpu.wgmma(acc.at[:, columns] if len(parts) > 1 else acc, left, strip)

    if current_gpu().is_hopper:
        return pl.run_state(by_wgmma)(plgpu.ACC.init(acc))
    left = as_mma_left(left)
    return jnp.concatenate([plgpu.mma(acc[:, columns], left, _mma_right(strip)) for columns, strip in parts], axis=1)


def _mma_right(strip: Any) -> jax.Array:
    return plgpu.load(strip, layout=plgpu.Layout.MMA_RHS(strip.dtype))
