"""Which elements an operation reads and writes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from numpy.testing import assert_array_equal

import apitensor as xp
from apitensor import slices
from apitensor.slices import span, view
from tests.slices.reference import Span, call, expected, operation, random_problem, starts_of

A = np.array([[2, 3, 4], [6, 7, 8], [10, 11, 12], [14, 15, 16]], np.float32)
B = np.arange(1, 17, dtype=np.float32).reshape(4, 4)
ZEROS = np.zeros((4, 4), np.float32)


def zeros_with(index, values):
    result = ZEROS.copy()
    result[index] = values
    return result


def combine(a, b):
    return a - 2 * b


def test_the_reference_cases(path):
    a, b, c = view(A)[1:3, 1], view(B)[1:3, 3], view(ZEROS)[2:4, 0]
    assert_array_equal(slices.add(a, b, out=c), zeros_with(np.s_[2:4, 0], [15, 23]))
    assert_array_equal(slices.multiply(a, b, out=c), zeros_with(np.s_[2:4, 0], [56, 132]))
    assert_array_equal(slices.fill(view(ZEROS)[1:3, 1], 42), zeros_with(np.s_[1:3, 1], 42))
    assert_array_equal(slices.copy(a, out=view(ZEROS)[2:4, 3]), zeros_with(np.s_[2:4, 3], [7, 11]))
    assert_array_equal(slices.add(view(A[None])[0, 1:3, 1], b, out=c), zeros_with(np.s_[2:4, 0], [15, 23]))


def test_overlapping_windows_are_read_before_they_are_written(path):
    x = jnp.array([1, 2, 3, 4])
    assert slices.copy(view(x)[:-1], out=view(x)[1:]).tolist() == [1, 1, 2, 3]
    long = jnp.arange(5000)  # several blocks
    assert_array_equal(slices.copy(view(long)[::-1], out=long), np.arange(5000)[::-1])
    assert_array_equal(slices.add(long, view(long)[1], out=long), np.arange(1, 5001))


@pytest.mark.parametrize("seed", range(18))
def test_random_windows_agree_with_numpy(path, seed):
    problem = random_problem(seed)
    assert_array_equal(call(("eager", "fixed")[seed // 2 % 2], combine, *problem), expected(combine, *problem))


@pytest.mark.parametrize("seed", range(100, 112))
def test_random_traced_windows_skip_what_is_outside(path, seed):
    arrays, sources, target = random_problem(seed, stray=1)
    run, rng = jax.jit(operation(combine, sources, target)), np.random.default_rng(seed)

    def moved(window):
        def move(entry):
            if isinstance(entry, Span):
                return entry._replace(start=entry.start + int(rng.integers(-1, 2)))
            return entry + int(rng.integers(-1, 2)) if isinstance(entry, int) else entry

        return window and (window[0], tuple(map(move, window[1])))

    for _ in range(25):
        *read, written = map(moved, (*sources, target))
        assert_array_equal(run(arrays, starts_of([*read, written])), expected(combine, arrays, read, written))


@pytest.mark.parametrize(
    ("dtype", "pitch", "how"),
    [
        ("bfloat16", 2056, "fixed"),
        ("bfloat16", 2053, "fixed"),
        ("float32", 2056, "eager"),
        ("float32", 2053, "fixed"),
        ("int8", 4099, "fixed"),
    ],
)
def test_long_rows_of_any_alignment(path, dtype, pitch, how):
    rng, size = np.random.default_rng(0), pitch - 20
    arrays = [rng.integers(-30, 30, (11, width)).astype(jnp.dtype(dtype)) for width in (pitch, pitch, pitch + 3)]
    sources = [(1, (Span(2, 9), Span(20, size))), (2, (Span(2, 9), Span(23, size)))]
    problem = (arrays, sources, (0, (Span(1, 9), Span(3, size))))
    assert_array_equal(call(how, combine, *problem), expected(combine, *problem))


@pytest.mark.parametrize("has_out", [True, False])
def test_long_rows_at_every_traced_alignment_and_at_hostile_starts(path, has_out):
    arrays = list(np.random.default_rng(0).integers(-30, 30, (3, 5, 2051)).astype(np.float16))

    def windows(row, a, b, c):
        sources = [(1, (Span(row, 5), Span(a, 2040))), (2, (3, Span(b, 2040)))]
        return sources, (0, (slice(None), Span(c, 2040))) if has_out else None

    run = jax.jit(operation(combine, *windows(0, 0, 0, 0)))
    hostile = [-(2**31), -2041, -2039, -700, -1, 12, 700, 2050, 2051, 2**31 - 1]
    cases = [(0, a, 11 - a, 3 * a % 11) for a in range(12)]
    cases += [tuple(bad if place == k else 0 for k in range(4)) for bad in hostile for place in range(4)]
    for starts in cases:
        sources, target = windows(*starts)
        assert_array_equal(run(arrays, starts_of([*sources, target])), expected(combine, arrays, sources, target))


@pytest.mark.parametrize(("shape", "has_out"), [((2, 37, 1031), True), ((1, 69, 1060), False)])
def test_a_stencil_whose_tiles_overhang_its_rows_and_columns(path, shape, has_out):
    a, c = np.random.default_rng(0).integers(-99, 99, (2, *shape)).astype(np.float32)
    above, below, inner = np.s_[:, :-2, :-3], np.s_[:, 2:, 3:], np.s_[:, 1:-1, 1:-2]
    source, out = view(jnp.asarray(a)), view(jnp.asarray(c))[inner] if has_out else None
    result = slices.apply(lambda *x: combine(*x[:2]) * x[2], source[above], source[below], source[inner], out=out)
    c[inner] = combine(a[above], a[below]) * a[inner]
    assert_array_equal(result, c if has_out else c[inner])


def test_rank_eight_with_steps_and_broadcasting(path):
    x = np.arange(3**8, dtype=np.int32).reshape((3,) * 8)
    written, read = np.s_[::2, 1:, ::-2, :2, 1:, ::2, :2, :0:-1], np.s_[..., 1:, ::2, 2, :2, None, ::-2]
    result = x.copy()
    other = x[0, 0, 0][read]
    result[written] = x[written] * other
    assert_array_equal(slices.multiply(view(x)[written], view(x[0, 0, 0])[read], out=view(x)[written]), result)


def test_a_traced_start_is_never_shifted(path):
    def write(start):
        return slices.copy(jnp.array([1, 2]), out=view(jnp.zeros(4, int))[span(start, 2)])

    with pytest.raises(IndexError, match=r"span\(3, 2, step=1\) is out of range for axis 0, which has size 4"):
        write(3)
    assert jax.jit(write)(3).tolist() == [0, 0, 0, 1]
    assert jax.jit(write)(-1).tolist() == [2, 0, 0, 0]
    assert jax.jit(write)(np.uint32(2**32 - 1)).tolist() == [0, 0, 0, 0]
    assert jax.jit(write)(np.int8(1)).tolist() == [0, 1, 2, 0]
    with jax.enable_x64(True):
        assert jax.jit(write)(2**32 + 1).tolist() == [0, 0, 0, 0]


def test_a_read_outside_gives_the_fill_value(path):
    read = jax.jit(lambda x, start: slices.copy(view(x)[span(start, 3, -1)]))
    assert_array_equal(read(jnp.array([1.0, 2.0]), 2), [np.nan, 2, 1])
    assert read(jnp.array([1, 2]), 1).tolist() == [2, 1, -(2**31)]


def test_checkify_reports_a_skipped_element():
    checked = jax.jit(checkify.checkify(lambda start: slices.fill(view(jnp.zeros(4))[span(start, 2)], 1)))
    assert checked(2)[0].get() is None
    assert "fill: a traced start puts part of a window outside its array" in checked(3)[0].get()


def test_empty_and_zero_dimensional_windows(path):
    x = jnp.arange(3.0)
    assert slices.fill(view(x)[2:2], 9).tolist() == [0, 1, 2]
    assert slices.add(view(x)[span(3, 0)], 1).shape == (0,)
    assert slices.add(view(x)[1], view(x)[-1]).tolist() == 3
    assert slices.fill(xp.zeros(()), 7).tolist() == 7
    assert jax.jit(lambda i: slices.copy(view(jnp.zeros(0))[i], out=x))(0).tolist() == [0, 1, 2]
    assert jax.jit(lambda i: slices.copy(view(x)[i], out=jnp.ones(())))(3).tolist() == 1
