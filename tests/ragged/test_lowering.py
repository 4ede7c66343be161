"""Every ragged kernel lowers for CUDA, which the interpreter does not show."""

import jax
import pytest

import apitensor as xp
from apitensor import ragged
from tests.ragged.reference import match
from tests.support import kernels_in, lower_for_cuda

pytestmark = pytest.mark.kernels

MATCH_KERNELS = ["match_gradients", "match_matrix", "match_projection", "match_w_gradient"]


def operands(dtype, rows=640, width=100, members=()):
    shapes = [(rows, width), (width, 3, width), (900, width), (11,), (11,)]
    return [jax.ShapeDtypeStruct(members + s, dtype if len(s) > 1 else "int32") for s in shapes]


def loss_and_gradient(*operands):
    return jax.value_and_grad(lambda *a: match(*a, size=9000, precision=None).values.sum(), (0, 1, 2))(*operands)


def main_kernels(text):
    return sorted(name for name in kernels_in(text) if name != "schedule")


@pytest.mark.parametrize(("rows", "width"), [(640, 100), (64, 128), (640, 300)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_gpu_gets_one_kernel_forward_and_three_backward(dtype, rows, width):
    with xp.implementation("pallas"):
        kernels = main_kernels(lower_for_cuda(loss_and_gradient, *operands(dtype, rows, width)))
    assert kernels == MATCH_KERNELS


def test_a_gradient_that_the_program_drops_is_not_computed():
    def results_of_the_kernel(function):
        lines = lower_for_cuda(function, *operands("bfloat16")).splitlines()
        (call,) = (line for line in lines if "apitensor_match_gradients" in line and "custom_call" in line)
        return call.rpartition("->")[2]

    of_y = "x900x100x"
    assert of_y in results_of_the_kernel(loss_and_gradient)
    assert of_y not in results_of_the_kernel(lambda *a: loss_and_gradient(*a)[1][:2])


def test_vmap_adds_no_launch_and_no_loop():
    text = lower_for_cuda(jax.vmap(jax.vmap(loss_and_gradient)), *operands("bfloat16", members=(2, 70_000)))
    assert main_kernels(text) == MATCH_KERNELS
    assert "stablehlo.while" not in text


def test_an_activation_is_applied_inside_the_kernel():
    text = lower_for_cuda(lambda *a: match(*a, size=9000, activation=jax.nn.silu).values, *operands("bfloat16"))
    assert main_kernels(text) == ["match_matrix"]
    assert "stablehlo.exponential" not in text


def test_a_long_x_is_pooled_with_no_projection_in_memory():
    def pool(x, w, y, x_offsets, y_offsets):
        return ragged.match_topk(ragged.Ragged(x, x_offsets), w, ragged.Ragged(y, y_offsets), (1, 8)).values

    assert main_kernels(lower_for_cuda(pool, *operands("bfloat16", width=96))) == ["match_topk"]


POOLINGS = {
    "topk_mean": lambda x, w, y: ragged.topk_mean(ragged.match_matrix(x, w, y, size=9000), (1, 16)).values,
    "match_topk": lambda x, w, y: ragged.match_topk(x, w, y, (1, 3), activation=jax.nn.relu).values,
    "maxsim": lambda x, w, y: ragged.maxsim(x, y),
}


@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 48), ("float32", 1024)])
@pytest.mark.parametrize("name", POOLINGS)
def test_poolings_are_kernels_forward_and_backward(name, dtype, width):
    def loss(x, w, y, x_offsets, y_offsets):
        return POOLINGS[name](ragged.Ragged(x, x_offsets), w, ragged.Ragged(y, y_offsets)).sum()

    shapes = operands(dtype, width=width)
    assert name in main_kernels(lower_for_cuda(loss, *shapes))
    backward = {
        "topk_mean": {"match_gradients"},
        "match_topk": {"winners_row_gradient", "winners_y_gradient"},
        "maxsim": {"winners_row_gradient", "maxsim_gradient"},
    }[name]
    assert {name, *backward} <= set(main_kernels(lower_for_cuda(jax.grad(loss, (0, 1, 2)), *shapes)))


def test_a_large_maxsim_takes_the_kernels_with_several_warpgroups():
    def loss(x, y, x_offsets, y_offsets):
        return ragged.maxsim(ragged.Ragged(x, x_offsets), ragged.Ragged(y, y_offsets)).sum()

    shapes = [((8192, 128), "bfloat16"), ((99_999, 128), "bfloat16"), ((129,), "int32"), ((701,), "int32")]
    lowered = lower_for_cuda(jax.grad(loss, (0, 1)), *(jax.ShapeDtypeStruct(*x) for x in shapes))
    assert {"maxsim_large", "maxsim_large_gradient", "maxsim_large_query_gradient"} <= set(main_kernels(lowered))


def test_the_gradient_for_a_large_k_gets_no_kernel_that_grows_with_k():
    def loss(x, w, y, x_offsets, y_offsets):
        return ragged.match_topk(ragged.Ragged(x, x_offsets), w, ragged.Ragged(y, y_offsets), (500,)).values.sum()

    assert "winners_y_gradient" not in kernels_in(lower_for_cuda(jax.grad(loss, 2), *operands("bfloat16")))


def test_no_integer_is_taken_for_unsigned(monkeypatch):
    """Mosaic does that to the result of a choice, if it is given a scalar to choose."""
    from jax.experimental.mosaic.gpu import FragmentedArray

    def select(condition, chosen, other, select=FragmentedArray.select):
        result = select(condition, chosen, other)
        assert result.is_signed == chosen.is_signed
        return result

    def loss(x, w, y, x_offsets, y_offsets):
        return sum(
            pool(ragged.Ragged(x, x_offsets), w, ragged.Ragged(y, y_offsets)).sum() for pool in POOLINGS.values()
        )

    monkeypatch.setattr(FragmentedArray, "select", select)
    assert len(set(main_kernels(lower_for_cuda(jax.grad(loss, (0, 1, 2)), *operands("bfloat16", 64, 36))))) == 11
