"""Reads and writes through an index, against NumPy."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp

DATA = np.arange(60, dtype="float32").reshape(3, 4, 5)
ROWS = np.array([True, False, True])
s_ = np.s_
KEYS = [
    *[(), ..., -1, s_[1, -2, 3], s_[None, ..., None], s_[1:, ::-1, -2:], s_[::2, 1, 4:0:-3], s_[2:1], s_[-9:99:7]],
    *[[2, 0], [], s_[:, [[0], [3]], [1, -1, 2]], s_[[0, 2], :, [1, 3]], s_[1, :, [0, 4]], s_[:, [0, 1], ..., [1, 2]]],
    *[s_[1:, None, [3, 0], ::-2], s_[:, 1, None, [2, 3]], np.array(1), np.int8(2), np.array([2, 1], "uint8")],
    *[True, False, s_[:, True, 1], ROWS, DATA % 7 == 0, s_[..., DATA[0] > 12], s_[ROWS, 1:3, [0, 4]], s_[ROWS, ::2, 0]],
]


def with_arrays(key):
    if isinstance(key, tuple):
        return tuple(map(with_arrays, key))
    return xp.asarray(key) if isinstance(key, np.ndarray) else key


def random_key(seed):
    generator = random.Random(seed)
    key = []
    for size in DATA.shape:
        bounds = [generator.choice([None, *range(-size - 1, size + 2)]) for _ in range(2)]
        choices = [
            generator.randrange(-size, size),
            slice(None),
            slice(*bounds, generator.choice([1, 2, -1, -2])),
            np.array(generator.sample(range(size), 2)) - generator.choice([0, size]),
        ]
        key += [generator.choice(choices)] + [None] * (generator.random() < 0.2)
    return tuple(key)


@pytest.mark.parametrize("key", KEYS + [random_key(seed) for seed in range(24)])
def test_a_read_and_a_write_agree_with_numpy(key):
    x, expected = xp.asarray(DATA), DATA.copy()
    np.testing.assert_array_equal(np.asarray(x[with_arrays(key)]), DATA[key], strict=True)
    expected[key] = value = -1 - DATA[key]
    x[with_arrays(key)] = value
    np.testing.assert_array_equal(np.asarray(x), expected, strict=True)


def test_concrete_indices_mean_the_same_under_jit():
    def read_and_write(key):
        def run(x):
            read = x[key].copy()
            x[key] = -1 - read
            return read, x

        return run

    results = jax.jit(lambda x: [read_and_write(key)(x.copy()) for key in KEYS])(xp.asarray(DATA))
    for key, result in zip(KEYS, results, strict=True):
        for actual, expected in zip(result, (DATA[key], read_and_write(key)(DATA.copy())[1]), strict=True):
            np.testing.assert_array_equal(np.asarray(actual), expected, strict=True, err_msg=str(key))


def test_large_index_arrays_and_masks_are_checked_on_their_device():
    data = np.arange(70000, dtype="int32")
    x = xp.asarray(data)
    np.testing.assert_array_equal(x[x[::-1]], data[::-1])
    np.testing.assert_array_equal(x[x > 69000], data[69001:])
    with pytest.raises(IndexError, match="index 70000 is out of range"):
        x[x + 1]


FAR = [4, 7, -5, 2**32 + 1, -(2**32) + 1, 2**70]


@pytest.mark.parametrize("position", FAR)
def test_a_concrete_index_out_of_range_raises_in_every_form(position):
    x = xp.arange(4)
    arrays = [np.array([0, position]), xp.asarray([position]), xp.asarray(position)] if position < 2**63 else []
    for key in [position, (None, position), [0, position], *arrays]:
        with pytest.raises(IndexError):
            x[key]
        with pytest.raises(IndexError):
            x[key] = 0
        with pytest.raises(IndexError):
            jax.jit(lambda x, key=key: x[key])(x)
    for indices in arrays[:2]:
        for take in (xp.take, xp.take_along_axis):
            with pytest.raises(IndexError, match=f"index {position} is out of range for axis 0, which has size 4"):
                take(x, indices)
    assert x.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", [np.asarray, xp.asarray])
@pytest.mark.parametrize("count", [2, 50, 50_000])
def test_one_index_out_of_range_is_found_among_many(count, kind):
    x, indices = xp.reshape(xp.arange(8), (4, 2)), np.full((2, count), -4, "int32").T
    assert xp.take_along_axis(x, kind(indices), axis=0).tolist() == [[0, 1]] * count
    for position in (4, -5):
        indices[count // 2, 1] = position
        with pytest.raises(IndexError, match=f"index {position} is out of range"):
            xp.take_along_axis(x, kind(indices), axis=0)


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int32"])
def test_a_traced_index_out_of_range_is_never_clamped(dtype):
    @jax.jit
    def use(x, index):
        reads = x[index], xp.take(x, index[None]), xp.take_along_axis(x, index[None])
        x[index] = -1
        return xp.concat([reads[0][None], *reads[1:], x])

    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    for position in [1, 4, high, *([-1, -4, -5, low] if low else [])]:
        expected = np.arange(4.0)
        read = np.nan
        if -4 <= position < 4:
            read, expected[position] = expected[position], -1
        np.testing.assert_array_equal(use(xp.arange(4.0), xp.asarray(position, dtype=dtype)), [read] * 3 + [*expected])


def test_a_narrow_index_reaches_a_long_axis():
    assert jax.jit(lambda x, index: x[index])(xp.arange(300), xp.asarray(-1, dtype=xp.int8)).item() == 299


@pytest.mark.parametrize(
    ("mask", "place", "value"),
    [
        (DATA > 30, lambda mask: mask, 0.5),
        (ROWS, lambda mask: mask, DATA[0, 0]),
        (ROWS, lambda mask: mask, DATA[:1]),
        (DATA[0] > 12, lambda mask: s_[1:, mask], 0.5),
        (ROWS, lambda mask: s_[mask, 1], DATA[0, 0]),
        (np.array(False), lambda mask: s_[0, mask], 0.5),
    ],
)
def test_a_traced_mask_takes_a_value_that_needs_no_count(mask, place, value):
    def write(x, mask):
        x[place(mask)] = value
        return x

    np.testing.assert_array_equal(jax.jit(write)(xp.asarray(DATA), xp.asarray(mask)), write(DATA.copy(), mask))


@pytest.mark.parametrize(
    "statement", ["x[mask] = x[:2]", "x[mask, [0, 1]] = 0", "x[[0], mask[:1] | (x[0, :, 0] > 0)] = 0"]
)
def test_a_traced_mask_says_why_it_cannot_be_counted(statement):
    with pytest.raises(TypeError, match="depends on the data"):
        jax.jit(lambda x, mask: exec(statement, {"x": x, "mask": mask}))(xp.asarray(DATA), xp.asarray(ROWS))


@pytest.mark.parametrize(
    ("key", "value", "error", "message"),
    [
        (s_[3:5], [1, 2], ValueError, r"shape \(2,\), which does not broadcast to the selected shape \(1,\)"),
        (s_[4:], [1, 2], ValueError, "does not broadcast"),
        ([0, 1, 2], [1, 2], ValueError, "does not broadcast"),
        ([True, False, False, True], [1, 2, 3], ValueError, "does not broadcast"),
        (0, 1.5, TypeError, "without changing kind"),
        (..., jnp.ones(4), TypeError, "without changing kind"),
        (0, 128, OverflowError, "128 does not fit int8"),
        (s_[:2], [1, 2**32 + 1], OverflowError, "does not fit int8"),
        (s_[:1], jnp.array([-129]), OverflowError, "does not fit int8"),
        (0, "1", TypeError, "of type str"),
        ([True, False], 1, IndexError, "a mask of shape"),
        ((0, 0), 1, IndexError, "too many indices: 2"),
        ((..., ...), 1, IndexError, "2 ellipses"),
        (1.0, 1, IndexError, "an index holds float"),
        (jnp.zeros(1), 1, IndexError, "an index holds float"),
    ],
)
def test_a_bad_write_raises_and_changes_nothing(key, value, error, message):
    x = xp.arange(4, dtype=xp.int8)
    x[0] = 5  # from here on the buffer would be donated
    with pytest.raises(error, match=message):
        x[key] = value
    assert x.tolist() == [5, 1, 2, 3]


def test_a_traced_slice_bound_names_the_way_out():
    with pytest.raises(IndexError, match=r"slices.span"):
        jax.jit(lambda x, start: x[start : start + 2])(xp.arange(4), xp.asarray(1))
