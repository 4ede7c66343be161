"""Shapes, dtypes, biases and windows, for the activations, the gates and the losses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import apitensor as xp
from apitensor import nn, ragged, slices
from apitensor.slices import span, view
from tests.nn.reference import ACTIVATIONS, check_value_and_gradient, lstm, normal
from tests.support import assert_close, kernels_in, lower_for_cuda

TOLERANCE = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 1e-5}
_, gelu, gelu_slope = ACTIVATIONS["gelu"]
silu, tanh_gelu = ACTIVATIONS["silu"][1], ACTIVATIONS["tanh_gelu"][1]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((7,), "float32"),
        ((5, 1), "float32"),
        ((2, 3, 100), "float16"),
        ((300, 1024), "bfloat16"),
        ((1031, 515), "float32"),
        ((131, 2047), "bfloat16"),
    ],
)
def test_a_bias_and_its_gradient_for_any_shape(path, shape, dtype):
    x, bias, cotangent = normal(shape, shape[-1:], shape, dtype=dtype)

    def both(x, bias, cotangent):
        result, pull_back = jax.vjp(lambda x, bias: nn.gelu(x, bias=bias), x, bias)
        return result, *pull_back(cotangent)

    arguments = [jnp.asarray(each, dtype) for each in (x, bias, cotangent)]
    results, gradient = jax.jit(both)(*arguments), cotangent * gelu_slope(x + bias)
    for result, expected in zip(
        results, (gelu(x + bias), gradient, gradient.reshape(-1, shape[-1]).sum(0)), strict=True
    ):
        assert result.dtype == dtype
        assert_close(result, expected, TOLERANCE[dtype])
    assert_array_equal(jax.jit(both)(*arguments)[2], results[2])


@pytest.mark.parametrize("shape", [(300, 1024), (131, 2047)], ids=str)
def test_a_fused_sine_of_16_bit_floats(path, shape):
    """Such a function has tiles of its own."""
    x, a, cotangent = normal(shape, shape[-1:], shape, dtype="bfloat16")

    def both(x, a, cotangent):
        result, pull_back = jax.vjp(nn.fuse(lambda x, a: a * xp.sin(x)), x, a)
        return result, *pull_back(cotangent)

    results = jax.jit(both)(*(jnp.asarray(each, "bfloat16") for each in (x, a, cotangent)))
    expected = a * np.sin(x), cotangent * a * np.cos(x), (cotangent * np.sin(x)).sum(0)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, TOLERANCE["bfloat16"])


def test_empty_arrays(path):
    assert nn.mish(jnp.zeros((0, 3)), bias=jnp.zeros(3)).shape == (0, 3)
    assert jax.grad(lambda bias: nn.silu(jnp.zeros((0, 2)), bias=bias).sum())(jnp.ones(2)).tolist() == [0, 0]
    assert nn.swiglu(jnp.zeros((2, 0))).shape == (2, 0)
    assert np.isnan(nn.mse(jnp.zeros((0, 2)), jnp.zeros((0, 2)))).tolist() == [True, True]


def test_a_bias_never_widens_and_is_not_rounded_first(path):
    result = nn.relu(jnp.full(1, -256, jnp.bfloat16), bias=jnp.array([256.5]))
    assert (result.dtype, result.tolist()) == (jnp.bfloat16, [0.5])


def test_integers(path):
    x = jnp.array([-3, 0, 5, 100], jnp.int8)
    results = nn.relu(x), nn.relu6(x, bias=jnp.ones(4, jnp.int8)), nn.dmax(x, 4.5), nn.dmin(x, 5)
    assert_array_equal(
        results, np.array([[0, 0, 5, 100], [0, 1, 6, 6], [0, 0, 1, 1], [1, 1, 0, 0]], np.int8), strict=True
    )


def test_like_in_like_out_and_64_bits(path):
    assert isinstance(nn.tanh(np.ones(2)), jax.Array)
    assert all(isinstance(x, xp.Array) for x in nn.lstm_gates(jnp.ones(4), xp.ones(1)))
    result = nn.tanh(xp.asarray([0.5], dtype=xp.float64))
    assert (result.dtype, result.item()) == (xp.float64, pytest.approx(np.tanh(0.5), rel=1e-15))


def test_alpha_is_an_operand_that_can_be_learned(path):
    check_value_and_gradient(
        lambda x, alpha: (nn.leaky_relu(x, alpha=alpha), nn.elu(x, alpha=alpha)),
        lambda x, alpha: (np.where(x > 0, x, alpha * x), np.where(x > 0, x, alpha * np.expm1(x))),
        (70, 99),
        (),
    )
    assert nn.leaky_relu(-np.inf, alpha=0).item() == 0


def test_windows_as_input_and_as_out(path):
    x, bias = normal((4, 6), (3,))
    out, expected = xp.zeros((3, 5)), np.zeros((3, 5))
    expected[1:, ::2] = gelu(x[::2, 1:4] + bias)
    assert nn.gelu(view(x)[::2, 1:4], bias=bias, out=view(out)[1:, ::2]) is out
    assert_close(out, expected, 1e-5)
    assert_close(nn.swiglu(view(x)[:, :3], view(x)[:, 3:]), silu(x[:, :3]) * x[:, 3:], 1e-5)
    assert_close(nn.swiglu(view(x)[0, 2:]), silu(x[0, 2:4]) * x[0, 4:], 1e-5)
    assert nn.dsigmoid(jnp.zeros(()), out=view(jnp.zeros(2))[1]).tolist() == [0, 0.25]


def test_the_gradient_through_a_traced_window(path):
    def loss(x, start):
        return nn.mish(view(x)[span(start, 2)], out=view(x)[span(start, 2)]).sum()

    x = np.array([-20.0, 1.0, -20.0])
    expected = [1, 1, ACTIVATIONS["mish"][2](-20.0)]
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(x, 2), expected, rtol=1e-5)


def _packed(activation):
    return lambda x, bias: activation(np.split(x + bias, 2, -1)[0]) * np.split(x + bias, 2, -1)[1]


@pytest.mark.parametrize(
    ("function", "reference", "shapes"),
    [
        (nn.swiglu, lambda gate, up: silu(gate) * up, [(3, 50), (3, 50)]),
        (lambda x, b: nn.swiglu(x, bias=b), _packed(silu), [(2, 70, 66), (66,)]),
        (lambda x, b: nn.geglu(x, bias=b, approximate=True), _packed(tanh_gelu), [(2,), (2,)]),
        (lambda g, u, b: nn.geglu(g, u, bias=b), lambda g, u, b: gelu(g + b) * u, [(9, 4), (9, 1), (4,)]),
        (
            lambda g, u, b: nn.swiglu(g, u, bias=b),
            lambda g, u, b: silu(g + b[:4]) * (u + b[4:]),
            [(9, 4), (9, 4), (8,)],
        ),
        (nn.lstm_gates, lstm, [(5, 12), (5, 3)]),
        (
            lambda g, c, b: nn.lstm_gates(g, c, bias=b),
            lambda g, c, b: lstm(g + b, c),
            [(130, 2400), (130, 600), (2400,)],
        ),
        (lambda x, b: nn.swiglu(x, bias=b), _packed(silu), [(5, 2 * 1531), (2 * 1531,)]),
        (nn.dmse, np.subtract, [(4, 3), (3,)]),
    ],
    ids=["swiglu", "packed", "narrowest", "bias of gate", "bias of both", "lstm", "lstm with bias", "odd", "dmse"],
)
def test_gates(path, function, reference, shapes):
    check_value_and_gradient(function, reference, *shapes)


@pytest.mark.parametrize(
    ("shape", "axis"), [((200, 37), 0), ((9, 1500), -1), ((3, 70, 5), 1), ((4, 3, 5), (0, 2)), ((5001,), None)]
)
def test_mse_is_half_the_mean_along_an_axis(path, shape, axis):
    check_value_and_gradient(
        lambda a, b: nn.mse(a, b, axis=axis), lambda a, b: np.mean((a - b) ** 2, axis) / 2, shape, shape
    )


def test_mse_sums_16_bit_floats_in_float32(path):
    assert nn.mse(jnp.full(5000, 300, jnp.float16), jnp.zeros(5000, jnp.float16)).item() == np.float16(45_000)


def every_activation(x):
    return sum(function(x) for function, *_ in ACTIVATIONS.values())


def match(x, activation):
    x = ragged.Ragged(x, np.array([0, len(x)]))
    return ragged.match_matrix(x, jnp.eye(16)[:, None], x, activation=activation, precision="highest").values


def test_every_activation_serves_in_slices_and_in_ragged(path):
    (x,) = normal((5, 16))
    assert_close(slices.apply(every_activation, x), sum(f(x) for _, f, _ in ACTIVATIONS.values()), 1e-5)
    expected = sum(f((x @ x.T).ravel()) for _, f, _ in ACTIVATIONS.values())
    assert_close(match(jnp.asarray(x), every_activation), expected, 1e-5)


@pytest.mark.kernels
def test_ragged_applies_every_activation_inside_its_kernel():
    text = lower_for_cuda(lambda x: match(x, every_activation), jax.ShapeDtypeStruct((64, 16), "float32"))
    assert "match_matrix" in kernels_in(text)
    assert "stablehlo.exponential" not in text
    assert "stablehlo.tanh" not in text


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements():
    def last_row_and_bias_gradient(x, bias):
        result, pull_back = jax.vjp(lambda bias: nn.squared_relu(x, bias=bias), bias)
        return result[-1], *pull_back(x)

    x = jnp.zeros((2**18 + 8, 2**13), jnp.bfloat16).at[-1].set(2)
    row, gradient = jax.jit(last_row_and_bias_gradient)(x, jnp.ones(2**13, jnp.bfloat16))
    assert (set(row.tolist()), set(gradient.tolist())) == ({9}, {12})


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.gpu] * (n > 1)) for n in range(24)])
def test_any_broadcast_and_its_sums_on_awkward_sizes(path, seed):
    rng = np.random.default_rng(seed)
    shape = (*rng.choice([1, 3, 37], seed % 2 + 1), rng.choice([5, 33, 259, 1031]))
    shapes = [shape, *(tuple(np.where(rng.random(len(shape)) < 0.5, shape, 1)) for _ in range(2))]
    # Small integers make every product and sum exact, in 16 bits too.
    x, a, b = (rng.integers(-1, 2, shape).astype(float) for shape in shapes)
    dtype = ("float32", "float16")[seed // 2 % 2]
    result, pull_back = jax.vjp(nn.fuse(lambda x, a, b: x * a + b), *(jnp.asarray(v, dtype) for v in (x, a, b)))
    gradients = (np.broadcast_to(slope * b, shape) for slope in (a, x, 1))
    sums = (g.sum(tuple(np.flatnonzero(np.equal(s, 1))), keepdims=True) for g, s in zip(gradients, shapes, strict=True))
    actual = result, *pull_back(jnp.asarray(np.broadcast_to(b, shape), dtype))
    for found, expected in zip(actual, (x * a + b, *sums), strict=True):
        np.testing.assert_array_equal(found, expected.astype(dtype), strict=True)
