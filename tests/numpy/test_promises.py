"""NumPy's names keep the project's promises where `jax.numpy` would not."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from tests.numpy.calls import DATA, calls
from tests.support import compilations


def evaluate(call, space=xp, convert=xp.asarray, **names):
    data = {name: convert(DATA[name]) for name in compile(call, "", "eval").co_names if name in DATA}
    return eval(call, {"xp": space, "np": np, "jax": jax, **data, **names})


def test_a_new_number_compiles_nothing():
    for call in calls("""
        xp.quantile(v, k / 10); xp.fmax(v, k); xp.ldexp(v, k); xp.round(v, k); xp.gradient(v, k); xp.trapezoid(v, dx=k)
        xp.interp(k, u, v, left=k); xp.polyval(v, k); xp.max(v, initial=k); xp.add.at(w, [k, 0], k); xp.delete(w, k)
        xp.fill_diagonal(m, k); xp.histogram(v, 3, (0, k)); xp.logspace(0, k, 3); xp.select([b], [k], k)
        xp.insert(v, k, k); xp.unwrap(v, period=k * 1.0); xp.linalg.lstsq(s, s, k / 100); xp.put(v, k, k)
    """):
        for k in (1, 2):  # A write compiles once for a shared buffer, and once for its own.
            evaluate(call, k=k)
        with compilations() as compiled:
            evaluate(call, k=3)
        assert compiled == [], call


@pytest.mark.parametrize(
    "call",
    [
        "xp.nanmean(x[:, None] * np.int8([1] + [0] * 40), 1)",
        "xp.average(x[:, None] * np.int8([1] + [0] * 40), 1, np.ones(41, 'float32'))",
        "xp.gradient(x, 41)",
        "xp.polyint(x)[:-1]",
        "xp.round(x, 1)",
        "xp.exp2(xp.floor(x % 100))",
        "xp.cbrt(xp.floor(x % 200) ** 3)",
    ],
)
def test_what_numpy_rounds_correctly_is_equal_bit_for_bit(call):
    x = np.random.default_rng(0).uniform(-999, 999, 500).astype("float32")
    expected = evaluate(call, np, x=x if "round" in call or "gradient" in call else x.astype(float)).astype("float32")
    np.testing.assert_array_equal(evaluate(call, x=xp.asarray(x)), expected, strict=True)


def test_long_sums_do_not_stall():
    ones, first = xp.ones(3000, xp.bfloat16), xp.zeros(3000, int)
    for call in calls("""
        xp.nansum(x); xp.nancumsum(x)[-1]; xp.nanmean(x) * 3000; xp.average(x, weights=x, returned=True)[1]
        xp.histogram(x, 1, weights=x)[0][0]; xp.trapezoid(x); xp.convolve(x, x, 'valid')[0]; xp.hypot.reduce(x) ** 2
    """):
        result = evaluate(call, x=ones)
        assert (result.dtype, float(result)) == (xp.bfloat16, pytest.approx(3000, rel=2**-7)), call
    xp.add.at(total := xp.zeros(1, xp.bfloat16), first, ones)
    assert float(total[0]) == pytest.approx(3000, rel=2**-8)
    xp.add.at(total := xp.full(1000, 2.0**24, xp.float32), [7] * 8, 1)
    assert total[6:8].tolist() == [2**24, 2**24 + 8]


def test_a_traced_index_out_of_range_is_never_clamped():
    @jax.jit
    def program(x, index):
        read = xp.choose(index, [x[:2], x[2:]]), xp.quantile(x, index / 2), xp.nanargmax(x * np.nan)
        xp.add.at(x, index * 5, 10)
        xp.put(x, index * 5, 20)
        return read, x

    (chosen, quantiles, position), x = program(xp.arange(4.0), xp.asarray([-1, 3]))
    assert np.isnan([chosen, quantiles]).all()
    assert (int(position), x.tolist()) == (np.iinfo(position.dtype).min, [0, 1, 2, 3])


def test_elements_that_are_left_out_reach_no_gradient():
    x = jnp.array([[1.0, np.nan, 3, 8], [np.nan] * 4])
    for skipping, plain in ((xp.nanmean, jnp.mean), (xp.nanstd, jnp.std), (xp.nanmax, jnp.max), (xp.nanvar, jnp.var)):
        gradient = jax.jit(jax.grad(lambda x, skipping=skipping: xp.nansum(skipping(x, 1))))(x)
        expected = np.insert(jax.grad(plain)(jnp.array([1.0, 3, 8])), 1, 0)
        np.testing.assert_allclose(gradient, [expected, np.zeros(4)], rtol=1e-6)


def test_at_differentiates():
    def scattered(values):
        xp.add.at(total := xp.zeros(3), [2, 0, 2], values)
        return total @ xp.asarray([1.0, 2, 3])

    assert xp.grad(scattered)(xp.ones(3)).tolist() == [3, 1, 3]


def test_fromfile_reads_what_numpy_wrote(tmp_path):
    DATA["v"].tofile(tmp_path / "v")
    np.testing.assert_array_equal(xp.fromfile(tmp_path / "v"), DATA["v"], strict=True)


def test_every_function_can_be_pickled_and_copied():
    for module in (xp, xp.linalg, xp.fft):
        for function in filter(callable, map(vars(module).get, module.__all__)):
            assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("xp.take(m, [12])", IndexError, "index 12 is out of range"),
        ("xp.put(v, [0, 4], 1)", IndexError, "index 4 is out of range"),
        ("xp.put_along_axis(v, i, 1, 0)", IndexError, "is out of range"),
        ("xp.add.at(v, i, 1)", IndexError, "is out of range"),
        ("xp.delete(v, 4)", IndexError, "index 4 is out of bounds"),
        ("xp.insert(v, 5, 0)", IndexError, "index 5 is out of bounds"),
        ("xp.compress([0, 0, 0, 0, 1], v)", IndexError, "index 4 is out of range"),
        ("xp.choose(j, [v, u])", ValueError, "a holds values from -1 to 2; they must be from 0 to 1"),
        ("xp.partition(v, 4)", ValueError, "kth is 4"),
        ("xp.percentile(v, 101)", ValueError, "q is 101; it must be from 0 to 100"),
        ("xp.quantile(v, 0.5, weights=u)", TypeError, "unexpected keyword argument 'weights'"),
        ("xp.nanargmax(gaps, 0)", ValueError, "All-NaN"),
        ("xp.average(v, weights=v * 0)", ZeroDivisionError, "weights sum to zero"),
        ("xp.histogram(odd)", ValueError, "it must be finite"),
        ("xp.histogram(v, [1, 0])", ValueError, "must ascend"),
        ("xp.digitize(v, [0, 2, 1])", ValueError, "must ascend or descend"),
        ("xp.split(v, 3)", ValueError, "4 entries make no 3 equal parts"),
        ("xp.add(v, v, out=j)", TypeError, "without changing kind"),
        ("xp.add(m, v, out=v)", ValueError, r"add: out has shape \(4,\)"),
        ("xp.add(v, v, out=np.ones(4))", TypeError, "out is of type ndarray; only an Array can be changed"),
        ("xp.add.at(j, [0], 0.5)", TypeError, "without changing kind"),
        ("xp.fill_diagonal(np.eye(2), 0)", TypeError, "only an Array can be changed"),
        ("xp.eye(2, M=-1)", ValueError, "eye: M is -1"),
        ("xp.insert(j, 0, 0.5)", TypeError, "without changing kind"),
        ("xp.max(v, where=b)", ValueError, "initial is None"),
        ("xp.subtract.reduce(m, None)", ValueError, "it must be one axis"),
        ("xp.std(v, ddof=1, correction=1)", ValueError, "give one"),
        ("xp.reshape(v, 4, 'A')", ValueError, "order is 'A'"),
        ("xp.kron(v)", TypeError, "kron: missing a required argument: 'b'"),
        ("jax.jit(xp.unique)(np.int8([1]))", TypeError, "unique: the shape of the result depends on the data"),
        ("jax.jit(xp.delete)(np.int8([1]), 0)", TypeError, "give obj as Python numbers"),
    ],
)
def test_bad_input_raises(call, error, message):
    with pytest.raises(error, match=message):
        evaluate(call)
