"""Running a function that gives new values to some of the arrays that it takes, in place if it runs at once."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.extend.core import Jaxpr, subjaxprs

from apitensor._array import ownership
from apitensor._array.dtypes import WIDE
from apitensor._array.execution import wide_data_error
from apitensor._array.host_memory import finished_with, snapshot
from apitensor._array.ownership import Handle, peek_buffer

_CACHED_PLANS = 2048

# ``(static, *values) -> (the new values by the place of their operand, any result)``
Pure: TypeAlias = Callable[..., tuple[dict[int, jax.Array], Any]]


class _Plan(NamedTuple):
    """What is known of a call before it runs. It comes from an earlier trace, so no result may depend on it."""

    written: tuple[int, ...]
    may_fail: bool  # while it runs, when a donated buffer would be gone


def _calls_python(jaxpr: Jaxpr) -> bool:
    return any("callback" in x.primitive.name for x in jaxpr.eqns) or any(map(_calls_python, subjaxprs(jaxpr)))


class Program:
    """A pure function under `jit`. Its operands are bases, which each come once, and anything that `jit` takes."""

    def __init__(self, name: str, pure: Pure) -> None:
        pure.__name__ = pure.__qualname__ = self._name = name
        self._jitted = jax.jit(pure, static_argnums=0, inline=True)
        self._plans: dict[Hashable, _Plan] = {}
        self._donating = functools.cache(self._with_donation)

    def __call__(self, static: Hashable, operands: Sequence[Any]) -> Any:
        """The function's result, once the bases have their new values. If it raises, none has changed."""
        bases = [x for x in operands if isinstance(x, Handle)]
        if not jax.enable_x64.value and any(x.dtype in WIDE for x in bases):
            raise wide_data_error(self._name)
        if ownership.is_eager():
            return ownership.holding(bases, self._run_eagerly, static, operands)
        return ownership.holding(bases, run_traced, self._jitted, static, operands)

    def _with_donation(self, donated: tuple[int, ...]) -> Pure:
        def program(static: Hashable, *values: Any) -> Any:
            new, result = self._jitted(static, *values)
            return {place: values[place] for place in donated} | new, result

        program.__name__ = program.__qualname__ = self._name
        # An array that is overwritten whole must still give up its buffer.
        return jax.jit(program, static_argnums=0, donate_argnums=[1 + place for place in donated], keep_unused=True)

    def _plan(self, static: Hashable, values: Sequence[Any]) -> _Plan:
        key = static, *[jax.typeof(x) for x in values if type(x) is not tuple]
        if (plan := self._plans.get(key)) is None:
            traced = self._jitted.trace(static, *values)  # JAX keeps the trace for the call that follows.
            if len(self._plans) >= _CACHED_PLANS:
                self._plans.clear()
            plan = self._plans[key] = _Plan(tuple(traced.out_info[0]), _calls_python(traced.jaxpr.jaxpr))
        return plan

    def _run_eagerly(self, static: Hashable, operands: Sequence[Any]) -> Any:
        values: list[Any] = [snapshot(x) if isinstance(x, np.ndarray) else x for x in map(peek_buffer, operands)]
        written, may_fail = self._plan(static, values)
        may_fail = may_fail or jax.debug_nans.value or jax.debug_infs.value
        donated = () if may_fail else tuple(place for place in written if ownership.can_own(operands[place]))
        shardings = {}
        for place in written:
            ownership.check_writable(operands[place])
            values[place] = ownership.to_overwrite(self._name, operands[place], place in donated)
            shardings[place] = values[place].sharding
        new, result = finished_with(values, self._donating(donated)(static, *values))
        if may_fail:
            jax.block_until_ready((new, result))
        for place, value in new.items():
            ownership.keep(self._name, operands[place], value, shardings.get(place, value.sharding), place in donated)
        return result


def run_traced(pure: Pure, static: Hashable, operands: Sequence[Any]) -> Any:
    """`Program` inside a transformation, for bases that are held."""
    new, result = pure(static, *[ownership.share(x) if isinstance(x, Handle) else x for x in operands])
    for place in new:
        ownership.check_writable(operands[place])
    for place, value in new.items():
        ownership.replace(operands[place], value)
    return result
