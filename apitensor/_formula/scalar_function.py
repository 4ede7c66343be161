"""A caller's elementwise function, checked and traced so that it can be a static parameter of a primitive."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxpr_as_fun
from jax.sharding import AbstractMesh

from apitensor._array.boundary import unwrap
from apitensor._array.dtypes import HALF, WIDE, working_dtype
from apitensor._array.staging import is_staged, is_transformed
from apitensor._formula.approximation import approximate_p, is_approximate
from apitensor._formula.calls import callee
from apitensor._formula.fingerprint import fingerprint
from apitensor._formula.literals import capturing_literals

_ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e bitcast_convert_type cbrt ceil
    clamp clz complex conj convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor
    ge gt igamma igammac imag integer_pow is_finite le le_to lgamma log log1p log2 logistic lt lt_to max min mul ne neg
    nextafter not one_minus_square or polygamma polynomial population_count pow real reduce_precision
    regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin
    sinh sqrt square stop_gradient sub tan tanh xor zeta apitensor_rounded""".split()  # noqa: SIM905
)
# Elementwise functions of jax.numpy whose bodies, a loop or an opaque call, do not show it.
_ELEMENTWISE_CALLS = frozenset({"gcd", "ldexp"})
_PROBE_SHAPE = (3, 3)  # Square, so that products and transposes trace, and are then refused by name.
_READING_BITS = frozenset({"bitcast_convert_type", "nextafter"})
_CACHED_TRACES = 512

Apply = Callable[[JaxprEqn, list[Any]], Any]

# Part of JAX's cache key, so that a jitted function is traced anew for each value.
_tracing = jax.make_user_context(default_value=False)
_unchanging: set[Callable[..., Any]] = set()


@dataclasses.dataclass(frozen=True)
class ScalarFunction:
    """A function of scalars. Two that compute the same are equal, and compile once."""

    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)
    identity: Hashable = dataclasses.field(repr=False)
    name: str

    def __call__(self, *arguments: jax.Array) -> jax.Array:
        """Apply it to each element. What it captured comes first, then arrays that broadcast together."""
        return self.results(*arguments)[0]

    def results(self, *arguments: jax.Array) -> list[jax.Array]:
        """Like a call, for a function with any number of results."""
        count = len(self.jaxpr.constvars)
        function = jaxpr_as_fun(ClosedJaxpr(self.jaxpr, arguments[:count]))
        with self.at_full_width():
            converted = (x.astype(dtype) for x, dtype in zip(arguments[count:], self.argument_dtypes, strict=True))
            arrays = jnp.broadcast_arrays(*converted)
            for _ in arrays[0].shape:
                function = jax.vmap(function)
            return function(*arrays)

    def at_full_width(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which its 64-bit values, if it has any, are not narrowed."""
        wide = any(x.dtype in WIDE for equation in equations(self.jaxpr) for x in types_in(equation))
        return jax.enable_x64(wide or jax.enable_x64.value)

    @property
    def argument_dtypes(self) -> list[jnp.dtype]:
        return [x.aval.dtype for x in self.jaxpr.invars]  # type: ignore[attr-defined]

    @property
    def result_dtypes(self) -> list[jnp.dtype]:
        return [x.aval.dtype for x in self.jaxpr.outvars]  # type: ignore[attr-defined]

    @property
    def dtype(self) -> jnp.dtype:
        return self.result_dtypes[0]


def traced_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Promise that ``function`` reads nothing that changes, so that its traces may be kept."""
    _unchanging.add(function)
    return function


def is_tracing_elementwise() -> bool:
    """Whether the caller is part of a function that is being traced here, and so should give its bare formula."""
    return _tracing.value


def trace_scalars(function: Callable[..., Any], types: Sequence[Any], name: str, identity: Hashable) -> ScalarFunction:
    """Trace an elementwise function that ``identity`` determines. ``types`` holds dtypes or `jax.ShapeDtypeStruct`s."""
    traced = _trace(function, types, ())
    if traced.consts:  # A derivative's rule captured them, so no caller could pass them.
        traced = _trace(jax.jit(jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, jax.device_get(traced.consts)))), types, ())
    return ScalarFunction(traced.jaxpr, identity, name)


