"""What aliases its argument, what can be written to and what is a scalar: all as in NumPy."""

import contextlib
import copy
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor import nn, slices
from tests.support import ON_GPU

DATA = np.float32([[4, 1, 2], [1, 5, 3], [2, 3, 7]])


def each(template, names):
    return [template.replace("@@", name) for name in names.split()]


# In each, `x` is a matrix, and `z` a complex one. The calls that change nothing are where a function may skip its copy.
CALLS = [
    *each("x[@@]", "0 1: ::-1,1 ... None () 0,0 0,0,... [0,1] x>2 True"),
    *each("x.@@", "T mT real imag copy() flatten() ravel() ravel('F') T.ravel() transpose() squeeze() view() clip()"),
    *each("x.@@", "reshape(9) T.reshape(9) astype('float32') astype('float32',copy=False) to_device(x.device)"),
    *each("x.@@", "view('int32') T[1:].view('uint32')[0] view('int32').view('float32') view('int32').ravel()"),
    *each("x.@@(())", "sum prod mean std var min max any all"),
    *each("x.@@(0)", "argmin argmax"),
    *["z.real", "z.imag", "z.T.imag[1:]", "xp.real(z)", "xp.imag(z)", "next(iter(x))", "next(iter(x[0]))", "+x"],
    *["copy.copy(x)", "copy.copy(x[1:])", "copy.deepcopy(x)", "xp.unstack(x)[1]", "xp.unstack(x[0])[1]"],
    *each("xp.@@(x)", "asarray array real imag conj positive abs flip matrix_transpose transpose ravel diag sort"),
    *each("xp.@@(x)", "nan_to_num tril triu round floor ceil trunc empty_like zeros_like ones_like cumsum cumprod"),
    *each("xp.@@(x)", "atleast_1d atleast_2d atleast_3d fliplr flipud rot90 diagonal trim_zeros copy block around"),
    *each("xp.@@(x)", "squeeze permute_dims nancumsum"),
    *["x.diagonal()", "x.conj()", "x.conjugate()", "x.round()", "xp.polyder(x[0], 0)", "xp.resize(x, (3, 3))"],
    *each("xp.asarray(x, @@)", "copy=True copy=False dtype='float32' device=x.device"),
    *each("xp.array(x, @@)", "copy=None copy=None,ndmin=3"),
    *each("xp.astype(x, x.dtype, copy=@@)", "True False"),
    *each("xp.reshape(@@)", "x,(3,3) x,(3,3),copy=True x[:,1],(3,1) x[:,:2],(6,) x[0,:1],() x[0,:1],(),copy=True"),
    *["xp.expand_dims(x, axis=1)", "xp.squeeze(x[:1], axis=0)", "xp.moveaxis(x, 0, 1)", "xp.permute_dims(x, (0, 1))"],
    *["xp.nan_to_num(x, copy=False)", "xp.clip(x, None, None)", "xp.diff(x, n=0)", "xp.pad(x, 0)", "xp.roll(x, 0)"],
    *["xp.tile(x, (1, 1))", "xp.repeat(x, 1, axis=0)", "xp.concat([x])", "xp.concatenate([x])", "xp.stack([x])"],
    *["xp.meshgrid(x[0])[0]", "xp.take(x, xp.arange(3), axis=0)", "xp.where(x > 0, x, x)", "xp.diag(x[0])"],
    *each("xp.linalg.@@", "diagonal(x) diagonal(x,offset=1)[1:] matrix_transpose(x) matrix_power(x,1)"),
    *each("xp.broadcast_to(@@", "x,(3,3)) x[0],(2,3)) x[:,:1],(2,3,4)).mT[1:,0] x[0],(2,3))[[1,0]] z,(2,3,3)).imag"),
    *each("xp.broadcast_to(x[0], (4, 3)).@@", "reshape(12) reshape(2,2,3) ravel() copy()"),
    *["xp.broadcast_arrays(x, x[0])[0]", "xp.broadcast_arrays(x[1], x[0])[1]"],
    *each("xp.einsum('@@', x)", "ii->i ij ji ij->ji ... i...->...i ii ij->i ij->"),
    *["xp.einsum(x, [0, 0], [0])", "xp.einsum('ij,->ij', x, x[0, 0])", "xp.einsum('iji->ji', x.reshape(3, 1, 3))"],
    *["xp.einsum('iii->i', xp.broadcast_to(x, (3, 3, 3)))", "xp.einsum('ii->i', x[1:, :2])"],
    # No axes: `a` is a 0-d array, and `s` a scalar.
    *each(
        "@@",
        "a s a+1 -a a[()] a[...] a.transpose() a.real s.real s.transpose() a.copy() s.copy() copy.copy(a) copy.copy(s)",
    ),
    *each("@@", "a.astype('float32') s.astype('float32') a.reshape(()) s.reshape(()) x[0]@x[1] x.sum() x.std()"),
    *each("xp.@@(a)", "asarray array exp zeros_like sum median nan_to_num"),
    *each("xp.@@(x)", "nanmax nanargmin nanmean nanstd nansum nanmedian ptp trace average linalg.norm"),
    *each("xp.@@(s)", "asarray array exp ones_like"),
    *each("xp.@@", "zeros(()) ones(()) full((),2.0) asarray(1.0) where(a>0,a,s) tile(a,()) roll(a,0) pad(a,0)"),
    *each("xp.@@", "dot(x[0],x[1]) vecdot(x[0],x[1]) tensordot(x,x) linalg.det(x) linalg.trace(x) clip(a,0,9)"),
]


