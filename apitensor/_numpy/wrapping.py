"""The ways to make one of NumPy's functions. Each keeps 64 bits, takes lists, and gives the kind of array that it got.

A parameter's annotation says whether it is an array, and what becomes of its dtype.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Concatenate, ParamSpec, TypeAlias, TypeVar, cast

import jax

from apitensor._array.arguments.intake import as_operand, is_tracer, promoted_dtype
from apitensor._array.array import Array, is_array
from apitensor._array.boundary import unwrap
from apitensor._array.dtypes import HALF, REAL, DType, float32, promote_with_scalar, working_dtype
from apitensor._array.eager.dispatch import apply
from apitensor._array.execution import named
from apitensor._array.masked import Masked, under_mask
from apitensor._numpy.lists import LISTS, as_arrays, holds_array, listed_as_arrays
from apitensor._standard.conversion import asarray

Data: TypeAlias = Annotated[Any, "an array, a number or a nested list"]
Promoted: TypeAlias = Annotated[Any, "Data, in the dtype that it and the others of its kind promote to"]
Floating: TypeAlias = Annotated[Any, "Promoted, and at least to a floating dtype"]
Out: TypeAlias = Array | None

_P = ParamSpec("_P")
_R = TypeVar("_R")
_KINDS = (Data, Promoted, Floating)


def check_changeable(function: str, argument: str, x: Any) -> None:
    if not isinstance(x, Array):
        raise TypeError(f"{function}: {argument} is of type {type(x).__name__}; only an Array can be changed")


def stored(function: str, result: Any, out: Out) -> Any:
    """`result`, or if there is an `out`, that array after `result` was written into it."""
    if out is None:
        return result
    check_changeable(function, "out", out)
    if out.shape != result.shape:
        raise ValueError(f"{function}: out has shape {out.shape}; it must have that of the result, {result.shape}")
    out[...] = result
    return out


def is_known(condition: Any) -> bool:
    """Whether a 0-d array is concrete and true. What is traced cannot be checked."""
    return not is_tracer(condition) and bool(condition)


def as_computed(result: Any) -> Any:
    """A new array, which with no axes is one of NumPy's scalars, as the result of a reduction is."""
    return result if result.ndim else result[()]


def like(result: Any, arguments: Any) -> Any:
    """A tree of `Array`s as it is if `arguments` hold one, and else as JAX arrays."""
    return result if holds_array(arguments) else jax.tree.map(unwrap, result, is_leaf=is_array)


