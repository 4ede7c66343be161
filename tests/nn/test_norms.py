import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import apitensor as xp
from apitensor import nn
from tests.nn import row_reference as reference
from tests.nn.row_reference import DEFAULT_EPS, TOLERANCE, normal
from tests.support import assert_close, gpu, kernels_in, lower_for_cuda, rounded

each_norm = pytest.mark.parametrize("name", DEFAULT_EPS)


def with_gradients(function, cotangent, *operands, dtype="float32"):
    @jax.jit
    def run(cotangent, *operands):
        result, pull_back = jax.vjp(function, *operands)
        return result, *pull_back(cotangent)

    return run(*jax.tree.map(lambda x: jnp.asarray(x.astype(jnp.dtype(dtype))), (cotangent, *operands)))


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("layer_norm", (3, 13, 1000), "bfloat16"),
        ("rms_norm", (11, 2051), "float32"),  # in pieces, element by element
        ("layer_norm", (5, 2052), "float32"),  # in all warps
        ("normalize", (19, 384), "float16"),
        ("layer_norm", (7,), "float32"),
        gpu("layer_norm", (4099, 384), "float16"),
        gpu("layer_norm", (1500, 4096), "bfloat16"),
        gpu("layer_norm", (700, 16_384), "bfloat16"),
        gpu("rms_norm", (700, 8192), "float32"),
        gpu("rms_norm", (3001, 1536), "bfloat16"),
        gpu("normalize", (70_001, 3), "bfloat16"),
    ],
)
def test_values_and_gradients_agree_with_numpy(path, name, shape, dtype):
    x, residual, cotangent = (normal(*shape, dtype=dtype, seed=seed) for seed in range(3))
    vectors = [normal(shape[-1], dtype=dtype, seed=seed) for seed in (3, 4)][: 2 - list(DEFAULT_EPS).index(name)]
    if name == "normalize":
        actual, expected = with_gradients(nn.normalize, cotangent, x, dtype=dtype), reference.norm(name, x, cotangent)
    else:

        def function(x, residual, *vectors):
            return getattr(nn, name)(x, *vectors, residual=residual)

        actual = with_gradients(function, cotangent, x, residual, *vectors, dtype=dtype)
        y, dx, *sums = reference.norm(name, x + residual, cotangent, *vectors)
        expected = y, dx, dx, *sums
    for result, wanted in zip(actual, expected, strict=False):
        assert result.dtype == dtype
        assert_close(result, wanted, TOLERANCE[dtype])


def test_a_returned_sum_is_what_is_normed_and_its_cotangent_is_added(path):
    x, residual, *cotangents = (normal(9, 200, dtype="bfloat16", seed=seed) for seed in range(4))
    x = rounded(x + 100, "bfloat16")

    def function(x, residual):
        return nn.layer_norm(x, residual=residual, return_sum=True)

    (y, total), *gradients = with_gradients(function, tuple(cotangents), x, residual, dtype="bfloat16")
    assert_close(total, rounded(x + residual, "bfloat16"), 0)
    expected, dx, *_ = reference.norm("layer_norm", rounded(x + residual, "bfloat16"), cotangents[0])
    assert_close(y, expected, TOLERANCE["bfloat16"])
    for gradient in gradients:
        assert_close(gradient, dx + cotangents[1], TOLERANCE["bfloat16"])


@each_norm
def test_huge_tiny_shifted_and_constant_rows_are_right(path, name):
    noise, cotangent = normal(100), normal(10, 100, seed=1)
    constants = [np.full(100, value) for value in (0, 10_000.1, -1e30)]
    x = [10_000 + noise, noise - 10_000, 1e30 * noise, 1e30 + 1e25 * noise, 3e38 * np.sign(noise), 1e-20 * noise]
    x = rounded([*x, np.r_[1e6, noise[1:]], *constants], "float32")
    actual = with_gradients(getattr(nn, name), cotangent, x)
    expected = reference.norm(name, x, cotangent)
    for row in range(len(x)):
        assert_close(actual[0][row], expected[0][row], 1e-5)
        if row != 4:  # Its gradient is subnormal.
            assert_close(actual[1][row], expected[1][row], 1e-5)


@pytest.mark.parametrize(("name", "dtype", "eps"), [("normalize", "float16", 1e-12), ("layer_norm", "float32", 0)])
def test_a_row_of_zeros_passes_no_gradient_that_its_dtype_cannot_hold(path, name, dtype, eps):
    x, cotangent = np.array([[0.0, 0.0, 0.0], [1.0, 2.0, 4.0]]), normal(2, 3, dtype=dtype)
    actual = with_gradients(lambda x: getattr(nn, name)(x, eps=eps), cotangent, x, dtype=dtype)
    for result, expected in zip(actual, reference.norm(name, x[1], cotangent[1], eps=eps), strict=False):
        assert_close(result, np.stack([np.zeros(3), expected]), TOLERANCE[dtype])


def test_a_nan_stays_in_its_row(path):
    x = jnp.asarray(normal(20, 24), "float32").at[3, 5].set(jnp.nan).at[19, 0].set(jnp.inf)
    assert np.flatnonzero(np.isnan(nn.layer_norm(x)).any(1)).tolist() == [3, 19]


