"""Libraries written against the standard give on `Array` what they give on NumPy arrays."""

import array_api_extra as xpx
import jax
import numpy as np
import pytest

import apitensor as xp
from tests.interop.calls import ARRAY_API_EXTRA, SCIKIT_LEARN, SCIPY, evaluate


@pytest.mark.parametrize("call", SCIPY + SCIKIT_LEARN + ARRAY_API_EXTRA)
def test_a_call_agrees_with_its_numpy_result(call):
    for actual, expected in zip(evaluate(call, xp.asarray), evaluate(call, np.asarray), strict=True):
        assert type(actual) is (float if type(expected) is float else xp.Array)
        np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-10, atol=1e-12, strict=True)


def test_nunique_works_under_jit():
    assert jax.jit(xpx.nunique)(xp.asarray([3, 1, 3, 2, 1])).item() == 3
