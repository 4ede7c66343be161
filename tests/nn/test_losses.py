import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.test_util import check_grads

import apitensor as xp
from apitensor import nn
from apitensor.nn import _loss_rules
from tests.nn import row_reference as reference
from tests.nn.row_reference import TOLERANCE, labels_for, normal
from tests.support import assert_close, gpu, lower_for_cuda, rounded


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(_loss_rules, "_rows_within", lambda *_: 4)


def with_gradients(function, labels, *operands, dtype="float32", cotangent=1.0, **options):
    @jax.jit
    def run(labels, *operands):
        result, pull_back = jax.vjp(lambda *moving: function(*moving, labels, **options), *operands)
        return result, *pull_back(jnp.asarray(cotangent, result.dtype))

    return run(labels, *(jnp.asarray(x.astype(jnp.dtype(dtype))) for x in operands))


def with_bias(x, w, bias, labels, **options):
    return nn.linear_cross_entropy(x, w, labels, bias=bias, **options)


def mean_of(losses, labels):
    return losses.sum() / (labels >= 0).sum()


@pytest.mark.parametrize(
    ("shape", "dtype", "smoothing"),
    [
        ((2, 2, 50_257), "float32", 0.1),  # unaligned, and too long for shared memory
        ((9, 1003), "bfloat16", 0.0),
        ((5, 2), "float16", 1.0),
        gpu((300, 50_257), "bfloat16", 0.0),
        gpu((20, 256_000), "bfloat16", 0.1),
        gpu((20, 128_256), "float16", 0.0),
    ],
)
def test_values_and_gradients_agree_with_numpy(path, shape, dtype, smoothing):
    logits, labels = 4 * normal(*shape, dtype=dtype), labels_for(*shape[:-1], classes=shape[-1])
    logits[labels < 0] = np.nan
    loss, gradient = with_gradients(nn.cross_entropy, labels, logits, dtype=dtype, smoothing=smoothing)
    losses, expected = reference.cross_entropy(logits, labels, smoothing=smoothing)
    assert (loss.dtype, gradient.dtype) == ("float32", dtype)
    assert_close(loss, mean_of(losses, labels), 1e-5)
    slack = float(jnp.finfo(dtype).smallest_subnormal) + 1e-6 * smoothing / shape[-1]
    np.testing.assert_allclose(np.asarray(gradient, float), expected, rtol=2 * TOLERANCE[dtype], atol=slack)


def test_huge_logits_and_classes_at_minus_infinity(path):
    noise, labels, weights = normal(5, 301), np.array([7, 300, 0, 299, 5], np.int32), normal(5)
    logits = rounded(noise * [[1], [1], [1e4], [1], [1]] + [[1e4], [-1e4], [0], [0], [0]], "float32")
    logits[3, :299] = logits[4, ::2] = -np.inf
    run = jax.jit(
        functools.partial(with_gradients, nn.cross_entropy, labels, logits, cotangent=weights, reduction="none")
    )
    actual, expected = run(smoothing=0.0), reference.cross_entropy(logits, labels, weights)
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-5)
    assert_close(actual[1], expected[1], 1e-5)


@pytest.mark.parametrize(
    ("rows", "classes", "dtype", "reduction", "biased"),
    [
        ((2, 5), 131, "bfloat16", "mean", False),
        ((7,), 300, "float32", "none", True),
        ((3, 3), 77, "float16", "sum", True),
        gpu((11,), 50_257, "bfloat16", "mean", True),
    ],
)
def test_values_and_gradients_of_a_linear_layer_agree_with_numpy(
    path, small_chunks, rows, classes, dtype, reduction, biased
):
    x, w, labels = (
        normal(*rows, 24, dtype=dtype),
        normal(classes, 24, dtype=dtype) / 4,
        labels_for(*rows, classes=classes),
    )
    x[labels < 0], biases = np.nan, [normal(classes, dtype=dtype)] * biased
    cotangent, function = (
        normal(*rows) if reduction == "none" else 3.0,
        with_bias if biased else nn.linear_cross_entropy,
    )
    options = {"dtype": dtype, "cotangent": cotangent, "reduction": reduction, "smoothing": 0.25}
    actual = with_gradients(function, labels, x, w, *biases, **options)
    weights = cotangent / ((labels >= 0).sum() if reduction == "mean" else 1)
    losses, *gradients = reference.linear_cross_entropy(x, w, sum(biases), labels, weights, 0.25)
    for result, expected in zip(
        actual, (losses if reduction == "none" else losses.sum() * weights / 3, *gradients), strict=False
    ):
        assert_close(result, expected, 2 * TOLERANCE[dtype])


