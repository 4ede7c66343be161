"""Eager loops over windows of changing size compile little, and give what NumPy gives."""

import jax
import numpy as np
import pytest

import apitensor as xp
from tests.support import compilations


def factorise(space, a):
    for k in range(len(a) - 1):
        pivot = k + int(space.argmax(space.abs(a[k:, k])))
        a[[k, pivot]] = a[[pivot, k]]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= a[k + 1 :, k, None] * a[k, None, k + 1 :]
    return a


def test_an_lu_factorisation_compiles_one_program_a_step():
    data = np.random.default_rng(0).normal(size=(21, 21))
    with compilations() as programs:
        actual = factorise(xp, xp.asarray(data))
    np.testing.assert_allclose(actual, factorise(np, data.copy()), rtol=0, atol=1e-12)
    assert [name for name in set(programs) if programs.count(name) > 12] == ["jit(argmax)"]


@pytest.mark.parametrize(
    "statement",
    [
        "x[:k, ::-1] += x[-k:]",
        "x.T[1, :k] **= 2",
        "x[k:] /= 4",
        "x[:k] -= row",
        "x += x[[1, 2, 3, 4, 5, 6, 0, 0]][: [1, 7][k % 2], : [1, 7][k // 2 % 2]]",
        "y = x[k::-1, None] + x[None, :2]; xp.reshape(y, (-1,))[1] = 5; x[:k, :3] = (y[1:, 0] * 2)[:, :3]",
        "x[:k][x[:k] > x[k]] = 1",
        "x[k, :k] = x[:k, :k] @ x[:k, 0] % 7",
    ],
)
def test_a_loop_over_sizes_agrees_with_numpy(statement):
    data = np.arange(49, dtype="float32").reshape(7, 7) % 2 + 1
    ours, theirs = xp.asarray(data), data.copy()
    with jax.debug_nans(True):
        for space, x in ((xp, ours), (np, theirs)):
            for k in range(1, 7):
                exec(statement, {"xp": space, "x": x, "k": k, "row": space.asarray(data[0])})
    np.testing.assert_array_equal(np.asarray(ours), theirs, strict=True)


def test_a_size_that_comes_often_gets_its_own_program():
    x = xp.ones(41)
    for k in range(1, 9):
        xp.sin(x[:k])
    with compilations() as programs:
        results = [xp.sin(x[:8]) for _ in range(300)]
    assert len(programs) == 1
    assert results[0].tolist() == results[-1].tolist()


def test_errors_stay_as_they_are():
    x = xp.ones((9, 2), dtype=xp.int8)
    for k in range(2, 8):
        with pytest.raises(TypeError, match=r"in-place divide: .* cannot be stored as int8"):
            x[:k] /= x[:k]
        with pytest.raises(ValueError, match="must keep the shape"):
            x[:k, :1] += x[:k]
    assert xp.all(x == 1)