def operands(space):
    x = space.asarray(DATA.copy())
    return {"x": x, "z": x + 1j * x.T, "a": space.asarray(DATA[0, 0].copy()), "s": space.sum(x)}


def behaviour(space, call):
    """Whether `+=` raises or rebinds, and the values of all arrays after it and after a write to every argument."""
    names = operands(space)
    result = other_name = eval(call, {"xp": space, "copy": copy, **names})
    if "empty" in call:
        result[...] = 0
    try:
        result += True
    except ValueError as error:
        outcome = "read-only" if "read-only" in str(error) else str(error)
    else:
        outcome = "in place" if result is other_name else "new"
    values = [x.copy() for x in (result, other_name, *names.values())]
    for name in "xza":
        names[name][...] = -1
    return outcome, [*values, other_name]


def assert_as_numpy(call, outcome, values):
    expected_outcome, expected = behaviour(np, call)
    assert outcome == expected_outcome, call
    for actual, wanted in zip(values, expected, strict=True):
        assert actual.shape == wanted.shape, call
        np.testing.assert_allclose(np.asarray(actual), wanted, rtol=1e-3 if ON_GPU else 1e-6, err_msg=call)


@pytest.mark.parametrize("call", CALLS)
def test_a_result_aliases_and_takes_writes_as_in_numpy(call):
    assert_as_numpy(call, *behaviour(xp, call))


def test_results_alias_in_the_same_way_under_jit():
    calls, outcomes = [call for call in CALLS if not any(x in call for x in ("x>2", "device", "True]", "trim"))], []

    @jax.jit
    def program():
        found = [behaviour(xp, call) for call in calls]
        outcomes.extend(outcome for outcome, _ in found)
        return [values for _, values in found]

    for call, values, outcome in zip(calls, program(), outcomes, strict=True):
        assert_as_numpy(call, outcome, values)


def test_every_function_that_gives_a_view_of_a_matrix_in_numpy_is_among_the_calls():
    """The functions that need no other argument are tried, so a new one cannot be forgotten."""
    viewing = []
    for ours, theirs in ((xp, np), (xp.linalg, np.linalg), (xp.fft, np.fft), (xp.Array, np.ndarray)):
        for name in dir(ours):
            if not name.startswith("_") and inspect.isfunction(getattr(ours, name)) and hasattr(theirs, name):
                with contextlib.suppress(TypeError, ValueError, AttributeError), np.errstate(all="ignore"):
                    viewing += [name] * np.shares_memory(getattr(theirs, name)(data := DATA.copy()), data)
    # DLPack is an export, which the manual says never changes.
    assert [name for name in viewing if not any(f".{name}(" in call for call in CALLS)] == ["from_dlpack"]


