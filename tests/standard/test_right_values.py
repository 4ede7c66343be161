"""Values that `jax.numpy` gets wrong, or that a careless lowering would. NumPy gives the expected ones."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp

nan, inf = math.nan, math.inf
SPECIAL = [-inf, -2.5, -1.0, -0.0, 0.0, 1.0, 2.5, inf, nan]


def assert_identical(actual, expected):
    """Equal, with NaN in the same places and zeros of the same sign."""
    actual = np.asarray(actual)
    np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


def test_descending_argsort_of_uint8():
    assert xp.argsort(xp.asarray([5, 0, 5, 255], dtype=xp.uint8), descending=True).tolist() == [3, 0, 2, 1]


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "uint64"])
def test_descending_sorts_are_stable_up_to_the_limits_of_the_dtype(dtype):
    low, high = (False, True) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    values = [1, low, high, 0, low, 1, high]
    x = xp.asarray(np.array(values, dtype))
    assert xp.argsort(x, descending=True).tolist() == sorted(range(7), key=values.__getitem__, reverse=True)
    assert xp.sort(x, descending=True).tolist() == sorted(values, reverse=True)


@pytest.mark.parametrize("dtype", [xp.bfloat16, xp.float16, xp.float32, xp.float64])
def test_nan_of_either_sign_sorts_last_and_zeros_tie(dtype):
    values = np.array([-nan, 0.0, 1.0, nan, -0.0, -inf, 0.0]).astype(dtype)
    for descending, order in [(False, [5, 1, 4, 6, 2, 0, 3]), (True, [2, 1, 4, 6, 5, 0, 3])]:
        assert xp.argsort(xp.asarray(values), descending=descending).tolist() == order
        result = xp.sort(xp.asarray(values), descending=descending)
        assert_identical(np.asarray(result).astype(float), values[order].astype(float))


def test_unique_counts_each_nan_apart_and_zeros_together():
    result = xp.unique_counts(xp.asarray([nan, 0.0, -0.0, nan, 2.0]))
    np.testing.assert_array_equal(result.values, [0, 2, nan, nan])
    assert result.counts.tolist() == [2, 1, 1, 1]


def test_isin_can_be_inverted():
    assert xp.isin(xp.asarray([1, 2, 3]), xp.asarray([2]), invert=True).tolist() == [True, False, True]


def test_std_of_float16_does_not_overflow():
    assert xp.std(xp.asarray([-300, 300], dtype=xp.float16)).item() == 300


@pytest.mark.parametrize("dtype", [xp.float16, xp.bfloat16])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("mean", [60000.0] * 4),
        ("sum", [60000.0, 60000.0, -60000.0, -30000.0]),
        ("prod", [512.0, 512.0, 1 / 512]),
        ("var", [-300.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 300.0]),
        ("cumulative_sum", [2048.0] + [1.0] * 63),
        ("linalg.vector_norm", [300.0, 400.0]),
        ("linalg.matrix_norm", [[300.0, 400.0]]),
        ("linalg.trace", np.diag([60000.0, 60000.0, -60000.0])),
    ],
)
def test_16_bit_reductions_round_once(name, values, dtype):
    data = np.array(values).astype(dtype)
    expected = eval(f"np.{name}")(data.astype(float)).astype(dtype)
    np.testing.assert_array_equal(np.asarray(eval(f"xp.{name}")(xp.asarray(data))), expected, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floor_divide_and_remainder_keep_signed_zeros_and_infinities(dtype):
    a, b = np.array(list(itertools.product(SPECIAL, repeat=2)), dtype).T
    with np.errstate(all="ignore"):
        # NumPy follows Python where an operand is infinite; the standard prefers floor(a / b).
        quotient, remainder = np.where(np.isinf(a) | np.isinf(b), np.floor(a / b), a // b), a % b
    assert_identical(xp.asarray(a) // xp.asarray(b), quotient)
    assert_identical(xp.asarray(a) % xp.asarray(b), remainder)
    assert_identical(xp.sign(xp.asarray(a)), np.sign(a))


COMPLEX_GRID = np.array([complex(a, b) for a, b in itertools.product([*SPECIAL, 0.5], repeat=2)])
AS_IN_C99 = "abs exp log log1p log2 sqrt cos cosh tan tanh acos acosh asin asinh atan atanh"


@pytest.mark.parametrize("name", AS_IN_C99.split())
def test_complex_limits_and_branch_cuts_agree_with_c99(name):
    result = np.asarray(getattr(xp, name)(xp.asarray(COMPLEX_GRID)))
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(COMPLEX_GRID)
    np.testing.assert_allclose([result.real, result.imag], [expected.real, expected.imag], rtol=1e-14, atol=1e-15)


# Here NumPy departs from the standard, or the standard leaves a sign open.
@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("expm1", complex(-0.0, 0), complex(0, 0)),
        ("expm1", complex(inf, 0), complex(inf, 0)),
        ("expm1", complex(-inf, 1), complex(-1, 0)),
        ("expm1", complex(inf, 1), complex(inf, inf)),
        ("expm1", complex(-inf, inf), complex(-1, 0)),
        ("expm1", complex(inf, nan), complex(inf, nan)),
        ("expm1", complex(nan, 0), complex(nan, 0)),
        ("sinh", complex(0, inf), complex(0, nan)),
        ("sinh", complex(inf, nan), complex(inf, nan)),
        ("sinh", complex(-inf, 1), complex(-inf, inf)),
        ("sin", complex(0, -inf), complex(0, -inf)),
        ("tanh", complex(inf, 2), complex(1, 0)),
    ],
)
def test_complex_special_cases(name, value, expected):
    result = np.asarray(getattr(xp, name)(xp.asarray([value], dtype=xp.complex128)))
    assert_identical(result.real, np.array([expected.real]))
    assert_identical(result.imag, np.array([expected.imag]))


def test_corrected_special_cases_keep_their_derivatives():
    assert xp.grad(lambda x: xp.sum(x % -2.0))(xp.asarray([4.0, 3.0])).tolist() == [1, 1]
    assert xp.grad(lambda x: xp.sum(x // 2.0))(xp.asarray([0.0, 3.0])).tolist() == [0, 0]
    assert xp.grad(xp.expm1, holomorphic=True)(xp.asarray(0j)).item() == 1


def test_division_is_not_multiplication_by_a_reciprocal():
    values = np.arange(1.0, 200.0)
    for divisor in (3.0, 49.0, np.array([49.0])):
        assert_identical(xp.asarray(values) / divisor, values / divisor)
    huge = xp.full(4, 1e308, dtype=xp.float64)
    assert (huge / 1e308).tolist() == (huge // 1e308).tolist() == [1] * 4
    ones = xp.ones((49, 2), dtype=xp.float64)
    assert (xp.mean(ones, axis=0).tolist(), xp.var(ones, axis=0).tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize("dtype", [xp.bfloat16, xp.float32, xp.float64])
@pytest.mark.parametrize("bounds", [(-1, 1.5), (nan, 1), (0, nan), (2, 1), (-inf, inf), (0, None), (None, 0.5)])
def test_clip_to_numbers_keeps_every_nan(dtype, bounds):
    values = np.array([nan, -inf, -2, 0.5, 3, inf])
    for x in (values.astype(dtype), xp.asarray(values, dtype=dtype)):
        result = xp.clip(x, *bounds)
        assert result.dtype == dtype
        np.testing.assert_array_equal(np.asarray(result).astype(float), np.clip(values, *bounds))


def test_clip_keeps_the_dtype_and_never_wraps_a_bound():
    x = xp.asarray([0, 100, 255], dtype=xp.uint8)
    assert xp.clip(x, -5, 300).tolist() == xp.clip(x, xp.asarray(-5), xp.asarray(300)).tolist() == [0, 100, 255]
    assert xp.clip(x, xp.asarray(-5), 99).dtype == xp.uint8


def test_ranges_are_exact_at_the_limits_of_their_dtype():
    assert xp.arange(-128, 128, 255, dtype=xp.int8).tolist() == [-128, 127]
    assert xp.arange(200, 0, -90, dtype=xp.uint8).tolist() == [200, 110, 20]
    assert xp.arange(2**62, 2**62 + 2).tolist() == [2**62, 2**62 + 1]
    assert xp.linspace(0, 49, 50).tolist() == list(range(50))
    assert xp.linspace(-(2.0**127), 2.0**127, 3, dtype=xp.float32).tolist() == [-(2.0**127), 0, 2.0**127]


def test_a_python_number_behaves_alike_when_jit_has_traced_it():
    x = xp.ones(2, dtype=xp.bfloat16)
    assert jax.jit(xp.multiply)(x, 2.0).dtype == (x * 2.0).dtype == (x * np.sqrt(4.0)).dtype == xp.bfloat16
    for made in (xp.asarray(jnp.full(2, 1.0)), xp.where(x > 0, 1.0, 2.0), xp.full(2, 1.0)):
        assert (made * x).dtype == xp.asarray(1.0).dtype


def test_isclose_and_its_kin_agree_with_numpy():
    a, b = np.array(list(itertools.product([*SPECIAL, 1.000001, 1e-9], repeat=2))).T
    for options in [{}, {"equal_nan": True}, {"rtol": 0.7, "atol": 0}, {"atol": np.arange(len(a)) / 40}]:
        assert xp.isclose(xp.asarray(a), b, **options).tolist() == np.isclose(a, b, **options).tolist()
    for first, second in [(a, a), (a[:9], a[:9] + 0), (b[:8], b[:8]), (b[:8], b[1:9])]:
        assert bool(xp.allclose(xp.asarray(first), second)) == np.allclose(first, second)
        assert bool(xp.array_equal(xp.asarray(first), second)) == np.array_equal(first, second)
    assert xp.array_equal(xp.asarray(a), a, equal_nan=True)
    assert not xp.array_equal(xp.ones(2), [[1, 1]])
    assert xp.isclose(xp.asarray([2**30, -(2**31)]), 2**30 + 1, rtol=0, atol=0.5).tolist() == [False, False]


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(3, 4, 5), (70000, 70000)])
def test_flat_indices_agree_with_numpy(shape, order):
    flat = np.array([0, 7, math.prod(shape) - 1])
    coordinates = xp.unravel_index(xp.asarray(flat), shape, order)
    np.testing.assert_array_equal(coordinates, np.unravel_index(flat, shape, order))
    assert xp.ravel_multi_index(coordinates, shape, order=order).tolist() == flat.tolist()


@pytest.mark.parametrize("mode", ["wrap", "clip", ("clip", "wrap")])
def test_ravel_multi_index_wraps_and_clips_only_on_request(mode):
    coordinates = np.array([[-1, 2, 9], [7, -6, 1]], "int8")
    expected = np.ravel_multi_index(coordinates, (3, 400), mode).tolist()
    for transform in (lambda function: function, jax.jit):
        assert (
            transform(lambda c: xp.ravel_multi_index(c, (3, 400), mode))(xp.asarray(coordinates)).tolist() == expected
        )


def test_traced_flat_indices_out_of_range_are_not_clamped():
    rows, columns = jax.jit(lambda flat: xp.unravel_index(flat, (2, 3)))(xp.asarray([4, 6, -1]))
    lowest = xp.iinfo(rows).min
    assert (rows.tolist(), columns.tolist()) == ([1, lowest, lowest], [1, lowest, lowest])
    assert jax.jit(lambda c: xp.ravel_multi_index(c, (2, 3)))((rows, columns)).tolist() == [4, lowest, lowest]


_EXTREMES = {
    "max": lambda space, x: space.max(x),
    "min along an axis": lambda space, x: space.min(x, axis=1, keepdims=True),
    "largest magnitude": lambda space, x: space.linalg.vector_norm(x, ord=inf),
    "smallest magnitude": lambda space, x: space.linalg.vector_norm(x, axis=0, ord=-inf),
    "largest column sum": lambda space, x: space.linalg.matrix_norm(space.reshape(x, (2, -1)), ord=1),
    "sum of maxima": lambda space, x: space.sum(space.maximum(x, 0.0)),
    "sum of minima": lambda space, x: space.sum(space.minimum(0.0, x)),
    "sum after clipping": lambda space, x: space.sum(space.clip(x, min=0.0)),
    "sum after clipping to the array": lambda space, x: space.sum(space.clip(space.ones_like(x), min=x, max=2.0)),
    "max of short rows": lambda space, x: space.max(space.reshape(x, (-1, 8)), axis=1),
}


@pytest.mark.parametrize("call", _EXTREMES.values(), ids=_EXTREMES)
def test_one_nan_in_a_large_array_reaches_every_extreme(call):
    x = np.random.default_rng(0).standard_normal((300, 400)).astype("float32")
    x[3, 5] = nan
    np.testing.assert_allclose(jax.jit(lambda x: call(xp, x))(x), call(np, x), rtol=1e-6, strict=True)


@pytest.mark.parametrize("name", ["max", "min"])
def test_infinities_of_both_signs_in_a_large_array_give_no_nan(name):
    x = np.full((300, 400), 3e38, "float32")
    x[3, :2] = inf, -inf
    np.testing.assert_array_equal(getattr(xp, name)(x, axis=1), getattr(np, name)(x, axis=1), strict=True)


@pytest.mark.parametrize(("function", "expected"), [(xp.maximum, [0, 0.5, 1, 1]), (xp.minimum, [1, 0.5, 0, 0])])
def test_a_tie_of_two_elements_shares_the_gradient(function, expected):
    x1, x2 = xp.asarray([0.0, 1.0, 2.0, inf]), xp.ones(4)
    first, second = xp.grad(lambda x1, x2: xp.sum(function(x1, x2)), (0, 1))(x1, x2)
    assert (first.tolist(), (1 - second).tolist()) == (expected, expected)