def test_a_residual_widens_the_result_and_a_scale_does_not(path):
    x, residual, scale = normal(5, 48, dtype="bfloat16"), normal(5, 48, seed=1), normal(48)
    narrow, wide = jnp.asarray(x, "bfloat16"), jnp.asarray(scale, "float32")
    assert jax.eval_shape(nn.rms_norm, narrow, wide).dtype == "bfloat16"
    result = nn.rms_norm(narrow, wide, residual=jnp.asarray(residual, "float32"))
    assert_close(result, reference.norm("rms_norm", x + residual, x, scale)[0], 1e-5)


def test_vmap_maps_any_operand(path):
    x, scales = normal(3, 10), normal(2, 10)

    def function(x, scales):
        return jax.vmap(nn.rms_norm, (None, 0))(x, scales)

    y, dx, dscales = with_gradients(function, np.stack([x, -x]), x, scales)
    members = [reference.norm("rms_norm", x, sign * x, scale) for sign, scale in zip((1, -1), scales, strict=True)]
    expected = list(map(np.stack, zip(*members, strict=True)))
    for actual, wanted in (y, expected[0]), (dx, expected[1].sum(0)), (dscales, expected[2]):
        assert_close(actual, wanted, 1e-5)


@each_norm
def test_derivatives_of_first_and_second_order_equal_differences(name):
    def function(x, residual, scale, eps):
        if name == "normalize":
            return nn.normalize(x, eps=eps + 1.5)  # Some rows are shorter than that.
        return getattr(nn, name)(x, scale, residual=residual, return_sum=name == "rms_norm", eps=eps)

    with jax.enable_x64(True):
        x, *others = map(jnp.asarray, (normal(4, 5), normal(4, 5, seed=1), normal(5), 0.5))
        check_grads(jax.jit(function), (x, *others), order=1)
        check_grads(jax.jit(lambda *moving: function(*moving, 0.5)), (x, *others[:2]), order=2)


def test_inside_scan_and_checkpoint(path):
    x, cotangent, scale = normal(4, 16), normal(4, 16, seed=1), normal(16)

    def twice(x):
        step = jax.checkpoint(lambda x, _: (nn.rms_norm(x, jnp.asarray(scale, "float32")), None))
        return jax.lax.scan(step, x, length=2)[0]

    y, pulled, *_ = reference.norm("rms_norm", reference.norm("rms_norm", x, x, scale)[0], cotangent, scale)
    for actual, expected in zip(
        with_gradients(twice, cotangent, x), (y, reference.norm("rms_norm", x, pulled, scale)[1]), strict=True
    ):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_empty_arrays(path, shape):
    y, _, dscale = with_gradients(nn.layer_norm, np.ones(shape), np.ones(shape), np.ones(shape[1]))
    assert (y.shape, dscale.tolist()) == (shape, [0] * shape[1])


def test_arrays_views_and_64_bits_are_kept():
    x = xp.asarray(normal(4, 6))
    y, total = nn.layer_norm(x[1:, ::2], return_sum=True)
    assert isinstance(y, xp.Array)
    assert_close(y, reference.norm("layer_norm", normal(4, 6)[1:, ::2], np.ones((3, 3)))[0], TOLERANCE["float64"])
    total[...] = 0
    assert_close(x, normal(4, 6), 0)


@pytest.mark.kernels
@pytest.mark.every_case
@pytest.mark.parametrize(("width", "expected"), [(768, ["rms_norm", "rms_norm_gradient"]), (7, []), (20_000, [])])
def test_a_gpu_gets_one_kernel_each_way_unless_xla_is_faster(width, expected):
    def function(x, scale):
        results, pull_back = jax.vjp(lambda x, scale: nn.rms_norm(x, scale, residual=x, return_sum=True), x, scale)
        return results, pull_back(results)

    shapes = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(4096, width), (width,)])
    assert kernels_in(lower_for_cuda(function, *shapes)) == expected


@pytest.mark.gpu
def test_gradients_repeat_bit_for_bit():
    x, scale = normal(20_000, 768), normal(768)
    with xp.implementation("pallas"):
        first, second = (with_gradients(nn.layer_norm, x, x, scale, scale) for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, first, second)


X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.layer_norm(X, np.ones(2)), ValueError, r"scale has shape \(2,\); it must be \(3,\)"),
        (lambda: nn.layer_norm(X, None, X), ValueError, r"offset has shape \(2, 3\)"),
        (lambda: nn.rms_norm(X, residual=X[0]), ValueError, r"residual has shape \(3,\)"),
        (lambda: nn.rms_norm(X, return_sum=1), TypeError, "return_sum is 1"),
        (lambda: nn.normalize(X[0, 0]), ValueError, r"x has shape \(\)"),
        (lambda: nn.normalize(X.astype(int)), TypeError, "x has dtype int64"),
        (lambda: nn.layer_norm(X, eps=-1e-5), ValueError, "eps is -1e-05"),
        (lambda: nn.normalize(X, eps=jnp.float32("nan")), ValueError, "eps is nan"),
        (lambda: nn.rms_norm(X, eps=X[0]), ValueError, r"eps has shape \(3,\)"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
