"""From the arguments of a public function to the fused primitive, or to `slices` where windows are involved."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._array.arguments.intake import is_tracer, take_arguments
from apitensor._array.array import Array, is_window
from apitensor._array.boundary import ArrayLike, unwrap, wrap_like
from apitensor._array.dtypes import INTEGER, REAL, SCALAR_RANKS, DType, common_dtype, rank_of, working_dtype
from apitensor._array.execution import specialised
from apitensor._array.indexing.access import compute
from apitensor._array.staging import is_staged
from apitensor._descriptions.fusion import Port
from apitensor._formula.scalar_function import ScalarFunction, is_tracing_elementwise, trace_rounding_once, traced_once
from apitensor.nn._fused import apply_fused
from apitensor.slices import Window, copy
from apitensor.slices._operations import apply_as
from apitensor.slices._plan import common_shape

Input: TypeAlias = Window | ArrayLike | float
Destination: TypeAlias = Window | ArrayLike


def checked(function: str, argument: str, x: Any, *, integers: bool = False) -> Any:
    """``x`` as a window or an array, of real floating-point numbers unless ``integers`` are allowed too."""
    if type(x) in SCALAR_RANKS:
        x = jnp.asarray(float(x) if SCALAR_RANKS[type(x)] == INTEGER and not integers else x)
    if not isinstance(x, Window | Array | jax.Array | np.ndarray | np.generic):
        raise TypeError(f"{function}: {argument} is of type {type(x).__name__}; it must be an array or a window")
    if rank_of(x.dtype) != REAL and not (integers and rank_of(x.dtype) == INTEGER):
        allowed = "an integer dtype, " * integers + "float16, bfloat16, float32 or float64"
        raise TypeError(f"{function}: {argument} has dtype {x.dtype}; it must be {allowed}")
    return x


def checked_bias(function: str, bias: Any, x: Any, lengths: Sequence[int] | None = None) -> Any:
    """A vector to add along the last axis of ``x``. Its length is that axis's, unless others are given."""
    if not x.shape:
        raise ValueError(f"{function}: bias is added along the last axis, but the input has shape ()")
    bias = checked(function, "bias", bias, integers=True)
    if rank_of(bias.dtype) > rank_of(x.dtype):
        raise TypeError(f"{function}: bias has dtype {bias.dtype}; for {x.dtype} input it must be an integer dtype")
    if bias.shape not in (shapes := [(length,) for length in lengths or x.shape[-1:]]):
        allowed = " or ".join(map(str, shapes))
        raise ValueError(f"{function}: bias has shape {bias.shape}; for input of shape {x.shape} it must be {allowed}")
    return bias


def checked_rows(function: str, argument: str, x: Any) -> Any:
    if not (x := checked(function, argument, x)).shape:
        raise ValueError(f"{function}: {argument} has shape (); it must have a last axis to work along")
    return x


def checked_vector(function: str, argument: str, vector: Any, length: int, source: str) -> Any:
    """``source`` names the axis that it must be as long as."""
    if (vector := checked(function, argument, vector)).shape != (length,):
        raise ValueError(
            f"{function}: {argument} has shape {vector.shape}; it must be {(length,)}, as long as {source}"
        )
    return vector


def checked_number(function: str, argument: str, number: Any, dtype: DType, most: float = math.inf) -> Any:
    """A finite scalar from 0 to ``most``, as an operand of ``dtype``. One that is traced is not checked."""
    if type(number) not in (int, float):
        number = checked(function, argument, number, integers=True)
        if number.shape:
            raise ValueError(f"{function}: {argument} has shape {number.shape}; it must be a scalar")
        if is_tracer(number := without_windows([number])[0]):
            return number
    if not 0 <= (number := float(number)) <= min(most, float(np.finfo(dtype).max)):
        allowed = f"finite in {dtype}, and at least 0" if most == math.inf else f"from 0 to {most}"
        raise ValueError(f"{function}: {argument} is {number}; it must be {allowed}")
    return np.asarray(number, dtype)


@functools.cache
def elementwise(formula: Callable[..., Any], inputs: int = 1, biases: int = 0) -> Callable[..., Any]:
    """``formula`` as a function of its ``inputs``, then a bias for each of the first few, then any parameters.

    The inputs alone decide the dtype.
    """

    def function(*arguments: jax.Array) -> Any:
        dtype = common_dtype(*arguments[:inputs])
        values = [jnp.asarray(x).astype(working_dtype(dtype)) for x in arguments]
        for place in range(biases):
            values[place] += values.pop(inputs)
        return jax.tree.map(lambda result: result.astype(dtype), formula(*values))

    return traced_once(function)


def call(
    name: str,
    function: Callable[..., Any],
    operands: Sequence[Any],
    *,
    out: Any = None,
    parts: Sequence[int] | None = None,
    summed: tuple[int, ...] | None = None,
) -> Any:
    """Apply an elementwise function of this package. See `bind` for ``parts`` and ``summed``."""
    plain = parts is None and summed is None
    if plain and out is None and is_tracing_elementwise():
        return wrap_like(function(*map(unwrap, operands)), *operands)
    if plain and (has_windows(operands, out) or any(map(is_window, operands))):
        return apply_as(name, function, operands, out)
    operands = without_windows(operands)
    values, types = take_arguments(name, operands)
    parts = parts or [1] * len(values)
    types = tuple(type_ for type_, count in zip(types, parts, strict=True) for _ in range(count))
    traced, _, dtypes = trace_rounding_once(function, types, name, several_results=True)
    return like(bind(name, traced, values, dtypes, parts, summed), operands)


def has_windows(operands: Sequence[Any], out: Any) -> bool:
    return out is not None or any(isinstance(x, Window) for x in operands)


def without_windows(operands: Sequence[Any]) -> list[Any]:
    return [copy(x) if isinstance(x, Window) else x for x in operands]


def bind(
    name: str,
    function: ScalarFunction,
    arrays: Sequence[Any],
    dtypes: Sequence[DType],
    parts: Sequence[int],
    summed: tuple[int, ...] | None = None,
) -> list[jax.Array]:
    """The last axis of each array holds that many ``parts``. The results are summed over the axes ``summed``."""
    options = {"function": function, "dtypes": tuple(dtypes), "parts": tuple(parts), "summed": summed or ()}
    formula = specialised(_formula, name)
    if len({x.shape for x in arrays}) > 1 and is_staged():
        # In a program of its own, a bias's gradient could not see what computes the operands.
        with jax.disable_jit():
            return compute(formula, arrays, options)
    return compute(formula, arrays, options)


def like(results: Sequence[jax.Array], operands: Sequence[Any]) -> Any:
    """One result, or a tuple of several, as `Array`s if an operand is one."""
    wrapped = tuple(wrap_like(result, *operands) for result in results)
    return wrapped if len(wrapped) > 1 else wrapped[0]


def _formula(
    name: str,
    *arrays: jax.Array,
    function: ScalarFunction,
    dtypes: Sequence[DType],
    parts: Sequence[int],
    summed: Sequence[int],
) -> list[jax.Array]:
    ports = [
        Port((*x.shape[:-1], x.shape[-1] // count) if x.ndim else (), x.dtype, count)
        for x, count in zip(arrays, parts, strict=True)
    ]
    common_shape(name, ports, None)
    return apply_fused(name, function, arrays, ports, dtypes, summed)
