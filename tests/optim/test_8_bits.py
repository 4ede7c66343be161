"""Moments of 8 bits: their codes, their size, and that they neither stall nor blow up."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import apitensor as xp
from apitensor import optim
from tests.optim.reference import assert_trees_close, by_step, by_update, random_tree, run

GAP = 2 ** (1 / 8) - 1  # between two codes, relative to the first


def decoded(state, name):
    """A moment in float64, as docs/saving.md defines it."""

    def leaf(codes, scales):
        if scales is None:
            return np.asarray(codes, np.float64)
        c, s = np.asarray(codes, int).ravel(), np.repeat(np.asarray(scales, int).ravel(), 32)[: codes.size]
        sign, c, octaves = (1, c, 31) if name == "nu" else (1 - 2 * (c // 128), c % 128, 15)
        return np.where(s == 255, np.nan, sign * (2 ** (c / 8) - 1) * 2.0 ** (s - 127 - octaves)).reshape(codes.shape)

    return jax.tree.map(leaf, getattr(state, name), getattr(state, f"{name}_scales"))


def distance(actual, expected):
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(np.asarray(expected, np.float64))


def test_adamw_keeps_2_1_bytes_for_a_parameter_and_small_leaves_keep_32_bits():
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(4096,), (50257, 768), (3, 3, 101, 7), (4095,)]]
    state = jax.eval_shape(optim.adamw(0.1, moment_bits=8).init, params)
    assert [(x.shape, x.dtype) for x in state.mu] == [
        (x.shape, "uint8" if x.size > 4095 else "float32") for x in params
    ]
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) < 2.07 * sum(x.size for x in params)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_step_is_exact_on_the_stored_moments_and_stores_a_neighbouring_code(dtype, path):
    shapes = [(4099,), (67, 65), (129, 48), (5,)] if dtype == "float32" else [(64, 64), (130, 48)]
    decays = [i % 2 for i in range(len(shapes))]
    opt = optim.adamw(0.5, b1=0.5, b2=0.75, eps=1e-30, weight_decay=0.25, mask=decays, moment_bits=8)
    params = jax.device_put(random_tree(shapes, dtype=jnp.dtype(dtype)))
    state, step = opt.init(params), jax.jit(opt.step, donate_argnums=(0, 2))
    for count in (1, 2, 3):
        # Each block has a size of its own, from 1e-12 to 1e12.
        sizes = [10.0 ** (np.arange(x.size) // 32 * 7 % 25 - 12).reshape(x.shape) for x in params]
        grads = [(g * size).astype(np.float32) for g, size in zip(random_tree(shapes, count), sizes, strict=True)]
        before = zip(exact(params, state), grads, decoded(state, "mu"), decoded(state, "nu"), sizes, strict=True)
        params, state = step(params, grads, state)
        after = zip(exact(params, state), decoded(state, "mu"), decoded(state, "nu"), strict=True)
        for (x, g, mu, nu, size), (new, new_mu, new_nu), decay in zip(before, after, decays, strict=True):
            mu, nu = 0.5 * mu + 0.5 * g, 0.75 * nu + 0.25 * g.astype(float) ** 2
            direction = mu / (1 - 0.5**count) / np.sqrt(nu / (1 - 0.75**count))
            np.testing.assert_allclose(new, x - 0.5 * (direction + 0.25 * decay * x), atol=1e-5, rtol=1e-5)
            np.testing.assert_allclose(new_mu / size, mu / size, rtol=1.01 * GAP, atol=4 * GAP * 2**-15)
            np.testing.assert_allclose(new_nu / size**2, nu / size**2, rtol=1.01 * GAP, atol=16 * GAP * 2**-31)


def exact(params, state):
    return [
        np.asarray(x, float) + (np.asarray(state.residual[i]) if state.residual else 0) for i, x in enumerate(params)
    ]


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("sgd", {"momentum": 0.9, "nesterov": True}),
        ("rmsprop", {"eps_in_sqrt": True, "initial_scale": 0.3}),
        ("rmsprop", {"eps_in_sqrt": True, "centered": True, "momentum": 0.5, "decay": 0.99}),
        ("adam", {}),
        ("lion", {}),
    ],
)
def test_200_steps_stay_close_to_optax(rule, options):
    start = np.zeros(4096, np.float32)
    grads = random_tree((4096,), steps=(200,)) + random_tree((4096,), seed=1)
    actual, _ = run(by_step, getattr(optim, rule)(0.01, **options, moment_bits=8), start, grads)
    expected, _ = run(by_update, getattr(optax, rule)(0.01, **options), start, grads)
    assert distance(actual, expected) < GAP / 2
    assert np.vdot(actual, expected) / np.vdot(expected, expected) == pytest.approx(1, abs=0.01)  # no bias


def test_a_slow_moment_neither_stalls_nor_drifts():
    """A step moves nu by a hundredth of a code. The first element of each block holds its scale still."""
    opt, g = optim.adam(0.0, b1=0.99, moment_bits=8), np.random.default_rng(0).uniform(0.1, 1, 4096).astype("float32")
    is_first = np.arange(4096) % 32 == 0

    @jax.jit
    def follow(factors):
        return lax.scan(
            lambda state, x: (opt.step(g, jnp.where(is_first, 4, x * g), state)[1], None), opt.init(g), factors
        )

    for after in (0, 3):
        factors = np.float32([1] * 1000 + [after] * 2000)
        state, _ = follow(factors)
        nu = np.sum(0.001 * 0.999 ** np.arange(3000)[::-1] * factors**2) * g**2
        ratios = (decoded(state, "nu") / nu)[~is_first]
        assert ratios.mean() == pytest.approx(1, abs=0.03)
        assert np.abs(np.log2(ratios)).max() < 0.5  # four codes
        np.testing.assert_allclose(decoded(state, "mu")[~is_first], after * g[~is_first], rtol=3 * GAP, atol=1e-4)


def test_embedding_rows_with_rare_large_gradients_do_not_blow_up():
    """Eight rows share a scale, and a rare gradient is up to a million times its neighbours'."""
    rng, steps = np.random.default_rng(0), 300
    sizes = np.where(np.arange(1024) % 8 == 0, 10.0 ** rng.integers(0, 4, 1024), 1e-3)[:, None]
    is_seen = rng.random((steps, 1024, 1)) < np.where(sizes >= 1, 0.01, 0.3)
    grads, start = (is_seen * sizes * rng.standard_normal((steps, 1024, 4))).astype("float32"), jnp.zeros((1024, 4))

    def updates(opt):
        return np.asarray(lax.scan(lambda state, g: opt.update(g, state)[::-1], opt.init(start), grads)[1])

    actual, expected = updates(optim.adam(1.0, moment_bits=8)), updates(optax.adam(1.0))
    assert np.abs(actual).max() < 1.25 * np.abs(expected).max()
    assert distance(actual[:, ::8].sum(0), expected[:, ::8].sum(0)) < 0.05


