"""xarray and einops compute on `Array`s, so their results stay on the device, compile and differentiate."""

import einops
import jax
import numpy as np
import pytest
import xarray

import apitensor as xp

DATA = np.random.default_rng(3).normal(size=(4, 6))
GAPS = np.where(DATA > 1, np.nan, DATA)


def labelled(x):
    return xarray.DataArray(x, dims=("row", "column"))


@pytest.mark.parametrize("name", ["mean", "std", "max", "sum", "var", "min", "median", "cumsum"])
def test_an_xarray_reduction_stays_an_array_and_differentiates(name):
    def reduced(x):
        return getattr(labelled(x), name)("column").data

    result = reduced(xp.asarray(GAPS))
    assert type(result) is xp.Array
    np.testing.assert_allclose(result, reduced(GAPS), rtol=1e-13, strict=True)
    gradient = jax.jit(xp.grad(lambda x: reduced(x).sum()))(xp.asarray(GAPS))
    steps = 1e-6 * np.eye(GAPS.size).reshape(-1, *GAPS.shape)
    slopes = [(reduced(GAPS + step) - reduced(GAPS - step)).sum() / 2e-6 for step in steps]
    np.testing.assert_allclose(gradient.ravel(), slopes, atol=1e-7)


@pytest.mark.parametrize(
    "call",
    [
        "einops.rearrange(x, 'a (b c) -> c a b', c=2)",
        "einops.rearrange([x, x], 'n a b -> a (n b)')",
        "einops.reduce(x, '(a c) b -> b a', 'mean', c=2)",
        "einops.reduce(x, 'a b -> 1 b', 'max')",
        "einops.repeat(x, 'a b -> a n b', n=2)",
        "einops.einsum(x, x, 'a b, c b -> a c')",
        "einops.pack([x, x[:, 0]], 'a *')[0]",
    ],
)
def test_einops_takes_and_gives_an_array(call):
    def evaluate(x):
        return eval(call, {"einops": einops, "x": x})

    for actual in (evaluate(xp.asarray(DATA)), jax.jit(evaluate)(xp.asarray(DATA))):
        assert type(actual) is xp.Array
        np.testing.assert_allclose(actual, evaluate(DATA), rtol=1e-13, strict=True)
