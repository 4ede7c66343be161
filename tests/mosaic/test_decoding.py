"""Packed codes as floats, and the order in which threads hold things."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from apitensor.pallas.mosaic.decoding import decode, decoded_place
from apitensor.pallas.mosaic.launch import launch
from apitensor.pallas.mosaic.registers import column_numbers, lanes, rearranged, row_numbers

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("bits", [8, 4, 1])
def test_every_code_becomes_its_float(bits):
    words, count = np.random.default_rng(0).integers(-(2**31), 2**31, (512, 2), np.int32), 64 // bits

    def kernel(block, words, *results):
        loaded = words.load(lanes(512), 0, length=2)
        for out in results:
            out.store(lanes(512), 0, value=decode(loaded, bits, out.dtype), length=count)

    shapes = [jax.ShapeDtypeStruct((512, count), dtype) for dtype in (jnp.bfloat16, jnp.float16)]
    fields = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").reshape(512, count, bits).astype(int)
    codes = 1 - 2 * fields[..., 0] if bits == 1 else fields @ 2 ** np.arange(bits) - fields[..., -1] * 2**bits
    for result in jax.jit(lambda words: launch("test", kernel, [words], shapes, blocks=1))(words):
        np.testing.assert_array_equal(np.asarray(result, float), codes[:, decoded_place(np.arange(count), bits)])


def test_a_thread_holds_a_fragment_by_rows_of_64_strips_rows_and_neighbours():
    def kernel(block, out):
        places = row_numbers((128, 16)) * 16 + column_numbers((128, 16))
        out.store(lanes(), 0, value=rearranged(places, (1, 128, 16), np.arange(16)[::-1]), length=16)

    result = jax.jit(lambda: launch("test", kernel, [], jax.ShapeDtypeStruct((128, 16), jnp.int32), blocks=1))()
    warp, lane = np.divmod(np.arange(128)[:, None], 32)
    top, strip, lower, neighbour = np.unravel_index(np.arange(16)[::-1], (2, 2, 2, 2))
    rows, columns = 64 * top + 16 * warp + 8 * lower + lane // 4, 8 * strip + 2 * (lane % 4) + neighbour
    np.testing.assert_array_equal(result, rows * 16 + columns)
