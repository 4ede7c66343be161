"""NumPy's `linalg`: the standard's functions with NumPy's further arguments, and the ones that only NumPy has."""

import math
from typing import Any, Literal

import jax.numpy as jnp

from apitensor._array.arguments.checks import Axes, as_axes, check_choice, resolve_axes
from apitensor._array.eager.dispatch import apply_promoted
from apitensor._numpy.lists import listed_as_array, listed_as_arrays
from apitensor._numpy.products import matmul, vecdot
from apitensor._numpy.table import matrix_transpose, tensordot
from apitensor._numpy.wrapping import Data, Floating, Out, from_jax, is_known, on_arrays, stored, taking_lists
from apitensor._standard import decompositions, linalg
from apitensor._standard.decompositions import EigResult
from apitensor._standard.elementwise import conj, greater, isnan, logical_and
from apitensor._standard.manipulation import expand_dims, moveaxis
from apitensor._standard.searching import count_nonzero, where

__all__ = [
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "tensorinv",
    "tensorsolve",
    "trace",
    "vecdot",
    "vector_norm",
]

_MODULE = "apitensor.linalg"

cholesky = taking_lists(decompositions.cholesky, 1, _MODULE)
cross = taking_lists(linalg.cross, 2, _MODULE)
det = taking_lists(decompositions.det, 1, _MODULE)
diagonal = taking_lists(linalg.diagonal, 1, _MODULE)
eig = taking_lists(decompositions.eig, 1, _MODULE)
eigvals = taking_lists(decompositions.eigvals, 1, _MODULE)
inv = taking_lists(decompositions.inv, 1, _MODULE)
matrix_norm = taking_lists(linalg.matrix_norm, 1, _MODULE)
matrix_power = taking_lists(decompositions.matrix_power, 1, _MODULE)
outer = taking_lists(linalg.outer, 2, _MODULE)
slogdet = taking_lists(decompositions.slogdet, 1, _MODULE)
solve = taking_lists(decompositions.solve, 2, _MODULE)
svdvals = taking_lists(decompositions.svdvals, 1, _MODULE)
trace = taking_lists(linalg.trace, 1, _MODULE)
vector_norm = taking_lists(linalg.vector_norm, 1, _MODULE)

tensorinv = from_jax(jnp.linalg.tensorinv, a=Floating, ind=2)
tensorsolve = from_jax(jnp.linalg.tensorsolve, a=Floating, b=Floating, axes=None)
_lstsq = from_jax(jnp.linalg.lstsq, a=Floating, b=Floating, rcond=(Data, None))


def _by_triangle(function: str, x: Any, UPLO: str) -> Any:
    """The matrix whose lower triangle stands for the one named."""
    check_choice(function, "UPLO", UPLO, ("L", "U", "l", "u"))
    return listed_as_array(x) if UPLO in "Ll" else conj(matrix_transpose(x))


def eigh(x: Data, /, UPLO: str = "L") -> EigResult:
    """The ascending eigenvalues of a Hermitian matrix, and its eigenvectors as columns, from one triangle.

    Both triangles share the gradient, as they do for `eigvalsh` and `cholesky`.
    """
    return decompositions.eigh(_by_triangle("eigh", x, UPLO))


def eigvalsh(x: Data, /, UPLO: str = "L") -> Any:
    """The ascending eigenvalues of a Hermitian matrix, from its lower or upper triangle."""
    return decompositions.eigvalsh(_by_triangle("eigvalsh", x, UPLO))


def qr(x: Data, /, mode: Literal["reduced", "complete", "r"] = "reduced") -> Any:
    """Q with orthonormal columns and upper triangular R. ``"complete"`` makes Q square, and ``"r"`` gives just R."""
    x = listed_as_array(x)
    return decompositions.qr(x).R if mode == "r" else decompositions.qr(x, mode=mode)


def svd(x: Data, /, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    """U, the descending singular values S, and Vh, with ``(U * S) @ Vh == x``. `full_matrices` squares U and Vh."""
    return decompositions.svd(listed_as_array(x), full_matrices=full_matrices) if compute_uv else svdvals(x)


def _check_one_tolerance(function: str, name: str, tolerance: Any, rtol: Any) -> None:
    if tolerance is not None and rtol is not None:
        raise ValueError(f"{function}: both {name} and rtol are given; give at most one")


def matrix_rank(x: Data, /, tol: Data = None, hermitian: bool = False, *, rtol: Data = None) -> Any:
    """How many singular values exceed `tol`, or `rtol` times the largest."""
    _check_one_tolerance("matrix_rank", "tol", tol, rtol)
    x, tol, rtol = listed_as_arrays(x, tol, rtol)
    if getattr(x, "ndim", 0) < 2:
        x = expand_dims(x, tuple(range(2 - getattr(x, "ndim", 0))))
    if tol is None:
        return decompositions.matrix_rank(x, rtol=rtol)
    return count_nonzero(greater(svdvals(x), expand_dims(tol, -1) if getattr(tol, "ndim", 0) else tol), -1)


def pinv(x: Data, /, rcond: Data = None, hermitian: bool = False, *, rtol: Data = None) -> Any:
    """The pseudo-inverse, with singular values up to `rtol` (or `rcond`) times the largest taken as 0."""
    _check_one_tolerance("pinv", "rcond", rcond, rtol)
    x, rtol = listed_as_arrays(x, rtol if rcond is None else rcond)
    return decompositions.pinv(x, rtol=rtol)


def norm(x: Data, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Any:
    """`vector_norm` along one axis, or `matrix_norm` over two. By default, the Euclidean norm of all elements."""
    x, axes = listed_as_array(x), as_axes("norm", axis)
    if ord is None and (axes is None or len(axes) <= 2):
        return linalg.vector_norm(x, axis=axes, keepdims=keepdims)
    axes = resolve_axes("norm", axes, getattr(x, "ndim", 0))
    if len(axes) == 1:
        return linalg.vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ValueError(f"norm: the norm would run over axes {axes}; it must be one axis, or two for matrices")
    result = linalg.matrix_norm(moveaxis(x, axes, (-2, -1)), ord="fro" if ord == "f" else ord)
    return expand_dims(result, axes) if keepdims else result


@on_arrays
def cond(x: Data, p: Any = None) -> Any:
    """The condition number in the norm `p`, by default the 2-norm. That of a singular matrix is infinite."""
    if p in (None, 2, -2):
        values: Any = svdvals(x)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:
        ratio = norm(x, p, (-2, -1)) * norm(inv(x), p, (-2, -1))
    return where(logical_and(isnan(ratio), ~isnan(x).any((-2, -1))), math.inf, ratio)


@on_arrays
def lstsq(a: Data, b: Data, rcond: Data = None) -> Any:
    """The least-squares solution of ``a @ x == b``, its squared residuals, and the rank and singular values of `a`.

    The residuals are empty unless `a` is tall, and if it is known to lack full rank.
    """
    x, residuals, rank, values = _lstsq(a, b, rcond)
    is_empty = a.shape[0] <= a.shape[1] or is_known(rank < a.shape[1])
    return x, residuals.reshape(-1)[: 0 if is_empty else None], rank.astype("int32"), values


def _multi_dot(*arrays: Any) -> Any:
    return jnp.linalg.multi_dot(arrays)


def multi_dot(arrays: Data, *, out: Out = None) -> Any:
    """The product of two or more matrices, in the order that takes least work."""
    return stored("multi_dot", apply_promoted(_multi_dot, *listed_as_arrays(*arrays)), out)
