"""A caller's elementwise function on Triton's tiles, with the GPU's own instructions where they are allowed."""

import functools
from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn

from apitensor._array.dtypes import float32
from apitensor._formula.scalar_function import ScalarFunction
from apitensor.pallas import elementwise
from apitensor.pallas.triton import instructions, sines


def evaluate(function: ScalarFunction, *tiles: jax.Array, interpret: bool) -> jax.Array:
    return evaluate_all(function, tiles, interpret=interpret)[0]


def evaluate_all(function: ScalarFunction, tiles: Sequence[jax.Array], *, interpret: bool) -> list[jax.Array]:
    return elementwise.evaluate_all(function, tiles, functools.partial(_apply, interpret))


def _apply(interpret: bool, equation: JaxprEqn, operands: list[jax.Array], approximate: bool) -> jax.Array:
    name, params = equation.primitive.name, equation.params
    if operands[0].dtype == float32:
        if approximate and (formula := instructions.approximate_formula(name, len(operands))) is not None:
            apply = functools.partial(_apply, interpret)
            return elementwise.replay(formula, operands, operands[0].shape, apply, approximate)[0]
        if approximate and name in sines.PHASES and not interpret:
            return sines.sine(operands[0], sines.PHASES[name])
        instruction = instructions.EXACT.get(name) or (
            approximate and instructions.approximate_instruction(name, params)
        )
        if instruction and not interpret:
            return instructions.emit(instruction, *operands)
    return elementwise.apply_plainly(equation, operands)
