"""Each family on sharded operands: right values, the operands' sharding, and no exchange but the sums that are due.

In the interpreter a kernel is a loop that the compiler cannot partition, so it would show a gather as a GPU would.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from scipy import special

import apitensor as xp
from apitensor import nn, optim, ragged, slices
from tests.sharding.support import (
    COLUMNS,
    DEVICES,
    MODES,
    ROWS,
    assert_sharded,
    collectives,
    mesh_for,
    place,
    run,
    with_several_devices,
)
from tests.support import assert_close, kernels_in, lower_for_cuda, not_interpreted

BOTH = P("rows", "columns")
in_every_mode = pytest.mark.parametrize("mode", MODES)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


@in_every_mode
def test_an_activation_and_its_gradients(path, mode):
    x, bias = normal(3 * ROWS, 5 * COLUMNS), normal(5 * COLUMNS)

    def function(x, bias):
        y, pull_back = jax.vjp(lambda x, bias: nn.tanh(x, bias=bias), x, bias)
        return y, *pull_back(x)

    (y, dx, dbias), exchanges = run(mode, function, (x, bias), (BOTH, P("columns")), (BOTH, BOTH, P("columns")))
    expected = np.tanh(x.astype(float) + bias)
    assert_close(y, expected, 1e-5)
    assert_close(dx, x * (1 - expected**2), 1e-5)
    assert_close(dbias, (x * (1 - expected**2)).sum(0), 1e-5)
    assert set(exchanges) <= {"all-reduce"}


def test_a_vmap_over_one_explicit_axis_of_an_array_that_another_cuts():
    x = normal(ROWS, 2 * COLUMNS)
    result, exchanges = run("explicit", jax.vmap(nn.relu), (x,), (BOTH,), BOTH)
    # On JAX 0.10.2 any shard_map gathers here.
    plain = jax.vmap(jax.shard_map(abs, in_specs=P("columns"), out_specs=P("columns")))
    assert (result.tolist(), exchanges) == (np.maximum(x, 0).tolist(), run("explicit", plain, (x,), (BOTH,), BOTH)[1])


@pytest.mark.parametrize("mode", MODES[:2])
def test_a_packed_gate_and_a_mean_across_shards(path, mode):
    x, target = normal(3 * ROWS, 6), normal(3 * ROWS, 3)
    loss, exchanges = run(mode, lambda x, y: nn.mse(nn.swiglu(x), y), (x, target), (P("rows"), P("rows")), P())
    gate, up = np.split(x.astype(float), 2, axis=1)
    assert_close(loss, ((gate / (1 + np.exp(-gate)) * up - target) ** 2).mean(0) / 2, 1e-5)
    assert set(exchanges) <= {"all-reduce"}


@in_every_mode
def test_windows_that_take_the_sharded_axes_whole(path, mode):
    a, scale, spec = normal(ROWS, 9, 3 * COLUMNS), normal(3 * COLUMNS), P("rows", None, "columns")

    def function(a, scale, start):
        def update(a):
            window = slices.view(a)
            return slices.multiply(window[:, 6:0:-2], scale, out=window[:, slices.span(start, 3)])

        updated, pull_back = jax.vjp(update, a)
        return updated, *pull_back(a)

    arguments = (a, scale, np.int32(7))
    (updated, gradient), exchanges = run(mode, function, arguments, (spec, P("columns"), P()), (spec, spec))
    expected, slope = a.copy(), a.copy()
    expected[:, 7:] = a[:, [6, 4]] * scale  # The third row falls outside.
    slope[:, 7:] = 0
    slope[:, [6, 4]] += a[:, 7:] * scale
    assert_close(updated, expected.astype(float), 1e-6)
    assert_close(gradient, slope.astype(float), 1e-6)
    assert not exchanges


@in_every_mode
def test_each_sequence_appends_to_its_own_shard_of_a_cache(path, mode):
    cache, token, position = normal(2 * ROWS, 5, 4), normal(2 * ROWS, 4), np.arange(2 * ROWS, dtype="int32") % 5
    append = jax.vmap(lambda cache, token, position: slices.copy(token, out=slices.view(cache)[position]))
    updated, exchanges = run(mode, append, (cache, token, position), (P("rows"),) * 3, P("rows"))
    cache[np.arange(len(cache)), position] = token
    np.testing.assert_array_equal(updated, cache)
    assert not exchanges


@with_several_devices
@pytest.mark.parametrize(
    "call", [nn.swiglu, lambda x: slices.copy(slices.view(x)[:, 1:])], ids=["packed axis", "cut axis"]
)
def test_an_explicit_axis_that_would_need_a_gather_is_refused(call):
    with pytest.raises(ValueError, match=r"sharded over \('columns',\) along axis 1, which this operation needs whole"):
        call(place("explicit", normal(ROWS, 4 * COLUMNS), BOTH))


def test_an_explicit_axis_of_one_device_cuts_nothing():
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("a",), axis_types=(jax.sharding.AxisType.Explicit,))
    x = jax.device_put(normal(1, 4), jax.NamedSharding(mesh, P("a")))
    filled = slices.fill(slices.view(x)[:, 1:], 0)
    np.testing.assert_array_equal(filled, normal(1, 4) * [1, 0, 0, 0])
    assert jax.typeof(filled) == jax.typeof(x)


def test_an_automatic_axis_that_needs_a_gather_still_gives_the_right_values(path):
    x = normal(ROWS, 4 * COLUMNS)
    np.testing.assert_array_equal(slices.copy(slices.view(place("automatic", x, BOTH))[:, 1:]), x[:, 1:])


def test_shardings_that_only_jit_is_told_of(path):
    x, sharding = normal(2 * ROWS, 3 * COLUMNS), jax.NamedSharding(mesh_for("automatic"), P("columns", "rows"))
    compiled = jax.jit(nn.relu, in_shardings=sharding).lower(x.T).compile()
    np.testing.assert_array_equal(compiled(x.T), np.maximum(x.T, 0))
    assert "all-gather" not in compiled.as_text()


def _stacked_pairs():
    """One batch of three pairs for each row of the mesh, all of one capacity."""
    rng = np.random.default_rng(0)
    offsets = [np.cumsum(rng.integers(1, most, (ROWS, 4)) * [0, 1, 1, 1], axis=1, dtype="int32") for most in (3, 5)]
    return normal(ROWS, 6, 4), offsets[0], normal(ROWS, 12, 4), offsets[1]


def _pooled_by_numpy(x, x_offsets, y, y_offsets, w):
    """The sum over x's rows of the best match, and its gradient for w."""
    total, gradient = 0.0, np.zeros(w.shape)
    for pair in range(len(x_offsets) - 1):
        partners = y[y_offsets[pair] : y_offsets[pair + 1]].astype(float)
        for row in x[x_offsets[pair] : x_offsets[pair + 1]].astype(float):
            scores = partners @ (row @ w[:, 0])
            total, gradient[:, 0] = total + scores.max(), gradient[:, 0] + np.outer(row, partners[scores.argmax()])
    return total, gradient


