"""The names beyond the standard mean what they mean in NumPy."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from tests.numpy.calls import DATA

pytestmark = pytest.mark.usefixtures("x64")


def evaluate(call, space, convert):
    return eval(call, {"xp": space, "np": np, **{name: convert(data) for name, data in DATA.items()}})


def assert_agrees(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-13, atol=1e-14, strict=True)


def test_dot_sums_over_the_last_axis_but_one_of_its_second_operand():
    assert_agrees(evaluate("xp.dot(m, t)", xp, xp.asarray), np.einsum("ik,bkj->ibj", DATA["m"], DATA["t"]))


def test_bincount_needs_only_its_bins_to_be_concrete():
    assert jax.jit(lambda w: xp.bincount(xp.asarray([1, 1])[:0], w[:0], 2))(np.ones(2)).tolist() == [0, 0]
    assert jax.jit(lambda w: xp.bincount(np.array([1, 1]), w))(np.ones(2)).tolist() == [0, 2]


def test_a_median_neither_overflows_nor_rounds_its_integers():
    with jax.enable_x64(False):
        assert xp.median(xp.asarray([3e38, 3e38])).item() == np.float32(3e38)
        assert xp.median(xp.asarray([-(2**30) - 1, 2**30 + 2])).item() == 0.5


def test_in_and_bytes():
    x = xp.asarray([[1, 2], [3, 4]], dtype=xp.int8)
    assert [value in x for value in (4, 5, 2.0, 2.5, 300, [1, 9], None, x[0, 0])] == [1, 0, 1, 0, 0, 1, 0, 1]
    assert bytes(x.T) == b"\1\3\2\4"


@pytest.mark.parametrize("mode", ["largest", "smallest"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "bfloat16", "float32"])
def test_top_k_gives_the_best_first_and_ties_to_the_lower_index(dtype, mode):
    data = np.random.default_rng(0).integers(-2, 3, (37, 2)).astype(jnp.dtype(dtype))
    values, indices = xp.top_k(xp.asarray(data), 20, axis=0, mode=mode)
    expected = np.argsort(data.astype(float) * (-1 if mode == "largest" else 1), axis=0, stable=True)[:20]
    np.testing.assert_array_equal(np.asarray(indices), expected, strict=True)
    np.testing.assert_array_equal(np.asarray(values), np.take_along_axis(data, expected, 0), strict=True)


def test_top_k_orders_zeros_and_nan_as_sort_does_and_has_a_gradient():
    x = xp.asarray([np.nan, -0.0, 0.0, -np.inf, 1])
    assert xp.top_k(x, 5).indices.tolist() == [4, 1, 2, 3, 0]
    assert xp.top_k(x, 5, mode="smallest").indices.tolist() == [3, 1, 2, 4, 0]
    assert xp.top_k(x[1:], 3).indices.tolist() == [3, 0, 1]
    assert xp.top_k(x[:0], 0).values.shape == (0,)
    assert jax.jit(jax.grad(lambda x: xp.top_k(x, 2).values.sum()))(np.array([3.0, 1, 2])).tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("statement", "error", "message"),
    [
        ("xp.top_k(v, 5)", ValueError, "k is 5; it must be at most 4"),
        ("xp.top_k(v, 1, mode='best')", ValueError, "mode is 'best'"),
        ("xp.top_k(z, 1)", TypeError, "has no order"),
        ("xp.dot(m, m)", ValueError, r"a has shape \(3, 4\) and b \(3, 4\)"),
        ("xp.diag(t)", ValueError, "1 or 2 axes"),
        ("xp.pad(v, -1)", ValueError, "pad_width is -1"),
        ("xp.pad(m, (1, 2, 3))", ValueError, "must broadcast"),
        ("xp.pad(i, 1, constant_values=0.5)", TypeError, "without changing kind"),
        ("xp.pad(v, 1, 'edge', constant_values=1)", ValueError, "takes no option, but it got constant_values"),
        ("xp.bincount(i - 9)", ValueError, "each must be an index from 0 up"),
        ("xp.bincount(v)", TypeError, "integer dtype"),
        ("xp.bincount(i, v)", ValueError, "weights has shape"),
        ("__import__('jax').jit(xp.bincount)(i)", TypeError, "depends on the data"),
        ("xp.concatenate([v], dtype='int8')", TypeError, "without changing kind"),
        ("xp.nan_to_num(np.ones(1), False)", TypeError, "only an Array can be changed"),
        ("i.view(complex)", ValueError, "must hold whole complex128 numbers"),
        ("v.view('int8').__setitem__(0, 1)", ValueError, "read-only"),
        ("xp.float", AttributeError, "no attribute 'float'; use xp.float32, xp.float64"),
        ("xp.cat", AttributeError, "use xp.concat"),
        ("xp.solve", AttributeError, "use xp.linalg.solve"),
        ("xp.float8_e5m2", AttributeError, "use jax.numpy.float8_e5m2"),
        ("v.sqrt", AttributeError, r"use xp.sqrt\(x\)"),
        ("xp.nonesuch", AttributeError, "has no attribute 'nonesuch'$"),
        ("v.fill_", AttributeError, r"no attribute 'fill_'; use x.fill\(value\)"),
        ("v.median", AttributeError, r"use xp.median\(x\)"),
    ],
)
def test_an_error_says_what_is_allowed(statement, error, message):
    with pytest.raises(error, match=message):
        evaluate(statement, xp, xp.asarray)


def test_a_device_can_be_copied_and_pickled():
    for device in (xp.zeros(1).device, jax.devices()[-1]):
        assert copy.deepcopy(device) == pickle.loads(pickle.dumps(device)) == device
