"""Everything that depends on the version of JAX."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir, partial_eval
from jax.sharding import AbstractMesh

HAS_KERNELS = jax.__version_info__ >= (0, 11, 2)
WHY_NO_KERNELS = f"the kernels need JAX 0.11.2 or later (and so Python 3.12), and this is {jax.__version__}"
INLINE_CODE_DECLARES_WRITES = jax.__version_info__ >= (0, 12, 1)
INTERPRETS_PLAIN_PALLAS = jax.__version_info__ >= (0, 12, 2)
CPU_DROPS_NAN = jax.__version_info__ < (0, 12, 1)  # from maxima and minima
CPU_INVERTS_BROADCASTS = jax.__version_info__ < (0, 12, 2)  # a / b is a * (1 / b) if b is smaller than a
CPU_OVERWRITES_SOURCES = jax.__version_info__ < (0, 12, 2)  # of a write, if they read its target in another shape
CPU_FUSES_ACROSS_BARRIERS = jax.__version_info__ < (0, 11, 2)
CPU_WIDENS_BEFORE_LOOPS = jax.__version_info__ < (0, 11, 2)  # all of a bfloat16 array that a loop reads a part of
# What `custom_jvp`, `custom_vjp` and `checkpoint` become with flags such as `jax_custom_jvp3`, JAX's coming defaults.
HIGH_LEVEL_CALL = "call_hi_primitive"


def expand_high_level_call(primitive: Primitive, params: dict[str, Any], *operands: jax.Array) -> list[jax.Array]:
    """Run the function that it stands for."""
    return primitive.to_lojax(*operands, **params)  # type: ignore[attr-defined]


def drops_scans() -> bool:
    """Whether `jit` removes a `scan` that has only a carry as dead code, as it does with the `jax_scan3` upgrade."""
    return (0, 12) <= jax.__version_info__ <= (0, 12, 2) and jax.config.jax_scan3  # type: ignore[attr-defined]


def scans_without_refs() -> contextlib.AbstractContextManager[Any]:
    """For tracing a kernel. With the `jax_scan3` upgrade a loop keeps its carry in refs, which Pallas cannot lower.

    JAX has no public way to turn a flag off in one thread.
    """
    config: Any = jax.config
    return config._value_holders["jax_scan3"](False) if config.jax_scan3 else contextlib.nullcontext()


def as_closed_over(x: Any) -> Any:
    """The constant, or the tracer of an outer transformation, that a tracer stands for. Else `x`. See `origin_of`."""
    while hasattr(x, "get_const") and (constant := x.get_const()) is not None:
        x = constant
    return x


def origin_of(tracer: Any) -> tuple[Any, Sequence[Any]] | None:
    """What made a tracer, and from what, if JAX still knows. It has no public way to tell, so this may find nothing."""
    if hasattr(tracer, "batch_dim"):
        return ("vmap", tracer.batch_dim, getattr(tracer, "_trace", None)), [tracer.val]
    if hasattr(tracer, "primal"):
        return "derivative", [tracer.primal]
    equation: Any = getattr(tracer, "parent", None)
    if not hasattr(equation, "in_tracers") or equation.effects or tracer.val not in equation.outvars:
        return None
    return (equation.primitive, equation.params, equation.outvars.index(tracer.val)), equation.in_tracers


def ref_union(*views: Any) -> Any:
    """Views of one piece of a kernel's shared memory."""
    from jax.experimental import pallas
    from jax.experimental.pallas import mosaic_gpu

    home: Any = pallas if jax.__version_info__ >= (0, 12, 2) else mosaic_gpu
    return home.RefUnion(*views)


def exported_platforms(context: mlir.LoweringRuleContext) -> Sequence[str]:
    """Nothing, unless `jax.export` is at work."""
    module = context.module_context
    return module.platforms if module.lowering_parameters.for_export else ()


def automatic_devices(context: mlir.LoweringRuleContext) -> int:
    """How many devices the compiler is still to spread this part of a program over."""
    scope: Any = context.module_context.axis_context
    if hasattr(scope, "num_devices"):
        return scope.num_devices
    return math.prod(size for name, size in scope.mesh.shape.items() if name not in scope.manual_axes)


def for_custom_partitioning(context: mlir.LoweringRuleContext, mesh: AbstractMesh) -> mlir.LoweringRuleContext | None:
    """A context in which ``custom_partitioning`` lowers, or None inside a `shard_map`, where it cannot.

    JAX names the devices and their mesh only to its own primitives. Only their number and order matter, so any devices
    stand in, on axes of prime sizes: those can spell every sharding over ``mesh``, and over parts of its axes.
    """
    scope: Any = context.module_context.axis_context
    if not hasattr(scope, "num_devices"):
        return None
    count = scope.num_devices
    sizes = tuple(factor for size in (mesh.axis_sizes if mesh.size == count else [count]) for factor in _primes(size))
    stand_in = AbstractMesh(sizes, tuple(f"apitensor_{i}" for i in range(len(sizes))))
    devices = tuple(itertools.islice(itertools.cycle(jax.devices()), count))
    scope = dataclasses.replace(scope, device_assignment=devices, abstract_mesh=stand_in)
    return context.replace(module_context=context.module_context.replace(axis_context=scope))


def _primes(number: int) -> list[int]:
    factor = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return [] if factor is None else [factor, *_primes(number // factor)]


def register_dead_code_rule(primitive: Primitive, rule: Callable[[list[bool], Any], Any]) -> None:
    """``rule(which results are used, equation)`` gives the equation to keep, or None. It keeps all its operands."""

    def with_operands(used: list[bool], *rest: Any) -> Any:  # JAX 0.12 added an argument before the equation.
        kept = rule(used, rest[-1])
        return [kept is not None] * len(rest[-1].invars), kept

    partial_eval.dce_rules[primitive] = with_operands


def expand_under_checkify(primitive: Primitive, expansion: Callable[..., None]) -> None:
    """Have ``checkify`` treat a primitive of one operand and no result as ``expansion(operand, **params)``.

    This is the one import of JAX's internals. The public ``checkify.debug_check`` carries an effect, which takes every
    jitted function around it off the fast dispatch path even when nothing is being checked.
    """
    try:
        from jax._src.checkify import checkify_jaxpr, error_checks
    except ImportError:  # A later JAX may move them; only the reports are lost then.
        return

    def rule(*arguments: Any, **params: Any) -> Any:
        *context, error, enabled, operand = arguments  # JAX 0.11 added the context.
        jaxpr = jax.make_jaxpr(lambda operand: expansion(operand, **params))(operand)
        forwarded: list[Any] = [*context, jaxpr, enabled, error, operand]
        return checkify_jaxpr(*forwarded)

    error_checks[primitive] = rule