POOLINGS = {
    "match_matrix": lambda x, w, y: ragged.topk_mean(ragged.match_matrix(x, w, y, size=24, **_EXACT), (1,)).values,
    "match_topk": lambda x, w, y: ragged.match_topk(x, w, y, (1,), **_EXACT).values,
    "maxsim": lambda x, w, y: jnp.diagonal(ragged.maxsim(x.map(lambda v: jnp.dot(v, w[:, 0], **_EXACT)), y, **_EXACT)),
    "paired maxsim": lambda x, w, y: ragged.maxsim(
        x.map(lambda v: jnp.dot(v, w[:, 0], **_EXACT)), y, paired=True, **_EXACT
    ),
}
_EXACT = {"precision": "highest"}


@pytest.mark.parametrize(
    ("mode", "pooling"),
    [
        *itertools.product(MODES[:1], list(POOLINGS)[:3]),
        *itertools.product(MODES[1:], ["maxsim"]),
        ("explicit", "paired maxsim"),
        *itertools.starmap(not_interpreted, itertools.product(MODES[1:], list(POOLINGS)[:2])),
    ],
)
def test_one_ragged_batch_for_each_device(path, mode, pooling):
    batches, w = _stacked_pairs(), normal(4, 1, 4)

    def total(w, x, x_offsets, y, y_offsets):
        return POOLINGS[pooling](ragged.Ragged(x, x_offsets), w, ragged.Ragged(y, y_offsets)).sum()

    def function(w, *batches):
        totals, pull_back = jax.vjp(lambda w: jax.vmap(functools.partial(total, w))(*batches), w)
        return totals, *pull_back(jnp.ones_like(totals))

    (totals, gradient), exchanges = run(mode, function, (w, *batches), (P(), *[P("rows")] * 4), (P("rows"), P()))
    expected = [_pooled_by_numpy(*batch, w) for batch in zip(*batches, strict=True)]
    assert_close(totals, np.array([total for total, _ in expected]), 1e-5)
    assert_close(gradient, sum(gradient for _, gradient in expected), 1e-5)
    assert set(exchanges) <= {"all-reduce"}


