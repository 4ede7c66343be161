"""The cross-entropy of logits, or of a linear layer's logits, against integer labels."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._array.arguments.checks import as_int, check_choice
from apitensor._array.arguments.intake import is_tracer
from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import common_dtype, int32, working_dtype
from apitensor._array.execution import specialised
from apitensor._array.indexing.access import compute, export
from apitensor._array.indexing.positions import saturated
from apitensor._descriptions.cross_entropy import IGNORED, CrossEntropy
from apitensor._primitive.report import report_unless
from apitensor.nn._call import Input, checked, checked_number, checked_rows, checked_vector, like, without_windows
from apitensor.nn._loss_rules import Losses
from apitensor.nn._rowwise import apply

Reduction = Literal["mean", "sum", "none"]


def cross_entropy(
    logits: Input, labels: Input, *, ignore: int = -100, smoothing: Input = 0.0, reduction: Reduction = "mean"
) -> ArrayLike:
    """``logsumexp(logits) - logits[label]`` along the last axis, in float32 or wider.

    A row whose label is ``ignore`` reaches no result, even if it holds NaN. The mean is over the other rows, and is 0
    if there is none. Any other label out of range raises `IndexError`, or if it is traced gives NaN. ``smoothing``
    spreads that share of each target evenly over all classes, so a class at -inf then makes the loss infinite.

    >>> cross_entropy(jnp.array([[0.0, 100.0], [0.0, jnp.nan]]), jnp.array([0, -100])).item()
    100.0
    """
    logits = checked_rows("cross_entropy", "logits", logits)
    if logits.shape[-1] == 0:
        raise ValueError(f"cross_entropy: logits has shape {logits.shape}; its last axis must have at least one class")
    return _loss("cross_entropy", {"logits": logits}, logits.shape[-1], labels, ignore, smoothing, reduction)


def linear_cross_entropy(
    x: Input,
    w: Input,
    labels: Input,
    *,
    bias: Input | None = None,
    ignore: int = -100,
    smoothing: Input = 0.0,
    reduction: Reduction = "mean",
) -> ArrayLike:
    """``cross_entropy(x @ w.T + bias, labels)``, with the logits of only a few rows in memory at a time.

    ``w`` is ``[classes, width]``, and its gradient is summed in float32. The products follow
    `jax.default_matmul_precision`. With bfloat16 and no bias, the GPU rounds the logits as ``x @ w.T`` would; otherwise
    they are float32 or wider. With ``reduction="none"``, or in float16, the gradient computes them a second time.

    >>> linear_cross_entropy(jnp.array([[10.0]]), jnp.array([[0.0], [10.0]]), jnp.array([0])).item()
    100.0
    """
    name = "linear_cross_entropy"
    x, w = checked_rows(name, "x", x), checked(name, "w", w)
    if len(w.shape) != 2 or w.shape[1] != x.shape[-1] or w.shape[0] == 0:
        raise ValueError(
            f"{name}: w has shape {w.shape}; for x of shape {x.shape} it must be (classes, {x.shape[-1]}), "
            "with at least one class"
        )
    arrays = {"x": x, "w": w}
    if bias is not None:
        arrays["bias"] = checked_vector(name, "bias", bias, w.shape[0], "the first axis of w")
    return _loss(name, arrays, w.shape[0], labels, ignore, smoothing, reduction)


def _loss(
    name: str, arrays: dict[str, Any], classes: int, labels: Any, ignore: Any, smoothing: Any, reduction: str
) -> Any:
    check_choice(name, "reduction", reduction, ("mean", "sum", "none"))
    (argument, rows), ignore = next(iter(arrays.items())), as_int(name, "ignore", ignore)
    if hasattr(labels, "dtype") and not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"{name}: labels has dtype {labels.dtype}; it must hold integers, the class of each row")
    if isinstance(labels, float):
        raise TypeError(f"{name}: labels is {labels}; it must hold integers, the class of each row")
    (labels,) = without_windows([checked(name, "labels", labels, integers=True)])
    if labels.shape != (leading := rows.shape[:-1]):
        raise ValueError(
            f"{name}: labels has shape {labels.shape}; for {argument} of shape {rows.shape} it must be {leading}"
        )
    arrays["labels"], ignore = _checked_labels(name, labels, classes, ignore)
    if not (type(smoothing) in (int, float) and smoothing == 0):
        arrays["smoothing"] = checked_number(name, "smoothing", smoothing, working_dtype(rows.dtype), most=1)
    operands = without_windows(list(arrays.values()))
    options = {"names": tuple(arrays), "classes": classes, "ignore": ignore, "reduction": reduction}
    return like([compute(specialised(_program, name), operands, options)], [*operands, labels])


def _checked_labels(name: str, labels: Any, classes: int, ignore: int) -> tuple[Any, int]:
    """The labels, and the one to ignore. NumPy's become int32, which needs no x64 flag inside a transformation."""
    if is_tracer(labels) or not getattr(value := export(labels), "is_fully_addressable", True):
        return labels, ignore
    known = np.asarray(value)
    is_ignored = known == ignore
    if (is_bad := ~is_ignored & ((known < 0) | (known >= classes))).any():
        place = tuple(np.argwhere(is_bad)[0].tolist())
        raise IndexError(
            f"{name}: labels{list(place) or ''} is {known[place]}; "
            f"it must be one of the {classes} classes, or ignore, which is {ignore}"
        )
    if isinstance(value, jax.Array) and value.dtype.itemsize <= 4:
        return value, ignore
    return np.where(is_ignored, IGNORED, known.astype(int32)).astype(int32), IGNORED


def _encoded(name: str, labels: jax.Array, classes: int, ignore: int) -> jax.Array:
    """As `CrossEntropy` takes them."""
    limits, narrowed = jnp.iinfo(labels.dtype), saturated(labels, int32)
    is_ignored = labels == np.asarray(ignore, labels.dtype) if limits.min <= ignore <= limits.max else False
    is_class = (narrowed >= 0) & (narrowed < classes)
    report_unless(is_class | is_ignored, f"{name}: a label is neither one of the {classes} classes nor {ignore}")
    return jnp.where(is_ignored, IGNORED, jnp.where(is_class, narrowed, classes))


def _program(name: str, *operands: Any, names: tuple[str, ...], classes: int, ignore: int, reduction: str) -> jax.Array:
    given: dict[str, Any] = dict(zip(names, operands, strict=True))
    dtype = common_dtype(*operands[: 1 + ("w" in given)])
    working, labels = working_dtype(dtype), _encoded(name, given["labels"], classes, ignore)
    x, w = jax.tree.map(lambda a: a.astype(dtype), (operands[0], given.get("w")))
    bias, smoothing = jax.tree.map(lambda a: a.astype(working), (given.get("bias"), given.get("smoothing")))
    weights = None if reduction == "none" else (labels != IGNORED).astype(working)
    if weights is not None and reduction == "mean":
        weights /= jnp.maximum((labels != IGNORED).sum(), 1).astype(working)
    precision = None if w is None else jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    losses = Losses(name, labels.ndim, CrossEntropy(classes), w is not None, weights is not None, precision)
    return apply(losses, x, w, bias, labels, smoothing, weights)[0]
