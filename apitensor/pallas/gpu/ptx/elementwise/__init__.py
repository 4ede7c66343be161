"""Any elementwise JAX function of a block's values, in every real dtype, with the results that XLA would give.

Mosaic lowers only some primitives (not ``expm1``, ``log1p``, ``pow`` or ``floor``, for example), and those for only
some dtypes. Here `decompositions` rewrites each primitive into basic ones, and `instructions` emits those as MLIR.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn

from apitensor._array.dtypes import KINDS, bool_
from apitensor._formula.approximation import approximately
from apitensor._formula.scalar_function import Apply, ScalarFunction, equations, replay, types_in
from apitensor.pallas.gpu.devices import interpreting, why_no_kernels
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.ptx.assembly import inline_mlir
from apitensor.pallas.gpu.ptx.elementwise import instructions
from apitensor.pallas.gpu.ptx.elementwise.decompositions import DECOMPOSITIONS, decompose

_DTYPES = frozenset((bool_, *KINDS["integral"], *KINDS["real floating"]))


def why_not_in_kernel(function: ScalarFunction, *arrays: Any) -> str | None:
    """Why no kernel can run this function here, on the arrays that it reads and writes. None if one can."""
    for x in arrays:
        if x.dtype not in _DTYPES:
            return f"the kernel takes bool, integer and real dtypes, not {x.dtype}"
    if any(x.aval.shape for x in function.jaxpr.constvars):  # type: ignore[attr-defined]
        return f"{function.name} captures an array that is no scalar"
    for equation in equations(function.jaxpr):
        if not _is_known(equation):
            return f"{function.name} uses {equation.primitive.name}, which the kernel cannot lower"
    return why_no_kernels()


def _is_known(equation: JaxprEqn) -> bool:
    name, types = equation.primitive.name, types_in(equation)
    if any(x.shape or x.dtype not in _DTYPES for x in types):
        return False
    if name == "select_n":
        return types[0].dtype == bool_ and len(equation.invars) == 3
    return name in DECOMPOSITIONS or name in instructions.NAMES


def evaluate(function: ScalarFunction, *arguments: jax.Array) -> list[jax.Array]:
    """Apply a function that `why_not_in_kernel` accepts. The scalars that it captured are the first arguments."""
    variables: Any = (*function.jaxpr.constvars, *function.jaxpr.invars)
    return _evaluate(function.jaxpr, [convert(x, v.aval.dtype) for x, v in zip(arguments, variables, strict=True)])


def map_elements(function: Callable[..., Any], *arguments: Any) -> Any:
    """Apply a function of scalars to scalars and arrays of one shape. It may take and return pytrees of them.

    After the first array, a strided one may also have a single element for each thread, which is broadcast.
    """
    with jax.enable_x64(True):
        scalars = jax.tree.map(lambda x: Shape((), x.dtype), arguments)
        traced, results = jax.make_jaxpr(function, return_shape=True)(*scalars)
        return jax.tree.unflatten(jax.tree.structure(results), _evaluate(traced.jaxpr, jax.tree.leaves(arguments)))


def map_approximately(function: Callable[..., Any], *arguments: Any) -> Any:
    """`map_elements` with the GPU's fast instructions."""
    return map_elements(approximately(function), *arguments)


def convert(x: jax.Array, dtype: Any) -> jax.Array:
    """``x.astype(dtype)``, with XLA's rounding and saturation."""
    return x if x.dtype == dtype else map_elements(lambda x: x.astype(dtype), x)


def _evaluate(jaxpr: Jaxpr, arguments: Sequence[jax.Array]) -> list[jax.Array]:
    shape = max((x.shape for x in arguments), key=len)
    results = [Shape(shape, x.aval.dtype) for x in jaxpr.outvars]  # type: ignore[attr-defined]

    def run(values: Sequence[Any], basic: Callable[[bool], Apply]) -> list[Any]:
        def apply(approximate: bool, equation: JaxprEqn, operands: list[Any]) -> Any:
            return replay(decompose(equation, approximate=approximate), operands, basic(approximate))

        return replay(jaxpr, values, functools.partial(apply, False), functools.partial(apply, True))

    def emit(*registers: Sequence[Any]) -> list[Any]:
        emitter = instructions.Emitter(shape)
        values = run([*map(emitter.gather, registers)], lambda approximate: functools.partial(emitter, approximate))
        return [emitter.scatter(value, result.dtype) for value, result in zip(values, results, strict=True)]

    def bind(equation: JaxprEqn, operands: list[Any]) -> Any:
        operands = [jnp.full(shape, x, kind.dtype) for x, kind in zip(operands, types_in(equation), strict=False)]
        return equation.primitive.bind(*operands, **equation.params)

    with jax.enable_x64(True):
        if not interpreting():
            return inline_mlir(emit, arguments, results)
        return [jnp.full(shape, x, kind.dtype) for x, kind in zip(run(arguments, lambda _: bind), results, strict=True)]
