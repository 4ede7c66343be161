"""The public names and signatures are those in public_api.txt.

After a change that is meant, ``python tests/test_public_api.py`` writes that file again.
"""

import dataclasses
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import apitensor as xp
from apitensor import optim, slices

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = ["apitensor", *(f"apitensor.{name}" for name in ("linalg", "fft", "nn", "optim", "ragged", "slices"))]


def signature(function):
    """Without annotations, whose text depends on the versions of Python and NumPy."""
    full = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in full.parameters.values()]
    return full.replace(parameters=parameters, return_annotation=full.empty)


def is_written_here(member):
    return inspect.isfunction(member) and Path(xp.__file__).parent in Path(member.__code__.co_filename).parents


def is_ours(value):
    return isinstance(value, xp.ufunc) or (inspect.isfunction(value) and value.__module__.startswith("apitensor"))


def members(name, cls):
    """Public attributes, and the special methods that were written out."""
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for attribute in sorted({*dir(cls), *fields}):
        member = getattr(cls, attribute, None)
        if not attribute.startswith("_"):
            yield f"{name}.{attribute}{signature(member) if inspect.isroutine(member) else ''}"
        elif attribute.endswith("__") and is_written_here(member):
            yield f"{name}.{attribute}{signature(member)}"


def surface():
    for module in map(importlib.import_module, MODULES):
        for attribute in sorted(module.__all__):
            name, value = f"{module.__name__}.{attribute}", getattr(module, attribute)
            yield f"{name}{signature(value) if is_ours(value) else ''}"
            if inspect.isclass(value) and value.__module__.startswith("apitensor"):
                yield from members(name, value)
    # Users get these objects from functions, and never name their classes.
    returned = {
        "apitensor.__array_namespace_info__()": xp.__array_namespace_info__(),
        "apitensor.add": xp.add,
        "apitensor.optim.sgd()": optim.sgd(0.1),
        "apitensor.optim.sgd().init()": optim.sgd(0.1).init({}),
        "apitensor.optim.pack()": optim.pack({}),
        "apitensor.slices.span()": slices.span(0, 1),
        "apitensor.slices.view()": slices.view(xp.zeros(1)),
    }
    for name, value in returned.items():
        yield from members(name, type(value))


def test_the_names_and_signatures_are_the_pinned_ones():
    found, pinned = set(surface()), set(PINNED.read_text("utf-8").splitlines())
    assert {"new": sorted(found - pinned), "gone": sorted(pinned - found)} == {"new": [], "gone": []}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_shows_nothing_but_what_it_lists(name):
    module = importlib.import_module(name)
    shown = {key for key, value in vars(module).items() if not key.startswith("_") and not inspect.ismodule(value)}
    assert shown <= set(module.__all__)


def test_any_module_may_be_imported_first():
    script = """
import importlib, sys
for name in sys.argv[1:]:
    importlib.import_module(name)
    for loaded in [loaded for loaded in sys.modules if loaded.startswith("apitensor")]:
        del sys.modules[loaded]
"""
    assert subprocess.run([sys.executable, "-c", script, *MODULES[-4:]], cwd=PINNED.parent.parent).returncode == 0


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()), "utf-8")
