"""NumPy's histograms. Counts are exact, and weights are summed in 64 bits."""

import functools
import math
from typing import Any

import numpy as np

from apitensor._array.arguments.checks import as_count
from apitensor._array.arguments.intake import is_tracer, promoted_dtype
from apitensor._array.dtypes import INTEGER, index_dtype, rank_of, summed_dtype, working_dtype
from apitensor._array.eager.dispatch import apply
from apitensor._numpy.lists import LISTS, as_arrays, listed_as_array
from apitensor._numpy.statistics import count_bins
from apitensor._numpy.wrapping import Data, is_known, like, on_arrays
from apitensor._standard.conversion import asarray
from apitensor._standard.creation import linspace
from apitensor._standard.elementwise import isfinite, nextafter
from apitensor._standard.searching import searchsorted, where
from apitensor._standard.utility import diff


def _edges(function: str, x: Any, bins: Any, limits: Any) -> Any:
    if isinstance(bins, str):
        if is_tracer(x):
            raise TypeError(f"{function}: bins is {bins!r}, which depends on traced data; give a number or the edges")
        bins = len(np.histogram_bin_edges(np.asarray(x), bins, limits)) - 1
    if isinstance(bins, LISTS) or np.ndim(bins):
        edges = as_arrays(function, x, bins)[1]
        known = np.zeros(1) if is_tracer(edges) else np.asarray(edges)
        if edges.ndim != 1 or not edges.size or (known[1:] < known[:-1]).any():
            raise ValueError(f"{function}: bins has shape {edges.shape}; as edges it needs one axis, and must ascend")
        return asarray(edges, copy=True)
    dtype = working_dtype(promoted_dtype(function, x, 0.0))
    is_whole_range = limits is None
    limits = limits if limits is not None else (x.min(), x.max()) if x.size else (0, 1)
    low: Any = asarray(limits[0], dtype)
    high: Any = asarray(limits[1], dtype)
    if is_whole_range and rank_of(x.dtype) == INTEGER:  # Rounding must leave no integer outside.
        low = where(low > limits[0], nextafter(low, -math.inf), low)
        high = where(high < limits[1], nextafter(high, math.inf), high)
    if is_known(~((low <= high) & isfinite(low) & isfinite(high))):
        raise ValueError(f"{function}: the range is {low} to {high}; it must be finite, and must not descend")
    margin = (low == high).astype(dtype) / 2
    return linspace(low - margin, high + margin, as_count(function, "bins", bins, 1) + 1)  # type: ignore[arg-type]


def _histogram(function: str, columns: list[Any], edges: list[Any], weights: Any, density: bool | None) -> Any:
    shape = tuple(len(one) - 1 for one in edges)
    flat: Any = 0
    inside: Any = True
    for x, one, side in zip(columns, edges, shape, strict=True):
        flat = flat * side + (searchsorted(one, x, "right") - 1 - (x == one[-1]).astype(index_dtype())).clip(
            0, side - 1
        )
        inside = inside & (x >= one[0]) & (x <= one[-1])
    operands, dtype = (
        [where(inside, flat, size := math.prod(shape))],
        index_dtype(),
    )  # A spare bin takes what is outside.
    if weights is not None:
        if weights.shape != columns[0].shape:
            raise ValueError(f"{function}: weights has shape {weights.shape}; it must be {columns[0].shape}")
        operands, dtype = [*operands, weights], summed_dtype(weights.dtype)
    counts = apply(count_bins, *(x.ravel() for x in operands), length=size + 1, dtype=dtype)[:-1].reshape(shape).copy()
    if not density:
        return counts
    widths = (diff(one * 1.0).reshape(-1, *[1] * (len(shape) - axis - 1)) for axis, one in enumerate(edges))
    return functools.reduce(lambda counts, width: counts / width, widths, counts * 1.0) / counts.sum()


@on_arrays
def histogram_bin_edges(a: Data, bins: Any = 10, range: Any = None, weights: Data = None) -> Any:
    """The edges that `histogram` would use."""
    return _edges("histogram_bin_edges", a, bins, range)


@on_arrays
def histogram(a: Data, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Data = None) -> Any:
    """How many elements fall into each bin, and the edges. `bins` is their number, their edges or a rule's name."""
    edges = _edges("histogram", a, bins, range)
    return _histogram("histogram", [a], [edges], weights, density), edges


def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Data = None
) -> Any:
    """`histogram` of points, given as the rows of an array or as a list of coordinates. The counts are floats."""
    points = asarray(listed_as_array(sample))
    columns = [points] if points.ndim == 1 else list(points if isinstance(sample, LISTS) else points.T)
    each = list(bins) if isinstance(bins, LISTS) or np.ndim(bins) else [bins] * len(columns)
    limits = [None] * len(columns) if range is None else range
    if not len(each) == len(limits) == len(columns):
        raise ValueError(f"histogramdd: bins has {len(each)} entries and range {len(limits)}; they need {len(columns)}")
    edges = [_edges("histogramdd", *axis) for axis in zip(columns, each, limits, strict=True)]
    counts = _histogram("histogramdd", columns, edges, None if weights is None else asarray(weights), density)
    return like((counts.astype(promoted_dtype("histogramdd", counts, points, 0.0)), edges), (sample, bins, weights))


def histogram2d(
    x: Data, y: Data, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Data = None
) -> Any:
    """`histogramdd` in the plane: the counts, and the edges along `x` and along `y`."""
    are_edges = (isinstance(bins, LISTS) or np.ndim(bins)) and len(bins) > 2
    counts, edges = histogramdd([x, y], [bins, bins] if are_edges else bins, range, density, weights)
    return counts, *edges


@on_arrays
def digitize(x: Data, bins: Data, right: bool = False) -> Any:
    """The number of the bin that each element falls into, for edges that ascend or descend."""
    side: Any = "left" if right else "right"
    if bins.size < 2:
        return searchsorted(bins, x, side)
    ascends = (bins[1:] >= bins[:-1]).all()
    if is_known(~(ascends | (bins[1:] <= bins[:-1]).all())):
        raise ValueError("digitize: bins rises and falls; it must ascend or descend")
    found = searchsorted(where(ascends, bins, bins[::-1]), x, side)
    return where(ascends, found, bins.size - found)
