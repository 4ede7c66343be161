"""The three print styles, and the options behind `repr`."""

import re
import threading
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from tests.saving.samples import DTYPES, random_bits

NAN, INF = float("nan"), float("inf")
SHAPES = [(), (5,), (3, 1), (2, 3, 4), (2, 1, 2, 1, 3)]


def on_cpu(data):
    return xp.asarray(data, device=jax.devices("cpu")[0])


def elements(text):
    """What stands between the name and the shape, without the spaces that align it."""
    return re.sub(r"\s", "", text[text.find("(") + 1 : text.rindex("]") + 1])


def test_the_default_style_shows_elements_shape_dtype_and_device():
    x = on_cpu(np.array([[1 / 3, 2], [NAN, -INF]], "float32"))
    expected = "xp.Array([[0.3333, 2.    ],\n          [   nan,   -inf]], shape=(2, 2), dtype=float32, device=cpu:0)"
    assert xp.format_array(x) == repr(x) == str(x) == f"{x}" == expected
    assert repr(on_cpu(np.ones((0, 2), bool))) == "xp.Array([], shape=(0, 2), dtype=bool, device=cpu:0)"
    assert xp.format_array(np.int8(3)) == "np.array(3, shape=(), dtype=int8, device=cpu)"
    assert xp.format_array(jnp.asarray(x)).startswith("jax.Array([[0.3333,")


def test_a_0d_array_is_formatted_as_a_number():
    x = xp.asarray(0.5)
    assert (f"{x}", f"{x:.2f}") == ("0.5", "0.50")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_precision_counts_digits_after_the_point(dtype):
    assert elements(xp.format_array(xp.asarray([1.28125, 2.0], dtype=dtype), precision=2)) == "[1.28,2.]"


@pytest.mark.parametrize(
    ("shape", "edge"), [((1000,), 3), ((1001,), 3), ((7, 200), 3), ((6, 2, 90), 3), ((7,) * 4, 2), ((5,) * 6, 1)]
)
def test_a_large_array_shows_the_corners_that_numpy_shows(shape, edge):
    data = np.arange(np.prod(shape)).reshape(shape) + 2**40
    expected = elements(np.array2string(data, separator=",", edgeitems=edge))
    assert elements(repr(xp.asarray(data))) == elements(xp.format_array(data)) == expected


def test_an_array_of_many_short_axes_is_shortened_too():
    assert repr(xp.asarray(np.zeros((2,) * 12, "int8"))).startswith("xp.Array(..., shape=(2, 2,")


def test_a_large_array_is_not_fetched_whole(monkeypatch):
    x, asarray, fetched = xp.asarray(np.ones((2000, 2000), "bfloat16")), np.asarray, []
    repr(x)  # Compiling takes memory too.
    monkeypatch.setattr(
        np, "asarray", lambda a, *args, **kwargs: fetched.append(np.size(a)) or asarray(a, *args, **kwargs)
    )
    tracemalloc.start()
    try:
        assert elements(repr(x)).count("1.") == 36
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert max(fetched, default=0) <= 1000
    assert peak < x.nbytes / 10


@pytest.mark.parametrize("style", ["default", "python", "matlab"])
def test_a_tracer_prints_its_shape_and_dtype(style):
    texts = []
    jax.jit(lambda x: texts.append(xp.format_array(x, style=style))).trace(xp.ones((2, 3), dtype=xp.int8))
    assert texts == ["xp.Array(<traced>, shape=(2, 3), dtype=int8)"]


def test_a_concrete_array_prints_its_elements_inside_a_transformation():
    large, texts = xp.arange(2000), []
    jax.jit(lambda: texts.append(repr(large))).trace()
    assert elements(texts[0]) == "[0,1,2,...,1997,1998,1999]"


def test_repr_works_whatever_an_array_holds():
    donated = xp.ones(2, dtype=xp.int8)
    assert repr(jax.tree.map(lambda _: "spec", donated)) == "xp.Array('spec')"
    assert "key<fry>" in repr(xp.Array(jax.random.key(0)))
    jnp.asarray(donated).delete()
    assert repr(donated) == "xp.Array(<deleted>, shape=(2,), dtype=int8)"


@pytest.mark.parametrize("dtype", DTYPES)
def test_python_text_evaluates_to_the_same_values(dtype):
    for shape in [*SHAPES, (1500,), (2, 0)]:
        data = random_bits(dtype, shape)
        pasted = eval(xp.format_array(on_cpu(data), style="python"), {})
        assert repr(pasted) == repr(data.tolist())  # Unlike ==, this tells 0 from −0 and takes NaN for NaN.