def test_small_probabilities_reach_a_float16_gradient(path):
    """Each is about 2⁻¹⁰, and has a weight of 2⁻¹⁸, which together are too small for float16."""
    x, w, labels = np.full((3, 1), 1024.0), np.zeros((1000, 1)), np.zeros(3, np.int32)
    *_, dw = with_gradients(nn.linear_cross_entropy, labels, x, w, dtype="float16", cotangent=2.0**-18, reduction="sum")
    assert_close(dw[1:], reference.linear_cross_entropy(x, w, 0, labels, 2.0**-18)[2][1:], 0.01)


def test_the_gradient_of_w_is_summed_in_float32(small_chunks):
    x, w, labels = np.ones((2048, 1)), np.zeros((2, 1)), np.zeros(2048, np.int32)
    *_, dw = with_gradients(nn.linear_cross_entropy, labels, x, w, dtype="bfloat16", reduction="sum")
    assert dw.tolist() == [[-1024], [1024]]


def _gradient_and_shapes(rows):
    shapes = ((rows, 64), "bfloat16"), ((50_257, 64), "bfloat16"), ((rows,), "int32")
    return jax.value_and_grad(nn.linear_cross_entropy, (0, 1)), *(jax.ShapeDtypeStruct(*x) for x in shapes)


def test_temporaries_are_a_few_rows_of_logits():
    function, *shapes = _gradient_and_shapes(100_000)
    with xp.implementation("xla"):
        assert jax.jit(function).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 2000 * 50_257 * 4


@pytest.mark.kernels
def test_a_gpu_gets_three_products_and_one_kernel_for_each_chunk():
    text = lower_for_cuda(*_gradient_and_shapes(100_000))
    assert (text.count("stablehlo.dot_general"), text.count("@mosaic_gpu")) == (3, 1)
    assert "100000x50" not in text


def test_with_no_label_to_count_the_mean_is_zero(path):
    for rows in 0, 2:
        loss, gradient = with_gradients(nn.cross_entropy, np.full(rows, 7), np.full((rows, 9), np.nan), ignore=7)
        assert (loss.item(), np.any(gradient)) == (0, False)
    actual = with_gradients(nn.linear_cross_entropy, np.zeros(0, np.int32), np.ones((0, 2)), np.ones((3, 2)))
    assert not any(map(np.any, actual))


def test_a_traced_label_out_of_range_gives_nan_in_its_own_row(path):
    labels = np.array([1, 9, -1, 2**31 - 1, -100, 8], np.int32)
    results = with_gradients(nn.cross_entropy, labels, normal(6, 9), cotangent=np.ones(6), reduction="none")
    for is_nan in np.isnan(results[0]), np.isnan(results[1]).all(1), np.isnan(results[1]).any(1):
        assert np.flatnonzero(is_nan).tolist() == [1, 2, 3]


def test_checkify_reports_such_a_label():
    error, _ = checkify.checkify(jax.jit(nn.cross_entropy))(jnp.ones((1, 3)), jnp.array([3]))
    assert "a label is neither one of the 3 classes nor -100" in error.get()


def test_labels_of_any_integer_dtype():
    logits = normal(2, 200).astype("float32")
    expected = reference.cross_entropy(logits, np.array([156, 3]))[0].mean()
    assert_close(jax.jit(nn.cross_entropy)(logits, np.array([156, 3], np.uint8)), expected, 1e-5)  # 156 is -100 + 256
    assert_close(jax.jit(lambda x: nn.cross_entropy(x, np.array([156, 3], np.int64)))(logits), expected, 1e-5)
    assert isinstance(nn.cross_entropy(logits, xp.asarray([156, 3])), xp.Array)


