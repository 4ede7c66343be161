"""What a step does to one element: clipping, the rule, weight decay, rounding and skipping."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._array.dtypes import working_dtype
from apitensor.optim._rules import Rule

# What rounding to 16 bits has left out of a parameter so far. It goes into the next step, so nothing is lost.
RESIDUAL = "residual"
_HUGE = 2.0**64


def moment_names(rule: Rule, dtype: jnp.dtype) -> tuple[str, ...]:
    """What is kept for each element of a parameter of ``dtype``."""
    return rule.moments + (RESIDUAL,) * (working_dtype(dtype) != dtype)


def _shrunk(x: jax.Array, huge: jax.Array) -> jax.Array:
    return jnp.where(huge, x * (1 / _HUGE), x)


def clipping(norm: jax.Array, limit: jax.Array) -> dict[str, jax.Array]:
    """The scalars that bring gradients of ``norm`` down to ``limit``. For a huge norm, one factor would underflow."""
    within = norm <= limit
    huge = ~within & (norm > _HUGE)
    factor = jnp.where(within, 1, limit) / jnp.where(within, 1, _shrunk(norm, huge))
    return {"huge": huge.astype(norm.dtype), "clip_factor": factor}


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """The float32 number that ``x`` becomes in a 16-bit ``dtype``."""
    # XLA may drop a conversion there and back, but not with an operation on the bits in between.
    bits = lax.bitcast_convert_type(x.astype(dtype), np.int16)
    bits = lax.select(x == x, bits, jnp.full_like(bits, 0x7FFF))
    return lax.bitcast_convert_type(bits, dtype).astype(x.dtype)


_rounded.defjvp(lambda dtype, operands, tangents: (_rounded(operands[0], dtype), tangents[0]))


@dataclasses.dataclass(frozen=True)
class Formula:
    """A step for parameters of ``dtype``. It gives the new parameter or, with ``as_update``, what to add to it."""

    rule: Rule
    dtype: jnp.dtype
    scalars: tuple[str, ...]
    maximize: bool
    as_update: bool

    @property
    def moments(self) -> tuple[str, ...]:
        return moment_names(self.rule, self.dtype)

    def __call__(
        self,
        scalars: Sequence[jax.Array],
        decayed: jax.Array | bool,
        gradient: jax.Array,
        parameter: jax.Array | None,
        moments: Sequence[jax.Array],
    ) -> tuple[jax.Array, list[jax.Array]]:
        working = working_dtype(self.dtype)
        c = dict(zip(self.scalars, scalars, strict=True))
        old = {name: moment.astype(working) for name, moment in zip(self.moments, moments, strict=True)}
        g = gradient.astype(working)
        if "clip_factor" in c:
            g = _shrunk(g, c["huge"] != 0) * c["clip_factor"]
        descent, new = self.rule(c, -g if self.maximize else g, old)
        result, unchanged = -descent, jnp.zeros_like(g)
        if parameter is not None:
            p = parameter.astype(working)
            if "weight_decay" in c and decayed is not False:
                exact = p + old[RESIDUAL] if RESIDUAL in old else p
                result = jnp.where(decayed, result - c["learning_rate"] * c["weight_decay"] * exact, result)
            if RESIDUAL in old:
                result, new[RESIDUAL] = self._in_16_bits(p, result + old[RESIDUAL])
            elif not self.as_update:
                result = p + result
            unchanged = unchanged if self.as_update else p
        new = old | new
        if "finite" in c:
            result = jnp.where(c["finite"] != 0, result, unchanged)
            new = {name: jnp.where(c["finite"] != 0, new[name], old[name]) for name in old}
        return result.astype(self.dtype), [new[name].astype(x.dtype) for name, x in zip(old, moments, strict=True)]

    def _in_16_bits(self, p: jax.Array, change: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The result, and the part of ``change`` that it fails to make."""
        result = landed = _rounded(p + change, self.dtype)
        if self.as_update:
            result = _rounded(jnp.where(jnp.abs(p) < np.inf, landed - p, change), self.dtype)
            landed = _rounded(p + result, self.dtype)
        return result, jnp.where(jnp.abs(landed) < np.inf, change - (landed - p), 0)
