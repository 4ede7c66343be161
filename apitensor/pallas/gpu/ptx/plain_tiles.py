"""Operations on a tile of a kernel in plain Pallas: a swizzled ref ``[strips, rows, 128 bytes]``.

Pallas cannot scatter into one, and cannot read packed words as int8. Its wgmma always adds to the accumulator, and
clearing that first takes 4% of the time where the summed axis is short.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from apitensor._descriptions.codes import unpack
from apitensor.pallas.gpu.devices import interpreting
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.ptx.assembly import THREADS, inline_ptx
from apitensor.pallas.gpu.ptx.mma import wgmma
from apitensor.pallas.gpu.ptx.ref_buffers import shared_buffer, swizzled_buffer
from apitensor.pallas.gpu.ptx.registers import strided_grid, strided_iota
from apitensor.pallas.gpu.ptx.tiles import Tiles

STRIP = 64  # columns of 16-bit floats, which all but `new_product` need
_LENGTH = 8  # of a vector
_ROWS_AT_ONCE = THREADS * _LENGTH // STRIP
# For each dtype: its name in PTX, and the bits of two floats whose last place is 1.
_PAIRS = {"bfloat16": ("bf16x2", 0x43004300), "float16": ("f16x2", 0x64006400)}


def _as_tiles(tile: Any) -> Tiles:
    strips, rows, columns = tile.shape
    return Tiles(swizzled_buffer(tile), None, 1, rows, strips * columns)


def new_product(left: Any, right: Any, depth: int, overlap: Callable[[], None]) -> jax.Array:
    """``left @ right.T``. Both have zeros after their first ``depth`` columns. ``overlap`` runs meanwhile."""
    if interpreting():
        overlap()
        return jnp.einsum("sik,sjk->ij", left[...], right[...], preferred_element_type=jnp.float32)
    return wgmma(_as_tiles(left)[0].cut_to(depth), _as_tiles(right)[0].cut_to(depth).T, None, overlap)


def clear(tile: Any) -> None:
    if interpreting():
        tile[...] = jnp.zeros(tile.shape, tile.dtype)
        return
    memory = _as_tiles(tile).memory
    memory.store(strided_iota(len(memory) // _LENGTH) * _LENGTH, value=0, length=_LENGTH)


def scatter(tile: Any, row: jax.Array, column: jax.Array, value: Any) -> None:
    """Into a tile of one strip. Rows outside it are dropped."""
    is_inside = row.astype(jnp.uint32) < tile.shape[1]
    if interpreting():
        row = jnp.where(is_inside, row, tile.shape[1])
        tile[...] = tile[...].at[0, row, column].set(jnp.asarray(value, tile.dtype), mode="drop")
        return
    tiles = _as_tiles(tile)
    tiles.memory.store(tiles.position(0, row, column), value=value, mask=is_inside)


def decode_bytes(tile: Any, words: Any) -> None:
    """Fill the tile from a ref of 8-bit codes in shared memory, ``[rows, words]``. That is exact."""
    strips, rows = tile.shape[:2]
    if interpreting():
        tile[...] = lax.reshape(unpack(words[...], 8), (rows, strips, STRIP)).swapaxes(0, 1).astype(tile.dtype)
        return
    kind, ones = _PAIRS[tile.dtype.name]

    def text(pairs: list[str], words: list[str]) -> str:
        # A code is its low seven bits less its top bit. Both become floats by landing in a mantissa.
        lines = [".reg .b32 two, low, top;"]
        for number, pair in enumerate(pairs):
            lines.append(f"prmt.b32 two, {words[number // 2]}, 0, {0x4342 if number % 2 else 0x4140};")
            lines.append(f"lop3.b32 low, two, 0x007F007F, {ones}, 0xEA; lop3.b32 top, two, 0x00800080, {ones}, 0xEA;")
            lines.append(f"sub.{kind} {pair}, low, top;")
        return " ".join(lines)

    tiles, source, (row, vector) = _as_tiles(tile), shared_buffer(words), strided_grid(_ROWS_AT_ONCE, STRIP // _LENGTH)
    result, place = Shape((1, THREADS, _LENGTH), tile.dtype), tiles.position(0, row, vector * _LENGTH)

    @pl.loop(0, rows // _ROWS_AT_ONCE, unroll=True)
    def _(step: jax.Array) -> None:
        top = step * _ROWS_AT_ONCE
        loaded = [source.load(top + row, 2 * vector + strip * STRIP // 4, length=2) for strip in range(strips)]
        for strip, codes in enumerate(loaded):
            (values,) = inline_ptx(text, [codes], [result], pure=True)
            tiles.memory.store(place + (strip * rows + top) * STRIP, value=values, length=_LENGTH)
