"""Quantiles and percentiles, by each of NumPy's methods."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.arguments.checks import Axes, as_axes, check_choice, resolve_axes
from apitensor._array.arguments.intake import is_tracer
from apitensor._array.dtypes import (
    COMPLEX,
    REAL,
    default_dtype,
    missing_value,
    promote_types,
    promote_with_scalar,
    rank_of,
)
from apitensor._array.eager.dispatch import apply
from apitensor._formula.correct_rounding import divide
from apitensor._numpy.lists import as_arrays, on_host
from apitensor._numpy.wrapping import Data, Out, stored, variant
from apitensor._standard.precision import rounded_once


def _plotting(alpha: float) -> Callable[[Any, Any], Any]:
    return lambda q, n: q * (n + 1 - 2 * alpha) + alpha - 1


# Where quantile `q` lies among `n` sorted elements, counted from 0 (Hyndman and Fan, 1996).
_AT_AN_ELEMENT: dict[str, Callable[[Any, Any], Any]] = {
    "lower": lambda q, n: jnp.floor(q * (n - 1)),
    "higher": lambda q, n: jnp.ceil(q * (n - 1)),
    "nearest": lambda q, n: jnp.round(q * (n - 1)),
    "inverted_cdf": lambda q, n: jnp.ceil(q * n) - 1,
    "closest_observation": lambda q, n: jnp.round(q * n) - 1,
}
_PLACES = _AT_AN_ELEMENT | {
    "linear": lambda q, n: q * (n - 1),
    "midpoint": lambda q, n: (jnp.floor(q * (n - 1)) + jnp.ceil(q * (n - 1))) / 2,
    "averaged_inverted_cdf": lambda q, n: (jnp.ceil(q * n) + jnp.floor(q * n) - 1) / 2,
    "interpolated_inverted_cdf": lambda q, n: q * n - 1,
    "hazen": _plotting(1 / 2),
    "weibull": _plotting(0),
    "median_unbiased": _plotting(1 / 3),
    "normal_unbiased": _plotting(3 / 8),
}


def _between(low: jax.Array, high: jax.Array, share: jax.Array) -> jax.Array:
    gap = high - low
    near = jnp.where(share < 0.5, low + gap * share, high - gap * (1 - share))
    return jnp.where(share == 0, low, jnp.where(jnp.isfinite(gap), near, low * (1 - share) + high * share))


@rounded_once
def _quantile(x: jax.Array, q: jax.Array, *, function: str, axes: Any, method: str, keepdims: bool) -> jax.Array:
    if rank_of(x.dtype) == COMPLEX:
        raise TypeError(f"{function}: a has dtype {x.dtype}, which has no order; it must be real")
    axes, dtype = resolve_axes(function, axes, x.ndim), promote_with_scalar(x.dtype, REAL)
    kept, size = [side for axis, side in enumerate(x.shape) if axis not in axes], math.prod(x.shape[a] for a in axes)
    rows = jnp.moveaxis(x, axes, range(-len(axes), 0)).reshape(*kept, size)
    ascending = lax.sort(rows) if size else jnp.full((*kept, 1), jnp.nan, dtype)
    count = (~jnp.isnan(ascending)).sum(-1, keepdims=True)
    fraction = q.ravel().astype(promote_types(q.dtype, default_dtype(REAL)))
    fraction = divide(fraction, 100) if function.endswith("percentile") else fraction
    place = jnp.clip(_PLACES[method](fraction, count.astype(fraction.dtype)), 0, count - 1)
    low, high = (
        jnp.take_along_axis(ascending, jnp.minimum(whole(place).astype(int), count - 1), -1, mode="clip")
        for whole in (jnp.floor, jnp.ceil)
    )
    result = low
    if method not in _AT_AN_ELEMENT:
        result = _between(low.astype(dtype), high.astype(dtype), (place - jnp.floor(place)).astype(dtype))
    is_defined = (count > 0 if function.startswith("nan") else count == size) & (fraction >= 0) & (fraction <= 1)
    result = jnp.moveaxis(jnp.where(is_defined, result, missing_value(result.dtype)), -1, 0)
    shape = [1 if axis in axes else side for axis, side in enumerate(x.shape)] if keepdims else kept
    return result.reshape((*q.shape, *shape))


def _quantiles(
    function: str,
    a: Data,
    q: Data,
    axis: Axes = None,
    out: Out = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Any:
    check_choice(function, "method", method, tuple(_PLACES))
    (a, q), whole = as_arrays(function, a, q), 100 if function.endswith("percentile") else 1
    if not is_tracer(q) and not (((given := on_host(function, "q", q)) >= 0) & (given <= whole)).all():
        raise ValueError(f"{function}: q is {given}; it must be from 0 to {whole}")
    axes = as_axes(function, axis)
    return stored(function, apply(_quantile, a, q, function=function, axes=axes, method=method, keepdims=keepdims), out)


quantile = variant(
    _quantiles, "quantile", "The values below which the fractions `q` lie. A traced `q` out of range gives NaN."
)
percentile = variant(_quantiles, "percentile", "`quantile`, with `q` from 0 to 100.")
nanquantile = variant(_quantiles, "nanquantile", "`quantile` of the elements that are not NaN.")
nanpercentile = variant(_quantiles, "nanpercentile", "`percentile` of the elements that are not NaN.")


def nanmedian(
    a: Data, axis: Axes = None, out: Out = None, overwrite_input: bool = False, keepdims: bool = False
) -> Any:
    """`median` of the elements that are not NaN."""
    return nanquantile(a, 0.5, axis, out, keepdims=keepdims)
