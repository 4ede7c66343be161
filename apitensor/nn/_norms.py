"""Normalising along the last axis."""

from typing import Any

import jax

from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import common_dtype, working_dtype
from apitensor._array.execution import specialised
from apitensor._array.indexing.access import compute
from apitensor._descriptions.norms import NormFormula
from apitensor.nn._call import Input, checked, checked_number, checked_rows, checked_vector, like, without_windows
from apitensor.nn._norm_rules import Norm
from apitensor.nn._rowwise import apply


def layer_norm(
    x: Input,
    scale: Input | None = None,
    offset: Input | None = None,
    *,
    residual: Input | None = None,
    return_sum: bool = False,
    eps: Input = 1e-5,
) -> Any:
    """``(x - mean) / sqrt(variance + eps) * scale + offset``, along the last axis.

    ``residual`` is added to ``x`` first. ``return_sum=True`` gives ``(normed, x + residual)``, and it is then that sum,
    as rounded to its dtype, which is normed. A constant row gives ``offset``. It passes no gradient to ``x`` if the
    dtype cannot hold its slope of ``1 / sqrt(eps)``.

    >>> layer_norm(jnp.array([1.0, 3.0]), jnp.array([2.0, 4.0]), eps=0).round(3).tolist()
    [-2.0, 4.0]
    """
    return _norm("layer_norm", x, residual, scale, offset, eps, return_sum)


def rms_norm(
    x: Input, scale: Input | None = None, *, residual: Input | None = None, return_sum: bool = False, eps: Input = 1e-6
) -> Any:
    """``x / sqrt(mean(x ** 2) + eps) * scale``, along the last axis, with the other arguments of `layer_norm`.

    >>> normed, total = rms_norm(jnp.array([1.0, -5.0]), residual=jnp.array([2.0, 2.0]), return_sum=True)
    >>> normed.round(3).tolist(), total.tolist()
    ([1.0, -1.0], [3.0, -3.0])
    """
    return _norm("rms_norm", x, residual, scale, None, eps, return_sum)


def normalize(x: Input, *, eps: Input = 1e-12) -> ArrayLike:
    """``x / max(its Euclidean norm, eps)``, along the last axis.

    The slope at a row of zeros is ``1 / eps``, or 0 if the dtype cannot hold that, as float16 cannot by default.

    >>> normalize(jnp.array([[0.0, -4.0], [0.0, 0.0]])).round(3).tolist()
    [[0.0, -1.0], [0.0, 0.0]]
    """
    return _norm("normalize", x, None, None, None, eps, False)


def _norm(name: str, x: Any, residual: Any, scale: Any, offset: Any, eps: Any, return_sum: bool) -> Any:
    if not isinstance(return_sum, bool):
        raise TypeError(f"{name}: return_sum is {return_sum!r}; it must be True or False")
    arrays = {"x": (x := checked_rows(name, "x", x))}
    if residual is not None:
        arrays["residual"] = residual = checked(name, "residual", residual)
        if residual.shape != x.shape:
            raise ValueError(f"{name}: residual has shape {residual.shape}; it must have that of x, {x.shape}")
    for argument, vector in ("scale", scale), ("offset", offset):
        if vector is not None:
            arrays[argument] = checked_vector(name, argument, vector, x.shape[-1], "the last axis of x")
    arrays["eps"] = checked_number(name, "eps", eps, working_dtype(x.dtype))
    operands = without_windows(list(arrays.values()))
    options = {"names": tuple(arrays), "return_sum": return_sum}
    return like(compute(specialised(_program, name), operands, options), operands)


def _program(name: str, *operands: jax.Array, names: tuple[str, ...], return_sum: bool) -> list[jax.Array]:
    given: dict[str, Any] = dict(zip(names, operands, strict=True))
    x, residual, scale, offset = map(given.get, ("x", "residual", "scale", "offset"))
    dtype, adds = common_dtype(*operands[: 1 + ("residual" in given)]), return_sum and "residual" in given
    formula = NormFormula(dtype, operands[0].shape[-1], name == "layer_norm", name == "normalize", adds)
    norm = Norm(name, operands[0].ndim - 1, formula)
    normed, total = apply(norm, x, residual, scale, offset, operands[-1].astype(working_dtype(dtype)))
    return [normed, total if adds else operands[0]] if return_sum else [normed]
