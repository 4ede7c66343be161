"""`asarray`, DLPack, pickle and copies."""

import array
import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from tests.sharding.support import mesh_for
from tests.support import compilations

DTYPES = [*xp.__array_namespace_info__().dtypes().values(), xp.float16, xp.bfloat16]


def aligned(size):
    """float32 values 0, 1, 2, ... at an address that XLA can share."""
    spare = np.zeros(size + 16, "float32")
    view = spare[-spare.ctypes.data % 64 // 4 :][:size]
    view[:] = range(size)
    return view


def address(x):
    return jnp.asarray(x).unsafe_buffer_pointer()


class Foreign:
    """An array of some other library, known only through DLPack."""

    def __init__(self, data):
        self.__dlpack__, self.__dlpack_device__ = data.__dlpack__, data.__dlpack_device__


@pytest.mark.parametrize("data", [jnp.arange(4.0), jnp.full(4, 1.0)], ids=["strong", "weak"])
def test_jax_arrays_convert_both_ways_without_a_copy(data):
    assert address(xp.asarray(data)) == address(xp.from_dlpack(data, copy=False)) == address(data)
    assert address(xp.asarray(data, copy=True)) != address(data)


def test_asarray_gives_the_same_array_unless_it_must_copy():
    x = xp.ones(3)
    assert xp.asarray(x) is xp.asarray(x, copy=False) is xp.astype(x, x.dtype, copy=False) is x
    assert xp.asarray(x, copy=True) is not x
    for source, options in [(x, {"dtype": xp.int8}), ([1.0], {}), (aligned(8)[1:], {})]:
        with pytest.raises(ValueError, match="copy is False"):
            xp.asarray(source, copy=False, **options)


@pytest.mark.parametrize("size", [16, 1 << 18])
def test_asarray_does_not_see_later_writes_to_numpy_data(size):
    source = aligned(size)
    results = [xp.asarray(source), xp.asarray(source, copy=True), xp.from_dlpack(source, copy=True)]
    source[:] = -1
    for result in results:
        np.testing.assert_array_equal(result, np.arange(size))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (array.array("h", [1, 2]), np.array([1, 2], "int16")),
        (b"ab", np.array([97, 98], "uint8")),
        (np.array([1, 2], ">i2"), np.array([1, 2], "int16")),
        ([np.float16(1), np.float16(2)], np.array([1, 2], "float16")),
        ([[xp.asarray(1, dtype=xp.int8), 2], jnp.array([3, 4], "int8")], np.array([[1, 2], [3, 4]], "int8")),
        (jax.device_get(xp.ones(2, dtype=xp.int8)), np.ones(2, "int8")),
        ((True, False), np.array([True, False])),
    ],
)
def test_asarray_takes_buffers_and_nested_arrays(source, expected):
    np.testing.assert_array_equal(np.asarray(xp.asarray(source)), expected, strict=True)


@pytest.mark.parametrize("disguise", [lambda data: data, Foreign], ids=["numpy", "foreign"])
@pytest.mark.parametrize("writeable", [True, False])
def test_from_dlpack_copies_only_where_it_must(disguise, writeable):
    source = aligned(32)
    source.flags.writeable = writeable
    for allowed in (None, False):
        shared = xp.from_dlpack(disguise(source), copy=allowed)
        assert address(shared) == source.ctypes.data
        shared[0] = 7
        assert source[0] == 0
    for view in (source[::2], source[::-1], source[1:], source.reshape(4, 8).T, np.broadcast_to(source, (2, 32))):
        np.testing.assert_array_equal(np.asarray(xp.from_dlpack(disguise(view))), view, strict=True)
        with pytest.raises(ValueError, match="copy is False"):
            xp.from_dlpack(disguise(view), copy=False)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_pickle_copy_and_dlpack_keep_every_dtype(dtype):
    data = np.array([[0, 1, 1]]).astype(dtype)
    x = xp.asarray(data)
    for twin in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x), copy.copy(x), x.copy(), xp.from_dlpack(Foreign(x))):
        assert isinstance(twin, xp.Array)
        assert twin is not x
        np.testing.assert_array_equal(np.asarray(twin), data, strict=True)