def test_a_copy_outlives_the_donation_of_its_source():
    donate = jax.jit(lambda x: x + 1, donate_argnums=0)
    for call in CALLS:
        names, theirs = operands(xp), operands(np)
        expected = eval(call, {"xp": np, "copy": copy, **theirs})
        if "empty" not in call and not np.shares_memory(expected, theirs["x"]):
            kept = eval(call, {"xp": xp, "copy": copy, **names})
            donate(names["x"])
            np.testing.assert_allclose(kept, expected, rtol=1e-3 if ON_GPU else 1e-6, err_msg=call)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_a_running_total_leaves_its_earlier_values_alone(transform):
    def totals(values):
        total, seen = 0.0, []
        for v in values:
            total += v
            seen.append(total)
        return seen

    assert [x.item() for x in transform(totals)(xp.asarray([1.0, 2.0, 3.0]))] == [1, 3, 6]


def test_a_scalar_may_change_its_dtype_and_shape_and_can_still_be_assigned_to():
    count = other_name = xp.sum(xp.asarray([1, 2]))
    count /= xp.asarray([2, 4])
    other_name[...] = 7
    other_name[...] += 1
    assert (count.tolist(), other_name.item()) == ([1.5, 0.75], 8)
    for loss in (nn.relu(xp.ones(())), xp.value_and_grad(xp.sum)(xp.ones(1))[0]):
        first = loss
        loss += 1
        assert first.item() == 1


def test_an_array_without_axes_stays_one_through_a_transformation():
    parameters = jax.jit(lambda tree: tree)({"bias": xp.zeros(())})
    for parameter in parameters.values():
        parameter -= 1
    assert parameters["bias"].item() == -1


@pytest.mark.parametrize(
    "write",
    ["b[0] = 1", "b[b > 0] = 1", "b[[0]] = 1", "b.T[0] += 1", "b[...] = b", "b @= xp.eye(3)", "slices.fill(b[0], 1)"],
)
@pytest.mark.parametrize("source", ["xp.broadcast_to(x[0], (3, 3))", "xp.broadcast_arrays(x[0], x)[0]"])
def test_no_kind_of_write_passes_through_a_broadcast(source, write):
    x = xp.asarray(DATA)
    with pytest.raises(ValueError, match="read-only, since it is a broadcast"):
        exec(f"b = {source}; {write}", {"xp": xp, "slices": slices, "x": x})
    assert x.tolist() == DATA.tolist()


def test_a_broadcast_can_be_indexed_and_computed_on_inside_a_program():
    def program(space, x, i):
        b = space.broadcast_to(x[:, None, 1:], (2, 3, 4, 2))
        out = space.zeros((4, 5), dtype=x.dtype)
        out[:, 1:3] += b[1, i]
        return out, b[i - 1, :, [3, 0]], b.mT[:, i, :, 1], space.sum(b, axis=2)

    for actual, expected in zip(
        jax.jit(program, static_argnums=0)(xp, xp.asarray(DATA), 2), program(np, DATA, 2), strict=True
    ):
        assert actual.tolist() == expected.tolist()
    row = xp.asarray(DATA[0])
    assert slices.add(xp.broadcast_to(row, (2, 3)), 1).tolist() == [[5, 2, 3]] * 2
    constants = jax.make_jaxpr(lambda y: y + xp.broadcast_to(row, (1000, 3)))(jnp.ones(3)).consts
    assert sum(x.size for x in constants) == 3


def test_bits_can_be_written_through_a_view_of_another_dtype():
    def flip_signs(x):
        x.view("uint32")[1:, ::2] ^= 1 << 31
        x.view("int32")[[0], 1] = x.view("int32")[2, :1]
        return x

    for function in (flip_signs, jax.jit(flip_signs)):
        assert function(xp.asarray(DATA)).tolist() == flip_signs(DATA.copy()).tolist()
