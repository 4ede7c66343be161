"""Checks of the arguments that are not arrays: integers, shapes, axes and choices."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

Axes: TypeAlias = int | Sequence[int] | None
Shape: TypeAlias = int | Sequence[int]


def as_int(function: str, argument: str, value: Any) -> int:
    """`value` as a Python integer."""
    if type(value) is int:
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{function}: {argument} is {value!r}; it must be a concrete integer") from None


def as_count(function: str, argument: str, value: Any, least: int = 0) -> int:
    """`value` as a Python integer of at least `least`."""
    count = as_int(function, argument, value)
    if count < least:
        raise ValueError(f"{function}: {argument} is {count}; it must be at least {least}")
    return count


def as_ints(function: str, argument: str, value: Any) -> tuple[int, ...]:
    """One integer or a sequence of them, as a tuple."""
    if type(value) is int:
        return (value,)
    try:
        if isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) > 0:
            return tuple(map(operator.index, value))
        return (operator.index(value),)
    except TypeError:
        raise TypeError(
            f"{function}: {argument} is {value!r}; it must be a concrete integer or a tuple of them"
        ) from None


def as_shape(function: str, shape: Any, argument: str = "shape") -> tuple[int, ...]:
    """A shape as a tuple of sizes."""
    sizes = as_ints(function, argument, shape)
    if sizes and min(sizes) < 0:
        raise ValueError(f"{function}: {argument} is {sizes}; no size may be negative")
    return sizes


def as_axes(function: str, axes: Any, argument: str = "axis") -> tuple[int, ...] | None:
    """Like `as_ints`, but None, which means every axis, is let through."""
    if axes is None:
        return None
    return (axes,) if type(axes) is int else as_ints(function, argument, axes)


class AxisError(ValueError, IndexError):
    """An axis is out of range. The standard asks for IndexError in some functions and NumPy users expect ValueError."""


def resolve_axis(function: str, axis: Any, ndim: int, argument: str = "axis") -> int:
    """`axis` counted from the front."""
    axis = as_int(function, argument, axis)
    if not -ndim <= axis < ndim:
        allowed = f"it must be from {-ndim} to {ndim - 1}" if ndim else "a 0-d array has no axis"
        where = function if argument == "axis" else f"{function}: {argument}"
        # NumPy's words, which callers look for.
        raise AxisError(f"{where}: axis {axis} is out of bounds for array of dimension {ndim}; {allowed}")
    return axis % ndim


def resolve_axes(function: str, axes: Sequence[int] | None, ndim: int, argument: str = "axis") -> tuple[int, ...]:
    """Distinct axes counted from the front; None means all of them."""
    if axes is None:
        return tuple(range(ndim))
    resolved = tuple(resolve_axis(function, axis, ndim, argument) for axis in axes)
    if len(set(resolved)) < len(resolved):
        raise AxisError(f"{function}: {argument} is {tuple(axes)}; no axis may come twice")
    return resolved


def resolve_only_axis(function: str, axis: int | None, ndim: int) -> int:
    """Like `resolve_axis`, where the axis may be left out for a 1-d array."""
    if axis is None and ndim != 1:
        raise ValueError(f"{function}: x has {ndim} axes, so axis must be given; only a 1-d array may leave it out")
    return 0 if axis is None else resolve_axis(function, axis, ndim)


def check_choice(function: str, argument: str, value: Any, choices: Sequence[Any]) -> None:
    """Raise unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{function}: {argument} is {value!r}; it must be one of {', '.join(map(repr, choices))}")


def check_ndim(function: str, argument: str, shape: tuple[int, ...], least: int) -> None:
    """Raise unless an array of `shape` has at least `least` axes."""
    if len(shape) < least:
        raise ValueError(f"{function}: {argument} has shape {shape}; it must have at least {least} axes")
