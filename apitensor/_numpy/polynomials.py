"""Polynomials, as vectors of coefficients from the highest power down. Only concrete ones lose their leading zeros."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._array.arguments.checks import as_count
from apitensor._array.arguments.intake import is_tracer
from apitensor._array.dtypes import COMPLEX, rank_of, summed_dtype
from apitensor._formula.correct_rounding import divide
from apitensor._numpy.creation import zeros
from apitensor._numpy.manipulation import atleast_1d, trim_zeros
from apitensor._numpy.mathematics import convolve
from apitensor._numpy.wrapping import Data, Floating, Promoted, from_jax, is_known, on_arrays, one_program
from apitensor._standard.creation import arange, eye
from apitensor._standard.decompositions import eigvals
from apitensor._standard.manipulation import concat
from apitensor._standard.sorting import sort

_poly = from_jax(jnp.poly, seq_of_zeros=Floating)
_NEGLIGIBLE = 1e-8  # NumPy's, for the leading coefficients of a remainder


@one_program
def polyval(p: Promoted, x: Promoted) -> Any:
    """The value at each `x`, by Horner's rule."""
    start = jnp.zeros(np.broadcast_shapes(p.shape[1:], x.shape), x.dtype)
    return lax.scan(lambda value, term: (value * x + term, None), start, p, unroll=16)[0]


@on_arrays
def polyder(p: Data, m: int = 1) -> Any:
    """The `m`-th derivative."""
    for _ in range(as_count("polyder", "m", m)):
        p = p[:-1] * arange(len(p) - 1, 0, -1)
    return p


@on_arrays
def polyint(p: Data, m: int = 1, k: Data = None) -> Any:
    """The `m`-th antiderivative, with the constants `k`: one for all, or one for each step."""
    m, k = as_count("polyint", "m", m), zeros(1, dtype=bool) if k is None else atleast_1d(k)
    if len(k) != 1 and len(k) < m:
        raise ValueError(f"polyint: k holds {len(k)} constants; it must hold 1 or {m}")
    for step in range(m):
        p = concat((p * 1.0 / arange(len(p), 0, -1), k[step % len(k), None]))
    return p


def _trimmed(p: Any, negligible: float = 0) -> Any:
    if is_tracer(is_zero := abs(p[:-1]) <= negligible):
        return p
    return p[[*is_zero.tolist(), False].index(False) :]


@on_arrays
def polymul(a1: Data, a2: Data) -> Any:
    """The product."""
    return convolve(_trimmed(atleast_1d(a1)), _trimmed(atleast_1d(a2)))


@one_program
def _polydiv(u: Floating, v: Floating) -> Any:
    if len(u) < len(v):
        return jnp.zeros(1, u.dtype), u

    def step(rest: Any, following: Any) -> Any:
        rest = jnp.append(rest, following)
        return rest[1:] - (factor := divide(rest[0], v[0])) * v[1:], factor

    rest, quotient = lax.scan(step, u[: len(v) - 1], u[len(v) - 1 :])
    return quotient, rest if rest.size else jnp.zeros(1, u.dtype)


@on_arrays
def polydiv(u: Data, v: Data) -> Any:
    """The quotient and the remainder."""
    quotient, remainder = _polydiv(atleast_1d(u), atleast_1d(v))
    return quotient, _trimmed(remainder, _NEGLIGIBLE)


@on_arrays
def poly(seq_of_zeros: Data) -> Any:
    """The polynomial with these roots, or with a matrix's eigenvalues. It is real if they are known to be conjugate."""
    zeros = seq_of_zeros
    coefficients = _poly(zeros)
    is_real = rank_of(zeros.dtype) < COMPLEX or (
        zeros.ndim == 1 and is_known((sort(zeros) == sort(zeros.conj())).all())
    )
    return coefficients.real.copy() if is_real else coefficients


@on_arrays
def roots(p: Data) -> Any:
    """The roots, which are real if all are known to be. A traced `p` that starts with 0 gives NaN."""
    if (p := atleast_1d(p)).ndim != 1:
        raise ValueError(f"roots: p has shape {p.shape}; it must have one axis")
    inner = p = p * 1.0
    if not is_tracer(p == 0):
        inner = trim_zeros(p := trim_zeros(p, "f"))
    found = p[:0]
    if len(inner) > 1:
        companion = eye(len(inner) - 1, k=-1, dtype=p.dtype)
        companion[0] = -inner[1:] / inner[0]
        found = eigvals(companion)
        found = found.real if rank_of(p.dtype) < COMPLEX and is_known(~found.imag.any()) else found
    return concat((found, zeros(len(p) - len(inner), dtype=found.dtype)))


@one_program
def vander(x: Promoted, N: int | None = None, increasing: bool = False) -> Any:
    """The matrix with the first `N` powers of `x` as its columns. Narrow integers are widened."""
    return jnp.vander(x.astype(summed_dtype(x.dtype)), N, increasing)