def _identified(function: Callable[..., Any], traced: ClosedJaxpr) -> tuple[ScalarFunction, tuple[jax.Array, ...]]:
    """``function`` by what its trace computes, and what that captured."""
    if _is_library_function(function):
        identity: Hashable = function, fingerprint(traced.jaxpr, with_derivatives=False)
    else:
        # A larger program compiles once whatever its numbers are, and gains from knowing them.
        traced, with_derivatives = traced if is_staged() else capturing_literals(traced), is_transformed()
        with _tracing_scalars():
            identity = fingerprint(traced.jaxpr, with_derivatives=with_derivatives)
    name = getattr(function, "__name__", type(function).__name__)
    return ScalarFunction(traced.jaxpr, identity, name), tuple(traced.consts)


def trace_elementwise(
    function: Callable[..., Any], dtypes: Sequence[Any], role: str
) -> tuple[ScalarFunction, tuple[jax.Array, ...]]:
    """Trace ``function`` for arguments of ``dtypes``; also returns the scalars it captured. ``role`` starts errors.

    In eager code the Python numbers that it uses count as captured, so that new ones compile nothing.
    """
    return _identified(function, _trace_checked(function, dtypes, role, several_results=False))


def _trace_checked(
    function: Callable[..., Any], dtypes: Sequence[Any], role: str, several_results: bool
) -> ClosedJaxpr:
    if not callable(function):
        raise TypeError(f"{role} must be an elementwise function, not {function!r}")

    def checked(*arguments: jax.Array) -> Any:
        result = function(*arguments)
        is_several = several_results and isinstance(result, tuple | list) and len(result) > 1
        for x in result if is_several else [result]:
            if not jax.tree_util.all_leaves([unwrap(x)]):
                allowed = "one number for each element" + ", or a tuple of several" * several_results
                raise TypeError(f"{role} must give {allowed}, but it gives a {type(x).__name__}")
        return result

    # On a scalar a sum or a softmax does nothing that shows, so the check needs an array.
    try:
        probe = _trace(checked, dtypes, _PROBE_SHAPE).jaxpr
    except (TypeError, ValueError):
        # A captured array clashes with the probe's shape, which would mean nothing to the caller.
        _check_scalar_results(_trace(checked, dtypes, ()).jaxpr, role)
        raise
    if operation := _first_mixing_operation(probe, set(probe.invars)):
        raise TypeError(f"{role} must be elementwise, but it uses {operation}")
    traced = _trace(function, dtypes, ())
    _check_scalar_results(traced.jaxpr, role)
    return traced


def _check_scalar_results(jaxpr: Jaxpr, role: str) -> None:
    shapes = [x.aval.shape for x in jaxpr.outvars]  # type: ignore[attr-defined]
    if any(shapes):
        raise TypeError(
            f"{role} must give one number for each element, but for a scalar it gives shapes {shapes}; "
            "it may capture only scalars"
        ) from None


def trace_rounding_once(
    function: Callable[..., Any], types: tuple[jax.ShapeDtypeStruct, ...], role: str, *, several_results: bool = False
) -> tuple[ScalarFunction, tuple[jax.Array, ...], list[jnp.dtype]]:
    """Like `trace_elementwise`, with 16-bit floats computed in float32. Also gives the dtypes to round results to."""
    # A caller's function may read a variable that changes between calls, so only a library's is traced once.
    wide = jax.enable_x64.value or any(x.dtype in WIDE for x in types)
    trace = _trace_rounding_once if _is_library_function(function) else _trace_rounding_once.__wrapped__
    return trace(function, types, role, several_results, wide)


def _is_library_function(function: Any) -> bool:
    if type(function).__module__ == "apitensor._numpy.ufuncs":
        return True
    if inspect.isfunction(function) and str(function.__globals__.get("__name__")).startswith("apitensor."):
        return function.__closure__ is None or function in _unchanging
    name = getattr(function, "__name__", "")
    return any(function is vars(library).get(name, NotImplemented) for library in (jnp, jax.nn))


