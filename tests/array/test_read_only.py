"""An array that could not pass a write on refuses it, and never shows elements that are out of date."""

import jax
import numpy as np
import pytest

import apitensor as xp
from apitensor.ragged import Ragged


def test_a_write_into_the_offsets_of_a_ragged_raises():
    r = Ragged(xp.arange(5.0), [0, 2, 5])
    with pytest.raises(ValueError, match="offsets of a Ragged; make a new Ragged"):
        r.offsets[1] = 3
    offsets = r.offsets.copy()
    offsets[1] = 3
    assert (r.offsets.tolist(), Ragged(r.values, offsets).lengths.tolist()) == ([0, 2, 5], [3, 2])
    assert jax.jit(lambda r: r.offsets)(r).tolist() == [0, 2, 5]


@pytest.mark.parametrize("columns", [6, 5000])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_view_as_another_size_of_dtype_shows_later_writes(transform, columns):
    def program(x):
        pairs, of_a_window = x.view("complex64"), x[1:].view("uint8")[0].view("int16")
        x[1, 0] = -3
        before = of_a_window.copy()
        x[1, 1] = 7
        x *= 2
        return before, pairs + 1, pairs, of_a_window

    data = np.arange(3 * columns, dtype=np.float32).reshape(3, columns)
    for actual, expected in zip(transform(program)(xp.asarray(data)), program(data.copy()), strict=True):
        np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


def test_a_view_as_another_size_of_dtype_keeps_no_tracer():
    x = xp.zeros(2, dtype=xp.int16)
    bits = x.view("int8")
    x[0] = 1
    assert jax.jit(lambda: bits + 1)().tolist() == [2, 1, 1, 1]
    assert bits.tolist() == [1, 0, 0, 0]
