"""`format_array` and `printoptions`: the choice of a style, for a call or for every `repr`."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._array.arguments.checks import as_count, check_choice
from apitensor._array.arguments.intake import is_tracer
from apitensor._array.array import Array
from apitensor._array.boundary import ArrayLike, unwrap
from apitensor._array.ownership import inspecting, peek_buffer
from apitensor._printing.literals import matlab_literal, python_literal
from apitensor._printing.summary import summary, without_elements

Style = Literal["default", "python", "matlab"]

_options = contextvars.ContextVar[tuple[Style, int]]("printoptions", default=("default", 4))


def format_array(x: ArrayLike, *, style: Style = "default", precision: int = 4) -> str:
    """``x`` as text.

    The ``"default"`` style shows shape, dtype and device, at most ``precision`` digits after the point, and only the
    corners of a large array. ``"python"`` and ``"matlab"`` paste into those languages and give the same values, so
    they write every element with all the digits that it needs.

    >>> x = xp.asarray([1 / 3, xp.inf], dtype=xp.float32)
    >>> print(format_array(x, precision=2))
    xp.Array([0.33,  inf], shape=(2,), dtype=float32, device=...)
    >>> print(format_array(x, style="matlab"))
    single([0.33333334, Inf])
    """
    check_choice("format_array", "style", style, get_args(Style))
    precision = as_count("format_array", "precision", precision)
    value = peek_buffer(x)
    if not _holds_numbers(value):
        dtype = f", with dtype {value.dtype}" if hasattr(value, "dtype") else ""
        raise TypeError(
            f"format_array: x is of type {type(value).__name__}{dtype}; "
            "it must be an apitensor, JAX or NumPy array of booleans or numbers"
        )
    name = "xp.Array" if isinstance(x, Array) else "jax.Array" if isinstance(x, jax.Array) else "np.array"
    if absence := "<traced>" if is_tracer(x) else inspecting(x, _absence):
        return without_elements(name, x, absence)
    value = unwrap(x)
    if style == "default":
        return summary(name, value, precision)
    return (python_literal if style == "python" else matlab_literal)(np.asarray(value))


def printoptions(
    *, style: Style | None = None, precision: int | None = None
) -> contextlib.AbstractContextManager[None]:
    """Choose the arguments of `format_array` that `repr` and `print` use for an `Array`, inside a ``with`` block.

    An option that is left out stays as it is. Other threads are not affected.

    >>> with printoptions(style="python"):
    ...     print(xp.arange(3))
    [0, 1, 2]
    """
    if style is not None:
        check_choice("printoptions", "style", style, get_args(Style))
    return _using(style, None if precision is None else as_count("printoptions", "precision", precision))


def array_repr(x: Array) -> str:
    """`format_array` with the present options, for an `Array` that `jax.tree.map` may have put anything into."""
    if not _holds_numbers(peek_buffer(x)):
        return f"xp.Array({unwrap(x)!r})"
    style, precision = _options.get()
    return format_array(x, style=style, precision=precision)


@contextlib.contextmanager
def _using(style: Style | None, precision: int | None) -> Iterator[None]:
    old_style, old_precision = _options.get()
    token = _options.set((style or old_style, old_precision if precision is None else precision))
    try:
        yield
    finally:
        _options.reset(token)


def _holds_numbers(value: Any) -> bool:
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        return False
    return (jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool) and value.dtype.char not in "gGm"


def _absence(value: Any) -> str | None:
    """Why the elements cannot be read, if they cannot."""
    if isinstance(value, jax.Array):
        if value.is_deleted():
            return "<deleted>"
        if not (value.is_fully_addressable or value.is_fully_replicated):
            return "<on several processes>"
    return None
