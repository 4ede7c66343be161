"""Which elements of its base a view holds. Nothing here touches data.

A layer reshapes an array and then takes a start, a size and a step on each axis, in any order of axes. Indexing and
transposing change a view's last layer; a reshape adds one, as does a traced start that needs bounds of its own. An axis
of the layer that comes from no axis of the array repeats the same elements, which is how a broadcast is a view.
"""

import functools
import math
from typing import Any, Literal, NamedTuple

import numpy as np

from apitensor._array.dtypes import DType

_CACHED_FRAMES = 4096

# A start is "checked" to be in range, or is traced: that of a "span", or an "index", which may count from the end.
# A checked one is traced too where it has become an operand of a program.
Origin = Literal["checked", "span", "index"]
# What a view takes of each element: "real" or "imag", or the name of a real dtype of the same size, for its bits.
Part = str
COMPLEX_PARTS = ("real", "imag")


class Cut(NamedTuple):
    """What a layer takes from one axis, apart from where it starts."""

    size: int = 1
    step: int = 1
    axis: int | None = None  # that it becomes; None for an integer index
    origin: Origin = "checked"

    @property
    def reach(self) -> int:
        """From the first position to the last."""
        return (self.size - 1) * self.step

    @property
    def extent(self) -> int:
        """How many positions it spans, its gaps included."""
        return (self.size - 1) * abs(self.step) + 1

    def is_whole(self, side: int) -> bool:
        return self.size == side and self.step == 1 and self.origin == "checked"


class Frame:
    """What a program is compiled for: a layer without its starts. `frame` makes them, so that equal ones are one."""

    __slots__ = ("cuts", "is_broadcast", "kind", "longest", "may_leave", "open_axes", "shape", "source")

    def __init__(self, source: tuple[int, ...], cuts: tuple[tuple[Any, ...], ...], shape: tuple[int, ...]) -> None:
        self.source, self.cuts = source, tuple(Cut(*cut) for cut in cuts)
        self.shape = shape
        self.is_broadcast = math.prod(shape) > math.prod(cut.size for cut in self.cuts)
        self.kind = (source, *[cut.axis for cut in self.cuts])  # all but the sizes
        self.may_leave = any(cut.origin != "checked" for cut in self.cuts)
        pairs = enumerate(zip(self.cuts, source, strict=True))
        # The axes on which the layer could start at more than one position.
        self.open_axes = tuple(axis for axis, (cut, side) in pairs if cut.origin != "checked" or cut.extent != side)
        self.longest = max((source[axis] for axis in self.open_axes), default=0)


frame = functools.lru_cache(maxsize=_CACHED_FRAMES)(Frame)


class Layer(NamedTuple):
    frame: Frame
    starts: tuple[Any, ...]  # one for each cut


def _dtype_of_part(dtype: DType, part: Part) -> DType:
    return np.finfo(dtype).dtype if part in COMPLEX_PARTS else np.dtype(part)


class View:
    """Elements of `base`: an `Array` that is no view itself, or a JAX or NumPy array."""

    __slots__ = ("base", "dtype", "layers", "part", "refusal", "shape")

    def __init__(
        self, base: Any, layers: tuple[Layer, ...] = (), part: Part | None = None, refusal: str | None = None
    ) -> None:
        self.base, self.layers, self.part = base, layers, part
        self.refusal = refusal  # why it is read-only, and what to do instead
        self.shape: tuple[int, ...] = layers[-1].frame.shape if layers else base.shape
        self.dtype: DType = base.dtype if part is None else _dtype_of_part(base.dtype, part)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def may_leave(self) -> bool:
        """Whether a traced start may put elements outside the base."""
        return any(layer.frame.may_leave for layer in self.layers)


@functools.lru_cache(maxsize=_CACHED_FRAMES)
def permutation(source: tuple[int, ...], order: tuple[int, ...]) -> Layer:
    """All of an array, with its axes in `order`."""
    cuts = tuple(Cut(side, 1, order.index(axis)) for axis, side in enumerate(source))
    return Layer(frame(source, cuts, tuple(source[axis] for axis in order)), (0,) * len(source))


@functools.lru_cache(maxsize=_CACHED_FRAMES)
def reversal(source: tuple[int, ...], axes: tuple[int, ...]) -> Layer:
    """All of an array, backwards along `axes`."""
    cuts = tuple(Cut(side, -1 if axis in axes and side not in (0, 1) else 1, axis) for axis, side in enumerate(source))
    return Layer(frame(source, cuts, source), tuple(0 if cut.step == 1 else cut.size - 1 for cut in cuts))


@functools.lru_cache(maxsize=_CACHED_FRAMES)
def broadcasting(source: tuple[int, ...], shape: tuple[int, ...]) -> Layer:
    """All of an array, repeated to fill ``shape``, which it must broadcast to."""
    axes = enumerate(source, len(shape) - len(source))
    cuts = tuple(Cut(side, 1, axis) if side == shape[axis] else Cut() for axis, side in axes)
    return Layer(frame(source, cuts, shape), (0,) * len(source))


