"""Views as the operands of a compiled program: what is static about them, and the arrays and starts that are not.

In eager code every start is an operand, so a loop over positions compiles once. `eager.plans` has the exception.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import jax
from jax.core import Tracer

from apitensor._array.dtypes import WIDE, int32
from apitensor._array.eager import digits
from apitensor._array.execution import Formula, named
from apitensor._array.indexing import read_write
from apitensor._array.indexing.positions import position_dtype, saturated
from apitensor._array.indexing.views import Frame, Layer, View, are_same, number
from apitensor._array.ownership import Handle, peek_buffer

_CACHED_LAYOUTS = 2048

# For each argument, the number of its array; or `_AS_FIRST`; or for a view, that number, its part and its layers. A
# layer is its frame, and in a transformation also its open starts: each an int, or a 1-tuple that numbers an operand.
# In a plan it is the `Layer` itself. The rest are plain tuples because eager calls make them anew each time.
Layout: TypeAlias = tuple[Any, ...]
_AS_FIRST = "as first"  # XLA updates a window in place only if it sees that it read the same one.


def pack_eagerly(arguments: Sequence[Any]) -> tuple[Layout | None, list[Any]]:
    """The layout, if there is a view among the arguments, and the operands: the arrays, then one for all starts.

    An array that comes several times is one operand, since XLA would copy a destination that came twice.
    """
    operands: list[Any] = []
    starts: list[int] = []
    layout: list[Any] = []
    longest, first = 0, None
    for x in arguments:
        view = x._view if isinstance(x, Handle) else x if type(x) is View else None
        if view is None:
            layout.append(number(operands, x))
        elif first is not None and are_same(view, first):
            layout.append(_AS_FIRST)
        else:
            first = first or view
            place: list[Any] = [number(operands, view.base), view.part]
            for frame, given in view.layers:
                place.append(frame)
                for axis in frame.open_axes:
                    starts.append(given[axis])
                if frame.longest > longest:
                    longest = frame.longest
            layout.append(tuple(place))
            if len(view.layers) > 1 and view.base.size >= 2**31:  # A write may number its elements.
                longest = view.base.size
    if first is not None and longest:
        operands.append(digits.spell(starts, longest, peek_buffer(first.base)))
    return None if first is None and len(operands) == len(layout) else tuple(layout), operands


def pack_traced(views: Sequence[View], fixed: bool) -> tuple[Layout, list[Any]]:
    """`pack_eagerly` for a transformation. Concrete starts are part of the layout if they are to be `fixed`."""
    operands: list[Any] = []

    def encoded(start: Any, source: tuple[int, ...]) -> Any:
        if not isinstance(start, Tracer):
            return start if fixed else (number(operands, position_dtype(source).type(start)),)
        return (number(operands, start),)

    def place(view: View) -> Any:
        if view is not views[0] and view.layers and are_same(view, views[0]):
            return _AS_FIRST
        array = number(operands, view.base)
        layers = [(x, tuple(encoded(starts[axis], x.source) for axis in x.open_axes)) for x, starts in view.layers]
        return (array, view.part, *layers)

    layout = tuple(map(place, views))
    if not jax.enable_x64.value:  # Indices are taken at any width.
        traced = [
            start for view in views for layer in view.layers for start in layer.starts if isinstance(start, Tracer)
        ]
        wide = {id(start) for start in traced if start.dtype in WIDE} - {id(view.base) for view in views}
        operands = [saturated(x, int32) if id(x) in wide else x for x in operands]
    return layout, operands


def _unpack(layout: Layout, operands: Sequence[jax.Array]) -> list[View]:
    @functools.cache
    def spelled() -> Iterator[jax.Array]:
        return iter(digits.read(operands[-1]))

    def layer(entry: Any) -> Layer:
        if type(entry) is Layer:
            return entry
        frame, encoded = (entry, None) if type(entry) is Frame else entry
        starts: list[Any] = [-cut.reach if cut.step < 0 else 0 for cut in frame.cuts]
        for place, axis in enumerate(frame.open_axes):
            start = next(spelled()) if encoded is None else encoded[place]
            starts[axis] = operands[start[0]] if type(start) is tuple else start
        return Layer(frame, tuple(starts))

    views: list[View] = []
    for place in layout:
        if type(place) is int:
            views.append(View(operands[place]))
        elif place is _AS_FIRST:
            views.append(next(view for view, other in zip(views, layout, strict=False) if type(other) is tuple))
        else:
            views.append(View(operands[place[0]], tuple(map(layer, place[2:])), place[1]))
    return views


@functools.lru_cache(maxsize=_CACHED_LAYOUTS)
def on_operands(formula: Formula, layout: Layout | None, takes_views: bool, any_sharding: bool = False) -> Formula:
    """`formula` as a function of packed operands. It gets each argument as a `View`, or else its elements.

    With `any_sharding`, XLA and not JAX's explicit rules decide how windows are sharded, and the result is sharded as
    the first operand.
    """

    def program(*operands: jax.Array, **options: Any) -> Any:
        def run(*operands: jax.Array) -> Any:
            views = _unpack(layout or tuple(range(len(operands))), operands)
            return formula(*(views if takes_views else map(read_write.read, views)), **options)

        sharding = jax.typeof(operands[0]).sharding
        if not (any_sharding and sharding.mesh.explicit_axes):
            return run(*operands)
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            return jax.sharding.auto_axes(run, out_sharding=sharding)(*operands)

    return named(program, formula.__name__)
