"""An integer keeps its digits where it meets a float. Expected values are those of Python, which compares exactly."""

import math
import operator
import statistics
from fractions import Fraction

import jax
import numpy as np
import pytest

import apitensor as xp
from apitensor import nn

TIMES = np.int32([1700000000, 1700000010, 1700000020])
COMPARISONS = {
    xp.equal: operator.eq,
    xp.not_equal: operator.ne,
    xp.less: operator.lt,
    xp.less_equal: operator.le,
    xp.greater: operator.gt,
    xp.greater_equal: operator.ge,
}


def edges(dtype):
    limits = np.iinfo(dtype)
    middle = 2 ** (limits.bits - 2)
    return np.array([limits.min, limits.min + 1, 0, 3, middle - 1, middle, middle + 2, limits.max], dtype)


def table(operation, first, second):
    return [[operation(a, b) for b in second.tolist()] for a in first.tolist()]


def assert_near(actual, expected, tolerance=2**-23):
    np.testing.assert_allclose(np.asarray(actual), np.array(expected, float), rtol=tolerance, atol=0)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (edges("int32"), np.float32([*edges("int32"), 2.5, np.inf, np.nan])),
        (edges("int16").astype("bfloat16"), edges("int16")),
        (edges("uint64"), edges("int64")),
    ],
    ids=lambda x: x.dtype.name,
)
def test_arrays_compare_exactly(first, second):
    with jax.enable_x64(first.itemsize == 8):
        results = jax.jit(lambda a, b: [f(a[:, None], b) for f in COMPARISONS])(first, second)
    assert [x.tolist() for x in results] == [table(f, first, second) for f in COMPARISONS.values()]
    assert (xp.asarray(first[:, None]) == xp.asarray(second)).tolist() == table(operator.eq, first, second)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_an_array_and_a_python_float_compare_exactly(dtype):
    x = xp.asarray(edges(dtype))
    for number in (3.0, 3.00000001, 2.0**30 + 1, 2.0**30 + 2 - 1e-6, 2.0**31, 2.0**62, -1e300, math.inf, math.nan):
        assert (x == number).tolist() == [value == number for value in x.tolist()]
        assert xp.less(number, x).tolist() == [number < value for value in x.tolist()]


def test_searches_and_tests_for_equality():
    floats = TIMES[:1].astype("float32")
    assert jax.jit(lambda t: t > 1700000005.0)(xp.asarray(TIMES)).tolist() == [False, True, True]
    assert xp.isin(TIMES, floats).tolist() == [True, False, False]
    assert xp.searchsorted(TIMES, 1700000015.5).item() == 2
    assert xp.searchsorted(floats, TIMES - 10, side="right").tolist() == [0, 1, 1]
    assert not xp.array_equal(TIMES, TIMES.astype("float32"))
    assert xp.isclose(TIMES, 1700000009.0, rtol=0, atol=2).tolist() == [False, True, False]
    assert nn.dmax(TIMES, 1700000009.5).tolist() == nn.dmax(TIMES, floats).tolist() == [0, 1, 1]
    assert nn.dmin(TIMES, 1700000010.5).tolist() == [1, 1, 0]


@pytest.mark.parametrize("operation", [operator.sub, operator.mod, operator.floordiv])
def test_arithmetic_that_cancels(operation):
    x, numbers = edges("int32"), [1073741825.0, 60.0, -2.5]
    results = jax.jit(lambda x: [operation(x, number) for number in numbers])(xp.asarray(x))
    assert {result.dtype for result in results} == {xp.asarray(0.5).dtype}
    assert_near(np.transpose(results), table(operation, x, np.array(numbers)), 2**-22)
    assert_near(operation(xp.asarray(TIMES), np.float32([1.7e9])), operation(TIMES.astype(float), 1.7e9))


def test_arithmetic_of_other_pairs():
    assert (xp.asarray(np.uint64([2**62 + 3])) - xp.asarray(np.int64([2**62 + 1]))).tolist() == [2]
    assert (-1700000005.25 + xp.asarray(TIMES)).tolist() == [-5.25, 4.75, 14.75]
    assert xp.multiply(np.int32([2**17]), np.float16([2**-10])).tolist() == [128]
    assert (xp.asarray(TIMES) // 0.0).tolist() == [math.inf] * 3
    assert jax.grad(lambda y: xp.subtract(TIMES, y).sum())(np.float32(1.7e9)) == -3


def test_sines_of_large_integers():
    results = jax.jit(lambda x: [xp.sin(x), xp.cos(x), xp.tan(x)])(TIMES)
    assert_near(results, [[f(t) for t in TIMES.tolist()] for f in (math.sin, math.cos, math.tan)], 1e-5)


@pytest.mark.parametrize("dtype", ["int32", "uint64"])
def test_moments_of_large_integers(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[high - 20, high - 10, high], [low, high, 3], [low, low + 1, low + 5]]
    x = np.array(rows, dtype)
    assert_near(xp.mean(x, axis=1), [Fraction(sum(row), 3) for row in rows])
    assert_near(xp.var(x, axis=1), list(map(statistics.pvariance, rows)), 2**-22)
    assert_near(xp.std(x, axis=1, correction=1), list(map(statistics.stdev, rows)), 2**-22)
