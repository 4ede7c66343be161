"""The update of many leaves as a JAX primitive: one launch on a GPU, and XLA elsewhere.

Its operands are the scalars and then, leaf by leaf, the gradient, perhaps the parameter, and what the state keeps. With
moments of 8 bits, all of those are `_narrow.in_blocks`. It gives, leaf by leaf, the result and what the state keeps.
For stochastic rounding, the leaves' keys and then each leaf's `axis_offsets` follow the other operands.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.arguments.operands import KERNEL_FLOATS
from apitensor._primitive.definition import Rules, Shape, define_primitive, jvp_through
from apitensor._primitive.sharding import Axes, SeparateAxes
from apitensor.optim._formula import UpdateFormula
from apitensor.optim._mask import Decayed, as_flags
from apitensor.optim._narrow import BLOCK, BYTE
from apitensor.optim._state import holds_scales


@dataclasses.dataclass(frozen=True)
class Task:
    """All that is static in an update."""

    formula: UpdateFormula
    decayed: tuple[Decayed, ...]  # for each leaf
    reads_params: bool
    in_place: bool
    whole_shapes: tuple[tuple[int, ...], ...] = ()  # of the leaves before any sharding, for stochastic rounding

    @property
    def reuses_params(self) -> bool:
        return self.in_place and not self.formula.as_update

    @property
    def buffers_per_leaf(self) -> int:
        return 1 + self.reads_params + (not self.reuses_params) + len(self.formula.kept) * (2 - self.in_place)

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], list[tuple[Any, Any, Sequence[Any]]]]:
        """The scalars; and for each leaf the gradient, the parameter or None, and what is kept."""
        scalars, given = len(self.formula.scalars), 1 + self.reads_params
        width = given + len(self.formula.kept)
        leaves = (
            operands[start : start + width] for start in range(scalars, scalars + len(self.decayed) * width, width)
        )
        return operands[:scalars], [(x[0], x[1] if self.reads_params else None, x[given:]) for x in leaves]

    def noise_sources(self, operands: Sequence[Any]) -> tuple[Any, list[list[Any]]]:
        """The keys, and for each leaf the offsets along each axis."""
        last = iter(operands[-1 - sum(map(len, self.whole_shapes)) :])
        return next(last), [[next(last) for _ in shape] for shape in self.whole_shapes]


def why_no_kernel(*operands: Shape, **_: Any) -> str | None:
    from apitensor.pallas.gpu import devices

    wide = [x.dtype for x in operands if x.dtype not in KERNEL_FLOATS and x.dtype not in (BYTE, jnp.int32)]
    return f"the kernel takes bfloat16, float16 and float32, not {wide[0]}" if wide else devices.why_no_kernels()


def _shapes(*operands: Shape, task: Task) -> list[Shape]:
    return [x for g, _, kept in task.split(operands)[1] for x in (Shape(g.shape, task.formula.dtype), *kept)]


def _kernel(*operands: jax.Array, task: Task) -> list[jax.Array]:
    from apitensor.pallas.optim.update import update

    keys = None
    if task.formula.is_stochastic:
        (keys, offsets), shapes = task.noise_sources(operands), [g.shape for g, *_ in task.split(operands)[1]]
        if tuple(shapes) != task.whole_shapes:
            keys += jnp.stack([sum((x[0] for x in own), jnp.int32(0)) for own in offsets])
    return update(
        task.formula,
        *task.split(operands),
        first_counters=keys,
        whole_shapes=task.whole_shapes,
        decayed=task.decayed,
        dtype=task.formula.dtype,
        sharing=[BLOCK if holds_scales(name) else 1 for name in task.formula.kept],
        reuse_params=task.reuses_params,
        reuse_kept=task.in_place,
    )


@dataclasses.dataclass(frozen=True)
class _WholeArrays:
    """The `Elements` of XLA. A block is the last axis, and only the first ``size`` elements are real."""

    size: int

    def each(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def places(self) -> jax.Array:
        return lax.iota(jnp.int32, BLOCK)

    def largest(self, integers: jax.Array) -> jax.Array:
        if self.size % BLOCK:
            is_real = jnp.arange(len(integers))[:, None] < self.size // BLOCK
            integers = jnp.where(is_real | (self.places() < self.size % BLOCK), integers, 0)
        return integers.max(-1, keepdims=True)


@functools.partial(jax.jit, static_argnums=(0, 1))  # so that leaves of one shape are traced once
def _on_leaf(
    formula: UpdateFormula, decayed: Decayed, scalars: Any, g: jax.Array, p: Any, kept: Any, noise: Any
) -> list[jax.Array]:
    counter = None
    if noise is not None:
        key, offsets = noise
        counter = sum((lax.broadcast_in_dim(x, g.shape, [axis]) for axis, x in enumerate(offsets)), key)
    arrays, shapes = (as_flags(decayed, g), g, p, kept, counter), [x.shape for x in (g, *kept)]
    if not formula.is_narrow:
        return formula(_WholeArrays(g.size), scalars, *arrays)

    def by_block(x: Any) -> Any:
        if isinstance(x, bool) or x.shape != g.shape:
            return x if isinstance(x, bool) else x[..., None]
        return x if g.ndim > 1 else jnp.pad(x, (0, -g.size % BLOCK)).reshape(-1, BLOCK)

    results = zip(formula(_WholeArrays(g.size), scalars, *jax.tree.map(by_block, arrays)), shapes, strict=True)
    return [x.reshape(shape) if g.ndim > 1 else x.ravel()[: shape[0]] for x, shape in results]


def _xla(*operands: jax.Array, task: Task) -> list[jax.Array]:
    scalars, leaves = task.split(operands)
    noises = zip(*task.noise_sources(operands), strict=True) if task.formula.is_stochastic else [None] * len(leaves)
    each = zip(task.decayed, leaves, noises, strict=True)
    return [x for decayed, leaf, noise in each for x in _on_leaf(task.formula, decayed, scalars, *leaf, noise)]


def _axes(*operands: Shape, task: Task) -> Axes:
    """Each leaf can be cut in its own way: along any axis but that within a block, unless only part of it decays."""
    scalars, leaves = task.split(operands)
    taken, given, of_noise = [()] * len(scalars), [], [(None,)]
    for number, (decayed, (g, p, kept)) in enumerate(zip(task.decayed, leaves, strict=True)):
        free = (g.ndim - task.formula.is_narrow) * isinstance(decayed, bool)
        labels: Any = [tuple((number, axis) if axis < free else None for axis in range(x.ndim)) for x in (g, *kept)]
        taken += [labels[0]] * (p is not None) + labels
        given += labels
        of_noise += [(label,) for label in labels[0]]
    return SeparateAxes([*taken, *of_noise * task.formula.is_stochastic], given)


update_leaves = define_primitive(
    "update",
    Rules(
        shape=_shapes,
        xla=_xla,
        kernel=_kernel,
        jvp=functools.partial(jvp_through, _xla),
        axes=_axes,
        unsupported=why_no_kernel,
        multiple_results=True,
    ),
)