def test_python_text_keeps_special_values():
    parts = [NAN, INF, -INF, 0.0, -0.0, 1e300, -5e-324]
    for values in (parts, [complex(real, imaginary) for real in parts for imaginary in parts]):
        assert repr(eval(xp.format_array(np.array(values), style="python"), {})) == repr(values)


# Octave 10.3 reads each of these texts as the values before it.
@pytest.mark.parametrize(
    ("values", "dtype", "text"),
    [
        (2.5, "float64", "2.5"),
        ([NAN, INF, -INF, -0.0, 1e-300], "float64", "[NaN, Inf, -Inf, -0, 1e-300]"),
        ([[0.1, 2], [3, 4]], "float32", "single([0.1, 2;\n        3, 4])"),
        ([7.038530691851209e-26], "float32", "single([7.038530691851209e-26])"),
        ([0.1], "bfloat16", "single([0.100097656])"),
        ([1 - 2j, complex(1, INF), complex(-0.0, 1)], "complex128", "[1-2i, complex(1, Inf), complex(-0, 1)]"),
        (0.1j, "complex64", "single(0+0.1i)"),
        ([True, False], "bool", "logical([1, 0])"),
        ([-3, 2**53 + 1, -(2**63)], "int64", "int64([-3, 0x0020000000000001s64, 0x8000000000000000s64])"),
        ([2**64 - 1], "uint64", "uint64([0xFFFFFFFFFFFFFFFFu64])"),
        ([], "uint8", "uint8(zeros(1, 0))"),
        (np.zeros((2, 0, 3)), "float64", "zeros(2, 0, 3)"),
        ([[[1, 2], [3, 4]]], "float64", "cat(3, [1, 3], ...\n       [2, 4])"),
    ],
)
def test_matlab_text(values, dtype, text):
    assert xp.format_array(on_cpu(np.array(values, dtype)), style="matlab") == text


@pytest.mark.parametrize("shape", SHAPES[1:])
def test_matlab_text_keeps_each_element_at_its_index(shape):
    def cat(axis, *pages):
        return np.concatenate([np.reshape(page, np.shape(page) + (1,) * (axis - np.ndim(page))) for page in pages], -1)

    data = np.random.default_rng(0).normal(size=shape)
    text = xp.format_array(data, style="matlab")
    as_python = text.replace("...", "").replace("[", "[[").replace("]", "]]").replace(";", "], [")
    np.testing.assert_array_equal(np.array(eval(as_python, {"cat": cat})), np.atleast_2d(data), strict=True)


def test_printoptions_nest_and_end_with_their_block():
    x = xp.asarray([0.123456], dtype=xp.float64)
    with pytest.raises(KeyError), xp.printoptions(precision=0):
        with xp.printoptions(style="python"):
            assert (str(x), repr(x)) == ("[0.123456]", "[0.123456]")
            with xp.printoptions(style="default"):
                assert elements(str(x)) == "[0.]"
        raise KeyError
    assert elements(str(x)) == "[0.1235]"


def test_printoptions_leave_other_threads_alone():
    x, texts, go = xp.arange(2), [], threading.Event()
    other = threading.Thread(target=lambda: go.wait() and texts.append(str(x)))
    other.start()
    with xp.printoptions(style="matlab"):
        go.set()
        other.join()
    assert texts[0].startswith("xp.Array([0, 1]")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"style": "julia"}, ValueError, "style is 'julia'; it must be one of 'default', 'python', 'matlab'"),
        ({"precision": -1}, ValueError, "precision is -1; it must be at least 0"),
        ({"precision": 2.5}, TypeError, "precision is 2.5; it must be a concrete integer"),
    ],
)
def test_bad_options_are_refused_at_the_call(options, error, message):
    with pytest.raises(error, match=f"format_array: {message}"):
        xp.format_array(np.ones(1), **options)
    with pytest.raises(error, match=f"printoptions: {message}"):
        xp.printoptions(**options)


@pytest.mark.parametrize(("x", "found"), [([1], "list;"), (np.array(["a"]), "ndarray, with dtype <U1;")])
def test_only_arrays_of_numbers_are_formatted(x, found):
    with pytest.raises(TypeError, match=f"format_array: x is of type {found}"):
        xp.format_array(x)
