"""Traced arithmetic on large windows is stored by one slice operation, and gives what NumPy gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor._array import expressions
from benchmarks.inputs.numpy_programs import STENCILS, diffusion, shallow_water
from tests.support import kernels_in, lower_for_cuda


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(expressions, "FEWEST_ELEMENTS", 2)


def lowered(program, shape):
    def steps(*arrays):
        handles = list(map(xp.Array, arrays))
        xp.loop(0, 10)(lambda _: program(*handles))
        return handles

    return lower_for_cuda(steps, *[jax.ShapeDtypeStruct(shape, "float32")] * program.__code__.co_argcount)


@pytest.mark.parametrize("program", STENCILS)
def test_the_arithmetic_of_a_large_stencil_is_in_the_kernel(program):
    text = lowered(program, STENCILS[program][0])
    assert set(kernels_in(text)) == {"slices_apply"}
    assert "stablehlo.multiply %" not in "".join(x for x in text.splitlines() if "xf32>" in x)


@pytest.mark.parametrize("program", [diffusion, shallow_water])
def test_a_small_program_is_left_to_xla(program):
    assert kernels_in(lowered(program, (256, 256))) == []


@pytest.mark.usefixtures("any_size", "path")
@pytest.mark.parametrize("program", STENCILS)
def test_a_stencil_agrees_with_numpy(program):
    shape = {2: (5, 37), 3: (4, 5, 19)}[len(STENCILS[program][0])]
    expected = list(np.random.default_rng(0).normal(size=(program.__code__.co_argcount, *shape)))
    actual = [xp.asarray(x, dtype=xp.float32) for x in expected]
    xp.jit(lambda *arrays: xp.loop(0, 2)(lambda _: program(*arrays)))(*actual)
    program(*expected), program(*expected)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(
    "statement",
    [
        "x[1:-1] = (x[:-2] - x[2:]) / (1 + y[2:] ** 2) * dt",
        "x[1:] /= xp.sqrt(abs(-y[1:]) + dt * y[0]); y[::2] -= x[::-2] * x[1::2]",
        "t = y[1:] + y[:-1]; y[2] = 9; x[1:] = t",
        "t = y[1:] + y[:-1]; t[0] = 9; x[1:] = t; x[:-1] += 2 * t",
        "t = y[1:] * 2; u = t + 1; t += 5; x[1:] = u - t",
        "t = y[1:] * dt; s = xp.asarray(y[0]); u = t * s; s[...] = 3; x[1:] = u",
        "x[1:] = 1 / (y[1:] * -0.0); y[1:] = 1 / (y[1:] * 0.0)",
        "x[1:] = (y[1:] * 2 + y[:-1])[::-1] + xp.exp(y[1:])",
    ],
)
def test_a_statement_reads_what_numpy_reads(statement):
    def program(space, x, y, dt):
        with np.errstate(divide="ignore"):
            exec(statement, {"xp": space, "x": x, "y": y, "dt": dt})

    expected = [np.arange(1, 7, dtype="float32") ** n for n in (2, 1)]
    actual = list(map(xp.asarray, expected))
    xp.jit(program, static_argnums=0)(xp, *actual, 0.5)
    program(np, *expected, 0.5)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.usefixtures("any_size")
def test_a_stencil_can_be_mapped_and_differentiated():
    def total(u):
        u = xp.asarray(u).copy()
        u[0] = u[0]
        u[1:] = 3 * u[:-1] * u[1:]
        return jnp.asarray(u).sum()

    gradient = jax.jit(jax.vmap(jax.grad(total)))(jnp.array([[1.0, 2.0, 4.0]]))
    assert gradient.tolist() == [[7, 15, 6]]
