"""Elementwise functions that between them use every operation that a kernel takes."""

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._formula.scalar_function import trace_scalars
from apitensor.pallas.gpu.ptx import elementwise
from apitensor.pallas.gpu.ptx.launch import launch
from apitensor.pallas.gpu.ptx.registers import thread_index

_UNARY = """abs acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor is_finite log log1p
logistic neg round rsqrt sign sin sinh sqrt square tan tanh"""
_OF_INTEGERS = """add bitwise_and bitwise_or bitwise_xor div max min mul rem shift_left shift_right_arithmetic
shift_right_logical sub"""


def _integers(x):
    return (x * 9).astype(jnp.int32), (x * x - 3).astype(jnp.int32)


def _narrow_arithmetic(x):
    return jnp.maximum((x * x - 7) // 3, -x >> 1).astype(jnp.int32) + (x < 5)


FUNCTIONS = {
    **{name: getattr(lax, name) for name in _UNARY.split()},
    **{
        name: lambda x, name=name: getattr(lax, name)(x, 1.5 - x)
        for name in ("atan2", "div", "max", "min", "pow", "rem")
    },
    **{f"integer {name}": lambda x, name=name: getattr(lax, name)(*_integers(x)) for name in _OF_INTEGERS.split()},
    **{f"power {y}": lambda x, y=y: x**y for y in (-2, -1, 0, 1, 3)},
    **{name: getattr(jax.nn, name) for name in ("relu", "elu", "softplus", "hard_tanh", "silu")},
    "log2": jnp.log2,
    "rint": jnp.rint,
    "clamp": lambda x: lax.clamp(-1.0, x, 1.0),
    "integer sign, abs and not": lambda x: ~jnp.sign(_integers(x)[0]) * jnp.abs(_integers(x)[1] % 50),
    "a constant chosen, then compared": lambda x: jnp.where(x > 0, -3, _integers(x)[1]) < 1,
    "logic": lambda x: ~((x > 1) | (x <= -1)) ^ (x != x) & (x >= 0),
    "halves": lambda x: x.astype(jnp.bfloat16).astype(jnp.float16) > 1,
    "unsigned": lambda x: x.astype(jnp.uint32) >> 1,
    "bits": lambda x: lax.bitcast_convert_type(x, jnp.int32) >> 23,
    **{
        f"to {name}": lambda x, name=name: (x * 99).astype(name)
        for name in ("bool", "int8", "uint8", "int16", "uint16")
    },
    **{
        f"{name} arithmetic": lambda x, name=name: _narrow_arithmetic((x * 50).astype(name))
        for name in ("int8", "uint16")
    },
    "a constant": lambda x: jnp.float32(3),
}


def in_a_kernel(x):
    """Each of the functions on 128 values, a row for each."""
    traced = trace_scalars(lambda x: [f(x) for f in FUNCTIONS.values()], [jnp.float32], "all", "all")
    assert elementwise.why_not_in_kernel(traced) is None

    def kernel(block, x, out):
        for row, result in enumerate(elementwise.evaluate(traced, x.load(thread_index()))):
            out.store(row, thread_index(), value=elementwise.convert(result, jnp.float32))

    return launch("test", kernel, [x], jax.ShapeDtypeStruct((len(FUNCTIONS), 128), jnp.float32), blocks=1)
