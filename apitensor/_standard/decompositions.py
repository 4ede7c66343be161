"""The part of the `linalg` extension that factorises matrices. Each function takes one matrix or a stack of them.

XLA cannot raise while it runs, so a singular or indefinite matrix gives infinities or NaN.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from apitensor._array.arguments.checks import as_int, check_choice, check_ndim
from apitensor._array.arguments.intake import as_operand, peek_array
from apitensor._array.array import Array
from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import REAL, DType, floating_dtype, index_dtype, rank_of, working_dtype
from apitensor._array.eager.dispatch import Operand, apply, apply_promoted
from apitensor._array.execution import Formula, name_of
from apitensor._standard.precision import rounded_once
from apitensor._standard.scaling import is_too_small, mended, times_power_of_two, with_rows_in_range

# JAX takes the determinants of these sizes from products of elements, and the others from logarithms.
_MULTIPLIED_OUT = (2, 3)


class EigResult(NamedTuple):
    eigenvalues: ArrayLike
    eigenvectors: ArrayLike


class QRResult(NamedTuple):
    Q: ArrayLike
    R: ArrayLike


class SlogdetResult(NamedTuple):
    sign: ArrayLike
    logabsdet: ArrayLike


class SVDResult(NamedTuple):
    U: ArrayLike
    S: ArrayLike
    Vh: ArrayLike


def _check_square(function: str, shape: tuple[int, ...]) -> None:
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise ValueError(f"{function}: the array has shape {shape}; its last two axes must form square matrices")


def on_matrices(formula: Callable[..., Any], *, square: bool = False) -> Formula:
    """`formula` for matrices of any dtype, computed in float32 or wider, and never in a GPU's TF32."""

    def checked(x: jax.Array, *others: jax.Array, **options: Any) -> Any:
        if square:
            _check_square(name_of(formula), x.shape)
        check_ndim(name_of(formula), "x", x.shape, 2)
        with jax.default_matmul_precision("highest"):
            return formula(x.astype(floating_dtype(x.dtype)), *others, **options)

    checked.__name__ = formula.__name__
    return rounded_once(checked)


_on_square_matrices = functools.partial(on_matrices, square=True)


@jax.custom_jvp
def _hermitian(x: jax.Array) -> jax.Array:
    """The matrix that the lower triangle of `x` stands for."""
    return jnp.where(jnp.tri(x.shape[-1], dtype=bool), x, x.mT.conj())


# Both triangles share the gradient, so that a step along it keeps a matrix Hermitian.
_hermitian.defjvps(lambda dx, result, x: (dx + dx.mT.conj()) / 2)


@_on_square_matrices
def _cholesky(x: jax.Array, *, upper: bool) -> jax.Array:
    lower = jnp.linalg.cholesky(_hermitian(x.mT if upper else x), symmetrize_input=False)
    return lower.mT if upper else lower


