"""Values and slopes against float64, over the whole range of each dtype."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import apitensor as xp
from apitensor import nn
from apitensor._formula.approximation import approximately
from apitensor._formula.polynomials import exp2
from tests.nn.accuracy import ALLOWED, DTYPES, inputs, value_and_slope, worst_errors
from tests.nn.reference import ACTIVATIONS, FUNCTIONS


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_value_and_slope_are_accurate_and_nan_only_for_nan(path, name, dtype):
    x = inputs(dtype)
    value, slope = value_and_slope(FUNCTIONS[name][0], x)
    assert value.dtype == slope.dtype == x.dtype
    assert (worst_errors(name, x, value, slope) <= ALLOWED[dtype]).all()
    with np.errstate(invalid="ignore"):
        x, value, slope = (each.astype(np.float32) for each in (x, value, slope))
    assert (np.isnan(value) == np.isnan(x)).all()
    assert not np.isnan(slope[~np.isnan(x)]).any()
    with np.errstate(over="ignore"):  # The limits at infinity.
        for actual, reference in zip((value, slope), FUNCTIONS[name][1:], strict=True):
            limit = reference(np.sign(x[np.isinf(x)]).astype(float) * 1e60).astype(np.float32)
            assert_allclose(actual[np.isinf(x)], limit, rtol=2**-8)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_sigmoid_is_as_accurate_when_it_is_not_differentiated(path, dtype):
    """It then has another formula."""
    x = inputs(dtype)
    value = np.asarray(nn.sigmoid(x))
    assert (worst_errors("sigmoid", x, value, np.asarray(nn.dsigmoid(x))) <= ALLOWED[dtype]).all()
    with np.errstate(invalid="ignore"):
        x, value = x.astype(np.float32), value.astype(np.float32)
    assert_array_equal(value[~np.isfinite(x)], np.clip(x[~np.isfinite(x)], 0, 1))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_nan_survives_a_sum_that_is_fused_with_the_activation(name):
    x = np.ones((512, 512), "float32")  # large enough for XLA to hand the sum to a library
    x[3, 5] = np.nan
    assert np.isnan(jax.jit(lambda x: ACTIVATIONS[name][0](x).sum())(x))


def slope_of(function, x, dtype="float32"):
    return jax.grad(function)(jnp.asarray(x, dtype)).item()


def test_values_in_the_tails(path):
    assert nn.softplus(100.0).item() == 100
    assert nn.mish(-20.0).item() == pytest.approx(-4.122307e-8, rel=1e-5, abs=0)
    assert [f(-np.inf).item() for f in (nn.gelu, nn.silu, nn.mish)] == [0, 0, 0]
    assert nn.dsigmoid(20.0).item() == pytest.approx(2.0611536e-9, rel=1e-5, abs=0)


def test_slopes_where_jax_gives_nan_or_zero(path):
    tanh_gelu = ACTIVATIONS["tanh_gelu"][0]
    assert slope_of(tanh_gelu, 1e20) == slope_of(tanh_gelu, 300, "float16") == 1
    assert slope_of(nn.elu, -20) == pytest.approx(2.0611536e-9, rel=1e-5, abs=0)


def test_the_derivative_forms(path):
    assert nn.dsigmoid(1.0).item() == pytest.approx(0.19661193, rel=1e-6)
    assert nn.dtanh(1.0).item() == pytest.approx(0.4199743, rel=1e-6)
    x = jnp.array([0.05, 0.1, 0.2], jnp.bfloat16)
    assert (nn.dmax(x, 0.1).tolist(), jax.jit(nn.dmin)(x, 0.1).tolist()) == ([0, 0, 1], [1, 0, 0])


def _softplus(x):
    return mpmath.log1p(mpmath.exp(x))


DEFINITIONS = {
    "elu": lambda x: x if x > 0 else mpmath.expm1(x),
    "sigmoid": mpmath.sigmoid,
    "tanh": mpmath.tanh,
    "gelu": lambda x: x * mpmath.ncdf(x),
    "tanh_gelu": lambda x: x * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (x + mpmath.mpf("0.044715") * x**3))) / 2,
    "silu": lambda x: x * mpmath.sigmoid(x),
    "mish": lambda x: x * mpmath.tanh(_softplus(x)),
    "softplus": _softplus,
}


def derivatives(name, points, order):
    with mpmath.workdps(80):
        return [float(mpmath.diff(DEFINITIONS[name], mpmath.mpf(x), order)) for x in points]


@pytest.mark.parametrize("name", DEFINITIONS)
def test_float64_and_the_reference_agree_with_mpmath(name):
    function, *references = FUNCTIONS[name]
    points = np.array([-9.0, -2.0, -0.3, 1e-3, 0.7, 4.0, 22.0])
    with jax.enable_x64(True), xp.implementation("xla"):
        results = value_and_slope(function, points)
    for order, (result, reference) in enumerate(zip(results, references, strict=True)):
        assert_allclose([result, reference(points)], [derivatives(name, points, order)] * 2, rtol=1e-12)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_second_derivatives(path, name):
    points = np.array([-30, -5, -1.5, -0.25, 0.25 if name == "elu" else 0, 0.5, 3, 100], np.float32)
    second = jax.jit(jax.vmap(jax.grad(jax.grad(FUNCTIONS[name][0]))))(np.append(points, [-200, -1e30, 1e30]))
    assert_allclose(second, [*derivatives(name, points.tolist(), 2), 0, 0, 0], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "silu"])
def test_second_derivatives_of_the_formulas_for_16_bits(path, name):
    points = np.array([-30, -5, -1.5, -0.25, 0, 0.5, 3, 100, -200, -1e30, 1e30], jnp.bfloat16)
    second = jax.jit(jax.vmap(jax.grad(jax.grad(FUNCTIONS[name][0]))))(points).astype("float32")
    assert_allclose(second, [*derivatives(name, points[:-3].tolist(), 2), 0, 0, 0], rtol=2**-7, atol=1e-30)


@pytest.mark.parametrize("name", ["sigmoid", "tanh"])
def test_third_derivatives_on_both_sides_of_the_series(path, name):
    points = np.array([-30, -0.13, -0.06, 0, 0.07, 0.12, 3], np.float32)
    third = jax.jit(jax.vmap(jax.grad(jax.grad(jax.grad(FUNCTIONS[name][0])))))(np.append(points, [-1e30, 1e30]))
    assert_allclose(third, [*derivatives(name, points.tolist(), 3), 0, 0], rtol=1e-5)


def test_the_polynomial_exp2_is_accurate_over_the_whole_range():
    x = np.linspace(-126, np.nextafter(np.float32(128), np.float32(0)), 100_001, dtype=np.float32)
    assert_allclose(jax.jit(exp2)(x), np.exp2(x.astype(np.float64)), rtol=3e-7)
    exact = np.array([-np.inf, -200, -126, 0, 127, 128, np.inf, np.nan], np.float32)
    assert_array_equal(jax.jit(exp2)(exact), [0, 0, 2.0**-126, 1, 2.0**127, np.inf, np.inf, np.nan])


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_fast_sines_are_accurate_for_arguments_of_any_size(path, name):
    """`fuse` allows them only for 16-bit results, whose rounding would hide most of an error."""
    quarter_turns = (np.arange(-50_000, 50_000) * np.pi / 2).astype(np.float32)
    around_the_peak = np.arange(*np.float32([1.568, 1.573]).view(np.int32), dtype=np.int32).view(np.float32)
    closest_to_a_quarter_turn = np.float32([16367173 * 2.0**72])
    x = np.concatenate([inputs("float32"), quarter_turns, around_the_peak, closest_to_a_quarter_turn])
    x = np.random.default_rng(0).permutation(x)  # so that one thread has usual and huge arguments
    actual = np.asarray(nn.fuse(approximately(getattr(jnp, name)))(x))
    with np.errstate(invalid="ignore"):
        expected = getattr(np, name)(x.astype(np.float64))
    assert_allclose(actual, expected, rtol=1e-6)
    assert np.nanmax(np.abs(actual)) == 1
    assert actual[x == 0].tobytes() == expected[x == 0].astype(np.float32).tobytes()
