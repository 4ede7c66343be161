"""A call that keeps coming with the same windows gets a program of its own, which changes nothing but the time."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import apitensor as xp
from apitensor._array.eager import digits, plans
from tests.sharding.support import place, with_several_devices
from tests.support import compilations

OFTEN = 4


@pytest.fixture(autouse=True)
def planning_early(monkeypatch):
    monkeypatch.setattr(plans, "CALLS_TO_PLAN", OFTEN - 1)
    plans._plan.cache_clear()
    plans._planned_layouts.cache_clear()


def sweep(source, target):
    target[1:-1, 1:-1] = source[:-2, 1:-1] - source[2:, 1:-1] + source[1:-1, :-2] - source[1:-1, 2:]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("side", [7, 70])
def test_a_stencil_comes_to_need_no_starts_and_leaves_its_exports_alone(side, dtype, monkeypatch):
    a, b = np.random.default_rng(0).integers(-(2**30), 2**30, (2, side, side)).astype(dtype)
    u, v, exports = xp.asarray(a, copy=True), xp.asarray(b, copy=True), []
    for step in range(3 * OFTEN):
        if step == OFTEN:
            monkeypatch.delattr(digits, "spell")
        if step % 3 == 0:
            exports.append((jax.tree.leaves(u)[0], a.copy()))
        sweep(u, v), sweep(v, u), sweep(a, b), sweep(b, a)
    for actual, expected in [(u, a), (v, b), *exports]:
        np.testing.assert_array_equal(actual, expected, strict=False)
    assert u.dtype == dtype


@pytest.mark.parametrize("key", [np.s_[1:, 2:3], np.s_[::-2, 1:4], np.s_[None, 3], np.s_[2:2], np.s_[...]], ids=str)
def test_writes_agree_with_numpy(key):
    a, b = np.arange(60, dtype=np.int32).reshape(2, 6, 5)
    x, y = xp.asarray(a, copy=True), xp.asarray(b, copy=True)
    for step in range(2 * OFTEN):
        for target, source in (x, y), (a, b):
            source[key] = step
            source.T[1:] = source.T[:-1] + target.T[1:]
            target[key] = source[key]
            target[1:] = target[:-1]
            target.reshape(10, 3)[2:5] = source[:3, 1:4]
        assert (x.tolist(), y.tolist()) == (a.tolist(), b.tolist())


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("multiply", "complex64"), ("divide", "complex64"), ("pow", "float32"), ("logaddexp", "bfloat16")],
)
def test_a_plan_changes_no_bit(name, dtype):
    real, imaginary = np.random.default_rng(1).uniform(0.1, 3, (2, 19, 37))
    x = xp.asarray(jnp.asarray(real + 1j * imaginary if dtype == "complex64" else real, dtype))
    results = {np.asarray(getattr(xp, name)(x[1:, :-3], x[:-1, 3:])).tobytes() for _ in range(2 * OFTEN)}
    assert len(results) == 1


def test_a_loop_over_rows_that_is_run_often_compiles_a_few_programs():
    x = xp.reshape(xp.arange(120), (40, 3), copy=True)
    with compilations() as names:
        for _ in range(2 * OFTEN):
            rows = [-x[i : i + 1] for i in range(40)]
    assert 0 < len(names) <= 1 + plans.MOST_OF_A_KIND
    assert [row.tolist() for row in rows] == (-np.arange(120).reshape(40, 1, 3)).tolist()


def test_a_call_with_no_starts_keeps_its_program():
    a = np.arange(70 * 70, dtype=np.int32).reshape(70, 70)
    x, y = xp.asarray(a, copy=True), xp.zeros((70, 70), dtype=xp.int32)

    def step():
        y[:] = x.T - x
        return y * y, y - x, x.T + x.T

    step()
    with compilations() as names:
        for _ in range(2 * OFTEN):
            results = step()
    assert names == []
    np.testing.assert_array_equal(results, [(a.T - a) ** 2, a.T - 2 * a, 2 * a.T])


def test_a_plan_keeps_no_array_alive():
    u, v = xp.ones((8, 8)), xp.ones((8, 8))
    for _ in range(2 * OFTEN):
        sweep(u, v)
    references = [weakref.ref(x) for x in (u, v, *jax.tree.leaves((u, v)))]
    del u, v
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_a_planned_call_is_still_checked():
    u, v = xp.ones((8, 8)), xp.ones((8, 8))
    for _ in range(2 * OFTEN):
        sweep(u, v)
    with pytest.raises(ValueError, match="does not broadcast"):
        v[1:-1, 1:-1] = xp.ones(5)
    with pytest.raises(RuntimeError, match="cannot write into an Array from outside"):
        jax.jit(lambda u: sweep(u, v))(u)
    window = u[:-2, 1:-1], u[2:, 1:-1]
    jax.tree.leaves(u)[0].delete()
    with pytest.raises(RuntimeError, match="donated or deleted"):
        xp.subtract(*window)


@with_several_devices
@pytest.mark.parametrize("mode", ["automatic", "explicit"])
def test_a_sharded_result_is_placed_as_the_first_was(mode):
    x = xp.asarray(place(mode, jnp.ones((16, 9)), P("rows")))
    assert len({(x[:, 1:] + x[:, :-1]).device for _ in range(2 * OFTEN)}) == 1