def variant(template: Callable[Concatenate[str, _P], _R], name: str, doc: str | None) -> Callable[_P, _R]:
    """`template` with `name` as its first argument. Unlike a factory, it shows type checkers the other parameters."""

    def public(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return template(name, *args, **kwargs)

    public.__signature__ = _without_first(template)  # type: ignore[attr-defined]
    public.__module__ = template.__module__
    return named(public, name, doc)


@functools.cache
def _without_first(template: Callable[..., Any]) -> inspect.Signature:
    signature = inspect.signature(template)
    return signature.replace(parameters=list(signature.parameters.values())[1:])


def taking_lists(function: Callable[_P, _R], count: int | None = 1, module: str = "apitensor") -> Callable[_P, _R]:
    """One of the standard's functions, whose first `count` arguments, or all, may now be lists."""

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> _R:
        for x in args[:count]:
            if isinstance(x, LISTS):
                return function(*listed_as_arrays(*args[:count]), *args[count or len(args) :], **kwargs)
        return function(*args, **kwargs)

    public.__module__ = module  # where pickle finds it
    return public


def by_element(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For an elementwise function, which may then be given ``x[mask]`` for a traced mask."""

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        if Masked not in map(type, given := (*args, *kwargs.values())):
            return function(*args, **kwargs)
        count, call = len(args), cast(Callable[..., Any], function)
        return under_mask(lambda *x: call(*x[:count], **dict(zip(kwargs, x[count:], strict=True))), *given)

    return public


def _kinds(function: Callable[..., Any]) -> dict[str, Any]:
    return {name: kind for name, kind in function.__annotations__.items() if any(kind is one for one in _KINDS)}


def _binding(function: Callable[..., Any]) -> Callable[..., tuple[inspect.BoundArguments, list[str]]]:
    """From the arguments of a call to their parameters, and the names of those that got an array."""
    signature = functools.cache(lambda: inspect.signature(function))  # Finding them all would slow the import.
    kinds = _kinds(function)

    def bind(*args: Any, **kwargs: Any) -> tuple[inspect.BoundArguments, list[str]]:
        try:
            call = signature().bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{function.__name__}: {error}") from None
        call.apply_defaults()
        parameters = call.signature.parameters
        return call, [key for key in kinds if call.arguments[key] is not None or parameters[key].default is not None]

    return bind


def on_arrays(function: Callable[_P, Any]) -> Callable[_P, Any]:
    """For a function that is written with `Array`s, and so may check values, give views and choose its shape.

    It gets an `Array` for each `Data` that is not None. Its result is written into `out`, if it has that parameter.
    """
    name, bind = function.__name__, _binding(function)

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        call, names = bind(*args, **kwargs)
        given = call.arguments
        for key, x in zip(names, as_arrays(name, *map(given.get, names)), strict=True):
            given[key] = x if is_array(x) else asarray(x)
        return like(stored(name, function(*call.args, **call.kwargs), given.get("out")), (args, kwargs))

    return public


def _hashable(option: Any) -> Any:
    option = option.tolist() if hasattr(option, "ndim") and not isinstance(option, type) else option
    return tuple(map(_hashable, option)) if isinstance(option, LISTS) else option


def one_program(function: Callable[_P, Any]) -> Callable[_P, Any]:
    """For a function that is written with JAX arrays. It is compiled for its other arguments, but not for a number's.

    16-bit floats are computed in float32, and products never in a GPU's TF32. `out` is as for `on_arrays`.
    """
    name, kinds, bind = function.__name__.lstrip("_"), _kinds(function), _binding(function)

    def formula(*operands: jax.Array, names: tuple[str, ...], options: Any, dtype: DType | None) -> Any:
        given = dict(options)
        for key, x in zip(names, operands, strict=True):
            given[key] = x if dtype is None or kinds[key] is Data else x.astype(working_dtype(dtype))
        call = inspect.BoundArguments(inspect.signature(function), given)
        with jax.default_matmul_precision("highest"):
            result = function(*call.args, **call.kwargs)
        if dtype not in HALF:
            return result
        return jax.tree.map(lambda part: part.astype(dtype) if part.dtype == float32 else part, result)

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        call, names = bind(*args, **kwargs)
        given, out = call.arguments, call.arguments.pop("out", None)
        arrays = dict(zip(names, listed_as_arrays(*map(given.pop, names)), strict=True))
        common = None
        if promoted := [key for key in names if kinds[key] is not Data]:
            common = promoted_dtype(name, *map(arrays.get, promoted))
            common = promote_with_scalar(common, REAL) if kinds[promoted[0]] is Floating else common
            arrays |= {key: as_operand(name, arrays[key], working_dtype(common)) for key in promoted}
        options = tuple((key, _hashable(value)) for key, value in given.items())
        options += (("out", None),) if "out" in call.signature.parameters else ()
        operands = as_arrays(name, *arrays.values())
        result = apply(formula, *operands, names=tuple(names), options=options, dtype=common)
        return stored(name, result, out)

    formula.__name__ = name
    return public


def from_jax(function: Callable[..., Any], /, **parameters: Any) -> Callable[..., Any]:
    """A function of `jax.numpy` as `one_program`, with just the `parameters` that mean what they do in NumPy.

    Each is given by its default, or by an annotation, or by a pair of an annotation and a default.
    """

    def written(*args: Any) -> Any:
        return function(*args)

    listed = []
    for name, value in parameters.items():
        is_required = value is int or any(value is kind for kind in _KINDS)
        kind, default = (
            (value, inspect.Parameter.empty) if is_required else value if type(value) is tuple else (Any, value)
        )
        listed.append(
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=kind)
        )
    written.__name__ = written.__qualname__ = function.__name__
    written.__doc__ = f"NumPy's `{function.__name__}`."
    written.__annotations__ = {**{one.name: one.annotation for one in listed}, "return": Any}
    written.__signature__ = inspect.Signature(listed, return_annotation=Any)  # type: ignore[attr-defined]
    written.__module__ = "apitensor.linalg" if "linalg" in function.__module__ else "apitensor"  # for pickle
    return one_program(written)