@functools.lru_cache(maxsize=_CACHED_TRACES)
def _trace_rounding_once(
    function: Callable[..., Any], types: tuple[jax.ShapeDtypeStruct, ...], role: str, several_results: bool, wide: bool
) -> tuple[ScalarFunction, tuple[jax.Array, ...], list[jnp.dtype]]:
    with jax.enable_x64(wide):
        traced = _trace_checked(function, types, role, several_results)
        dtypes = [x.dtype for x in traced.out_avals]  # type: ignore[attr-defined]
        # A copy has nothing to round, and the bits of a float32 are not those that the function asks for.
        if traced.jaxpr.eqns and any(x.dtype in HALF for x in types) and not _reads_half_bits(traced.jaxpr):
            traced = _trace(function, [x.update(dtype=working_dtype(x.dtype)) for x in types], ())
        return *_identified(function, traced), dtypes


def without_mesh() -> Any:
    """A context for tracing code that sees one device's data. It keeps any stand-in for the GPU."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device))


@contextlib.contextmanager
def _tracing_scalars() -> Iterator[None]:
    with _tracing(True), jax.disable_jit(False), without_mesh():
        yield


def _trace(function: Callable[..., Any], types: Sequence[Any], shape: tuple[int, ...]) -> ClosedJaxpr:
    arguments = [
        x.update(shape=shape) if isinstance(x, jax.ShapeDtypeStruct) else jax.ShapeDtypeStruct(shape, x) for x in types
    ]
    with _tracing_scalars():
        return jax.make_jaxpr(lambda *arguments: unwrap(function(*arguments)))(*arguments)


def _reads_half_bits(jaxpr: Jaxpr) -> bool:
    return any(x.primitive.name in _READING_BITS and types_in(x)[0].dtype in HALF for x in equations(jaxpr))


def types_in(equation: JaxprEqn) -> list[Any]:
    """The shapes and dtypes of the operands, then of the results."""
    return [x.aval for x in (*equation.invars, *equation.outvars)]


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every operation, with calls replaced by their bodies."""
    for equation in jaxpr.eqns:
        if body := callee(equation):
            yield from equations(body.jaxpr)
        elif equation.primitive is not approximate_p:
            yield equation


def replay(jaxpr: Jaxpr, arguments: Sequence[Any], apply: Apply, approximate: Apply | None = None) -> list[Any]:
    """The results, with ``apply(equation, operands)`` for each of the `equations`. Captured values come first.

    ``approximate`` takes its place within `approximately`.
    """
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), arguments, strict=True))

    def read(x: Any) -> Any:
        return values[x] if isinstance(x, Var) else x.val

    for equation in jaxpr.eqns:
        operands, body = [read(x) for x in equation.invars], callee(equation)
        if equation.primitive is approximate_p:
            results = operands
        elif body is None:
            results = jax.tree.leaves(apply(equation, operands))
        else:
            # What a jitted helper captured, on the host, since a kernel may close over no JAX array.
            constants = jax.device_get(body.consts)
            inner = approximate if approximate and is_approximate(body.jaxpr) else apply
            results = replay(body.jaxpr, [*constants, *operands], inner, approximate)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(x) for x in jaxpr.outvars]


def _first_mixing_operation(jaxpr: Jaxpr, varying: set[Var]) -> str | None:
    """The first operation that moves or combines the elements of the ``varying`` variables."""
    for equation in jaxpr.eqns:
        varies = [isinstance(x, Var) and x in varying for x in equation.invars]
        if not any(varies):
            continue
        varying.update(equation.outvars)
        if body := callee(equation):
            if equation.params.get("name") in _ELEMENTWISE_CALLS:
                continue
            inner = {x for x, flag in zip(body.jaxpr.invars, varies, strict=True) if flag}
            if operation := _first_mixing_operation(body.jaxpr, inner):
                return operation
        elif equation.primitive.name not in _ELEMENTWISE and equation.primitive is not approximate_p:
            return equation.primitive.name
    return None
