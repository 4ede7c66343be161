"""A write changes its array and nothing else, and costs the window."""

import copy
import logging
import operator
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor._array.eager import digits
from apitensor._array.ownership import SMALLEST_OWNED, peek_buffer

SIZE = SMALLEST_OWNED // 4
identity = jax.jit(lambda x: x)


def address(x):
    """Where the buffer is, found without the export that would make the next write copy."""
    return peek_buffer(x).unsafe_buffer_pointer()


def traced_closure(x):
    compiled = jax.jit(lambda ones: ones * x).lower(xp.ones(SIZE, dtype=xp.float32)).compile()
    return lambda: compiled(xp.ones(SIZE, dtype=xp.float32))


def residual(x):
    ones = xp.ones(SIZE, dtype=xp.float32)
    pullback = jax.vjp(lambda w: w * x, ones)[1]
    return lambda: pullback(ones)[0]


def without_jit(function):
    def run(x):
        with jax.disable_jit():
            return function(x)

    return run


def untouched_by(transform):
    """A read that runs while `transform` is at work on something else."""

    def run(x):
        taken = []
        transform(lambda other: taken.append(+x[...]) or other)(jnp.ones(1))
        return xp.asarray(jnp.asarray(taken[0]))

    return run


def written_into_another(x):
    other = xp.zeros_like(x)
    other[...] = x
    return other


# Each gives a new Array with the elements of x.
DERIVED = [
    lambda x: xp.asarray(x, copy=True),
    lambda x: xp.reshape(x, x.shape, copy=True),
    lambda x: xp.asarray(jnp.asarray(x)),
    lambda x: xp.astype(x, x.dtype),
    lambda x: xp.broadcast_to(x, x.shape).copy(),
    lambda x: x[...].copy(),
    lambda x: xp.asarray(jnp.asarray(x[...])),
    lambda x: x.to_device(jax.NamedSharding(jax.sharding.Mesh([x.device], "one"), jax.P())).to_device(x.device),
    lambda x: jax.tree.map(lambda leaf: leaf, x),
    *[xp.from_dlpack, operator.pos, copy.copy, copy.deepcopy, identity, written_into_another],
    *map(untouched_by, [jax.vmap, jax.jacrev, lambda f: jax.jit(jax.ensure_compile_time_eval()(f))]),
    *map(without_jit, [lambda x: x[...].copy(), lambda x: +xp.reshape(x, x.shape), operator.pos, written_into_another]),
    without_jit(xp.clip),
]
# Each gives an array of another kind with the elements of x, or a function that gives them later.
EXPORTS = [jnp.asarray, np.asarray, jax.dlpack.from_dlpack, residual]


@pytest.mark.parametrize("seed", range(12))
def test_no_write_reaches_anything_taken_earlier(seed):
    generator = random.Random(seed)
    first = np.arange(SIZE, dtype="float32")
    arrays, exports = [(xp.asarray(first), first.copy())], [(first, first.copy())]
    for _ in range(150):
        x, model = generator.choice(arrays[-3:])
        other, other_model = generator.choice(arrays)
        start, number, action = generator.randrange(SIZE - 8), generator.randrange(100), generator.randrange(10)
        if action < 2:
            arrays.append((generator.choice(DERIVED)(x), model.copy()))
        elif action < 4:
            exports.append((generator.choice(EXPORTS)(x), model.copy()))
        else:
            for target, source in ((x, other), (model, other_model)):
                if action == 4:
                    target[start] = number
                elif action == 5:
                    target[start : start + 8] = source[:8]
                elif action == 6:
                    target[source > number] = start
                elif action == 7:
                    target[[start, -1]] += 1
                elif action == 8:
                    target[...] = source
                else:
                    target -= source
    for held, model in arrays + exports:
        np.testing.assert_array_equal(np.asarray(held() if callable(held) else held), model, strict=True)


@pytest.mark.parametrize("take", [*DERIVED, *EXPORTS, traced_closure])
def test_what_is_taken_from_an_owned_buffer_survives_the_next_write(take):
    x = xp.ones(SIZE, dtype=xp.float32)
    x[0] = 1
    held = take(x)
    x[1] = 5
    x[2] = 6
    assert np.asarray(held() if callable(held) else held).tolist() == [1] * SIZE
    assert x[:4].tolist() == [1, 5, 6, 1]


