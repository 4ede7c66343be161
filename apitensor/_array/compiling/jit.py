"""`xp.jit`: `jax.jit` for a function that works through its arguments."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._array.arguments.intake import is_number
from apitensor._array.array import Array, wrap_result
from apitensor._array.compiling.crossing import Description, Packing, new_base, rebuilt
from apitensor._array.compiling.program import Program
from apitensor._array.dtypes import int32
from apitensor._array.indexing.access import export
from apitensor._array.masked import Masked
from apitensor._array.ownership import base_of, is_eager, is_scalar, share, source_of, version_of
from apitensor._array.staging import add_remedy

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# A leaf that is no `Array`: a float, which becomes one so that `dt * u` is one too, or anything else.
_NUMBER, _OTHER = "number", "other"
_AS_PYTHON = (np.int64, np.float64, np.complex128)  # As everywhere, these take the dtype of the array that they meet.


class _Call(NamedTuple):
    """What is static in a call. Its operands are the bases, then the other leaves, then the starts of the views."""

    structure: Any
    leaves: tuple[Description | str, ...]
    are_scalars: tuple[bool, ...]  # one for each base
    static: tuple[tuple[int | str, type, Any], ...]  # With its type, since 1 == 1.0.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Outcome:
    """What is static in a result. New bases are numbered after those of the call."""

    structure: Any
    leaves: tuple[Description | int | None, ...]  # the number of a leaf of the call, or None for any other value
    are_scalars: tuple[bool, ...]  # one for each new base


def _flatten(tree: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(tree, is_leaf=lambda node: type(node) in (Array, Masked))


def _is_coefficient(leaf: Any) -> bool:
    """An integer stays JAX's, since an `Array` could neither index a JAX array nor bound one of JAX's loops."""
    return (is_number(leaf) or isinstance(leaf, np.generic)) and jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)


def _pure(fun: Callable[..., Any], call: _Call, *operands: Any) -> tuple[dict[int, jax.Array], Any]:
    """`fun` on new handles: the values of the bases that it wrote to, and its result."""
    bases = list(map(new_base, operands, call.are_scalars))
    others, starts = iter(operands[len(bases) : -1]), iter(operands[-1])
    leaves = [
        next(others) if x == _OTHER else wrap_result(next(others)) if x == _NUMBER else rebuilt(x, bases, starts)  # type: ignore[arg-type]
        for x in call.leaves
    ]
    args, kwargs = jax.tree.unflatten(call.structure, leaves)
    for key, _, value in call.static:
        (args if type(key) is int else kwargs)[key] = value
    try:
        result = fun(*args, **kwargs)
    except TypeError as error:
        add_remedy(error)
        raise
    given = {id(x): place for place, x in enumerate(leaves) if call.leaves[place] != _NUMBER}
    return {place: share(x) for place, x in enumerate(bases) if version_of(x)}, _pack_result(result, bases, given)


def _pack_result(result: Any, bases: list[Array], given: dict[int, int]) -> tuple[Any, ...]:
    leaves, structure = _flatten(result)
    packing, others = Packing(bases), []
    uses = collections.Counter(id(base_of(x)) for x in leaves if type(x) is Array)

    def describe(x: Any) -> Description | int | None:
        if id(x) in given:
            return given[id(x)]
        if type(x) is not Array:
            others.append(x)
            return None
        # A base that only one view needs is not worth keeping.
        base = base_of(x)
        if base is not x and not packing.has(base) and uses[id(base)] == 1 and source_of(base) is None:
            x = new_base(export(x), is_scalar(x))
        return packing.describe(x)

    described = tuple(map(describe, leaves))
    new = packing.bases[len(bases) :]
    return _Outcome(structure, described, tuple(map(is_scalar, new))), list(map(share, new)), others, packing.starts


def _unpack_result(packed: tuple[Any, ...], bases: list[Any], given: list[Any]) -> Any:
    outcome, new, others, starts = packed
    bases, others, starts = [*bases, *map(new_base, new, outcome.are_scalars)], iter(others), iter(starts)
    leaves = [
        next(others) if x is None else given[x] if type(x) is int else rebuilt(x, bases, starts) for x in outcome.leaves
    ]
    return jax.tree.unflatten(outcome.structure, leaves)


def _static_keys(fun: Callable[..., Any], argnums: Any, argnames: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """As in `jax.jit`, an argument that is static by position is so by name too, unless both kinds are given."""
    jax.jit(fun, static_argnums=argnums, static_argnames=argnames)  # for its checks
    numbers = () if argnums is None else tuple(argnums) if isinstance(argnums, Iterable) else (argnums,)
    names = () if argnames is None else (argnames,) if isinstance(argnames, str) else tuple(argnames)
    if (argnums is None) == (argnames is None):
        return numbers, names
    parameters = enumerate(inspect.signature(fun).parameters.values())
    both = [
        (i, x.name) for i, x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD and (i in numbers or x.name in names)
    ]
    return numbers or tuple(i for i, _ in both), names or tuple(name for _, name in both)


def _take_static(holder: Any, key: int | str) -> tuple[int | str, type, Any]:
    value, holder[key] = holder[key], None
    try:
        hash(value)
    except TypeError:
        raise ValueError(
            f"jit: the static argument {key!r} is of type {type(value).__name__}; it must be hashable"
        ) from None
    return key, type(value), value


@overload
def jit(
    fun: Callable[_Parameters, _Result],
    /,
    *,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Callable[_Parameters, _Result]: ...
@overload
def jit(
    *, static_argnums: int | Sequence[int] | None = None, static_argnames: str | Iterable[str] | None = None
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]: ...
def jit(fun: Any = None, /, *, static_argnums: Any = None, static_argnames: Any = None) -> Any:
    """`jax.jit`, where a write to an `Array` argument reaches the caller's array and its views, in place.

    Arguments that share a base share it inside too, and a result that is an argument, or a view of one, is that
    outside. Exports never change, and if the call raises, nothing has. Beside an `Array`, a float that is not static
    becomes a traced `Array` with no axes. An `Array` that it closes over is a constant, as under `jax.jit`.

    >>> import apitensor as xp
    >>> @xp.jit
    ... def smooth(u):
    ...     u[1:-1] = 0.5 * (u[:-2] + u[2:])
    >>> u = xp.asarray([0.0, 0.0, 4.0])
    >>> smooth(u)
    >>> u.tolist()
    [0.0, 2.0, 4.0]
    """
    if fun is None:
        return functools.partial(jit, static_argnums=static_argnums, static_argnames=static_argnames)
    if not callable(fun):
        raise TypeError(f"jit: fun is of type {type(fun).__name__}; it must be callable")
    if not isinstance(static_argnames, str | None):
        static_argnames = tuple(static_argnames)
    numbers, names = _static_keys(fun, static_argnums, static_argnames)
    program = Program(getattr(fun, "__name__", "jit"), lambda *arguments: _pure(fun, *arguments))

    @functools.wraps(fun, updated=())
    def compiled(*positional: Any, **named: Any) -> Any:
        args, kwargs, count = list(positional), dict(named), len(positional)
        static = [_take_static(args, i) for i in sorted({i % count for i in numbers if -count <= i < count})]
        static += [_take_static(kwargs, name) for name in names if name in kwargs]
        leaves, structure = _flatten((args, kwargs))
        if Masked in map(type, leaves):  # It would lose its mask at the border, and the call is being traced anyway.
            return fun(*positional, **named)
        others = [x.item() if type(x) in _AS_PYTHON else x for x in leaves if type(x) is not Array]
        packing = Packing(fixed=not is_eager())
        number = _NUMBER if len(others) < len(leaves) else _OTHER
        described = [
            packing.describe(x) if type(x) is Array else number if _is_coefficient(x) else _OTHER for x in leaves
        ]
        bases, starts = packing.bases, tuple(packing.starts)
        call = _Call(structure, tuple(described), tuple(map(is_scalar, bases)), tuple(static))
        in_one_transfer = np.array(starts, int32) if starts and is_eager() else starts
        return _unpack_result(program(call, [*bases, *others, in_one_transfer]), bases, leaves)

    return compiled
