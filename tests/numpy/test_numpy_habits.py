"""The names beyond the standard mean what they mean in NumPy."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp

pytestmark = pytest.mark.usefixtures("x64")

rng = np.random.default_rng(14)
DATA = {
    "m": rng.normal(size=(3, 4)),
    "t": rng.normal(size=(2, 4, 3)),
    "v": rng.normal(size=4),
    "i": rng.integers(0, 6, size=7),
    "odd": np.array([np.nan, np.inf, -np.inf, -0.5]),
    "z": np.array([complex(np.nan, np.inf), 1 - 2j]),
}
CALLS = [
    *["xp.array(m, 'float32', ndmin=3)", "xp.concatenate([m, m], 1)", "xp.concatenate(t, None, dtype='float32')"],
    *[
        "xp.concatenate((v, [1.0]))",
        "xp.transpose(t)",
        "xp.transpose(t, (1, 2, 0))",
        "xp.ravel(t, 'F')",
        "xp.cumsum(m)",
    ],
    *["xp.cumprod(m, 1)", "xp.dot(m, v)", "xp.dot(t, m)", "xp.dot(v, v)", "xp.dot(2.0, m)", "xp.outer(m, v)"],
    *["xp.diag(odd, -1)", "xp.diag(v, 2)", "xp.diag(m, 1)", "xp.einsum('bij,ki->bkj', t, m, optimize=True)"],
    *["xp.einsum(m, [0, 1], v, [1])", "xp.einsum(t, [..., 1], [1, ...])", "xp.pad(m, 1)", "xp.pad(i, 9, 'reflect')"],
    *["xp.pad(m, ((1, 0), (0, 2)), constant_values=((1, 2), (3, 4)))", "xp.pad(i, (2, 1), constant_values=7.0)"],
    *["xp.pad(m, 2, 'linear_ramp', end_values=5)", "xp.pad(m, 1, 'mean', stat_length=2)", "xp.pad(v, 3, 'wrap')"],
    *["xp.median(m)", "xp.median(t, (0, 2), keepdims=True)", "xp.median(i)", "xp.median(i[1:])", "xp.median(odd)"],
    *["xp.median(odd[1:2])", "xp.nan_to_num(odd)", "xp.nan_to_num(odd, nan=np.inf, posinf=1)", "xp.nan_to_num(z)"],
    *["xp.nan_to_num(i)", "m.argmax()", "m.argmin(0, keepdims=True)", "t.transpose()", "t.transpose(0, 2, 1)"],
    *["t.transpose((2, 0, 1))", "m.T.ravel()", "m.flatten('F')", "m[None, :, :1].squeeze()", "m[:1, :1].squeeze(1)"],
    *["m.std()", "m.var(1, ddof=1, keepdims=True)", "m.prod(0)", "m.clip(-0.5, 0.5)", "i.clip(max=2.5)"],
    *["np.std(m, 0)", "np.argmax(m)", "np.clip(m, 0, None)", "m.view(float)", "m.view('int16')", "z.view(float)"],
    *["odd.view(complex)", "m.astype(dtype='float32')", "z.real", "m.imag"],
]


def evaluate(call, space, convert):
    return eval(call, {"xp": space, "np": np, **{name: convert(data) for name, data in DATA.items()}})


def assert_agrees(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-13, atol=1e-14, strict=True)


@pytest.mark.parametrize("call", CALLS)
def test_a_call_agrees_with_numpy(call):
    actual = evaluate(call, xp, xp.asarray)
    assert isinstance(actual, xp.Array)
    assert_agrees(actual, evaluate(call, np, np.array))


def test_dot_sums_over_the_last_axis_but_one_of_its_second_operand():
    assert_agrees(evaluate("xp.dot(m, t)", xp, xp.asarray), np.einsum("ik,bkj->ibj", DATA["m"], DATA["t"]))


def test_the_calls_work_under_jit_and_give_jax_arrays_for_jax_arrays():
    calls = [call for call in CALLS[1:] if call.startswith("xp.")]
    results = jax.jit(lambda: [evaluate(call, xp, jnp.asarray) for call in calls])()
    for call, actual in zip(calls, results, strict=True):
        assert isinstance(actual, jax.Array), call
        assert_agrees(actual, evaluate(call, np, np.array))


@pytest.mark.parametrize("options", ["", "minlength=9", "weights=v[i % 4]", "i"])
def test_bincount_agrees_with_numpy(options):
    call = f"xp.bincount(i, {options})"
    assert_agrees(evaluate(call, xp, xp.asarray), evaluate(call, np, np.array))


def test_bincount_needs_only_its_bins_to_be_concrete():
    assert jax.jit(lambda w: xp.bincount(xp.asarray([1, 1])[:0], w[:0], 2))(np.ones(2)).tolist() == [0, 0]
    assert jax.jit(lambda w: xp.bincount(np.array([1, 1]), w))(np.ones(2)).tolist() == [0, 2]


def test_a_median_neither_overflows_nor_rounds_its_integers():
    with jax.enable_x64(False):
        assert xp.median(xp.asarray([3e38, 3e38])).item() == np.float32(3e38)
        assert xp.median(xp.asarray([-(2**30) - 1, 2**30 + 2])).item() == 0.5


@pytest.mark.parametrize(
    "call",
    ["m.ravel()", "m.T.ravel('F')", "m[:, ::2].ravel()", "m.flatten()", "xp.array(m)", "m.view()", "m.squeeze()"],
)
def test_a_write_reaches_the_base_where_it_does_in_numpy(call):
    ours, theirs = xp.asarray(DATA["m"]), DATA["m"].copy()
    for space, m in ((xp, ours), (np, theirs)):
        eval(call, {"xp": space, "m": m})[...] = 7
    np.testing.assert_array_equal(ours, theirs)


def test_nan_to_num_works_in_place_when_told_to():
    x = xp.asarray([np.nan, np.nan])
    xp.nan_to_num(x[1:], copy=False)
    np.testing.assert_array_equal(x, [np.nan, 0])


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
        ("xp.arcsin", AttributeError, "use xp.asin"),
        ("xp.solve", AttributeError, "use xp.linalg.solve"),
        ("xp.histogram", AttributeError, "use jax.numpy.histogram"),
        ("xp.nonesuch", AttributeError, "has no attribute 'nonesuch'$"),
        ("v.fill", AttributeError, r"no attribute 'fill'; use x\[...\] = value"),
        ("v.cumsum", AttributeError, r"use xp.cumsum\(x\)"),
    ],
)
def test_an_error_says_what_is_allowed(statement, error, message):
    with pytest.raises(error, match=message):
        evaluate(statement, xp, xp.asarray)


def test_a_device_can_be_copied_and_pickled():
    for device in (xp.zeros(1).device, jax.devices()[-1]):
        assert copy.deepcopy(device) == pickle.loads(pickle.dumps(device)) == device
