"""Vectors from any position, and to any, against NumPy's slices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from apitensor.pallas.gpu.grid import InPlace
from apitensor.pallas.gpu.ptx.launch import launch
from apitensor.pallas.gpu.ptx.registers import strided_iota
from apitensor.pallas.gpu.ptx.unaligned_vectors import start_load, store_unaligned
from apitensor.pallas.gpu.reductions import warp_sum

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(
    ("dtype", "length"), [("bool", 16), ("int8", 4), ("bfloat16", 8), ("float16", 2), ("float32", 4), ("float64", 2)]
)
def test_vectors_move_from_any_position_to_any_other(dtype, length):
    def kernel(block, x, numbers, out):
        source, target, count = (numbers.load(i) for i in range(3))
        at = (
            strided_iota(256) - (strided_iota(256) >> 5)
        ) * length  # The last thread of a warp repeats the first of the next.
        values = start_load(x, source + at, length, mask=None, part=(0, jnp.clip(count - at, 0, length)), shift=None)()
        store_unaligned(out, target + at, values, mask=strided_iota(256) & 31 < 31, ends=(at == 0, count - at))

    rng, size = np.random.default_rng(0), 200 * length + 1
    x, before = rng.integers(0, 2 if dtype == "bool" else 120, (2, size)).astype(jnp.dtype(dtype))
    with jax.enable_x64(dtype == "float64"):
        run = jax.jit(lambda x, numbers, out: launch("test", kernel, [x, numbers], InPlace(out), blocks=1))
        for source, target in [(0, 0), (size - 1, size - 1), *rng.integers(0, 3 * length, (12, 2))]:
            count, expected = size - max(source, target), before.copy()
            expected[target : target + count] = x[source : source + count]
            np.testing.assert_array_equal(run(x, np.array([source, target, count], np.int32), before), expected)


@pytest.mark.parametrize(("dtype", "threads"), [("float32", 32), ("float64", 4)])
def test_adjacent_lanes_add_up_their_vectors(dtype, threads):
    def kernel(block, x, out):
        out.store(strided_iota(256), value=warp_sum(x.load(strided_iota(256), 0, length=2), threads))

    x = np.random.default_rng(0).integers(0, 99, (256, 2)).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        result = jax.jit(lambda x: launch("test", kernel, [x], x[:, 0], blocks=1))(x)
    np.testing.assert_array_equal(result, x.reshape(-1, 2 * threads).sum(1).repeat(threads))
