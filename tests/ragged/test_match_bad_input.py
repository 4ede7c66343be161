"""What match_matrix does with operands that make no sense."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from apitensor import ragged
from tests.ragged.reference import match
from tests.support import not_interpreted

X, W, Y = jnp.ones((5, 2)), jnp.ones((2, 3, 4)), jnp.ones((6, 4))
GOOD = {"x": X, "w": W, "y": Y, "x_offsets": [0, 2, 5], "y_offsets": [0, 3, 4]}
MOST = 2**31 - 1


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x_offsets": [0, 3, 2]}, ValueError, "offsets fall from 3 to 2 at index 2"),
        ({"x_offsets": [1, 2, 5]}, ValueError, "offsets start at 1"),
        ({"y_offsets": [0, 3, 7]}, ValueError, "end at 7, past the capacity of 6"),
        ({"y_offsets": np.array([0, 3, 2**32 + 4])}, ValueError, "end at 4294967300"),
        ({"y_offsets": [0.0, 3.0, 4.0]}, TypeError, "offsets has dtype float64"),
        ({"y_offsets": [0, 4]}, ValueError, "x holds 2 sequences and y holds 1"),
        ({"w": W[:, :, :3]}, ValueError, r"w has shape \(2, 3, 3\).*must be \(2, T, 4\)"),
        ({"w": W[:, 0]}, ValueError, r"w has shape \(2, 4\)"),
        ({"w": W.tolist()}, TypeError, "w is of type list"),
        ({"x": X[:, 0]}, ValueError, r"x.values has shape \(5,\)"),
        ({"x": X.astype(int)}, TypeError, "x has dtype int32"),
        ({"w": W.astype(complex)}, TypeError, "w has dtype complex64"),
        ({"size": 26}, ValueError, "size is 26; these sequences need at least 27"),
        ({"size": 27.0}, TypeError, "size is 27.0"),
        ({"size": 2**31}, ValueError, "size of the result would be 2,147,483,648"),
        ({"activation": jax.nn.softmax}, TypeError, "activation must be elementwise, but it uses reduce_max"),
        ({"activation": lambda s: s[::-1]}, TypeError, "it uses rev"),
        ({"activation": lambda s: s * jnp.arange(3)}, TypeError, "one number for each element"),
        ({"activation": "relu"}, TypeError, "activation must be an elementwise function, not 'relu'"),
        ({"precision": "best"}, ValueError, "best"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_names_the_cause(change, error, message):
    with pytest.raises(error, match=message):
        match(**{**GOOD, **change})


def test_plain_arrays_are_refused():
    with pytest.raises(TypeError, match=r"x is of type .*must be a Ragged"):
        ragged.match_matrix(X, W, Y)


def test_traced_offsets_need_a_size():
    x, y = ragged.Ragged(X, [0, 5]), ragged.Ragged(Y, [0, 6])
    with pytest.raises(TypeError, match="size must be given"):
        jax.jit(ragged.match_matrix)(x, W, y)
    with pytest.raises(TypeError, match="the offsets are traced"):
        jax.jit(ragged.match_size)(x, W, y)


def test_a_result_past_the_limit_is_refused_before_it_is_allocated():
    rows, w = ragged.Ragged(jnp.ones((50_000, 1)), [0, 50_000]), jnp.ones((1, 1, 1))
    assert ragged.match_size(rows, w, rows) == 2_500_000_000
    with pytest.raises(ValueError, match="would be 2,500,000,000; at most"):
        ragged.match_matrix(rows, w, rows)


@jax.jit
def everything(x, w, y, x_offsets, y_offsets):
    m = match(x, w, y, x_offsets, y_offsets, size=30)
    activated = match(x, w, y, x_offsets, y_offsets, size=30, activation=lambda s: jnp.where(s > 0, 1.0, 0.0))
    slopes = jax.grad(lambda *a: match(*a, x_offsets, y_offsets, size=30).values.sum(), (0, 1, 2))(x, w, y)
    return m.values, activated.values, m.to_padded(5, 6), ragged.topk_mean(m, (2,)).values, *slopes


BAD_OFFSETS = [
    ([0, 3, 2], [0, 3, 4], "x's offsets fall"),
    ([1, 2, 5], [0, 3, 4], "x's offsets do not start at 0"),
    ([0, 2, 5], [0, 3, 7], "y's offsets end past the capacity of 6"),
    ([0, 2, 5], [0, 3, 6], "size is 30, which is too small"),
    ([0, -MOST, 5], [0, MOST, 4], "x's offsets fall"),
    ([0, 2, 5], [-MOST - 1, 0, MOST], "y's offsets do not start at 0"),
]


@pytest.mark.parametrize("capacity", [5, not_interpreted(200)])
def test_bad_traced_offsets_make_everything_nan(path, capacity):
    x = jnp.ones((capacity, 2))
    assert all(np.isfinite(r).all() for r in everything(x, W, Y, jnp.array([0, 2, 5]), jnp.array([0, 3, 4])))
    for x_offsets, y_offsets, _ in BAD_OFFSETS:
        assert all(np.isnan(r).all() for r in everything(x, W, Y, jnp.array(x_offsets), jnp.array(y_offsets)))


POOLINGS = {
    "match_topk": lambda x, y: ragged.match_topk(x, jnp.ones((4, 3, 4)), y, (1, 2)).values,
    "maxsim": ragged.maxsim,
    "paired maxsim": lambda x, y: ragged.maxsim(x, y, paired=True),
}


@pytest.mark.parametrize("name", POOLINGS)
def test_bad_traced_offsets_make_a_pooling_nan_and_are_reported(path, name):
    @jax.jit
    @checkify.checkify
    def run(x, y, x_offsets, y_offsets):
        def pool(x, y):
            return POOLINGS[name](ragged.Ragged(x, x_offsets), ragged.Ragged(y, y_offsets))

        result, pull_back = jax.vjp(pool, x, y)
        return result, *pull_back(jnp.ones_like(result))

    error, results = run(Y[:5], Y, jnp.array([0, 2, 5]), jnp.array([0, 3, 6]))
    assert error.get() is None
    assert all(np.isfinite(result).all() for result in results)
    for x_offsets, y_offsets, cause in BAD_OFFSETS:
        if "offsets" in cause:
            error, results = run(Y[:5], Y, jnp.array(x_offsets), jnp.array(y_offsets))
            assert cause.removeprefix("x's").removeprefix("y's") in error.get()
            assert all(np.isnan(result).all() for result in results)


def test_a_size_that_wraps_around_int32_is_too_small(path):
    rows, offsets = jnp.ones((2**16, 1)), jnp.array([0, 2**16])
    values = jax.jit(lambda offsets: match(rows, jnp.ones((1, 1, 1)), rows, offsets, offsets, size=4).values)(offsets)
    assert np.isnan(values).all()


def test_a_traced_64_bit_offset_does_not_wrap_into_range():
    with jax.enable_x64(True):
        values = jax.jit(lambda a: match(X, W, Y, a, [0, 3, 4], size=30).values)(jnp.array([0, 2, 2**32 + 5]))
    assert np.isnan(values).all()


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, lambda f: lambda *a: jax.vmap(f)(*(x[None] for x in a))])
def test_checkify_names_the_cause(transform):
    checked = jax.jit(checkify.checkify(transform(lambda w, a, b: match(X, w, Y, a, b, size=30).values.sum())))
    assert checked(W, jnp.array([0, 2, 5]), jnp.array([0, 3, 4]))[0].get() is None
    for x_offsets, y_offsets, cause in BAD_OFFSETS:
        assert cause in checked(W, jnp.array(x_offsets), jnp.array(y_offsets))[0].get()


def test_the_reports_leave_no_effect_to_slow_every_call():
    assert not jax.make_jaxpr(everything)(X, W, Y, jnp.array([0, 2, 5]), jnp.array([0, 3, 4])).effects
