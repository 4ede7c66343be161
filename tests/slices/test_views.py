"""Views of an `Array` as operands and destinations, and the operators on them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import apitensor as xp
from apitensor import nn, slices
from apitensor.slices import span, view
from tests.support import compilations, kernels_in, lower_for_cuda

DATA = np.random.default_rng(0).integers(-9, 10, (3, 6, 8)).astype("float32")
W = np.s_[1:-1, 3:-2]
NAMES = {"xp": xp, "nn": nn, "slices": slices, "span": span, "view": view, "w": W}

# Each is one slice operation, and beside it is its meaning in NumPy.
SINGLE = {
    "slices.add(a[1:3, 1], b[1:3, 3], out=c[2:4, 0])": "c[2:4, 0] = a[1:3, 1] + b[1:3, 3]",
    "nn.relu(c[w], out=c[w])": "c[w] = np.maximum(c[w], 0)",
    "c[w] += a[w]": "c[w] += a[w]",
    "c[1:][0] *= 2": "c[1] *= 2",
    "c[span(i, 2), 1:] -= a[span(i, 2), :-1]": "c[1:3, 1:] -= a[1:3, :-1]",
    "c.T[1:] += a.T[:-1]": "c.T[1:] += a.T[:-1]",
    "slices.copy(a[:4, :5].T, out=c[:5, :4])": "c[:5, :4] = a[:4, :5].T",
    "slices.fill(xp.reshape(c[1:], (-1, 2))[3:, 1], 7)": "c[1:].reshape(-1, 2)[3:, 1] = 7",
    "slices.add(view(a[1:])[1], 1, out=view(c.T)[:, 0])": "c[0] = a[2] + 1",
}
COMPOSITE = {
    "slices.add(c[:5, :5].T, 1, out=c[1:, :5])": "c[1:, :5] = c[:5, :5].T + 1",
    "slices.copy(xp.reshape(c, (-1,))[5:13], out=c[1])": "c[1] = c.ravel()[5:13].copy()",
    "nn.relu(a[:3, :5], out=xp.reshape(xp.reshape(c, (-1,))[2:17], (3, 5)))": "c.flat[2:17] = a[:3, :5].clip(0)",
    "slices.fill(c[1:][i], 7)": "c[2] = 7",
    "c[w] = nn.fuse(lambda x, y: x * y)(a[w], b.T[3:-2, 1:-1].T)": "c[w] = a[w] * b[w]",
}


def on_arrays(statement):
    def run(c, a, b, i):
        exec(statement, {**NAMES, "a": a, "b": b, "c": c, "i": i})
        return c

    return run


def equations(jaxpr):
    for equation in jaxpr.eqns:
        inner = equation.params.get("jaxpr")
        yield from [equation] if inner is None else equations(inner)


@pytest.mark.parametrize(("statement", "meaning"), (SINGLE | COMPOSITE).items(), ids=[*SINGLE, *COMPOSITE])
def test_a_statement_agrees_with_numpy_eagerly_and_under_jit(path, statement, meaning):
    expected = dict(zip("cab", DATA.copy(), strict=True))
    exec(meaning, {"np": np, "w": W, **expected})
    for transform in (lambda function: function, jax.jit):
        assert_array_equal(transform(on_arrays(statement))(*map(xp.asarray, DATA), 1), expected["c"])


@pytest.mark.parametrize("statement", SINGLE)
def test_a_statement_is_one_operation_that_copies_no_window(statement):
    arrays = [xp.zeros((7, 10)) for _ in range(3)]  # a shape that no other test has compiled for
    with compilations() as programs:
        on_arrays(statement)(*arrays, 1)
    assert len(programs) == 1
    used = [x.primitive.name for x in equations(jax.make_jaxpr(on_arrays(statement))(*arrays, 1))]
    assert used.count("apitensor_slices_apply") == 1
    assert not {"slice", "dynamic_slice", "gather", "transpose", "dynamic_update_slice", "scatter"} & set(used)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "statement", ["c[w] += a[w]", "nn.relu(c[w], out=c[w])", "slices.add(a[1:, 3:], b[:-1, :-3], out=c[1:, :-3])"]
)
def test_a_statement_is_one_kernel_in_place(statement):
    arrays = [jax.eval_shape(lambda: xp.zeros((2048, 2048), dtype=xp.bfloat16))] * 3
    text = lower_for_cuda(on_arrays(statement), *arrays, 0, donate_argnums=0)
    assert kernels_in(text) == ["slices_apply"]
    assert text.count("output_operand_alias<") == 1
    assert not any(f"stablehlo.{name}" in text for name in ("slice", "dynamic_slice", "dynamic_update_slice"))


def test_plain_syntax_makes_the_plan_of_slices_add():
    def plan(statement):
        (equation,) = equations(jax.make_jaxpr(on_arrays(statement))(*map(xp.asarray, DATA), 1))
        return equation.params["plan"]

    assert plan("c[w] += a[w]") == plan("slices.add(view(c)[w], view(a)[w], out=view(c)[w])")


def test_the_result_is_the_array_that_was_given_for_out():
    x = xp.zeros((2, 2))
    row = x[1]
    assert slices.fill(row, 1) is row
    assert slices.fill(view(row)[1], 2) is row
    assert x.tolist() == [[0, 0], [1, 2]]


def test_an_operator_takes_every_dtype_on_every_path(path):
    z = xp.asarray([1j, 2j])
    z[1:] *= 1j
    xp.real(z)[:1] += 5
    assert z.tolist() == [5 + 1j, -2]


def test_an_eager_operator_really_divides():
    x = xp.full((2, 64), 49.0)
    x[1] /= 49
    assert_array_equal(x[1], np.ones(64))


def test_views_reach_the_gradient(path):
    def loss(c, a):
        c[W] *= a.T[3:-2, 1:-1].T
        return xp.sum(nn.relu(c[W]))

    active = np.zeros(DATA[0].shape)
    active[W] = DATA[0][W] * DATA[1][W] > 0
    gradients = xp.grad(loss, (0, 1))(*map(xp.asarray, jnp.asarray(DATA[:2])))
    assert_array_equal(gradients, [active * DATA[1], active * DATA[0]])
