"""Running a formula as one compiled program, with 64-bit data kept whatever JAX's x64 flag says.

A formula is a function of JAX arrays (its operands, positional) and of hashable options (keywords). Checks inside it
run when it is traced, so they cost nothing on later calls.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.tree_util import tree_leaves

from apitensor._array.dtypes import WIDE
from apitensor._array.host_memory import LENT, finished_with, snapshot

Formula: TypeAlias = Callable[..., Any]

# Bounds the programs kept alive when options keep changing, as the shapes given to `reshape` can.
_CACHED_FORMULAS = 2048


def name_of(formula: Formula) -> str:
    """The public name that errors and profiles show for `formula`."""
    return formula.__name__.lstrip("_")


def named(function: Any, name: str, doc: str | None = None) -> Formula:
    """A function that a factory made, under its public name."""
    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


@functools.cache
def specialised(template: Formula, subject: Formula | str, *others: Hashable) -> Formula:
    """`template` with its first arguments bound, named after the first. It is kept, so that it compiles only once."""
    name = subject if isinstance(subject, str) else subject.__name__
    return named(functools.partial(template, subject, *others), name)


def strong(value: jax.Array) -> jax.Array:
    """`value` without JAX's weak type, which would make it promote like a Python number."""
    return lax.convert_element_type(value, value.dtype) if getattr(value, "weak_type", False) else value


def weak(value: jax.Array) -> jax.Array:
    """A 0-d `value` with JAX's weak type, if it has the dtype that a Python number of its kind would get."""
    number = jnp.asarray(value.dtype.type(0).item())
    return lax.full_like(number, value) if number.dtype == value.dtype else value


@functools.lru_cache(maxsize=_CACHED_FORMULAS)
def compiled(formula: Formula, donate: bool = False, /, **options: Any) -> Formula:
    """`formula` under `jit` with its options bound; with `donate`, it reuses its first operand's buffer."""

    def program(*operands: Any) -> Any:
        return jax.tree.map(strong, formula(*map(jnp.asarray, operands), **options))  # NumPy, if jit is off

    # An operand that the result does not depend on must still decide the device, and still give up its buffer.
    return jax.jit(
        named(program, name_of(formula)), inline=True, donate_argnums=(0,) if donate else (), keep_unused=True
    )


def is_traced(tree: Any) -> bool:
    """Whether any leaf of `tree` belongs to a JAX transformation."""
    for leaf in tree_leaves(tree):  # noqa: SIM110 (a generator would double the time)
        if isinstance(leaf, Tracer):
            return True
    return False


def call_wide(name: str, function: Callable[..., Any], *operands: Any) -> Any:
    """Call `function` with x64 on. JAX cannot keep that up inside a transformation, so there it raises."""
    if not is_traced(operands):
        with jax.enable_x64(True):
            result = function(*operands)
        if not is_traced(result):
            return result
    raise wide_data_error(name)


def wide_data_error(name: str) -> TypeError:
    """The error for 64-bit data in a transformation while JAX's x64 flag is off."""
    return TypeError(
        f"{name}: this needs a 64-bit dtype, which JAX cannot keep inside a transformation with jax_enable_x64 off; "
        "turn that flag on, or make the data 32-bit beforehand with dtype=, as in xp.asarray(x, dtype=xp.float32)"
    )


def execute(formula: Formula, operands: Sequence[Any], options: dict[str, Any], *, donate: bool = False) -> Any:
    """Run `formula` on JAX and NumPy arrays, in 64 bits if an operand or its `dtype` option has them."""
    program = compiled(formula, True, **options) if donate else compiled(formula, **options)
    wide, values = "dtype" in options and options["dtype"] in WIDE, []
    for operand in operands:
        if getattr(operand, "dtype", None) in WIDE:
            wide = True
        values.append(snapshot(operand) if isinstance(operand, np.ndarray) else operand)
    result = call_wide(name_of(formula), program, *values) if wide and not jax.enable_x64.value else program(*values)
    return finished_with(values, result) if LENT else result


def keeping_width(name: str, function: Callable[..., Any], *operands: Any) -> Any:
    """``function(*operands)``, in 64 bits if an operand has them, for work that cannot be compiled ahead."""
    if not jax.enable_x64.value and any(operand.dtype in WIDE for operand in operands):
        return finished_with(operands, call_wide(name, function, *operands))
    return finished_with(operands, function(*operands))


def put(name: str, value: jax.Array | np.ndarray, device: Any = None, *, copy: bool = False) -> jax.Array:
    """`jax.device_put` that keeps 64 bits. `copy` asks for a buffer that nothing else holds, as lent memory gets."""
    if copy and not isinstance(value, jax.Array):
        value, copy = snapshot(value), False  # on a CPU, JAX shares NumPy's memory even when told not to
    may_alias = False if copy or id(value) in LENT else None
    return keeping_width(name, functools.partial(jax.device_put, device=device, may_alias=may_alias), value)


def is_on_one_device(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, Tracer) and len(x.sharding.device_set) == 1


def placed_like(host: np.ndarray, model: jax.Array) -> jax.Array:
    """Memory that nothing else refers to, on the one device of ``model``, and committed to it only if that is."""
    (device,) = model.sharding.device_set
    with jax.default_device(device):
        return put("a copy from the host", host, model.sharding if model.committed else None)


def data_dependent_shape(name: str, remedy: str) -> TypeError:
    """The error for a result whose shape a transformation cannot know."""
    return TypeError(
        f"{name}: the shape of the result depends on the data, but inside jit, vmap or scan every shape must be known "
        f"before the data is; call it outside the transformation, or {remedy}"
    )
