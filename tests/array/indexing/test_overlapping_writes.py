"""A write reads its whole source first, even where the compiler sees one buffer in several shapes."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import apitensor as xp
from apitensor import slices

ROWS, COLUMNS = 12, 6
DATA = np.arange(ROWS * COLUMNS, dtype="int32")

# Each makes the matrix `x` from the vector `v`, with no copy in the compiled program.
MATRICES = [
    "m.reshape(v, (12, 6))",
    "m.reshape(v, (12, 6)) * 1",
    "m.reshape(v + 1, (12, 6)).copy()",
    "m.sum(m.reshape(v, (12, 6, 1)), axis=2, dtype=v.dtype)",
    "m.max(m.reshape(v, (12, 6, 1)), axis=2, keepdims=True)[:, :, 0]",
    "m.permute_dims(m.reshape(v, (12, 1, 6)), (1, 0, 2)).copy()[0]",
]


def _write(generator):
    count = generator.choice([2, 3, 5, 10, 11])
    start, origin = generator.sample(range(min(ROWS - count + 1, 4)), 2)
    flat = f"[{origin * COLUMNS}:{(origin + count) * COLUMNS}]"
    source = generator.choice(
        [
            *[f"x[{origin}:{origin + count}]"] * 3,
            f"x[{origin}:{origin + count}] * 2 + 1",
            f"m.flip(x[{origin}:{origin + count}], axis=0)",
            f"m.reshape(m.reshape(x, (-1,)){flat}, (-1, 6))",
            f"m.reshape(v{flat}, (-1, 6))",
            f"x[{start}] + 1",
            f"x[{start}, 0] + 1",
        ]
    )
    rows = f"{start}:{start + count}"
    key = generator.choice([rows, rows, rows, f"span({start}, {count})", f"np.arange({start}, {start + count})"])
    if key == rows and generator.random() < 0.4:
        return generator.choice([f"copy({source}, x[{rows}])", f"add(x[{rows}], {source}, x[{rows}])"])
    if generator.random() < 0.1:
        return generator.choice(["x[2::2] = x[:-2:2]", "x[:, 1:] = x[:, :-1]", "x[x[::-1, 0] // 6 % 12] = 7"])
    return f"x[{key}] {generator.choice(['=', '=', '+='])} read({source})"


def _random_program(seed):
    generator = random.Random(seed)
    writes = [_write(generator) for _ in range(generator.choice([1, 1, 2, 3]))]
    last = f"x = m.reshape(x, {generator.choice([-1, (12, 6)])})"
    return "\n".join([f"x = {generator.choice(MATRICES)}", *writes, last])


def _in_numpy(program, v):
    names = {"m": np, "np": np, "v": v.copy(), "read": np.copy, "span": lambda start, size: slice(start, start + size)}
    exec(program, names | {"copy": lambda a, out: np.copyto(out, np.copy(a)), "add": np.add}, names)
    return names["x"]


def _in_apitensor(program, v, zero):
    names = {
        "m": xp,
        "np": np,
        "v": v,
        "read": lambda x: x,
        "span": lambda start, size: slices.span(zero + start, size),
    }
    names |= {"copy": lambda a, out: slices.copy(a, out=out), "add": lambda a, b, out: slices.add(a, b, out=out)}
    exec(program, names)
    return names["x"]


def check(seed):
    program, given = _random_program(seed), (xp.asarray(DATA), 0)
    expected = _in_numpy(program, DATA)

    def run(v, zero):
        return _in_apitensor(program, v, zero)

    def twice(v, zero):
        return lax.fori_loop(zero, 2, lambda _, v: xp.reshape(run(v, zero), (-1,)), v)

    match seed % 5:
        case 0:
            actual = run(*given)
        case 1:
            actual = jax.jit(run)(*given)
        case 2:
            actual = jax.jit(run, donate_argnums=0)(*given)
        case 3:
            actual, expected = jax.jit(twice)(*given), _in_numpy(program, expected.ravel()).ravel()
        case 4:
            actual = jax.jit(jax.vmap(run, (0, None)))(given[0][None], 0)[0]
    np.testing.assert_array_equal(np.asarray(actual), expected, err_msg=program)


@pytest.mark.parametrize("first_seed", range(0, 100, 25))
def test_random_overlapping_writes_after_a_reshape_agree_with_numpy(first_seed):
    for seed in range(first_seed, first_seed + 25):
        check(seed)


def _shifted(v):
    x = xp.reshape(xp.asarray(v), (ROWS, COLUMNS))
    x[1:] = x[:-1]
    return jnp.asarray(x)


def test_a_tangent_is_shifted_as_its_value_is():
    v, expected = jnp.asarray(DATA, float), np.concatenate([DATA[:COLUMNS], DATA[:-COLUMNS]]).reshape(ROWS, COLUMNS)
    np.testing.assert_array_equal(jax.jit(lambda v: jax.jvp(_shifted, (v,), (2 * v,)))(v), [expected, 2 * expected])


def test_the_program_of_an_unrolled_stencil_grows_no_faster_than_its_steps():
    def operations(steps):
        def relax(u):
            for _ in range(steps):
                u[1:-1, 1:-1] += u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
                u[1:-1, 1:-1] *= 0.2
            return u

        return jax.jit(relax).lower(xp.ones((32, 32))).compile().as_text().count(" add(")

    assert 0 < operations(12) <= 3 * operations(6)
