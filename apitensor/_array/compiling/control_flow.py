"""`loop`, `loop_while` and `when`, which run the function that they decorate."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer

from apitensor._array.boundary import ArrayLike, unwrap
from apitensor._array.compiling.body import Step, run_body
from apitensor._array.dtypes import SCALAR_RANKS, DType, check_fits, index_dtype
from apitensor._array.execution import is_traced, weak
from apitensor._array.indexing.keys import describe
from apitensor._array.indexing.positions import saturated
from apitensor._compat import drops_scans


def _check_callable(name: str, argument: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(f"{name}: {argument} is of type {type(function).__name__}; it must be a function")


def _is_jit_disabled() -> bool:
    return jax.config.jax_disable_jit  # type: ignore[attr-defined]


def _as_bound(argument: str, bound: Any, dtype: DType) -> Any:
    bound = unwrap(bound)
    is_integer = bound.ndim == 0 and bound.dtype.kind in "iu" if hasattr(bound, "dtype") else type(bound) is not bool
    if not (is_integer and hasattr(bound, "__index__")):
        raise TypeError(f"loop: {argument} is {describe(bound)}; it must be one integer, which may be traced")
    if isinstance(bound, Tracer):
        return saturated(bound, dtype)
    check_fits("loop", bound := operator.index(bound), dtype)
    return bound


def _count_steps(start: Any, stop: Any, step: Any, dtype: DType) -> jax.Array:
    """``len(range(start, stop, step))``, with no overflow on the way. A step of 0 gives none."""
    start, stop, step = (jnp.asarray(x, dtype) for x in (start, stop, step))
    low, high, unsigned = jnp.where(step > 0, start, stop), jnp.where(step > 0, stop, start), f"u{dtype.itemsize}"
    count = (high - low - 1).astype(unsigned) // jnp.abs(step).astype(unsigned) + 1
    return jnp.where((low < high) & (step != 0), saturated(count, dtype), 0)


def loop(
    start: int | ArrayLike, stop: int | ArrayLike, step: int | ArrayLike = 1
) -> Callable[[Callable[[Any], object]], None]:
    """Run the decorated function for each integer in ``range(start, stop, step)``, as one compiled loop.

    It is traced once, with one of JAX's integers for its index, and may write to any `Array` that it can reach.
    The bounds may be traced; reverse-mode derivatives need concrete ones. Outside a jitted function, each loop is
    compiled anew.

    >>> import apitensor as xp
    >>> x = xp.ones(4)
    >>> @xp.loop(1, 4)
    ... def _(i):
    ...     x[i] += x[i - 1]
    >>> x.tolist()
    [1.0, 2.0, 3.0, 4.0]
    """
    dtype = index_dtype()
    first, last, stride = map(_as_bound, ("start", "stop", "step"), (start, stop, step), [dtype] * 3)
    if type(stride) is int and stride == 0:
        raise ValueError("loop: step is 0; it must be a positive or negative integer")
    indices = None if is_traced([first, last, stride]) else range(first, last, stride)

    def drive(run: Step, values: list[jax.Array]) -> list[jax.Array]:
        # A traced count makes it a `while_loop`, which has no reverse-mode derivative.
        count = _count_steps(first, last, stride, dtype) if indices is None or drops_scans() else len(indices)
        return lax.fori_loop(0, count, lambda k, values: run(values, first + stride * jnp.asarray(k, dtype))[0], values)

    def decorator(body: Callable[[Any], object]) -> None:
        def once(index: jax.Array) -> list[Any]:
            body(weak(index))
            return []

        _check_callable("loop", "what it decorates", body)
        if indices is not None and (not indices or _is_jit_disabled()):
            for index in indices:
                body(index)
        else:
            run_body("loop", [body], once, [jax.ShapeDtypeStruct((), dtype)], drive)

    return decorator


def _as_truth(name: str, condition: Any) -> Any:
    """A Python or traced boolean."""
    condition = unwrap(condition)
    if type(condition) in SCALAR_RANKS:
        return bool(condition)
    if not isinstance(condition, jax.Array | np.ndarray | np.generic):
        raise TypeError(f"{name}: the condition is of type {type(condition).__name__}; it must be one truth value")
    if condition.size != 1:
        raise ValueError(
            f"{name}: the condition has shape {condition.shape}; it must be one truth value, so use xp.any or xp.all"
        )
    return condition.reshape(()).astype(bool) if isinstance(condition, Tracer) else bool(condition)


def loop_while(condition: Callable[[], bool | ArrayLike]) -> Callable[[Callable[[], object]], None]:
    """Run the decorated function for as long as ``condition()`` is true, as one compiled loop. See `loop`.

    Like JAX's `while_loop`, it has forward-mode derivatives only.

    >>> import apitensor as xp
    >>> x = xp.asarray(3.0)
    >>> @xp.loop_while(lambda: x < 10)
    ... def _():
    ...     x[...] *= 2
    >>> x.item()
    12.0
    """
    _check_callable("loop_while", "condition", condition)

    def decorator(body: Callable[[], object]) -> None:
        def once() -> list[Any]:
            body()
            if (again := _as_truth("loop_while", condition())) is True and not _is_jit_disabled():
                raise ValueError(
                    "loop_while: the condition is true whatever the function writes, so the loop would never end; it "
                    "must depend on an Array, such as a counter made by xp.asarray(0)"
                )
            return [again]

        def drive(run: Step, values: list[jax.Array]) -> list[jax.Array]:
            return lax.while_loop(lambda state: state[1][0], lambda state: run(state[0]), (values, [goes_on]))[0]

        _check_callable("loop_while", "what it decorates", body)
        goes_on = _as_truth("loop_while", condition())
        while goes_on is True and _is_jit_disabled():
            (goes_on,) = once()
        if goes_on is not False:
            run_body("loop_while", [body, condition], once, [], drive)

    return decorator


def when(condition: bool | ArrayLike) -> Callable[[Callable[[], object]], None]:
    """Run the decorated function if `condition` is true. A traced one makes it a compiled branch; see `loop`.

    >>> import apitensor as xp
    >>> @xp.jit
    ... def limit(x):
    ...     @xp.when(x.sum() > 1)
    ...     def _():
    ...         x[...] /= x.sum()
    ...     return x
    >>> limit(xp.asarray([1.0, 3.0])).tolist()
    [0.25, 0.75]
    """
    holds = _as_truth("when", condition)

    def drive(run: Step, values: list[jax.Array]) -> list[jax.Array]:
        return lax.cond(holds, lambda values: run(values)[0], lambda values: values, values)

    def decorator(body: Callable[[], object]) -> None:
        def once() -> list[Any]:
            body()
            return []

        _check_callable("when", "what it decorates", body)
        if isinstance(holds, Tracer):
            run_body("when", [body], once, [], drive)
        elif holds:
            body()

    return decorator
