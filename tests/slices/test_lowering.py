"""What a GPU is given, which the interpreter does not show."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import apitensor as xp
from apitensor import slices
from apitensor.slices import span, view
from tests.support import kernels_in, lower_for_cuda

pytestmark = pytest.mark.kernels

SQUARE = jax.ShapeDtypeStruct((2048, 2048), "bfloat16")
ALIAS = "stablehlo.output_operand_alias<"


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (np.s_[:512, :2000], np.s_[8:520, 16:2016]),
        (np.s_[:512, 3:2003], np.s_[8:520, 1:2001]),
        (np.s_[5, 5], np.s_[3:515, 1:2001]),
        (np.s_[:512, ::-2], np.s_[::4, 1::2]),
        (np.s_[:512, None, 1:2001], None),
    ],
    ids=["aligned", "shifted", "fill", "strided", "no out"],
)
def test_every_kind_of_tile_is_one_launch_in_place(source, target):
    with xp.implementation("pallas"):
        text = lower_for_cuda(lambda c, a: slices.copy(view(a)[source], out=target and view(c)[target]), SQUARE, SQUARE)
    assert kernels_in(text) == ["slices_apply"]
    assert text.count(ALIAS) == (target is not None)


def test_vmap_is_one_launch_and_no_loop():
    def append(cache, token, position):
        return slices.copy(token, out=view(cache)[span(position, 2)])

    shapes = [((2, 70_000, 4, 8), "float32"), ((2, 70_000, 8), "float32"), ((2, 70_000), "int32")]
    text = lower_for_cuda(jax.vmap(jax.vmap(append)), *(jax.ShapeDtypeStruct(*x) for x in shapes))
    assert kernels_in(text) == ["slices_apply"]
    assert "stablehlo.while" not in text


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "uint32", "bfloat16", "float16", "float32"])
def test_every_dtype_lowers_with_traced_starts(dtype):
    def run(c, a, i):
        out = view(c)[span(i, 300), 3:2003]
        return slices.apply(lambda *x: jnp.maximum(x[0] * x[1], x[2]), out, view(a)[i, span(i, 2000)], True, out=out)

    array = jax.ShapeDtypeStruct((512, 2049), dtype)
    assert kernels_in(lower_for_cuda(run, array, array, 0)) == ["slices_apply"]


REAL_FUNCTIONS = """abs acos acosh asin asinh atan atanh ceil cos cosh exp expm1 floor isfinite log log1p log2 negative
    round sign signbit sin sinh sqrt square tan tanh trunc"""
INTEGER_FUNCTIONS = "bitwise_left_shift bitwise_right_shift bitwise_xor floor_divide maximum pow remainder"


@pytest.mark.parametrize(
    ("dtype", "unary", "binary"),
    [
        ("float32", REAL_FUNCTIONS, "atan2 divide minimum pow remainder"),
        ("float64", "exp round tanh", "maximum"),
        ("int64", "abs bitwise_invert negative sign", INTEGER_FUNCTIONS),
    ],
    ids=["float32", "float64", "int64"],
)
def test_the_standard_functions_lower(dtype, unary, binary):
    def total(a, b):
        terms = [getattr(xp, name)(a) for name in unary.split()] + [getattr(xp, name)(a, b) for name in binary.split()]
        return sum(term.astype(dtype) for term in terms)

    with xp.implementation("pallas"), jax.enable_x64(dtype.endswith("64")):
        array = jax.ShapeDtypeStruct((2**20,), dtype)
        assert kernels_in(lower_for_cuda(lambda a, b: slices.apply(total, a, b), array, array)) == ["slices_apply"]


def test_auto_leaves_to_xla_what_that_can_fuse_at_no_loss():
    def launches(function):
        return len(kernels_in(lower_for_cuda(function, SQUARE, SQUARE)))

    assert launches(lambda c, a: slices.multiply(view(a)[1:, 3:], view(c)[:-1, :-3]).sum()) == 0
    assert launches(lambda c, a: slices.add(view(a)[4:], 1, out=view(c)[:-4])) == 0
    assert launches(lambda c, a: slices.add(view(a)[4:], view(c)[:-4], out=view(c)[:-4])) == 1
    assert launches(lambda c, a: slices.fill(view(c)[:-4], 1)) == 1


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_a_window_past_element_two_to_the_31_lowers(dtype):
    def add(x, start):
        return slices.add(view(x)[span(start, 4000)], 1, out=view(x)[span(start, 4000)])

    text = lower_for_cuda(add, jax.ShapeDtypeStruct((2**32 + 5,), dtype), np.uint32(0))
    assert kernels_in(text) == ["slices_apply"]


def test_the_destination_is_aliased_inside_a_loop():
    def run(x):
        return lax.fori_loop(0, 4, lambda row, x: slices.fill(view(x)[span(row, 2)], row), x)

    text = lower_for_cuda(run, SQUARE, donate_argnums=0)
    assert (kernels_in(text), text.count(ALIAS)) == (["slices_apply"], 1)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((16, 16), "float32"), ((2**20,), "complex64")],
    ids=["small", "complex"],
)
def test_what_the_kernel_does_not_serve_is_left_to_xla(shape, dtype):
    assert kernels_in(lower_for_cuda(lambda x: slices.fill(view(x)[1:], 1), jax.ShapeDtypeStruct(shape, dtype))) == []


def test_small_writes_at_each_members_own_position_are_one_launch():
    append = jax.vmap(lambda cache, token, position: slices.copy(token, out=view(cache)[position]))
    text = lower_for_cuda(append, np.zeros((4, 8, 16), "float32"), np.ones((4, 16), "float32"), np.arange(4))
    assert kernels_in(text) == ["slices_apply"]
