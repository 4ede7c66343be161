"""What a GPU is given, which the interpreter does not show."""

import jax
import pytest

import apitensor as xp
from apitensor import nn
from apitensor.slices import view
from tests.nn.reference import ACTIVATIONS
from tests.support import kernels_in, lower_for_cuda

pytestmark = pytest.mark.kernels


def launches(function, *shapes, dtype="bfloat16", implementation="pallas"):
    def both(*arguments):
        results, pull_back = jax.vjp(function, *arguments)
        return results, pull_back(results)

    with xp.implementation(implementation):
        return kernels_in(lower_for_cuda(both, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_gpu_gets_one_kernel_forward_and_one_backward(name):
    kernel = name.removeprefix("tanh_")
    function = ACTIVATIONS[name][0]
    assert launches(lambda x, b: function(x, bias=b), (4099, 2047), (2047,)) == [kernel, f"{kernel}_gradient"]


@pytest.mark.parametrize(
    ("name", "function", "shapes"),
    [
        ("silu", jax.vmap(lambda x, b: nn.silu(x, bias=b), (0, None)), [(70_000, 512), (512,)]),
        ("geglu", lambda x, b: nn.geglu(x, bias=b), [(4096, 8192), (8192,)]),
        ("lstm_gates", lambda g, c, b: nn.lstm_gates(g, c, bias=b), [(8192, 4096), (8192, 1024), (4096,)]),
        ("mse", nn.mse, [(4096, 4096)] * 2),
        ("lambda", nn.fuse(lambda x, a: x + xp.sin(a * x) ** 2 / a), [(4096, 4096), (4096,)]),
    ],
)
def test_so_do_gates_losses_mapped_and_fused_functions(name, function, shapes):
    assert launches(function, *shapes, dtype="float32") == [name, f"{name}_gradient"]


def test_small_arrays_are_left_to_xla():
    assert launches(nn.gelu, (64, 1024), implementation="auto") == []


MATRIX, TALL, ROW = (4096, 1024), (16384, 1024), (1024,)


@pytest.mark.parametrize(
    ("function", "shapes", "dtype", "expected"),
    [
        (lambda a, c: c + 2 * nn.silu(a * c), [MATRIX] * 2, "bfloat16", []),
        (lambda a: nn.relu(a).sum(), [MATRIX], "bfloat16", []),
        (lambda a, b: nn.gelu(a, bias=b), [MATRIX, ROW], "float32", []),
        (lambda a, b: nn.gelu(a, bias=b), [MATRIX, ROW], "bfloat16", ["gelu", "gelu_gradient"]),
        (lambda a, b: nn.sigmoid(a, bias=b), [MATRIX, ROW], "bfloat16", ["sigmoid", "sigmoid_gradient"]),
        (lambda a, b: nn.sigmoid(a * a, bias=b), [TALL, ROW], "float16", []),
        (lambda a, b: nn.tanh(a * a, bias=b), [TALL, ROW], "bfloat16", []),
        (lambda a, b: nn.tanh(a * a, bias=b), [MATRIX, ROW], "bfloat16", ["tanh_gradient"]),
        (lambda a, b: nn.tanh(a @ a[:1024], bias=b * b), [TALL, ROW], "bfloat16", ["tanh_gradient"]),
        (lambda a, b: nn.gelu(a * a, bias=b), [TALL, ROW], "bfloat16", ["gelu", "gelu_gradient"]),
        (nn.swiglu, [MATRIX], "bfloat16", ["swiglu", "swiglu_gradient"]),
        (nn.lstm_gates, [(4096, 4096), MATRIX], "float32", ["lstm_gates_gradient"]),
        (nn.relu, [(4099, 1023)], "float32", ["relu", "relu_gradient"]),
    ],
)
def test_auto_keeps_the_kernel_only_where_xla_is_far_slower(function, shapes, dtype, expected):
    assert launches(function, *shapes, dtype=dtype, implementation="auto") == expected


@pytest.mark.parametrize(
    ("name", "function", "dtype"),
    [
        ("dsigmoid", nn.dsigmoid, "float16"),
        ("dtanh", nn.dtanh, "float32"),
        ("dmax", lambda x: nn.dmax(x, 0.5), "bfloat16"),
        ("dmin", lambda x: nn.dmin(x, 1), "int8"),
        ("relu6", nn.relu6, "int32"),
        ("dmse", lambda x: nn.dmse(x, x[0]), "float32"),
        ("swiglu", nn.swiglu, "float16"),
        ("slices_apply", lambda x: nn.gelu(view(x)[1:], bias=view(x)[0], out=view(x)[1:]), "bfloat16"),
    ],
)
def test_derivative_forms_integers_and_windows_are_one_kernel(name, function, dtype):
    with xp.implementation("pallas"):
        assert kernels_in(lower_for_cuda(function, jax.ShapeDtypeStruct((4096, 1024), dtype))) == [name]


def test_more_than_two_to_the_31_elements_lower():
    assert launches(lambda x, b: nn.relu(x, bias=b), (2**18 + 8, 2**13), (2**13,)) == ["relu", "relu_gradient"]


def test_float32_lowers_with_x64_on():
    with jax.enable_x64(True):
        assert launches(lambda x, b: nn.elu(x, bias=b), (4099, 515), (515,), dtype="float32") == ["elu", "elu_gradient"]


def test_xla_on_a_gpu_gets_nothing_that_is_meant_for_a_cpu():
    x = jax.ShapeDtypeStruct((64, 1024), "float32")
    text = lower_for_cuda(jax.grad(lambda gate, up: nn.swiglu(gate, up).sum(), (0, 1)), x, x)
    assert not any(f"stablehlo.{name}" in text for name in ("floor", "optimization_barrier", "reduce_precision"))
