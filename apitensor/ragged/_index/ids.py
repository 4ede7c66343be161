"""The ids of an `Index`: all integers of 64 bits, or all strings."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

Id = int | str
_KINDS = {int: "an integer", str: "a string"}
_RANGE = np.iinfo(np.int64)


def as_id(function: str, argument: str, value: Any) -> Id:
    """A boolean is refused, so that a mask is not taken for the ids 0 and 1."""
    if isinstance(value, str):
        return str.__str__(value)  # of a subclass too, such as NumPy's or an enum
    if (ndim := getattr(value, "ndim", None)) == 0:
        value = value.item()
    if isinstance(value, bool) or not hasattr(value, "__index__") or ndim:
        raise TypeError(f"{function}: {argument} is {value!r}; an id must be an integer or a string")
    return operator.index(value)


def as_ids(function: str, argument: str, values: Any) -> list[Any]:
    """A collection of ids of one kind."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{function}: {argument} is {values!r}; it must be a collection of ids, such as [{values!r}]")
    ids = list(values)
    if set(map(type, ids)) in ({int}, {str}):
        return ids
    ids = [as_id(function, f"{argument}[{place}]", value) for place, value in enumerate(ids)]
    for place, value in enumerate(ids):
        if type(value) is not type(ids[0]):
            raise TypeError(
                f"{function}: {argument}[{place}] is {value!r} and {argument}[0] is {ids[0]!r}; "
                "ids must be all integers or all strings"
            )
    return ids


def check_kind(function: str, ids: Sequence[Id], present: Iterable[Id]) -> None:
    """That ``ids`` are of the kind of those ``present`` in the index."""
    if ids and (other := next(iter(present), None)) is not None and type(other) is not type(ids[0]):
        raise TypeError(
            f"{function}: the id {ids[0]!r} is {_KINDS[type(ids[0])]}, but the index holds ids such as {other!r}; "
            "ids must be all integers or all strings"
        )


def check_range(function: str, ids: Sequence[Any]) -> None:
    for extreme in (min(ids), max(ids)) if ids and type(ids[0]) is int else ():
        if not _RANGE.min <= extreme <= _RANGE.max:
            raise OverflowError(f"{function}: the id {extreme} does not fit into int64; use a string")


def check_distinct(function: str, ids: Sequence[Id]) -> None:
    if len(set(ids)) == len(ids):
        return
    seen = set()
    for value in ids:
        if value in seen:
            raise ValueError(f"{function}: the id {value!r} comes twice; each may come once in a call")
        seen.add(value)
