"""A Hermitian matrix is read from one triangle, as NumPy and PyTorch read it."""

import jax
import numpy as np
import pytest

from apitensor import linalg
from tests.support import assert_close

HERMITIAN = np.array([[4, 1 - 1j, 0.5j], [1 + 1j, 3, -1], [-0.5j, -1, 5]])
IN_LOWER = np.tri(3, dtype=bool)


def test_eigenvalues_and_vectors_come_from_the_lower_triangle():
    assert_close(linalg.eigvalsh(np.float32([[2, 0], [1, 2]])), np.array([1.0, 3.0]), 1e-6)
    values, vectors = map(np.asarray, linalg.eigh(np.where(IN_LOWER, HERMITIAN, np.nan)))
    np.testing.assert_allclose(vectors * values @ vectors.conj().T, HERMITIAN, atol=1e-13)


@pytest.mark.parametrize("upper", [False, True])
def test_a_cholesky_factor_comes_from_its_own_triangle(upper):
    given = np.where(IN_LOWER.T if upper else IN_LOWER, HERMITIAN, np.nan)
    np.testing.assert_allclose(linalg.cholesky(given, upper=upper), np.linalg.cholesky(HERMITIAN, upper=upper))


def test_the_gradient_is_symmetric():
    gradient = jax.jit(jax.grad(lambda x: linalg.eigvalsh(x)[-1]))(np.float32([[2, 1], [1, 2]]))
    assert_close(gradient, np.full((2, 2), 0.5), 1e-6)
