import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor import slices
from apitensor.slices import span, view

BAD_CALLS = [
    (lambda x: slices.copy(jnp.ones(3), out=view(x)[:2]), ValueError, r"copy: .* \(3,\), .* out's shape \(2, 4\)"),
    (lambda x: slices.copy(x, out=view(x)[0]), ValueError, r"\(3, 4\), which does not broadcast"),
    (lambda x: slices.add(view(x)[:2], x), ValueError, r"add: the operands have shapes \(2, 4\), \(3, 4\)"),
    (lambda x: view(x)[::0], ValueError, "step is 0"),
    (lambda x: span(0, 2, 0), ValueError, "span: step is 0"),
    (lambda x: span(0, -1), ValueError, "span: size is -1"),
    (lambda x: span(0.5, 1), TypeError, "span: start is 0.5"),
    (lambda x: jax.jit(lambda n: span(0, n))(2), TypeError, "span: size .* must be a concrete integer"),
    (lambda x: view(x)[0, 0, 0], IndexError, r"too many indices: 3 for an array of shape \(3, 4\)"),
    (lambda x: view(x)[..., ...], IndexError, "2 ellipses"),
    (lambda x: view(x)[0, -5], IndexError, "index -5 is out of range for axis 1"),
    (lambda x: view(x)[jnp.array(3)], IndexError, "index 3 is out of range for axis 0"),
    (lambda x: view(x)[span(-1, 1)], IndexError, "out of range for axis 0"),
    (lambda x: view(x)[span(1, 3, -1)], IndexError, "out of range for axis 0"),
    (lambda x: view(x)[np.array([0, 1])], IndexError, r"holds an array of shape \(2,\)"),
    (lambda x: view(x)[True], IndexError, r"holds an array of shape \(\) and dtype bool"),
    (lambda x: jax.jit(lambda i: view(x)[i : i + 1])(0), IndexError, "use slices.span"),
    (lambda x: view([1, 2]), TypeError, "view: array is of type list"),
    (lambda x: slices.fill(x, 0.5), TypeError, "fill: .* cannot be stored as int8"),
    (lambda x: slices.apply(jnp.sqrt, x, out=x), TypeError, "apply: .* float32 cannot be stored as int8"),
    (lambda x: slices.fill(x, 300), OverflowError, "300 does not fit int8"),
    (lambda x: slices.add(x, 300, out=x), OverflowError, "300 does not fit int8"),
    (lambda x: slices.copy(view(x), out=x), TypeError, "copy: an operand is a view with no index"),
    (lambda x: slices.fill([0], 1), TypeError, "fill: out is of type list"),
    (lambda x: slices.add(x, "1", out=x), TypeError, "add: an argument is of type str; it must be a number"),
    (lambda x: slices.apply(jnp.cumsum, x, out=x), TypeError, "apply: fn must be elementwise, but it uses"),
    (lambda x: slices.apply(lambda v: v - v.max(), x, out=x), TypeError, "it uses reduce_max"),
    (lambda x: slices.apply(lambda v: v @ v, x, out=x), TypeError, "it uses dot_general"),
    (lambda x: slices.apply(lambda v: (v, v), x, out=x), TypeError, "must give one number for each element"),
    (lambda x: slices.apply(lambda v: v * jnp.arange(4), x, out=x), TypeError, "may capture only scalars"),
    (lambda x: slices.apply(lambda v: None, x, out=x), TypeError, "but it gives a NoneType"),
    (lambda x: slices.apply(3, x, out=x), TypeError, "apply: fn must be an elementwise function, not 3"),
    (lambda x: slices.apply(lambda: 1, out=x), TypeError, "there are no operands"),
    (lambda x: jax.jit(lambda v: slices.fill(x, v))(1), RuntimeError, "from outside the transformed function"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[case[2] for case in BAD_CALLS])
def test_bad_input_is_named_and_changes_nothing(call, error, message):
    x = xp.zeros((3, 4), dtype=xp.int8)
    slices.fill(x, 5)  # From now on a write would reuse the buffer.
    with pytest.raises(error, match=message):
        call(x)
    assert x.tolist() == [[5] * 4] * 3
