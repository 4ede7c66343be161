"""Quotients and roots have NumPy's bits, whatever XLA knows about the operands."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor import slices
from apitensor.ragged import Ragged
from tests.support import ON_GPU

SHAPE = (257, 1023) if ON_GPU else (37, 43)
FLOATS = [np.float32, np.float64]


def _in_place(m, a, b):
    a = a * 1
    a /= 41
    a[1:] /= b[1:]
    a[:, 3:] /= 7
    return a


# Each is a pattern that XLA rewrites. `m` is NumPy or apitensor.
PROGRAMS = {
    "arrays": lambda m, a, b: a / b,
    "number": lambda m, a, b: a / 41,
    "huge number": lambda m, a, b: (a + 3e6) * 2.0**100 / 2e38,
    "element": lambda m, a, b: a / b[0, 0],
    "row": lambda m, a, b: a / b[0],
    "column": lambda m, a, b: a / b[:, :1],
    "row by column": lambda m, a, b: a[0] / b[:, :1],
    "element by array": lambda m, a, b: a[0, 0] / b,
    "element by row": lambda m, a, b: m.broadcast_to(a[0, 0], a.shape) / b[0],
    "element by element": lambda m, a, b: m.broadcast_to(a[0, 0] * 0 + 41, a.shape) / (b[0, 0] * 0 + 41),
    "row by element": lambda m, a, b: m.broadcast_to(a[0], a.shape) / b[0, 0],
    "row by row": lambda m, a, b: m.broadcast_to(a[0], a.shape) / b[0],
    "row by number": lambda m, a, b: m.broadcast_to(a[0], a.shape) / 41,
    "number by array": lambda m, a, b: 41 / b,
    "filled": lambda m, a, b: m.full_like(a, 41) / m.full_like(b, 41),
    "counted": lambda m, a, b: m.arange(1000, dtype=a.dtype) * 41 / 41,
    "reciprocal": lambda m, a, b: m.reciprocal(b),
    "root": lambda m, a, b: m.sqrt(b),
    "by root": lambda m, a, b: a / m.sqrt(b),
    "one by root": lambda m, a, b: 1 / m.sqrt(b),
    "reciprocal of root": lambda m, a, b: m.reciprocal(m.sqrt(b)),
    "root of reciprocal": lambda m, a, b: m.sqrt(m.reciprocal(b)),
    "root squared": lambda m, a, b: m.sqrt(m.abs(a)) * m.sqrt(m.abs(a)),
    "twice": lambda m, a, b: a / b / b[::-1],
    "twice by numbers": lambda m, a, b: a / 41 / 7,
    "by quotient": lambda m, a, b: a / (b / b[::-1]),
    "then scaled": lambda m, a, b: a / 41 * 7,
    "floor": lambda m, a, b: m.floor(m.round(a) * 41 / 41),
    "floor_divide": lambda m, a, b: a // b,
    "floor_divide by number": lambda m, a, b: (a * 64) // 41,
    "remainder": lambda m, a, b: a % b,
    "remainder by number": lambda m, a, b: a % 0.1,
    "in place": _in_place,
    "mean": lambda m, a, b: m.mean(m.sign(a[:, :41]), axis=1),
}


def _operands(dtype):
    generator = np.random.default_rng(0)
    a, b = generator.uniform(1, 2, (2, *SHAPE)) * 2.0 ** generator.integers(-10, 20, (2, *SHAPE))
    return (a * generator.choice([-1, 1], SHAPE)).astype(dtype), b.astype(dtype)


def _assert_same(actual, expected, name=""):
    np.testing.assert_array_equal(np.asarray(actual), expected, err_msg=name, strict=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("known", ["eager", "nothing", "a", "b", "a and b"])
def test_programs_give_the_bits_that_numpy_gives(known, dtype):
    a, b = _operands(dtype)
    with jax.enable_x64(dtype == np.float64):
        constants = xp.asarray(a), xp.asarray(b)
        captured = [name in known.split() for name in "ab"]
        for name, program in PROGRAMS.items():

            def run(*given, program=program):
                return program(xp, *(c if flag else x for c, x, flag in zip(constants, given, captured, strict=True)))

            _assert_same((run if known == "eager" else jax.jit(run))(*constants), program(np, a, b), name)


def _every_kind_of_float(dtype):
    """All pairs of some special values, and random bits. A CPU flushes subnormal numbers, so only a GPU meets them."""
    limits = jnp.finfo(dtype)
    special = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1, 6, limits.max, limits.tiny], dtype)
    special = np.concatenate([special, np.arange(1, 200, dtype=f"u{limits.bits // 8}").view(dtype)])
    random = np.random.default_rng(1).integers(0, 256, (2, 8 * np.prod(SHAPE)), np.uint8).view(dtype)
    a, b = np.concatenate([np.reshape(np.meshgrid(special, special), (2, -1)), random], axis=1)
    with np.errstate(all="ignore"):
        wide = np.abs([a, b, a / b, 1 / b])
        kept = np.all((wide == 0) | ~(wide <= limits.tiny), axis=0) | ON_GPU
        return a[kept], b[kept], (a / b)[kept], np.reciprocal(b[kept]), np.sqrt(b[kept])


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_whole_range_is_right_in_functions_and_in_slice_operations(path, dtype):
    a, b, *expected = _every_kind_of_float(dtype)
    with jax.enable_x64(True):
        functions = xp.divide(a, b), xp.reciprocal(b), xp.sqrt(b)
        operations = slices.apply(jnp.divide, a, b), slices.apply(jnp.reciprocal, b), slices.apply(jnp.sqrt, b)
    for actual, right in zip((*functions, *operations), expected * 2, strict=True):
        _assert_same(actual, right)
        _assert_same(np.signbit(actual)[right == 0], np.signbit(right)[right == 0])


@pytest.mark.parametrize("m", [jnp, xp])
def test_a_slice_operation_rounds_each_step_of_its_function(path, m):
    a, b = _operands(np.float32)

    def function(m, a, b):
        return m.reciprocal(m.sqrt(b)) / 41 / (a / m.sqrt(b)) / 7

    def run(a, b):
        return slices.apply(lambda a, b: function(m, a, b), slices.view(a)[1:], b[0], out=slices.view(a)[:-1])

    for result in (run(jnp.asarray(a), jnp.asarray(b)), jax.jit(run)(a, b)):
        _assert_same(result[:-1], function(np, a[1:], b[0]))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_16_bit_results_are_the_nearest(dtype):
    x = np.arange(1, 4, jnp.finfo(dtype).eps, np.float64).astype(dtype)
    a, b, wide = xp.asarray(x), xp.asarray(x[::41, None]), x.astype(np.float64)
    results = jax.jit(lambda a, b: (a / b, a / 41, xp.reciprocal(a), xp.sqrt(a)))(a, b)
    for actual, exact in zip(results, (wide / wide[::41, None], wide / 41, 1 / wide, np.sqrt(wide)), strict=True):
        _assert_same(actual, exact.astype(dtype))


def test_integers_and_complex_numbers_are_divided_and_not_scaled():
    whole = np.arange(1000, dtype=np.float32)
    _assert_same(jax.jit(lambda x: x / 41)(xp.asarray(41 * whole, dtype=xp.int32)), whole)
    _assert_same(jax.jit(lambda x: x / 41)(xp.asarray(41j * whole)), 1j * whole)


def test_the_operators_of_ragged_round_correctly():
    a, b = _operands(np.float32)
    first, second = (Ragged.from_list([x[:5], x[5:]]) for x in (a, b))

    def run(first, second):
        return [r.values for r in (first / 41, 41 / first, first / b[0], first / second / second)]

    for results in (run(first, second), jax.jit(run)(first, second)):
        for actual, expected in zip(results, (a / 41, 41 / a, a / b[0], a / b / b), strict=True):
            _assert_same(actual, expected)


def test_rounding_holds_under_vmap_scan_and_derivatives():
    a, b = _operands(np.float32)

    def function(a, b):
        return xp.divide(xp.divide(a, 41), xp.sqrt(b))

    expected = a / 41 / np.sqrt(b[0])
    _assert_same(jax.jit(jax.vmap(function, (0, None)))(a, b[0]), expected)
    _assert_same(jax.jit(jax.vmap(function, (1, 0), 1))(a, b[0]), expected)
    _assert_same(jax.lax.map(lambda row: function(row, b[0]), a), expected)
    value, pull = jax.jit(lambda a, b: jax.vjp(function, a, b))(a, b)
    _assert_same(value, a / 41 / np.sqrt(b))
    np.testing.assert_allclose(pull(np.ones_like(a)), [1 / 41 / np.sqrt(b), -a / 82 / np.float64(b) ** 1.5], rtol=2e-6)
    np.testing.assert_allclose(jax.grad(jax.grad(lambda x: xp.reciprocal(xp.sqrt(x))))(4.0), 0.75 / 32, rtol=1e-6)


def test_a_quotient_is_linear_in_its_dividend():
    x = jnp.arange(3.0)
    (transposed,) = jax.linear_transpose(lambda x: xp.divide(x, jnp.array([[2.0], [4.0]])), x)(jnp.ones((2, 3)))
    assert transposed.tolist() == [0.75] * 3


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_shards_are_divided_where_they_are(axis_type):
    a, b = (x[:36] for x in _operands(np.float32))
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (axis_type,))):
        operands = jax.device_put(a, jax.P("rows")), jax.device_put(b[0], jax.P())

        def function(a, b):
            return xp.divide(xp.divide(a, xp.sqrt(b)), 41)

        for program in (function, jax.shard_map(function, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows"))):
            compiled = jax.jit(program).lower(*operands).compile()
            assert "all-" not in compiled.as_text()
            _assert_same(compiled(*operands), a / np.sqrt(b[0]) / 41)
            assert compiled(*operands).sharding.spec[0] == "rows"
