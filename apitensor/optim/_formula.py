"""What a step does to one element: clipping, the rule, weight decay, rounding and skipping."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from apitensor._array.dtypes import working_dtype
from apitensor.optim import _narrow, _rounding
from apitensor.optim._rules import Rule, Values
from apitensor.optim._state import RESIDUAL, scales_name, tree_names

_HUGE = 2.0**64


def _shrunk(x: jax.Array, huge: jax.Array) -> jax.Array:
    return jnp.where(huge, x * (1 / _HUGE), x)


def clipping(norm: jax.Array, limit: jax.Array) -> dict[str, jax.Array]:
    """The scalars that bring gradients of ``norm`` down to ``limit``. For a huge norm, one factor would underflow."""
    within = norm <= limit
    huge = ~within & (norm > _HUGE)
    factor = jnp.where(within, 1, limit) / jnp.where(within, 1, _shrunk(norm, huge))
    return {"huge": huge.astype(norm.dtype), "clip_factor": factor}


class Elements(Protocol):
    """How XLA or a kernel holds the elements of a leaf. Only moments of 8 bits need their blocks."""

    def each(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """An elementwise function of pytrees."""

    def places(self) -> jax.Array:
        """Of each element in its block."""

    def largest(self, integers: jax.Array) -> jax.Array:
        """Of each element's block, held as its scale is."""


@dataclasses.dataclass(frozen=True)
class UpdateFormula:
    """A step for parameters of ``dtype``. It gives the new parameter or, with ``as_update``, what to add to it."""

    rule: Rule
    dtype: jnp.dtype
    scalars: tuple[str, ...]
    maximize: bool
    as_update: bool
    is_narrow: bool  # The moments have 8 bits.
    is_stochastic: bool  # It rounds to 16 bits with noise, and keeps no residual.

    @property
    def kept(self) -> tuple[str, ...]:
        """The names of what the state holds for a leaf."""
        has_residual = working_dtype(self.dtype) != self.dtype and not self.is_stochastic
        return tree_names(self.rule.moments, with_residual=has_residual, with_scales=self.is_narrow)

    def __call__(
        self,
        elements: Elements,
        scalars: Sequence[jax.Array],
        decayed: jax.Array | bool,
        gradient: jax.Array,
        parameter: jax.Array | None,
        kept: Sequence[jax.Array],
        counter: jax.Array | None,
    ) -> list[jax.Array]:
        """The result, and then what is `kept`. Stochastic rounding takes its noise from ``counter``."""
        c, old = dict(zip(self.scalars, scalars, strict=True)), dict(zip(self.kept, kept, strict=True))
        if isinstance(decayed, bool):
            c = {name: x for name, x in c.items() if decayed or name != "weight_decay"}
        else:
            c["decayed"] = decayed
        result, new = elements.each(self._advance, c, gradient, parameter, old, counter)
        for name in self.rule.moments if self.is_narrow else ():
            largest = elements.largest(elements.each(_narrow.magnitude, new[name]))
            narrowed = functools.partial(_narrowed, name)
            new[name], new[scales_name(name)] = elements.each(
                narrowed, new[name], largest, c["phase"], elements.places()
            )
        new = new and elements.each(_unless_skipped, c.get("finite"), new, old)
        return [result, *(new[name] for name in self.kept)]

    def _advance(
        self, c: Values, gradient: jax.Array, parameter: jax.Array | None, kept: Values, counter: jax.Array | None
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        working = working_dtype(self.dtype)
        g = gradient.astype(working)
        if "clip_factor" in c:
            g = _shrunk(g, c["huge"] != 0) * c["clip_factor"]
        g = -g if self.maximize else g
        if self.is_narrow:
            g = _narrow.squarable(g) if "nu" in self.rule.moments else g
            old = {name: _narrow.widen(name, kept[name], kept[scales_name(name)]) for name in self.rule.moments}
            descent, new = self.rule.on_coarse_moments(c, g, {name: x.astype(working) for name, x in old.items()})
        else:
            descent, new = self.rule(c, g, {name: kept[name].astype(working) for name in self.rule.moments})
        result, unchanged = -descent, jnp.zeros_like(g)
        if parameter is not None:
            p = exact = parameter.astype(working)
            if RESIDUAL in kept:
                residual = _rounding.own_residual(p, kept[RESIDUAL], self.dtype)
                exact = p + residual
            if "weight_decay" in c:
                shrunk = result - c["learning_rate"] * c["weight_decay"] * exact
                result = jnp.where(c["decayed"], shrunk, result) if "decayed" in c else shrunk
            if RESIDUAL in kept:
                result, new[RESIDUAL] = _rounding.with_residual(
                    p, result + residual, self.dtype, as_update=self.as_update
                )
            elif counter is not None:
                target = _rounding.stochastically_rounded(p + result, counter, self.dtype)
                result = _rounding.update_towards(p, target, result, self.dtype) if self.as_update else target
            elif not self.as_update:
                result = p + result
            unchanged = unchanged if self.as_update else p
        return _unless_skipped(c.get("finite"), result, unchanged).astype(self.dtype), new


def _narrowed(
    moment: str, x: jax.Array, largest: jax.Array, phase: jax.Array, place: jax.Array
) -> tuple[jax.Array, jax.Array]:
    scale = _narrow.scale_for(moment, largest)
    return _narrow.narrow(moment, x, scale, _narrow.dither_at(phase, place)), scale


def _unless_skipped(finite: jax.Array | None, new: Any, old: Any) -> Any:
    def choose(new: jax.Array, old: jax.Array) -> jax.Array:
        return new.astype(old.dtype) if finite is None else jnp.where(finite != 0, new.astype(old.dtype), old)

    return jax.tree.map(choose, new, old)
