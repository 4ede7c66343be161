"""Data types: their names, kinds, defaults and promotion."""

import builtins
import functools
import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

DType: TypeAlias = np.dtype
DTypeLike: TypeAlias = jax.typing.DTypeLike
Scalar: TypeAlias = bool | int | float | complex

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
bfloat16: DType = np.dtype(jnp.bfloat16)
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")

# JAX narrows these unless its x64 flag is on.
WIDE = frozenset({int64, uint64, float64, complex128})
HALF = frozenset({float16, bfloat16})

SIGNED = (int8, int16, int32, int64)
UNSIGNED = (uint8, uint16, uint32, uint64)
REAL_FLOATING = (bfloat16, float16, float32, float64)
COMPLEX_FLOATING = (complex64, complex128)
KINDS: dict[str, tuple[DType, ...]] = {
    "bool": (bool_,),
    "signed integer": SIGNED,
    "unsigned integer": UNSIGNED,
    "integral": SIGNED + UNSIGNED,
    "real floating": REAL_FLOATING,
    "complex floating": COMPLEX_FLOATING,
    "numeric": SIGNED + UNSIGNED + REAL_FLOATING + COMPLEX_FLOATING,
}
NARROW = frozenset({bool_, *KINDS["numeric"]}) - WIDE

# A value of one rank can be held by any higher rank, and by no lower one.
BOOLEAN, INTEGER, REAL, COMPLEX = range(4)

# NumPy's int64 and float64 scalars are what `np.prod(shape)` and `np.sqrt(width)` return, so they count as numbers.
SCALAR_RANKS: dict[type, int] = {
    bool: BOOLEAN,
    int: INTEGER,
    np.int64: INTEGER,
    float: REAL,
    np.float64: REAL,
    complex: COMPLEX,
    np.complex128: COMPLEX,
}
_NUMPY_ONLY = "gGm"  # long doubles and time spans
_NARROW_DEFAULTS = (bool_, int32, float32, complex64)
_WIDE_DEFAULTS = (bool_, int64, float64, complex128)


def default_dtype(rank: int) -> DType:
    """The dtype that a Python number of this rank gets under the current x64 flag."""
    return (_WIDE_DEFAULTS if jax.enable_x64.value else _NARROW_DEFAULTS)[rank]


def index_dtype() -> DType:
    """The dtype of the indices and counts that functions return."""
    return int64 if jax.enable_x64.value else int32


@functools.cache
def rank_of(dtype: DType) -> int:
    """Whether `dtype` is BOOLEAN, INTEGER, REAL or COMPLEX."""
    for rank, category in enumerate((np.bool_, jnp.integer, jnp.floating, jnp.complexfloating)):
        if jnp.issubdtype(dtype, category) and dtype.char not in _NUMPY_ONLY:
            return rank
    raise TypeError(f"dtype {dtype} is not supported; use a boolean, integer, real or complex dtype")


def as_dtype(function: str, dtype: Any, argument: str = "dtype") -> DType:
    """The dtype that the caller means, given as a dtype, a scalar type or a name."""
    if dtype is None or not isinstance(dtype, np.dtype | type | str):
        raise TypeError(f"{function}: {argument} is {dtype!r}; it must be a data type such as xp.float32")
    if isinstance(dtype, type) and dtype.__module__ == builtins.__name__ and dtype in SCALAR_RANKS:
        return default_dtype(SCALAR_RANKS[dtype])
    try:
        resolved = np.dtype(dtype)
        rank_of(resolved)
    except TypeError:
        raise TypeError(f"{function}: {argument} is {dtype!r}; it must be a data type such as xp.float32") from None
    return resolved


def dtype_or_default(function: str, dtype: DTypeLike | None) -> DType:
    """The dtype that the caller named, else the default real one."""
    return default_dtype(REAL) if dtype is None else as_dtype(function, dtype)


