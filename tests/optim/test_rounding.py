"""Stochastic rounding, and `keep_small_updates`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import apitensor as xp
from apitensor import optim
from apitensor.optim import _step
from tests.sharding.support import COLUMNS, ROWS, run, with_several_devices
from tests.support import kernels_in, lower_for_cuda

SIZE = 20_011


def stepped(opt, params, grads, steps=1, state=None):
    def step(_, carry):
        return opt.step(carry[0], grads, carry[1])

    return jax.jit(lambda *carry: lax.fori_loop(0, steps, step, carry))(params, state or opt.init(params))


def updated(opt, params, gradient_of, steps):
    def step(_, carry):
        updates, state = opt.update(gradient_of(carry[0]), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return jax.jit(lambda *carry: lax.fori_loop(0, steps, step, carry))(params, opt.init(params))


def assert_share(hits, chance):
    """Within four standard deviations."""
    assert abs(np.mean(hits) - chance) <= 4 * np.sqrt(chance * (1 - chance) / np.size(hits))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_values_and_chances_of_stochastic_rounding(path, dtype):
    # Across a power of two, away from 0, and towards 0; in float16 the last is subnormal.
    starts, chances = np.array([1, -1.5, 2.0**-20]).astype(jnp.dtype(dtype)), [0.3, 0.02, 0.75]
    neighbours = np.nextafter(starts, np.array([0, -2, 0], starts.dtype))
    params = [jnp.full(SIZE, x) for x in starts]
    grads = [
        jnp.full(SIZE, (float(x) - float(to)) * chance)
        for x, to, chance in zip(starts, neighbours, chances, strict=True)
    ]
    results, state = stepped(optim.sgd(1.0, rounding="stochastic"), params, grads)
    assert state.residual is None
    for result, start, neighbour, chance in zip(map(np.asarray, results), starts, neighbours, chances, strict=True):
        assert np.all((result == start) | (result == neighbour))
        assert_share(result == neighbour, chance)


def test_exact_and_special_values_stay(path):
    x = jnp.array([0, 1, -3, np.inf, -np.inf, np.nan, jnp.finfo("bfloat16").max] * 50, "bfloat16")
    result, _ = stepped(optim.sgd(1.0, rounding="stochastic"), x, jnp.zeros(len(x)))
    np.testing.assert_array_equal(result.astype("float32"), x.astype("float32"))


def test_the_noise_is_independent_between_steps_seeds_leaves_and_neighbours():
    params, grads = [jnp.full(SIZE, 1.5, "bfloat16")] * 2, [jnp.full(SIZE, 2.0**-8)] * 2

    def coins(seed, count):
        opt = optim.sgd(1.0, rounding="stochastic", seed=seed)
        return np.array(opt.step(params, grads, opt.init(params)._replace(count=jnp.int32(count)))[0]) == 1.5

    first, other_leaf = coins(0, 0)
    for other in other_leaf, coins(0, 1)[0], coins(1, 0)[0], coins(2**32 - 1, 1)[0]:
        assert_share(first == other, 0.5)
    for distance in 1, 2, 8, 1024:
        assert abs(np.mean(first[distance:] == first[:-distance]) - 0.5) < 0.05


@pytest.mark.parametrize("as_update", [False, True])
def test_small_updates_add_up_on_average(as_update):
    opt, x = optim.adam(1e-3, rounding="stochastic"), jnp.ones(4096, "bfloat16")
    result, _ = updated(opt, x, jnp.ones_like, 100) if as_update else stepped(opt, x, x, 100)
    assert abs(np.asarray(result, float).mean() - 0.9) < 1e-3


def test_eight_bits_and_no_residual_are_2_06_bytes():
    state = optim.adamw(1e-3, moment_bits=8, rounding="stochastic").init(jnp.ones((512, 512), "bfloat16"))
    assert round(sum(x.nbytes for x in jax.tree.leaves(state)) / 512**2, 2) == 2.06


def test_a_run_resumes_bit_for_bit(tmp_path):
    opt, x = optim.adamw(1e-3, moment_bits=8, rounding="stochastic", seed=7), jnp.ones(4099, "bfloat16")
    xp.save(tmp_path / "run.safetensors", stepped(opt, x, x, 3))
    params, state = xp.load(tmp_path / "run.safetensors", like=(x, opt.init(x)))
    np.testing.assert_array_equal(stepped(opt, params, x, 3, state)[0], stepped(opt, x, x, 6)[0])


def _sharded_leaves():
    shapes = [(3 * ROWS, 5 * COLUMNS), (2, 16 * ROWS, 32 * COLUMNS), (7,), ()]
    return [jnp.full(shape, 1.5, "bfloat16") for shape in shapes], [
        P("rows", "columns"),
        P(None, "rows", "columns"),
        P(),
        P(),
    ]


@with_several_devices
@pytest.mark.parametrize(("mode", "bits"), [("explicit", 32), ("automatic", 8)])
def test_any_mesh_and_either_path_give_the_same_bits(path, mode, bits):
    opt = optim.sgd(2.0**-9, momentum=0.5, moment_bits=bits, rounding="stochastic")
    params, specs = _sharded_leaves()

    def step(params):
        return opt.step(params, params, opt.init(params))[0]

    actual, exchanges = run(mode, step, (params,), (specs,), specs)
    with xp.implementation("xla"):
        jax.tree.map(np.testing.assert_array_equal, actual, jax.jit(step)(params))
    assert not exchanges


@pytest.mark.every_case
@pytest.mark.parametrize("columns", [24, 5], ids=["whole vectors", "gaps inside vectors"])
def test_a_shard_gets_the_noise_of_its_places_on_one_device_too(path, columns, monkeypatch):
    opt, x = optim.sgd(2.0**-9, rounding="stochastic"), jnp.full((4, 60, 3 * columns), 1.5, "bfloat16")
    cuts, update_leaves = (slice(2, 4), slice(30, 60), slice(columns, 2 * columns)), _step.update_leaves
    with xp.implementation("xla"):
        expected = opt.step(x, x, opt.init(x))[0][cuts]

    def on_one_shard(rate, gradient, parameter, keys, *offsets, task):
        own = (along[cut] for along, cut in zip(offsets, cuts, strict=True))
        return update_leaves(rate, gradient[cuts], parameter[cuts], keys, *own, task=task)

    monkeypatch.setattr(_step, "update_leaves", on_one_shard)
    monkeypatch.setattr("apitensor.optim._optimizer.optimizer_step", _step.optimizer_step.__wrapped__)  # uncached
    np.testing.assert_array_equal(jax.jit(lambda x: opt.step(x, x, opt.init(x))[0])(x), expected)


@pytest.mark.kernels
def test_a_gpu_rounds_in_the_one_kernel():
    opt, (params, _) = optim.adamw(0.1, rounding="stochastic"), _sharded_leaves()
    assert kernels_in(lower_for_cuda(opt.step, params, params, opt.init(params))) == ["update"]


def test_the_rate_has_a_derivative_and_the_seed_can_be_mapped():
    def total(rate, seed):
        opt, x = optim.sgd(rate, rounding="stochastic", seed=seed), jnp.ones(64, "bfloat16")
        return opt.step(x, x, opt.init(x))[0].sum(dtype="float32")

    totals, slopes = jax.vmap(jax.value_and_grad(total), (None, 0))(0.001, jnp.arange(8))
    assert (len(set(totals.tolist())) > 1, slopes.tolist()) == (True, [-64] * 8)


@pytest.mark.parametrize("adam", [optax.adam, optim.adam])
def test_a_chain_that_ends_in_a_scale_is_exact(adam):
    opt = optim.keep_small_updates(optax.chain(adam(1e-3), optax.scale(0.5)))
    x, state = updated(opt, jnp.bfloat16(1), jnp.ones_like, 400)
    assert x == jnp.bfloat16(0.8)
    assert abs(float(x) + float(state.residual) - 0.8) < 1e-5


@pytest.mark.parametrize(
    "transformation",
    [
        optax.contrib.muon(1e-4, weight_decay=0.1),
        optax.adafactor(1e-4),
        optax.chain(optax.sgd(1e-4), optax.ema(0.9), optax.scale_by_schedule(optax.linear_schedule(1, 0.5, 50))),
    ],
    ids=["muon", "adafactor", "ema and schedule"],
)
def test_a_transformation_goes_where_it_would_in_float32(transformation):
    rng = np.random.default_rng(0)
    params = {"w": jnp.asarray(rng.normal(size=(6, 5)), "bfloat16"), "b": jnp.ones(5, "float16"), "c": jnp.ones(2)}
    grads = jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape), x.dtype), params)
    wide, wide_grads = jax.tree.map(lambda x: x.astype("float32"), (params, grads))
    expected, _ = updated(transformation, wide, lambda _: wide_grads, 50)
    actual, state = updated(optim.keep_small_updates(transformation), params, lambda _: grads, 50)
    for name, x in actual.items():
        assert (x.dtype, state.residual[name] is None) == (params[name].dtype, name == "c")
        exact = x.astype("float32") + (0 if name == "c" else state.residual[name])
        np.testing.assert_allclose(exact, expected[name], rtol=0, atol=1e-5)


def test_arrays_integers_and_extra_arguments_pass_through():
    opt, params = optim.keep_small_updates(optim.sgd(1.0)), [xp.ones(2, dtype=xp.float16), jnp.arange(2), None]
    updates, state = opt.update(params, opt.init(params), params, rate_factor=2.0**-13)
    assert isinstance(updates[0], xp.Array)
    assert (updates[0].tolist(), updates[1].tolist(), state.residual[0].tolist()) == ([0, 0], [0, 0], [-(2.0**-13)] * 2)


X, KEPT, NOISY = (
    jnp.ones(2, "bfloat16"),
    optim.keep_small_updates(optax.sgd(0.1)),
    optim.sgd(0.1, rounding="stochastic"),
)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: optim.adam(0.1, rounding="nearest"), ValueError, "rounding is 'nearest'"),
        (lambda: optim.lion(0.1, seed=0.5), TypeError, "seed is 0.5"),
        (lambda: optim.adagrad(0.1, seed=-1), ValueError, "seed is -1"),
        (lambda: NOISY.update(X, NOISY.init(X)), ValueError, "params is None"),
        (lambda: NOISY.step(X, X, optim.sgd(0.1).init(X)), ValueError, "state holds residual"),
        (lambda: optim.keep_small_updates(optax.sgd), TypeError, "transformation is of type function"),
        (lambda: KEPT.update(X, KEPT.init(X)), ValueError, "params is None"),
        (lambda: KEPT.update(X, KEPT.init(jnp.ones(2)), X), ValueError, "state.residual holds none"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
