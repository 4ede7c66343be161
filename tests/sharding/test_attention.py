"""Attention with its heads and its batches dealt out to devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from apitensor import ragged
from tests.ragged.attention_reference import Problem, in_float64
from tests.sharding.support import COLUMNS, MODES, ROWS, mesh_for, place, run
from tests.support import assert_close, kernels_in, lower_for_cuda

HEADS, BATCHES = P("rows", None, "columns"), P("rows")
SPECS = (HEADS, HEADS, HEADS, HEADS, BATCHES)


@jax.vmap
def with_gradients(q, k, v, cotangent, offsets):
    def attend(*arrays):
        return ragged.attention(*(ragged.Ragged(x, offsets) for x in arrays), precision="highest").values

    result, pull_back = jax.vjp(attend, q, k, v)
    return result, *pull_back(cotangent)


def stacked(dtype):
    problems = [Problem.draw(*[[n, 9 - n]] * 2, (2 * COLUMNS, COLUMNS), 16, dtype) for n in range(ROWS)]
    members = [(x.q, x.k, x.v, x.cotangent, x.key_offsets) for x in problems]
    return problems, jax.tree.map(lambda *x: jnp.stack(x), *members)


@pytest.mark.parametrize("mode", MODES)
def test_no_device_needs_another_ones_heads_or_batch(mode):
    problems, arguments = stacked("float32")
    results, exchanges = run(mode, with_gradients, arguments, SPECS, (HEADS,) * 4)
    for actual, *expected in zip(results, *map(in_float64, problems), strict=True):
        assert_close(actual, np.stack(expected), 1e-5)
    assert not exchanges


@pytest.mark.kernels
def test_each_device_launches_each_kernel_once():
    with jax.set_mesh(mesh_for("explicit")):
        text = lower_for_cuda(with_gradients, *place("explicit", stacked("bfloat16")[1], SPECS))
    assert kernels_in(text) == ["attention", "attention_query_gradient", "attention_key_gradient"]
