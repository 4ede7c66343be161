"""`apply`, and the operations that are cases of it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._array.arguments.intake import storable, take_arguments
from apitensor._array.array import Array
from apitensor._array.boundary import ArrayLike, wrap_like
from apitensor._array.dtypes import SCALAR_RANKS, DType, Scalar
from apitensor._array.execution import specialised
from apitensor._array.indexing.access import compute_on_views, overlaps, store
from apitensor._array.indexing.views import View
from apitensor._formula.scalar_function import ScalarFunction, trace_rounding_once
from apitensor.slices._plan import operate
from apitensor.slices._window import Indexer, Window

Operand: TypeAlias = Window | ArrayLike | Scalar
Destination: TypeAlias = Window | ArrayLike


def apply(fn: Callable[..., Any], /, *operands: Operand, out: Destination | None = None) -> ArrayLike:
    """``out = fn(*operands)`` in one pass, for any elementwise ``fn``.

    The operands are arrays, views, windows or scalars, and broadcast to the shape of ``out``; they are all read before
    anything is written. The result is ``out``'s whole array with the new values, or a new array when there is no
    ``out``. An `Array` is updated in place. An element that a traced start puts outside its array is skipped.

    >>> from apitensor.slices import view
    >>> x = jnp.array([1.0, 2.0, 3.0, 4.0])
    >>> apply(jnp.subtract, view(x)[1:], view(x)[:-1], out=view(x)[1:]).tolist()
    [1.0, 1.0, 1.0, 1.0]
    """
    if not operands:
        raise TypeError("apply: there are no operands; it takes at least one, and fill sets a window to a constant")
    return apply_as("apply", fn, operands, out)


def add(a: Operand, b: Operand, /, *, out: Destination | None = None) -> ArrayLike:
    """``out = a + b``, as in `apply`.

    >>> from apitensor.slices import view
    >>> x = jnp.zeros(4)
    >>> add(view(x)[::2], 5, out=view(x)[::2]).tolist()
    [5.0, 0.0, 5.0, 0.0]
    """
    return apply_as("add", jnp.add, (a, b), out)


def multiply(a: Operand, b: Operand, /, *, out: Destination | None = None) -> ArrayLike:
    """``out = a * b``, as in `apply`.

    >>> from apitensor.slices import view
    >>> x = jnp.arange(4)
    >>> multiply(view(x)[:2], view(x)[2:]).tolist()
    [0, 3]
    """
    return apply_as("multiply", jnp.multiply, (a, b), out)


def copy(a: Operand, /, *, out: Destination | None = None) -> ArrayLike:
    """``out = a``, as in `apply`.

    >>> from apitensor.slices import view
    >>> x = jnp.array([1, 2, 3, 4])
    >>> copy(view(x)[:-1], out=view(x)[1:]).tolist()
    [1, 1, 2, 3]
    """
    return apply_as("copy", _itself, (a if out is None else _to_store("copy", a, out),), out)


def fill(out: Destination, value: Operand) -> ArrayLike:
    """Set every element of ``out`` to ``value``, and return the whole updated array.

    >>> from apitensor.slices import view
    >>> fill(view(jnp.zeros(4, int))[1:3], 42).tolist()
    [0, 42, 42, 0]
    """
    return apply_as("fill", _itself, (_to_store("fill", value, out),), out)


def _itself(x: jax.Array) -> jax.Array:
    return x


def _check_destination(name: str, out: Any) -> None:
    if not isinstance(out, Window | Array | jax.Array | np.ndarray):
        raise TypeError(f"{name}: out is of type {type(out).__name__}; it must be a window or an array")


def _to_store(name: str, value: Any, out: Any) -> Any:
    """A Python number or NumPy data goes straight to the dtype of ``out``, which must hold it."""
    _check_destination(name, out)
    return storable(name, value, out.dtype) if type(value) in SCALAR_RANKS or isinstance(value, np.ndarray) else value


def _array_of(x: Any) -> Any:
    return x._array if isinstance(x, Window) else x


def _elements_of(x: Any) -> Any:
    return x._view if isinstance(x, Window) else x


def apply_as(name: str, fn: Callable[..., Any], operands: Sequence[Any], out: Any) -> Any:
    """`apply`, under the name that errors should show."""
    if out is not None:
        _check_destination(name, out)
    if any(isinstance(x, Indexer) for x in operands):
        raise TypeError(f"{name}: an operand is a view with no index; write view(x)[...], or pass x itself")
    sources, types = take_arguments(name, list(map(_elements_of, operands)))
    function, captured, (dtype,) = trace_rounding_once(fn, types, f"{name}: fn")
    sources, options = [*captured, *sources], {"function": function, "dtype": dtype, "overlaps": False}
    formula = specialised(_formula, name, out is not None)
    if out is None:
        return wrap_like(compute_on_views(formula, sources, options, fixed=True), *map(_array_of, operands))
    target = _elements_of(out)
    options["overlaps"] = overlaps(target, sources)
    if isinstance(_array_of(out), Array):
        store(formula, target, sources, options, fixed=True)
        return _array_of(out)
    result = compute_on_views(formula, (target, *sources), options, fixed=True)
    return wrap_like(result, *map(_array_of, operands))


def _formula(name: str, has_target: bool, *views: View, function: ScalarFunction, dtype: DType, overlaps: bool) -> Any:
    return operate(name, function, dtype, views[0] if has_target else None, views[has_target:], overlaps)