def test_a_gradient_that_is_not_finite_is_skipped_or_else_spoils_only_its_block():
    x = np.ones(4100, np.float32)
    bad = np.where(np.arange(4100) == 33, np.inf, x)
    opt = optim.adam(0.1, moment_bits=8, skip_nonfinite=True)
    params, before = opt.step(x, x, opt.init(x))
    after, state = opt.step(params, bad, before)
    assert_trees_close((after, state[3:]), (params, before[3:]), 0)
    opt = optim.adam(0.1, moment_bits=8)
    state = opt.step(x, bad, opt.init(x))[1]
    assert np.flatnonzero(np.isnan(opt.step(x, x, state)[0])).tolist() == list(range(32, 64))


@pytest.mark.parametrize(
    ("name", "options"), [("adam", {"skip_nonfinite": True}), ("rmsprop", {"centered": True}), ("rmsprop", {})]
)
def test_a_gradient_whose_square_overflows_spoils_nothing(name, options, path):
    grads = random_tree((4096,), steps=(6,))
    grads[2, [33, 70]] = 1e21, -3e38
    params, state = run(by_step, getattr(optim, name)(0.1, moment_bits=8, **options), np.zeros(4096, "float32"), grads)
    with jax.enable_x64(True):
        theirs = optax.adam(0.1) if name == "adam" else optax.rmsprop(0.1, eps_in_sqrt=False, **options)
        expected, _ = run(by_update, theirs, np.zeros(4096), grads.astype(np.float64))
    assert state.skipped == 0
    assert np.abs(params).max() < 1.25 * np.abs(expected).max()
    np.testing.assert_allclose(np.asarray(params)[[33, 70]], np.asarray(expected)[[33, 70]], atol=0.03)


def test_packed_and_mapped_parameters_get_the_same_steps():
    opt, shapes = optim.lion(0.1, weight_decay=0.5, mask=[True, False], moment_bits=8), [(64, 64), (4099,)]
    params, grads = random_tree(shapes, steps=(2,)), random_tree(shapes, seed=1, steps=(2, 3))
    mapped, _ = jax.vmap(lambda params, grads: run(by_step, opt, params, grads))(params, grads)
    params, grads, expected = jax.tree.map(lambda x: x[1], (params, grads, mapped))
    assert_trees_close(run(by_step, opt, optim.pack(params), jax.vmap(optim.pack)(grads))[0].unpack(), expected)


@pytest.mark.parametrize("form", [lambda x: x, optim.pack], ids=["plain", "packed"])
def test_resumed_training_gives_the_same_bits(tmp_path, form):
    def tree(seed):
        w, half, small = random_tree([(67, 65), (64, 64), (3,)], seed)
        return form({"w": xp.asarray(w), "half": jnp.asarray(half, "bfloat16"), "small": jnp.asarray(small)})

    opt = optim.adamw(0.1, moment_bits=8)
    step = jax.jit(opt.step)
    params, state = step(tree(0), tree(1), opt.init(tree(0)))
    xp.save(tmp_path / "run", (params, state))
    for like in (None, (params, opt.init(params))):
        loaded_params, loaded = xp.load(tmp_path / "run", like=like)
        assert_trees_close(step(loaded_params, tree(2), loaded), step(params, tree(2), state), 0)
    with pytest.raises(ValueError, match="does not fit like"):
        xp.load(tmp_path / "run", like=(params, optim.adamw(0.1).init(params)))


def test_a_state_of_the_other_width_is_refused():
    x, (narrow, wide) = np.ones(4096, np.float32), (optim.lion(0.1, moment_bits=bits) for bits in (8, 32))
    for opt, other in ((narrow, wide), (wide, narrow)):
        with pytest.raises(ValueError, match=r"state holds mu, .*; this optimiser needs mu, "):
            opt.step(x, x, other.init(x))
