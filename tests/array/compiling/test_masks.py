"""Under a traced mask, `x[mask]` gives what NumPy gives, or says that it would need its shape."""

import array_api_extra as xpx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp

X = np.random.default_rng(0).normal(size=(4, 3, 5)).astype("float32")


def run(statement, space, x):
    names = {"xp": space, "xpx": xpx, "np": np, "x": x, "y": 2 * x + 1, "result": 0.0}
    names |= {"m": x > 0, "rows": x[:, 0, 0] > 0, "last": x[0, 0] > 0, "n": space.astype(9 * x, space.int8)}
    exec(statement, names)
    return x, names["result"]


@pytest.mark.parametrize(
    "statement",
    [
        "x[m] = x[m] ** 2 + y[m]; x[~m] /= 2 ** y[~m]",
        "x[abs(x) < 1] = xp.where(x[abs(x) < 1] > 0, xp.clip(y[abs(x) < 1], 0, 2), -1)",
        "t = x[m]; t += 1; u = t.copy(); u *= t; y[m] = u; result = y",
        "x[rows] -= xp.sqrt(abs(x[rows])) * np.arange(5, dtype='float32') + x[rows].mean(axis=0)",
        "x[1, :, last] = 1 - x[2, :, last]; x[..., last] *= y[..., last][:1]",
        "x[rows, 0] += xp.sum(x[rows], axis=1) / x[rows][:, 1, :1]",
        "x[m[..., 0]] /= xp.max(abs(x[m[..., 0]]), axis=-1, keepdims=True)",
        "x.transpose()[last, ::2] = y.transpose()[last, 1:][..., 0, None]",
        "x[x[0, 0, 0] > 0] += 1; x[x[0, 0, 0] < 0] += 2",
        "result = [f(x[m]) for f in (xp.sum, xp.mean, xp.min, xp.max, xp.prod)] + [x[~m].max(), x[rows].mean()]",
        "result = [(x[m] > 0).all(), xp.any(x[m] < 0), xp.count_nonzero(x[m] > 1), (x[m] > 1).min()]",
        "result = [n[n > 0].sum(), n[n > 0].min(), n[n < 0].max(), n[n > 0].mean(), x[m].astype('int32').sum()]",
        "result = [x[x > 9].sum(), x[x > 9].all(), x[x > 9].any()]",
        "z = x + 1j * y; z[m] = z[m].real + xp.conj(z[m]) * xp.imag(z[m]); result = z",
        "x[m] = xp.sinc(x[m]) + xp.cbrt(y[m]) + xp.isclose(x[m], 1, atol=y[m] / 4) + xp.nan_to_num(x[m])",
        "x[m] = getattr(xp, 'jit', lambda f: f)(lambda a, b: a * b)(x[m], b=y[m])",
        "xpx.at(x, m).add(1.5); result = xpx.at(y, m).multiply(x[m], copy=True)",
        "result = xpx.apply_where(m, (x, y), lambda a, b: xp.log(a) * b, fill_value=0.5)",
        "result = xpx.apply_where(m, x, xp.sqrt, lambda a: xp.sqrt(-a))",
    ],
)
def test_a_statement_agrees_with_numpy(statement):
    actual = xp.jit(lambda x: run(statement, xp, x))(xp.asarray(X))
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, run(statement, np, X.copy()))), strict=True):
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


def test_reductions_of_no_elements_give_their_identity():
    results = jax.jit(lambda x: [f(x[x > 9]) for f in (xp.min, xp.max, xp.mean)])(xp.asarray(X))
    np.testing.assert_array_equal(results, [np.inf, -np.inf, np.nan])


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_elements_outside_the_mask_reach_no_gradient(transform):
    def loss(x, w):
        y = xp.zeros_like(x)
        y[x > 0] = xp.sqrt(x[x > 0]) * w
        return y.sum() + (w / x[x > 0]).max() + xp.log(w * x[x > 0]).mean()

    x, w = xp.asarray([4.0, 0.0, -1.0, np.nan, 1.0]), xp.asarray(2.0)
    x, w = (x, w) if transform is jax.jit else (x[None], w[None])
    of_x, of_w = transform(xp.grad(loss, (0, 1)))(x, w)
    np.testing.assert_allclose(np.ravel(of_x), [0.5 + 0.125, 0, 0, 0, 1 - 2 + 0.5])
    np.testing.assert_allclose(np.ravel(of_w), [3 + 1 + 0.5])


def test_what_was_picked_before_a_loop_can_be_used_in_it():
    @xp.jit
    def program(x):
        picked = x[mask := x > 0]
        xp.loop(0, 2)(lambda _: x.__setitem__(mask, x[mask] + picked))

    program(x := xp.asarray([-1, 2]))
    assert x.tolist() == [-1, 6]


@pytest.mark.parametrize(
    "statement",
    [
        *("x[m].shape", "x[m].size", "len(x[m])", "list(x[m])", "bool(x[m])", "x[m][0]", "x[m][1:]", "result = x[m]"),
        *("xp.sort(x[m])", "xp.cumulative_sum(x[m])", "xp.argmax(x[m])", "x[m] @ y[m]", "xp.concat([x[m], y[m]])"),
        *("xp.asarray(x[m])", "xp.zeros_like(x[m])", "xp.reshape(x[m], (-1,))", "x[m].std()", "x[m][0] = 1"),
        *("x[m] + y[~m]", "x[m] = y[y > 0]", "x[x > 0] = x[x > 1]", "x[m] + xp.ravel(x)", "x[m][:, None] * x[m]"),
        *("xp.ravel(x)[...] = x[m]", "xp.ravel(x)[:] += x[m]", "t = x[m]; m[0] = True; x[m] = t", "x[n[m]]"),
        "t = x[x > 0]; x += 1; x[x > 0] = t",
    ],
)
def test_a_use_that_needs_the_shape_raises(statement):
    with pytest.raises(TypeError, match="depends on the data"):
        jax.make_jaxpr(lambda x: run(statement, xp, x))(xp.asarray(X))


def test_a_jax_array_may_stand_on_the_left():
    result = jax.jit(lambda x, w: (w * x[x > 0]).sum())(xp.asarray([-1.0, 2.0]), jnp.float32(3))
    assert result.item() == 6
