import jax.numpy as jnp
import pytest

import apitensor as xp
from apitensor import nn

BAD_CALLS = [
    (lambda x: nn.gelu(x, bias=jnp.ones(3), out=x), ValueError, r"gelu: bias has shape \(3,\); .* must be \(6,\)"),
    (lambda x: nn.relu(x, bias=jnp.ones(1)), ValueError, r"relu: bias has shape \(1,\)"),
    (lambda x: nn.tanh(x, bias=x), ValueError, r"tanh: bias has shape \(2, 6\)"),
    (lambda x: nn.silu(1.0, bias=jnp.ones(1)), ValueError, r"the input has shape \(\)"),
    (lambda x: nn.relu(jnp.ones(2, int), bias=jnp.ones(2)), TypeError, "bias has dtype float32"),
    (lambda x: nn.swiglu(x, bias=jnp.ones(3)), ValueError, r"swiglu: bias has shape \(3,\); .* must be \(6,\)"),
    (lambda x: nn.geglu(x, x, bias=jnp.ones(3)), ValueError, r"must be \(6,\) or \(12,\)"),
    (lambda x: nn.swiglu(x[:, :5]), ValueError, r"swiglu: gate has shape \(2, 5\); .* must be even"),
    (lambda x: nn.geglu(x, x[:, :5]), ValueError, "geglu: .* do not broadcast"),
    (lambda x: nn.lstm_gates(x, x[:, :2]), ValueError, "must be 4 times as long as that of c"),
    (lambda x: nn.lstm_gates(x[:, :4], x[:, :1], bias=jnp.ones(1)), ValueError, r"must be \(4,\)"),
    (lambda x: nn.sigmoid(jnp.ones(2, int)), TypeError, "sigmoid: x has dtype int32; it must be float16"),
    (lambda x: nn.relu(jnp.ones(2, complex)), TypeError, "relu: x has dtype complex64"),
    (lambda x: nn.mish([1.0]), TypeError, "mish: x is of type list"),
    (lambda x: nn.elu(x, alpha=x), ValueError, r"elu: alpha has shape \(2, 6\)"),
    (lambda x: nn.gelu(x, approximate="none"), TypeError, "gelu: approximate is 'none'"),
    (lambda x: nn.gelu(x, out=x[0]), ValueError, "gelu: .* does not broadcast to out's shape"),
    (lambda x: nn.gelu(x, out=jnp.ones((2, 6), int)), TypeError, "gelu: .* cannot be stored as int32"),
    (lambda x: nn.mse(x, x, axis=2), IndexError, "mse: axis 2 is out of"),
    (lambda x: nn.mse(x[:, :1], x[:, 0], axis=None), ValueError, r"mse: .* \(2, 1\) and target \(2,\), .* \(2, 2\)"),
    (lambda x: nn.dmse(x[0], x[:, :1]), ValueError, r"dmse: .* would both be stretched to \(2, 6\)"),
    (lambda x: nn.fuse(3), TypeError, "fuse: fn must be an elementwise function, not 3"),
    (lambda x: nn.fuse(lambda v: v / v.sum())(x), TypeError, "fuse: fn must be elementwise, but it uses reduce_sum"),
    (lambda x: nn.fuse(lambda v: v.T)(x, out=x), TypeError, "it uses transpose"),
    (lambda x: nn.fuse(lambda v: {"a": v, "b": v})(x), TypeError, "or a tuple of several, but it gives a dict"),
    (lambda x: nn.fuse(lambda v: v + jnp.arange(6))(x), TypeError, "may capture only scalars"),
    (lambda x: nn.fuse(jnp.sin)(), TypeError, "no operands"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[case[2] for case in BAD_CALLS])
def test_bad_input_is_named_and_changes_nothing(call, error, message):
    x = xp.ones((2, 6))
    with pytest.raises(error, match=message):
        call(x)
    assert x.tolist() == [[1] * 6] * 2
