"""`view`, `span` and `Window`: reading an index by NumPy's rules."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer

from apitensor._array.arguments import as_count, as_int
from apitensor._array.array import Array
from apitensor._array.boundary import ArrayLike, unwrap
from apitensor._array.dtypes import DType
from apitensor._array.keys import check_position


@dataclasses.dataclass(frozen=True)
class Span:
    """What `span` gives."""

    start: Any
    size: int
    step: int


class Cut(NamedTuple):
    """What an index takes from one axis of an array."""

    start: Any  # an int that has been checked, or a tracer
    size: int = 1
    step: int = 1
    axis: int | None = None  # of the window; None for an integer index


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Window:
    """An array and an index, made by ``view(array)[index]``. It copies nothing, and reads the array when it is used."""

    _array: Any
    _cuts: tuple[Cut, ...]
    shape: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        return self._array.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"Window(shape={self.shape}, dtype={self.dtype}, of an array of shape {self._array.shape})"


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """What `view` gives: index it for a `Window`."""

    _array: Any
    __iter__ = None  # or Python would iterate by indexing

    def __getitem__(self, index: Any) -> Window:
        cuts: list[Cut] = []
        shape: list[int] = []
        for entry in _one_entry_for_each_axis(index if isinstance(index, tuple) else (index,), self._array.shape):
            if entry is None:
                shape.append(1)
                continue
            axis, side = len(cuts), self._array.shape[len(cuts)]
            if isinstance(entry, slice | Span):
                start, size, step = _slice(entry, side) if isinstance(entry, slice) else _span(entry, side, axis)
                cuts.append(Cut(start if size else 0, size, step if size > 1 else 1, len(shape)))
                shape.append(size)
            else:
                cuts.append(Cut(_index(entry, side, axis)))
        return Window(self._array, tuple(cuts), tuple(shape))


def view(array: ArrayLike, /) -> View:
    """Index the result to get a `Window` of ``array``, with integers, slices, `span`, ``...`` and ``None``.

    >>> view(np.zeros((4, 6)))[1:3, None, ::-2].shape
    (2, 1, 3)
    """
    if not isinstance(array, Array | jax.Array | np.ndarray | np.generic):
        raise TypeError(f"view: array is of type {type(array).__name__}; it must be an apitensor, JAX or NumPy array")
    return View(array)


def span(start: Any, size: int, step: int = 1) -> Span:
    """``size`` positions, ``step`` apart, from ``start``, which may be traced. It never counts from the end.

    >>> view(np.zeros(10))[span(2, 3, step=2)].shape
    (3,)
    """
    step = as_int("span", "step", step)
    if step == 0:
        raise ValueError("span: step is 0; it must be a positive or negative integer")
    position = _position(start)
    if position is None:
        raise TypeError(f"span: start is {_describe(start)}; it must be one integer, which may be traced")
    return Span(position, as_count("span", "size", size), step)


def _position(value: Any) -> Any:
    """An int, a traced integer scalar, or None if ``value`` is neither."""
    if type(value) is int:
        return value
    value = unwrap(value)
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        if value.ndim or value.dtype.kind not in "iu":
            return None
        return value if isinstance(value, Tracer) else int(value)
    return value.__index__() if hasattr(value, "__index__") and not isinstance(value, bool) else None


def _describe(value: Any) -> str:
    return f"an array of shape {value.shape} and dtype {value.dtype}" if hasattr(value, "dtype") else repr(value)


def _one_entry_for_each_axis(entries: tuple[Any, ...], shape: tuple[int, ...]) -> list[Any]:
    ellipses = [place for place, entry in enumerate(entries) if entry is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError(f"view: the index holds {len(ellipses)} ellipses; at most one is allowed")
    spare = len(shape) - sum(entry is not None and entry is not Ellipsis for entry in entries)
    if spare < 0:
        raise IndexError(f"view: too many indices: {len(shape) - spare} for an array of shape {shape}")
    (place,) = ellipses or [len(entries)]
    return [*entries[:place], *[slice(None)] * spare, *entries[place + 1 :]]


def _index(entry: Any, side: int, axis: int) -> Any:
    position = _position(entry)
    if position is None:
        raise IndexError(f"view: the index holds {_describe(entry)}; it takes integers, slices, span, ... and None")
    if isinstance(position, Tracer):
        return position
    check_position(position, side, axis)
    return position % side


def _slice(entry: slice, side: int) -> tuple[int, int, int]:
    parts = [unwrap(part) for part in (entry.start, entry.stop, entry.step)]
    if any(isinstance(part, Tracer) for part in parts):
        raise IndexError("view: a slice has a traced bound, so its length is unknown; use slices.span(start, size)")
    start, stop, step = (None if part is None else as_int("view", "a slice's bound", part) for part in parts)
    if step == 0:
        raise ValueError("view: a slice's step is 0; it must be a positive or negative integer")
    positions = range(side)[start:stop:step]
    return positions.start, len(positions), positions.step


def _span(entry: Span, side: int, axis: int) -> tuple[Any, int, int]:
    start, size, step = entry.start, entry.size, entry.step
    if not isinstance(start, Tracer):
        last = start + (size - 1) * step
        if not (0 <= start < side and 0 <= last < side if size else 0 <= start <= side):
            raise IndexError(
                f"view: span({start}, {size}, step={step}) is out of range for axis {axis}, which has size {side}"
            )
    return start, size, step