def working_dtype(dtype: DType) -> DType:
    """The dtype to compute in: float32 for 16-bit floats, which then round only once."""
    return float32 if dtype in HALF else dtype


def summed_dtype(dtype: DType) -> DType:
    """That of a sum or product: integers are widened to the default width."""
    if dtype.kind not in "biu" or dtype in WIDE:
        return dtype
    if dtype.kind == "u":
        return uint64 if jax.enable_x64.value else uint32
    return default_dtype(INTEGER)


def floating_dtype(dtype: DType) -> DType:
    """`dtype` if it is real or complex, else the float that JAX turns it into."""
    if rank_of(dtype) >= REAL:
        return dtype
    return float64 if dtype in WIDE else float32


@functools.cache
def promote_types(first: DType, second: DType) -> DType:
    """Promotion by JAX's lattice, which extends the standard's, whatever the x64 flag."""
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        return np.dtype(jnp.promote_types(first, second))


def promote_with_scalar(dtype: DType, rank: int) -> DType:
    """The dtype of an operation between an array of `dtype` and a Python number of `rank`."""
    own_rank = rank_of(dtype)
    if rank <= own_rank:
        return dtype
    if own_rank == REAL:
        return promote_types(dtype, complex64)
    return _WIDE_DEFAULTS[rank] if dtype in WIDE else default_dtype(rank)


def common_dtype(*operands: Any) -> DType:
    """The dtype that dtypes, JAX or NumPy arrays and Python numbers promote to."""
    dtype, scalar_rank = None, BOOLEAN
    for operand in operands:
        if type(operand) in SCALAR_RANKS:
            scalar_rank = max(scalar_rank, SCALAR_RANKS[type(operand)])
        elif getattr(operand, "weak_type", False):  # a Python number that went through `jit`
            scalar_rank = max(scalar_rank, rank_of(operand.dtype))
        else:
            own = operand if isinstance(operand, np.dtype) else operand.dtype
            dtype = own if dtype is None or dtype == own else promote_types(dtype, own)
    return default_dtype(scalar_rank) if dtype is None else promote_with_scalar(dtype, scalar_rank)


@functools.cache
def exact_range(dtype: DType) -> tuple[float, float]:
    """The least and the greatest number that `dtype` takes without overflow."""
    if rank_of(dtype) == BOOLEAN:
        return -math.inf, math.inf
    if rank_of(dtype) == INTEGER:
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    return float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)


def check_fits(function: str, value: float, dtype: DType) -> None:
    """Raise if the integer dtype cannot hold `value`."""
    low, high = exact_range(dtype)
    if not low <= value <= high:
        raise OverflowError(f"{function}: {value} does not fit {dtype}, which holds {low} to {high}; use a wider dtype")


def scalar_as(function: str, value: Any, dtype: DType) -> np.ndarray:
    """A Python number as a 0-d host array. An integer dtype must hold it; a float rounds, to infinity if need be."""
    low, high = exact_range(dtype)
    if not isinstance(value, complex) and low <= value <= high:
        return np.asarray(float(value) if dtype is bfloat16 else value, dtype)
    if rank_of(dtype) == INTEGER:
        check_fits(function, value, dtype)
    with np.errstate(over="ignore"):
        return np.asarray(value if isinstance(value, complex) else float(value)).astype(dtype)


def check_same_kind(function: str, source: DType, target: DType) -> None:
    """Raise if storing `source` in `target` would drop a fraction, an imaginary part or all but truth."""
    if rank_of(source) > rank_of(target):
        raise TypeError(
            f"{function}: a value of dtype {source} cannot be stored as {target} without changing kind; "
            f"convert it first with xp.astype(value, xp.{target})"
        )


def missing_value(dtype: DType) -> Any:
    """What stands for an element that cannot be given, as in JAX's own gathers: NaN where the dtype has it."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.asarray(np.nan, dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        return np.asarray(jnp.iinfo(dtype).min or jnp.iinfo(dtype).max, dtype)
    return np.True_
