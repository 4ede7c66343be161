"""Sums of many terms that XLA would add one at a time, in a dtype too narrow to go on growing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp

REPEATS = 3000  # In bfloat16 a sum of ones stops at 256, and in float16 at 2,048.


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "call",
    [
        "x[ids]",
        "x[:, 1:][ids, ids]",
        "xp.broadcast_to(x[0], (5, 2))[ids]",
        "xp.take(x, ids, axis=0)",
        "xp.take_along_axis(x, ids[:, None], axis=0)",
        "xp.repeat(x, np.array([REPEATS, 1, 0]), axis=0)",
    ],
)
def test_the_gradients_of_an_element_that_is_read_often_all_count(call, dtype):
    def read(space, x, ids):
        return eval(call, {"xp": space, "np": np, "x": x, "ids": ids, "REPEATS": REPEATS})

    places, ids = np.arange(6).reshape(3, 2), np.zeros(REPEATS, "int32")
    counts = np.bincount(read(np, places, ids).ravel(), minlength=6).reshape(3, 2)
    gradient = xp.grad(lambda x, ids: xp.sum(read(xp, x, ids), dtype=xp.float32))
    x, ids = xp.asarray(places, dtype=dtype), xp.asarray(ids)
    mapped = jax.jit(jax.vmap(gradient, (None, 0)))(x, ids[None])[0]
    for actual in (gradient(x, ids), mapped):
        np.testing.assert_array_equal(np.asarray(actual), counts.astype(jnp.dtype(dtype)), strict=True)


def test_the_gradients_of_padding_that_repeats_the_array_all_count():
    gradient = jax.grad(lambda x: xp.pad(x, (600, 0), "wrap").astype("float32").sum())
    assert gradient(jnp.ones(2, "bfloat16")).tolist() == np.full(2, 301).astype(jnp.bfloat16).tolist()


def test_a_narrow_gather_keeps_its_other_derivatives():
    x, ids = jnp.array([1, 2], "bfloat16"), jnp.array([1, 1, 0, 7])
    value, tangent = jax.jit(lambda ids: jax.jvp(lambda x: xp.take(x, ids), (x,), (x + 2,)))(ids)
    assert (np.isnan(value[3]), tangent.tolist()) == (True, [4, 4, 3, 0])
    assert jax.hessian(lambda x: (xp.take(x, ids[:3]) ** 2).sum())(x).tolist() == [[2, 0], [0, 4]]


def test_a_bin_of_millions_of_weights_keeps_its_digits():
    bins, weights = np.arange(4_000_001, dtype="int32") // 4_000_000, np.full(4_000_001, 0.1, "float32")
    expected = np.bincount(bins, weights).astype("float32")

    def count(weights):
        return xp.bincount(bins, weights)

    for actual in (count(weights), jax.jit(jax.vmap(count))(weights[None])[0], jax.jvp(count, [weights], [weights])[1]):
        np.testing.assert_array_equal(actual, expected, strict=True)
    gradient = jax.jit(jax.grad(lambda w: xp.bincount(np.int32([1, 0, 1]), w) @ jnp.array([2.0, 3.0])))
    assert gradient(jnp.ones(3)).tolist() == [3, 2, 3]


def test_the_mean_of_narrow_integers_that_cancel_is_exact():
    data = np.int16([32767] * 5000 + [1] + [-32767] * 5000)
    assert xp.mean(data).item() == pytest.approx(1 / len(data), rel=1e-6)
