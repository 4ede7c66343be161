"""One step as a program: the norm, the numbers that all elements share, and an update for each bank."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._array.dtypes import working_dtype
from apitensor.optim._formula import Formula, clipping
from apitensor.optim._layout import State
from apitensor.optim._mask import Ranges
from apitensor.optim._norm import global_norm
from apitensor.optim._rules import Rule
from apitensor.optim._update import Task, update_bank


@dataclasses.dataclass(frozen=True)
class Options:
    """What a step is compiled for. No number is among them, so a new rate needs no new program."""

    rule: Rule
    decayed: tuple[Ranges, ...]  # for each leaf of the tree
    skip_nonfinite: bool
    maximize: bool
    as_update: bool
    in_place: bool


@functools.partial(jax.jit, static_argnums=0, inline=True)
def optimizer_step(
    options: Options, numbers: dict[str, Any], state: State, *leaves: jax.Array
) -> tuple[list[jax.Array], State]:
    """``leaves`` are the gradients, bank by bank, and then the parameters in the same order if there are any."""
    banks, dtype, remaining = state.layout.banks, state.layout.widest, iter(leaves)
    grads, params = ([list(itertools.islice(remaining, len(bank.members))) for bank in banks] for _ in range(2))
    c = {name: jnp.asarray(value, dtype) for name, value in numbers.items()}
    c |= options.rule.corrections(c, jnp.asarray(state.count, dtype) + 1)

    norm, taken = None, jnp.asarray(True)
    if options.skip_nonfinite or "clip_norm" in c:
        norm = global_norm(banks, grads, dtype)
        if (limit := c.pop("clip_norm", None)) is not None:
            c |= clipping(norm, limit)
        if options.skip_nonfinite:
            taken = jnp.isfinite(norm)
            c["finite"] = taken.astype(dtype)

    results, moments = [], []
    for bank, gradients, parameters, old in zip(banks, grads, params, state.moments, strict=True):
        working = working_dtype(bank.dtype)
        formula = Formula(options.rule, bank.dtype, tuple(c), options.maximize, options.as_update)
        task = Task(formula, bank.offsets, tuple(options.decayed[i] for i in bank.members), options.in_place)
        if options.as_update and working == bank.dtype and not any(task.decayed):
            parameters = []  # Nothing would read them.
        scalars = (x.astype(working) for x in c.values())
        new = update_bank(*scalars, *gradients, *parameters, *(old[name] for name in formula.moments), task=task)
        results += new[: len(gradients)]
        moments.append(dict(zip(formula.moments, new[len(gradients) :], strict=True)))
    return results, State(_add(state.count, taken), _add(state.skipped, ~taken), norm, tuple(moments), state.layout)


def _add(counter: jax.Array, flag: jax.Array) -> jax.Array:
    """A counter stays at its largest value, since a negative count would spoil the bias correction."""
    return counter + (flag & (counter < jnp.iinfo(counter.dtype).max))