READS = "+x; x * 1; 1 * x; x * ones; ones * x; flags * x; x * flags; xp.clip(x, 0); xp.take(x, xp.arange(SIZE))"


@pytest.mark.parametrize("read", READS.split("; "))
def test_a_program_that_has_captured_an_owned_buffer_survives_the_next_write(read):
    x = xp.ones(SIZE, dtype=xp.float32)
    x[0] = 1
    names = {**globals(), "x": x, "ones": xp.ones_like(x), "flags": xp.ones(SIZE, dtype=xp.bool)}
    traced = jax.jit(lambda: eval(read, names)).trace()
    x[1] = 5
    assert traced.lower().compile()().tolist() == [1] * SIZE


def test_writes_and_reads_in_between_reuse_the_buffer():
    x = xp.zeros((64, 64))
    x[0, 0] = 1
    buffer = address(x)
    x[8:24, 8:24] = xp.ones((16, 16))
    x[1, ::2] += x[0, 0]
    x[xp.asarray([3, 5]), 2] = xp.sum(x) + xp.take(x, xp.asarray([0]), axis=0)[0, 0]
    x[x > 100] = 2
    assert address(x) == buffer
    assert xp.sum(x).item() == 1 + 256 + 32 + 4


@pytest.mark.parametrize("place", [lambda i: np.s_[i : i + 3, 2 * i], lambda i: np.s_[[i, 0], i : i + 6 : 2]])
def test_a_loop_of_writes_at_changing_positions_compiles_once(place, caplog):
    x, expected = xp.zeros((23, 29)), np.zeros((23, 29))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for i in range(1, 10):
            x[place(i)] = expected[place(i)] = i
    assert sum(record.getMessage().startswith("Compiling") for record in caplog.records) == 1
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("name", "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split())  # noqa: SIM905
def test_an_in_place_operator_changes_the_array_itself(name):
    data = np.array([[4, 8], [12, 16]], "float32" if name == "truediv" else "int32")
    other = np.array([[1, 2], [2, 1]], data.dtype)
    x = xp.asarray(data)
    before = jnp.asarray(x)
    assert getattr(operator, f"i{name}")(x, xp.asarray(other)) is x
    np.testing.assert_array_equal(before, data)
    np.testing.assert_array_equal(np.asarray(x), getattr(operator, f"i{name}")(data, other), strict=True)


def test_an_in_place_operator_keeps_shape_and_dtype():
    x = xp.ones(2, dtype=xp.int8)
    for other, error in [
        (xp.ones((2, 2), dtype=xp.int8), ValueError),
        (0.5, TypeError),
        (xp.asarray(200), OverflowError),
    ]:
        with pytest.raises(error, match="in-place add"):
            x += other
    x += xp.asarray(2)
    assert (x.dtype, x.tolist()) == (xp.int8, [3, 3])


def test_positions_of_one_two_and_three_digits():
    x, expected = xp.zeros(70001, dtype=xp.int32), np.zeros(70001, np.int32)
    for number, start in enumerate([0, 255, 256, 511, 65535, 65536, 69998], 1):
        x[start : start + 3] = expected[start : start + 3] = number
        assert x[start + 1 :: -30000].tolist() == expected[start + 1 :: -30000].tolist()
    np.testing.assert_array_equal(x, expected)


def test_a_position_made_of_digits_seen_before_is_not_copied_to_the_device():
    x, value = xp.zeros((600, 4)), xp.ones(4)
    x[256 + 2, ...] = value
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        x[2 * 256 + 1, ...] = value
    assert np.flatnonzero(np.asarray(x)[:, 0]).tolist() == [258, 513]


def test_writes_go_on_after_every_live_array_was_deleted():
    xp.zeros(9)[7]
    for digit in digits._resident.values():
        digit.delete()
    x = xp.zeros(9)
    x[7] = 1
    assert x.tolist() == [0] * 7 + [1, 0]
