"""Every name of the standard exists with its signature. array-api-strict supplies both."""

import doctest
import inspect
import subprocess
import sys

import array_api_strict as strict
import pytest

import apitensor as xp
from apitensor._array import array, autodiff
from apitensor._standard import conversion

STRICT_ONLY = {"ArrayAPIStrictFlags", "Device", "ModuleType"}
BEYOND_THE_STANDARD = {
    *("Array", "bfloat16", "float16", "grad", "value_and_grad", "implementation"),
    *("jit", "loop", "loop_while", "when"),
    *("allclose", "array_equal", "isclose", "ravel_multi_index", "unravel_index"),
    *("array", "concatenate", "cumprod", "cumsum", "diag", "dot", "einsum", "outer", "ravel", "transpose"),
    *("bincount", "median", "nan_to_num", "pad", "top_k"),
    *("format_array", "printoptions", "save", "load"),
}
ARRAY_MEMBERS = """
    dtype device mT ndim shape size T __abs__ __array_namespace__ __bool__ __complex__ __dlpack__
    __dlpack_device__ __eq__ __float__ __ge__ __getitem__ __gt__ __index__ __int__ __invert__ __le__ __lt__ __ne__
    __neg__ __pos__ __setitem__
""".split()  # noqa: SIM905
OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905


def standard_names(module):
    unlisted = ["eig", "eigvals"] if module is strict.linalg else []  # it has them, but not in `__all__`
    return {name for name in [*module.__all__, *unlisted] if name not in STRICT_ONLY and "strict_flags" not in name}


def parameters(function):
    """Names, kinds and defaults. Where array-api-strict hides a default behind a sentinel, the standard has None."""
    return [
        (p.name, p.kind, None if type(p.default).__name__ in ("object", "Undef") else p.default)
        for p in inspect.signature(function).parameters.values()
    ]


def differences(ours, theirs):
    mine, expected = parameters(ours), parameters(theirs)
    if len(mine) != len(expected):
        return [(mine, expected)]
    return [
        (given, wanted)
        for given, wanted in zip(mine, expected, strict=True)
        if given[0] != "self"
        if given[1] != wanted[1]
        or (given[0] != wanted[0] and wanted[1] != inspect.Parameter.POSITIONAL_ONLY)
        or (given[2] != wanted[2] and wanted[2] is not inspect.Parameter.empty)
    ]


MODULES = [(xp, strict), (xp.linalg, strict.linalg), (xp.fft, strict.fft)]


@pytest.mark.parametrize(("ours", "theirs"), MODULES, ids=["main", "linalg", "fft"])
def test_the_public_names_are_the_standards_and_the_listed_extras(ours, theirs):
    extras = BEYOND_THE_STANDARD | {"fft", "linalg", "__version__"} if ours is xp else set()
    assert set(ours.__all__) == standard_names(theirs) | extras
    assert [name for name in ours.__all__ if not hasattr(ours, name)] == []


@pytest.mark.parametrize(("ours", "theirs"), MODULES, ids=["main", "linalg", "fft"])
def test_every_function_has_the_standards_signature(ours, theirs):
    functions = [name for name in standard_names(theirs) if inspect.isfunction(getattr(ours, name))]
    assert len(functions) >= 14
    found = {name: differences(getattr(ours, name), getattr(theirs, name)) for name in functions}
    assert {name: wrong for name, wrong in found.items() if wrong} == {}


@pytest.mark.parametrize("module", [xp, xp.linalg, xp.fft])
def test_every_function_is_documented_and_annotated(module):
    for function in filter(inspect.isfunction, (getattr(module, name) for name in module.__all__)):
        assert function.__doc__, function
        assert set(function.__annotations__) == {*inspect.signature(function).parameters, "return"}, function


def test_the_array_has_every_member_of_the_standard():
    theirs = type(strict.asarray(0))
    for name in ARRAY_MEMBERS + [f"__{form}{operator}__" for operator in OPERATORS for form in ("", "r", "i")]:
        member = getattr(xp.Array, name)
        if not isinstance(member, property):
            assert differences(member, getattr(theirs, name)) == [], name
    assert parameters(xp.Array.to_device)[2:] == [("stream", inspect.Parameter.KEYWORD_ONLY, None)]


@pytest.mark.parametrize("version", [None, "2021.12", "2022.12", "2023.12", "2024.12", "2025.12"])
def test_an_array_gives_the_namespace_for_every_revision(version):
    assert xp.zeros(1).__array_namespace__(api_version=version) is xp


def test_an_unknown_revision_is_refused():
    with pytest.raises(ValueError, match=r"api_version is '2020.10'"):
        xp.zeros(1).__array_namespace__(api_version="2020.10")


@pytest.mark.parametrize("module", [array, autodiff, conversion])
def test_the_docstring_examples_hold(module):
    failed, attempted = doctest.testmod(module)
    assert attempted
    assert not failed


def test_importing_changes_no_setting_and_touches_no_device():
    script = """
import jax
jax.config.update("jax_platforms", "absent")  # so that touching a device raises
before = dict(jax.config.values)
import apitensor
assert {name: jax.config.values[name] for name in before} == before
"""
    root = inspect.getfile(xp).removesuffix("__init__.py") + ".."
    assert subprocess.run([sys.executable, "-W", "error", "-c", script], cwd=root).returncode == 0
