"""Bad input raises at once, and says what came."""

import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp

CASES = [
    ("xp.sin({1.0})", TypeError, "sin: an argument is of type set"),
    ("xp.add(x, 'a')", TypeError, "add: an argument is of type str"),
    ("xp.sin(np.array(['a']))", TypeError, "not supported"),
    ("small + 300", OverflowError, "add: 300 does not fit uint8"),
    ("-1 * small", OverflowError, "multiply: -1 does not fit uint8"),
    ("xp.where(small > 0, small, 256)", OverflowError, "where: 256 does not fit"),
    ("small ** -1", ValueError, "pow: x2 is -1"),
    ("xp.clip(small, 0.5)", TypeError, "clip: a bound is 0.5"),
    ("xp.clip(small, 300)", OverflowError, "clip: 300 does not fit"),
    ("xp.clip(small, x[0])", TypeError, "without changing kind"),
    ("xp.full(2, 1.5, dtype=xp.int32)", TypeError, "without changing kind"),
    ("xp.full_like(small, 256)", OverflowError, "full_like: 256 does not fit"),
    ("xp.arange(300, dtype=xp.uint8)", OverflowError, "arange: 299 does not fit"),
    ("xp.arange(0, 2, 0.5, dtype=xp.int32)", TypeError, "steps of 0.5"),
    ("xp.arange(0, 2, 0)", ValueError, "step is 0"),
    ("xp.linspace(0, 1000, 3, dtype=xp.int8)", OverflowError, "linspace: 1000 does not fit"),
    ("xp.asarray(np.ones(2, 'timedelta64[s]'))", TypeError, "not supported"),
    ("xp.linalg.solve(x[:, :2], small)", ValueError, "equally many rows"),
    ("x.sum(out=small)", ValueError, r"sum: out has shape \(3,\)"),
    ("xp.zeros((2, -1))", ValueError, r"zeros: shape is \(2, -1\)"),
    ("xp.zeros(2.0)", TypeError, "zeros: shape is 2.0"),
    ("xp.zeros(2, dtype='text')", TypeError, "zeros: dtype is 'text'"),
    ("xp.zeros(2, device='gpu')", TypeError, "zeros: device is 'gpu'"),
    ("xp.asarray('12')", TypeError, "must hold booleans or numbers"),
    ("xp.asarray([1.0, None])", TypeError, "holds None"),
    ("xp.asarray([[1], [1, 2]])", ValueError, "inhomogeneous"),
    ("xp.asarray([300], dtype=xp.uint8)", OverflowError, "300"),
    ("xp.asarray([np.int64(-1)], dtype=xp.uint8)", OverflowError, "-1"),
    ("xp.astype(x * 1j, xp.float32)", TypeError, "drop the imaginary part"),
    ("xp.sum(x, axis=2)", ValueError, "sum: axis 2 is out of bounds .*; it must be from -2 to 1"),
    ("xp.mean(x, axis=(0, -2))", ValueError, "no axis may come twice"),
    ("xp.max(x[:0, :], axis=0)", ValueError, "at least one element"),
    ("xp.cumulative_sum(x)", ValueError, "axis must be given"),
    ("xp.expand_dims(x, axis=3)", IndexError, "expand_dims: axis 3 is out of"),
    ("xp.squeeze(x, axis=0)", ValueError, "only axes of size 1"),
    ("xp.reshape(x, (4, -1))", ValueError, "must hold the 6 elements"),
    ("xp.reshape(x.T, (6,), copy=False)", ValueError, "not evenly spaced"),
    ("xp.concat([x, small])", ValueError, "may differ only along axis 0"),
    ("xp.stack([])", ValueError, "arrays is empty"),
    ("xp.repeat(small, xp.asarray([1, -1, 1]))", ValueError, "repeats is -1"),
    ("xp.take(small, x)", TypeError, "indices has dtype float32"),
    ("xp.searchsorted(small, 1, side='up')", ValueError, "side is 'up'"),
    ("xp.nonzero(x[0, 0])", ValueError, "at least 1 ax"),
    ("x @ x", ValueError, "as many columns"),
    ("small.T", ValueError, "must have 2 axes"),
    ("xp.vecdot(x, x[:, :1])", ValueError, "must agree along axis -1"),
    ("xp.broadcast_arrays(x, x.T)", ValueError, "cannot be broadcast"),
    ("xp.broadcast_shapes((2,), (3,))", ValueError, "neither size is 1"),
    ("xp.linalg.inv(x)", ValueError, "inv: the array has shape"),
    ("xp.linalg.matrix_norm(x, ord=3)", ValueError, "ord is 3"),
    ("xp.fft.rfft(x * 1j)", TypeError, "must be real"),
    ("xp.fft.fft(x, n=0)", ValueError, "n is 0"),
    ("xp.fft.fftn(x, s=(2,), axes=(0, 1))", ValueError, "equally long"),
    ("xp.isdtype(xp.int8, 'float')", ValueError, "kind is 'float'"),
    ("xp.finfo(xp.int8)", ValueError, "type is int8"),
    ("xp.unravel_index(6, (2, 3))", ValueError, "from 0 to 5"),
    ("xp.ravel_multi_index((2, 0), (2, 3))", ValueError, "from 0 to 1"),
    ("xp.Array([1])", TypeError, "use xp.asarray"),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES, ids=[case[0] for case in CASES])
def test_bad_input_raises(call, error, message):
    arrays = {"x": xp.ones((2, 3), dtype=xp.float32), "small": xp.ones(3, dtype=xp.uint8)}
    with pytest.raises(error, match=message):
        eval(call, {"xp": xp, "np": np, "jnp": jnp, **arrays})
