"""`c[w] += a[w]` and the other in-place operators on a view, as a slice operation."""

from collections.abc import Callable
from typing import Any

import jax

from apitensor._array.arguments.intake import take_arguments
from apitensor._array.indexing import read_write
from apitensor._array.indexing.views import View, layers_of
from apitensor._formula.scalar_function import trace_rounding_once
from apitensor.slices._plan import operate


def update(name: str, fn: Callable[..., Any], target: View, operands: list[View], overlaps: bool) -> jax.Array:
    """The base of ``target``, with ``fn(target, *operands)`` in it. The views are of JAX arrays."""
    # Indexing reads NaN outside an array, where a slice operation would skip the element.
    sources = [target, *(x if _traced_runs(x) <= _traced_runs(target) else View(read_write.read(x)) for x in operands)]
    _, types = take_arguments(name, [x if x.layers or x.part else x.base for x in sources])
    function, captured, (dtype,) = trace_rounding_once(fn, types, name)
    return operate(name, function, dtype, target, [*map(View, captured), *sources], overlaps)


def _traced_runs(view: View) -> set[tuple[Any, ...]]:
    """What decides which of its elements lie outside."""
    frame, starts = layers_of(view)[-1]
    return {
        (id(start), side, cut._replace(axis=None if cut.axis is None else cut.axis - len(frame.shape)))
        for side, cut, start in zip(frame.source, frame.cuts, starts, strict=True)
        if cut.origin != "checked"
    }
