"""DLPack exchange with NumPy and PyTorch. PyTorch is no dependency, so its tests run only where it is installed."""

import ctypes
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor import nn
from tests.support import ON_GPU

NUMPY_DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
]
DTYPES = [*NUMPY_DTYPES, "bfloat16"]
VIEWS = {
    "transposed": lambda x: x.T,
    "one row, transposed": lambda x: x[:1].T,
    "every other column": lambda x: x[:, ::2],
    "offset by one element": lambda x: x.reshape(-1)[1:],
    "broadcast": lambda x: x[:1].expand(3, -1),
    "0-d": lambda x: x[0, 0],
    "empty": lambda x: x[:0],
}


def sample(dtype):
    """A 4 × 8 NumPy array that is aligned as XLA needs it. A 64-bit dtype gets values that 32 bits cannot hold."""
    dtype = jnp.dtype(dtype)
    values = np.arange(32) % 5
    if dtype.name in ("int64", "uint64", "float64", "complex128"):
        values = values + 2**40
    spare = np.zeros(32 * dtype.itemsize + 64, np.uint8)
    aligned = spare[-spare.ctypes.data % 64 :][: 32 * dtype.itemsize].view(dtype)
    aligned[:] = values * (1 - 2j) if dtype.kind == "c" else values
    return aligned.reshape(4, 8)


def address(x):
    return jnp.asarray(x).unsafe_buffer_pointer()


def host():
    return jax.devices("cpu")[0]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return jax.devices(request.param)[0]


