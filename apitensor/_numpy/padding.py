"""NumPy's `pad`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._array.arguments.checks import (
    as_count,
    check_choice,
)
from apitensor._array.arguments.intake import peek_array, storable
from apitensor._array.array import never_scalar
from apitensor._array.boundary import ArrayLike
from apitensor._array.eager.dispatch import apply
from apitensor._array.indexing.repeats import summing_repeats_in_float32
from apitensor._numpy.lists import listed_as_array
from apitensor._standard.creation import fill_operand

# Each mode of `pad`, and the option that it takes.
_PAD_MODES = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    **dict.fromkeys(("maximum", "mean", "median", "minimum"), "stat_length"),
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    **dict.fromkeys(("edge", "wrap", "empty")),
}


def _pairs(argument: str, value: Any, ndim: int) -> tuple[tuple[Any, ...], ...]:
    """A number before and a number after each axis."""
    try:
        return tuple(map(tuple, np.broadcast_to(np.asarray(value), (ndim, 2)).tolist()))
    except ValueError:
        raise ValueError(f"pad: {argument} is {value!r}; it must broadcast to the shape {(ndim, 2)}") from None


def _pairs_of_counts(argument: str, value: Any, ndim: int) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(as_count("pad", argument, count) for count in pair) for pair in _pairs(argument, value, ndim))


def _pad(x: jax.Array, *constants: jax.Array, widths: Any, mode: str, **options: Any) -> jax.Array:
    if constants:
        options["constant_values"] = constants[0].astype(x.dtype)
    padded = jnp.pad if mode == "constant" else summing_repeats_in_float32(jnp.pad)
    return padded(x, pad_width=widths, mode=mode, **options) if x.ndim else x


def pad(array: ArrayLike, pad_width: Any, mode: str = "constant", **kwargs: Any) -> ArrayLike:
    """`array` with `pad_width` elements before and after each axis, by any of NumPy's modes and with its option.

    >>> pad(xp.asarray([1, 2]), (1, 2), constant_values=9).tolist()
    [9, 1, 2, 9, 9]
    """
    array = listed_as_array(array)
    model = peek_array("pad", array)
    check_choice("pad", "mode", mode, tuple(_PAD_MODES))
    if spare := kwargs.keys() - {_PAD_MODES[mode]}:
        raise ValueError(f"pad: mode {mode!r} takes {_PAD_MODES[mode] or 'no option'}, but it got {min(spare)}")
    values = []
    if (value := kwargs.pop("constant_values", None)) is not None:
        values.append(
            storable("pad", value, model.dtype) if np.ndim(value) else fill_operand("pad", value, model.dtype)
        )
    if "end_values" in kwargs:
        kwargs["end_values"] = _pairs("end_values", kwargs["end_values"], model.ndim)
    if kwargs.get("stat_length") is not None:
        kwargs["stat_length"] = _pairs_of_counts("stat_length", kwargs["stat_length"], model.ndim)
    widths = _pairs_of_counts("pad_width", pad_width, model.ndim)
    return never_scalar(apply(_pad, array, *values, widths=widths, mode=mode, **kwargs))
