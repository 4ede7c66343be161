"""Random programs of views of views, writes, operators, masks, overlapping copies and exports agree with NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import apitensor as xp
from apitensor._array import expressions, ownership
from tests.array.programs import DATA, nested_program, random_program, run
from tests.sharding.support import mesh_for, with_several_devices


def assert_all_equal(actual, expected, program):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(ours), theirs, strict=True, err_msg="\n".join(program))


def cases(first, flat, nested):
    """Seeds for so many programs of each kind. The nested ones have `xp.jit`, loops, branches and masks."""
    kinds = [random_program] * flat + [nested_program] * nested
    return pytest.mark.parametrize(("seed", "make"), list(enumerate(kinds, first)))


@cases(0, 10, 4)
def test_eagerly(seed, make, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(ownership, "SMALLEST_OWNED", 0)  # so that writes reuse the buffer
    program, exports = make(seed, 24), itertools.cycle([jnp.asarray, np.asarray, jax.dlpack.from_dlpack])
    actual = run(program, xp, xp.asarray(DATA), export=lambda x: next(exports)(x))
    assert_all_equal(actual, run(program, np, DATA.copy()), program)


@cases(100, 16, 2)
def test_under_jit_with_concrete_or_traced_positions(seed, make):
    program = make(seed, 24)
    compiled = jax.jit(lambda x, zero: run(program, xp, x, zero, jnp.asarray))
    assert_all_equal(compiled(xp.asarray(DATA), 0 if seed % 2 else None), run(program, np, DATA.copy()), program)


@cases(600, 1, 3)
def test_under_xp_jit_the_caller_sees_every_write(seed, make, monkeypatch):
    monkeypatch.setattr(ownership, "SMALLEST_OWNED", 0)
    monkeypatch.setattr(expressions, "FEWEST_ELEMENTS", 2)
    program, x = make(seed, 20), xp.asarray(DATA)
    before, row = np.asarray(x), x[1]
    actual = xp.jit(lambda x, zero: run(program, xp, x, zero, jnp.asarray))(x, 0 if seed % 2 else None)
    expected = run(program, np, DATA.copy())
    assert actual[0] is x
    assert_all_equal([*actual, row, before], [*expected, expected[0][1], DATA], program)
    for arrays in (actual, expected):  # What came back aliases as in NumPy.
        arrays[0][...] += 1
    assert_all_equal(actual, expected, program)


@cases(200, 4, 2)
def test_under_vmap(seed, make):
    program, batch = make(seed, 20), np.stack([DATA, DATA[::-1] + 1])
    mapped = jax.jit(jax.vmap(lambda x, zero: run(program, xp, x, zero, jnp.asarray)))
    expected = map(np.stack, zip(*(run(program, np, x.copy()) for x in batch), strict=True))
    assert_all_equal(mapped(xp.asarray(batch), np.zeros(2, "int32") if seed % 2 else None), expected, program)


@cases(300, 4, 2)
def test_under_grad(seed, make):
    program = make(seed, 20, affine=True)

    def total(space, x, *options):
        results = run(program, space, x, *options)
        return sum(space.sum(y * (np.arange(y.size, dtype="float32").reshape(y.shape) % 5)) for y in results)

    # The program is affine, so a step of 1 gives the slope exactly.
    steps = np.eye(DATA.size).reshape(-1, *DATA.shape)
    expected = [total(np, step.copy()) - total(np, np.zeros(DATA.shape)) for step in steps]
    gradient = jax.jit(xp.grad(lambda x, zero: total(xp, x, zero, jnp.asarray)))(
        xp.asarray(DATA), 0 if seed % 2 else None
    )
    np.testing.assert_array_equal(np.asarray(gradient).ravel(), expected, err_msg="\n".join(program))


@cases(400, 4, 1)
def test_in_a_fori_loop(seed, make):
    program, expected = make(seed, 20), DATA.copy()
    for _ in range(2):
        run(program, np, expected)
    actual = lax.fori_loop(0, 2, lambda i, x: run(program, xp, x, 0 * i, jnp.asarray)[0], xp.asarray(DATA))
    assert_all_equal([actual], [expected], program)


@with_several_devices
@cases(500, 4, 2)
def test_on_a_sharded_base(seed, make):
    sharding = jax.NamedSharding(mesh_for("automatic"), jax.P("rows"))
    program, x = make(seed, 14), xp.asarray(DATA, device=sharding)

    def on_shards(x):
        return run(program, xp, x, export=jnp.asarray)

    actual = jax.jit(on_shards)(x) if seed % 2 else on_shards(x)
    assert_all_equal(actual, run(program, np, DATA.copy()), program)
    assert x.device == sharding