@in_every_mode
def test_pooling_a_batch_for_each_row_of_devices(mode):
    _, _, values, offsets = _stacked_pairs()

    def pooled(values, offsets):
        return ragged.Ragged(values, offsets).take([2, 0, 2], capacity=12).softmax().max().sum(0)

    def function(values, offsets):
        result, pull_back = jax.vjp(lambda values: jax.vmap(pooled)(values, offsets), values)
        return result, *pull_back(result)

    # JAX cannot yet differentiate a shard_map inside the vmap of another explicit axis, if it keeps an intermediate.
    features = None if mode == "explicit" else "columns"
    specs = P("rows", None, features), P("rows")
    (result, gradient), exchanges = run(mode, function, (values, offsets), specs, (P("rows", features), specs[0]))
    tops = [
        [special.softmax(x[at[i] : at[i + 1]], 0).max(0) for i in (2, 0, 2)]
        for x, at in zip(values.astype(float), offsets, strict=True)
    ]
    assert_close(result, np.sum(tops, 1), 1e-5)
    assert_close(gradient, np.asarray(jax.jit(function)(values, offsets)[1], float), 1e-5)
    assert not exchanges


@pytest.mark.parametrize("pooling", ["match_matrix", "match_topk"])
def test_an_activation_with_a_learned_scale_inside_shard_map(pooling):
    batches, w = _stacked_pairs(), normal(4, 1, 4)

    def total(scale, x, x_offsets, y, y_offsets):
        operands = ragged.Ragged(x[0], x_offsets[0]), w, ragged.Ragged(y[0], y_offsets[0])
        options = {"activation": lambda scores: scale * scores + 0.0, **_EXACT}
        if pooling == "match_topk":
            return ragged.match_topk(*operands, (1,), **options).values.sum()
        return ragged.topk_mean(ragged.match_matrix(*operands, size=24, **options), (1,)).values.sum()

    function = jax.grad(lambda *arguments: jax.lax.psum(total(*arguments), "rows"))
    slope, _ = run("shard_map", function, (np.float32(2), *batches), (P(), *[P("rows")] * 4), P())
    assert_close(slope, sum(_pooled_by_numpy(*batch, w)[0] for batch in zip(*batches, strict=True)), 1e-5)


PARAMETER_SPECS = {"bias": P(), "gain": P(), "in": BOTH, "out": P(None, "rows")}


def _parameters(scale):
    shapes = {"bias": (5,), "gain": (3,), "in": (2 * ROWS, 3 * COLUMNS), "out": (3, 2 * ROWS)}
    return {name: scale * normal(*shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("init_under_jit", [False, True])
def test_optimiser_state_follows_its_parameters_and_only_the_norm_is_exchanged(path, mode, init_under_jit):
    params, grads = _parameters(1), _parameters(-3)
    opt = optim.adamw(0.1, weight_decay=0.5, clip_norm=1.0)
    sharded = place(mode, (params, grads), (PARAMETER_SPECS,) * 2)
    state = (jax.jit(opt.init) if init_under_jit else opt.init)(sharded[0])
    compiled = jax.jit(opt.step).lower(*sharded, state).compile()
    new, new_state = compiled(*sharded, state)
    new, new_state = compiled(new, sharded[1], new_state)

    reference = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, weight_decay=0.5))
    kept = reference.init(params)
    for _ in range(2):
        updates, kept = reference.update(grads, kept, params)
        params = optax.apply_updates(params, updates)
    for name, spec in PARAMETER_SPECS.items():
        np.testing.assert_allclose(new[name], params[name], rtol=1e-5, atol=1e-6)
        assert_sharded(new[name], mesh_for(mode), spec)
    for name in ("in", "out") * (DEVICES > 1):
        for x in (state, new_state):
            moments = [leaf for leaf in jax.tree.leaves(x) if leaf.shape == params[name].shape]
            assert len(moments) == 2
            assert_sharded(moments, mesh_for(mode), PARAMETER_SPECS[name])
    assert set(collectives(compiled)) <= {"all-reduce"}


def test_an_optimiser_step_inside_shard_map(path):
    params, opt = _parameters(1), optim.sgd(0.5, momentum=0.9)
    specs = (PARAMETER_SPECS,) * 2

    def step(params, grads):
        return {name: opt.step(x, grads[name], opt.init(x))[0] for name, x in params.items()}

    new, exchanges = run("shard_map", step, (params, _parameters(4)), specs, PARAMETER_SPECS)
    jax.tree.map(lambda actual, x: np.testing.assert_allclose(actual, -x, rtol=1e-6), new, params)
    assert not exchanges


@pytest.mark.kernels
@with_several_devices
@pytest.mark.parametrize("mode", MODES[:2])
def test_a_gpu_is_given_a_kernel_for_each_shard(mode):
    mesh = mesh_for(mode)
    mesh = jax.sharding.AbstractMesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types)
    x = jax.ShapeDtypeStruct((8 * ROWS, 128 * COLUMNS), "float32", sharding=jax.NamedSharding(mesh, BOTH))
    with xp.implementation("pallas"):
        text = lower_for_cuda(nn.gelu, x)
    if mode == "automatic":
        assert "CustomSPMDPartitioning" in text
        assert "([i, j])->([i, j])" in text
    else:
        assert kernels_in(text) == ["gelu"]
        assert "sdy.manual_computation" in text
