"""Tracing a function that writes to the `Array`s around it, to make a pure function of their values.

A read may come before the write that shows its base to change, so tracers stand in for all the bases that the function
seems able to reach. If it writes to one that the search missed, it is traced again.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import Tracer
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

from apitensor._array import ownership
from apitensor._array.array import Array
from apitensor._array.compiling.program import Program, run_traced
from apitensor._array.compiling.reach import bindings_of, refuse_rebinding
from apitensor._array.dtypes import WIDE
from apitensor._array.execution import strong, wide_data_error
from apitensor._array.ownership import Handle, Retrace, base_of, peek_buffer, version_of
from apitensor._array.staging import add_remedy, present_trace

# ``step(values of the written bases, *arguments) -> (their new values, the function's result)``
Step = Callable[..., tuple[list[jax.Array], Any]]


class _Traced(NamedTuple):
    jaxpr: ClosedJaxpr  # from the values of `bases` and the arguments, to those of `written` and the results
    bases: list[Handle]
    written: list[int]


def _can_carry(base: Handle) -> bool:
    value = peek_buffer(base)
    is_usable = isinstance(value, Tracer) or (isinstance(value, jax.Array) and not value.is_deleted())
    fits = is_usable and not value.weak_type and (jax.enable_x64.value or value.dtype not in WIDE)
    return fits and ownership.source_of(base) is None and ownership.is_writable_here(base)


def _check_can_carry(name: str, base: Handle) -> None:
    ownership.check_writable(base)  # A body around this one may have to carry it first.
    if base.dtype in WIDE and not jax.enable_x64.value:
        raise wide_data_error(name)


def _trace_with(
    guessed: list[Handle], missed: list[Handle], function: Callable[..., list[Any]], arguments: Sequence[Any]
) -> _Traced:
    bases = guessed + missed
    outer, written = present_trace(), []  # type: ignore[var-annotated]

    def body(values: list[jax.Array], *arguments: jax.Array) -> list[jax.Array]:
        with ownership.carrying(bases, values, outer, len(guessed)):
            versions = list(map(version_of, bases))
            results = function(*arguments)
            written.extend(place for place, base in enumerate(bases) if version_of(base) != versions[place])
            return [*(strong(ownership.share(bases[place])) for place in written), *results]

    def trace() -> ClosedJaxpr:
        return jax.make_jaxpr(body)([jax.typeof(peek_buffer(x)).update(weak_type=False) for x in bases], *arguments)

    return _Traced(ownership.holding(bases, trace), bases, written)


def _trace(name: str, reached: list[Any], function: Callable[..., list[Any]], arguments: Sequence[Any]) -> _Traced:
    bindings = [binding for x in reached for binding in bindings_of(x)]
    found = {id(base_of(x.value)): base_of(x.value) for x in bindings if type(x.value) is Array}
    guessed, missed = list(filter(_can_carry, found.values())), []  # type: ignore[var-annotated]
    while True:
        try:
            return _trace_with(guessed, missed, function, arguments)
        except Retrace as signal:
            if signal.with_tracer:
                _check_can_carry(name, signal.base)
                missed.append(signal.base)
            elif any(x is signal.base for x in guessed):
                guessed = [x for x in guessed if x is not signal.base]
            else:
                raise
        except (TypeError, IndexError) as error:
            if not guessed:
                add_remedy(error)
                raise
            guessed = []  # It may need an array that it only reads to stay as it is: concrete for a slice's bound.
        finally:
            refuse_rebinding(name, bindings)


def run_body(
    name: str,
    reached: list[Any],
    function: Callable[..., list[Any]],
    arguments: Sequence[jax.ShapeDtypeStruct],
    drive: Callable[[Step, list[jax.Array]], list[jax.Array]],
) -> None:
    """Trace ``function(*arguments)``, and give the bases that it writes to ``drive(step, their values)``.

    `reached` are the user's functions that it calls.
    """
    jaxpr, bases, written = _trace(name, reached, function, arguments)
    atoms = [*jaxpr.jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]
    used = {x for x in atoms if not isinstance(x, Literal)}
    read = [place for place, x in enumerate(jaxpr.jaxpr.invars[: len(bases)]) if x in used and place not in written]

    def pure(_: None, *values: jax.Array) -> tuple[dict[int, jax.Array], None]:
        def step(carry: list[jax.Array], *arguments: jax.Array) -> tuple[list[jax.Array], Any]:
            given = dict(zip(written + read, [*carry, *map(strong, values[len(written) :])], strict=True))
            results = jaxpr_as_fun(jaxpr)(*map(given.get, range(len(bases))), *arguments)
            return results[: len(written)], results[len(written) :]

        return dict(enumerate(drive(step, list(map(strong, values[: len(written)]))))), None

    operands = [bases[place] for place in written + read]
    if ownership.is_eager():
        Program(name, pure)(None, operands)
    else:
        ownership.holding(operands, run_traced, pure, None, operands)
