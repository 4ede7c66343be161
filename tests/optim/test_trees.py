"""Trees of every kind, plain and packed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import apitensor as xp
from apitensor import optim
from tests.optim.reference import assert_trees_close, by_step, by_update, random_tree, run

# Sizes of several tiles with a tail, of whole groups, and of less than a group.
SHAPES = {"a": (67, 65), "b": (), "c": (2, 32), "d": (3,), "e": (0, 4)}
OPTIONS = {"learning_rate": 0.1, "eps": 0.01, "weight_decay": 0.5}


def mask(params):
    assert {name: x.shape for name, x in params.items()} == SHAPES
    return {name: name in "bd" for name in params}


@pytest.mark.parametrize("packed", [False, True])
def test_leaves_of_awkward_sizes_agree_with_optax(packed, path):
    params, grads = random_tree(SHAPES), random_tree(SHAPES, seed=1, steps=(3,))
    theirs = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(**OPTIONS, mask=mask))
    opt = optim.adamw(**OPTIONS, mask=mask, clip_norm=1.0)
    if packed:
        actual = run(by_step, opt, optim.pack(params), jax.vmap(optim.pack)(grads))[0].unpack()
    else:
        actual = run(by_step, opt, params, grads)[0]
    assert_trees_close(actual, run(by_update, theirs, params, grads)[0])


def test_an_eager_step_writes_all_of_a_new_state(path):
    params, opt = [np.ones(33, np.float32), np.ones(2, np.float32)], optim.adagrad(1.0)
    new, state = opt.step(params, params, jax.tree.map(lambda x: np.full(x.shape, 3, x.dtype), opt.init(params)))
    assert_trees_close((new, state.sum_of_squares), ([x / 2 for x in params], [4 * x for x in params]))


def mixed_tree():
    floats = {name: np.full(2, 4, jnp.dtype(name)) for name in ("bfloat16", "float16", "float32")}
    return floats | {"number": 4.0, "empty": np.zeros((0, 3), np.float32), "none": None, "steps": np.int32([7, 8])}


def test_a_tree_may_hold_anything_numeric(path):
    params, opt = mixed_tree(), optim.sgd(0.5, momentum=0.5)
    grads = params | {"steps": np.zeros(2, jax.dtypes.float0), "bfloat16": np.float32([4, 4])}
    expected = jax.tree.map(lambda x: x // 2, params) | {"steps": params["steps"], "number": np.float32(2)}
    assert_trees_close(opt.step(params, grads, opt.init(params))[0], expected, 0)


def test_an_update_leaves_integers_as_they_are():
    params, opt = {"x": np.float32(4), "steps": np.int32([7]), "none": None}, optim.sgd(0.5)
    updates, _ = opt.update(params | {"steps": None}, opt.init(params), params)
    assert_trees_close(updates, {"x": np.float32(-2), "steps": np.int32([0]), "none": None}, 0)


def test_a_tree_with_nothing_to_train_still_counts_steps():
    opt, params = optim.adamw(0.1, clip_norm=1.0), {"key": jax.random.key(0), "none": None}
    new, state = opt.step(params, {"key": None, "none": None}, opt.init(params))
    assert new["key"] is params["key"]
    assert (state.count, state.grad_norm) == (1, 0)


def test_a_tree_may_hold_2000_leaves():
    count = 2000
    params, opt = list(np.arange(count, dtype=np.float32).reshape(-1, 1)), optim.sgd(0.5, momentum=0.5)
    new, state = opt.step(params, params, opt.init(params))
    np.testing.assert_array_equal(np.concatenate(new), np.arange(count) / 2)
    np.testing.assert_array_equal(np.concatenate(state.trace), np.arange(count))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_each_of_many_leaves_is_read_from_its_own_address(dtype):
    rng = np.random.default_rng(0)
    sizes = [*rng.integers(1, 5000, 100), *(32 * rng.integers(1, 200, 28)), *[1025] * 400]
    params, grads = ([rng.integers(-60, 60, size).astype(jnp.dtype(dtype)) for size in sizes] for _ in range(2))
    opt = optim.sgd(1.0, skip_nonfinite=True)
    with xp.implementation("pallas"):
        new, state = jax.jit(opt.step, donate_argnums=0)(jax.device_put(params), grads, opt.init(params))
    assert_trees_close(new, [p - g for p, g in zip(params, grads, strict=True)], 0)
    assert state.grad_norm == pytest.approx(np.linalg.norm(np.concatenate(grads).astype(np.float64)), rel=1e-6)


@pytest.mark.gpu
def test_a_leaf_may_hold_more_than_2_to_the_31_elements():
    size = 2**31 + 4099

    @jax.jit
    def step():
        grads = [jnp.ones(size - 3, jnp.bfloat16), jnp.bfloat16([2, 3, 4])]
        grads = [jnp.concatenate(grads), grads[1]]
        opt = optim.sgd(1.0, skip_nonfinite=True, maximize=True)
        (large, small), state = opt.step(grads, grads, opt.init(grads))
        return large[:-3].min(), large[:-3].max(), large[-3:], small, state.grad_norm

    with xp.implementation("pallas"):
        low, high, end, small, norm = step()
    assert (low, high, end.tolist(), small.tolist()) == (2, 2, [4, 6, 8], [4, 6, 8])
    np.testing.assert_allclose(norm, np.sqrt(size - 3 + 2 * 29), rtol=1e-6)


def test_each_leaf_comes_back_as_the_kind_of_array_it_was():
    params, opt = [xp.ones(2), jnp.ones(2), xp.arange(2)], optim.sgd(0.5)
    new, _ = opt.step(params, [jnp.ones(2), xp.ones(2), None], opt.init(params))
    assert [isinstance(x, xp.Array) for x in new] == [True, False, True]
    new[2][0] = 9
    assert [x.tolist() for x in (*new, *params)] == [[0.5, 0.5], [0.5, 0.5], [9, 1], [1, 1], [1, 1], [0, 1]]


def test_a_state_may_hold_arrays_of_any_kind():
    params, opt = np.ones(2, np.float32), optim.sgd(0.5, momentum=0.5)
    params, state = opt.step(params, params, opt.init(params))
    for convert in (xp.asarray, np.asarray):
        assert opt.step(params, params, jax.tree.map(convert, state))[0].tolist() == [0, 0]


def test_float64_is_kept_with_the_flag_off():
    params, opt = xp.asarray([1.0], dtype=xp.float64), optim.sgd(1e-12, momentum=0.5, clip_norm=2.0)
    new, state = opt.step(params, params, opt.init(params))
    assert (new.tolist(), state.grad_norm.dtype) == ([1 - 1e-12], np.float64)


def test_float32_is_kept_with_the_flag_on(path):
    with jax.enable_x64(True):
        params, opt = [np.ones(33, np.float32)], optim.adam(0.25, clip_norm=100.0)
        assert_trees_close(opt.step(params, params, opt.init(params))[0], [np.full(33, 0.75, np.float32)])


def test_pack_gives_one_flat_leaf_for_each_dtype_and_unpack_undoes_it():
    params = mixed_tree() | {"number": np.float32(4), "array": xp.ones((2, 3))}
    packed = optim.pack(params)
    leaves = {leaf.dtype.name: leaf.shape for leaf in jax.tree.leaves(packed)}
    assert leaves == {"float32": (9,), "bfloat16": (2,), "float16": (2,), "int32": (2,)}
    assert_trees_close(packed.unpack(), params, 0)


def test_stacked_models_pack_and_unpack_under_vmap():
    rng = np.random.default_rng(0)
    stacked = [rng.standard_normal((2, size % 4, 3), np.float32) for size in range(14)]
    packed = jax.vmap(optim.pack)(stacked)
    assert_trees_close(packed.unpack(), stacked, 0)
    grads = jax.jit(jax.vmap(jax.grad(lambda packed: sum((x**2).sum() for x in packed.unpack()))))(packed)
    assert_trees_close(grads.unpack(), [2 * x for x in stacked], 0)


def test_a_gradient_through_unpack_is_packed():
    params = {"w": np.float32([[1, 2]]), "b": np.float32(3)}
    grads = jax.jit(jax.grad(lambda packed: (packed.unpack()["w"] ** 2).sum()))(optim.pack(params))
    assert jax.tree.structure(grads) == jax.tree.structure(optim.pack(params))
    assert_trees_close(grads.unpack(), {"w": np.float32([[2, 4]]), "b": np.float32(0)}, 0)


def test_a_mask_may_be_a_prefix_and_reaches_into_a_packed_subtree():
    tree = {"frozen": [1.0, 1.0], "packed": {"a": 1.0, "b": None, "c": 1.0}, "rest": 1.0}
    params = tree | {"packed": optim.pack(tree["packed"])}
    opt = optim.lion(1.0, weight_decay=0.5, mask={"frozen": False, "packed": {"a": 0, "b": None, "c": 1}, "rest": True})
    new, _ = opt.step(params, jax.tree.map(lambda x: 0 * x, params), opt.init(params))
    assert [x.tolist() for x in jax.tree.leaves(new)] == [1, 1, [1, 0.5], 0.5]
