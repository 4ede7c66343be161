"""The update rules. Each is one pure function of elements, which the kernel, the XLA path and derivatives share.

A rule holds only what changes the program. Its numbers come in as ``c``: the optimiser's hyperparameters, ``1 - x`` as
``"1-x"`` for each decay x, and whatever `Rule.corrections` adds.
"""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

Values: TypeAlias = Mapping[str, jax.Array]

MOMENTS = ("mu", "nu", "trace", "sum_of_squares")
_LEAST_VARIANCE = 2.0**-12  # as a share of a mean square. At that, half of float32's digits are left for it.


@jax.custom_jvp
def root(x: jax.Array) -> jax.Array:
    """The square root, with derivative 0 at 0, so that a gradient of 0 puts no NaN into the derivative of a step."""
    return lax.sqrt(x)


@root.defjvp
def _root_jvp(operands: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    result = root(*operands)
    return result, tangents[0] * jnp.where(result == 0, 0, 0.5 / jnp.where(result == 0, 1, result))


def _average(c: Values, decay: str, old: jax.Array, new: jax.Array) -> jax.Array:
    return c[decay] * old + c[f"1-{decay}"] * new


def _correction(c: Values, decay: str, steps: jax.Array) -> jax.Array:
    """``1 / (1 - decay ** steps)``, without the cancellation that a decay close to 1 would bring."""
    return -1 / jnp.expm1(steps * jnp.log1p(-c[f"1-{decay}"]))


def _with_momentum(c: Values, trace: jax.Array, x: jax.Array, nesterov: bool) -> tuple[jax.Array, jax.Array]:
    trace = x + c["momentum"] * trace
    return x + c["momentum"] * trace if nesterov else trace, trace


class Rule(abc.ABC):
    @property
    @abc.abstractmethod
    def moments(self) -> tuple[str, ...]:
        """The names of what is kept for each element, in the order of `MOMENTS`."""

    def corrections(self, c: Values, steps: jax.Array) -> dict[str, jax.Array]:
        """The numbers that depend on the count of steps, this one included."""
        return {}

    @abc.abstractmethod
    def __call__(self, c: Values, g: jax.Array, old: Values) -> tuple[jax.Array, dict[str, Any]]:
        """What to subtract from the parameter, and the new moments."""

    def on_coarse_moments(self, c: Values, g: jax.Array, old: Values) -> tuple[jax.Array, dict[str, Any]]:
        """The same, for moments that are kept to about a tenth of their size."""
        return self(c, g, old)


@dataclasses.dataclass(frozen=True)
class Sgd(Rule):
    momentum: bool
    nesterov: bool

    @property
    def moments(self) -> tuple[str, ...]:
        return ("trace",) * self.momentum

    def __call__(self, c: Values, g: jax.Array, old: Values) -> tuple[jax.Array, dict[str, Any]]:
        new = {}
        if self.momentum:
            g, new["trace"] = _with_momentum(c, old["trace"], g, self.nesterov)
        return c["learning_rate"] * g, new


@dataclasses.dataclass(frozen=True)
class RmsProp(Rule):
    eps_in_sqrt: bool
    centered: bool
    momentum: bool
    nesterov: bool
    bias_correction: bool

    @property
    def moments(self) -> tuple[str, ...]:
        return ("mu",) * self.centered + ("nu",) + ("trace",) * self.momentum

    def corrections(self, c: Values, steps: jax.Array) -> dict[str, jax.Array]:
        numbers = {"correction": _correction(c, "decay", steps)} if self.bias_correction else {}
        if self.centered:
            numbers["deviation_weight"] = c["decay"] * c["1-decay"]
        if self.centered and self.bias_correction:
            numbers["last_correction"] = last = _correction(c, "decay", jnp.maximum(steps - 1, 1))
            numbers["deviation_weight"] *= jnp.where(steps > 1, numbers["correction"] / last, 0)
        return numbers

    def __call__(self, c: Values, g: jax.Array, old: Values) -> tuple[jax.Array, dict[str, Any]]:
        """Centred, ``nu`` is the mean square, as in optax, unless that would lose the variance: then minus that."""
        if not self.centered:
            return self.on_coarse_moments(c, g, old)
        variance = old["nu"] - c.get("last_correction", 1) * jnp.square(old["mu"])
        variance = jnp.where(old["nu"] <= 0, -old["nu"], jnp.where(variance < 0, 0, variance))
        change, new = self.on_coarse_moments(c, g, {**old, "nu": variance})
        mean_square = new["nu"] + c.get("correction", 1) * jnp.square(new["mu"])
        return change, new | {"nu": jnp.where(new["nu"] > _LEAST_VARIANCE * mean_square, mean_square, -new["nu"])}

    def on_coarse_moments(self, c: Values, g: jax.Array, old: Values) -> tuple[jax.Array, dict[str, Any]]:
        """Centred, ``nu`` is the variance. It grows by squared deviations (Welford's method), so nothing cancels."""
        if self.centered:
            deviation = g - c.get("last_correction", 1) * old["mu"]
            nu = c["decay"] * old["nu"] + c["deviation_weight"] * deviation * deviation
            new = {"mu": _average(c, "decay", old["mu"], g), "nu": nu}
        else:
            new = {"nu": _average(c, "decay", old["nu"], g * g)}
        spread = new["nu"] * c.get("correction", 1)
        change = c["learning_rate"] * (g / (root(spread + c["eps"]) if self.eps_in_sqrt else root(spread) + c["eps"]))
        if self.momentum:
            change, new["trace"] = _with_momentum(c, old["trace"], change, self.nesterov)
        return change, new


@dataclasses.dataclass(frozen=True)
class Adagrad(Rule):
    @property
    def moments(self) -> tuple[str, ...]:
        return ("sum_of_squares",)

    def __call__(self, c: Values, g: jax.Array, old: Values) -> tuple[jax.Array, dict[str, Any]]:
        total = old["sum_of_squares"] + g * g
        scale = jnp.where(total == 0, 0, lax.rsqrt(jnp.where(total == 0, 1, total) + c["eps"]))
        return c["learning_rate"] * (g * scale), {"sum_of_squares": total}


@dataclasses.dataclass(frozen=True)
class Adam(Rule):
    nesterov: bool

    @property
    def moments(self) -> tuple[str, ...]:
        return ("mu", "nu")

    def corrections(self, c: Values, steps: jax.Array) -> dict[str, jax.Array]:
        ahead = {"next_mu_correction": _correction(c, "b1", steps + 1)} if self.nesterov else {}
        return {"mu_correction": _correction(c, "b1", steps), "nu_correction": _correction(c, "b2", steps), **ahead}

    def __call__(self, c: Values, g: jax.Array, old: Values) -> tuple[jax.Array, dict[str, Any]]:
        mu, nu = _average(c, "b1", old["mu"], g), _average(c, "b2", old["nu"], g * g)
        if self.nesterov:
            mean = _average(c, "b1", mu * c["next_mu_correction"], g * c["mu_correction"])
        else:
            mean = mu * c["mu_correction"]
        direction = mean / (root(nu * c["nu_correction"] + c["eps_root"]) + c["eps"])
        return c["learning_rate"] * direction, {"mu": mu, "nu": nu}


@dataclasses.dataclass(frozen=True)
class Lion(Rule):
    @property
    def moments(self) -> tuple[str, ...]:
        return ("mu",)

    def __call__(self, c: Values, g: jax.Array, old: Values) -> tuple[jax.Array, dict[str, Any]]:
        direction = jnp.sign(_average(c, "b1", old["mu"], g))
        return c["learning_rate"] * direction, {"mu": _average(c, "b2", old["mu"], g)}
