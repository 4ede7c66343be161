"""`jax.grad` for functions that return an `Array`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from apitensor._array.array import is_array, wrap, wrap_result
from apitensor._array.boundary import unwrap


def _with_own_handles(argument: Any) -> Any:
    """`argument` with a new handle for each `Array` in it. Without one it is passed as the very same object."""
    leaves, structure = jax.tree.flatten(argument, is_leaf=is_array)
    if not any(map(is_array, leaves)):
        return argument
    return jax.tree.unflatten(structure, [wrap(unwrap(leaf)) if is_array(leaf) else leaf for leaf in leaves])


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """`jax.value_and_grad` for a function that may return an `Array`. Writes to its arguments stay inside it.

    >>> import apitensor as xp
    >>> value, gradient = xp.value_and_grad(lambda x: xp.sum(x * x))(xp.asarray([1.0, 2.0]))
    >>> value.item(), gradient.tolist()
    (5.0, [2.0, 4.0])
    """
    if not callable(fun):
        raise TypeError(f"value_and_grad: fun is of type {type(fun).__name__}; it must be callable")

    @functools.wraps(fun)
    def evaluate(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        gave_array = False

        @functools.wraps(fun)
        def unwrapped(*args: Any) -> Any:
            nonlocal gave_array
            result = fun(*map(_with_own_handles, args), **{key: _with_own_handles(kwargs[key]) for key in kwargs})
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(
                    f"fun returned {type(result).__name__}; with has_aux=True it must return a pair (value, aux)"
                )
            value, aux = result if has_aux else (result, None)
            gave_array = is_array(value)
            return unwrap(value), aux

        differentiated = jax.value_and_grad(unwrapped, argnums, True, holomorphic, allow_int)
        (value, aux), gradient = differentiated(*args)
        value = wrap_result(value) if gave_array else value
        return ((value, aux) if has_aux else value), gradient

    return evaluate


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """`jax.grad` for a function that may return an `Array`. Writes to its arguments stay inside it.

    >>> import apitensor as xp
    >>> xp.grad(lambda x: xp.sum(x * x))(xp.asarray([1.0, 2.0])).tolist()
    [2.0, 4.0]
    """
    with_value = value_and_grad(fun, argnums, has_aux, holomorphic, allow_int)

    @functools.wraps(fun)
    def gradient_of(*args: Any, **kwargs: Any) -> Any:
        value, gradient = with_value(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return gradient_of
