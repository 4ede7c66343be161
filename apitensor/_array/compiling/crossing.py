"""How `Array`s cross the border of `xp.jit`, either way, and still share their bases on the other side.

Each base crosses once, as an operand or a result. A view crosses as a static description, and as the starts of its
window, so that a loop over the rows of an array compiles once.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import Tracer

from apitensor._array.array import Array, wrap, wrap_result, wrap_view
from apitensor._array.dtypes import DType
from apitensor._array.indexing import read_write
from apitensor._array.indexing.access import export
from apitensor._array.indexing.views import Frame, Layer, Part, View, frame
from apitensor._array.operators import namespace
from apitensor._array.ownership import base_of, source_of


class Bits(NamedTuple):
    """The base of a view in another dtype, which follows its source."""

    source: "Description"
    dtype: DType


class Description(NamedTuple):
    """An `Array`, given its bases and the starts that are None here."""

    base: int | Bits
    layers: tuple[tuple[Frame, tuple[int | None, ...]], ...] | None = None  # None for the base itself
    part: Part | None = None
    refusal: str | None = None


class Packing:
    """Describes `Array`s, and gathers what their descriptions leave out."""

    def __init__(self, bases: Sequence[Any] = (), *, fixed: bool = True) -> None:
        self.bases, self.starts = list(bases), []  # type: ignore[var-annotated]
        self._places = {id(base): place for place, base in enumerate(bases)}
        self._fixed = fixed  # Concrete starts stay in the description.

    def has(self, base: Any) -> bool:
        return id(base) in self._places

    def describe(self, x: Any) -> Description:
        base, view = base_of(x), x._view
        if (source := source_of(base)) is not None:
            place: int | Bits = Bits(self.describe(source), base.dtype)
        elif (place := self._places.setdefault(id(base), len(self.bases))) == len(self.bases):
            self.bases.append(base)
        if view is None:
            return Description(place)
        return Description(place, tuple(map(self._describe_layer, view.layers)), view.part, view.refusal)

    def _describe_layer(self, layer: Layer) -> tuple[Frame, tuple[int | None, ...]]:
        moving = () if self._fixed or layer.frame.longest >= 2**31 else layer.frame.open_axes
        kept = tuple(x if type(x) is int and axis not in moving else None for axis, x in enumerate(layer.starts))
        self.starts += [start for start, known in zip(layer.starts, kept, strict=True) if known is None]
        return layer.frame, kept


def new_base(value: Any, is_result: bool) -> Array:
    return wrap_result(value) if is_result else wrap(value)


def rebuilt(description: Description, bases: Sequence[Any], starts: Iterator[Any]) -> Array:
    """The `Array` that was described, on other `bases`."""
    place, described, part, refusal = description
    if isinstance(place, Bits):
        base = base_of(namespace.reinterpret(rebuilt(place.source, bases, starts), place.dtype))
    else:
        base = bases[place]
    if described is None:
        return base  # type: ignore[return-value]
    layers = [Layer(x, tuple(next(starts) if start is None else start for start in kept)) for x, kept in described]
    checked = list(map(_checked_if_concrete, layers))
    if None in checked:  # No view lies outside its base in eager code, so this reads what a traced one would.
        return wrap(read_write.read(View(export(base), tuple(layers), part)))
    return wrap_view(View(base, tuple(checked), part, refusal))  # type: ignore[arg-type]


def _checked_if_concrete(layer: Layer) -> Layer | None:
    """The layer with an integer for each start that is no longer traced, or None if one is out of range."""
    cuts, starts = list(layer.frame.cuts), list(layer.starts)
    for axis, (cut, start, side) in enumerate(zip(cuts, starts, layer.frame.source, strict=True)):
        if isinstance(start, jax.Array) and not isinstance(start, Tracer):
            start = int(start)
            start += side * (cut.origin == "index" and start < 0)
            if not (0 <= start < side and 0 <= start + cut.reach < side):
                return None
            cuts[axis], starts[axis] = cut._replace(origin="checked"), start
    return Layer(frame(layer.frame.source, tuple(cuts), layer.frame.shape), tuple(starts))
