"""Every family works with the defaults that JAX has announced: each flag that it marks as an upgrade is turned on."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

import apitensor as xp
from apitensor import nn, optim, ragged, slices
from tests.array.programs import PYTHON
from tests.support import kernels_in, lower_for_cuda, run_python

X = np.linspace(-2, 3, 24, dtype="float32").reshape(6, 4)


def upgrades():
    helps = {name: options.get("help", "") for name, (_, _, options) in jax.config.meta.items()}
    return [name for name, text in helps.items() if "will be enabled by default in future versions" in text]


def test_the_samples_pass_with_every_upgrade():
    """In a process of its own, since JAX reads some of the flags when a function is decorated."""
    assert "jax_remat3" in upgrades()
    # Only JAX 0.10 marks this one, and with it and `jax_scan3` cannot lower a scatter in a loop of its own.
    flags = {name.upper(): "1" for name in upgrades() if name != "jax_refs_to_pins"}
    run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "sample_of", UPGRADED="1", **flags)


upgraded = pytest.mark.skipif("UPGRADED" not in os.environ, reason="runs in the process that the first test starts")


def _written(x):
    x = xp.asarray(x).copy()
    x[1:] /= xp.sqrt(xp.hypot(x[:-1], 1))
    return jnp.asarray(x)


@jax.custom_vjp
def _doubled(x):
    return 2 * x


_doubled.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (2 * cotangent,))


def _rows(x):
    return ragged.Ragged(x, jnp.array([0, 2, 6]))


def _mixed(x):
    return nn.gelu(x) * jax.nn.relu(x) + jax.checkpoint(jnp.sin)(x) + x / 3 + xp.hypot(x, 1.0)


def _mixed_in_numpy(x):
    return x * scipy.special.ndtr(x) * np.maximum(x, 0) + np.sin(x) + x / 3 + np.hypot(x, 1)


SAMPLES = {
    "writes": (_written, lambda x: np.concatenate([x[:1], x[1:] / np.hypot(x[:-1], 1) ** 0.5])),
    "statistics": (lambda x: xp.std(x, axis=0) + xp.linalg.vector_norm(x), lambda x: x.std(0) + np.linalg.norm(x)),
    "gather": (lambda x: xp.take(x, np.array([1, 1, 4]), axis=0), lambda x: x[[1, 1, 4]]),
    "relu": (nn.relu, lambda x: np.maximum(x, 0)),
    "silu": (lambda x: nn.silu(x, bias=x[0]), lambda x: (x + x[0]) * scipy.special.expit(x + x[0])),
    "fuse": (nn.fuse(lambda x: _doubled(_mixed(x))), lambda x: 2 * _mixed_in_numpy(x)),
    "slices": (lambda x: slices.apply(_mixed, slices.view(x)[1:]), lambda x: _mixed_in_numpy(x[1:])),
    "segments": (
        lambda x: _rows(x).softmax().values,
        lambda x: np.concatenate([scipy.special.softmax(part, 0) for part in (x[:2], x[2:])]),
    ),
    "maxsim": (
        lambda x: ragged.maxsim(_rows(x), _rows(x * x), paired=True),
        lambda x: np.array([(part @ (part * part).T).max(1).sum() for part in (x[:2], x[2:])]),
    ),
    "match": (
        lambda x: ragged.match_matrix(_rows(x), jnp.eye(4)[:, None], _rows(x), size=20).values.sum(),
        lambda x: sum((part @ part.T).sum() for part in (x[:2], x[2:])),
    ),
}


@upgraded
@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_of_each_family_gives_its_value_and_gradient(name):
    function, reference = SAMPLES[name]
    wide, steps = X.astype(np.float64), 1e-6 * np.eye(X.size).reshape(-1, *X.shape)
    slopes = [(np.sum(reference(wide + step) ** 2) - np.sum(reference(wide - step) ** 2)) / 2e-6 for step in steps]

    with jax.default_matmul_precision("highest"):
        for value in (function(jnp.asarray(X)), jax.lax.map(function, jnp.asarray(X[None]))[0]):
            np.testing.assert_allclose(value, reference(wide), rtol=1e-4, atol=1e-6)
        # With `jax_scan3`, JAX itself can neither differentiate nor vmap a loop yet, and `ragged` runs loops.
        gradient = jax.jit(jax.grad(jax.checkpoint(lambda x: jnp.sum(function(x) ** 2))))(X)
    np.testing.assert_allclose(gradient.ravel(), slopes, rtol=1e-3, atol=1e-4)


@upgraded
def test_a_sample_of_a_compiled_program_agrees_with_numpy():
    def program(space, flow, x):
        @flow.loop(1, 4)
        def _(i):
            x[i] /= space.sqrt(space.hypot(x[i - 1], 1))

            @flow.when(x[i].sum() > 0)
            def _():
                x[x > 1] -= space.log(x[x > 1])

        @flow.loop_while(lambda: x.max() < 10)
        def _():
            x[1:] *= 2

    x, expected = xp.asarray(X), X.copy()
    xp.jit(lambda x: program(xp, xp, x))(x)
    program(np, PYTHON, expected)
    np.testing.assert_allclose(x, expected, rtol=1e-5)


@upgraded
def test_a_sample_of_the_optimisers_agrees_with_optax():
    ours, theirs = optim.adam(0.1, clip_norm=1.0), optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))
    np.testing.assert_allclose(*(jax.jit(x.update)(X, x.init(X))[0] for x in (ours, theirs)), rtol=1e-5)


@upgraded
@pytest.mark.kernels
def test_a_sample_of_the_kernels_is_lowered():
    opt, x = optim.adam(0.1, moment_bits=8, clip_norm=1.0), jnp.ones((6, 128), jnp.bfloat16)

    def step(x):
        names = ("relu", "fuse", "slices", "segments", "maxsim")
        gradient = jax.grad(lambda x: sum(jnp.sum(SAMPLES[name][0](x) ** 2) for name in names))(x)
        return opt.step(x, gradient, opt.init(x))

    with xp.implementation("pallas"):
        assert len(set(kernels_in(lower_for_cuda(step, x)))) >= 6


@upgraded
@pytest.mark.kernels
def test_a_sample_of_a_loop_with_a_carry_and_constant_bounds_is_lowered_in_a_kernel():
    wide = ragged.Ragged.from_lengths(jnp.ones((6, 512), jnp.bfloat16), [2, 4])  # Its rows come in pieces.
    with xp.implementation("pallas"):
        assert "maxsim" in kernels_in(lower_for_cuda(ragged.maxsim, wide, wide))
