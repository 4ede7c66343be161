"""optax and equinox take `Array` parameters and give them back."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import apitensor as xp


@pytest.mark.parametrize("transform", [lambda step: step, jax.jit], ids=["eager", "jit"])
def test_an_optax_step_updates_array_parameters(transform):
    optimiser = optax.chain(optax.clip_by_global_norm(100.0), optax.adamw(0.1, eps=0, weight_decay=0.5))

    def step(params, state):
        updates, state = optimiser.update(xp.grad(lambda p: xp.sum(p["w"] ** 2))(params), state, params)
        return optax.apply_updates(params, updates), state

    start = np.array([1.0, -2.0])
    params = {"w": xp.asarray(start)}
    updated, _ = transform(step)(params, optimiser.init(params))
    assert isinstance(updated["w"], xp.Array)
    np.testing.assert_allclose(
        updated["w"], start - 0.1 * (np.sign(start) + 0.5 * start), rtol=1e-12
    )  # Adam's first step


def test_an_equinox_layer_runs_and_differentiates_on_array_parameters():
    layer = jax.tree.map(xp.asarray, eqx.nn.Linear(3, 2, key=jax.random.key(0)))
    x = np.arange(3.0)
    assert isinstance(layer.weight, xp.Array)
    y = eqx.filter_jit(layer)(xp.asarray(x))
    assert isinstance(y, xp.Array)
    np.testing.assert_allclose(y, np.asarray(layer.weight) @ x + np.asarray(layer.bias), rtol=1e-12)
    gradient = xp.grad(lambda layer: xp.sum(layer(xp.asarray(x))))(layer)
    assert isinstance(gradient.weight, xp.Array)
    assert gradient.weight.tolist() == [x.tolist()] * 2


def test_a_flax_convolution_runs_and_differentiates_on_arrays():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    mask = xp.ones((3, 1, 1), "float32")
    layer = jax.tree.map(xp.asarray, nnx.Conv(1, 1, (3,), padding="VALID", mask=mask, rngs=nnx.Rngs(0)))
    x = np.arange(6.0, dtype="float32")
    expected = np.correlate(x, np.asarray(layer.kernel[...]).ravel())
    for call in (lambda layer, x: layer(x), nnx.jit(lambda layer, x: layer(x))):
        np.testing.assert_allclose(call(layer, xp.asarray(x).reshape(1, 6, 1)).ravel(), expected, rtol=1e-6)
    gradient = xp.grad(lambda layer: layer(xp.asarray(x).reshape(1, 6, 1)).sum())(layer)
    assert gradient.kernel[...].ravel().tolist() == [6, 10, 14]
