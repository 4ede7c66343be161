"""Values that are known by hand: small updates, clipping, and gradients that are not finite."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from apitensor import optim
from tests.optim.reference import assert_trees_close, by_step, by_update, run


def once(opt, params, grads):
    return opt.step(params, grads, opt.init(params))


def test_maximize_climbs(path):
    assert once(optim.sgd(0.5, maximize=True), 1.0, 2.0)[0] == 2


def test_rmsprop_adds_eps_outside_the_root(path):
    assert float(once(optim.rmsprop(1.0, decay=0.99, eps=0.01), 0.0, 0.1)[0]) == pytest.approx(-5, rel=1e-6)


def test_a_variance_that_rounds_below_zero_gives_no_nan():
    grads = np.tile(np.linspace(0.1, 3, 32, dtype=np.float32), (60, 1))
    params, _ = run(by_step, optim.rmsprop(1e-3, decay=0.5, centered=True), np.zeros(32, np.float32), grads)
    assert np.isfinite(params).all()


@pytest.mark.parametrize("options", [{}, {"bias_correction": True, "eps": 0.1}, {"decay": 0.5, "momentum": 0.5}])
def test_a_variance_far_below_the_mean_square_is_not_lost(options, path):
    """The last columns pass into that state, out of it and back."""
    noise = np.random.default_rng(0).standard_normal((300, 8))
    noise[200:203, 4:] *= 1e4
    grads = np.float32(1e4 * (1 + 1e-4 * noise))
    options = {"decay": 0.9, "eps": 1e-8, "centered": True, "eps_in_sqrt": False} | options
    params, _ = run(by_step, optim.rmsprop(1e-3, **options), np.zeros(8, np.float32), grads)
    with jax.enable_x64(True):
        expected, _ = run(by_update, optax.rmsprop(1e-3, **options), np.zeros(8), grads.astype(np.float64))
    np.testing.assert_allclose(params, expected, rtol=3e-3)


def test_a_gradient_whose_square_overflows_gives_centred_rmsprop_no_nan():
    grads = np.float32([1, 1e21, 1, -3e38, 1, 1])
    assert np.isfinite(run(by_step, optim.rmsprop(1e-3, centered=True), np.float32(0), grads)[0])


@pytest.mark.parametrize("advance", [by_step, by_update])
def test_small_updates_of_bfloat16_add_up(advance, path):
    params, _ = run(advance, optim.adam(1e-3), np.ones((), jnp.bfloat16), np.ones(100, jnp.bfloat16))
    assert_trees_close(params, np.asarray(0.9, jnp.bfloat16), 0)


@pytest.mark.parametrize(("advance", "dtype"), [(by_step, "bfloat16"), (by_update, "float16")])
def test_weight_decay_of_16_bit_parameters_adds_up(advance, dtype, path):
    start = [np.array([1, 3e-5], jnp.dtype(dtype)), np.ones((), jnp.dtype(dtype))]  # 3e-5 is subnormal in float16
    grads = jax.tree.map(lambda x: np.zeros((1000, *x.shape), x.dtype), start)
    params, state = run(advance, optim.adamw(1e-3, weight_decay=0.1), start, grads)
    assert_trees_close(params, [(x.astype(float) * 0.9999**1000).astype(x.dtype) for x in start], 0)
    assert float(params[1]) == pytest.approx(0.905, abs=2e-3)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} == {"float32", "int32"}


@pytest.mark.parametrize("advance", [by_step, by_update])
def test_an_infinite_16_bit_parameter_stays_infinite(advance):
    params, _ = run(advance, optim.sgd(0.5), np.array([-np.inf, 1], jnp.bfloat16), np.ones((3, 2), jnp.bfloat16))
    assert params.tolist() == [-np.inf, -0.5]


@pytest.mark.parametrize(
    ("dtype", "unit", "limit"),
    [("float16", 100, 1), *(("float32", unit, 1) for unit in (1e20, 3e11, 6e37)), ("float32", 1e-25, 1e-30)],
)
def test_clipping_neither_overflows_nor_underflows(dtype, unit, limit, path):
    grads = np.array([3 * unit, 4 * unit], dtype)
    params, state = once(optim.sgd(1.0, clip_norm=limit, maximize=True), np.zeros(2, dtype), grads)
    np.testing.assert_allclose(params, np.array([0.6 * limit, 0.8 * limit], dtype), rtol=1e-6, strict=True)
    np.testing.assert_allclose(state.grad_norm, 5 * unit, rtol=1e-6)


@pytest.mark.parametrize(("gradient", "limit"), [(0, 1), (0, 0), (0.25, 1), (0.25, np.inf)])
def test_gradients_within_the_limit_are_left_alone(gradient, limit, path):
    opt = optim.sgd(1.0, clip_norm=limit, maximize=True)
    assert once(opt, np.zeros(2, np.float32), np.full(2, gradient, np.float32))[0].tolist() == [gradient] * 2


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_gradient_that_is_not_finite_shows_in_the_norm(bad, path):
    _, state = once(optim.sgd(1.0, clip_norm=1, maximize=True), np.zeros(2, np.float32), np.float32([1, bad]))
    np.testing.assert_equal(float(state.grad_norm), abs(bad))
    assert (state.count, state.skipped) == (1, 0)


def test_a_skipped_step_changes_nothing_but_its_counter(path):
    opt = optim.adamw(0.1, weight_decay=0.5, skip_nonfinite=True)
    params = [np.float32([1, 2]), np.array([3], jnp.bfloat16)]
    params, before = once(opt, params, params)
    state = before
    for skipped, bad in enumerate([np.inf, np.nan], start=1):
        after, state = opt.step(params, [np.float32([1, bad]), params[1]], state)
        assert_trees_close(
            (after, state._replace(skipped=0, grad_norm=0)), (params, before._replace(skipped=0, grad_norm=0)), 0
        )
        assert state.skipped == skipped
        np.testing.assert_equal(float(state.grad_norm), bad)
    assert_trees_close(opt.step(params, params, state)[0], opt.step(params, params, before)[0], 0)


def test_a_skipped_update_is_zero():
    opt = optim.lion(0.1, skip_nonfinite=True)
    updates, state = opt.update(np.float32([1, np.nan]), opt.init(np.ones(2, np.float32)), np.ones(2, np.float32))
    assert (updates.tolist(), state.count, state.skipped) == ([0, 0], 0, 1)


def test_there_is_no_norm_unless_it_is_needed():
    assert once(optim.sgd(0.5, maximize=True), 1.0, 2.0)[1].grad_norm is None


def test_what_rounding_left_out_does_not_outlive_its_parameter(path):
    opt, zero = optim.sgd(0.1), np.zeros((), jnp.bfloat16)
    params, state = once(opt, np.array(100, jnp.bfloat16), np.array(2, jnp.bfloat16))
    assert (params, state.residual) == (100, pytest.approx(-0.2))
    assert opt.step(zero, zero, state)[0] == 0


def test_an_update_of_16_bit_parameters_needs_them():
    opt, x = optim.adam(1e-3), np.ones(2, jnp.bfloat16)
    with pytest.raises(ValueError, match=r"params is None.*call update\(updates, state, params\)"):
        opt.update(x, opt.init(x))


def test_a_factor_on_the_rate_loses_nothing_in_16_bits_where_a_scale_afterwards_does():
    def with_a_factor(opt, params, grads, state):
        updates, state = opt.update(grads, state, params, rate_factor=0.25)
        return optax.apply_updates(params, updates), state

    x, grads, opt = np.ones((), jnp.bfloat16), np.ones(400, jnp.bfloat16), optim.adam(lambda count: 1e-3)
    for chained in (opt, optax.chain(optax.clip(2), optax.GradientTransformationExtraArgs(*opt))):
        assert run(with_a_factor, chained, x, grads)[0] == jnp.bfloat16(0.9)
    for factor, reached in ((0.25, 1), (0.75, 0.6)):  # as with the factors 0 and 1
        assert run(by_update, optax.chain(opt, optax.scale(factor)), x, grads)[0] == jnp.bfloat16(reached)
    assert opt.step(1.0, 3.0, opt.init(1.0), learning_rate=0.5, rate_factor=0.25)[0] == pytest.approx(0.875)
