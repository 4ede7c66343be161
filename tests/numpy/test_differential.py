"""Every name gives what NumPy's gives, eagerly and under `jit`, and aliases and changes the same arrays."""

import itertools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from tests.numpy import calls
from tests.numpy.calls import CREATION, DATA, EAGER, QUESTIONS

GROUPS = {
    name: getattr(calls, name.upper())
    for name in ("elementwise", "reductions", "mathematics", "shapes", "linalg", "creation", "methods", "writes")
}
EVERY_CALL = [*itertools.chain(*GROUPS.values()), *EAGER]
REFUSED = {"frompyfunc", "get_printoptions", "savez", "set_printoptions"}
TESTED_ELSEWHERE = {"load", "save", "printoptions", "fromfile"}
# As the creation functions do, these give an `Array` for any argument.
CREATES = re.compile(r"xp\.(array|asarray|copy|\w+_like|tri[lu]|meshgrid|ix_|\w+space|[rc]_)\b")


def arrays_of(call, convert, data=DATA):
    return {name: convert(data[name]) for name in compile(call, "", "eval").co_names if name in data}


def parts(result):
    return jax.tree.leaves(result, is_leaf=lambda x: isinstance(x, xp.Array))


def evaluate(call, space, arrays):
    with warnings.catch_warnings():
        if space is np:
            warnings.simplefilter("ignore")
        return eval(call, {"xp": space, "np": np, **arrays})


def assert_agree(call, actual, expected, narrow_indices=False):
    assert isinstance(actual, tuple | list) == isinstance(expected, tuple | list), call
    for ours, theirs in zip(parts(actual), parts(expected), strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        if narrow_indices and ours.dtype == np.int32 and theirs.dtype == np.int64:
            ours = ours.astype(np.int64)
        if theirs.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs, strict=True, err_msg=call)
        else:
            np.testing.assert_allclose(ours, theirs, rtol=1e-13, atol=1e-14, strict=True, err_msg=call)


@pytest.mark.parametrize("call", EVERY_CALL)
def test_an_eager_call_agrees_with_numpy_and_keeps_64_bits_without_the_flag(call):
    ours, theirs = arrays_of(call, xp.asarray), arrays_of(call, np.array)
    with jax.enable_x64(call in CREATION):
        actual, expected = evaluate(call, xp, ours), evaluate(call, np, theirs)
    assert all(type(part) is xp.Array for part in parts(actual))
    assert_agree(call, (actual, ours), (expected, theirs), narrow_indices=True)
    for x in (*ours.values(), *theirs.values()):  # which shows in just the results that are views
        x[...] = True
    assert_agree(call, actual, expected, narrow_indices=True)


def traced(group, wrap):
    def program(data):
        arrays = [arrays_of(call, wrap, data) for call in group]
        return [(evaluate(call, xp, given), given) for call, given in zip(group, arrays, strict=True)]

    return program


@pytest.mark.parametrize("name", GROUPS)
def test_the_calls_agree_under_jit_and_give_the_kind_of_array_that_they_got(name, x64):
    is_ours = name in ("methods", "writes")
    results = jax.jit(traced(GROUPS[name], xp.asarray if is_ours else jnp.asarray))(DATA)
    for call, (actual, ours) in zip(GROUPS[name], results, strict=True):
        kind = xp.Array if is_ours or name == "creation" or CREATES.match(call) else jax.Array
        assert all(isinstance(part, kind) for part in parts(actual)), call
        expected = evaluate(call, np, theirs := arrays_of(call, np.array))
        assert_agree(call, actual, expected)
        assert_agree(call, ours, theirs)


@pytest.mark.parametrize("name", [name for name in GROUPS if name != "methods"])
def test_32_bits_need_no_more_under_jit(name, x32):
    group = [call for call in GROUPS[name] if not re.search("big|64", call)]
    data = {key: x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for key, x in DATA.items()}
    for call, (actual, _) in zip(group, jax.eval_shape(traced(group, xp.asarray), data), strict=True):
        expected = map(np.asarray, parts(evaluate(call, np, arrays_of(call, np.array, data))))
        wanted = [(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in expected]
        assert [(x.shape, x.dtype) for x in jax.tree.leaves(actual)] == wanted, call


def test_the_questions_have_numpys_answers():
    for call in QUESTIONS:
        assert evaluate(call, xp, arrays_of(call, xp.asarray)) == evaluate(call, np, arrays_of(call, np.array)), call


@pytest.mark.parametrize("module", ["", "linalg", "fft"])
def test_every_shared_name_is_called_here_or_says_what_to_use(module):
    ours, *theirs = (getattr(space, module) if module else space for space in (xp, np, jnp))
    shared = {name for name in set(dir(theirs[0])) & set(dir(theirs[1])) if not name.startswith("_")}
    called = re.findall(rf"xp\.{module and module + '[.]'}(\w+)", " ".join(EVERY_CALL + QUESTIONS))
    assert shared - set(called) - TESTED_ELSEWHERE == REFUSED & shared
    for name in REFUSED & shared:
        with pytest.raises(AttributeError, match=r"; use .*xp\."):
            getattr(ours, name)
