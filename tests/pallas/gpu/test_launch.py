"""What `launch` gives a kernel in plain Pallas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import apitensor as xp
from apitensor._compat import INTERPRETS_PLAIN_PALLAS
from apitensor.pallas.gpu.grid import InPlace
from apitensor.pallas.gpu.launch import WARPGROUP, launch
from tests.support import ON_GPU, kernels_in, lower_for_cuda

pytestmark = pytest.mark.kernels

X = np.arange(2 * 3 * 256, dtype=np.float32).reshape(2, 3, 256)


def add_in_place(total, x, *, waits=True):
    """One warpgroup of each block hands 128 elements to the other."""

    def kernel(block, x, total, handed, is_there):
        own = pl.ds(block * 128, 128)

        @pl.when(lax.axis_index(WARPGROUP) == 0)
        def _():
            handed[...] = x[own]
            plgpu.barrier_arrive(is_there)

        @pl.when(lax.axis_index(WARPGROUP) == 1)
        def _():
            if waits:
                plgpu.barrier_wait(is_there)
            total[own] += handed[...]

    scratch = [plgpu.SMEM((128,), jnp.float32), plgpu.Barrier()]
    return launch("add", kernel, [x], InPlace(total), blocks=2, scratch=scratch, warpgroups=2)


NESTED = jax.vmap(jax.vmap(add_in_place, (0, None)), (None, 0))


@pytest.mark.skipif(not (ON_GPU or INTERPRETS_PLAIN_PALLAS), reason="this JAX cannot interpret plain Pallas")
def test_warpgroups_work_together_under_a_nest_of_vmaps():
    np.testing.assert_array_equal(jax.jit(NESTED)(X[0], X[:, 0]), X[0] + X[:, :1])


def test_a_nest_of_vmaps_is_one_guarded_launch_in_place():
    with xp.implementation("pallas"):
        text = lower_for_cuda(NESTED, X[0], X[:, 0])
    assert kernels_in(text) == ["add"]
    assert text.count("stablehlo.output_operand_alias<") == 1
    assert text.count("stablehlo.optimization_barrier") == 3


@pytest.mark.skipif(not INTERPRETS_PLAIN_PALLAS, reason="this JAX cannot interpret plain Pallas")
def test_the_interpreter_finds_a_race_and_then_goes_on():
    with xp.implementation("interpret"):
        with pytest.raises(Exception, match="RACE DETECTED"):
            jax.jit(lambda x: add_in_place(x, x, waits=False))(X[0, 0]).block_until_ready()
        np.testing.assert_array_equal(jax.jit(add_in_place)(X[0, 0], X[0, 1]), X[0, 0] + X[0, 1])
