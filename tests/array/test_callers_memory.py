"""A call is done with the caller's memory when it returns, and keeps its 64 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor import nn, optim, slices
from apitensor.ragged import Ragged

SIZE = 1 << 16
keep_busy = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, x: jnp.sin(x), x) * 0)


def aligned(dtype="float32"):
    """Zeros that XLA can take on a CPU without a copy."""
    spare = np.zeros(SIZE * np.dtype(dtype).itemsize + 64, np.uint8)
    start = -spare.ctypes.data % 64
    return spare[start : start + len(spare) - 64].view(dtype)


def assigned(zeros, data):
    zeros[:] = data
    return zeros


def stepped(zeros, data):
    optimiser = optim.sgd(1.0, maximize=True)
    return optimiser.step(zeros, data, optimiser.init(zeros))[0]


# Each gives the elements of `data`, in a program that has to wait for `zeros`.
CALLS = {
    "assignment": assigned,
    "operator": lambda zeros, data: zeros + data,
    "in-place operator on a view": lambda zeros, data: zeros[...].__iadd__(data),
    "function": lambda zeros, data: xp.where(zeros == 0, data, zeros),
    "view": lambda zeros, data: zeros[::-1] + data[::-1][::-1],
    "jax arrays": lambda zeros, data: xp.add(jnp.asarray(zeros), jax.tree.leaves(data)[0]),
    "slices": lambda zeros, data: slices.add(zeros, data, out=zeros),
    "nn": lambda zeros, data: nn.relu(zeros, bias=data),
    "optim": stepped,
}


@pytest.mark.parametrize("share", [lambda buffer: buffer, xp.from_dlpack], ids=["numpy", "shared"])
@pytest.mark.parametrize("name", CALLS)
def test_a_buffer_can_be_refilled_as_soon_as_a_call_returns(name, share):
    buffer, results = aligned(), []
    data = share(buffer)
    for number in range(3):
        buffer[:] = number
        results.append(CALLS[name](xp.asarray(keep_busy(jnp.ones(SIZE))), data))
    buffer[:] = -1
    assert [np.unique(np.asarray(result)).tolist() for result in results] == [[0], [1], [2]]


@pytest.mark.parametrize("call", [lambda x, at: x[at], xp.take, lambda x, at: xp.take_along_axis(x, at)])
@pytest.mark.parametrize("share", [lambda buffer: buffer, xp.from_dlpack], ids=["numpy", "shared"])
def test_so_can_a_buffer_of_indices(call, share):
    buffer, results = aligned("int32"), []
    for number in range(3):
        buffer[:] = number
        results.append(call(xp.asarray(keep_busy(jnp.ones(SIZE))) + xp.arange(SIZE, dtype=xp.float32), share(buffer)))
    buffer[:] = 7
    assert [np.unique(np.asarray(result)).tolist() for result in results] == [[0], [1], [2]]


def test_a_buffer_can_be_refilled_while_a_function_is_traced():
    def fill(x):
        buffer = aligned()
        for i in range(3):
            buffer[:] = i
            x[i] = buffer
        return x

    assert jax.jit(fill)(xp.zeros((3, SIZE)))[:, -1].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "copy",
    [
        lambda buffer: xp.asarray(xp.from_dlpack(buffer), copy=True),
        lambda buffer: xp.asarray(buffer, copy=False, device=jax.devices("cpu")[0]).copy(),
        lambda buffer: xp.from_dlpack(buffer)[1:].copy(),
        lambda buffer: xp.from_dlpack(buffer).to_device(jax.devices("cpu")[-1]),
        lambda buffer: xp.astype(xp.from_dlpack(buffer), xp.float32),
        lambda buffer: Ragged.from_lengths(buffer, [SIZE]).values,
        lambda buffer: Ragged.from_list([buffer]).values,
    ],
)
def test_a_copy_does_not_see_what_is_written_next(copy):
    for _ in range(5):
        buffer = aligned()
        result = copy(buffer)
        buffer[::-1] = 7
        assert not np.asarray(result).any()


def test_an_array_on_shared_memory_and_its_views_see_the_owners_writes():
    buffer = aligned()
    x = xp.from_dlpack(buffer)
    head = x[:2]
    for number in (1, 2):
        buffer[0] = number
        assert (head.tolist(), (x + 0)[0].item()) == ([number, 0], number)
    head[1] = 5
    assert (buffer[1], x[1].item()) == (0, 5)


BIG, FINE = np.array([2**40 + 1, 2]), np.array([1 + 2**-40, 2])


@pytest.mark.parametrize(
    ("call", "data"),
    [
        (lambda data: slices.copy(data, out=xp.zeros(2, dtype=data.dtype)), BIG),
        (lambda data: slices.add(slices.view(data)[:], 0), BIG),
        (lambda data: slices.fill(slices.view(data)[1:], 2), BIG),
        (lambda data: Ragged.from_lengths(data, [2]).values, BIG),
        (lambda data: Ragged.from_padded(data[None], [2]).values, BIG),
        (lambda data: Ragged.from_list([data[:1], data[1:]]).values, BIG),
        (lambda data: Ragged.from_list([data[:1], jnp.array([2], "int32")]).to_padded(1)[:, 0], BIG),
        (nn.relu, BIG),
        (nn.relu, FINE),
        (nn.fuse(lambda x: x * 1), FINE),
        (lambda data: optim.pack({"w": data}).unpack()["w"], FINE),
        (lambda data: stepped(data, np.zeros(2)), FINE),
    ],
)
def test_the_families_keep_64_bit_numpy_data(call, data):
    with jax.enable_x64(False):
        np.testing.assert_array_equal(np.asarray(call(data)), data, strict=True)


def test_numpy_integers_that_a_destination_cannot_hold_are_refused():
    with pytest.raises(OverflowError, match="does not fit int32"):
        slices.copy(BIG, out=xp.zeros(2, dtype=xp.int32))
