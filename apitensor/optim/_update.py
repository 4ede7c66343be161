"""The update of one bank of leaves as a JAX primitive: one launch on a GPU, and XLA elsewhere.

Its operands are the scalars, a gradient for each leaf, a parameter for each leaf (or none), and the moments.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._array.operands import KERNEL_FLOATS
from apitensor._primitive.definition import Rules, Shape, define_primitive, jvp_through
from apitensor._primitive.sharding import Axes, resized
from apitensor.optim._formula import Formula
from apitensor.optim._mask import Ranges, in_ranges


@dataclasses.dataclass(frozen=True)
class Task:
    """All that is static in the update of a bank."""

    formula: Formula
    offsets: tuple[int, ...]  # of each leaf in the moments
    decayed: tuple[Ranges, ...]  # the elements of each leaf that weight decay applies to
    in_place: bool

    def split(self, operands: Sequence[Any]) -> list[Sequence[Any]]:
        """The scalars, the gradients, the parameters and the moments."""
        scalars = len(self.formula.scalars)
        bounds = 0, scalars, scalars + len(self.offsets), len(operands) - len(self.formula.moments), len(operands)
        return [operands[low:high] for low, high in itertools.pairwise(bounds)]


def only_kernel_floats(*operands: Shape, **_: Any) -> str | None:
    wide = [x.dtype for x in operands if x.dtype not in KERNEL_FLOATS]
    return f"the kernel takes bfloat16, float16 and float32, not {wide[0]}" if wide else None


def _shapes(*operands: Shape, task: Task) -> list[Shape]:
    _, grads, _, moments = task.split(operands)
    return [*(Shape(g.shape, task.formula.dtype) for g in grads), *moments]


def _kernel(*operands: jax.Array, task: Task, members: int, interpret: bool) -> list[jax.Array]:
    from apitensor.pallas.optim.update import update

    return update(
        task.formula,
        *task.split(operands),
        offsets=task.offsets,
        decayed=task.decayed,
        dtype=task.formula.dtype,
        reuse_params=task.in_place and not task.formula.as_update,
        reuse_moments=task.in_place,
        members=members,
        interpret=interpret,
    )


def _xla(*operands: jax.Array, task: Task, **_: Any) -> list[jax.Array]:
    scalars, grads, params, moments = task.split(operands)
    formulas = [
        functools.partial(task.formula, scalars, in_ranges(ranges, g), g, p)
        for ranges, g, p in zip(task.decayed, grads, params or [None] * len(grads), strict=True)
    ]
    if len(grads) == 1 or not moments:
        pairs = [formula(moments) for formula in formulas]
        return [*(result for result, _ in pairs), *pairs[0][1]]
    bounds = [edge for offset, g in zip(task.offsets, grads, strict=True) for edge in (offset, offset + g.size)]
    # Each leaf is followed by its padding.
    parts = [list(lax.split(moment, np.diff([*bounds, moment.size]).tolist())) for moment in moments]
    results = []
    for leaf, (formula, g) in enumerate(zip(formulas, grads, strict=True)):
        result, new = formula([part[2 * leaf].reshape(g.shape) for part in parts])
        results.append(result)
        for part, moment in zip(parts, new, strict=True):
            part[2 * leaf] = moment.reshape(-1)
    return [*results, *map(jnp.concatenate, parts)]


def _axes(*operands: Shape, task: Task) -> Axes:
    """A leaf that has its moments to itself can be cut along any axis, unless only part of it decays."""
    _, (leaf, *others), _, _ = task.split(operands)
    is_uniform = not others and task.decayed[0] in ((), ((0, leaf.size),))
    sides = operands, _shapes(*operands, task=task)
    return Axes(*([tuple(axis if is_uniform else None for axis in range(x.ndim)) for x in side] for side in sides))


def _resized(sizes: Mapping[Hashable, int], *operands: Shape, task: Task) -> dict[str, Any]:
    leaf = task.split(operands)[1][0]
    if task.decayed != (((0, leaf.size),),):
        return {}
    size = math.prod(resized(leaf.shape, tuple(range(leaf.ndim)), sizes))
    return {"task": dataclasses.replace(task, decayed=(((0, size),),))}


update_bank = define_primitive(
    "update",
    Rules(
        shape=_shapes,
        xla=_xla,
        kernel=_kernel,
        on_triton=True,
        jvp=functools.partial(jvp_through, _xla),
        axes=_axes,
        resized=_resized,
        unsupported=only_kernel_floats,
        multiple_results=True,
        counts_members=True,
    ),
)