@pytest.fixture
def tensor(torch, device):
    """Makes `sample(dtype)` as a PyTorch tensor on the device."""
    if device.platform == "gpu" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch's CUDA build")
    place = "cuda" if device.platform == "gpu" else "cpu"
    return lambda dtype: torch.tensor(sample(dtype).tolist(), dtype=getattr(torch, dtype), device=place)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_numpy_takes_an_array_without_a_copy(dtype):
    x = xp.asarray(sample(dtype), device=host())
    taken = np.from_dlpack(x)
    assert taken.ctypes.data == address(x)
    np.testing.assert_array_equal(taken, sample(dtype), strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_numpy_array_is_taken_without_a_copy(dtype):
    source = sample(dtype)
    x = xp.from_dlpack(source, copy=False)
    assert (address(x), x.device) == (source.ctypes.data, host())
    np.testing.assert_array_equal(np.asarray(x), sample(dtype), strict=True)


def test_bfloat16_reaches_numpy_through_asarray_since_its_dlpack_has_none():
    x = xp.asarray(sample("bfloat16"), device=host())
    assert np.asarray(x).ctypes.data == address(x)
    np.testing.assert_array_equal(np.asarray(x), sample("bfloat16"), strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bool", "float32", "int64", "complex128"])
def test_numpy_and_a_gpu_exchange_copies_when_the_device_is_named(dtype):
    x = xp.from_dlpack(sample(dtype), device=jax.devices("gpu")[0])
    assert x.device.platform == "gpu"
    np.testing.assert_array_equal(np.from_dlpack(x, device="cpu"), sample(dtype), strict=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "bool", "complex64", "int64"])
def test_copy_true_never_shares_with_an_unknown_library(dtype, device):
    source = xp.asarray(sample(dtype), device=device)

    class Unknown:
        __dlpack__, __dlpack_device__ = source.__dlpack__, source.__dlpack_device__

    shared, copied = xp.from_dlpack(Unknown(), copy=False), xp.from_dlpack(Unknown(), copy=True)
    assert address(shared) == address(source) != address(copied)
    assert shared.device == copied.device == device
    np.testing.assert_array_equal(np.asarray(copied), sample(dtype), strict=True)


def test_a_tensor_can_be_taken_inside_a_transformation(tensor):
    source = tensor("bfloat16")
    total = jax.jit(lambda: xp.from_dlpack(source.T) + xp.from_dlpack(source, copy=True).T)()
    assert total.tolist() == (2 * source.T).tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_pytorch_takes_an_array_without_a_copy(dtype, torch, tensor, device):
    x, expected = xp.asarray(sample(dtype), device=device), tensor(dtype)
    taken = torch.from_dlpack(x)
    assert (taken.data_ptr(), taken.dtype, taken.device) == (address(x), expected.dtype, expected.device)
    assert taken.tolist() == expected.tolist()


@pytest.mark.parametrize("copy", [None, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tensor_is_taken_without_a_copy(dtype, copy, tensor, device):
    source = tensor(dtype)
    x = xp.from_dlpack(source, copy=copy)
    assert (address(x), x.device) == (source.data_ptr(), device)
    np.testing.assert_array_equal(np.asarray(x), sample(dtype), strict=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex128"])
def test_a_copy_of_a_tensor_does_not_see_later_writes(dtype, tensor):
    source = tensor(dtype)
    x = xp.from_dlpack(source, copy=True)
    source.zero_()
    assert not source.any()
    np.testing.assert_array_equal(np.asarray(x), sample(dtype), strict=True)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_view_of_a_tensor_can_be_read_computed_with_written_and_given_back(dtype, view, torch, tensor):
    source = VIEWS[view](tensor(dtype))
    expected = source.clone()
    x = xp.from_dlpack(source)
    assert (x.shape, x.tolist(), (x + x).tolist()) == (source.shape, source.tolist(), (source + source).tolist())
    assert torch.equal(torch.from_dlpack(x), expected)
    for _ in range(2):  # The second write reuses the buffer of the first.
        x[x == 1] = 9
    assert torch.equal(source, expected)
    assert x.tolist() == torch.where(expected == 1, 9, expected).tolist()


@pytest.mark.parametrize("view", ["transposed", "every other column", "broadcast"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_copy_false_refuses_a_view_that_cannot_be_shared(dtype, view, tensor):
    with pytest.raises(ValueError, match="from_dlpack: copy is False, but XLA shares only"):
        xp.from_dlpack(VIEWS[view](tensor(dtype)), copy=False)


def test_copy_false_refuses_memory_that_is_not_aligned(tensor):
    with pytest.raises(ValueError, match=r"from_dlpack: copy is False, but XLA shares only .* aligned"):
        xp.from_dlpack(VIEWS["offset by one element"](tensor("float32")), copy=False)


def test_an_export_outlives_writes_to_the_array_and_the_array_itself(torch, tensor, device):
    x, expected = xp.asarray(sample("float32"), device=device), tensor("float32")
    x[0, 0] = expected[0, 0] = 7  # From here on, a write could reuse the buffer.
    taken = torch.from_dlpack(x)
    x[...] = -1
    del x
    assert torch.equal(taken, expected)


def test_each_side_waits_for_the_work_that_the_other_has_queued(torch, tensor):
    size = 2048 if ON_GPU else 32
    ones = tensor("float32").new_ones((size, size))
    x = xp.from_dlpack(ones @ ones)
    assert bool(xp.all(x == size))
    assert bool(xp.all(xp.from_dlpack((ones @ ones @ ones).bfloat16()[:, ::2]) == size**2))
    assert bool((torch.from_dlpack(x @ x) == size**3).all())


def test_a_tensor_moves_to_the_device_that_is_named(tensor):
    for target in {host(), jax.devices()[0]}:
        x = xp.from_dlpack(tensor("bfloat16"), device=target)
        assert x.device == target
        np.testing.assert_array_equal(np.asarray(x), sample("bfloat16"), strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("start", [1, 4, 32, 64])
def test_a_kernel_reads_a_tensor_that_starts_anywhere(start, torch):
    source = torch.linspace(-1, 1, 4096 + start, device="cuda")[start:]
    with xp.implementation("pallas"):
        assert nn.relu(xp.from_dlpack(source)).tolist() == source.relu().tolist()
        assert jax.jit(lambda: nn.relu(xp.from_dlpack(source)))().tolist() == source.relu().tolist()
    if start == 64:
        assert address(xp.from_dlpack(source, copy=False)) == source.data_ptr()
    else:
        with pytest.raises(BufferError, match="aligned to 256 bytes"):
            xp.from_dlpack(source, copy=False)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_pinned_tensor_is_host_memory(dtype, torch):
    source = torch.arange(64).to(getattr(torch, dtype)).pin_memory()
    x = xp.from_dlpack(source, copy=False)
    assert (x.device, address(x), (x + x).tolist()) == (host(), source.data_ptr(), (2 * source).tolist())
    moved = xp.from_dlpack(source[1:], device=jax.devices("gpu")[0])
    assert (moved.device.platform, (moved + 1).tolist()) == ("gpu", (source[1:] + 1).tolist())


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_memory_that_says_it_is_pinned_stays_on_the_host(dtype):
    source = xp.asarray(sample(dtype), device=host())

    class Pinned:
        __dlpack__, __dlpack_device__ = source.__dlpack__, lambda _: (3, 0)

    x = xp.from_dlpack(Pinned())
    assert (x.device, address(x), (x + x).tolist()) == (host(), address(source), (2 * sample(dtype)).tolist())


def flags_of(capsule):
    """They follow the version and two pointers."""
    kind = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    start = kind(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return ctypes.c_uint64.from_address(start + 24).value


@pytest.mark.parametrize("dtype", ["bfloat16", "int64"])
def test_a_capsule_has_the_version_asked_for_and_is_read_only_unless_it_is_a_copy(dtype, device):
    x = xp.asarray(sample(dtype), device=device)
    assert [flags_of(x.__dlpack__(max_version=(1, 0), copy=copy)) for copy in (None, False, True)] == [1, 1, 2]
    assert all('"dltensor"' in repr(x.__dlpack__(max_version=version)) for version in (None, (0, 8)))


def test_numpy_may_write_only_into_a_copy():
    x = xp.asarray(sample("float64"), device=host())
    assert not np.from_dlpack(x).flags.writeable
    np.from_dlpack(x, copy=True)[...] = 7
    np.testing.assert_array_equal(np.asarray(x), sample("float64"), strict=True)


@pytest.mark.parametrize("consumed", [False, True])
def test_an_export_holds_the_memory_for_as_long_as_it_lives(consumed):
    source = sample("float32")
    memory, x = weakref.ref(source.base), xp.from_dlpack(source, copy=False)[1:]
    export = np.from_dlpack(x, copy=False) if consumed else x.__dlpack__(max_version=(1, 0), copy=False)
    del source, x
    gc.collect()
    assert memory() is not None
    del export
    gc.collect()
    assert memory() is None


STRIDED = [
    *(lambda x: x[1:], lambda x: x.T, lambda x: x[1::2, 3:], lambda x: x.reshape(2, 2, 8)[:, 1]),
    *(lambda x: x[2, 3, ...], lambda x: x[::-1]),
]


@pytest.mark.parametrize("take", [np.from_dlpack, np.asarray])
def test_copy_false_gives_numpy_a_view_where_it_lies(take):
    x = xp.asarray(sample("int64"), device=host())
    for view in STRIDED:
        taken, expected = take(view(x), copy=False), view(np.asarray(x))
        assert (taken.ctypes.data, taken.strides) == (expected.ctypes.data, expected.strides)
        np.testing.assert_array_equal(taken, view(sample("int64")), strict=True)
    with pytest.raises((BufferError, ValueError), match="copy is False, but no strides describe"):
        take(xp.real(xp.asarray(sample("complex64"), device=host())), copy=False)


def test_copy_false_gives_pytorch_a_view_where_it_lies(torch, tensor, device):
    x = xp.asarray(sample("bfloat16"), device=device)
    for view in STRIDED[:-1]:  # PyTorch has no negative strides.
        expected = view(torch.from_dlpack(x))
        for taken in (torch.from_dlpack(view(x), copy=False), torch.from_dlpack(view(x).__dlpack__(copy=False))):
            assert (taken.data_ptr(), taken.tolist()) == (expected.data_ptr(), view(tensor("bfloat16")).tolist())


def test_a_view_that_is_taken_with_copy_false_shares_memory_and_no_writes():
    x = xp.asarray(sample("float32"), device=host())
    taken = xp.from_dlpack(x[1:], copy=False)
    assert np.from_dlpack(taken, copy=False).ctypes.data == address(x) + 32
    taken[0], x[2] = 8, 9
    assert (taken[:, 0].tolist(), x[:, 0].tolist()) == ([8, 1, 4], [0, 3, 9, 4])
