"""An optimiser's state: a named tuple of counters and of trees like the parameters, which other tools can read."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax

from apitensor._stored_form import STORED_FORMS

COUNTERS = ("count", "skipped", "grad_norm")
# What rounding to 16 bits has left out of a parameter so far. It goes into the next step, so nothing is lost.
RESIDUAL = "residual"
_SCALES = "_scales"


class State(tuple[Any, ...]):
    """What an optimiser carries from step to step.

    ``count`` is the number of steps taken and ``skipped`` the number that `skip_nonfinite` left out. ``grad_norm`` is
    the last global norm before clipping, or None if the optimiser neither clips nor skips. Each further field is a tree
    like the parameters, with None for a leaf that needs no such thing.
    """

    __slots__ = ()
    _fields: tuple[str, ...]
    count: jax.Array  # type: ignore[assignment]
    skipped: jax.Array
    grad_norm: jax.Array | None

    def __reduce__(self) -> tuple[Any, ...]:
        return make_state, (self[: len(COUNTERS)], trees_of(self))


def scales_name(moment: str) -> str:
    """The field that holds the scales of a moment of 8 bits."""
    return moment + _SCALES


def holds_scales(field: str) -> bool:
    return field.endswith(_SCALES)


def tree_names(moments: Sequence[str], *, with_residual: bool = True, with_scales: bool) -> tuple[str, ...]:
    return (*moments, *[RESIDUAL] * with_residual, *map(scales_name, moments if with_scales else ()))


def trees_of(state: State) -> dict[str, Any]:
    return dict(zip(state._fields[len(COUNTERS) :], state[len(COUNTERS) :], strict=True))


def make_state(counters: Sequence[Any], trees: dict[str, Any]) -> State:
    return _class_with(tuple(trees))(*counters, *trees.values())


@functools.cache
def _class_with(trees: tuple[str, ...]) -> Any:
    """A field that an optimiser has no use for would confuse ``optax.tree_utils.tree_get``, which goes by name."""
    fields = collections.namedtuple("State", (*COUNTERS, *trees))  # type: ignore[misc]
    cls = type("State", (fields, State), {"__slots__": (), "__doc__": State.__doc__})
    STORED_FORMS[cls] = STORED_FORMS[State]
    return cls
