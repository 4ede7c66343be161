"""A result that fits its dtype is right, however large or small the squares and sums on the way would be."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor import linalg

SCALES = np.array([1, 1e19, 5e37, 1e-23, 1e-37])
ROWS = (SCALES[:, None] * [3, 4, -1]).astype("float32")
WIDE_ROWS = ROWS.astype("float64")


def assert_near(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=2e-6, atol=0)


def value_and_slopes(function, *operands):
    def both(*operands):
        value, pull_back = jax.vjp(function, *operands)
        return value, *pull_back(jnp.ones_like(value))

    return jax.jit(both)(*operands)


@pytest.mark.parametrize("order", [2, 3, -2])
def test_a_vector_norm_and_its_gradient(order):
    norm, gradient = value_and_slopes(functools.partial(linalg.vector_norm, axis=1, ord=order), ROWS)
    expected = np.linalg.vector_norm(WIDE_ROWS, axis=1, ord=order)
    assert_near(norm, expected)
    assert_near(gradient, np.sign(ROWS) * (np.abs(WIDE_ROWS) / expected[:, None]) ** (order - 1))


def test_norms_of_other_dtypes_shapes_and_orders():
    assert_near(linalg.vector_norm(np.array([[3e200, 4e200], [3e-200, 4e-200]]), axis=1), [5e200, 5e-200])
    assert_near(linalg.vector_norm(np.complex64([[3e19 + 4e19j], [3e-23 - 4e-23j]]), axis=1), [5e19, 5e-23])
    assert_near(linalg.matrix_norm(ROWS[:, None]), np.linalg.vector_norm(WIDE_ROWS, axis=1))
    assert_near(linalg.vector_norm(np.float32([10, 20]), ord=200), 20)


@pytest.mark.parametrize("order", [2, 3, -2])
def test_a_norm_of_zeros_infinities_and_nan(order):
    rows = np.zeros_like(ROWS)
    rows[1:, 1:] = [[1, 1], [np.inf, 1], [np.nan, np.inf], [np.inf, np.inf]]
    rows[2:, 0] = [1, 1, np.inf]
    with np.errstate(divide="ignore"):
        expected = np.linalg.vector_norm(rows.astype("float64"), axis=1, ord=order)
    assert_near(linalg.vector_norm(rows, axis=1, ord=order), expected)


def test_the_second_derivative_of_a_norm():
    x = np.array([3, 0, 4.0])
    expected = (np.eye(3) - np.outer(x, x) / 25) / 5
    assert_near(jax.jit(jax.hessian(linalg.vector_norm))(x.astype("float32")), expected)


def test_a_standard_deviation_and_its_gradient():
    deviation, gradient = value_and_slopes(functools.partial(xp.std, axis=1, correction=1), ROWS)
    expected = WIDE_ROWS.std(1, ddof=1, keepdims=True)
    assert_near(deviation, expected[:, 0])
    assert_near(gradient, (WIDE_ROWS - WIDE_ROWS.mean(1, keepdims=True)) / (2 * expected))
    assert_near(xp.std(np.float32([[3e38, -3e38], [3e38, 3e38], [1e20, 1e20], [0, 0]]), axis=1), [3e38, 0, 0, 0])


def test_a_mean_and_a_variance_whose_sums_overflow():
    assert_near(xp.mean(np.float32([[3e38, 3e38], [1e-37, 3e-37], [np.inf, 1]]), axis=1), [3e38, 2e-37, np.inf])
    assert_near(xp.var(np.float32([1.5e19, -1.5e19])), 2.25e38)


def test_slopes_that_have_a_square_in_their_formula():
    x, y = ROWS[[0, 1, 3, 4], :2].T
    a, b = x.astype("float64"), y.astype("float64")
    length = np.hypot(a, b)
    assert_near(value_and_slopes(xp.hypot, x, y), [length, a / length, b / length])
    assert_near(value_and_slopes(xp.atan2, x, y), [np.atan2(a, b), b / length**2, -a / length**2])
    assert_near(value_and_slopes(xp.divide, x, y), [a / b, 1 / b, -a / b**2])
    assert_near(value_and_slopes(xp.asinh, x)[1], 1 / np.hypot(a, 1))
    assert [slope.tolist() for slope in value_and_slopes(xp.hypot, 0 * x, 0 * y)[1:]] == [[0] * 4] * 2


def test_a_quotient_stays_linear_in_its_dividend():
    assert jax.linear_transpose(lambda x: xp.divide(x, 4), np.float32(1))(np.float32(2))[0] == 0.5
    assert jax.jvp(lambda x: xp.divide(x, 4), [np.float32(np.inf)], [np.float32(2)])[1] == 0.5


@pytest.mark.parametrize("size", [2, 3])
def test_small_determinants(size):
    matrix = np.array([[3, 1, 0], [1, 4, 2], [-1, 2, 5]])[:size, :size]
    scales = np.array([[1, 1, 1], [1e30, 1e30, 1e-30], [1e-30, 1e-30, 1e30], [1e20, 1e20, 1e20]])[:, :size, None]
    matrices = (scales * matrix).astype("float32")
    assert_near(linalg.slogdet(matrices), np.linalg.slogdet(matrices.astype("float64")))
    with np.errstate(over="ignore"):
        assert_near(linalg.det(matrices), np.linalg.det(matrices.astype("float64")).astype("float32"))
