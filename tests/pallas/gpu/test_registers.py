"""The order in which threads hold things."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from apitensor.pallas.gpu.ptx.launch import launch
from apitensor.pallas.gpu.ptx.registers import column_iota, permute_registers, row_iota, thread_index

pytestmark = pytest.mark.kernels


def test_a_thread_holds_a_fragment_in_the_order_of_wgmmas_accumulator():
    def kernel(block, out):
        places = row_iota((128, 16)) * 16 + column_iota((128, 16))
        out.store(thread_index(), 0, value=permute_registers(places, (1, 128, 16), np.arange(16)[::-1]), length=16)

    result = jax.jit(lambda: launch("test", kernel, [], jax.ShapeDtypeStruct((128, 16), jnp.int32), blocks=1))()
    warp, lane = np.divmod(np.arange(128)[:, None], 32)
    top, group, lower, right = np.unravel_index(np.arange(16)[::-1], (2, 2, 2, 2))
    rows, columns = 64 * top + 16 * warp + 8 * lower + lane // 4, 8 * group + 2 * (lane % 4) + right
    np.testing.assert_array_equal(result, rows * 16 + columns)
