"""Numerical kernels as people write them, with `xp.loop` for `for`, agree with NumPy and SciPy in float64."""

import jax
import numpy as np
import pytest
import scipy.linalg
from scipy.sparse import csgraph

import apitensor as xp
from tests.array.programs import PYTHON

N = 9
RANDOM = np.random.default_rng(0).uniform(1, 2, (N, N))
DEFINITE = RANDOM @ RANDOM.T + N * np.eye(N)

pytestmark = pytest.mark.usefixtures("x64")


def test_lu_with_pivoting():
    @xp.jit
    def lu(a):
        rows = xp.arange(len(a))

        @xp.loop(0, len(a))
        def _(k):
            pivot = xp.argmax(xp.where(rows >= k, abs(a[:, k]), 0))

            @xp.when(pivot != k)
            def _():
                a[[k, pivot]] = a[[pivot, k]]

            later = rows > k
            a[later, k] /= a[k, k]
            a[later] -= a[later, k][:, None] * (a[k] * later)

    lu(a := xp.asarray(RANDOM))
    np.testing.assert_allclose(a, scipy.linalg.lu_factor(RANDOM)[0], atol=1e-12)


def test_cholesky():
    @xp.jit
    def cholesky(a):
        n = a.shape[0]

        @xp.loop(0, n)
        def _(i):
            @xp.loop(0, i)
            def _(j):
                before = xp.arange(n) < j
                a[i, j] -= xp.sum(a[i, before] * a[j, before])
                a[i, j] /= a[j, j]

            a[i, i] = xp.sqrt(a[i, i] - (a[i, xp.arange(n) < i] ** 2).sum())

    cholesky(a := xp.asarray(DEFINITE))
    np.testing.assert_allclose(np.tril(a), np.linalg.cholesky(DEFINITE))


def test_floyd_warshall():
    @xp.jit
    def shorten(path):
        @xp.loop(0, path.shape[0])
        def _(k):
            path[:] = xp.minimum(path[:], xp.add.outer(path[:, k], path[k, :]))

    lengths = RANDOM**8 * (1 - np.eye(N))
    shorten(path := xp.asarray(lengths))
    np.testing.assert_allclose(path, csgraph.floyd_warshall(lengths))


def test_conjugate_gradients():
    @xp.jit
    def solve(a, b, tolerance):
        x, r, p = xp.zeros_like(b), b.copy(), b.copy()
        residual = r @ r

        @xp.loop_while(lambda: xp.sqrt(residual) > tolerance)
        def _():
            nonlocal x, r
            alpha = residual / (p @ a @ p)
            x += alpha * p
            r -= alpha * (a @ p)
            p[:] = r + (r @ r) / residual * p
            residual[...] = r @ r

        return x

    actual = solve(xp.asarray(DEFINITE), xp.asarray(RANDOM[0]), 1e-12)
    np.testing.assert_allclose(actual, np.linalg.solve(DEFINITE, RANDOM[0]))


def mandelbrot(np, flow, x, y):
    c = 1.5 * (x - 2) + (y - 1.5) * 2j
    z, counts = np.zeros(c.shape, dtype=np.complex128), np.zeros(c.shape, dtype=np.int64)

    @flow.loop(0, 20)
    def _(n):
        inside = np.less(abs(z), 2.0)
        counts[inside] = n
        z[inside] = z[inside] ** 2 + c[inside]

    counts[counts == 19] = 0
    return z, counts


def n_body(np, flow, position, velocity, dt=0.01):
    position, velocity, energy = position[:, :3], velocity[:, 3:6], np.zeros(5)

    @flow.loop(0, 5)
    def _(step):
        apart = position[None] - position[:, None]
        squares = np.sum(apart**2, axis=-1)
        inverse = squares.copy()
        inverse[squares > 0] = squares[squares > 0] ** (-1.5)
        velocity[:] += dt * np.sum(apart * inverse[..., None], axis=1)
        position[:] += velocity * dt
        energy[step] = 0.5 * np.sum(velocity**2) - np.sum(1.0 / np.sqrt(squares[squares > 0])) / 2

    return energy


def gauss_seidel(np, flow, u, f):
    @flow.loop(1, len(u) - 1)
    def _(i):
        u[i, 1:-1] += u[i - 1, :-2] + u[i + 1, 2:] - f[i, 1:-1]

        @flow.loop(len(u) - 2, 0, -1)
        def _(j):
            u[i, j] += u[i, j + 1]
            u[i, j] /= 5.0

    return ()


@pytest.mark.parametrize("program", [mandelbrot, n_body, gauss_seidel])
def test_a_program_does_what_it_does_on_numpy(program):
    expected = [RANDOM.copy(), RANDOM.T.copy()]
    actual = list(map(xp.asarray, expected))
    actual.append(xp.jit(program, static_argnums=(0, 1))(xp, xp, *actual))
    expected.append(program(np, PYTHON, *expected))
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, strict=True)
