"""What a GPU is given, which the interpreter does not show."""

import jax
import pytest

import apitensor as xp
from apitensor import optim
from tests.support import kernels_in, lower_for_cuda

pytestmark = pytest.mark.kernels

GUARDS = {"clip_norm": 1.0, "skip_nonfinite": True}


def lower(opt, params, method="step", transform=lambda function: function):
    state = jax.eval_shape(transform(opt.init), params)
    arguments = (params, params, state) if method == "step" else (params, state, params)
    with xp.implementation("pallas"):
        return lower_for_cuda(transform(getattr(opt, method)), *arguments)


def leaves(dtype, *shapes):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def test_a_hundred_leaves_of_a_dtype_take_one_launch_for_each_pass():
    params = leaves("float32", *[(128, 64)] * 100) + leaves("bfloat16", (64,))
    text = lower(optim.adamw(0.1, clip_norm=1.0), params)
    assert sorted(kernels_in(text)) == ["norm", "norm", "update", "update"]
    assert text.count("#stablehlo.output_operand_alias") == 100 * 3 + 4  # parameters and moments, in place


@pytest.mark.parametrize(
    ("opt", "dtype", "method"),
    [
        (optim.sgd(0.1, 0.9, True, "bfloat16", **GUARDS), "float16", "step"),
        (optim.rmsprop(0.1, centered=True, momentum=0.9, bias_correction=True), "float32", "update"),
        (optim.adagrad(0.1, maximize=True), "float32", "step"),
        (optim.adamw(0.1, nesterov=True, **GUARDS), "bfloat16", "update"),
        (optim.lion(0.1), "float32", "step"),
    ],
)
def test_every_rule_lowers(opt, dtype, method):
    assert kernels_in(lower(opt, leaves(dtype, (40,), (64,)), method)).count("update") == 1


def test_a_leaf_past_2_to_the_32_elements_lowers():
    text = lower(optim.adam(0.1, **GUARDS), leaves("bfloat16", (2**32 + 5,), (3,)))
    assert sorted(kernels_in(text)) == ["norm", "update"]


def test_vmap_adds_no_launch_and_no_loop():
    text = lower(optim.adam(0.1, **GUARDS), leaves("float32", (70_000, 32), (70_000, 64)), transform=jax.vmap)
    assert sorted(kernels_in(text)) == ["norm", "update"]
    assert "stablehlo.while" not in text


def test_launches_that_are_alike_are_lowered_once(caplog):
    with caplog.at_level("DEBUG", "apitensor"):
        text = lower(optim.adam(0.1), leaves("float32", *[(8, 4)] * 200, *[(4,)] * 50))
    assert (len(kernels_in(text)), caplog.messages) == (4, ["update: Pallas kernel"] * 2)  # three alike, and the rest
