"""The checks of `attention`'s arguments."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._array.arguments.checks import as_count
from apitensor._array.arguments.intake import as_jax
from apitensor._array.arguments.operands import check_real_floating
from apitensor._array.boundary import unwrap
from apitensor._descriptions.attention import Reach
from apitensor._descriptions.pairs import MOST_ENTRIES
from apitensor.ragged._offsets import check_count
from apitensor.ragged._ragged import Ragged
from apitensor.ragged._segments.rows import Rows, check_same_count, check_same_offsets


def _rows_of(argument: str, sequences: Ragged) -> Rows:
    values = as_jax("attention", f"{argument}.values", sequences.values)
    return Rows.checked("attention", values, unwrap(sequences.offsets), f"{argument}'s offsets")


def _check_heads(argument: str, sequences: Any) -> Rows:
    if not isinstance(sequences, Ragged):
        raise TypeError(f"attention: {argument} is of type {type(sequences).__name__}; it must be a Ragged")
    if len(shape := sequences.values.shape) != 3:
        raise ValueError(f"attention: {argument}.values has shape {shape}; it must be [capacity, heads, width]")
    rows = _rows_of(argument, sequences)
    check_real_floating("attention", **{argument: rows.values})
    check_count("attention", f"the capacity of {argument} times its heads", shape[0] * shape[1])
    return rows


def check_sides(q: Ragged, k: Ragged, v: Ragged) -> tuple[Rows, Rows, Rows]:
    queries, keys, values = _check_heads("q", q), _check_heads("k", k), _check_heads("v", v)
    check_same_count("attention", {"q": queries, "k": keys})
    check_same_offsets("attention", {"k": keys, "v": values})
    (_, heads, width), (_, key_heads, key_width) = queries.values.shape, keys.values.shape
    if key_width != width:
        raise ValueError(f"attention: k has width {key_width} and q has width {width}; the widths must be equal")
    if not key_heads or heads % key_heads:
        raise ValueError(f"attention: k has {key_heads} heads; their number must divide q's {heads}")
    if values.values.shape != keys.values.shape:
        raise ValueError(f"attention: v.values has shape {values.values.shape}; it must have k's, {keys.values.shape}")
    return queries, keys, values


def check_reach(causal: Any, window: Any) -> Reach:
    if not isinstance(causal, bool | np.bool_):
        raise TypeError(f"attention: causal is {causal!r}; it must be True or False, and cannot be traced")
    if window is not None and not (isinstance(window, tuple | list) and len(window) == 2):
        raise TypeError(f"attention: window is {window!r}; it must be None or a pair (left, right)")
    left, right = (
        None if size is None else min(as_count("attention", f"window[{side}]", size), MOST_ENTRIES)
        for side, size in enumerate(window or (None, None))
    )
    return Reach(left, 0 if causal else right)


def check_key_mask(key_mask: Any, keys: Rows) -> Rows | None:
    if key_mask is None:
        return None
    if isinstance(key_mask, Ragged):
        mask = _rows_of("key_mask", key_mask)
        check_same_offsets("attention", {"k": keys, "key_mask": mask})
    else:
        given = np.asarray(key_mask) if isinstance(key_mask, list | tuple) else key_mask
        mask = keys._replace(values=as_jax("attention", "key_mask", given))
    if mask.values.dtype != bool:
        raise TypeError(f"attention: key_mask has dtype {mask.values.dtype}; it must be bool")
    if mask.values.shape != (len(keys.values),):
        raise ValueError(
            f"attention: key_mask has shape {mask.values.shape}; it must have one entry for each of k's "
            f"{len(keys.values)} rows"
        )
    return mask


def check_scale(scale: Any, queries: Rows) -> float | jax.Array:
    """A number as a float, which a program takes for a constant."""
    if scale is None:
        return 1 / math.sqrt(max(queries.values.shape[2], 1))
    if isinstance(scale, int | float | np.integer | np.floating):
        return float(scale)
    scale = as_jax("attention", "scale", scale)
    if jnp.issubdtype(scale.dtype, jnp.complexfloating):
        raise TypeError(f"attention: scale has dtype {scale.dtype}; it must be real")
    if scale.ndim:
        raise ValueError(f"attention: scale has shape {scale.shape}; it must be a scalar")
    return scale