@_on_square_matrices
def _eigh(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.linalg.eigh(_hermitian(x), symmetrize_input=False)


@_on_square_matrices
def _eigvalsh(x: jax.Array) -> jax.Array:
    return jnp.linalg.eigvalsh(_hermitian(x), symmetrize_input=False)


@_on_square_matrices
def _det(x: jax.Array) -> jax.Array:
    def rescaled() -> jax.Array:
        rows, exponent = with_rows_in_range(x)
        third = exponent // 3
        return functools.reduce(times_power_of_two, (third, third, exponent - 2 * third), jnp.linalg.det(rows))

    result = jnp.linalg.det(x)
    if x.shape[-1] not in _MULTIPLIED_OUT:
        return result
    return mended(result, ~jnp.isfinite(result) | is_too_small(jnp.abs(result)), rescaled)


@_on_square_matrices
def _slogdet(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    if x.shape[-1] not in _MULTIPLIED_OUT:
        return jnp.linalg.slogdet(x)
    x, exponent = with_rows_in_range(x)
    sign, logarithm = jnp.linalg.slogdet(x)
    return sign, logarithm + exponent.astype(logarithm.dtype) * math.log(2)


_eig = _on_square_matrices(jnp.linalg.eig)
_eigvals = _on_square_matrices(jnp.linalg.eigvals)
_inv = _on_square_matrices(jnp.linalg.inv)
_qr = on_matrices(jnp.linalg.qr)
_svd = on_matrices(jnp.linalg.svd)
_svdvals = on_matrices(jnp.linalg.svdvals)
_floating_matrix_power = _on_square_matrices(jnp.linalg.matrix_power)


def cholesky(x: ArrayLike, /, *, upper: bool = False) -> ArrayLike:
    """The lower triangular L with ``L @ conj(L).mT == x``, or with `upper` its conjugate transpose.

    Only that triangle of `x` is read.
    """
    return apply(_cholesky, x, upper=bool(upper))


def det(x: ArrayLike, /) -> ArrayLike:
    """The determinant."""
    return apply(_det, x)


def eig(x: ArrayLike, /) -> EigResult:
    """The eigenvalues, and the right eigenvectors as columns; both are complex."""
    return EigResult(*apply(_eig, x))


def eigh(x: ArrayLike, /) -> EigResult:
    """The ascending eigenvalues of a Hermitian matrix, and its eigenvectors as columns, from its lower triangle."""
    return EigResult(*apply(_eigh, x))


def eigvals(x: ArrayLike, /) -> ArrayLike:
    """The eigenvalues, as complex numbers."""
    return apply(_eigvals, x)


def eigvalsh(x: ArrayLike, /) -> ArrayLike:
    """The ascending eigenvalues of a Hermitian matrix, from its lower triangle."""
    return apply(_eigvalsh, x)


def inv(x: ArrayLike, /) -> ArrayLike:
    """The inverse."""
    return apply(_inv, x)


def _matrix_power(x: jax.Array, *, n: int) -> jax.Array:
    _check_square("matrix_power", x.shape)
    if n >= 0 and rank_of(x.dtype) < REAL:
        return jnp.linalg.matrix_power(x, n)
    return _floating_matrix_power(x, n=n)


def matrix_power(x: ArrayLike, /, n: int) -> ArrayLike:
    """The product of `n` copies of `x`, or of its inverse if `n` is negative. As in NumPy, 1 gives `x` itself."""
    if (n := as_int("matrix_power", "n", n)) == 1 and type(x) is Array:
        _check_square("matrix_power", x.shape)
        return x
    return apply(_matrix_power, x, n=n)


def _tolerance(function: str, x: ArrayLike, rtol: Operand | None) -> Any:
    """`rtol` as an operand; by default the longer side times the precision that the decomposition has."""
    matrices = peek_array(function, x)
    limits = jnp.finfo(working_dtype(floating_dtype(matrices.dtype)))
    default = max(matrices.shape[-2:], default=0) * float(limits.eps)
    return as_operand(function, default if rtol is None else rtol, limits.dtype)


@on_matrices
def _matrix_rank(x: jax.Array, rtol: jax.Array, *, dtype: DType) -> jax.Array:
    values = jnp.linalg.svdvals(x)
    return jnp.sum(values > rtol[..., None] * values[..., :1], -1, dtype)


def matrix_rank(x: ArrayLike, /, *, rtol: float | ArrayLike | None = None) -> ArrayLike:
    """How many singular values exceed `rtol` times the largest."""
    return apply(_matrix_rank, x, _tolerance("matrix_rank", x, rtol), dtype=index_dtype())


@on_matrices
def _pinv(x: jax.Array, rtol: jax.Array) -> jax.Array:
    return jnp.linalg.pinv(x, rtol=rtol.astype(jnp.finfo(x.dtype).dtype))


def pinv(x: ArrayLike, /, *, rtol: float | ArrayLike | None = None) -> ArrayLike:
    """The pseudo-inverse, with singular values up to `rtol` times the largest taken as 0."""
    return apply(_pinv, x, _tolerance("pinv", x, rtol))


def qr(x: ArrayLike, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """Q with orthonormal columns and upper triangular R, with ``Q @ R == x``. ``"complete"`` makes Q square."""
    check_choice("qr", "mode", mode, ("reduced", "complete"))
    return QRResult(*apply(_qr, x, mode=mode))


def slogdet(x: ArrayLike, /) -> SlogdetResult:
    """The sign of the determinant and the logarithm of its magnitude, which does not overflow."""
    return SlogdetResult(*apply(_slogdet, x))


@on_matrices
def _solve(x1: jax.Array, x2: jax.Array) -> jax.Array:
    _check_square("solve", x1.shape)
    if x2.ndim == 0 or x2.shape[-min(x2.ndim, 2)] != x1.shape[-1]:
        raise ValueError(f"solve: x1 has shape {x1.shape} and x2 {x2.shape}; they need equally many rows")
    return jnp.linalg.solve(x1, x2)


def solve(x1: ArrayLike, x2: ArrayLike, /) -> ArrayLike:
    """The y with ``x1 @ y == x2``. `x2` is one vector if it has one axis, else matrices."""
    return apply_promoted(_solve, x1, x2)


def svd(x: ArrayLike, /, *, full_matrices: bool = True) -> SVDResult:
    """U, the descending singular values S, and Vh, with ``(U * S) @ Vh == x``. `full_matrices` squares U and Vh."""
    return SVDResult(*apply(_svd, x, full_matrices=bool(full_matrices)))


def svdvals(x: ArrayLike, /) -> ArrayLike:
    """The singular values, descending."""
    return apply(_svdvals, x)