def test_vmap_maps_any_operand(path):
    logits, labels = normal(3, 21), np.array([[1, 20, -100], [0, 5, 5]], np.int32)
    mapped = jax.vmap(nn.cross_entropy, (None, 0))
    losses, gradient = with_gradients(mapped, labels, logits, dtype="float32", cotangent=[1.0, 2.0])
    first, second = (reference.cross_entropy(logits, own) for own in labels)
    assert_close(losses, [first[0].sum() / 2, second[0].mean()], 1e-5)
    assert_close(gradient, first[1] + 2 * second[1], 1e-5)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_derivatives_of_first_and_second_order_equal_differences(small_chunks, reduction):
    def function(x, w, bias, smoothing=0.2):
        labels, options = labels_for(6, classes=5), {"smoothing": smoothing, "reduction": reduction}
        return with_bias(x, w, bias, labels, **options) + nn.cross_entropy(x @ w.T, labels, **options)

    with jax.enable_x64(True):
        operands = tuple(map(jnp.asarray, (normal(6, 3), normal(5, 3), normal(5))))
        check_grads(jax.jit(function), operands, order=2)
        check_grads(jax.jit(functools.partial(function, *operands)), (0.2,), order=1)


def test_an_exported_model_takes_any_number_of_rows(small_chunks):
    x, w, labels = normal(9, 3).astype("float32"), normal(5, 3).astype("float32"), labels_for(9, classes=5)
    model = jax.jit(lambda x, labels: nn.linear_cross_entropy(nn.normalize(x), w, labels, reduction="none"))
    exported = jax.export.export(model)(*jax.export.symbolic_args_specs((x, labels), ("n, 3", "n")))
    expected = reference.linear_cross_entropy(reference.norm("normalize", x.astype(float), x)[0], w, 0, labels)[0]
    for rows in 2, 9:
        assert_close(exported.call(x[:rows], labels[:rows]), expected[:rows], 1e-5)


def test_the_tangent_of_an_ignored_row_may_be_nan():
    logits, labels = jnp.array([[0.0, 0.0], [jnp.nan, 1.0]]), jnp.array([0, -100])
    tangent = jnp.array([[1.0, 0.0], [jnp.nan, jnp.nan]])
    assert jax.jvp(lambda x: nn.cross_entropy(x, labels), [logits], [tangent])[1] == -0.5


@pytest.mark.gpu
def test_past_2_to_the_31_logits():
    rows, classes, row = 42_800, 50_257, normal(50_257, dtype="bfloat16")

    @jax.jit
    def last_rows(row, labels):
        loss, gradient = jax.value_and_grad(nn.cross_entropy)(jnp.broadcast_to(row, (rows, classes)), labels)
        return loss, gradient[-2:]

    with xp.implementation("pallas"):
        loss, gradient = last_rows(jnp.asarray(row, "bfloat16"), jnp.full(rows, 50_000))
    losses, expected = reference.cross_entropy(np.stack([row, row]), np.full(2, 50_000), 1 / rows)
    assert_close(loss, losses[0], 1e-5)
    np.testing.assert_allclose(np.asarray(gradient, float), expected, rtol=TOLERANCE["bfloat16"])


X, W, LABELS = np.ones((2, 3), np.float32), np.ones((5, 3), np.float32), np.array([0, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.cross_entropy(X, LABELS * 1.0), TypeError, "labels has dtype float64; it must hold integers"),
        (lambda: nn.cross_entropy(X, [0, 1]), TypeError, "labels is of type list"),
        (lambda: nn.cross_entropy(X, LABELS[:, None]), ValueError, r"labels has shape \(2, 1\).* must be \(2,\)"),
        (lambda: nn.cross_entropy(X, jnp.array([0, 3])), IndexError, r"labels\[1\] is 3; .* 3 classes"),
        (lambda: nn.cross_entropy(X, LABELS - 1), IndexError, r"labels\[0\] is -1"),
        (lambda: nn.cross_entropy(X, LABELS + 2**32), IndexError, r"labels\[0\] is 4294967296"),
        (lambda: nn.cross_entropy(X[:, :0], LABELS), ValueError, "at least one class"),
        (lambda: nn.cross_entropy(X, LABELS, smoothing=1.5), ValueError, "smoothing is 1.5; it must be from 0 to 1"),
        (lambda: nn.cross_entropy(X, LABELS, reduction="max"), ValueError, "reduction"),
        (lambda: nn.cross_entropy(X, LABELS, ignore=0.5), TypeError, "ignore"),
        (lambda: nn.linear_cross_entropy(X, W.T, LABELS), ValueError, r"w has shape \(3, 5\).*\(classes, 3\)"),
        (lambda: nn.linear_cross_entropy(X, W, LABELS, bias=X[0]), ValueError, r"bias has shape \(3,\)"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
