"""Plans for eager calls that keep coming with the same windows, as those of a stencil do.

Such a call gets a program with its starts built in. It then needs no operands for them, nor any choice among programs.
Only elementwise work and plain copies on one device qualify, since there the program cannot change a bit of the result.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from apitensor._array import ownership
from apitensor._array.eager.addresses import is_unsharded
from apitensor._array.execution import Formula
from apitensor._array.indexing.access import check_alive
from apitensor._array.indexing.layouts import Layout, on_operands, pack_eagerly
from apitensor._array.indexing.views import View, number
from apitensor._array.ownership import Handle, check_writable, is_eager

# A call gets its program when it has come this often. Only so many do of a kind, or a loop over positions that is run
# again and again would compile one for each.
CALLS_TO_PLAN, MOST_OF_A_KIND = 256, 8
_MOST_PLANS = 1024


@functools.lru_cache(maxsize=_MOST_PLANS)
def _planned_layouts(formula: Formula, kinds: Hashable) -> list[Layout]:
    return []


class _Plan:
    """What is remembered of a formula on certain windows. It refers to no array."""

    calls = 0
    program: Formula | None = None

    def count(self, formula: Formula, layout: Layout, arguments: Sequence[Any], writes: bool) -> None:
        self.calls += 1
        if self.calls != CALLS_TO_PLAN:
            return
        frames = [place[2].frame for place in layout if type(place) is tuple]
        if any(frame.open_axes for frame in frames):
            planned = _planned_layouts(formula, tuple(frame.kind for frame in frames))
            if layout not in planned and len(planned) < MOST_OF_A_KIND:
                planned.append(layout)
            if layout in planned:
                self.program = on_operands(formula, layout, writes, writes)
        else:  # With no starts to build in, the usual program serves.
            usual, _ = pack_eagerly(arguments)
            self.program = on_operands(formula, usual, writes, writes) if usual else formula


@functools.lru_cache(maxsize=_MOST_PLANS)
def _plan(formula: Formula, layout: Layout) -> _Plan:
    return _Plan()


def _is_box(view: View) -> bool:
    """Whether a view is a slice of each axis. An integer index is mostly that of a loop, and not worth counting."""
    return len(view.layers) == 1 and len(view.shape) == len(view.layers[0].starts)


def _planned(formula: Formula, arguments: Sequence[Any], writes: bool) -> tuple[Formula, list[Any]] | None:
    """Count an eager call, and give its program and that one's operands if it has one."""
    operands: list[Any] = []
    places: list[Any] = []
    for x in arguments:
        view = x._view if isinstance(x, Handle) else x if type(x) is View else None
        if view is None:
            places.append(number(operands, x))
        elif _is_box(view):
            places.append((number(operands, view.base), view.part, view.layers[0]))
        else:
            return None
    # Whether XLA writes in place to an array that it also reads depends on how it is given the starts.
    if writes and len(operands) < len(places):
        return None
    plan = _plan(formula, layout := tuple(places))
    if plan.program is None:
        plan.count(formula, layout, arguments, writes)
        return None
    return (plan.program, operands) if all(map(is_unsharded, operands)) else None


def computed_if_recurring(formula: Formula, operands: Sequence[Any]) -> Any:
    """The result of an elementwise `formula` if the call has a plan, and else None."""
    if not (is_eager() and (found := _planned(formula, operands, False))):
        return None
    try:
        return ownership.reading(*found, {})
    except (RuntimeError, ValueError):
        check_alive(operands)
        raise


def store_if_recurring(formula: Formula, target: View, value: Any) -> bool:
    """`store` for a `formula` that copies `value` to `target`, if the call has a plan. Tell if it has."""
    if not _is_box(target) or target.layers[0].frame.source != target.base.shape:  # `store` simplifies a reshape.
        return False
    if not (check_writable(target) and (found := _planned(formula, (target, value), True))):
        return False
    program, (base, source) = found
    if isinstance(source, Handle) and (shared := source._value) is not None:
        source = shared  # It needs no lock.
    try:
        ownership.writing((base, source), program, {}, True)
    except (RuntimeError, ValueError):
        check_alive((target, value))
        raise
    return True
