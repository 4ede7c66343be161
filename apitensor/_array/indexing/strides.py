"""A view as NumPy would hold it, by an offset and strides, and what follows from those."""

import math
from collections.abc import Sequence

from apitensor._arithmetic import strides_of
from apitensor._array.indexing.views import COMPLEX_PARTS, Cut, Layer, View, frame


def _restrided(shape: Sequence[int], strides: Sequence[int], new_shape: Sequence[int]) -> list[int] | None:
    """Strides that give the same elements in `new_shape`, if each new axis lies within evenly spaced old ones."""
    stretches: list[tuple[int, int]] = []  # of evenly spaced elements: how many, and how far apart
    for size, stride in zip(shape, strides, strict=True):
        if size != 1:
            joins = stretches and stretches[-1][1] == size * stride
            stretches.append((size * stretches.pop()[0] if joins else size, stride))
    new_strides: list[int] = []
    left, stride = 1, 1
    for size in reversed(new_shape):
        if left == 1 and size != 1:
            left, stride = stretches.pop()
        if left % size != 0:
            return None
        new_strides.insert(0, stride)
        left, stride = left // size, stride * size
    return new_strides


def address(layers: Sequence[Layer]) -> tuple[int, list[int]] | None:
    """The offset and the strides that NumPy would give the view, in elements. Traced starts count as 0."""
    shape = layers[0].frame.source
    offset, strides = 0, strides_of(shape)
    for layer in layers:
        if (of_source := _restrided(shape, strides, layer.frame.source)) is None:
            return None
        shape, strides = layer.frame.shape, [0] * len(layer.frame.shape)
        for cut, start, stride in zip(layer.frame.cuts, layer.starts, of_source, strict=True):
            offset += start * stride if cut.origin == "checked" else 0
            if cut.axis is not None:
                strides[cut.axis] = cut.step * stride
    return offset, strides


def needs_copy(view: View, shape: tuple[int, ...]) -> bool:
    """Whether NumPy would copy the view to give it `shape`."""
    if not view.layers or 0 in shape or (place := address(view.layers)) is None:
        return False
    return _restrided(view.shape, place[1], shape) is None


def is_contiguous(view: View) -> bool:
    """Whether NumPy would find the view's elements in order, with no gaps."""
    if not view.layers or view.size <= 1:
        return view.part not in COMPLEX_PARTS or view.size <= 1
    if view.part in COMPLEX_PARTS or (place := address(view.layers)) is None:
        return False
    return _restrided(view.shape, place[1], [view.size]) == [1]


def simplified(view: View) -> View:
    """The view as one layer on its base, if need be in another shape. One that no shape suits stays as it is."""
    layers, source = view.layers, view.base.shape
    if not layers or (len(layers) == 1 and layers[0].frame.source == source) or 0 in view.shape or view.may_leave:
        return view
    if any(type(start) is not int for x in layers for start in x.starts) or (place := address(layers)) is None:
        return view
    layer = _layer_on(source, view.shape, *place)
    if layer is None and len(layers) > 1:
        layer = _layer_on(_shape_for(math.prod(source), view.shape, place[1]), view.shape, *place)
    return view if layer is None else View(view.base, (layer,), view.part)


def _shape_for(size: int, shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """A shape of `size` elements with an axis for each of the strides."""
    sides = []
    for stride in sorted((abs(stride) for side, stride in zip(shape, strides, strict=True) if side > 1))[:0:-1]:
        sides.append(size // math.gcd(size, stride))
        size //= sides[-1]
    return (*sides, size)


def _layer_on(source: tuple[int, ...], shape: tuple[int, ...], offset: int, strides: Sequence[int]) -> Layer | None:
    """The layer with this address, if each of its axes stays within an axis of `source` that no other takes."""
    moving = sorted((axis for axis, size in enumerate(shape) if size > 1), key=lambda axis: abs(strides[axis]))
    cuts, starts = [], []
    for side, unit in zip(source, strides_of(source), strict=True):
        start, offset = divmod(offset, unit)
        cut = Cut()
        if moving and abs(strides[moving[-1]]) >= unit:
            axis = moving.pop()
            cut = Cut(shape[axis], strides[axis] // unit, axis)
            if strides[axis] % unit or not 0 <= start + cut.reach < side:
                return None
        cuts.append(cut)
        starts.append(start)
    return None if moving else Layer(frame(source, tuple(cuts), shape), tuple(starts))
