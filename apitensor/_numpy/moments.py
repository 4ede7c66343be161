"""Means, variances and deviations with NumPy's further arguments, and the forms that skip NaN."""

from typing import Any

import jax.numpy as jnp

from apitensor._array.arguments.checks import Axes, as_axes, resolve_axes
from apitensor._array.arguments.intake import peek_array
from apitensor._array.dtypes import REAL, DTypeLike, rank_of
from apitensor._formula.correct_rounding import divide, sqrt
from apitensor._numpy.lists import listed_as_array
from apitensor._numpy.reductions import as_mask
from apitensor._numpy.wrapping import Data, Floating, Out, one_program, stored, variant
from apitensor._standard import statistics
from apitensor._standard.data_types import astype
from apitensor._standard.linalg import vector_norm
from apitensor._standard.scaling import ratio
from apitensor._standard.statistics import kept_if


@one_program
def _moment(
    x: Floating, where: Data, centre: Floating = None, *, function: str, axes: Any, ddof: float, keepdims: bool
) -> Any:
    """The mean, variance or deviation of some elements. The others reach no gradient."""
    axes = resolve_axes(function, axes, x.ndim)
    where = where & ~jnp.isnan(x) if function.startswith("nan") else where
    x, count = jnp.where(where, x, 0), where.sum(axes, keepdims=True).astype(x.real.dtype)
    if centre is None:
        centre = ratio(x.sum(axes, keepdims=True), jnp.maximum(count, 1))
    if function.endswith("mean"):
        return kept_if(keepdims, jnp.where(count > 0, centre, jnp.nan), axes)
    deviation, has_freedom = jnp.where(where, x - centre, 0), count > ddof
    freedom = jnp.where(has_freedom, count - ddof, 1)
    if function.endswith("var"):
        result = divide((deviation * deviation.conj()).real.sum(axes, keepdims=True), freedom)
    else:
        length = vector_norm(jnp.where(count > 0, deviation, 1), axis=axes, keepdims=True)
        result = divide(length, sqrt(freedom))
    return kept_if(keepdims, jnp.where(has_freedom, result, jnp.nan), axes)


def _any_moment(
    function: str,
    x: Data,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: float = 0.0,
) -> Any:
    if ddof and correction:
        raise ValueError(f"{function}: ddof is {ddof} and correction is {correction}; they mean the same, so give one")
    x = listed_as_array(x) if dtype is None else astype(listed_as_array(x), dtype)
    plain = function.removeprefix("nan")
    if where is True and mean is None and (plain == function or rank_of(peek_array(function, x).dtype) < REAL):
        options = {} if plain == "mean" else {"correction": ddof or correction}
        result = getattr(statistics, plain)(x, axis=axis, keepdims=keepdims, **options)
    else:
        mask, axes = as_mask(function, where, peek_array(function, x).shape), as_axes(function, axis)
        result = _moment(x, mask, mean, function=function, axes=axes, ddof=ddof or correction, keepdims=keepdims)
    if dtype is not None and rank_of(x.dtype) < REAL:
        result = astype(result, dtype)
    return stored(function, result, out)


def _mean(
    function: str,
    x: Data,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Any:
    return _any_moment(function, x, axis, dtype, out, 0, keepdims, where=where)


mean = variant(_mean, "mean", "The arithmetic mean along `axis`; NaN where there are no elements.")
var = variant(
    _any_moment, "var", "The squared deviations from the mean, summed and divided by their number less `ddof`."
)
std = variant(_any_moment, "std", "The square root of `var`. `correction` is the standard's name for `ddof`.")
nanmean = variant(_mean, "nanmean", "`mean` of the elements that are not NaN.")
nanvar = variant(_any_moment, "nanvar", "`var` of the elements that are not NaN.")
nanstd = variant(_any_moment, "nanstd", "`std` of the elements that are not NaN.")