def test_a_dlpack_export_serves_old_consumers_and_moves_only_if_allowed():
    x = xp.arange(3)
    assert "dltensor" in repr(x.__dlpack__(max_version=(0, 0)))
    assert np.from_dlpack(x, device="cpu").tolist() == [0, 1, 2]
    elsewhere = (2, 0) if x.device.platform == "cpu" else (1, 0)
    with pytest.raises(BufferError, match="copy is False"):
        x.__dlpack__(dl_device=elsewhere, copy=False)


def test_a_numpy_export_is_read_only_unless_it_is_a_copy():
    x = xp.zeros(2)
    assert not np.asarray(x).flags.writeable
    np.array(x)[0] = 1
    assert x.tolist() == [0, 0]


@pytest.mark.parametrize("join", [xp.asarray, xp.stack, lambda parts: xp.concat(parts, axis=None)])
def test_thousands_of_arrays_are_joined_by_a_few_small_programs(join):
    parts = [*[xp.asarray(1, dtype=xp.int8)] * 2600, xp.asarray(0.5), 7]
    with compilations() as programs:
        result = join(parts)
    assert len(programs) <= 3
    np.testing.assert_array_equal(np.asarray(result), np.array([1] * 2600 + [0.5, 7], "float32"), strict=True)


def test_many_arrays_join_along_any_axis_and_must_all_fit():
    data = np.arange(1800, dtype="int32").reshape(300, 2, 3)
    x = xp.asarray(data)
    np.testing.assert_array_equal(xp.stack(list(x), axis=-1), np.stack(data, -1))
    np.testing.assert_array_equal(xp.concat(list(x), axis=1), np.concatenate(data, 1))
    with pytest.raises(ValueError, match=r"stack: arrays have shapes \[\(2, 3\), \(3,\)\]"):
        xp.stack([*x, x[0, 0]])


@pytest.mark.parametrize("convert", [xp.asarray, jnp.asarray, np.asarray])
def test_a_long_axis_is_unstacked_by_one_small_program(convert):
    x = convert(np.arange(3000, dtype="int32"))
    entries = xp.unstack(x)
    assert [int(entry) for entry in entries] == list(range(3000))
    assert isinstance(entries[0], xp.Array if convert is xp.asarray else jax.Array)
    shorter = convert(np.arange(2999, dtype="int32"))
    with compilations() as programs:
        xp.unstack(shorter)
    assert "jit(unstack)" not in programs


class Elsewhere:
    """An array on a device that JAX does not know, which comes to the host only when asked to."""

    def __init__(self, data):
        self.data, self.asked = data, []

    def __dlpack_device__(self):
        return (8, 0)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        self.asked.append((dl_device, copy))
        if dl_device != (1, 0) or copy is False:
            raise BufferError("the data is not on the host")
        return self.data.copy().__dlpack__()


@pytest.mark.parametrize("copy", [None, True])
@pytest.mark.parametrize("data", [np.array([2**40, 1]), jnp.ones(2, "bfloat16")], ids=["int64", "bfloat16"])
def test_from_dlpack_asks_a_producer_on_another_device_to_move_its_data(data, copy):
    producer, host = Elsewhere(data), jax.devices("cpu")[0]
    x = xp.from_dlpack(producer, device=host, copy=copy)
    assert (x.device, set(producer.asked)) == (host, {((1, 0), copy)})
    np.testing.assert_array_equal(np.asarray(x), np.asarray(data), strict=True)
    with pytest.raises(BufferError, match="copy is False"):
        xp.from_dlpack(producer, device=host, copy=False)


def test_what_dlpack_cannot_export_raises_buffer_error():
    x, deleted = xp.ones(2), xp.ones(2)
    jnp.asarray(deleted).delete()
    attempts = [
        lambda: x.__dlpack__(dl_device=(8, 0)),
        lambda: x.__dlpack__(dl_device=(1, 99), copy=True),
        lambda: xp.ones(2, dtype=jnp.int4).__dlpack__(),
        deleted.__dlpack__,
        lambda: jax.jit(lambda x: x.__dlpack__())(x),
    ]
    if jax.device_count() > 1:
        attempts.append(xp.ones(2, device=jax.NamedSharding(mesh_for("automatic"), jax.P())).__dlpack__)
    for attempt in attempts:
        with pytest.raises(BufferError):
            attempt()
