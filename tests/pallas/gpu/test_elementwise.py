"""A caller's function inside a kernel, against the same function through XLA."""

import jax
import numpy as np
import pytest

from tests.pallas.gpu.functions import FUNCTIONS, in_a_kernel

pytestmark = pytest.mark.kernels


def test_every_operation_gives_what_xla_gives():
    x = np.r_[
        0, -0.0, np.nan, np.inf, -np.inf, 0.5, 1.5, -2.5, 3e9, -3e9, 1e-5, np.random.default_rng(0).normal(0, 2, 117)
    ]
    x = x.astype(np.float32)
    for (name, function), result in zip(FUNCTIONS.items(), jax.jit(in_a_kernel)(x), strict=True):
        expected = np.asarray(jax.jit(function)(x), np.float32)
        np.testing.assert_allclose(result, expected, rtol=2e-6, atol=1e-7, err_msg=name)
