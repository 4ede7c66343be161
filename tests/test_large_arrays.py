"""Arrays of more than 2³¹ elements, whose positions overflow 32 bits."""

import jax
import jax.numpy as jnp
import pytest

import apitensor as xp
from apitensor import nn, slices
from apitensor.ragged import Ragged

pytestmark = [pytest.mark.gpu, pytest.mark.kernels]

ROWS, COLUMNS = 2**19 + 3, 2**12


@pytest.fixture
def x():
    """Row i holds i % 7, so the last three hold 2, 3 and 4."""
    with xp.implementation("pallas"):
        yield jax.jit(lambda: jnp.broadcast_to(jnp.arange(ROWS)[:, None] % 7, (ROWS, COLUMNS)).astype("int8"))()


def test_a_window_at_the_end(x):
    def add(x, start):
        window = slices.view(x)[slices.span(start, 2), 1:]
        return slices.add(window, slices.view(x)[1, :-1], out=window)[-3:]

    assert jax.jit(add)(x, ROWS - 2)[:, [0, 1, -1]].tolist() == [[2, 2, 2], [3, 4, 4], [4, 5, 5]]


def test_an_activation(x):
    result = jax.jit(lambda x: nn.relu(x, bias=jnp.full(COLUMNS, -3, "int8"))[-3:])(x)
    assert result[:, [0, -1]].tolist() == [[0, 0], [0, 0], [1, 1]]


def test_sequences(x):
    sums = jax.jit(lambda r: r.take([1, 0], capacity=ROWS).sum())(Ragged(x, [0, ROWS - 2, ROWS]))
    assert sums[:, [0, -1]].tolist() == [[3 + 4] * 2, [sum(i % 7 for i in range(ROWS - 2))] * 2]
