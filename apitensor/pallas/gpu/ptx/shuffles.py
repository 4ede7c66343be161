"""Warp shuffles, and the maximum and the prefix sums that take one instruction or a few.

Pallas reduces whole axes only. It has no shuffle, no reduction over one warp, and no prefix sum.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from apitensor.pallas.gpu.devices import interpreting
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.ptx.assembly import THREADS, inline_ptx
from apitensor.pallas.gpu.ptx.elementwise import convert
from apitensor.pallas.gpu.ptx.registers import WARP


def shuffle(values: jax.Array, mode: Literal["down", "bfly"], distance: int) -> jax.Array:
    """Each thread gets the vectors of lane ``own + distance`` ("down") or ``own ^ distance`` ("bfly") of its warp.

    A thread with no such partner keeps its own. Each thread must hold a whole number of 32-bit words.
    """
    if values.dtype == jnp.bool_:
        return convert(shuffle(convert(values, jnp.uint8), mode, distance), jnp.bool_)
    if interpreting():
        own = jnp.arange(THREADS)
        return values[:, own ^ distance if mode == "bfly" else own + distance * (own % WARP + distance < WARP)]

    def instruction(to: str, source: str) -> str:
        if values.dtype.itemsize < 8:
            return f"shfl.sync.{mode}.b32 {to}, {source}, {distance}, 31, -1;"
        halves = " ".join(f"shfl.sync.{mode}.b32 {half}, {half}, {distance}, 31, -1;" for half in ("low", "high"))
        return f"mov.b64 {{low, high}}, {source}; {halves} mov.b64 {to}, {{low, high}};"

    def text(out: list[str], words: list[str]) -> str:
        return " ".join([".reg .b32 low, high;", *map(instruction, out, words)])

    return inline_ptx(text, [values], [Shape(values.shape, values.dtype)])[0]


def warp_max(counts: jax.Array) -> jax.Array:
    """The largest int32 that this warp holds of a strided array, as a scalar.

    The twin gives the largest in the whole block. So use it where all warps agree, or as the bound of a masked loop.
    """
    if interpreting():
        return counts.max()

    def text(out: list[str], own: list[str]) -> str:
        steps = "".join(f"max.s32 {out[0]}, {out[0]}, {other}; " for other in own[1:])
        return f"mov.b32 {out[0]}, {own[0]}; {steps}redux.sync.max.s32 {out[0]}, {out[0]}, -1;"

    return inline_ptx(text, [counts], [Shape((), jnp.int32)])[0]


def thread_scan(values: jax.Array) -> jax.Array:
    """The inclusive prefix sum along the steps of a strided int32 array whose vectors have one element."""
    if interpreting():
        return lax.cumsum(values, axis=0)

    def text(sums: list[str], terms: list[str]) -> str:
        return " ".join(map("add.s32 {}, {}, {};".format, sums, terms, ["0", *sums]))

    return inline_ptx(text, [values], [Shape(values.shape, values.dtype)], pure=True)[0]


def warp_scan(values: jax.Array) -> jax.Array:
    """The inclusive prefix sum over the lanes of a warp, each of which holds one int32 or float32. It has no twin."""
    add = "add.f32" if values.dtype == jnp.float32 else "add.s32"

    def text(total: list[str], value: list[str]) -> str:
        step = "shfl.sync.up.b32 other|exists, {0}, {1}, 0, -1; @exists {2} {0}, {0}, other;"
        steps = " ".join(step.format(total[0], 1 << bit, add) for bit in range(5))
        return f".reg .b32 other; .reg .pred exists; mov.b32 {total[0]}, {value[0]}; {steps}"

    return inline_ptx(text, [values], [Shape(values.shape, values.dtype)])[0]
