"""Every name of the standard exists with its signature. array-api-strict supplies both."""

import doctest
import inspect
import subprocess
import sys
from inspect import Parameter

import array_api_strict as strict
import pytest

import apitensor as xp
from apitensor._array import array, autodiff
from apitensor._standard import conversion

STRICT_ONLY = {"ArrayAPIStrictFlags", "Device", "ModuleType"}
ARRAY_MEMBERS = """
    dtype device mT ndim shape size T __abs__ __array_namespace__ __bool__ __complex__ __dlpack__
    __dlpack_device__ __eq__ __float__ __ge__ __getitem__ __gt__ __index__ __int__ __invert__ __le__ __lt__ __ne__
    __neg__ __pos__ __setitem__
""".split()  # noqa: SIM905
OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905


def standard_names(module):
    unlisted = ["eig", "eigvals"] if module is strict.linalg else []  # it has them, but not in `__all__`
    return {name for name in [*module.__all__, *unlisted] if name not in STRICT_ONLY and "strict_flags" not in name}


def is_function(value):
    return isinstance(value, xp.ufunc) or (inspect.isfunction(value) and value.__module__.startswith("apitensor"))


def parameters(function):
    """Names, kinds and defaults. Where array-api-strict hides a default behind a sentinel, the standard has None."""
    return [
        (p.name, p.kind, None if type(p.default).__name__ in ("object", "Undef") else p.default)
        for p in inspect.signature(function).parameters.values()
    ]


def differences(ours, theirs):
    """The standard's parameters that cannot be passed as it says. NumPy may add more."""
    mine, wrong = [p for p in parameters(ours) if p[0] != "self"], []
    named = {name: (kind, default) for name, kind, default in mine}
    for place, (name, kind, default) in enumerate(p for p in parameters(theirs) if p[0] != "self"):
        if kind is Parameter.KEYWORD_ONLY:
            own_name, (own_kind, own_default) = name, named.get(name, (None, None))
        else:
            own_name, own_kind, own_default = mine[place]
        is_passable = own_kind in (kind, Parameter.POSITIONAL_OR_KEYWORD) and (
            own_name == name or kind is Parameter.POSITIONAL_ONLY
        )
        if not is_passable or (own_default != default and default is not Parameter.empty):
            wrong.append(name)
    required = [[p for p in side if p[2] is Parameter.empty and p[0] != "self"] for side in (mine, parameters(theirs))]
    return wrong + required[0][len(required[1]) :]


MODULES = [(xp, strict), (xp.linalg, strict.linalg), (xp.fft, strict.fft)]


@pytest.mark.parametrize(("ours", "theirs"), MODULES, ids=["main", "linalg", "fft"])
def test_every_name_of_the_standard_is_public(ours, theirs):
    assert standard_names(theirs) - set(ours.__all__) == set()
    assert [name for name in ours.__all__ if not hasattr(ours, name)] == []


@pytest.mark.parametrize(("ours", "theirs"), MODULES, ids=["main", "linalg", "fft"])
def test_every_function_has_the_standards_signature(ours, theirs):
    functions = [name for name in standard_names(theirs) if is_function(getattr(ours, name))]
    assert len(functions) >= 14
    found = {name: differences(getattr(ours, name), getattr(theirs, name)) for name in functions}
    assert {name: wrong for name, wrong in found.items() if wrong} == {}


@pytest.mark.parametrize("module", [xp, xp.linalg, xp.fft])
def test_every_function_is_documented_and_annotated(module):
    for function in filter(is_function, (getattr(module, name) for name in module.__all__)):
        assert function.__doc__, function
        signature = inspect.signature(function)
        annotations = [signature.return_annotation, *(p.annotation for p in signature.parameters.values())]
        assert all(annotation is not Parameter.empty for annotation in annotations), function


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
