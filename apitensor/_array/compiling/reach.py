"""What a function can reach through its closure, its globals, and the containers and objects in those."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from apitensor._array.array import Array

# The search is only a guess, so it ends rather than walk through all of a program's data.
_MOST_VISITED = 10_000
_WITHOUT_ARRAYS = (type, types.ModuleType, str, bytes, int, float, complex, jax.Array, Array)
_ABSENT = object()


class Binding(NamedTuple):
    """A variable, item or attribute, and what it holds."""

    holder: Any  # a cell, a dictionary or a sequence
    key: Any
    value: Any

    def present_value(self) -> Any:
        with contextlib.suppress(LookupError, ValueError):
            return self.holder.cell_contents if type(self.holder) is types.CellType else self.holder[self.key]
        return _ABSENT

    def restore(self) -> None:
        if type(self.holder) is types.CellType:
            self.holder.cell_contents = self.value
        else:
            self.holder[self.key] = self.value


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _bindings_in(x: Any, module: str | None) -> Iterator[Binding]:
    if isinstance(x, types.FunctionType):
        for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has no value yet.
                yield Binding(cell, name, cell.cell_contents)
        if x.__module__ == module:  # The globals of a library would lead through all of it.
            names = dict.fromkeys(_global_names(x.__code__))
            yield from (Binding(x.__globals__, name, x.__globals__[name]) for name in names if name in x.__globals__)
        x = x.__defaults__, x.__kwdefaults__
    elif isinstance(x, types.MethodType):
        x = x.__func__, x.__self__
    elif isinstance(x, functools.partial):
        x = x.func, x.args, x.keywords
    elif not isinstance(x, list | tuple | dict):
        x = getattr(x, "__dict__", ())
    if isinstance(x, list | tuple | dict) and len(x) <= _MOST_VISITED:
        yield from (Binding(x, *item) for item in list(x.items() if isinstance(x, dict) else enumerate(x)))


def bindings_of(function: Callable[..., Any]) -> list[Binding]:
    """The nearest bindings that `function` can reach."""
    found, seen = [Binding((function,), 0, function)], set()
    for _, _, x in found:  # It grows meanwhile.
        if len(found) < _MOST_VISITED and not isinstance(x, _WITHOUT_ARRAYS) and id(x) not in seen:
            seen.add(id(x))
            found += _bindings_in(x, getattr(function, "__module__", None))
    return found


def refuse_rebinding(name: str, bindings: list[Binding]) -> None:
    """Raise if tracing has put another array in a variable, which would happen once and not in each step."""
    changed = [
        x
        for x in bindings
        if (now := x.present_value()) is not x.value
        and now is not _ABSENT
        and (isinstance(now, Array | jax.core.Tracer) or type(x.value) is Array)
    ]
    for binding in changed:
        binding.restore()
    if changed:
        raise TypeError(
            f"{name}: the function binds {changed[0].key!r} to another array, but it is traced once and can only write "
            "into Arrays; make one before it, such as s = xp.zeros(()), and write s[...] = value or s[...] += value"
        )
