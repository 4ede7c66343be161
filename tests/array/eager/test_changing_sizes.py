"""Eager loops over windows of changing size compile little, and give what NumPy gives."""

import jax
import numpy as np
import pytest

import apitensor as xp
from tests.support import compilations, forget_sizes


def factorise(space, a):
    for k in range(len(a) - 1):
        pivot = k + int(space.argmax(space.abs(a[k:, k])))
        a[[k, pivot]] = a[[pivot, k]]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= a[k + 1 :, k, None] * a[k, None, k + 1 :]
    return a


def test_an_lu_factorisation_compiles_no_program_for_each_step():
    data = np.random.default_rng(0).normal(size=(21, 21))
    with compilations() as programs:
        actual = factorise(xp, xp.asarray(data))
    np.testing.assert_allclose(actual, factorise(np, data.copy()), rtol=0, atol=1e-12)
    assert [name for name in set(programs) if programs.count(name) > 12] == []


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
        "x[:k, 0] = x[1 : k + 1, 0]; x[1 : k + 1, 1] = x[:k, 1]; x[k:, 2] = k; x.T[:k] = row",
        "x[:k] = x[k - 1 :: -1]",
        "x[0, k:] = xp.dot(x[:k, 1], x[:k, k:]) % 5; x[k:, 0] = xp.dot(x[k:, :k], x[1, :k] + 1) % 5",
        "x[k, 0] = xp.sum(x[::-1, 1][:k]) + xp.vecdot(x[0, :k], x[:k, 1]) % 3",
        "x[k, k] = xp.argmax(x[:k, 1:]) + xp.argmin(x[k:, 0], axis=0) + xp.max(x[:k]) - xp.min(x[k, k:], axis=-1)",
        "x[k, 0] = xp.any(x[:k, 0] > 1); x[k, 1] = xp.all(x[:k] > 1); x[k] = xp.max(x[:k], axis=0)",
        "y = x[:k, ::-2].copy(); x[...] = x + 1; x[-k:, :4] = y",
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


@pytest.mark.parametrize(
    "statement",
    [
        "v[:i] = v[1 : i + 1]",
        "v[:i] = i",
        "v[i] = L[i, :i] @ v[:i] % 5",
        "v[i] = xp.dot(L[i, :i], v[:i]) % 5",
        "v[i] = xp.sum(v[:i]) % 5",
        "v[i] = xp.max(v[:i])",
        "L[i:, i] = L[i:, :i] @ v[:i]",
        "seen.append(v[:i].tolist())",
    ],
)
def test_a_statement_on_a_growing_prefix_compiles_a_handful(statement):
    def run(space, data):
        names = {"xp": space, "L": data.copy(), "v": data[0].copy(), "seen": []}
        for i in range(1, len(data)):
            exec(statement, names | {"i": i})
        return names["L"].tolist(), names["v"].tolist(), names["seen"]

    data = np.random.default_rng(0).integers(0, 2, (70, 70), "int32")
    with compilations() as programs:
        actual = run(xp, xp.asarray(data))
    assert actual == run(np, data)
    assert max(map(programs.count, programs), default=0) <= 10  # of 69 sizes


@pytest.mark.parametrize(
    "expression",
    [
        "x[0, :k] @ x[1, :k]",
        "x[:k, 3:] @ x[0, 3:]",
        "x[0, :k] @ x[:k]",
        "(x[0, :k] * 3) @ (x[1, :k] * 3)",
        "(x[:k] * 3)[1:, 0] @ x[0, 1:k]",
        "xp.sum(x[:k, 0])",
        "xp.sum(x[0, :k] * x[1, :k])",
        "xp.sum(x[:k] * 3, axis=0)",
        "xp.std(x[:k] * 3)",
        "xp.exp(x[:k, 0]) / x[0, :k]",
    ],
)
def test_the_bits_of_a_result_do_not_depend_on_earlier_sizes(expression):
    x = xp.asarray(np.random.default_rng(0).standard_normal((120, 120), "float32"))

    def bits_after(*sizes):
        forget_sizes()
        return [bytes(eval(expression, {"xp": xp, "x": x, "k": k})) for k in sizes][-1]

    assert bits_after(5, 6, 7, 101) == bits_after(101)


def test_a_window_of_a_rare_size_is_exported_with_its_dtype_and_device():
    device, data = jax.devices()[-1], np.arange(60).reshape(6, 10)
    for dtype in ("bfloat16", "int64", "bool"):
        x = xp.asarray(data, dtype=dtype, device=device)
        for k in range(1, 7):
            part = x.T[k::-2, :k].copy()
            assert (part.device, part.dtype) == (device, dtype)
            assert part.tolist() == data.astype(x.dtype).T[k::-2, :k].tolist()