def diagonal(view: View, offset: int) -> View:
    """The diagonal of each matrix: every so many elements of its rows, end to end."""
    *outer, rows, columns = view.shape
    row, column = max(-offset, 0), max(offset, 0)
    size = max(min(rows - row, columns - column), 0)
    cuts = (*whole(tuple(outer)).frame.cuts, Cut(size, columns + 1 if size > 1 else 1, len(outer)))
    starts = (0,) * len(outer) + (row * columns + column if size else 0,)
    flat = reshaped(view, (*outer, rows * columns))
    return narrowed(flat, Layer(frame(flat.shape, cuts, (*outer, size)), starts))


def whole(shape: tuple[int, ...]) -> Layer:
    return permutation(shape, tuple(range(len(shape))))


def part_of(view: View, part: Part | None) -> View:
    return View(view.base, view.layers, part, view.refusal)


def read_only(view: View, reason: str, remedy: str = "write into its copy() instead") -> View:
    """The same elements, with writes refused through this view and through every view of it."""
    return View(view.base, layers_of(view), view.part, f"{reason}; {remedy}")


def layers_of(view: View) -> tuple[Layer, ...]:
    """At least one layer."""
    return view.layers or (whole(view.base.shape),)


def narrowed(view: View, inner: Layer) -> View:
    """What `inner` takes from the elements of `view`."""
    base, layers, part = view.base, view.layers, view.part
    if layers and layers[-1].frame.shape == inner.frame.source and (both := _composed(layers[-1], inner)):
        return View(base, (*layers[:-1], both), part, view.refusal)
    return View(base, (*layers, inner), part, view.refusal)


def _composed(outer: Layer, inner: Layer) -> Layer | None:
    cuts, starts, used = [], [], set()
    for side, cut, start in zip(outer.frame.source, outer.frame.cuts, outer.starts, strict=True):
        if cut.axis is not None:
            used.add(cut.axis)
            taken, offset = inner.frame.cuts[cut.axis], inner.starts[cut.axis]
            if cut.is_whole(side):
                cut, start = taken, offset
            elif taken.is_whole(cut.size):
                cut = Cut(cut.size, cut.step, taken.axis, cut.origin)
            elif cut.origin == taken.origin == "checked":
                start += cut.step * offset
                cut = Cut(taken.size, cut.step * taken.step if taken.size > 1 else 1, taken.axis)
            else:
                return None
        cuts.append(cut)
        starts.append(start)
    if any(cut.origin != "checked" and axis not in used for axis, cut in enumerate(inner.frame.cuts)):
        return None
    return Layer(frame(outer.frame.source, tuple(cuts), inner.frame.shape), tuple(starts))


def _is_reshape(last: Frame) -> bool:
    """Whether a layer keeps every element, in order."""
    if last.is_broadcast:
        return False
    axes = [cut.axis for cut in last.cuts if cut.size != 1]
    return all(map(Cut.is_whole, last.cuts, last.source)) and axes == sorted(axes)  # type: ignore[type-var]


@functools.lru_cache(maxsize=_CACHED_FRAMES)
def _reshaping(source: tuple[int, ...], shape: tuple[int, ...]) -> Layer:
    """Axes of size 1 come and go without a reshape, so that the layer can join the one before it."""
    if [side for side in source if side != 1] != [side for side in shape if side != 1]:
        return whole(shape)
    axes = (axis for axis, side in enumerate(shape) if side != 1)
    cuts = tuple(Cut() if side == 1 else Cut(side, 1, next(axes)) for side in source)
    return Layer(frame(source, cuts, shape), (0,) * len(source))


def reshaped(view: View, shape: tuple[int, ...]) -> View:
    """The elements of `view`, row by row, in `shape`."""
    inner = _reshaping(view.shape, shape)
    if view.layers and inner.frame.source != view.shape and _is_reshape(view.layers[-1].frame):
        return View(view.base, (*view.layers[:-1], inner), view.part, view.refusal)
    return narrowed(view, inner)


def number(objects: list[Any], x: Any) -> int:
    """The place of that very object in the list, to which it is added if need be."""
    for place, other in enumerate(objects):
        if other is x:
            return place
    objects.append(x)
    return len(objects) - 1


def _same_start(a: Any, b: Any) -> bool:
    return a is b or (type(a) is int and type(b) is int and a == b)


def are_same(a: View, b: View) -> bool:
    """Whether two views are known to hold the same elements in the same places."""
    if a.base is not b.base or a.part != b.part or len(a.layers) != len(b.layers):
        return False
    for first, second in zip(a.layers, b.layers, strict=True):
        if first.frame is not second.frame or not all(map(_same_start, first.starts, second.starts)):
            return False
    return True


def may_overlap(source: View, target: View) -> bool:
    """Whether an element of `target` may be at another place in `source`."""
    if source.base is not target.base:
        return False
    source, target = (View(x.base, layers_of(x), x.part) for x in (source, target))
    if are_same(source, target):
        return False
    a, b = source.layers[0], target.layers[0]
    return a.frame.source != b.frame.source or not any(map(_disjoint, a.frame.cuts, a.starts, b.frame.cuts, b.starts))


def _disjoint(a: Cut, a_start: Any, b: Cut, b_start: Any) -> bool:
    if type(a_start) is not int or type(b_start) is not int:
        return False
    (a_low, a_high), (b_low, b_high) = sorted((a_start, a_start + a.reach)), sorted((b_start, b_start + b.reach))
    period = math.gcd(*(cut.step for cut in (a, b) if cut.size > 1)) or 1
    return a_high < b_low or b_high < a_low or (a_start - b_start) % period != 0
